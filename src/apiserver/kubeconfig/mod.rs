//! Reads kubeconfigs as kubectl does.
//!
//! ```text
//! files ─▶ kube reads each ─▶ normalize ─▶ kube merges them ─▶ resolve ─▶ kube::Config
//! ```
//!
//! kube is stricter than kubectl, and its errors quote the file, tokens included. Its own last step
//! reads the CA file only once, and takes a user who is not defined for an anonymous one.

#[cfg(test)]
mod tests;

use std::{
    env, fs,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::{AuthInfo, Kubeconfig, KubeconfigError};
use serde_json::Value;
use tracing::warn;

use super::transport::{certificates, data_or_file, proxy_from_environment};
use crate::model::text::some_of;

pub(crate) const POD_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The files of tokens and certificates are left to the transport, which follows their changes.
pub(crate) fn load(files: &[PathBuf], context: Option<String>) -> Result<kube::Config> {
    resolve(merge(files)?, context).with_context(|| format!("kubeconfig {}", names(files)))
}

/// Like the Go sidecar, it never looks at KUBECONFIG or ~/.kube/config.
pub(crate) fn of_sidecar(file: Option<&Path>) -> Result<kube::Config> {
    if let Some(file) = file
        && let Some(config) = selected_by(file, is_in_pod())?
    {
        return Ok(config);
    }
    of_this_pod().context("cannot load the pod's account; outside a cluster, pass --kubeconfig")
}

/// In a pod, client-go passes over a kubeconfig that selects nothing.
fn selected_by(file: &Path, in_pod: bool) -> Result<Option<kube::Config>> {
    let kubeconfig = merge(&[file.into()])?;
    if in_pod && kubeconfig.current_context.is_none() {
        warn!("The kubeconfig has no current-context: using the pod's account");
        return Ok(None);
    }
    let config = resolve(kubeconfig, None).map(Some);
    config.with_context(|| format!("kubeconfig {}", file.display()))
}

pub(crate) fn is_in_pod() -> bool {
    env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

pub(crate) fn of_this_pod() -> Result<kube::Config> {
    let variable = |name| env::var(name).context(name);
    let host = variable("KUBERNETES_SERVICE_HOST")?;
    let port = variable("KUBERNETES_SERVICE_PORT")?;
    of_account(Path::new(POD_ACCOUNT), &host, &port)
}

/// A projected volume may hold only the token.
pub(super) fn of_account(folder: &Path, host: &str, port: &str) -> Result<kube::Config> {
    let url = match host.parse::<Ipv6Addr>() {
        Ok(_) => format!("https://[{host}]:{port}"),
        Err(_) => format!("https://{host}:{port}"),
    };
    // Replicas on one host recognize each other by this URL, so its spelling must not change.
    let url = url.trim_end_matches(":443");
    let mut config = kube::Config::new(url.parse().with_context(|| url.to_owned())?);
    config.auth_info.token_file = Some(folder.join("token").display().to_string());
    config.root_cert_file = Some(folder.join("ca.crt")).filter(|file| file.exists());
    if let Ok(namespace) = fs::read_to_string(folder.join("namespace")) {
        config.default_namespace = namespace.trim().into();
    }
    with_proxy(config, None)
}

pub(crate) fn names(files: &[PathBuf]) -> String {
    let names = files.iter().map(|file| file.to_string_lossy());
    some_of(&Vec::from_iter(names))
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

fn resolve(kubeconfig: Kubeconfig, context: Option<String>) -> Result<kube::Config> {
    let contexts = &kubeconfig.contexts;
    ensure!(!contexts.is_empty(), "it has no context");
    let known = some_of(&Vec::from_iter(contexts.iter().map(|entry| &entry.name)));
    let name = (context.or(kubeconfig.current_context))
        .with_context(|| format!("no current-context: pass --context with one of {known}"))?;
    let context = (contexts.iter().find(|entry| entry.name == name))
        .with_context(|| format!("no context {name:?}: pass --context with one of {known}"))?;
    let context = context.context.clone().unwrap_or_default();
    let cluster = (kubeconfig.clusters.into_iter())
        .find(|entry| entry.name == context.cluster)
        .and_then(|entry| entry.cluster)
        .with_context(|| format!("cannot find the cluster of context: {}", context.cluster))?;
    let server = (cluster.server.as_ref()).context("its cluster has no server")?;
    let mut config = kube::Config::new(server.parse().context("server is not a URL")?);
    config.default_namespace = context.namespace.unwrap_or(config.default_namespace);
    let is_plain = config.cluster_url.scheme_str() == Some("http");

    if let Some(user) = &context.user {
        let mut users = kubeconfig.auth_infos.into_iter();
        match users.find(|entry| &entry.name == user) {
            Some(entry) => config.auth_info = entry.auth_info.unwrap_or_default(),
            // Such as `kubectl proxy`, which needs no user.
            None if is_plain => {}
            None => bail!("context {name:?} names user {user:?}, who is not defined"),
        }
    }
    // As in client-go, no credential is sent without TLS.
    if is_plain {
        let user = config.auth_info;
        config.auth_info = AuthInfo {
            impersonate: user.impersonate,
            impersonate_uid: user.impersonate_uid,
            impersonate_groups: user.impersonate_groups,
            impersonate_user_extra: user.impersonate_user_extra,
            ..AuthInfo::default()
        };
        return with_proxy(config, cluster.proxy_url);
    }
    if let Some(exec) = &mut config.auth_info.exec
        && exec.provide_cluster_info
    {
        exec.cluster = Some((&cluster).try_into()?);
    }
    let inline = cluster.certificate_authority_data.as_deref();
    match data_or_file("certificate-authority", inline, &None)? {
        Some(pem) => {
            config.root_cert = Some(certificates(&pem).iter().map(|der| der.to_vec()).collect())
        }
        None => config.root_cert_file = cluster.certificate_authority.map(Into::into),
    }
    config.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    config.tls_server_name = cluster.tls_server_name;
    with_proxy(config, cluster.proxy_url)
}

fn with_proxy(mut config: kube::Config, explicit: Option<String>) -> Result<kube::Config> {
    config.proxy_url = match explicit {
        Some(url) => Some(url.parse().context("proxy-url is not a URL")?),
        None => proxy_from_environment(&config.cluster_url, |name| env::var(name).ok())?,
    };
    Ok(config)
}
