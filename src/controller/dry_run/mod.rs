//! `--dry-run`: logs what this replica would do if it led. It stays a standby, so it has no tasks.
//!
//! ```text
//! each open attachment ─▶ preview ─┬─▶ a log line, if that is news
//!          ▲                       └─▶ read its Secret or its PV first
//!   a listing's repairs
//! ```
//!
//! Nothing here asks for a write or a call, and `run/event_loop.rs` would perform neither.

mod preview;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use tracing::{info, warn};

pub(super) use self::preview::Read;
use self::preview::{Answers, Plan, preview};
use super::{Context, Effect, Job, findings::Findings, messages::Sender};
use crate::{
    handler::{Discrepancy, Search},
    informer::{Found, Ticket},
    model::{ApiError, ErrorKind, ListError, Name, Reply, Request},
    workqueue::Class,
};

/// Work counts as open once two looks have seen it, which leaves out what the live attacher finishes.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const READ_AGAIN_EVERY: Duration = Duration::from_secs(60);

pub(super) struct DryRun {
    next_look: Instant,
    /// By `uid`: what the last look found open, and the plan that was logged for it.
    open: BTreeMap<Name, Option<Plan>>,
    answers: Answers,
    answers_expire: Instant,
    reading: BTreeSet<Read>,
    /// `None` while a listing is under way.
    next_listing: Option<Instant>,
    /// By `uid`: what the last listing did not bear out.
    lost: BTreeMap<Name, Discrepancy>,
    findings: Findings,
}

impl DryRun {
    pub fn new(now: Instant) -> Self {
        info!("This is a dry run: nothing is written, attached or detached");
        Self {
            next_look: now,
            open: BTreeMap::new(),
            answers: Answers::new(),
            answers_expire: now,
            reading: BTreeSet::new(),
            next_listing: Some(now),
            lost: BTreeMap::new(),
            findings: Findings::default(),
        }
    }

    /// Does all that is due. The controller gets here at least once a second.
    pub fn dispatch(&mut self, cx: &mut Context) {
        if !cx.is_listed() || cx.role.is_stopping() {
            return;
        }
        if cx.can_list() && self.next_listing.take_if(|at| *at <= cx.now).is_some() {
            let search = Search::new(&cx.cache, |_| None);
            cx.effects.push_back(Effect::ListVolumes(search));
        }
        if self.next_look <= cx.now {
            self.look(cx);
        }
        while let Some(Job::Attachment(name)) = cx.requests.next(cx.now) {
            if let Err(read) = preview(cx, &name, &self.lost, &self.answers)
                && self.reading.insert(read.clone())
            {
                let (request, ticket) = match &read {
                    Read::Secret(secret) => (Request::GetSecret(secret.clone()), None),
                    Read::Pv(pv) => (Request::GetPv(pv.clone()), Some(cx.cache.ask_about_pv(pv))),
                };
                cx.send(Class::Read, Sender::DryRun(read, ticket), request);
            }
        }
    }

    fn look(&mut self, cx: &mut Context) {
        self.next_look = cx.now + LOOK_EVERY;
        let mut earlier = std::mem::take(&mut self.open);
        for name in cx.cache.attachments().names() {
            let plan = preview(cx, name, &self.lost, &self.answers).transpose();
            let Some((plan, attachment)) = plan.zip(cx.cache.attachments().get(name)) else {
                continue;
            };
            let logged = match (plan, earlier.remove(&attachment.uid)) {
                (Err(_), logged) => {
                    let job = Job::Attachment(name.clone());
                    cx.requests.push(&job, Class::Read, None);
                    logged.flatten()
                }
                (Ok(_), None) => None,
                (Ok(plan), Some(logged)) => {
                    if logged.as_ref() != Some(&plan) {
                        plan.log(name, attachment);
                    }
                    Some(plan)
                }
            };
            self.open.insert(attachment.uid.clone(), logged);
        }
        if self.answers_expire <= cx.now {
            self.answers_expire = cx.now + READ_AGAIN_EVERY;
            self.answers.clear();
        }
    }

    pub fn replied(
        &mut self,
        cx: &mut Context,
        (read, ticket): (Read, Option<Ticket>),
        reply: Result<Reply, ApiError>,
    ) {
        self.reading.remove(&read);
        let (found, answer) = match reply {
            Ok(Reply::Pv(pv)) => (Found::Object(pv), Ok(())),
            Err(error) if ticket.is_some() && error.kind == ErrorKind::NotFound => {
                (Found::Gone, Ok(()))
            }
            other => (Found::NoAnswer, other.map(drop)),
        };
        if let (Read::Pv(name), Some(ticket)) = (&read, ticket) {
            cx.cache.pv_replied(name, None, ticket, found);
        }
        self.answers.insert(read, answer);
    }

    pub fn listed(&mut self, cx: &mut Context, search: Result<Search, ListError>) {
        self.next_listing = Some(cx.now + cx.config.reconcile_sync);
        match search {
            Ok(search) => {
                self.findings.update(cx, search.audit(&cx.cache));
                let lost = search.finish(&cx.cache, |_| None).into_iter();
                self.lost = lost.map(|it| (it.uid.clone(), it)).collect();
            }
            Err(error) => warn!(err = %error, "The listing broke off, so it shows nothing"),
        }
    }
}
