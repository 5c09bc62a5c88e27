//! Turns a kubeconfig's user into a plain token or certificate.
//!
//! Left to itself, kube runs an exec plugin twice, shows what it printed when it fails, and
//! panics on a token that cannot be a header.

use std::fs;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::ByteString;
use kube::config::{AuthInfo, ExecConfig, ExecInteractiveMode};
use serde_json::{Value, json};

/// For a command that ends soon: the result is never refreshed.
pub(crate) fn log_in(user: &mut AuthInfo) -> Result<()> {
    let (exec, provider, file) = (
        user.exec.take(),
        user.auth_provider.take(),
        user.token_file.take(),
    );
    let token = match (token_of(user)?, file, provider, exec) {
        (Some(token), ..) => Some(token),
        (_, Some(file), ..) => {
            Some(fs::read_to_string(&file).with_context(|| format!("tokenFile {file}"))?)
        }
        (_, _, Some(mut provider), _) => match provider.config.remove("id-token") {
            Some(token) => Some(token),
            None => bail!(
                "auth-provider {} has no id-token: run kubectl once, or move to an exec plugin",
                provider.name
            ),
        },
        (.., Some(exec)) => {
            let program = exec.command.as_deref().unwrap_or_default();
            let status = run(program, &exec).with_context(|| format!("exec plugin {program}"))?;
            if let [Some(certificate), Some(key)] =
                ["clientCertificateData", "clientKeyData"].map(|field| base64(&status[field]))
            {
                (user.client_certificate_data, user.client_key_data) =
                    (Some(certificate), Some(key.into()));
            }
            status["token"].as_str().map(str::to_owned)
        }
        _ => None,
    };
    user.token = token.map(Into::into);
    tidy_token(user)
}

fn token_of(user: &AuthInfo) -> Result<Option<String>> {
    Ok(serde_json::to_value(user)?["token"]
        .as_str()
        .map(str::to_owned))
}

pub(super) fn tidy_token(user: &mut AuthInfo) -> Result<()> {
    if let Some(token) = token_of(user)?.as_deref().map(str::trim) {
        ensure!(
            token.bytes().all(|byte| matches!(byte, b' '..=b'~')),
            "the token has a line break, or a character that is not ASCII"
        );
        user.token = Some(token.into());
    }
    Ok(())
}

/// The `status` of the ExecCredential that the plugin prints. Its stderr is the user's.
fn run(program: &str, exec: &ExecConfig) -> Result<Value> {
    let interactive =
        exec.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    let spec = json!({"interactive": interactive, "cluster": exec.cluster});
    let info = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
    let output = Command::new(program)
        .args(exec.args.iter().flatten())
        .envs(
            exec.env
                .iter()
                .flatten()
                .filter_map(|entry| Some((entry.get("name")?, entry.get("value")?))),
        )
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(if interactive {
            Stdio::inherit()
        } else {
            Stdio::null()
        })
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| {
            let hint: Vec<&str> = exec
                .install_hint
                .iter()
                .flat_map(|hint| hint.split_whitespace())
                .collect();
            anyhow!("cannot be run: {error}. {}", hint.join(" "))
        })?;
    ensure!(output.status.success(), "failed with {}", output.status);
    let credential: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    let status = &credential["status"];
    ensure!(
        status["token"].is_string() || status["clientKeyData"].is_string(),
        "did not print an ExecCredential in JSON"
    );
    Ok(status.clone())
}

fn base64(pem: &Value) -> Option<String> {
    let encoded = serde_json::to_value(ByteString(pem.as_str()?.into())).ok()?;
    encoded.as_str().map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The user after a login through this shell script.
    fn through(script: &str) -> Result<Value> {
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script],
            "env": [{"name": "PROFILE", "value": "lab"}],
        });
        let mut user: AuthInfo = serde_json::from_value(json!({"exec": exec}))?;
        log_in(&mut user)?;
        Ok(serde_json::to_value(user)?)
    }

    #[test]
    fn a_plugin_gets_its_environment_and_is_not_left_for_kube_to_run_again() {
        let script = r#"case $KUBERNETES_EXEC_INFO in *k8s.io/v1*) printf '{"status":{"token":"%s\\n"}}' "$PROFILE";; esac"#;
        assert_eq!(through(script).unwrap(), json!({"token": "lab"}));
    }

    #[test]
    fn a_plugin_may_give_a_certificate() {
        let user =
            through(r#"echo '{"status":{"clientCertificateData":"cert","clientKeyData":"key"}}'"#)
                .unwrap();
        assert_eq!(
            user,
            json!({"client-certificate-data": "Y2VydA==", "client-key-data": "a2V5"})
        );
    }

    #[test]
    fn a_token_that_cannot_be_a_header_is_refused() {
        assert!(
            through(r#"echo '{"status":{"token":"é"}}'"#)
                .unwrap_err()
                .to_string()
                .contains("not ASCII")
        );
    }
}
