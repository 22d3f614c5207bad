//! Decides what to change on a classic load balancer.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Impact, Part, Result};

use super::listeners;
use super::model::{Classic, Write};
use crate::load_balancers::plan::Facts;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::{Kind, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Classic as Do, listed};
use crate::load_balancers::subnets::{self, Subnet};
use crate::load_balancers::{attributes, members, names, node_rules, own_group};

/// The most security groups that a load balancer can have.
const MAX_GROUPS: usize = 5;

pub(in crate::load_balancers) fn ensure(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<()> {
    let existing = facts.seen.classic.as_ref();
    let internal = existing.map_or(spec.exposure.internal, |lb| lb.internal);
    let attached = existing.map_or(&[][..], |lb| &lb.subnets);
    let subnets =
        subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, internal, attached)?;
    let new_tags = facts.new_tags(spec);
    let groups = own_group::attachable(facts, spec, &new_tags, plan)?;
    if !spec.groups.is_empty() {
        facts.cannot_restrict(spec, own_group::USERS_GROUPS, plan);
    }
    let fresh;
    let lb = match existing {
        Some(lb) => {
            facts.check_scheme(spec, lb.internal, plan);
            attach_groups(facts, lb, &groups, plan);
            move_subnets(facts, lb, &subnets, plan);
            if !new_tags.is_empty() {
                let change = facts.retagging(&facts.name, &new_tags);
                plan.add(Stage::Tag, Do(Write::Tag(new_tags)), [change]);
            }
            lb
        }
        None => {
            let subnets: Vec<_> = subnets.iter().map(|subnet| subnet.id.clone()).collect();
            let change = facts.creation(spec, &subnets, &groups);
            let said = spec.listeners.iter().map(|listener| listeners::creation(facts, listener));
            let tags = names::tags(facts.site, facts.service, &spec.user_tags);
            let (groups, listeners) = (groups.clone(), spec.listeners.clone());
            fresh = Classic { internal, subnets, groups, listeners, ..Classic::default() };
            let write = Write::Create { lb: Box::new(fresh.clone()), tags };
            plan.add(Stage::Make, Do(write), [change].into_iter().chain(said));
            &fresh
        }
    };
    if let Some((mut all, changed, change)) = facts.attribute_changes(spec) {
        let logs = spec.attributes.get(attributes::LOG).is_some_and(|on| on == "true");
        all.retain(|name, value| {
            !value.is_empty()
                && (logs || !name.starts_with("AccessLog.") || name == attributes::LOG)
        });
        all.extend(changed);
        plan.add(Stage::Configure, Do(Write::SetAttributes(all)), [change]);
    }
    let first_port = spec.listeners.first().map(|listener| listener.node_port);
    let probe = Probe { port: spec.probe.port.or(first_port), ..spec.probe.clone() };
    if probe != lb.probe {
        let change = match existing.filter(|lb| lb.probe != Probe::default()) {
            Some(_) => lb.probe.compare(
                &probe,
                Change::new(Action::Update, "health check of", &facts.name).part(Part::Probe),
            ),
            None => Change::new(Action::Create, "health check of", &facts.name)
                .part(Part::Probe)
                .field("Target", "", target(&probe)),
        };
        plan.add(Stage::Configure, Do(Write::SetProbe(probe)), [change]);
    }
    listeners::plan(facts, spec, lb, plan);
    move_members(facts, lb, plan);
    node_rules::for_classic(facts, Some(&groups), plan);
    Ok(())
}

/// A probe as classic load balancers spell it.
pub(super) fn target(probe: &Probe) -> String {
    format!("{}:{}{}", probe.protocol, probe.port_text(), probe.path)
}

pub(in crate::load_balancers) fn follow_nodes(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.classic {
        move_members(facts, lb, plan);
        node_rules::for_classic(facts, None, plan);
    }
}

pub(in crate::load_balancers) fn delete(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.classic {
        let write = Write::Delete { trusted: node_rules::trusted(facts) };
        plan.add(Stage::Leave, Do(write), [facts.deletion(Kind::Classic, &lb.hostname)]);
    }
}

fn move_members(facts: &Facts, lb: &Classic, plan: &mut Plan) {
    let moves = facts.backends.map(|b| b.moves(&lb.members, false)).unwrap_or_default();
    plan.recheck_members(moves.recheck);
    if !moves.join.is_empty() {
        let change = members::change(Action::Create, &facts.name, &moves.join);
        plan.add(Stage::Join, Do(Write::Register(moves.join)), [change]);
    }
    let may_leave = !moves.expects_more || moves.leave != lb.members;
    if may_leave && !moves.leave.is_empty() {
        let change = members::change(Action::Delete, &facts.name, &moves.leave);
        plan.add(Stage::Leave, Do(Write::Deregister(moves.leave)), [change]);
    }
}

/// The old groups stay attached until the Nodes admit the new ones.
fn attach_groups(facts: &Facts, lb: &Classic, wanted: &[String], plan: &mut Plan) {
    let (old, new) = (BTreeSet::from_iter(&lb.groups), BTreeSet::from_iter(wanted));
    let both: Vec<_> = old.union(&new).map(|id| (*id).clone()).collect();
    let change = facts.regrouping(Kind::Classic, &lb.groups, wanted);
    let set = |groups| Do(Write::SetGroups { groups, trusted: node_rules::trusted(facts) });
    if old.is_subset(&new) && old != new {
        plan.add(Stage::Make, set(both), [change]);
    } else if old != new {
        if !new.is_subset(&old) && both.len() <= MAX_GROUPS {
            plan.add(Stage::Make, set(both), []);
        }
        plan.add(Stage::Detach, set(wanted.to_vec()), [change]);
    }
}

/// New zones come first. A zone takes one subnet only, so zones that swap theirs do so in turn.
fn move_subnets(facts: &Facts, lb: &Classic, wanted: &[&Subnet], plan: &mut Plan) {
    let in_zone = |zone: &String| {
        let attached = facts.seen.subnets.iter().filter(|old| lb.subnets.contains(&old.id));
        attached.filter(|old| old.zone == *zone).map(|old| old.id.clone()).next()
    };
    let new: Vec<_> = wanted.iter().filter(|subnet| !lb.subnets.contains(&subnet.id)).collect();
    let free: Vec<_> =
        new.iter().filter(|s| in_zone(&s.zone).is_none()).map(|s| s.id.clone()).collect();
    let change = Change::new(Action::Update, Kind::Classic.to_string(), &facts.name);
    if !free.is_empty() {
        let change =
            change.field("Subnets", listed(&lb.subnets), listed(lb.subnets.iter().chain(&free)));
        return plan.add(Stage::Make, Do(Write::AttachSubnets(free)), [change]);
    }
    let unwanted = lb.subnets.iter().filter(|id| wanted.iter().all(|subnet| subnet.id != **id));
    let leaving: Vec<_> = match new.first() {
        Some(subnet) => in_zone(&subnet.zone).into_iter().collect(),
        None => unwanted.cloned().collect(),
    };
    let staying = listed(lb.subnets.iter().filter(|id| !leaving.contains(id)));
    if staying.is_empty() {
        let why = format!(
            "the load balancer stays in {}: it cannot swap its only subnet",
            listed(leaving)
        );
        plan.unmet("ImmutableSetting", why);
    } else if !leaving.is_empty() {
        let change = change.field("Subnets", listed(&lb.subnets), staying);
        plan.add(
            Stage::Make,
            Do(Write::DetachSubnets(leaving)),
            [change.impact(Impact::InterruptsTraffic)],
        );
    }
}
