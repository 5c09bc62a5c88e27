//! In-tree volume sources into the CSI sources that Kubernetes migrates them to.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

use super::{
    PvMeta, VolumeError, gce,
    spec::{
        AwsEbs, AzureDisk, AzureFile, Cinder, CsiSource, GcePd, Portworx, SecretName, VolumeSpec,
        Vsphere,
    },
};

pub(super) const GCE_PD: &str = "pd.csi.storage.gke.io";

type HasSource = fn(&VolumeSpec) -> bool;

const PLUGINS: [(&str, HasSource); 7] = [
    ("ebs.csi.aws.com", |s| s.aws_elastic_block_store.is_some()),
    (GCE_PD, |s| s.gce_persistent_disk.is_some()),
    ("disk.csi.azure.com", |s| s.azure_disk.is_some()),
    ("file.csi.azure.com", |s| s.azure_file.is_some()),
    ("cinder.csi.openstack.org", |s| s.cinder.is_some()),
    ("csi.vsphere.vmware.com", |s| s.vsphere_volume.is_some()),
    ("pxd.portworx.com", |s| s.portworx_volume.is_some()),
];

/// Whether some in-tree plugin migrates to `driver`.
pub(crate) fn has_in_tree_plugin(driver: &str) -> bool {
    PLUGINS.iter().any(|(name, _)| *name == driver)
}

pub(super) fn driver(spec: &VolumeSpec) -> Option<&'static str> {
    let (name, _) = PLUGINS.iter().find(|(_, has_source)| has_source(spec))?;
    Some(name)
}

/// Takes the in-tree source out of `spec`, and adjusts its access modes where the plugin does.
pub(super) fn translate(meta: PvMeta<'_>, spec: &mut VolumeSpec) -> Result<CsiSource, VolumeError> {
    if let Some(source) = spec.aws_elastic_block_store.take() {
        aws_ebs(*source)
    } else if let Some(source) = spec.gce_persistent_disk.take() {
        gce::narrow_modes(&mut spec.access_modes);
        gce_pd(*source, meta)
    } else if let Some(source) = spec.azure_disk.take() {
        azure_disk(*source)
    } else if let Some(source) = spec.azure_file.take() {
        let claim_namespace = spec.claim_ref.as_ref().map(|claim| &*claim.namespace);
        azure_file(*source, meta, claim_namespace)
    } else if let Some(source) = spec.cinder.take() {
        Ok(cinder(*source))
    } else if let Some(source) = spec.vsphere_volume.take() {
        Ok(vsphere(*source))
    } else if let Some(source) = spec.portworx_volume.take() {
        Ok(portworx(*source, meta))
    } else {
        Err(VolumeError::NoSource)
    }
}

/// Keeps the pairs that have a value.
fn attributes<const N: usize>(
    pairs: [(&str, Option<String>); N],
) -> BTreeMap<String, Option<String>> {
    let present = pairs.into_iter().filter(|(_, value)| value.is_some());
    present.map(|(key, value)| (key.into(), value)).collect()
}

fn aws_ebs(source: AwsEbs) -> Result<CsiSource, VolumeError> {
    Ok(CsiSource {
        volume_handle: ebs_volume_id(source.volume_id)?,
        read_only: source.read_only,
        fs_type: source.fs_type,
        volume_attributes: attributes([("partition", Some(source.partition.to_string()))]),
        ..CsiSource::default()
    })
}

fn ebs_volume_id(id: String) -> Result<String, VolumeError> {
    let Some(url) = id.strip_prefix("aws://") else {
        return Ok(id);
    };
    let url = url.split(['?', '#']).next().unwrap_or_default();
    let (_zone, path) = url.split_once('/').unwrap_or_default();
    let path = percent_decode_str(path).decode_utf8().unwrap_or_default();
    let name = path.trim_matches('/');
    if name.starts_with("vol-") && !name.contains('/') {
        Ok(name.into())
    } else {
        Err(VolumeError::EbsVolumeId(id.clone()))
    }
}

fn gce_pd(source: GcePd, meta: PvMeta<'_>) -> Result<CsiSource, VolumeError> {
    let partition = match source.partition {
        0 => String::new(),
        number => number.to_string(),
    };
    Ok(CsiSource {
        volume_handle: gce::handle(&source.pd_name, meta.labels)?,
        read_only: source.read_only,
        fs_type: source.fs_type,
        volume_attributes: attributes([("partition", Some(partition))]),
        ..CsiSource::default()
    })
}

fn azure_disk(source: AzureDisk) -> Result<CsiSource, VolumeError> {
    const MANAGED: &str = "Managed";
    if let Some(kind) = source.kind.filter(|k| !k.eq_ignore_ascii_case(MANAGED)) {
        return Err(VolumeError::AzureDiskKind(kind));
    }
    Ok(CsiSource {
        volume_handle: source.disk_uri,
        read_only: source.read_only,
        fs_type: source.fs_type.clone().unwrap_or_default(),
        volume_attributes: attributes([
            ("kind", Some(MANAGED.into())),
            ("cachingmode", source.caching_mode),
            ("fstype", source.fs_type),
        ]),
        ..CsiSource::default()
    })
}

fn azure_file(
    source: AzureFile,
    meta: PvMeta<'_>,
    claim_namespace: Option<&str>,
) -> Result<CsiSource, VolumeError> {
    let namespace = (source.secret_namespace.as_deref().or(claim_namespace))
        .filter(|namespace| !namespace.is_empty())
        .ok_or(VolumeError::AzureFileNamespace)?;
    let group = (meta.annotations)
        .get("kubernetes.io/azure-file-resource-group")
        .map_or("", String::as_str);
    let account = azure_account(&source.secret_name).unwrap_or(&source.secret_name);
    let (share, name) = (&source.share_name, meta.name);
    Ok(CsiSource {
        volume_handle: format!("{group}#{account}#{share}#{name}#{namespace}"),
        read_only: source.read_only,
        volume_attributes: attributes([("sharename", Some(source.share_name))]),
        ..CsiSource::default()
    })
}

/// What the unanchored, greedy `azure-storage-account-(.+)-secret` captures.
fn azure_account(secret_name: &str) -> Option<&str> {
    let (_, rest) = secret_name.split_once("azure-storage-account-")?;
    let (account, _) = rest.rsplit_once("-secret")?;
    (!account.is_empty()).then_some(account)
}

fn cinder(source: Cinder) -> CsiSource {
    CsiSource {
        volume_handle: source.volume_id,
        read_only: source.read_only,
        fs_type: source.fs_type,
        ..CsiSource::default()
    }
}

fn vsphere(source: Vsphere) -> CsiSource {
    let policy = Some(source.storage_policy_name).filter(|name| !name.is_empty());
    CsiSource {
        volume_handle: source.volume_path,
        fs_type: source.fs_type,
        volume_attributes: attributes([("storagepolicyname", policy)]),
        ..CsiSource::default()
    }
}

fn portworx(source: Portworx, meta: PvMeta<'_>) -> CsiSource {
    let annotation = |key: &str| meta.annotations.get(key).cloned();
    let secret = annotation("openstorage.io/auth-secret-namespace")
        .zip(annotation("openstorage.io/auth-secret-name"))
        .map(|(namespace, name)| SecretName { namespace, name });
    CsiSource {
        volume_handle: source.volume_id,
        fs_type: source.fs_type,
        controller_publish_secret_ref: secret,
        ..CsiSource::default()
    }
}
