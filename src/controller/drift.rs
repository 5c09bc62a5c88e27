//! When the driver's volumes are listed, and how often one attachment is repaired or reported.

use std::collections::{BTreeMap, BTreeSet};

use tracing::{debug, warn};

use super::{Context, Effect, Job, Tasks, findings::Findings};
use crate::{
    handler::{Discrepancy, Remedy, Search},
    model::{EventReason, ListError, Name, Subject},
};

/// A volume that is always left out is published again after 1, 2, 4 … listings, up to this many.
const LONGEST_GAP: u64 = 64;

#[derive(Default)]
pub(super) struct Drift {
    is_listing: bool,
    /// Whole listings so far.
    listings: u64,
    /// By uid, for the attachments that the last listing found fault with.
    paces: BTreeMap<Name, Pace>,
    findings: Findings,
}

struct Pace {
    gap: u64,
    next_listing: u64,
}

impl Drift {
    pub fn start_listing(&mut self, cx: &mut Context, tasks: &Tasks) {
        if !cx.can_list() || self.is_listing || cx.role.is_stopping() {
            return schedule(cx);
        }
        self.is_listing = true;
        let mut search = Search::new(&cx.cache, |name| tasks.progress(name));
        for name in tasks.failing() {
            search.add_failing(&cx.cache, name);
        }
        cx.effects.push_back(Effect::ListVolumes(search));
    }

    pub fn cancel(&mut self, cx: &mut Context) {
        if std::mem::take(&mut self.is_listing) {
            cx.effects.push_back(Effect::CancelListing);
        }
    }

    /// A standby makes no listing, so it could not tell when they are mended.
    pub fn forget_findings(&mut self, cx: &mut Context) {
        self.findings.update(cx, BTreeSet::new());
    }

    pub fn listed(
        &mut self,
        cx: &mut Context,
        tasks: &mut Tasks,
        search: Result<Search, ListError>,
    ) {
        if !std::mem::take(&mut self.is_listing) {
            return;
        }
        schedule(cx);
        let mut search = match search {
            Ok(search) => search,
            Err(error) => return warn!(err = %error, "The listing broke off, so it shows nothing"),
        };
        self.findings.update(cx, search.audit(&cx.cache));
        tasks.revisit(cx, search.take_done(), true);
        let discrepancies = search.finish(&cx.cache, |name| tasks.progress(name));
        debug!(missing = discrepancies.len(), "Listed the driver's volumes");
        self.listings += 1;
        let mut earlier = std::mem::take(&mut self.paces);
        for discrepancy in discrepancies {
            let first = Pace {
                gap: 1,
                next_listing: 0,
            };
            let mut pace = earlier.remove(&discrepancy.uid).unwrap_or(first);
            let is_due = pace.next_listing <= self.listings && !discrepancy.was_repairing;
            if is_due {
                pace.next_listing = self.listings + pace.gap;
                pace.gap = (2 * pace.gap).min(LONGEST_GAP);
            }
            match &discrepancy.remedy {
                Remedy::PublishAgain if !is_due => {}
                Remedy::PublishAgain if cx.config.drift_repair => {
                    tasks.start_repair(cx, &discrepancy.name, discrepancy.node_id)
                }
                Remedy::PublishAgain => warn!(
                    attachment = &*discrepancy.name,
                    node_id = &*discrepancy.node_id,
                    "The driver does not list the volume there, and --drift-repair is off"
                ),
                Remedy::OnlyReport(other_id) => {
                    tasks.cancel_repair(&discrepancy.name);
                    if is_due {
                        report_elsewhere(cx, &discrepancy, other_id);
                    }
                }
            }
            tasks.advance(cx, &discrepancy.name);
            self.paces.insert(discrepancy.uid, pace);
        }
    }
}

fn schedule(cx: &mut Context) {
    cx.timers
        .set(&Job::Listing, Some(cx.now + cx.config.reconcile_sync));
}

fn report_elsewhere(
    cx: &mut Context,
    Discrepancy {
        name, uid, node_id, ..
    }: &Discrepancy,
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
    cx.record_event(
        Subject::attachment(name, uid),
        EventReason::AttachedElsewhere,
        message,
    );
}
