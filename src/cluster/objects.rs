//! What the cache keeps of a VolumeAttachment and of a PV.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{
    names::NODE_ID_ANNOTATION,
    record::{self, Record, RecordError},
    wire::{self, Meta},
};
use crate::{
    Direction, Name,
    volume::{PvMeta, Sharing, Volume, VolumeError, VolumeSpec},
};

const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";

pub(crate) struct Attachment {
    pub node: Name,
    pub source: Source,
    pub terminating: bool,
    pub has_finalizer: bool,
    pub attached: bool,
    pub has_attach_error: bool,
    pub has_detach_error: bool,
    /// The Go sidecar's annotation: the ID of the latest Publish.
    pub node_id: Option<Name>,
    pub record: Result<Option<Box<Record>>, RecordError>,
    /// When it was created or, once terminating, deleted: seconds since the epoch.
    pub asked_at: i64,
    /// A digest of the metadata that others write, whose change is a request to try again.
    pub foreign: u64,
    /// The volume of a PV that went before this attachment had a record. In memory only.
    pub orphan_of: Option<Arc<Volume>>,
    /// A node ID whose claim was sent and may have been applied. In memory only.
    pub claiming: Option<Name>,
    /// The disk that it stands for, as far as the cache can tell. The cache keeps this up.
    pub handle: Option<Name>,
}

pub(crate) enum Source {
    Persistent(Name),
    Inline(Arc<Volume>),
    Invalid(Box<SourceError>),
}

#[derive(Clone, PartialEq, Debug, thiserror::Error)]
pub(crate) enum SourceError {
    #[error("the source must be exactly one of persistentVolumeName and inlineVolumeSpec")]
    Ambiguous,
    #[error("inlineVolumeSpec: {0}")]
    Inline(VolumeError),
}

impl Attachment {
    /// `share` gives an equal name that is already in memory, or a new one.
    pub fn new(
        meta: &Meta,
        spec: wire::AttachmentSpec,
        status: &wire::AttachmentStatus,
        finalizer: &str,
        mut share: impl FnMut(&str) -> Name,
    ) -> Self {
        let source = match (
            spec.source.persistent_volume_name,
            spec.source.inline_volume_spec,
        ) {
            (Some(name), None) if !name.is_empty() => Source::Persistent(share(&name)),
            (None, Some(inline)) => match Volume::from_inline(*inline) {
                Ok(volume) => Source::Inline(Arc::new(volume)),
                Err(error) => Source::Invalid(SourceError::Inline(error).into()),
            },
            _ => Source::Invalid(SourceError::Ambiguous.into()),
        };
        let node_id = meta
            .annotations
            .get(NODE_ID_ANNOTATION)
            .filter(|id| !id.is_empty())
            .map(|id| share(id));
        let record = meta.annotations.get(record::ANNOTATION).map(|text| {
            let mut record = Box::new(Record::parse(text)?);
            record.node_ids.iter_mut().for_each(|id| *id = share(id));
            Ok(record)
        });
        let asked_at = meta
            .deletion_timestamp
            .as_ref()
            .or(meta.creation_timestamp.as_ref());
        let asked_at = asked_at
            .and_then(|time| time.parse().ok())
            .unwrap_or_else(jiff::Timestamp::now);
        Self {
            node: share(&spec.node_name),
            source,
            terminating: meta.deletion_timestamp.is_some(),
            has_finalizer: meta.finalizers.iter().any(|name| name == finalizer),
            attached: status.attached,
            has_attach_error: status.attach_error.is_some(),
            has_detach_error: status.detach_error.is_some(),
            node_id,
            record: record.transpose(),
            asked_at: asked_at.as_second(),
            foreign: foreign_digest(meta, finalizer),
            orphan_of: None,
            claiming: None,
            handle: None,
        }
    }

    pub fn direction(&self) -> Direction {
        if self.terminating {
            Direction::Detach
        } else {
            Direction::Attach
        }
    }

    pub fn volume_name(&self) -> Option<&Name> {
        match &self.source {
            Source::Persistent(name) => Some(name),
            _ => None,
        }
    }

    /// Whether each node ID that an earlier state recorded or claimed still counts.
    pub fn has_ids_of(&self, earlier: &Self) -> bool {
        let has = |wanted| {
            self.recorded_ids()
                .chain(&self.claiming)
                .any(|id| id == wanted)
        };
        earlier.recorded_ids().chain(&earlier.claiming).all(has)
    }

    pub fn valid_record(&self) -> Option<&Record> {
        self.record.as_ref().ok()?.as_deref()
    }

    /// Made by the Go sidecar, which keeps no record.
    pub fn is_inherited(&self) -> bool {
        self.has_finalizer && matches!(self.record, Ok(None))
    }

    /// A drift repair failed. Only its success clears the error, so the next leader goes on with it.
    pub fn has_failed_repair(&self) -> bool {
        self.attached && self.has_attach_error
    }

    /// Whether a Publish may have been sent for it and not undone.
    pub fn may_hold_disk(&self) -> bool {
        self.has_finalizer || (self.attached && !self.terminating)
    }

    pub fn holds_or_claims(&self) -> bool {
        self.may_hold_disk() || self.claiming.is_some()
    }

    /// Every node ID on record, oldest first. The Go sidecar may have added one since our record.
    pub fn recorded_ids(&self) -> impl Iterator<Item = &Name> {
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

pub(crate) struct PersistentVolume {
    pub volume: Result<Arc<Volume>, Box<VolumeError>>,
    pub terminating: bool,
    pub has_finalizer: bool,
    /// A reply in this term showed the finalizer. The watch may lag behind an earlier release.
    pub confirmed: bool,
    /// In-tree and not migrated to this driver: Kubernetes deletes it without us.
    pub unmigrated: bool,
    pub claim: Option<Claim>,
}

/// A PersistentVolumeClaim's namespace, name and uid, in one allocation.
pub(crate) struct Claim(Box<str>);

impl Claim {
    pub fn parts(&self) -> Option<(&str, &str, &str)> {
        let (namespace, rest) = self.0.split_once('/')?;
        let (name, uid) = rest.split_once('/')?;
        Some((namespace, name, uid))
    }
}

impl PersistentVolume {
    pub fn new(
        meta: &Meta,
        spec: VolumeSpec,
        driver: &str,
        finalizer: &str,
        sharing: &mut Sharing,
    ) -> Self {
        let unmigrated = spec.is_in_tree()
            && meta
                .annotations
                .get(MIGRATED_TO)
                .is_none_or(|to| to != driver);
        let claim = spec
            .claim_ref
            .as_ref()
            .filter(|claim| !claim.uid.is_empty());
        let claim = claim
            .map(|claim| Claim(format!("{}/{}/{}", claim.namespace, claim.name, claim.uid).into()));
        let pv = PvMeta {
            name: &meta.name,
            labels: &meta.labels,
            annotations: &meta.annotations,
        };
        Self {
            volume: Volume::from_pv(pv, spec)
                .map(|volume| sharing.share(volume))
                .map_err(Box::new),
            terminating: meta.deletion_timestamp.is_some(),
            has_finalizer: meta.finalizers.iter().any(|name| name == finalizer),
            confirmed: false,
            unmigrated,
            claim,
        }
    }

    /// Whether a Publish may rely on our finalizer.
    pub fn is_held(&self) -> bool {
        self.has_finalizer && self.confirmed
    }
}
