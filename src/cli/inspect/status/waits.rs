//! Finds what waits, from the pods and from the attachments. No I/O.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::cause::{Cause, Finding};
use super::diagnose::Case;
use super::index::Index;
use super::report::Row;
use super::snapshot::Scope;
use super::{attach, detach, holder};
use crate::cli::inspect::objects::{Attachment, Pod};
use crate::model::Direction;

impl Scope {
    fn covers(&self, row: &Row) -> bool {
        [
            (&self.driver, &row.driver),
            (&self.node, &row.node),
            (&self.namespace, &row.namespace),
            (&self.pod, &row.pod),
        ]
        .iter()
        .all(|(wanted, actual)| wanted.is_none() || wanted == actual)
    }
}

/// The waits in `scope` and the detaches that they wait for: the stuck first, then the oldest.
pub(super) fn find(index: &Index, scope: &Scope, stuck_after: SignedDuration) -> Vec<Row> {
    let (cluster, mut rows) = (index.cluster, Vec::new());
    for pod in &cluster.pods {
        if pod.spec.node_name.is_some() || scope.pod.is_some() {
            rows.extend(pod.claims().iter().filter_map(|it| of_pod(index, pod, it)));
        }
    }

    // A pod's row stands for its attachment, unless the scope hides that row.
    rows.retain(|row| scope.covers(row));
    let shown = attachments_in(rows.iter());
    let (covered, hidden): (Vec<Row>, Vec<Row>) = (cluster.attachments.iter())
        .filter(|va| !va.is_settled() && !shown.contains(&va.metadata.name))
        .map(|va| of_attachment(index, va))
        .partition(|row| scope.covers(row));
    rows.extend(covered);
    let hidden = hidden.into_iter().map(|row| (row.attachment.clone(), row));
    let mut hidden: HashMap<Option<String>, Row> = hidden.collect();
    let blockers = Vec::from_iter(
        rows.iter()
            .filter_map(|row| hidden.remove(&row.finding.held_by)),
    );
    rows.extend(blockers);

    for row in &mut rows {
        row.stuck = !row.finding.cause.is_routine()
            || cluster.now.duration_since(row.since.min(cluster.now)) >= stuck_after;
    }
    let stuck = attachments_in(rows.iter().filter(|row| row.stuck));
    for row in &mut rows {
        row.stuck |= (row.finding.held_by.iter()).any(|holder| stuck.contains(holder));
    }
    rows.sort_by_key(|row| (!row.stuck, row.since));
    rows
}

fn attachments_in<'a>(rows: impl Iterator<Item = &'a Row>) -> HashSet<String> {
    rows.filter_map(|row| row.attachment.clone()).collect()
}

fn of_attachment(index: &Index, attachment: &Attachment) -> Row {
    let case = Case::new(index, attachment);
    let claim = case.pv.and_then(|pv| pv.claim.as_ref());
    Row {
        namespace: claim.map(|claim| claim.namespace.clone()),
        pod: None,
        pvc: claim.map(|claim| claim.name.clone()),
        pv: attachment.pv_name().map(ToString::to_string),
        attachment: Some(attachment.metadata.name.clone()),
        driver: Some(attachment.driver.clone()),
        node: Some(attachment.node.to_string()),
        direction: attachment.direction(),
        since: Timestamp::from_second(attachment.asked_at).unwrap_or_default(),
        stuck: false,
        finding: match attachment.direction() {
            Direction::Attach => attach::diagnose(&case),
            Direction::Detach => detach::diagnose(&case),
        },
    }
}

/// `None` when this claim does not hold the pod up, or when we could not read enough to tell.
fn of_pod(index: &Index, pod: &Pod, claim: &str) -> Option<Row> {
    let (cluster, namespace) = (index.cluster, &pod.metadata.namespace);
    let pvc = cluster.claims.get(namespace)?.get(claim);
    let pv_name = pvc.and_then(|pvc| pvc.spec.volume_name.as_deref());
    let pv_name = pv_name.filter(|name| !name.is_empty());
    let pv = pv_name.and_then(|name| cluster.pvs.as_ref()?.get(name));
    let node = pod.spec.node_name.as_deref();
    let is_here = |va: &&Attachment| Some(&*va.node) == node;
    let attachment = pv_name.and_then(|name| index.attachments_of(name).find(is_here));
    if !pod.is_starting() && !attachment.is_some_and(Attachment::is_lost) {
        return None;
    }
    let events = |finding: Finding, kind, name| {
        let describe = (index.kubectl).command("-n {} describe {} {}", &[namespace, kind, name]);
        finding.then_run("Its Events say why:", describe)
    };
    let (mut direction, mut since) = (Direction::Attach, pod.scheduled_at());
    let finding = match (pv_name, node, attachment, pv) {
        _ if pvc.is_none() => Cause::ClaimNotBound
            .because("the PVC does not exist")
            .then("Create it, or correct its name in the pod."),
        (None, ..) => {
            let finding = Cause::ClaimNotBound.because("the PVC has no volume yet");
            events(finding, "pvc", claim)
        }
        (_, None, ..) => {
            let finding = Cause::NotScheduled.because("the pod has no node yet");
            events(finding, "pod", &pod.metadata.name)
        }
        (_, _, Some(attachment), _) if attachment.is_settled() => {
            since = since.max(attachment.metadata.created());
            attach::unreported(cluster, attachment)?
        }
        (_, _, Some(attachment), _) => {
            let row = of_attachment(index, attachment);
            (direction, since) = (row.direction, row.since);
            row.finding
        }
        (Some(name), _, None, None) if cluster.pvs.is_some() => attach::pv_missing(name),
        (_, Some(node), None, Some(pv)) if cluster.needs_attach(pv.driver.as_deref()?) => {
            holder::of_pv(index, pv, node).unwrap_or_else(|| attach::not_requested(cluster, node))
        }
        _ => return None,
    };
    let driver = attachment.map(|va| &va.driver);
    Some(Row {
        namespace: Some(namespace.clone()),
        pod: Some(pod.metadata.name.clone()),
        pvc: Some(claim.to_owned()),
        pv: pv_name.map(str::to_owned),
        attachment: attachment.map(|va| va.metadata.name.clone()),
        driver: driver.or(pv.and_then(|pv| pv.driver.as_ref())).cloned(),
        node: node.map(str::to_owned),
        direction,
        since,
        stuck: false,
        finding,
    })
}
