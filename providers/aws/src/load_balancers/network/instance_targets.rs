//! Registers and deregisters the instances of a target group.

use cloud_api::Action;

use super::model::{Health, Target, TargetGroup, Write};
use crate::load_balancers::members::{self, Ids, MemberDiff};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do};

const TARGETS_PER_CALL: usize = 100;

/// The port to register on. An external Service keeps its target group when its node port changes.
fn node_port(input: &PlanInput, group: &TargetGroup) -> Option<i32> {
    if group.stack.is_none() {
        return Some(group.port);
    }
    let port = input.service.ports.iter().find(|it| Some(it.port.into()) == group.service_port);
    port?.node_port.map(i32::from)
}

pub(super) fn sync(input: &PlanInput, group: &TargetGroup, plan: &mut Plan) {
    let Some(port) = node_port(input, group) else { return };
    let on_port = group.members.keys().filter(|(_, other)| *other == port);
    let current: Ids = on_port.map(|(id, _)| id.clone()).collect();
    let MemberDiff { join, leave, recheck, expects_more } = match input.backends {
        Some(backends) => backends.moves(&current, true),
        // While the cluster has no Nodes, a new group gets the running members of the other groups.
        None if group.balancer.is_none() => {
            let running = input.machines.iter().filter(|(_, listed)| listed.can_be_target());
            let join = running.map(|(id, _)| id.clone()).filter(|id| !current.contains(id));
            MemberDiff { join: join.collect(), ..MemberDiff::default() }
        }
        None => MemberDiff::default(),
    };
    plan.recheck_members(recheck);
    let joining: Vec<_> = join.iter().take(TARGETS_PER_CALL).map(|id| (id.clone(), port)).collect();
    if !joining.is_empty() {
        let change = members::change(Action::Create, &group.name, joining.iter().map(|(id, _)| id));
        plan.add(Stage::Register, Do(Write::Register(group.name.clone(), joining)), [change]);
    }

    let is_leaving = |(id, other): &Target| {
        if *other == port { leave.contains(id) } else { input.backends.is_some() }
    };
    let mut leaving: Vec<_> = group.members.keys().filter(|it| is_leaving(it)).cloned().collect();
    let stays =
        |wanted| group.members.iter().any(|(it, &health)| health == wanted && !is_leaving(it));
    // The last members that carry traffic stay until another one is healthy. So does a target on
    // its old port, until it is healthy on the new one.
    let are_last = (expects_more || stays(Health::Initial)) && !stays(Health::Healthy);
    let is_needed = |target: &Target| {
        let on_new_port = group.members.get(&(target.0.clone(), port));
        let is_moving = !leave.contains(&target.0) && on_new_port == Some(&Health::Initial);
        let had_traffic = target.1 == port || group.stack.is_some();
        had_traffic && (are_last || is_moving) && group.members.get(target) != Some(&Health::Other)
    };
    if input.waits && group.balancer.is_some() {
        let count = leaving.len();
        leaving.retain(|target| !is_needed(target));
        plan.holds_member |= leaving.len() < count;
    }
    leaving.truncate(TARGETS_PER_CALL);
    if !leaving.is_empty() {
        let change = members::change(Action::Delete, &group.name, leaving.iter().map(|(id, _)| id));
        plan.add(Stage::Deregister, Do(Write::Deregister(group.name.clone(), leaving)), [change]);
    }
}
