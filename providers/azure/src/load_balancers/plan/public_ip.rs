//! Public IPs: which one a Service uses, which Services own it, and when it is released.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, Result, Service, Tags, Want, Warning};
use serde_json::json;

use super::steps::Steps;
use super::task::Task;
use super::view::View;
use super::{Plan, names};
use crate::arm::Condition;
use crate::load_balancers::annotations::PIP_GROUP;
use crate::load_balancers::call::Write;
use crate::load_balancers::spec::{Spec, Stack, named_group};
use crate::resource::id::segment;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::network::{DnsSettings, IpAllocationMethod, IpTag, PublicIp, version};
use crate::resource::{Id, Name, Reference, Resource, tags};

pub(crate) const COLLECTION: &str = "publicIPAddresses";
const KIND: &str = "public IP";
/// Each tag's key, and the one that older releases of the Go controller wrote.
type Key = [&'static str; 2];
const SERVICES: Key = ["k8s-azure-service", "service"];
pub(crate) const CLUSTER: Key = ["k8s-azure-cluster-name", "kubernetes-cluster-name"];
const LABEL_OWNER: Key = ["k8s-azure-dns-label-service", "kubernetes-dns-label-service"];

type Ip = Resource<PublicIp>;

fn tag(ip: &Ip, key: Key) -> Option<&str> {
    key.iter().find_map(|key| tags::find(&ip.tags, key)).filter(|value| !value.is_empty())
}

fn retag(ip: &mut Ip, [key, older]: Key, value: Option<&str>) {
    tags::set(&mut ip.tags, older, None);
    tags::set(&mut ip.tags, key, value);
}

fn set_holders(ip: &mut Ip, holders: &[Name]) {
    let names: Vec<_> = holders.iter().map(|name| &**name).collect();
    retag(ip, SERVICES, Some(names.join(",").as_str()).filter(|list| !list.is_empty()));
}

/// The Services of this cluster that the IP's tag lists. Empty if the IP is someone else's.
pub(crate) fn holders(ip: &Ip, cluster: &str) -> Vec<Name> {
    let listed = tag(ip, SERVICES).filter(|_| !is_foreign(ip, cluster)).unwrap_or_default();
    listed.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Name::from).collect()
}

fn is_foreign(ip: &Ip, cluster: &str) -> bool {
    tag(ip, CLUSTER).is_some_and(|name| !name.eq_ignore_ascii_case(cluster))
}

/// Whether anything other than our public load balancers uses the IP.
fn is_used_elsewhere(view: &View, ip: &Ip) -> bool {
    let user = &ip.ip_configuration.id;
    let is_ours = view.side(false).any(|placement| user.is_in(&placement.id));
    !ip.nat_gateway.id.is_empty() || (!user.is_empty() && !is_ours)
}

/// Whether it is certain that no one else serves anything at the IP.
pub(super) fn is_spare(view: &View, ip: &Ip) -> bool {
    !is_used_elsewhere(view, ip) && !is_foreign(ip, &view.config.cluster)
}

fn is_named_for(view: &View, service: &Service, id: &Id) -> bool {
    let own = names::public_ip(&view.config.cluster, &service.uid.cloud_name(), None);
    id.last().key().starts_with(&own.to_lowercase())
}

/// Whether a tag with the Service's name can mean this Service. In a resource group that it does
/// not use, it may mean a Service of the same name in another cluster of the same name.
pub(super) fn is_within_reach(view: &View, service: Option<&Service>, id: &Id) -> bool {
    let is_in = |group: &str| segment(id, "resourceGroups").eq_ignore_ascii_case(group);
    is_in(&view.config.group)
        || service.is_some_and(|service| {
            named_group(service, &PIP_GROUP).is_some_and(is_in) || is_named_for(view, service, id)
        })
}

/// The IPs that the Service may release. Tags identify a Service by name, so one that was deleted
/// and recreated shares them with its predecessor.
pub(super) fn held(view: &View, task: &Task) -> BTreeSet<Id> {
    let footprint = view.footprint(task.prefix());
    let name = Name::from(task.service.to_string());
    let mut ids = &footprint.tagged_ips | &footprint.attached_ips;
    ids.retain(|id| {
        let mut versions = view.state.versions::<PublicIp>(id).into_iter().flatten();
        let Some(ip) = versions.find(|ip| holders(ip, &view.config.cluster).contains(&name)) else {
            return false;
        };
        if is_named_for(view, task.service, id) && !task.leaves() {
            return true;
        }
        let claims = |other: &Service| {
            let asks = |spec: Spec| {
                spec.stacks.iter().any(|stack| {
                    stack.public_ip_name.as_ref().is_some_and(|it| ip.name.is(it))
                        || stack.address.is_some_and(|it| ip.ip_address.parse() == Ok(it))
                })
            };
            is_named_for(view, other, id)
                || (other.want == Want::Present
                    && Spec::parse(other, view.config).0.is_ok_and(asks))
        };
        let is_namesake = |other: &Service| {
            other.name == task.service.name
                && other.namespace == task.service.namespace
                && other.uid != task.service.uid
        };
        let is_anothers = is_used_elsewhere(view, ip) && !is_named_for(view, task.service, id);
        !is_anothers && !view.cluster.services.values().any(|it| is_namesake(it) && claims(it))
    });
    ids
}

/// The ID of the stack's public IP, if it can be derived without reading Azure.
pub(super) fn usual_id(view: &View, task: &Task, spec: &Spec, stack: &Stack) -> Option<Id> {
    let collection = view.config.network_collection(&spec.public_ip_group, COLLECTION);
    let [usual, ..] = own_names(view, task, stack);
    match &stack.public_ip_name {
        Some(name) => Some(collection.join(name)),
        None => {
            (stack.address.is_none() || stack.prefix_id.is_some()).then(|| collection.join(usual))
        }
    }
}

fn own_names(view: &View, task: &Task, stack: &Stack) -> [Name; 3] {
    let base = names::public_ip(&view.config.cluster, task.prefix(), stack.prefix_id.as_deref());
    names::variants(&base, stack)
}

/// The public IP of each stack. Only an IP that we create for the Service may not exist yet.
pub(super) fn choose_all(view: &View, task: &Task, spec: &Spec) -> Result<Vec<Id>> {
    let stacks = spec.stacks.iter().filter(|_| !spec.internal);
    let choose = |stack| {
        let id = choose(view, task, spec, stack)?;
        view.state.check_read(&id, task.since)?;
        if view.state.any::<PublicIp>(&id).is_some_and(Ip::is_basic) {
            let message = format!("{} is a Basic public IP: upgrade it to Standard", id.last());
            return Err(Error::unready(message));
        }
        Ok(id)
    };
    stacks.map(choose).collect()
}

/// As in Go, the precedence is: name, then prefix, then address.
fn choose(view: &View, task: &Task, spec: &Spec, stack: &Stack) -> Result<Id> {
    let group = &spec.public_ip_group;
    let collection = view.config.network_collection(group, COLLECTION);
    let family_at = |id: &Id| view.state.any::<PublicIp>(id).map(|ip| ip.family());
    let missing =
        |what: &str| Error::unready(format!("the resource group {group} has no public IP {what}"));
    if let Some(name) = &stack.public_ip_name {
        let id = collection.join(name);
        view.state.check_read(&id, task.since)?;
        return match family_at(&id) {
            Some(family) if family == stack.family => Ok(id),
            Some(_) => Err(Error::unready(format!("the public IP {name} is not {}", stack.family))),
            None => Err(missing(name)),
        };
    }
    if let Some(wanted) = stack.address.filter(|_| stack.prefix_id.is_none()) {
        let mut all = view.state.all::<PublicIp>();
        let found =
            all.find(|(id, ip)| ip.ip_address.parse() == Ok(wanted) && id.is_in(&collection));
        return found.map(|(id, _)| id.clone()).ok_or_else(|| missing(&wanted.to_string()));
    }
    let ids = own_names(view, task, stack).map(|name| collection.join(name));
    let chosen = ids.iter().find(|id| family_at(id) == Some(stack.family));
    let chosen = chosen.or_else(|| ids.iter().find(|id| family_at(id).is_none()));
    chosen.cloned().ok_or_else(|| Error::unready(format!("the name {} is taken", ids[0].last())))
}

fn ip_tags(ip: &PublicIp) -> Tags {
    ip.ip_tags.iter().map(|it| (it.ip_tag_type.clone(), it.tag.clone())).collect()
}

/// The Service's public IPs that must be recreated, because their ipTags cannot change in place.
pub(super) fn outdated(view: &View, task: &Task, spec: &Spec) -> Result<Vec<Id>> {
    let mut outdated = Vec::new();
    let Some(wanted) = spec.ip_tags.as_ref().filter(|_| !view.config.mutable_ip_tags) else {
        return Ok(outdated);
    };
    for (id, stack) in task.public_ips.iter().zip(&spec.stacks) {
        let Some(ip) = view.state.any::<PublicIp>(id) else { continue };
        let holders = holders(ip, &view.config.cluster);
        if holders.is_empty() || *wanted == ip_tags(ip) {
            continue;
        }
        let is_shared = holders != [task.service.to_string().into()]
            || is_used_elsewhere(view, ip)
            || users(view, id).iter().any(|rule| names::owner(rule) != *task.prefix());
        if is_shared || stack.address.is_some() || stack.public_ip_name.is_some() {
            return Err(Error::unready(format!(
                "changing the IP tags would replace {}, which is shared or was requested by name \
                 or address",
                ip.name
            )));
        }
        outdated.push(id.clone());
    }
    Ok(outdated)
}

/// The names of the rules on the frontend that has the IP.
fn users<'a>(view: &View<'a>, id: &Id) -> Vec<&'a Name> {
    let versions = view.side(false).flat_map(|it| view.state.versions::<LoadBalancer>(&it.id));
    let users = |it: &'a Resource<LoadBalancer>| Some(it.users_of(&it.frontend_with(id)?.name));
    versions.flatten().filter_map(users).flatten().collect()
}

/// The desired state of the IP.
fn wanted(view: &View, task: &Task, spec: &Spec, stack: &Stack, id: &Id) -> Result<Ip> {
    let config = view.config;
    let old = view.state.newest::<PublicIp>(id);
    let mut ip = match old {
        Some(old) => old.clone(),
        None => {
            let mut ip = config.new_resource::<PublicIp>(id).with_standard_sku();
            ip.zones = view.zones()?;
            ip.allocation = Some(IpAllocationMethod::Static);
            ip.version = Some(version(stack.family));
            ip.prefix = Reference::to(&stack.prefix_id.as_deref().unwrap_or_default().into());
            ip
        }
    };
    let service = Name::from(task.service.to_string());
    let mut holders = holders(&ip, &config.cluster);
    let ours = old.is_none() || !holders.is_empty();
    if ours {
        if !holders.contains(&service) {
            holders.push(service.clone());
            set_holders(&mut ip, &holders);
            retag(&mut ip, CLUSTER, Some(&config.cluster));
        }
        let mut policy = config.tags.clone();
        tags::overlay(&mut policy.tags, &spec.public_ip_tags);
        // Keep unknown tags on a shared IP: another Service may have set them.
        policy.kept = policy.kept.filter(|_| holders.len() == 1);
        for key in [SERVICES, CLUSTER, LABEL_OWNER].as_flattened() {
            tags::set(&mut policy.tags, key, None);
        }
        ip.tags = policy.apply(&ip.tags);
        if let Some(wanted) = spec.ip_tags.clone().filter(|wanted| *wanted != ip_tags(&ip)) {
            let entry = |(ip_tag_type, tag)| IpTag { ip_tag_type, tag, ..IpTag::default() };
            ip.ip_tags = wanted.into_iter().map(entry).collect();
        }
    }
    let label = spec.dns_label.as_deref().filter(|it| !ip.dns_settings.domain_name_label.is(it));
    if let Some(label) = label {
        if let Some(owner) = tag(&ip, LABEL_OWNER).filter(|owner| !service.is(owner)) {
            return Err(Error::unready(format!("the DNS label of {} is set by {owner}", ip.name)));
        }
        ip.dns_settings.domain_name_label = label.into();
        if label.is_empty() {
            ip.dns_settings = DnsSettings::default();
        }
        if ours {
            retag(&mut ip, LABEL_OWNER, Some(&*service).filter(|_| !label.is_empty()));
        }
    }
    Ok(ip)
}

fn describe(old: Option<&Ip>, new: &Ip) -> Change {
    let action = if old.is_some() { Action::Update } else { Action::Create };
    let none = Ip::default();
    let old = old.unwrap_or(&none);
    old.describe(Change::new(action, KIND, new.name.clone()), &new.tags)
        .field("ipTags", json!(ip_tags(old)), json!(ip_tags(new)))
        .field(
            "domainNameLabel",
            &old.dns_settings.domain_name_label,
            &new.dns_settings.domain_name_label,
        )
}

/// The writes that bring the Service's public IPs to their desired state.
pub(super) fn edits<'a>(view: &View, task: &'a Task) -> Result<Vec<(&'a Id, Ip)>> {
    let mut edits = Vec::new();
    let Some(spec) = task.spec() else { return Ok(edits) };
    for (id, stack) in task.public_ips.iter().zip(&spec.stacks) {
        let new = wanted(view, task, spec, stack, id)?;
        if view.state.newest(id).is_none_or(|old| *old != new || old.has_failed()) {
            edits.push((id, new));
        }
    }
    Ok(edits)
}

/// The IPs that the Service owns and no longer needs. If it is the last owner and another Service's
/// rule uses the IP, the IP stays: that Service may be this one, recreated.
pub(super) fn unwanted<'a>(view: &View, task: &'a Task) -> Vec<&'a Id> {
    let is_taken_over = |id: &Id| {
        let is_others =
            |rule: &&Name| names::is_of_a_service(rule) && names::owner(rule) != *task.prefix();
        view.state.any(id).is_some_and(|ip| holders(ip, &view.config.cluster).len() == 1)
            && users(view, id).iter().any(is_others)
    };
    let held = task.held_ips.iter().filter(|_| !task.is_members_only());
    held.filter(|id| !task.public_ips.contains(id) && !is_taken_over(id)).collect()
}

/// Whether the IP is on a frontend or anything else, so that it cannot be deleted.
fn is_in_use(view: &View, id: &Id, ip: &Ip) -> bool {
    let mut balancers = view.side(false).filter_map(|placement| view.balancer(placement));
    is_used_elsewhere(view, ip) || balancers.any(|it| it.frontend_with(id).is_some())
}

/// Warns of IPs that were created for the Service and could not be deleted, as others use them.
pub(super) fn warnings(view: &View, task: &Task) -> Vec<Warning> {
    let left = view.state.all::<PublicIp>().filter(|(id, ip)| {
        view.state.has_stale_etag(id)
            && !task.public_ips.contains(id)
            && holders(ip, &view.config.cluster).is_empty()
            && is_named_for(view, task.service, id)
    });
    let message =
        |ip: &Ip| format!("the public IP {} is left to whatever else still uses it", ip.name);
    left.map(|(_, ip)| Warning::new("PublicIPInUse", message(ip))).collect()
}

impl Plan<'_> {
    pub(super) fn write_public_ips(&mut self, steps: &mut Steps) {
        let view = self.view;
        for task in self.active() {
            let edits = edits(view, task).unwrap_or_else(|error| {
                self.fail(task, error);
                Vec::new()
            });
            for (id, new) in edits {
                if steps.is_writable::<PublicIp>(id, &[task]) {
                    let old = view.state.newest(id);
                    let change = describe(old, &new);
                    steps.write(Write::put(id, old, new), task, change);
                }
            }
            for id in unwanted(view, task) {
                if self.may_release(task, id) && steps.is_writable::<PublicIp>(id, &[task]) {
                    release(view, task, id, steps);
                }
            }
        }
    }
}

/// Removes the Service from the IP's tags. The last owner deletes the IP.
fn release(view: &View, task: &Task, id: &Id, steps: &mut Steps) {
    let Some(old) = view.state.newest::<PublicIp>(id) else { return };
    let service = Name::from(task.service.to_string());
    let mut others = holders(old, &view.config.cluster);
    others.retain(|name| *name != service);
    if others.is_empty() && !is_in_use(view, id, old) {
        let change =
            Change::new(Action::Delete, KIND, old.name.clone()).impact(Impact::ChangesAddress);
        return steps.write(Write::delete(id, Condition::etag(old.etag.as_deref())), task, change);
    }
    let mut new = old.clone();
    set_holders(&mut new, &others);
    if tag(old, LABEL_OWNER).is_some_and(|owner| service.is(owner)) {
        retag(&mut new, LABEL_OWNER, None);
    }
    let change = describe(Some(old), &new);
    steps.write(Write::put(id, Some(old), new), task, change);
}
