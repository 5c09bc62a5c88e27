//! From a VolumeAttachment on a real API server, through the sidecar, to the disk.

use std::fs;

use anyhow::{Context, Result};
use serde_json::Value;
use testbed::objects::{self, ATTACHMENTS, CSI_NODES, PVS};
use testbed::{Api, Cluster, Process, Sidecar, User, build, until};

#[cfg(any(feature = "ebs", feature = "gce"))]
use crate::clouds::Cloud;
use crate::rig::{Driver, Map, NODE, loop_devices, mount, run};

/// One volume and one node. Each object is named after the driver.
struct Story {
    api: Api,
    name: &'static str,
    sidecar: Sidecar,
    log: std::path::PathBuf,
}

impl Story {
    async fn new(name: &'static str, driver: &Driver, node_id: &str, pv: Value) -> Result<Self> {
        let cluster = Cluster::shared().await?;
        let api = cluster.api()?;
        api.create(CSI_NODES, &objects::csi_node(name, name, node_id))
            .await?;
        api.create(PVS, &pv).await?;
        let sidecar = Sidecar::new(build::binary("csi-attacher")?)
            .kubeconfig(cluster.kubeconfig(User::WithEvents))
            .socket(&driver.launch.socket)
            .args(["--retry-interval-max=1s"]);
        Ok(Self {
            api,
            name,
            sidecar,
            log: driver.path("sidecar.log"),
        })
    }

    /// Dropping the process is a `kill -9`.
    fn start_sidecar(&self) -> Result<Process> {
        self.sidecar.spawn(&self.log)
    }

    async fn want(&self) -> Result<()> {
        let name = self.name;
        self.api
            .create(ATTACHMENTS, &objects::attachment(name, name, name, name))
            .await
            .map(drop)
    }

    async fn unwant(&self) -> Result<()> {
        self.api.delete(ATTACHMENTS, self.name).await
    }

    async fn status(&self) -> Result<Value> {
        Ok(self
            .api
            .get(ATTACHMENTS, self.name)
            .await?
            .context("the attachment is gone")?["status"]
            .take())
    }

    /// Returns the publish context.
    async fn attached(&self) -> Result<Map> {
        let wait = until("it is attached", async || {
            Ok(self.status().await?["attached"] == true)
        })
        .await;
        wait.with_context(|| fs::read_to_string(&self.log).unwrap_or_default())?;
        Ok(serde_json::from_value(
            self.status().await?["attachmentMetadata"].take(),
        )?)
    }

    async fn gone(&self) -> Result<()> {
        let wait = until("it is gone", async || {
            Ok(self.api.get(ATTACHMENTS, self.name).await?.is_none())
        })
        .await;
        wait.with_context(|| fs::read_to_string(&self.log).unwrap_or_default())
    }
}

#[tokio::test]
#[ignore = "needs root and loop"]
async fn a_file_survives_a_detach_and_the_death_of_driver_and_sidecar() -> Result<()> {
    const NAME: &str = "loop.example.com";
    let driver = Driver::on_loop(&["--name", NAME]).await?;
    let volume = driver.create("a").await?;
    let story = Story::new(NAME, &driver, NODE, objects::pv(NAME, NAME, &volume)).await?;
    let sidecar = story.start_sidecar()?;
    story.want().await?;
    let mut staging = driver.staging(&volume, mount("ext4", &[]));
    staging.publish_context = story.attached().await?;
    assert_eq!(
        loop_devices(&driver, &volume)?,
        staging.publish_context["devicePath"]
    );
    let file = driver.stage(&staging).await?.join("file");
    fs::write(&file, "still here")?;

    // Both die in the middle of a detach, which the mount holds up.
    story.unwant().await?;
    until("the refusal shows", async || {
        Ok(story.status().await?["detachError"]
            .to_string()
            .contains("still mounted"))
    })
    .await?;
    drop(sidecar);
    let driver = driver.kill().start().await?;
    driver.unstage(&staging).await?;
    let sidecar = story.start_sidecar()?;
    story.gone().await?;
    assert_eq!(loop_devices(&driver, &volume)?, "");
    assert!(!file.exists());

    // And in the middle of an attach, which the frozen driver holds up.
    driver.process.signal(testbed::Signal::STOP)?;
    story.want().await?;
    until("the attach has begun", async || {
        let attachment = story
            .api
            .get(ATTACHMENTS, NAME)
            .await?
            .context("no attachment")?;
        Ok(attachment["metadata"]["finalizers"].is_array())
    })
    .await?;
    let launch = driver.kill();
    drop(sidecar);
    let _sidecar = story.start_sidecar()?;
    let driver = launch.start().await?;
    staging.publish_context = story.attached().await?;
    driver.stage(&staging).await?;
    assert_eq!(fs::read_to_string(&file)?, "still here");
    Ok(())
}

#[tokio::test]
#[ignore = "needs root and loop"]
async fn a_device_that_a_reboot_took_is_attached_again() -> Result<()> {
    const NAME: &str = "reboot.example.com";
    let driver = Driver::on_loop(&["--name", NAME]).await?;
    let volume = driver.create("a").await?;
    let mut story = Story::new(NAME, &driver, NODE, objects::pv(NAME, NAME, &volume)).await?;
    story.sidecar = story.sidecar.args(["--reconcile-sync=1s"]);
    let sidecar = story.start_sidecar()?;
    story.want().await?;
    let device = story.attached().await?["devicePath"].clone();

    drop(sidecar);
    run("losetup", &["--detach", &device])?;
    until("the device is gone", async || {
        Ok(loop_devices(&driver, &volume)?.is_empty())
    })
    .await?;
    let _sidecar = story.start_sidecar()?;
    until("it is back", async || {
        Ok(!loop_devices(&driver, &volume)?.is_empty())
    })
    .await
}

/// A PersistentVolume with an in-tree source, which the sidecar translates.
#[cfg(any(feature = "ebs", feature = "gce"))]
fn in_tree(name: &str, source: Value) -> Value {
    let bare = objects::merged(
        objects::pv(name, "", ""),
        serde_json::json!({"spec": {"csi": null}}),
    );
    objects::merged(bare, serde_json::json!({"spec": source}))
}

#[cfg(feature = "ebs")]
#[tokio::test]
#[ignore = "needs moto"]
async fn an_in_tree_ebs_volume_is_attached_despite_the_death_of_both() -> Result<()> {
    const NAME: &str = "ebs.csi.aws.com";
    let ec2 = fake_clouds::ec2::Ec2::start().await?;
    let (driver, instance) = (
        ec2.driver(&["--name", NAME])?.start().await?,
        ec2.new_instance().await?,
    );
    let volume = driver.create("a").await?;
    let source = serde_json::json!({"awsElasticBlockStore": {"volumeID": format!("aws://us-east-1a/{volume}")}});
    let story = Story::new(NAME, &driver, &instance, in_tree(NAME, source)).await?;

    ec2.faults().stuck = true;
    let sidecar = story.start_sidecar()?;
    story.want().await?;
    until("it is attaching", async || {
        Ok(ec2.attachment(&volume).await?.is_some())
    })
    .await?;
    assert_eq!(story.status().await?["attached"], false);
    drop(sidecar);
    let _driver = driver.kill().start().await?;
    ec2.faults().stuck = false;
    let _sidecar = story.start_sidecar()?;
    let device = story.attached().await?["devicePath"].clone();
    assert_eq!(ec2.attachment(&volume).await?, Some((instance, device)));
    assert!(ec2.requests("DetachVolume").is_empty());

    story.unwant().await?;
    story.gone().await?;
    assert_eq!(ec2.attachment(&volume).await?, None);
    story.want().await?;
    story.attached().await?;
    assert!(ec2.attachment(&volume).await?.is_some());
    Ok(())
}

#[cfg(feature = "gce")]
#[tokio::test]
async fn an_in_tree_gce_disk_is_attached_despite_the_death_of_both() -> Result<()> {
    const NAME: &str = "pd.csi.storage.gke.io";
    let compute = fake_clouds::compute::Compute::start().await?;
    let (driver, node) = (
        compute.driver(&["--name", NAME])?.start().await?,
        compute.new_instance("a", "one"),
    );
    driver
        .create_as(csi_proto::CreateVolumeRequest {
            name: "data".into(),
            ..driver.order("", 1)
        })
        .await?;
    let source = serde_json::json!({"gcePersistentDisk": {"pdName": "data"}});
    let story = Story::new(NAME, &driver, &node, in_tree(NAME, source)).await?;

    compute.cloud().held = true;
    let sidecar = story.start_sidecar()?;
    story.want().await?;
    until("it is attaching", async || {
        Ok(compute.requests("attachDisk") > 0)
    })
    .await?;
    assert_eq!(story.status().await?["attached"], false);
    drop(sidecar);
    let _driver = driver.kill().start().await?;
    compute.cloud().held = false;
    let _sidecar = story.start_sidecar()?;
    assert_eq!(
        story.attached().await?["devicePath"],
        "/dev/disk/by-id/google-data"
    );
    assert_eq!(compute.disks_of(&node), ["data READ_WRITE"]);

    story.unwant().await?;
    story.gone().await?;
    assert!(compute.disks_of(&node).is_empty());
    story.want().await?;
    story.attached().await?;
    assert_eq!(compute.disks_of(&node), ["data READ_WRITE"]);
    Ok(())
}
