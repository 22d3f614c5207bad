//! The machines behind Nodes.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::{Address, Labels, Node, Result};

/// Finds the instances of Nodes, in batches.
///
/// # Guarantees
///
/// - There is one result for each Node, in the same order. One Node's error affects no other.
/// - A Node is found by its providerID, or by its name if it has none.
/// - [`Lookup::Gone`] gets a Node deleted, so it comes only from a read made during this call. A
///   providerID that is malformed, or outside our region or account, is an error.
#[async_trait]
pub trait Instances: Send + Sync {
    /// Looks the Nodes up, filling in at least what `purpose` needs.
    async fn look_up(&self, nodes: &[Arc<Node>], purpose: Purpose)
    -> Vec<Result<Lookup<Instance>>>;

    /// The age below which a Node is kept although its instance is gone, if this cloud needs more
    /// than the controller's own grace period.
    fn grace_period(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether a Node that is shut down also gets the `node.kubernetes.io/out-of-service` taint,
    /// which evicts its Pods and detaches their volumes at once.
    fn fences_shut_down_nodes(&self) -> bool {
        false
    }
}

/// Why Nodes are looked up, so that a provider can leave out the calls that are not needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// Everything but [`Instance::shut_down`] is needed.
    Initialise,
    /// Only [`Instance::addresses`] is needed.
    Addresses,
    /// Only existence and [`Instance::shut_down`] are needed.
    Liveness,
    /// Only [`Instance::running`] is needed. It lets Pods back on a Node, so it must not come from
    /// a read that may be older than the instance's last shutdown.
    Recovery,
}

/// The answer about one Node. Exhaustive on purpose: a caller must not guess about a new case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lookup<T> {
    /// Its instance exists.
    Found(T),
    /// The cloud says that there is no such instance.
    Gone,
    /// This provider does not manage the Node: it is an on-premises machine, say.
    Unmanaged,
}

impl<T> Lookup<T> {
    /// Converts what was found.
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Lookup<U> {
        match self {
            Self::Found(found) => Lookup::Found(convert(found)),
            Self::Gone => Lookup::Gone,
            Self::Unmanaged => Lookup::Unmanaged,
        }
    }
}

/// What a cloud knows about a machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Instance {
    /// The providerID for a Node that has none.
    pub provider_id: String,
    /// Its type or size.
    pub instance_type: Option<String>,
    /// Its zone.
    pub zone: Option<String>,
    /// Its region.
    pub region: Option<String>,
    /// Its addresses, the primary one first.
    pub addresses: Vec<Address>,
    /// More labels for the Node. They never overwrite one, and those in the `kubernetes.io` and
    /// `k8s.io` domains are dropped.
    pub labels: Labels,
    /// Whether it is stopped.
    pub shut_down: bool,
    /// Whether it is known to be running. While it starts or is updated, both this and `shut_down`
    /// may be false.
    pub running: bool,
}

impl Instance {
    /// An instance of which only the providerID is known.
    pub fn new(provider_id: impl Into<String>) -> Self {
        Self { provider_id: provider_id.into(), ..Self::default() }
    }
}
