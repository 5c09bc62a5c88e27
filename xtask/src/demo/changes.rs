//! Shows each change to a VolumeAttachment as a line.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;
use serde_json::Value;
use testbed::{Watch, objects};

pub struct Changes {
    watch: Watch,
    began: Instant,
    attachments: BTreeMap<String, Value>,
}

impl Changes {
    pub fn new(watch: Watch) -> Self {
        Self {
            watch,
            began: Instant::now(),
            attachments: BTreeMap::new(),
        }
    }

    pub fn resume(&mut self, watch: Watch) {
        self.watch = watch;
    }

    pub fn exists(&self, name: &str) -> bool {
        self.attachments.contains_key(name)
    }

    pub fn is_attached(&self, name: &str) -> bool {
        self.attachments
            .get(name)
            .is_some_and(|va| va["status"]["attached"] == true)
    }

    /// `field` is `attachError` or `detachError`.
    pub fn has_error(&self, name: &str, field: &str) -> bool {
        self.attachments
            .get(name)
            .is_some_and(|va| va["status"][field].is_object())
    }

    pub async fn show_next(&mut self) -> Result<()> {
        let mut event = self.watch.next().await?;
        let new = event["object"].take();
        let name = objects::name(&new).to_owned();
        let old = self.attachments.remove(&name).unwrap_or_default();
        let mut lines = describe(&old, &new);
        if event["type"] == "DELETED" {
            lines.push("gone".into());
        } else {
            self.attachments.insert(name.clone(), new);
        }
        for line in lines {
            println!(
                "  {:5.2}s  {name:<8} {line}",
                self.began.elapsed().as_secs_f32()
            );
        }
        Ok(())
    }
}

fn describe(old: &Value, new: &Value) -> Vec<String> {
    let changed = |pointer: &str| {
        new.pointer(pointer)
            .filter(|&now| old.pointer(pointer) != Some(now))
    };
    let mut lines = Vec::new();
    if let Some(node) = changed("/spec/nodeName") {
        lines.push(format!("wanted on {node}"));
    }
    if let Some(finalizers) = changed("/metadata/finalizers") {
        lines.push(format!("held by {finalizers}"));
    }
    if changed("/metadata/deletionTimestamp").is_some() {
        lines.push("no longer wanted".into());
    }
    for field in ["attachError", "detachError"] {
        if let Some(error) = changed(&format!("/status/{field}")) {
            lines.push(format!("{field}: {}", error["message"]));
        }
    }
    if changed("/status/attached").is_some_and(|attached| attached == true) {
        lines.push(format!("attached: {}", new["status"]["attachmentMetadata"]));
    }
    lines
}
