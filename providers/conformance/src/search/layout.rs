//! What the judge needs to know about a cloud that spreads Services and Nodes over several load
//! balancers. The test derives it from the config, without asking the provider.

use std::sync::Arc;

use cloud_api::{Endpoint, Node, Service};
use cloud_mocks::inspect::Facts;

/// How Services and Nodes are spread over load balancers.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Whether a change from one spec to the other may move the Service to another load balancer.
    /// The Service is then unreachable for a while, and must come back at the same address.
    pub may_move: fn(&Service, &Service) -> bool,
    /// Whether a reachable backend of the Service must stay reachable through all of these specs.
    pub keeps: fn(&[Service], &Node, &[Endpoint]) -> bool,
    /// Edits a Service so that only one load balancer is eligible. A choice among several depends
    /// on the past, so a history ends without any such choice.
    pub decide: fn(&mut Service),
    /// Drops the facts that still depend on the past.
    pub forget_past: fn(&mut Facts),
}

impl Layout {
    /// The Nodes, with only those that must stay through `specs` marked as backends.
    pub(super) fn nodes_for(
        &self,
        specs: &[Service],
        nodes: &[Arc<Node>],
        endpoints: &[Endpoint],
    ) -> Vec<Arc<Node>> {
        let mut nodes = nodes.to_vec();
        for node in &mut nodes {
            if !(self.keeps)(specs, node, endpoints) {
                Arc::make_mut(node).backend = false;
            }
        }
        nodes
    }
}
