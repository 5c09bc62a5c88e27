//! What the cache keeps of a PersistentVolume.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Subject, SubjectKind,
    volume::{CsiVolume, Sharing, VolumeError, VolumeSpec},
    wire::{self, Meta},
};

const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";

pub(crate) struct Pv {
    pub volume: Result<Arc<CsiVolume>, Box<Unusable<VolumeError>>>,
    /// Seconds since the epoch.
    pub created_at: i64,
    pub terminating: bool,
    pub has_finalizer: bool,
    /// A reply in this term showed the finalizer, and so has every state since. The watch alone
    /// may lag behind an earlier removal.
    pub confirmed: bool,
    /// In-tree and not migrated to this driver: Kubernetes deletes it without us.
    pub unmigrated: bool,
    /// Its PVC as `namespace/name/uid`, which takes one allocation and not three.
    claim: Option<Box<str>>,
}

/// A spec that names no disk. The API server may still quote its mount options.
#[derive(PartialEq)]
pub(crate) struct Unusable<E> {
    pub error: E,
    pub mount_options: Box<[Box<str>]>,
}

impl<E> Unusable<E> {
    pub fn new(error: E, mount_options: Vec<Option<String>>) -> Box<Self> {
        let options = mount_options.into_iter().flatten();
        Box::new(Self {
            error,
            mount_options: options.map(Into::into).collect(),
        })
    }
}

impl Pv {
    pub fn new(
        meta: &Meta,
        spec: VolumeSpec,
        driver: &str,
        finalizer: &str,
        sharing: &mut Sharing,
    ) -> Self {
        let migrated_to = meta.annotations.get(MIGRATED_TO);
        let unmigrated = spec.is_in_tree() && migrated_to.is_none_or(|to| to != driver);
        let claim = spec.claim_ref.as_ref().filter(|it| !it.uid.is_empty());
        let claim = claim.map(|it| format!("{}/{}/{}", it.namespace, it.name, it.uid).into());
        let options = spec.mount_options.clone();
        let created_at = wire::time(meta.creation_timestamp.as_deref());
        Self {
            created_at: created_at.unwrap_or(Timestamp::MAX).as_second(),
            volume: CsiVolume::from_pv(meta, spec)
                .map(|volume| sharing.share(volume))
                .map_err(|error| Unusable::new(error, options)),
            terminating: meta.deletion_timestamp.is_some(),
            has_finalizer: meta.finalizers.iter().any(|name| name == finalizer),
            confirmed: false,
            unmigrated,
            claim,
        }
    }

    /// As `namespace/name`.
    pub fn claim_name(&self) -> Option<&str> {
        Some(self.claim.as_ref()?.rsplit_once('/')?.0)
    }

    pub fn claim(&self) -> Option<Subject> {
        let (namespace, rest) = self.claim.as_ref()?.split_once('/')?;
        let (name, uid) = rest.split_once('/')?;
        Some(Subject {
            uid: uid.into(),
            name: name.into(),
            kind: SubjectKind::Claim(namespace.into()),
        })
    }

    pub fn mount_options(&self) -> &[Box<str>] {
        match &self.volume {
            Ok(volume) => &volume.mount_options,
            Err(unusable) => &unusable.mount_options,
        }
    }
}
