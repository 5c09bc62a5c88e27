//! An attachment that no pod needs, and that Kubernetes does not delete.
//!
//! Every pod's end passes through this state, so a wait is dated from the latest moment at which it can have begun.

use jiff::{SignedDuration, Timestamp};

use super::cause::{Cause, Finding};
use super::holder;
use super::index::Index;
use crate::cli::inspect::objects::Attachment;
use crate::cli::inspect::output::Advice;
use crate::model::names::ATTACHMENTS;

/// Before this, Kubernetes may be about to detach, or a pod may have come since the pods were listed.
const LONG_ENOUGH: SignedDuration = SignedDuration::from_mins(1);

/// For a settled attachment.
pub(super) fn diagnose(index: &Index, attachment: &Attachment) -> Option<(Finding, Timestamp)> {
    let (cluster, node) = (index.cluster, &attachment.node);
    let (name, pv) = (attachment.pv_name()?, cluster.pv_of(attachment));
    if cluster.pvs.is_none() || !cluster.has_pods_of(pv) || index.pod_using(attachment).is_some() {
        return None;
    }
    let (lack, lost_at) = match pv.map(|pv| pv.released) {
        None => (format!(", and PV {name} is gone"), Some(attachment.changed)),
        Some(None) => (String::new(), None),
        Some(released) => (
            format!(", and PV {name} has lost its PVC and cannot go"),
            released,
        ),
    };
    let mut finding =
        Cause::NotNeeded.because(format!("no pod on node {node} needs the disk{lack}"));
    let since = if let Some(down) = holder::down_node(index, node) {
        finding.message += &format!("; {}", down.message);
        finding.next = down.next;
        (cluster.node(node).flatten())
            .and_then(|node| node.changed())
            .unwrap_or_default()
    } else if let Some(unmounted) = unmounted_since(index, attachment) {
        finding = finding
            .then("Kubernetes should ask for the detach: see that kube-controller-manager runs.");
        finding.next.extend(safe_deletion(index, attachment));
        lost_at.unwrap_or(unmounted)
    } else {
        finding = finding.then(format!("Do not delete the attachment: the disk may be mounted. Read the kubelet's log on {node}."));
        lost_at?
    };
    Some((finding, since.max(attachment.changed)))
}

/// Offered only when every pod was seen, none needs the disk, and a live kubelet has long had it unmounted.
pub(super) fn safe_deletion(index: &Index, attachment: &Attachment) -> Option<Advice> {
    let (cluster, metadata) = (index.cluster, &attachment.metadata);
    let is_safe = cluster.has_pods_of(None)
        && attachment.is_settled()
        && attachment.pv_name().is_some()
        && index.pod_using(attachment).is_none()
        && cluster
            .now
            .duration_since(unmounted_since(index, attachment)?)
            >= LONG_ENOUGH;
    // The next attachment of this disk and node gets the same name. Only a raw request can carry the `uid`.
    let path = format!("{ATTACHMENTS}/{}?uid={}", metadata.name, metadata.uid);
    is_safe.then(|| {
        Advice::run(
            "No pod needs the disk there, and it is not mounted. Right after this report, and not later, this detaches it safely:",
            index.kubectl.command("delete --raw {}", &[&path]),
        )
    })
}

/// `None` if it is mounted, if no ready node says otherwise, or if its handle is not known.
fn unmounted_since(index: &Index, attachment: &Attachment) -> Option<Timestamp> {
    let node = index.cluster.node(&attachment.node)??;
    let handle = attachment.handle(index.cluster.pv_of(attachment))?;
    let is_unmounted = node.is_ready() && !node.reports_in_use(&attachment.driver, handle);
    is_unmounted.then(|| attachment.changed.max(node.reported().unwrap_or_default()))
}
