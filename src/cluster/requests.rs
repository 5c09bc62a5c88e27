//! Each request about a VolumeAttachment or a PV. Every write is guarded by `uid`, and none
//! replaces a list or a map that others write to.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    api::Request,
    names::{ATTACHMENTS, NODE_ID_ANNOTATION, VOLUMES, escape},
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
    version: u64,
}

impl<'a> Target<'a> {
    pub fn attachment(name: &str, uid: &'a str, version: u64) -> Self {
        Self {
            path: format!("{ATTACHMENTS}/{}", escape(name)),
            uid,
            version,
        }
    }

    pub fn volume(name: &str, uid: &'a str) -> Self {
        Self {
            path: format!("{VOLUMES}/{}", escape(name)),
            uid,
            version: 0,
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
    pub fn claim(self, finalizer: &str, node_id: &str, record: &Record) -> Request {
        let annotations =
            json!({ NODE_ID_ANNOTATION: node_id, record::ANNOTATION: record.encode() });
        self.patch_record(json!({ "finalizers": [finalizer], "annotations": annotations }))
    }

    pub fn record(self, record: &Record) -> Request {
        self.patch_record(json!({ "annotations": { record::ANNOTATION: record.encode() } }))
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

    /// The version is a guard too: a record built on an old one could drop a node ID.
    fn patch_record(self, mut metadata: Value) -> Request {
        metadata["resourceVersion"] = self.version.to_string().into();
        self.patch_metadata(metadata)
    }

    fn patch_metadata(self, mut metadata: Value) -> Request {
        metadata["uid"] = self.uid.into();
        Request::strategic_patch(self.path, &json!({ "metadata": metadata }))
    }

    /// JSON Patch replaces a value whole, where a merge would keep an old key or `errorCode`.
    fn patch_status(self, operations: impl IntoIterator<Item = Value>) -> Request {
        let guarded = [test("/metadata/uid", self.uid.into())]
            .into_iter()
            .chain(operations);
        Request::json_patch(self.path + "/status", &guarded.collect())
    }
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
