//! The images beside the sidecar's. They share one layer, and differ only in their entry point.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use ring::digest::{SHA256, digest};
use serde_json::json;
use testbed::programs::run;

use crate::parts::Parts;

/// Large, and of no use to the disk driver.
const LEFT_OUT: [&str; 5] = ["./usr/share", "*perl*", "*python*", "libicu*", "gconv"];

/// Writes an archive in the format of `docker save`. `dir` is for the work.
pub fn pack(parts: &Parts, dir: &Path, archive: &Path) -> Result<()> {
    let ours = dir.join("ours");
    fs::create_dir_all(&ours)?;
    let mut entry_points = vec![("pause", json!(["/bin/sleep", "infinity"]))];
    for (name, program) in &parts.programs {
        run(Command::new("install")
            .arg("--strip")
            .args([program, &ours.join(name)]))?;
        entry_points.push((name, json!([format!("/{name}")])));
    }
    // An HTTP client does not start without a CA, though the fake clouds use no TLS.
    fs::create_dir_all(ours.join("etc/ssl/certs"))?;
    let bundle = "etc/ssl/certs/ca-certificates.crt";
    fs::copy(Path::new("/").join(bundle), ours.join(bundle))?;
    fs::write(ours.join("token"), fake_clouds::compute::TOKEN)?;

    let mut tar = Command::new("tar");
    tar.current_dir(dir)
        .args(["--create", "--file=layer.tar", "--mode=a+rX"]);
    tar.args(LEFT_OUT.map(|pattern| format!("--exclude={pattern}")));
    for folder in [&parts.userland, &ours] {
        tar.arg("--directory").arg(folder).arg(".");
    }
    run(&mut tar)?;
    fs::remove_dir_all(ours)?;

    let layer = hex::encode(digest(&SHA256, &fs::read(dir.join("layer.tar"))?));
    let mut manifest = Vec::new();
    for (name, entry_point) in entry_points {
        let config = json!({
            "os": "linux", "architecture": "amd64",
            "config": {"Entrypoint": entry_point, "Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{layer}")]},
        });
        let file = format!("{name}.json");
        fs::write(dir.join(&file), config.to_string())?;
        manifest.push(json!({"Config": file, "Layers": ["layer.tar"], "RepoTags": [format!("localhost/{name}:lab")]}));
    }
    fs::write(dir.join("manifest.json"), json!(manifest).to_string())?;
    let mut tar = Command::new("tar");
    run(tar
        .current_dir(dir)
        .arg("--create")
        .arg("--file")
        .arg(archive)
        .arg("."))?;
    Ok(fs::remove_dir_all(dir)?)
}
