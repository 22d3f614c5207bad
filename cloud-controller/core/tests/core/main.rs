//! The service controller on a paused clock, with fakes for the provider and the API server.

#![allow(clippy::unwrap_used, reason = "a broken set-up must fail the test at once")]

mod endpoints;
mod services;
mod traffic;

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{BackendHealth, LoadBalancers, Service, Uid, Want};
use cloud_controller_core::Delta;
use cloud_controller_core::drift::Resync;
use cloud_controller_core::metrics::Registry;
use cloud_controller_core::services::{ClusterApi, NodeState, Options, ServiceView, Watches, run};
use futures::StreamExt;
use futures::channel::mpsc::{self, UnboundedSender};

const HOUR: Duration = Duration::from_secs(3600);

/// A running controller: its fake, its metrics, and the senders of its watch events.
struct Running<F> {
    seen: Arc<F>,
    metrics: Arc<Registry>,
    services: UnboundedSender<Delta<ServiceView>>,
    nodes: UnboundedSender<Delta<NodeState>>,
    endpoints: UnboundedSender<Uid>,
}

/// Starts the controller, with `fake` as both the provider and the API server.
fn start_controller<F: ClusterApi + LoadBalancers>(
    fake: Arc<F>,
    checks: Option<Arc<dyn BackendHealth>>,
    initial_services: Vec<Arc<ServiceView>>,
    initial_nodes: Vec<NodeState>,
) -> Running<F> {
    let metrics = Arc::new(Registry::new(&[]).unwrap());
    let options = Options {
        metrics: metrics.clone(),
        health: Default::default(),
        resync: Resync { period: Duration::from_secs(600), repairs: false },
        fence: Default::default(),
        checks,
    };
    let (services, service_changes) = mpsc::unbounded();
    let (nodes, node_changes) = mpsc::unbounded();
    let (endpoints, endpoint_changes) = mpsc::unbounded();
    let watches = Watches {
        services: initial_services,
        nodes: initial_nodes,
        service_changes: service_changes.boxed(),
        node_changes: node_changes.boxed(),
        endpoint_changes: endpoint_changes.boxed(),
    };
    tokio::spawn(run(fake.clone(), fake.clone(), options, watches));
    Running { seen: fake, metrics, services, nodes, endpoints }
}

fn view(name: &str, want: Want, has_finalizer: bool) -> Arc<ServiceView> {
    let mut service = Service::new(Uid::new(name), "default", name);
    service.want = want;
    Arc::new(ServiceView { has_finalizer, ..ServiceView::new(service.into()) })
}

/// One Service, which already has its finalizer.
fn web() -> Vec<Arc<ServiceView>> {
    vec![view("web", Want::Present, true)]
}
