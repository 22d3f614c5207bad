//! The cloud resources that each Service uses, before or after any write in flight.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::{Service, Uid};

use super::rule::Route;
use super::view::View;
use super::{names, public_ip};
use crate::load_balancers::Wanted;
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::resource::id::name_of;
use crate::resource::load_balancer::{LoadBalancer, Rule};
use crate::resource::network::PublicIp;
use crate::resource::{Id, Name};

#[derive(Default)]
pub(super) struct Footprint<'a> {
    /// `None` if the cluster lists no such Service.
    pub service: Option<&'a Service>,
    /// The frontends that are named after it or have its rules, by load balancer.
    pub frontends: BTreeSet<(Id, Name)>,
    /// The addresses of those frontends.
    pub addresses_in_use: BTreeSet<String>,
    /// The addresses that its spec requests, if it is being synced.
    pub asked: BTreeSet<String>,
    pub paths: Vec<Path>,
    /// The public IPs on its frontends.
    pub attached_ips: BTreeSet<Id>,
    /// The public IPs whose tags list its name.
    pub tagged_ips: BTreeSet<Id>,
}

/// The path of traffic through one load balancing rule.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Path {
    pub placement: Placement,
    /// The Service's UID, if the rule uses the Service's own backend pool.
    pub local: Option<Uid>,
    pub address: Option<String>,
    pub route: Route,
}

impl Path {
    pub(super) fn pools(&self) -> PoolSet {
        PoolSet { placement: self.placement.clone(), local: self.local.clone() }
    }
}

impl Footprint<'_> {
    /// Every address that it has, had or requests.
    pub(super) fn addresses(&self, view: &View) -> BTreeSet<String> {
        let status = self.service.iter().flat_map(|it| &it.ingress).map(ToString::to_string);
        let tagged = self.tagged_ips.iter().filter_map(|id| view.public_ip_address(id));
        self.addresses_in_use
            .iter()
            .chain(&self.asked)
            .cloned()
            .chain(status)
            .chain(tagged)
            .collect()
    }

    pub(super) fn is_on(&self, placement: &Placement) -> bool {
        self.frontends.iter().any(|(id, _)| *id == placement.id)
    }
}

pub(super) fn survey<'a>(
    view: &View<'a>,
    due: impl Iterator<Item = &'a cloud_kit::Task<Wanted>>,
) -> BTreeMap<Name, Footprint<'a>> {
    let mut all = BTreeMap::<Name, Footprint>::new();
    let mut prefixes = BTreeMap::<Name, Vec<Name>>::new();
    for service in view.cluster.services.values() {
        let prefix = Name::from(service.uid.cloud_name());
        let footprint = all.entry(prefix.clone()).or_default();
        footprint.service = Some(service);
        prefixes.entry(service.to_string().into()).or_default().push(prefix);
    }
    for task in due {
        let stacks = task.wanted.spec.iter().flat_map(|spec| &spec.stacks);
        let additional = task.wanted.spec.iter().flat_map(|spec| spec.additional_ips.clone());
        let asked = stacks.filter_map(|stack| stack.address).chain(additional);
        let footprint = all.entry(task.wanted.prefix.clone()).or_default();
        footprint.asked.extend(asked.map(|ip| ip.to_string()));
    }
    for (id, ip) in view.state.all::<PublicIp>() {
        let holders = public_ip::holders(ip, &view.config.cluster);
        for prefix in holders.iter().filter_map(|name| prefixes.get(name)).flatten() {
            if public_ip::is_within_reach(view, all.get(prefix).and_then(|it| it.service), id) {
                all.entry(prefix.clone()).or_default().tagged_ips.insert(id.clone());
            }
        }
    }
    for placement in &view.placements {
        for balancer in view.state.versions::<LoadBalancer>(&placement.id).into_iter().flatten() {
            add_balancer(view, placement, balancer, &mut all);
        }
    }
    all
}

fn add_balancer(
    view: &View,
    placement: &Placement,
    balancer: &LoadBalancer,
    all: &mut BTreeMap<Name, Footprint>,
) {
    let own = balancer.frontends.iter().map(|it| (&it.name, it.name.clone(), None));
    let used = balancer.rules.iter().map(|it| (&it.name, it.frontend.id.last(), Some(it)));
    for (owned, frontend, rule) in own.chain(used) {
        let Some(frontend) = balancer.frontends.get(&frontend) else { continue };
        let address = view.frontend_address(frontend);
        let footprint = all.entry(names::owner(owned)).or_default();
        footprint.frontends.insert((placement.id.clone(), frontend.name.clone()));
        footprint.addresses_in_use.extend(address.clone());
        if !frontend.public_ip.id.is_empty() {
            footprint.attached_ips.insert(frontend.public_ip.id.clone());
        }
        if let Some(rule) = rule {
            let owner = footprint.service.filter(|service| is_on_own_pool(view, service, rule));
            footprint.paths.push(Path {
                placement: placement.clone(),
                local: owner.map(|service| service.uid.clone()),
                address,
                route: Route::of(rule),
            });
        }
    }
}

fn is_on_own_pool(view: &View, service: &Service, rule: &Rule) -> bool {
    let pool = name_of(&rule.pool.id);
    view.config.has_several_balancers()
        && !names::is_shared_pool(&view.config.cluster, pool)
        && names::local_pools(service).iter().any(|name| name.is(pool))
}
