//! `status`: read a snapshot of the cluster, find what waits in it, and report.
//!
//! ```text
//! Snapshot ─▶ waits: a Row for each pod or attachment that waits ─▶ Report
//!               └─ attach, detach or holder: its Cause, and the next steps
//! ```

mod attach;
mod cause;
mod detach;
mod diagnose;
mod drivers;
mod holder;
mod index;
mod report;
mod snapshot;
#[cfg(test)]
mod tests;
mod waits;

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::SignedDuration;

use self::drivers::{Driver, leadership};
use self::index::Index;
use self::report::Report;
use self::snapshot::{Scope, Snapshot};
use super::credentials::ClusterArgs;
use super::output::{self, FORMAT_VERSION, Format, Kubectl, Verdict, complain};
use super::reader::{Reader, Unauthorized};
use crate::cli::process::print;
use crate::model::text::some_of;

/// `--watch` polls, so that it needs no verb beyond get and list.
const WATCH_PAUSE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    scope: Scope,
    #[arg(short = 'A', long, hide = true, conflicts_with_all = ["namespace", "pod"])]
    all_namespaces: bool,
    /// When an ordinary wait counts as stuck. A failure counts at once
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    stuck_after: SignedDuration,
    /// Go on, and print again at each change
    #[arg(short, long)]
    watch: bool,
    /// The format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(super) async fn run(mut args: Args) -> Result<Verdict> {
    let (config, _) = args.cluster.load()?;
    if args.scope.pod.is_some() {
        (args.scope.namespace).get_or_insert_with(|| config.default_namespace.clone());
    }
    let mut reader = Reader::connect(&config)?;
    let report = args.look(&mut reader).await?;
    if args.show(&report)? && args.watch {
        return args.follow(reader, report.fingerprint()).await;
    }
    Ok(report.verdict())
}

impl Args {
    async fn look(&self, reader: &mut Reader) -> Result<Report> {
        let cluster = Snapshot::read(reader, &self.scope).await?;
        let kubectl = self.cluster.kubectl();
        report(cluster, &self.scope, self.stuck_after, &kubectl)
    }

    /// Returns false once nobody reads our output.
    fn show(&self, report: &Report) -> Result<bool> {
        print(&match self.output {
            Format::Json => output::json(report)?,
            Format::Text if self.watch => format!("--- {:.0}\n{}\n", report.time, report.text()),
            Format::Text => report.text(),
        })
    }

    /// Outlives a restart of the API server or of the pod, and the expiry of a token.
    async fn follow(&self, mut reader: Reader, mut shown: String) -> Result<Verdict> {
        loop {
            tokio::time::sleep(WATCH_PAUSE).await;
            let mut found = self.look(&mut reader).await;
            if found.as_ref().is_err_and(anyhow::Error::is::<Unauthorized>) {
                reader = Reader::connect(&self.cluster.load()?.0)?;
                found = self.look(&mut reader).await;
            }
            let state = (found.as_ref()).map_or_else(ToString::to_string, Report::fingerprint);
            match found {
                Err(error) if error.is::<Unauthorized>() => return Err(error),
                _ if state == shown => {}
                Err(error) => complain(&error),
                Ok(report) if !self.show(&report)? => return Ok(report.verdict()),
                Ok(_) => {}
            }
            shown = state;
        }
    }
}

fn report(
    cluster: Snapshot,
    scope: &Scope,
    stuck_after: SignedDuration,
    kubectl: &Kubectl,
) -> Result<Report> {
    let waits = waits::find(&Index::new(&cluster, kubectl), scope, stuck_after);
    let names = match &scope.driver {
        Some(name) => {
            // A mistyped name must not read as good news.
            let known = Vec::from_iter(drivers::names(&cluster, &[]));
            let exists = known.contains(&name.as_str())
                || !waits.is_empty()
                || leadership(&cluster, name).is_some();
            let known = some_of(if known.is_empty() {
                &["none"]
            } else {
                &known[..]
            });
            ensure!(
                exists || !cluster.unread.is_empty(),
                "no driver {name} attaches volumes here; those that do: {known}"
            );
            [name.as_str()].into()
        }
        None => {
            let waited_for = waits.iter().filter_map(|wait| wait.driver.as_deref());
            drivers::names(&cluster, &Vec::from_iter(waited_for))
        }
    };
    let driver = |name: &str| Driver {
        name: name.to_owned(),
        lease: leadership(&cluster, name),
    };
    let all_clear = match (&scope.pod, &scope.namespace) {
        (Some(pod), _) => format!(
            "Pod {pod} waits for no attach. If it does not start, its Events say why: mounts are the kubelet's work."
        ),
        (None, Some(namespace)) => {
            format!("Nothing in namespace {namespace} waits for an attach or a detach.")
        }
        (None, None) => "Nothing waits for an attach or a detach.".into(),
    };
    Ok(Report {
        version: FORMAT_VERSION,
        time: cluster.now,
        drivers: names.into_iter().map(driver).collect(),
        waits,
        unread: cluster.unread,
        all_clear,
    })
}
