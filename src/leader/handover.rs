//! A note on a released Lease of how far its holder's knowledge of the attachments reached.
//!
//! A successor whose watch has come as far can work at once. Any other must list them again.

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

const ANNOTATION: &str = "csi-attacher/handover";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Note {
    version: u32,
    /// The Go sidecar leaves the note in place, but each of its terms raises this count.
    lease_transitions: i32,
    resource_version: u64,
}

pub(super) fn read(lease: &Lease) -> Option<u64> {
    let note: Note =
        serde_json::from_str(lease.metadata.annotations.as_ref()?.get(ANNOTATION)?).ok()?;
    let spec = lease.spec.as_ref()?;
    let released = spec.holder_identity.as_ref().is_none_or(String::is_empty);
    let current = note.version == VERSION
        && released
        && spec.lease_transitions == Some(note.lease_transitions);
    current.then_some(note.resource_version)
}

/// `None` removes the note.
pub(super) fn write(lease: &mut Lease, resource_version: Option<u64>) {
    let transitions = lease.spec.as_ref().and_then(|spec| spec.lease_transitions);
    let annotations = lease.metadata.annotations.get_or_insert_default();
    annotations.remove(ANNOTATION);
    if let Some((lease_transitions, resource_version)) = transitions.zip(resource_version) {
        let note = Note {
            version: VERSION,
            lease_transitions,
            resource_version,
        };
        // Numbers always serialise.
        let text = serde_json::to_string(&note).unwrap_or_default();
        annotations.insert(ANNOTATION.into(), text);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const STORED: &str = r#"{"version":1,"leaseTransitions":3,"resourceVersion":42}"#;

    fn lease(holder: &str, transitions: i32, note: &str) -> Lease {
        let spec = json!({ "holderIdentity": holder, "leaseTransitions": transitions });
        serde_json::from_value(
            json!({ "metadata": { "annotations": { ANNOTATION: note } }, "spec": spec }),
        )
        .unwrap()
    }

    #[test]
    fn version_1_keeps_its_exact_form() {
        let mut released = lease("", 3, "");
        write(&mut released, Some(42));
        assert_eq!(
            (read(&released), &released),
            (Some(42), &lease("", 3, STORED))
        );
    }

    #[test]
    fn a_note_counts_only_until_the_next_term() {
        assert_eq!(read(&lease("", 4, STORED)), None);
        assert_eq!(read(&lease("go", 3, STORED)), None);
        assert_eq!(read(&lease("", 3, &STORED.replace(":1,", ":2,"))), None);
    }
}
