//! The rules in the Nodes' groups that admit the external load balancers.
//!
//! One rule admits all traffic from the backend group, so Services have no ports to agree on. Only
//! load balancers are in that group, and they send only to their targets. Where
//! aws-load-balancer-controller has left a narrower rule that is enough, that is taken over instead.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Action, Cluster, Node, Service};

use super::{bare_rules, groups};
use crate::instances::Machine;
use crate::load_balancers::groups::{Group, Rule, RuleEdit, Rules, Source};
use crate::load_balancers::network::{self, Network};
use crate::load_balancers::plan::Facts;
use crate::load_balancers::spec::{Spec, transports};
use crate::load_balancers::steps::{Plan, Stage};
use crate::load_balancers::{members, node_rules};

/// The description of our rules.
pub(super) const OURS: &str = "cloud-controller/external-load-balancers";
/// That controller revokes the rules with this description that none of its bindings needs.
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

/// One group for each machine that has a target.
fn hosts<'a>(facts: &Facts<'a>, plan: &mut Plan) -> Vec<&'a Group> {
    let mut machines: Vec<Arc<Machine>> =
        facts.backends.map(|backends| backends.machines.clone()).unwrap_or_default();
    for node in nodes_of_pods(facts.cluster, facts.service) {
        let listed = members::instance_of(facts.site, node).and_then(|id| facts.machines.get(&id));
        machines.extend(listed.and_then(|listed| listed.machine.clone()));
        plan.recheck_members(listed.filter(|it| it.machine.is_none()).and_then(|it| it.recheck));
    }
    let holds_rules = |group: &Group| group.rules.values().any(|it| it == OURS || it == THEIRS);
    let ids = node_rules::hosts_of(facts, &machines, holds_rules, plan);
    node_rules::editable(facts).filter(|group| ids.contains(&group.id)).collect()
}

/// The ports of the targets behind one port of the Service. `None` if they are not known.
pub(super) fn target_ports(
    facts: &Facts,
    service: &Service,
    port: i32,
    ipv6: bool,
) -> Option<BTreeSet<i32>> {
    let entry = service.ports.iter().find(|it| i32::from(it.port) == port)?;
    let fixed = if super::has_ip_targets(service) { entry.target_port } else { entry.node_port };
    // The slices of a Service without a selector may name any port.
    let listed = super::has_ip_targets(service)
        .then(|| network::target_ports(facts.cluster, service, port, ipv6))
        .flatten();
    listed.filter(|it| !it.is_empty() || fixed.is_none()).or(fixed.map(|port| [port.into()].into()))
}

/// Each protocol and port to which the load balancer sends traffic or probes.
fn needs(facts: &Facts) -> BTreeSet<(&'static str, i32)> {
    let mut needs = BTreeSet::new();
    for group in &facts.seen.target_groups {
        let ports = |port| target_ports(facts, facts.service, port, group.is_ipv6);
        for port in group.service_port.and_then(ports).into_iter().flatten() {
            needs.extend(transports(&group.protocol).iter().map(|protocol| (*protocol, port)));
            needs.insert(("tcp", group.probe.port.unwrap_or(port)));
        }
    }
    needs
}

/// Without a `spec`, a load balancer that has no group gets no new rule.
pub(in crate::load_balancers) fn admit_on_nodes(
    facts: &Facts,
    spec: Option<&Spec>,
    lb: &Network,
    plan: &mut Plan,
) {
    if lb.groups.is_empty() {
        if let Some(spec) = spec {
            bare_rules::admit(facts, spec, lb, &hosts(facts, plan), plan);
        }
        return;
    }
    let Some(backend) = groups::backend(facts).filter(|it| lb.groups.contains(&it.id)) else {
        return;
    };
    let mut needs = needs(facts);
    needs.extend(spec.and_then(|spec| spec.probe.port).map(|port| ("tcp", port)));
    let everything = Rule::all_from(&backend.id);
    for host in hosts(facts, plan) {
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
        claim(host, wanted.unwrap_or_else(|| [everything.clone()].into()), Stage::Join, plan);
    }
}

/// Adds the rules that the group lacks, and gives our description to those of the other controller.
pub(super) fn claim(group: &Group, wanted: BTreeSet<Rule>, stage: Stage, plan: &mut Plan) {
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

/// Revokes the rules of both controllers that name the group. Says whether no other rule does.
pub(super) fn revoke_all_from(facts: &Facts, source: &Group, plan: &mut Plan) -> bool {
    let names_it = |rule: &Rule| rule.source == Source::Group(source.id.clone());
    let all = facts.seen.groups.values().filter(|group| group.id != source.id);
    let mut left = all.flat_map(|group| group.rules.keys()).filter(|rule| names_it(rule)).count();
    for group in node_rules::editable(facts).filter(|group| group.id != source.id) {
        let mut rules = group.rules.clone();
        rules.retain(|rule, description| {
            names_it(rule) && [OURS, THEIRS].contains(&description.as_str())
        });
        left -= rules.len();
        plan.edit_rules(Stage::Close, RuleEdit::new(Action::Delete, &group.id, rules), &group.id);
    }
    left == 0
}
