//! Decides what to change on a network load balancer.

use std::collections::BTreeSet;

use cloud_api::{Result, Tags};

use super::model::{Network, Write};
use super::{listeners, placement, target_groups};
use crate::load_balancers::annotations::GROUPS;
use crate::load_balancers::plan::Facts;
use crate::load_balancers::spec::{Kind, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do};
use crate::load_balancers::{external, node_rules, own_group};

pub(in crate::load_balancers) fn ensure(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<()> {
    let new_tags = facts.new_tags(spec);
    let mut lb = match &facts.seen.network {
        Some(lb) => {
            facts.check_scheme(spec, lb.internal, plan);
            placement::follow(facts, spec, lb, plan)?;
            lb.clone()
        }
        None => create(facts, spec, plan)?,
    };
    if facts.seen.network.is_some() {
        lb.groups = attach_groups(facts, spec, &lb, &new_tags, plan)?;
    }
    check_sources(facts, spec, &lb, plan);
    if let Some((_, changed, change)) = facts.attribute_changes(spec) {
        plan.add(Stage::Configure, Do(Write::SetAttributes(changed)), [change]);
    }
    let (kept, held) = listeners::ensure(facts, spec, &lb, plan);
    target_groups::remove_others(facts, &kept, plan);
    if !new_tags.is_empty() {
        retag(facts, &lb, &new_tags, plan);
    }
    if spec.external.is_some() {
        external::admit_on_nodes(facts, Some(spec), &lb, plan);
        external::release_backend_group(facts, plan);
    } else {
        node_rules::for_network(
            facts,
            Some(spec),
            ranges(facts, Some(spec), &lb).as_deref(),
            &held,
            plan,
        );
    }
    Ok(())
}

/// `spec` is used for the node rules only while it agrees with the target groups.
pub(in crate::load_balancers) fn follow_nodes(facts: &Facts, spec: Option<&Spec>, plan: &mut Plan) {
    let Some(lb) = &facts.seen.network else { return };
    if lb.stack.is_some() && external::shares_its_targets(facts.service) {
        return;
    }
    let attached: Vec<_> =
        facts.seen.target_groups.iter().filter(|g| g.balancer.is_some()).collect();
    for group in &attached {
        target_groups::move_members(facts, group, plan);
    }
    let spec =
        spec.filter(|it| it.kind == Kind::Network && it.external.is_some() == lb.stack.is_some());
    if lb.stack.is_some() {
        return external::admit_on_nodes(facts, spec, lb, plan);
    }
    let actual: BTreeSet<_> =
        attached.iter().map(|g| (g.port, &g.protocol, g.probe.port)).collect();
    let spec = spec.filter(|spec| {
        let wanted =
            spec.listeners.iter().map(|l| (l.node_port, &l.node_protocol, spec.probe.port));
        actual == wanted.collect()
    });
    node_rules::for_network(facts, spec, ranges(facts, spec, lb).as_deref(), &[], plan);
}

/// The listeners go with the load balancer.
pub(in crate::load_balancers) fn delete(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.network {
        if let Some(lifted) = external::lifted_protection(facts).filter(|_| lb.stack.is_some()) {
            plan.add(Stage::Configure, Do(Write::SetAttributes(lifted)), []);
        }
        let change = facts.deletion(Kind::Network, &lb.hostname);
        plan.add(Stage::Leave, Do(Write::Delete(lb.name.clone())), [change]);
    }
    target_groups::remove_others(facts, &[], plan);
}

/// The ranges of the load balancer's subnets in its targets' family, if the listing shows them all.
fn ranges<'a>(facts: &Facts<'a>, spec: Option<&Spec>, lb: &Network) -> Option<Vec<&'a str>> {
    let (ipv6, ids) = (target_groups::has_ipv6_targets(facts, spec?), lb.subnets());
    let own = facts.seen.subnets.iter().filter(|subnet| ids.contains(&subnet.id));
    let ranges: Vec<_> = own.filter_map(|subnet| subnet.range(ipv6)).collect();
    (!ranges.is_empty() && ranges.len() == ids.len()).then_some(ranges)
}

fn create(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<Network> {
    let mappings = placement::choose(facts, spec, spec.exposure.internal, &[])?;
    // A group cannot be added later, so it gets one if the Nodes' rules could not do the job.
    let needs_group = facts.site.config.managed_nlb_groups
        || !spec.groups.is_empty()
        || spec.addresses.is_dual_stack()
        || (spec.exposure.is_restricted && why_not_on_nodes(facts, spec).is_some());
    let groups = if spec.external.is_some() {
        external::check_creation(facts, spec)?;
        external::attachable(facts, spec, &Tags::new(), plan)?
    } else if needs_group {
        own_group::attachable(facts, spec, &Tags::new(), plan)?
    } else {
        own_group::remove(facts, Kind::Network, plan);
        Vec::new()
    };
    let lb = Network {
        name: facts.name.clone(),
        stack: spec.external.as_ref().map(|_| facts.service.to_string()),
        internal: spec.exposure.internal,
        dual_stack: spec.addresses.is_dual_stack(),
        source_nat: spec.addresses.source_nat == Some(true),
        mappings,
        groups,
        ..Network::default()
    };
    let mut change = facts.creation(spec, &lb.subnets(), &lb.groups);
    if lb.dual_stack {
        change = change.field("IpAddressType", "", "dualstack");
    }
    let tags = facts.tags(spec, "LoadBalancer", &spec.user_tags);
    plan.add(Stage::Make, Do(Write::Create { lb: Box::new(lb.clone()), tags }), [change]);
    Ok(lb)
}

/// Why rules in the Nodes' groups cannot keep other sources out.
fn why_not_on_nodes(facts: &Facts, spec: &Spec) -> Option<&'static str> {
    let is_off = spec.external.as_ref().is_some_and(|it| it.manages_rules == Some(false));
    if spec.hides_clients() {
        Some("its targets do not see the addresses of all clients")
    } else if facts.site.config.leave_node_groups || is_off {
        Some("the Nodes' groups may not be edited")
    } else {
        None
    }
}

fn check_sources(facts: &Facts, spec: &Spec, lb: &Network, plan: &mut Plan) {
    let obstacle = why_not_on_nodes(facts, spec);
    if let Some(why) = obstacle.filter(|_| lb.groups.is_empty()) {
        let why = format!("the load balancer has no security group, and {why}. Make a new Service");
        facts.cannot_restrict(spec, &why, plan);
    } else if !spec.groups.is_empty()
        && !lb.groups.is_empty()
        && (obstacle.is_some() || spec.external.is_some())
    {
        facts.cannot_restrict(spec, own_group::USERS_GROUPS, plan);
    }
}

/// Gives the groups that the load balancer will have.
fn attach_groups(
    facts: &Facts,
    spec: &Spec,
    lb: &Network,
    new_tags: &Tags,
    plan: &mut Plan,
) -> Result<Vec<String>> {
    let has_own =
        own_group::find(facts, Kind::Network).is_some_and(|own| lb.groups.contains(&own.id));
    let groups = if lb.groups.is_empty() {
        own_group::remove(facts, Kind::Network, plan);
        if !spec.groups.is_empty() {
            let why =
                "a network load balancer that was made without security groups cannot get any";
            plan.overexposed("ImmutableSetting", format!("{}: {why}", GROUPS.name));
        }
        Vec::new()
    } else if spec.external.is_some() {
        external::attachable(facts, spec, new_tags, plan)?
    } else if facts.site.config.managed_nlb_groups || !spec.groups.is_empty() {
        own_group::attachable(facts, spec, new_tags, plan)?
    } else {
        // The mode is off, but our group may stand in front of the ports all the same.
        if has_own {
            own_group::attachable(facts, spec, new_tags, plan)?;
        }
        lb.groups.clone()
    };
    let exempts_private_link = spec.external.as_ref().and_then(|it| it.exempts_private_link);
    let exempts = exempts_private_link.unwrap_or(lb.exempts_private_link);
    let is_same = BTreeSet::from_iter(&groups) == BTreeSet::from_iter(&lb.groups);
    if !groups.is_empty() && (!is_same || exempts != lb.exempts_private_link) {
        let old = if is_same { &groups } else { &lb.groups };
        let change = facts.regrouping(Kind::Network, old, &groups);
        let change = change.field("FiltersPrivateLink", !lb.exempts_private_link, !exempts);
        let write = Write::SetGroups { ids: groups.clone(), exempts_private_link };
        plan.add(Stage::Make, Do(write), [change]);
    }
    Ok(groups)
}

/// Only the load balancer's tags are compared, so it gets them after its companions.
fn retag(facts: &Facts, lb: &Network, tags: &Tags, plan: &mut Plan) {
    let groups = facts.seen.target_groups.iter().map(|group| group.arn.clone());
    let companions = groups.chain(lb.listeners.iter().map(|listener| listener.arn.clone()));
    let change = facts.retagging(&facts.name, tags);
    plan.add(Stage::Tag, Do(Write::Tag(companions.collect(), tags.clone())), [change]);
}
