//! CSI's controller service: validates each request, and passes it on to [`Disks`].

use std::sync::Arc;

use cloud_api::{Attachment, Content, DiskRequest, Disks, Secrets, Values};
use tonic::{Request, Response, Status};

use super::access::{Access, bytes, size};
use super::calls::{Answer, Calls, capabilities, require, status};
use super::cluster::ClusterLink;
use super::plugin::PluginSpec;
use super::proto::content_source::Type;
use super::proto::{self, ControllerRpc as Rpc, Empty, controller_server};
use super::replies::{self, Page};

pub(super) struct Service {
    pub disks: Arc<dyn Disks>,
    pub plugin: PluginSpec,
    pub cluster: Option<Arc<ClusterLink>>,
    pub calls: Calls,
}

impl Service {
    /// The driver for one call, with the Secret that came with it.
    fn disks(&self, rpc: Rpc, secrets: Values) -> Result<Arc<dyn Disks>, Status> {
        if !self.plugin.controller.contains(&rpc) {
            return Err(Status::unimplemented(format!(
                "{} does not offer {rpc:?}",
                self.plugin.name
            )));
        }
        let mut own = None;
        if !secrets.is_empty() {
            own = self.disks.clone().with_secrets(&Secrets::new(secrets)).map_err(status)?;
        }
        Ok(own.unwrap_or_else(|| self.disks.clone()))
    }
}

#[tonic::async_trait]
impl controller_server::Controller for Service {
    async fn controller_get_capabilities(&self, _: Request<Empty>) -> Answer<proto::Capabilities> {
        capabilities(self.plugin.controller.iter().copied())
    }

    async fn create_volume(
        &self,
        request: Request<proto::CreateVolumeRequest>,
    ) -> Answer<proto::CreateVolumeResponse> {
        let asked = request.into_inner();
        require(&[("name", &asked.name)])?;
        let accesses = Access::all(&asked.volume_capabilities)?;
        if let Some(unsupported_reason) =
            accesses.iter().find_map(|access| access.unsupported_reason(self.plugin.block))
        {
            return Err(Status::invalid_argument(unsupported_reason));
        }
        let content_source = asked.volume_content_source;
        let places = asked.accessibility_requirements.unwrap_or_default();
        let mut request = DiskRequest::new(&asked.name);
        request.size = size(asked.capacity_range)?;
        request.parameters = asked.parameters;
        request.attributes = asked.mutable_parameters;
        request.places =
            places.preferred.into_iter().chain(places.requisite).map(|p| p.segments).collect();
        request.shared = accesses.iter().any(Access::spans_nodes);
        request.fs_type = accesses.iter().find_map(Access::fs_type);
        request.content = match content_source.clone().and_then(|source| source.r#type) {
            Some(Type::Snapshot(source)) => Content::Restored(source.id),
            Some(Type::Volume(source)) => Content::Cloned(source.id),
            None => Content::Blank,
        };
        let disks = self.disks(Rpc::CreateDeleteVolume, asked.secrets)?;
        let cluster = self.cluster.clone();
        let create = async move {
            let disk = disks.create(&request).await?;
            if let (Some(cluster), Some((name, secrets))) = (cluster, &disk.secret) {
                // The volume exists, and the provisioner would leak it after a final error.
                let stored = cluster.store(name, secrets, disk.replaces_secret).await;
                stored.map_err(|error| cloud_api::Error::transient(error.to_string()))?;
            }
            let volume = proto::Volume { content_source, ..replies::volume(disk) };
            Ok(proto::CreateVolumeResponse { volume: Some(volume) })
        };
        self.calls.run("controller_create_volume", format!("volume {}", asked.name), create).await
    }

    async fn delete_volume(&self, request: Request<proto::DeleteRequest>) -> Answer<Empty> {
        let proto::DeleteRequest { id, secrets } = request.into_inner();
        let disks = self.disks(Rpc::CreateDeleteVolume, secrets)?;
        require(&[("volume_id", &id)])?;
        let key = format!("volume {id}");
        self.calls
            .run("controller_delete_volume", key, async move {
                disks.delete(&id).await.map(|()| Empty {})
            })
            .await
    }

    async fn controller_publish_volume(
        &self,
        request: Request<proto::AttachRequest>,
    ) -> Answer<proto::AttachResponse> {
        let asked = request.into_inner();
        let disks = self.disks(Rpc::PublishUnpublishVolume, Values::new())?;
        require(&[("volume_id", &asked.volume_id), ("node_id", &asked.node_id)])?;
        Access::supported(asked.volume_capability.as_ref(), self.plugin.block)?;
        let key = format!("volume {} on {}", asked.volume_id, asked.node_id);
        let cluster = self.cluster.clone().filter(|_| self.plugin.reads_records);
        let mut attachment = Attachment::new(asked.volume_id, asked.node_id);
        attachment.context = asked.volume_context;
        let attach = async move {
            if let Some(cluster) = cluster {
                attachment.records = Some(cluster.records(&attachment.disk).await?);
                attachment.node_object = cluster.node(&attachment.node).await;
            }
            Ok(proto::AttachResponse { publish_context: disks.attach(&attachment).await? })
        };
        self.calls.run("controller_publish_volume", key, attach).await
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<proto::DetachRequest>,
    ) -> Answer<Empty> {
        let proto::DetachRequest { volume_id, node_id } = request.into_inner();
        let disks = self.disks(Rpc::PublishUnpublishVolume, Values::new())?;
        require(&[("volume_id", &volume_id), ("node_id", &node_id)])?;
        let key = format!("volume {volume_id} on {node_id}");
        let detach = async move { disks.detach(&volume_id, &node_id).await.map(|()| Empty {}) };
        self.calls.run("controller_unpublish_volume", key, detach).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<proto::ValidateRequest>,
    ) -> Answer<proto::ValidateResponse> {
        let proto::ValidateRequest { volume_id, volume_capabilities, secrets } =
            request.into_inner();
        require(&[("volume_id", &volume_id)])?;
        let accesses = Access::all(&volume_capabilities)?;
        let disk = self.disks(Rpc::GetVolume, secrets)?.find(&volume_id).await.map_err(status)?;
        let unsupported_reason = accesses.iter().find_map(|access| {
            let unshareable = access.spans_nodes() && !disk.shareable;
            access
                .unsupported_reason(self.plugin.block)
                .or(unshareable.then(|| "this volume is for one node at a time".into()))
        });
        let confirmed =
            unsupported_reason.is_none().then_some(proto::Confirmed { volume_capabilities });
        Ok(Response::new(proto::ValidateResponse {
            confirmed,
            message: unsupported_reason.unwrap_or_default(),
        }))
    }

    async fn controller_expand_volume(
        &self,
        request: Request<proto::GrowRequest>,
    ) -> Answer<proto::GrowResponse> {
        let asked = request.into_inner();
        let disks = self.disks(Rpc::ExpandVolume, asked.secrets)?;
        require(&[("volume_id", &asked.volume_id)])?;
        let size = size(asked.capacity_range)?;
        size.least.ok_or_else(|| Status::invalid_argument("capacity_range is required"))?;
        // Also for a raw block volume: its node may have to rescan the device.
        let key = format!("the size of volume {}", asked.volume_id);
        let node_expansion_required = self.plugin.block;
        let grow = async move {
            let capacity_bytes = bytes(disks.grow(&asked.volume_id, size).await?);
            Ok(proto::GrowResponse { capacity_bytes, node_expansion_required })
        };
        self.calls.run("controller_expand_volume", key, grow).await
    }

    async fn controller_modify_volume(
        &self,
        request: Request<proto::ModifyRequest>,
    ) -> Answer<Empty> {
        let asked = request.into_inner();
        let disks = self.disks(Rpc::ModifyVolume, asked.secrets)?;
        require(&[("volume_id", &asked.volume_id)])?;
        let key = format!("the attributes of volume {}", asked.volume_id);
        let modify = async move {
            disks.modify(&asked.volume_id, &asked.mutable_parameters).await.map(|()| Empty {})
        };
        self.calls.run("controller_modify_volume", key, modify).await
    }

    async fn create_snapshot(
        &self,
        request: Request<proto::CreateSnapshotRequest>,
    ) -> Answer<proto::SnapshotEntry> {
        let asked = request.into_inner();
        let disks = self.disks(Rpc::CreateDeleteSnapshot, asked.secrets)?;
        require(&[("name", &asked.name), ("source_volume_id", &asked.source_volume_id)])?;
        let key = format!("snapshot {}", asked.name);
        let take = async move {
            disks
                .snapshot(&asked.name, &asked.source_volume_id, &asked.parameters)
                .await
                .map(replies::snapshot_entry)
        };
        self.calls.run("controller_create_snapshot", key, take).await
    }

    async fn delete_snapshot(&self, request: Request<proto::DeleteRequest>) -> Answer<Empty> {
        let proto::DeleteRequest { id, secrets } = request.into_inner();
        let disks = self.disks(Rpc::CreateDeleteSnapshot, secrets)?;
        require(&[("snapshot_id", &id)])?;
        let key = format!("snapshot {id}");
        self.calls
            .run("controller_delete_snapshot", key, async move {
                disks.delete_snapshot(&id).await.map(|()| Empty {})
            })
            .await
    }

    async fn list_snapshots(
        &self,
        request: Request<proto::ListSnapshotsRequest>,
    ) -> Answer<proto::ListSnapshotsResponse> {
        let asked = request.into_inner();
        let disks = self.disks(Rpc::ListSnapshots, asked.secrets)?;
        let page = Page::new(&asked.starting_token, asked.max_entries)?;
        let id = Some(asked.snapshot_id.as_str()).filter(|id| !id.is_empty());
        let mut snapshots = disks.snapshots(id).await.map_err(status)?;
        let source = &asked.source_volume_id;
        snapshots.retain(|it| source.is_empty() || it.source.eq_ignore_ascii_case(source));
        let next_token = page.cut(&mut snapshots, |snapshot| &snapshot.id);
        let entries = snapshots.into_iter().map(replies::snapshot_entry).collect();
        Ok(Response::new(proto::ListSnapshotsResponse { entries, next_token }))
    }

    async fn list_volumes(
        &self,
        request: Request<proto::ListVolumesRequest>,
    ) -> Answer<proto::ListVolumesResponse> {
        let asked = request.into_inner();
        let disks = self.disks(Rpc::ListVolumes, Values::new())?;
        let page = Page::new(&asked.starting_token, asked.max_entries)?;
        let mut volumes = disks.volumes().await.map_err(status)?;
        let next_token = page.cut(&mut volumes, |volume| &volume.id);
        let entries = volumes.into_iter().map(replies::volume_entry).collect();
        Ok(Response::new(proto::ListVolumesResponse { entries, next_token }))
    }

    async fn controller_get_volume(
        &self,
        request: Request<proto::SourceId>,
    ) -> Answer<proto::VolumeEntry> {
        let id = request.into_inner().id;
        require(&[("volume_id", &id)])?;
        Ok(Response::new(replies::volume_entry(self.disks.find(&id).await.map_err(status)?)))
    }
}
