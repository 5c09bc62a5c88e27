//! When the API server's objects are listed again, because the cache cannot be trusted.

use std::time::{Duration, Instant};

use tracing::info;

use super::{Context, Effect, Kinds, Term};
use crate::workqueue::Backoff;

/// An API server that has stayed for this long is not coming and going.
const STEADY: Duration = Duration::from_secs(60);

pub(super) struct Lists {
    /// Only on demand, since a driver that attaches nothing may lack the permission.
    follows_pvs: bool,
    backoff: Backoff,
    last_started: Option<Instant>,
}

impl Lists {
    pub fn new(cx: &mut Context) -> Self {
        follow(cx, Kinds::Attachments, Duration::ZERO);
        Self {
            follows_pvs: false,
            backoff: Backoff::api(),
            last_started: None,
        }
    }

    pub fn handler_changed(&mut self, cx: &mut Context) {
        if cx.handler.uses_pvs() && !std::mem::replace(&mut self.follows_pvs, true) {
            follow(cx, Kinds::PvsAndNodes, Duration::ZERO);
        }
    }

    /// The watch may lag behind the last leader's writes.
    pub fn start_term(&self, cx: &mut Context, term: Term) {
        if !cx.cache.start_term(term.handover) {
            follow(cx, Kinds::Attachments, Duration::ZERO);
        }
    }

    /// etcd may have been restored while the server was away. No work starts until the lists end.
    pub fn start_again(&mut self, cx: &mut Context, pause: Duration) {
        info!("The API server may have been away; listing everything again");
        cx.cache.distrust();
        let last = self.last_started.replace(cx.now);
        if last.is_some_and(|last| cx.now > last + STEADY) {
            self.backoff.reset();
        }
        let pause = pause.max(self.backoff.next_delay());
        follow(cx, Kinds::Attachments, pause);
        if self.follows_pvs {
            follow(cx, Kinds::PvsAndNodes, pause);
        }
    }
}

fn follow(cx: &mut Context, kinds: Kinds, pause: Duration) {
    cx.effects.push_back(Effect::Follow(kinds, pause));
}
