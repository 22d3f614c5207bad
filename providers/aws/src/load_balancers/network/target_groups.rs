//! Decides which target groups are a Service's, and what to change on them.

use cloud_api::{Action, Change, Cluster, Part, Service, Want};

use super::model::{Health, TargetGroup, Write};
use crate::account::Site;
use crate::load_balancers::attributes;
use crate::load_balancers::members::{self, Ids, Moves};
use crate::load_balancers::names::{self, Shape};
use crate::load_balancers::plan::Facts;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::{Listener, Spec};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do};

const KIND: &str = "target group";
const TARGETS_PER_CALL: usize = 100;
/// The timeout of a probe that names none, in seconds.
const DEFAULT_TIMEOUT: i32 = 10;

fn shape(node_port: i32, protocol: &str, probe: &Probe) -> Shape {
    Shape {
        node_port,
        protocol: protocol.into(),
        probe_protocol: probe.protocol.clone(),
        probe_interval: probe.interval,
    }
}

/// Those that the Service's load balancer uses, and those that were made for it and are attached
/// to nothing, as after a crash.
pub(in crate::load_balancers) fn of_service(
    site: &Site,
    cluster: &Cluster,
    service: &Service,
    all: &[TargetGroup],
) -> Vec<TargetGroup> {
    let (balancer, prefix) = (service.uid.cloud_name(), names::prefix(service));
    let is_ours = |group: &&TargetGroup| {
        match &group.balancer {
            Some(user) => return *user == balancer,
            None if !group.name.starts_with(&prefix) => return false,
            None => {}
        }
        let shape = shape(group.node_port, &group.protocol, &group.probe);
        let for_a_port_of = |service: &Service, shape: &Shape| {
            let ports = service.ports.iter().map(|port| port.port.into());
            shape.explains(&group.name, site, service, ports)
        };
        // Names do not hold the UID, so a Service that was made again gets the same ones.
        let is_in_use_by = |other: &Service| {
            let has_port =
                other.ports.iter().any(|p| p.node_port.map(i32::from) == Some(group.node_port));
            other.uid != service.uid && other.want == Want::Present && has_port
        };
        let mut others = cluster.services.values();
        if others.any(|other| is_in_use_by(other) && for_a_port_of(other, &shape)) {
            return false;
        }
        let is_usual_for = |service: &Service| {
            shape.with_usual_probes().any(|first| for_a_port_of(service, &first))
        };
        if is_usual_for(service) {
            return true;
        }
        // Trying every probe and every port is slow, so the likely owners are asked first.
        if cluster.services.values().any(|other| is_usual_for(other)) {
            return false;
        }
        shape.with_any_probe().any(|first| for_a_port_of(service, &first))
            || shape
                .with_usual_probes()
                .any(|first| first.explains(&group.name, site, service, 1..=65535))
    };
    all.iter().filter(is_ours).cloned().collect()
}

/// The wanted probe, with a timeout that fits its interval.
fn probe(spec: &Spec, current_timeout: Option<i32>) -> Probe {
    let too_long = current_timeout.unwrap_or(DEFAULT_TIMEOUT) > spec.probe.interval;
    let shortened = too_long.then_some(spec.probe.interval - 1);
    Probe { timeout: spec.probe.timeout.or(shortened).or(current_timeout), ..spec.probe.clone() }
}

/// Plans the target group of one listener, which now has `current`. A group that serves is kept
/// whatever its name.
pub(super) fn ensure(
    facts: &Facts,
    spec: &Spec,
    listener: &Listener,
    current: Option<&TargetGroup>,
    plan: &mut Plan,
) -> TargetGroup {
    let all = &facts.seen.target_groups;
    let is_current =
        |group: &TargetGroup| current.is_some_and(|current| current.name == group.name);
    let serving = all.iter().filter(|group| group.serves(listener));
    let serving =
        serving.max_by_key(|group| (is_current(group), group.balancer.is_some(), &group.name));
    let group = serving.cloned().unwrap_or_else(|| create(facts, spec, listener, plan));

    let probe = probe(spec, group.probe.timeout);
    let change = Change::new(Action::Update, "health check of", &group.name).part(Part::Probe);
    let change = group.probe.compare(&probe, change);
    if !change.fields.is_empty() {
        // By then the Nodes admit the new probe.
        let write =
            Write::SetProbe { group: group.name.clone(), probe, old_port: group.probed_port() };
        plan.add(Stage::Listen, Do(write), [change]);
    }
    let same_port =
        |old: &&TargetGroup| old.balancer.is_some() && old.node_port == listener.node_port;
    let replaced = current.or(all.iter().find(same_port));
    set_attributes(spec, &group, replaced.filter(|old| old.name != group.name), plan);
    move_members(facts, &group, plan);
    group
}

fn create(facts: &Facts, spec: &Spec, listener: &Listener, plan: &mut Plan) -> TargetGroup {
    let shape = shape(listener.node_port, &listener.node_protocol, &spec.probe);
    let group = TargetGroup {
        name: shape.name(facts.site, facts.service, listener.port),
        node_port: shape.node_port,
        protocol: shape.protocol,
        probe: probe(spec, None),
        ..TargetGroup::default()
    };
    let check = format!("{} {}{}", spec.probe.protocol, spec.probe.port_text(), spec.probe.path);
    let change = Change::new(Action::Create, KIND, &group.name)
        .part(Part::Listener)
        .field("Protocol", "", &group.protocol)
        .field("Port", "", group.node_port)
        .field("HealthCheck", "", check);
    let tags = names::tags(facts.site, facts.service, &spec.user_tags);
    let write = Write::CreateTargetGroup { group: Box::new(group.clone()), tags };
    plan.add(Stage::Make, Do(write), [change]);
    group
}

fn set_attributes(
    spec: &Spec,
    group: &TargetGroup,
    replaced: Option<&TargetGroup>,
    plan: &mut Plan,
) {
    let actual = group.attributes.clone().unwrap_or_default();
    let changed = attributes::differing(&spec.target_attributes, &actual);
    if !changed.is_empty() {
        let change = Change::new(Action::Update, KIND, &group.name);
        let change = attributes::describe(change, &actual, &changed);
        plan.add(
            Stage::Prepare,
            Do(Write::SetTargetAttributes(group.name.clone(), changed)),
            [change],
        );
    }
    let Some(old) = replaced.filter(|_| group.balancer.is_none()) else { return };
    let Some(mut inherited) = old.attributes.clone() else {
        let why = format!(
            "{} replaces {} with default attributes: copying them needs \
             elasticloadbalancing:DescribeTargetGroupAttributes",
            group.name, old.name
        );
        return plan.warn("PermissionMissing", why);
    };
    inherited.retain(|key, _| !spec.target_attributes.contains_key(key));
    // These have defaults that depend on the protocol, which AWS enforces for UDP.
    if (old.protocol == "UDP") != spec.udp {
        inherited.retain(|key, _| !key.contains("client_ip") && !key.contains("termination"));
    }
    if !attributes::differing(&inherited, &actual).is_empty() {
        plan.add(Stage::Configure, Do(Write::InheritAttributes(group.name.clone(), inherited)), []);
    }
}

/// Whether a listener would lose requests if it moved from `old` to `new` now. AWS may not probe a
/// group until a listener uses it, so only `initial` targets are waited for.
pub(super) fn is_warming_up(facts: &Facts, old: &TargetGroup, new: &TargetGroup) -> bool {
    // A stale read may show no target at all.
    let is_down = !old.members.is_empty() && old.members.values().all(|it| *it == Health::Other);
    facts.waits
        && !is_down
        && (old.protocol == "UDP") == (new.protocol == "UDP")
        && facts.owner_of_node_port(old.node_port).is_none_or(|uid| *uid == facts.service.uid)
        && new.members.values().any(|health| *health == Health::Initial)
}

pub(super) fn move_members(facts: &Facts, group: &TargetGroup, plan: &mut Plan) {
    let current: Ids = group.members.keys().cloned().collect();
    let Moves { join, mut leave, recheck, expects_more } = match facts.backends {
        Some(backends) => backends.moves(&current, true),
        // With no word from the cluster, a new group gets those members of the others that run.
        None if group.balancer.is_none() => {
            let running = facts.machines.iter().filter(|(_, listed)| listed.can_be_target());
            let join = running.map(|(id, _)| id.clone()).filter(|id| !current.contains(id));
            Moves { join: join.collect(), ..Moves::default() }
        }
        None => Moves::default(),
    };
    plan.recheck_members(recheck);
    let join: Ids = join.into_iter().take(TARGETS_PER_CALL).collect();
    if !join.is_empty() {
        let change = members::change(Action::Create, &group.name, &join);
        plan.add(
            Stage::Join,
            Do(Write::Register(group.name.clone(), group.node_port, join)),
            [change],
        );
    }
    // The last members that carry traffic stay until one of the others is in service.
    let stays =
        |wanted| group.members.iter().any(|(id, &health)| health == wanted && !leave.contains(id));
    if facts.waits
        && group.balancer.is_some()
        && (expects_more || stays(Health::Initial))
        && !stays(Health::Healthy)
    {
        let count = leave.len();
        leave.retain(|id| group.members.get(id) == Some(&Health::Other));
        plan.holds_member |= leave.len() < count;
    }
    let strays = group.strays.iter().filter(|_| facts.backends.is_some()).cloned();
    let leave = leave.into_iter().map(|id| (id, group.node_port)).chain(strays);
    let leave: Vec<_> = leave.take(TARGETS_PER_CALL).collect();
    if !leave.is_empty() {
        let change = members::change(Action::Delete, &group.name, leave.iter().map(|(id, _)| id));
        plan.add(Stage::Leave, Do(Write::Deregister(group.name.clone(), leave)), [change]);
    }
}

/// Plans the deletion of all groups but those that are `kept`.
pub(super) fn remove_others(facts: &Facts, kept: &[String], plan: &mut Plan) {
    for group in facts.seen.target_groups.iter().filter(|group| !kept.contains(&group.name)) {
        let change = Change::new(Action::Delete, KIND, &group.name);
        plan.add(Stage::Remove, Do(Write::DeleteTargetGroup(group.name.clone())), [change]);
    }
}
