//! Decides what to change on a network load balancer.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Result, Tags};

use super::{Front, Network, Step, target_groups};
use crate::balancers::annotations::{EIPS, GROUPS, PRIVATE_IPS, SUBNETS};
use crate::balancers::plan::Facts;
use crate::balancers::spec::{Kind, Spec};
use crate::balancers::steps::{Plan, Stage, Step::Network as Do, listed};
use crate::balancers::{names, node_rules, own_group, subnets};

pub(in crate::balancers) fn ensure(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<()> {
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
        plan.add(Stage::Configure, Do(Step::SetAttributes(changed)), [change]);
    }
    let kept = listen(facts, spec, lb, plan);
    target_groups::remove_others(facts, &kept, plan);
    if !new_tags.is_empty() {
        retag(facts, lb, &new_tags, plan);
    }
    node_rules::for_network(facts, Some(spec), &ranges(facts, lb), plan);
    Ok(())
}

/// `spec` is used for the node rules only while it agrees with the target groups.
pub(in crate::balancers) fn follow_nodes(facts: &Facts, spec: Option<&Spec>, plan: &mut Plan) {
    let Some(lb) = &facts.seen.network else { return };
    let attached: Vec<_> =
        facts.seen.target_groups.iter().filter(|g| g.balancer.is_some()).collect();
    for group in &attached {
        target_groups::move_members(facts, group, plan);
    }
    let actual: BTreeSet<_> =
        attached.iter().map(|g| (g.shape.node_port, &g.shape.protocol, g.probe.port)).collect();
    let applied = |spec: &&Spec| {
        let wanted =
            spec.listeners.iter().map(|l| (l.node_port, &l.node_protocol, spec.probe.port));
        spec.kind == Kind::Network && actual == wanted.collect()
    };
    node_rules::for_network(facts, spec.filter(applied), &ranges(facts, lb), plan);
}

/// The listeners go with the load balancer.
pub(in crate::balancers) fn delete(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.network {
        plan.add(Stage::Detach, Do(Step::Delete), [facts.deletion(Kind::Network, &lb.hostname)]);
    }
    target_groups::remove_others(facts, &[], plan);
}

fn ranges<'a>(facts: &Facts<'a>, lb: &Network) -> Vec<&'a str> {
    let own = facts.seen.subnets.iter().filter(|subnet| lb.subnets.contains(&subnet.id));
    own.map(|subnet| subnet.cidr.as_str()).collect()
}

fn create(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<Network> {
    let chosen = subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, spec.internal)?;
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
    let subnets = ids.iter().enumerate().map(mapping).collect();
    plan.add(
        Stage::Make,
        Do(Step::Create { internal: spec.internal, subnets, groups, tags }),
        [change],
    );
    Ok(Network { subnets: ids, ..Network::default() })
}

fn check_subnets(facts: &Facts, spec: &Spec, lb: &Network, plan: &mut Plan) {
    if spec.subnets.is_empty() {
        return;
    }
    let named = subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, lb.internal);
    let named = named.unwrap_or_default().into_iter().map(|subnet| &subnet.id);
    if BTreeSet::from_iter(named) != BTreeSet::from_iter(&lb.subnets) {
        let (name, actual) = (SUBNETS.name, listed(&lb.subnets));
        let why = format!(
            "{name}: the load balancer stays in {actual}; only a new Service can have others"
        );
        plan.warn("ImmutableSetting", why);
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
            plan.warn("ImmutableSetting", format!("{}: {why}", GROUPS.name));
        }
    } else if facts.site.config.managed_nlb_groups {
        let groups = own_group::attachable(facts, spec, new_tags, plan)?;
        if BTreeSet::from_iter(&groups) != BTreeSet::from_iter(&lb.groups) {
            let change = facts.regrouping(Kind::Network, &lb.groups, &groups);
            plan.add(Stage::Make, Do(Step::SetGroups(groups)), [change]);
        }
    } else if own.is_some() {
        // The mode is off now, but our group still stands in front of the ports.
        own_group::attachable(facts, spec, new_tags, plan)?;
    }
    Ok(())
}

/// Plans the listeners with their target groups, and gives the names of those.
fn listen(facts: &Facts, spec: &Spec, lb: &Network, plan: &mut Plan) -> Vec<String> {
    let mut targets = Vec::new();
    for listener in &spec.listeners {
        let existing = lb.listeners.iter().find(|(_, front)| front.port == listener.port);
        let old = existing.map(|(_, front)| front.clone()).unwrap_or_default();
        let current = existing.map(|_| old.target.as_str());
        let tls_policy = spec.tls_policy.clone().or(old.tls_policy.clone());
        let new = Front {
            port: listener.port,
            protocol: listener.protocol.clone(),
            certificate: listener.certificate.clone(),
            tls_policy: tls_policy.filter(|_| listener.certificate.is_some()),
            target: target_groups::ensure(facts, spec, listener, current, plan),
        };
        targets.push(new.target.clone());
        let describe = |action| compare(facts.listener_change(action, listener.port), &old, &new);
        match existing {
            Some(_) if old == new => {}
            Some((arn, _)) => {
                let step = Step::ModifyListener(arn.clone(), new.clone());
                plan.add(Stage::Listen, Do(step), [describe(Action::Update)]);
            }
            None => {
                let tags = names::tags(facts.site, facts.service, &spec.user_tags);
                plan.add(
                    Stage::Listen,
                    Do(Step::Listen(new.clone(), tags)),
                    [describe(Action::Create)],
                );
            }
        }
    }
    for (arn, front) in &lb.listeners {
        if spec.listeners.iter().all(|listener| listener.port != front.port) {
            let change = facts.listener_change(Action::Delete, front.port);
            plan.add(Stage::Leave, Do(Step::Unlisten(arn.clone())), [change]);
        }
    }
    targets
}

fn compare(change: Change, old: &Front, new: &Front) -> Change {
    let text = |value: &Option<String>| value.clone().unwrap_or_default();
    change
        .field("Protocol", &old.protocol, &new.protocol)
        .field("TargetGroup", &old.target, &new.target)
        .field("Certificate", text(&old.certificate), text(&new.certificate))
        .field("SslPolicy", text(&old.tls_policy), text(&new.tls_policy))
}

/// Only the load balancer's tags are compared, so it gets them after its companions.
fn retag(facts: &Facts, lb: &Network, tags: &Tags, plan: &mut Plan) {
    let groups = facts.seen.target_groups.iter().map(|group| &group.arn);
    for arn in groups.chain(lb.listeners.iter().map(|(arn, _)| arn)) {
        plan.add(Stage::Configure, Do(Step::Tag(arn.clone(), tags.clone())), []);
    }
    let change = facts.retagging(&facts.name, tags);
    plan.add(Stage::Bind, Do(Step::Tag(lb.arn.clone(), tags.clone())), [change]);
}
