//! The ServiceMonitor and the alert rules.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use testbed::programs::PROMTOOL;
use testbed::{Scratch, free_port, http_get};

use super::helm::{Helm, chart, of_kind, values};
use super::kubelet::container;
use crate::command::output_of;
use crate::world::World;

fn monitored(helm: &Helm) -> Result<Vec<Value>> {
    let monitoring = json!({"serviceMonitor": true, "prometheusRule": true, "labels": {"release": "prometheus"}});
    helm.render(
        &chart(),
        &values("a.example.com", json!({"monitoring": monitoring})),
    )
}

#[test]
fn the_alerts_pass_their_unit_tests() -> Result<()> {
    let dir = Scratch::new()?;
    let objects = monitored(&Helm::offline()?)?;
    fs::write(
        dir.join("rules.yaml"),
        of_kind(&objects, "PrometheusRule").unwrap()["spec"].to_string(),
    )?;
    fs::write(dir.join("alerts.yaml"), include_str!("alerts.yaml"))?;
    for args in [
        ["check", "rules", "rules.yaml"],
        ["test", "rules", "alerts.yaml"],
    ] {
        output_of(
            Command::new(PROMTOOL.find()?)
                .args(args)
                .current_dir(dir.path()),
        )?;
    }
    Ok(())
}

#[test]
fn the_alerts_are_those_of_the_plain_file() -> Result<()> {
    let objects = monitored(&Helm::offline()?)?;
    let outline = |spec: &Value| {
        let alerts = spec["groups"][0]["rules"].as_array().unwrap().iter();
        Vec::from_iter(alerts.map(|it| {
            json!([
                it["alert"],
                it["for"],
                it["labels"]["severity"],
                it["annotations"]["runbook_url"]
            ])
        }))
    };
    let plain = serde_saphyr::from_str(crate::monitoring::ALERTS)?;
    assert_eq!(
        outline(&of_kind(&objects, "PrometheusRule").unwrap()["spec"]),
        outline(&plain)
    );
    Ok(())
}

#[tokio::test]
async fn the_monitor_leads_to_every_metric_that_the_alerts_use() -> Result<()> {
    let w = World::new().await?;
    let helm = Helm::on(w.cluster, "default", &format!("1.{}", "x".repeat(51)))?;
    let objects = monitored(&helm)?;
    let [monitor, service, rule, deployment] =
        ["ServiceMonitor", "Service", "PrometheusRule", "Deployment"]
            .map(|kind| of_kind(&objects, kind).unwrap());
    w.api
        .create(&helm.path("api/v1", "services?dryRun=All"), service)
        .await?;
    let pod = &deployment["spec"]["template"];
    let endpoint = &monitor["spec"]["endpoints"][0];
    for (key, value) in monitor["spec"]["selector"]["matchLabels"]
        .as_object()
        .unwrap()
    {
        assert_eq!(&service["metadata"]["labels"][key], value);
    }
    assert_eq!(service["spec"]["selector"], pod["metadata"]["labels"]);
    assert_eq!(endpoint["port"], service["spec"]["ports"][0]["name"]);
    assert_eq!(
        service["spec"]["ports"][0]["targetPort"],
        container(pod, "csi-attacher")["ports"][0]["name"]
    );
    for object in [monitor, rule] {
        assert_eq!(object["metadata"]["labels"]["release"], "prometheus");
    }

    let port = free_port()?;
    w.start(&[&format!("--http-endpoint=127.0.0.1:{port}")])?;
    w.warm().await?;
    let (_, metrics) = http_get(port, endpoint["path"].as_str().unwrap()).await?;
    for alert in rule["spec"]["groups"][0]["rules"].as_array().unwrap() {
        let expression = alert["expr"].as_str().unwrap();
        // The Prometheus Operator names the job after the Service.
        assert!(
            expression.contains(&format!("job={}", service["metadata"]["name"])),
            "{expression}"
        );
        let metric = expression
            .split(['(', '{'])
            .find(|word| word.starts_with("csi_attacher_"))
            .unwrap();
        assert!(
            metrics.contains(&format!("# TYPE {metric} ")),
            "the sidecar has no {metric}"
        );
    }
    Ok(())
}
