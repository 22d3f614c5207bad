//! Words each load balancer's request, and chooses the group of each Node that is to hold it.

use std::collections::BTreeSet;

use super::{CLIENT, HEALTH, Phase, REPLACES, Request, Uses};
use crate::balancers::groups::{Groups, Rule};
use crate::balancers::own_group;
use crate::balancers::plan::Facts;
use crate::balancers::spec::{EVERYONE, Kind, Spec};
use crate::balancers::steps::{Plan, Stage, Step};
use crate::cluster_tag::ClusterTag;
use crate::instances::Machine;

/// The group from which the Nodes admit a classic load balancer: the first tagged one, else the
/// first. One that is yet to be made is ours, and so will be tagged.
fn source<'a>(facts: &Facts, groups: &'a [String]) -> Option<&'a String> {
    let tagged = |id: &&String| {
        facts.seen.groups.get(*id).is_none_or(|group| facts.site.cluster.marks(&group.tags))
    };
    groups.iter().find(tagged).or(groups.first())
}

/// AWS keeps no order of attached groups, so the one that the Nodes trust already comes first.
fn attached(facts: &Facts) -> Vec<String> {
    let mut groups = facts.seen.classic.as_ref().map(|lb| lb.groups.clone()).unwrap_or_default();
    let own = own_group::find(facts, Kind::Classic).map(|group| &group.id);
    groups.sort_by_cached_key(|id| (Some(id) != own, !is_trusted(facts, id)));
    groups
}

fn is_trusted(facts: &Facts, id: &str) -> bool {
    let rule = Rule::all_from(id);
    facts.seen.groups.values().any(|group| group.id != id && group.rules.contains_key(&rule))
}

/// The old and the new group of a replacement that was left half done.
fn in_exchange(facts: &Facts, attached: &[String]) -> BTreeSet<String> {
    let rules = facts.seen.groups.values().flat_map(|group| &group.rules);
    let pairs = rules.filter_map(|(rule, note)| {
        Some([note.strip_prefix(REPLACES)?.to_owned(), rule.trusted_group()?.clone()])
    });
    pairs.filter(|pair| pair.iter().all(|id| attached.contains(id))).flatten().collect()
}

fn request(facts: &Facts) -> Request {
    Request { balancer: facts.name.clone(), ..Request::default() }
}

fn probe_ports(facts: &Facts) -> BTreeSet<i32> {
    facts.seen.target_groups.iter().filter_map(|group| group.probe.port).collect()
}

/// `groups` are those that the load balancer should have; `None` keeps those that it has.
pub(in crate::balancers) fn for_classic(facts: &Facts, groups: Option<&[String]>, plan: &mut Plan) {
    let attached = attached(facts);
    let groups = groups.unwrap_or(&attached);
    let Some(new) = source(facts, groups) else { return };
    let mut request = request(facts);
    request.own_group = own_group::find(facts, Kind::Classic).map(|group| group.id.clone());
    request.after.groups.extend(groups.iter().cloned());
    // The rules of an extra group that leaves are the user's. Those of a main one are ours.
    let mut replaced = in_exchange(facts, &attached);
    if attached.iter().all(|id| id != new || !is_trusted(facts, id)) {
        replaced.extend(source(facts, &attached).cloned());
    }
    replaced.retain(|id| !groups.contains(id));
    let note = replaced.first().map(|old| format!("{REPLACES}{old}"));
    request.wanted.insert(Rule::all_from(new), note.unwrap_or_default());
    request.before.groups = replaced;
    request.before.groups.insert(new.clone());
    settle(facts, request, plan);
}

/// `subnets` are the ranges from which the load balancer probes.
/// Without a `spec`, the rules stay as they are and only follow the Nodes.
pub(in crate::balancers) fn for_network(
    facts: &Facts,
    spec: Option<&Spec>,
    subnets: &[&str],
    plan: &mut Plan,
) {
    let mut request = request(facts);
    request.described = true;
    request.before.probe_ports = probe_ports(facts);
    let (client, health) = (format!("{CLIENT}{}", facts.name), format!("{HEALTH}{}", facts.name));
    let Some(spec) = spec else {
        let all = facts.seen.groups.values().flat_map(|group| &group.rules);
        let ours = all.filter(|(rule, note)| {
            let shared = |(port, _)| request.before.probe_ports.contains(&port);
            **note == client
                || **note == health
                || (note.starts_with(HEALTH) && rule.ports.is_some_and(shared))
        });
        request.wanted = ours.map(|(rule, note)| (rule.clone(), note.clone())).collect();
        request.after = request.before.clone();
        return settle(facts, request, plan);
    };
    request.after.probe_ports.extend(spec.probe.port);
    let node_ports: BTreeSet<_> =
        spec.listeners.iter().map(|listener| listener.node_port).collect();
    let probed: BTreeSet<_> =
        node_ports.iter().map(|&port| spec.probe.port.unwrap_or(port)).collect();
    let held = |rule: &Rule, note: &String| {
        facts.seen.groups.values().any(|group| group.rules.get(rule) == Some(note))
    };
    let needed = spec.udp || spec.sources != [EVERYONE] || probed != node_ports;
    // Older Go releases make these rules even where all the world is admitted. They open nothing
    // there, so they stay until the ports or the ranges change.
    let open: BTreeSet<_> = node_ports.iter().map(|&p| Rule::port("tcp", p, EVERYONE)).collect();
    let rules = facts.seen.groups.values().flat_map(|group| &group.rules);
    let clients = rules.filter(|(_, note)| **note == client).map(|(rule, _)| rule.clone());
    let unchanged = open == clients.collect();
    for &port in &probed {
        let rules = subnets.iter().map(|range| Rule::port("tcp", port, range));
        let rules = rules.filter(|rule| needed || (unchanged && held(rule, &health)));
        request.wanted.extend(rules.map(|rule| (rule, health.clone())));
    }
    let protocol = if spec.udp { "udp" } else { "tcp" };
    for &port in &node_ports {
        let rules = spec.sources.iter().map(|range| Rule::port(protocol, port, range));
        request.wanted.extend(rules.map(|rule| (rule, client.clone())));
    }
    settle(facts, request, plan);
}

/// Removes all rules of a Service. This comes before the load balancer goes, which alone tells
/// whose groups and probe ports they were.
pub(in crate::balancers) fn release(facts: &Facts, plan: &mut Plan) {
    let mut request = request(facts);
    request.described = true;
    request.own_group = own_group::find(facts, Kind::Classic).map(|group| group.id.clone());
    let attached = attached(facts);
    request.before.groups = in_exchange(facts, &attached);
    request.before.groups.extend(source(facts, &attached).cloned());
    request.before.probe_ports = probe_ports(facts);
    request.hosts = hosts(facts, &request, &mut Plan::default());
    close(facts, request, plan);
}

fn settle(facts: &Facts, mut request: Request, plan: &mut Plan) {
    if facts.site.config.leave_node_groups {
        return;
    }
    request.hosts = hosts(facts, &request, plan);
    request.complete =
        facts.backends.is_some_and(|b| b.unlisted.is_empty() && !b.machines.is_empty());
    let edits = request.edits(&facts.site.cluster, &facts.seen.groups, &facts.seen.others);
    // Whoever starts to use a shared rule tells the writer, even if the rule is there for now.
    if !edits.is_empty() || plan.stages.contains_key(&Stage::Make) {
        plan.add(Stage::Join, Step::NodeRules(request.clone()), request.describe(&edits));
    }
    close(facts, request, plan);
}

fn close(facts: &Facts, mut request: Request, plan: &mut Plan) {
    request.phase = Phase::Close;
    let edits = |others: &Uses| request.edits(&facts.site.cluster, &facts.seen.groups, others);
    let nobody = Uses::default();
    // The other users of a rule may be leaving too, which only the writer knows.
    if !facts.site.config.leave_node_groups && !edits(&nobody).is_empty() {
        let changes = request.describe(&edits(&facts.seen.others));
        plan.add(Stage::Close, Step::NodeRules(request), changes);
    }
}

/// The machine's groups that could hold its rules: the tagged ones, or else its only one. `None` if
/// it has several and none is tagged.
pub(in crate::balancers) fn candidates<'a>(
    cluster: &ClusterTag,
    groups: &Groups,
    machine: &'a Machine,
) -> Option<Vec<&'a String>> {
    let is_tagged = |id: &&String| groups.get(*id).is_some_and(|group| cluster.marks(&group.tags));
    match Vec::from_iter(machine.groups.iter().filter(is_tagged)) {
        tagged if !tagged.is_empty() => Some(tagged),
        _ => (machine.groups.len() < 2).then(|| machine.groups.iter().collect()),
    }
}

/// One group for each Node.
fn hosts(facts: &Facts, request: &Request, plan: &mut Plan) -> BTreeSet<String> {
    let (cluster, groups) = (&facts.site.cluster, &facts.seen.groups);
    let Some(backends) = facts.backends else {
        let holding = groups.values().filter(|group| request.is_in(group));
        let ours = holding.filter(|group| request.described || cluster.marks(&group.tags));
        return ours.map(|group| group.id.clone()).collect();
    };
    let (mut hosts, mut sorts) = (BTreeSet::new(), BTreeSet::new());
    for machine in backends.machines.iter().filter(|machine| sorts.insert(&machine.groups)) {
        let rank = |id: &&String| {
            let group = groups.get(*id);
            (group.map(|g| (!request.is_in(g), cluster.membership(&g.tags))), (*id).clone())
        };
        match candidates(cluster, groups, machine) {
            Some(ids) => hosts.extend(ids.into_iter().min_by_key(rank).cloned()),
            None => plan.warn(
                "AmbiguousNodeSecurityGroup",
                format!(
                    "no rule lets traffic reach {}: give one of its security groups the tag {}",
                    machine.id,
                    cluster.key()
                ),
            ),
        }
    }
    hosts
}
