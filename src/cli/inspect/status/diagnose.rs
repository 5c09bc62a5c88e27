//! What the diagnoses of attaches and detaches share: the indexes, and the attacher's own state.

use std::collections::HashMap;

use super::cause::Cause;
use super::drivers::{LeaseState, leadership};
use super::report::Finding;
use super::snapshot::Snapshot;
use crate::cli::inspect::object_name;
use crate::cli::inspect::objects::{Attachment, Pod, Pv, VolumeError};
use crate::cli::inspect::text::{Kubectl, Step, age};

pub(super) struct Doctor<'a> {
    pub cluster: &'a Snapshot,
    pub kubectl: &'a Kubectl,
    attachments_by_pv: HashMap<&'a str, Vec<&'a Attachment>>,
    pods_by_claim: HashMap<(&'a str, String), Vec<&'a Pod>>,
}

impl<'a> Doctor<'a> {
    pub fn new(cluster: &'a Snapshot, kubectl: &'a Kubectl) -> Self {
        let mut doctor = Self {
            cluster,
            kubectl,
            attachments_by_pv: HashMap::new(),
            pods_by_claim: HashMap::new(),
        };
        for attachment in &cluster.attachments {
            if let Some(pv) = attachment.pv_name() {
                doctor
                    .attachments_by_pv
                    .entry(pv)
                    .or_default()
                    .push(attachment);
            }
        }
        for pod in &cluster.pods {
            for claim in pod.claims() {
                doctor
                    .pods_by_claim
                    .entry((&pod.metadata.namespace, claim))
                    .or_default()
                    .push(pod);
            }
        }
        doctor
    }

    pub fn attachments_of(&self, pv: &str) -> impl Iterator<Item = &'a Attachment> {
        self.attachments_by_pv
            .get(pv)
            .into_iter()
            .flatten()
            .copied()
    }

    pub fn pv_of(&self, attachment: &Attachment) -> Option<&'a Pv> {
        self.cluster.pvs.as_ref()?.get(attachment.pv_name()?)
    }

    pub fn pod_using(&self, pv: &Pv, node: &str) -> Option<&'a Pod> {
        let claim = pv.claim.as_ref()?;
        let pods = self
            .pods_by_claim
            .get(&(claim.namespace.as_str(), claim.name.clone()))?;
        pods.iter()
            .copied()
            .find(|pod| pod.spec.node_name.as_deref() == Some(node))
    }

    /// The Lease has lapsed, and nothing on the attachment shows an attacher at work since.
    pub fn leaderless(
        &self,
        attachment: &Attachment,
        error: Option<&VolumeError>,
    ) -> Option<Finding> {
        let lease = leadership(self.cluster, &attachment.spec.attacher)
            .filter(|lease| lease.state != LeaseState::Fresh)?;
        let taken = attachment
            .has_our_finalizer()
            .then_some(attachment.metadata.creation_timestamp);
        if taken
            .max(error.and_then(|error| error.time))
            .is_some_and(|worked| worked > lease.ends)
        {
            return None;
        }
        let ago = age(self
            .cluster
            .now
            .duration_since(lease.renewed.unwrap_or_default()));
        let message = match &lease.holder {
            Some(holder) => {
                format!("no attacher is working: leader {holder} last renewed its Lease {ago} ago")
            }
            None => format!(
                "no attacher is working: the Lease was released {ago} ago and nobody took it"
            ),
        };
        let pods = self
            .kubectl
            .command(&["-n", &lease.namespace, "get", "pods", "-o", "wide"]);
        Some(Finding::new(
            Cause::NoLeader,
            message,
            [Step::run(
                "Get the driver's controller pod running, with its driver container ready:",
                pods,
            )],
        ))
    }

    /// No error so far. The attacher adds its finalizer before it calls the driver, which tells
    /// a slow driver from an attacher that never came.
    pub fn unanswered(&self, attachment: &Attachment, verb: &str) -> Finding {
        let driver = &attachment.spec.attacher;
        let leader =
            leadership(self.cluster, driver).filter(|lease| lease.state == LeaseState::Fresh);
        if attachment.has_our_finalizer() {
            let doubt = if leader.is_some() {
                ""
            } else {
                " (no Lease shows that the attacher still runs)"
            };
            let next = [self.read_log(
                attachment,
                "Wait. If it lasts, the driver is slow or has a backlog. Its log tells",
            )];
            return Finding::new(
                Cause::InFlight,
                format!("the {verb} is with the driver, or queued for it{doubt}"),
                next,
            );
        }
        if let Some(holder) = leader.and_then(|lease| lease.holder) {
            let next = [self.read_log(attachment, "Wait. If it lasts, the attacher has a backlog or lacks a permission. Its log tells")];
            return Finding::new(
                Cause::NotPickedUp,
                format!("not picked up yet by leader {holder}"),
                next,
            );
        }
        let lease = if self.cluster.leases.is_some() {
            ", and it has no Lease"
        } else {
            ""
        };
        let pods = self.kubectl.command(&["get", "pods", "-A", "-o", "wide"]);
        let next = [Step::run(
            format!("See that the controller pod of {driver} runs, with an attacher in it:"),
            pods,
        )];
        Finding::new(
            Cause::NoAttacher,
            format!("not picked up by any attacher for {driver}{lease}"),
            next,
        )
    }

    pub fn secret_missing(&self, attachment: &Attachment, error: &VolumeError) -> Finding {
        let next = [self.check(
            attachment,
            "Create the Secret, or let the attacher get it. This tells which:",
        )];
        Finding::new(
            Cause::SecretMissing,
            format!(
                "the volume's Secret is unusable: {}",
                self.text_of(attachment, error)
            ),
            next,
        )
    }

    pub fn attacher_error(&self, attachment: &Attachment, error: &VolumeError) -> Finding {
        let next = [self.check(
            attachment,
            "Fix what the error names. If it is a permission, this prints the fix:",
        )];
        Finding::new(
            Cause::AttacherError,
            format!("the attacher failed: {}", self.text_of(attachment, error)),
            next,
        )
    }

    pub fn driver_away(&self, attachment: &Attachment) -> Finding {
        let next = [self.read_log(attachment, "Get the driver's container running; work resumes by itself. Its log tells why it stopped")];
        Finding::new(
            Cause::DriverAway,
            "the attacher cannot reach the driver's socket",
            next,
        )
    }

    fn check(&self, attachment: &Attachment, text: &str) -> Step {
        let check = self.kubectl.own(&[
            "check",
            "--driver",
            &attachment.spec.attacher,
            "--service-account",
            "NAMESPACE/NAME",
        ]);
        Step::run(text, check)
    }

    pub fn read_log(&self, attachment: &Attachment, text: &str) -> Step {
        let lease = leadership(self.cluster, &attachment.spec.attacher)
            .filter(|lease| lease.state == LeaseState::Fresh);
        // A holder is any text, and kubectl would obey one that starts with a dash.
        match lease.and_then(|lease| Some((lease.namespace, object_name(&lease.holder?).ok()?))) {
            Some((namespace, pod)) => Step::run(
                format!("{text}:"),
                self.kubectl.command(&[
                    "-n",
                    &namespace,
                    "logs",
                    &pod,
                    "--all-containers",
                    "--tail",
                    "50",
                ]),
            ),
            None => Step::say(format!("{text}.")),
        }
    }

    pub fn text_of(&self, attachment: &Attachment, error: &VolumeError) -> String {
        super::error_text::shown(error, attachment.volume(self.pv_of(attachment)))
    }
}
