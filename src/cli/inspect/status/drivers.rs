//! Each driver, and who leads its attacher.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::snapshot::Snapshot;
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::objects::attaching_drivers;
use crate::model::names::{self, LEASE_PREFIX};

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
        let renewed = lease.renewed();
        let ends = renewed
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
            renewed,
            state,
            ends,
        }
    }
}

pub(super) fn leadership(cluster: &Snapshot, driver: &str) -> Option<Leadership> {
    Lease::of(driver, cluster.leases.as_ref()?).map(|lease| Leadership::new(lease, cluster.now))
}

/// The drivers that need an attacher, with `others` that a waiting pod led to.
pub(super) fn list<'a>(
    cluster: &'a Snapshot,
    others: impl Iterator<Item = &'a str>,
) -> Vec<Driver> {
    let mut drivers: BTreeSet<&str> =
        attaching_drivers(cluster.drivers.as_ref(), &cluster.attachments)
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
