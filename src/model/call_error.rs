//! Why a call failed, in the Go sidecar's words.

use std::{error::Error, time::Duration};

use tonic::{Code, Status};

use super::text;

/// How much of a driver's error text is kept.
const MAX_TEXT: usize = 4096;

/// No failure means "detached", and none means "not attached".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("rpc error: code = {} desc = {message}", code_name(*code))]
pub(crate) struct CallError {
    pub code: Code,
    pub message: String,
    /// The connection failed, so this is no refusal by the driver.
    pub unreached: bool,
}

/// Why a listing of the driver's volumes shows nothing.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ListError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the driver gave the same next_token twice")]
    Loops,
    #[error("the listing has more than {0} pages; raise --max-entries")]
    Endless(usize),
}

impl CallError {
    pub fn unreached(message: String) -> Self {
        Self {
            code: Code::Unavailable,
            message,
            unreached: true,
        }
    }

    pub fn timed_out(timeout: Duration) -> Self {
        let message =
            format!("context deadline exceeded: no answer within {timeout:?} (--timeout)");
        Self {
            code: Code::DeadlineExceeded,
            message,
            unreached: false,
        }
    }

    pub fn from_status(status: &Status) -> Self {
        match status.source() {
            Some(cause) => Self::unreached(format!(
                "the connection to the driver failed: {}",
                text::with_causes(cause)
            )),
            None => Self {
                code: status.code(),
                message: status.message().to_owned(),
                unreached: false,
            },
        }
    }

    /// Cut only after secrets were hidden, or a part of one might stay.
    pub fn cut(self) -> Self {
        Self {
            message: text::cut(self.message, MAX_TEXT),
            ..self
        }
    }

    /// The driver does not know the volume or the node, so it cannot have attached anything.
    pub fn is_unknown_target(&self) -> bool {
        matches!(self.code, Code::NotFound | Code::InvalidArgument)
    }

    /// The call got no verdict, so the driver may still be at work on it.
    pub fn was_cut_off(&self) -> bool {
        matches!(
            self.code,
            Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled
        )
    }
}

pub(crate) fn code_name(code: Code) -> &'static str {
    const NAMES: [&str; 17] = [
        "OK",
        "Canceled",
        "Unknown",
        "InvalidArgument",
        "DeadlineExceeded",
        "NotFound",
        "AlreadyExists",
        "PermissionDenied",
        "ResourceExhausted",
        "FailedPrecondition",
        "Aborted",
        "OutOfRange",
        "Unimplemented",
        "Internal",
        "Unavailable",
        "DataLoss",
        "Unauthenticated",
    ];
    NAMES.get(code as usize).unwrap_or(&"Unknown")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_reads_as_in_go() {
        let error = CallError::from_status(&Status::cancelled("bye"));
        assert_eq!(
            (error.to_string().as_str(), error.unreached),
            ("rpc error: code = Canceled desc = bye", false)
        );
    }

    #[test]
    fn a_broken_connection_is_unavailable_and_no_refusal() {
        let error =
            CallError::from_status(&Status::from_error(std::io::Error::other("reset").into()));
        assert_eq!((error.code, error.unreached), (Code::Unavailable, true));
    }
}
