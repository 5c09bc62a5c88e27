//! The proof that no write is lost.
//!
//! A pod's [`workload`] writes numbered, checksummed records, and acknowledges each to the
//! [`Ledger`] once it is synced. Wherever it starts, it first tells the ledger what the disk holds.

mod book;
mod ledger;
pub mod workload;

use serde::{Deserialize, Serialize};

pub use self::book::Writer;
pub use self::ledger::Ledger;

const PORT: u16 = 7000;

/// One line from a workload to the ledger.
#[derive(Debug, Serialize, Deserialize)]
struct Message {
    app: String,
    /// Drawn at the workload's start.
    writer: u64,
    event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
enum Event {
    /// `found` has the checksums of the intact records, from number 0 to the first gap.
    Started {
        node: String,
        found: Vec<u64>,
    },
    Synced {
        number: usize,
        checksum: u64,
    },
    /// It writes no more.
    Failed(String),
}
