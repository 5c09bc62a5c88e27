//! A CSI driver and its attacher in one binary: `embedded-driver /path/to/csi.sock`.
//! The driver only prints where a real one would call its back end.

use std::path::PathBuf;

use anyhow::Context;
use csi_attacher::{Attacher, Config, kube};
use csi_proto::controller_server::{Controller, ControllerServer};
use csi_proto::identity_server::{Identity, IdentityServer};
use csi_proto::{controller_service_capability as can, plugin_capability as has, *};
use tokio::signal::unix::{SignalKind, signal};
use tonic::{Request, Response, Status, transport::Server};

type Reply<T> = Result<Response<T>, Status>;

struct Driver;

#[tonic::async_trait]
impl Identity for Driver {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Reply<GetPluginInfoResponse> {
        Ok(Response::new(GetPluginInfoResponse {
            name: "embedded.csi.example.com".into(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        }))
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Reply<GetPluginCapabilitiesResponse> {
        let r#type = has::service::Type::ControllerService.into();
        let r#type = Some(has::Type::Service(has::Service { r#type }));
        let capabilities = vec![PluginCapability { r#type }];
        Ok(GetPluginCapabilitiesResponse { capabilities }.into())
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Reply<ProbeResponse> {
        Ok(ProbeResponse { ready: Some(true) }.into())
    }
}

#[tonic::async_trait]
impl Controller for Driver {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Reply<ControllerGetCapabilitiesResponse> {
        let r#type = can::rpc::Type::PublishUnpublishVolume.into();
        let r#type = Some(can::Type::Rpc(can::Rpc { r#type }));
        let capabilities = vec![ControllerServiceCapability { r#type }];
        Ok(ControllerGetCapabilitiesResponse { capabilities }.into())
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Reply<ControllerPublishVolumeResponse> {
        let request = request.into_inner();
        println!("attach {} to {}", request.volume_id, request.node_id);
        Ok(ControllerPublishVolumeResponse::default().into())
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Reply<ControllerUnpublishVolumeResponse> {
        let request = request.into_inner();
        println!("detach {} from {}", request.volume_id, request.node_id);
        Ok(ControllerUnpublishVolumeResponse::default().into())
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let path = std::env::args_os().nth(1).map(PathBuf::from);
    let path = path.context("usage: embedded-driver /path/to/csi.sock")?;
    let config = Config::builder(&path).leader_election(true).build()?;
    let attacher = Attacher::new(config).kube_config(kube::Config::infer().await?);
    let driver = Server::builder()
        .add_service(IdentityServer::new(Driver))
        .add_service(ControllerServer::new(Driver))
        .serve_with_incoming(socket::bind(&path)?);

    // The driver serves until the attacher has ended, so calls in flight can finish after SIGTERM.
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        ended = attacher.run(async { _ = terminate.recv().await }) => Ok(ended?),
        ended = driver => Ok(ended?),
    }
}
