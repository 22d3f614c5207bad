//! Connects the service controller to the API server.

use std::sync::Arc;

use cloud_api::{BackendHealth, LoadBalancers, Result, Service, Uid};
use cloud_controller_core::services::{
    self, ClusterApi, Condition, Endpoints, EventType, NodeState, Watches, Write,
};
use futures::StreamExt;
use kube::Client;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::Context;
use crate::kubernetes::{
    Cache, Delta, EndpointCache, Events, NodeView, NodeWriter, ServiceView, ServiceWriter, Subject,
};

pub(crate) struct Options {
    pub services: Arc<Cache<ServiceView>>,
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
}

pub(crate) async fn run(context: Context, options: Options) {
    let Context { client, events, nodes, metrics, health, resync, fence } = context;
    let (endpoints, endpoint_changes) =
        EndpointCache::start(options.client.clone(), options.services.clone()).await;
    let (services, service_changes) = options.services.list_and_subscribe();
    let (present, node_changes) = nodes.list_and_subscribe();
    let drains_cordoned = options.drains_cordoned;
    let state = move |view: Arc<NodeView>| Arc::new(view.state(drains_cordoned));
    let node_changes = UnboundedReceiverStream::new(node_changes)
        .map(move |delta| Delta { old: delta.old.map(state), new: delta.new.map(state) });
    let watches = Watches {
        services,
        nodes: present.into_iter().map(|view| view.state(drains_cordoned)).collect(),
        service_changes: UnboundedReceiverStream::new(service_changes).boxed(),
        node_changes: node_changes.boxed(),
        endpoint_changes: UnboundedReceiverStream::new(endpoint_changes).boxed(),
    };
    let node_writer = NodeWriter::new(options.client);
    let api = Api { services: ServiceWriter::new(client), node_writer, events, nodes, endpoints };
    let core = services::Options { metrics, health, resync, fence, checks: options.checks };
    services::run(Arc::new(api), options.balancers, core, watches).await;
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
                self.services.release(view, *clear_addresses).await
            }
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
