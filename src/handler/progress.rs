//! What earlier steps leave for the next, and above all what the driver's answers mean.

use std::{collections::BTreeMap, sync::Arc};

use tonic::Code;

use super::{Action, Failure, Step};
use crate::model::{
    Attachment, Call, CallError, MAX_PUBLISH_CONTEXT, NodeId, PublishContext, Secrets, Verb,
    VolumeHandle, WaitReason, Write,
    volume::{CsiVolume, SecretRef},
};

/// Kept in memory for one object in one direction. Losing it costs only a repeated request or call.
#[derive(Default)]
pub(crate) struct Progress {
    /// Read for the next call. It is read afresh for each call, and after each pause.
    pub secret: Option<(Arc<SecretRef>, Secrets)>,
    /// The API server was asked for the PV, so the watch will bring it if it comes.
    pub pv_looked_up: bool,
    /// The node ID on which a listing did not show the disk.
    pub repair: Option<NodeId>,
    pub(super) published: Option<Published>,
    /// The driver's answers to Unpublish: an OK, or that it does not know the volume or the ID.
    /// With no record, a restore of etcd can change which disk the attachment stands for.
    pub(super) unpublished: BTreeMap<(VolumeHandle, NodeId), Result<(), CallError>>,
    /// The API server refused an inherited attachment its record, which a detach can do without.
    pub record_refused: bool,
    /// The disk, once the removal of the finalizer has been sent.
    pub(super) detached: Option<VolumeHandle>,
}

/// The driver's OK to a Publish, which is not yet in the status.
pub(super) struct Published {
    pub volume: Arc<CsiVolume>,
    pub node_id: NodeId,
    pub context: PublishContext,
}

impl Progress {
    /// Takes the driver's own answer. No error ever counts as detached.
    pub fn call_ended(
        &mut self,
        call: Call,
        answer: Result<PublishContext, CallError>,
    ) -> Result<(), Failure> {
        let Call {
            verb,
            handle,
            node_id,
            ..
        } = call;
        match (verb, answer) {
            (Verb::Publish(volume, _), Ok(context)) => {
                let size: usize = context.iter().map(|(k, v)| k.len() + v.len()).sum();
                if size > MAX_PUBLISH_CONTEXT {
                    return Err(Failure::ours(format!(
                        "the driver's publish context has {size} bytes, and the API server stores at most {MAX_PUBLISH_CONTEXT}"
                    )));
                }
                self.published = Some(Published {
                    volume,
                    node_id,
                    context,
                });
            }
            (Verb::Publish(..), Err(error)) if error.code == Code::ResourceExhausted => {
                return Err(Failure::refusal(&error, WaitReason::NodeFull));
            }
            (Verb::Unpublish(_), Ok(_)) => drop(self.unpublished.insert((handle, node_id), Ok(()))),
            // The detach weighs this once every ID has answered.
            (Verb::Unpublish(_), Err(error)) if error.is_unknown_target() => {
                self.unpublished.insert((handle, node_id), Err(error));
            }
            (_, Err(error)) => return Err(Failure::refusal(&error, WaitReason::Retry)),
        }
        Ok(())
    }

    /// The next try asks again about each ID that gave no OK.
    pub fn failed(&mut self) {
        self.unpublished.retain(|_, answer| answer.is_ok());
    }

    pub fn write_sent(&mut self, write: &Write) {
        if let Write::RemoveFinalizer(handle) = write {
            self.detached = Some(handle.clone());
        }
    }

    pub fn marked_attached(&mut self) {
        (self.published, self.repair) = (None, None);
    }

    /// Gives up a write that keeps failing, if the work can do without it.
    pub fn gives_up(&mut self, write: &Write, attachment: &Attachment) -> bool {
        let gives_up = matches!(write, Write::AddRecord { .. }) && attachment.terminating;
        self.record_refused |= gives_up;
        gives_up
    }

    /// Whether a step must wait while the driver is away.
    pub fn needs_driver(&self, step: &Step) -> bool {
        match step {
            Step::Do(Action::Call(_) | Action::GetSecret(_)) => true,
            Step::Do(Action::Write(Write::AddFinalizer { .. })) => true,
            // With no Publish behind it, this rests on capabilities that an upgrade may change.
            Step::Do(Action::Write(Write::MarkAttached(_))) => self.published.is_none(),
            _ => false,
        }
    }

    pub fn detached(&self) -> Option<&VolumeHandle> {
        self.detached.as_ref()
    }

    /// Whether it has a result from the driver that the API server may not have yet.
    pub fn owes_a_write(&self) -> bool {
        self.published.is_some() || self.detached.is_some()
    }

    /// On an attached disk an `attachError` says that it was lost, which only a listing can show.
    pub fn may_report_error(&self, attachment: &Attachment) -> bool {
        !attachment.attached || attachment.terminating || self.repair.is_some()
    }
}
