//! What the judge has to be told of a cloud that spreads Services and Nodes over several load
//! balancers. The test states it from the config, without asking the provider.

use std::sync::Arc;

use cloud_api::{Endpoint, Node, Service};
use cloud_mocks::inspect::Facts;

/// How Services and Nodes are spread over load balancers.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Whether going from one spec to the other may move the Service to another load balancer. It
    /// is then not reached for a while, and must come back at the same address.
    pub may_move: fn(&Service, &Service) -> bool,
    /// Whether a backend that the Service reaches has to stay behind it, through all of these specs.
    pub keeps: fn(&[Service], &Node, &[Endpoint]) -> bool,
    /// Leaves a Service one load balancer, if it has a choice. That choice depends on the past, so
    /// a history ends without any.
    pub decide: fn(&mut Service),
    /// Drops the facts that depend on the past all the same.
    pub forget_past: fn(&mut Facts),
}

impl Layout {
    /// The Nodes, of which only those count as backends that the specs keep.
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
