//! The CSI gRPC server, shared by the storage drivers of all providers.

mod access;
mod calls;
mod cluster;
mod controller;
mod identity;
mod node;
mod plugin;
mod port;
mod registration;
mod replies;

#[allow(clippy::all, reason = "generated")]
mod proto {
    tonic::include_proto!("csi.v1");
}

use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use cloud_api::{DriverOptions, Node, Parameters, ProviderFactory, Setup, StorageDriver, Values};
use futures::future::OptionFuture;
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;

use self::calls::Calls;
use self::cluster::ClusterLink;
use self::plugin::PluginSpec;
use self::proto::controller_server::ControllerServer;
use self::proto::identity_server::IdentityServer;
use self::proto::node_server::NodeServer;
use crate::cli::{self, CsiFlags, CsiMode, given};
use crate::cloud_config::{self, Source};
use crate::kubernetes::Connector;
use crate::logging;
use crate::metrics::{REQUEST_TIME, REQUESTS, Registry};

pub(crate) async fn run(
    flags: &CsiFlags,
    factory: Arc<dyn ProviderFactory>,
    shutdown: &CancellationToken,
) -> Result<()> {
    logging::start(&flags.log);
    for (name, reason) in &flags.go.ignored {
        tracing::info!("--{name} is ignored: {reason}");
    }
    let driver = choose(&*factory, &flags.driver)?;
    let info = driver.info();
    let own = info.metrics.iter().chain(info.call_metrics.iter().flatten());
    let metrics = Arc::new(Registry::of(own.chain(&[REQUESTS, REQUEST_TIME]))?);
    let calls = Calls::new(metrics.clone(), info.call_metrics);
    let server =
        Server { flags, plugin: PluginSpec::new(&info, flags), driver, metrics, calls: &calls };
    let result = shutdown.run_until_cancelled(server.serve()).await;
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

struct Server<'a> {
    flags: &'a CsiFlags,
    driver: Arc<dyn StorageDriver>,
    plugin: PluginSpec,
    metrics: Arc<Registry>,
    calls: &'a Calls,
}

impl Server<'_> {
    async fn serve(&self) -> Result<()> {
        let flags = self.flags;
        let name = &self.plugin.name;
        let socket =
            flags.endpoint.strip_prefix("unix://").or(flags.endpoint.strip_prefix("unix:"));
        let socket = socket
            .with_context(|| format!("--endpoint: {:?} is not unix:///PATH", flags.endpoint))?;
        let options = self.options()?;
        // A driver works without a cluster, so it never falls back to the user's own kubeconfig.
        let mut cluster = None;
        if given(&flags.kube.kubeconfig).is_some() || kube::Config::incluster().is_ok() {
            let client = self.connect().await?.client();
            let node = options.node.name.clone();
            cluster = Some(Arc::new(ClusterLink::new(client, name.clone(), node)));
        }
        if flags.mode == CsiMode::PreStop {
            return cluster.context("--mode=pre-stop needs a cluster")?.await_detachment().await;
        }

        let setup = self.setup(cluster.as_deref()).await?;
        let controller = self.controller(&setup, &options, cluster.clone()).await?;
        let node = self.node(&setup, options, cluster).await?;
        let port =
            OptionFuture::from(given(&flags.http_endpoint).map(port::open)).await.transpose()?;
        let listener =
            listen(Path::new(socket)).with_context(|| format!("cannot listen on {socket}"))?;
        tracing::info!("serving {name} on {socket}");
        let csi = tonic::transport::Server::builder()
            .add_service(IdentityServer::new(identity::Service(self.plugin.clone())))
            .add_optional_service(controller.map(ControllerServer::new))
            .add_optional_service(node.map(NodeServer::new))
            .serve_with_incoming(UnixListenerStream::new(listener));
        let port = port.map(|listener| port::serve(listener, self.metrics.clone()));
        let registration = given(&flags.kubelet_registration_path)
            .map(|path| registration::serve(&flags.plugin_registration_path, name, path));
        tokio::select! {
            ended = csi => ended.context("the CSI server failed"),
            Some(ended) = OptionFuture::from(registration) => ended,
            Some(()) = OptionFuture::from(port) => Ok(()),
        }
    }

    async fn connect(&self) -> Result<Connector> {
        Connector::new(&self.flags.kube, self.metrics.clone()).await
    }

    fn options(&self) -> Result<DriverOptions> {
        let flags = self.flags;
        let mut options = DriverOptions::default();
        options.cluster_id = given(&flags.k8s_tag_cluster_id).map(Into::into);
        options.extra_tags = cli::tags("--extra-tags", &flags.extra_tags)?;
        options.node_id = given(&flags.node_id).map(Into::into);
        options.reserved_attachments = flags.reserved_volume_attachments.try_into().ok();
        options.root = flags.device_root.clone();
        options.node = Node::new(cli::node_name(&flags.node_name)?);
        options.name = given(&flags.driver_name).map(Into::into);
        let mut given = Values::new();
        for option in &flags.driver_option {
            let pair = option.split_once('=');
            let (name, value) =
                pair.with_context(|| format!("--driver-option: {option:?} is not name=value"))?;
            given.insert(name.into(), value.into());
        }
        options.options =
            Parameters::strict(&given, &self.driver.info().options).context("--driver-option")?;
        Ok(options)
    }

    async fn setup(&self, cluster: Option<&ClusterLink>) -> Result<Setup> {
        let cloud = &self.flags.cloud;
        let mut setup = cloud_config::setup(cloud);
        setup.metrics = self.metrics.clone();
        setup.config = match &self.flags.go.config {
            Some(places) => cloud_config::search(places, cluster.map(ClusterLink::client)).await?,
            None => {
                let provider = given(&cloud.cloud_provider).unwrap_or_default();
                Source::new(cloud, provider, async || self.connect().await).await?.read().await?
            }
        };
        Ok(setup)
    }

    async fn controller(
        &self,
        setup: &Setup,
        options: &DriverOptions,
        cluster: Option<Arc<ClusterLink>>,
    ) -> Result<Option<controller::Service>> {
        if self.flags.mode == CsiMode::Node {
            return Ok(None);
        }
        match self.driver.disks(setup, options).await {
            Ok(disks) => {
                let plugin = self.plugin.clone();
                let calls = self.calls.clone();
                Ok(Some(controller::Service { disks, plugin, cluster, calls }))
            }
            Err(error) if self.flags.go.controller_is_optional => {
                tracing::info!("serving the node's calls only: {error}");
                Ok(None)
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn node(
        &self,
        setup: &Setup,
        mut options: DriverOptions,
        cluster: Option<Arc<ClusterLink>>,
    ) -> Result<Option<node::Service>> {
        if self.flags.mode == CsiMode::Controller {
            return Ok(None);
        }
        // Only disks have a topology, and a file driver's RBAC may forbid reading Nodes.
        let reader = cluster.as_ref().filter(|_| self.plugin.block);
        if let Some(cluster) = reader {
            options.node = cluster.own_node().await.unwrap_or(options.node);
        }
        let host = self.driver.host(setup, &options).await?;
        if reader.is_some() && options.node.provider_id.is_none() {
            // The Node is read only once. If the host needs its providerID, fail now and restart.
            host.describe().await?;
        }
        let plugin = self.plugin.clone();
        let calls = self.calls.clone();
        Ok(Some(node::Service::new(host, plugin, self.flags, cluster, calls)))
    }
}

/// Replaces the socket that an earlier run left behind, but no other kind of file.
fn listen(path: &Path) -> std::io::Result<UnixListener> {
    if path.symlink_metadata().is_ok_and(|old| old.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}
