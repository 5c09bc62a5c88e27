//! A paged list and then a watch, kept up for ever.
//!
//! kube's `watcher` would do the same, but it holds each page three times over, waits for ever on
//! a silent one, drops `Retry-After` and logs a reply that fails to parse.

use std::time::Duration;

use futures::stream::{self, BoxStream};

use kube::core::Status;
use serde::{Deserialize, de::DeserializeOwned};
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use super::{
    client::{self, Api, HttpRequest, Page, Stream},
    page::Splitter,
};
use crate::{
    model::{ApiError, Change, ErrorKind, wire::Object},
    workqueue::Backoff,
};

/// A watch that ends sooner than this, with no event, has not worked.
const SHORT_WATCH: Duration = Duration::from_secs(1);
/// While no watch works, lists take its place, at longer and longer intervals.
const POLL_EVERY: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(30)];
/// Pages are parsed as they arrive, so their size costs us no memory.
const PAGE_SIZE: usize = 2500;
const LOG_EVERY: Duration = Duration::from_secs(30);

pub(crate) type Changes<T> = BoxStream<'static, Change<T>>;

/// What can be followed. A bookmark has nothing but its version, so every other field may be absent.
pub(crate) trait Versioned: DeserializeOwned + Send + 'static {
    fn version(&self) -> &str;
}

impl<T: Object> Versioned for T {
    fn version(&self) -> &str {
        &self.meta().resource_version
    }
}

/// Starts after `pause`. `collection` may carry a query. Dropping the stream ends the watch.
pub(crate) fn follow<T: Versioned>(api: Api, collection: String, pause: Duration) -> Changes<T> {
    let follower = Follower {
        api,
        collection,
        phase: Phase::Start,
        version: String::new(),
        backoff: Backoff::api(),
        polls: Backoff::new(POLL_EVERY[0], POLL_EVERY[1]),
        pause,
        complained: None,
    };
    Box::pin(stream::unfold(Box::new(follower), |mut follower| async {
        loop {
            if !follower.pause.is_zero() {
                sleep(std::mem::take(&mut follower.pause)).await;
            }
            let step = follower.step().await;
            if let Some(change) = step.unwrap_or_else(|error| follower.recover(&error)) {
                return Some((change, follower));
            }
        }
    }))
}

struct Follower {
    api: Api,
    collection: String,
    phase: Phase,
    version: String,
    backoff: Backoff,
    polls: Backoff,
    /// Before the next step.
    pause: Duration,
    complained: Option<Instant>,
}

enum Phase {
    Start,
    /// `page` is the reply under way.
    Listing {
        token: String,
        page: Option<PageReader>,
    },
    Listed,
    Connecting,
    Watching(Lines),
}

#[derive(Deserialize)]
struct Event<T> {
    #[serde(rename = "type")]
    kind: EventKind,
    object: T,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
enum EventKind {
    Added,
    Modified,
    Deleted,
    Bookmark,
    Error,
}

impl Follower {
    async fn step<T: Versioned>(&mut self) -> Result<Option<Change<T>>, ApiError> {
        match &mut self.phase {
            Phase::Start => {
                self.phase = Phase::Listing {
                    token: String::new(),
                    page: None,
                };
                Ok(Some(Change::ListStarts))
            }
            Phase::Listing {
                token,
                page: page @ None,
            } => {
                let request = HttpRequest::page(&self.collection, PAGE_SIZE, token);
                *page = Some(PageReader {
                    stream: self.api.stream(request).await?,
                    splitter: Splitter::default(),
                });
                Ok(None)
            }
            Phase::Listing {
                page: Some(page), ..
            } => {
                if let Some(items) = page.next_items().await? {
                    return Ok(Some(Change::Listed(items)));
                }
                let Page::<T> { metadata, .. } =
                    client::parse(&page.stream.request, &page.splitter.envelope)?;
                self.version = metadata.resource_version;
                self.phase = match metadata.token {
                    token if token.is_empty() => Phase::Listed,
                    token => Phase::Listing { token, page: None },
                };
                Ok(None)
            }
            Phase::Listed => {
                self.phase = Phase::Connecting;
                Ok(Some(Change::ListEnds(self.version.clone())))
            }
            Phase::Connecting => {
                let request = HttpRequest::watch(&self.collection, &self.version);
                self.phase = Phase::Watching(Lines {
                    stream: self.api.stream(request).await?,
                    started: Instant::now(),
                    has_worked: false,
                    buffer: Vec::new(),
                    read: 0,
                });
                if self.complained.take().is_some() {
                    info!(collection = self.collection, "Watching again");
                }
                Ok(None)
            }
            Phase::Watching(lines) => {
                let event = lines.next_event::<T>().await;
                lines.has_worked |=
                    matches!(event, Ok(Some(_))) || lines.started.elapsed() >= SHORT_WATCH;
                let has_worked = lines.has_worked;
                if has_worked {
                    self.backoff.reset();
                    self.polls.reset();
                }
                let Some(Event { kind, object }) = event? else {
                    (self.phase, self.pause) = match has_worked {
                        true => (Phase::Connecting, Duration::ZERO),
                        false => (Phase::Start, self.polls.next_delay()),
                    };
                    return Ok(None);
                };
                object.version().clone_into(&mut self.version);
                Ok(match kind {
                    EventKind::Added | EventKind::Modified => Some(Change::Applied(object)),
                    EventKind::Deleted => Some(Change::Deleted(object)),
                    EventKind::Bookmark | EventKind::Error => None,
                })
            }
        }
    }

    fn recover<T>(&mut self, error: &ApiError) -> Option<Change<T>> {
        if error.kind == ErrorKind::Expired {
            debug!(
                collection = self.collection,
                "The watch expired; listing again"
            );
        } else if self.complained.is_none_or(|at| at.elapsed() >= LOG_EVERY) {
            self.complained = Some(Instant::now());
            warn!(err = %error, "Cannot follow the API server; trying again");
        }
        // A watch may break at any time. Whether the server is there shows when the next one starts.
        let is_away = match error.kind {
            ErrorKind::Unavailable => !matches!(self.phase, Phase::Watching(_)),
            kind => kind == ErrorKind::Silent,
        };
        let cannot_watch = match &self.phase {
            Phase::Connecting => error.kind == ErrorKind::Forbidden,
            Phase::Watching(lines) => !lines.has_worked && error.kind == ErrorKind::Unavailable,
            _ => false,
        };
        match &mut self.phase {
            _ if is_away
                || cannot_watch
                || matches!(error.kind, ErrorKind::Expired | ErrorKind::Refused) =>
            {
                self.phase = Phase::Start
            }
            // A first page that is asked for again is of a later moment than the part that came.
            Phase::Listing { token, .. } if token.is_empty() => self.phase = Phase::Start,
            Phase::Listing { page, .. } => *page = None,
            Phase::Watching(_) => self.phase = Phase::Connecting,
            Phase::Start | Phase::Listed | Phase::Connecting => {}
        }
        let backoff = if cannot_watch {
            &mut self.polls
        } else {
            &mut self.backoff
        };
        self.pause = error.at_least(backoff.next_delay());
        is_away.then_some(Change::Away(self.pause))
    }
}

struct PageReader {
    stream: Stream,
    splitter: Splitter,
}

impl PageReader {
    /// The items that the next chunk completes, or `None` at the page's end.
    async fn next_items<T: Versioned>(&mut self) -> Result<Option<Vec<T>>, ApiError> {
        let Some(chunk) = self.stream.next_chunk(self.splitter.held()).await? else {
            return Ok(None);
        };
        let mut items = Vec::new();
        self.splitter.feed(&chunk, |item| {
            client::parse(&self.stream.request, item).map(|item| items.push(item))
        })?;
        Ok(Some(items))
    }
}

/// A watch's body, which has one event on each line.
struct Lines {
    stream: Stream,
    started: Instant,
    has_worked: bool,
    buffer: Vec<u8>,
    read: usize,
}

impl Lines {
    async fn next_event<T: Versioned>(&mut self) -> Result<Option<Event<T>>, ApiError> {
        let mut searched = self.read;
        loop {
            if let Some(offset) = memchr::memchr(b'\n', &self.buffer[searched..]) {
                let line = self.read..searched + offset;
                self.read = line.end + 1;
                return decode(&self.stream.request, &self.buffer[line]).map(Some);
            }
            self.buffer.drain(..std::mem::take(&mut self.read));
            searched = self.buffer.len();
            match self.stream.next_chunk(searched).await? {
                Some(chunk) => self.buffer.extend_from_slice(&chunk),
                None => return Ok(None),
            }
        }
    }
}

fn decode<T: Versioned>(request: &HttpRequest, line: &[u8]) -> Result<Event<T>, ApiError> {
    let event = client::parse::<Event<T>>(request, line);
    if event
        .as_ref()
        .is_ok_and(|event| event.kind != EventKind::Error)
    {
        return event;
    }
    match client::parse::<Event<Status>>(request, line) {
        Ok(Event {
            kind: EventKind::Error,
            object,
        }) => Err(request.refused(object, None)),
        // The same event would come again; a list goes past it.
        _ => Err(request.error(ErrorKind::Refused, "an event is not the expected JSON")),
    }
}
