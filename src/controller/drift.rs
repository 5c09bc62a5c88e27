//! Publishes again what the driver's listing leaves out. A listing never detaches anything.

use std::collections::BTreeMap;

use futures::{FutureExt, future::BoxFuture, stream::FuturesUnordered};
use tracing::{debug, warn};

use super::{Controller, Job};
use crate::{Name, driver::ListError, volume::listed_handle};

/// A volume that is always left out is published again after 1, 2, 4 … listings, up to this many.
const LONGEST_GAP: u64 = 64;

pub(super) type Listing = Result<Vec<Expected>, ListError>;

#[derive(Default)]
pub(super) struct Drift {
    /// At most one.
    pub listing: FuturesUnordered<BoxFuture<'static, Listing>>,
    /// Whole listings so far.
    passes: u64,
    /// By uid, for the attachments that the last listing left out.
    repairs: BTreeMap<Box<str>, Repair>,
}

struct Repair {
    name: Name,
    /// It was still under way when the listing began.
    passed_over: bool,
    gap: u64,
    next_pass: u64,
}

/// An attachment that was attached before the listing began, and so should be in it.
pub(super) struct Expected {
    name: Name,
    uid: Box<str>,
    node_id: Name,
}

impl Drift {
    pub fn cancel(&mut self) {
        self.listing.clear();
    }
}

impl Controller {
    pub(super) fn start_listing(&mut self) {
        let driver = self
            .driver
            .clone()
            .filter(|driver| driver.capabilities.list_published && driver.capabilities.publish);
        let Some(driver) =
            driver.filter(|_| self.drift.listing.is_empty() && !self.role.is_stopping())
        else {
            return self.schedule_listing();
        };
        let mut expected: BTreeMap<Name, Vec<Expected>> = BTreeMap::new();
        for (handle, attachment) in self
            .cache
            .attachments()
            .names()
            .filter_map(|name| self.expect(name))
        {
            expected.entry(handle).or_default().push(attachment);
        }
        for repair in self.drift.repairs.values_mut() {
            repair.passed_over = self.work.contains_key(&repair.name);
        }
        let max_entries = self.config.max_entries;
        let listing = async move {
            let tick_off = |handle: &str, node_id: &str| {
                if let Some(attachments) = expected.get_mut(handle) {
                    attachments.retain(|attachment| *attachment.node_id != *node_id);
                }
            };
            driver.list(max_entries, tick_off).await?;
            Ok(expected.into_values().flatten().collect())
        };
        self.drift.listing.push(listing.boxed());
    }

    /// The handle as the driver lists it. An attachment that cannot be resolved is skipped.
    fn expect(&self, name: &Name) -> Option<(Name, Expected)> {
        let attachment = self.cache.attachments().get(name)?;
        if !attachment.attached || attachment.terminating || self.work.contains_key(name) {
            return None;
        }
        let node_id = self.cache.nodes().get(&attachment.node)?.clone();
        let handle = attachment.handle.as_ref()?;
        let handle = match listed_handle(self.cache.driver(), handle, &node_id) {
            Ok(repaired) => repaired.into(),
            // Only a migrated volume's handle is sure to need the repair.
            Err(_) if self.cache.volume(attachment)?.migrated => return None,
            Err(_) => handle.clone(),
        };
        Some((
            handle,
            Expected {
                name: name.clone(),
                uid: self.cache.attachments().entry(name)?.uid.clone(),
                node_id,
            },
        ))
    }

    pub(super) fn listed(&mut self, listing: Listing) {
        self.schedule_listing();
        let missing = match listing {
            Ok(missing) => missing,
            Err(error) => return warn!(err = %error, "The listing broke off, so it shows nothing"),
        };
        debug!(missing = missing.len(), "Listed the driver's volumes");
        self.drift.passes += 1;
        let mut earlier = std::mem::take(&mut self.drift.repairs);
        for Expected { name, uid, node_id } in missing {
            if self
                .expect(&name)
                .is_none_or(|(_, now)| now.uid != uid || now.node_id != node_id)
            {
                continue;
            }
            let mut repair = earlier.remove(&uid).unwrap_or(Repair {
                name: name.clone(),
                passed_over: false,
                gap: 1,
                next_pass: 0,
            });
            if repair.next_pass <= self.drift.passes
                && let Some(work) = self.open_work(&name)
            {
                work.progress.repair = true;
                (repair.next_pass, repair.gap) = (
                    self.drift.passes + repair.gap,
                    (2 * repair.gap).min(LONGEST_GAP),
                );
                self.advance(&name);
            }
            self.drift.repairs.insert(uid, repair);
        }
        // One whose repair was under way was not looked for, so its backoff stands.
        earlier.retain(|_, repair| repair.passed_over);
        self.drift.repairs.append(&mut earlier);
    }

    fn schedule_listing(&mut self) {
        self.timers
            .set(&Job::Listing, Some(self.now + self.config.reconcile_sync));
    }
}
