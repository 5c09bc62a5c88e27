//! An attacher's Lease, as seen by someone who looks only once.

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::listed::Listed;
use crate::model::{names, wire};

#[derive(Deserialize)]
pub(super) struct Lease {
    pub metadata: LeaseMeta,
    #[serde(default)]
    pub spec: wire::LeaseSpec,
}

/// The sidecar's own `Meta` passes over `managedFields`, which are most of an object.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct LeaseMeta {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
    managed_fields: Vec<Value>,
}

impl Lease {
    /// A driver that moved to another namespace leaves its old Lease behind, so the latest counts.
    pub fn of<'a>(driver: &str, leases: &'a Listed<Self>) -> Option<&'a Self> {
        let name = names::lease(driver);
        let named = leases.values().filter(|lease| lease.metadata.name == name);
        named.max_by_key(|lease| lease.renewed())
    }

    /// `renewTime` is by the holder's clock, which may be off. The API server notes by its own
    /// when that field was last written.
    pub fn renewed(&self) -> Option<Timestamp> {
        let writers = self.metadata.managed_fields.iter();
        writers
            .filter(|writer| writer["fieldsV1"]["f:spec"]["f:renewTime"].is_object())
            .filter_map(|writer| wire::time(writer["time"].as_str()))
            .max()
            .or_else(|| wire::time(self.spec.renew_time.as_deref()))
    }
}
