//! The controller's requests in HTTP. Every write is guarded by `uid`, tests only what it depends
//! on, and replaces no list or map that others write to.

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{
    client::{Api, HttpRequest},
    secret,
};
use crate::model::{
    ApiError, Direction, Event, Reply, Request, Seen, Target, Write,
    names::{self, ATTACHMENTS, NODE_ID_ANNOTATION, PVS, escape},
    record::{self, Record},
};

pub(crate) async fn perform(api: &Api, driver: &str, request: Request) -> Result<Reply, ApiError> {
    let finalizer = &names::finalizer(driver);
    let attachment = async |request| api.send(&request).await.map(Reply::Attachment);
    let pv = async |request| api.send(&request).await.map(Reply::Pv);
    match request {
        Request::GetSecret(name) => secret::read(api, &name).await.map(Reply::Secret),
        Request::GetAttachment(name) => {
            attachment(HttpRequest::get(path(ATTACHMENTS, &name))).await
        }
        Request::WriteAttachment(target, seen, write) => {
            attachment(write_attachment(&target, &seen, &write, finalizer)).await
        }
        Request::GetPv(name) => pv(HttpRequest::get(path(PVS, &name))).await,
        Request::AddPvFinalizer(target) => pv(merge(PVS, &target, FINALIZERS, finalizer)).await,
        Request::RemovePvFinalizer(target) => {
            pv(merge(PVS, &target, NOT_FINALIZERS, finalizer)).await
        }
        Request::WriteEvent(event) => {
            let _: IgnoredAny = api.send(&write_event(driver, &event)).await?;
            Ok(Reply::Event)
        }
    }
}

fn write_attachment(target: &Target, seen: &Seen, write: &Write, finalizer: &str) -> HttpRequest {
    let is_live = test("/metadata/deletionTimestamp", Value::Null);
    // JSON Patch replaces a value whole, where a merge would keep an old key or `errorCode`.
    let (subresource, operations) = match write {
        Write::RemoveFinalizer(_) => return merge(ATTACHMENTS, target, NOT_FINALIZERS, finalizer),
        Write::AddFinalizer {
            record, node_id, ..
        } => {
            let annotate = annotate(seen, Some(node_id), record);
            (
                "",
                [vec![is_live], add_finalizer(seen, finalizer), annotate].concat(),
            )
        }
        Write::AddRecord { record, node_id } => ("", annotate(seen, node_id.as_deref(), record)),
        // Refused once the object is terminating, so that a write that lands late cannot follow a detach.
        Write::MarkAttached(context) => {
            let status = json!({ "attached": true, "attachmentMetadata": context });
            ("/status", vec![is_live, add("/status", status)])
        }
        Write::MarkDetached => (
            "/status",
            vec![add("/status", json!({ "attached": false }))],
        ),
        // `attached` is tested, so that an error that lands late cannot follow a success.
        Write::ReportError(error) => {
            let mut value = json!({ "time": seconds(Timestamp::now()), "message": error.message });
            if let Some(code) = error.code {
                value["errorCode"] = code.into();
            }
            let field = match seen.direction {
                Direction::Attach => "/status/attachError",
                Direction::Detach => "/status/detachError",
            };
            (
                "/status",
                vec![
                    test("/status/attached", seen.attached.into()),
                    add(field, value),
                ],
            )
        }
    };
    let is_same = test("/metadata/uid", (*target.uid).into());
    let patch = [is_same].into_iter().chain(operations).collect();
    HttpRequest::json_patch(path(ATTACHMENTS, &target.name) + subresource, &patch)
        .hiding(&target.mount_options)
}

fn add_finalizer(seen: &Seen, finalizer: &str) -> Vec<Value> {
    const LIST: &str = "/metadata/finalizers";
    match (seen.has_finalizer, seen.has_any_finalizer) {
        (true, _) => vec![],
        (false, true) => vec![add(&format!("{LIST}/-"), finalizer.into())],
        (false, false) => vec![test(LIST, Value::Null), add(LIST, json!([finalizer]))],
    }
}

/// Replaces our two annotations. Their old text is tested, since a record built on an old one could
/// drop a node ID. Nothing else is, so that the writes of others cannot get in the way.
fn annotate(seen: &Seen, node_id: Option<&str>, record: &Record) -> Vec<Value> {
    const MAP: &str = "/metadata/annotations";
    let mut operations = Vec::new();
    if !seen.has_any_annotation {
        operations.extend([test(MAP, Value::Null), add(MAP, json!({}))]);
    }
    let (old, record) = (&seen.annotations, record.encode());
    for (key, old, new) in [
        (NODE_ID_ANNOTATION, &old.node_id, node_id),
        (record::ANNOTATION, &old.record, Some(&record)),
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

/// The keys by which a strategic merge adds a finalizer, and removes one.
const FINALIZERS: &str = "finalizers";
const NOT_FINALIZERS: &str = "$deleteFromPrimitiveList/finalizers";

fn merge(collection: &str, target: &Target, key: &str, finalizer: &str) -> HttpRequest {
    let patch = json!({ "metadata": { "uid": target.uid, key: [finalizer] } });
    HttpRequest::strategic_patch(path(collection, &target.name), &patch)
        .hiding(&target.mount_options)
}

fn write_event(driver: &str, event: &Event) -> HttpRequest {
    let Event {
        subject,
        message,
        count,
        ..
    } = event;
    // An object with no namespace has its Events in `default`.
    let namespace = subject.namespace.as_deref().unwrap_or("default");
    let collection = format!("/api/v1/namespaces/{}/events", escape(namespace));
    let mut body =
        json!({ "message": message, "count": count, "lastTimestamp": seconds(event.last_seen) });
    if event.exists {
        return HttpRequest::strategic_patch(path(&collection, &event.name), &body);
    }
    let (api_version, kind) = match subject.namespace {
        Some(_) => ("v1", "PersistentVolumeClaim"),
        None => ("storage.k8s.io/v1", "VolumeAttachment"),
    };
    body["metadata"] = json!({ "name": event.name });
    body["involvedObject"] = json!({
        "apiVersion": api_version, "kind": kind, "namespace": subject.namespace, "name": subject.name, "uid": subject.uid,
    });
    body["reason"] = format!("{:?}", event.reason).into();
    body["type"] = "Warning".into();
    body["firstTimestamp"] = seconds(event.first_seen).into();
    body["source"] = json!({ "component": format!("csi-attacher {driver}") });
    HttpRequest::create(collection, &body)
}

fn path(collection: &str, name: &str) -> String {
    format!("{collection}/{}", escape(name))
}

fn test(path: &str, value: Value) -> Value {
    json!({ "op": "test", "path": path, "value": value })
}

fn add(path: &str, value: Value) -> Value {
    json!({ "op": "add", "path": path, "value": value })
}

/// The time as the API server keeps it: whole seconds, UTC.
fn seconds(time: Timestamp) -> String {
    format!("{time:.0}")
}
