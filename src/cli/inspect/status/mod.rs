//! `status`: read a snapshot of the cluster, find what waits in it, and report.
//!
//! ```text
//! Snapshot ─▶ waits: a Row for each of the pods and attachments that wait ─▶ Report ─▶ text
//!               └─ attach, detach, holder or unneeded: its Cause, and the next steps
//! ```

mod attach;
mod attachments;
mod cause;
mod detach;
mod diagnose;
mod drivers;
mod holder;
mod index;
mod pods;
mod report;
mod scope;
mod snapshot;
mod summary;
#[cfg(test)]
mod tests;
mod text;
mod unneeded;
mod waits;

use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use jiff::SignedDuration;

use self::drivers::{Driver, leadership};
use self::index::Index;
use self::report::Report;
use self::scope::{Kind, Scope};
use self::snapshot::Snapshot;
use self::text::Style;
use super::credentials::ClusterArgs;
use super::output::{self, FORMAT_VERSION, Kubectl, Verdict, complain};
use super::reader::{Reader, Unauthorized};
use crate::cli::process::print;
use crate::model::text::some_of;

/// How often `--watch` looks at what it has heard.
const WATCH_PAUSE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    scope: Scope,
    #[arg(short = 'A', long, hide = true, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Show every row, and not only those that fit one screen
    #[arg(long)]
    all: bool,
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

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    /// Text with whole names, and each row's PV, attachment and driver
    Wide,
    Json,
}

pub(super) async fn run(mut args: Args) -> Result<Verdict> {
    let (config, _) = args.cluster.load()?;
    let (scope, home) = (&mut args.scope, &config.default_namespace);
    if scope.named(Kind::Pod).or(scope.named(Kind::Pvc)).is_some() {
        ensure!(
            !args.all_namespaces,
            "a pod or a PVC is in one namespace: drop -A"
        );
        scope.namespace.get_or_insert_with(|| home.clone());
    }
    let reader = Reader::connect(&config)?;
    let cluster = Snapshot::read(&reader, &args.scope, home).await?;
    let report = args.report(&cluster)?;
    if args.show(&report)? && args.watch {
        return args
            .follow(reader, cluster, home, report.fingerprint())
            .await;
    }
    Ok(report.verdict())
}

impl Args {
    fn report(&self, cluster: &Snapshot) -> Result<Report> {
        report(
            cluster,
            &self.scope,
            self.stuck_after,
            &self.cluster.kubectl(),
        )
    }

    /// Returns false once nobody reads our output.
    fn show(&self, report: &Report) -> Result<bool> {
        let (all, wide) = (self.all, self.output == Format::Wide);
        let text = || report.text(Style { all, wide });
        print(&match self.output {
            Format::Json => output::json(report)?,
            _ if self.watch => format!("--- {:.0}\n{}\n", report.time, text()),
            _ => text(),
        })
    }

    /// Outlives a restart of the API server or of the pod, and the expiry of a token.
    async fn follow(
        &self,
        mut reader: Reader,
        first: Snapshot,
        home: &str,
        mut shown: String,
    ) -> Result<Verdict> {
        let mut cluster = Ok(first);
        loop {
            cluster = match cluster {
                Ok(mut known) if known.unread.iter().all(|gap| gap.forbidden) => {
                    let kept_up = known.keep_up(&reader, &self.scope, WATCH_PAUSE).await;
                    kept_up.map(|()| known)
                }
                _ => {
                    tokio::time::sleep(WATCH_PAUSE).await;
                    Snapshot::read(&reader, &self.scope, home).await
                }
            };
            if cluster
                .as_ref()
                .is_err_and(anyhow::Error::is::<Unauthorized>)
            {
                reader = Reader::connect(&self.cluster.load()?.0)?;
                cluster = Snapshot::read(&reader, &self.scope, home).await;
            }
            let found = match &cluster {
                Ok(cluster) => self.report(cluster),
                Err(error) if error.is::<Unauthorized>() => bail!("{error}"),
                Err(error) => Err(anyhow!("{error:#}")),
            };
            let state = (found.as_ref()).map_or_else(ToString::to_string, Report::fingerprint);
            match found {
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
    cluster: &Snapshot,
    scope: &Scope,
    stuck_after: SignedDuration,
    kubectl: &Kubectl,
) -> Result<Report> {
    let waits = waits::find(&Index::new(cluster, kubectl), scope, stuck_after);
    // What is gone may still be waited for.
    if let Some(mistake) = cluster.mistake.as_ref().filter(|_| waits.is_empty()) {
        bail!("{mistake}");
    }
    let names = match &scope.driver {
        Some(name) => {
            // A mistyped name must not read as good news.
            let known = Vec::from_iter(drivers::names(cluster, &[]));
            let exists = known.contains(&name.as_str())
                || !waits.is_empty()
                || leadership(cluster, name).is_some();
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
            drivers::names(cluster, &Vec::from_iter(waited_for))
        }
    };
    let driver = |name: &str| Driver {
        name: name.to_owned(),
        lease: leadership(cluster, name),
    };
    Ok(Report {
        version: FORMAT_VERSION,
        time: cluster.now,
        drivers: names.into_iter().map(driver).collect(),
        waits,
        unread: cluster.unread.clone(),
        all_clear: scope.all_clear(cluster),
    })
}
