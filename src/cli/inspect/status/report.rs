//! What `status` found, as JSON and as text.

use std::collections::HashMap;
use std::fmt::Write;

use jiff::Timestamp;
use serde::Serialize;

use super::cause::Cause;
use super::drivers::{Driver, LeaseState};
use crate::cli::inspect::reader::Gap;
use crate::cli::inspect::text::{Step, age, printable, table};
use crate::cli::inspect::{FORMAT_VERSION, Verdict};

#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    /// By the API server's clock.
    pub time: Timestamp,
    pub drivers: Vec<Driver>,
    pub waits: Vec<Wait>,
    unread: Vec<Gap>,
    /// The line to print when nothing waits.
    #[serde(skip)]
    all_clear: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Direction {
    Attach,
    Detach,
}

/// One row of the table.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Wait {
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub pvc: Option<String>,
    pub pv: Option<String>,
    pub attachment: Option<String>,
    pub driver: Option<String>,
    pub node: Option<String>,
    pub direction: Direction,
    pub since: Timestamp,
    pub stuck: bool,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Finding {
    pub cause: Cause,
    pub message: String,
    /// The attachment that has to go first.
    pub held_by: Option<String>,
    pub next: Vec<Step>,
}

impl Finding {
    pub fn new(cause: Cause, message: impl Into<String>, next: impl Into<Vec<Step>>) -> Self {
        Self {
            cause,
            message: message.into(),
            held_by: None,
            next: next.into(),
        }
    }
}

impl Report {
    pub fn new(
        time: Timestamp,
        drivers: Vec<Driver>,
        waits: Vec<Wait>,
        unread: Vec<Gap>,
        all_clear: String,
    ) -> Self {
        Self {
            version: FORMAT_VERSION,
            time,
            drivers,
            waits,
            unread,
            all_clear,
        }
    }

    pub fn verdict(&self) -> Verdict {
        Verdict::new(
            self.waits.iter().any(|wait| wait.stuck),
            !self.unread.is_empty(),
        )
    }

    /// Equal for two reports that differ only in ages and in the wording of errors.
    pub fn fingerprint(&self) -> String {
        let leaders = self.drivers.iter().map(|d| {
            (
                &d.name,
                d.lease.as_ref().map(|lease| (&lease.holder, lease.state)),
            )
        });
        let waits = self.waits.iter().map(|w| {
            (
                &w.namespace,
                &w.pod,
                &w.pvc,
                &w.attachment,
                w.finding.cause,
                w.stuck,
            )
        });
        format!(
            "{:?}",
            (Vec::from_iter(leaders), Vec::from_iter(waits), &self.unread)
        )
    }

    pub fn text(&self) -> String {
        let mut out = self.leaders();
        if self.waits.is_empty() {
            let line = if self.unread.is_empty() {
                &self.all_clear
            } else {
                "Nothing waits in what could be read."
            };
            let _ = writeln!(out, "{}", printable(line));
        } else {
            self.write_waits(&mut out);
        }
        if !self.unread.is_empty() {
            out.push_str("\nThis report is incomplete:\n");
        }
        for gap in &self.unread {
            let _ = writeln!(out, "  {}", printable(&gap.to_string()));
        }
        out
    }

    fn leaders(&self) -> String {
        if self.drivers.is_empty() {
            return String::new();
        }
        let leases_unread = self.unread.iter().any(|gap| gap.resource == "leases");
        let rows = self.drivers.iter().map(|driver| {
            let Some(lease) = &driver.lease else {
                let why = if leases_unread {
                    "could not be read"
                } else {
                    "none (no attacher, or no leader election)"
                };
                return [driver.name.clone(), "-".into(), why.into()];
            };
            let ago = lease.renewed.map_or("never".into(), |time| {
                age(self.time.duration_since(time)) + " ago"
            });
            let state = match lease.state {
                LeaseState::Fresh => format!("fresh, renewed {ago}"),
                LeaseState::Expired => format!("EXPIRED, renewed {ago}"),
                LeaseState::Released => format!("RELEASED {ago}"),
            };
            [
                driver.name.clone(),
                format!(
                    "{}/{}",
                    lease.namespace,
                    lease.holder.as_deref().unwrap_or("-")
                ),
                state,
            ]
        });
        table(
            [["DRIVER", "LEADER", "LEASE"].map(String::from)]
                .into_iter()
                .chain(rows),
        ) + "\n"
    }

    /// Rows with the same next steps share one numbered entry, so one fault reads as one.
    fn write_waits(&self, out: &mut String) {
        let mut rows =
            vec![["POD", "PVC", "NODE", "AGE", "STATE", "NEXT", "CAUSE"].map(String::from)];
        let mut numbers: HashMap<(Cause, &[Step]), usize> = HashMap::new();
        let mut steps = String::new();
        for wait in &self.waits {
            let Finding {
                cause,
                message,
                next,
                ..
            } = &wait.finding;
            let unused = numbers.len() + 1;
            let number = *numbers.entry((*cause, next)).or_insert_with(|| {
                let _ = writeln!(steps, "\n[{unused}] {}", cause.name());
                next.iter().for_each(|step| step.render("    ", &mut steps));
                unused
            });
            let qualified =
                |name: &String| format!("{}/{name}", wait.namespace.as_deref().unwrap_or_default());
            let claim = match (&wait.pod, &wait.pvc, &wait.pv) {
                (Some(_), Some(pvc), _) => pvc.clone(),
                (None, Some(pvc), _) => qualified(pvc),
                (_, None, Some(pv)) => format!("(PV {pv})"),
                (_, None, None) => "(inline)".into(),
            };
            rows.push([
                wait.pod.as_ref().map_or("-".into(), qualified),
                claim,
                wait.node.clone().unwrap_or("-".into()),
                age(self.time.duration_since(wait.since)),
                if wait.stuck { "STUCK" } else { "waiting" }.into(),
                format!("[{number}]"),
                message.clone(),
            ]);
        }
        let stuck = self.waits.iter().filter(|wait| wait.stuck).count();
        let _ = writeln!(
            out,
            "{}{steps}\n{stuck} stuck, {} waiting.",
            table(rows),
            self.waits.len() - stuck
        );
    }
}
