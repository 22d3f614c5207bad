//! Decides what to change on a network load balancer.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, Result, Tags};

use super::model::{Listener, Network, TargetGroup, Write};
use super::target_groups;
use crate::load_balancers::annotations::{EIPS, GROUPS, PRIVATE_IPS, SUBNETS};
use crate::load_balancers::plan::Facts;
use crate::load_balancers::spec::{Kind, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do, listed};
use crate::load_balancers::{names, node_rules, own_group, subnets};

/// ELB's own default, which it wants named when a listener turns to TLS.
const DEFAULT_TLS_POLICY: &str = "ELBSecurityPolicy-2016-08";

pub(in crate::load_balancers) fn ensure(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<()> {
    let new_tags = facts.new_tags(spec);
    let fresh;
    let lb = match &facts.seen.network {
        Some(lb) => {
            facts.check_scheme(spec, lb.internal, plan);
            check_subnets(facts, spec, lb, plan);
            attach_groups(facts, spec, lb, &new_tags, plan)?;
            lb
        }
        None => {
            fresh = create(facts, spec, plan)?;
            &fresh
        }
    };
    if let Some((_, changed, change)) = facts.attribute_changes(spec) {
        plan.add(Stage::Configure, Do(Write::SetAttributes(changed)), [change]);
    }
    let (kept, held) = listen(facts, spec, lb, plan);
    target_groups::remove_others(facts, &kept, plan);
    if !new_tags.is_empty() {
        retag(facts, lb, &new_tags, plan);
    }
    node_rules::for_network(facts, Some(spec), ranges(facts, lb).as_deref(), &held, plan);
    Ok(())
}

/// `spec` is used for the node rules only while it agrees with the target groups.
pub(in crate::load_balancers) fn follow_nodes(facts: &Facts, spec: Option<&Spec>, plan: &mut Plan) {
    let Some(lb) = &facts.seen.network else { return };
    let attached: Vec<_> =
        facts.seen.target_groups.iter().filter(|g| g.balancer.is_some()).collect();
    for group in &attached {
        target_groups::move_members(facts, group, plan);
    }
    let actual: BTreeSet<_> =
        attached.iter().map(|g| (g.node_port, &g.protocol, g.probe.port)).collect();
    let applied = |spec: &&Spec| {
        let wanted =
            spec.listeners.iter().map(|l| (l.node_port, &l.node_protocol, spec.probe.port));
        spec.kind == Kind::Network && actual == wanted.collect()
    };
    node_rules::for_network(facts, spec.filter(applied), ranges(facts, lb).as_deref(), &[], plan);
}

/// The listeners go with the load balancer.
pub(in crate::load_balancers) fn delete(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.network {
        plan.add(Stage::Leave, Do(Write::Delete), [facts.deletion(Kind::Network, &lb.hostname)]);
    }
    target_groups::remove_others(facts, &[], plan);
}

/// The ranges of the load balancer's subnets, if the listing shows them all.
fn ranges<'a>(facts: &Facts<'a>, lb: &Network) -> Option<Vec<&'a str>> {
    let own = facts.seen.subnets.iter().filter(|subnet| lb.subnets.contains(&subnet.id));
    let ranges: Vec<_> = own.map(|subnet| subnet.cidr.as_str()).collect();
    (!ranges.is_empty() && ranges.len() == lb.subnets.len()).then_some(ranges)
}

fn create(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<Network> {
    let chosen =
        subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, spec.internal, &[])?;
    let ids: Vec<_> = chosen.iter().map(|subnet| subnet.id.clone()).collect();
    for (setting, addresses) in [(EIPS, &spec.eips), (PRIVATE_IPS, &spec.private_ips)] {
        if !addresses.is_empty() && addresses.len() != ids.len() {
            let refusal = setting.refuse(&listed(addresses));
            return Err(Error::unready(format!("{refusal}: the subnets are {}", listed(&ids))));
        }
    }
    let mut groups = Vec::new();
    if facts.site.config.managed_nlb_groups {
        groups = own_group::attachable(facts, spec, &Tags::new(), plan)?;
    } else {
        own_group::remove(facts, Kind::Network, plan);
    }
    let mapping = |(n, id): (usize, &String)| {
        (id.clone(), spec.eips.get(n).cloned(), spec.private_ips.get(n).cloned())
    };
    let change = facts.creation(spec, &ids, &groups);
    let tags = names::tags(facts.site, facts.service, &spec.user_tags);
    let mappings = ids.iter().enumerate().map(mapping).collect();
    let lb = Network { internal: spec.internal, subnets: ids, groups, ..Network::default() };
    plan.add(Stage::Make, Do(Write::Create { lb: Box::new(lb.clone()), mappings, tags }), [change]);
    Ok(lb)
}

fn check_subnets(facts: &Facts, spec: &Spec, lb: &Network, plan: &mut Plan) {
    if spec.subnets.is_empty() {
        return;
    }
    let named =
        subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, lb.internal, &lb.subnets);
    let named = named.unwrap_or_default().into_iter().map(|subnet| &subnet.id);
    if BTreeSet::from_iter(named) != BTreeSet::from_iter(&lb.subnets) {
        let (name, actual) = (SUBNETS.name, listed(&lb.subnets));
        let why = format!(
            "{name}: the load balancer stays in {actual}; only a new Service can have others"
        );
        plan.unmet("ImmutableSetting", why);
    }
}

fn attach_groups(
    facts: &Facts,
    spec: &Spec,
    lb: &Network,
    new_tags: &Tags,
    plan: &mut Plan,
) -> Result<()> {
    let own = own_group::find(facts, Kind::Network).filter(|own| lb.groups.contains(&own.id));
    if lb.groups.is_empty() {
        own_group::remove(facts, Kind::Network, plan);
        if !spec.groups.is_empty() {
            let why =
                "a network load balancer that was made without security groups cannot get any";
            plan.unmet("ImmutableSetting", format!("{}: {why}", GROUPS.name));
        }
    } else if facts.site.config.managed_nlb_groups {
        let groups = own_group::attachable(facts, spec, new_tags, plan)?;
        if BTreeSet::from_iter(&groups) != BTreeSet::from_iter(&lb.groups) {
            let change = facts.regrouping(Kind::Network, &lb.groups, &groups);
            plan.add(Stage::Make, Do(Write::SetGroups(groups)), [change]);
        }
    } else if own.is_some() {
        // The mode is off now, but our group still stands in front of the ports.
        own_group::attachable(facts, spec, new_tags, plan)?;
    }
    Ok(())
}

/// Plans the listeners with their target groups. Gives the names of the groups that stay, and
/// those of them that only stay until their successors are in service.
fn listen<'a>(
    facts: &Facts<'a>,
    spec: &Spec,
    lb: &Network,
    plan: &mut Plan,
) -> (Vec<String>, Vec<&'a TargetGroup>) {
    let (mut kept, mut held) = (Vec::new(), Vec::new());
    for wanted in &spec.listeners {
        let existing = lb.listeners.iter().find(|listener| listener.port == wanted.port);
        let old = existing.cloned().unwrap_or_default();
        let current = facts.seen.target_groups.iter().find(|group| group.name == old.target);
        let group = target_groups::ensure(facts, spec, wanted, current, plan);
        kept.push(group.name.clone());
        let default_policy =
            existing.filter(|old| old.certificate.is_none()).map(|_| DEFAULT_TLS_POLICY.into());
        let tls_policy = spec.tls_policy.clone().or(old.tls_policy.clone()).or(default_policy);
        let new = Listener {
            arn: old.arn.clone(),
            port: wanted.port,
            protocol: wanted.protocol.clone(),
            certificate: wanted.certificate.clone(),
            tls_policy: tls_policy.filter(|_| wanted.certificate.is_some()),
            target: group.name.clone(),
        };
        let describe = |action| compare(facts.listener_change(action, wanted.port), &old, &new);
        let replaced = current.filter(|current| current.name != group.name);
        if existing.is_none() {
            let (change, tags) =
                (describe(Action::Create), names::tags(facts.site, facts.service, &spec.user_tags));
            plan.add(Stage::Listen, Do(Write::Listen(new, tags)), [change]);
        } else if let Some(old) =
            replaced.filter(|old| target_groups::is_warming_up(facts, old, &group))
        {
            target_groups::move_members(facts, old, plan);
            plan.holds_listener = true;
            kept.push(old.name.clone());
            held.push(old);
        } else if old != new {
            // Connections to the old targets end, and AWS may probe the new ones only from now on.
            let impact = if replaced.is_some() { Impact::InterruptsTraffic } else { Impact::None };
            let change = describe(Action::Update).impact(impact);
            plan.add(
                Stage::Listen,
                Do(Write::ModifyListener { new, old_target: old.target }),
                [change],
            );
        }
    }
    for old in &lb.listeners {
        if spec.listeners.iter().all(|wanted| wanted.port != old.port) {
            let change = facts.listener_change(Action::Delete, old.port);
            plan.add(Stage::Leave, Do(Write::Unlisten(old.clone())), [change]);
        }
    }
    (kept, held)
}

fn compare(change: Change, old: &Listener, new: &Listener) -> Change {
    let text = |value: &Option<String>| value.clone().unwrap_or_default();
    change
        .field("Protocol", &old.protocol, &new.protocol)
        .field("TargetGroup", &old.target, &new.target)
        .field("Certificate", text(&old.certificate), text(&new.certificate))
        .field("SslPolicy", text(&old.tls_policy), text(&new.tls_policy))
}

/// Only the load balancer's tags are compared, so it gets them after its companions.
fn retag(facts: &Facts, lb: &Network, tags: &Tags, plan: &mut Plan) {
    let groups = facts.seen.target_groups.iter().map(|group| group.arn.clone());
    let companions = groups.chain(lb.listeners.iter().map(|listener| listener.arn.clone()));
    let change = facts.retagging(&facts.name, tags);
    plan.add(Stage::Tag, Do(Write::Tag(companions.collect(), tags.clone())), [change]);
}
