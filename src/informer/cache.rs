//! This driver's objects, with indexes, and a note of each change that matters.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    index::Index,
    store::{Displaced, Freshness, Store, Ticket},
};
use crate::model::{
    Attachment, Change, Memory, Name, NodeId, Publishes, Pv, Source, VolumeHandle, names,
    volume::{CsiVolume, Sharing},
    wire,
};

pub(crate) struct Cache {
    driver: Name,
    finalizer: String,
    attachments: Store<Attachment>,
    pvs: Store<Pv>,
    /// This driver's node ID on each node.
    nodes: Store<NodeId>,
    by_pv: Index<Name>,
    by_handle: Index<VolumeHandle>,
    /// A list found the server away while another kind was listed.
    list_failed: bool,
    /// PVs that went during a list of attachments, which may yet bring one that names them.
    lost_pvs: BTreeMap<Name, Pv>,
    sharing: Sharing,
    notes: Vec<Note>,
}

/// `anew` marks a change by someone else that may end a failure, so that it cuts a backoff short.
pub(crate) enum Note {
    /// The API server was away, so any of the three kinds may have gone back to a backup.
    Away(Duration),
    Attachment {
        name: Name,
        anew: bool,
    },
    /// What is remembered of an attachment on this node has changed.
    Memory {
        node: Name,
    },
    AttachmentGone {
        name: Name,
        pv: Option<Name>,
    },
    /// An attachment can no longer have this disk, or not under every node ID that it could.
    LetGo {
        handle: VolumeHandle,
        outwaited: bool,
    },
    Pv {
        name: Name,
        anew: bool,
    },
    Node {
        name: Name,
    },
}

/// What a request about one object brought.
pub(crate) enum Found<T> {
    Object(Box<T>),
    Gone,
    NoAnswer,
}

impl<T: wire::Object> Found<T> {
    fn meta(&self) -> Option<&wire::Meta> {
        match self {
            Self::Object(object) => Some(object.meta()),
            Self::Gone | Self::NoAnswer => None,
        }
    }
}

impl Cache {
    pub fn new(driver: Name) -> Self {
        Self {
            finalizer: names::finalizer(&driver),
            driver,
            attachments: Store::default(),
            pvs: Store::default(),
            nodes: Store::default(),
            by_pv: Index::default(),
            by_handle: Index::default(),
            list_failed: false,
            lost_pvs: BTreeMap::new(),
            sharing: Sharing::default(),
            notes: Vec::new(),
        }
    }

    pub fn driver(&self) -> &Name {
        &self.driver
    }

    pub fn attachments(&self) -> &Store<Attachment> {
        &self.attachments
    }

    pub fn pvs(&self) -> &Store<Pv> {
        &self.pvs
    }

    pub fn nodes(&self) -> &Store<NodeId> {
        &self.nodes
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        if self.list_failed && self.listed() == [true; 3] {
            self.list_failed = false;
            self.notes.push(Note::Away(Duration::ZERO));
        }
        std::mem::take(&mut self.notes)
    }

    pub fn naming_pv(&self, pv: &Name) -> impl Iterator<Item = &Name> + use<'_> {
        self.by_pv.get(pv)
    }

    pub fn with_handle(
        &self,
        handle: &VolumeHandle,
    ) -> impl Iterator<Item = (&Name, &Attachment)> + use<'_> {
        self.by_handle
            .get(handle)
            .filter_map(|name| Some((name, self.attachments.get(name)?)))
    }

    pub fn pv(&self, attachment: &Attachment) -> Option<&Pv> {
        self.pvs.get(attachment.pv_name()?)
    }

    /// The volume that the attachment's source describes now.
    pub fn volume<'a>(&'a self, attachment: &'a Attachment) -> Option<&'a Arc<CsiVolume>> {
        match &attachment.source {
            Source::Inline(volume) => Some(volume),
            _ => self.pv(attachment)?.volume.as_ref().ok(),
        }
    }

    /// The watches may lag behind the last leader's writes. `handover` is the last that it knew of
    /// the attachments. Gives false if they must be listed again.
    pub fn start_term(&mut self, handover: Option<u64>) -> bool {
        self.pvs.objects_mut().for_each(|pv| pv.confirmed = false);
        for Attachment { memory, .. } in self.attachments.objects_mut() {
            // Another replica may have published since.
            if memory.publishes != Publishes::Unknown {
                memory.publishes = Publishes::MayHaveWorked;
            }
        }
        let caught_up = handover.is_some_and(|version| self.attachments.has_seen(version));
        if !caught_up {
            self.attachments.distrust();
        }
        caught_up
    }

    /// Each kind must be listed again before it counts.
    pub fn distrust(&mut self) {
        self.attachments.distrust();
        self.pvs.distrust();
        self.nodes.distrust();
        self.list_failed = false;
    }

    /// Changes what this process remembers of an attachment, unless that has been replaced.
    pub fn remember(&mut self, name: &Name, uid: &str, change: impl FnOnce(&mut Memory)) {
        if let Some(attachment) = self.attachments.get_mut(name)
            && *attachment.uid == *uid
        {
            change(&mut attachment.memory);
            self.notes.push(Note::Memory {
                node: attachment.node.clone(),
            });
        }
    }

    /// Our finalizer is being removed from the PV, and the reply may be lost.
    pub fn doubt_finalizer(&mut self, pv: &str) {
        if let Some(pv) = self.pvs.get_mut(pv) {
            pv.confirmed = false;
        }
    }

    pub fn ask_about_attachment(&mut self, name: &Name) -> Ticket {
        self.attachments.ask(name)
    }

    pub fn ask_about_pv(&mut self, name: &Name) -> Ticket {
        self.pvs.ask(name)
    }

    pub fn attachments_changed(&mut self, change: Change<wire::VolumeAttachment>) {
        match change {
            Change::Away(pause) => self.away(self.attachments.is_listed(), pause),
            Change::ListStarts => self.attachments.start_list(),
            Change::Listed(page) => page
                .into_iter()
                .for_each(|object| self.put_attachment(object, false)),
            Change::ListEnds(version) => {
                for gone in self.attachments.end_list(&version) {
                    self.attachment_displaced(Some(gone));
                }
                for (name, lost) in std::mem::take(&mut self.lost_pvs) {
                    self.pair_attachments(&name, Some(&lost), true);
                }
            }
            Change::Applied(object) if self.attachments.watch_brings(&object.metadata, false) => {
                self.put_attachment(object, false)
            }
            Change::Deleted(object) if self.attachments.watch_brings(&object.metadata, true) => {
                let gone = self.attachments.remove(&object.metadata.name);
                self.attachment_displaced(gone);
            }
            Change::Applied(_) | Change::Deleted(_) => {}
        }
    }

    /// Whether attachments, PVs and nodes each have a whole list.
    pub fn listed(&self) -> [bool; 3] {
        [
            self.attachments.is_listed(),
            self.pvs.is_listed(),
            self.nodes.is_listed(),
        ]
    }

    /// One kind found the server away, so all three must be listed again. If that kind was in the
    /// middle of a list, this waits until the list ends: one that keeps failing would otherwise have
    /// the other two listed without end.
    fn away(&mut self, was_listed: bool, pause: Duration) {
        if was_listed {
            self.notes.push(Note::Away(pause));
        } else {
            self.list_failed |= self.listed().contains(&true);
        }
    }

    /// Gives false if the cache may still be behind the reply.
    pub fn attachment_replied(
        &mut self,
        name: &str,
        uid: &str,
        ticket: Ticket,
        found: Found<wire::VolumeAttachment>,
    ) -> bool {
        let freshness = self.attachments.answer(name, ticket, found.meta());
        match found {
            _ if freshness == Freshness::Unknown => return false,
            Found::Object(object)
                if !object.metadata.is_gone() && object.spec.attacher == *self.driver =>
            {
                if freshness == Freshness::Ahead {
                    self.put_attachment(*object, true);
                }
            }
            Found::Object(_) | Found::Gone => {
                let gone = self.attachments.bury(name, uid);
                self.attachment_displaced(gone);
            }
            Found::NoAnswer => {}
        }
        true
    }

    fn put_attachment(&mut self, object: wire::VolumeAttachment, ahead: bool) {
        let wire::VolumeAttachment {
            metadata: meta,
            spec,
            status,
        } = object;
        if spec.attacher != *self.driver {
            let gone = self.attachments.remove(&meta.name);
            return self.attachment_displaced(gone);
        }
        let node = self.nodes.key(&spec.node_name);
        let share = |text: &str| {
            let known = node
                .filter(|node| ***node == *text)
                .or_else(|| self.pvs.key(text));
            known.cloned().unwrap_or_else(|| text.into())
        };
        let node_id = self.nodes.get(&spec.node_name);
        let share_id = |text: &str| {
            let known = node_id.filter(|id| ***id == *text);
            known.cloned().unwrap_or_else(|| text.into())
        };
        let attachment = Attachment::new(&meta, spec, &status, &self.finalizer, share, share_id);
        let (name, uid) = (meta.name.as_str().into(), attachment.uid.clone());
        let displaced = self.attachments.put(name, uid, &meta, ahead, attachment);
        self.attachment_displaced(Some(displaced));
    }

    fn attachment_displaced(&mut self, displaced: Option<Displaced<Attachment>>) {
        let Some(Displaced {
            name,
            old,
            same_object,
        }) = displaced
        else {
            return;
        };
        let mut anew = true;
        if let Some(old) = old {
            let successor = self.attachments.get_mut(&name).filter(|_| same_object);
            let (held, outwaited) = (old.may_hold_disk_soon(), old.memory.outwaited);
            let mut holds = false;
            if let Some(new) = successor {
                anew = new.foreign != old.foreign || (old.record.is_err() && new.record.is_ok());
                let adding_id = old.memory.adding_id.clone();
                new.memory = Memory {
                    adding_id: adding_id.filter(|id| !new.terminating && !new.will_unpublish(id)),
                    orphan_of: old.memory.orphan_of.clone().filter(|_| new.has_finalizer),
                    ..old.memory
                };
                holds = new.may_hold_disk_soon() && new.has_ids_of(&old);
                new.handle.clone_from(&old.handle);
            } else {
                let pv = old.pv_name().cloned();
                pv.iter().for_each(|pv| self.by_pv.remove(pv, &name));
                old.handle
                    .iter()
                    .for_each(|handle| self.by_handle.remove(handle, &name));
                self.notes.push(Note::AttachmentGone {
                    name: name.clone(),
                    pv,
                });
            }
            if let Some(handle) = old.handle.filter(|_| held && !holds) {
                self.notes.push(Note::LetGo { handle, outwaited });
            }
        }
        if let Some(attachment) = self.attachments.get(&name) {
            if let Some(pv) = attachment.pv_name() {
                self.by_pv.insert(pv, &name);
            }
            self.index_handle(&name);
            self.notes.push(Note::Attachment { name, anew });
        }
    }

    fn index_handle(&mut self, name: &Name) {
        let Some(attachment) = self.attachments.get(name) else {
            return;
        };
        let volume = (attachment.memory.orphan_of.as_ref()).or(self.volume(attachment));
        let recorded = attachment.valid_record().map(|record| &record.handle);
        let handle = recorded.or(volume.map(|volume| &volume.handle));
        if handle == attachment.handle.as_ref() {
            return;
        }
        let (handle, held) = (handle.cloned(), attachment.may_hold_disk_soon());
        let outwaited = attachment.memory.outwaited;
        handle
            .iter()
            .for_each(|handle| self.by_handle.insert(handle, name));
        let old = self
            .attachments
            .get_mut(name)
            .and_then(|attachment| std::mem::replace(&mut attachment.handle, handle));
        if let Some(handle) = old {
            self.by_handle.remove(&handle, name);
            self.notes
                .extend(held.then_some(Note::LetGo { handle, outwaited }));
        }
    }

    pub fn pvs_changed(&mut self, change: Change<wire::PersistentVolume>) {
        match change {
            Change::Away(pause) => self.away(self.pvs.is_listed(), pause),
            Change::ListStarts => self.pvs.start_list(),
            Change::Listed(page) => page
                .into_iter()
                .for_each(|object| self.put_pv(object, false)),
            Change::ListEnds(version) => self
                .pvs
                .end_list(&version)
                .into_iter()
                .for_each(|gone| self.pv_displaced(Some(gone))),
            Change::Applied(object) if self.pvs.watch_brings(&object.metadata, false) => {
                self.put_pv(object, false)
            }
            Change::Deleted(object) if self.pvs.watch_brings(&object.metadata, true) => {
                let gone = self.pvs.remove(&object.metadata.name);
                self.pv_displaced(gone);
            }
            Change::Applied(_) | Change::Deleted(_) => {}
        }
    }

    /// `uid` is that of the PV that was cached when the request was sent. Gives false if the cache
    /// may still be behind the reply.
    pub fn pv_replied(
        &mut self,
        name: &str,
        uid: Option<&str>,
        ticket: Ticket,
        found: Found<wire::PersistentVolume>,
    ) -> bool {
        let freshness = self.pvs.answer(name, ticket, found.meta());
        match found {
            _ if freshness == Freshness::Unknown => return false,
            Found::Object(object) if !object.metadata.is_gone() => {
                let meta = &object.metadata;
                let holder = meta
                    .finalizers
                    .contains(&self.finalizer)
                    .then(|| meta.uid.clone());
                if freshness != Freshness::Known {
                    self.put_pv(*object, freshness == Freshness::Ahead);
                }
                let is_same = self.pvs.uid(name).map(|uid| &**uid) == holder.as_deref();
                if let Some(pv) = self.pvs.get_mut(name) {
                    pv.confirmed = is_same && pv.has_finalizer;
                }
            }
            Found::Object(_) | Found::Gone => {
                let gone = uid.and_then(|uid| self.pvs.bury(name, uid));
                self.pv_displaced(gone);
            }
            Found::NoAnswer => {}
        }
        true
    }

    fn put_pv(
        &mut self,
        wire::PersistentVolume {
            metadata: meta,
            spec,
        }: wire::PersistentVolume,
        ahead: bool,
    ) {
        let name: Name = meta.name.as_str().into();
        let named = self.by_pv.key(&name).cloned();
        let ours = named.is_some()
            || spec.driver() == Some(&self.driver)
            || meta.finalizers.contains(&self.finalizer);
        let displaced = if ours {
            let pv = Pv::new(
                &meta,
                spec,
                &self.driver,
                &self.finalizer,
                &mut self.sharing,
            );
            let (name, uid) = (named.unwrap_or(name), meta.uid.as_str().into());
            Some(self.pvs.put(name, uid, &meta, ahead, pv))
        } else {
            self.pvs.remove(&name)
        };
        self.pv_displaced(displaced);
    }

    fn pv_displaced(&mut self, displaced: Option<Displaced<Pv>>) {
        let Some(Displaced {
            name,
            old,
            same_object,
        }) = displaced
        else {
            return;
        };
        let mut anew = true;
        let mut lost = None;
        match (old, self.pvs.get_mut(&name).filter(|_| same_object)) {
            (Some(old), Some(new)) => {
                new.confirmed = old.confirmed && new.has_finalizer;
                anew = new.terminating != old.terminating || new.volume != old.volume;
            }
            (old, _) => lost = old,
        }
        self.pair_attachments(&name, lost.as_ref(), !self.pvs.is_listed());
        if let Some(lost) = lost.filter(|pv| pv.has_finalizer && !self.attachments.is_listed()) {
            self.lost_pvs.entry(name.clone()).or_insert(lost);
        }
        self.notes.push(Note::Pv { name, anew });
    }

    /// Works out again which disk each attachment of this PV stands for.
    fn pair_attachments(&mut self, pv: &Name, lost: Option<&Pv>, by_list: bool) {
        for name in self.by_pv.get(pv).cloned().collect::<Vec<_>>() {
            if let Some(attachment) = self.attachments.get_mut(&name) {
                attachment.remember_own_pv(lost, self.pvs.get(pv), by_list);
            }
            self.index_handle(&name);
        }
    }

    /// No request is about a CSINode, so the watch is never overtaken.
    pub fn nodes_changed(&mut self, change: Change<wire::CsiNode>) {
        match change {
            Change::Away(pause) => self.away(self.nodes.is_listed(), pause),
            Change::ListStarts => self.nodes.start_list(),
            Change::Listed(page) => page.iter().for_each(|object| self.put_node(object)),
            Change::ListEnds(version) => self
                .nodes
                .end_list(&version)
                .into_iter()
                .for_each(|gone| self.node_displaced(Some(gone))),
            Change::Applied(object) => self.put_node(&object),
            Change::Deleted(object) => {
                let gone = self.nodes.remove(&object.metadata.name);
                self.node_displaced(gone);
            }
        }
    }

    fn put_node(&mut self, node: &wire::CsiNode) {
        let meta = &node.metadata;
        let (name, uid): (Name, Name) = (meta.name.as_str().into(), meta.uid.as_str().into());
        let displaced = match node.node_id(&self.driver) {
            Some(id) => Some(self.nodes.put(name, uid, meta, false, id.into())),
            None => self.nodes.remove(&name),
        };
        self.node_displaced(displaced);
    }

    fn node_displaced(&mut self, displaced: Option<Displaced<NodeId>>) {
        if let Some(Displaced { name, old, .. }) = displaced
            && old.as_ref() != self.nodes.get(&name)
        {
            self.notes.push(Note::Node { name });
        }
    }
}
