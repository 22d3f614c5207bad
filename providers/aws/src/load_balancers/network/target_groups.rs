//! Finds a Service's target groups, and plans the changes to them.

use cloud_api::{Action, Change, Cluster, Part, Service, Want};

use super::model::{Health, TargetGroup, Write};
use super::{instance_targets, ip_targets};
use crate::account::Site;
use crate::load_balancers::names::{self, NameInputs};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::{Listener, Spec, transports};
use crate::load_balancers::steps::{Plan, Stage, Write::Network as Do};
use crate::load_balancers::{attributes, external};

const KIND: &str = "target group";
/// AWS's default health check timeout, in seconds.
const DEFAULT_TIMEOUT: i32 = 10;

fn name_inputs(node_port: i32, protocol: &str, probe: &Probe) -> NameInputs {
    NameInputs {
        node_port,
        protocol: protocol.into(),
        probe_protocol: probe.protocol.clone(),
        probe_interval: probe.interval,
    }
}

/// The target groups that the Service's NLB uses, and those that were created for it and are not
/// attached, as after a crash.
pub(in crate::load_balancers) fn of_service(
    site: &Site,
    cluster: &Cluster,
    service: &Service,
    all: &[TargetGroup],
) -> Vec<TargetGroup> {
    let balancer = service.uid.cloud_name();
    let prefix = names::prefix(service);
    let is_ours = |group: &&TargetGroup| {
        match &group.balancer {
            _ if group.stack.is_some() => return false,
            Some(user) => return *user == balancer,
            None if !group.name.starts_with(&prefix) => return false,
            None => {}
        }
        let name_inputs = name_inputs(group.port, &group.protocol, &group.probe);
        let for_a_port_of = |service: &Service, name_inputs: &NameInputs| {
            let ports = service.ports.iter().map(|port| port.port.into());
            name_inputs.hashes_to(&group.name, site, service, ports)
        };
        // Names do not include the UID, so a recreated Service gets the same ones.
        let is_in_use_by = |other: &Service| {
            let has_port =
                other.ports.iter().any(|p| p.node_port.map(i32::from) == Some(group.port));
            other.uid != service.uid && other.want == Want::Present && has_port
        };
        let mut others = cluster.services.values();
        if others.any(|other| is_in_use_by(other) && for_a_port_of(other, &name_inputs)) {
            return false;
        }
        let is_usual_for = |service: &Service| {
            name_inputs.with_usual_probes().any(|first| for_a_port_of(service, &first))
        };
        if is_usual_for(service) {
            return true;
        }
        // Trying every health check and every port is slow, so check the likely owners first.
        if cluster.services.values().any(|other| is_usual_for(other)) {
            return false;
        }
        name_inputs.with_any_probe().any(|first| for_a_port_of(service, &first))
            || name_inputs
                .with_usual_probes()
                .any(|first| first.hashes_to(&group.name, site, service, 1..=65535))
    };
    all.iter().filter(is_ours).cloned().collect()
}

/// The desired health check, with a timeout that fits its interval.
fn probe(spec: &Spec, current_timeout: Option<i32>) -> Probe {
    let too_long = current_timeout.unwrap_or(DEFAULT_TIMEOUT) > spec.probe.interval;
    let shortened = too_long.then_some(spec.probe.interval - 1);
    Probe { timeout: spec.probe.timeout.or(shortened).or(current_timeout), ..spec.probe.clone() }
}

/// Plans the target group of one listener, which now has `current`. A group that fits is kept,
/// whatever its name.
pub(super) fn ensure(
    input: &PlanInput,
    spec: &Spec,
    listener: &Listener,
    current: Option<&TargetGroup>,
    plan: &mut Plan,
) -> TargetGroup {
    let all = &input.observed.target_groups;
    let is_current =
        |group: &TargetGroup| current.is_some_and(|current| current.name == group.name);
    let serving = all.iter().filter(|group| group.serves(spec, listener));
    let serving =
        serving.max_by_key(|group| (is_current(group), group.balancer.is_some(), &group.name));
    let group = serving.cloned().unwrap_or_else(|| create(input, spec, listener, plan));

    let probe = probe(spec, group.probe.timeout);
    let change = Change::new(Action::Update, "health check of", &group.name).part(Part::Probe);
    let change = group.probe.compare(&probe, change);
    if !change.fields.is_empty() {
        // By this stage the Nodes allow the new health check port.
        let write =
            Write::SetProbe { group: group.name.clone(), probe, old_port: group.probed_port() };
        plan.add(Stage::Listen, Do(write), [change]);
    }
    let same_port = |old: &&TargetGroup| old.balancer.is_some() && old.port == listener.node_port;
    let replaced = current.or(all.iter().find(same_port));
    // The annotations of an external Service can set every attribute, so its groups inherit none.
    let replaced = replaced.filter(|old| old.name != group.name && spec.external.is_none());
    set_attributes(spec, listener, &group, replaced, plan);
    plan_members(input, &group, plan);
    group
}

fn create(input: &PlanInput, spec: &Spec, listener: &Listener, plan: &mut Plan) -> TargetGroup {
    let name_inputs = name_inputs(listener.node_port, &listener.node_protocol, &spec.probe);
    let mut group = TargetGroup {
        name: name_inputs.name(input.site, input.service, listener.port),
        port: name_inputs.node_port,
        protocol: name_inputs.protocol,
        is_ipv6: has_ipv6_targets(input, spec),
        probe: probe(spec, None),
        ..TargetGroup::default()
    };
    if let Some(external) = &spec.external {
        group.stack = Some(input.service.to_string());
        group.service_port = Some(listener.port);
        group.has_ip_targets = external.ip_targets;
        group.name = external::target_group_name(input.site, input.service, &group);
    }
    let check = format!("{} {}{}", spec.probe.protocol, spec.probe.port_text(), spec.probe.path);
    let change = Change::new(Action::Create, KIND, &group.name)
        .part(Part::Listener)
        .field("Protocol", "", &group.protocol)
        .field("Port", "", group.port)
        .field("HealthCheck", "", check);
    let tags = input.tags(spec, &format!("{}:{}", input.service, listener.port), &spec.user_tags);
    let write = Write::CreateTargetGroup { group: Box::new(group.clone()), tags };
    plan.add(Stage::Create, Do(write), [change]);
    group
}

fn set_attributes(
    spec: &Spec,
    listener: &Listener,
    group: &TargetGroup,
    replaced: Option<&TargetGroup>,
    plan: &mut Plan,
) {
    let actual = group.attributes.clone().unwrap_or_default();
    let asked = spec.target_attributes.get(&listener.port).cloned().unwrap_or_default();
    let changed = attributes::differing(&asked, &actual);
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
    inherited.retain(|key, _| !asked.contains_key(key));
    // The defaults of these depend on the protocol, and AWS enforces them for UDP.
    if transports(&old.protocol) != transports(&group.protocol) {
        inherited.retain(|key, _| !key.contains("client_ip") && !key.contains("termination"));
    }
    if !attributes::differing(&inherited, &actual).is_empty() {
        plan.add(Stage::Configure, Do(Write::InheritAttributes(group.name.clone(), inherited)), []);
    }
}

/// Whether a listener would lose requests if it moved from `old` to `new` now. AWS may not check a
/// group until a listener uses it, so only `initial` targets are waited for.
pub(super) fn is_warming_up(input: &PlanInput, old: &TargetGroup, new: &TargetGroup) -> bool {
    // A stale read may show no target at all.
    let is_down = !old.members.is_empty() && old.members.values().all(|it| *it == Health::Other);
    let shares_protocol =
        transports(&old.protocol).iter().any(|it| transports(&new.protocol).contains(it));
    let owner = input.owner_of_node_port(old.port).filter(|_| !old.has_ip_targets);
    let awaits_endpoints =
        new.has_ip_targets && !input.cluster.endpoints.contains_key(&input.service.uid);
    input.waits
        && !is_down
        && shares_protocol
        && owner.is_none_or(|uid| *uid == input.service.uid)
        && (awaits_endpoints || new.members.values().any(|health| *health == Health::Initial))
}

/// A target group cannot change its IP family, so the first one decides for all.
pub(in crate::load_balancers) fn has_ipv6_targets(input: &PlanInput, spec: &Spec) -> bool {
    input.observed.target_groups.first().map_or(spec.addresses.ipv6_targets, |group| group.is_ipv6)
}

pub(super) fn plan_members(input: &PlanInput, group: &TargetGroup, plan: &mut Plan) {
    if group.has_ip_targets {
        ip_targets::sync(input, group, plan);
    } else {
        instance_targets::sync(input, group, plan);
    }
}

/// Plans the deletion of all groups but those that are `kept`.
pub(super) fn remove_others(input: &PlanInput, kept: &[String], plan: &mut Plan) {
    for group in input.observed.target_groups.iter().filter(|group| !kept.contains(&group.name)) {
        let change = Change::new(Action::Delete, KIND, &group.name);
        plan.add(Stage::DeleteUnused, Do(Write::DeleteTargetGroup(group.name.clone())), [change]);
    }
}
