//! The commonest case: another node still holds the disk, and its attachment looks healthy.

use super::cause::{Cause, Finding};
use super::index::Index;
use crate::cli::inspect::objects::{Attachment, Node, Pv};
use crate::model::Wait;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// Set once the provider reports the machine as stopped. It stays until the node is Ready, so the
/// machine may be running again.
const SHUT_DOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";

/// Who keeps a single-node volume from `node`.
pub(super) fn of_pv(index: &Index, pv: &Pv, node: &str) -> Option<Finding> {
    if pv.volume()?.access.ok()?.is_multi_node() {
        return None;
    }
    let holder = (index.attachments_of(&pv.name))
        .filter(|va| &*va.node != node && (va.attached || va.terminating))
        .max_by_key(|va| va.attached)?;
    Some(held_by(index, holder))
}

/// The attacher also waits for another PV of the same disk, and for an attach that may have happened.
pub(super) fn named_in(index: &Index, message: &str) -> Option<Finding> {
    let name = Wait::old_attachment_in(message)?;
    let holder = (index.cluster.attachments.iter()).find(|va| va.metadata.name == name)?;
    Some(held_by(index, holder))
}

fn held_by(index: &Index, holder: &Attachment) -> Finding {
    let why = why_held(index, holder);
    let holds = match holder.attached {
        true => "still holds",
        false => "may still hold",
    };
    Finding {
        message: format!("node {} {holds} the disk: {}", holder.node, why.message),
        held_by: Some(holder.metadata.name.clone()),
        ..why
    }
}

fn why_held(index: &Index, holder: &Attachment) -> Finding {
    let (name, pv) = (&holder.node, index.cluster.pv_of(holder));
    if holder.terminating {
        let why = match holder.has_detach_error {
            true => "its detach is failing",
            false => "it is being detached",
        };
        let next = format!("The attach follows that detach: see the row for node {name}.");
        return Cause::HeldByDetach.because(why).then(next);
    }
    let node = match index.cluster.node(name) {
        Some(Some(node)) if !node.is_ready() => return down_node(index, node),
        Some(None) => {
            let next = "Confirm that the machine is off. Kubernetes deletes its pods, and asks for the detach within about 7 minutes.";
            return Cause::HeldByDownNode.because("the node is gone").then(next);
        }
        known => known.flatten(),
    };
    if let Some(pod) = pv.and_then(|pv| index.pod_using(pv, name)) {
        let (namespace, pod_name) = (&pod.metadata.namespace, &pod.metadata.name);
        let (why, next) = match pod.metadata.deletion_timestamp {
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
        Some((node, handle)) if node.reports_in_use(&holder.driver, handle) => Cause::HeldByNode
            .because("its kubelet has not unmounted it")
            .then(format!("Wait. If it lasts, read the logs of the kubelet and of the driver's node pod on {name}.")),
        _ => Cause::HeldByNode
            .because("Kubernetes has not asked for the detach")
            .then(format!("Wait. If it lasts, look for a pod on {name} that uses the PVC, and see that kube-controller-manager runs.")),
    }
}

/// The taint detaches without an unmount. A node that is only cut off still writes to the disk.
fn down_node(index: &Index, node: &Node) -> Finding {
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
