//! Routes to each Node's pod CIDRs.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use ipnet::IpNet;

use crate::{Change, Mode, Node, Result};

/// Keeps one route for each pod CIDR of each Node.
///
/// # Guarantees
///
/// - An error for one Node or route affects no other.
/// - A route is deleted only if [`RouteRequest::may_delete`] allows its destination, and no Node
///   needs it.
///
/// # Assumptions
///
/// Calls that write are never concurrent.
#[async_trait]
pub trait Routes: Send + Sync {
    /// Reconciles the route tables with the Nodes.
    ///
    /// # Errors
    ///
    /// Only if nothing could be done, as when there is no route table.
    async fn sync(&self, request: &RouteRequest) -> Result<RouteReport>;
}

/// The arguments of [`Routes::sync`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RouteRequest {
    /// Every Node of the cluster, with or without pod CIDRs.
    pub nodes: Vec<Arc<Node>>,
    /// The ranges from which pod CIDRs are allocated.
    pub cluster_cidrs: Vec<IpNet>,
    /// Whether to write.
    pub mode: Mode,
}

impl RouteRequest {
    /// A request that applies its changes.
    pub fn new(nodes: Vec<Arc<Node>>, cluster_cidrs: Vec<IpNet>) -> Self {
        Self { nodes, cluster_cidrs, mode: Mode::Apply }
    }

    /// Whether we may delete a stale route to `destination`. It must lie wholly inside a cluster
    /// CIDR: a wider route that merely overlaps one belongs to someone else. In a cluster without
    /// Nodes, nothing is deleted.
    pub fn may_delete(&self, destination: &IpNet) -> bool {
        !self.nodes.is_empty() && self.cluster_cidrs.iter().any(|cidr| cidr.contains(destination))
    }
}

/// The result of [`Routes::sync`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RouteReport {
    /// By Node name, whether all of its routes exist. Nodes without pod CIDRs are left out; those
    /// that the provider does not manage count as routed.
    pub nodes: BTreeMap<String, Result<()>>,
    /// What was changed, each with the name of the Node that it is for. A stale route has none.
    pub changes: Vec<(Option<String>, Change)>,
    /// Failures that concern no Node, such as a stale route that could not be deleted.
    pub errors: Vec<crate::Error>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_wider_than_the_cluster_range_is_not_ours() {
        let nodes = vec![Arc::new(Node::new("n1"))];
        let request = RouteRequest::new(nodes, vec!["10.0.0.0/16".parse().unwrap()]);
        assert!(request.may_delete(&"10.0.3.0/24".parse().unwrap()));
        assert!(!request.may_delete(&"10.0.0.0/8".parse().unwrap()));
    }
}
