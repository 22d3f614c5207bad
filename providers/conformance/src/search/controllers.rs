//! The controllers of one process: the real one for Services, and small models of the others.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Batch, BoxStream, CloudProvider, Error, ErrorKind, LoadBalancers, Lookup, Mode, Node, Purpose,
    Report, Result, RouteRequest, Scope, Service, State, Tags, Uid, Want,
};
use cloud_controller_core::Delta;
use cloud_controller_core::confirmation::Confirmations;
use cloud_controller_core::drift::Resync;
use cloud_controller_core::metrics::Registry;
use cloud_controller_core::queue::wake_at;
use cloud_controller_core::services::{self, NodeState, Options, Watches};
use cloud_controller_core::ticker::Ticker;
use futures::{StreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::activity::{Activity, Unfinished};
use super::api::Api;
use super::judge::SharedJudge;

/// How long the modelled controllers wait before they retry a failure.
const RETRY: Duration = Duration::from_secs(10);

/// A controller that works on all Nodes at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum NodeJob {
    Routes,
    Liveness,
    Tag(Tags),
    Untag(Tags),
}

/// What the controllers of one process share.
#[derive(Clone)]
pub(super) struct Context {
    pub provider: Arc<dyn CloudProvider>,
    pub api: Arc<Api>,
    pub judge: SharedJudge,
    pub activity: Activity,
    pub resync: Resync,
    pub read_lag: Duration,
}

impl Context {
    /// Starts the service controller. `takes_over` models a change of leader. Without it, no
    /// earlier process has written within the read lag, as for a long-running controller.
    pub fn run_services(&self, tasks: &mut JoinSet<()>, takes_over: bool) {
        let mut present = self.api.services();
        let added = present.split_off(if takes_over { present.len() } else { 0 });
        let added = added.into_iter().map(|view| Delta { old: None, new: Some(view) });
        let services = stream::iter(added).chain(self.api.watch_services());
        let options = Options {
            metrics: Arc::new(Registry::new(&[]).unwrap()),
            health: Default::default(),
            resync: self.resync,
            fence: Default::default(),
            checks: None,
        };
        let inner = self.provider.load_balancers().unwrap();
        let watched = Arc::new(Watched { inner, context: self.clone() });
        let state = |node| Arc::new(NodeState::new(node));
        let nodes = self.api.watch_nodes();
        let nodes = nodes.map(move |it| Delta { old: it.old.map(state), new: it.new.map(state) });
        let watches = Watches {
            services: present,
            nodes: self.api.nodes().into_iter().map(NodeState::new).collect(),
            service_changes: services.boxed(),
            node_changes: nodes.boxed(),
            endpoint_changes: self.api.watch_endpoints().boxed(),
        };
        tasks.spawn(services::run(self.api.clone(), watched, options, watches));
    }

    /// Runs the `duty` controller now, after each Node change and after each failure. As in the
    /// real controllers, tags get no confirming pass.
    pub fn run_duty(&self, tasks: &mut JoinSet<()>, duty: NodeJob) {
        let (this, mut changes) = (self.clone(), self.api.watch_nodes().ready_chunks(64));
        let is_confirmed = matches!(duty, NodeJob::Routes | NodeJob::Liveness);
        let lag = if is_confirmed { self.read_lag } else { Duration::ZERO };
        let period = if self.resync.repairs { self.resync.period } else { Duration::ZERO };
        tasks.spawn(async move {
            let (mut confirmations, mut is_news) = (Confirmations::new(lag), true);
            let mut resync = Ticker::new(period, period);
            loop {
                let running = this.activity.begin();
                let changed = this.perform(&duty).await;
                drop(running);
                let failure = changed.as_ref().err().map(ToString::to_string);
                this.activity.ended(format!("{duty:?}"), failure.map(Unfinished::Failed));
                if is_news || changed != Ok(false) {
                    confirmations.restart(());
                }
                is_news = tokio::select! {
                    biased;
                    Some(_) = changes.next() => true,
                    () = sleep(RETRY), if changed.is_err() => true,
                    () = wake_at(confirmations.next_due()) => confirmations.take_due().is_empty(),
                    () = resync.tick() => false,
                };
            }
        });
    }

    /// Runs one pass of the controller, and returns whether it changed anything.
    async fn perform(&self, duty: &NodeJob) -> Result<bool> {
        let (nodes, tagger) = (self.api.nodes(), self.provider.instance_tags().unwrap());
        match duty {
            NodeJob::Routes => self.route(nodes).await,
            NodeJob::Liveness => self.look_up(&nodes).await,
            NodeJob::Tag(tags) => {
                for answer in tagger.add(&nodes, tags, Mode::Apply).await {
                    if answer? == Lookup::Gone {
                        return Err(Error::transient("an instance is not listed yet"));
                    }
                }
                Ok(false)
            }
            NodeJob::Untag(tags) => {
                let answers = tagger.remove(&nodes, tags, Mode::Apply).await;
                answers.into_iter().try_for_each(|answer| answer.map(drop)).map(|()| false)
            }
        }
    }

    async fn route(&self, nodes: Vec<Arc<Node>>) -> Result<bool> {
        let request = RouteRequest::new(nodes, vec!["10.244.0.0/16".parse().unwrap()]);
        let report = self.provider.routes().unwrap().sync(&request).await?;
        let results = report.nodes.into_values().chain(report.errors.into_iter().map(Err));
        results.collect::<Result<()>>().map(|()| !report.changes.is_empty())
    }

    async fn look_up(&self, nodes: &[Arc<Node>]) -> Result<bool> {
        let (began, instances) = (Instant::now(), self.provider.instances().unwrap());
        let answers = instances.look_up(nodes, Purpose::Liveness).await;
        for (node, answer) in nodes.iter().zip(&answers) {
            if *answer == Ok(Lookup::Gone) {
                self.judge.lock().reported_gone(&node.name, began);
            }
        }
        answers.into_iter().try_for_each(|answer| answer.map(drop)).map(|()| false)
    }
}

/// Wraps the provider's load balancers, and passes each report to the judge.
struct Watched {
    inner: Arc<dyn LoadBalancers>,
    context: Context,
}

impl LoadBalancers for Watched {
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        if batch.mode != Mode::Apply {
            return self.inner.sync(batch);
        }
        let Context { activity, judge, .. } = &self.context;
        let (running, began) = (activity.begin(), Instant::now());
        let (scope, cluster) = (batch.scope, batch.cluster.now());
        let note = move |(uid, report): &(Uid, Report)| {
            let (_running, service) = (&running, &cluster.services[uid]);
            activity.ended(format!("the members of {service}"), unfinished(service, report));
            if scope == Scope::Everything {
                let is_pending = matches!(report.state, Ok(State::Pending(_)));
                let unfinished = unfinished(service, report);
                activity.ended(
                    service.to_string(),
                    unfinished.filter(|why| is_pending || *why != Unfinished::Pending),
                );
                if let Ok(State::Ready(_)) = report.state {
                    judge.lock().reported_ready(service, began);
                }
            }
        };
        self.inner.sync(batch).inspect(note).boxed()
    }

    fn read_lag(&self) -> Duration {
        self.inner.read_lag()
    }

    fn node_labels(&self, service: &Service) -> Option<Vec<String>> {
        self.inner.node_labels(service)
    }

    fn membership(&self, service: &Service) -> cloud_api::Membership {
        self.inner.membership(service)
    }
}

fn unfinished(service: &Service, report: &Report) -> Option<Unfinished> {
    let is_invalid = service.want == Want::Present && service.allowed_sources().is_err();
    match &report.state {
        Err(error) if !(is_invalid && error.kind() == ErrorKind::Invalid) => {
            Some(Unfinished::Failed(error.to_string()))
        }
        Ok(State::Pending(_)) => Some(Unfinished::Pending),
        _ => report.members_due.map(|_| Unfinished::Pending),
    }
}
