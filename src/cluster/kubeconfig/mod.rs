//! Reads kubeconfigs as kubectl does.
//!
//! kube's own loader is stricter than kubectl, and its errors quote the file, tokens included.

mod login;
#[cfg(test)]
mod tests;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
pub(crate) use login::log_in;
use serde_json::Value;

use super::transport::proxy_from_environment;
use crate::text::some_of;

/// A token file or an exec plugin is left to kube, which refreshes them. See [`log_in`].
pub(crate) async fn load(files: &[PathBuf], context: Option<String>) -> Result<kube::Config> {
    let config = resolve(merge(files)?, context).await;
    config.with_context(|| format!("kubeconfig {}", names(files)))
}

pub(crate) fn of_this_pod() -> Result<kube::Config> {
    with_proxy(kube::Config::incluster()?, None)
}

pub(crate) fn names(files: &[PathBuf]) -> String {
    some_of(
        &files
            .iter()
            .map(|file| file.to_string_lossy())
            .collect::<Vec<_>>(),
    )
}

/// The first file to set a value wins.
fn merge(files: &[PathBuf]) -> Result<Kubeconfig> {
    files
        .iter()
        .try_fold(Kubeconfig::default(), |merged, file| {
            let merged = read(file).and_then(|next| Ok(merged.merge(next)?));
            merged.with_context(|| format!("kubeconfig {}", file.display()))
        })
}

fn read(file: &Path) -> Result<Kubeconfig> {
    const MAX_BYTES: u64 = 64 << 20;
    let metadata = fs::metadata(file)?;
    ensure!(metadata.len() <= MAX_BYTES, "it is larger than 64 MiB");
    // A pipe can be read only once. kube panics on UTF-16 of odd length.
    if metadata.is_file() && metadata.len() % 2 == 1 {
        ensure!(
            !matches!(fs::read(file)?[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]),
            "its UTF-16 is cut short"
        );
    }
    let config = Kubeconfig::read_from(std::path::absolute(file)?).map_err(|error| match error {
        KubeconfigError::ReadConfig(error, _) => error.into(),
        KubeconfigError::Parse(error) => match error.location() {
            Some(at) => anyhow!("bad YAML, or a field that is missing, repeated or of the wrong type, at line {}, column {}", at.line(), at.column()),
            None => anyhow!("it is not a kubeconfig in YAML or JSON"),
        },
        other => anyhow!("{other}"),
    })?;
    normalize(&config)
}

/// Applies kubectl's leniency. It goes through JSON, where the secret fields are plain strings.
fn normalize(config: &Kubeconfig) -> Result<Kubeconfig> {
    let mut config = serde_json::to_value(config)?;
    for (list, key) in [
        ("clusters", "cluster"),
        ("users", "user"),
        ("contexts", "context"),
    ] {
        let entries = config[list].as_array_mut().into_iter().flatten();
        for (field, value) in entries
            .filter_map(|entry| entry[key].as_object_mut())
            .flatten()
        {
            let Value::String(text) = value else { continue };
            match field.as_str() {
                "cluster" => continue,
                "server" if !text.is_empty() && !text.contains("://") => {
                    text.insert_str(0, "https://")
                }
                base64 if base64.ends_with("-data") => text.retain(|c| !c.is_whitespace()),
                _ => {}
            }
            // An empty path has become the kubeconfig's folder by now.
            if text.is_empty() || (text.ends_with('/') && Path::new(text).is_dir()) {
                *value = Value::Null;
            }
        }
    }
    let mut config: Kubeconfig =
        serde_json::from_value(config).map_err(|_| anyhow!("it is not a kubeconfig"))?;
    config.current_context.take_if(|name| name.is_empty());
    Ok(config)
}

async fn resolve(kubeconfig: Kubeconfig, context: Option<String>) -> Result<kube::Config> {
    let known: Vec<&str> = kubeconfig
        .contexts
        .iter()
        .map(|context| context.name.as_str())
        .collect();
    ensure!(!known.is_empty(), "it has no context");
    let Some(name) = context.or(kubeconfig.current_context.clone()) else {
        bail!(
            "no current-context: pass --context with one of {}",
            some_of(&known)
        );
    };
    let Some(context) = kubeconfig
        .contexts
        .iter()
        .find(|context| context.name == name)
    else {
        bail!(
            "no context {name:?}: pass --context with one of {}",
            some_of(&known)
        );
    };
    if let Some(user) = context
        .context
        .as_ref()
        .and_then(|context| context.user.as_ref())
    {
        let defined = kubeconfig
            .auth_infos
            .iter()
            .any(|entry| &entry.name == user);
        ensure!(
            defined,
            "context {name:?} names user {user:?}, who is not defined"
        );
    }
    let cluster = context.context.as_ref().and_then(|context| {
        kubeconfig
            .clusters
            .iter()
            .find(|entry| entry.name == context.cluster)
    });
    let proxy = cluster.and_then(|entry| entry.cluster.as_ref()?.proxy_url.clone());
    let options = KubeConfigOptions {
        context: Some(name),
        ..Default::default()
    };
    // Each of kube's messages repeats its source, so the chain is dropped.
    let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &options)
        .await
        .map_err(|e| anyhow!("{e}"))?;

    login::tidy_token(&mut config.auth_info)?;
    with_proxy(config, proxy)
}

/// kube mixes the environment in by rules that are not Go's.
fn with_proxy(mut config: kube::Config, explicit: Option<String>) -> Result<kube::Config> {
    config.proxy_url = match explicit {
        Some(url) => Some(url.parse().context("proxy-url is not a URL")?),
        None => proxy_from_environment(&config.cluster_url, |name| env::var(name).ok())?,
    };
    Ok(config)
}
