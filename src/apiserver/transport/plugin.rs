//! Runs a kubeconfig's exec plugin. What it prints is a secret, so no error quotes it.

use std::{
    io::{self, IsTerminal},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;

/// Who would see the plugin's stderr.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    /// They may have to answer a prompt.
    Person,
    /// It must hold no secret, and its pipe may be blocked.
    Log,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

/// Takes the user's plugin. As in client-go, any other credential overrides it.
pub(super) fn take(user: &mut AuthInfo) -> Option<ExecConfig> {
    let overridden = user.token.is_some()
        || user.token_file.is_some()
        || user.username.is_some()
        || user.client_certificate.is_some()
        || user.client_certificate_data.is_some();
    user.exec.take().filter(|_| !overridden)
}

/// Blocks until the plugin ends. Puts its token and certificate in `user`, and says when they expire.
pub(super) fn run(exec: &ExecConfig, audience: Audience, user: &mut AuthInfo) -> Result<Timestamp> {
    let program = exec.command.as_deref().unwrap_or_default();
    let status = output(program, exec, audience)
        .and_then(|output| parse(&output))
        .with_context(|| format!("exec plugin {program}"))?;
    let encode = |pem: String| BASE64_STANDARD.encode(pem);
    user.token = status.token.map(Into::into);
    user.client_certificate_data = status.client_certificate_data.map(encode);
    user.client_key_data = status.client_key_data.map(encode).map(Into::into);
    Ok(status.expiration_timestamp.unwrap_or(Timestamp::MAX))
}

fn output(program: &str, exec: &ExecConfig, audience: Audience) -> Result<Vec<u8>> {
    let attended = audience == Audience::Person;
    let interactive = attended
        && exec.interactive_mode != Some(ExecInteractiveMode::Never)
        && io::stdin().is_terminal();
    let spec = json!({"interactive": interactive, "cluster": exec.cluster});
    let info = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
    let variables = exec.env.iter().flatten();
    let ours_if = |shared: bool| match shared {
        true => Stdio::inherit(),
        false => Stdio::null(),
    };
    let output = Command::new(program)
        .args(exec.args.iter().flatten())
        .envs(variables.filter_map(|entry| Some((entry.get("name")?, entry.get("value")?))))
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(ours_if(interactive))
        .stderr(ours_if(attended))
        .output()
        .map_err(|error| {
            let hint = exec.install_hint.as_deref().unwrap_or_default();
            let hint: Vec<&str> = hint.split_whitespace().collect();
            anyhow!("cannot be run: {error}. {}", hint.join(" "))
        })?;
    let advice = match audience {
        Audience::Person => "",
        Audience::Log => "; csi-attacher check shows its messages",
    };
    ensure!(
        output.status.success(),
        "failed with {}{advice}",
        output.status
    );
    Ok(output.stdout)
}

fn parse(output: &[u8]) -> Result<Status> {
    let credential = serde_json::from_slice(output).ok();
    let ExecCredential { mut status } = credential
        .or_else(|| serde_saphyr::from_slice(output).ok())
        .context("did not print an ExecCredential in JSON or YAML")?;
    let certificate = &mut status.client_certificate_data;
    let (token, key) = (&mut status.token, &mut status.client_key_data);
    for field in [&mut *token, certificate, key] {
        field.take_if(|text| text.is_empty());
    }
    ensure!(
        certificate.is_some() == key.is_some(),
        "gave only one of a certificate and its key"
    );
    ensure!(
        token.is_some() || key.is_some(),
        "gave neither a token nor a certificate"
    );
    Ok(status)
}
