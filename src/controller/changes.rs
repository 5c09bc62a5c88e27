//! The watches, and who must be looked at again after each change.

use std::time::Duration;

use futures::{StreamExt, stream};
use tokio::time::Instant;
use tracing::info;

use super::{
    Controller, Job,
    work::{Cause, Work},
};
use crate::{
    Direction, Name,
    backoff::Backoff,
    cluster::{
        api::Api,
        cache::Note,
        names,
        watch::{Changes, follow},
        wire,
    },
    driver::Driver,
    handler,
};

/// An API server that has stayed for this long is not coming and going.
const STEADY: Duration = Duration::from_secs(60);

pub(super) struct Watches {
    api: Api,
    pub attachments: Changes<wire::VolumeAttachment>,
    pub volumes: Changes<wire::PersistentVolume>,
    pub nodes: Changes<wire::CsiNode>,
    follows_volumes: bool,
    backoff: Backoff,
    relisted_at: Option<Instant>,
}

impl Watches {
    pub fn new(api: Api) -> Self {
        let attachments = follow(api.clone(), names::ATTACHMENTS.into(), Duration::ZERO);
        Self {
            api,
            attachments,
            volumes: stream::empty().boxed(),
            nodes: stream::empty().boxed(),
            follows_volumes: false,
            backoff: Backoff::api(),
            relisted_at: None,
        }
    }

    pub fn relist_attachments(&mut self, pause: Duration) {
        self.attachments = follow(self.api.clone(), names::ATTACHMENTS.into(), pause);
    }

    fn relist_volumes(&mut self, pause: Duration) {
        self.volumes = follow(self.api.clone(), names::VOLUMES.into(), pause);
        self.nodes = follow(self.api.clone(), names::CSI_NODES.into(), pause);
    }

    fn relist_all(&mut self, pause: Duration, now: Instant) {
        if self
            .relisted_at
            .replace(now)
            .is_some_and(|last| now > last + STEADY)
        {
            self.backoff.reset();
        }
        let pause = pause.max(self.backoff.next_delay());
        self.relist_attachments(pause);
        if self.follows_volumes {
            self.relist_volumes(pause);
        }
    }

    /// Only on demand, since a driver that attaches nothing may lack the permission.
    fn follow_volumes(&mut self) {
        if !std::mem::replace(&mut self.follows_volumes, true) {
            self.relist_volumes(Duration::ZERO);
        }
    }
}

impl Controller {
    pub(super) fn react(&mut self) {
        if std::mem::take(&mut self.was_frozen) {
            self.list_again(Duration::ZERO);
        }
        // Looking at an attachment can leave a further note.
        while let notes = self.cache.take_notes()
            && !notes.is_empty()
        {
            notes.into_iter().for_each(|note| self.react_to(note));
        }
    }

    fn react_to(&mut self, note: Note) {
        match note {
            Note::Away(pause) => self.list_again(pause),
            Note::AttachmentGone { name, volume } => {
                self.finish(&name);
                volume.iter().for_each(|volume| self.advance_volume(volume));
            }
            Note::Attachment { name, anew } => {
                let node = self
                    .cache
                    .attachments()
                    .get(&name)
                    .map(|it| it.node.clone());
                self.revisit([name], anew);
                node.iter().for_each(|node| self.revisit_waiters(node));
            }
            Note::Memory { node } => self.revisit_waiters(&node),
            Note::LetGo { handle, outwaited } => {
                let peers = self.cache.with_handle(&handle).map(|(name, _)| name);
                // One that outwaited the old node was most likely refused for its sake.
                let is_held = |work: &Work| {
                    matches!(work.cause(), Cause::OldNode | Cause::SameMachine)
                        || (outwaited && work.lane.direction == Direction::Attach)
                };
                let held =
                    peers.filter(|name| self.work.get(*name).is_some_and(|work| is_held(work)));
                self.revisit(held.cloned().collect::<Vec<_>>(), true);
            }
            Note::Volume { name, anew } => {
                self.revisit(
                    self.cache.naming_volume(&name).cloned().collect::<Vec<_>>(),
                    anew,
                );
                self.advance_volume(&name);
            }
            Note::Node { name } => {
                self.revisit(
                    self.work_by_node.get(&name).cloned().collect::<Vec<_>>(),
                    true,
                );
                self.revisit_waiters(&name);
            }
        }
    }

    /// No work starts until the lists have ended, and a listing of the driver's counts for nothing.
    fn list_again(&mut self, pause: Duration) {
        info!("The API server may have been away; listing everything again");
        self.cache.distrust();
        self.watches.relist_all(pause, self.now);
        self.review_role();
    }

    fn revisit_waiters(&mut self, node: &Name) {
        let waiters = self.waiters.remove(node);
        self.revisit(waiters.into_iter().flatten(), false);
    }

    fn revisit(&mut self, names: impl IntoIterator<Item = Name>, anew: bool) {
        for name in names {
            if anew {
                self.wake(&name)
            } else {
                self.advance(&name)
            }
        }
    }

    pub(super) fn revisit_unfinished(&mut self, anew: bool) {
        self.revisit(self.work.keys().cloned().collect::<Vec<_>>(), anew);
    }

    /// Looks at every cached object, without a new list.
    pub(super) fn review_all(&mut self) {
        self.waiters.clear();
        self.revisit(
            self.cache
                .attachments()
                .names()
                .cloned()
                .collect::<Vec<_>>(),
            false,
        );
        for name in self.cache.volumes().names().cloned().collect::<Vec<_>>() {
            self.advance_volume(&name);
        }
        self.timers.set(
            &Job::Resync,
            self.config.resync.map(|pause| self.now + pause),
        );
    }

    /// A driver that restarted may be another version, so every failure gets a new try.
    pub(super) fn driver_changed(&mut self, driver: Option<Driver>) {
        let is_back = driver.is_some();
        if let Some(driver) = &driver {
            self.handler = handler::for_driver(driver.capabilities);
            info!(handler = self.handler.name(), "Chose the handler");
            if self.handler.uses_volumes() {
                self.watches.follow_volumes();
            }
            self.timers.set(&Job::Resync, Some(self.now));
        }
        self.driver = driver;
        self.role.driver_changed(is_back, self.now);
        self.review_role();
        self.revisit_unfinished(is_back);
    }
}
