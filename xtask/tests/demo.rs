//! `cargo demo`, as a user runs it.

use std::process::Command;

use anyhow::Result;
use testbed::{Process, Scratch, Signal, build};

#[tokio::test]
async fn the_demo_shows_each_change_and_ctrl_c_leaves_nothing() -> Result<()> {
    let (logs, temp) = (Scratch::new()?, Scratch::new()?);
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command.args(["demo", "--keep"]).env("TMPDIR", temp.path());
    command.env(
        build::override_variable("csi-attacher"),
        build::binary("csi-attacher")?,
    );
    let demo = Process::spawn(&mut command, &logs.join("demo.log"))?;
    for line in [
        "Starting the mock driver",
        "attachError",
        "detachError",
        "gone",
        "4 stuck, 0 waiting.",
        "held-by-down-node",
        "export KUBECONFIG=",
    ] {
        demo.logged(line).await?;
    }
    // Each server works in the temporary directory, or names it in its arguments.
    let servers = || -> Result<usize> {
        let dir = format!("{}/", temp.path().display());
        let processes = std::fs::read_dir("/proc")?.filter_map(|entry| Some(entry.ok()?.path()));
        let ours = processes.filter(|process| {
            std::fs::read_link(process.join("cwd")).is_ok_and(|cwd| cwd.starts_with(temp.path()))
                || std::fs::read_to_string(process.join("cmdline"))
                    .is_ok_and(|args| args.contains(&dir))
        });
        Ok(ours.count())
    };
    assert!(servers()? >= 3);

    demo.signal(Signal::INT)?;
    assert!(demo.exited().await?.success(), "{}", demo.log());
    assert_eq!(servers()?, 0);
    assert_eq!(std::fs::read_dir(temp.path())?.count(), 0);
    Ok(())
}

#[tokio::test]
#[ignore = "needs root and loop"]
async fn the_loop_demo_carries_a_file_between_nodes_and_ctrl_c_leaves_no_device() -> Result<()> {
    let (logs, temp) = (Scratch::new()?, Scratch::new()?);
    let mut command = Command::new(env!("CARGO_BIN_EXE_xtask"));
    command
        .args(["demo", "--loop", "--keep"])
        .env("TMPDIR", temp.path());
    for package in ["csi-attacher", "disk-driver"] {
        command.env(build::override_variable(package), build::binary(package)?);
    }
    let demo = Process::spawn(&mut command, &logs.join("demo.log"))?;
    for line in [
        "still mounted",
        "says: written on node-1",
        "export KUBECONFIG=",
    ] {
        demo.logged(line).await?;
    }
    let has_device = || -> Result<bool> {
        let devices = Command::new("losetup").arg("--list").output()?.stdout;
        Ok(String::from_utf8_lossy(&devices).contains(&*temp.path().to_string_lossy()))
    };
    assert!(has_device()?);

    demo.signal(Signal::INT)?;
    assert!(demo.exited().await?.success(), "{}", demo.log());
    testbed::until("the device is gone", async || Ok(!has_device()?)).await
}
