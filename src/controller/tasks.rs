//! Every attachment that has something left to do: who is looked at again, and who goes into a queue.
//!
//! ```text
//! a change, an alarm or an outcome ─▶ plan ─▶ queue ─▶ its turn: plan again ─▶ start
//! ```

use std::collections::{BTreeSet, HashMap};

use tonic::Code;
use tracing::{debug, trace, warn};

use super::{
    Called, Context, Effect, Job, Measurement, Queue,
    messages::{PvSent, Sender, TaskSent},
    pv_tasks::PvTasks,
    task::{Phase, Pool, Task},
};
use crate::{
    handler::{Action, Lesson, Progress, PvNeed, Step},
    informer::{Found, Index, Note},
    model::{
        ApiError, CallError, Direction, ErrorKind, Name, NodeId, PublishContext, Reply, Request,
        Target, Wait, WaitReason, Write,
    },
    workqueue::{CallId, CallSpec, Verdict},
};

#[derive(Default)]
pub(super) struct Tasks {
    tasks: HashMap<Name, Box<Task>>,
    by_node: Index<Name>,
    /// Those that wait for another attachment, by that one's node.
    waiters: HashMap<Name, BTreeSet<Name>>,
    pub pvs: PvTasks,
}

impl Tasks {
    pub fn all(&self) -> impl ExactSizeIterator<Item = &Task> {
        self.tasks.values().map(Box::as_ref)
    }

    pub fn names(&self) -> Vec<Name> {
        let mut names = Vec::from_iter(self.tasks.keys().cloned());
        // So that the same inputs always have the same effects.
        names.sort_unstable();
        names
    }

    pub fn progress(&self, name: &Name) -> Option<&Progress> {
        self.tasks.get(name).map(|task| &task.progress)
    }

    /// Those that back off after a failure of their own.
    pub fn failing(&self) -> BTreeSet<&Name> {
        let is_failing = |task: &Task| {
            matches!(
                task.retry.reason(),
                Some(WaitReason::Retry | WaitReason::NodeFull)
            )
        };
        self.tasks
            .iter()
            .filter(move |(_, task)| is_failing(task))
            .map(|(name, _)| name)
            .collect()
    }

    /// Whether a result of the driver's waits for the API server.
    pub fn owe_a_write(&self) -> bool {
        let owes =
            |task: &Task| task.progress.owes_a_write() && task.wait_reason() == WaitReason::Api;
        self.all().any(owes)
    }

    /// Looks at an attachment again. Safe at any time: it neither resets nor skips a backoff.
    pub fn advance(&mut self, cx: &mut Context, name: &Name) {
        let is_running = self.tasks.get(name).is_some_and(|it| it.phase.is_running());
        if cx.role.is_working() && !is_running {
            let action = self.plan(cx, name);
            self.line_up(cx, name, action);
        }
    }

    /// With `wake`, their backoffs end, since what caused the failures may have changed.
    pub fn revisit(&mut self, cx: &mut Context, names: impl IntoIterator<Item = Name>, wake: bool) {
        for name in names {
            if let Some(task) = self.tasks.get_mut(&name).filter(|_| wake) {
                task.retry.wake(task.phase.is_running());
            }
            self.advance(cx, &name);
        }
    }

    pub fn advance_all(&mut self, cx: &mut Context) {
        self.revisit(cx, self.names(), false);
    }

    /// Looks at every cached object, without a new list.
    pub fn resync(&mut self, cx: &mut Context) {
        self.waiters.clear();
        self.revisit(cx, owned(cx.cache.attachments().names()), false);
        for name in owned(cx.cache.pvs().names()) {
            self.pvs.advance(cx, &name);
        }
        cx.timers
            .set(&Job::Resync, cx.config.resync.map(|pause| cx.now + pause));
    }

    pub fn react(&mut self, cx: &mut Context, note: Note) {
        match note {
            Note::Away(_) => {}
            Note::Attachment { name, anew } => {
                let node = cx.cache.attachments().get(&name).map(|it| it.node.clone());
                self.revisit(cx, [name], anew);
                node.iter().for_each(|node| self.revisit_waiters(cx, node));
            }
            Note::AttachmentGone { name, pv } => {
                self.finish(cx, &name);
                pv.iter().for_each(|pv| self.pvs.advance(cx, pv));
            }
            Note::Memory { node } => self.revisit_waiters(cx, &node),
            Note::LetGo { handle, outwaited } => {
                // One that outwaited the old node was most likely refused for its sake.
                let is_held_up = |task: &Task| {
                    matches!(
                        task.wait_reason(),
                        WaitReason::OldNode | WaitReason::SameMachine
                    ) || (outwaited && task.lane.direction == Direction::Attach)
                };
                let peers = cx.cache.with_handle(&handle).map(|(name, _)| name);
                let held_up =
                    peers.filter(|name| self.tasks.get(*name).is_some_and(|it| is_held_up(it)));
                self.revisit(cx, owned(held_up), true);
            }
            Note::Pv { name, anew } => {
                self.revisit(cx, owned(cx.cache.naming_pv(&name)), anew);
                self.pvs.advance(cx, &name);
            }
            Note::Node { name } => {
                self.revisit(cx, owned(self.by_node.get(&name)), true);
                self.revisit_waiters(cx, &name);
            }
        }
    }

    fn revisit_waiters(&mut self, cx: &mut Context, node: &Name) {
        let waiters = self.waiters.remove(node);
        self.revisit(cx, waiters.into_iter().flatten(), false);
    }

    /// What to do now. With `None`, the attachment is finished, waits for its PV, or is asleep.
    fn plan(&mut self, cx: &mut Context, name: &Name) -> Option<Action> {
        loop {
            let step = self.ask_handler(cx, name)?;
            let task = self.tasks.get_mut(name)?;
            let is_asleep = match task.step_to_take(cx, step) {
                Some(Step::Do(action)) => return Some(action),
                Some(Step::AskForPv(pv, need)) => {
                    task.phase = Phase::WaitsForPv;
                    self.pvs.need(cx, &pv, need, task);
                    return None;
                }
                Some(Step::Fail(failure)) => {
                    task.fail(cx, failure);
                    false
                }
                Some(Step::Wait(wait)) => self.wait(cx, name, wait),
                Some(Step::Rest) | None => task.fall_asleep(cx),
            };
            if is_asleep {
                return None;
            }
        }
    }

    /// Makes and ends the attachment's task as needed. `None` means that nothing is left to do.
    fn ask_handler(&mut self, cx: &mut Context, name: &Name) -> Option<Step> {
        let direction = cx.cache.attachments().get(name)?.direction();
        if self
            .tasks
            .get(name)
            .is_some_and(|task| task.lane.direction != direction)
        {
            self.remove(cx, name);
        }
        let (attachment, fresh) = (cx.cache.attachments().get(name)?, Progress::default());
        match cx
            .handler
            .next_step(&cx.cache, attachment, self.progress(name).unwrap_or(&fresh))
        {
            Step::Rest => {
                self.finish(cx, name);
                None
            }
            step => self.get_or_add(cx, name).map(|_| step),
        }
    }

    /// Says whether the task has fallen asleep.
    fn wait(&mut self, cx: &mut Context, name: &Name, wait: Wait) -> bool {
        let Some(task) = self.tasks.get_mut(name) else {
            return true;
        };
        trace!(attachment = &**name, %wait, "Blocked");
        task.report.wait_for(wait.clone(), cx.now);
        if let Some(peer) = wait.peer() {
            self.waiters
                .entry(peer.node.clone())
                .or_default()
                .insert(name.clone());
        }
        match wait {
            Wait::OldNode(old) if task.outwaits_at(cx).is_some_and(|at| at <= cx.now) => {
                warn!(
                    attachment = &**name,
                    node = &*task.lane.node,
                    "The old node has not let go within --old-node-wait; the driver now decides"
                );
                cx.learn(&old.name, &old.uid, Lesson::Outwaited);
                return false;
            }
            // It is that one's step to add its finalizer.
            Wait::SameMachine(peer) => self.advance(cx, &peer.name),
            _ => {}
        }
        self.tasks
            .get_mut(name)
            .is_none_or(|task| task.fall_asleep(cx))
    }

    /// Puts the task in the queue that its action needs, and takes it out of the other.
    fn line_up(&mut self, cx: &mut Context, name: &Name, action: Option<Action>) {
        let Some(task) = self.tasks.get_mut(name) else {
            return;
        };
        let job = Job::Attachment(name.clone());
        match action {
            None => {
                cx.requests.remove(&job);
                cx.calls.remove(name);
            }
            Some(Action::Call(call)) => {
                task.phase.queue(Pool::Calls, cx.now);
                cx.requests.remove(&job);
                cx.calls.push(name, task.call_spec(&call), cx.now);
            }
            Some(action) => {
                task.phase.queue(Pool::Requests, cx.now);
                cx.calls.remove(name);
                cx.requests
                    .push(&job, task.class(&action), Some(task.lane.clone()));
                if let Action::Write(Write::AddFinalizer { pv: Some(pv), .. }) = &action
                    && !task.retry.api.keeps_failing()
                {
                    self.pvs.need(cx, pv, PvNeed::Finalizer, task);
                }
            }
        }
        task.note_wait(cx.now);
    }

    /// The step is planned once more, since it may have waited long.
    pub fn take_request_turn(&mut self, cx: &mut Context, name: &Name) {
        let action = self.plan(cx, name);
        let (Some(task), Some(attachment)) =
            (self.tasks.get_mut(name), cx.cache.attachments().get(name))
        else {
            return;
        };
        let (request, action) = match action {
            None | Some(Action::Call(_)) => return self.line_up(cx, name, action),
            Some(Action::GetSecret(secret)) => (
                Request::GetSecret(secret.clone()),
                Action::GetSecret(secret),
            ),
            Some(Action::GetAttachment) => {
                (Request::GetAttachment(name.clone()), Action::GetAttachment)
            }
            Some(Action::Write(write)) => {
                let target = Target::new(name, &attachment.uid, attachment.mount_options());
                (
                    Request::WriteAttachment(target, attachment.seen(), write.clone()),
                    Action::Write(write),
                )
            }
        };
        let was_untouched = attachment.is_untouched();
        trace!(attachment = &**name, action = action.name(), "Sending");
        if let Action::Write(Write::AddFinalizer { node_id, .. }) = &action {
            cx.learn(name, &task.uid, Lesson::AddingId(node_id.clone()));
        }
        task.start(cx, &action);
        let class = task.class(&action);
        let sent = TaskSent {
            name: name.clone(),
            uid: task.uid.clone(),
            step: task.step,
            ticket: cx.cache.ask_about_attachment(name),
            action,
            was_untouched,
        };
        cx.send(class, Sender::Task(sent), request);
    }

    /// The call is planned once more, now that its volume is locked.
    pub fn take_call_turn(
        &mut self,
        cx: &mut Context,
        name: &Name,
        id: CallId,
        granted: &CallSpec,
    ) {
        let action = self.plan(cx, name);
        let (task, call) = match (self.tasks.get_mut(name), action) {
            (Some(task), Some(Action::Call(call))) if task.call_spec(&call) == *granted => {
                (task, call)
            }
            (_, action) => {
                cx.calls.finish(id, Verdict::Void, cx.now);
                return self.line_up(cx, name, action);
            }
        };
        task.start(cx, &Action::Call(call.clone()));
        if task.lane.direction == Direction::Attach {
            cx.learn(name, &task.uid, Lesson::PublishStarted);
        }
        debug!(
            attachment = &**name,
            direction = task.lane.direction.label(),
            volume = &*call.handle,
            node_id = &*call.node_id,
            "Calling the driver"
        );
        let called = Called {
            name: name.clone(),
            uid: task.uid.clone(),
            step: task.step,
            lane: task.lane.clone(),
            id,
            call: call.clone(),
        };
        cx.in_flight += 1;
        cx.effects.push_back(Effect::Call(called, call));
    }

    pub fn replied(&mut self, cx: &mut Context, sent: TaskSent, reply: Result<Reply, ApiError>) {
        let TaskSent {
            name,
            uid,
            step,
            action,
            ticket,
            was_untouched,
        } = sent;
        let is_secret = matches!(action, Action::GetSecret(_));
        let (found, reply) = match reply {
            Ok(Reply::Attachment(object)) => (Found::Object(object), Ok(None)),
            Err(error) if error.kind == ErrorKind::NotFound && !is_secret => {
                (Found::Gone, Err(error))
            }
            other => (Found::NoAnswer, other.map(Some)),
        };
        let is_cached = cx.cache.attachment_replied(&name, &uid, ticket, found);
        if was_untouched
            && reply.is_ok()
            && matches!(action, Action::Write(Write::AddFinalizer { .. }))
        {
            cx.learn(&name, &uid, Lesson::FirstFinalizer);
        }
        let Some(task) = self.end_step(cx, &name, step) else {
            return;
        };
        match reply {
            Ok(reply) => task.request_succeeded(cx, action, reply),
            Err(error) => task.request_failed(cx, &action, &error),
        }
        task.is_stale |= !is_cached && !is_secret;
    }

    /// A failed request about a PV is the failure of each task that waits for it. Gives the
    /// attachments that name the PV.
    pub fn pv_replied(
        &mut self,
        cx: &mut Context,
        sent: PvSent,
        reply: Result<Reply, ApiError>,
    ) -> Vec<Name> {
        let names = owned(cx.cache.naming_pv(&sent.name));
        let outcome = self.pvs.replied(cx, sent, reply);
        for name in &names {
            if let Some(task) = self
                .tasks
                .get_mut(name)
                .filter(|it| it.phase == Phase::WaitsForPv)
            {
                task.retry.count_step();
                match &outcome {
                    Ok(is_cached) => task.progress.pv_looked_up |= is_cached,
                    Err(error) => task.api_failed(cx, error),
                }
            }
        }
        names
    }

    pub fn answered(
        &mut self,
        cx: &mut Context,
        called: Called,
        answer: Result<PublishContext, CallError>,
    ) {
        let Called {
            name,
            uid,
            step,
            lane,
            id,
            call,
        } = called;
        cx.in_flight -= 1;
        let verdict = verdict(lane.direction, answer.as_ref().err());
        let next_try = cx.calls.finish(id, verdict, cx.now);
        if let Err(error) = &answer {
            cx.role.call_failed(error, cx.now);
        }
        if lane.direction == Direction::Attach {
            cx.learn(&name, &uid, Lesson::publish_ended(answer.as_ref().err()));
        }
        if let Some(task) = self.end_step(cx, &name, step) {
            task.call_ended(cx, call, answer, next_try);
        }
    }

    /// The task that started a step, if it still stands.
    fn end_step(&mut self, cx: &mut Context, name: &Name, step: u64) -> Option<&mut Task> {
        let task = self.tasks.get_mut(name);
        let task = task.filter(|task| task.step == step)?;
        task.phase.end(cx, Queue::Attachments);
        Some(task)
    }

    pub fn start_repair(&mut self, cx: &mut Context, name: &Name, missing_on: NodeId) {
        if let Some(task) = self.get_or_add(cx, name) {
            task.progress.repair = Some(missing_on);
        }
    }

    pub fn cancel_repair(&mut self, name: &Name) {
        if let Some(task) = self.tasks.get_mut(name) {
            task.progress.repair = None;
        }
    }

    fn get_or_add(&mut self, cx: &mut Context, name: &Name) -> Option<&mut Task> {
        if !self.tasks.contains_key(name) {
            let task = Task::new(cx, name, cx.cache.attachments().get(name)?);
            self.by_node.insert(&task.lane.node, name);
            self.tasks.insert(name.clone(), Box::new(task));
            cx.measure(Measurement::Added(Queue::Attachments));
        }
        self.tasks.get_mut(name).map(Box::as_mut)
    }

    /// For an attachment that needs nothing more, or is gone.
    fn finish(&mut self, cx: &mut Context, name: &Name) {
        if let Some(task) = self.tasks.get(name)
            && let Some(handle) = task.progress.detached()
        {
            task.log_success(cx, handle);
        }
        self.remove(cx, name);
    }

    /// A step in flight goes on, and its outcome then finds no task.
    fn remove(&mut self, cx: &mut Context, name: &Name) {
        self.line_up(cx, name, None);
        if let Some(task) = self.tasks.remove(name) {
            cx.timers.set(&Job::Attachment(name.clone()), None);
            cx.calls.forget(name, cx.now);
            self.by_node.remove(&task.lane.node, name);
        }
    }

    pub fn drop_all(&mut self, cx: &mut Context) {
        self.names().iter().for_each(|name| self.remove(cx, name));
        self.pvs.drop_all(cx);
    }
}

/// What an answer says of the driver's load.
fn verdict(direction: Direction, error: Option<&CallError>) -> Verdict {
    let Some(error) = error else {
        return Verdict::Succeeded;
    };
    match error.code {
        _ if error.unreached => Verdict::Void,
        // Whether that is a failure depends on what the attachment's other node IDs answer.
        _ if direction == Direction::Detach && error.is_unknown_target() => Verdict::Void,
        Code::DeadlineExceeded => Verdict::TimedOut,
        Code::Aborted => Verdict::Aborted,
        Code::ResourceExhausted => Verdict::Exhausted,
        Code::NotFound | Code::InvalidArgument | Code::AlreadyExists | Code::FailedPrecondition => {
            Verdict::Rejected
        }
        _ => Verdict::Refused,
    }
}

fn owned<'a>(names: impl Iterator<Item = &'a Name>) -> Vec<Name> {
    names.cloned().collect()
}
