//! Each request about a VolumeAttachment or a PV. Every write is guarded by `uid`, and none
//! replaces a list or a map that others write to.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    api::Request,
    names::{ATTACHMENTS, NODE_ID_ANNOTATION, VOLUMES, escape},
    objects::{Attachment, PersistentVolume},
    record::{self, Record},
};
use crate::Direction;

/// The API server's limit on an error's message, in bytes.
pub(crate) const MAX_MESSAGE: usize = 1024;
/// The API server's limit on `attachmentMetadata`, keys and values together.
pub(crate) const MAX_PUBLISH_CONTEXT: usize = 256 << 10;

/// One object, as the cache knows it.
pub(crate) struct Target<'a> {
    path: String,
    uid: &'a str,
    mount_options: &'a [Box<str>],
}

pub(crate) fn get_volume(name: &str) -> Request {
    Request::get(format!("{VOLUMES}/{}", escape(name)))
}

impl<'a> Target<'a> {
    pub fn attachment(name: &str, attachment: &'a Attachment) -> Self {
        Self {
            path: format!("{ATTACHMENTS}/{}", escape(name)),
            uid: &attachment.uid,
            mount_options: attachment.mount_options(),
        }
    }

    pub fn volume(name: &str, uid: &'a str, volume: &'a PersistentVolume) -> Self {
        Self {
            path: format!("{VOLUMES}/{}", escape(name)),
            uid,
            mount_options: volume.mount_options(),
        }
    }

    pub fn get(self) -> Request {
        Request::get(self.path)
    }

    pub fn add_finalizer(self, finalizer: &str) -> Request {
        self.patch_metadata(json!({ "finalizers": [finalizer] }))
    }

    pub fn remove_finalizer(self, finalizer: &str) -> Request {
        self.patch_metadata(json!({ "$deleteFromPrimitiveList/finalizers": [finalizer] }))
    }

    /// Adds the finalizer together with all that a detach needs.
    pub fn claim(
        self,
        old: &Attachment,
        finalizer: &str,
        node_id: &str,
        record: &Record,
    ) -> Request {
        let mut operations = vec![test("/metadata/deletionTimestamp", Value::Null)];
        if !old.has_any_finalizer {
            operations.push(test("/metadata/finalizers", Value::Null));
            operations.push(add("/metadata/finalizers", json!([finalizer])));
        } else if !old.has_finalizer {
            operations.push(add("/metadata/finalizers/-", finalizer.into()));
        }
        operations.extend(annotate(old, Some(node_id), record));
        self.json_patch("", operations)
    }

    /// A node ID that was copied from another object goes, or the new record would vouch for it.
    pub fn record(self, old: &Attachment, record: &Record) -> Request {
        self.json_patch("", annotate(old, old.node_id.as_deref(), record))
    }

    /// Refused once the object is terminating, so that a write that lands late cannot follow a detach.
    pub fn mark_attached(self, context: &BTreeMap<String, String>) -> Request {
        let status = json!({ "attached": true, "attachmentMetadata": context });
        self.patch_status([
            test("/metadata/deletionTimestamp", Value::Null),
            add("/status", status),
        ])
    }

    pub fn mark_detached(self) -> Request {
        self.patch_status([add("/status", json!({ "attached": false }))])
    }

    /// `attached` is tested, so that an error that lands late cannot follow a success.
    pub fn report(
        self,
        direction: Direction,
        attached: bool,
        message: &str,
        code: Option<i32>,
    ) -> Request {
        let mut error = json!({ "time": now(), "message": message });
        if let Some(code) = code {
            error["errorCode"] = code.into();
        }
        let field = match direction {
            Direction::Attach => "/status/attachError",
            Direction::Detach => "/status/detachError",
        };
        self.patch_status([test("/status/attached", attached.into()), add(field, error)])
    }

    fn patch_metadata(self, mut metadata: Value) -> Request {
        metadata["uid"] = self.uid.into();
        Request::strategic_patch(self.path, &json!({ "metadata": metadata }))
            .hiding(self.mount_options)
    }

    /// JSON Patch replaces a value whole, where a merge would keep an old key or `errorCode`.
    fn patch_status(self, operations: impl IntoIterator<Item = Value>) -> Request {
        self.json_patch("/status", operations)
    }

    fn json_patch(self, subresource: &str, operations: impl IntoIterator<Item = Value>) -> Request {
        let guarded = [test("/metadata/uid", self.uid.into())]
            .into_iter()
            .chain(operations);
        Request::json_patch(self.path + subresource, &guarded.collect()).hiding(self.mount_options)
    }
}

/// Replaces our two annotations. Their old text is tested, since a record built on an old one could
/// drop a node ID. Nothing else is, so that the writes of others cannot get in the way.
fn annotate(old: &Attachment, node_id: Option<&str>, record: &Record) -> Vec<Value> {
    const MAP: &str = "/metadata/annotations";
    let mut operations = Vec::new();
    if !old.has_any_annotation {
        operations.extend([test(MAP, Value::Null), add(MAP, json!({}))]);
    }
    let (old, record) = (old.annotations(), record.encode());
    for (key, old, new) in [
        (NODE_ID_ANNOTATION, old.node_id, node_id),
        (record::ANNOTATION, old.record, Some(&record)),
    ] {
        let path = format!("{MAP}/{}", key.replace('/', "~1"));
        operations.push(test(&path, old.as_deref().into()));
        match (old, new) {
            (_, Some(text)) => operations.push(add(&path, text.into())),
            (Some(_), None) => operations.push(json!({ "op": "remove", "path": path })),
            (None, None) => {}
        }
    }
    operations
}

fn test(path: &str, value: Value) -> Value {
    json!({ "op": "test", "path": path, "value": value })
}

fn add(path: &str, value: Value) -> Value {
    json!({ "op": "add", "path": path, "value": value })
}

/// The time as the API server keeps it: whole seconds, UTC.
pub(crate) fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
