//! Connects the service controller to the API server.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{BackendHealth, HealthCheck, LoadBalancers, OtherController, Result, Service, Uid};
use cloud_controller_core::services::{
    self, ClusterApi, Condition, Endpoints, EventType, NodeState, Watches, Write,
};
use futures::StreamExt;
use kube::Client;
use parking_lot::Mutex;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Context;
use crate::failures::Failures;
use crate::kubernetes::{
    Cache, Delta, EndpointCache, Events, NodeView, NodeWriter, ServiceView, ServiceWriter, Subject,
    with_holds, with_namespace_labels,
};

/// How long the API server keeps an event by default.
const EVENT_TTL: Duration = Duration::from_secs(3600);

pub(crate) struct Options {
    pub services: Arc<Cache<ServiceView>>,
    /// The Services that wait for the other controller.
    pub waiting: UnboundedReceiver<Service>,
    pub balancers: Arc<dyn LoadBalancers>,
    pub checks: Option<Arc<dyn BackendHealth>>,
    pub drains_cordoned: bool,
    /// The process's own client. Go's `service-controller` account may neither read EndpointSlices
    /// nor write to Nodes.
    pub client: Client,
}

struct Api {
    services: ServiceWriter,
    node_writer: NodeWriter,
    events: Events,
    nodes: Arc<Cache<NodeView>>,
    endpoints: EndpointCache,
    gate_failures: Mutex<Failures<Uid>>,
}

pub(crate) async fn run(context: Context, options: Options) {
    let Context { client, events, nodes, metrics, health, resync, fence } = context;
    let (endpoints, endpoint_changes) = EndpointCache::start(
        options.client.clone(),
        options.services.clone(),
        Some(options.balancers.clone()),
    )
    .await;
    let other = options.balancers.other_controller();
    let (services, changes) = options.services.list_and_subscribe();
    let changes = UnboundedReceiverStream::new(changes).boxed();
    let (services, changes) =
        with_namespace_labels(options.client.clone(), &*options.balancers, services, changes).await;
    let (services, service_changes) =
        with_holds(options.client.clone(), other, services, changes).await;
    let (present, node_changes) = nodes.list_and_subscribe();
    let drains_cordoned = options.drains_cordoned;
    let state = move |view: Arc<NodeView>| Arc::new(view.state(drains_cordoned));
    let node_changes = UnboundedReceiverStream::new(node_changes)
        .map(move |delta| Delta { old: delta.old.map(state), new: delta.new.map(state) });
    let watches = Watches {
        services,
        nodes: present.into_iter().map(|view| view.state(drains_cordoned)).collect(),
        service_changes,
        node_changes: node_changes.boxed(),
        endpoint_changes: UnboundedReceiverStream::new(endpoint_changes).boxed(),
    };
    let api = Arc::new(Api {
        services: ServiceWriter::new(client, other),
        node_writer: NodeWriter::new(options.client),
        events,
        nodes,
        endpoints,
        gate_failures: Mutex::default(),
    });
    let core = services::Options { metrics, health, resync, fence, checks: options.checks };
    tokio::join!(
        services::run(api.clone(), options.balancers, core, watches),
        api.tell_waiting(other, options.waiting),
    );
}

impl Api {
    /// Tells each Service which controller it waits for, at most once in each [`EVENT_TTL`]. No cache
    /// holds these Services and reports their deletion, so they are forgotten by age.
    async fn tell_waiting(
        &self,
        other: Option<OtherController>,
        mut waiting: UnboundedReceiver<Service>,
    ) {
        let Some(OtherController { name, switch, .. }) = other else { return };
        let mut told = HashMap::<Uid, Instant>::new();
        while let Some(service) = waiting.recv().await {
            let now = Instant::now();
            told.retain(|_, at| now - *at < EVENT_TTL);
            if let Entry::Vacant(entry) = told.entry(service.uid.clone()) {
                entry.insert(now);
                let message = format!("The Service waits for {name}. Install that, or {switch}");
                self.event(&service, EventType::Normal, "WaitingForController", message);
            }
        }
    }

    async fn write_gates(&self, view: &ServiceView, checks: &[HealthCheck]) -> Result<()> {
        let Some(gates) = &self.endpoints.gates else { return Ok(()) };
        gates.set(&view.service, checks).await?;
        let named: BTreeSet<_> = checks.iter().filter_map(|it| it.readiness_gate.clone()).collect();
        if named == view.readiness_gates {
            return Ok(());
        }
        let gone = &view.readiness_gates - &named;
        self.removing_gates(view, &gone, self.services.set_gates(view, &named)).await
    }

    /// Makes a write that removes these readiness gates from the Service. The Pods' gates are
    /// opened before the write, since nothing else records them, and again after it, for new Pods.
    async fn removing_gates(
        &self,
        view: &ServiceView,
        gone: &BTreeSet<String>,
        write: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let Some(gates) = &self.endpoints.gates else { return write.await };
        gates.open(&view.service, gone).await?;
        write.await?;
        gates.open(&view.service, gone).await
    }
}

impl ClusterApi for Api {
    fn endpoints(&self, service: &Uid) -> Option<Arc<Endpoints>> {
        self.endpoints.get(service)
    }

    async fn write_drained(&self, node: &NodeState, condition: Option<&Condition>) -> Result<()> {
        let Some(view) = self.nodes.get(&node.node.name) else { return Ok(()) };
        self.node_writer.set_drained(&view, node.drained.as_deref(), condition).await
    }

    async fn write(&self, view: &ServiceView, write: &Write) -> Result<()> {
        match write {
            Write::Claim => self.services.claim(view).await,
            Write::Status(wanted) => self.services.update(view, wanted).await,
            Write::Release { clear_addresses } => {
                self.gate_failures.lock().forget(&view.service.uid);
                let release = self.services.release(view, *clear_addresses);
                self.removing_gates(view, &view.readiness_gates, release).await
            }
        }
    }

    async fn set_gates(&self, view: &ServiceView, checks: &[HealthCheck]) {
        let service = &view.service;
        let written = self.write_gates(view, checks).await;
        let mut failures = self.gate_failures.lock();
        let Err(error) = written else { return failures.forget(&service.uid) };
        if failures.note(service.uid.clone(), "setting readiness gates", &error) == 1 {
            self.event(service, EventType::Warning, "ReadinessGatesFailed", error.to_string());
        }
    }

    fn event(&self, service: &Service, kind: EventType, reason: &'static str, message: String) {
        let subject = Subject {
            kind: "Service",
            namespace: Some(service.namespace.clone()),
            name: service.name.clone(),
            uid: service.uid.to_string(),
        };
        match kind {
            EventType::Normal => self.events.normal(subject, reason, message),
            EventType::Warning => self.events.warning(subject, reason, message),
        }
    }
}
