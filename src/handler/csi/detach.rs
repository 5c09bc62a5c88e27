//! The way to the finalizer's removal: an Unpublish for each node ID that may have the disk.

use super::{Case, Unless};
use crate::{
    handler::{Action, Failure, Step},
    model::{Attachment, Call, Name, NodeId, Peer, Verb, VolumeHandle, Wait, WaitReason, Write},
};

impl Case<'_> {
    pub(super) fn detach(&self) -> Unless<Step> {
        let attachment = self.attachment;
        if !attachment.has_finalizer {
            // Another finalizer keeps the object. If an operator removed ours, we know nothing.
            let is_outdated = attachment.attached || attachment.has_detach_error;
            return Ok(match self.progress.detached {
                Some(_) if is_outdated => Step::write(Write::MarkDetached),
                _ => Step::Rest,
            });
        }
        // The record comes first, since the PV may have gone or been made anew for another disk.
        let (handle, secret, volume) = match (self.record()?, &attachment.memory.orphan_of) {
            (Some(record), _) => match self.cache.volume(attachment) {
                Some(it) if it.handle == record.handle => (&it.handle, &it.secret, Some(it)),
                _ => (&record.handle, &record.secret, None),
            },
            (None, Some(it)) => (&it.handle, &it.secret, Some(it)),
            (None, None) => self.volume().map(|it| (&it.handle, &it.secret, Some(it)))?,
        };
        let ids = self.ids_to_unpublish(attachment);
        let current = *ids.last().ok_or_else(|| self.wait_for_node())?;
        let is_shared = |id: &&NodeId| self.users(handle, id).next().is_some();
        let (shared, ours): (Vec<_>, Vec<_>) = ids.into_iter().partition(is_shared);

        let answer = |id: &NodeId| self.progress.unpublished.get(&(handle.clone(), id.clone()));
        if let Some(&node_id) = ours.iter().find(|id| answer(id).is_none()) {
            return Ok(Step::Do(Action::Call(Call {
                verb: Verb::Unpublish(volume.cloned()),
                handle: handle.clone(),
                node_id: node_id.clone(),
                secrets: self.secrets(secret)?,
            })));
        }
        // NOT_FOUND may mean an unknown machine or an unknown volume. It is excused for an old ID
        // only if an OK for the current ID shows that the driver knows the volume.
        let mut doubts = ours.iter().filter_map(|id| answer(id)?.as_ref().err());
        if let Some(error) = doubts.next_back()
            && answer(current) != Some(&Ok(()))
        {
            return Err(Step::Fail(Failure::refusal(error, WaitReason::Retry)));
        }
        for node_id in shared {
            self.someone_will_unpublish(handle, node_id)?;
        }
        Ok(Step::write(Write::RemoveFinalizer(handle.clone())))
    }

    /// The live attachments that use the disk on this machine, as when it came back under another
    /// node name. The disk is never taken from them.
    fn users(
        &self,
        handle: &VolumeHandle,
        node_id: &NodeId,
    ) -> impl Iterator<Item = (&Name, &Attachment)> {
        self.peers(handle).filter(move |(_, peer)| {
            !peer.terminating && self.ids_held_by(peer).any(|id| id == node_id)
        })
    }

    fn someone_will_unpublish(&self, handle: &VolumeHandle, node_id: &NodeId) -> Unless<()> {
        let users = self.users(handle, node_id);
        match users.max_by_key(|(_, peer)| peer.will_unpublish(node_id)) {
            Some((name, peer)) if !peer.will_unpublish(node_id) => {
                Err(Step::Wait(Wait::SameMachine(Peer::new(name, peer))))
            }
            _ => Ok(()),
        }
    }
}
