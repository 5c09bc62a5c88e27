//! The commonest case: another node still holds the disk, and its attachment looks healthy.

use super::cause::Cause;
use super::diagnose::Doctor;
use super::report::Finding;
use crate::cli::inspect::objects::{Attachment, Node, Pv, VolumeError};
use crate::cli::inspect::text::Step;
use crate::model::Wait;

const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// Set once the provider reports the machine as stopped. It stays until the node is Ready, so the
/// machine may be running again.
const SHUT_DOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";

impl Doctor<'_> {
    /// Who keeps a single-node volume from `node`.
    pub fn held(&self, pv: &Pv, node: &str) -> Option<Finding> {
        if !pv.is_single_node() {
            return None;
        }
        let others = self
            .attachments_of(&pv.name)
            .filter(|va| va.spec.node_name != node);
        let holder = others
            .filter(|va| va.status.attached || va.is_deleting())
            .max_by_key(|va| va.status.attached)?;
        Some(self.held_by(holder))
    }

    /// The attacher also waits for another PV of the same disk, and for an attach that may have happened.
    pub fn held_according_to(&self, error: &VolumeError) -> Option<Finding> {
        let name = Wait::old_attachment_in(&error.message)?;
        let mut attachments = self.cluster.attachments.iter();
        Some(self.held_by(attachments.find(|va| va.metadata.name == name)?))
    }

    fn held_by(&self, holder: &Attachment) -> Finding {
        let (cause, why, next) = self.why_held(holder);
        let holds = if holder.status.attached {
            "still holds"
        } else {
            "may still hold"
        };
        Finding {
            cause,
            message: format!("node {} {holds} the disk: {why}", holder.spec.node_name),
            held_by: Some(holder.metadata.name.clone()),
            next,
        }
    }

    fn why_held(&self, holder: &Attachment) -> (Cause, String, Vec<Step>) {
        let (name, pv) = (&holder.spec.node_name, self.pv_of(holder));
        if holder.is_deleting() {
            let why = if holder.status.detach_error.is_some() {
                "its detach is failing"
            } else {
                "it is being detached"
            };
            return (
                Cause::HeldByDetach,
                why.into(),
                vec![Step::say(format!(
                    "The attach follows that detach: see the row for node {name}."
                ))],
            );
        }
        let node = match self.cluster.nodes.as_ref().map(|nodes| nodes.get(name)) {
            Some(Some(node)) if !node.is_ready() => {
                let (why, next) = self.down_node(node);
                return (Cause::HeldByDownNode, why.into(), next);
            }
            Some(None) => {
                let next = "Confirm that the machine is off. Kubernetes deletes its pods, and asks for the detach within about 7 minutes.";
                return (
                    Cause::HeldByDownNode,
                    "the node is gone".into(),
                    vec![Step::say(next)],
                );
            }
            known => known.flatten(),
        };
        if let Some(pod) = pv.and_then(|pv| self.pod_using(pv, name)) {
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
            let describe = self
                .kubectl
                .command(&["-n", namespace, "describe", "pod", pod_name]);
            return (
                Cause::HeldByPod,
                format!("pod {pod_name} {why}"),
                vec![Step::run(next, describe)],
            );
        }
        let mounted = node
            .zip(holder.handle(pv))
            .is_some_and(|(node, handle)| node.reports_in_use(&holder.spec.attacher, &handle));
        let (why, next) = if mounted {
            (
                "its kubelet has not unmounted it",
                format!(
                    "Wait. If it lasts, read the logs of the kubelet and of the driver's node pod on {name}."
                ),
            )
        } else {
            (
                "Kubernetes has not asked for the detach",
                format!(
                    "Wait. If it lasts, look for a pod on {name} that uses the PVC, and see that kube-controller-manager runs."
                ),
            )
        };
        (Cause::HeldByNode, why.into(), vec![Step::say(next)])
    }

    /// The taint detaches without an unmount. A node that is only cut off still writes to the disk.
    fn down_node(&self, node: &Node) -> (&'static str, Vec<Step>) {
        let name = &node.metadata.name;
        if node.has_taint(OUT_OF_SERVICE) {
            let next = "Kubernetes now deletes the node's pods and asks for the detach. If it does not, see that kube-controller-manager runs.";
            return ("the node is marked out of service", vec![Step::say(next)]);
        }
        let taint = self.kubectl.command(&[
            "taint",
            "node",
            name,
            &format!("{OUT_OF_SERVICE}=nodeshutdown:NoExecute"),
        ]);
        let undo = Step::say("Remove the taint when the node is back.");
        let confirm = format!(
            "Bring {name} back, or confirm at its console that the machine is off. NotReady is no proof: it may still be writing."
        );
        let next = Step::run(
            "Only for a machine confirmed off, let Kubernetes take its disks:",
            taint,
        );
        let why = match node.has_taint(SHUT_DOWN) {
            true => "the node is not ready, and its provider has reported it shut down",
            false => "the node is not ready",
        };
        (why, vec![Step::say(confirm), next, undo])
    }
}
