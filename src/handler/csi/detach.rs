//! The way to the finalizer's removal: an Unpublish for each node ID that may have the disk.

use super::{Case, Unless};
use crate::{
    Name,
    cluster::objects::Attachment,
    driver::{Call, Verb},
    handler::{Errand, Peer, Step, Wait},
};

impl Case<'_> {
    pub(super) fn detach(&self) -> Unless<Step> {
        let attachment = self.attachment;
        if !attachment.has_finalizer {
            // Another finalizer keeps the object. If an operator removed ours, we know nothing.
            let outdated =
                self.progress.released && (attachment.attached || attachment.has_detach_error);
            return Ok(if outdated {
                Step::Send(Errand::MarkDetached)
            } else {
                Step::Rest
            });
        }
        let (handle, secret, volume) = match (self.record()?, &attachment.memory.orphan_of) {
            (Some(record), _) => match self
                .cache
                .volume(attachment)
                .filter(|volume| volume.handle == record.handle)
            {
                Some(volume) => (&record.handle, &volume.secret, Some(volume)),
                None => (&record.handle, &record.secret, None),
            },
            (None, Some(volume)) => (&volume.handle, &volume.secret, Some(volume)),
            (None, None) => self
                .volume()
                .map(|volume| (&volume.handle, &volume.secret, Some(volume)))?,
        };
        let ids = self.ids_to_unpublish(attachment);
        let current = *ids.last().ok_or_else(|| self.wait_for_node())?;
        let (shared, ours): (Vec<&Name>, Vec<&Name>) = ids
            .into_iter()
            .partition(|id| self.users(handle, id).next().is_some());

        let answers = &self.progress.unpublished;
        if let Some(&node_id) = ours.iter().find(|id| !answers.contains_key(**id)) {
            self.secret_in_hand(secret.as_ref())?;
            return Ok(Step::Call(Call {
                handle: handle.clone(),
                node_id: node_id.clone(),
                verb: Verb::Unpublish(volume.cloned()),
                secret: secret.clone(),
            }));
        }
        // An old ID may be unknown to the driver only if the current one shows that the volume is not.
        let mut doubts = ours
            .iter()
            .filter_map(|id| answers.get(*id)?.as_ref().err());
        if let Some(error) = doubts.next_back()
            && answers.get(current) != Some(&Ok(()))
        {
            return Err(Step::Refused(error.clone()));
        }
        for node_id in shared {
            self.someone_will_unpublish(handle, node_id)?;
        }
        Ok(Step::Send(Errand::Release))
    }

    /// The live attachments that use the disk on this machine, as when it came back under another
    /// node name. The disk is never taken from them.
    fn users(&self, handle: &Name, node_id: &Name) -> impl Iterator<Item = (&Name, &Attachment)> {
        self.peers(handle).filter(move |(_, peer)| {
            !peer.terminating && self.ids_held_by(peer).any(|id| id == node_id)
        })
    }

    fn someone_will_unpublish(&self, handle: &Name, node_id: &Name) -> Unless<()> {
        let surest = self
            .users(handle, node_id)
            .max_by_key(|(_, peer)| peer.will_unpublish(node_id));
        match surest.filter(|(_, peer)| !peer.will_unpublish(node_id)) {
            Some((name, peer)) => Err(Step::Wait(Wait::SameMachine(Peer::new(name, peer)))),
            None => Ok(()),
        }
    }
}
