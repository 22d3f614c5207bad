//! Decides what to change on a classic load balancer.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Impact, Result};

use super::{Classic, Step, listeners};
use crate::balancers::plan::Facts;
use crate::balancers::probe::Probe;
use crate::balancers::spec::{Kind, Spec};
use crate::balancers::steps::{Plan, Stage, Step::Classic as Do, listed};
use crate::balancers::subnets::{self, Subnet};
use crate::balancers::{attributes, members, names, node_rules, own_group};

/// The most security groups that a load balancer can have.
const MAX_GROUPS: usize = 5;

pub(in crate::balancers) fn ensure(facts: &Facts, spec: &Spec, plan: &mut Plan) -> Result<()> {
    let existing = facts.seen.classic.as_ref();
    let internal = existing.map_or(spec.internal, |lb| lb.internal);
    let subnets = subnets::choose(facts.site, &facts.seen.subnets, &spec.subnets, internal)?;
    let new_tags = facts.new_tags(spec);
    let groups = own_group::attachable(facts, spec, &new_tags, plan)?;
    let fresh;
    let lb = match existing {
        Some(lb) => {
            facts.check_scheme(spec, lb.internal, plan);
            attach_groups(facts, lb, &groups, plan);
            move_subnets(facts, lb, &subnets, plan);
            if !new_tags.is_empty() {
                let change = facts.retagging(&facts.name, &new_tags);
                plan.add(Stage::Configure, Do(Step::Tag(new_tags)), [change]);
            }
            lb
        }
        None => {
            let subnets: Vec<_> = subnets.iter().map(|subnet| subnet.id.clone()).collect();
            let change = facts.creation(spec, &subnets, &groups);
            let said = spec.listeners.iter().map(|listener| listeners::creation(facts, listener));
            let tags = names::tags(facts.site, facts.service, &spec.user_tags);
            let (groups, listeners) = (groups.clone(), spec.listeners.clone());
            fresh = Classic { listeners: listeners.clone(), ..Classic::default() };
            let step = Step::Create { internal, subnets, groups, listeners, tags };
            plan.add(Stage::Make, Do(step), [change].into_iter().chain(said));
            &fresh
        }
    };
    if let Some((mut all, changed, change)) = facts.attribute_changes(spec) {
        all.extend(changed);
        all.retain(|name, value| name == attributes::LOG_PREFIX || !value.is_empty());
        plan.add(Stage::Configure, Do(Step::SetAttributes(all)), [change]);
    }
    let first_port = spec.listeners.first().map(|listener| listener.node_port);
    let probe = Probe { port: spec.probe.port.or(first_port), ..spec.probe.clone() };
    if probe != lb.probe {
        let change = match existing {
            Some(_) => lb
                .probe
                .compare(&probe, Change::new(Action::Update, "health check of", &facts.name)),
            None => Change::new(Action::Create, "health check of", &facts.name).field(
                "Target",
                "",
                target(&probe),
            ),
        };
        plan.add(Stage::Configure, Do(Step::SetProbe(probe)), [change]);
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

pub(in crate::balancers) fn follow_nodes(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.classic {
        move_members(facts, lb, plan);
        node_rules::for_classic(facts, None, plan);
    }
}

pub(in crate::balancers) fn delete(facts: &Facts, plan: &mut Plan) {
    if let Some(lb) = &facts.seen.classic {
        plan.add(Stage::Detach, Do(Step::Delete), [facts.deletion(Kind::Classic, &lb.hostname)]);
    }
}

fn move_members(facts: &Facts, lb: &Classic, plan: &mut Plan) {
    let moves = facts.backends.map(|b| b.moves(&lb.members, false)).unwrap_or_default();
    if !moves.join.is_empty() {
        let change = members::change(Action::Create, &facts.name, &moves.join);
        plan.add(Stage::Join, Do(Step::Register(moves.join)), [change]);
    }
    if !moves.leave.is_empty() {
        let change = members::change(Action::Delete, &facts.name, &moves.leave);
        plan.add(Stage::Leave, Do(Step::Deregister(moves.leave)), [change]);
    }
}

/// The old groups stay attached until the Nodes admit the new ones.
fn attach_groups(facts: &Facts, lb: &Classic, wanted: &[String], plan: &mut Plan) {
    let (old, new) = (BTreeSet::from_iter(&lb.groups), BTreeSet::from_iter(wanted));
    let both: Vec<_> = old.union(&new).map(|id| (*id).clone()).collect();
    let change = facts.regrouping(Kind::Classic, &lb.groups, wanted);
    if old.is_subset(&new) && old != new {
        plan.add(Stage::Make, Do(Step::SetGroups(both)), [change]);
    } else if old != new {
        if !new.is_subset(&old) && both.len() <= MAX_GROUPS {
            plan.add(Stage::Make, Do(Step::SetGroups(both)), []);
        }
        plan.add(Stage::Detach, Do(Step::SetGroups(wanted.to_vec())), [change]);
    }
}

/// New zones come first. A zone takes one subnet only, so zones that swap theirs do so in turn.
fn move_subnets(facts: &Facts, lb: &Classic, wanted: &[&Subnet], plan: &mut Plan) {
    let ids: Vec<_> = wanted.iter().map(|subnet| &subnet.id).collect();
    let mut leaving: Vec<_> = lb.subnets.iter().filter(|id| !ids.contains(id)).collect();
    let impact = if leaving.is_empty() { Impact::None } else { Impact::InterruptsTraffic };
    let (mut moves, mut swaps) = (Vec::new(), Vec::new());
    for new in wanted.iter().filter(|subnet| !lb.subnets.contains(&subnet.id)) {
        let in_its_zone = |id: &mut &String| {
            facts.seen.subnets.iter().any(|old| old.id == **id && old.zone == new.zone)
        };
        match leaving.extract_if(.., in_its_zone).next() {
            Some(old) => swaps.extend([(old.clone(), false), (new.id.clone(), true)]),
            None => moves.push((new.id.clone(), true)),
        }
    }
    moves.extend(swaps);
    moves.extend(leaving.into_iter().map(|id| (id.clone(), false)));
    if !moves.is_empty() {
        let change = Change::new(Action::Update, Kind::Classic.to_string(), &facts.name)
            .field("Subnets", listed(&lb.subnets), listed(ids))
            .impact(impact);
        plan.add(Stage::Make, Do(Step::MoveSubnets(moves)), [change]);
    }
}
