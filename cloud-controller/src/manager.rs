//! The cloud controller manager: connects, wins the election and keeps the controllers running.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use cloud_api::{CloudProvider, Fence, Metrics, ProviderFactory, Setup};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cli::{Controller, DriftPolicy, ManagerFlags};
use crate::cloud_config::{self, Source};
use crate::controllers::{Context, Resync, ipam, lifecycle, node, routes, service, tagging};
use crate::election::{self, Elector, Term};
use crate::health::Health;
use crate::kubernetes::{Cache, Connector, Events, watch_services};
use crate::metrics::{self, Registry};
use crate::{logging, serving};

/// How long the other controllers keep running after one has died. A liveness probe notices in that
/// time; without a probe, exiting is what gets the process restarted.
const EXIT_DELAY: Duration = Duration::from_secs(30);

/// The options of the enabled controllers. Building them validates the flags.
pub(crate) struct Options {
    pub routes: Option<routes::Options>,
    pub tagging: Option<tagging::Options>,
    pools: Option<Vec<ipam::Pool>>,
}

impl Options {
    pub fn new(flags: &ManagerFlags, factory: &dyn ProviderFactory) -> Result<Self> {
        let mut options = Self { routes: None, tagging: None, pools: None };
        if flags.wants(Controller::Route) && flags.configure_cloud_routes {
            options.routes = Some(routes::Options {
                cluster_cidrs: flags.cluster_cidrs("unless --configure-cloud-routes=false")?,
                retry_period: flags.nodes.route_reconciliation_period,
                read_lag: flags.cloud.cloud_read_lag,
            });
        }
        if flags.wants(Controller::Tagging) {
            let rate = (flags.tagging.rate_limit, flags.tagging.burst_limit);
            let tags = flags.tagging.tags()?;
            let provider = factory.name();
            options.tagging = Some(tagging::Options { tags, provider, rate });
        }
        let ranges = &flags.pod_ranges;
        if flags.wants(Controller::Ipam)
            && ranges.allocate_node_cidrs
            && factory.allocates_pod_ranges()
        {
            ensure!(
                ranges.cidr_allocator_type == "RangeAllocator",
                "--cidr-allocator-type={} is not supported: only RangeAllocator is",
                ranges.cidr_allocator_type
            );
            let cidrs = flags.cluster_cidrs("with --allocate-node-cidrs")?;
            let services = ranges.service_ranges()?;
            let pool =
                |&cidr| Ok(ipam::Pool::new(cidr, ranges.mask_size(cidr, cidrs.len())?, &services));
            options.pools = Some(cidrs.iter().map(pool).collect::<Result<_>>()?);
        }
        Ok(options)
    }
}

struct Manager<'a> {
    flags: &'a ManagerFlags,
    options: Options,
    factory: Arc<dyn ProviderFactory>,
    source: Source,
    connector: Connector,
    metrics: Arc<Registry>,
    health: Health,
}

pub(crate) async fn run(
    flags: &ManagerFlags,
    factory: Arc<dyn ProviderFactory>,
    shutdown: &CancellationToken,
) -> Result<()> {
    logging::start(&flags.log);
    flags.legacy.log();
    if flags.dry_run {
        let follow = crate::tools::plan::follow(flags, &*factory);
        return shutdown.run_until_cancelled(follow).await.unwrap_or(Ok(()));
    }
    let term = flags.election.leader_elect.then(Term::default);
    let Some(started) = shutdown.run_until_cancelled(start(flags, factory, term.as_ref())).await
    else {
        return Ok(());
    };
    let (manager, setup, provider, _port) = started?;
    let lead = manager.lead(setup, provider);
    let Some(term) = term else {
        return shutdown.run_until_cancelled(lead).await.unwrap_or(Ok(()));
    };

    let is_leader =
        |value| manager.metrics.record(&metrics::LEADER, &[&flags.election.lease_name], value);
    let mut elector = Elector::new(&flags.election, manager.connector.client(), term);
    is_leader(0.0);
    let campaign = async {
        elector.acquire().await;
        is_leader(1.0);
        tokio::select! {
            lost = elector.hold() => Err(lost),
            ended = lead => ended,
        }
    };
    let result = shutdown.run_until_cancelled(campaign).await.unwrap_or(Ok(()));
    elector.release().await;
    result
}

/// Does everything that can fail on bad input before the election, starting with the config.
async fn start<'a>(
    flags: &'a ManagerFlags,
    factory: Arc<dyn ProviderFactory>,
    term: Option<&Term>,
) -> Result<(Manager<'a>, Setup, Arc<dyn CloudProvider>, serving::Port)> {
    let options = Options::new(flags, &*factory)?;
    if term.is_some() {
        election::check(&flags.election)?;
    }
    let metrics = Arc::new(Registry::new(&factory.reference().metrics)?);
    let health = Health::default();
    let connect = async || Connector::new(&flags.kube, metrics.clone()).await;
    let source = Source::new(&flags.cloud, factory.name(), connect).await?;
    let mut setup = cloud_config::setup(&flags.cloud);
    setup.config = source.read().await?;
    setup.metrics = metrics.clone();
    setup.fence = term.map(Term::fence).unwrap_or_default();
    let provider = factory.connect(&setup).await?;
    let connector = connect().await?;
    let port = serving::start(&flags.serving, &connector, metrics.clone(), health.clone()).await?;
    tracing::info!(
        "cloud-controller {} is connected to {}",
        env!("CARGO_PKG_VERSION"),
        factory.name()
    );
    Ok((
        Manager { flags, options, factory, source, connector, metrics, health },
        setup,
        provider,
        port,
    ))
}

impl Manager<'_> {
    /// Runs the controllers, and starts them again whenever the cloud config is reloaded.
    async fn lead(&self, mut setup: Setup, mut provider: Arc<dyn CloudProvider>) -> Result<()> {
        let fence = setup.fence.clone();
        let connector = self.connector.fenced(fence.clone());
        loop {
            let reloads = self.flags.cloud.enable_dynamic_reloading;
            provider = tokio::select! {
                ended = self.control(&connector, &*provider, &fence) => return ended,
                next = self.source.reconnect(&*self.factory, &mut setup), if reloads => next,
            };
            tracing::info!("the cloud config has changed: restarting the controllers");
        }
    }

    async fn control(
        &self,
        connector: &Connector,
        provider: &dyn CloudProvider,
        fence: &Fence,
    ) -> Result<()> {
        self.health.set_starting(true);
        let nodes = Arc::new(Cache::start(connector.client(), None).await);
        let mut running = Vec::new();
        for (controller, start) in self.controllers(connector, provider).await {
            let own = if self.flags.use_service_account_credentials {
                connector.as_account(controller.account()).await?
            } else {
                connector.clone()
            };
            let context = Context {
                client: own.client(),
                events: Events::start(own.client(), controller.event_source()),
                nodes: nodes.clone(),
                metrics: self.metrics.clone(),
                health: self.health.clone(),
                resync: Resync {
                    period: self.flags.resync_period,
                    repairs: self.flags.drift == DriftPolicy::Repair,
                },
                fence: fence.clone(),
            };
            running.push((controller, start(context)));
        }
        self.health.set_starting(false);
        supervise(running, &self.metrics, &self.health).await
    }

    /// The controllers that the flags turn on and the provider can serve.
    async fn controllers(
        &self,
        connector: &Connector,
        provider: &dyn CloudProvider,
    ) -> Vec<(Controller, Start)> {
        let flags = self.flags;
        let mut list = Vec::new();
        if let Some(balancers) =
            provider.load_balancers().filter(|_| flags.wants(Controller::Service))
        {
            let (services, waiting) =
                watch_services(connector.client(), balancers.other_controller()).await;
            let options = service::Options {
                services: Arc::new(services),
                waiting,
                balancers,
                checks: provider.backend_health(),
                drains_cordoned: flags.drain_cordoned_nodes,
                client: connector.client(),
            };
            list.push((Controller::Service, boxed(|c| service::run(c, options))));
        }
        if let Some(instances) = provider.instances().filter(|_| flags.wants(Controller::Node)) {
            let refresh_period = flags.nodes.node_status_update_frequency;
            let options = node::Options { refresh_period, beta_labels: true, wait_routes: false };
            list.push((Controller::Node, boxed(move |c| node::run(c, instances, options))));
        }
        if let Some(instances) = provider.instances().filter(|_| flags.wants(Controller::Lifecycle))
        {
            let period = flags.nodes.node_monitor_period;
            let grace_period = flags.nodes.node_deletion_grace_period;
            let options = lifecycle::Options { period, grace_period };
            list.push((
                Controller::Lifecycle,
                boxed(move |c| lifecycle::run(c, instances, options)),
            ));
        }
        if let Some((tables, options)) = provider.routes().zip(self.options.routes.clone()) {
            list.push((Controller::Route, boxed(|c| routes::run(c, tables, options))));
        }
        if let Some((tagger, options)) = provider.instance_tags().zip(self.options.tagging.clone())
        {
            list.push((Controller::Tagging, boxed(|c| tagging::run(c, tagger, options))));
        }
        if let Some(pools) = self.options.pools.clone() {
            list.push((Controller::Ipam, boxed(|c| ipam::run(c, pools))));
        }
        list
    }
}

type Start = Box<dyn FnOnce(Context) -> BoxFuture<'static, ()> + Send>;

fn boxed<F: Future<Output = ()> + Send + 'static>(
    run: impl FnOnce(Context) -> F + Send + 'static,
) -> Start {
    Box::new(|context| run(context).boxed())
}

/// Runs each controller in a task of its own, until this future is dropped or one of them dies.
pub(crate) async fn supervise(
    controllers: Vec<(Controller, BoxFuture<'static, ()>)>,
    metrics: &Registry,
    health: &Health,
) -> Result<()> {
    let is_running =
        |name, value| metrics.record(&metrics::RUNNING, &["cloud-controller-manager", name], value);
    let mut tasks = FuturesUnordered::new();
    for (controller, run) in controllers {
        tracing::info!("starting {}", controller.name());
        is_running(controller.name(), 1.0);
        tasks.push(AbortOnDropHandle::new(tokio::spawn(run)).map(move |_| controller.name()));
    }
    let Some(name) = tasks.next().await else {
        tracing::warn!("no controller is turned on");
        return std::future::pending().await;
    };
    tracing::error!("{name} has died; exiting in {EXIT_DELAY:?}");
    is_running(name, 0.0);
    health.died(name);
    tokio::time::sleep(EXIT_DELAY).await;
    bail!("{name} has died")
}
