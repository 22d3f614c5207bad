//! CSI's controller service: checks each request, and passes it on to [`Disks`].

use std::sync::Arc;

use cloud_api::{Attachment, Content, DiskRequest, Disks, DriverInfo, Snapshot};
use tonic::{Request, Response, Status};

use super::access::{Access, bytes, size};
use super::calls::{Answer, Calls, capabilities, require, status};
use super::cluster::ClusterLink;
use super::proto::content_source::Type;
use super::proto::{self, ControllerRpc, Empty, Topology, controller_server};

pub(super) struct Service {
    disks: Arc<dyn Disks>,
    block: bool,
    reads_records: bool,
    cluster: Option<Arc<ClusterLink>>,
    calls: Calls,
}

impl Service {
    pub fn new(
        disks: Arc<dyn Disks>,
        info: &DriverInfo,
        cluster: Option<Arc<ClusterLink>>,
        calls: Calls,
    ) -> Self {
        Self { disks, block: info.block, reads_records: info.reads_records, cluster, calls }
    }

    fn only_for_disks(&self) -> Result<Arc<dyn Disks>, Status> {
        self.block
            .then(|| self.disks.clone())
            .ok_or_else(|| Status::unimplemented("not for shares"))
    }
}

fn entry(snapshot: Snapshot) -> proto::SnapshotEntry {
    let snapshot = proto::Snapshot {
        size_bytes: bytes(snapshot.gib),
        snapshot_id: snapshot.id,
        source_volume_id: snapshot.source,
        creation_time: Some(snapshot.taken.into()),
        ready_to_use: snapshot.ready,
    };
    proto::SnapshotEntry { snapshot: Some(snapshot) }
}

#[tonic::async_trait]
impl controller_server::Controller for Service {
    async fn controller_get_capabilities(&self, _: Request<Empty>) -> Answer<proto::Capabilities> {
        use ControllerRpc::*;
        let of_disks = [
            PublishUnpublishVolume,
            CreateDeleteSnapshot,
            ListSnapshots,
            CloneVolume,
            ModifyVolume,
        ];
        let of_all = [CreateDeleteVolume, ExpandVolume, SingleNodeMultiWriter];
        capabilities(of_all.into_iter().chain(of_disks.into_iter().filter(|_| self.block)))
    }

    async fn create_volume(
        &self,
        request: Request<proto::CreateVolumeRequest>,
    ) -> Answer<proto::CreateVolumeResponse> {
        let asked = request.into_inner();
        require(&[("name", &asked.name)])?;
        let accesses = Access::all(&asked.volume_capabilities)?;
        if let Some(objection) = accesses.iter().find_map(|access| access.objection(self.block)) {
            return Err(Status::invalid_argument(objection));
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
        request.content = match content_source.clone().and_then(|source| source.r#type) {
            Some(Type::Snapshot(source)) => Content::Restored(source.id),
            Some(Type::Volume(source)) => Content::Cloned(source.id),
            None => Content::Blank,
        };
        let (disks, cluster) = (self.disks.clone(), self.cluster.clone());
        let create = async move {
            let disk = disks.create(&request).await?;
            if let (Some(cluster), Some((name, secrets))) = (cluster, &disk.secret) {
                // The volume exists, and the provisioner would forget it after a final error.
                let stored = cluster.store(name, secrets).await;
                stored.map_err(|error| cloud_api::Error::transient(error.to_string()))?;
            }
            let volume = proto::Volume {
                capacity_bytes: bytes(disk.gib),
                volume_id: disk.id,
                volume_context: disk.context,
                content_source,
                accessible_topology: disk
                    .places
                    .into_iter()
                    .map(|segments| Topology { segments })
                    .collect(),
            };
            Ok(proto::CreateVolumeResponse { volume: Some(volume) })
        };
        self.calls.run("creating", format!("volume {}", asked.name), create).await
    }

    async fn delete_volume(&self, request: Request<proto::DeleteRequest>) -> Answer<Empty> {
        let (id, disks) = (request.into_inner().id, self.disks.clone());
        require(&[("volume_id", &id)])?;
        let key = format!("volume {id}");
        self.calls
            .run("deleting", key, async move { disks.delete(&id).await.map(|()| Empty {}) })
            .await
    }

    async fn controller_publish_volume(
        &self,
        request: Request<proto::AttachRequest>,
    ) -> Answer<proto::AttachResponse> {
        let (asked, disks) = (request.into_inner(), self.only_for_disks()?);
        require(&[("volume_id", &asked.volume_id), ("node_id", &asked.node_id)])?;
        Access::supported(asked.volume_capability.as_ref(), self.block)?;
        let key = format!("volume {} on {}", asked.volume_id, asked.node_id);
        let cluster = self.cluster.clone().filter(|_| self.reads_records);
        let mut attachment = Attachment::new(asked.volume_id, asked.node_id);
        attachment.context = asked.volume_context;
        let attach = async move {
            if let Some(cluster) = cluster {
                attachment.records = Some(cluster.records(&attachment.disk).await?);
            }
            Ok(proto::AttachResponse { publish_context: disks.attach(&attachment).await? })
        };
        self.calls.run("attaching", key, attach).await
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<proto::DetachRequest>,
    ) -> Answer<Empty> {
        let (proto::DetachRequest { volume_id, node_id }, disks) =
            (request.into_inner(), self.only_for_disks()?);
        require(&[("volume_id", &volume_id), ("node_id", &node_id)])?;
        let key = format!("volume {volume_id} on {node_id}");
        let detach = async move { disks.detach(&volume_id, &node_id).await.map(|()| Empty {}) };
        self.calls.run("detaching", key, detach).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<proto::ValidateRequest>,
    ) -> Answer<proto::ValidateResponse> {
        let proto::ValidateRequest { volume_id, volume_capabilities } = request.into_inner();
        require(&[("volume_id", &volume_id)])?;
        let accesses = Access::all(&volume_capabilities)?;
        let disk = self.disks.find(&volume_id).await.map_err(status)?;
        let objection = accesses.iter().find_map(|access| {
            let unshareable = access.spans_nodes() && !disk.shareable;
            access
                .objection(self.block)
                .or(unshareable.then(|| "this volume is for one node at a time".into()))
        });
        let confirmed = objection.is_none().then_some(proto::Confirmed { volume_capabilities });
        Ok(Response::new(proto::ValidateResponse {
            confirmed,
            message: objection.unwrap_or_default(),
        }))
    }

    async fn controller_expand_volume(
        &self,
        request: Request<proto::GrowRequest>,
    ) -> Answer<proto::GrowResponse> {
        let (asked, disks) = (request.into_inner(), self.disks.clone());
        require(&[("volume_id", &asked.volume_id)])?;
        let size = size(asked.capacity_range)?;
        size.least.ok_or_else(|| Status::invalid_argument("capacity_range is required"))?;
        // A raw device too: its node may have to rescan it.
        let (key, node_expansion_required) =
            (format!("the size of volume {}", asked.volume_id), self.block);
        let grow = async move {
            let capacity_bytes = bytes(disks.grow(&asked.volume_id, size).await?);
            Ok(proto::GrowResponse { capacity_bytes, node_expansion_required })
        };
        self.calls.run("raising", key, grow).await
    }

    async fn controller_modify_volume(
        &self,
        request: Request<proto::ModifyRequest>,
    ) -> Answer<Empty> {
        let (asked, disks) = (request.into_inner(), self.only_for_disks()?);
        require(&[("volume_id", &asked.volume_id)])?;
        let key = format!("the attributes of volume {}", asked.volume_id);
        let modify = async move {
            disks.modify(&asked.volume_id, &asked.mutable_parameters).await.map(|()| Empty {})
        };
        self.calls.run("changing", key, modify).await
    }

    async fn create_snapshot(
        &self,
        request: Request<proto::CreateSnapshotRequest>,
    ) -> Answer<proto::SnapshotEntry> {
        let (asked, disks) = (request.into_inner(), self.only_for_disks()?);
        require(&[("name", &asked.name), ("source_volume_id", &asked.source_volume_id)])?;
        let key = format!("snapshot {}", asked.name);
        let take = async move {
            disks.snapshot(&asked.name, &asked.source_volume_id, &asked.parameters).await.map(entry)
        };
        self.calls.run("taking", key, take).await
    }

    async fn delete_snapshot(&self, request: Request<proto::DeleteRequest>) -> Answer<Empty> {
        let (id, disks) = (request.into_inner().id, self.only_for_disks()?);
        require(&[("snapshot_id", &id)])?;
        let key = format!("snapshot {id}");
        self.calls
            .run(
                "deleting",
                key,
                async move { disks.delete_snapshot(&id).await.map(|()| Empty {}) },
            )
            .await
    }

    /// A page's token is the last id before it, so that changes between pages skip no entry.
    async fn list_snapshots(
        &self,
        request: Request<proto::ListSnapshotsRequest>,
    ) -> Answer<proto::ListSnapshotsResponse> {
        let (asked, disks) = (request.into_inner(), self.only_for_disks()?);
        let after = match asked.starting_token.as_str() {
            "" => "",
            token => token
                .strip_prefix("after:")
                .ok_or_else(|| Status::aborted("this token is not ours"))?,
        };
        let id = Some(asked.snapshot_id.as_str()).filter(|id| !id.is_empty());
        let mut snapshots = disks.snapshots(id).await.map_err(status)?;
        let source = &asked.source_volume_id;
        snapshots.retain(|s| {
            *s.id > *after && (source.is_empty() || s.source.eq_ignore_ascii_case(source))
        });
        snapshots.sort_by(|a, b| a.id.cmp(&b.id));
        let mut next_token = String::new();
        if let Some(page) =
            usize::try_from(asked.max_entries).ok().filter(|&n| n > 0 && n < snapshots.len())
        {
            snapshots.truncate(page);
            next_token.extend(snapshots.last().map(|last| format!("after:{}", last.id)));
        }
        let entries = snapshots.into_iter().map(entry).collect();
        Ok(Response::new(proto::ListSnapshotsResponse { entries, next_token }))
    }
}
