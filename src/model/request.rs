//! Every request that the controller can make of the API server, with all that goes into it.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    Name, NodeId, PublishContext, Secrets, Seen, VolumeHandle, record::Record, volume::SecretRef,
    wire,
};

/// The API server's limit on an error's message, in bytes.
pub(crate) const MAX_MESSAGE: usize = 1024;
/// The API server's limit on `attachmentMetadata`, keys and values together.
pub(crate) const MAX_PUBLISH_CONTEXT: usize = 256 << 10;

pub(crate) enum Request {
    GetSecret(Arc<SecretRef>),
    GetAttachment(Name),
    WriteAttachment(Target, Seen, Write),
    GetPv(Name),
    AddPvFinalizer(Target),
    RemovePvFinalizer(Target),
    WriteEvent(Event),
}

pub(crate) enum Reply {
    Secret(Secrets),
    Attachment(Box<wire::VolumeAttachment>),
    Pv(Box<wire::PersistentVolume>),
    Event,
}

/// The object that a write is meant for, and not another of its name.
pub(crate) struct Target {
    pub name: Name,
    pub uid: Name,
    /// To hide in what the server says of the object.
    pub mount_options: Box<[Box<str>]>,
}

/// A change to a VolumeAttachment.
#[derive(Clone, PartialEq, strum::IntoStaticStr)]
pub(crate) enum Write {
    /// Adds our finalizer if it is missing, together with all that a detach needs.
    AddFinalizer {
        record: Record,
        node_id: NodeId,
        /// A PV that needs our finalizer too, and may get it side by side.
        pv: Option<Name>,
    },
    /// Gives an inherited attachment its record. Without `node_id`, that annotation is removed.
    AddRecord {
        record: Record,
        node_id: Option<NodeId>,
    },
    MarkAttached(PublishContext),
    /// This disk has left every machine.
    RemoveFinalizer(VolumeHandle),
    MarkDetached,
    ReportError(StatusError),
}

/// An `attachError` or a `detachError`.
#[derive(Clone, PartialEq)]
pub(crate) struct StatusError {
    pub message: String,
    /// The gRPC code of a refusal by the driver.
    pub code: Option<i32>,
}

/// A Kubernetes Event, which stands for one or more occurrences.
#[derive(Clone)]
pub(crate) struct Event {
    pub name: String,
    pub subject: Subject,
    pub reason: EventReason,
    pub message: String,
    pub count: u32,
    pub first_seen: Timestamp,
    pub last_seen: Timestamp,
    /// Whether the API server has an earlier state of it.
    pub exists: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum EventReason {
    AttachFailed,
    DetachFailed,
    LongWait,
    DriftRepaired,
    AttachedElsewhere,
    OnTwoNodes,
    NoAttachment,
}

/// The object that an Event is about.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subject {
    pub uid: Name,
    pub name: Name,
    pub kind: SubjectKind,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SubjectKind {
    Attachment,
    Pv,
    /// With its namespace.
    Claim(Name),
}

impl Subject {
    pub fn attachment(name: &Name, uid: &Name) -> Self {
        Self {
            uid: uid.clone(),
            name: name.clone(),
            kind: SubjectKind::Attachment,
        }
    }

    pub fn pv(name: &Name, uid: &Name) -> Self {
        Self {
            kind: SubjectKind::Pv,
            ..Self::attachment(name, uid)
        }
    }

    pub fn namespace(&self) -> Option<&str> {
        match &self.kind {
            SubjectKind::Claim(namespace) => Some(namespace),
            SubjectKind::Attachment | SubjectKind::Pv => None,
        }
    }
}

impl Target {
    pub fn new(name: &Name, uid: &Name, mount_options: &[Box<str>]) -> Self {
        Self {
            name: name.clone(),
            uid: uid.clone(),
            mount_options: mount_options.into(),
        }
    }
}
