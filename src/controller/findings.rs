//! Tells of what two listings in a row find wrong at the back end, once each.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use strum::VariantArray;
use tracing::{info, warn};

use super::{Context, Measurement};
use crate::{
    handler::{Fault, Finding},
    model::{EventReason, Subject, text::some_of},
};

/// So many are told of in each [`PERIOD`]. The rest follow later, and the gauge counts them all.
const PER_PERIOD: usize = 20;
const PERIOD: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Findings {
    /// Those of the last listing, and whether each was told of.
    last: BTreeMap<Finding, bool>,
    told_lately: Vec<Instant>,
}

impl Findings {
    /// One listing alone may have raced an attach or a detach.
    pub fn update(&mut self, cx: &mut Context, findings: BTreeSet<Finding>) {
        let earlier = std::mem::take(&mut self.last);
        self.told_lately.retain(|at| cx.now < *at + PERIOD);
        let mut counts = [0; Fault::VARIANTS.len()];
        for finding in findings {
            let was_told = earlier.get(&finding).copied();
            counts[finding.fault as usize] += i64::from(was_told.is_some());
            let tells = was_told == Some(false) && self.told_lately.len() < PER_PERIOD;
            if tells {
                self.told_lately.push(cx.now);
                tell(cx, &finding);
            }
            self.last.insert(finding, tells || was_told == Some(true));
        }
        cx.measure(Measurement::Audited(counts));
    }
}

fn tell(cx: &mut Context, finding: &Finding) {
    const NO_ATTACHMENT: &str = "A disk is attached with no VolumeAttachment";
    let (volume, node, pv) = (
        &*finding.handle,
        some_of(&finding.nodes),
        finding.pv.as_ref(),
    );
    let (reason, message) = match finding.fault {
        // It may be a boot disk.
        Fault::NoPv => return info!(volume, node, "{NO_ATTACHMENT}"),
        Fault::NoAttachment => {
            warn!(volume, node, pv = pv.map(|it| &**it), "{NO_ATTACHMENT}");
            let message = format!(
                "the driver lists volume {volume} on node {node}, with no VolumeAttachment"
            );
            (EventReason::NoAttachment, message)
        }
        Fault::TwoNodes => {
            warn!(
                volume,
                node,
                pv = pv.map(|it| &**it),
                "A single-node disk is on two nodes"
            );
            let message = format!("the driver lists single-node volume {volume} on nodes {node}");
            (EventReason::OnTwoNodes, message)
        }
    };
    let (attachments, pvs) = (cx.cache.attachments(), cx.cache.pvs());
    let attachment = |name| Some(Subject::attachment(name, attachments.uid(name)?));
    let mut subjects = Vec::from_iter(finding.attachments.iter().filter_map(attachment));
    if let Some(name) = pv {
        subjects.extend(pvs.uid(name).map(|uid| Subject::pv(name, uid)));
        subjects.extend(pvs.get(name).and_then(|pv| pv.claim()));
    }
    for subject in subjects {
        cx.record_event(subject, reason, message.clone());
    }
}
