//! Checks the driver's requests and the fake's replies against Compute's discovery document.
//!
//! It gives paths, parameters, fields, types and enums. It does not give error codes or timing.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use fake_clouds::compute::{Compute, Exchange};
use serde_json::Value;

use crate::clouds::Cloud;
use crate::gce::regional;

#[tokio::test]
#[ignore = "needs COMPUTE_DISCOVERY"]
async fn all_traffic_matches_the_published_reference() -> Result<()> {
    let path = std::env::var("COMPUTE_DISCOVERY")
        .context("COMPUTE_DISCOVERY must name compute.v1.json")?;
    let reference: Value = serde_json::from_slice(&std::fs::read(path)?)?;

    let compute = Compute::start().await?;
    let (driver, node) = (
        compute.driver(&[])?.start().await?,
        compute.new_instance("a", "one"),
    );
    let disks = [
        driver.create("a").await?,
        driver.create("b").await?,
        driver.create_as(regional(&driver, "c")).await?.volume_id,
    ];
    compute
        .cloud()
        .failures
        .push_back((400, "LIMIT_EXCEEDED", "full".into()));
    ensure!(driver.attach(&disks[0], &node).await.is_err());
    for disk in &disks {
        driver.attach(disk, &node).await?;
        driver.list(0).await?;
        driver.detach(disk, &node).await?;
        driver.detach(disk, &node).await?;
    }
    for disk in &disks {
        driver.delete(disk).await?;
    }
    compute.cloud().unreachable = true;
    ensure!(driver.list(0).await.is_err());

    let methods = compute
        .cloud()
        .traffic
        .iter()
        .map(|exchange| check_exchange(&reference, exchange))
        .collect::<Result<BTreeSet<_>>>()?;
    assert_eq!(methods.len(), 13, "{methods:?}");
    Ok(())
}

/// Returns the method's ID.
fn check_exchange(reference: &Value, exchange: &Exchange) -> Result<String> {
    let values = |object: &Value| {
        object
            .as_object()
            .into_iter()
            .flatten()
            .map(|(_, value)| value.clone())
            .collect::<Vec<_>>()
    };
    let fits = |method: &Value| {
        let template: Vec<_> = method["path"]
            .as_str()
            .unwrap_or_default()
            .split('/')
            .collect();
        let path: Vec<_> = exchange.path.split('/').collect();
        method["httpMethod"] == exchange.method.as_str()
            && template.len() == path.len()
            && template
                .iter()
                .zip(path)
                .all(|(want, have)| want.starts_with('{') || *want == have)
    };
    let resources = [
        "disks",
        "regionDisks",
        "instances",
        "zoneOperations",
        "regionOperations",
    ];
    let method = resources
        .iter()
        .flat_map(|name| values(&reference["resources"][name]["methods"]))
        .find(fits);
    let method =
        method.with_context(|| format!("no method is {} {}", exchange.method, exchange.path))?;
    for name in exchange.query.keys() {
        ensure!(
            method["parameters"][name]["location"] == "query",
            "{} has no parameter {name}",
            method["id"]
        );
    }
    for (name, parameter) in method["parameters"].as_object().into_iter().flatten() {
        let is_needed = parameter["location"] == "query" && parameter["required"] == true;
        ensure!(
            !is_needed || exchange.query.contains_key(name),
            "{} needs {name}",
            method["id"]
        );
    }
    ensure!(
        exchange.body.is_null() == method["request"].is_null(),
        "{}: wrong body",
        method["id"]
    );
    if !exchange.body.is_null() {
        check_value(reference, &method["request"], &exchange.body)?;
    }
    if let Some(reply) = &exchange.reply {
        check_value(reference, &method["response"], reply)?;
    }
    Ok(method["id"].to_string())
}

fn check_value(reference: &Value, schema: &Value, value: &Value) -> Result<()> {
    let schema = schema["$ref"]
        .as_str()
        .map_or(schema, |name| &reference["schemas"][name]);
    match (schema["type"].as_str().context("no such field")?, value) {
        ("object", Value::Object(fields)) => fields.iter().try_for_each(|(name, field)| {
            let schema = schema["properties"]
                .get(name)
                .unwrap_or(&schema["additionalProperties"]);
            check_value(reference, schema, field).with_context(|| name.clone())
        }),
        ("array", Value::Array(items)) => items
            .iter()
            .try_for_each(|item| check_value(reference, &schema["items"], item)),
        ("string", Value::String(_))
            if schema["enum"]
                .as_array()
                .is_none_or(|known| known.contains(value)) =>
        {
            Ok(())
        }
        ("integer", Value::Number(_)) | ("boolean", Value::Bool(_)) => Ok(()),
        (kind, _) => bail!("{value} is no valid {kind}"),
    }
}
