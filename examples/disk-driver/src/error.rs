//! The ways a call fails, and the gRPC code that the CSI spec gives each.

use std::fmt::Display;

use tonic::{Code, Status};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A message travels in an HTTP/2 header, and may quote a cloud or a program at any length.
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: Kind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    NotFound,
    /// It exists already, but not as asked.
    Clash,
    /// The disk is attached, somewhere.
    InUse,
    /// The state of the disk or the machine forbids it.
    Refused,
    /// No room on the node, or no quota. Never throttling: the kubelet acts on this code.
    Full,
    BadSize,
    /// Another call has the volume, or a listing must begin again.
    Aborted,
    Denied,
    /// Throttled or unreachable, so worth another try. The request may have been carried out.
    Transient,
    TimedOut,
    Internal,
}

impl Kind {
    pub fn error(self, message: impl Display) -> Error {
        Error {
            kind: self,
            message: message.to_string(),
        }
    }

    /// Whether a request that failed in this way may still take effect.
    pub fn leaves_doubt(self) -> bool {
        matches!(self, Self::Transient | Self::TimedOut | Self::Internal)
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind {
            Kind::Invalid => Code::InvalidArgument,
            Kind::NotFound => Code::NotFound,
            Kind::Clash => Code::AlreadyExists,
            Kind::InUse | Kind::Refused => Code::FailedPrecondition,
            Kind::Full => Code::ResourceExhausted,
            Kind::BadSize => Code::OutOfRange,
            Kind::Aborted => Code::Aborted,
            Kind::Denied => Code::PermissionDenied,
            Kind::Transient => Code::Unavailable,
            Kind::TimedOut => Code::DeadlineExceeded,
            Kind::Internal => Code::Internal,
        };
        let message: String = error.message.chars().take(MAX_MESSAGE_CHARS).collect();
        Self::new(code, message)
    }
}

/// Turns a library's error into ours, with the step that failed and every cause.
pub trait Context<T> {
    fn or_fail(self, kind: Kind, step: impl Display) -> Result<T>;
}

impl<T, E: Into<anyhow::Error>> Context<T> for Result<T, E> {
    fn or_fail(self, kind: Kind, step: impl Display) -> Result<T> {
        self.map_err(|cause| kind.error(format!("cannot {step}: {:#}", cause.into())))
    }
}
