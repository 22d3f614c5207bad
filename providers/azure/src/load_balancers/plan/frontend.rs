//! Which frontend a Service uses for each family: its own, or another's that has its address.

use std::net::IpAddr;

use cloud_api::{Error, Ingress, Result};
use serde_json::{Value, json};

use super::children::Children;
use super::{FRONTENDS, Facts, RULES, Side, Task, names, public_ip, rule};
use crate::arm::Json;
use crate::load_balancers::observe::Snapshot;
use crate::load_balancers::spec::{Spec, Stack};
use crate::machines::family_of;

pub(super) const KIND: &str = "frontend";
pub(crate) const PUBLIC_IP: &str = "properties/publicIPAddress/id";
const PRIVATE_IP: &str = "properties/privateIPAddress";
const SUBNET: &str = "properties/subnet/id";

/// The frontend's address. In a dry run it may be one that Azure has yet to choose.
pub(crate) fn address(snapshot: &Snapshot, frontend: &Value) -> Option<String> {
    match frontend.filled(PUBLIC_IP) {
        Some(id) => snapshot.own(id).map(public_ip::address),
        None => Some(address_or_pending(frontend.text(PRIVATE_IP), frontend.name())),
    }
}

pub(super) fn address_or_pending(address: &str, holder: &str) -> String {
    address.parse::<IpAddr>().map_or_else(|_| format!("(address of {holder})"), |ip| ip.to_string())
}

/// The frontend that exists for the stack. `own` and `all` are the Service's and everybody's.
fn find<'a>(
    facts: Facts,
    task: &Task,
    spec: &Spec,
    stack: &Stack,
    mut own: impl Iterator<Item = &'a Value>,
    all: impl Iterator<Item = &'a Value>,
) -> Result<Option<&'a Value>> {
    if spec.side == Side::Public {
        let id = public_ip::choose(facts, task, spec, stack)?;
        return Ok(own.chain(all).find(|frontend| frontend.is(PUBLIC_IP, &id)));
    }
    let subnet = facts.config.subnet_id(spec.subnet.as_deref())?;
    Ok(match stack.address {
        Some(ip) => own.chain(all).find(|frontend| frontend.text(PRIVATE_IP).parse() == Ok(ip)),
        None => own.find(|f| family_of(f) == stack.family && f.is(SUBNET, &subnet)),
    })
}

/// The observed frontend that the stack is to use.
pub(crate) fn observed<'a>(
    facts: Facts<'a>,
    task: &Task,
    spec: &Spec,
    stack: &Stack,
) -> Option<&'a Value> {
    let all = facts.snapshot.balancer(spec.side)?.items(FRONTENDS).iter();
    let own = all.clone().filter(|frontend| frontend.name().starts_with(&task.prefix));
    find(facts, task, spec, stack, own, all).ok()?
}

/// The address that the stack is to have, as far as it is known.
pub(crate) fn wanted_address(
    facts: Facts,
    task: &Task,
    spec: &Spec,
    stack: &Stack,
) -> Option<String> {
    if spec.side == Side::Public {
        let id = public_ip::choose(facts, task, spec, stack).ok()?;
        return facts.snapshot.own(&id).map(public_ip::address);
    }
    let requested = stack.address.map(|ip| ip.to_string());
    requested.or_else(|| address(facts.snapshot, observed(facts, task, spec, stack)?))
}

/// The addresses for the Service's status. One that lists the same keeps its order.
pub(crate) fn ingress(facts: Facts, task: &Task, spec: &Spec) -> Vec<Ingress> {
    let own = spec.stacks.iter().filter_map(|s| wanted_address(facts, task, spec, s)?.parse().ok());
    let all: Vec<_> = own.chain(spec.additional_ips.iter().copied()).map(Ingress::Ip).collect();
    let status = &task.service.ingress;
    let same = status.len() == all.len() && all.iter().all(|entry| status.contains(entry));
    if same { status.clone() } else { all }
}

/// The name of the stack's frontend among `frontends`.
pub(super) fn existing(
    facts: Facts,
    task: &Task,
    spec: &Spec,
    stack: &Stack,
    frontends: &Children,
) -> Result<Option<String>> {
    let found = find(facts, task, spec, stack, frontends.owned(&task.prefix), frontends.all())?;
    Ok(found.map(|frontend| frontend.name().to_owned()))
}

/// A frontend for a stack that has none. `taken` are the names that its other stacks use.
pub(super) fn build(
    facts: Facts,
    task: &Task,
    spec: &Spec,
    stack: &Stack,
    frontends: &Children,
    taken: &[String],
) -> Result<Value> {
    let base = names::frontend(&task.prefix, spec.subnet.as_deref());
    let [usual, _, spare] = names::variants(&base, stack);
    let name =
        if taken.iter().any(|name| name.eq_ignore_ascii_case(&usual)) { spare } else { usual };
    let rules = facts.snapshot.balancer(spec.side).map_or(&[][..], |lb| lb.items(RULES));
    let lodger = |r: &&Value| {
        rule::frontend_name(r).eq_ignore_ascii_case(&name) && names::owner(r.name()) != task.prefix
    };
    if let Some(rule) = frontends.get(&name).and_then(|_| rules.iter().find(lodger)) {
        return Err(Error::unready(format!(
            "the address of frontend {name} cannot change while the rule {} shares it",
            rule.name()
        )));
    }
    let mut frontend = json!({ "name": name });
    if spec.side == Side::Public {
        frontend.set(PUBLIC_IP, public_ip::choose(facts, task, spec, stack)?);
        return Ok(frontend);
    }
    let subnet = facts.config.subnet_id(spec.subnet.as_deref())?;
    // A frontend that was lost comes back at the address that clients know.
    let ranges = facts.snapshot.subnet_ranges(&subnet)?;
    let known =
        task.service.ingress.iter().filter_map(|entry| entry.to_string().parse().ok()).find(
            |ip: &IpAddr| {
                cloud_api::IpFamily::of(*ip) == stack.family
                    && ranges.iter().any(|range| range.contains(ip))
                    && !spec.additional_ips.contains(ip)
                    && !frontends.all().any(|other| other.text(PRIVATE_IP).parse() == Ok(*ip))
            },
        );
    let fixed = stack.address.or(known);
    frontend.set(SUBNET, subnet);
    frontend.set("properties/privateIPAddressVersion", stack.family.to_string());
    frontend.set(
        "properties/privateIPAllocationMethod",
        if fixed.is_some() { "Static" } else { "Dynamic" },
    );
    if let Some(ip) = fixed {
        frontend.set(PRIVATE_IP, ip.to_string());
    }
    // The zones of a frontend that exists cannot change.
    let zones = match frontends.get(&name) {
        Some(old) => old.texts("zones").map(str::to_owned).collect(),
        None => facts.snapshot.zones.clone()?,
    };
    if !zones.is_empty() {
        frontend.set("zones", zones);
    }
    Ok(frontend)
}
