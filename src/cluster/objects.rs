//! What the cache keeps of a VolumeAttachment and of a PV.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{
    names::NODE_ID_ANNOTATION,
    record::{self, Annotations, Record, RecordError},
    wire::{self, Meta},
};
use crate::{
    Direction, Name,
    volume::{PvMeta, Sharing, Volume, VolumeError, VolumeSpec},
};

const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";

pub(crate) struct Attachment {
    pub uid: Name,
    pub node: Name,
    pub source: Source,
    pub terminating: bool,
    pub has_finalizer: bool,
    /// Whether the list and the map exist, whoever's entries they hold. A patch must know.
    pub has_any_finalizer: bool,
    pub has_any_annotation: bool,
    pub attached: bool,
    pub has_attach_error: bool,
    pub has_detach_error: bool,
    /// The Go sidecar's annotation: the ID of the latest Publish. Like the record, it is `None` if
    /// it was copied from another object.
    pub node_id: Option<Name>,
    pub record: Result<Option<Box<Record>>, RecordError>,
    /// The annotations' text, where the two fields above would not give it back.
    unusual: Option<Box<Annotations>>,
    /// When it was created or, once terminating, deleted: seconds since the epoch.
    pub asked_at: i64,
    /// A digest of the metadata that others write, whose change is a request to try again.
    pub foreign: u64,
    pub memory: Memory,
    /// The disk that it stands for, as far as the cache can tell. The cache keeps this up.
    pub handle: Option<Name>,
}

/// What this process alone knows of an attachment. Losing it costs time, but never safety.
#[derive(Default)]
pub(crate) struct Memory {
    /// The volume of a PV that went before this attachment had a record.
    pub orphan_of: Option<Arc<Volume>>,
    /// A node ID whose claim was sent and may have been applied.
    pub claiming: Option<Name>,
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

impl Publishes {
    pub fn first_finalizer_added(&mut self) {
        if *self == Self::Unknown {
            *self = Self::NoneSent;
        }
    }

    pub fn started(&mut self) {
        *self = match self {
            Self::NoneSent | Self::Refused => Self::InFlight,
            _ => Self::MayHaveWorked,
        };
    }

    pub fn ended(&mut self, refused: bool) {
        *self = match self {
            Self::InFlight if refused => Self::Refused,
            _ => Self::MayHaveWorked,
        };
    }

    /// Another replica may have led since.
    pub fn term_started(&mut self) {
        if *self != Self::Unknown {
            *self = Self::MayHaveWorked;
        }
    }
}

pub(crate) enum Source {
    Persistent(Name),
    Inline(Arc<Volume>),
    Invalid(Box<Unusable<SourceError>>),
}

/// A spec that names no disk. The API server may still quote its mount options.
#[derive(PartialEq)]
pub(crate) struct Unusable<E> {
    pub error: E,
    mount_options: Box<[Box<str>]>,
}

impl<E> Unusable<E> {
    fn new(error: E, mount_options: Vec<Option<String>>) -> Box<Self> {
        let options = mount_options.into_iter().flatten();
        Box::new(Self {
            error,
            mount_options: options.map(Into::into).collect(),
        })
    }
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
        let inline = spec.source.inline_volume_spec;
        let options = inline.iter().flat_map(|spec| spec.mount_options.clone());
        let options = options.collect();
        let source = match (spec.source.persistent_volume_name, inline) {
            (Some(name), None) if !name.is_empty() => Source::Persistent(share(&name)),
            (None, Some(inline)) => match Volume::from_inline(*inline) {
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
            record.node_ids.iter_mut().for_each(|id| *id = share(id));
            record.uid.iter_mut().for_each(|own| own.clone_from(&uid));
        }
        let asked_at = meta
            .deletion_timestamp
            .as_ref()
            .or(meta.creation_timestamp.as_ref());
        let asked_at = asked_at
            .and_then(|time| time.parse().ok())
            .unwrap_or_else(jiff::Timestamp::now);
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
            node_id: node_id.map(share),
            record: record.map(|record| record.map(Box::new)),
            unusual: None,
            asked_at: asked_at.as_second(),
            foreign: foreign_digest(meta, finalizer),
            memory: Memory::default(),
            handle: None,
        };
        if attachment.annotations() != annotations {
            attachment.unusual = Some(Box::new(annotations));
        }
        attachment
    }

    /// As the API server has them, ours or not.
    pub fn annotations(&self) -> Annotations {
        let usual = || Annotations {
            node_id: self.node_id.as_deref().map(str::to_owned),
            record: self.valid_record().map(Record::encode),
        };
        self.unusual.as_deref().cloned().unwrap_or_else(usual)
    }

    /// Those of an inline volume.
    pub fn mount_options(&self) -> &[Box<str>] {
        match &self.source {
            Source::Persistent(_) => &[],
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
                .chain(&self.memory.claiming)
                .any(|id| id == wanted)
        };
        earlier
            .recorded_ids()
            .chain(&earlier.memory.claiming)
            .all(has)
    }

    pub fn valid_record(&self) -> Option<&Record> {
        self.record.as_ref().ok()?.as_deref()
    }

    /// Made by the Go sidecar, which keeps no record, or copied with its finalizer.
    pub fn is_inherited(&self) -> bool {
        self.has_finalizer && matches!(self.record, Ok(None))
    }

    /// No attacher has touched it, so no Publish has ever been sent for it.
    pub fn is_untouched(&self) -> bool {
        !self.has_finalizer && !self.attached && self.annotations() == Annotations::default()
    }

    /// Whether it is certain that its node never got the disk through it, and is not about to.
    pub fn never_got_disk(&self) -> bool {
        match self.memory.publishes {
            Publishes::Refused => !self.attached,
            Publishes::NoneSent => self.terminating,
            _ => false,
        }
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
    pub fn will_unpublish(&self, node_id: &Name) -> bool {
        self.has_finalizer && self.recorded_ids().any(|id| id == node_id)
    }

    pub fn holds_or_claims(&self) -> bool {
        self.may_hold_disk() || self.memory.claiming.is_some()
    }

    /// Every node ID on record. The Go sidecar may have added one since our record.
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
    pub volume: Result<Arc<Volume>, Box<Unusable<VolumeError>>>,
    pub terminating: bool,
    pub has_finalizer: bool,
    /// A reply in this term showed the finalizer, and so has every state since. The watch alone
    /// may lag behind an earlier release.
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
        let options = spec.mount_options.clone();
        Self {
            volume: Volume::from_pv(pv, spec)
                .map(|volume| sharing.share(volume))
                .map_err(|error| Unusable::new(error, options)),
            terminating: meta.deletion_timestamp.is_some(),
            has_finalizer: meta.finalizers.iter().any(|name| name == finalizer),
            confirmed: false,
            unmigrated,
            claim,
        }
    }

    pub fn mount_options(&self) -> &[Box<str>] {
        match &self.volume {
            Ok(volume) => &volume.mount_options,
            Err(unusable) => &unusable.mount_options,
        }
    }
}
