//! Which frontend a Service uses for each family: its own, or another's that has its address.

use std::net::IpAddr;

use cloud_api::{Action, Change, Error, Impact, Ingress, IpFamily, Part, Result};

use super::names;
use super::placing::Placed;
use super::task::Task;
use super::view::View;
use crate::load_balancers::spec::{Spec, Stack};
use crate::resource::load_balancer::{Frontend, LoadBalancer};
use crate::resource::network::{IpAllocationMethod, Subnet, version};
use crate::resource::{Id, Name, Reference, Resource};

pub(super) const KIND: &str = "frontend";

/// The existing frontend for this IP family. `public_ip` is set for a public Service.
pub(super) fn find<'a>(
    view: &View,
    task: &Task<'a>,
    spec: &Spec,
    stack: &Stack,
    public_ip: Option<&Id>,
    balancer: &'a LoadBalancer,
) -> Option<&'a Resource<Frontend>> {
    let mut own = balancer.frontends.owned_by(task.prefix());
    let mut all = own.clone().chain(balancer.frontends.iter());
    if let Some(id) = public_ip {
        return all.find(|frontend| frontend.public_ip.id == *id);
    }
    if stack.address.is_some() {
        return all.find(|frontend| frontend.address() == stack.address);
    }
    let subnet = view.config.subnet_id(spec.subnet.as_deref()).ok()?;
    // As in Go, a change of the config's `subnetName` moves no frontend that exists.
    let plain = names::variants(task.prefix(), stack);
    own.find(|frontend| {
        let stays = spec.subnet.is_none() && plain.contains(&frontend.name);
        frontend.family() == stack.family && (stays || frontend.subnet.id == subnet)
    })
}

/// The names of the load balancer's frontends that have the Service's addresses.
pub(super) fn held(view: &View, task: &Task, spec: &Spec, balancer: &LoadBalancer) -> Vec<Name> {
    let stacks = spec.stacks.iter().enumerate();
    let found = stacks
        .filter_map(|(n, stack)| find(view, task, spec, stack, task.public_ips.get(n), balancer));
    found.map(|frontend| frontend.name.clone()).collect()
}

/// The private address for one IP family, once no write in flight can change it.
pub(super) fn private_address(
    view: &View,
    task: &Task,
    spec: &Placed,
    stack: &Stack,
) -> Option<String> {
    let versions = view.state.versions::<LoadBalancer>(&spec.placement.id);
    let mut addresses = versions
        .into_iter()
        .map(|balancer| view.frontend_address(find(view, task, spec, stack, None, balancer?)?));
    let first = addresses.next()??;
    addresses.all(|other| other.as_ref() == Some(&first)).then_some(first)
}

/// A new frontend for one IP family. `taken` are the names that the Service's other family uses.
pub(super) fn build(
    view: &View,
    task: &Task,
    spec: &Placed,
    stack: &Stack,
    public_ip: Option<&Id>,
    balancer: &LoadBalancer,
    taken: &[Name],
) -> Result<Resource<Frontend>> {
    let [usual, _, spare] =
        names::variants(&names::frontend(task.prefix(), spec.subnet.as_deref()), stack);
    let name = if taken.contains(&usual) { spare } else { usual };
    let mut frontend = Resource::new(name.clone(), Frontend::default());
    frontend.id = spec.placement.frontend(&name);
    if balancer.frontends.get(&name).is_some()
        && let Some(rule) = balancer.rules.iter().find(|rule| {
            rule.frontend.id == frontend.id && names::owner(&rule.name) != *task.prefix()
        })
    {
        return Err(Error::unready(format!(
            "the address of frontend {name} cannot change while the rule {} shares it",
            rule.name
        )));
    }
    if let Some(id) = public_ip {
        frontend.public_ip = Reference::to(id);
        return Ok(frontend);
    }
    let subnet = view.config.subnet_id(spec.subnet.as_deref())?;
    let fixed =
        stack.address.or_else(|| former_address(view, task, spec, stack, &subnet, balancer));
    frontend.subnet = Reference::to(&subnet);
    frontend.version = (stack.family == IpFamily::V6).then(|| version(stack.family));
    frontend.allocation = Some(if fixed.is_some() {
        IpAllocationMethod::Static
    } else {
        IpAllocationMethod::Dynamic
    });
    frontend.private_ip = fixed.map(|ip| ip.to_string()).unwrap_or_default();
    // The zones of a frontend cannot change, so its replacement keeps them.
    let mut own = balancer.frontends.owned_by(task.prefix());
    let old = balancer.frontends.get(&name).or_else(|| own.find(|it| it.family() == stack.family));
    frontend.zones = old.map_or_else(|| view.zones(), |old| Ok(old.zones.clone()))?;
    Ok(frontend)
}

/// The address in the Service's status, so that a frontend which was deleted, or moves from another
/// load balancer, is recreated at the address that clients know.
fn former_address(
    view: &View,
    task: &Task,
    spec: &Placed,
    stack: &Stack,
    subnet: &Id,
    balancer: &LoadBalancer,
) -> Option<IpAddr> {
    let subnet = view.state.any::<Subnet>(subnet)?;
    let others = view.side(true).filter(|it| **it != spec.placement);
    let others: Vec<_> = others.filter_map(|it| view.balancer(it)).collect();
    let has =
        |balancer: &LoadBalancer, ip| balancer.frontends.iter().any(|it| it.address() == Some(ip));
    task.service.ingress.iter().find_map(|entry| {
        let Ingress::Ip(ip) = *entry else { return None };
        let fits = IpFamily::of(ip) == stack.family
            && subnet.contains(ip)
            && !spec.additional_ips.contains(&ip)
            && !has(balancer, ip)
            && !others.iter().any(|other| has(other, ip));
        fits.then_some(ip)
    })
}

pub(super) fn describe(
    view: &View,
    old: Option<&Resource<Frontend>>,
    new: &Resource<Frontend>,
) -> Change {
    let address = |frontend| view.frontend_address(frontend).unwrap_or_default();
    match old {
        None => Change::new(Action::Create, KIND, new.name.clone()).part(Part::Address),
        Some(old) => Change::new(Action::Update, KIND, new.name.clone())
            .part(Part::Address)
            .field("address", address(old), address(new))
            .impact(Impact::ChangesAddress),
    }
}
