//! Why a pod waits for one of its claims: to start, to stop, or with a disk that it has lost.

use jiff::{SignedDuration, Timestamp};

use super::cause::{Cause, Finding};
use super::index::Index;
use super::report::Row;
use super::{attach, attachments, holder};
use crate::cli::inspect::objects::{Attachment, Pod, Pv, Pvc, key};
use crate::model::Direction;

/// The kubelet's clock may differ from the API server's by this much.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(1);

/// One claim of one pod.
struct Claim<'a> {
    index: &'a Index<'a>,
    pod: &'a Pod,
    name: &'a str,
    pvc: Option<&'a Pvc>,
    pv: Option<&'a Pv>,
    attachment: Option<&'a Attachment>,
}

/// `None` when this claim does not hold the pod up, or when we could not read enough to tell.
pub(super) fn row(index: &Index, pod: &Pod, name: &str) -> Option<Row> {
    let (cluster, namespace) = (index.cluster, &pod.metadata.namespace);
    let pvc = cluster.claims.as_ref()?.get(&key(namespace, name));
    let pv_name = match pod.is_starting() {
        true => pvc.and_then(Pvc::volume),
        false => index.pv_of(pod, name),
    };
    let node = pod.spec.node_name.as_deref();
    let pv = pv_name.and_then(|name| cluster.pv(name));
    let attachment = pv_name
        .zip(node)
        .and_then(|(pv, node)| index.attachment_on(pv, node));
    let claim = Claim {
        index,
        pod,
        name,
        pvc,
        pv,
        attachment,
    };
    let row = |(finding, since)| Row::new(Direction::Attach, since, finding);
    let unsettled = attachment.filter(|va| !va.is_settled());
    let row = if let Some(stopping) = claim.cannot_stop() {
        // The detach keeps a row of its own.
        let held_by = unsettled.map(|va| va.metadata.name.clone());
        let settled = attachment.filter(|va| va.is_settled());
        Row {
            direction: Direction::Detach,
            attachment: settled.map(|va| va.metadata.name.clone()),
            ..row((
                Finding {
                    held_by,
                    ..stopping
                },
                pod.metadata.deleted?,
            ))
        }
    } else if let Some(same) = claim.same_disk() {
        row((same, pod.scheduled_at()))
    } else if let Some(va) = unsettled.filter(|va| pod.is_starting() || va.is_lost()) {
        attachments::row(index, va)?
    } else {
        Row {
            attachment: attachment.map(|va| va.metadata.name.clone()),
            ..row(if pod.is_starting() {
                claim.cannot_start()?
            } else {
                claim.was_lost()?
            })
        }
    };
    let driver = attachment.map(|va| &va.driver);
    Some(Row {
        namespace: Some(namespace.clone()),
        pod: Some(pod.metadata.name.clone()),
        pvc: Some(name.to_owned()),
        pv: pv_name.map(str::to_owned),
        driver: driver.or(pv.and_then(|pv| pv.driver.as_ref())).cloned(),
        node: node.map(str::to_owned),
        ..row
    })
}

impl Claim<'_> {
    /// Only its kubelet ends a pod. Until then its disk stays, and a StatefulSet makes no other pod.
    fn cannot_stop(&self) -> Option<Finding> {
        let (cluster, node) = (self.index.cluster, self.pod.spec.node_name.as_ref()?);
        let is_overdue = self.pod.metadata.deleted? < cluster.now;
        if cluster.nodes.is_none() && is_overdue {
            let why = format!("the pod is overdue to stop, and keeps its disk on node {node}");
            let next = "Have someone who may read nodes see whether that one is down. Do not force-delete the pod.";
            return Some(Cause::HeldByNode.because(why).then(next));
        }
        let mut down = holder::down_node(self.index, node)?;
        down.message = format!(
            "the pod cannot stop, and keeps its volumes on node {node}: {}",
            down.message
        );
        Some(down)
    }

    /// The kubelet knows a volume by its handle, so it mounts only one of two such PVs.
    fn same_disk(&self) -> Option<Finding> {
        let pv = self.pv.filter(|_| self.pod.is_starting())?;
        let (disk, name) = (pv.disk()?, &pv.metadata.name);
        let is_twin = |other: &&str| {
            other != name && self.index.cluster.pv(other).and_then(Pv::disk) == Some(disk)
        };
        let other = self.index.pvs_of(self.pod).into_iter().find(is_twin)?;
        let why = format!(
            "PVs {name} and {other} have the same handle, and a pod can mount only one of them"
        );
        Some(Cause::SameDisk.because(why).then(
            "If they are one disk, give the pod only one of the PVCs, and mount it twice. If not, each PV needs a handle of its own.",
        ))
    }

    /// For a pod whose attachment is settled, or does not exist.
    fn cannot_start(&self) -> Option<(Finding, Timestamp)> {
        let (index, cluster, since) = (self.index, self.index.cluster, self.pod.scheduled_at());
        let Some(pvc) = self.pvc else {
            let missing = Cause::ClaimNotBound.because("the PVC does not exist");
            return Some((
                missing.then("Create it, or correct its name in the pod."),
                since,
            ));
        };
        let finding = match (
            pvc.volume(),
            self.pod.spec.node_name.as_ref(),
            self.attachment,
            self.pv,
        ) {
            (None, ..) => {
                let finding = Cause::ClaimNotBound.because("the PVC has no volume yet");
                self.on_object(finding, "Its Events say why:", "describe pvc", self.name)
            }
            (_, None, ..) => {
                let finding = Cause::NotScheduled.because("the pod has no node yet");
                self.on_object(
                    finding,
                    "Its Events say why:",
                    "describe pod",
                    &self.pod.metadata.name,
                )
            }
            (_, _, Some(attachment), _) => {
                let shared = attach::shared_node_id(index, attachment);
                let finding = shared.or_else(|| attach::unreported(cluster, attachment))?;
                return Some((finding, since.max(attachment.changed)));
            }
            (Some(pv), ..) if cluster.attachments.is_none() => self
                .failed_by_event(pv)
                .filter(|_| self.pod.mounted_at().is_none())?,
            (Some(pv), _, _, None) if cluster.pvs.is_some() => attach::pv_missing(pv),
            (_, Some(node), _, Some(pv)) if cluster.needs_attach(pv.driver.as_deref()?) => {
                let held = holder::of_pv(index, pv, node, since);
                held.unwrap_or_else(|| attach::not_requested(cluster, node))
            }
            _ => return None,
        };
        Some((finding, since))
    }

    /// All that a user with one namespace can see of an attach.
    fn failed_by_event(&self, pv: &str) -> Option<Finding> {
        let (events, quoted) = (
            self.index.events_of(&self.pod.metadata.uid),
            format!("\"{pv}\""),
        );
        let last =
            (events.filter(|it| it.message.contains(&quoted))).max_by_key(|it| it.last_seen())?;
        let finding =
            Cause::AttachFailed.because(format!("the pod's Events say: {}", last.message));
        Some(finding.then("If that names a pod of yours, stop it. Otherwise have someone who may read VolumeAttachments run this command."))
    }

    /// A disk that was attached again comes back as a new device, which the old mount does not reach.
    fn was_lost(&self) -> Option<(Finding, Timestamp)> {
        let attachment = self
            .attachment
            .filter(|va| va.is_settled() && self.pod.metadata.deleted.is_none())?;
        let mounted = self.pod.mounted_at();
        let repairs = self
            .index
            .events_of(&attachment.metadata.uid)
            .map(|it| it.last_seen());
        let repaired = repairs
            .max()
            .filter(|at| *at > mounted.unwrap_or(self.pod.scheduled_at()));
        // Events expire, and need a permission. A repair that changed the status shows there too.
        // A mount that seems older than its attachment shows only that the node's clock is behind.
        let is_later = |mounted| {
            mounted >= attachment.metadata.created
                && attachment.changed.duration_since(mounted) > CLOCK_SLACK
        };
        let since = repaired.or(mounted.is_some_and(is_later).then_some(attachment.changed))?;
        let finding = Cause::DiskWasLost
            .because("the disk was attached again while the pod ran, so its mount may be dead");
        let next = "If it cannot read or write, restart it, together with any other pod that uses the disk on this node. A pod that no controller owns does not come back by itself:";
        Some((
            self.on_object(finding, next, "delete pod", &self.pod.metadata.name),
            since,
        ))
    }

    fn on_object(&self, finding: Finding, text: &str, verb: &str, name: &str) -> Finding {
        let words = format!("-n {{}} {verb} {{}}");
        let command = (self.index.kubectl).command(&words, &[&self.pod.metadata.namespace, name]);
        finding.then_run(text, command)
    }
}
