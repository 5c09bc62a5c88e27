//! csi-sanity, the conformance suite for drivers.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use testbed::{Process, programs};

use crate::rig::Driver;

/// Runs the suite, and fails unless at least `expected` of its tests passed and none failed.
async fn check(driver: &Driver, args: &[&str], expected: usize) -> Result<()> {
    let mut command = Command::new(programs::given("CSI_SANITY")?);
    command.arg("--csi.endpoint").arg(&driver.launch.socket);
    command
        .arg("--csi.mountdir")
        .arg(driver.path("mount"))
        .arg("--csi.stagingdir")
        .arg(driver.path("staging"));
    command
        .args(["--csi.testnodevolumeattachlimit", "--ginkgo.no-color"])
        .args(args);
    let sanity = Process::spawn(&mut command, &driver.path("sanity.log"))?;
    let ended = async || Ok(sanity.exit_status().is_some());
    testbed::until_within(5 * testbed::PATIENCE, "csi-sanity ends", ended).await?;
    let log = sanity.log();
    ensure!(sanity.exited().await?.success(), "{log}");

    let summary = log
        .lines()
        .find_map(|line| line.strip_prefix("SUCCESS! -- "))
        .context("no summary")?;
    println!("csi-sanity {} {args:?}: {summary}", driver.launch.args[0]);
    let passed: usize = summary.split(' ').next().unwrap_or_default().parse()?;
    ensure!(passed >= expected, "{summary}");
    Ok(())
}

#[tokio::test]
#[ignore = "needs CSI_SANITY, root and loop"]
async fn loop_conforms() -> Result<()> {
    let driver = Driver::on_loop(&["--max-volumes-per-node=3"]).await?;
    check(&driver, &["--csi.testvolumesize=16777216"], 45).await?;
    check(&driver, &["--csi.testvolumeaccesstype=block"], 45).await
}

/// "volume lifecycle" is among the controller's tests, but it mounts, and a fake has no device.
#[cfg(any(feature = "ebs", feature = "gce"))]
const CONTROLLER_ONLY: &[&str] = &["--ginkgo.skip=Node Service|volume lifecycle"];

#[cfg(feature = "ebs")]
#[tokio::test]
#[ignore = "needs CSI_SANITY and moto"]
async fn the_ebs_controller_conforms() -> Result<()> {
    // The suite counts the volumes of the region, so it gets one of its own.
    let ec2 = crate::ec2::Ec2::in_region("eu-west-1").await?;
    let node = format!("--node-id={}", ec2.new_instance().await?);
    let driver = ec2
        .driver(&[&node, "--max-volumes-per-node=3"])?
        .start()
        .await?;
    check(&driver, CONTROLLER_ONLY, 25).await
}

#[cfg(feature = "gce")]
#[tokio::test]
#[ignore = "needs CSI_SANITY"]
async fn the_gce_controller_conforms() -> Result<()> {
    let compute = crate::compute::Compute::start().await?;
    let node = format!("--node-id={}", compute.new_instance("a", "one"));
    let limit = format!(
        "--max-volumes-per-node={}",
        crate::compute::DISKS_PER_INSTANCE
    );
    let driver = compute.driver(&[&node, &limit])?.start().await?;
    check(&driver, CONTROLLER_ONLY, 25).await
}
