//! Registers the node service with the kubelet, in place of node-driver-registrar.

mod authority;

#[allow(dead_code, clippy::all, clippy::unwrap_used, reason = "generated")]
mod proto {
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));
}

use std::path::PathBuf;

use anyhow::{Result, bail};
use futures::TryStreamExt;
use tokio::sync::mpsc;
use tonic::{Request, Response, Status};

use self::proto::registration_server::{self, RegistrationServer};
use self::proto::{Empty, Outcome, Plugin};
use crate::options::Options;

struct Registration {
    plugin: Plugin,
    refusals: mpsc::UnboundedSender<String>,
}

#[tonic::async_trait]
impl registration_server::Registration for Registration {
    async fn get_info(&self, _: Request<Empty>) -> Result<Response<Plugin>, Status> {
        Ok(Response::new(self.plugin.clone()))
    }

    async fn notify_registration_status(
        &self,
        request: Request<Outcome>,
    ) -> Result<Response<Empty>, Status> {
        match request.into_inner() {
            Outcome {
                registered: true, ..
            } => tracing::info!("registered with the kubelet"),
            Outcome { error, .. } => drop(self.refusals.send(error)),
        }
        Ok(Response::new(Empty {}))
    }
}

/// The kubelet forgets the driver when this file goes.
struct Socket(PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

/// Answers the kubelet, if the flags ask for that. A refusal is an error, since a kubelet may try
/// again only when the socket is made anew.
pub async fn serve(options: &Options) -> Result<()> {
    let Some(endpoint) = &options.kubelet_registration_path else {
        return std::future::pending().await;
    };
    let (refusals, mut refused) = mpsc::unbounded_channel();
    let plugin = Plugin {
        kind: "CSIPlugin".into(),
        name: options.name.clone(),
        endpoint: endpoint.clone(),
        versions: vec!["1.0.0".into()],
    };
    let path = (options.registration_dir).join(format!("{}-reg.sock", options.name));
    let connections = csi_proto::socket::bind(&path)?.map_ok(authority::mended);
    let _socket = Socket(path);
    let server = tonic::transport::Server::builder()
        .add_service(RegistrationServer::new(Registration { plugin, refusals }))
        .serve_with_incoming(connections);
    tokio::select! {
        result = server => Ok(result?),
        Some(error) = refused.recv() => bail!("the kubelet refused the driver: {error:?}"),
    }
}
