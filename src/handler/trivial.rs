//! For a driver that has nothing to attach.

use super::{Errand, Handler, Progress, Step};
use crate::{
    cluster::{cache::Cache, objects::Attachment},
    driver::PublishContext,
};

pub(super) struct Trivial;

impl Handler for Trivial {
    fn name(&self) -> &'static str {
        "trivial"
    }

    fn uses_volumes(&self) -> bool {
        false
    }

    fn next_step(&self, _: &Cache, attachment: &Attachment, _: &Progress) -> Step {
        if attachment.terminating && attachment.has_finalizer {
            Step::Fail("the disk may be attached, but the driver no longer offers PUBLISH_UNPUBLISH_VOLUME; go back to a version that does".into())
        } else if attachment.attached || attachment.terminating {
            Step::Rest
        } else {
            Step::Send(Errand::MarkAttached(PublishContext::new()))
        }
    }
}
