//! A guest's root disk: Debian's packages, the kubelet, our own files and the images.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use testbed::programs::{KUBELET, run};

use super::{Node, images};
use crate::control_plane::ControlPlane;
use crate::parts::{self, Parts};
use crate::release::OUR_IMAGE;

/// Makes `<node>.root` in `dir` for each node, and returns the kernel that boots it.
pub fn make(parts: &Parts, control_plane: &ControlPlane, dir: &Path) -> Result<PathBuf> {
    let root = dir.join("root");
    run(Command::new("cp")
        .arg("--archive")
        .args([&parts.guest, &root]))?;
    for folder in ["busybox", "images", "etc/cni/net.d", "etc/containerd"] {
        fs::create_dir_all(root.join(folder))?;
    }
    for (from, to) in [
        (parts::file("init"), "init"),
        (parts::file("load-images"), "load-images"),
        (parts::file("kubelet.yaml"), "etc/kubelet.yaml"),
        (parts::file("containerd.toml"), "etc/containerd/config.toml"),
        (control_plane.cluster.ca_file(), "etc/ca.crt"),
        (KUBELET.find()?, "usr/bin/kubelet"),
        (parts.sidecar.clone(), "images/sidecar.tar"),
    ] {
        fs::copy(&from, root.join(to))
            .with_context(|| format!("cannot copy {}", from.display()))?;
    }
    for (name, text) in [
        (
            "kubeconfig",
            &*control_plane.kubelets_kubeconfig().to_string(),
        ),
        ("hosts", "127.0.0.1 localhost\n"),
        ("resolv.conf", ""),
        ("passwd", "root:x:0:0::/root:/busybox/sh\n"),
        ("group", "root:x:0:\ndisk:x:6:\n"),
    ] {
        fs::write(root.join("etc").join(name), text)?;
    }
    images::pack(parts, &dir.join("images"), &root.join("images/others.tar"))?;

    let version = fs::read_dir(root.join("lib/modules"))?.next();
    let version = version.context("the guest has no kernel")??.file_name();
    let version = version.to_string_lossy();
    let inside = |words: &[&str]| run(Command::new("chroot").arg(&root).args(words));
    inside(&["/sbin/depmod", &version])?;
    inside(&["/bin/busybox", "--install", "-s", "/busybox"])?;
    let mut unshare = Command::new("unshare");
    unshare.args(["--mount", "--pid", "--kill-child", "chroot"]);
    run(unshare.arg(&root).args(["/load-images", OUR_IMAGE]))?;
    for node in Node::ALL {
        let mut mke2fs = Command::new("mke2fs");
        mke2fs.args(["-q", "-t", "ext4", "-d"]).arg(&root);
        run(mke2fs.arg(dir.join(format!("{node}.root"))).arg("8G"))?;
    }
    fs::remove_dir_all(root)?;
    Ok(parts.guest.join(format!("boot/vmlinuz-{version}")))
}
