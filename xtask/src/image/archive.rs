//! The OCI image layout, as a tar file. It holds no time, so one binary always gives the same bytes.

use std::collections::BTreeMap;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// An image of its entry point, `/<name>`, and a CA bundle.
pub fn pack(name: &str, binary: &[u8], architecture: &str, tag: &str) -> Result<Vec<u8>> {
    let mut layout = Layout::default();
    let bundle = ca_bundle();
    let files: [(&str, &[u8], u32); _] = [
        (name, binary, 0o755),
        ("etc/", &[], 0o755),
        ("etc/ssl/", &[], 0o755),
        ("etc/ssl/certs/", &[], 0o755),
        ("etc/ssl/certs/ca-certificates.crt", &bundle, 0o644),
    ];
    // Not compressed: the tools that push an image do that.
    let layer = layout.blob("application/vnd.oci.image.layer.v1.tar", tar(files)?);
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
    tar(layout
        .files
        .iter()
        .map(|(path, bytes)| (&**path, &**bytes, 0o644)))
}

/// Mozilla's CAs in PEM. This machine's own bundle may hold private CAs, and would vary.
fn ca_bundle() -> Vec<u8> {
    let mut pem = Vec::new();
    for certificate in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        pem.extend(b"-----BEGIN CERTIFICATE-----\n");
        for line in certificate.chunks(48) {
            pem.extend(BASE64_STANDARD.encode(line).bytes().chain(*b"\n"));
        }
        pem.extend(b"-----END CERTIFICATE-----\n");
    }
    pem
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

/// Each entry is a path, its content and its mode. A folder's path ends in a slash.
fn tar<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8], u32)>) -> Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, bytes, mode) in files {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(match path.ends_with('/') {
            true => tar::EntryType::Directory,
            false => tar::EntryType::Regular,
        });
        header.set_size(bytes.len().try_into()?);
        header.set_mode(mode);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        archive.append_data(&mut header, path, bytes)?;
    }
    Ok(archive.into_inner()?)
}
