//! The endpoints of a Service, for load balancers whose members follow its Pods.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

/// What a Service's load balancer has as its members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Membership {
    /// The Nodes.
    Nodes,
    /// The Nodes that have one of its endpoints.
    EndpointNodes,
    /// Its endpoints. Traffic goes straight to the Pods, without a node port.
    Endpoints,
}

/// One address in a Service's EndpointSlices.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Endpoint {
    /// The address.
    pub address: IpAddr,
    /// Its port for each [`Port::name`](crate::Port::name) of the Service. A named target port can
    /// differ between Pods, and a Pod can lack it.
    pub ports: Arc<BTreeMap<String, u16>>,
    /// Whether it should get traffic.
    pub state: EndpointState,
    /// The name of its Node, if it is in the cluster.
    pub node: Option<String>,
    /// The name of its Pod, if it has one.
    pub pod: Option<String>,
}

impl Endpoint {
    /// A ready endpoint without a Node or a Pod.
    pub fn new(address: IpAddr, ports: Arc<BTreeMap<String, u16>>) -> Self {
        Self { address, ports, state: EndpointState::Ready, node: None, pod: None }
    }

    /// Whether it belongs behind a load balancer whose members are endpoints.
    pub fn is_target(&self) -> bool {
        matches!(self.state, EndpointState::Ready | EndpointState::Gated)
    }
}

/// The readiness of an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum EndpointState {
    /// It is ready.
    Ready,
    /// Its containers are ready, and its Pod has a readiness gate that waits for the load balancer.
    Gated,
    /// It is not ready.
    NotReady,
    /// Its Pod is being deleted.
    Terminating,
}
