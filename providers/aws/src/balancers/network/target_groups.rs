//! Decides which target groups are a Service's, and what to change on them.

use cloud_api::{Action, Change, Cluster, Service};

use super::{Step, TargetGroup};
use crate::account::Site;
use crate::balancers::attributes::{self, Attributes};
use crate::balancers::members::{self, Moves};
use crate::balancers::names::{self, Shape};
use crate::balancers::plan::Facts;
use crate::balancers::spec::{Listener, Spec};
use crate::balancers::steps::{Plan, Stage, Step::Network as Do};

const KIND: &str = "target group";

/// Those that the Service's load balancer uses, and those that were made for it and are attached
/// to nothing, as after a crash.
pub(in crate::balancers) fn of_service(
    site: &Site,
    cluster: &Cluster,
    service: &Service,
    all: &[TargetGroup],
) -> Vec<TargetGroup> {
    let (balancer, prefix) = (service.uid.cloud_name(), names::prefix(service));
    let is_ours = |group: &&TargetGroup| {
        let for_a_port_of = |service: &Service| {
            let ports = service.ports.iter().map(|port| port.port.into());
            group.shape.explains(&group.name, site, service, ports)
        };
        match &group.balancer {
            Some(user) => *user == balancer,
            None if !group.name.starts_with(&prefix) => false,
            None if for_a_port_of(service) => true,
            // Trying every port is slow, so the likely owners are asked first.
            None if cluster.services.values().any(|other| for_a_port_of(other)) => false,
            None => group.shape.explains(&group.name, site, service, 1..=65535),
        }
    };
    all.iter().filter(is_ours).cloned().collect()
}

pub(in crate::balancers) fn shape(spec: &Spec, listener: &Listener) -> Shape {
    Shape {
        node_port: listener.node_port,
        protocol: listener.node_protocol.clone(),
        probe_protocol: spec.probe.protocol.clone(),
        probe_interval: spec.probe.interval,
    }
}

/// Plans the target group of one listener, and gives its name. `current` is the one that the
/// listener has now. A group that fits is kept whatever its name.
pub(super) fn ensure(
    facts: &Facts,
    spec: &Spec,
    listener: &Listener,
    current: Option<&str>,
    plan: &mut Plan,
) -> String {
    let all = &facts.seen.target_groups;
    let shape = shape(spec, listener);
    let name = shape.name(facts.site, facts.service, listener.port);
    let is_current = |group: &&TargetGroup| Some(group.name.as_str()) == current;
    let fitting =
        all.iter().filter(|g| g.shape == shape && (g.balancer.is_some() || g.name == name));
    let fitting = fitting.max_by_key(|group| (is_current(group), group.balancer.is_some()));
    let group = fitting.cloned().unwrap_or_else(|| {
        let change = Change::new(Action::Create, KIND, &name)
            .field("Protocol", "", &shape.protocol)
            .field("Port", "", shape.node_port)
            .field(
                "HealthCheck",
                "",
                format!("{} {}{}", spec.probe.protocol, spec.probe.port_text(), spec.probe.path),
            );
        let tags = names::tags(facts.site, facts.service, &spec.user_tags);
        let probe = spec.probe.clone();
        let step =
            Step::CreateTargetGroup { name: name.clone(), shape, probe: probe.clone(), tags };
        plan.add(Stage::Make, Do(step), [change]);
        TargetGroup { name, probe, ..TargetGroup::default() }
    });

    let change = group
        .probe
        .compare(&spec.probe, Change::new(Action::Update, "health check of", &group.name));
    if !change.fields.is_empty() {
        // By then the Nodes admit the new probe.
        plan.add(
            Stage::Listen,
            Do(Step::SetProbe(group.name.clone(), spec.probe.clone())),
            [change],
        );
    }
    let same_port =
        |old: &&TargetGroup| old.balancer.is_some() && old.shape.node_port == listener.node_port;
    let replaced = all.iter().find(is_current).or(all.iter().find(same_port));
    set_attributes(spec, &group, replaced.filter(|_| group.balancer.is_none()), plan);
    move_members(facts, &group, plan);
    group.name
}

fn set_attributes(
    spec: &Spec,
    group: &TargetGroup,
    replaced: Option<&TargetGroup>,
    plan: &mut Plan,
) {
    let actual = group.attributes.clone().unwrap_or_default();
    let changed = attributes::differing(&spec.target_attributes, &actual);
    let change = Change::new(Action::Update, KIND, &group.name);
    let change = (!changed.is_empty()).then(|| attributes::describe(change, &actual, &changed));
    match replaced.map(|old| (old, old.attributes.clone())) {
        Some((old, Some(mut inherited))) => {
            // These have defaults that depend on the protocol, which AWS enforces for UDP.
            if (old.shape.protocol == "UDP") != spec.udp {
                inherited
                    .retain(|key, _| !key.contains("client_ip") && !key.contains("termination"));
            }
            inherited.extend(spec.target_attributes.clone());
            let step = Step::CopyTargetAttributes(group.name.clone(), inherited);
            return plan.add(Stage::Configure, Do(step), change);
        }
        Some((old, None)) => plan.warn(
            "PermissionMissing",
            format!(
                "{} replaces {} with default attributes: copying them needs \
                 elasticloadbalancing:DescribeTargetGroupAttributes",
                group.name, old.name
            ),
        ),
        None => {}
    }
    if changed != Attributes::new() {
        plan.add(
            Stage::Configure,
            Do(Step::SetTargetAttributes(group.name.clone(), changed)),
            change,
        );
    }
}

pub(super) fn move_members(facts: &Facts, group: &TargetGroup, plan: &mut Plan) {
    let Moves { join, leave, waiting } = match facts.backends {
        Some(backends) => backends.moves(&group.members, true),
        // With no word from the cluster, a new group gets the members of the others.
        None if group.balancer.is_none() => {
            Moves { join: &facts.seen.running_targets - &group.members, ..Moves::default() }
        }
        None => Moves::default(),
    };
    plan.awaits_instance |= waiting;
    if !join.is_empty() {
        let change = members::change(Action::Create, &group.name, &join);
        let step = Step::Register { group: group.name.clone(), ids: join, leaving: leave.clone() };
        plan.add(Stage::Join, Do(step), [change]);
    }
    if !leave.is_empty() {
        let change = members::change(Action::Delete, &group.name, &leave);
        plan.add(Stage::Leave, Do(Step::Deregister(group.name.clone(), leave)), [change]);
    }
}

/// Plans the deletion of all groups but those that are `kept`.
pub(super) fn remove_others(facts: &Facts, kept: &[String], plan: &mut Plan) {
    for group in facts.seen.target_groups.iter().filter(|group| !kept.contains(&group.name)) {
        let change = Change::new(Action::Delete, KIND, &group.name);
        plan.add(Stage::Remove, Do(Step::DeleteTargetGroup(group.name.clone())), [change]);
    }
}
