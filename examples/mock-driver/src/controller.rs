//! The Controller service.

use csi_proto::controller_service_capability::{Rpc, Type};
use csi_proto::validate_volume_capabilities_response::Confirmed;
use csi_proto::volume_capability::access_mode::Mode;
use csi_proto::*;
use tonic::{Request, Status};

use crate::backend::{Disk, State};
use crate::{Backend, Call, Reply, Verb, reply, require};

const DEFAULT_CAPACITY: i64 = 1 << 30;

#[tonic::async_trait]
impl controller_server::Controller for Backend {
    async fn create_volume(
        &self,
        request: Request<CreateVolumeRequest>,
    ) -> Reply<CreateVolumeResponse> {
        let request = request.into_inner();
        require("name", !request.name.is_empty())?;
        require(
            "volume_capabilities",
            !request.volume_capabilities.is_empty(),
        )?;
        let range = request.capacity_range.unwrap_or_default();
        let most = if range.limit_bytes > 0 {
            range.limit_bytes
        } else {
            i64::MAX
        };
        if range.required_bytes > most {
            return Err(Status::out_of_range("required_bytes is above limit_bytes"));
        }
        let mut state = self.state();
        let disk = state
            .disks
            .entry(request.name.clone())
            .or_insert_with(|| Disk {
                capacity: DEFAULT_CAPACITY.clamp(range.required_bytes, most),
                ..Disk::default()
            });
        if !(range.required_bytes..=most).contains(&disk.capacity) {
            return Err(Status::already_exists("the volume has another size"));
        }
        let volume = Volume {
            volume_id: request.name,
            capacity_bytes: disk.capacity,
            ..Default::default()
        };
        reply(CreateVolumeResponse {
            volume: Some(volume),
        })
    }

    async fn delete_volume(
        &self,
        request: Request<DeleteVolumeRequest>,
    ) -> Reply<DeleteVolumeResponse> {
        let volume = request.into_inner().volume_id;
        require("volume_id", !volume.is_empty())?;
        let mut state = self.state();
        if state
            .disks
            .get(&volume)
            .is_some_and(|disk| !disk.nodes.is_empty())
        {
            return Err(Status::failed_precondition("the volume is attached"));
        }
        state.disks.remove(&volume);
        reply(DeleteVolumeResponse {})
    }

    async fn controller_publish_volume(
        &self,
        request: Request<ControllerPublishVolumeRequest>,
    ) -> Reply<ControllerPublishVolumeResponse> {
        let call = self.admit(Verb::Publish, request.into_inner()).await?;
        require("volume_id", !call.volume.is_empty())?;
        require("node_id", !call.node.is_empty())?;
        require(
            "volume_capability",
            call.request.volume_capability.is_some(),
        )?;
        let mut state = self.state();
        attach(&mut state, &call)?;
        let context = state.settings.publish_contexts.get(&call.volume).cloned();
        let usual = || [("devicePath".into(), format!("/dev/{}", call.volume))].into();
        reply(ControllerPublishVolumeResponse {
            publish_context: context.unwrap_or_else(usual),
        })
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<ControllerUnpublishVolumeRequest>,
    ) -> Reply<ControllerUnpublishVolumeResponse> {
        let ControllerUnpublishVolumeRequest {
            volume_id,
            node_id,
            secrets,
        } = request.into_inner();
        let request = ControllerPublishVolumeRequest {
            volume_id,
            node_id,
            secrets,
            ..Default::default()
        };
        let call = self.admit(Verb::Unpublish, request).await?;
        require("volume_id", !call.volume.is_empty())?;
        if let Some(disk) = self.state().disks.get_mut(&call.volume) {
            disk.nodes
                .retain(|node, _| !call.node.is_empty() && *node != call.node);
        }
        reply(ControllerUnpublishVolumeResponse {})
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<ValidateVolumeCapabilitiesResponse> {
        let request = request.into_inner();
        require("volume_id", !request.volume_id.is_empty())?;
        require(
            "volume_capabilities",
            !request.volume_capabilities.is_empty(),
        )?;
        self.state().disk(&request.volume_id)?;
        let confirmed = Confirmed {
            volume_capabilities: request.volume_capabilities,
            ..Default::default()
        };
        reply(ValidateVolumeCapabilitiesResponse {
            confirmed: Some(confirmed),
            message: String::new(),
        })
    }

    async fn list_volumes(
        &self,
        request: Request<ListVolumesRequest>,
    ) -> Reply<ListVolumesResponse> {
        reply(self.list(request.get_ref())?)
    }

    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Reply<ControllerGetCapabilitiesResponse> {
        let state = self.state();
        let capabilities =
            state
                .settings
                .capabilities
                .iter()
                .map(|&capability| ControllerServiceCapability {
                    r#type: Some(Type::Rpc(Rpc {
                        r#type: capability.into(),
                    })),
                });
        reply(ControllerGetCapabilitiesResponse {
            capabilities: capabilities.collect(),
        })
    }
}

fn attach(state: &mut State, call: &Call) -> Result<(), Status> {
    let Call {
        volume,
        node,
        request,
        ..
    } = call;
    let strict = state.settings.strict;
    if strict && *node != state.settings.node_id {
        return Err(Status::not_found(format!("no node {node}")));
    }
    let nodes = &state.disk(volume)?.nodes;
    match nodes.get(node) {
        Some(&readonly) if readonly == request.readonly => return Ok(()),
        Some(_) => {
            return Err(Status::already_exists(
                "attached with another readonly flag",
            ));
        }
        None => {}
    }
    let doubled = !nodes.is_empty() && !is_multi_node(request);
    let held = || {
        state
            .disks
            .values()
            .filter(|disk| disk.nodes.contains_key(node))
            .count()
    };
    if state
        .settings
        .max_volumes_per_node
        .is_some_and(|most| held() >= most)
    {
        return Err(Status::resource_exhausted(format!(
            "node {node} has no free slot"
        )));
    }
    if doubled && state.settings.log_calls {
        state.doubled.push(call.clone());
    }
    state
        .disk(volume)?
        .nodes
        .insert(node.clone(), request.readonly);
    Ok(())
}

fn is_multi_node(request: &ControllerPublishVolumeRequest) -> bool {
    let access = request
        .volume_capability
        .as_ref()
        .and_then(|capability| capability.access_mode);
    matches!(
        access.unwrap_or_default().mode(),
        Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter
    )
}
