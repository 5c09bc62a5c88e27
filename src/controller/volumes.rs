//! Requests about PVs: fetching one, and adding and removing our finalizer.
//!
//! A PV has one request in flight at most, so a release can never overtake the next hold.

use futures::FutureExt;
use tokio::time::Instant;
use tracing::{info, trace, warn};

use super::{Controller, Job, outcomes::Done, work::State};
use crate::{
    Name,
    backoff::Backoff,
    cluster::{
        api::{ApiError, ErrorKind},
        requests::Target,
        wire,
    },
    handler::Need,
    queue::{Class, Lane},
    text,
};

pub(super) struct VolumeWork {
    /// What attachments wait for, and the lane of one of them.
    need: Option<(Need, Lane)>,
    pub state: State,
    backoff: Backoff,
    api_backoff: Backoff,
    release_at: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Errand {
    Fetch,
    Hold,
    Release,
}

impl Errand {
    fn class(self) -> Class {
        if self == Self::Release {
            Class::Chore
        } else {
            Class::Claim
        }
    }
}

pub(super) struct VolumeDone {
    name: Name,
    uid: Box<str>,
    errand: Errand,
    outcome: Result<Box<wire::PersistentVolume>, ApiError>,
}

impl Controller {
    pub(super) fn need_volume(&mut self, name: &Name, need: Need, lane: Lane) {
        let work = self.open_volume_work(name);
        if work.need.as_ref().is_none_or(|(known, _)| *known < need) {
            work.need = Some((need, lane));
        }
        self.advance_volume(name);
    }

    pub(super) fn advance_volume(&mut self, name: &Name) {
        let running = self
            .volume_work
            .get(name)
            .is_some_and(|work| matches!(work.state, State::Running { .. }));
        if running || !self.role.is_working() {
            return;
        }
        let Some(errand) = self.volume_errand(name) else {
            return self.retire_volume(name);
        };
        let (job, now) = (Job::Volume(name.clone()), self.now);
        let work = self.open_volume_work(name);
        if errand == Errand::Release && work.release_at > now {
            let at = work.release_at;
            return self.timers.set(&job, Some(at));
        }
        if work.state == State::Idle {
            work.state = State::Queued {
                since: now,
                for_call: false,
            };
        }
        let lane = work.need.as_ref().map(|(_, lane)| lane.clone());
        self.requests.push(&job, errand.class(), lane);
    }

    pub(super) fn retire_volume(&mut self, name: &Name) {
        if self.volume_work.remove(name).is_some() {
            let job = Job::Volume(name.clone());
            self.requests.remove(&job);
            self.timers.set(&job, None);
        }
    }

    fn open_volume_work(&mut self, name: &Name) -> &mut VolumeWork {
        self.volume_work.entry(name.clone()).or_insert_with(|| {
            self.telemetry.metrics.volume_queue.adds.inc();
            let backoff = Backoff::new(self.config.retry_start, self.config.retry_max);
            VolumeWork {
                need: None,
                state: State::Idle,
                backoff,
                api_backoff: Backoff::api(),
                release_at: self.now,
            }
        })
    }

    fn volume_errand(&self, name: &Name) -> Option<Errand> {
        if !self.handler.uses_volumes() || self.role.is_stopping() {
            return None;
        }
        let pv = self.cache.volumes().get(name);
        if self.cache.naming_volume(name).next().is_none() {
            return pv
                .filter(|pv| pv.has_finalizer && (pv.terminating || pv.unmigrated))
                .map(|_| Errand::Release);
        }
        match (self.volume_work.get(name)?.need.as_ref()?.0, pv) {
            (_, None) => Some(Errand::Fetch),
            (Need::Hold, Some(pv)) if pv.has_finalizer && !pv.confirmed => Some(Errand::Fetch),
            (Need::Hold, Some(pv)) if !pv.has_finalizer && !pv.terminating => Some(Errand::Hold),
            _ => None,
        }
    }

    pub(super) fn start_volume_request(&mut self, name: &Name) -> Option<()> {
        let Some(errand) = self.volume_errand(name) else {
            self.retire_volume(name);
            return None;
        };
        let uid = self
            .cache
            .volumes()
            .entry(name)
            .map(|entry| entry.uid.clone())
            .unwrap_or_default();
        let target = Target::volume(name, &uid);
        let request = match errand {
            Errand::Fetch => target.get(),
            Errand::Hold => target.add_finalizer(self.cache.finalizer()),
            Errand::Release => target.remove_finalizer(self.cache.finalizer()),
        };
        match errand {
            Errand::Fetch => self.cache.note_fetch(name),
            Errand::Hold => {}
            Errand::Release => self.cache.note_release(name),
        }
        trace!(pv = &**name, ?errand, "Sending");
        let state = std::mem::replace(
            &mut self.volume_work.get_mut(name)?.state,
            State::Running {
                since: self.now,
                is_call: false,
            },
        );
        if let State::Queued { since, .. } = state {
            self.telemetry
                .metrics
                .volume_queue
                .queued
                .observe((self.now - since).as_secs_f64());
        }
        let (api, name) = (self.api.clone(), name.clone());
        self.requests.start(errand.class(), self.now);
        self.tasks.push(
            async move {
                Done::Volume(VolumeDone {
                    name,
                    uid,
                    errand,
                    outcome: api.send(&request).await,
                })
            }
            .boxed(),
        );
        Some(())
    }

    pub(super) fn volume_request_ended(
        &mut self,
        VolumeDone {
            name,
            uid,
            errand,
            outcome,
        }: VolumeDone,
    ) {
        self.request_ended(errand.class(), outcome.as_ref().err());
        let settled = self.cache.end_fetch(&name);
        let error = match outcome {
            Ok(object) => {
                self.cache.volume_replied(*object, settled);
                None
            }
            Err(error) if error.kind == ErrorKind::NotFound => {
                self.cache.bury_volume(&name, &uid);
                None
            }
            Err(error) => Some(self.without_mount_options(&name, error)),
        };
        if let Some(work) = self.volume_work.get_mut(&name) {
            if let State::Running { since, .. } = work.state {
                self.telemetry
                    .metrics
                    .volume_queue
                    .worked
                    .observe((self.now - since).as_secs_f64());
            }
            (work.need, work.state) = (None, State::Idle);
            if errand == Errand::Release {
                let backoff = if error.as_ref().is_some_and(ApiError::is_passing) {
                    &mut work.api_backoff
                } else {
                    &mut work.backoff
                };
                work.release_at = self.now + backoff.next_delay();
            }
        }
        match &error {
            None if errand == Errand::Release => {
                info!(pv = &*name, "Released the PersistentVolume")
            }
            Some(error) if errand == Errand::Release => {
                warn!(pv = &*name, err = %error, "Cannot release the PersistentVolume")
            }
            _ => {}
        }
        if error.is_some() {
            self.telemetry.metrics.volume_queue.retries.inc();
        }
        self.resume_waiters(
            &name,
            settled,
            error.filter(|_| errand != Errand::Release).as_ref(),
        );
        self.advance_volume(&name);
    }

    /// A failed fetch or hold is the failure of each attachment that waits for it.
    fn resume_waiters(&mut self, volume: &Name, looked_up: bool, error: Option<&ApiError>) {
        let names: Vec<Name> = self.cache.naming_volume(volume).cloned().collect();
        for name in &names {
            let Some(work) = self
                .work
                .get_mut(name)
                .filter(|work| work.state == State::AwaitsVolume)
            else {
                continue;
            };
            work.streak += 1;
            match error {
                Some(error) => self.api_failed(name, error),
                None => work.progress.looked_up |= looked_up,
            }
        }
        self.react();
        names.iter().for_each(|name| self.advance(name));
    }

    /// The API server and its webhooks may quote the object that they refuse.
    fn without_mount_options(&self, name: &str, error: ApiError) -> ApiError {
        match self
            .cache
            .volumes()
            .get(name)
            .and_then(|pv| pv.volume.as_ref().ok())
        {
            Some(volume) => ApiError {
                detail: text::scrub(&error.detail, [], &volume.mount_options),
                ..error
            },
            None => error,
        }
    }
}
