//! Requests about PVs: reading one, and adding and removing our finalizer.
//!
//! A PV has one request in flight at most, so a removal can never overtake the next addition.

use std::{collections::HashMap, time::Instant};

use tracing::{info, trace, warn};

use super::{
    Context, Job, Measurement, Queue,
    messages::{PvSent, Sender},
    retry::ApiRetry,
    task::{Phase, Pool, Task},
};
use crate::{
    handler::{PvAction, PvNeed},
    informer::Found,
    model::{ApiError, ErrorKind, Name, Reply, Request, Target},
    workqueue::{Backoff, Class, Lane},
};

#[derive(Default)]
pub(super) struct PvTasks(HashMap<Name, PvTask>);

struct PvTask {
    phase: Phase,
    /// What attachments wait for, with the lane and the class of one of them.
    need: Option<(PvNeed, Lane, Class)>,
    /// Nobody waits for a removal, so it has backoffs of its own.
    remove_at: Instant,
    backoff: Backoff,
    api: ApiRetry,
}

impl PvTask {
    fn class(&self, action: PvAction) -> Class {
        match &self.need {
            Some((.., class)) if action != PvAction::RemoveFinalizer => *class,
            _ => self.api.class(Class::Chore),
        }
    }
}

impl PvTasks {
    pub fn phases(&self) -> impl Iterator<Item = Phase> {
        self.0.values().map(|task| task.phase)
    }

    pub fn need(&mut self, cx: &mut Context, name: &Name, need: PvNeed, waiter: &Task) {
        let task = self.get_or_add(cx, name);
        if task.need.as_ref().is_none_or(|(known, ..)| *known < need) {
            let class = waiter.retry.api.class(Class::Finalizer);
            task.need = Some((need, waiter.lane.clone(), class));
        }
        self.advance(cx, name);
    }

    pub fn advance(&mut self, cx: &mut Context, name: &Name) {
        if !cx.role.is_working() || self.0.get(name).is_some_and(|it| it.phase.is_running()) {
            return;
        }
        let Some(action) = self.plan(cx, name) else {
            return self.remove(cx, name);
        };
        let (task, job) = (self.get_or_add(cx, name), Job::Pv(name.clone()));
        if action == PvAction::RemoveFinalizer && task.remove_at > cx.now {
            return cx.timers.set(&job, Some(task.remove_at));
        }
        task.phase.queue(Pool::Requests, cx.now);
        let lane = task.need.as_ref().map(|(_, lane, _)| lane.clone());
        cx.requests.push(&job, task.class(action), lane);
    }

    fn plan(&self, cx: &Context, name: &Name) -> Option<PvAction> {
        let need = self
            .0
            .get(name)
            .and_then(|task| Some(task.need.as_ref()?.0));
        let action = cx.handler.next_pv_action(&cx.cache, name, need);
        action.filter(|_| !cx.role.is_stopping())
    }

    /// The action is planned once more, since it may have waited long.
    pub fn take_turn(&mut self, cx: &mut Context, name: &Name) {
        let pvs = cx.cache.pvs();
        let uid = pvs.uid(name).cloned();
        let pv = uid.as_ref().zip(pvs.get(name));
        let target = pv.map(|(uid, pv)| Target::new(name, uid, pv.mount_options()));
        let (action, request) = match (self.plan(cx, name), target) {
            (Some(it @ PvAction::Get), _) => (it, Request::GetPv(name.clone())),
            (Some(it @ PvAction::AddFinalizer), Some(pv)) => (it, Request::AddPvFinalizer(pv)),
            (Some(it @ PvAction::RemoveFinalizer), Some(pv)) => {
                cx.cache.doubt_finalizer(name);
                (it, Request::RemovePvFinalizer(pv))
            }
            _ => return self.remove(cx, name),
        };
        trace!(pv = &**name, ?action, "Sending");
        let task = self.get_or_add(cx, name);
        task.phase.start(cx, Queue::Pvs, Pool::Requests);
        let sent = PvSent {
            name: name.clone(),
            ticket: cx.cache.ask_about_pv(name),
            uid,
            action,
        };
        cx.send(task.class(action), Sender::PvTask(sent), request);
    }

    /// Gives the attachments that wait for the PV their error, or says whether the cache has the reply.
    pub fn replied(
        &mut self,
        cx: &mut Context,
        sent: PvSent,
        reply: Result<Reply, ApiError>,
    ) -> Result<bool, ApiError> {
        let PvSent {
            name,
            uid,
            action,
            ticket,
        } = sent;
        let (found, error) = match reply {
            Ok(Reply::Pv(object)) => (Found::Object(object), None),
            Err(error) if error.kind == ErrorKind::NotFound => (Found::Gone, None),
            other => (Found::NoAnswer, other.err()),
        };
        let is_cached = cx.cache.pv_replied(&name, uid.as_deref(), ticket, found);
        let task = self.get_or_add(cx, &name);
        task.phase.end(cx, Queue::Pvs);
        if error.is_some() {
            cx.measure(Measurement::Retried(Queue::Pvs));
        } else if task.class(action) == Class::Retry {
            cx.requests.recovered();
        }
        task.need = None;
        if action != PvAction::RemoveFinalizer {
            return error.map_or(Ok(is_cached), Err);
        }
        let delay = match &error {
            Some(error) if error.is_passing() => task.api.next_delay(error),
            _ => task.backoff.next_delay(),
        };
        task.remove_at = cx.now + delay;
        if let Some(error) = error {
            task.api.count_failure();
            warn!(pv = &*name, err = %error, "Cannot release the PersistentVolume");
        } else {
            info!(pv = &*name, "Released the PersistentVolume");
        }
        Ok(is_cached)
    }

    fn get_or_add(&mut self, cx: &mut Context, name: &Name) -> &mut PvTask {
        self.0.entry(name.clone()).or_insert_with(|| {
            cx.measure(Measurement::Added(Queue::Pvs));
            PvTask {
                phase: Phase::Idle,
                need: None,
                remove_at: cx.now,
                backoff: Backoff::new(cx.config.retry_start, cx.config.retry_max),
                api: ApiRetry::default(),
            }
        })
    }

    fn remove(&mut self, cx: &mut Context, name: &Name) {
        if self.0.remove(name).is_some() {
            let job = Job::Pv(name.clone());
            cx.requests.remove(&job);
            cx.timers.set(&job, None);
        }
    }

    pub fn drop_all(&mut self, cx: &mut Context) {
        for name in Vec::from_iter(self.0.keys().cloned()) {
            self.remove(cx, &name);
        }
    }
}
