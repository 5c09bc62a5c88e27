//! The Identity service.

use csi_proto::plugin_capability::{Service, Type, service};
use csi_proto::*;
use tonic::Request;

use crate::{Backend, Reply, reply};

#[tonic::async_trait]
impl identity_server::Identity for Backend {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Reply<GetPluginInfoResponse> {
        reply(GetPluginInfoResponse {
            name: self.name(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        })
    }

    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Reply<GetPluginCapabilitiesResponse> {
        let controller = Service {
            r#type: service::Type::ControllerService.into(),
        };
        reply(GetPluginCapabilitiesResponse {
            capabilities: vec![PluginCapability {
                r#type: Some(Type::Service(controller)),
            }],
        })
    }

    async fn probe(&self, _: Request<ProbeRequest>) -> Reply<ProbeResponse> {
        reply(ProbeResponse {
            ready: Some(self.state().settings.ready),
        })
    }
}
