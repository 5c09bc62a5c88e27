//! What `status` found. This is its JSON too.

use std::fmt::Write;

use jiff::Timestamp;
use serde::Serialize;

use super::cause::Finding;
use super::drivers::Driver;
use crate::cli::inspect::output::Verdict;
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
    /// These three are for the summary of what the rows share.
    #[serde(skip)]
    pub zone: Option<String>,
    #[serde(skip)]
    pub holding_node: Option<String>,
    #[serde(skip)]
    pub error: Option<String>,
}

impl Row {
    /// One that names nothing yet.
    pub fn new(direction: Direction, since: Timestamp, finding: Finding) -> Self {
        Self {
            namespace: None,
            pod: None,
            pvc: None,
            pv: None,
            attachment: None,
            driver: None,
            node: None,
            direction,
            since,
            stuck: false,
            finding,
            zone: None,
            holding_node: None,
            error: None,
        }
    }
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
            let (cause, next) = (row.finding.cause, &row.finding.next);
            let _ = write!(text, "{:?}", (subject, cause, next, row.stuck));
        }
        text
    }
}
