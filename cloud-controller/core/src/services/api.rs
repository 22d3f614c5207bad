//! What the service controller needs of Kubernetes.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::Arc;

use cloud_api::{Endpoint, HealthCheck, Node, Result, Service, Uid};

use crate::text::abridge;

/// A Service that wants a load balancer of ours or may still have one. Others are not cached.
#[derive(Clone, Debug, PartialEq)]
pub struct ServiceView {
    pub service: Arc<Service>,
    pub has_finalizer: bool,
    /// Whether it is a `LoadBalancer` with no class or a class that we serve. Only then do we write
    /// its addresses.
    pub is_ours: bool,
    /// `cloud-controller/LoadBalancerReady`.
    pub condition: Option<Condition>,
    /// `cloud-controller/BackendsHealthy`.
    pub health: Option<Condition>,
    /// Why cloud writes for it are blocked: another controller still manages it.
    pub hold: Option<String>,
    /// The readiness gates that its new Pods get.
    pub readiness_gates: BTreeSet<String>,
}

impl ServiceView {
    /// A Service of ours that we have not written to.
    pub fn new(service: Arc<Service>) -> Self {
        Self {
            service,
            has_finalizer: false,
            is_ours: true,
            condition: None,
            health: None,
            hold: None,
            readiness_gates: BTreeSet::new(),
        }
    }
}

/// One of our status conditions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// `None` is `Unknown`.
    pub status: Option<bool>,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(status: Option<bool>, reason: &str, message: impl Display) -> Self {
        Self { status, reason: reason.into(), message: abridge(message) }
    }

    pub fn is_true(&self) -> bool {
        self.status == Some(true)
    }
}

/// A Node, as far as load balancers are concerned.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeState {
    /// Its `backend` field ignores `mark`.
    pub node: Arc<Node>,
    /// A sync cannot find the instance of a Node that is not initialised.
    pub is_initialised: bool,
    pub is_ready: bool,
    pub mark: Option<Mark>,
    /// `cloud-controller/Drained`.
    pub drained: Option<Arc<Condition>>,
}

impl NodeState {
    /// A Node that is ready and has no mark.
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, is_initialised: true, is_ready: true, mark: None, drained: None }
    }
}

/// The kind of taint or cordon that marks a Node for removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mark {
    /// The cluster autoscaler's taint, which Go's controllers obey too.
    Autoscaler,
    Other,
}

/// The endpoints of a Service.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoints {
    /// Whether any endpoint is ready.
    pub any: bool,
    /// The Nodes that have a ready endpoint. Kept only for `externalTrafficPolicy: Local`.
    pub nodes: BTreeSet<String>,
    /// All endpoints, ready or not. Kept only if the load balancer's members depend on them.
    pub all: Option<Arc<[Endpoint]>>,
}

/// A write to the API server.
#[derive(Debug, PartialEq)]
pub enum Write {
    /// Adds the finalizer.
    Claim,
    /// Sets the addresses and the conditions to these.
    Status(ServiceView),
    /// Removes the finalizer and the conditions.
    Release { clear_addresses: bool },
}

/// The type of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    Normal,
    Warning,
}

/// The API server and the cache of its EndpointSlices.
pub trait ClusterApi: Send + Sync + 'static {
    /// The Service's endpoints. `None` if they have not been read, or RBAC forbids it.
    fn endpoints(&self, service: &Uid) -> Option<Arc<Endpoints>>;

    /// Sets or removes a Node's `Drained` condition.
    fn write_drained(
        &self,
        node: &NodeState,
        condition: Option<&Condition>,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Writes to the Service that was last seen as `view`.
    fn write(&self, view: &ServiceView, write: &Write) -> impl Future<Output = Result<()>> + Send;

    /// Updates the readiness gates of the Service's Pods from the health check results.
    fn set_gates(
        &self,
        _view: &ServiceView,
        _checks: &[HealthCheck],
    ) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Sends an event about the Service, as a best effort.
    fn event(&self, service: &Service, kind: EventType, reason: &'static str, message: String);
}
