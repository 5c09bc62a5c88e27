//! Whether another attachment's node may have the disk, going by what this process has seen.

use crate::model::{Attachment, CallError, Memory, NodeId, Publishes};

/// Something that this process has seen happen to an attachment.
pub(crate) enum Lesson {
    /// A write that adds this ID to its record was sent.
    AddingId(NodeId),
    /// It got its finalizer from this process, and no attacher had touched it before.
    FirstFinalizer,
    PublishStarted,
    /// `refused` is for NOT_FOUND and INVALID_ARGUMENT. After any other end the node may have the disk.
    PublishEnded {
        refused: bool,
    },
    /// Another attachment has waited for it for all of `--old-node-wait`.
    Outwaited,
}

impl Lesson {
    pub fn publish_ended(error: Option<&CallError>) -> Self {
        let refused = error.is_some_and(CallError::is_unknown_target);
        Self::PublishEnded { refused }
    }

    pub fn teach(self, memory: &mut Memory) {
        use Publishes::{InFlight, MayHaveWorked, NoneSent, Refused, Unknown};
        match (self, memory.publishes) {
            (Self::AddingId(id), _) => memory.adding_id = Some(id),
            (Self::Outwaited, _) => memory.outwaited = true,
            (Self::FirstFinalizer, Unknown) => memory.publishes = NoneSent,
            (Self::FirstFinalizer, _) => {}
            (Self::PublishStarted, NoneSent | Refused) => memory.publishes = InFlight,
            (Self::PublishEnded { refused: true }, InFlight) => memory.publishes = Refused,
            (Self::PublishStarted | Self::PublishEnded { .. }, _) => {
                memory.publishes = MayHaveWorked
            }
        }
    }
}

/// Each old attachment is waited for once, and only if its node may have the disk. A repair never
/// outwaits another node, from which it might take the disk.
pub(super) fn is_worth_waiting_for(old: &Attachment, is_repair: bool) -> bool {
    let never_got_disk = match old.memory.publishes {
        Publishes::Refused => !old.attached,
        Publishes::NoneSent => old.terminating,
        _ => false,
    };
    !never_got_disk && (is_repair || !old.memory.outwaited)
}
