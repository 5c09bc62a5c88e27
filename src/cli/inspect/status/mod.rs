//! `status`: read a snapshot of the cluster, find what waits in it, and report.

mod attach;
mod cause;
mod detach;
mod diagnose;
mod drivers;
mod error_text;
mod holder;
mod report;
mod snapshot;
#[cfg(test)]
mod tests;
mod waits;

use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::SignedDuration;

use self::report::Report;
use self::snapshot::Snapshot;
use self::waits::Scope;
use super::credentials::ClusterArgs;
use super::reader::{Reader, Unauthorized};
use super::text::{self, Kubectl};
use super::{Output, Verdict, complain, object_name, print};
use crate::model::text::some_of;

/// `--watch` polls, so that it needs no verb beyond get and list.
const WATCH_PAUSE: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub(super) struct Args {
    /// Only this pod
    #[arg(value_name = "pod/NAME", value_parser = pod_name)]
    pod: Option<String>,
    /// Only this namespace [default: all; with a pod, the context's]
    #[arg(short, long, value_name = "NAME", value_parser = object_name)]
    namespace: Option<String>,
    #[arg(short = 'A', long, hide = true, conflicts_with_all = ["namespace", "pod"])]
    all_namespaces: bool,
    /// Only this CSI driver
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    driver: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Option<String>,
    /// When an ordinary wait counts as stuck. A failure counts at once
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    stuck_after: SignedDuration,
    /// Go on, and print again at each change
    #[arg(short, long)]
    watch: bool,
    /// The format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    cluster: ClusterArgs,
}

fn pod_name(target: &str) -> Result<String, &'static str> {
    match target.split_once('/') {
        Some(("pod" | "pods" | "po", name)) => object_name(name),
        _ => Err("expected pod/NAME, with the namespace in -n"),
    }
}

pub(super) async fn run(args: Args) -> Result<Verdict> {
    let config = args.cluster.load().await?.config;
    let scope = Scope {
        namespace: args
            .namespace
            .clone()
            .or_else(|| args.pod.is_some().then(|| config.default_namespace.clone())),
        driver: args.driver.clone(),
        node: args.node.clone(),
        pod: args.pod.clone(),
    };
    let mut reader = Reader::connect(&config)?;
    let report = args.look(&mut reader, &scope).await?;
    if args.show(&report)? && args.watch {
        return args.follow(reader, &scope, report.fingerprint()).await;
    }
    Ok(report.verdict())
}

impl Args {
    async fn look(&self, reader: &mut Reader, scope: &Scope) -> Result<Report> {
        report(
            Snapshot::read(reader, scope).await?,
            scope,
            self.stuck_after,
            &self.cluster.kubectl(),
        )
    }

    /// Returns false once nobody reads our output.
    fn show(&self, report: &Report) -> Result<bool> {
        print(&match self.output {
            Output::Json => text::json(report)?,
            Output::Text if self.watch => format!("--- {:.0}\n{}\n", report.time, report.text()),
            Output::Text => report.text(),
        })
    }

    /// Outlives a restart of the API server or of the pod, and the expiry of a token.
    async fn follow(
        &self,
        mut reader: Reader,
        scope: &Scope,
        mut shown: String,
    ) -> Result<Verdict> {
        loop {
            tokio::time::sleep(WATCH_PAUSE).await;
            let mut found = self.look(&mut reader, scope).await;
            if found
                .as_ref()
                .is_err_and(|error| error.is::<Unauthorized>())
            {
                reader = Reader::connect(&self.cluster.load().await?.config)?;
                found = self.look(&mut reader, scope).await;
            }
            let state = found
                .as_ref()
                .map_or_else(ToString::to_string, Report::fingerprint);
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
    let waits = waits::find(&cluster, scope, stuck_after, kubectl);
    let mut drivers = drivers::list(
        &cluster,
        waits
            .iter()
            .filter_map(|wait| wait.driver.as_deref())
            .chain(scope.driver.as_deref()),
    );
    if let Some(name) = &scope.driver {
        drivers.retain(|driver| &driver.name == name);
        // A mistyped name must not read as good news.
        let known: Vec<String> = drivers::list(&cluster, [].into_iter())
            .into_iter()
            .map(|driver| driver.name)
            .collect();
        let exists = known.contains(name)
            || !waits.is_empty()
            || drivers.iter().any(|driver| driver.lease.is_some());
        ensure!(
            exists || !cluster.unread.is_empty(),
            "no driver {name} attaches volumes here; those that do: {}",
            if known.is_empty() {
                "none".into()
            } else {
                some_of(&known)
            },
        );
    }
    let all_clear = match (&scope.pod, &scope.namespace) {
        (Some(pod), _) => format!(
            "Pod {pod} waits for no attach. If it does not start, its Events say why: mounts are the kubelet's work."
        ),
        (None, Some(namespace)) => {
            format!("Nothing in namespace {namespace} waits for an attach or a detach.")
        }
        (None, None) => "Nothing waits for an attach or a detach.".into(),
    };
    Ok(Report::new(
        cluster.now,
        drivers,
        waits,
        cluster.unread,
        all_clear,
    ))
}
