//! The view that a provider has of the cluster.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::{Node, Service, Uid};

/// The Services and Nodes at one moment, from caches that have been filled completely.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Cluster {
    /// Every Service that wants a load balancer of ours or may still have one.
    pub services: BTreeMap<Uid, Arc<Service>>,
    /// Every Node, backend or not, sorted by name.
    pub nodes: Vec<Arc<Node>>,
}

impl Cluster {
    /// A snapshot of the given Services and Nodes.
    pub fn new(
        services: impl IntoIterator<Item = Arc<Service>>,
        nodes: impl IntoIterator<Item = Arc<Node>>,
    ) -> Self {
        let mut nodes: Vec<_> = nodes.into_iter().collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Self { services: services.into_iter().map(|s| (s.uid.clone(), s)).collect(), nodes }
    }

    /// The Nodes that belong behind load balancers.
    ///
    /// `None` if there is no Node at all: that says nothing about the machines, so members must
    /// stay as they are.
    pub fn backends(&self) -> Option<Vec<Arc<Node>>> {
        let backends = self.nodes.iter().filter(|node| node.backend).cloned();
        (!self.nodes.is_empty()).then(|| backends.collect())
    }
}

/// A source of the newest [`Cluster`]. A writer reads it when its turn comes, so that it never
/// overwrites a newer list of Nodes with the one that it was started with.
#[derive(Clone)]
pub struct Live(Arc<dyn Fn() -> Arc<Cluster> + Send + Sync>);

impl Live {
    /// A view that calls `newest` each time.
    pub fn new(newest: impl Fn() -> Arc<Cluster> + Send + Sync + 'static) -> Self {
        Self(Arc::new(newest))
    }

    /// A view that never changes.
    pub fn fixed(cluster: Cluster) -> Self {
        let cluster = Arc::new(cluster);
        Self::new(move || cluster.clone())
    }

    /// The newest snapshot. It is cheap and does not block.
    pub fn now(&self) -> Arc<Cluster> {
        (self.0)()
    }
}

impl fmt::Debug for Live {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Live")
    }
}
