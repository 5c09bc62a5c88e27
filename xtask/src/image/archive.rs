//! The OCI image layout, as a tar file. It holds no time, so one binary always gives the same bytes.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use base64::{Engine, prelude::BASE64_STANDARD};
use flate2::{Compression, write::GzEncoder};
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// An image of its entry point, `/<name>`, and a CA bundle.
pub fn pack(name: &str, binary: &[u8], architecture: &str, tag: &str) -> Result<Vec<u8>> {
    let mut layout = Layout::default();
    let files = root(name, binary, &[])?;
    let config = layout.json(CONFIG, &config(name, architecture, &files));
    // Not compressed: the tools that push an image do that.
    let layer = layout.blob(LAYER, files);
    // What `docker load` reads in place of the index.
    layout.file(
        "manifest.json",
        &json!([{"Config": config.path, "Layers": [layer.path], "RepoTags": [tag]}]),
    );
    let image = layout.manifest(&config, &layer, architecture);
    layout.finish(image, tag)
}

/// One such image for each architecture, with these texts in `/licenses`, under one index.
/// The layers are compressed here, so that a registry can keep every digest.
pub fn pack_index(
    name: &str,
    binaries: &[(&str, Vec<u8>)],
    licences: &[(&str, &[u8])],
    labels: &Value,
    tag: &str,
) -> Result<Vec<u8>> {
    let (mut layout, mut images) = (Layout::default(), Vec::new());
    for (architecture, binary) in binaries {
        let files = root(name, binary, licences)?;
        let mut config = config(name, architecture, &files);
        config["config"]["Labels"] = labels.clone();
        let config = layout.json(CONFIG, &config);
        let layer = layout.blob(&format!("{LAYER}+gzip"), gzip(&files)?);
        images.push(layout.manifest(&config, &layer, architecture));
    }
    let index =
        json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": images, "annotations": labels});
    let index = layout.json(INDEX, &index);
    layout.finish(index.descriptor, tag)
}

fn root(name: &str, binary: &[u8], licences: &[(&str, &[u8])]) -> Result<Vec<u8>> {
    let bundle = ca_bundle();
    let mut files: Vec<(&str, &[u8], u32)> = vec![
        (name, binary, 0o755),
        ("etc/", &[], 0o755),
        ("etc/ssl/", &[], 0o755),
        ("etc/ssl/certs/", &[], 0o755),
        ("etc/ssl/certs/ca-certificates.crt", &bundle, 0o644),
    ];
    let in_folder = |&(name, text)| (format!("licenses/{name}"), text);
    let licences: Vec<(String, &[u8])> = licences.iter().map(in_folder).collect();
    if !licences.is_empty() {
        files.push(("licenses/", &[], 0o755));
    }
    files.extend(licences.iter().map(|(path, text)| (&**path, *text, 0o644)));
    tar(files)
}

/// No user: like the Go image, it must open a socket that root owns.
fn config(name: &str, architecture: &str, root: &[u8]) -> Value {
    json!({
        "os": "linux",
        "architecture": architecture,
        "config": {"Entrypoint": [format!("/{name}")]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(root))]},
    })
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

    fn json(&mut self, media_type: &str, content: &Value) -> Blob {
        self.blob(media_type, content.to_string().into())
    }

    /// Gives its descriptor.
    fn manifest(&mut self, config: &Blob, layer: &Blob, architecture: &str) -> Value {
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config.descriptor, "layers": [layer.descriptor]});
        let mut descriptor = self.json(MANIFEST, &manifest).descriptor;
        descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
        descriptor
    }

    fn finish(mut self, mut top: Value, tag: &str) -> Result<Vec<u8>> {
        top["annotations"] =
            json!({"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": tag});
        self.file(
            "index.json",
            &json!({"schemaVersion": 2, "manifests": [top]}),
        );
        self.file("oci-layout", &json!({"imageLayoutVersion": "1.0.0"}));
        tar((self.files.iter()).map(|(path, bytes)| (&**path, &**bytes, 0o644)))
    }

    fn blob(&mut self, media_type: &str, bytes: Vec<u8>) -> Blob {
        let hash = sha256(&bytes);
        let descriptor = json!({"mediaType": media_type, "digest": format!("sha256:{hash}"), "size": bytes.len()});
        let path = format!("blobs/sha256/{hash}");
        self.files.insert(path.clone(), bytes);
        Blob { path, descriptor }
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    let hash = digest(&SHA256, bytes);
    (hash.as_ref().iter().map(|byte| format!("{byte:02x}"))).collect()
}

pub fn gzip(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::default());
    packed.write_all(bytes)?;
    Ok(packed.finish()?)
}

/// Each entry is a path, its content and its mode. A folder's path ends in a slash.
pub fn tar<'a>(files: impl IntoIterator<Item = (&'a str, &'a [u8], u32)>) -> Result<Vec<u8>> {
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
