//! The AWS connection and caches that every part of the provider shares.

use std::time::Duration;

use cloud_api::IpNet;
use cloud_kit::Overlay;

use crate::api::Apis;
use crate::cluster_tag::ClusterTag;
use crate::config::Config;
use crate::instances::InstanceCache;

/// The AWS clients, the cluster's location, and shared caches.
pub(crate) struct Account {
    pub apis: Apis,
    pub site: Site,
    /// How long after a write reads may be stale.
    pub read_lag: Duration,
    pub instance_cache: InstanceCache,
    /// This process's recent route writes: the target instance, by table and destination.
    pub routes: Overlay<(String, IpNet), String>,
}

/// The cluster's config, identity, region and VPC. Planners get this, and no client.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    pub config: Config,
    /// `--cluster-name`, which is not the cluster ID.
    pub cluster_name: String,
    pub cluster: ClusterTag,
    pub region: String,
    pub vpc: String,
    /// The subnet for load balancers when discovery finds no candidate.
    pub fallback_subnet: Option<String>,
}
