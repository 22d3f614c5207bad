//! Plans the changes to a network load balancer.

use std::collections::BTreeSet;

use cloud_api::{Result, Tags};

use super::model::{Network, Write};
use super::{listeners, placement, target_groups};
use crate::load_balancers::annotations::GROUPS;
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{Kind, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do};
use crate::load_balancers::{external, node_rules, own_group};

pub(in crate::load_balancers) fn ensure(
    input: &PlanInput,
    spec: &Spec,
    plan: &mut Plan,
) -> Result<()> {
    let new_tags = input.new_tags(spec);
    let mut lb = match &input.observed.network {
        Some(lb) => {
            input.check_scheme(spec, lb.internal, plan);
            placement::sync(input, spec, lb, plan)?;
            lb.clone()
        }
        None => create(input, spec, plan)?,
    };
    if input.observed.network.is_some() {
        lb.groups = attach_groups(input, spec, &lb, &new_tags, plan)?;
    }
    check_sources(input, spec, &lb, plan);
    if let Some((_, changed, change)) = input.attribute_changes(spec) {
        plan.add(Stage::Configure, Do(Write::SetAttributes(changed)), [change]);
    }
    let (kept, held) = listeners::ensure(input, spec, &lb, plan);
    target_groups::remove_others(input, &kept, plan);
    if !new_tags.is_empty() {
        retag(input, &lb, &new_tags, plan);
    }
    if spec.external.is_some() {
        external::allow_on_nodes(input, Some(spec), &lb, plan);
        external::release_backend_group(input, plan);
    } else {
        node_rules::for_network(
            input,
            Some(spec),
            ranges(input, Some(spec), &lb).as_deref(),
            &held,
            plan,
        );
    }
    Ok(())
}

/// Syncs only the members. `spec` is used for the Node rules only if it matches the target groups.
pub(in crate::load_balancers) fn sync_members(
    input: &PlanInput,
    spec: Option<&Spec>,
    plan: &mut Plan,
) {
    let Some(lb) = &input.observed.network else { return };
    if lb.stack.is_some() && external::shares_its_targets(input.service) {
        return;
    }
    let attached: Vec<_> =
        input.observed.target_groups.iter().filter(|g| g.balancer.is_some()).collect();
    for group in &attached {
        target_groups::plan_members(input, group, plan);
    }
    let spec =
        spec.filter(|it| it.kind == Kind::Network && it.external.is_some() == lb.stack.is_some());
    if lb.stack.is_some() {
        return external::allow_on_nodes(input, spec, lb, plan);
    }
    let actual: BTreeSet<_> =
        attached.iter().map(|g| (g.port, &g.protocol, g.probe.port)).collect();
    let spec = spec.filter(|spec| {
        let wanted =
            spec.listeners.iter().map(|l| (l.node_port, &l.node_protocol, spec.probe.port));
        actual == wanted.collect()
    });
    node_rules::for_network(input, spec, ranges(input, spec, lb).as_deref(), &[], plan);
}

/// The listeners are deleted with the load balancer.
pub(in crate::load_balancers) fn delete(input: &PlanInput, plan: &mut Plan) {
    if let Some(lb) = &input.observed.network {
        if let Some(lifted) = external::disabled_protection(input).filter(|_| lb.stack.is_some()) {
            plan.add(Stage::Configure, Do(Write::SetAttributes(lifted)), []);
        }
        let change = input.deletion(Kind::Network, &lb.hostname);
        plan.add(Stage::Deregister, Do(Write::Delete(lb.name.clone())), [change]);
    }
    target_groups::remove_others(input, &[], plan);
}

/// The CIDRs of the NLB's subnets in its targets' IP family, if all of them are known.
fn ranges<'a>(input: &PlanInput<'a>, spec: Option<&Spec>, lb: &Network) -> Option<Vec<&'a str>> {
    let ipv6 = target_groups::has_ipv6_targets(input, spec?);
    let ids = lb.subnets();
    let own = input.observed.subnets.iter().filter(|subnet| ids.contains(&subnet.id));
    let ranges: Vec<_> = own.filter_map(|subnet| subnet.range(ipv6)).collect();
    (!ranges.is_empty() && ranges.len() == ids.len()).then_some(ranges)
}

fn create(input: &PlanInput, spec: &Spec, plan: &mut Plan) -> Result<Network> {
    let mappings = placement::choose(input, spec, spec.exposure.internal, &[])?;
    // An NLB cannot get a security group later, so it gets one now if Node rules would not be
    // enough.
    let needs_group = input.site.config.managed_nlb_groups
        || !spec.groups.is_empty()
        || spec.addresses.is_dual_stack()
        || (spec.exposure.is_restricted && why_not_on_nodes(input, spec).is_some());
    let groups = if spec.external.is_some() {
        external::check_creation(input, spec)?;
        external::attachable(input, spec, &Tags::new(), plan)?
    } else if needs_group {
        own_group::attachable(input, spec, &Tags::new(), plan)?
    } else {
        own_group::remove(input, Kind::Network, plan);
        Vec::new()
    };
    let lb = Network {
        name: input.name.clone(),
        vpc: input.site.vpc.clone(),
        stack: spec.external.as_ref().map(|_| input.service.to_string()),
        internal: spec.exposure.internal,
        dual_stack: spec.addresses.is_dual_stack(),
        source_nat: spec.addresses.source_nat == Some(true),
        mappings,
        groups,
        ..Network::default()
    };
    let mut change = input.creation(spec, &lb.subnets(), &lb.groups);
    if lb.dual_stack {
        change = change.field("IpAddressType", "", "dualstack");
    }
    let tags = input.tags(spec, "LoadBalancer", &spec.user_tags);
    plan.add(Stage::Create, Do(Write::Create { lb: Box::new(lb.clone()), tags }), [change]);
    Ok(lb)
}

/// Why rules in the Nodes' security groups cannot enforce the source ranges.
fn why_not_on_nodes(input: &PlanInput, spec: &Spec) -> Option<&'static str> {
    let is_off = spec.external.as_ref().is_some_and(|it| it.manages_rules == Some(false));
    let stays_dual_stack = spec.addresses.dual_stack.is_none()
        && input.observed.network.as_ref().is_some_and(|lb| lb.dual_stack);
    if spec.hides_clients() || stays_dual_stack {
        Some("its targets do not see the addresses of all clients")
    } else if input.site.config.leave_node_groups || is_off {
        Some("the Nodes' groups may not be edited")
    } else {
        None
    }
}

fn check_sources(input: &PlanInput, spec: &Spec, lb: &Network, plan: &mut Plan) {
    let obstacle = why_not_on_nodes(input, spec);
    if let Some(why) = obstacle.filter(|_| lb.groups.is_empty()) {
        let why = format!("the load balancer has no security group, and {why}. Make a new Service");
        input.cannot_restrict(spec, &why, plan);
    } else if !spec.groups.is_empty()
        && !lb.groups.is_empty()
        && (obstacle.is_some() || spec.external.is_some())
    {
        input.cannot_restrict(spec, own_group::USERS_GROUPS, plan);
    }
}

/// Plans the NLB's security groups, and returns those that it will have.
fn attach_groups(
    input: &PlanInput,
    spec: &Spec,
    lb: &Network,
    new_tags: &Tags,
    plan: &mut Plan,
) -> Result<Vec<String>> {
    let has_own =
        own_group::find(input, Kind::Network).is_some_and(|own| lb.groups.contains(&own.id));
    let groups = if lb.groups.is_empty() {
        own_group::remove(input, Kind::Network, plan);
        if !spec.groups.is_empty() {
            let why =
                "a network load balancer that was made without security groups cannot get any";
            plan.overexposed("ImmutableSetting", format!("{}: {why}", GROUPS.name));
        }
        Vec::new()
    } else if spec.external.is_some() {
        external::attachable(input, spec, new_tags, plan)?
    } else if input.site.config.managed_nlb_groups || !spec.groups.is_empty() {
        own_group::attachable(input, spec, new_tags, plan)?
    } else {
        // `NLBSecurityGroupMode` is off, but our group may still be attached and needs its rules.
        if has_own {
            own_group::attachable(input, spec, new_tags, plan)?;
        }
        lb.groups.clone()
    };
    let exempts_private_link = spec.external.as_ref().and_then(|it| it.exempts_private_link);
    let exempts = exempts_private_link.unwrap_or(lb.exempts_private_link);
    let is_same = BTreeSet::from_iter(&groups) == BTreeSet::from_iter(&lb.groups);
    if !groups.is_empty() && (!is_same || exempts != lb.exempts_private_link) {
        let old = if is_same { &groups } else { &lb.groups };
        let change = input.security_group_change(Kind::Network, old, &groups);
        let change = change.field("FiltersPrivateLink", !lb.exempts_private_link, !exempts);
        let write = Write::SetGroups { ids: groups.clone(), exempts_private_link };
        plan.add(Stage::Create, Do(write), [change]);
    }
    Ok(groups)
}

/// Only the load balancer's tags are diffed, so it is tagged after its target groups and listeners.
fn retag(input: &PlanInput, lb: &Network, tags: &Tags, plan: &mut Plan) {
    let groups = input.observed.target_groups.iter().map(|group| group.arn.clone());
    let related = groups.chain(lb.listeners.iter().map(|listener| listener.arn.clone()));
    let change = input.tag_change(&input.name, tags);
    plan.add(Stage::Tag, Do(Write::Tag(related.collect(), tags.clone())), [change]);
}
