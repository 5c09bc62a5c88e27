//! The OCI image layout, as a tar file. It holds no time, so one binary always gives the same bytes.

use std::collections::BTreeMap;

use anyhow::Result;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// An image whose one file, `/<name>`, is its entry point.
pub fn pack(name: &str, binary: &[u8], architecture: &str, tag: &str) -> Result<Vec<u8>> {
    let mut layout = Layout::default();
    // Not compressed: the tools that push an image do that.
    let layer = layout.blob(
        "application/vnd.oci.image.layer.v1.tar",
        tar([(name, binary)], 0o755)?,
    );
    // No user: like the Go image, it must open a socket that root owns.
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "config": {"Entrypoint": [format!("/{name}")]},
        "rootfs": {"type": "layers", "diff_ids": [layer.descriptor["digest"]]},
    });
    let config = layout.blob(
        "application/vnd.oci.image.config.v1+json",
        config.to_string().into(),
    );
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config.descriptor, "layers": [layer.descriptor]});

    let mut entry = layout
        .blob(MANIFEST, manifest.to_string().into())
        .descriptor;
    entry["platform"] = json!({"os": "linux", "architecture": architecture});
    entry["annotations"] =
        json!({"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": tag});
    layout.file(
        "index.json",
        &json!({"schemaVersion": 2, "manifests": [entry]}),
    );
    layout.file("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}));
    // What `docker load` reads in place of the index.
    layout.file(
        "manifest.json",
        &json!([{"Config": config.path, "Layers": [layer.path], "RepoTags": [tag]}]),
    );
    tar(
        layout.files.iter().map(|(path, bytes)| (&**path, &**bytes)),
        0o644,
    )
}

#[derive(Default)]
struct Layout {
    files: BTreeMap<String, Vec<u8>>,
}

struct Blob {
    path: String,
    descriptor: Value,
}

impl Layout {
    fn file(&mut self, path: &str, content: &Value) {
        self.files.insert(path.into(), content.to_string().into());
    }

    fn blob(&mut self, media_type: &str, bytes: Vec<u8>) -> Blob {
        let hash: String = digest(&SHA256, &bytes)
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect();
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": bytes.len()});
        let path = format!("blobs/sha256/{hash}");
        self.files.insert(path.clone(), bytes);
        Blob { path, descriptor }
    }
}

fn tar<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8])>, mode: u32) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes) in files {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(tar::EntryType::Regular);
        header.set_size(bytes.len().try_into()?);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, bytes)?;
    }
    Ok(archive.into_inner()?)
}
