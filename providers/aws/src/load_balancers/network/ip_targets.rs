//! Registers and deregisters the Pods of a target group.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::{Action, Change, Cluster, Impact, Part, Service};

use super::model::{Health, Target, TargetGroup, Write};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do, listed};

const TARGETS_PER_CALL: usize = 200;

/// Each address that should be a target for a port of the Service, with its own port if it has one.
/// `None` if the Service lacks the port, or its endpoints are not known.
fn wanted(
    cluster: &Cluster,
    service: &Service,
    service_port: i32,
    ipv6: bool,
) -> Option<BTreeMap<String, Option<i32>>> {
    let port = service.ports.iter().find(|port| i32::from(port.port) == service_port)?;
    let endpoints = cluster.endpoints.get(&service.uid)?.iter();
    let targets = endpoints.filter(|it| it.is_target() && it.address.is_ipv6() == ipv6);
    Some(
        targets
            .map(|it| (it.address.to_string(), it.ports.get(&port.name).map(|&n| n.into())))
            .collect(),
    )
}

/// The ports on which the Pods serve a port of the Service.
pub(in crate::load_balancers) fn target_ports(
    cluster: &Cluster,
    service: &Service,
    service_port: i32,
    ipv6: bool,
) -> Option<BTreeSet<i32>> {
    Some(wanted(cluster, service, service_port, ipv6)?.into_values().flatten().collect())
}

pub(super) fn sync(input: &PlanInput, group: &TargetGroup, plan: &mut Plan) {
    let wanted = |port| wanted(input.cluster, input.service, port, group.is_ipv6);
    let Some(wanted) = group.service_port.and_then(wanted) else { return };
    let targets = wanted.iter().filter_map(|(address, port)| Some((address.clone(), (*port)?)));
    let joining = targets.filter(|target| !group.members.contains_key(target)).collect();
    let mut gone = Vec::new();
    let mut moved = Vec::new();
    for (target, health) in &group.members {
        match wanted.get(&target.0) {
            None => gone.push(target.clone()),
            Some(&Some(port)) if port != target.1 => {
                let successor = group.members.get(&(target.0.clone(), port));
                if input.waits && *health != Health::Other && successor == Some(&Health::Initial) {
                    plan.holds_member = true;
                } else {
                    moved.push(target.clone());
                }
            }
            // The EndpointSlices may not show a renamed port yet.
            Some(_) => {}
        }
    }
    // A deleted Pod is deregistered in the same stage, so a failing registration cannot block it.
    for (stage, action, targets) in [
        (Stage::Register, Action::Create, joining),
        (Stage::Register, Action::Delete, gone),
        (Stage::Deregister, Action::Delete, moved),
    ] {
        add(stage, action, group, targets, plan);
    }
}

fn add(
    stage: Stage,
    action: Action,
    group: &TargetGroup,
    mut targets: Vec<Target>,
    plan: &mut Plan,
) {
    targets.truncate(TARGETS_PER_CALL);
    if targets.is_empty() {
        return;
    }
    let shown = listed(targets.iter().map(|(address, port)| format!("{address} port {port}")));
    let change = Change::new(action, "members of", &group.name).part(Part::Members);
    let name = group.name.clone();
    if action == Action::Create {
        plan.add(stage, Do(Write::Register(name, targets)), [change.field("Targets", "", shown)]);
    } else {
        let change = change.field("Targets", shown, "").impact(Impact::InterruptsTraffic);
        plan.add(stage, Do(Write::Deregister(name, targets)), [change]);
    }
}
