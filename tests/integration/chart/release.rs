//! A release's life: install, work, upgrade, uninstall.

use std::process::Command;

use anyhow::Result;
use mock_driver::Status;
use serde_json::{Value, json};
use testbed::objects::{CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, CSI_DRIVERS, EVENTS};
use testbed::{Signal, User, free_port, until};

use super::helm::{Helm, chart, values};
use super::kubelet::{self, container, probed};
use crate::command::output_of;
use crate::world::{BINARY, World};

#[tokio::test]
async fn a_release_attaches_under_the_restricted_level_upgrades_and_leaves_nothing() -> Result<()> {
    let w = World::new().await?;
    let helm = Helm::restricted(w.cluster, &w.name("csi"), "ours").await?;
    let attacher = json!({"port": free_port()?, "args": ["--retry-interval-max=1s"]});
    let sidecars = json!([{"name": "provisioner", "image": "provisioner:1"}]);
    let mut values = values(
        &w.driver.name(),
        json!({"attacher": attacher, "sidecars": sidecars, "csiDriver": {"create": true}}),
    );
    helm.run("install", &chart(), &values)?;
    assert!(w.api.get(CSI_DRIVERS, &w.driver.name()).await?.is_some());

    let pod = helm.controller(&w.api).await?;
    let mut as_root = pod.clone();
    as_root["spec"]["securityContext"]["runAsUser"] = json!(0);
    let refusal = w
        .api
        .create(&helm.path("api/v1", "pods?dryRun=All"), &as_root)
        .await
        .unwrap_err();
    assert!(
        refusal.to_string().contains("violates PodSecurity"),
        "the level is not enforced: {refusal}"
    );

    let sidecar = w.spawn(kubelet::sidecar(w.cluster, &pod, w.dir.path()).await?)?;
    probed(&pod, "readinessProbe", 200).await?;
    probed(&pod, "livenessProbe", 200).await?;
    w.node("n1").await?;
    w.attach("a", "n1").await?;
    w.attached("a").await?;

    w.attach_with("b", "n1", w.secret("key", &[("k", "v")]).await?)
        .await?;
    let message = w.error("b", "attachError").await?;
    assert!(message.to_lowercase().contains("forbidden"), "{message}");
    values["rbac"] = json!({"secrets": true});
    let notes = helm.run("upgrade", &chart(), &values)?;
    w.attached("b").await?;

    let check = notes
        .lines()
        .find_map(|line| line.trim().strip_prefix("csi-attacher check "))
        .unwrap();
    output_of(
        Command::new(BINARY)
            .arg("check")
            .args(check.split(' '))
            .arg("--kubeconfig")
            .arg(w.cluster.kubeconfig(User::Admin)),
    )?;

    w.driver.refuse(Status::internal("stuck"));
    w.detach("a").await?;
    let events = format!(
        "{EVENTS}?fieldSelector=involvedObject.name={},reason=DetachFailed",
        w.name("a")
    );
    until("the failure is an Event", async || {
        Ok(!w.api.list(&events).await?.is_empty())
    })
    .await?;
    w.driver.clear_script();
    w.gone("a").await?;
    sidecar.signal(Signal::TERM)?;
    assert!(sidecar.exited().await?.success());

    // The sidecar outlives a refused watch, so only the audit log shows that its role for one Lease is enough.
    let account = format!("system:serviceaccount:{}:", helm.namespace);
    until("the Lease was watched and updated", async || {
        let mut requests = w.cluster.requests_mentioning(&account)?;
        requests.retain(|request| {
            request["objectRef"]["resource"] == "leases" && request["responseStatus"]["code"] == 200
        });
        Ok(["watch", "update"]
            .iter()
            .all(|verb| requests.iter().any(|request| request["verb"] == *verb)))
    })
    .await?;

    helm.uninstall()?;
    for collection in [
        helm.path("apis/apps/v1", "deployments"),
        helm.path("apis/policy/v1", "poddisruptionbudgets"),
        helm.path("apis/rbac.authorization.k8s.io/v1", "roles"),
        helm.path("api/v1", "serviceaccounts"),
        CLUSTER_ROLES.into(),
        CLUSTER_ROLE_BINDINGS.into(),
        CSI_DRIVERS.into(),
    ] {
        let objects = w.api.list(&collection).await?;
        let ours = |object: &Value| {
            object["metadata"]["annotations"]["meta.helm.sh/release-namespace"] == *helm.namespace
        };
        assert!(
            !objects.iter().any(ours),
            "something is left in {collection}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn without_its_driver_the_pod_is_alive_and_not_ready() -> Result<()> {
    let w = World::new().await?;
    let helm = Helm::restricted(w.cluster, &w.name("csi"), "ours").await?;
    helm.run(
        "install",
        &chart(),
        &values(
            &w.driver.name(),
            json!({"attacher": {"port": free_port()?}}),
        ),
    )?;
    let pod = helm.controller(&w.api).await?;
    w.spawn(kubelet::sidecar(w.cluster, &pod, &w.dir.join("empty")).await?)?;
    probed(&pod, "livenessProbe", 200).await?;
    probed(&pod, "readinessProbe", 503).await
}

#[tokio::test]
async fn the_account_gets_nothing_that_is_switched_off_and_the_reader_can_run_status() -> Result<()>
{
    let w = World::new().await?;
    // Every object must be valid for the longest name that Helm allows, with a dot and a leading digit.
    let release = format!("1.{}", "x".repeat(51));
    let helm = Helm::restricted(w.cluster, &w.name("csi"), &release).await?;
    helm.run(
        "install",
        &chart(),
        &values(
            &w.driver.name(),
            json!({"rbac": {"events": false}, "csiDriver": {"create": true}}),
        ),
    )?;

    let user = format!(
        "system:serviceaccount:{}:{release}-attacher",
        helm.namespace
    );
    let may = async |verb: &str, group: &str, resource: &str, name: &str| -> Result<bool> {
        let attributes = json!({"verb": verb, "group": group, "resource": resource, "name": name, "namespace": helm.namespace});
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        let reply = w
            .api
            .create(
                "/apis/authorization.k8s.io/v1/subjectaccessreviews",
                &review,
            )
            .await?;
        Ok(reply["status"]["allowed"] == true)
    };
    until("the role is in force", async || {
        may("patch", "", "persistentvolumes", "a").await
    })
    .await?;
    for (verb, group, resource) in [
        ("get", "", "secrets"),
        ("create", "", "events"),
        ("get", "", "nodes"),
        ("delete", "", "persistentvolumes"),
        ("delete", "storage.k8s.io", "volumeattachments"),
        ("update", "coordination.k8s.io", "leases"),
    ] {
        assert!(
            !may(verb, group, resource, "other").await?,
            "it may {verb} {resource}"
        );
    }

    let reader = w
        .api
        .get(
            CLUSTER_ROLES,
            &format!("csi-attacher:{}:{release}:reader", helm.namespace),
        )
        .await?
        .unwrap();
    let rules = reader["rules"].as_array().unwrap();
    assert!(
        rules
            .iter()
            .flat_map(|rule| rule["verbs"].as_array().unwrap())
            .all(|verb| verb == "get" || verb == "list" || verb == "watch"),
        "{rules:?}"
    );
    let as_reader = w.cluster.account_with(&w.name("reader"), rules).await?;
    let claim = json!({"namespace": helm.namespace, "name": "a"});
    w.attach_with("a", "n1", json!({"spec": {"claimRef": claim}}))
        .await?;
    let mut status = Command::new(BINARY);
    let status = status
        .args([
            "status",
            "-n",
            &helm.namespace,
            "--driver",
            &w.driver.name(),
            "--kubeconfig",
        ])
        .arg(as_reader)
        .output()?;
    let account = format!("system:serviceaccount:default:{}", w.name("reader"));
    let mut requests = Vec::new();
    until(
        &format!("status reads each granted resource: {status:?}"),
        async || {
            requests = w.cluster.requests_mentioning(&account)?;
            let mut granted = rules
                .iter()
                .flat_map(|rule| rule["resources"].as_array().unwrap());
            Ok(granted.all(|resource| {
                requests
                    .iter()
                    .any(|request| request["objectRef"]["resource"] == *resource)
            }))
        },
    )
    .await?;
    requests.retain(|request| request["responseStatus"]["code"] == 403);
    assert!(requests.is_empty(), "status was refused {requests:#?}");
    Ok(())
}

#[tokio::test]
async fn text_in_values_reaches_the_pod_unchanged() -> Result<()> {
    let text = "{{ fail \"evaluated\" }}: 'a' #b \\n\n---\nkind: Secret\n\t%s é ";
    let w = World::new().await?;
    let helm = Helm::restricted(w.cluster, &w.name("csi"), "ours").await?;
    let flag = format!("--default-fstype={text}");
    let env = json!([{"name": "CSI_ENDPOINT", "value": text}, {"name": "B", "value": "no"}]);
    let args = json!([text, "true", "010", ""]);
    let config = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "extra"}, "data": {"a": text}});
    let given = json!({
        "attacher": {"args": [flag], "env": env},
        "driver": {"args": args, "env": env},
        "sidecars": [{"name": "other", "image": "other:1", "args": args}],
        "pod": {"annotations": {"a": text}, "labels": {"b": "1e3"}, "nodeSelector": {"c": "true"}},
        "extraObjects": [config],
    });
    helm.run("install", &chart(), &values(&w.driver.name(), given))?;

    let pod = helm.controller(&w.api).await?;
    assert_eq!(container(&pod, "csi-attacher")["args"][3], flag);
    assert_eq!(container(&pod, "csi-attacher")["env"], env);
    assert_eq!(container(&pod, "driver")["args"], args);
    assert_eq!(container(&pod, "driver")["env"], env);
    assert_eq!(container(&pod, "other")["args"], args);
    assert_eq!(pod["metadata"]["annotations"]["a"], text);
    assert_eq!(pod["metadata"]["labels"]["b"], "1e3");
    assert_eq!(pod["spec"]["nodeSelector"]["c"], "true");
    assert_eq!(
        w.api
            .get(&helm.path("api/v1", "configmaps"), "extra")
            .await?
            .unwrap()["data"]["a"],
        text
    );
    Ok(())
}
