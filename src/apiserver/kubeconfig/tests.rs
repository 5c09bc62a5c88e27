use super::*;
use crate::apiserver::transport::{first_authorization, log_in};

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
fn load(contents: &[&[u8]]) -> Result<(String, String)> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("token"), "hunter2\r\n")?;
    let files: Vec<PathBuf> = (0..contents.len())
        .map(|i| folder.path().join(i.to_string()))
        .collect();
    for (file, content) in files.iter().zip(contents) {
        fs::write(file, content)?;
    }
    let mut config = super::load(&files, None)?;
    log_in(&mut config.auth_info)?;
    let header = first_authorization(&config.auth_info)?.context("no token")?;
    Ok((
        config.cluster_url.to_string(),
        header.to_str()?.replace("Bearer ", ""),
    ))
}

#[test]
fn the_forms_that_people_write_lead_to_the_same_server_and_token() {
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
        PLAIN.replace("token: hunter2", "token: old\n    tokenFile: token"),
        PLAIN.replace("token: hunter2", "token: hunter2\n    tokenFile: absent"),
        PLAIN.replace(
            "token: hunter2",
            "token: hunter2\n    exec: {command: 'false'}",
        ),
        PLAIN.replace(
            "token: hunter2",
            "token: hunter2\n    client-key-data: ''\n    client-certificate: ''",
        ),
    ];
    for form in forms.map(String::into_bytes).into_iter().chain([utf16]) {
        let loaded = load(&[&form]).unwrap();
        assert_eq!(
            loaded,
            ("https://127.0.0.1:6443/".into(), "hunter2".into()),
            "{}",
            form.escape_ascii()
        );
    }
}

#[test]
fn the_first_file_to_set_a_value_wins_and_an_empty_value_sets_nothing() {
    let first = b"current-context: ''\nusers: [{name: me, user: {token: first}}]";
    assert_eq!(load(&[b"", first, PLAIN.as_bytes()]).unwrap().1, "first");
}

#[test]
fn an_error_names_the_cause_and_never_the_token() {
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
            load(&[PLAIN.replace(from, to).as_bytes()]).unwrap_err()
        );
        assert!(
            error.contains(cause) && !error.contains("hunter2"),
            "{to}: {error}"
        );
    }
    let error = load(&[b"\xFF\xFEa"]).unwrap_err();
    assert!(format!("{error:#}").contains("UTF-16 is cut short"));
}

#[test]
fn a_token_that_cannot_be_a_header_is_refused_without_a_login_too() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, PLAIN.replace("hunter2", r#""a\nb""#)).unwrap();
    let config = super::load(&[file.path().into()], None).unwrap();
    let error = crate::apiserver::transport::connect(&config, None).unwrap_err();
    assert!(format!("{error:#}").contains("line break"), "{error:#}");
}

#[test]
fn a_server_without_tls_needs_no_user() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &file,
        PLAIN
            .replace("user: me}", "user: you}")
            .replace("https", "http"),
    )
    .unwrap();
    let config = super::load(&[file.path().into()], None).unwrap();
    assert_eq!(first_authorization(&config.auth_info).unwrap(), None);
}

#[test]
fn a_pods_account_needs_only_its_token() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("token"), "\u{feff}hunter2\n").unwrap();
    let config = of_account(folder.path(), "::1", "6443").unwrap();
    assert_eq!(config.cluster_url, "https://[::1]:6443/");
    let usual = of_account(folder.path(), "127.0.0.1", "443").unwrap();
    assert_eq!(usual.cluster_url.to_string(), "https://127.0.0.1/");
    assert_eq!(
        first_authorization(&config.auth_info).unwrap().unwrap(),
        "Bearer hunter2"
    );
}

#[test]
fn only_a_pod_passes_over_a_kubeconfig_and_only_if_it_selects_nothing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    assert!(selected_by(file.path(), true).unwrap().is_none());
    assert!(selected_by(file.path(), false).is_err());
    fs::write(&file, "current-context: absent").unwrap();
    assert!(selected_by(file.path(), true).is_err());
    fs::write(&file, PLAIN).unwrap();
    assert!(selected_by(file.path(), true).unwrap().is_some());
}
