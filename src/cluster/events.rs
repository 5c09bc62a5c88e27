//! Which Events to write, and when: repeats are merged, and the rate is limited. No I/O.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use serde_json::json;
use tokio::time::Instant;
use tracing::{debug, info};

use super::{
    api::{ApiError, ErrorKind, Request},
    names::escape,
    requests,
};
use crate::{Name, text};

/// The least time between two writes of one Event.
const REPEAT_AFTER: Duration = Duration::from_secs(30);
/// The least time between two writes of any.
const SPACING: Duration = Duration::from_millis(100);
/// Permission may be granted while we run.
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(600);
/// The API server drops an Event after an hour.
const FORGET_AFTER: Duration = Duration::from_secs(3600);
const MAX_SERIES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reason {
    AttachFailed,
    DetachFailed,
    LongWait,
    DriftRepaired,
    AttachedElsewhere,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Subject {
    pub uid: String,
    pub name: String,
    /// A claim has one, a VolumeAttachment none.
    pub namespace: Option<String>,
}

type Key = (Subject, Reason);

struct Series {
    name: String,
    message: String,
    count: u32,
    first_seen: String,
    last_seen: String,
    seen_at: Instant,
    exists: bool,
    written_count: u32,
    /// Waiting in `due` or in `cooling`.
    listed: bool,
}

pub(crate) struct Recorder {
    driver: Name,
    series: BTreeMap<Key, Series>,
    due: VecDeque<Key>,
    /// Written lately, in that order. Each is written again at its time, if it happened again.
    cooling: VecDeque<(Instant, Key)>,
    writing: Option<Key>,
    next_write: Instant,
    refused_at: Option<Instant>,
}

impl Recorder {
    pub fn new(driver: Name, now: Instant) -> Self {
        Self {
            driver,
            series: BTreeMap::new(),
            due: VecDeque::new(),
            cooling: VecDeque::new(),
            writing: None,
            next_write: now,
            refused_at: None,
        }
    }

    pub fn record(&mut self, subject: Subject, reason: Reason, message: String, now: Instant) {
        if self.refused_at.is_some_and(|at| now < at + ASK_AGAIN_AFTER) {
            return;
        }
        let key = (subject, reason);
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&key) {
            return;
        }
        let series = self.series.entry(key.clone()).or_insert_with(|| Series {
            name: event_name(&key.0.name, reason),
            message: String::new(),
            count: 0,
            first_seen: requests::now(),
            last_seen: String::new(),
            seen_at: now,
            exists: false,
            written_count: 0,
            listed: false,
        });
        series.message = text::cut(message, requests::MAX_MESSAGE);
        (series.count, series.last_seen, series.seen_at) =
            (series.count.saturating_add(1), requests::now(), now);
        if !std::mem::replace(&mut series.listed, true) {
            self.due.push_back(key);
        }
    }

    /// When [`Self::next_request`] has something to look at.
    pub fn wake_at(&self) -> Option<Instant> {
        let at = if self.due.is_empty() {
            self.cooling.front()?.0
        } else {
            self.next_write
        };
        self.writing.is_none().then_some(at.max(self.next_write))
    }

    /// Report its outcome to [`Self::written`].
    pub fn next_request(&mut self, now: Instant) -> Option<Request> {
        while let Some((_, key)) = self.cooling.pop_front_if(|(at, _)| *at <= now) {
            match self.series.get_mut(&key) {
                Some(series) if series.count > series.written_count => self.due.push_back(key),
                Some(series) => series.listed = false,
                None => {}
            }
        }
        if self.writing.is_some() || now < self.next_write {
            return None;
        }
        let key = self.due.pop_front()?;
        let series = self.series.get_mut(&key)?;
        series.written_count = series.count;
        let request = request(&self.driver, &key, series);
        (self.writing, self.next_write) = (Some(key), now + SPACING);
        Some(request)
    }

    pub fn written(&mut self, outcome: Result<(), ApiError>, now: Instant) {
        let Some(key) = self.writing.take() else {
            return;
        };
        let Some(series) = self.series.get_mut(&key) else {
            return;
        };
        match outcome {
            Ok(()) => series.exists = true,
            Err(error) if error.kind == ErrorKind::Forbidden && key.0.namespace.is_none() => {
                if self.refused_at.replace(now).is_none() {
                    info!(err = %error, "Events are off; grant create and patch on events to see them");
                }
                (self.series, self.due, self.cooling) = Default::default();
                return;
            }
            Err(error) if error.kind == ErrorKind::NotFound && series.exists => {
                series.exists = false;
                return self.due.push_back(key);
            }
            Err(error) => {
                debug!(err = %error, "Cannot write an Event");
                self.next_write = self
                    .next_write
                    .max(now + error.retry_after.unwrap_or_default());
                series.exists |= error.kind == ErrorKind::Conflict;
                if error.is_passing() {
                    series.written_count = 0;
                }
            }
        }
        self.cooling.push_back((now + REPEAT_AFTER, key));
    }

    /// Makes room: a full table takes no new Events.
    pub fn prune(&mut self, now: Instant) {
        let keep_for = if self.series.len() >= MAX_SERIES {
            REPEAT_AFTER
        } else {
            FORGET_AFTER
        };
        self.series
            .retain(|_, series| series.listed || now < series.seen_at + keep_for);
    }
}

fn event_name(subject: &str, reason: Reason) -> String {
    let stem = subject[..subject.floor_char_boundary(200)].trim_end_matches(['-', '.']);
    format!(
        "{stem}.{:x}{}",
        jiff::Timestamp::now().as_nanosecond(),
        reason as u8
    )
}

fn request(driver: &str, (subject, reason): &Key, series: &Series) -> Request {
    // An object with no namespace has its Events in `default`.
    let namespace = subject.namespace.as_deref().unwrap_or("default");
    let collection = format!("/api/v1/namespaces/{}/events", escape(namespace));
    let mut event = json!({ "message": series.message, "count": series.count, "lastTimestamp": series.last_seen });
    if series.exists {
        return Request::strategic_patch(format!("{collection}/{}", escape(&series.name)), &event);
    }
    let (api_version, kind) = match subject.namespace {
        Some(_) => ("v1", "PersistentVolumeClaim"),
        None => ("storage.k8s.io/v1", "VolumeAttachment"),
    };
    event["metadata"] = json!({ "name": series.name });
    event["involvedObject"] = json!({
        "apiVersion": api_version, "kind": kind, "namespace": subject.namespace, "name": subject.name, "uid": subject.uid,
    });
    event["reason"] = format!("{reason:?}").into();
    event["type"] = "Warning".into();
    event["firstTimestamp"] = series.first_seen.as_str().into();
    event["source"] = json!({ "component": format!("csi-attacher {driver}") });
    Request::create(collection, &event)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fail(recorder: &mut Recorder, name: &str, now: Instant) {
        let subject = Subject {
            uid: name.into(),
            name: name.into(),
            namespace: None,
        };
        recorder.record(subject, Reason::DetachFailed, "no".into(), now);
    }

    /// The seconds at which writes go out while one object fails each second for `failing` seconds.
    fn writes(failing: u64, outcome: impl Fn(&Request) -> Result<(), ApiError>) -> Vec<u64> {
        let start = Instant::now();
        let mut recorder = Recorder::new("driver".into(), start);
        let wrote = |second: &u64| {
            let now = start + Duration::from_secs(*second);
            if *second < failing {
                fail(&mut recorder, "a", now);
            }
            recorder
                .next_request(now)
                .inspect(|request| recorder.written(outcome(request), now))
                .is_some()
        };
        (0..1000).filter(wrote).collect()
    }

    #[test]
    fn repeats_are_merged_and_the_last_is_not_lost() {
        assert_eq!(writes(45, |_| Ok(())), [0, 30, 60]);
    }

    #[test]
    fn without_permission_it_asks_only_now_and_then() {
        assert_eq!(
            writes(1000, |request| Err(request.error(ErrorKind::Forbidden, ""))),
            [0, 600]
        );
    }

    #[test]
    fn a_storm_is_spaced_out_and_bounded() {
        let now = Instant::now();
        let mut recorder = Recorder::new("driver".into(), now);
        (0..5000).for_each(|number| fail(&mut recorder, &number.to_string(), now));
        assert_eq!(recorder.due.len(), MAX_SERIES);
        recorder.next_request(now).unwrap();
        recorder.written(Ok(()), now);
        assert!(recorder.next_request(now).is_none());
        assert_eq!(recorder.wake_at(), Some(now + SPACING));
    }
}
