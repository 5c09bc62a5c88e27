//! What the cache keeps of a VolumeAttachment.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    Name, NodeId, Pv, Unusable, VolumeHandle,
    names::NODE_ID_ANNOTATION,
    record::{self, Annotations, Record, RecordError},
    volume::{CsiVolume, VolumeError},
    wire::{self, Meta},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Direction {
    Attach,
    Detach,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Attach, Self::Detach];

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::Attach => "attach",
            Self::Detach => "detach",
        }
    }
}

pub(crate) struct Attachment {
    pub uid: Name,
    pub node: Name,
    pub source: Source,
    pub terminating: bool,
    pub has_finalizer: bool,
    /// Whether the list and the map exist, whoever's entries they hold. A patch must know.
    has_any_finalizer: bool,
    has_any_annotation: bool,
    pub attached: bool,
    pub has_attach_error: bool,
    pub has_detach_error: bool,
    /// The Go sidecar's annotation: the ID of the latest Publish. Like the record, it is `None` if
    /// it was copied from another object.
    pub node_id: Option<NodeId>,
    pub record: Result<Option<Box<Record>>, RecordError>,
    /// The annotations' text, where the two fields above would not give it back.
    unusual: Option<Box<Annotations>>,
    created_at: i64,
    /// When it was created or, once terminating, deleted: seconds since the epoch.
    pub asked_at: i64,
    /// A digest of the metadata that others write, whose change is a request to try again.
    pub foreign: u64,
    pub memory: Memory,
    /// The disk that it stands for, as far as the cache can tell. The cache keeps this up.
    pub handle: Option<VolumeHandle>,
}

/// The attachment as the cache had it. A write is refused if what it depends on has changed since.
pub(crate) struct Seen {
    pub direction: Direction,
    pub attached: bool,
    pub has_finalizer: bool,
    pub has_any_finalizer: bool,
    pub has_any_annotation: bool,
    pub annotations: Annotations,
}

/// What this process alone knows of an attachment. Losing it costs time, but never safety.
#[derive(Default)]
pub(crate) struct Memory {
    /// The volume of its own PV, once that has gone. It stands in for a record.
    pub orphan_of: Option<Arc<CsiVolume>>,
    pub lost_pv_created_at: i64,
    /// A node ID that a write of ours is adding to the record, and may have added already.
    pub adding_id: Option<NodeId>,
    pub publishes: Publishes,
    /// Another attachment has waited for this one for all of `--old-node-wait`.
    pub outwaited: bool,
}

/// What came of an attachment's Publishes, if this process has seen them all.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Publishes {
    #[default]
    Unknown,
    /// This process added the finalizer, and has sent none.
    NoneSent,
    /// One is in flight, and any before it was refused.
    InFlight,
    /// Each ended in NOT_FOUND or INVALID_ARGUMENT.
    Refused,
    MayHaveWorked,
}

pub(crate) enum Source {
    Pv(Name),
    Inline(Arc<CsiVolume>),
    Invalid(Box<Unusable<SourceError>>),
}

#[derive(Clone, PartialEq, Debug, thiserror::Error)]
pub(crate) enum SourceError {
    #[error("the source must be exactly one of persistentVolumeName and inlineVolumeSpec")]
    Ambiguous,
    #[error("inlineVolumeSpec: {0}")]
    Inline(VolumeError),
}

impl Attachment {
    /// `share` and `share_id` give an equal value that is already in memory, or a new one.
    pub fn new(
        meta: &Meta,
        spec: wire::AttachmentSpec,
        status: &wire::AttachmentStatus,
        finalizer: &str,
        share: impl Fn(&str) -> Name,
        share_id: impl Fn(&str) -> NodeId,
    ) -> Self {
        let inline = spec.source.inline_volume_spec;
        let options = inline.iter().flat_map(|spec| spec.mount_options.clone());
        let options = options.collect();
        let source = match (spec.source.persistent_volume_name, inline) {
            (Some(name), None) if !name.is_empty() => Source::Pv(share(&name)),
            (None, Some(inline)) => match CsiVolume::from_inline(*inline) {
                Ok(volume) => Source::Inline(Arc::new(volume)),
                Err(error) => Source::Invalid(Unusable::new(SourceError::Inline(error), options)),
            },
            _ => Source::Invalid(Unusable::new(SourceError::Ambiguous, options)),
        };
        let uid: Name = meta.uid.as_str().into();
        let has_finalizer = meta.finalizers.iter().any(|name| name == finalizer);
        let annotations = Annotations {
            node_id: meta.annotations.get(NODE_ID_ANNOTATION).cloned(),
            record: meta.annotations.get(record::ANNOTATION).cloned(),
        };
        let (node_id, mut record) = annotations.own(&uid, has_finalizer);
        if let Ok(Some(record)) = &mut record {
            record.node_ids.iter_mut().for_each(|id| *id = share_id(id));
            record.uid.iter_mut().for_each(|own| own.clone_from(&uid));
        }
        let (created, deleted) = (&meta.creation_timestamp, &meta.deletion_timestamp);
        // Without a time that can be read, it counts as just made, or just asked for.
        let second = |text: Option<&str>| wire::time(text).unwrap_or(Timestamp::MAX).as_second();
        let mut attachment = Self {
            uid,
            node: share(&spec.node_name),
            source,
            terminating: meta.deletion_timestamp.is_some(),
            has_finalizer,
            has_any_finalizer: !meta.finalizers.is_empty(),
            has_any_annotation: !meta.annotations.is_empty(),
            attached: status.attached,
            has_attach_error: status.attach_error.is_some(),
            has_detach_error: status.detach_error.is_some(),
            node_id: node_id.map(share_id),
            record: record.map(|record| record.map(Box::new)),
            unusual: None,
            created_at: second(created.as_deref()),
            asked_at: second(deleted.as_deref().or(created.as_deref())),
            foreign: foreign_digest(meta, finalizer),
            memory: Memory::default(),
            handle: None,
        };
        if attachment.annotations() != annotations {
            attachment.unusual = Some(Box::new(annotations));
        }
        attachment
    }

    pub fn seen(&self) -> Seen {
        Seen {
            direction: self.direction(),
            attached: self.attached,
            has_finalizer: self.has_finalizer,
            has_any_finalizer: self.has_any_finalizer,
            has_any_annotation: self.has_any_annotation,
            annotations: self.annotations(),
        }
    }

    /// As the API server has them, ours or not.
    fn annotations(&self) -> Annotations {
        let usual = || Annotations {
            node_id: self.node_id.as_deref().map(str::to_owned),
            record: self.valid_record().map(Record::encode),
        };
        self.unusual.as_deref().cloned().unwrap_or_else(usual)
    }

    /// Those of an inline volume.
    pub fn mount_options(&self) -> &[Box<str>] {
        match &self.source {
            Source::Pv(_) => &[],
            Source::Inline(volume) => &volume.mount_options,
            Source::Invalid(unusable) => &unusable.mount_options,
        }
    }

    pub fn direction(&self) -> Direction {
        if self.terminating {
            Direction::Detach
        } else {
            Direction::Attach
        }
    }

    pub fn pv_name(&self) -> Option<&Name> {
        match &self.source {
            Source::Pv(name) => Some(name),
            _ => None,
        }
    }

    /// Whether each node ID that an earlier state had, or was getting, still counts.
    pub fn has_ids_of(&self, earlier: &Self) -> bool {
        let has = |wanted| {
            self.recorded_ids()
                .chain(&self.memory.adding_id)
                .any(|id| id == wanted)
        };
        earlier
            .recorded_ids()
            .chain(&earlier.memory.adding_id)
            .all(has)
    }

    pub fn valid_record(&self) -> Option<&Record> {
        self.record.as_ref().ok()?.as_deref()
    }

    /// Made by the Go sidecar, which keeps no record, or copied with its finalizer.
    pub fn is_inherited(&self) -> bool {
        self.has_finalizer && matches!(self.record, Ok(None))
    }

    /// Its PV's name now stands for `current`, and no longer for `lost`. A PV can be made anew for
    /// another disk, and a restore of etcd shows the two in either order. So it keeps to the PV that
    /// it saw first, unless another is older than that one, or than the attachment itself.
    /// `by_list`: the cache may have been long out of date, so a PV of the same second counts as older.
    pub fn remember_own_pv(&mut self, lost: Option<&Pv>, current: Option<&Pv>, by_list: bool) {
        let memory = &mut self.memory;
        if let Some(lost) = lost.filter(|_| self.has_finalizer && memory.orphan_of.is_none()) {
            memory.orphan_of = lost.volume.as_ref().ok().cloned();
            memory.lost_pv_created_at = lost.created_at;
        }
        let own_before = self.created_at.saturating_add(by_list.into());
        let first = memory.lost_pv_created_at;
        if current.is_some_and(|pv| pv.created_at != first && pv.created_at < own_before.max(first))
        {
            memory.orphan_of = None;
        }
    }

    /// No attacher has touched it, so no Publish has ever been sent for it.
    pub fn is_untouched(&self) -> bool {
        !self.has_finalizer && !self.attached && self.annotations() == Annotations::default()
    }

    /// Whether a Publish may have been sent for it and not undone.
    pub fn may_hold_disk(&self) -> bool {
        // Without our finalizer, the OK to a Publish may still be on its way to the status.
        let was_sent = self.attached
            || self.valid_record().is_some()
            || self.memory.publishes == Publishes::MayHaveWorked;
        self.has_finalizer || (was_sent && !self.terminating)
    }

    /// Whether its own detach is sure to unpublish the disk from this node ID.
    pub fn will_unpublish(&self, node_id: &NodeId) -> bool {
        self.has_finalizer && self.recorded_ids().any(|id| id == node_id)
    }

    pub fn may_hold_disk_soon(&self) -> bool {
        self.may_hold_disk() || self.memory.adding_id.is_some()
    }

    /// Every node ID on record. The Go sidecar may have added one since our record.
    pub fn recorded_ids(&self) -> impl Iterator<Item = &NodeId> {
        let ours = self
            .valid_record()
            .map_or(&[][..], |record| &record.node_ids);
        ours.iter()
            .chain(self.node_id.iter().filter(|id| !ours.contains(id)))
    }
}

fn foreign_digest(meta: &Meta, finalizer: &str) -> u64 {
    let mut digest = DefaultHasher::new();
    meta.labels.hash(&mut digest);
    let theirs = |key: &str| key != NODE_ID_ANNOTATION && key != record::ANNOTATION;
    meta.annotations
        .iter()
        .filter(|(key, _)| theirs(key))
        .for_each(|pair| pair.hash(&mut digest));
    meta.finalizers
        .iter()
        .filter(|name| *name != finalizer)
        .for_each(|name| name.hash(&mut digest));
    digest.finish()
}
