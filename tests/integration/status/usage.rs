//! Filters, `--watch`, exit codes, permissions and the kubectl plugin.

use std::os::unix::fs::symlink;

use anyhow::Result;
use futures::future::try_join_all;
use serde_json::{Value, json};
use testbed::programs::KUBECTL;
use testbed::{Process, Sidecar, User};

use super::stage::{ours, reader_rules, rule, run, world};
use crate::world::{BINARY, World};

#[tokio::test]
async fn filters_narrow_the_rows_and_a_mistyped_name_is_an_error() -> Result<()> {
    let w = world().await?;
    for (claim, node) in [("a", "n1"), ("b", "n2")] {
        w.machine(node).await?;
        w.claim(claim, json!({})).await?;
        w.pod(claim, claim, node).await?;
        w.diagnosed(claim, "no-attacher").await?;
    }
    let driver = w.driver.name();
    let pods = async |flags: &[&str]| {
        let report = w
            .inspect(&[&["status", "-o", "json", "--driver", &driver], flags].concat())
            .await?
            .json();
        anyhow::Ok(
            report["waits"]
                .as_array()
                .unwrap()
                .iter()
                .map(|wait| wait["pod"].clone())
                .collect::<Vec<Value>>(),
        )
    };
    assert_eq!(pods(&[]).await?.len(), 2);
    assert_eq!(
        pods(&["-n", "default", "--node", &w.name("n2")]).await?,
        [w.name("b")]
    );
    assert_eq!(pods(&["-n", "kube-system"]).await?.len(), 0);

    w.inspect(&["status", "--driver", &driver, "--stuck-after", "1h"])
        .await?
        .shows(0, &["0 stuck, 2 waiting."]);
    w.inspect(&["status", "--driver", &driver, "--stuck-after", "0s"])
        .await?
        .shows(1, &["2 stuck, 0 waiting."]);
    w.inspect(&["status", "--driver", "typo"])
        .await?
        .shows(2, &["no driver typo"]);
    w.inspect(&["status", "--node", "typo"])
        .await?
        .shows(2, &["no node typo"]);
    w.inspect(&["status", "pod/typo"])
        .await?
        .shows(2, &["no pod typo in namespace default"]);
    w.inspect(&["status", "pod/../secrets"])
        .await?
        .shows(2, &["not a Kubernetes name"]);
    Ok(())
}

#[tokio::test]
async fn the_reader_role_is_enough_and_nothing_is_written() -> Result<()> {
    let w = world().await?;
    w.machine("n1").await?;
    w.claim("a", json!({})).await?;
    w.pod("web", "a", "n1").await?;
    w.diagnosed("web", "no-attacher").await?;
    let reader = w
        .cluster
        .account_with(&w.name("reader"), &reader_rules())
        .await?;

    let report = run(ours(
        reader,
        &["status", "-o", "json", "--driver", &w.driver.name()],
    ))
    .await?
    .json();
    assert_eq!(
        (&report["unread"], &report["waits"][0]["cause"]),
        (&json!([]), &json!("no-attacher"))
    );
    let requests = w
        .cluster
        .requests_mentioning(&format!("default:{}", w.name("reader")))?;
    assert!(requests.len() >= 8, "{requests:?}");
    assert!(
        requests
            .iter()
            .all(|request| request["verb"] == "get" || request["verb"] == "list"),
        "{requests:?}"
    );
    Ok(())
}

#[tokio::test]
async fn it_says_what_it_was_not_allowed_to_read() -> Result<()> {
    let w = world().await?;
    let only_attachments = [rule("storage.k8s.io", &["volumeattachments"], &["list"])];
    let narrow = w
        .cluster
        .account_with(&w.name("narrow"), &only_attachments)
        .await?;
    let ran = run(ours(narrow, &["status", "--driver", &w.driver.name()])).await?;
    ran.shows(
        3,
        &[
            "Nothing waits in what could be read",
            "not allowed to list pods",
            "not allowed to list leases",
        ],
    );
    let ran = run(ours(w.cluster.kubeconfig(User::Nobody), &["status"])).await?;
    ran.shows(2, &["not allowed to list volumeattachments"]);
    Ok(())
}

#[tokio::test]
async fn a_list_of_several_pages_is_read_to_its_end() -> Result<()> {
    let w = World::new().await?;
    let names: Vec<String> = (0..260).map(|i| format!("v{i}")).collect();
    try_join_all(names.iter().map(|name| w.va(name, name, "n1"))).await?;
    let ran = w.inspect(&["status", "--driver", &w.driver.name()]).await?;
    try_join_all(names.iter().map(|name| w.detach(name))).await?;
    ran.shows(1, &["260 stuck"]);
    Ok(())
}

#[tokio::test]
async fn watch_prints_each_change() -> Result<()> {
    let w = world().await?;
    w.machine("n1").await?;
    w.claim("a", json!({})).await?;
    w.pod("web", "a", "n1").await?;
    let mut command = ours(
        w.cluster.kubeconfig(User::Admin),
        &["status", "--watch", &format!("pod/{}", w.name("web"))],
    );
    let watch = Process::spawn(&mut command, &w.dir.join("watch.log"))?;
    watch.logged("no-attacher").await?;
    w.start(&[])?;
    watch.logged("waits for no attach").await?;
    watch.ensure_running()
}

#[tokio::test]
async fn it_runs_as_a_kubectl_plugin_and_never_as_the_sidecar() -> Result<()> {
    let w = world().await?;
    w.va("a", "absent", "n1").await?;
    symlink(BINARY, w.dir.join("kubectl-csi_attacher"))?;
    let plugin = Sidecar::new(KUBECTL.find()?)
        .env("PATH", w.dir.path())
        .env("HOME", w.dir.path())
        .env("KUBECONFIG", w.cluster.kubeconfig(User::Admin))
        .args(["csi-attacher"]);
    run(plugin
        .clone()
        .args(["status", "--driver", &w.driver.name()])
        .command())
    .await?
    .shows(1, &["volume-missing"]);
    run(plugin.command())
        .await?
        .shows(2, &["Usage:", "status", "check"]);
    Ok(())
}
