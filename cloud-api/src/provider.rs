//! A cloud, and how to connect to it.

use std::sync::Arc;

use async_trait::async_trait;

use crate::{
    BackendHealth, Error, Inspector, Instance, InstanceTags, Instances, LoadBalancers, Metric,
    Result, Routes, Setting, Setup, StorageDriver,
};

/// A connected cloud. Each capability is optional; a controller whose capability is missing does
/// not run.
pub trait CloudProvider: Send + Sync {
    /// Load balancers for Services.
    fn load_balancers(&self) -> Option<Arc<dyn LoadBalancers>> {
        None
    }

    /// The results of those load balancers' health checks.
    fn backend_health(&self) -> Option<Arc<dyn BackendHealth>> {
        None
    }

    /// The VM instances of Nodes.
    fn instances(&self) -> Option<Arc<dyn Instances>> {
        None
    }

    /// Tags on those instances.
    fn instance_tags(&self) -> Option<Arc<dyn InstanceTags>> {
        None
    }

    /// The checks behind the `doctor` and `orphans` commands.
    fn inspector(&self) -> Option<Arc<dyn Inspector>> {
        None
    }

    /// Routes to the Nodes' pod CIDRs.
    fn routes(&self) -> Option<Arc<dyn Routes>> {
        None
    }
}

/// One value of `--cloud-provider`.
#[async_trait]
pub trait ProviderFactory: Send + Sync {
    /// The value of `--cloud-provider` that selects this cloud.
    fn name(&self) -> &'static str;

    /// Checks the config and connects. It writes nothing to the cloud.
    ///
    /// # Errors
    ///
    /// A bad config is reported before any call to the cloud, with its origin, place and key.
    async fn connect(&self, setup: &Setup) -> Result<Arc<dyn CloudProvider>>;

    /// Describes the machine that this process runs on from its metadata service, with no
    /// credentials and no config. The node manager initialises its own Node with this.
    async fn local_instance(&self, _setup: &Setup, _node_name: &str) -> Result<Instance> {
        Err(Error::invalid(format!("{} has no node manager", self.name())))
    }

    /// The kinds of volume that this cloud offers, the usual one first.
    fn storage_drivers(&self) -> Vec<Arc<dyn StorageDriver>> {
        Vec::new()
    }

    /// The tables from which the reference pages are made.
    fn reference(&self) -> Reference {
        Reference::default()
    }

    /// Whether the controller should assign pod CIDRs under `--allocate-node-cidrs`. Most
    /// clouds leave that to kube-controller-manager, and the two must not both do it.
    fn allocates_pod_ranges(&self) -> bool {
        false
    }
}

/// What a provider reads and measures.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Reference {
    /// The keys of its cloud config.
    pub config: Vec<Setting>,
    /// Its Service annotations.
    pub annotations: Vec<Setting>,
    /// Its metrics.
    pub metrics: Vec<Metric>,
}
