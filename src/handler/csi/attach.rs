//! The way to a Publish. All that can fail without one comes before the finalizer, so that such an
//! attachment can still be deleted freely.

use super::{Case, Unless};
use crate::{
    Name,
    driver::{Call, Verb},
    handler::{Errand, Need, Step, Wait},
    volume::Volume,
};

impl Case<'_> {
    pub(super) fn attach(&self) -> Unless<Step> {
        if self.progress.published.is_some() {
            return Ok(Step::Send(Errand::MarkAttached));
        }
        match (self.attachment.attached, self.is_repair()) {
            (false, _) => self.publish(),
            (true, false) => Ok(Step::Rest),
            // A repair never outwaits another node, from which it might take the disk.
            (true, true) => self.publish().map_err(|step| match step {
                Step::Wait(_) | Step::Fail(_) => Step::Rest,
                other => other,
            }),
        }
    }

    fn is_repair(&self) -> bool {
        self.progress.repair || self.attachment.has_failed_repair()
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
        if !access.is_multi_node() && !self.progress.waited_out {
            self.no_other_node_has(volume, node_id)?;
        }
        self.secret_in_hand(volume.secret.as_ref())?;

        let wanted = self.record_of(volume, Some(node_id));
        if !self.attachment.has_finalizer
            || record != Some(&wanted)
            || self.attachment.node_id.as_ref() != Some(node_id)
        {
            return Err(Step::Send(Errand::Claim {
                node_id: node_id.clone(),
                record: wanted,
                hold,
            }));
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
        if pv.terminating && !(self.is_repair() && pv.has_finalizer) {
            return Err(Step::Fail(format!(
                "PersistentVolume {name} is marked for deletion"
            )));
        }
        Ok((!pv.is_held()).then(|| name.clone()))
    }

    fn no_other_node_has(&self, volume: &Volume, node_id: &Name) -> Unless<()> {
        let mut peers = self.peers(&volume.handle);
        match peers.find(|(_, peer)| {
            self.ids_held_by(peer)
                .chain(&peer.claiming)
                .any(|id| id != node_id)
        }) {
            Some((name, peer)) => Err(Step::Wait(Wait::OldNode {
                node: peer.node.clone(),
                attachment: name.clone(),
            })),
            None => Ok(()),
        }
    }
}
