//! No write is lost and no data is formatted over, on real file systems.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use csi_proto::volume_capability::access_mode::Mode;
use tonic::Code;

use crate::rig::{Driver, MIB, NODE, assert_fails, mount, mounts, run};

/// Returns the volume and its device. It is large enough for xfs.
async fn attached(driver: &Driver, name: &str) -> Result<(String, String)> {
    let volume = driver.create_as(driver.order(name, 301 * MIB)).await?;
    let device = driver.attach(&volume.volume_id, NODE).await?;
    Ok((volume.volume_id, device))
}

#[tokio::test]
#[ignore = "needs root, loop and xfs"]
async fn a_file_system_that_lost_its_first_blocks_is_not_formatted() -> Result<()> {
    let driver = Driver::on_loop(&[]).await?;
    for (mkfs, block) in [
        ("ext4", "1024"),
        ("ext4", "2048"),
        ("ext4", "4096"),
        ("xfs", "size=4096"),
    ] {
        let (volume, device) = attached(&driver, block).await?;
        run(&format!("mkfs.{mkfs}"), &["-q", "-b", block, &device])?;
        let disk = File::options().write(true).open(&device)?;
        disk.write_all_at(&vec![0; 1 << 20], 0)?;
        disk.sync_all()?;
        let staging = driver.staging(&volume, mount("", &[]));
        assert_fails(
            driver.stage(&staging).await,
            Code::FailedPrecondition,
            "first blocks",
        );
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs root and loop"]
async fn a_file_system_is_checked_before_it_is_mounted_for_writing() -> Result<()> {
    let driver = Driver::on_loop(&[]).await?;
    let (volume, device) = attached(&driver, "a").await?;
    let header = || run("dumpe2fs", &["-h", &device]);
    let staging = driver.staging(&volume, mount("", &[]));
    driver.stage(&staging).await?;
    driver.unstage(&staging).await?;
    assert!(header()?.contains("Reserved block count:     0\n"));

    run("debugfs", &["-w", "-R", "ssv state 2", &device])?;
    for (options, has_errors) in [(&["ro"][..], true), (&[], false)] {
        driver
            .stage(&driver.staging(&volume, mount("", options)))
            .await?;
        driver.unstage(&staging).await?;
        assert_eq!(header()?.contains("with errors"), has_errors);
    }

    for damage in ["clri <2>", "ssv state 2"] {
        run("debugfs", &["-w", "-R", damage, &device])?;
    }
    assert_fails(
        driver.stage(&staging).await,
        Code::FailedPrecondition,
        "e2fsck",
    );
    Ok(())
}

#[tokio::test]
#[ignore = "needs root and loop"]
async fn unstage_fails_while_a_mount_that_it_cannot_see_keeps_the_file_system_alive() -> Result<()>
{
    let driver = Driver::on_loop(&[]).await?;
    let (volume, _) = attached(&driver, "a").await?;
    let staging = driver.staging(&volume, mount("", &[]));
    let staged = driver.stage(&staging).await?;
    let kept = driver.path("kept");
    fs::create_dir(&kept)?;
    // A real namespace would copy the mounts of all other tests too.
    let [from, to] = [&staged, &kept].map(|it| it.display().to_string());
    run("mount", &["--bind", &from, &to])?;
    let keeper = File::open(&kept)?;
    run("umount", &["--lazy", &to])?;

    fs::write(staged.join("file"), "a write that must not be lost")?;
    for _ in 0..2 {
        assert_fails(
            driver.unstage(&staging).await,
            Code::FailedPrecondition,
            "still in use",
        );
    }
    let image = driver.path(&format!("state/volumes/{volume}.img"));
    run(
        "grep",
        &["-qaF", "must not be lost", &image.to_string_lossy()],
    )?;
    drop(keeper);
    testbed::until("it is unstaged", async || {
        Ok(driver.unstage(&staging).await.is_ok())
    })
    .await
}

#[tokio::test]
#[ignore = "needs root, loop and xfs"]
async fn a_copy_of_a_mounted_file_system_can_be_mounted_beside_it() -> Result<()> {
    for file_system in ["ext3", "ext4", "xfs"] {
        let driver = Driver::on_loop(&[]).await?;
        let (volume, _) = attached(&driver, "a").await?;
        let staged = driver
            .stage(&driver.staging(&volume, mount(file_system, &[])))
            .await?;
        fs::write(staged.join("file"), "text")?;
        run("sync", &["-f", &staged.to_string_lossy()])?;

        // Nothing is left to write, so a copy is whole. It has its original's UUID, and an open journal.
        for mode in [Mode::SingleNodeReaderOnly, Mode::SingleNodeWriter] {
            let copy = driver
                .create_as(driver.order(mode.as_str_name(), 301 * MIB))
                .await?
                .volume_id;
            let image = |volume| driver.path(&format!("state/volumes/{volume}.img"));
            let [from, to] = [&volume, &copy].map(|it| image(it).display().to_string());
            run("cp", &["--sparse=always", &from, &to])?;
            let mut staging = driver.staging(&copy, mount("", &[]));
            staging.staging_target_path = driver.path(&copy).display().to_string();
            staging.publish_context = driver.attach_as(&copy, NODE, mode).await?;
            let path = driver.stage(&staging).await?;
            assert!(mounts(&path)?[0].starts_with(file_system));
            if mode == Mode::SingleNodeWriter {
                assert_eq!(fs::read_to_string(path.join("file"))?, "text");
            }
        }
    }
    Ok(())
}
