//! Each driver, and who leads its attacher.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::snapshot::Snapshot;
use crate::cluster::names;
use crate::inspect::objects::Lease;
use crate::inspect::reader::LEASE_PREFIX;

#[derive(Serialize)]
pub(super) struct Driver {
    pub name: String,
    pub lease: Option<Leadership>,
}

#[derive(Serialize)]
pub(super) struct Leadership {
    pub namespace: String,
    pub holder: Option<String>,
    pub renewed: Option<Timestamp>,
    pub state: LeaseState,
    #[serde(skip)]
    pub ends: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum LeaseState {
    Fresh,
    Expired,
    Released,
}

impl Leadership {
    fn new(lease: &Lease, now: Timestamp) -> Self {
        let holder = lease
            .spec
            .holder_identity
            .clone()
            .filter(|holder| !holder.is_empty());
        let duration = SignedDuration::from_secs(lease.spec.lease_duration_seconds.into());
        let ends = lease
            .spec
            .renew_time
            .unwrap_or_default()
            .checked_add(duration)
            .unwrap_or(Timestamp::MAX);
        let state = match holder {
            None => LeaseState::Released,
            Some(_) if ends < now => LeaseState::Expired,
            Some(_) => LeaseState::Fresh,
        };
        Self {
            namespace: lease.metadata.namespace.clone(),
            holder,
            renewed: lease.spec.renew_time,
            state,
            ends,
        }
    }
}

/// A driver that moved to another namespace leaves its old Lease behind, so the latest counts.
pub(super) fn leadership(cluster: &Snapshot, driver: &str) -> Option<Leadership> {
    let name = names::lease(driver);
    let leases = cluster
        .leases
        .iter()
        .flatten()
        .filter(|lease| lease.metadata.name == name);
    leases
        .max_by_key(|lease| lease.spec.renew_time)
        .map(|lease| Leadership::new(lease, cluster.now))
}

/// The drivers that need an attacher, with `others` that a waiting pod led to.
pub(super) fn list<'a>(
    cluster: &'a Snapshot,
    others: impl Iterator<Item = &'a str>,
) -> Vec<Driver> {
    let declared = cluster
        .drivers
        .iter()
        .flatten()
        .filter(|(_, driver)| driver.needs_attach());
    let in_use = cluster
        .attachments
        .iter()
        .map(|attachment| attachment.spec.attacher.as_str());
    let mut drivers: BTreeSet<&str> = declared
        .map(|(name, _)| name.as_str())
        .chain(in_use)
        .chain(others)
        .collect();

    // A driver with neither a CSIDriver nor an attachment is known only by its Lease's name.
    let named: BTreeSet<String> = drivers.iter().map(|driver| names::lease(driver)).collect();
    let unnamed = cluster
        .leases
        .iter()
        .flatten()
        .filter(|lease| !named.contains(&lease.metadata.name));
    drivers.extend(unnamed.filter_map(|lease| lease.metadata.name.strip_prefix(LEASE_PREFIX)));

    drivers
        .into_iter()
        .map(|name| Driver {
            name: name.to_owned(),
            lease: leadership(cluster, name),
        })
        .collect()
}
