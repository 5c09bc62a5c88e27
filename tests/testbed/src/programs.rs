//! Finding the programs that tests need, and installing those that are missing.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

/// A program, and the conda-forge package that has it.
#[derive(Clone, Copy, Debug)]
pub struct Program {
    pub name: &'static str,
    pub package: &'static str,
}

const KUBERNETES: &str = "kubernetes-server=1.34";

pub const ETCD: Program = Program::new("etcd", "etcd");
pub const API_SERVER: Program = Program::new("kube-apiserver", KUBERNETES);
pub const CONTROLLER_MANAGER: Program = Program::new("kube-controller-manager", KUBERNETES);
pub const KUBECTL: Program = Program::new("kubectl", "kubernetes-client=1.34");
pub const HELM: Program = Program::new("helm", "kubernetes-helm");
pub const SHELLCHECK: Program = Program::new("shellcheck", "shellcheck");

impl Program {
    pub const fn new(name: &'static str, package: &'static str) -> Self {
        Self { name, package }
    }

    /// Looks in `KUBEBUILDER_ASSETS`, then on `PATH`, then in our cache, installing it there if need be.
    pub fn find(self) -> Result<PathBuf> {
        let assets = env::var_os("KUBEBUILDER_ASSETS").map(|dir| Path::new(&dir).join(self.name));
        let given = assets.filter(|path| is_executable(path));
        match given.or_else(|| on_path(self.name)) {
            Some(path) => Ok(std::path::absolute(path)?),
            None => self.cached(),
        }
    }

    fn cached(self) -> Result<PathBuf> {
        let cache = cache_dir()?;
        let prefix = cache.join(self.package.replace('=', "-"));
        let complete = prefix.join(".complete");
        if !complete.exists() {
            fs::create_dir_all(&cache)?;
            let lock = File::create(cache.join("install.lock"))?;
            lock.lock()?;
            if !complete.exists() {
                self.install(&prefix)?;
                File::create(complete)?;
            }
        }
        let path = prefix.join("bin").join(self.name);
        ensure!(
            is_executable(&path),
            "conda-forge's {} has no {}",
            self.package,
            self.name
        );
        Ok(path)
    }

    fn install(self, prefix: &Path) -> Result<()> {
        let Self { name, package } = self;
        let Some(installer) = ["micromamba", "mamba", "conda"]
            .into_iter()
            .find_map(on_path)
        else {
            bail!(
                "{name} is missing: put it on PATH, or in the folder that KUBEBUILDER_ASSETS names.\n\
                 Or install micromamba, mamba or conda, and it is fetched for you ({package} from conda-forge)."
            );
        };
        eprintln!(
            "Installing {package} from conda-forge into {}",
            prefix.display()
        );
        if prefix.exists() {
            fs::remove_dir_all(prefix).context("cannot remove an interrupted install")?;
        }
        let output = Command::new(&installer)
            .args(["create", "--yes", "--quiet", "--override-channels"])
            .args(["--channel", "conda-forge", "--prefix"])
            .arg(prefix)
            .arg(package)
            .output()?;
        ensure!(
            output.status.success(),
            "{} could not install {package}:\n{}",
            installer.display(),
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }
}

/// The program of this name on `PATH`.
pub fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| is_executable(path))
}

/// The program whose path is in this environment variable. Such programs are never installed.
pub fn given(variable: &str) -> Result<PathBuf> {
    let path = env::var_os(variable).filter(|value| !value.is_empty());
    let path = std::path::absolute(path.with_context(|| format!("{variable} is not set"))?)?;
    ensure!(
        is_executable(&path),
        "{variable} names {}, which is not a program",
        path.display()
    );
    Ok(path)
}

fn is_executable(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn cache_dir() -> Result<PathBuf> {
    let xdg = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = xdg.filter(|dir| dir.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(base
        .context("neither XDG_CACHE_HOME nor HOME is set")?
        .join("csi-attacher"))
}
