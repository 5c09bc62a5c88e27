//! What runs in an app's pod.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use tokio::signal::unix::{SignalKind, signal};

use super::{Event, Message, PORT};
use crate::network::HOST;

/// With a [`Task`] in this variable, the lab's program is the workload.
pub const TASK: &str = "LAB_WORKLOAD";
/// One sector, which a disk writes whole or not at all.
const RECORD_BYTES: usize = 512;
const PAUSE: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub struct Task {
    pub app: String,
    /// A file, or a raw device.
    pub path: PathBuf,
}

/// Runs until SIGTERM, also after a failure, like a program that has not noticed its dead disk.
pub fn run(task: &Task) -> Result<()> {
    let (task, node, writer) = (task.clone(), std::env::var("NODE")?, fastrand::u64(..));
    let mut ledger = TcpStream::connect((HOST, PORT)).context("cannot reach the ledger")?;
    ledger.set_nodelay(true)?;
    std::thread::spawn(move || {
        let mut tell = |event| {
            let app = task.app.clone();
            let line = serde_json::to_string(&Message { app, writer, event })? + "\n";
            ledger.write_all(line.as_bytes())
        };
        write(&task, node, &mut tell).or_else(|error| tell(Event::Failed(error.to_string())))
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build()?;
    runtime.block_on(async {
        signal(SignalKind::terminate())?.recv().await;
        Ok(())
    })
}

fn write(
    task: &Task,
    node: String,
    tell: &mut impl FnMut(Event) -> io::Result<()>,
) -> io::Result<()> {
    let mut options = File::options();
    let file = options
        .read(true)
        .write(true)
        .create(true)
        .open(&task.path)?;
    if let Some(folder) = task.path.parent() {
        File::open(folder)?.sync_all()?;
    }
    let found = read(&task.app, BufReader::with_capacity(1 << 16, &file))?;
    let first = found.len();
    tell(Event::Started { node, found })?;
    for number in first.. {
        let (record, checksum) = record(&task.app, number);
        file.write_all_at(&record, (number * RECORD_BYTES) as u64)?;
        file.sync_data()?;
        tell(Event::Synced { number, checksum })?;
        std::thread::sleep(PAUSE);
    }
    Ok(())
}

/// A checksum, the number, and random bytes. Returns the checksum too.
fn record(app: &str, number: usize) -> ([u8; RECORD_BYTES], u64) {
    let mut record = [0; RECORD_BYTES];
    fastrand::fill(&mut record);
    record[8..16].copy_from_slice(&(number as u64).to_le_bytes());
    let checksum = checksum(app, &record);
    record[..8].copy_from_slice(&checksum.to_le_bytes());
    (record, checksum)
}

/// It covers the app's name, so another app's disk has no intact record.
fn checksum(app: &str, record: &[u8; RECORD_BYTES]) -> u64 {
    let hash = digest(&SHA256, &[app.as_bytes(), &record[8..]].concat());
    u64::from_le_bytes(hash.as_ref().first_chunk().copied().unwrap_or_default())
}

fn read(app: &str, mut disk: impl Read) -> io::Result<Vec<u64>> {
    let (mut found, mut record) = (Vec::new(), [0; RECORD_BYTES]);
    loop {
        match disk.read_exact(&mut record) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(found),
            result => result?,
        }
        let (checksum, number) = (checksum(app, &record), found.len() as u64);
        if record[..8] != checksum.to_le_bytes() || record[8..16] != number.to_le_bytes() {
            return Ok(found);
        }
        found.push(checksum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reading_stops_at_a_record_that_is_damaged_misplaced_cut_short_or_anothers() {
        let [(zero, first), (one, second)] = [0, 1].map(|number| record("a", number));
        let found = |next: &[u8]| read("a", &[&zero, next].concat()[..]).unwrap();
        assert_eq!(found(&one), [first, second]);
        let mut damaged = one;
        damaged[511] ^= 1;
        for next in [&damaged, &zero, &one[..511], &record("b", 1).0, &[0; 512]] {
            assert_eq!(found(next), [first]);
        }
    }
}
