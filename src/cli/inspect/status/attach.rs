//! Why an attach has not finished.
//!
//! The objects are asked first and the attacher's error text second, since the text may be old,
//! or not written yet.

use super::cause::Cause;
use super::diagnose::Doctor;
use super::report::Finding;
use crate::cli::inspect::objects::{Attachment, VolumeError};
use crate::cli::inspect::text::Step;
use crate::model::WaitReason;

impl Doctor<'_> {
    pub fn attach(&self, attachment: &Attachment) -> Finding {
        let error = attachment.status.attach_error.as_ref();
        if let Some(finding) = self.leaderless(attachment, error) {
            return finding;
        }
        if let (true, Some(error)) = (attachment.status.attached, error) {
            let message = format!(
                "the driver lost the disk, and attaching it again fails: {}",
                self.text_of(attachment, error)
            );
            let next = [Step::say(
                "The pod may have lost its disk. Check the disk at the storage provider, and fix what the error names.",
            )];
            return Finding::new(Cause::DriftRepairFailing, message, next);
        }
        self.obstacle(attachment).unwrap_or_else(|| match error {
            Some(error) => self.failed_attach(attachment, error),
            None => self.unanswered(attachment, "attach"),
        })
    }

    /// What the objects show to be in the way of an attach, whatever the attacher has said.
    fn obstacle(&self, attachment: &Attachment) -> Option<Finding> {
        let (node, pv) = (&attachment.spec.node_name, self.pv_of(attachment));
        if let (Some(name), Some(_), None) = (attachment.pv_name(), &self.cluster.pvs, pv) {
            return Some(self.volume_missing(name));
        }
        if self.cluster.csi_nodes.is_some()
            && self
                .cluster
                .node_id(node, &attachment.spec.attacher)
                .is_none()
        {
            return Some(self.node_not_registered(attachment));
        }
        let pv = pv?;
        if pv.deleting {
            let next = [Step::say(
                "A deletion cannot be undone. If the data matters, follow the runbook before you delete the pod or the PVC.",
            )];
            return Some(Finding::new(
                Cause::VolumeMissing,
                format!("PV {} is being deleted", pv.name),
                next,
            ));
        }
        let mut finding = self.held(pv, node)?;
        if let Some(error) = attachment
            .status
            .attach_error
            .as_ref()
            .filter(|error| WaitReason::of_message(&error.message) != WaitReason::OldNode)
        {
            finding.message +=
                &format!("; this attach failed: {}", self.text_of(attachment, error));
        }
        Some(finding)
    }

    fn failed_attach(&self, attachment: &Attachment, error: &VolumeError) -> Finding {
        let (node, text) = (&attachment.spec.node_name, self.text_of(attachment, error));
        match WaitReason::of_message(&error.message) {
            WaitReason::OldNode if let Some(held) = self.held_according_to(error) => held,
            WaitReason::Secret => self.secret_missing(attachment, error),
            WaitReason::DriverAway => self.driver_away(attachment),
            WaitReason::NodeMissing if self.cluster.csi_nodes.is_none() => {
                self.node_not_registered(attachment)
            }
            WaitReason::PvMissing if self.cluster.pvs.is_none() => {
                self.volume_missing(attachment.pv_name().unwrap_or_default())
            }
            WaitReason::NodeMissing | WaitReason::PvMissing | WaitReason::OldNode => {
                let next = [Step::say(
                    "Wait for the next try. The Go sidecar's backoff can last 5 minutes.",
                )];
                Finding::new(
                    Cause::InFlight,
                    format!("waiting for a retry after: {text}"),
                    next,
                )
            }
            WaitReason::NodeFull => {
                let cordon = self.kubectl.command(&["cordon", node]);
                let next = [Step::run(
                    "Free a disk on this node, or cordon it and delete the pod so that it goes elsewhere:",
                    cordon,
                )];
                Finding::new(
                    Cause::NodeFull,
                    format!("node {node} takes no more disks: {text}"),
                    next,
                )
            }
            WaitReason::Timeout => {
                let next = [self.read_log(attachment, "If the back end is merely slow, raise the attacher's --timeout. The driver's log tells")];
                Finding::new(
                    Cause::DriverError,
                    format!("the driver did not answer in time: {text}"),
                    next,
                )
            }
            WaitReason::Refused => {
                let next = [self.read_log(
                    attachment,
                    "Fix what the error names; the attach is retried. The driver's log has more",
                )];
                Finding::new(
                    Cause::DriverError,
                    format!("the driver refuses: {text}"),
                    next,
                )
            }
            _ => self.attacher_error(attachment, error),
        }
    }

    /// Kubernetes has made no attachment, and no other node is in the way.
    pub fn not_requested(&self, node: &str) -> Finding {
        let (why, next) = match self.cluster.nodes.as_ref().map(|nodes| nodes.get(node)) {
            Some(None) => (
                format!(": node {node} does not exist"),
                "Delete the pod, so that its replacement gets a node that exists.",
            ),
            Some(Some(known)) if !known.is_controller_managed() => (
                format!(": node {node} does not let the controller attach"),
                "Turn on enableControllerAttachDetach in that node's kubelet.",
            ),
            _ => (
                String::new(),
                "Wait. If it lasts, see that kube-controller-manager runs, and read the pod's Events.",
            ),
        };
        Finding::new(
            Cause::NotRequested,
            format!("Kubernetes has not asked for the attach{why}"),
            [Step::say(next)],
        )
    }

    /// The kubelet goes by the Node's status, not by the attachment.
    pub fn unreported(&self, attachment: &Attachment) -> Option<Finding> {
        let node = self
            .cluster
            .nodes
            .as_ref()?
            .get(&attachment.spec.node_name)?;
        let handle = attachment.handle(self.pv_of(attachment))?;
        let next = "Wait: after an error Kubernetes backs off for up to 2 minutes. If it lasts, see that kube-controller-manager runs.";
        (!node.reports_attached(&attachment.spec.attacher, &handle)).then(|| {
            Finding::new(
                Cause::NotReported,
                "attached, but Kubernetes has not told the node yet",
                [Step::say(next)],
            )
        })
    }

    pub fn volume_missing(&self, pv: &str) -> Finding {
        let next = [Step::say(
            "Create the PV again, with the same name and volume handle, or give the pod a new PVC.",
        )];
        Finding::new(
            Cause::VolumeMissing,
            format!("PV {pv} does not exist"),
            next,
        )
    }

    fn node_not_registered(&self, attachment: &Attachment) -> Finding {
        let (node, driver) = (&attachment.spec.node_name, &attachment.spec.attacher);
        let pods = self.kubectl.command(&[
            "get",
            "pods",
            "-A",
            "--field-selector",
            &format!("spec.nodeName={node}"),
        ]);
        let next = [Step::run(
            "Get the driver's node pod running there; its registrar adds the node's ID:",
            pods,
        )];
        Finding::new(
            Cause::NodeNotRegistered,
            format!("driver {driver} is not registered on node {node}"),
            next,
        )
    }
}
