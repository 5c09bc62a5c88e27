//! This driver's objects, with indexes, and a note of each change that matters.
//!
//! ```text
//! CSINode ◀─ node ── VolumeAttachment ── by_volume ─▶ PersistentVolume
//!                          └─ by_handle ─▶ the other attachments of the same disk
//! ```

use std::{sync::Arc, time::Duration};

use super::{
    names,
    objects::{Attachment, Memory, PersistentVolume, Source},
    store::{Displaced, Freshness, Store, Ticket},
    watch::Change,
    wire,
};
use crate::{
    Name,
    index::Index,
    volume::{Sharing, Volume},
};

pub(crate) struct Cache {
    driver: Name,
    finalizer: String,
    attachments: Store<Attachment>,
    volumes: Store<PersistentVolume>,
    /// This driver's node ID on each node.
    nodes: Store<Name>,
    by_volume: Index,
    by_handle: Index,
    /// A list found the server away while another kind was listed.
    list_failed: bool,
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
        volume: Option<Name>,
    },
    /// An attachment can no longer have this disk, or not under every node ID that it could.
    LetGo {
        handle: Name,
        outwaited: bool,
    },
    Volume {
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
            volumes: Store::default(),
            nodes: Store::default(),
            by_volume: Index::default(),
            by_handle: Index::default(),
            list_failed: false,
            sharing: Sharing::default(),
            notes: Vec::new(),
        }
    }

    pub fn driver(&self) -> &Name {
        &self.driver
    }

    pub fn finalizer(&self) -> &str {
        &self.finalizer
    }

    pub fn attachments(&self) -> &Store<Attachment> {
        &self.attachments
    }

    pub fn volumes(&self) -> &Store<PersistentVolume> {
        &self.volumes
    }

    pub fn nodes(&self) -> &Store<Name> {
        &self.nodes
    }

    pub fn take_notes(&mut self) -> Vec<Note> {
        if self.list_failed && self.listed() == [true; 3] {
            self.list_failed = false;
            self.notes.push(Note::Away(Duration::ZERO));
        }
        std::mem::take(&mut self.notes)
    }

    pub fn naming_volume(&self, volume: &Name) -> impl Iterator<Item = &Name> + use<'_> {
        self.by_volume.get(volume)
    }

    pub fn with_handle(
        &self,
        handle: &Name,
    ) -> impl Iterator<Item = (&Name, &Attachment)> + use<'_> {
        self.by_handle
            .get(handle)
            .filter_map(|name| Some((name, self.attachments.get(name)?)))
    }

    pub fn persistent_volume(&self, attachment: &Attachment) -> Option<&PersistentVolume> {
        self.volumes.get(attachment.volume_name()?)
    }

    /// The volume that the attachment's source describes now.
    pub fn volume<'a>(&'a self, attachment: &'a Attachment) -> Option<&'a Arc<Volume>> {
        match &attachment.source {
            Source::Inline(volume) => Some(volume),
            _ => self.persistent_volume(attachment)?.volume.as_ref().ok(),
        }
    }

    /// The watches may lag behind the last leader's writes. `handover` is the last that it knew of
    /// the attachments. Gives false if they must be listed again.
    pub fn start_term(&mut self, handover: Option<u64>) -> bool {
        self.volumes
            .objects_mut()
            .for_each(|volume| volume.confirmed = false);
        self.attachments
            .objects_mut()
            .for_each(|attachment| attachment.memory.publishes.term_started());
        let caught_up = handover.is_some_and(|version| self.attachments.has_seen(version));
        if !caught_up {
            self.attachments.distrust();
        }
        caught_up
    }

    /// Each kind must be listed again before it counts.
    pub fn distrust(&mut self) {
        self.attachments.distrust();
        self.volumes.distrust();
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

    /// A release is on its way, and its reply may be lost.
    pub fn note_release(&mut self, volume: &str) {
        if let Some(volume) = self.volumes.get_mut(volume) {
            volume.confirmed = false;
        }
    }

    pub fn ask_about_attachment(&mut self, name: &Name) -> Ticket {
        self.attachments.ask(name)
    }

    pub fn ask_about_volume(&mut self, name: &Name) -> Ticket {
        self.volumes.ask(name)
    }

    pub fn attachments_changed(&mut self, change: Change<wire::VolumeAttachment>) {
        match change {
            Change::Away(pause) => self.away(self.attachments.is_listed(), pause),
            Change::ListStarts => self.attachments.start_list(),
            Change::Listed(page) => page
                .into_iter()
                .for_each(|object| self.put_attachment(object, false)),
            Change::ListEnds(version) => self
                .attachments
                .end_list(&version)
                .into_iter()
                .for_each(|gone| self.attachment_displaced(Some(gone))),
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

    fn listed(&self) -> [bool; 3] {
        [
            self.attachments.is_listed(),
            self.volumes.is_listed(),
            self.nodes.is_listed(),
        ]
    }

    /// A kind whose list keeps failing must not have the others listed again and again, so that
    /// waits until its list has ended. Their own watches may be silent, and notice nothing.
    fn away(&mut self, was_listed: bool, pause: Duration) {
        self.notes.extend(was_listed.then_some(Note::Away(pause)));
        self.list_failed |= self.listed().contains(&true);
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
        let known = [node, node.and_then(|node| self.nodes.get(node))];
        let share = |text: &str| {
            let known = known.into_iter().flatten().find(|name| ***name == *text);
            known
                .or_else(|| self.volumes.key(text))
                .cloned()
                .unwrap_or_else(|| text.into())
        };
        let attachment = Attachment::new(&meta, spec, &status, &self.finalizer, share);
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
            let (held, outwaited) = (old.holds_or_claims(), old.memory.outwaited);
            let mut holds = false;
            if let Some(new) = successor {
                anew = new.foreign != old.foreign || (old.record.is_err() && new.record.is_ok());
                let claiming = old.memory.claiming.clone();
                new.memory = Memory {
                    claiming: claiming.filter(|id| !new.terminating && !new.will_unpublish(id)),
                    orphan_of: old.memory.orphan_of.clone().filter(|_| new.is_inherited()),
                    ..old.memory
                };
                holds = new.holds_or_claims() && new.has_ids_of(&old);
                new.handle.clone_from(&old.handle);
            } else {
                let volume = old.volume_name().cloned();
                volume
                    .iter()
                    .for_each(|volume| self.by_volume.remove(volume, &name));
                old.handle
                    .iter()
                    .for_each(|handle| self.by_handle.remove(handle, &name));
                self.notes.push(Note::AttachmentGone {
                    name: name.clone(),
                    volume,
                });
            }
            if let Some(handle) = old.handle.filter(|_| held && !holds) {
                self.notes.push(Note::LetGo { handle, outwaited });
            }
        }
        if let Some(attachment) = self.attachments.get(&name) {
            if let Some(volume) = attachment.volume_name() {
                self.by_volume.insert(volume, &name);
            }
            self.index_handle(&name);
            self.notes.push(Note::Attachment { name, anew });
        }
    }

    fn index_handle(&mut self, name: &Name) {
        let Some(attachment) = self.attachments.get(name) else {
            return;
        };
        let volume = attachment
            .memory
            .orphan_of
            .as_ref()
            .or(self.volume(attachment));
        let recorded = attachment.valid_record().map(|record| &record.handle);
        // A restore of etcd can undo the record, while the cached PV is still a later one.
        let known = attachment.handle.as_ref();
        let known = known.filter(|_| attachment.is_inherited());
        let handle = recorded.or(known).or(volume.map(|volume| &volume.handle));
        if handle == attachment.handle.as_ref() {
            return;
        }
        let (handle, held) = (handle.cloned(), attachment.holds_or_claims());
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

    pub fn volumes_changed(&mut self, change: Change<wire::PersistentVolume>) {
        match change {
            Change::Away(pause) => self.away(self.volumes.is_listed(), pause),
            Change::ListStarts => self.volumes.start_list(),
            Change::Listed(page) => page
                .into_iter()
                .for_each(|object| self.put_volume(object, false)),
            Change::ListEnds(version) => self
                .volumes
                .end_list(&version)
                .into_iter()
                .for_each(|gone| self.volume_displaced(Some(gone))),
            Change::Applied(object) if self.volumes.watch_brings(&object.metadata, false) => {
                self.put_volume(object, false)
            }
            Change::Deleted(object) if self.volumes.watch_brings(&object.metadata, true) => {
                let gone = self.volumes.remove(&object.metadata.name);
                self.volume_displaced(gone);
            }
            Change::Applied(_) | Change::Deleted(_) => {}
        }
    }

    /// `uid` is that of the PV that was cached when the request was sent. Gives false if the cache
    /// may still be behind the reply.
    pub fn volume_replied(
        &mut self,
        name: &str,
        uid: Option<&str>,
        ticket: Ticket,
        found: Found<wire::PersistentVolume>,
    ) -> bool {
        let freshness = self.volumes.answer(name, ticket, found.meta());
        match found {
            _ if freshness == Freshness::Unknown => return false,
            Found::Object(object) if !object.metadata.is_gone() => {
                let meta = &object.metadata;
                let holder = meta
                    .finalizers
                    .contains(&self.finalizer)
                    .then(|| meta.uid.clone());
                if freshness != Freshness::Known {
                    self.put_volume(*object, freshness == Freshness::Ahead);
                }
                let is_held = self.volumes.uid(name).map(|uid| &**uid) == holder.as_deref();
                if let Some(volume) = self.volumes.get_mut(name) {
                    volume.confirmed = is_held && volume.has_finalizer;
                }
            }
            Found::Object(_) | Found::Gone => {
                let gone = uid.and_then(|uid| self.volumes.bury(name, uid));
                self.volume_displaced(gone);
            }
            Found::NoAnswer => {}
        }
        true
    }

    fn put_volume(
        &mut self,
        wire::PersistentVolume {
            metadata: meta,
            spec,
        }: wire::PersistentVolume,
        ahead: bool,
    ) {
        let name: Name = meta.name.as_str().into();
        let named = self.by_volume.key(&name).cloned();
        let ours = named.is_some()
            || spec.driver() == Some(&self.driver)
            || meta.finalizers.contains(&self.finalizer);
        let displaced = if ours {
            let volume = PersistentVolume::new(
                &meta,
                spec,
                &self.driver,
                &self.finalizer,
                &mut self.sharing,
            );
            let (name, uid) = (named.unwrap_or(name), meta.uid.as_str().into());
            Some(self.volumes.put(name, uid, &meta, ahead, volume))
        } else {
            self.volumes.remove(&name)
        };
        self.volume_displaced(displaced);
    }

    fn volume_displaced(&mut self, displaced: Option<Displaced<PersistentVolume>>) {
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
        match (old, self.volumes.get_mut(&name).filter(|_| same_object)) {
            (Some(old), Some(new)) => {
                new.confirmed = old.confirmed && new.has_finalizer;
                anew = new.terminating != old.terminating || new.volume != old.volume;
            }
            (old, _) => lost = old.and_then(|old| old.volume.ok()),
        }
        for attachment_name in self.by_volume.get(&name).cloned().collect::<Vec<_>>() {
            if let Some(attachment) = self.attachments.get_mut(&attachment_name)
                && attachment.is_inherited()
                && attachment.memory.orphan_of.is_none()
                && attachment.handle.as_ref() == lost.as_ref().map(|volume| &volume.handle)
            {
                attachment.memory.orphan_of.clone_from(&lost);
            }
            self.index_handle(&attachment_name);
        }
        self.notes.push(Note::Volume { name, anew });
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
        let (name, uid) = (meta.name.as_str().into(), meta.uid.as_str().into());
        let displaced = match node.node_id(&self.driver) {
            Some(id) => Some(self.nodes.put(name, uid, meta, false, id.into())),
            None => self.nodes.remove(&name),
        };
        self.node_displaced(displaced);
    }

    fn node_displaced(&mut self, displaced: Option<Displaced<Name>>) {
        if let Some(Displaced { name, old, .. }) = displaced
            && old.as_ref() != self.nodes.get(&name)
        {
            self.notes.push(Note::Node { name });
        }
    }
}
