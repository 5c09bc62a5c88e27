//! Plays the handler's steps for one attachment forward, as if the driver said OK to each call.

use std::{collections::BTreeMap, sync::Arc};

use tracing::info;

use crate::{
    controller::Context,
    handler::{Action, Discrepancy, Progress, PvNeed, Remedy, Step},
    model::{
        ApiError, Attachment, Name, PublishContext, Secrets, Verb, Wait, Write, volume::SecretRef,
    },
};

/// Something that the cache does not have.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::controller) enum Read {
    Secret(Arc<SecretRef>),
    Pv(Name),
}

/// Whether each read worked. A Secret's content is not kept.
pub(super) type Answers = BTreeMap<Read, Result<(), ApiError>>;

#[derive(PartialEq)]
pub(super) struct Plan {
    /// `attach`, `detach` or `repair`.
    work: &'static str,
    verdict: Verdict,
}

/// Each with its reason.
#[derive(PartialEq)]
enum Verdict {
    Make(String),
    HoldBack(String),
    Refuse(String),
}

impl Plan {
    pub fn log(&self, name: &str, attachment: &Attachment) {
        let (would, why) = match &self.verdict {
            Verdict::Make(why) => ("Would", why),
            Verdict::HoldBack(why) => ("Would hold back the", why),
            Verdict::Refuse(why) => ("Would refuse the", why),
        };
        let (volume, node) = (attachment.handle.as_deref(), &*attachment.node);
        info!(
            attachment = name,
            volume, node, why, "{would} {}", self.work
        );
    }
}

/// `None` if nothing is left to do. An `Err` is what must be read before anything can be said.
pub(super) fn preview(
    cx: &Context,
    name: &Name,
    lost: &BTreeMap<Name, Discrepancy>,
    answers: &Answers,
) -> Result<Option<Plan>, Read> {
    let Some(attachment) = cx.cache.attachments().get(name) else {
        return Ok(None);
    };
    let mut progress = Progress::default();
    // The record that an inherited attachment would get first changes nothing of what follows.
    progress.record_refused = true;
    if attachment.terminating || !attachment.attached {
        let work = attachment.direction().label();
        let verdict = play(cx, attachment, progress, answers)?;
        return Ok(verdict.map(|verdict| Plan { work, verdict }));
    }
    let Some(lost) = lost.get(&attachment.uid) else {
        return Ok(None);
    };
    progress.repair = Some(lost.node_id.clone());
    let verdict = match &lost.remedy {
        Remedy::OnlyReport(id) => Verdict::Refuse(format!("the driver lists it on node ID {id}")),
        Remedy::PublishAgain if !cx.config.drift_repair => {
            Verdict::Refuse("--drift-repair is off".into())
        }
        Remedy::PublishAgain => play(cx, attachment, progress, answers)?.unwrap_or_else(|| {
            Verdict::HoldBack(
                "its PV or its record is unusable, or another node may have it".into(),
            )
        }),
    };
    let work = "repair";
    Ok(Some(Plan { work, verdict }))
}

fn play(
    cx: &Context,
    attachment: &Attachment,
    mut progress: Progress,
    answers: &Answers,
) -> Result<Option<Verdict>, Read> {
    let mut unpublished = Vec::new();
    loop {
        let read = match cx.handler.next_step(&cx.cache, attachment, &progress) {
            Step::Rest => return Ok(None),
            Step::Wait(wait) => return Ok(Some(held_back(cx, &wait))),
            Step::Fail(failure) => return Ok(Some(Verdict::Refuse(failure.message))),
            Step::AskForPv(pv, PvNeed::Lookup) => Read::Pv(pv),
            Step::Do(Action::GetSecret(secret)) => Read::Secret(secret),
            Step::Do(Action::Call(call)) if matches!(call.verb, Verb::Unpublish(_)) => {
                unpublished.push(call.node_id.to_string());
                let _ = progress.call_ended(call, Ok(PublishContext::new()));
                continue;
            }
            Step::Do(Action::Write(Write::RemoveFinalizer(_))) => {
                return Ok(Some(Verdict::Make(match unpublished.join(" and ") {
                    ids if ids.is_empty() => "another attachment keeps the disk there".into(),
                    ids => format!("it is deleted; the driver would be asked for node ID {ids}"),
                })));
            }
            // All that can stop an attach comes before its first write.
            Step::AskForPv(_, PvNeed::Finalizer) | Step::Do(_) => {
                let state = match attachment.attached {
                    true => "the driver does not list it",
                    false => "it is not attached",
                };
                return Ok(Some(Verdict::Make(
                    match cx.cache.nodes().get(&attachment.node) {
                        Some(id) => format!("{state}; the driver would be asked for node ID {id}"),
                        None => format!("{state}, and the driver has nothing to attach"),
                    },
                )));
            }
        };
        match (answers.get(&read), read) {
            (None, read) => return Err(read),
            (Some(Err(error)), _) if error.is_passing() => {
                return Ok(Some(Verdict::HoldBack(error.to_string())));
            }
            (Some(Err(error)), _) => return Ok(Some(Verdict::Refuse(error.to_string()))),
            (Some(Ok(())), Read::Pv(_)) => progress.pv_looked_up = true,
            (Some(Ok(())), Read::Secret(secret)) => {
                progress.secret = Some((secret, Secrets(Arc::default())));
            }
        }
    }
}

fn held_back(cx: &Context, wait: &Wait) -> Verdict {
    Verdict::HoldBack(match (wait, cx.config.old_node_wait) {
        (Wait::OldNode(_), Some(limit)) => format!("{wait}; after {limit:?} the driver decides"),
        _ => wait.to_string(),
    })
}
