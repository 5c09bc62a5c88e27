//! For a driver that has nothing to attach.

use super::{Handler, Progress, PvAction, PvNeed, Step};
use crate::{
    informer::Cache,
    model::{Attachment, Name, PublishContext, Write},
};

pub(super) struct Trivial;

impl Handler for Trivial {
    fn name(&self) -> &'static str {
        "trivial"
    }

    fn uses_pvs(&self) -> bool {
        false
    }

    fn next_step(&self, _: &Cache, attachment: &Attachment, _: &Progress) -> Step {
        if attachment.terminating && attachment.has_finalizer {
            Step::fail(
                "the disk may be attached, but the driver no longer offers PUBLISH_UNPUBLISH_VOLUME; go back to a version that does",
            )
        } else if attachment.attached || attachment.terminating {
            Step::Rest
        } else {
            Step::write(Write::MarkAttached(PublishContext::new()))
        }
    }

    fn next_pv_action(&self, _: &Cache, _: &Name, _: Option<PvNeed>) -> Option<PvAction> {
        None
    }
}
