//! Why a detach has not finished.

use serde_json::json;

use super::cause::Cause;
use super::diagnose::Doctor;
use super::report::Finding;
use crate::cli::inspect::objects::{Attachment, VolumeError};
use crate::cli::inspect::text::Step;
use crate::model::WaitReason;
use crate::model::names;

impl Doctor<'_> {
    pub fn detach(&self, attachment: &Attachment) -> Finding {
        if !attachment.has_our_finalizer() {
            return kept_by_another(attachment);
        }
        let error = attachment.status.detach_error.as_ref();
        if let Some(finding) = self.leaderless(attachment, error) {
            return finding;
        }
        let Some(error) = error else {
            return self.unanswered(attachment, "detach");
        };
        match WaitReason::of_message(&error.message) {
            WaitReason::Secret => self.secret_missing(attachment, error),
            WaitReason::DriverAway => self.driver_away(attachment),
            WaitReason::Api => self.attacher_error(attachment, error),
            _ => self.failed_detach(attachment, error),
        }
    }

    fn failed_detach(&self, attachment: &Attachment, error: &VolumeError) -> Finding {
        let (node, driver) = (&attachment.spec.node_name, &attachment.spec.attacher);
        let gone = self
            .cluster
            .nodes
            .as_ref()
            .is_some_and(|nodes| !nodes.contains_key(node));
        let which = if gone { ", which is gone," } else { "" };
        let message = format!(
            "the detach from node {node}{which} keeps failing: {}",
            self.text_of(attachment, error)
        );

        let fix = Step::say(match WaitReason::of_message(&error.message) {
            WaitReason::PvMissing => {
                "Create the PV again, with the same name and volume handle; the detach is retried."
            }
            _ => "Fix what the error names if you can; the detach is retried.",
        });
        if let Some(unreadable) = attachment.record_error() {
            let why = format!("The disk and the node IDs to verify are unknown: {unreadable}.");
            return Finding::new(Cause::DetachFailing, message, [fix, Step::say(why)]);
        }
        let disk = match attachment.handle(self.pv_of(attachment)) {
            Some(handle) => format!("disk {handle}"),
            None => format!(
                "the disk of PV {} (its handle is not on record)",
                attachment.pv_name().unwrap_or("-")
            ),
        };
        let machine = match attachment
            .node_ids(self.cluster.node_id(node, driver))
            .as_slice()
        {
            [] => format!("the machine of node {node} (its ID is not on record)"),
            ids => format!("node ID {}", ids.join(" or ")),
        };
        let metadata = &attachment.metadata;
        let patch = json!({"metadata": {"uid": metadata.uid, "$deleteFromPrimitiveList/finalizers": [names::finalizer(driver)]}});
        let next = [
            fix,
            Step::say(format!(
                "If you cannot, verify at the storage provider that {disk} is not attached to {machine}."
            )),
            Step::run(
                "Only then remove the attacher's finalizer. If the disk is still attached, this risks its data:",
                self.kubectl.command(&[
                    "patch",
                    "volumeattachment",
                    &metadata.name,
                    "--type",
                    "strategic",
                    "-p",
                    &patch.to_string(),
                ]),
            ),
        ];
        Finding::new(Cause::DetachFailing, message, next)
    }
}

/// The lack of our finalizer proves no detach, since anyone may have removed it.
fn kept_by_another(attachment: &Attachment) -> Finding {
    let finalizers = attachment.metadata.finalizers.join(", ");
    let (state, next) = match attachment.status.attached {
        false => (
            "detached, but",
            "The attacher is done. Look at the controller that owns this finalizer.",
        ),
        true => (
            "not marked as detached, and",
            "The attacher's finalizer is gone, so it will not detach. Verify at the storage provider that the disk has left \
             the node. Then look at the controller that owns this finalizer.",
        ),
    };
    let message = format!("{state} kept by finalizer {finalizers}");
    Finding::new(Cause::OtherFinalizer, message, [Step::say(next)])
}
