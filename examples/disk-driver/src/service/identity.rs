//! The Identity service.

use std::sync::Arc;

use csi_proto::plugin_capability::{self, service};
use csi_proto::*;
use tonic::{Request, Response, Status};

use crate::backend::Backend;

pub struct Identity<B> {
    pub name: String,
    /// Absent when only the node service runs.
    pub backend: Option<Arc<B>>,
}

#[tonic::async_trait]
impl<B: Backend> identity_server::Identity for Identity<B> {
    async fn get_plugin_info(
        &self,
        _: Request<GetPluginInfoRequest>,
    ) -> Result<Response<GetPluginInfoResponse>, Status> {
        Ok(Response::new(GetPluginInfoResponse {
            name: self.name.clone(),
            vendor_version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        }))
    }

    /// The answer covers the driver as a whole, so it is the same in every mode.
    async fn get_plugin_capabilities(
        &self,
        _: Request<GetPluginCapabilitiesRequest>,
    ) -> Result<Response<GetPluginCapabilitiesResponse>, Status> {
        let mut services = vec![service::Type::ControllerService];
        services.extend(
            B::FEATURES
                .zone_key
                .is_some()
                .then_some(service::Type::VolumeAccessibilityConstraints),
        );
        let capabilities = services.into_iter().map(|service| PluginCapability {
            r#type: Some(plugin_capability::Type::Service(
                plugin_capability::Service {
                    r#type: service.into(),
                },
            )),
        });
        Ok(Response::new(GetPluginCapabilitiesResponse {
            capabilities: capabilities.collect(),
        }))
    }

    /// Not ready while the cloud's client cannot be made. Each probe tries again.
    async fn probe(&self, _: Request<ProbeRequest>) -> Result<Response<ProbeResponse>, Status> {
        let connected = match &self.backend {
            Some(backend) => backend.connect().await,
            None => Ok(()),
        };
        if let Err(error) = &connected {
            tracing::warn!(error = error.message, "not ready");
        }
        Ok(Response::new(ProbeResponse {
            ready: Some(connected.is_ok()),
        }))
    }
}
