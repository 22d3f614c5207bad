//! Decides on a network load balancer's subnets, its addresses in them, and its IP families.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, Part, Result, Setting};

use super::model::{Mapping, Network, Write};
use crate::load_balancers::annotations as a;
use crate::load_balancers::plan::Facts;
use crate::load_balancers::spec::{Kind, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do, listed};
use crate::load_balancers::subnets::{self, Subnet};

/// The subnets that discovery may choose from. aws-load-balancer-controller takes only those with
/// the role tag if there are any, and keeps an internal load balancer out of public ones.
fn candidates(facts: &Facts, spec: &Spec, internal: bool) -> Vec<Subnet> {
    let mut all = facts.seen.subnets.to_vec();
    if !spec.subnets.is_empty() {
        return all;
    }
    let mut prefer = |is_better: &dyn Fn(&Subnet) -> bool| {
        let is_usable = |it: &&Subnet| subnets::objection(facts.site, &all, it, internal).is_none();
        if all.iter().filter(is_usable).any(is_better) {
            all.retain(is_better);
        }
    };
    if spec.addresses.is_dual_stack() {
        prefer(&|subnet| subnet.ipv6_cidr.is_some());
    }
    if spec.external.is_some() {
        let has_role = |it: &Subnet| it.tags.contains_key(subnets::role(internal));
        prefer(&has_role);
        prefer(&|subnet| has_role(subnet) || subnet.public == Some(!internal));
    }
    all
}

/// The subnets that the Service asks for. Those that are `attached` keep their addresses.
pub(super) fn choose(
    facts: &Facts,
    spec: &Spec,
    internal: bool,
    attached: &[Mapping],
) -> Result<Vec<Mapping>> {
    let all = candidates(facts, spec, internal);
    let mut chosen = subnets::choose(facts.site, &all, &spec.subnets, internal, &[])?;
    if spec.external.is_some() && spec.subnets.is_empty() {
        chosen.sort_by_key(|subnet| &subnet.id);
    }
    let without_ipv6 = chosen.iter().find(|subnet| subnet.ipv6_cidr.is_none());
    if let Some(subnet) = without_ipv6.filter(|_| spec.addresses.is_dual_stack()) {
        let (name, id) = (a::ADDRESS_TYPE.name, &subnet.id);
        return Err(Error::unready(format!("{name}: the subnet {id} has no IPv6 range")));
    }
    // An address goes to the subnet that it lies in, and all else goes by its place in the list.
    let pick = |setting: &Setting, items: &[String], index: usize| {
        if !items.is_empty() && items.len() != chosen.len() {
            let (refusal, ids) = (setting.refuse(&listed(items)), chosen.iter().map(|it| &it.id));
            return Err(Error::unready(format!("{refusal}: the subnets are {}", listed(ids))));
        }
        let is_inside = |item: &&String| item.parse().is_ok_and(|it| chosen[index].contains(it));
        Ok(items.iter().find(is_inside).or(items.get(index)).cloned())
    };
    let mapping = |(index, subnet): (usize, &&Subnet)| {
        let addresses = &spec.addresses;
        let new = Mapping {
            subnet: subnet.id.clone(),
            eip: pick(&a::EIPS, &addresses.eips, index)?,
            private_ip: pick(&a::PRIVATE_IPS, &addresses.private_ips, index)?,
            ipv6: pick(&a::IPV6_ADDRESSES, &addresses.ipv6, index)?,
            source_nat_prefix: pick(
                &a::SOURCE_NAT_PREFIXES,
                &addresses.source_nat_prefixes,
                index,
            )?,
        };
        Ok(attached.iter().find(|old| old.subnet == subnet.id).cloned().unwrap_or(new))
    };
    chosen.iter().enumerate().map(mapping).collect()
}

/// Plans what can change on an existing load balancer. IPv6 comes before source NAT, and both
/// outlast the listeners that need them.
pub(super) fn follow(facts: &Facts, spec: &Spec, lb: &Network, plan: &mut Plan) -> Result<()> {
    let change =
        || Change::new(Action::Update, Kind::Network.to_string(), &lb.name).part(Part::Address);
    let dual_stack = spec.addresses.dual_stack.unwrap_or(lb.dual_stack);
    if dual_stack != lb.dual_stack {
        let kind = |on| if on { "dualstack" } else { "ipv4" };
        let change = change().field("IpAddressType", kind(lb.dual_stack), kind(dual_stack));
        let (stage, impact) = if dual_stack {
            (Stage::Configure, Impact::None)
        } else {
            (Stage::Tag, Impact::InterruptsTraffic)
        };
        plan.add(stage, Do(Write::SetDualStack(dual_stack)), [change.impact(impact)]);
    }
    let source_nat = dual_stack && spec.addresses.source_nat.unwrap_or(lb.source_nat);
    let (old, mut mappings) = (lb.subnets(), moved(facts, spec, lb, plan)?);
    let new: Vec<_> = mappings.iter().map(|mapping| mapping.subnet.clone()).collect();
    let has_moved = BTreeSet::from_iter(&old) != BTreeSet::from_iter(&new);
    if !has_moved && source_nat == lb.source_nat {
        return Ok(());
    }
    for (index, mapping) in mappings.iter_mut().enumerate() {
        let asked = spec.addresses.source_nat_prefixes.get(index).cloned();
        mapping.source_nat_prefix =
            mapping.source_nat_prefix.take().or(asked).filter(|_| source_nat);
    }
    let loses_subnet = old.iter().any(|id| !new.contains(id));
    let change = change()
        .field("Subnets", listed(if has_moved { &old } else { &new }), listed(&new))
        .field("EnablePrefixForIpv6SourceNat", lb.source_nat, source_nat)
        .impact(if loses_subnet { Impact::InterruptsTraffic } else { Impact::None });
    let stage = if lb.source_nat && !source_nat { Stage::Detach } else { Stage::Prepare };
    plan.add(stage, Do(Write::SetSubnets { mappings, source_nat }), [change]);
    Ok(())
}

/// Discovery never moves a load balancer, and names move only an external one.
fn moved(facts: &Facts, spec: &Spec, lb: &Network, plan: &mut Plan) -> Result<Vec<Mapping>> {
    if spec.subnets.is_empty() {
        return Ok(lb.mappings.clone());
    }
    if spec.external.is_some() {
        return choose(facts, spec, lb.internal, &lb.mappings);
    }
    let actual = lb.subnets();
    let named =
        subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, lb.internal, &actual);
    let named: Vec<_> = named.unwrap_or_default().into_iter().map(|subnet| &subnet.id).collect();
    if BTreeSet::from_iter(named.iter().copied()) != BTreeSet::from_iter(&actual) {
        let (name, actual) = (a::SUBNETS.name, listed(&actual));
        let why = format!(
            "{name}: the load balancer stays in {actual}; only a new Service can have others"
        );
        plan.overexposed("ImmutableSetting", why);
    }
    let mut mappings = lb.mappings.clone();
    mappings.sort_by_key(|mapping| named.iter().position(|id| **id == mapping.subnet));
    Ok(mappings)
}
