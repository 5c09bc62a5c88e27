//! Fetching and building all that the lab needs, while there is still a network.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use testbed::build::{self, cargo, override_variable, workspace};
use testbed::programs::{self, debian_root};

use crate::Args;
use crate::cloud::Backend;
use crate::scenarios::Scenario;

const GUEST: &[&str] = &[
    "busybox",
    "containerd",
    "containernetworking-plugins",
    "crun",
    "kmod",
    "linux-image-cloud-amd64",
    "mount",
    "udev",
];
/// What the Dockerfile gives the disk driver, and `sleep` for a pod's sandbox.
const USERLAND: &[&str] = &[
    "coreutils",
    "e2fsprogs",
    "mount",
    "nvme-cli",
    "util-linux",
    "xfsprogs",
];

/// The variable that gives each outside program, and the name of its image.
const OUTSIDE: [(&str, &str); 3] = [
    ("PEER", "peer"),
    ("CSI_PROVISIONER", "csi-provisioner"),
    ("CSI_REGISTRAR", "csi-node-driver-registrar"),
];

#[derive(Serialize, Deserialize)]
pub struct Parts {
    /// Unpacked Debian packages.
    pub qemu: PathBuf,
    pub guest: PathBuf,
    pub userland: PathBuf,
    /// An OCI archive.
    pub sidecar: PathBuf,
    /// Each becomes the image `localhost/<name>:lab`.
    pub programs: BTreeMap<String, PathBuf>,
    pub has_kvm: bool,
}

impl Parts {
    pub fn gather(args: &Args) -> Result<Self> {
        ensure!(testbed::is_root(), "the lab needs root");
        ensure!(
            cfg!(target_arch = "x86_64"),
            "the lab needs an amd64 machine"
        );
        let mut given = BTreeMap::from([("workload".to_owned(), std::env::current_exe()?)]);
        for (variable, name) in OUTSIDE {
            if (args.scenarios.iter()).any(|it| it.needs().contains(&variable)) {
                given.insert(name.into(), programs::given(variable)?);
            }
        }
        let sidecar = match &args.image {
            Some(path) => (path.canonicalize())
                .with_context(|| format!("cannot read the image {}", path.display()))?,
            None => build_image(&args.profile)?,
        };
        let mocks = args.scenarios.contains(&Scenario::Examples);
        for package in ["disk-driver"]
            .into_iter()
            .chain(mocks.then_some("mock-driver"))
        {
            given.insert(package.into(), build_driver(package, &args.profile)?);
        }
        for program in [
            programs::ETCD,
            programs::API_SERVER,
            programs::CONTROLLER_MANAGER,
            programs::SCHEDULER,
            programs::KUBELET,
            programs::KUBECTL,
            programs::HELM,
        ] {
            program.find()?;
        }
        if args.backend.contains(&Backend::Ebs) {
            programs::MOTO.find()?;
        }
        Ok(Self {
            qemu: debian_root("QEMU", &["qemu-system-x86"])?,
            guest: debian_root("a guest's system", GUEST)?,
            userland: debian_root("the disk driver's programs", USERLAND)?,
            sidecar,
            programs: given,
            has_kvm: !args.emulate && has_kvm(),
        })
    }
}

fn build_image(profile: &str) -> Result<PathBuf> {
    let archive = workspace().join("target/image/lab.tar");
    let mut xtask = cargo();
    xtask.args(["xtask", "image", "--profile", profile, "--output"]);
    let status = xtask.arg(&archive).status()?;
    ensure!(status.success(), "cannot build the sidecar's image");
    Ok(archive)
}

fn build_driver(package: &str, profile: &str) -> Result<PathBuf> {
    let variable = override_variable(package);
    if std::env::var_os(&variable).is_some() {
        return programs::given(&variable);
    }
    let mut build = cargo();
    build.args(["build", "--locked", "--all-features", "--package", package]);
    build.args([
        "--profile",
        profile,
        "--message-format=json-render-diagnostics",
    ]);
    build::executable_of(&mut build, package)
}

/// A `/dev/kvm` without the processor's help runs only kernels that were made for it.
fn has_kvm() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let opens = File::options().read(true).write(true).open("/dev/kvm");
    opens.is_ok() && cpu.split_whitespace().any(|it| matches!(it, "vmx" | "svm"))
}

/// One of the lab's own files.
pub fn file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("files")
        .join(name)
}
