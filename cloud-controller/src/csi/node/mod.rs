//! CSI's node service: validates each request, and finds the volume on this machine.

mod blank;
mod filesystem;
mod machine;
mod mounts;
mod ownership;
mod publish;
mod stage;
mod tool;
mod usage;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use cloud_api::{DiskHost, Error, Result};
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Status};

use self::machine::Machine;
use super::access::Access;
use super::calls::{Answer, Calls, capabilities, require, status};
use super::cluster::ClusterLink;
use super::plugin::PluginSpec;
use super::proto::{self, Empty, node_server};
use crate::cli::CsiFlags;

/// The kubelet sets this context key, overriding any value from the Pod.
const INLINE: &str = "csi.storage.k8s.io/ephemeral";

pub(super) struct Service {
    machine: Machine,
    plugin: PluginSpec,
    limit: Option<u32>,
    removes_taint: bool,
    calls: Calls,
    readiness: OnceLock<AbortOnDropHandle<()>>,
}

impl Service {
    pub fn new(
        host: Arc<dyn DiskHost>,
        plugin: PluginSpec,
        flags: &CsiFlags,
        cluster: Option<Arc<ClusterLink>>,
        calls: Calls,
    ) -> Self {
        Self {
            machine: Machine { host, cluster },
            plugin,
            limit: flags.volume_attach_limit.try_into().ok(),
            removes_taint: flags.remove_not_ready_taint,
            calls,
            readiness: OnceLock::new(),
        }
    }
}

/// A path from a request. It must be absolute, so that no tool can mistake it for an option.
fn path(name: &str, text: &str) -> Result<PathBuf, Status> {
    require(&[(name, text)])?;
    let path = Some(Path::new(text)).filter(|path| path.is_absolute());
    path.map(mounts::resolve)
        .ok_or_else(|| Status::invalid_argument(format!("{name} is not absolute")))
}

/// The `volume_path` of a request. A relative one gives `NotFound`.
fn volume_path(id: &str, text: &str) -> Result<PathBuf, Status> {
    require(&[("volume_id", id), ("volume_path", text)])?;
    path("volume_path", text).map_err(|_| Status::not_found(format!("no volume is at {text}")))
}

#[tonic::async_trait]
impl node_server::Node for Service {
    async fn node_get_capabilities(&self, _: Request<Empty>) -> Answer<proto::Capabilities> {
        capabilities(self.plugin.node.iter().copied())
    }

    /// The kubelet asks this as it registers the driver.
    async fn node_get_info(&self, _: Request<Empty>) -> Answer<proto::NodeInfo> {
        let host = self.machine.host.describe().await.map_err(status)?;
        if let Some(cluster) = self.machine.cluster.clone().filter(|_| self.removes_taint) {
            let announce = async move { cluster.remove_not_ready_taint().await };
            self.readiness.get_or_init(|| AbortOnDropHandle::new(tokio::spawn(announce)));
        }
        Ok(Response::new(proto::NodeInfo {
            node_id: host.node_id,
            max_volumes_per_node: self.limit.or(host.max_volumes).unwrap_or(0).into(),
            accessible_topology: self
                .plugin
                .block
                .then_some(proto::Topology { segments: host.place }),
        }))
    }

    async fn node_stage_volume(&self, request: Request<proto::StageRequest>) -> Answer<Empty> {
        let asked = request.into_inner();
        let machine = self.machine.clone();
        require(&[("volume_id", &asked.volume_id)])?;
        let staging = path("staging_target_path", &asked.staging_target_path)?;
        let access = Access::supported(asked.volume_capability.as_ref(), self.plugin.block)?;
        let mut volume = access.volume(&asked.volume_id, asked.volume_context, asked.secrets)?;
        volume.attachment = asked.publish_context;
        let stage = async move {
            if access.mount.is_some() && !machine.host.needs_pod(&volume) {
                machine.mount(&volume, &staging, &access).await?;
            }
            Ok(Empty {})
        };
        self.calls
            .run("node_stage_volume", format!("the mount of {}", asked.volume_id), stage)
            .await
    }

    async fn node_unstage_volume(&self, request: Request<proto::PathRequest>) -> Answer<Empty> {
        let asked = request.into_inner();
        require(&[("volume_id", &asked.volume_id)])?;
        let staging = path("staging_target_path", &asked.path)?;
        let unstage = async move { stage::unstage(&staging).await.map(|()| Empty {}) };
        self.calls
            .run("node_unstage_volume", format!("the mount of {}", asked.volume_id), unstage)
            .await
    }

    async fn node_publish_volume(&self, request: Request<proto::PublishRequest>) -> Answer<Empty> {
        let asked = request.into_inner();
        let machine = self.machine.clone();
        require(&[("volume_id", &asked.volume_id)])?;
        let target = path("target_path", &asked.target_path)?;
        let access = Access::supported(asked.volume_capability.as_ref(), self.plugin.block)?;
        let mut volume = access.volume(&asked.volume_id, asked.volume_context, asked.secrets)?;
        volume.attachment = asked.publish_context;
        volume.inline = volume.context.get(INLINE).is_some_and(|value| value == "true");
        if volume.inline && !self.plugin.inline_volumes {
            return Err(Status::invalid_argument("this driver has no inline volumes"));
        }
        let mut staging = None;
        if !volume.inline && !machine.host.needs_pod(&volume) {
            staging = Some(path("staging_target_path", &asked.staging_target_path)?);
        }
        let key = target.display().to_string();
        let publish = async move {
            let read_only = asked.readonly;
            match (staging, &access.mount) {
                (None, _) => publish::unstaged(&machine, &volume, &target, access, read_only).await,
                (Some(staging), Some(_)) => {
                    publish::folder(&staging, &target, &access, read_only).await
                }
                (Some(_), None) => {
                    let source = machine.locate(&volume).await?;
                    publish::device(&source, &target, &access, read_only).await
                }
            }
            .map(|()| Empty {})
        };
        self.calls.run("node_publish_volume", key, publish).await
    }

    async fn node_unpublish_volume(&self, request: Request<proto::PathRequest>) -> Answer<Empty> {
        let asked = request.into_inner();
        require(&[("volume_id", &asked.volume_id)])?;
        let target = path("target_path", &asked.path)?;
        let key = target.display().to_string();
        self.calls
            .run("node_unpublish_volume", key, async move {
                publish::remove(&target).await.map(|()| Empty {})
            })
            .await
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<proto::PathRequest>,
    ) -> Answer<proto::Stats> {
        let asked = request.into_inner();
        let path = volume_path(&asked.volume_id, &asked.path)?;
        usage::stats(path).await.map(Response::new).map_err(status)
    }

    async fn node_expand_volume(
        &self,
        request: Request<proto::NodeGrowRequest>,
    ) -> Answer<proto::GrowResponse> {
        let asked = request.into_inner();
        let host = self.machine.host.clone();
        let path = volume_path(&asked.volume_id, &asked.volume_path)?;
        let required = asked.capacity_range.map_or(0, |range| range.required_bytes);
        let grow = async move {
            let capacity_bytes = usage::grow(&*host, &path, required).await?;
            Ok(proto::GrowResponse { capacity_bytes, node_expansion_required: false })
        };
        self.calls
            .run("node_expand_volume", format!("the mount of {}", asked.volume_id), grow)
            .await
    }
}

/// Adds the path to an I/O error.
fn failed(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::transient(format!("{}: {error}", path.display()))
}

/// Runs I/O that may hang, as on a dead device or server, outside the runtime's threads.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::transient(error.to_string()))?
}
