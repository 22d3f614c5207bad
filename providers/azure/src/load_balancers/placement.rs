//! The cluster's load balancers, and the backend pools on them.

use cloud_api::Uid;

use crate::config::Config;
use crate::resource::{Id, Name};

/// One of the cluster's load balancers, whether it exists or not.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Placement {
    pub id: Id,
    /// Its index in [`Config::balancers`], which a public and an internal load balancer share. 0 if
    /// that list is empty.
    pub entry: usize,
    pub internal: bool,
    /// Someone else manages its backend pools, and it is never deleted.
    pub preconfigured: bool,
}

/// The backend pools of a Service's rules on one load balancer: one for each IP family.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolSet {
    pub placement: Placement,
    /// The `Local` Service that owns them. `None` for the pools that Services share.
    pub local: Option<Uid>,
}

impl Placement {
    /// Each public load balancer, followed by its internal counterpart.
    pub(crate) fn all(config: &Config) -> Vec<Self> {
        let mut ids: Vec<_> =
            config.balancers.iter().map(|it| config.balancer_collection.join(&it.name)).collect();
        if ids.is_empty() {
            ids.push(config.balancer_id.clone());
        }
        let is_preconfigured = |kind| ["all", kind].contains(&config.preconfigured);
        let pair = |(entry, id): (usize, Id)| {
            let twin = format!("{id}-internal").into();
            [
                Self { id, entry, internal: false, preconfigured: is_preconfigured("external") },
                Self {
                    id: twin,
                    entry,
                    internal: true,
                    preconfigured: is_preconfigured("internal"),
                },
            ]
        };
        ids.into_iter().enumerate().flat_map(pair).collect()
    }

    pub(crate) fn shared_pools(&self) -> PoolSet {
        PoolSet { placement: self.clone(), local: None }
    }

    pub(crate) fn frontend(&self, name: &Name) -> Id {
        self.id.join(format_args!("frontendIPConfigurations/{name}"))
    }

    pub(crate) fn pool(&self, name: &Name) -> Id {
        self.id.join(format_args!("backendAddressPools/{name}"))
    }

    pub(crate) fn probe(&self, name: &Name) -> Id {
        self.id.join(format_args!("probes/{name}"))
    }
}

impl PoolSet {
    pub(crate) fn is_preconfigured(&self) -> bool {
        self.placement.preconfigured && self.local.is_none()
    }
}
