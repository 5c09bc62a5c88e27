//! The gRPC server, which can be stopped and started again.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use csi_proto::controller_server::ControllerServer;
use csi_proto::identity_server::IdentityServer;
use csi_proto::node_server::NodeServer;
use tokio::sync::oneshot;
use tonic::transport::Server;

use crate::Backend;

/// A driver on a Unix socket. Dropping it stops it.
pub struct Driver {
    backend: Backend,
    socket: PathBuf,
    running: Mutex<Option<Running>>,
}

/// The server has a thread and a runtime of its own, so that stopping it ends every connection
/// and call at once, as the death of a process would.
struct Running {
    kill: oneshot::Sender<()>,
    drain: oneshot::Sender<()>,
    ended: oneshot::Receiver<()>,
}

impl Driver {
    /// A driver that can publish, and does not listen yet.
    pub fn new(name: &str, socket: impl Into<PathBuf>) -> Self {
        Self {
            backend: Backend::new(name),
            socket: socket.into(),
            running: Mutex::default(),
        }
    }

    /// Another server on the same backend, as the second replica of a driver is.
    pub fn replica(&self, socket: impl Into<PathBuf>) -> Self {
        Self {
            backend: self.backend(),
            socket: socket.into(),
            running: Mutex::default(),
        }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn backend(&self) -> Backend {
        self.backend.clone()
    }

    /// Listens on the socket by the time it returns.
    pub fn start(&self) -> Result<()> {
        let mut running = self.running();
        ensure!(running.is_none(), "the driver runs already");
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let bound = {
            let _inside = runtime.enter();
            csi_proto::socket::bind(&self.socket)
        };
        let incoming = match bound {
            Ok(incoming) => incoming,
            Err(error) => {
                runtime.shutdown_background();
                return Err(error.into());
            }
        };
        let (kill, killed) = oneshot::channel();
        let (drain, draining) = oneshot::channel();
        let (end, ended) = oneshot::channel();
        let server = Server::builder()
            .max_concurrent_streams(None)
            // Thousands of calls that time out together are no attack.
            .http2_max_pending_accept_reset_streams(Some(usize::MAX))
            .add_service(IdentityServer::new(self.backend()))
            .add_service(ControllerServer::new(self.backend()))
            .add_service(NodeServer::new(self.backend()))
            .serve_with_incoming_shutdown(incoming, async { draining.await.unwrap_or(()) });
        std::thread::spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    biased;
                    _ = killed => {}
                    served = server => served.unwrap_or_else(|error| eprintln!("mock-driver: {error}")),
                }
            });
            drop(runtime);
            let _ = end.send(());
        });
        *running = Some(Running { kill, drain, ended });
        Ok(())
    }

    /// Cuts every connection and call, and leaves the socket's file behind.
    pub async fn stop(&self) {
        let running = self.running().take();
        if let Some(Running {
            kill,
            drain: _held,
            ended,
        }) = running
        {
            drop(kill);
            let _ = ended.await;
        }
    }

    /// Takes no new calls, lets those in flight finish, and removes the socket's file.
    pub async fn stop_gracefully(&self) {
        let running = self.running().take();
        if let Some(Running {
            kill: _held,
            drain,
            ended,
        }) = running
        {
            let _ = std::fs::remove_file(&self.socket);
            drop(drain);
            let _ = ended.await;
        }
    }

    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Deref for Driver {
    type Target = Backend;

    fn deref(&self) -> &Backend {
        &self.backend
    }
}
