//! The view that a provider has of the cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use crate::{Endpoint, Node, Service, Uid};

/// A snapshot of the Services and Nodes, from fully synced caches.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Cluster {
    /// Every Service that wants a load balancer of ours or may still have one.
    pub services: BTreeMap<Uid, Arc<Service>>,
    /// Every Node, backend or not, sorted by name.
    pub nodes: Vec<Arc<Node>>,
    /// For each Service, the [draining](Node::draining) Nodes that must stay because they are the
    /// last that serve it.
    pub last_serving: BTreeMap<Uid, BTreeSet<String>>,
    /// The sorted endpoints of the Services whose [membership](crate::LoadBalancers::membership)
    /// depends on them. If a Service has no entry, its endpoints are unknown and its members must
    /// not change.
    pub endpoints: BTreeMap<Uid, Arc<[Endpoint]>>,
}

impl Cluster {
    /// A snapshot of the given Services and Nodes.
    pub fn new(
        services: impl IntoIterator<Item = Arc<Service>>,
        nodes: impl IntoIterator<Item = Arc<Node>>,
    ) -> Self {
        let mut nodes: Vec<_> = nodes.into_iter().collect();
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        let services = services.into_iter().map(|s| (s.uid.clone(), s)).collect();
        Self { services, nodes, ..Self::default() }
    }

    /// The Nodes that belong behind load balancers.
    ///
    /// `None` if the cluster has no Nodes at all. An empty list does not prove that the machines
    /// are gone, so members must not change.
    pub fn backends(&self) -> Option<Vec<Arc<Node>>> {
        let backends = self.nodes.iter().filter(|node| node.backend).cloned();
        (!self.nodes.is_empty()).then(|| backends.collect())
    }

    /// Like [`Cluster::backends`], for a load balancer that only this Service uses. It leaves out
    /// the draining Nodes that are kept only for other Services.
    pub fn backends_of(&self, service: &Uid) -> Option<Vec<Arc<Node>>> {
        let kept = self.last_serving.get(service);
        let mut backends = self.backends()?;
        backends
            .retain(|node| !node.draining || kept.is_some_and(|kept| kept.contains(&node.name)));
        Some(backends)
    }
}

/// A source of the latest [`Cluster`]. Read it just before each write, so that a write that was
/// queued never applies an outdated list of Nodes.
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
