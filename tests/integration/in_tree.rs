//! In-tree volumes that were migrated to CSI. Each test has a real driver's name to itself.

use anyhow::Result;
use csi_proto::volume_capability::AccessType;
use serde_json::{Value, json};
use testbed::objects::{PVS, merged};
use testbed::until;

use crate::world::{Http, World};

const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";

/// Takes a PV through a cycle and a rollback of its migration, and returns what the Publish carried.
async fn published(w: World<'_>, driver: &str, pv: Value) -> Result<Value> {
    w.driver.configure(|settings| settings.name = driver.into());
    let http = Http::new()?;
    w.start(&[&http.flag()])?;
    w.node("n1").await?;
    let mut pv = merged(
        pv,
        json!({"metadata": {"annotations": {MIGRATED_TO: driver}}}),
    );
    pv["spec"]["csi"] = Value::Null;
    w.attach_with("a", "n1", pv).await?;
    w.attached("a").await?;
    let publish = r#"method_name="/csi.v1.Controller/ControllerPublishVolume""#;
    http.shows(
        "csi_sidecar_operations_seconds_count",
        &[publish, r#"migrated="true""#],
        1.0,
    )
    .await?;
    w.detach("a").await?;
    w.gone("a").await?;
    assert!(w.disks().is_empty());

    assert_eq!(
        w.get(PVS, "a").await?["metadata"]["finalizers"],
        json!([w.finalizer()])
    );
    w.patch(
        PVS,
        "a",
        json!({"metadata": {"annotations": {MIGRATED_TO: null}}}),
    )
    .await?;
    let released = async || Ok(w.get(PVS, "a").await?["metadata"]["finalizers"].is_null());
    until("the PV is released", released).await?;

    let request = w.driver.calls()[0].request.clone();
    let Some(AccessType::Mount(mount)) = request.volume_capability.clone().unwrap().access_type
    else {
        panic!("not a mount: {request:?}");
    };
    Ok(json!([
        request.volume_id,
        mount.fs_type,
        request.volume_context,
        request.secrets
    ]))
}

#[tokio::test]
async fn aws_ebs() -> Result<()> {
    let source = json!({"volumeID": "aws://us-east-1a/vol-0abc", "partition": 2, "fsType": "xfs"});
    let pv = json!({"spec": {"awsElasticBlockStore": source}});
    let sent = published(World::new().await?, "ebs.csi.aws.com", pv).await?;
    assert_eq!(sent, json!(["vol-0abc", "xfs", {"partition": "2"}, {}]));
    Ok(())
}

#[tokio::test]
async fn gce_persistent_disk() -> Result<()> {
    let pv = json!({
        "metadata": {"labels": {"topology.kubernetes.io/zone": "us-central1-a__us-central1-b"}},
        "spec": {"gcePersistentDisk": {"pdName": "d1", "fsType": "ext4"}},
    });
    let sent = published(World::new().await?, "pd.csi.storage.gke.io", pv).await?;
    let handle = "projects/UNSPECIFIED/regions/us-central1/disks/d1";
    assert_eq!(sent, json!([handle, "ext4", {"partition": ""}, {}]));
    Ok(())
}

#[tokio::test]
async fn azure_disk() -> Result<()> {
    let uri = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d1";
    let source = json!({"diskName": "d1", "diskURI": uri, "kind": "Managed", "cachingMode": "None", "fsType": "xfs"});
    let pv = json!({"spec": {"azureDisk": source}});
    let sent = published(World::new().await?, "disk.csi.azure.com", pv).await?;
    assert_eq!(
        sent,
        json!([uri, "xfs", {"kind": "Managed", "cachingmode": "None", "fstype": "xfs"}, {}])
    );
    Ok(())
}

#[tokio::test]
async fn azure_file() -> Result<()> {
    let w = World::new().await?;
    let source = json!({"secretName": "azure-storage-account-acc-secret", "secretNamespace": "ns", "shareName": "share"});
    let pv = json!({
        "metadata": {"annotations": {"kubernetes.io/azure-file-resource-group": "group"}},
        "spec": {"azureFile": source},
    });
    let handle = format!("group#acc#share#{}#ns", w.name("a"));
    let sent = published(w, "file.csi.azure.com", pv).await?;
    assert_eq!(sent, json!([handle, "", {"sharename": "share"}, {}]));
    Ok(())
}

#[tokio::test]
async fn cinder() -> Result<()> {
    let source = json!({"volumeID": "c-1", "fsType": "ext4", "secretRef": {"namespace": "default", "name": "unused"}});
    let sent = published(
        World::new().await?,
        "cinder.csi.openstack.org",
        json!({"spec": {"cinder": source}}),
    )
    .await?;
    assert_eq!(sent, json!(["c-1", "ext4", {}, {}]));
    Ok(())
}

#[tokio::test]
async fn vsphere() -> Result<()> {
    let source = json!({"volumePath": "[store] disks/a.vmdk", "fsType": "ext4", "storagePolicyName": "gold"});
    let pv = json!({"spec": {"vsphereVolume": source}});
    let sent = published(World::new().await?, "csi.vsphere.vmware.com", pv).await?;
    assert_eq!(
        sent,
        json!(["[store] disks/a.vmdk", "ext4", {"storagepolicyname": "gold"}, {}])
    );
    Ok(())
}

#[tokio::test]
async fn portworx() -> Result<()> {
    let w = World::new().await?;
    w.secret("auth", &[("token", "t0ken")]).await?;
    let annotations = json!({
        "openstorage.io/auth-secret-name": w.name("auth"),
        "openstorage.io/auth-secret-namespace": "default",
    });
    let pv = json!({
        "metadata": {"annotations": annotations},
        "spec": {"portworxVolume": {"volumeID": "px-1", "fsType": "ext4"}},
    });
    assert_eq!(
        published(w, "pxd.portworx.com", pv).await?,
        json!(["px-1", "ext4", {}, {"token": "t0ken"}])
    );
    Ok(())
}
