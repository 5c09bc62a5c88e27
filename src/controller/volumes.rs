//! Requests about PVs: fetching one, and adding and removing our finalizer.
//!
//! A PV has one request in flight at most, so a release can never overtake the next hold.

use futures::FutureExt;
use tokio::time::Instant;
use tracing::{info, trace, warn};

use super::{
    Controller, Job,
    outcomes::Done,
    work::{FREE_RETRIES, State},
};
use crate::{
    Name,
    backoff::Backoff,
    cluster::{
        api::{ApiError, ErrorKind},
        cache::Found,
        requests::{self, Target},
        store::Ticket,
        wire,
    },
    handler::Need,
    queue::{Class, Lane, Slot},
};

pub(super) struct VolumeWork {
    /// What attachments wait for, and the lane of one of them.
    need: Option<(Need, Lane)>,
    pub state: State,
    backoff: Backoff,
    api_backoff: Backoff,
    release_at: Instant,
    failed_releases: u32,
    /// The requests of the attachment that waits for it keep failing.
    is_retry: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Errand {
    Fetch,
    Hold,
    Release,
}

impl VolumeWork {
    fn class(&self, errand: Errand) -> Class {
        match errand {
            Errand::Release if self.failed_releases > FREE_RETRIES => Class::Retry,
            Errand::Release => Class::Chore,
            Errand::Fetch | Errand::Hold if self.is_retry => Class::Retry,
            Errand::Fetch | Errand::Hold => Class::Claim,
        }
    }
}

pub(super) struct VolumeDone {
    name: Name,
    uid: Option<Name>,
    errand: Errand,
    slot: Slot,
    ticket: Ticket,
    outcome: Result<Box<wire::PersistentVolume>, ApiError>,
}

impl Controller {
    pub(super) fn need_volume(&mut self, name: &Name, need: Need, lane: Lane, is_retry: bool) {
        let work = self.open_volume_work(name);
        if work.need.as_ref().is_none_or(|(known, _)| *known < need) {
            (work.need, work.is_retry) = (Some((need, lane)), is_retry);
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
        let class = work.class(errand);
        self.requests.push(&job, class, lane);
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
                failed_releases: 0,
                is_retry: false,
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
        let (volumes, finalizer) = (self.cache.volumes(), self.cache.finalizer());
        let uid = volumes.uid(name).cloned();
        let target = || Some(Target::volume(name, uid.as_ref()?, volumes.get(name)?));
        let request = match errand {
            Errand::Fetch => requests::get_volume(name),
            Errand::Hold => target()?.add_finalizer(finalizer),
            Errand::Release => target()?.remove_finalizer(finalizer),
        };
        let class = self.volume_work.get(name)?.class(errand);
        let ticket = self.cache.ask_about_volume(name);
        if errand == Errand::Release {
            self.cache.note_release(name);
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
        let slot = self.requests.start(class, self.now);
        self.tasks.push(
            async move {
                Done::Volume(VolumeDone {
                    name,
                    uid,
                    errand,
                    slot,
                    ticket,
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
            slot,
            ticket,
            outcome,
        }: VolumeDone,
    ) {
        self.request_ended(slot, outcome.as_ref().err());
        let (found, error) = match outcome {
            Ok(object) => (Found::Object(object), None),
            Err(error) if error.kind == ErrorKind::NotFound => (Found::Gone, None),
            Err(error) => (Found::NoAnswer, Some(error)),
        };
        let settled = self
            .cache
            .volume_replied(&name, uid.as_deref(), ticket, found);
        if let Some(work) = self.volume_work.get_mut(&name) {
            if let State::Running { since, .. } = work.state {
                self.telemetry
                    .metrics
                    .volume_queue
                    .worked
                    .observe((self.now - since).as_secs_f64());
            }
            if error.is_none() && work.class(errand) == Class::Retry {
                self.requests.recovered();
            }
            (work.need, work.state) = (None, State::Idle);
            if errand == Errand::Release {
                let backoff = if error.as_ref().is_some_and(ApiError::is_passing) {
                    &mut work.api_backoff
                } else {
                    &mut work.backoff
                };
                let asked = error.as_ref().and_then(|error| error.retry_after);
                work.release_at = self.now + backoff.next_delay().max(asked.unwrap_or_default());
                work.failed_releases += u32::from(error.is_some());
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
}
