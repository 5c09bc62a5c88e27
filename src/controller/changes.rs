//! The watches, and who must be looked at again after each change.

use futures::{StreamExt, stream};
use tracing::info;

use super::{
    Controller, Job,
    work::{Cause, Work},
};
use crate::{
    Name,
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

pub(super) struct Watches {
    api: Api,
    pub attachments: Changes<wire::VolumeAttachment>,
    pub volumes: Changes<wire::PersistentVolume>,
    pub nodes: Changes<wire::CsiNode>,
    follows_volumes: bool,
}

impl Watches {
    pub fn new(api: Api) -> Self {
        let attachments = follow(api.clone(), names::ATTACHMENTS.into());
        Self {
            api,
            attachments,
            volumes: stream::empty().boxed(),
            nodes: stream::empty().boxed(),
            follows_volumes: false,
        }
    }

    pub fn relist_attachments(&mut self) {
        self.attachments = follow(self.api.clone(), names::ATTACHMENTS.into());
    }

    /// Only on demand, since a driver that attaches nothing may lack the permission.
    fn follow_volumes(&mut self) {
        if !std::mem::replace(&mut self.follows_volumes, true) {
            self.volumes = follow(self.api.clone(), names::VOLUMES.into());
            self.nodes = follow(self.api.clone(), names::CSI_NODES.into());
        }
    }
}

impl Controller {
    pub(super) fn react(&mut self) {
        for note in self.cache.take_notes() {
            match note {
                Note::AttachmentGone { name, volume } => {
                    self.finish(&name);
                    volume.iter().for_each(|volume| self.advance_volume(volume));
                }
                _ if !self.role.is_working() => {}
                Note::Attachment { name, anew } => self.revisit([name], anew),
                Note::LetGo { handle } => {
                    let peers = self.cache.with_handle(&handle).map(|(name, _)| name);
                    // One that outwaited the old node was most likely refused for its sake.
                    let is_held =
                        |work: &Work| work.cause() == Cause::OldNode || work.progress.waited_out;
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
                Note::Node { name } => self.revisit(
                    self.work_by_node.get(&name).cloned().collect::<Vec<_>>(),
                    true,
                ),
            }
        }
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
