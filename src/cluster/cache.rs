//! This driver's objects, with indexes, and a note of each change that matters.
//!
//! ```text
//! CSINode ◀─ node ── VolumeAttachment ── by_volume ─▶ PersistentVolume
//!                          └─ by_handle ─▶ the other attachments of the same disk
//! ```

use std::{collections::BTreeSet, sync::Arc};

use super::{
    names,
    objects::{Attachment, PersistentVolume, Source},
    requests::Target,
    store::{Displaced, Origin, Store},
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
    /// PVs being fetched, whose deletion has not been seen meanwhile.
    fetching: BTreeSet<Name>,
    sharing: Sharing,
    notes: Vec<Note>,
}

/// `anew` marks a change by someone else that may end a failure, so that it cuts a backoff short.
pub(crate) enum Note {
    Attachment {
        name: Name,
        anew: bool,
    },
    AttachmentGone {
        name: Name,
        volume: Option<Name>,
    },
    /// An attachment can no longer have this disk, or not under every node ID that it could.
    LetGo {
        handle: Name,
    },
    Volume {
        name: Name,
        anew: bool,
    },
    Node {
        name: Name,
    },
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
            fetching: BTreeSet::new(),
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
        std::mem::take(&mut self.notes)
    }

    pub fn attachment_target(&self, name: &str) -> Option<Target<'_>> {
        let entry = self.attachments.entry(name)?;
        Some(Target::attachment(name, &entry.uid, entry.version))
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
        let caught_up = handover.is_some_and(|version| self.attachments.has_seen(version));
        if !caught_up {
            self.attachments.distrust();
        }
        caught_up
    }

    pub fn note_claim(&mut self, name: &str, node_id: &Name) {
        if let Some(attachment) = self.attachments.get_mut(name) {
            attachment.claiming = Some(node_id.clone());
        }
    }

    /// A release is on its way, and its reply may be lost.
    pub fn note_release(&mut self, volume: &str) {
        if let Some(volume) = self.volumes.get_mut(volume) {
            volume.confirmed = false;
        }
    }

    pub fn note_fetch(&mut self, volume: &Name) {
        self.fetching.insert(volume.clone());
    }

    /// Whether the fetch's reply can be trusted to add the PV.
    pub fn end_fetch(&mut self, volume: &str) -> bool {
        self.fetching.remove(volume)
    }

    pub fn attachments_changed(&mut self, change: Change<wire::VolumeAttachment>) {
        if let Change::Applied(object) | Change::Deleted(object) = &change {
            self.attachments.watched(&object.metadata);
        }
        match change {
            Change::ListStarts => self.attachments.start_list(),
            Change::Listed(page) => page
                .into_iter()
                .for_each(|object| self.apply_attachment(object, Origin::List)),
            Change::ListEnds(version) => self
                .attachments
                .end_list(version)
                .into_iter()
                .for_each(|gone| self.attachment_displaced(Some(gone))),
            Change::Applied(object) => self.apply_attachment(object, Origin::Watch),
            Change::Deleted(object) => {
                let gone = self.attachments.remove(&object.metadata);
                self.attachment_displaced(gone);
            }
        }
    }

    pub fn attachment_replied(&mut self, object: wire::VolumeAttachment) {
        if object.metadata.is_gone() {
            self.bury_attachment(&object.metadata.name, &object.metadata.uid);
        } else {
            self.apply_attachment(object, Origin::Reply);
        }
    }

    pub fn bury_attachment(&mut self, name: &str, uid: &str) {
        let gone = self.attachments.bury(name, uid);
        self.attachment_displaced(gone);
    }

    fn apply_attachment(&mut self, object: wire::VolumeAttachment, origin: Origin) {
        let wire::VolumeAttachment {
            metadata: meta,
            spec,
            status,
        } = object;
        if !self.attachments.admits(&meta, origin) {
            return;
        }
        if spec.attacher != *self.driver {
            let gone = self.attachments.remove(&meta);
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
        let displaced = self
            .attachments
            .put(meta.name.as_str().into(), &meta, origin, attachment);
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
            let held = old.holds_or_claims();
            let mut holds = false;
            if let Some(new) = successor {
                anew = new.foreign != old.foreign || (old.record.is_err() && new.record.is_ok());
                let is_claimed =
                    |id: &Name| new.has_finalizer && new.recorded_ids().any(|known| known == id);
                new.claiming =
                    (old.claiming.clone()).filter(|id| !new.terminating && !is_claimed(id));
                holds = new.holds_or_claims() && new.has_ids_of(&old);
                new.orphan_of = old.orphan_of.filter(|_| new.is_inherited());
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
                self.notes.push(Note::LetGo { handle });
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
        let volume = attachment.orphan_of.as_ref().or(self.volume(attachment));
        let recorded = attachment.valid_record().map(|record| &record.handle);
        let handle = recorded.or(volume.map(|volume| &volume.handle));
        if handle == attachment.handle.as_ref() {
            return;
        }
        let (handle, held) = (handle.cloned(), attachment.holds_or_claims());
        handle
            .iter()
            .for_each(|handle| self.by_handle.insert(handle, name));
        let old = self
            .attachments
            .get_mut(name)
            .and_then(|attachment| std::mem::replace(&mut attachment.handle, handle));
        if let Some(handle) = old {
            self.by_handle.remove(&handle, name);
            self.notes.extend(held.then_some(Note::LetGo { handle }));
        }
    }

    pub fn volumes_changed(&mut self, change: Change<wire::PersistentVolume>) {
        match change {
            Change::ListStarts => self.volumes.start_list(),
            Change::Listed(page) => page
                .into_iter()
                .for_each(|object| self.apply_volume(object, Origin::List)),
            Change::ListEnds(version) => {
                self.fetching.clear();
                self.volumes
                    .end_list(version)
                    .into_iter()
                    .for_each(|gone| self.volume_displaced(Some(gone)));
            }
            Change::Applied(object) => self.apply_volume(object, Origin::Watch),
            Change::Deleted(object) => {
                self.fetching.remove(object.metadata.name.as_str());
                let gone = self.volumes.remove(&object.metadata);
                self.volume_displaced(gone);
            }
        }
    }

    /// `may_add` comes from [`Self::end_fetch`].
    pub fn volume_replied(&mut self, object: wire::PersistentVolume, may_add: bool) {
        let (name, uid) = (object.metadata.name.clone(), object.metadata.uid.clone());
        if object.metadata.is_gone() {
            return self.bury_volume(&name, &uid);
        }
        if self.volumes.admits(&object.metadata, Origin::Reply)
            || (may_add && self.volumes.key(&name).is_none())
        {
            self.put_volume(object, Origin::Reply);
        }
        // What is cached now is at least as new as the reply.
        if let Some(volume) = self.volumes.get_mut(&name) {
            volume.confirmed = true;
        }
    }

    pub fn bury_volume(&mut self, name: &str, uid: &str) {
        let gone = self.volumes.bury(name, uid);
        self.volume_displaced(gone);
    }

    fn apply_volume(&mut self, object: wire::PersistentVolume, origin: Origin) {
        if self.volumes.admits(&object.metadata, origin) {
            self.put_volume(object, origin);
        }
    }

    fn put_volume(
        &mut self,
        wire::PersistentVolume {
            metadata: meta,
            spec,
        }: wire::PersistentVolume,
        origin: Origin,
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
            Some(
                self.volumes
                    .put(named.unwrap_or(name), &meta, origin, volume),
            )
        } else {
            self.volumes.remove(&meta)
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
                new.confirmed = old.confirmed;
                anew = new.terminating != old.terminating || new.volume != old.volume;
            }
            (old, _) => lost = old.and_then(|old| old.volume.ok()),
        }
        for attachment_name in self.by_volume.get(&name).cloned().collect::<Vec<_>>() {
            if let Some(attachment) = self.attachments.get_mut(&attachment_name)
                && attachment.is_inherited()
                && attachment.orphan_of.is_none()
            {
                attachment.orphan_of.clone_from(&lost);
            }
            self.index_handle(&attachment_name);
        }
        self.notes.push(Note::Volume { name, anew });
    }

    pub fn nodes_changed(&mut self, change: Change<wire::CsiNode>) {
        match change {
            Change::ListStarts => self.nodes.start_list(),
            Change::Listed(page) => page
                .iter()
                .for_each(|object| self.apply_node(object, Origin::List)),
            Change::ListEnds(version) => self
                .nodes
                .end_list(version)
                .into_iter()
                .for_each(|gone| self.node_displaced(Some(gone))),
            Change::Applied(object) => self.apply_node(&object, Origin::Watch),
            Change::Deleted(object) => {
                let gone = self.nodes.remove(&object.metadata);
                self.node_displaced(gone);
            }
        }
    }

    fn apply_node(&mut self, node: &wire::CsiNode, origin: Origin) {
        let meta = &node.metadata;
        if !self.nodes.admits(meta, origin) {
            return;
        }
        let displaced = match node.node_id(&self.driver) {
            Some(id) => Some(
                self.nodes
                    .put(meta.name.as_str().into(), meta, origin, id.into()),
            ),
            None => self.nodes.remove(meta),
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
