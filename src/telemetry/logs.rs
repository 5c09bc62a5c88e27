//! Log lines on stderr, as klog writes them.
//!
//! | Event | Verbosity |
//! | --- | --- |
//! | `error!`, `warn!`, `info!` | 0 |
//! | `debug!` | 2 |
//! | `trace!` | 4 |
//! | `trace!` with the target `csi_attacher::grpc` | 5 |
//!
//! Spans are off: an event carries all of its fields. Other crates' events are off too, because
//! kube logs whole replies, Secrets among them.

mod line;
mod queue;
#[cfg(test)]
mod tests;

use std::{io, panic, sync::LazyLock, thread, time::Duration};

use tracing::{Event, Metadata, Subscriber, level_filters::LevelFilter, span};

pub(crate) use self::line::GRPC_TARGET;
use self::{
    line::{Line, source, verbosity},
    queue::Queue,
};
use crate::config::Logging;

const CRATE: &str = "csi_attacher";

/// How long an exit that must be quick waits for its last lines.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(500);

/// Waking the writer costs more than making a line, so in a burst it lets some gather.
const GATHER: Duration = Duration::from_millis(25);

static QUEUE: LazyLock<Queue> = LazyLock::new(Queue::default);

/// Installs the process's subscriber, unless it has one. Call [`flush`] before the exit.
pub(crate) fn init(config: &Logging) -> io::Result<()> {
    thread::Builder::new().name("logs".into()).spawn(|| {
        loop {
            QUEUE.write_to(&mut io::stderr());
            thread::sleep(GATHER);
        }
    })?;
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        flush(BRIEFLY);
        report(panic);
    }));
    let _ = tracing::subscriber::set_global_default(Logger {
        config: config.clone(),
        sink: |line: &str| QUEUE.push(line),
    });
    Ok(())
}

/// Waits until every line is written, or gives up on a blocked pipe.
pub(crate) fn flush(patience: Duration) {
    QUEUE.flush(patience);
}

struct Logger<S> {
    config: Logging,
    sink: S,
}

impl<S: Fn(&str) + 'static> Subscriber for Logger<S> {
    /// tracing asks once per call site and keeps the answer.
    fn enabled(&self, site: &Metadata<'_>) -> bool {
        if site.is_span() || site.target().split("::").next() != Some(CRATE) {
            return false;
        }
        let for_module = self.config.modules.iter().find(|(pattern, _)| {
            let mut modules = source(site).trim_end_matches(".rs").split('/');
            modules.any(|module| matches(pattern.as_bytes(), module.as_bytes()))
        });
        let allowed = for_module.map_or(0, |(_, level)| *level);
        verbosity(site) <= allowed.max(self.config.verbosity)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        let levels = self.config.modules.iter().map(|(_, level)| *level);
        Some(match levels.fold(self.config.verbosity, u32::max) {
            0..2 => LevelFilter::INFO,
            2..4 => LevelFilter::DEBUG,
            4.. => LevelFilter::TRACE,
        })
    }

    fn event(&self, event: &Event<'_>) {
        let line = Line::new(event, jiff::Timestamp::now());
        (self.sink)(&if self.config.json {
            line.json()
        } else {
            line.text()
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

/// Matches a pattern with `*` and `?`, in time proportional to the product of the lengths.
fn matches(pattern: &[u8], name: &[u8]) -> bool {
    // Whether the pattern so far matches the name's first `n` bytes.
    let mut reached = vec![false; name.len() + 1];
    reached[0] = true;
    for &symbol in pattern {
        if symbol == b'*' {
            (1..=name.len()).for_each(|n| reached[n] |= reached[n - 1]);
        } else {
            for n in (1..=name.len()).rev() {
                reached[n] = reached[n - 1] && (symbol == b'?' || symbol == name[n - 1]);
            }
            reached[0] = false;
        }
    }
    reached[name.len()]
}
