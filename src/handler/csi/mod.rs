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
        let gave_up = self.attachment.terminating && self.progress.record_refused;
        if !self.attachment.is_inherited() || gave_up {
            return Ok(());
        }
        let going = self
            .cache
            .persistent_volume(self.attachment)
            .filter(|pv| pv.terminating);
        match self
            .attachment
            .memory
            .orphan_of
            .as_ref()
            .or(going.and_then(|pv| pv.volume.as_ref().ok()))
        {
            Some(volume) => Err(Step::Send(Errand::Record(self.record_of(
                &volume.handle,
                volume.secret.clone(),
                None,
            )))),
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

    /// The record with every ID so far, and with `node_id` as the latest.
    fn record_of(
        &self,
        handle: &Name,
        secret: Option<Arc<SecretRef>>,
        node_id: Option<&Name>,
    ) -> Record {
        let earlier = self
            .attachment
            .recorded_ids()
            .filter(|id| Some(*id) != node_id);
        let node_ids = earlier.chain(node_id).cloned().collect();
        Record::new(
            self.attachment.uid.clone(),
            handle.clone(),
            node_ids,
            secret,
        )
    }

    fn claim(
        &self,
        handle: &Name,
        secret: Option<Arc<SecretRef>>,
        node_id: &Name,
        hold: Option<Name>,
    ) -> Step {
        Step::Send(Errand::Claim {
            node_id: node_id.clone(),
            record: self.record_of(handle, secret, Some(node_id)),
            hold,
        })
    }

    fn volume(&self) -> Unless<&'a Arc<Volume>> {
        match &self.attachment.source {
            Source::Inline(volume) => Ok(volume),
            Source::Invalid(unusable) => Err(Step::Fail(unusable.error.to_string())),
            Source::Persistent(name) => match self.cache.volumes().get(name) {
                Some(pv) => pv
                    .volume
                    .as_ref()
                    .map_err(|it| Step::Fail(format!("PersistentVolume {name}: {}", it.error))),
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

    /// Every ID on record, and last the current one: the node's or, if the node has gone, that of
    /// the latest Publish.
    fn ids_to_unpublish(&self, attachment: &'a Attachment) -> Vec<&'a Name> {
        let latest = attachment
            .node_id
            .as_ref()
            .or(attachment.recorded_ids().last());
        let current = self.cache.nodes().get(&attachment.node).or(latest);
        let old = attachment.recorded_ids().filter(|id| Some(*id) != current);
        old.chain(current).collect()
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
