//! `check`: does an attacher have what it needs?

mod access;
mod rbac;
mod report;
mod setup;
mod socket;

use std::collections::BTreeSet;

use anyhow::Result;

use self::access::Reviewer;
use self::rbac::Account;
use self::report::{Check, Level, Outcome, Report};
use self::setup::Setup;
use super::credentials::ClusterArgs;
use super::reader::Reader;
use super::text::{self, Step};
use super::{Output, Verdict, object_name, print};
use crate::config::socket_path;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The CSI driver [default: the one at --csi-address, else each that attaches volumes]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    driver: Option<String>,
    /// The attacher's ServiceAccount [default: inside the pod or with --csi-address, your own]
    #[arg(long, value_name = "NAMESPACE/NAME")]
    service_account: Option<Account>,
    /// The driver's socket, inside the attacher's pod
    #[arg(long, value_name = "PATH", value_parser = socket_path)]
    csi_address: Option<std::path::PathBuf>,
    /// Where the Lease is [default: where it exists, else the account's namespace]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    leader_election_namespace: Option<String>,
    /// The format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Output,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(super) async fn run(args: Args) -> Result<Verdict> {
    let credentials = args.cluster.load().await?;
    let mut reader = Reader::connect(&credentials.config)?;
    reader.now().await?;

    let (outcome, plugin) =
        socket::check(args.csi_address.as_deref(), args.driver.as_deref()).await;
    let mut outcomes = vec![outcome];
    // The attacher's own account is not meant to read all that a person would.
    let as_attacher =
        args.service_account.is_none() && (credentials.in_pod || args.csi_address.is_some());
    let setup = Setup::read(&mut reader, args.cluster.kubectl(), as_attacher).await;
    let drivers: BTreeSet<String> = match args
        .driver
        .or(plugin.as_ref().map(|plugin| plugin.name.to_string()))
    {
        Some(driver) => [driver].into(),
        None => setup.drivers(),
    };

    if as_attacher || args.service_account.is_some() {
        let mut reviewer = Reviewer::new(
            &mut reader,
            args.service_account,
            &credentials.config.default_namespace,
        );
        outcomes.extend(
            reviewer
                .check(&setup, &drivers, args.leader_election_namespace.as_deref())
                .await,
        );
    } else {
        outcomes.push(Check::Permissions.is(
            Level::Skip,
            "pass the attacher's --service-account NAMESPACE/NAME",
        ));
    }
    if drivers.is_empty() {
        let none = Check::CsiDriver.is(Level::Unknown, "found no driver that attaches volumes");
        outcomes.push(none.fix(Step::say("Name it with --driver.")));
    }
    for driver in &drivers {
        let publishes = plugin
            .as_ref()
            .filter(|plugin| *plugin.name == **driver)
            .map(|plugin| plugin.capabilities.publish);
        let found = setup.check(&mut reader, driver, publishes).await;
        outcomes.extend(found.into_iter().map(|outcome: Outcome| outcome.of(driver)));
    }

    let report = Report::new(outcomes);
    print(&match args.output {
        Output::Text => report.text(),
        Output::Json => text::json(&report)?,
    })?;
    Ok(report.verdict())
}
