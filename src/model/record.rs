//! What a detach needs, kept on the VolumeAttachment so that it outlives the PV and the CSINode.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Name, NodeId, VolumeHandle, volume::SecretRef};

pub(crate) const ANNOTATION: &str = "csi-attacher/record";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    /// The attachment that it was written for. The first release wrote none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<Name>,
    pub handle: VolumeHandle,
    /// Every ID that may hold the disk. The latest Publish went to the last.
    #[serde(rename = "nodeIDs")]
    pub node_ids: Vec<NodeId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<Arc<SecretRef>>,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(crate) enum RecordError {
    #[error("annotation {ANNOTATION} has format version {0}, which needs a newer csi-attacher")]
    Version(u32),
    #[error(
        "annotation {ANNOTATION} is damaged; restore it, or remove it to go by the PersistentVolume"
    )]
    Damaged,
}

/// The two annotations that an attacher writes, as text.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Annotations {
    pub node_id: Option<String>,
    pub record: Option<String>,
}

impl Annotations {
    /// The node ID and the record, unless they were copied from another object, as a restored
    /// backup's are. A copy that has the finalizer and names no `uid` cannot be recognised.
    pub fn own(
        &self,
        uid: &str,
        has_finalizer: bool,
    ) -> (Option<&str>, Result<Option<Record>, RecordError>) {
        let record = self.record.as_deref().map(Record::parse).transpose();
        let owner = record
            .iter()
            .flatten()
            .find_map(|record| record.uid.as_deref());
        if owner.map_or(has_finalizer, |owner| owner == uid) {
            (self.node_id.as_deref().filter(|id| !id.is_empty()), record)
        } else {
            (None, record.map(|_| None))
        }
    }
}

impl Record {
    pub fn new(
        uid: Name,
        handle: VolumeHandle,
        node_ids: Vec<NodeId>,
        secret: Option<Arc<SecretRef>>,
    ) -> Self {
        Self {
            version: VERSION,
            uid: Some(uid),
            handle,
            node_ids,
            secret,
        }
    }

    fn parse(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let record = serde_json::from_str::<Self>(text).ok();
        let Some(mut record) = record.filter(|it| it.version == VERSION) else {
            return Err(match serde_json::from_str(text) {
                Ok(Versioned { version }) if version != VERSION => RecordError::Version(version),
                _ => RecordError::Damaged,
            });
        };
        // An empty node ID would detach the disk from every node.
        if record.handle.is_empty() || record.node_ids.iter().any(|id| id.is_empty()) {
            return Err(RecordError::Damaged);
        }
        record.node_ids.shrink_to_fit();
        Ok(record)
    }

    pub fn encode(&self) -> String {
        // Strings and numbers always serialise.
        serde_json::to_string(self).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_exact_form() {
        let stored = r#"{"version":1,"handle":"vol-1","nodeIDs":["i-1","i-2"],"secret":{"namespace":"ns","name":"key"}}"#;
        let secret = SecretRef {
            namespace: "ns".into(),
            name: "key".into(),
        };
        let ids = vec!["i-1".into(), "i-2".into()];
        let mut record = Record::new("u".into(), "vol-1".into(), ids, Some(secret.into()));
        assert_eq!(record.encode(), stored.replace(":1,", r#":1,"uid":"u","#));
        record.uid = None;
        assert_eq!(Record::parse(stored).unwrap(), record);
        assert_eq!(record.encode(), stored);
    }

    #[test]
    fn what_was_copied_from_another_object_is_not_ours() {
        let record = |uid| Some(format!(r#"{{"version":1,{uid}"handle":"v","nodeIDs":[]}}"#));
        for (record, has_finalizer, is_ours) in [
            (record(r#""uid":"mine","#), false, true),
            (record(r#""uid":"other","#), true, false),
            (record(""), true, true),
            (record(""), false, false),
            (None, true, true),
            (None, false, false),
        ] {
            let (has_record, node_id) = (record.is_some(), Some("i-1".into()));
            let annotations = Annotations { node_id, record };
            let (node_id, record) = annotations.own("mine", has_finalizer);
            assert_eq!(node_id.is_some(), is_ours, "{:?}", annotations.record);
            assert_eq!(record.unwrap().is_some(), is_ours && has_record);
        }
    }

    #[test]
    fn a_record_that_cannot_be_trusted_is_refused() {
        for (text, error) in [
            (r#"{"version":2,"disk":[]}"#, RecordError::Version(2)),
            (
                r#"{"version":1,"handle":"vol-1","nodeIDs":[""]}"#,
                RecordError::Damaged,
            ),
            (
                r#"{"version":1,"handle":"","nodeIDs":["i-1"]}"#,
                RecordError::Damaged,
            ),
            (r#"{"version":1,"handle":"vol-1"}"#, RecordError::Damaged),
            ("", RecordError::Damaged),
        ] {
            assert_eq!(Record::parse(text), Err(error), "{text}");
        }
    }
}
