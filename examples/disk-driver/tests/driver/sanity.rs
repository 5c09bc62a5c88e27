//! csi-sanity, the conformance suite for drivers.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use testbed::{Process, programs};

#[cfg(any(feature = "ebs", feature = "gce"))]
use crate::clouds::Cloud;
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

/// Shows each attached volume in the driver's `--host-root`, since its Publish waits for that.
#[cfg(feature = "ebs")]
struct Serials(std::path::PathBuf);

#[cfg(feature = "ebs")]
impl fake_clouds::Machines for Serials {
    fn plug(&self, _: &str, disk: &str, label: &str) {
        let device = self.0.join(format!("sys/block/{disk}/device"));
        std::fs::create_dir_all(&device).expect("a scratch folder");
        std::fs::create_dir_all(self.0.join("dev").join(disk)).expect("a scratch folder");
        std::fs::write(device.join("serial"), label).expect("a scratch folder");
    }

    fn unplug(&self, _: &str, disk: &str) {
        std::fs::remove_dir_all(self.0.join("sys/block").join(disk)).expect("a scratch folder");
    }
}

#[cfg(feature = "ebs")]
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs CSI_SANITY and moto"]
async fn the_ebs_controller_conforms() -> Result<()> {
    // The suite counts the volumes of the region, so it gets one of its own.
    let ec2 = fake_clouds::ec2::Ec2::in_region("eu-west-1").await?;
    let node = format!("--node-id={}", ec2.new_instance().await?);
    let driver = ec2
        .driver(&[&node, "--max-volumes-per-node=3"])?
        .start()
        .await?;
    ec2.faults().machines = Some(std::sync::Arc::new(Serials(driver.path("root"))));
    check(&driver, CONTROLLER_ONLY, 25).await
}

#[cfg(feature = "gce")]
#[tokio::test]
#[ignore = "needs CSI_SANITY"]
async fn the_gce_controller_conforms() -> Result<()> {
    let compute = fake_clouds::compute::Compute::start().await?;
    let node = format!("--node-id={}", compute.new_instance("a", "one"));
    let limit = format!(
        "--max-volumes-per-node={}",
        fake_clouds::compute::DISKS_PER_INSTANCE
    );
    let driver = compute.driver(&[&node, &limit])?.start().await?;
    check(&driver, CONTROLLER_ONLY, 25).await
}
