//! The reads that must finish before a Service is planned, and before anything is written.

use std::collections::BTreeSet;

use cloud_api::{Ingress, Result};

use super::steps::Steps;
use super::task::Task;
use super::view::View;
use super::{Plan, names, pools, public_ip};
use crate::arm::is_forbidden;
use crate::load_balancers::annotations::PIP_GROUP;
use crate::load_balancers::call::Call;
use crate::load_balancers::spec::{Spec, named_group};
use crate::resource::Id;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::network::{PublicIp, Subnet};
use crate::resource::nsg::Nsg;

/// With up to this many Services, public IPs are read by ID in parallel with the list call. That
/// saves an edit a round trip. More Services are likely a resync, which needs only the list.
const MAX_TASKS_FOR_EARLY_GET: usize = 3;

/// Treats a 403 as empty: what we may not read has nothing of ours, and must not block a clean-up.
pub(super) fn unless_forbidden(read: Result<bool>) -> Result<bool> {
    read.or_else(|error| if is_forbidden(&error) { Ok(true) } else { Err(error) })
}

/// Whether enough has been read to plan the Service. All missing reads are requested at once.
pub(super) fn prerequisites(view: &View, task: &Task, steps: &mut Steps) -> Result<bool> {
    let mut known = true;
    for placement in &view.placements {
        known &= steps.read::<LoadBalancer>(&placement.id, task)?;
        // Only a read shows the private address that Azure assigned to a new frontend.
        let id = &placement.id;
        let own = &view.footprint(task.prefix()).frontends;
        let frontend = |name| view.balancer(placement)?.frontends.get(name);
        let mut own = own.iter().filter(|(it, _)| it == id).filter_map(|(_, name)| frontend(name));
        if placement.internal
            && view.state.has_stale_etag(id)
            && !view.state.is_writing(id)
            && own.any(|frontend| frontend.address().is_none())
        {
            known &= steps.confirm::<LoadBalancer>(id, task)?;
        }
    }
    if let Some(id) = &view.config.security_group_id {
        known &= steps.read::<Nsg>(id, task)?;
    }
    pools::read_ahead(view, task, steps);
    if task.is_members_only() {
        return Ok(known);
    }
    known &= public_ips(view, task, steps)?;
    if let Some(spec) = task.asked() {
        known &= zones(view, task, steps);
        known = known && subnet(view, task, spec, steps)?;
    }
    Ok(known)
}

fn public_ips(view: &View, task: &Task, steps: &mut Steps) -> Result<bool> {
    let config = view.config;
    let home = config.network_collection(&config.group, public_ip::COLLECTION);
    let group = named_group(task.service, &PIP_GROUP).unwrap_or(&config.group);
    let own = config.network_collection(group, public_ip::COLLECTION);
    let public = task.asked().filter(|spec| !spec.internal);
    let mut known = steps.list::<PublicIp>(&home, task)?;
    let listed = steps.list::<PublicIp>(&own, task);
    known &= if public.is_some() { listed? } else { unless_forbidden(listed)? };

    if task.leaves() {
        let name = names::public_ip(&config.cluster, task.prefix(), None);
        for suffix in ["", "-IPv6"].into_iter().take(task.service.ip_families.len()) {
            let id = own.join(format_args!("{name}{suffix}"));
            known &= unless_forbidden(steps.read::<PublicIp>(&id, task))?;
        }
    }
    if let Some(spec) = public
        .filter(|_| !task.is_new() && steps.pass.tasks().nth(MAX_TASKS_FOR_EARLY_GET).is_none())
    {
        for id in
            spec.stacks.iter().filter_map(|stack| public_ip::usual_id(view, task, spec, stack))
        {
            known &= steps.read::<PublicIp>(&id, task)?;
        }
    }
    // An IP that an earlier annotation put in another resource group is no longer on any frontend.
    let is_lost = |entry: &Ingress| {
        let address = entry.to_string();
        let footprint = view.footprint(task.prefix());
        let mut ips = footprint.attached_ips.iter().chain(&footprint.tagged_ips);
        !footprint.addresses_in_use.contains(&address)
            && !footprint.asked.contains(&address)
            && !ips.any(|id| view.public_ip_address(id).is_none_or(|other| other == address))
    };
    if task.leaves() || (known && task.service.ingress.iter().any(is_lost)) {
        let subscription = &config.network_subscription;
        let everywhere = format!("/subscriptions/{subscription}/providers/Microsoft.Network");
        let everywhere = Id::from(everywhere).join(public_ip::COLLECTION);
        known &= unless_forbidden(steps.list::<PublicIp>(&everywhere, task))?;
    }
    Ok(known)
}

/// Reads the region's zones. A failure matters only if a resource has to be created.
fn zones(view: &View, task: &Task, steps: &mut Steps) -> bool {
    let read =
        view.state.zones.as_ref().is_some_and(|(at, zones)| zones.is_ok() || *at >= task.since);
    let known = read || view.config.edge_zone.is_some();
    if !known {
        steps.ask(&"zones".into(), Call::Zones, task.uid(), steps.pass.now, false);
    }
    known
}

/// Reads the subnet if an internal frontend is missing, to recreate it at its old address.
fn subnet(view: &View, task: &Task, spec: &Spec, steps: &mut Steps) -> Result<bool> {
    let footprint = view.footprint(task.prefix());
    let is_lost = |entry: &Ingress| {
        let address = entry.to_string();
        !footprint.addresses_in_use.contains(&address) && !footprint.asked.contains(&address)
    };
    match view.config.subnet_id(spec.subnet.as_deref()) {
        Ok(id) if spec.internal && task.service.ingress.iter().any(is_lost) => {
            steps.read::<Subnet>(&id, task)
        }
        _ => Ok(true),
    }
}

impl Plan<'_> {
    /// A list result is enough to find that a Service needs nothing. Any other outcome, a write or
    /// an error, waits until the Service's public IPs have been confirmed by a GET.
    pub(super) fn confirm_public_ips(&mut self, steps: &mut Steps) {
        for task in self.tasks.iter().filter(|task| task.scope == cloud_api::Scope::Everything) {
            let refused = task.error.is_some() && task.wanted.spec.is_ok();
            if !refused && (task.is_members_only() || self.is_up_to_date(task)) {
                continue;
            }
            for id in self.public_ips_of(task) {
                match steps.confirm::<PublicIp>(&id, task) {
                    Ok(true) => {}
                    Ok(false) => drop(self.unconfirmed.insert(task.uid())),
                    Err(error) => self.fail(task, error),
                }
            }
        }
    }

    fn public_ips_of(&self, task: &Task) -> BTreeSet<Id> {
        let view = self.view;
        let footprint = view.footprint(task.prefix());
        let mut ids = &footprint.attached_ips | &task.held_ips;
        // A new one needs no read: its PUT fails if it exists.
        let is_fresh = |id: &Id| task.is_new() && view.state.any::<PublicIp>(id).is_none();
        ids.extend(task.public_ips.iter().filter(|id| !is_fresh(id)).cloned());
        for spec in task.wanted.spec.iter().filter(|_| !task.leaves()) {
            let named = spec.stacks.iter().filter(|stack| stack.public_ip_name.is_some());
            ids.extend(named.filter_map(|stack| public_ip::usual_id(view, task, spec, stack)));
        }
        ids
    }
}
