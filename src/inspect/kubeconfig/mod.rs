//! Finds and reads kubeconfigs as kubectl does.
//!
//! kube's own loader is stricter than kubectl, and its errors quote the file, tokens included.

mod login;

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};
use serde_json::Value;

use crate::inspect::text::{Kubectl, some_of};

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
        Kubectl {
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
        let config = resolve(merge(&files)?, self.context.clone()).await;
        let config = config.with_context(|| format!("kubeconfig {}", names(&files)))?;
        Ok(Credentials {
            config,
            in_pod: false,
        })
    }

    fn in_pod(&self, missing: &[PathBuf]) -> Result<Credentials> {
        ensure!(
            self.context.is_none() && env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
            "no kubeconfig at {}: pass --kubeconfig or set KUBECONFIG",
            names(missing),
        );
        let config = kube::Config::incluster()
            .context("no kubeconfig, and the pod's account is unusable")?;
        Ok(Credentials {
            config,
            in_pod: true,
        })
    }
}

fn default_files() -> Vec<PathBuf> {
    match env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
        Some(list) => env::split_paths(&list)
            .filter(|file| !file.as_os_str().is_empty())
            .collect(),
        None => vec![env::home_dir().unwrap_or_default().join(".kube/config")],
    }
}

fn names(files: &[PathBuf]) -> String {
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

    // For kubectl, NO_PROXY has no say over `proxy-url`, and HTTPS_PROXY none over loopback.
    if let Some(proxy) = proxy {
        config.proxy_url = Some(proxy.parse().context("proxy-url")?);
    } else if config.cluster_url.host().is_some_and(is_loopback) {
        config.proxy_url = None;
    }
    login::log_in(&mut config.auth_info)?;
    Ok(config)
}

fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse::<IpAddr>()
            .is_ok_and(|ip| ip.is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "\
current-context: lab
contexts:
- name: lab
  context: {cluster: lab, user: me}
clusters:
- name: lab
  cluster:
    server: https://127.0.0.1:6443
users:
- name: me
  user:
    token: hunter2
";

    /// The server and the token that these files lead to. Beside them lies a file `token`.
    async fn load(contents: &[&[u8]]) -> Result<(String, Value)> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("token"), "hunter2\r\n")?;
        let files: Vec<PathBuf> = (0..contents.len())
            .map(|i| folder.path().join(i.to_string()))
            .collect();
        for (file, content) in files.iter().zip(contents) {
            fs::write(file, content)?;
        }
        let config = resolve(merge(&files)?, None).await?;
        Ok((
            config.cluster_url.to_string(),
            serde_json::to_value(&config.auth_info)?["token"].take(),
        ))
    }

    #[tokio::test]
    async fn the_forms_that_people_write_lead_to_the_same_server_and_token() {
        let utf16 = format!("\u{feff}{PLAIN}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        let forms = [
            PLAIN.replace('\n', "\r\n"),
            format!("\u{feff}{PLAIN}"),
            PLAIN.replace("https://", ""),
            PLAIN.replace(
                "token: hunter2",
                "auth-provider: {name: oidc, config: {id-token: hunter2}}",
            ),
            PLAIN.replace("token: hunter2", "token: |\n      hunter2"),
            PLAIN.replace("token: hunter2", "token: ''\n    tokenFile: token"),
            PLAIN.replace(
                "token: hunter2",
                "token: hunter2\n    client-key-data: ''\n    client-certificate: ''",
            ),
        ];
        for form in forms.map(String::into_bytes).into_iter().chain([utf16]) {
            let loaded = load(&[&form]).await.unwrap();
            assert_eq!(
                loaded,
                ("https://127.0.0.1:6443/".into(), "hunter2".into()),
                "{}",
                form.escape_ascii()
            );
        }
    }

    #[tokio::test]
    async fn the_first_file_to_set_a_value_wins_and_an_empty_value_sets_nothing() {
        let first = b"current-context: ''\nusers: [{name: me, user: {token: first}}]";
        assert_eq!(
            load(&[b"", first, PLAIN.as_bytes()]).await.unwrap().1,
            "first"
        );
    }

    #[tokio::test]
    async fn an_error_names_the_cause_and_never_the_token() {
        for (from, to, cause) in [
            ("token: hunter2", "token: hunter2: [", "at line 12"),
            ("user:\n    token: hunter2", "user: hunter2", "at line 11"),
            ("token: hunter2", r#"token: "hunter2\nmore""#, "line break"),
            ("token: hunter2", "token: hunter2é", "not ASCII"),
            (
                "token: hunter2",
                "auth-provider: {name: gcp}",
                "auth-provider gcp has no id-token",
            ),
            (
                "token: hunter2",
                "tokenFile: absent",
                "absent: No such file",
            ),
            (
                "current-context: lab",
                "",
                "no current-context: pass --context with one of lab",
            ),
            (
                "current-context: lab",
                "current-context: prod",
                r#"no context "prod""#,
            ),
            (
                "user: me}",
                "user: you}",
                r#"user "you", who is not defined"#,
            ),
            (
                "cluster: lab,",
                "cluster: prod,",
                "cluster of context: prod",
            ),
        ] {
            let error = format!(
                "{:#}",
                load(&[PLAIN.replace(from, to).as_bytes()])
                    .await
                    .unwrap_err()
            );
            assert!(
                error.contains(cause) && !error.contains("hunter2"),
                "{to}: {error}"
            );
        }
        let error = load(&[b"\xFF\xFEa"]).await.unwrap_err();
        assert!(format!("{error:#}").contains("UTF-16 is cut short"));
    }
}
