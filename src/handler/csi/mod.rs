//! For a driver that attaches through ControllerPublishVolume.

mod attach;
mod detach;

use std::sync::Arc;

use super::{Errand, Handler, Need, Progress, Step, Wait};
use crate::{
    Name,
    cluster::{
        cache::Cache,
        objects::{Attachment, Source},
        record::Record,
    },
    volume::{SecretRef, Volume},
};

pub(super) struct Csi;

impl Handler for Csi {
    fn name(&self) -> &'static str {
        "csi"
    }

    fn uses_volumes(&self) -> bool {
        true
    }

    fn next_step(&self, cache: &Cache, attachment: &Attachment, progress: &Progress) -> Step {
        let case = Case {
            cache,
            attachment,
            progress,
        };
        let step = case.record_inherited().and_then(|()| {
            if attachment.terminating {
                case.detach()
            } else {
                case.attach()
            }
        });
        step.unwrap_or_else(|earlier| earlier)
    }
}

/// An `Err` is a step that must come first, so that `?` reads as "otherwise do that".
type Unless<T> = Result<T, Step>;

struct Case<'a> {
    cache: &'a Cache,
    attachment: &'a Attachment,
    progress: &'a Progress,
}

impl<'a> Case<'a> {
    /// Only once the PV starts to go, so that a swap from the Go sidecar costs no writes.
    fn record_inherited(&self) -> Unless<()> {
        if !self.attachment.is_inherited() {
            return Ok(());
        }
        let going = self
            .cache
            .persistent_volume(self.attachment)
            .filter(|pv| pv.terminating);
        match self
            .attachment
            .orphan_of
            .as_ref()
            .or(going.and_then(|pv| pv.volume.as_ref().ok()))
        {
            Some(volume) => Err(Step::Send(Errand::Record(self.record_of(volume, None)))),
            None => Ok(()),
        }
    }

    fn record(&self) -> Unless<Option<&'a Record>> {
        self.attachment
            .record
            .as_ref()
            .map(Option::as_deref)
            .map_err(|error| Step::Fail(error.to_string()))
    }

    /// The record with every ID so far, and with `node_id`.
    fn record_of(&self, volume: &Volume, node_id: Option<&Name>) -> Record {
        let mut node_ids: Vec<Name> = self.attachment.recorded_ids().cloned().collect();
        node_ids.extend(node_id.filter(|id| !node_ids.contains(id)).cloned());
        Record::new(volume.handle.clone(), node_ids, volume.secret.clone())
    }

    fn volume(&self) -> Unless<&'a Arc<Volume>> {
        match &self.attachment.source {
            Source::Inline(volume) => Ok(volume),
            Source::Invalid(error) => Err(Step::Fail(error.to_string())),
            Source::Persistent(name) => match self.cache.volumes().get(name) {
                Some(pv) => pv
                    .volume
                    .as_ref()
                    .map_err(|error| Step::Fail(format!("PersistentVolume {name}: {error}"))),
                None if self.progress.looked_up => Err(Step::Wait(Wait::Volume(name.clone()))),
                None => Err(Step::Volume(name.clone(), Need::Lookup)),
            },
        }
    }

    fn current_id(&self) -> Option<&'a Name> {
        self.cache.nodes().get(&self.attachment.node)
    }

    fn wait_for_node(&self) -> Step {
        Step::Wait(Wait::Node {
            node: self.attachment.node.clone(),
            driver: self.cache.driver().clone(),
        })
    }

    fn secret_in_hand(&self, wanted: Option<&Arc<SecretRef>>) -> Unless<()> {
        match wanted {
            Some(wanted)
                if self
                    .progress
                    .secret
                    .as_ref()
                    .is_none_or(|(read, _)| read != wanted) =>
            {
                Err(Step::Send(Errand::ReadSecret(wanted.clone())))
            }
            _ => Ok(()),
        }
    }

    /// Our other attachments of the same disk.
    fn peers(&self, handle: &Name) -> impl Iterator<Item = (&'a Name, &'a Attachment)> {
        self.cache
            .with_handle(handle)
            .filter(|(_, peer)| !std::ptr::eq(*peer, self.attachment))
    }

    /// The node IDs under which an attachment may have its disk. With none on record, its node's.
    fn ids_held_by(&self, peer: &'a Attachment) -> impl Iterator<Item = &'a Name> {
        let unrecorded = peer
            .recorded_ids()
            .next()
            .is_none()
            .then(|| self.cache.nodes().get(&peer.node));
        peer.recorded_ids()
            .chain(unrecorded.flatten())
            .filter(|_| peer.may_hold_disk())
    }
}
