//! The steps that a handler can name.

use std::sync::Arc;

use crate::model::{Call, CallError, Name, Wait, WaitReason, Write, volume::SecretRef};

pub(crate) enum Step {
    /// Nothing is left to do.
    Rest,
    Wait(Wait),
    /// Written to the status at once, and tried again after a backoff.
    Fail(Failure),
    /// The named PV needs a request of its own first.
    AskForPv(Name, PvNeed),
    Do(Action),
}

/// One request to the API server, or one call to the driver.
#[derive(Clone)]
pub(crate) enum Action {
    GetSecret(Arc<SecretRef>),
    /// Reads the attachment again, when the cache may be behind.
    GetAttachment,
    Write(Write),
    Call(Call),
}

pub(crate) struct Failure {
    pub message: String,
    /// The gRPC code of a refusal by the driver.
    pub code: Option<i32>,
    pub reason: WaitReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PvNeed {
    /// The cache may have passed the PV over as another driver's.
    Lookup,
    /// Our finalizer must be on it for certain.
    Finalizer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PvAction {
    Get,
    AddFinalizer,
    RemoveFinalizer,
}

impl Step {
    pub fn write(write: Write) -> Self {
        Self::Do(Action::Write(write))
    }

    pub fn fail(message: impl ToString) -> Self {
        Self::Fail(Failure::ours(message))
    }

    /// Whether it stores what is done already. A replica that is stopping takes no other step.
    pub fn is_final(&self) -> bool {
        use Write::{MarkAttached, MarkDetached, RemoveFinalizer};
        matches!(
            self,
            Self::Do(Action::Write(
                MarkAttached(_) | RemoveFinalizer(_) | MarkDetached
            ))
        )
    }
}

impl Action {
    /// For the log, which shows nothing of what an action carries.
    pub fn name(&self) -> &'static str {
        match self {
            Self::GetSecret(_) => "GetSecret",
            Self::GetAttachment => "GetAttachment",
            Self::Write(write) => write.into(),
            Self::Call(_) => "Call",
        }
    }
}

impl Failure {
    /// For a failure that is no answer of the driver's.
    pub fn ours(message: impl ToString) -> Self {
        Self {
            message: message.to_string(),
            code: None,
            reason: WaitReason::Retry,
        }
    }

    pub(super) fn refusal(error: &CallError, reason: WaitReason) -> Self {
        Self {
            message: error.to_string(),
            code: Some(error.code.into()),
            reason,
        }
    }
}
