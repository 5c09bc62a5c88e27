//! Finds what waits, from the pods and from the attachments. No I/O.

use std::collections::{HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::cause::Cause;
use super::diagnose::Doctor;
use super::report::{Direction, Finding, Wait};
use super::snapshot::Snapshot;
use crate::cli::inspect::objects::{Attachment, Pod};
use crate::cli::inspect::text::{Kubectl, Step};

#[derive(Default)]
pub(super) struct Scope {
    pub driver: Option<String>,
    pub node: Option<String>,
    pub namespace: Option<String>,
    pub pod: Option<String>,
}

impl Scope {
    fn holds(&self, wait: &Wait) -> bool {
        [
            (&self.driver, &wait.driver),
            (&self.node, &wait.node),
            (&self.namespace, &wait.namespace),
            (&self.pod, &wait.pod),
        ]
        .iter()
        .all(|(wanted, actual)| wanted.is_none() || wanted == actual)
    }
}

/// The waits in `scope` and the detaches that they wait for: the stuck first, then the oldest.
pub(super) fn find(
    cluster: &Snapshot,
    scope: &Scope,
    stuck_after: SignedDuration,
    kubectl: &Kubectl,
) -> Vec<Wait> {
    let doctor = Doctor::new(cluster, kubectl);
    let pods = cluster.pods.iter();
    let pods = pods.filter(|pod| pod.spec.node_name.is_some() || scope.pod.is_some());
    let mut waits: Vec<Wait> = pods
        .flat_map(|pod| {
            pod.claims()
                .into_iter()
                .filter_map(|claim| of_pod(&doctor, pod, claim))
        })
        .collect();

    // A pod's row stands for its attachment, unless the scope hides that row.
    waits.retain(|wait| scope.holds(wait));
    let shown: HashSet<String> = waits
        .iter()
        .filter_map(|wait| wait.attachment.clone())
        .collect();
    let unsettled = cluster
        .attachments
        .iter()
        .filter(|va| !va.is_settled() && !shown.contains(&va.metadata.name));
    let mut hidden = HashMap::new();
    for attachment in unsettled {
        let wait = of_attachment(&doctor, attachment);
        if scope.holds(&wait) {
            waits.push(wait);
        } else {
            hidden.insert(&attachment.metadata.name, wait);
        }
    }
    let blockers: Vec<Wait> = waits
        .iter()
        .filter_map(|wait| hidden.remove(wait.finding.held_by.as_ref()?))
        .collect();
    waits.extend(blockers);

    for wait in &mut waits {
        wait.stuck = !wait.finding.cause.is_routine()
            || cluster.now.duration_since(wait.since.min(cluster.now)) >= stuck_after;
    }
    let stuck: HashSet<String> = waits
        .iter()
        .filter(|wait| wait.stuck)
        .filter_map(|wait| wait.attachment.clone())
        .collect();
    for wait in &mut waits {
        wait.stuck |= wait
            .finding
            .held_by
            .as_ref()
            .is_some_and(|holder| stuck.contains(holder));
    }
    waits.sort_by_key(|wait| (!wait.stuck, wait.since));
    waits
}

fn of_attachment(doctor: &Doctor, attachment: &Attachment) -> Wait {
    let claim = doctor.pv_of(attachment).and_then(|pv| pv.claim.as_ref());
    let (direction, since, finding) = match attachment.metadata.deletion_timestamp {
        Some(deleted) => (Direction::Detach, deleted, doctor.detach(attachment)),
        None => (
            Direction::Attach,
            attachment.metadata.creation_timestamp,
            doctor.attach(attachment),
        ),
    };
    Wait {
        namespace: claim.map(|claim| claim.namespace.clone()),
        pod: None,
        pvc: claim.map(|claim| claim.name.clone()),
        pv: attachment.pv_name().map(str::to_owned),
        attachment: Some(attachment.metadata.name.clone()),
        driver: Some(attachment.spec.attacher.clone()),
        node: Some(attachment.spec.node_name.clone()),
        direction,
        since,
        stuck: false,
        finding,
    }
}

/// `None` when this claim does not hold the pod up, or when we could not read enough to tell.
fn of_pod(doctor: &Doctor, pod: &Pod, claim: String) -> Option<Wait> {
    let (cluster, namespace) = (doctor.cluster, &pod.metadata.namespace);
    let bound_to = cluster
        .claims
        .get(namespace)?
        .get(&claim)
        .map(|pvc| pvc.spec.volume_name.as_deref());
    let pv_name = bound_to.flatten().filter(|name| !name.is_empty());
    let pv = pv_name.and_then(|name| cluster.pvs.as_ref()?.get(name));
    let attachment = pv_name.and_then(|name| {
        let mut all = doctor.attachments_of(name);
        all.find(|va| Some(&va.spec.node_name) == pod.spec.node_name.as_ref())
    });
    if !pod.is_starting() && !attachment.is_some_and(Attachment::is_lost) {
        return None;
    }
    let row = |since: Timestamp, finding: Finding| Wait {
        namespace: Some(namespace.clone()),
        pod: Some(pod.metadata.name.clone()),
        pvc: Some(claim.clone()),
        pv: pv_name.map(str::to_owned),
        attachment: None,
        driver: pv.and_then(|pv| pv.driver.clone()),
        node: pod.spec.node_name.clone(),
        direction: Direction::Attach,
        since,
        stuck: false,
        finding,
    };
    let describe = |why: &str, kind, name| {
        [Step::run(
            why,
            doctor
                .kubectl
                .command(&["-n", namespace, "describe", kind, name]),
        )]
    };
    let since = pod.scheduled_at();

    let Some(pv_name) = pv_name else {
        let finding = match bound_to {
            Some(_) => Finding::new(
                Cause::ClaimNotBound,
                "the PVC has no volume yet",
                describe("Its Events say why:", "pvc", &claim),
            ),
            None => Finding::new(
                Cause::ClaimNotBound,
                "the PVC does not exist",
                [Step::say("Create it, or correct its name in the pod.")],
            ),
        };
        return Some(row(since, finding));
    };
    let Some(node) = &pod.spec.node_name else {
        let next = describe("Its Events say why:", "pod", &pod.metadata.name);
        return Some(row(
            since,
            Finding::new(Cause::NotScheduled, "the pod has no node yet", next),
        ));
    };
    if let Some(attachment) = attachment {
        let wait = match attachment.is_settled() {
            true => row(
                since.max(attachment.metadata.creation_timestamp),
                doctor.unreported(attachment)?,
            ),
            false => of_attachment(doctor, attachment),
        };
        return Some(Wait {
            attachment: Some(attachment.metadata.name.clone()),
            driver: Some(attachment.spec.attacher.clone()),
            direction: wait.direction,
            ..row(wait.since, wait.finding)
        });
    }
    let Some(pv) = pv else {
        return cluster
            .pvs
            .is_some()
            .then(|| row(since, doctor.volume_missing(pv_name)));
    };
    if !cluster.needs_attach(pv.driver.as_deref()?) {
        return None;
    }
    Some(row(
        since,
        doctor
            .held(pv, node)
            .unwrap_or_else(|| doctor.not_requested(node)),
    ))
}
