//! What each process has been told. It may believe any state from then on, and no earlier one.

use std::collections::{BTreeMap, BTreeSet};

use crate::simulation::{
    object::{Kind, Object, Place},
    world::{Millis, World},
};

const WATCHED: [Kind; 3] = [Kind::Attachment, Kind::Volume, Kind::Node];

#[derive(Clone, Copy, Default)]
pub struct Knowledge {
    /// By kind: it has had every change up to this revision.
    revisions: [u64; 4],
    /// Its driver said that it attaches nothing.
    pub is_trivial: bool,
}

impl Knowledge {
    /// Of one who sees each change at once.
    pub const PERFECT: Self = Self {
        revisions: [u64::MAX; 4],
        is_trivial: false,
    };

    pub fn has(&self, kind: Kind, revision: u64) -> bool {
        revision <= self.revisions[kind as usize]
    }
}

#[derive(Default)]
pub struct Mind {
    /// What it has read from its connections.
    pub told: Knowledge,
    /// What it had read when it was last idle, and so must have acted on.
    pub known: Knowledge,
    /// The attachments for which it has read an OK to Publish.
    pub published: BTreeSet<u64>,
    /// When each object was first sent to it, as a serial.
    pub(super) shown: BTreeMap<u64, u64>,
    /// How far it knew the PVs when it first knew the attachments too, since the last restore.
    pub(super) matched_at: Option<u64>,
    /// The driver's last whole listing as of its last idle time, and any that it has read since.
    pub(super) listings: Vec<BTreeSet<Place>>,
    pages: BTreeSet<Place>,
}

impl Mind {
    pub fn read_listing(&mut self, page: Vec<Place>, is_first: bool, is_last: bool) {
        if is_first {
            self.pages.clear();
        }
        self.pages.extend(page);
        if is_last {
            self.listings.push(std::mem::take(&mut self.pages));
        }
    }
}

/// A process at the moment at which it sent a request or a call.
pub struct Sender {
    pub process: usize,
    pub sent_at: Millis,
    pub serial: u64,
    pub(super) knew: Knowledge,
    pub(super) has_listed_since_restore: bool,
}

impl World {
    pub fn mind(&self, process: usize) -> &Mind {
        &self.replicas.processes[process].mind
    }

    pub fn sender(&mut self, process: usize) -> Sender {
        let (told, mut knew) = (self.mind(process).told, self.mind(process).known);
        knew.is_trivial |= told.is_trivial;
        let is_listed = |kind| told.has(kind, self.store.restored_at);
        Sender {
            has_listed_since_restore: WATCHED.into_iter().all(is_listed),
            process,
            sent_at: self.now(),
            serial: self.serial(),
            knew,
        }
    }

    pub fn show(&mut self, process: usize, born: u64) {
        let serial = self.serial();
        let shown = &mut self.replicas.processes[process].mind.shown;
        shown.entry(born).or_insert(serial);
    }

    pub fn tell_by_list(&mut self, process: usize, kind: Kind, revision: u64) {
        let told = &mut self.replicas.processes[process].mind.told.revisions[kind as usize];
        *told = revision.max(*told);
    }

    /// A watch cannot show that etcd went back.
    pub fn tell_by_watch(&mut self, process: usize, kind: Kind, revision: u64) {
        let restored_at = self.store.restored_at;
        if revision < restored_at || self.mind(process).told.has(kind, restored_at) {
            self.tell_by_list(process, kind, revision);
        }
    }

    pub fn note_idle(&mut self, process: usize) {
        let first = self.store.restored_at.max(1);
        let mind = &mut self.replicas.processes[process].mind;
        mind.known = mind.told;
        mind.listings.drain(..mind.listings.len().saturating_sub(1));
        if mind.known.has(Kind::Attachment, first) && mind.known.has(Kind::Volume, first) {
            (mind.matched_at).get_or_insert(mind.known.revisions[Kind::Volume as usize]);
        }
    }

    pub fn knows_all(&self, process: usize) -> bool {
        let known = self.mind(process).known;
        (WATCHED.into_iter()).all(|kind| known.has(kind, self.store.last_change(kind)))
    }

    /// Each state that it may take for the present one. `None` is that there is no such object.
    pub(super) fn believed(
        &self,
        knew: Knowledge,
        kind: Kind,
        name: &str,
    ) -> impl Iterator<Item = Option<&Object>> {
        self.store.since(kind, name, knew.revisions[kind as usize])
    }

    pub(super) fn believed_attachments(&self, knew: Knowledge) -> impl Iterator<Item = &Object> {
        let names = self.store.all_names_ever(Kind::Attachment);
        let states = names.flat_map(move |name| self.believed(knew, Kind::Attachment, name));
        states.flatten().filter(|it| it.is_ours())
    }

    /// Each ID that it may take the attachment's node to have.
    pub(super) fn believed_ids<'a>(
        &'a self,
        knew: Knowledge,
        attachment: &'a Object,
    ) -> impl Iterator<Item = Option<&'a str>> {
        let nodes = self.believed(knew, Kind::Node, attachment.node_name());
        nodes.map(|node| node?.node_id())
    }

    /// Each handle that it may take the attachment's source to have.
    pub(super) fn believed_handles<'a>(
        &'a self,
        knew: Knowledge,
        attachment: &'a Object,
    ) -> impl Iterator<Item = Option<&'a str>> {
        let name = attachment.volume_name().unwrap_or_default();
        let volumes = self.believed(knew, Kind::Volume, name);
        volumes.map(|volume| volume.unwrap_or(attachment).handle())
    }

    /// Whether the process has seen this handle in the attachment's source. With no record, that is
    /// all that it can go by.
    pub(super) fn may_guess(&self, process: usize, attachment: &Object, handle: &str) -> bool {
        let name = attachment.volume_name().unwrap_or_default();
        let volumes = self.store.since(Kind::Volume, name, 0).flatten();
        let seen = volumes.filter(|it| self.mind(process).shown.contains_key(&it.born));
        (seen.chain([attachment])).any(|it| it.handle() == Some(handle))
    }

    /// Whether nothing ever showed this process that the attachment stands for this disk: it has no
    /// record, and its PV had gone or changed before the process saw the two together.
    pub fn is_orphan_to(&self, process: usize, attachment: &Object, handle: &str) -> bool {
        let first_seen = self.mind(process).matched_at.unwrap_or(u64::MAX);
        let name = attachment.volume_name().unwrap_or_default();
        let volume = self.store.since(Kind::Volume, name, first_seen).next();
        let source = volume.flatten().unwrap_or(attachment);
        attachment.record().is_none() && source.handle() != Some(handle)
    }
}
