//! The way to a Publish. All that can fail without one comes before the finalizer, so that such an
//! attachment can still be deleted freely.

use super::{Case, Unless};
use crate::{
    handler::{Action, PvNeed, Step, old_node, progress::Published},
    model::{Call, Name, NodeId, Peer, Verb, VolumeHandle, Wait, Write, record::Record},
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
            Some(missing_on) if self.registered_id(self.attachment) == Some(missing_on) => {
                // A repair that cannot go ahead is dropped. The next listing asks for it again.
                self.publish().map_err(|step| match step {
                    Step::Wait(_) | Step::Fail(_) => Step::Rest,
                    other => other,
                })
            }
            _ => Ok(Step::Rest),
        }
    }

    fn publish(&self) -> Unless<Step> {
        let attachment = self.attachment;
        let record = self.record()?;
        let volume = self.volume()?;
        let bare_pv = self.pv_without_finalizer()?;
        if let Some(record) = record.filter(|record| record.handle != volume.handle) {
            return Err(Step::fail(format!(
                "the volume's handle is now {}, but this attachment was made for {}; delete the attachment to start over",
                volume.handle, record.handle
            )));
        }
        let access = volume.access.map_err(Step::fail)?;
        let node_id = self.registered_id(attachment);
        let node_id = node_id.ok_or_else(|| self.wait_for_node())?;
        if !access.is_multi_node() {
            self.no_other_node_has(&volume.handle, node_id)?;
        }
        let secrets = self.secrets(&volume.secret)?;

        let wanted = self.record_of(&volume.handle, &volume.secret, Some(node_id));
        let is_on_record = record == Some(&wanted) && attachment.node_id.as_ref() == Some(node_id);
        if !attachment.has_finalizer || !is_on_record {
            return Err(add_finalizer(wanted, node_id, bare_pv));
        }
        if let Some(name) = bare_pv {
            return Err(Step::AskForPv(name, PvNeed::Finalizer));
        }
        Ok(Step::Do(Action::Call(Call {
            verb: Verb::Publish(volume.clone(), access),
            handle: volume.handle.clone(),
            node_id: node_id.clone(),
            secrets,
        })))
    }

    /// The PV's name, while our finalizer is not on it for certain.
    fn pv_without_finalizer(&self) -> Unless<Option<Name>> {
        let (Some(name), Some(pv)) = (self.attachment.pv_name(), self.cache.pv(self.attachment))
        else {
            return Ok(None);
        };
        // A deleted PV stays for as long as its pod runs, and so does the need for its disk.
        if pv.terminating && !(self.attachment.attached && pv.has_finalizer) {
            return Err(Step::fail(format!(
                "PersistentVolume {name} is marked for deletion"
            )));
        }
        Ok((!pv.confirmed).then(|| name.clone()))
    }

    fn no_other_node_has(&self, handle: &VolumeHandle, node_id: &NodeId) -> Unless<()> {
        let is_repair = self.attachment.attached;
        let holder = self.peers(handle).find(|(_, peer)| {
            // A peer that is still getting its finalizer will itself wait for one that has it.
            let adding = peer.memory.adding_id.as_ref();
            let adding = adding.filter(|_| !self.attachment.has_finalizer);
            let mut ids = self.ids_held_by(peer).chain(adding);
            ids.any(|id| id != node_id) && old_node::is_worth_waiting_for(peer, is_repair)
        });
        match holder {
            Some((name, peer)) => Err(Step::Wait(Wait::OldNode(Peer::new(name, peer)))),
            None => Ok(()),
        }
    }

    /// The finalizer may have been stripped during the call, or lost to a restore of etcd.
    fn mark_attached(
        &self,
        Published {
            volume,
            node_id,
            context,
        }: &Published,
    ) -> Unless<Step> {
        self.record()?;
        if !self.attachment.will_unpublish(node_id) {
            let record = self.record_of(&volume.handle, &volume.secret, Some(node_id));
            return Err(add_finalizer(record, node_id, None));
        }
        Ok(Step::write(Write::MarkAttached(context.clone())))
    }

    /// Another attachment's detach leaves the disk on our machine only once we will unpublish it.
    fn take_over_from_a_leaving_peer(&self) -> Unless<()> {
        let attachment = self.attachment;
        let secret = match (self.record(), self.cache.volume(attachment)) {
            (Ok(Some(record)), _) => &record.secret,
            (Ok(None), Some(volume)) => &volume.secret,
            _ => return Ok(()),
        };
        let Some(handle) = &attachment.handle else {
            return Ok(());
        };
        let is_being_left = |id: &NodeId| {
            let mut leaving = self
                .peers(handle)
                .filter(|(_, it)| it.terminating && it.has_finalizer);
            leaving.any(|(_, peer)| self.ids_to_unpublish(peer).contains(&id))
        };
        let mut ids = self.ids_held_by(attachment);
        match ids.find(|id| !attachment.will_unpublish(id) && is_being_left(id)) {
            Some(id) => Err(add_finalizer(
                self.record_of(handle, secret, Some(id)),
                id,
                None,
            )),
            None => Ok(()),
        }
    }
}

fn add_finalizer(record: Record, node_id: &NodeId, pv: Option<Name>) -> Step {
    let node_id = node_id.clone();
    Step::write(Write::AddFinalizer {
        record,
        node_id,
        pv,
    })
}
