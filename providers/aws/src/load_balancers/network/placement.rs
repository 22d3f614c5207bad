//! Plans an NLB's subnets, its addresses in them, and its IP families.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, Part, Result, Setting};

use super::model::{Mapping, Network, Write};
use crate::load_balancers::annotations as a;
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{Kind, Spec, transports};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do, listed};
use crate::load_balancers::subnets::{self, Subnet};

/// The subnets that discovery may choose from. aws-load-balancer-controller takes only those with
/// the role tag if there are any, and keeps an internal load balancer out of public ones.
fn candidates(input: &PlanInput, spec: &Spec, internal: bool) -> Vec<Subnet> {
    let mut all = input.observed.subnets.to_vec();
    if !spec.subnets.is_empty() {
        return all;
    }
    let mut prefer = |is_better: &dyn Fn(&Subnet) -> bool| {
        let is_usable = |it: &&Subnet| subnets::objection(input.site, &all, it, internal).is_none();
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

fn lacks_ipv6(subnet: &Subnet) -> String {
    format!("{}: the subnet {} has no IPv6 range", a::ADDRESS_TYPE.name, subnet.id)
}

/// The subnets that the Service asks for. Those that are `attached` keep their addresses.
pub(super) fn choose(
    input: &PlanInput,
    spec: &Spec,
    internal: bool,
    attached: &[Mapping],
) -> Result<Vec<Mapping>> {
    let all = candidates(input, spec, internal);
    let mut chosen = subnets::choose(input.site, &all, &spec.subnets, internal, &[])?;
    if spec.external.is_some() && spec.subnets.is_empty() {
        chosen.sort_by_key(|subnet| &subnet.id);
    }
    let without_ipv6 = chosen.iter().find(|subnet| subnet.ipv6_cidr.is_none());
    if let Some(subnet) = without_ipv6.filter(|_| spec.addresses.is_dual_stack()) {
        return Err(Error::unready(lacks_ipv6(subnet)));
    }
    // An address goes to the subnet that contains it. Anything else is matched by list position.
    let pick = |setting: &Setting, items: &[String], index: usize| {
        if !items.is_empty() && items.len() != chosen.len() {
            let refusal = setting.refuse(&listed(items));
            let ids = chosen.iter().map(|it| &it.id);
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

/// A target group cannot change its IP family, which limits the load balancer's address type.
fn check_family(input: &PlanInput, spec: &Spec, dual_stack: bool) -> Result<()> {
    let has_ipv6 = super::has_ipv6_targets(input, spec);
    let why = if has_ipv6 && !dual_stack {
        "its target groups are of IPv6, so it must stay dual-stack"
    } else if !has_ipv6 && dual_stack && spec.listeners.iter().any(|it| it.carries("udp")) {
        "its target groups are of IPv4, and dual-stack UDP needs IPv6"
    } else {
        return Ok(());
    };
    Err(Error::invalid(format!("{}: {why}. Make a new Service", a::ADDRESS_TYPE.name)))
}

/// Plans subnet and address type changes on an existing NLB. Source NAT requires dual-stack, and a
/// UDP listener on a dual-stack NLB requires source NAT.
pub(super) fn sync(input: &PlanInput, spec: &Spec, lb: &Network, plan: &mut Plan) -> Result<()> {
    let change =
        || Change::new(Action::Update, Kind::Network.to_string(), &lb.name).part(Part::Address);
    let old = lb.subnets();
    let mut mappings = moved(input, spec, lb, plan)?;
    let new: Vec<_> = mappings.iter().map(|mapping| mapping.subnet.clone()).collect();
    let without_ipv6 = |ids: &[String]| {
        input.observed.subnets.iter().find(|it| ids.contains(&it.id) && it.ipv6_cidr.is_none())
    };
    let mut dual_stack = spec.addresses.dual_stack.unwrap_or(lb.dual_stack);
    if let Some(subnet) = without_ipv6(&new).filter(|_| dual_stack && !lb.dual_stack) {
        plan.unmet("IPv6NotServed", lacks_ipv6(subnet));
        dual_stack = false;
    }
    check_family(input, spec, dual_stack)?;
    // Changes that conflict with the old UDP listeners wait until those are deleted.
    let has_udp = lb.listeners.iter().any(|it| transports(&it.protocol).contains(&"udp"));
    let turns_dual_stack = dual_stack && !lb.dual_stack;
    let [first, second] = if has_udp && (turns_dual_stack || lb.source_nat) {
        [Stage::Detach, Stage::DeleteUnused]
    } else {
        [Stage::Configure, Stage::Prepare]
    };
    if dual_stack != lb.dual_stack {
        let kind = |on| if on { "dualstack" } else { "ipv4" };
        let change = change().field("IpAddressType", kind(lb.dual_stack), kind(dual_stack));
        let (stage, impact) =
            if dual_stack { (first, Impact::None) } else { (second, Impact::InterruptsTraffic) };
        plan.add(stage, Do(Write::SetDualStack(dual_stack)), [change.impact(impact)]);
    }
    // It leaves the subnets without IPv6 first, and gets source NAT in a later step.
    let moves_first = turns_dual_stack && without_ipv6(&old).is_some();
    let source_nat =
        dual_stack && !moves_first && spec.addresses.source_nat.unwrap_or(lb.source_nat);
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
    let stage = match (moves_first, turns_dual_stack) {
        (true, _) => Stage::Create,
        (_, true) => second,
        _ => first,
    };
    plan.add(stage, Do(Write::SetSubnets { mappings, source_nat }), [change]);
    Ok(())
}

/// The desired subnets. Discovery never moves an NLB, and the annotation moves only an external
/// one.
fn moved(input: &PlanInput, spec: &Spec, lb: &Network, plan: &mut Plan) -> Result<Vec<Mapping>> {
    if spec.subnets.is_empty() {
        return Ok(lb.mappings.clone());
    }
    if spec.external.is_some() {
        return choose(input, spec, lb.internal, &lb.mappings);
    }
    let actual = lb.subnets();
    let named =
        subnets::choose(input.site, &input.observed.subnets, &spec.subnets, lb.internal, &actual);
    let named: Vec<_> = named.unwrap_or_default().into_iter().map(|subnet| &subnet.id).collect();
    if BTreeSet::from_iter(named.iter().copied()) != BTreeSet::from_iter(&actual) {
        let name = a::SUBNETS.name;
        let actual = listed(&actual);
        let why = format!(
            "{name}: the load balancer stays in {actual}; only a new Service can have others"
        );
        plan.overexposed("ImmutableSetting", why);
    }
    let mut mappings = lb.mappings.clone();
    mappings.sort_by_key(|mapping| named.iter().position(|id| **id == mapping.subnet));
    Ok(mappings)
}
