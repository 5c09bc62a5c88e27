//! The three kinds of patch, and the API server's checks of their result.
//!
//! A guard works only if the patch has it: without one, the patch lands on whatever has the name.

use serde_json::{Value, json};

use super::object::{Meta, Object};

const MAX_MESSAGE: usize = 1024;
const MAX_METADATA: usize = 256 << 10;

/// An HTTP status and its message.
pub type Rejection = (u16, &'static str);

pub fn apply(
    old: &Object,
    content_type: &str,
    patch: &Value,
    to_status: bool,
) -> Result<Object, Rejection> {
    let mut document = json!({ "metadata": old.metadata, "status": old.status });
    match content_type {
        "application/json-patch+json" => {
            for operation in patch.as_array().ok_or((400, "not a list"))? {
                operate(&mut document, operation).ok_or((422, "the patch was rejected"))?;
            }
        }
        "application/merge-patch+json" => merge(&mut document, patch, false),
        "application/strategic-merge-patch+json" => merge(&mut document, patch, true),
        _ => return Err((415, "unknown kind of patch")),
    }
    let metadata: Meta =
        serde_json::from_value(document["metadata"].take()).map_err(|_| (422, "bad metadata"))?;
    if metadata.resource_version != old.metadata.resource_version {
        return Err((409, "the object has been modified"));
    }
    if metadata.uid != old.metadata.uid {
        return Err((422, "metadata.uid: field is immutable"));
    }
    let mut new = old.clone();
    if to_status {
        new.status = checked_status(document["status"].take())?;
    } else {
        let is_new = |finalizer| !old.metadata.finalizers.contains(finalizer);
        if old.is_terminating() && metadata.finalizers.iter().any(is_new) {
            return Err((422, "no new finalizers can be added during deletion"));
        }
        new.metadata = metadata;
    }
    Ok(new)
}

fn checked_status(status: Value) -> Result<Value, Rejection> {
    let length = |text: &Value| text.as_str().map_or(0, str::len);
    let errors = ["attachError", "detachError"].map(|field| length(&status[field]["message"]));
    if errors.iter().any(|length| *length > MAX_MESSAGE) {
        return Err((422, "message: Too long"));
    }
    let entries = status["attachmentMetadata"]
        .as_object()
        .into_iter()
        .flatten();
    let size: usize = entries.map(|(key, value)| key.len() + length(value)).sum();
    if size > MAX_METADATA {
        return Err((422, "attachmentMetadata: Too long"));
    }
    Ok(status)
}

fn merge(target: &mut Value, patch: &Value, strategic: bool) {
    let Some(patch) = patch.as_object() else {
        return target.clone_from(patch);
    };
    if !target.is_object() {
        *target = json!({});
    }
    let fields = target.as_object_mut().unwrap();
    for (key, value) in patch {
        match (key.strip_prefix("$deleteFromPrimitiveList/"), value) {
            (Some(list), Value::Array(unwanted)) if strategic => {
                if let Some(Value::Array(items)) = fields.get_mut(list) {
                    items.retain(|item| !unwanted.contains(item));
                }
            }
            (_, Value::Array(wanted)) if strategic && key == "finalizers" => {
                let items = fields.entry(key).or_insert(json!([]));
                let items = items.as_array_mut().unwrap();
                items.retain(|item| !wanted.contains(item));
                items.extend(wanted.iter().cloned());
            }
            (_, Value::Null) => drop(fields.remove(key)),
            _ => merge(fields.entry(key).or_insert(Value::Null), value, strategic),
        }
    }
}

fn operate(document: &mut Value, operation: &Value) -> Option<()> {
    let (path, value) = (operation["path"].as_str()?, &operation["value"]);
    let verb = operation["op"].as_str()?;
    if verb == "test" {
        // A missing field equals null, but its parent must be there.
        document.pointer(path.rsplit_once('/')?.0)?;
        return (document.pointer(path).unwrap_or(&Value::Null) == value).then_some(());
    }
    let (parent, key) = path.rsplit_once('/')?;
    let key = key.replace("~1", "/").replace("~0", "~");
    match (verb, document.pointer_mut(parent)?) {
        ("add", Value::Object(fields)) => drop(fields.insert(key, value.clone())),
        ("add", Value::Array(items)) if key == "-" => items.push(value.clone()),
        ("replace", Value::Object(fields)) => fields.get_mut(&key)?.clone_from(value),
        ("remove", Value::Object(fields)) => drop(fields.remove(&key)?),
        ("remove", Value::Array(items)) => {
            drop(items.remove(key.parse().ok().filter(|at| *at < items.len())?));
        }
        _ => return None,
    }
    Some(())
}
