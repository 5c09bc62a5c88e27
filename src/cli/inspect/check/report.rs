//! What `check` found, as JSON and as text.

use std::fmt::Write;

use serde::Serialize;

use crate::cli::inspect::text::{Step, printable};
use crate::cli::inspect::{FORMAT_VERSION, Verdict};

#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    checks: Vec<Outcome>,
}

#[derive(Debug, Serialize)]
pub(super) struct Outcome {
    check: Check,
    driver: Option<String>,
    pub result: Level,
    pub message: String,
    pub fix: Vec<Step>,
}

#[derive(Clone, Copy, Debug, strum::IntoStaticStr, Serialize)]
#[serde(into = "&str")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Check {
    Socket,
    Permissions,
    CsiDriver,
    Nodes,
    Secrets,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, Serialize)]
#[serde(into = "&str")]
#[strum(serialize_all = "lowercase")]
pub(super) enum Level {
    Ok,
    /// Right for some set-ups.
    Warn,
    Fail,
    /// We were not able to look.
    Unknown,
    /// We were not asked to look.
    Skip,
}

impl Check {
    pub fn is(self, result: Level, message: impl Into<String>) -> Outcome {
        Outcome {
            check: self,
            driver: None,
            result,
            message: message.into(),
            fix: Vec::new(),
        }
    }
}

impl Outcome {
    pub fn fix(mut self, step: Step) -> Self {
        self.fix.push(step);
        self
    }

    pub fn of(self, driver: &str) -> Self {
        Self {
            driver: Some(driver.to_owned()),
            ..self
        }
    }
}

impl Report {
    pub fn new(checks: Vec<Outcome>) -> Self {
        Self {
            version: FORMAT_VERSION,
            checks,
        }
    }

    fn count(&self, level: Level) -> usize {
        self.checks
            .iter()
            .filter(|outcome| outcome.result == level)
            .count()
    }

    pub fn verdict(&self) -> Verdict {
        Verdict::new(self.count(Level::Fail) > 0, self.count(Level::Unknown) > 0)
    }

    pub fn text(&self) -> String {
        let mut out = String::new();
        let mut driver = &None;
        for outcome in &self.checks {
            if &outcome.driver != driver {
                driver = &outcome.driver;
                let _ = writeln!(
                    out,
                    "\nDriver {}",
                    printable(driver.as_deref().unwrap_or("-"))
                );
            }
            let level: &str = if outcome.result == Level::Fail {
                "FAIL"
            } else {
                outcome.result.into()
            };
            let _ = writeln!(
                out,
                "{level:<8} {:<12} {}",
                <&str>::from(outcome.check),
                printable(&outcome.message)
            );
            outcome
                .fix
                .iter()
                .for_each(|step| step.render("           ", &mut out));
        }
        let [failed, warned, unknown] =
            [Level::Fail, Level::Warn, Level::Unknown].map(|level| self.count(level));
        let _ = writeln!(
            out,
            "\n{failed} failed, {warned} to consider, {unknown} unknown."
        );
        out
    }
}
