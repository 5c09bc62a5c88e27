//! The steps that a handler can name, and what earlier steps leave for the next.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    Name,
    cluster::{objects::Attachment, record::Record, secret::Secrets},
    driver::{Call, CallError, PublishContext},
    volume::SecretRef,
};

pub(crate) enum Step {
    /// Nothing is left to do.
    Rest,
    /// Blocked until something arrives or goes.
    Wait(Wait),
    /// Written to the status at once, and tried again after a backoff.
    Fail(String),
    /// The same, for an answer of the driver that the handler has weighed.
    Refused(CallError),
    /// The named PV needs a request of its own first.
    Volume(Name, Need),
    Send(Errand),
    Call(Call),
}

/// One request to the API server.
#[derive(Clone, Debug, PartialEq, strum::IntoStaticStr)]
pub(crate) enum Errand {
    ReadSecret(Arc<SecretRef>),
    /// Adds the finalizer and the record. The PV in `hold` gets its finalizer side by side.
    Claim {
        node_id: Name,
        record: Record,
        hold: Option<Name>,
    },
    /// Gives an inherited attachment its record.
    Record(Record),
    MarkAttached(PublishContext),
    /// Removes the finalizer.
    Release,
    MarkDetached,
    /// Reads the attachment again, after a write found it changed.
    Refresh,
    /// Writes an error to the status.
    Report {
        message: String,
        code: Option<i32>,
    },
}

impl Errand {
    /// For the log, which never shows a publish context.
    pub fn name(&self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    /// The cache may have passed the PV over as another driver's.
    Lookup,
    /// Our finalizer must be on it for certain.
    Hold,
}

/// Its text goes to the status once the wait has grown long.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Wait {
    #[error("waiting for node {node} to register: no CSINode {node} lists driver {driver}")]
    Node { node: Name, driver: Name },
    #[error("waiting for PersistentVolume {0}: it does not exist")]
    Volume(Name),
    #[error("waiting for node {} to let go of the volume: VolumeAttachment {} still has it", .0.node, .0.name)]
    OldNode(Peer),
    #[error("waiting for VolumeAttachment {} to get our finalizer or to go: it uses the disk on the same machine", .0.name)]
    SameMachine(Peer),
    #[error("waiting for the driver: {0}")]
    Driver(String),
    #[error("waiting for the API server: {0}")]
    Api(String),
}

/// Another attachment of the same disk.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Peer {
    pub name: Name,
    pub uid: Name,
    pub node: Name,
}

impl Peer {
    pub fn new(name: &Name, attachment: &Attachment) -> Self {
        Self {
            name: name.clone(),
            uid: attachment.uid.clone(),
            node: attachment.node.clone(),
        }
    }
}

impl Wait {
    pub fn peer(&self) -> Option<&Peer> {
        match self {
            Self::OldNode(peer) | Self::SameMachine(peer) => Some(peer),
            _ => None,
        }
    }
}

/// The driver's OK to a Publish.
pub(crate) struct Published {
    pub call: Call,
    pub context: PublishContext,
}

/// Kept in memory for one object in one direction. Losing it costs only a repeated request or call.
#[derive(Default)]
pub(crate) struct Progress {
    /// Read for the next call, which uses it up.
    pub secret: Option<(Arc<SecretRef>, Secrets)>,
    /// The API server was asked for the PV, so the watch will bring it if it comes.
    pub looked_up: bool,
    /// The node ID on which a listing did not show the disk.
    pub repair: Option<Name>,
    /// Not yet in the status.
    pub published: Option<Published>,
    /// The driver's answers to Unpublish: an OK, or that it does not know the volume or the ID.
    pub unpublished: BTreeMap<Name, Result<(), CallError>>,
    /// The API server refused an inherited attachment its record, which a detach can do without.
    pub record_refused: bool,
    /// The removal of the finalizer was sent.
    pub released: bool,
}
