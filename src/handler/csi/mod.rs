//! For a driver that attaches through ControllerPublishVolume. This file has the facts that both
//! directions go by.
//!
//! Each function reads as a list of conditions, where `?` leaves with the step that must come first:
//!
//! ```text
//! let volume = self.volume()?;                  or else wait for the PV
//! let secrets = self.secrets(&volume.secret)?;  or else read the Secret
//! Ok(Step::Do(Action::Call(…)))
//! ```

mod attach;
mod detach;
mod pv;

use std::sync::Arc;

use super::{Action, Handler, Progress, PvAction, PvNeed, Step};
use crate::{
    informer::Cache,
    model::{
        Attachment, Name, NodeId, Secrets, Source, VolumeHandle, Wait, Write,
        record::Record,
        volume::{CsiVolume, SecretRef},
    },
};

pub(super) struct Csi;

impl Handler for Csi {
    fn name(&self) -> &'static str {
        "csi"
    }

    fn uses_pvs(&self) -> bool {
        true
    }

    fn next_step(&self, cache: &Cache, attachment: &Attachment, progress: &Progress) -> Step {
        let case = Case {
            cache,
            attachment,
            progress,
        };
        case.next_step().unwrap_or_else(|earlier| earlier)
    }

    fn next_pv_action(&self, cache: &Cache, pv: &Name, need: Option<PvNeed>) -> Option<PvAction> {
        pv::next_action(cache, pv, need)
    }
}

/// An `Err` is a step that must come first, so that `?` reads as "otherwise do that".
type Unless<T> = Result<T, Step>;

/// One attachment, and all that is known about it.
struct Case<'a> {
    cache: &'a Cache,
    attachment: &'a Attachment,
    progress: &'a Progress,
}

impl<'a> Case<'a> {
    fn next_step(&self) -> Unless<Step> {
        self.record_inherited()?;
        if self.attachment.terminating {
            self.detach()
        } else {
            self.attach()
        }
    }

    /// Only once the PV starts to go, so that a swap from the Go sidecar costs no writes.
    fn record_inherited(&self) -> Unless<()> {
        let attachment = self.attachment;
        if !attachment.is_inherited() || self.progress.record_refused {
            return Ok(());
        }
        let going = self.cache.pv(attachment).filter(|pv| pv.terminating);
        let going = going.and_then(|pv| pv.volume.as_ref().ok());
        match attachment.memory.orphan_of.as_ref().or(going) {
            Some(volume) => Err(Step::write(Write::AddRecord {
                record: self.record_of(&volume.handle, &volume.secret, None),
                node_id: attachment.node_id.clone(),
            })),
            None => Ok(()),
        }
    }

    fn record(&self) -> Unless<Option<&'a Record>> {
        let record = self.attachment.record.as_ref();
        record.map(Option::as_deref).map_err(Step::fail)
    }

    /// The record with every ID so far, and with `node_id` as the latest.
    fn record_of(
        &self,
        handle: &VolumeHandle,
        secret: &Option<Arc<SecretRef>>,
        node_id: Option<&NodeId>,
    ) -> Record {
        let Case { attachment, .. } = self;
        let earlier = attachment.recorded_ids().filter(|id| Some(*id) != node_id);
        let node_ids = earlier.chain(node_id).cloned().collect();
        Record::new(
            attachment.uid.clone(),
            handle.clone(),
            node_ids,
            secret.clone(),
        )
    }

    fn volume(&self) -> Unless<&'a Arc<CsiVolume>> {
        match &self.attachment.source {
            Source::Inline(volume) => Ok(volume),
            Source::Invalid(unusable) => Err(Step::fail(&unusable.error)),
            Source::Pv(name) => match self.cache.pvs().get(name).map(|pv| &pv.volume) {
                Some(Ok(volume)) => Ok(volume),
                Some(Err(it)) => Err(Step::fail(format!("PersistentVolume {name}: {}", it.error))),
                None if self.progress.pv_looked_up => Err(Step::Wait(Wait::Pv(name.clone()))),
                None => Err(Step::AskForPv(name.clone(), PvNeed::Lookup)),
            },
        }
    }

    /// The content of this very Secret. The PV may have been replaced since another was read.
    fn secrets(&self, wanted: &Option<Arc<SecretRef>>) -> Unless<Option<Secrets>> {
        match (wanted, &self.progress.secret) {
            (None, _) => Ok(None),
            (Some(wanted), Some((read, secrets))) if read == wanted => Ok(Some(secrets.clone())),
            (Some(wanted), _) => Err(Step::Do(Action::GetSecret(wanted.clone()))),
        }
    }

    fn wait_for_node(&self) -> Step {
        Step::Wait(Wait::Node {
            node: self.attachment.node.clone(),
            driver: self.cache.driver().clone(),
        })
    }

    /// Our other attachments of the same disk.
    fn peers(&self, handle: &VolumeHandle) -> impl Iterator<Item = (&'a Name, &'a Attachment)> {
        let all = self.cache.with_handle(handle);
        all.filter(|(_, peer)| !std::ptr::eq(*peer, self.attachment))
    }

    /// The ID in the CSINode of an attachment's node. A Publish goes to no other.
    fn registered_id(&self, attachment: &Attachment) -> Option<&'a NodeId> {
        self.cache.nodes().get(&attachment.node)
    }

    /// Every ID on record, and last the current one: the node's or, if the node has gone, that of
    /// the latest Publish.
    fn ids_to_unpublish(&self, attachment: &'a Attachment) -> Vec<&'a NodeId> {
        let latest = attachment.recorded_ids().last();
        let latest = attachment.node_id.as_ref().or(latest);
        let current = self.registered_id(attachment).or(latest);
        let old = attachment.recorded_ids().filter(|id| Some(*id) != current);
        old.chain(current).collect()
    }

    /// The node IDs under which an attachment may have its disk. With none on record, its node's.
    fn ids_held_by(&self, attachment: &'a Attachment) -> impl Iterator<Item = &'a NodeId> {
        let has_none = attachment.recorded_ids().next().is_none();
        let unrecorded = self.registered_id(attachment).filter(|_| has_none);
        let ids = attachment.recorded_ids().chain(unrecorded);
        ids.filter(|_| attachment.may_hold_disk())
    }
}
