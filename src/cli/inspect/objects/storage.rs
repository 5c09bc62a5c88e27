//! Attachments and PVs are the sidecar's own, with what its cache does not keep beside them.

use std::ops::Deref;

use jiff::Timestamp;
use serde::Deserialize;

use super::Head;
use crate::cli::inspect::listed::{Listed, all};
use crate::model::volume::{CsiVolume, ObjectRef, Sharing, VolumeSpec};
use crate::model::wire::{self, Meta};
use crate::model::{self, Source, names};

#[derive(Deserialize)]
#[serde(from = "WireAttachment")]
pub(in crate::cli::inspect) struct Attachment {
    model: model::Attachment,
    pub metadata: Head,
    pub finalizers: Vec<String>,
    pub driver: String,
    pub status: wire::AttachmentStatus,
    /// When its status last changed, or else when it was made.
    pub changed: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WireAttachment {
    metadata: WireMeta,
    spec: wire::AttachmentSpec,
    status: wire::AttachmentStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireMeta {
    managed_fields: Vec<Writer>,
    #[serde(flatten)]
    rest: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Writer {
    subresource: String,
    time: Option<String>,
}

impl From<WireAttachment> for Attachment {
    fn from(object: WireAttachment) -> Self {
        let (meta, spec, status) = (object.metadata.rest, object.spec, object.status);
        let changed = (object.metadata.managed_fields.iter())
            .filter(|writer| writer.subresource == "status")
            .filter_map(|writer| wire::time(writer.time.as_deref()));
        let (driver, finalizer) = (spec.attacher.clone(), names::finalizer(&spec.attacher));
        let (name, id) = (|text: &str| text.into(), |text: &str| text.into());
        Self {
            model: model::Attachment::new(&meta, spec, &status, &finalizer, name, id),
            metadata: Head::of(&meta),
            changed: changed.fold(meta.created(), Timestamp::max),
            finalizers: meta.finalizers,
            driver,
            status,
        }
    }
}

impl Deref for Attachment {
    type Target = model::Attachment;

    fn deref(&self) -> &Self::Target {
        &self.model
    }
}

impl Attachment {
    /// Attached, and meant to stay so.
    pub fn is_settled(&self) -> bool {
        self.attached && !self.terminating && !self.has_attach_error
    }

    /// Attached for Kubernetes, though the driver lost the disk and does not attach it again.
    pub fn is_lost(&self) -> bool {
        self.attached && !self.terminating && self.has_attach_error
    }

    /// The record's first, since the PV may have been made anew for another disk.
    pub fn handle<'a>(&'a self, pv: Option<&'a Pv>) -> Option<&'a str> {
        match (self.valid_record(), &self.source) {
            (Some(record), _) => Some(&record.handle),
            (None, Source::Inline(volume)) => Some(&volume.handle),
            (None, _) => Some(&pv?.volume()?.handle),
        }
    }
}

#[derive(Deserialize)]
#[serde(from = "WirePv")]
pub(in crate::cli::inspect) struct Pv {
    pub model: model::Pv,
    pub metadata: Head,
    /// `None` for a source that no CSI driver serves, such as NFS.
    pub driver: Option<String>,
    /// The model keeps it only once it is bound.
    pub claim: Option<ObjectRef>,
    /// When it lost its PVC, if it has. Before Kubernetes 1.29 that time is not kept.
    pub released: Option<Timestamp>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WirePv {
    metadata: Meta,
    spec: VolumeSpec,
    status: PvStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PvStatus {
    phase: String,
    last_phase_transition_time: Option<String>,
}

impl From<WirePv> for Pv {
    fn from(
        WirePv {
            metadata,
            spec,
            status,
        }: WirePv,
    ) -> Self {
        let is_released = matches!(&*status.phase, "Released" | "Failed");
        let changed = wire::time(status.last_phase_transition_time.as_deref());
        let (driver, claim) = (spec.driver().map(str::to_owned), spec.claim_ref.clone());
        let own = driver.as_deref().unwrap_or_default();
        let (finalizer, mut sharing) = (names::finalizer(own), Sharing::default());
        Self {
            model: model::Pv::new(&metadata, spec, own, &finalizer, &mut sharing),
            metadata: Head::of(&metadata),
            driver,
            claim,
            released: changed.filter(|_| is_released),
        }
    }
}

impl Pv {
    /// The driver and the handle, which several PVs may share.
    pub fn disk(&self) -> Option<(&str, &str)> {
        Some((self.driver.as_deref()?, &self.volume()?.handle))
    }

    pub fn volume(&self) -> Option<&CsiVolume> {
        self.model.volume.as_deref().ok()
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::cli::inspect) struct Pvc {
    pub metadata: Head,
    spec: PvcSpec,
}

impl Pvc {
    pub fn volume(&self) -> Option<&str> {
        self.spec
            .volume_name
            .as_deref()
            .filter(|name| !name.is_empty())
    }
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PvcSpec {
    volume_name: Option<String>,
}

#[derive(Deserialize)]
pub(in crate::cli::inspect) struct CsiDriver {
    pub metadata: Head,
    spec: k8s_openapi::api::storage::v1::CSIDriverSpec,
}

/// The drivers that need an attacher, some of them more than once.
pub(in crate::cli::inspect) fn attaching_drivers<'a>(
    declared: &'a Option<Listed<CsiDriver>>,
    attachments: &'a Option<Listed<Attachment>>,
) -> impl Iterator<Item = &'a str> {
    all(declared)
        .filter_map(|driver| driver.needs_attach().then_some(&driver.metadata.name))
        .chain(all(attachments).map(|va| &va.driver))
        .map(String::as_str)
}

impl CsiDriver {
    pub fn needs_attach(&self) -> bool {
        self.spec.attach_required != Some(false)
    }
}
