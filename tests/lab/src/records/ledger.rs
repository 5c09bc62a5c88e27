//! The server that hears the workloads. It is outside the guests, so it outlives a power cut.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::PORT;
use super::book::Book;
use crate::network::HOST;

pub struct Ledger {
    book: Arc<Mutex<Book>>,
    _server: JoinSet<()>,
}

impl Ledger {
    pub async fn start() -> Result<Self> {
        let listener = TcpListener::bind((HOST, PORT)).await?;
        let (book, mut server) = (Arc::<Mutex<Book>>::default(), JoinSet::new());
        let shared = book.clone();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((workload, _)) = listener.accept().await {
                connections.spawn(listen(workload, shared.clone()));
            }
        });
        Ok(Self {
            book,
            _server: server,
        })
    }

    pub fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn listen(workload: TcpStream, book: Arc<Mutex<Book>>) {
    let (mut workload, mut line) = (BufReader::new(workload), String::new());
    // A workload may die in the middle of a line.
    while workload.read_line(&mut line).await.is_ok() && line.ends_with('\n') {
        let mut book = book.lock().unwrap_or_else(PoisonError::into_inner);
        book.note(&line, Instant::now());
        line.clear();
    }
}
