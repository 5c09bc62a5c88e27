//! Publishes again what the driver's listing leaves out. A listing never detaches anything.

use std::collections::BTreeMap;

use futures::{FutureExt, future::BoxFuture, stream::FuturesUnordered};
use tracing::{debug, warn};

use super::{Controller, Job};
use crate::{
    Name,
    cluster::events::{Reason, Subject},
    driver::ListError,
    text,
    volume::{Access, listed_handle},
};

/// A volume that is always left out is published again after 1, 2, 4 … listings, up to this many.
const LONGEST_GAP: u64 = 64;

/// Of a node ID that a listing shows, for the log.
const MAX_NODE_ID: usize = 256;

pub(super) type Listing = Result<Vec<Expected>, ListError>;

#[derive(Default)]
pub(super) struct Drift {
    /// At most one.
    pub listing: FuturesUnordered<BoxFuture<'static, Listing>>,
    /// Whole listings so far.
    passes: u64,
    /// By uid, for the attachments that the last listing found fault with.
    repairs: BTreeMap<Name, Repair>,
}

struct Repair {
    gap: u64,
    next_pass: u64,
}

/// An attachment that was attached before the listing began, and so should be in it.
pub(super) struct Expected {
    name: Name,
    uid: Name,
    node_id: Name,
    /// Its repair was under way, and may end before the listing does.
    was_repairing: bool,
    found: bool,
    /// Another node ID that the listing shows the disk on.
    elsewhere: Option<String>,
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
        let max_entries = self.config.max_entries;
        let listing = async move {
            let tick_off = |handle: &str, node_id: &str| {
                for attachment in expected.get_mut(handle).into_iter().flatten() {
                    if *attachment.node_id == *node_id {
                        attachment.found = true;
                    } else if attachment.elsewhere.is_none() && !node_id.is_empty() {
                        attachment.elsewhere = Some(text::cut(node_id.into(), MAX_NODE_ID));
                    }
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
        // A repair that waits is looked for too, since the disk may turn up on another machine.
        let is_busy = self
            .work
            .get(name)
            .is_some_and(|work| work.progress.repair.is_none());
        if !attachment.attached || attachment.terminating || is_busy {
            return None;
        }
        let node_id = self.cache.nodes().get(&attachment.node)?.clone();
        let handle = listed_handle(self.cache.driver(), attachment.handle.as_ref()?, &node_id);
        let handle = handle.ok()?.into();
        let expected = Expected {
            name: name.clone(),
            uid: attachment.uid.clone(),
            node_id,
            was_repairing: self.work.contains_key(name),
            found: false,
            elsewhere: None,
        };
        Some((handle, expected))
    }

    pub(super) fn listed(&mut self, listing: Listing) {
        self.schedule_listing();
        let mut expected = match listing {
            Ok(expected) => expected,
            Err(error) => return warn!(err = %error, "The listing broke off, so it shows nothing"),
        };
        // Only a Publish that succeeds clears the error of a repair that failed.
        let attachments = self.cache.attachments();
        expected.retain(|it| {
            !it.found
                || attachments
                    .get(&it.name)
                    .is_some_and(|it| it.has_attach_error)
        });
        debug!(missing = expected.len(), "Listed the driver's volumes");
        self.drift.passes += 1;
        let mut earlier = std::mem::take(&mut self.drift.repairs);
        for expected in expected {
            let is_current = |(_, now): (Name, Expected)| {
                now.uid == expected.uid && now.node_id == expected.node_id
            };
            if !self.expect(&expected.name).is_some_and(is_current) {
                continue;
            }
            let mut repair = earlier.remove(&expected.uid).unwrap_or(Repair {
                gap: 1,
                next_pass: 0,
            });
            let elsewhere = expected.elsewhere.as_deref();
            let elsewhere =
                elsewhere.filter(|_| !expected.found && !self.is_multi_node(&expected.name));
            let under_way = self.work.get_mut(&expected.name);
            let is_due = repair.next_pass <= self.drift.passes && !expected.was_repairing;
            if let Some(work) = under_way.filter(|_| elsewhere.is_some()) {
                work.progress.repair = None;
            }
            if is_due {
                repair.next_pass = self.drift.passes + repair.gap;
                repair.gap = (2 * repair.gap).min(LONGEST_GAP);
                if let Some(other_id) = elsewhere {
                    self.report_elsewhere(&expected, other_id);
                } else if let Some(work) = self.open_work(&expected.name) {
                    work.progress.repair = Some(expected.node_id);
                }
            }
            self.advance(&expected.name);
            self.drift.repairs.insert(expected.uid, repair);
        }
    }

    fn is_multi_node(&self, name: &Name) -> bool {
        let attachment = self.cache.attachments().get(name);
        let volume = attachment.and_then(|attachment| self.cache.volume(attachment));
        volume.is_some_and(|volume| volume.access.is_ok_and(Access::is_multi_node))
    }

    /// A repair would give a single-node disk to a second machine.
    fn report_elsewhere(
        &mut self,
        Expected {
            name, uid, node_id, ..
        }: &Expected,
        other_id: &str,
    ) {
        warn!(
            attachment = &**name,
            node_id = &**node_id,
            listed_on = other_id,
            "The driver lists the volume on another machine, so it is not published again"
        );
        let message = format!(
            "the driver lists the volume on node ID {other_id} and not on {node_id}, so it is not published again"
        );
        let subject = Subject {
            uid: uid.to_string(),
            name: name.to_string(),
            namespace: None,
        };
        self.events
            .record(subject, Reason::AttachedElsewhere, message, self.now);
        self.schedule_events();
    }

    fn schedule_listing(&mut self) {
        self.timers
            .set(&Job::Listing, Some(self.now + self.config.reconcile_sync));
    }
}
