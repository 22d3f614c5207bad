//! The node manager: the node controller for one machine's own Node, run on that machine.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use cloud_api::{
    Fence, Instance, Instances, Lookup, Node, ProviderFactory, Purpose, Setup, async_trait,
};
use futures::FutureExt;
use tokio_util::sync::CancellationToken;

use crate::cli::{Controller, NodeManagerFlags, node_name};
use crate::cloud_config::{self, Source};
use crate::controllers::{Context, Resync, node};
use crate::health::Health;
use crate::kubernetes::{Cache, Connector, Events};
use crate::metrics::Registry;
use crate::{logging, manager, serving};

/// Looks the instance up in this machine's metadata service.
struct Local {
    factory: Arc<dyn ProviderFactory>,
    setup: Setup,
}

#[async_trait]
impl Instances for Local {
    async fn look_up(
        &self,
        nodes: &[Arc<Node>],
        _: Purpose,
    ) -> Vec<cloud_api::Result<Lookup<Instance>>> {
        let mut answers = Vec::new();
        for node in nodes {
            answers.push(
                self.factory.local_instance(&self.setup, &node.name).await.map(Lookup::Found),
            );
        }
        answers
    }
}

pub(crate) async fn run(
    flags: &NodeManagerFlags,
    factory: Arc<dyn ProviderFactory>,
    shutdown: &CancellationToken,
) -> Result<()> {
    logging::start(&flags.log);
    flags.legacy.log();
    shutdown.run_until_cancelled(manage(flags, factory)).await.unwrap_or(Ok(()))
}

async fn manage(flags: &NodeManagerFlags, factory: Arc<dyn ProviderFactory>) -> Result<()> {
    let name = node_name(&flags.node_name)?;
    let metrics = Arc::new(Registry::new(&factory.reference().metrics)?);
    let health = Health::default();
    let connector = Connector::new(&flags.kube, metrics.clone()).await?;
    let mut setup = cloud_config::setup(&flags.cloud);
    setup.metrics = metrics.clone();
    let instances: Arc<dyn Instances> = if flags.use_instance_metadata {
        Arc::new(Local { factory, setup })
    } else {
        let source =
            Source::new(&flags.cloud, factory.name(), async || Ok(connector.clone())).await?;
        setup.config = source.read().await?;
        factory
            .connect(&setup)
            .await?
            .instances()
            .context("this provider does not support instance lookups")?
    };
    let _port = serving::start(&flags.serving, &connector, metrics.clone(), health.clone()).await?;

    health.set_starting(true);
    let nodes = Cache::start(connector.client(), Some(format!("metadata.name={name}"))).await;
    health.set_starting(false);
    let context = Context {
        client: connector.client(),
        events: Events::start(connector.client(), "cloud-node-manager"),
        nodes: Arc::new(nodes),
        metrics: metrics.clone(),
        health: health.clone(),
        resync: Resync { period: Duration::ZERO, repairs: false },
        fence: Fence::default(),
    };
    let options = node::Options {
        refresh_period: flags.node_status_update_frequency,
        beta_labels: flags.enable_deprecated_beta_topology_labels,
        wait_routes: flags.wait_routes,
    };
    let controller = node::run(context, instances, options).boxed();
    manager::supervise(vec![(Controller::Node, controller)], &metrics, &health).await
}
