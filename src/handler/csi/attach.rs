//! The way to a Publish. All that can fail without one comes before the finalizer, so that such an
//! attachment can still be deleted freely.

use super::{Case, Unless};
use crate::{
    Name,
    driver::{Call, Verb},
    handler::{Errand, Need, Peer, Published, Step, Wait},
    volume::Volume,
};

impl Case<'_> {
    pub(super) fn attach(&self) -> Unless<Step> {
        if let Some(published) = &self.progress.published {
            return self.mark_attached(published);
        }
        self.take_over_from_a_leaving_peer()?;
        match &self.progress.repair {
            _ if !self.attachment.attached => self.publish(),
            // The listing says nothing of another ID than the one that it was searched for.
            Some(missing_on) if self.current_id() == Some(missing_on) => {
                // A repair never outwaits another node, from which it might take the disk.
                self.publish().map_err(|step| match step {
                    Step::Wait(_) | Step::Fail(_) => Step::Rest,
                    other => other,
                })
            }
            _ => Ok(Step::Rest),
        }
    }

    /// The finalizer may have been stripped during the call, or lost to a restore of etcd.
    fn mark_attached(&self, published: &Published) -> Unless<Step> {
        let Published { call, context } = published;
        self.record()?;
        if !self.attachment.will_unpublish(&call.node_id) {
            return Err(self.claim(&call.handle, call.secret.clone(), &call.node_id, None));
        }
        Ok(Step::Send(Errand::MarkAttached(context.clone())))
    }

    /// A detach leaves the disk on our machine only once we are sure to unpublish it.
    fn take_over_from_a_leaving_peer(&self) -> Unless<()> {
        let (attachment, Ok(record)) = (self.attachment, self.record()) else {
            return Ok(());
        };
        let mut unsure = self
            .ids_held_by(attachment)
            .filter(|id| !attachment.will_unpublish(id));
        let is_being_left = |id: &&Name| {
            let mut peers = attachment.handle.iter().flat_map(|it| self.peers(it));
            peers.any(|(_, peer)| {
                peer.terminating && peer.has_finalizer && self.ids_to_unpublish(peer).contains(id)
            })
        };
        let (Some(node_id), Some(handle)) = (unsure.find(is_being_left), &attachment.handle) else {
            return Ok(());
        };
        let secret = match (record, self.cache.volume(attachment)) {
            (Some(record), _) => record.secret.clone(),
            (None, Some(volume)) => volume.secret.clone(),
            (None, None) => return Ok(()),
        };
        Err(self.claim(handle, secret, node_id, None))
    }

    fn publish(&self) -> Unless<Step> {
        let record = self.record()?;
        let volume = self.volume()?;
        let hold = self.unheld_pv()?;
        if let Some(record) = record.filter(|record| record.handle != volume.handle) {
            return Err(Step::Fail(format!(
                "the volume's handle is now {}, but this attachment was made for {}; delete the attachment to start over",
                volume.handle, record.handle
            )));
        }
        let access = volume
            .access
            .map_err(|error| Step::Fail(error.to_string()))?;
        let node_id = self.current_id().ok_or_else(|| self.wait_for_node())?;
        if !access.is_multi_node() {
            self.no_other_node_has(volume, node_id)?;
        }
        self.secret_in_hand(volume.secret.as_ref())?;

        let wanted = self.record_of(&volume.handle, volume.secret.clone(), Some(node_id));
        if !self.attachment.has_finalizer
            || record != Some(&wanted)
            || self.attachment.node_id.as_ref() != Some(node_id)
        {
            return Err(self.claim(&volume.handle, volume.secret.clone(), node_id, hold));
        }
        if let Some(name) = hold {
            return Err(Step::Volume(name, Need::Hold));
        }
        Ok(Step::Call(Call {
            handle: volume.handle.clone(),
            node_id: node_id.clone(),
            verb: Verb::Publish(volume.clone(), access),
            secret: volume.secret.clone(),
        }))
    }

    /// The PV's name, while our finalizer is not on it for certain.
    fn unheld_pv(&self) -> Unless<Option<Name>> {
        let (Some(name), Some(pv)) = (
            self.attachment.volume_name(),
            self.cache.persistent_volume(self.attachment),
        ) else {
            return Ok(None);
        };
        // A deleted PV stays for as long as its pod runs, and so does the need for its disk.
        if pv.terminating && !(self.attachment.attached && pv.has_finalizer) {
            return Err(Step::Fail(format!(
                "PersistentVolume {name} is marked for deletion"
            )));
        }
        Ok((!pv.confirmed).then(|| name.clone()))
    }

    /// Each old attachment is waited for once, and only if its node may have the disk.
    fn no_other_node_has(&self, volume: &Volume, node_id: &Name) -> Unless<()> {
        let is_repair = self.attachment.attached;
        let holder = self.peers(&volume.handle).find(|(_, peer)| {
            // A peer that is still getting its finalizer will itself wait for one that has it.
            let claiming = peer.memory.claiming.as_ref();
            let claiming = claiming.filter(|_| !self.attachment.has_finalizer);
            let mut ids = self.ids_held_by(peer).chain(claiming);
            ids.any(|id| id != node_id)
                && !peer.never_got_disk()
                && (is_repair || !peer.memory.outwaited)
        });
        match holder {
            Some((name, peer)) => Err(Step::Wait(Wait::OldNode(Peer::new(name, peer)))),
            None => Ok(()),
        }
    }
}
