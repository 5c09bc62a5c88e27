//! The controller's requests in HTTP. Every write is guarded by `uid`, tests only what it depends
//! on, and replaces no list or map that others write to.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{
    client::{Api, HttpRequest},
    paths::{CORE, collection, object},
};
use crate::model::{
    ApiError, Direction, ErrorKind, Event, Reply, Request, Secrets, Seen, SubjectKind, Target,
    Write,
    names::{self, ATTACHMENTS, NODE_ID_ANNOTATION, PVS},
    record::{self, Record},
    volume::SecretRef,
    wire::Meta,
};

pub(crate) async fn perform(api: &Api, driver: &str, request: Request) -> Result<Reply, ApiError> {
    let finalizer = &names::finalizer(driver);
    let attachment = async |request| api.send(&request).await.map(Reply::Attachment);
    let pv = async |request| api.send(&request).await.map(Reply::Pv);
    match request {
        Request::GetSecret(name) => get_secret(api, &name).await.map(Reply::Secret),
        Request::GetAttachment(name) => {
            attachment(HttpRequest::get(object(ATTACHMENTS, &name))).await
        }
        Request::WriteAttachment(target, seen, write) => {
            attachment(write_attachment(&target, &seen, &write, finalizer)).await
        }
        Request::GetPv(name) => pv(HttpRequest::get(object(PVS, &name))).await,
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

async fn get_secret(api: &Api, secret: &SecretRef) -> Result<Secrets, ApiError> {
    #[derive(Deserialize)]
    struct Secret {
        metadata: Meta,
        data: Option<BTreeMap<String, Option<ByteString>>>,
    }

    let SecretRef { namespace, name } = secret;
    let request = HttpRequest::get(object(&collection(CORE, Some(namespace), "secrets"), name));
    let named = |error: ApiError| ApiError {
        detail: format!("Secret {namespace}/{name}: {}", error.detail),
        ..error
    };
    let unusable = |detail: &str| named(request.error(ErrorKind::Refused, detail));
    if namespace.is_empty() || name.is_empty() {
        return Err(unusable("the reference needs a namespace and a name"));
    }
    let found: Secret = api.send(&request).await.map_err(named)?;
    if found.metadata.name != *name {
        return Err(unusable("the reply is another object"));
    }
    let mut values = BTreeMap::new();
    for (key, value) in found.data.unwrap_or_default() {
        let Ok(value) = String::from_utf8(value.unwrap_or_default().0) else {
            let detail = format!("the value of {key} is not UTF-8, which CSI requires");
            return Err(unusable(&detail));
        };
        values.insert(key, value);
    }
    Ok(Secrets(Arc::new(values)))
}

fn write_attachment(target: &Target, seen: &Seen, write: &Write, finalizer: &str) -> HttpRequest {
    let is_live = test("/metadata/deletionTimestamp", Value::Null);
    // JSON Patch replaces a value whole, where a merge would keep an old key or `errorCode`.
    let operations = match write {
        Write::RemoveFinalizer(_) => return merge(ATTACHMENTS, target, NOT_FINALIZERS, finalizer),
        Write::AddFinalizer {
            record, node_id, ..
        } => {
            let mut operations = vec![is_live];
            operations.extend(add_finalizer(seen, finalizer));
            operations.extend(annotate(seen, Some(node_id), record));
            operations
        }
        Write::AddRecord { record, node_id } => annotate(seen, node_id.as_deref(), record),
        // Refused once the object is terminating, so that a write that lands late cannot follow a detach.
        Write::MarkAttached(context) => {
            let status = json!({ "attached": true, "attachmentMetadata": context });
            vec![is_live, add("/status", status)]
        }
        Write::MarkDetached => vec![add("/status", json!({ "attached": false }))],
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
            let is_unchanged = test("/status/attached", seen.attached.into());
            vec![is_unchanged, add(field, value)]
        }
    };
    let path = match write {
        Write::AddFinalizer { .. } | Write::AddRecord { .. } => object(ATTACHMENTS, &target.name),
        _ => object(ATTACHMENTS, &target.name) + "/status",
    };
    let is_same = test("/metadata/uid", (*target.uid).into());
    let patch = Vec::from_iter([is_same].into_iter().chain(operations));
    HttpRequest::json_patch(path, &patch).hiding(&target.mount_options)
}

fn add_finalizer(seen: &Seen, finalizer: &str) -> Vec<Operation> {
    const LIST: &str = "/metadata/finalizers";
    match (seen.has_finalizer, seen.has_any_finalizer) {
        (true, _) => vec![],
        (false, true) => vec![add(&format!("{LIST}/-"), finalizer.into())],
        (false, false) => vec![test(LIST, Value::Null), add(LIST, json!([finalizer]))],
    }
}

/// Replaces our two annotations. Their old text is tested, since a record built on an old one could
/// drop a node ID. Nothing else is, so that the writes of others cannot get in the way.
fn annotate(seen: &Seen, node_id: Option<&str>, record: &Record) -> Vec<Operation> {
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
            (Some(_), None) => operations.push(Operation::Remove { path }),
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
    HttpRequest::merge(object(collection, &target.name), &patch).hiding(&target.mount_options)
}

fn write_event(driver: &str, event: &Event) -> HttpRequest {
    let (subject, message, count) = (&event.subject, &event.message, event.count);
    // An object with no namespace has its Events in `default`.
    let namespace = subject.namespace().unwrap_or("default");
    let collection = collection(CORE, Some(namespace), "events");
    let mut body =
        json!({ "message": message, "count": count, "lastTimestamp": seconds(event.last_seen) });
    if event.exists {
        return HttpRequest::merge(object(&collection, &event.name), &body);
    }
    let (api_version, kind) = match subject.kind {
        SubjectKind::Claim(_) => ("v1", "PersistentVolumeClaim"),
        SubjectKind::Pv => ("v1", "PersistentVolume"),
        SubjectKind::Attachment => ("storage.k8s.io/v1", "VolumeAttachment"),
    };
    body["metadata"] = json!({ "name": event.name });
    body["involvedObject"] = json!({
        "apiVersion": api_version, "kind": kind, "namespace": subject.namespace(), "name": subject.name, "uid": subject.uid,
    });
    body["reason"] = format!("{:?}", event.reason).into();
    body["type"] = "Warning".into();
    body["firstTimestamp"] = seconds(event.first_seen).into();
    body["source"] = json!({ "component": format!("csi-attacher {driver}") });
    HttpRequest::create(collection, &body)
}

/// One step of a JSON Patch.
#[derive(Serialize)]
#[serde(tag = "op", rename_all = "lowercase")]
enum Operation {
    Test { path: String, value: Value },
    Add { path: String, value: Value },
    Remove { path: String },
}

fn test(path: &str, value: Value) -> Operation {
    let path = path.into();
    Operation::Test { path, value }
}

fn add(path: &str, value: Value) -> Operation {
    let path = path.into();
    Operation::Add { path, value }
}

/// The time as the API server keeps it: whole seconds, UTC.
fn seconds(time: Timestamp) -> String {
    format!("{time:.0}")
}
