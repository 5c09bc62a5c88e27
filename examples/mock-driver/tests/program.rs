//! The mock driver as a program.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use csi_proto::controller_client::ControllerClient;
use csi_proto::{ControllerPublishVolumeRequest, VolumeCapability};
use mock_driver::Code;
use testbed::{Process, Scratch, Signal, programs};

async fn start(dir: &Scratch, flags: &[&str]) -> Result<Process> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mock-driver"));
    command
        .arg("--endpoint")
        .arg(dir.join("csi.sock"))
        .args(flags);
    let driver = Process::spawn(&mut command, &dir.join("driver.log"))?;
    driver.logged("listens on").await?;
    Ok(driver)
}

#[tokio::test]
async fn flags_set_latency_failures_and_room() -> Result<()> {
    let dir = Scratch::new()?;
    let flags = [
        "--publish-ms=100",
        "--fail-first=1",
        "--fail-code=14",
        "--max-volumes-per-node=1",
    ];
    let driver = start(&dir, &flags).await?;
    let mut client =
        ControllerClient::new(csi_proto::socket::connect(&dir.join("csi.sock")).await?);
    let began = Instant::now();
    let mut codes = Vec::new();
    for volume in ["a", "a", "b", "b"] {
        let request = ControllerPublishVolumeRequest {
            volume_id: volume.into(),
            node_id: "n1".into(),
            volume_capability: Some(VolumeCapability::default()),
            ..Default::default()
        };
        let reply = client.controller_publish_volume(request).await;
        codes.push(reply.map_or_else(|status| status.code(), |_| Code::Ok));
    }
    assert_eq!(
        codes,
        [
            Code::Unavailable,
            Code::Ok,
            Code::Unavailable,
            Code::ResourceExhausted
        ]
    );
    assert!(began.elapsed() >= Duration::from_millis(400));

    driver.signal(Signal::TERM)?;
    assert!(driver.exited().await?.success());
    assert!(!dir.join("csi.sock").exists());
    Ok(())
}

#[tokio::test]
#[ignore = "needs CSI_SANITY"]
async fn csi_sanity_finds_no_fault() -> Result<()> {
    let dir = Scratch::new()?;
    let _driver = start(&dir, &["--strict", "--max-volumes-per-node=4"]).await?;
    let mut sanity = Command::new(programs::given("CSI_SANITY")?);
    for (flag, name) in [
        ("endpoint", "csi.sock"),
        ("mountdir", "mount"),
        ("stagingdir", "staging"),
    ] {
        sanity.arg(format!("--csi.{flag}={}", dir.join(name).display()));
    }
    sanity.args(["--csi.testnodevolumeattachlimit", "--ginkgo.no-color"]);
    let sanity = Process::spawn(sanity.current_dir(dir.path()), &dir.join("sanity.log"))?;
    assert!(sanity.exited().await?.success(), "{}", sanity.log());

    let log = sanity.log();
    let summary = log
        .lines()
        .find(|line| line.contains(" Passed | 0 Failed"))
        .unwrap();
    println!("{summary}");
    let passed: u32 = summary
        .split(' ')
        .find_map(|word| word.parse().ok())
        .unwrap();
    assert!(passed >= 30, "most specs were skipped: {summary}");
    Ok(())
}
