//! What each app has acknowledged, and the two rules. No I/O.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::{Event, Message};
use crate::guest::Node;

#[derive(Default)]
pub struct Book {
    apps: BTreeMap<String, Account>,
    checks: usize,
    /// The first broken rule.
    fault: Option<anyhow::Error>,
}

#[derive(Default)]
struct Account {
    /// Each record's checksum, by its number.
    acknowledged: BTreeMap<usize, u64>,
    /// The one that started last.
    writer: Option<Writer>,
    may_fail: bool,
}

/// One run of the workload.
#[derive(Clone, Copy, Debug)]
pub struct Writer {
    pub id: u64,
    pub node: Node,
    pub writes: usize,
    pub first_write: Option<Instant>,
    pub has_failed: bool,
}

impl Book {
    pub fn writer(&self, app: &str) -> Option<Writer> {
        self.apps.get(app)?.writer
    }

    /// An I/O error breaks a rule, unless a scenario has pulled the present writer's disk.
    pub fn expect_failure(&mut self, app: &str) {
        self.apps.entry(app.into()).or_default().may_fail = true;
    }

    pub fn ensure_sound(&self) -> Result<()> {
        self.fault
            .as_ref()
            .map_or(Ok(()), |fault| bail!("{fault:#}"))
    }

    pub fn summary(&self) -> String {
        let records: usize = self.apps.values().map(|it| it.acknowledged.len()).sum();
        format!(
            "{records} records were acknowledged, and {} starts found none lost",
            self.checks
        )
    }

    pub(super) fn note(&mut self, line: &str, now: Instant) {
        let message = serde_json::from_str(line).context("a workload sent nonsense");
        if let Err(error) = message.and_then(|message| self.apply(message, now)) {
            self.fault.get_or_insert(error);
        }
    }

    fn apply(
        &mut self,
        Message {
            app,
            writer: id,
            event,
        }: Message,
        now: Instant,
    ) -> Result<()> {
        let account = self.apps.entry(app.clone()).or_default();
        let writer = account.writer.as_mut().filter(|it| it.id == id);
        match event {
            Event::Started { node, found } => {
                for (&number, checksum) in &account.acknowledged {
                    let is_there = found.get(number) == Some(checksum);
                    ensure!(is_there, "on {node}, {app} has lost its record {number}");
                }
                self.checks += 1;
                account.may_fail = false;
                account.writer = Some(Writer {
                    id,
                    node: Node::named(&node)?,
                    writes: 0,
                    first_write: None,
                    has_failed: false,
                });
            }
            Event::Synced { number, checksum } => {
                let writer = writer.with_context(|| format!("{app} has two writers"))?;
                writer.writes += 1;
                writer.first_write.get_or_insert(now);
                account.acknowledged.insert(number, checksum);
            }
            Event::Failed(error) => match writer {
                Some(writer) if account.may_fail => writer.has_failed = true,
                _ => bail!("{app} cannot use its disk: {error:?}"),
            },
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(found: &[u64]) -> Event {
        let (node, found) = ("node-1".into(), found.into());
        Event::Started { node, found }
    }

    fn synced(number: usize, checksum: u64) -> Event {
        Event::Synced { number, checksum }
    }

    /// The verdict on these events, after writer 1 has acknowledged the records 10 and 11.
    fn verdict(is_pulled: bool, events: Vec<(u64, Event)>) -> String {
        let mut book = Book::default();
        let before = [(1, started(&[])), (1, synced(0, 10)), (1, synced(1, 11))];
        for (index, (writer, event)) in before.into_iter().chain(events).enumerate() {
            let app = "a".into();
            let line = serde_json::to_string(&Message { app, writer, event }).unwrap();
            book.note(&line, Instant::now());
            if is_pulled && index == 0 {
                book.expect_failure("a");
            }
        }
        (book.ensure_sound()).map_or_else(|error| error.to_string(), |()| "ok".into())
    }

    #[test]
    fn every_acknowledged_record_must_be_found_as_it_was_written() {
        let after = |found| verdict(false, vec![(2, started(found))]);
        assert_eq!(after(&[10, 11]), "ok");
        assert_eq!(after(&[10, 11, 12]), "ok");
        assert_eq!(after(&[10]), "on node-1, a has lost its record 1");
        assert_eq!(after(&[99, 11]), "on node-1, a has lost its record 0");
    }

    #[test]
    fn a_writer_may_not_go_on_once_another_has_started() {
        let events = vec![(2, started(&[10, 11])), (1, synced(2, 12))];
        assert_eq!(verdict(false, events), "a has two writers");
    }

    #[test]
    fn only_the_writer_whose_disk_was_pulled_may_fail() {
        let failed = |writer| (writer, Event::Failed("EIO".into()));
        assert_eq!(verdict(true, vec![failed(1)]), "ok");
        for (is_pulled, events) in [
            (false, vec![failed(1)]),
            (true, vec![failed(2)]),
            (true, vec![(2, started(&[10, 11])), failed(2)]),
        ] {
            assert_eq!(
                verdict(is_pulled, events),
                r#"a cannot use its disk: "EIO""#
            );
        }
    }
}
