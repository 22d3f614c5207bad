//! The inputs of a plan.

use std::collections::BTreeMap;

use cloud_api::{Cluster, Error, Mode, Result};
use cloud_kit::Pass;

use super::footprint::{self, Footprint};
use crate::config::Config;
use crate::load_balancers::Wanted;
use crate::load_balancers::placement::Placement;
use crate::load_balancers::state::State;
use crate::resource::load_balancer::{Frontend, LoadBalancer};
use crate::resource::network::PublicIp;
use crate::resource::nsg::Nsg;
use crate::resource::{Id, Name, Resource};

pub(super) struct View<'a> {
    pub config: &'a Config,
    pub cluster: &'a Cluster,
    pub state: &'a State,
    pub placements: Vec<Placement>,
    /// By name prefix. Services that are no longer in the cluster have one too, and so do frontends
    /// that others created.
    pub footprints: BTreeMap<Name, Footprint<'a>>,
    nothing: Footprint<'a>,
    pub dry_run: bool,
    /// Whether this is a dry run for only some Services, with several load balancers. A difference
    /// that they did not cause may then come from another Service's running sync.
    pub is_partial_check: bool,
}

impl<'a> View<'a> {
    pub(super) fn new(config: &'a Config, pass: &Pass<'a, Wanted>, state: &'a State) -> Self {
        let unpaused = pass.cluster.services.values().filter(|service| !service.paused);
        let mut view = Self {
            config,
            cluster: pass.cluster,
            state,
            placements: Placement::all(config),
            footprints: BTreeMap::new(),
            nothing: Footprint::default(),
            dry_run: pass.mode != Mode::Apply,
            is_partial_check: pass.mode != Mode::Apply
                && config.has_several_balancers()
                && pass.tasks().count() < unpaused.count(),
        };
        view.footprints = footprint::survey(&view, pass.tasks());
        view
    }

    pub(super) fn footprint(&self, prefix: &Name) -> &Footprint<'a> {
        self.footprints.get(prefix).unwrap_or(&self.nothing)
    }

    /// The internal load balancers, or the public ones.
    pub(super) fn side(&self, internal: bool) -> impl Iterator<Item = &Placement> {
        self.placements.iter().filter(move |placement| placement.internal == internal)
    }

    pub(super) fn balancer(&self, placement: &Placement) -> Option<&'a Resource<LoadBalancer>> {
        self.state.newest(&placement.id)
    }

    pub(super) fn nsg(&self) -> Option<(&'a Id, &'a Resource<Nsg>)> {
        let id = self.config.security_group_id.as_ref()?;
        Some((id, self.state.newest(id)?))
    }

    pub(super) fn public_ip_address(&self, id: &Id) -> Option<String> {
        let ip = self.state.any::<PublicIp>(id)?;
        self.address(&ip.ip_address, &ip.name)
    }

    pub(super) fn frontend_address(&self, frontend: &Resource<Frontend>) -> Option<String> {
        if frontend.public_ip.id.is_empty() {
            self.address(&frontend.private_ip, &frontend.name)
        } else {
            self.public_ip_address(&frontend.public_ip.id)
        }
    }

    /// In a dry run, a placeholder stands for an address that Azure has yet to assign.
    fn address(&self, text: &str, holder: &Name) -> Option<String> {
        match text.parse::<std::net::IpAddr>() {
            Ok(ip) => Some(ip.to_string()),
            Err(_) => self.dry_run.then(|| format!("(address of {holder})")),
        }
    }

    /// The availability zones for new resources. An edge zone has none.
    pub(super) fn zones(&self) -> Result<Vec<String>> {
        match &self.state.zones {
            _ if self.config.edge_zone.is_some() => Ok(Vec::new()),
            Some((_, zones)) => zones.clone(),
            None => Err(Error::transient("the region's zones were not read")),
        }
    }
}
