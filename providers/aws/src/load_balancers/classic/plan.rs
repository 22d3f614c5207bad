//! Plans the changes to a classic load balancer.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Impact, Part, Result};

use super::listeners;
use super::model::{Classic, Write};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::{Kind, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Classic as Do, listed};
use crate::load_balancers::subnets::{self, Subnet};
use crate::load_balancers::{attributes, members, names, node_rules, own_group};

/// The most security groups that a load balancer can have.
const MAX_GROUPS: usize = 5;

pub(in crate::load_balancers) fn ensure(
    input: &PlanInput,
    spec: &Spec,
    plan: &mut Plan,
) -> Result<()> {
    let existing = input.observed.classic.as_ref();
    let internal = existing.map_or(spec.exposure.internal, |lb| lb.internal);
    let attached = existing.map_or(&[][..], |lb| &lb.subnets);
    let subnets =
        subnets::choose(input.site, &input.observed.subnets, &spec.subnets, internal, attached)?;
    let new_tags = input.new_tags(spec);
    let groups = own_group::attachable(input, spec, &new_tags, plan)?;
    if !spec.groups.is_empty() {
        input.cannot_restrict(spec, own_group::USERS_GROUPS, plan);
    }
    let fresh;
    let lb = match existing {
        Some(lb) => {
            input.check_scheme(spec, lb.internal, plan);
            attach_groups(input, lb, &groups, plan);
            move_subnets(input, lb, &subnets, plan);
            if !new_tags.is_empty() {
                let change = input.tag_change(&input.name, &new_tags);
                plan.add(Stage::Tag, Do(Write::Tag(new_tags)), [change]);
            }
            lb
        }
        None => {
            let subnets: Vec<_> = subnets.iter().map(|subnet| subnet.id.clone()).collect();
            let change = input.creation(spec, &subnets, &groups);
            let said = spec.listeners.iter().map(|listener| listeners::creation(input, listener));
            let tags = names::tags(input.site, input.service, &spec.user_tags);
            let groups = groups.clone();
            let listeners = spec.listeners.clone();
            fresh = Classic { internal, subnets, groups, listeners, ..Classic::default() };
            let write = Write::Create { lb: Box::new(fresh.clone()), tags };
            plan.add(Stage::Create, Do(write), [change].into_iter().chain(said));
            &fresh
        }
    };
    if let Some((mut all, changed, change)) = input.attribute_changes(spec) {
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
                Change::new(Action::Update, "health check of", &input.name).part(Part::Probe),
            ),
            None => Change::new(Action::Create, "health check of", &input.name)
                .part(Part::Probe)
                .field("Target", "", target(&probe)),
        };
        plan.add(Stage::Configure, Do(Write::SetProbe(probe)), [change]);
    }
    listeners::plan(input, spec, lb, plan);
    plan_members(input, lb, plan);
    node_rules::for_classic(input, Some(&groups), plan);
    Ok(())
}

/// The health check target in a CLB's format, such as `HTTP:30080/healthz`.
pub(super) fn target(probe: &Probe) -> String {
    format!("{}:{}{}", probe.protocol, probe.port_text(), probe.path)
}

pub(in crate::load_balancers) fn sync_members(input: &PlanInput, plan: &mut Plan) {
    if let Some(lb) = &input.observed.classic {
        plan_members(input, lb, plan);
        node_rules::for_classic(input, None, plan);
    }
}

pub(in crate::load_balancers) fn delete(input: &PlanInput, plan: &mut Plan) {
    if let Some(lb) = &input.observed.classic {
        let write = Write::Delete { trusted: node_rules::trusted(input) };
        plan.add(Stage::Deregister, Do(write), [input.deletion(Kind::Classic, &lb.hostname)]);
    }
}

fn plan_members(input: &PlanInput, lb: &Classic, plan: &mut Plan) {
    let moves = input.backends.map(|b| b.moves(&lb.members, false)).unwrap_or_default();
    plan.recheck_members(moves.recheck);
    if !moves.join.is_empty() {
        let change = members::change(Action::Create, &input.name, &moves.join);
        plan.add(Stage::Register, Do(Write::Register(moves.join)), [change]);
    }
    let may_leave = !moves.expects_more || moves.leave != lb.members;
    if may_leave && !moves.leave.is_empty() {
        let change = members::change(Action::Delete, &input.name, &moves.leave);
        plan.add(Stage::Deregister, Do(Write::Deregister(moves.leave)), [change]);
    }
}

/// The old security groups stay attached until the Nodes allow the new ones.
fn attach_groups(input: &PlanInput, lb: &Classic, wanted: &[String], plan: &mut Plan) {
    let old = BTreeSet::from_iter(&lb.groups);
    let new = BTreeSet::from_iter(wanted);
    let both: Vec<_> = old.union(&new).map(|id| (*id).clone()).collect();
    let change = input.security_group_change(Kind::Classic, &lb.groups, wanted);
    let set = |groups| Do(Write::SetGroups { groups, trusted: node_rules::trusted(input) });
    if old.is_subset(&new) && old != new {
        plan.add(Stage::Create, set(both), [change]);
    } else if old != new {
        if !new.is_subset(&old) && both.len() <= MAX_GROUPS {
            plan.add(Stage::Create, set(both), []);
        }
        plan.add(Stage::Detach, set(wanted.to_vec()), [change]);
    }
}

/// New zones are attached first. A zone can have only one subnet, so swaps go one zone at a time.
fn move_subnets(input: &PlanInput, lb: &Classic, wanted: &[&Subnet], plan: &mut Plan) {
    let in_zone = |zone: &String| {
        let attached = input.observed.subnets.iter().filter(|old| lb.subnets.contains(&old.id));
        attached.filter(|old| old.zone == *zone).map(|old| old.id.clone()).next()
    };
    let new: Vec<_> = wanted.iter().filter(|subnet| !lb.subnets.contains(&subnet.id)).collect();
    let free: Vec<_> =
        new.iter().filter(|s| in_zone(&s.zone).is_none()).map(|s| s.id.clone()).collect();
    let change = Change::new(Action::Update, Kind::Classic.to_string(), &input.name);
    if !free.is_empty() {
        let change =
            change.field("Subnets", listed(&lb.subnets), listed(lb.subnets.iter().chain(&free)));
        return plan.add(Stage::Create, Do(Write::AttachSubnets(free)), [change]);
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
            Stage::Create,
            Do(Write::DetachSubnets(leaving)),
            [change.impact(Impact::InterruptsTraffic)],
        );
    }
}
