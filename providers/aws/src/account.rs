//! What every part of the provider works with.

use crate::api::Apis;
use crate::cluster_tag::ClusterTag;
use crate::config::Config;

/// A connection to AWS, and our place in it.
pub(crate) struct Account {
    pub apis: Apis,
    pub site: Site,
}

/// Where the cluster lives. Plans see this, and no client.
#[derive(Clone, Debug, Default)]
pub(crate) struct Site {
    pub config: Config,
    /// `--cluster-name`, which has nothing to do with the cluster ID.
    pub cluster_name: String,
    pub cluster: ClusterTag,
    pub region: String,
    pub vpc: String,
    /// The subnet for load balancers when discovery finds no candidate.
    pub fallback_subnet: Option<String>,
}
