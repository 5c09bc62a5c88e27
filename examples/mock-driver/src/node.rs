//! The Node service. It checks its requests, and mounts nothing.

use csi_proto::*;
use tonic::{Request, Status};

use crate::{Backend, Reply, reply, require};

#[tonic::async_trait]
impl node_server::Node for Backend {
    async fn node_stage_volume(
        &self,
        _: Request<NodeStageVolumeRequest>,
    ) -> Reply<NodeStageVolumeResponse> {
        Err(Status::unimplemented("no STAGE_UNSTAGE_VOLUME capability"))
    }

    async fn node_unstage_volume(
        &self,
        _: Request<NodeUnstageVolumeRequest>,
    ) -> Reply<NodeUnstageVolumeResponse> {
        Err(Status::unimplemented("no STAGE_UNSTAGE_VOLUME capability"))
    }

    async fn node_get_volume_stats(
        &self,
        _: Request<NodeGetVolumeStatsRequest>,
    ) -> Reply<NodeGetVolumeStatsResponse> {
        Err(Status::unimplemented("no GET_VOLUME_STATS capability"))
    }

    /// Makes an empty directory at the target.
    async fn node_publish_volume(
        &self,
        request: Request<NodePublishVolumeRequest>,
    ) -> Reply<NodePublishVolumeResponse> {
        let request = request.into_inner();
        require("volume_id", !request.volume_id.is_empty())?;
        require("target_path", !request.target_path.is_empty())?;
        require("volume_capability", request.volume_capability.is_some())?;
        self.state().disk(&request.volume_id)?;
        std::fs::create_dir_all(&request.target_path)?;
        reply(NodePublishVolumeResponse {})
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<NodeUnpublishVolumeRequest>,
    ) -> Reply<NodeUnpublishVolumeResponse> {
        let request = request.into_inner();
        require("volume_id", !request.volume_id.is_empty())?;
        require("target_path", !request.target_path.is_empty())?;
        match std::fs::remove_dir(&request.target_path) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
            _ => reply(NodeUnpublishVolumeResponse {}),
        }
    }

    async fn node_get_capabilities(
        &self,
        _: Request<NodeGetCapabilitiesRequest>,
    ) -> Reply<NodeGetCapabilitiesResponse> {
        reply(NodeGetCapabilitiesResponse::default())
    }

    async fn node_get_info(&self, _: Request<NodeGetInfoRequest>) -> Reply<NodeGetInfoResponse> {
        let settings = &self.state().settings;
        let most = settings.max_volumes_per_node.unwrap_or(0);
        reply(NodeGetInfoResponse {
            node_id: settings.node_id.clone(),
            max_volumes_per_node: most.try_into().unwrap_or(i64::MAX),
            accessible_topology: None,
        })
    }
}
