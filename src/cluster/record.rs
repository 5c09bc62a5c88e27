//! What a detach needs, kept on the VolumeAttachment so that it outlives the PV and the CSINode.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Name, volume::SecretRef};

pub(crate) const ANNOTATION: &str = "csi-attacher/record";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    version: u32,
    pub handle: Name,
    /// Every ID that may hold the disk, oldest first.
    #[serde(rename = "nodeIDs")]
    pub node_ids: Vec<Name>,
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

impl Record {
    pub fn new(handle: Name, node_ids: Vec<Name>, secret: Option<Arc<SecretRef>>) -> Self {
        Self {
            version: VERSION,
            handle,
            node_ids,
            secret,
        }
    }

    pub fn parse(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }

        let Versioned { version } = serde_json::from_str(text).map_err(|_| RecordError::Damaged)?;
        if version != VERSION {
            return Err(RecordError::Version(version));
        }
        let mut record: Self = serde_json::from_str(text).map_err(|_| RecordError::Damaged)?;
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
        let record = Record::new(
            "vol-1".into(),
            vec!["i-1".into(), "i-2".into()],
            Some(secret.into()),
        );
        assert_eq!(Record::parse(stored).unwrap(), record);
        assert_eq!(record.encode(), stored);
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
