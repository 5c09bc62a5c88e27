//! What the diagnoses of an attach and of a detach share: the attacher's own state, and its error.

use super::cause::{Cause, Finding};
use super::drivers::{Leadership, LeaseState, leadership};
use super::index::Index;
use crate::cli::inspect::objects::{Attachment, Pv};
use crate::cli::inspect::output::{Advice, age, object_name};
use crate::model::wire::{self, ReportedError};
use crate::model::{Direction, text::scrub};

/// One unfinished attachment.
pub(super) struct Case<'a> {
    pub index: &'a Index<'a>,
    pub attachment: &'a Attachment,
    pub pv: Option<&'a Pv>,
    /// That of the attach or, once it is terminating, of the detach.
    pub error: Option<&'a ReportedError>,
    lease: Option<Leadership>,
}

impl<'a> Case<'a> {
    pub fn new(index: &'a Index<'a>, attachment: &'a Attachment) -> Self {
        Self {
            index,
            attachment,
            pv: index.cluster.pv_of(attachment),
            error: match attachment.direction() {
                Direction::Attach => attachment.status.attach_error.as_ref(),
                Direction::Detach => attachment.status.detach_error.as_ref(),
            },
            lease: leadership(index.cluster, &attachment.driver),
        }
    }

    /// The error, without gRPC's boilerplate and the mount options that Go leaves in.
    pub fn error_text(&self) -> Option<String> {
        let of_pv = self.pv.map(|pv| pv.model.mount_options());
        let options = of_pv.unwrap_or(self.attachment.mount_options());
        let text = scrub(&self.error?.message, [], options);
        let status = text.strip_prefix("rpc error: code = ");
        Some(
            match status.and_then(|status| status.split_once(" desc = ")) {
                Some((code, description)) => format!("{description} ({code})"),
                None => text,
            },
        )
    }

    pub fn quoting(&self, what: &str) -> String {
        format!("{what}: {}", self.error_text().unwrap_or_default())
    }

    /// The Lease has lapsed, and nothing on the attachment shows an attacher at work since.
    pub fn leaderless(&self) -> Option<Finding> {
        let (now, attachment) = (self.index.cluster.now, self.attachment);
        let lease = self.lease.as_ref()?;
        let taken = (attachment.has_finalizer).then_some(attachment.metadata.created);
        let failed = wire::time(self.error.and_then(|error| error.time.as_deref()));
        if lease.state == LeaseState::Fresh || taken.max(failed) > Some(lease.ends) {
            return None;
        }
        let ago = age(now.duration_since(lease.renewed.unwrap_or_default()));
        let why = match &lease.holder {
            Some(holder) => format!("leader {holder} last renewed its Lease {ago} ago"),
            None => format!("the Lease was released {ago} ago and nobody took it"),
        };
        let finding = Cause::NoLeader.because(format!("no attacher is working: {why}"));
        Some(finding.then_run(
            "Get the driver's controller pod running, with its driver container ready:",
            (self.index.kubectl).command("-n {} get pods -o wide", &[&lease.namespace]),
        ))
    }

    /// No error so far. The attacher adds its finalizer before it calls the driver, which tells
    /// a slow driver from an attacher that never came.
    pub fn unanswered(&self) -> Finding {
        let (driver, verb) = (&self.attachment.driver, self.attachment.direction().label());
        if let Some(account) = self.index.cluster.denied.get(driver) {
            let why = format!(
                "the attacher's account {account} lacks the permission to patch volumeattachments/status"
            );
            let fix = self.check_account("Grant it. This prints the commands:", account);
            return Cause::NoPermission.because(why).then(fix);
        }
        if self.attachment.has_finalizer {
            let doubt = match self.leader() {
                Some(_) => "",
                None => " (no Lease shows that the attacher still runs)",
            };
            return Cause::InFlight
                .because(format!(
                    "the {verb} is with the driver, or queued for it{doubt}"
                ))
                .then(self.read_log(
                    "Wait. If it lasts, the driver is slow or has a backlog. Its log tells",
                ))
                .then(self.check("An attacher with no permission on volumeattachments/status can report nothing. This tells:"));
        }
        if let Some((_, holder)) = self.leader() {
            return Cause::NotPickedUp
                .because(format!("not picked up yet by leader {holder}"))
                .then(self.read_log("Wait. If it lasts, the attacher has a backlog or lacks a permission. Its log tells"));
        }
        let lease = match self.index.cluster.leases {
            Some(_) => ", and it has no Lease",
            None => "",
        };
        let pods = self.index.kubectl.command("get pods -A -o wide", &[]);
        let next = format!("See that the controller pod of {driver} runs, with an attacher in it:");
        Cause::NoAttacher
            .because(format!("not picked up by any attacher for {driver}{lease}"))
            .then_run(next, pods)
    }

    pub fn secret_missing(&self) -> Finding {
        Cause::SecretMissing
            .because(self.quoting("the volume's Secret is unusable"))
            .then(self.check("Create the Secret, or let the attacher get it. This tells which:"))
    }

    pub fn attacher_error(&self) -> Finding {
        let next = "Fix what the error names. If it is a permission, this prints the fix:";
        Cause::AttacherError
            .because(self.quoting("the attacher failed"))
            .then(self.check(next))
    }

    pub fn driver_away(&self) -> Finding {
        Cause::DriverAway
            .because("the attacher cannot reach the driver's socket")
            .then(self.read_log("Get the driver's container running; work resumes by itself. Its log tells why it stopped"))
    }

    fn check(&self, text: &str) -> Advice {
        self.check_account(text, "NAMESPACE/NAME")
    }

    fn check_account(&self, text: &str, account: &str) -> Advice {
        let (kubectl, driver) = (self.index.kubectl, &self.attachment.driver);
        let words = "check --driver {} --service-account {}";
        Advice::run(text, kubectl.own(words, &[driver, account]))
    }

    pub fn read_log(&self, text: &str) -> Advice {
        // A holder is any text, and kubectl would obey one that starts with a dash.
        let Some((namespace, pod)) = self.leader().filter(|it| object_name(it.1).is_ok()) else {
            return format!("{text}.").into();
        };
        let words = "-n {} logs {} --all-containers --tail 50";
        let logs = self.index.kubectl.command(words, &[namespace, pod]);
        Advice::run(format!("{text}:"), logs)
    }

    /// Whether anything shows that an attacher for this driver has ever run.
    pub fn has_attacher(&self) -> bool {
        self.lease.is_some() || self.attachment.has_finalizer || self.error.is_some()
    }

    /// The namespace and the holder of a fresh Lease.
    fn leader(&self) -> Option<(&str, &str)> {
        let lease = (self.lease.as_ref()).filter(|lease| lease.state == LeaseState::Fresh)?;
        Some((&lease.namespace, lease.holder.as_ref()?))
    }
}
