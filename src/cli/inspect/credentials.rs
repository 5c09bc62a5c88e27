//! Finds the credentials as kubectl does.

use std::{env, ffi::OsString, path::PathBuf};

use anyhow::{Context, Result, ensure};

use super::text::Kubectl;
use crate::apiserver::{
    kubeconfig::{self, names},
    transport,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Cluster")]
pub(super) struct ClusterArgs {
    /// The kubeconfig [default: the files in KUBECONFIG, ~/.kube/config, or the pod's account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context [default: the kubeconfig's current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

pub(super) struct Credentials {
    pub config: kube::Config,
    /// They are those of the pod that we run in.
    pub in_pod: bool,
}

impl ClusterArgs {
    pub fn kubectl(&self) -> Kubectl {
        let file = self
            .kubeconfig
            .iter()
            .flat_map(|path| ["--kubeconfig".into(), path.display().to_string()]);
        let context = self
            .context
            .iter()
            .flat_map(|name| ["--context".into(), name.clone()]);
        let files = file_list().filter(|_| self.kubeconfig.is_none());
        Kubectl {
            files: files.and_then(|list| list.into_string().ok()),
            flags: file.chain(context).collect(),
        }
    }

    pub async fn load(&self) -> Result<Credentials> {
        let files = match &self.kubeconfig {
            Some(file) => vec![file.clone()],
            None => {
                let (found, missing): (Vec<_>, Vec<_>) =
                    default_files().into_iter().partition(|file| file.exists());
                if found.is_empty() {
                    return self.in_pod(&missing);
                }
                found
            }
        };
        let mut config = kubeconfig::load(&files, self.context.clone())?;
        transport::log_in(&mut config.auth_info)
            .with_context(|| format!("kubeconfig {}", names(&files)))?;
        Ok(Credentials {
            config,
            in_pod: false,
        })
    }

    fn in_pod(&self, missing: &[PathBuf]) -> Result<Credentials> {
        ensure!(
            self.context.is_none() && kubeconfig::is_in_pod(),
            "no kubeconfig at {}: pass --kubeconfig or set KUBECONFIG",
            names(missing),
        );
        let config = kubeconfig::of_this_pod()
            .context("no kubeconfig, and the pod's account is unusable")?;
        Ok(Credentials {
            config,
            in_pod: true,
        })
    }
}

/// As with kubectl, an empty variable counts as unset.
fn file_list() -> Option<OsString> {
    env::var_os("KUBECONFIG").filter(|list| !list.is_empty())
}

fn default_files() -> Vec<PathBuf> {
    match file_list() {
        Some(list) => env::split_paths(&list)
            .filter(|file| !file.as_os_str().is_empty())
            .collect(),
        None => vec![env::home_dir().unwrap_or_default().join(".kube/config")],
    }
}
