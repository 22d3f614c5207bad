//! The rules in the Nodes' security groups that allow the external NLBs.
//!
//! One rule allows all traffic from the backend group, so Services need not coordinate ports. Only
//! load balancers are in that group, and they send only to their targets. If
//! aws-load-balancer-controller has left a narrower rule that is enough, that one is adopted.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Action, Cluster, Node, Service};

use super::{cidr_rules, groups};
use crate::instances::Machine;
use crate::load_balancers::groups::{Group, Rule, RuleEdit, Rules, Source};
use crate::load_balancers::network::{self, Network};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{Spec, transports};
use crate::load_balancers::steps::{Plan, Stage};
use crate::load_balancers::{members, node_rules};

/// The description of our rules.
pub(super) const OURS: &str = "cloud-controller/external-load-balancers";
/// aws-load-balancer-controller revokes rules with this description that no binding needs.
pub(super) const THEIRS: &str = "elbv2.k8s.aws/targetGroupBinding=shared";

/// The Nodes of the Pods that should be targets.
pub(in crate::load_balancers) fn nodes_of_pods<'a>(
    cluster: &'a Cluster,
    service: &Service,
) -> Vec<&'a Node> {
    let endpoints = cluster.endpoints.get(&service.uid).filter(|_| super::has_ip_targets(service));
    let targets = endpoints.into_iter().flat_map(|all| all.iter()).filter(|it| it.is_target());
    let names: BTreeSet<_> = targets.filter_map(|endpoint| endpoint.node.as_ref()).collect();
    let find = |name: &String| cluster.nodes.binary_search_by(|node| node.name.cmp(name)).ok();
    names
        .into_iter()
        .filter_map(|name| cluster.nodes.get(find(name)?).map(|node| &**node))
        .collect()
}

/// One security group for each instance that has a target.
fn host_groups<'a>(input: &PlanInput<'a>, plan: &mut Plan) -> Vec<&'a Group> {
    let mut machines: Vec<Arc<Machine>> =
        input.backends.map(|backends| backends.machines.clone()).unwrap_or_default();
    for node in nodes_of_pods(input.cluster, input.service) {
        let listed = members::instance_of(input.site, node).and_then(|id| input.machines.get(&id));
        machines.extend(listed.and_then(|listed| listed.machine.clone()));
        plan.recheck_members(listed.filter(|it| it.machine.is_none()).and_then(|it| it.recheck));
    }
    let holds_rules = |group: &Group| group.rules.values().any(|it| it == OURS || it == THEIRS);
    let ids = node_rules::hosts_of(input, &machines, holds_rules, plan);
    node_rules::editable(input).filter(|group| ids.contains(&group.id)).collect()
}

/// The ports of the targets behind one port of the Service. `None` if they are not known.
pub(super) fn target_ports(
    input: &PlanInput,
    service: &Service,
    port: i32,
    ipv6: bool,
) -> Option<BTreeSet<i32>> {
    let entry = service.ports.iter().find(|it| i32::from(it.port) == port)?;
    let fixed = if super::has_ip_targets(service) { entry.target_port } else { entry.node_port };
    // The slices of a Service without a selector may name any port.
    let listed = super::has_ip_targets(service)
        .then(|| network::target_ports(input.cluster, service, port, ipv6))
        .flatten();
    listed.filter(|it| !it.is_empty() || fixed.is_none()).or(fixed.map(|port| [port.into()].into()))
}

/// Each protocol and port to which the load balancer sends traffic or health checks.
fn needs(input: &PlanInput) -> BTreeSet<(&'static str, i32)> {
    let mut needs = BTreeSet::new();
    for group in &input.observed.target_groups {
        let ports = |port| target_ports(input, input.service, port, group.is_ipv6);
        for port in group.service_port.and_then(ports).into_iter().flatten() {
            needs.extend(transports(&group.protocol).iter().map(|protocol| (*protocol, port)));
            needs.insert(("tcp", group.probe.port.unwrap_or(port)));
        }
    }
    needs
}

/// Plans the Node rules. Without a `spec`, an NLB that has no security group gets no new rule.
pub(in crate::load_balancers) fn allow_on_nodes(
    input: &PlanInput,
    spec: Option<&Spec>,
    lb: &Network,
    plan: &mut Plan,
) {
    if lb.groups.is_empty() {
        if let Some(spec) = spec {
            cidr_rules::admit(input, spec, lb, &host_groups(input, plan), plan);
        }
        return;
    }
    let Some(backend) = groups::backend(input).filter(|it| lb.groups.contains(&it.id)) else {
        return;
    };
    let mut needs = needs(input);
    needs.extend(spec.and_then(|spec| spec.probe.port).map(|port| ("tcp", port)));
    let everything = Rule::all_from(&backend.id);
    let host_groups = host_groups(input, plan);
    // aws-load-balancer-controller also adds rules to the security groups of Pods. Adopt those.
    for group in
        node_rules::editable(input).filter(|it| host_groups.iter().all(|host| host.id != it.id))
    {
        let is_needed = |rule: &&Rule| {
            rule.source == everything.source
                && needs.iter().any(|(protocol, port)| rule.covers(protocol, *port))
        };
        add_or_adopt(
            group,
            group.rules.keys().filter(is_needed).cloned().collect(),
            Stage::Register,
            plan,
        );
    }
    for host in host_groups {
        let covering = |(protocol, port): &(&str, i32)| {
            let rules = host.rules.iter().filter(|(rule, description)| {
                let is_known =
                    **rule == everything || [OURS, THEIRS].contains(&description.as_str());
                is_known && rule.source == everything.source && rule.covers(protocol, *port)
            });
            rules
                .min_by_key(|(_, description)| *description == THEIRS)
                .map(|(rule, _)| rule.clone())
        };
        let adopted = needs.iter().map(covering).collect::<Option<BTreeSet<_>>>();
        let wanted = adopted.filter(|rules| !rules.is_empty());
        add_or_adopt(
            host,
            wanted.unwrap_or_else(|| [everything.clone()].into()),
            Stage::Register,
            plan,
        );
    }
}

/// Adds the missing rules, and adopts the other controller's by giving them our description.
pub(super) fn add_or_adopt(group: &Group, wanted: BTreeSet<Rule>, stage: Stage, plan: &mut Plan) {
    let (present, missing): (Rules, Rules) = wanted
        .into_iter()
        .map(|rule| (rule, OURS.to_owned()))
        .partition(|(rule, _)| group.has(rule));
    let theirs = present
        .into_iter()
        .filter(|(rule, _)| group.rules.get(rule).is_some_and(|it| it == THEIRS));
    plan.edit_rules(stage, RuleEdit::new(Action::Create, &group.id, missing), &group.id);
    plan.edit_rules(stage, RuleEdit::new(Action::Update, &group.id, theirs.collect()), &group.id);
}

/// Revokes both controllers' rules that reference the group. Returns whether no other rule does.
pub(super) fn revoke_all_from(input: &PlanInput, source: &Group, plan: &mut Plan) -> bool {
    let names_it = |rule: &Rule| rule.source == Source::Group(source.id.clone());
    let all = input.observed.groups.values().filter(|group| group.id != source.id);
    let mut left = all.flat_map(|group| group.rules.keys()).filter(|rule| names_it(rule)).count();
    for group in node_rules::editable(input).filter(|group| group.id != source.id) {
        let mut rules = group.rules.clone();
        rules.retain(|rule, description| {
            names_it(rule) && [OURS, THEIRS].contains(&description.as_str())
        });
        left -= rules.len();
        plan.edit_rules(
            Stage::RevokeOnNodes,
            RuleEdit::new(Action::Delete, &group.id, rules),
            &group.id,
        );
    }
    left == 0
}
