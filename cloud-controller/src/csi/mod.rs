//! The Container Storage Interface, served once for any provider's storage driver.

mod access;
mod calls;
mod cluster;
mod controller;
mod identity;
mod node;

#[allow(clippy::all, reason = "generated")]
mod proto {
    tonic::include_proto!("csi.v1");
}

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use cloud_api::{DriverOptions, Node, ProviderFactory, StorageDriver};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;

use self::calls::Calls;
use self::cluster::ClusterLink;
use self::proto::controller_server::ControllerServer;
use self::proto::identity_server::IdentityServer;
use self::proto::node_server::NodeServer;
use crate::cli::{self, CsiFlags, CsiMode, given};
use crate::cloud_config::{self, Source};
use crate::kubernetes::Connector;
use crate::logging;
use crate::metrics::Registry;

pub(crate) async fn run(
    flags: &CsiFlags,
    factory: Arc<dyn ProviderFactory>,
    shutdown: &CancellationToken,
) -> Result<()> {
    logging::start(&flags.log);
    let calls = Calls::default();
    let result = shutdown.run_until_cancelled(serve(flags, &*factory, &calls)).await;
    calls.finish().await;
    result.unwrap_or(Ok(()))
}

fn choose(factory: &dyn ProviderFactory, kind: &str) -> Result<Arc<dyn StorageDriver>> {
    let drivers = factory.storage_drivers();
    drivers.iter().find(|driver| driver.info().kind == kind).cloned().with_context(|| {
        let known: Vec<_> = drivers.iter().map(|driver| driver.info().kind).collect();
        format!("--driver: {kind:?} is not known; {} has: {}", factory.name(), known.join(", "))
    })
}

async fn serve(flags: &CsiFlags, factory: &dyn ProviderFactory, calls: &Calls) -> Result<()> {
    let driver = choose(factory, &flags.driver)?;
    let info = driver.info();
    let socket = flags.endpoint.strip_prefix("unix://").or(flags.endpoint.strip_prefix("unix:"));
    let socket =
        socket.with_context(|| format!("--endpoint: {:?} is not unix:///PATH", flags.endpoint))?;
    let node_name = cli::node_name(&flags.node_name)?;

    let connect = async || Connector::new(&flags.kube, Arc::new(Registry::new(&[])?)).await;
    // A driver works without a cluster, so it never falls back on somebody's own kubeconfig.
    let has_cluster = given(&flags.kube.kubeconfig).is_some() || kube::Config::incluster().is_ok();
    let cluster = match has_cluster {
        true => Some(Arc::new(ClusterLink::new(
            connect().await?.client(),
            info.name,
            node_name.clone(),
        ))),
        false => None,
    };
    if flags.mode == CsiMode::PreStop {
        return cluster.context("--mode=pre-stop needs a cluster")?.await_detachment().await;
    }

    let mut setup = cloud_config::setup(&flags.cloud);
    setup.config = Source::new(&flags.cloud, factory.name(), connect).await?.read().await?;
    let mut options = DriverOptions::default();
    options.cluster_id = given(&flags.k8s_tag_cluster_id).map(Into::into);
    options.extra_tags = cli::tags("--extra-tags", &flags.extra_tags)?;
    options.node_id = given(&flags.node_id).map(Into::into);
    options.reserved_attachments = flags.reserved_volume_attachments.try_into().ok();
    options.root = flags.device_root.clone();
    options.node = Node::new(node_name);

    let (mut controller, mut node) = (None, None);
    if flags.mode != CsiMode::Node {
        let disks = driver.disks(&setup, &options).await?;
        let service = controller::Service::new(disks, &info, cluster.clone(), calls.clone());
        controller = Some(ControllerServer::new(service));
    }
    if flags.mode != CsiMode::Controller {
        if let Some(cluster) = &cluster {
            options.node = cluster.own_node().await.unwrap_or(options.node);
        }
        let host = driver.host(&setup, &options).await?;
        if cluster.is_some() && options.node.provider_id.is_none() {
            // The Node is read once, so only a restart helps a host that has to wait for it.
            host.describe().await?;
        }
        let limit = flags.volume_attach_limit.try_into().ok();
        node =
            Some(NodeServer::new(node::Service::new(host, &info, limit, cluster, calls.clone())));
    }

    let listener =
        listen(Path::new(socket)).with_context(|| format!("cannot listen on {socket}"))?;
    tracing::info!("serving {} on {socket}", info.name);
    tonic::transport::Server::builder()
        .add_service(IdentityServer::new(identity::Service(info)))
        .add_optional_service(controller)
        .add_optional_service(node)
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await
        .context("the CSI server failed")
}

/// Replaces the socket that an earlier run left behind, but no other kind of file.
fn listen(path: &Path) -> std::io::Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|old| old.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}
