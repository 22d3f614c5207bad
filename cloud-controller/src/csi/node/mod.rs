//! CSI's node service: checks each request, and finds the volume on this machine.

mod blank;
mod filesystem;
mod mounts;
mod publish;
mod stage;
mod tool;
mod usage;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cloud_api::{DiskHost, DriverInfo, Error, ErrorKind, Result, Secrets, Source, Volume};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use super::access::Access;
use super::calls::{Answer, Calls, capabilities, require, status};
use super::cluster::ClusterLink;
use super::proto::{self, Empty, NodeRpc, node_server};

/// How long a device may take to show up. The kubelet tries again after that.
const DEVICE_DEADLINE: Duration = Duration::from_secs(30);
const DEVICE_POLL: Duration = Duration::from_millis(500);

pub(super) struct Service {
    machine: Machine,
    block: bool,
    limit: Option<u32>,
    calls: Calls,
    readiness: OnceLock<AbortOnDropHandle<()>>,
}

#[derive(Clone)]
struct Machine {
    host: Arc<dyn DiskHost>,
    cluster: Option<Arc<ClusterLink>>,
}

impl Service {
    pub fn new(
        host: Arc<dyn DiskHost>,
        info: &DriverInfo,
        limit: Option<u32>,
        cluster: Option<Arc<ClusterLink>>,
        calls: Calls,
    ) -> Self {
        Self {
            machine: Machine { host, cluster },
            block: info.block,
            limit,
            calls,
            readiness: OnceLock::new(),
        }
    }
}

impl Machine {
    /// Waits for the volume to show up.
    async fn locate(&self, mut volume: Volume) -> Result<Source> {
        if let Some((cluster, name)) = self.cluster.as_ref().zip(self.host.secret_of(&volume))
            && volume.secrets.expose().is_empty()
        {
            // The driver has other ways to the key, and says so if they fail too.
            let secrets = cluster.secrets(&name).await;
            volume.secrets = secrets
                .inspect_err(|error| tracing::warn!("reading a key: {error}"))
                .unwrap_or_default();
        }
        let deadline = Instant::now() + DEVICE_DEADLINE;
        while Instant::now() < deadline {
            if let Some(source) = self.host.locate(&volume).await? {
                return Ok(source);
            }
            tokio::time::sleep(DEVICE_POLL).await;
        }
        Err(Error::new(ErrorKind::NotFound, "its device has not shown up on this machine"))
    }
}

/// A path from a request. It is absolute, so no tool can take it for an option.
fn path(name: &str, text: &str) -> Result<PathBuf, Status> {
    require(&[(name, text)])?;
    let path = Some(Path::new(text)).filter(|path| path.is_absolute());
    path.map(mounts::resolve)
        .ok_or_else(|| Status::invalid_argument(format!("{name} is not absolute")))
}

/// A path at which a volume is said to be.
fn volume_path(id: &str, text: &str) -> Result<PathBuf, Status> {
    require(&[("volume_id", id), ("volume_path", text)])?;
    path("volume_path", text).map_err(|_| Status::not_found(format!("no volume is at {text}")))
}

#[tonic::async_trait]
impl node_server::Node for Service {
    async fn node_get_capabilities(&self, _: Request<Empty>) -> Answer<proto::Capabilities> {
        use NodeRpc::*;
        capabilities(
            [StageUnstageVolume, GetVolumeStats, SingleNodeMultiWriter]
                .into_iter()
                .chain(self.block.then_some(ExpandVolume)),
        )
    }

    /// The kubelet asks this as it registers the driver.
    async fn node_get_info(&self, _: Request<Empty>) -> Answer<proto::NodeInfo> {
        let host = self.machine.host.describe().await.map_err(status)?;
        if let Some(cluster) = self.machine.cluster.clone() {
            let announce = async move { cluster.announce_readiness().await };
            self.readiness.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(announce)));
        }
        Ok(Response::new(proto::NodeInfo {
            node_id: host.node_id,
            max_volumes_per_node: self.limit.or(host.max_volumes).unwrap_or(0).into(),
            accessible_topology: self.block.then_some(proto::Topology { segments: host.place }),
        }))
    }

    async fn node_stage_volume(&self, request: Request<proto::StageRequest>) -> Answer<Empty> {
        let (asked, machine) = (request.into_inner(), self.machine.clone());
        require(&[("volume_id", &asked.volume_id)])?;
        let staging = path("staging_target_path", &asked.staging_target_path)?;
        let access = Access::supported(asked.volume_capability.as_ref(), self.block)?;
        let mut volume = Volume::new(&asked.volume_id);
        (volume.context, volume.attachment) = (asked.volume_context, asked.publish_context);
        volume.secrets = Secrets::new(asked.secrets);
        let stage = async move {
            if access.mount.is_some() {
                stage::stage(&machine.locate(volume).await?, &staging, &access).await?;
            }
            Ok(Empty {})
        };
        self.calls.run("staging", format!("the mount of {}", asked.volume_id), stage).await
    }

    async fn node_unstage_volume(&self, request: Request<proto::PathRequest>) -> Answer<Empty> {
        let asked = request.into_inner();
        require(&[("volume_id", &asked.volume_id)])?;
        let staging = path("staging_target_path", &asked.path)?;
        let unstage = async move { stage::unstage(&staging).await.map(|()| Empty {}) };
        self.calls.run("unstaging", format!("the mount of {}", asked.volume_id), unstage).await
    }

    async fn node_publish_volume(&self, request: Request<proto::PublishRequest>) -> Answer<Empty> {
        let (asked, machine) = (request.into_inner(), self.machine.clone());
        require(&[("volume_id", &asked.volume_id)])?;
        let target = path("target_path", &asked.target_path)?;
        let access = Access::supported(asked.volume_capability.as_ref(), self.block)?;
        let staging = path("staging_target_path", &asked.staging_target_path)?;
        let mut volume = Volume::new(asked.volume_id);
        (volume.context, volume.attachment) = (asked.volume_context, asked.publish_context);
        let key = target.display().to_string();
        let publish = async move {
            match access.mount {
                Some(_) => publish::folder(&staging, &target, &access, asked.readonly).await,
                None => {
                    publish::device(
                        &machine.locate(volume).await?,
                        &target,
                        &access,
                        asked.readonly,
                    )
                    .await
                }
            }
            .map(|()| Empty {})
        };
        self.calls.run("publishing", key, publish).await
    }

    async fn node_unpublish_volume(&self, request: Request<proto::PathRequest>) -> Answer<Empty> {
        let asked = request.into_inner();
        require(&[("volume_id", &asked.volume_id)])?;
        let target = path("target_path", &asked.path)?;
        let key = target.display().to_string();
        self.calls
            .run(
                "unpublishing",
                key,
                async move { publish::remove(&target).await.map(|()| Empty {}) },
            )
            .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<proto::PathRequest>,
    ) -> Answer<proto::Stats> {
        let asked = request.into_inner();
        let usage = usage::of(volume_path(&asked.volume_id, &asked.path)?).await.map_err(status)?;
        Ok(Response::new(proto::Stats { usage }))
    }

    async fn node_expand_volume(
        &self,
        request: Request<proto::NodeGrowRequest>,
    ) -> Answer<proto::GrowResponse> {
        let (asked, host) = (request.into_inner(), self.machine.host.clone());
        let path = volume_path(&asked.volume_id, &asked.volume_path)?;
        let required = asked.capacity_range.map_or(0, |range| range.required_bytes);
        let grow = async move {
            let capacity_bytes = usage::grow(&*host, &path, required).await?;
            Ok(proto::GrowResponse { capacity_bytes, node_expansion_required: false })
        };
        self.calls.run("growing", format!("the mount of {}", asked.volume_id), grow).await
    }
}

/// Words an I/O error with the path that it is about.
fn failed(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::transient(format!("{}: {error}", path.display()))
}

/// Does I/O that may block for long, as on a dead device or server, off the runtime's threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::transient(error.to_string()))?
}
