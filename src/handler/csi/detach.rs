//! The way to the finalizer's removal: an Unpublish for each node ID that may have the disk.

use super::{Case, Unless};
use crate::{
    Name,
    driver::{Call, Verb},
    handler::{Errand, Step},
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
        if self.progress.released {
            return Ok(Step::Send(Errand::Release));
        }
        let (handle, secret, volume) = match self.record()? {
            Some(record) => match self
                .cache
                .volume(attachment)
                .filter(|volume| volume.handle == record.handle)
            {
                Some(volume) => (&record.handle, &volume.secret, Some(volume)),
                None => (&record.handle, &record.secret, None),
            },
            None => self
                .volume()
                .map(|volume| (&volume.handle, &volume.secret, Some(volume)))?,
        };
        let latest = attachment
            .node_id
            .as_ref()
            .or(attachment.recorded_ids().last());
        let current = self
            .current_id()
            .or(latest)
            .ok_or_else(|| self.wait_for_node())?;
        let old = attachment.recorded_ids().filter(|id| *id != current);
        let ids: Vec<&Name> = old
            .chain([current])
            .filter(|id| !self.is_left_to_a_peer(handle, id))
            .collect();

        let answers = &self.progress.unpublished;
        if let Some(&node_id) = ids.iter().find(|id| !answers.contains_key(**id)) {
            self.secret_in_hand(secret.as_ref())?;
            return Ok(Step::Call(Call {
                handle: handle.clone(),
                node_id: node_id.clone(),
                verb: Verb::Unpublish(volume.cloned()),
                secret: secret.clone(),
            }));
        }
        // An old ID may be unknown to the driver only if the current one shows that the volume is not.
        let doubt = ids.iter().find_map(|id| answers.get(*id)?.as_ref().err());
        match doubt {
            Some(error) if answers.get(current) != Some(&Ok(())) => {
                Err(Step::Fail(error.to_string()))
            }
            _ => Ok(Step::Send(Errand::Release)),
        }
    }

    /// A machine that came back under another node name still uses the disk, and that attachment
    /// will unpublish it in its turn.
    fn is_left_to_a_peer(&self, handle: &Name, node_id: &Name) -> bool {
        self.peers(handle)
            .any(|(_, peer)| !peer.terminating && self.ids_held_by(peer).any(|id| id == node_id))
    }
}
