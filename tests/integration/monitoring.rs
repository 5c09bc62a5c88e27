//! The files in `monitoring/`, run by promtool on the series that the binary serves.

use std::fs;
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use testbed::programs::PROMTOOL;

use crate::command::output_of;
use crate::world::{Http, World};

pub const ALERTS: &str = include_str!("../../monitoring/alerts.yaml");
const DASHBOARD: &str = include_str!("../../monitoring/dashboard.json");

/// The texts under this key, at any depth.
fn texts<'a>(value: &'a Value, key: &str) -> Vec<&'a str> {
    let children: Vec<&Value> = match value {
        Value::Object(fields) => fields.values().collect(),
        Value::Array(items) => items.iter().collect(),
        _ => return Vec::new(),
    };
    let below = children.into_iter().flat_map(|child| texts(child, key));
    value[key].as_str().into_iter().chain(below).collect()
}

fn both_files() -> Result<Value> {
    Ok(json!([
        serde_saphyr::from_str::<Value>(ALERTS)?,
        serde_json::from_str::<Value>(DASHBOARD)?
    ]))
}

#[tokio::test]
async fn each_query_finds_the_binarys_series_and_a_healthy_one_raises_no_alert() -> Result<()> {
    let (w, http) = (World::new().await?, Http::new()?);
    w.start(&[&http.flag()])?;
    w.warm().await?;
    http.shows("csi_attacher_leader", &[], 1.0).await?;
    http.shows("csi_attacher_backlog", &[], 0.0).await?;
    let (_, page) = http.get("/metrics").await?;
    let samples = page.lines().filter(|line| line.starts_with("csi_"));
    let samples = Vec::from_iter(samples.filter_map(|line| line.rsplit_once(' ')));
    let series = |job: &str, values: &dyn Fn(&str) -> String| {
        Vec::from_iter(samples.iter().map(|(series, value)| {
            let (name, labels) = series.split_once('{').unwrap_or((series, "}"));
            json!({"series": format!("{name}{{job=\"{job}\",{labels}"), "values": values(value)})
        }))
    };

    let files = both_files()?;
    let mut queries = Vec::new();
    for query in texts(&files, "expr") {
        for word in query
            .split(['(', ')', '{', '['])
            .filter(|word| word.starts_with("csi_"))
        {
            let is_served = |(series, _): &(&str, _)| series.split('{').next() == Some(word);
            assert!(samples.iter().any(is_served), "the binary has no {word}");
        }
        let query = query
            .replace("$job", ".+")
            .replace("$__rate_interval", "5m");
        let one = json!([{"labels": "{}", "value": 1}]);
        queries.push(json!({"expr": format!("count({query}) > bool 0"), "eval_time": "9m", "exp_samples": one}));
    }
    assert!(queries.len() > 20);
    // Between them, these three meet each query's condition.
    let varied = [("zero", "0x9"), ("one", "1x9"), ("rising", "0+100x9")];
    let varied = varied
        .map(|(job, values)| series(job, &|_| values.into()))
        .concat();
    let silence = json!([{"expr": "ALERTS", "eval_time": "9m", "exp_samples": []}]);
    let tests = json!({"rule_files": ["alerts.yaml"], "tests": [
        {"interval": "1m", "input_series": varied, "promql_expr_test": queries},
        {"interval": "1m", "input_series": series("real", &|value| format!("{value}x9")), "promql_expr_test": silence},
    ]});
    fs::write(w.dir.join("alerts.yaml"), ALERTS)?;
    fs::write(w.dir.join("tests.yaml"), tests.to_string())?;
    for args in [
        ["check", "rules", "alerts.yaml"],
        ["test", "rules", "tests.yaml"],
    ] {
        output_of(
            Command::new(PROMTOOL.find()?)
                .args(args)
                .current_dir(w.dir.path()),
        )?;
    }
    Ok(())
}

#[test]
fn each_alert_and_each_panel_links_to_a_heading_of_the_runbook() -> Result<()> {
    let headings = include_str!("../../docs/operating.md")
        .lines()
        .filter(|line| line.starts_with('#'));
    let anchor = |line: &str| {
        line.trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace('`', "")
            .replace(' ', "-")
    };
    let anchors = Vec::from_iter(headings.map(anchor));
    let files = both_files()?;
    for item in [&files[0]["groups"][0]["rules"], &files[1]["panels"]]
        .into_iter()
        .flat_map(|it| it.as_array().unwrap())
    {
        let link = [texts(item, "runbook_url"), texts(item, "url")].concat()[0];
        assert!(
            anchors.iter().any(|it| link.ends_with(&format!("#{it}"))),
            "{link}"
        );
    }
    Ok(())
}
