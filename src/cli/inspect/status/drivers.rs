//! Each driver, and who leads its attacher.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::snapshot::Snapshot;
use crate::cli::inspect::lease::Lease;
use crate::cli::inspect::listed::all;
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

pub(super) fn leadership(cluster: &Snapshot, driver: &str) -> Option<Leadership> {
    let lease = Lease::of(driver, cluster.leases.as_ref()?)?;
    let holder = (lease.spec.holder_identity.clone()).filter(|holder| !holder.is_empty());
    let seconds = lease.spec.lease_duration_seconds.unwrap_or_default();
    let renewed = lease.renewed();
    let ends = (renewed.unwrap_or_default())
        .checked_add(SignedDuration::from_secs(seconds.into()))
        .unwrap_or(Timestamp::MAX);
    Some(Leadership {
        namespace: lease.metadata.namespace.clone(),
        state: match holder {
            None => LeaseState::Released,
            Some(_) if ends < cluster.now => LeaseState::Expired,
            Some(_) => LeaseState::Fresh,
        },
        holder,
        renewed,
        ends,
    })
}

/// The drivers that need an attacher, with `others` that a waiting pod led to.
pub(super) fn names<'a>(cluster: &'a Snapshot, others: &[&'a str]) -> BTreeSet<&'a str> {
    let attaching = attaching_drivers(&cluster.drivers, &cluster.attachments);
    let mut drivers: BTreeSet<&str> = attaching.chain(others.iter().copied()).collect();

    // A driver with neither a CSIDriver nor an attachment is known only by its Lease's name.
    // A Lease outlives an uninstall, so one that nobody renews names no driver.
    let named: BTreeSet<String> = drivers.iter().map(|driver| names::lease(driver)).collect();
    let leases = all(&cluster.leases).map(|it| &it.metadata.name);
    let unnamed = leases.filter(|name| !named.contains(*name));
    let is_led =
        |name: &&str| leadership(cluster, name).is_some_and(|it| it.state == LeaseState::Fresh);
    drivers.extend(
        unnamed
            .filter_map(|name| name.strip_prefix(LEASE_PREFIX))
            .filter(is_led),
    );
    drivers
}
