//! Lines on their way to stderr. Only the writer's thread ever waits for the pipe.

use std::{
    collections::VecDeque,
    io::{BufWriter, Write},
    mem,
    sync::{Condvar, Mutex, PoisonError},
    time::Duration,
};

use tracing::warn;

use crate::telemetry::lock;

/// The writer holds at most as much again.
pub(super) const MAX_BYTES: usize = 512 << 10;
/// A pipe never mixes a write of this size with another process's.
const PIPE_BUF: usize = 4096;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    lines: VecDeque<Box<str>>,
    bytes: usize,
    dropped: u64,
    is_writing: bool,
}

impl Queue {
    /// When it is full the oldest lines go, since the last ones say why a process ended.
    pub fn push(&self, line: &str) {
        let mut state = lock(&self.state);
        while state.bytes + line.len() > MAX_BYTES
            && let Some(oldest) = state.lines.pop_front()
        {
            state.bytes -= oldest.len();
            state.dropped += 1;
        }
        state.bytes += line.len();
        state.lines.push_back(line.into());
        if state.lines.len() == 1 {
            self.changed.notify_all();
        }
    }

    /// Waits for lines, and writes all that there are.
    pub fn write_to(&self, output: &mut impl Write) {
        let filled = self
            .changed
            .wait_while(lock(&self.state), |state| state.lines.is_empty());
        let writing = State {
            is_writing: true,
            ..State::default()
        };
        let taken = mem::replace(
            &mut *filled.unwrap_or_else(PoisonError::into_inner),
            writing,
        );
        if taken.dropped > 0 {
            warn!(
                lines = taken.dropped,
                "Dropped log lines, because stderr was not read in time"
            );
        }
        // No line is split between writes. A closed stderr is no reason to stop attaching.
        let mut output = BufWriter::with_capacity(PIPE_BUF, output);
        for line in taken.lines {
            let _ = output.write_all(line.as_bytes());
        }
        drop(output);
        lock(&self.state).is_writing = false;
        self.changed.notify_all();
    }

    pub fn flush(&self, patience: Duration) {
        let is_busy = |state: &mut State| state.is_writing || !state.lines.is_empty();
        drop(
            self.changed
                .wait_timeout_while(lock(&self.state), patience, is_busy),
        );
    }
}
