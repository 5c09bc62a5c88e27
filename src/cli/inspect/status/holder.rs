//! The commonest case: another node still holds the disk, and its attachment looks healthy.

use jiff::{SignedDuration, Timestamp};

use super::cause::{Cause, Finding};
use super::diagnose::Case;
use super::index::Index;
use super::unneeded;
use crate::cli::inspect::objects::{Attachment, Node, Pv};
use crate::cli::inspect::output::age;
use crate::model::Wait;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// Set once the provider reports the machine as stopped. It stays until the node is Ready, so the
/// machine may be running again.
const SHUT_DOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
/// How long Kubernetes waits for a node that is down to unmount a disk that no pod there needs.
const FORCED_AFTER: SignedDuration = SignedDuration::from_mins(6);

/// Who keeps a single-node volume from `node`, which has waited `since` then.
pub(super) fn of_pv(index: &Index, pv: &Pv, node: &str, since: Timestamp) -> Option<Finding> {
    if pv.volume()?.access.ok()?.is_multi_node() {
        return None;
    }
    let holder = (index.attachments_of(&pv.metadata.name))
        .filter(|va| &*va.node != node && (va.attached || va.terminating))
        .max_by_key(|va| va.attached)?;
    Some(held_by(index, holder, Some(pv), since))
}

/// The attacher also waits for another PV of the same disk, and for an attach that may have happened.
pub(super) fn named_in(case: &Case, message: &str) -> Option<Finding> {
    let name = Wait::old_attachment_in(message)?;
    let holder = case.index.cluster.attachments.as_ref()?.get(name)?;
    Some(held_by(
        case.index,
        holder,
        case.pv,
        case.attachment.metadata.created,
    ))
}

fn held_by(index: &Index, holder: &Attachment, pv: Option<&Pv>, since: Timestamp) -> Finding {
    let why = why_held(index, holder, since);
    let through = match holder.pv_name() {
        Some(other) if pv.is_some_and(|pv| *pv.metadata.name != **other) => {
            format!(" through PV {other}, which has the same handle")
        }
        _ => String::new(),
    };
    let holds = match holder.attached {
        true => "still holds",
        false => "may still hold",
    };
    Finding {
        message: format!(
            "node {} {holds} the disk{through}: {}",
            holder.node, why.message
        ),
        held_by: Some(holder.metadata.name.clone()),
        ..why
    }
}

fn why_held(index: &Index, holder: &Attachment, since: Timestamp) -> Finding {
    let (name, pv) = (&holder.node, index.cluster.pv_of(holder));
    if holder.terminating {
        let why = match holder.has_detach_error {
            true => "its detach is failing",
            false => "it is being detached",
        };
        let next = format!("The attach follows that detach: see the row for node {name}.");
        return Cause::HeldByDetach.because(why).then(next);
    }
    let (node, pod) = (index.cluster.node(name).flatten(), index.pod_using(holder));
    let is_unseen = !index.cluster.has_pods_of(pv);
    if let Some(mut down) = down_node(index, name) {
        // Its pod went when the waiting one came, or later.
        let left = FORCED_AFTER - index.cluster.now.duration_since(since);
        down.message += &match pod {
            _ if is_unseen => String::new(),
            _ if node.is_some_and(|node| node.has_taint(OUT_OF_SERVICE)) => String::new(),
            Some(pod) => format!(
                "; Kubernetes forces no detach until 6m after pod {} is gone",
                pod.metadata.name
            ),
            None if left.is_positive() => {
                format!("; Kubernetes may force the detach in about {}", age(left))
            }
            None => {
                "; Kubernetes may force the detach at any time, unless that is turned off".into()
            }
        };
        return down;
    }
    if let Some(pod) = pod {
        let (namespace, pod_name) = (&pod.metadata.namespace, &pod.metadata.name);
        let (why, next) = match pod.metadata.deleted {
            Some(_) => (
                "is still terminating there",
                "Wait for that pod to stop. If it does not, see why; do not force-delete it:",
            ),
            None => (
                "uses it there",
                "The volume fits one node at a time. Stop that pod (a Deployment needs strategy Recreate), or run both on one node:",
            ),
        };
        let describe = (index.kubectl).command("-n {} describe pod {}", &[namespace, pod_name]);
        let finding = Cause::HeldByPod.because(format!("pod {pod_name} {why}"));
        return finding.then_run(next, describe);
    }
    match node.zip(holder.handle(pv)) {
        _ if is_unseen && let Some(claim) = pv.and_then(|pv| pv.claim.as_ref()) => Cause::HeldByNode
            .because(format!("a pod in namespace {} may use it, and those were not read", claim.namespace))
            .then("Look at the pods of that namespace, or run status for all namespaces."),
        Some((node, handle)) if node.reports_in_use(&holder.driver, handle) => Cause::HeldByNode
            .because("its kubelet has not unmounted it")
            .then(format!("Wait. If it lasts, read the logs of the kubelet and of the driver's node pod on {name}.")),
        _ => {
            let mut finding = Cause::HeldByNode
                .because("Kubernetes has not asked for the detach")
                .then(format!("Wait. If it lasts, look for a pod on {name} that uses the PVC, and see that kube-controller-manager runs."));
            finding.next.extend(unneeded::safe_deletion(index, holder));
            finding
        }
    }
}

/// `None` for a node that is ready, or was not read.
pub(super) fn down_node(index: &Index, name: &str) -> Option<Finding> {
    match index.cluster.node(name)? {
        Some(node) => (!node.is_ready()).then(|| not_ready(index, node)),
        None => Some(Cause::HeldByDownNode.because("the node is gone").then(
            "Confirm that the machine is off. Kubernetes deletes its pods, and asks for the detach within about 7 minutes.",
        )),
    }
}

/// The taint detaches without an unmount. A node that is only cut off still writes to the disk.
fn not_ready(index: &Index, node: &Node) -> Finding {
    let name = &node.metadata.name;
    if node.has_taint(OUT_OF_SERVICE) {
        return Cause::HeldByDownNode
            .because("the node is marked out of service")
            .then("Kubernetes now deletes the node's pods and asks for the detach. If it does not, see that kube-controller-manager runs.");
    }
    let why = match node.has_taint(SHUT_DOWN) {
        true => "the node is not ready, and its provider has reported it shut down",
        false => "the node is not ready",
    };
    let taint = "taint node {} {}=nodeshutdown:NoExecute";
    let taint = index.kubectl.command(taint, &[name, OUT_OF_SERVICE]);
    Cause::HeldByDownNode
        .because(why)
        .then(format!("Bring {name} back, or confirm at its console that the machine is off. NotReady is no proof: it may still be writing."))
        .then_run("Only for a machine confirmed off, let Kubernetes take its disks:", taint)
        .then("Remove the taint when the node is back.")
}
