//! What `status` found, as JSON and as text.

use std::collections::HashMap;
use std::fmt::Write;

use jiff::Timestamp;
use serde::Serialize;

use super::cause::{Cause, Finding};
use super::drivers::{Driver, LeaseState};
use crate::cli::inspect::output::{Advice, Verdict, age, printable, table};
use crate::cli::inspect::reader::Gap;
use crate::model::Direction;

#[derive(Serialize)]
pub(super) struct Report {
    pub version: u32,
    /// By the API server's clock.
    pub time: Timestamp,
    pub drivers: Vec<Driver>,
    pub waits: Vec<Row>,
    pub unread: Vec<Gap>,
    /// The line to print when nothing waits.
    #[serde(skip)]
    pub all_clear: String,
}

/// One thing that waits.
#[derive(Debug, Serialize)]
pub(super) struct Row {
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

impl Report {
    pub fn verdict(&self) -> Verdict {
        let stuck = self.waits.iter().any(|wait| wait.stuck);
        Verdict::new(stuck, !self.unread.is_empty())
    }

    /// Equal for two reports that differ only in ages and in the wording of errors.
    pub fn fingerprint(&self) -> String {
        let mut text = format!("{:?}", self.unread);
        for Driver { name, lease } in &self.drivers {
            let leader = lease.as_ref().map(|lease| (&lease.holder, lease.state));
            let _ = write!(text, "{:?}", (name, leader));
        }
        for row in &self.waits {
            let subject = (&row.namespace, &row.pod, &row.pvc, &row.attachment);
            let _ = write!(text, "{:?}", (subject, row.finding.cause, row.stuck));
        }
        text
    }

    pub fn text(&self) -> String {
        let mut out = self.leaders();
        out += &match (self.waits.is_empty(), self.unread.is_empty()) {
            (false, _) => self.waits(),
            (true, true) => printable(&self.all_clear) + "\n",
            (true, false) => "Nothing waits in what could be read.\n".into(),
        };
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
        let no_lease = match self.unread.iter().any(|gap| gap.resource == "leases") {
            true => "could not be read",
            false => "none (no attacher, or no leader election)",
        };
        let rows = self.drivers.iter().map(|driver| {
            let Some(lease) = &driver.lease else {
                return [driver.name.clone(), "-".into(), no_lease.into()];
            };
            let ago = lease.renewed.map_or("never".into(), |time| {
                age(self.time.duration_since(time)) + " ago"
            });
            let state = match lease.state {
                LeaseState::Fresh => format!("fresh, renewed {ago}"),
                LeaseState::Expired => format!("EXPIRED, renewed {ago}"),
                LeaseState::Released => format!("RELEASED {ago}"),
            };
            let holder = lease.holder.as_deref().unwrap_or("-");
            let leader = format!("{}/{holder}", lease.namespace);
            [driver.name.clone(), leader, state]
        });
        table(["DRIVER", "LEADER", "LEASE"], rows.collect()) + "\n"
    }

    /// Rows with the same next steps share one numbered entry, so one fault reads as one.
    fn waits(&self) -> String {
        let mut numbers: HashMap<(Cause, &[Advice]), usize> = HashMap::new();
        let (mut rows, mut steps) = (Vec::new(), String::new());
        for wait in &self.waits {
            let Finding { cause, next, .. } = &wait.finding;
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
                wait.finding.message.clone(),
            ]);
        }
        let stuck = self.waits.iter().filter(|wait| wait.stuck).count();
        let waiting = self.waits.len() - stuck;
        let heading = ["POD", "PVC", "NODE", "AGE", "STATE", "NEXT", "CAUSE"];
        table(heading, rows) + &format!("{steps}\n{stuck} stuck, {waiting} waiting.\n")
    }
}
