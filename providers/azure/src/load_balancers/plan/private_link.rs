//! Private link services: one for a frontend, configured by the Service that made it.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, IpFamily, Result, Warning};

use super::placing::Placed;
use super::reads::unless_forbidden;
use super::steps::Steps;
use super::task::Task;
use super::view::View;
use super::{Plan, frontend, names, public_ip};
use crate::arm::Condition;
use crate::load_balancers::annotations::LINK_GROUP;
use crate::load_balancers::call::Write;
use crate::load_balancers::spec::{PrivateLink, named_group};
use crate::resource::network::{
    IpAllocationMethod, IpConfiguration, IpVersion, PrivateLinkService, Subnet,
};
use crate::resource::{Id, Name, Reference, Resource, tags};

const KIND: &str = "private link service";
const OWNER: &str = "k8s-azure-owner-service";

type Link = Resource<PrivateLinkService>;

/// The collections that may have the Service's private link service, the desired one first.
pub(super) fn collections(view: &View, task: &Task) -> [Id; 2] {
    let usual = view.config.private_link_group.as_str();
    [named_group(task.service, &LINK_GROUP).unwrap_or(usual), usual]
        .map(|group| view.config.network_collection(group, "privateLinkServices"))
}

/// The private link service that may be on the frontend.
pub(super) fn on_frontend<'a>(view: &View<'a>, frontend: &Id) -> Option<(&'a Id, &'a Link)> {
    let mut all = view.state.all::<PrivateLinkService>();
    all.find(|(_, link)| link.frontends.iter().any(|it| it.id == *frontend))
}

fn check_ours(view: &View, link: &Link) -> Result<()> {
    let cluster = tags::find(&link.tags, public_ip::CLUSTER[0]).unwrap_or_default();
    if cluster.trim().eq_ignore_ascii_case(&view.config.cluster) {
        return Ok(());
    }
    Err(Error::unready(format!("the frontend has the {KIND} {}, which is not ours", link.name)))
}

/// The frontend that is to have the Service's private link service.
fn frontend_of(view: &View, task: &Task, spec: &Placed) -> Option<Id> {
    let index = spec.stacks.iter().position(|stack| stack.family == IpFamily::V4)?;
    let stack = spec.stacks.get(index)?;
    let ip = task.public_ips.get(index);
    let frontend = frontend::find(view, task, spec, stack, ip, view.balancer(&spec.placement)?)?;
    Some(spec.placement.frontend(&frontend.name))
}

fn other_owner<'a>(task: &Task, link: &'a Link) -> Option<&'a str> {
    tags::find(&link.tags, OWNER).filter(|it| !it.eq_ignore_ascii_case(&task.service.to_string()))
}

pub(super) fn warning(view: &View, task: &Task) -> Option<Warning> {
    let spec = task.spec().filter(|spec| spec.private_link.is_some())?;
    let (_, link) = on_frontend(view, &frontend_of(view, task, spec)?)?;
    let owner = other_owner(task, link)?;
    let message = format!("the {KIND} {} of this address is configured by {owner}", link.name);
    Some(Warning::new("IgnoredAnnotation", message))
}

impl Plan<'_> {
    /// Every outstanding change has a step, and so keeps its Service from being reported.
    pub(super) fn write_private_links(&mut self, steps: &mut Steps) {
        for task in self.active() {
            if let Err(error) =
                self.remove_links(task, steps).and_then(|()| self.ensure_link(task, steps))
            {
                self.fail(task, error);
            }
        }
    }

    /// Deletes in the order that Azure requires: connections, private link service, then frontend.
    fn remove_links(&self, task: &Task, steps: &mut Steps) -> Result<()> {
        for (placement, diff) in &task.diffs {
            for name in &diff.old_frontends {
                let mut listed = true;
                for collection in collections(self.view, task) {
                    listed &=
                        unless_forbidden(steps.list::<PrivateLinkService>(&collection, task))?;
                }
                let Some((id, link)) = on_frontend(self.view, &placement.frontend(name)) else {
                    continue;
                };
                if !listed || !steps.confirm::<PrivateLinkService>(id, task)? {
                    continue;
                }
                check_ours(self.view, link)?;
                if self.may_update_rules(task, placement)
                    && steps.is_writable::<PrivateLinkService>(id, &[task])
                {
                    let (write, change) = removal(id, link);
                    steps.write(write, task, change.impact(Impact::InterruptsTraffic));
                }
            }
        }
        Ok(())
    }

    fn ensure_link(&self, task: &Task, steps: &mut Steps) -> Result<()> {
        let view = self.view;
        let Some((spec, wanted)) = task.spec().and_then(|it| Some((it, it.private_link.as_ref()?)))
        else {
            return Ok(());
        };
        let [collection, usual] = collections(view, task);
        let listed = steps.list::<PrivateLinkService>(&collection, task)?
            & unless_forbidden(steps.list::<PrivateLinkService>(&usual, task))?;
        let frontend = frontend_of(view, task, spec).filter(|_| listed && self.is_serving(task));
        let Some(frontend) = frontend else { return Ok(()) };
        let name = wanted.name.clone().unwrap_or_else(|| format!("pls-{}", frontend.last()));
        let id = on_frontend(view, &frontend)
            .map_or_else(|| collection.join(&name), |(id, _)| id.clone());
        let subnet = view.config.subnet_id(wanted.subnet.as_deref().or(spec.subnet.as_deref()))?;
        let old = view.state.newest::<PrivateLinkService>(&id);
        let planned = plan(view, task, wanted, &id, &frontend, &subnet);
        let is_settled =
            old.is_some_and(|old| !old.provisioning().is_running()) && !view.state.is_writing(&id);
        if (is_settled && matches!(planned, Ok(None)))
            || !steps.confirm::<PrivateLinkService>(&id, task)?
        {
            return Ok(());
        }
        if steps.is_writable::<PrivateLinkService>(&id, &[task])
            && let Some(new) = planned?
            && open_subnet(view, task, &subnet, steps)?
        {
            let change = describe(old, &new);
            steps.write(Write::put(&id, old, new), task, change);
        }
        Ok(())
    }
}

fn removal(id: &Id, link: &Link) -> (Write, Change) {
    let mut rest = link.clone();
    let Some(connection) = rest.private_endpoint_connections.pop() else {
        let write = Write::delete(id, Condition::etag(link.etag.as_deref()));
        return (write, Change::new(Action::Delete, KIND, link.name.clone()));
    };
    let change = Change::new(Action::Delete, "private endpoint connection", connection.id.last());
    let write = Write::put(id, Some(link), rest);
    (Write { path: connection.id, body: None, condition: Condition::None, ..write }, change)
}

/// Whether the subnet allows NAT addresses. If not, plans to disable its network policies.
fn open_subnet(view: &View, task: &Task, id: &Id, steps: &mut Steps) -> Result<bool> {
    if !steps.read::<Subnet>(id, task)? {
        return Ok(false);
    }
    let missing = || Error::unready(format!("the subnet for the {KIND} does not exist"));
    let old = view.state.any::<Subnet>(id).ok_or_else(missing)?;
    let policies = &old.private_link_service_network_policies;
    if policies.is("Disabled") && !view.state.is_writing(id) && !view.state.is_busy(id) {
        return Ok(true);
    }
    if steps.is_writable::<Subnet>(id, &[task]) {
        let change = Change::new(Action::Update, "subnet", old.name.clone());
        let change = change.field("privateLinkServiceNetworkPolicies", policies, "Disabled");
        let mut new = old.clone();
        new.private_link_service_network_policies = "Disabled".into();
        steps.write(Write::put(id, Some(old), new), task, change);
    }
    Ok(false)
}

/// The desired private link service. `None` if it is up to date or is another Service's.
fn plan(
    view: &View,
    task: &Task,
    wanted: &PrivateLink,
    id: &Id,
    frontend: &Id,
    subnet: &Id,
) -> Result<Option<Link>> {
    let old = view.state.newest::<PrivateLinkService>(id);
    let mut link = old.cloned().unwrap_or_else(|| view.config.new_resource(id));
    match old {
        None => link.frontends = vec![Reference::to(frontend)],
        Some(old) if !old.frontends.iter().any(|it| it.id == *frontend) => {
            return Err(Error::unready(format!(
                "the {KIND} {} belongs to another frontend",
                old.name
            )));
        }
        Some(old) => check_ours(view, old)?,
    }
    if other_owner(task, &link).is_some() {
        return Ok(None);
    }
    if let Some(name) = wanted.name.as_ref().filter(|name| !link.name.is(name)) {
        return Err(Error::invalid(format!(
            "the {KIND} {} cannot be renamed to {name}",
            link.name
        )));
    }
    let mut policy = view.config.tags.clone();
    tags::set(&mut policy.tags, public_ip::CLUSTER[0], Some(&view.config.cluster));
    tags::set(&mut policy.tags, OWNER, Some(&task.service.to_string()));
    link.tags = policy.apply(&link.tags);

    // As in Go, a field is sent only once it has to differ from its default.
    let set = |field: &mut Option<Vec<String>>, words: &BTreeSet<String>| {
        if field.iter().flatten().cloned().collect::<BTreeSet<_>>() != *words {
            *field = Some(words.iter().cloned().collect());
        }
    };
    set(&mut link.fqdns, &wanted.fqdns);
    set(&mut link.visibility.subscriptions, &wanted.visibility);
    set(&mut link.auto_approval.subscriptions, &wanted.auto_approval);
    if link.enable_proxy_protocol.unwrap_or_default() != wanted.proxy_protocol {
        link.enable_proxy_protocol = Some(wanted.proxy_protocol);
    }
    let addresses = nat_addresses(wanted, subnet, &link.name);
    if NatAddress::all(&link.ip_configurations) != NatAddress::all(&addresses) {
        link.ip_configurations = addresses;
    }
    Ok(old.is_none_or(|old| *old != link || old.has_failed()).then_some(link))
}

fn describe(old: Option<&Link>, new: &Link) -> Change {
    let action = if old.is_some() { Action::Update } else { Action::Create };
    let none = Link::default();
    let old = old.unwrap_or(&none);
    let words = |list: &Option<Vec<String>>| list.as_deref().unwrap_or_default().join(" ");
    let [was, is] = [old, new].map(|link| {
        let all = NatAddress::all(&link.ip_configurations).into_iter();
        let show = |it: NatAddress| {
            format!("{} in {}", it.fixed.as_deref().unwrap_or("dynamic"), it.subnet)
        };
        all.map(show).collect::<Vec<_>>().join(", ")
    });
    let [was_on, is_on] = [old, new].map(|link| link.enable_proxy_protocol.unwrap_or_default());
    old.describe(Change::new(action, KIND, new.name.clone()), &new.tags)
        .field("fqdns", words(&old.fqdns), words(&new.fqdns))
        .field(
            "visibility/subscriptions",
            words(&old.visibility.subscriptions),
            words(&new.visibility.subscriptions),
        )
        .field(
            "autoApproval/subscriptions",
            words(&old.auto_approval.subscriptions),
            words(&new.auto_approval.subscriptions),
        )
        .field("enableProxyProtocol", was_on, is_on)
        .field("ipConfigurations", was, is)
}

fn nat_addresses(wanted: &PrivateLink, subnet: &Id, link: &Name) -> Vec<Resource<IpConfiguration>> {
    let build = |index: usize| {
        let fixed = wanted.static_addresses.get(index);
        let dynamic = || format!("-dynamic-{}", index - wanted.static_addresses.len());
        let tail = fixed.map_or_else(dynamic, |ip| format!("-static-{ip}"));
        let head = names::cut(&format!("{}-{link}", subnet.last()), 80 - tail.len());
        let allocation = fixed.map_or(IpAllocationMethod::Dynamic, |_| IpAllocationMethod::Static);
        let configuration = IpConfiguration {
            primary: Some(index == 0),
            private_ip: fixed.map(ToString::to_string).unwrap_or_default(),
            version: Some(IpVersion::IPv4),
            allocation: Some(allocation),
            subnet: Reference::to(subnet),
            ..IpConfiguration::default()
        };
        Resource::new((head + &tail).into(), configuration)
    };
    (0..wanted.address_count).map(build).collect()
}

/// The fields of a NAT address that are compared: not its name, nor a dynamic address.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NatAddress {
    /// It is static, and not the primary one.
    secondary: bool,
    fixed: Option<String>,
    subnet: Name,
}

impl NatAddress {
    fn all(configurations: &[Resource<IpConfiguration>]) -> Vec<Self> {
        let one = |it: &Resource<IpConfiguration>| {
            let is_static = it.allocation == Some(IpAllocationMethod::Static);
            Self {
                secondary: is_static && it.primary != Some(true),
                fixed: is_static.then(|| it.private_ip.clone()),
                subnet: it.subnet.id.last(),
            }
        };
        let mut all: Vec<_> = configurations.iter().map(one).collect();
        all.sort();
        all
    }
}
