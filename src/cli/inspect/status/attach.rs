//! Why an attach has not finished.
//!
//! The objects are asked first and the attacher's error text second, since the text may be old,
//! or not written yet.

use super::cause::{Cause, Finding};
use super::diagnose::Case;
use super::holder;
use super::index::Index;
use super::snapshot::Snapshot;
use crate::cli::inspect::listed::all;
use crate::cli::inspect::objects::Attachment;
use crate::model::{WaitReason, text::some_of};

pub(super) fn diagnose(case: &Case) -> Finding {
    if let Some(finding) = case.leaderless() {
        return finding;
    }
    if case.attachment.is_lost() {
        return Cause::DriftRepairFailing
            .because(case.quoting("the driver lost the disk, and attaching it again fails"))
            .then("The pod may have lost its disk. Check the disk at the storage provider, and fix what the error names.");
    }
    obstacle(case).unwrap_or_else(|| match case.error {
        Some(error) => failed(case, &error.message),
        None => case.unanswered(),
    })
}

/// What the objects show to be in the way of an attach, whatever the attacher has said.
fn obstacle(case: &Case) -> Option<Finding> {
    let (cluster, attachment) = (case.index.cluster, case.attachment);
    if let (Some(name), Some(_), None) = (attachment.pv_name(), &cluster.pvs, case.pv) {
        return Some(pv_missing(name));
    }
    if cluster.csi_nodes.is_some() && cluster.node_id(attachment).is_none() {
        return Some(unknown_driver(case).unwrap_or_else(|| node_not_registered(case)));
    }
    let pv = case.pv?;
    if pv.model.terminating {
        let finding =
            Cause::VolumeMissing.because(format!("PV {} is being deleted", pv.metadata.name));
        return Some(finding.then("A deletion cannot be undone. If the data matters, follow the runbook before you delete the pod or the PVC."));
    }
    let held = holder::of_pv(
        case.index,
        pv,
        &attachment.node,
        attachment.metadata.created,
    );
    let mut finding = held.or_else(|| shared_node_id(case.index, attachment))?;
    let reason = case.error.map(|it| WaitReason::of_message(&it.message));
    if reason.is_some_and(|reason| reason != WaitReason::OldNode) {
        finding.message += &case.quoting("; this attach failed");
    }
    Some(finding)
}

fn failed(case: &Case, message: &str) -> Finding {
    let (index, node) = (case.index, &case.attachment.node);
    match WaitReason::of_message(message) {
        WaitReason::OldNode if let Some(held) = holder::named_in(case, message) => held,
        WaitReason::Secret => case.secret_missing(),
        WaitReason::DriverAway => case.driver_away(),
        WaitReason::NodeMissing if index.cluster.csi_nodes.is_none() => node_not_registered(case),
        WaitReason::PvMissing if index.cluster.pvs.is_none() => {
            pv_missing(case.attachment.pv_name().map_or("", |name| name))
        }
        WaitReason::NodeMissing | WaitReason::PvMissing | WaitReason::OldNode => Cause::InFlight
            .because(case.quoting("waiting for a retry after"))
            .then("Wait for the next try. The Go sidecar's backoff can last 5 minutes."),
        WaitReason::NodeFull if !says_node_is_full(message) => Cause::DriverError
            .because(case.quoting("the driver has reached a limit"))
            .then(case.read_log("A rate limit passes, and the attach is retried. A quota must be raised. The driver's log tells which")),
        WaitReason::NodeFull => Cause::NodeFull
            .because(case.quoting(&format!("node {node} takes no more disks")))
            .then_run(
                "Free a disk on this node, or cordon it and delete the pod so that it goes elsewhere:",
                index.kubectl.command("cordon {}", &[node]),
            ),
        WaitReason::Timeout => Cause::DriverError
            .because(case.quoting("the driver did not answer in time"))
            .then(case.read_log("If the back end is merely slow, raise the attacher's --timeout. The driver's log tells")),
        WaitReason::Refused => Cause::DriverError
            .because(case.quoting("the driver refuses"))
            .then(case.read_log("Fix what the error names; the attach is retried. The driver's log has more")),
        WaitReason::Api | WaitReason::Retry | WaitReason::Queued | WaitReason::Call | WaitReason::SameMachine => case.attacher_error(),
    }
}

/// Drivers give RESOURCE_EXHAUSTED for a rate limit or a quota too, where moving the pod is no cure.
fn says_node_is_full(message: &str) -> bool {
    const FULL: &str = "volumes disks slot slots lun luns";
    const OTHER: &str = "rate ratelimit quota throttled throttling requests calls concurrent per";
    let message = message.to_lowercase();
    let has = |list: &str| {
        let mut words = message.split(|c: char| !c.is_alphabetic());
        words.any(|word| list.split(' ').any(|it| it == word))
    };
    (has(FULL) || message.contains("attachment limit")) && !has(OTHER)
}

/// The node has other drivers, and nothing in the cluster knows this one's name.
fn unknown_driver(case: &Case) -> Option<Finding> {
    let (cluster, driver) = (case.index.cluster, &case.attachment.driver);
    let node = cluster.csi_nodes.as_ref()?.get(&*case.attachment.node)?;
    let others = Vec::from_iter(node.spec.drivers.iter().map(|it| &it.name));
    let is_known = case.has_attacher()
        || all(&cluster.drivers).any(|it| it.metadata.name == *driver)
        || case.index.is_registered(driver);
    (!is_known && !others.is_empty()).then(|| {
        let others = some_of(&others);
        Cause::UnknownDriver
            .because(format!("the PV names driver {driver}, which is on no node; this node has {others}"))
            .then("If the name is spelt right, install that driver. If not, the PV must be made anew, since its driver cannot be changed.")
            .then("Set its reclaim policy to Retain, delete the pod, the PVC and the PV, and create them with the right name.")
    })
}

/// The driver may have attached the disk to the other machine.
pub(super) fn shared_node_id(index: &Index, attachment: &Attachment) -> Option<Finding> {
    let (node, id) = (&*attachment.node, index.cluster.node_id(attachment)?);
    let nodes = index.ready_nodes_with(&attachment.driver, id);
    let other = nodes.iter().find(|other| **other != node)?;
    let why = format!(
        "nodes {node} and {other} have the same node ID {id}, so the disk may go to the wrong one"
    );
    Some(Cause::SharedNodeId.because(why).then(
        "Give each machine its own ID in the driver's node pod, and restart that pod. Then delete the waiting pod: its detach frees every ID on record.",
    ))
}

/// Kubernetes has made no attachment, and no other node is in the way.
pub(super) fn not_requested(cluster: &Snapshot, node: &str) -> Finding {
    let because = |why: &str| {
        Cause::NotRequested.because(format!("Kubernetes has not asked for the attach{why}"))
    };
    match cluster.node(node) {
        Some(None) => because(&format!(": node {node} does not exist"))
            .then("Delete the pod, so that its replacement gets a node that exists."),
        Some(Some(known)) if !known.is_controller_managed() => {
            because(&format!(": node {node} does not let the controller attach"))
                .then("Turn on enableControllerAttachDetach in that node's kubelet.")
        }
        _ => because("").then(
            "Wait. If it lasts, see that kube-controller-manager runs, and read the pod's Events.",
        ),
    }
}

/// The kubelet goes by the Node's status, not by the attachment.
pub(super) fn unreported(cluster: &Snapshot, attachment: &Attachment) -> Option<Finding> {
    let node = cluster.node(&attachment.node)??;
    let handle = attachment.handle(cluster.pv_of(attachment))?;
    (!node.reports_attached(&attachment.driver, handle)).then(|| {
        Cause::NotReported
            .because("attached, but Kubernetes has not told the node yet")
            .then("Wait: after an error Kubernetes backs off for up to 2 minutes. If it lasts, see that kube-controller-manager runs.")
    })
}

pub(super) fn pv_missing(pv: &str) -> Finding {
    Cause::VolumeMissing
        .because(format!("PV {pv} does not exist"))
        .then(
            "Create the PV again, with the same name and volume handle, or give the pod a new PVC.",
        )
}

fn node_not_registered(case: &Case) -> Finding {
    let (node, driver) = (&case.attachment.node, &case.attachment.driver);
    let pods = "get pods -A --field-selector spec.nodeName={}";
    let next = "Get the driver's node pod running there; its registrar adds the node's ID:";
    Cause::NodeNotRegistered
        .because(format!("driver {driver} is not registered on node {node}"))
        .then_run(next, case.index.kubectl.command(pods, &[node]))
}
