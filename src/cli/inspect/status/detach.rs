//! Why a detach has not finished.

use std::collections::BTreeSet;

use serde_json::json;

use super::cause::{Cause, Finding};
use super::diagnose::Case;
use crate::cli::inspect::objects::Attachment;
use crate::cli::inspect::output::object_name;
use crate::model::{Wait, WaitReason, names};

pub(super) fn diagnose(case: &Case) -> Finding {
    if !case.attachment.has_finalizer {
        return kept_by_another(case.attachment);
    }
    if let Some(finding) = case.leaderless() {
        return finding;
    }
    let Some(error) = case.error else {
        return case.unanswered();
    };
    let fix = match WaitReason::of_message(&error.message) {
        WaitReason::Secret => return case.secret_missing(),
        WaitReason::DriverAway => return case.driver_away(),
        WaitReason::Api => return case.attacher_error(),
        WaitReason::SameMachine => return same_machine(case, &error.message),
        WaitReason::PvMissing => {
            "Create the PV again, with the same name and volume handle; the detach is retried."
        }
        _ => "Fix what the error names if you can; the detach is retried.",
    };
    with_last_resort(case, failing(case).then(fix))
}

fn failing(case: &Case) -> Finding {
    let node = &case.attachment.node;
    let which = match case.index.cluster.node(node) {
        Some(None) => ", which is gone,",
        _ => "",
    };
    let what = format!("the detach from node {node}{which} keeps failing");
    Cause::DetachFailing.because(case.quoting(&what))
}

/// The disk is in use, and this attachment's finalizer is all that promises to detach it one day.
fn same_machine(case: &Case, message: &str) -> Finding {
    let finding = failing(case).then(
        "Leave this attachment as it is: another one uses the disk on the same machine, and this one goes once that has the attacher's finalizer or is gone.",
    );
    // An error is any text, and kubectl would obey a name that starts with a dash.
    match Wait::same_machine_in(message).filter(|name| object_name(name).is_ok()) {
        Some(name) => finding.then_run(
            "Look at the attachment that the error names, and fix what keeps it waiting:",
            (case.index.kubectl).command("describe volumeattachment {}", &[name]),
        ),
        None => finding,
    }
}

/// How to remove the finalizer by hand, and what to verify first.
fn with_last_resort(case: &Case, finding: Finding) -> Finding {
    let (attachment, metadata) = (case.attachment, &case.attachment.metadata);
    if let Err(unreadable) = attachment.record {
        let why = format!("The disk and the node IDs to verify are unknown: {unreadable}.");
        return finding.then(why);
    }
    let pv = attachment.pv_name().map_or("-", |name| name);
    let disk = match attachment.handle(case.pv) {
        Some(handle) => format!("disk {handle}"),
        None => format!("the disk of PV {pv} (its handle is not on record)"),
    };
    let (node, recorded) = (&attachment.node, attachment.recorded_ids().map(|id| &**id));
    let ids = BTreeSet::from_iter(recorded.chain(case.index.cluster.node_id(attachment)));
    let machine = match ids.is_empty() {
        true => format!("the machine of node {node} (its ID is not on record)"),
        false => format!("node ID {}", Vec::from_iter(ids).join(" or ")),
    };
    let ours = [names::finalizer(&attachment.driver)];
    let patch =
        json!({"metadata": {"uid": metadata.uid, "$deleteFromPrimitiveList/finalizers": ours}});
    let words = "patch volumeattachment {} --type strategic -p {}";
    finding
        .then(format!("If you cannot, verify at the storage provider that {disk} is not attached to {machine}."))
        .then_run(
            "Only then remove the attacher's finalizer. If the disk is still attached, this risks its data:",
            case.index.kubectl.command(words, &[&metadata.name, &patch.to_string()]),
        )
}

/// The lack of our finalizer proves no detach, since anyone may have removed it.
fn kept_by_another(attachment: &Attachment) -> Finding {
    let finalizers = attachment.finalizers.join(", ");
    let (state, next) = match attachment.attached {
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
    Cause::OtherFinalizer.because(message).then(next)
}
