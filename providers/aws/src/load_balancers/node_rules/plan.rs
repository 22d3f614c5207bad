//! Words each load balancer's request, and chooses the group of each Node that is to hold it.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Action, Annotations};

use super::request::{CLIENT, HEALTH, REPLACES, Request, balancer_of};
use crate::cluster_tag::ClusterTag;
use crate::instances::Machine;
use crate::load_balancers::groups::{Group, Groups, Rule, RuleEdit, Rules, Source};
use crate::load_balancers::network::{self, TargetGroup};
use crate::load_balancers::plan::Facts;
use crate::load_balancers::spec::{self, EVERYONE, EVERYONE_V6, Kind, Spec, transports};
use crate::load_balancers::steps::{Plan, Stage};
use crate::load_balancers::{annotations, own_group};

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

/// The groups from which the Nodes admit the classic load balancer now.
pub(in crate::load_balancers) fn trusted(facts: &Facts) -> BTreeSet<String> {
    let attached = attached(facts);
    let mut trusted = in_exchange(facts, &attached);
    trusted.extend(source(facts, &attached).cloned());
    trusted
}

/// The groups that may get or lose rules. The one of `ElbSecurityGroup` is never edited.
pub(in crate::load_balancers) fn editable<'a>(
    facts: &Facts<'a>,
) -> impl Iterator<Item = &'a Group> {
    let config = &facts.site.config;
    let groups = facts.seen.groups.values().map(|group| &**group);
    groups.filter(|group| {
        !config.leave_node_groups && config.classic_group.as_ref() != Some(&group.id)
    })
}

fn request(facts: &Facts) -> Request {
    Request { balancer: facts.service.uid.cloud_name(), ..Request::default() }
}

/// The ports that the load balancer probes or has just probed.
fn probe_ports(facts: &Facts) -> BTreeSet<i32> {
    let current = facts.seen.target_groups.iter().filter_map(|group| group.probe.port);
    let shared =
        facts.site.config.shared_probe.iter().filter(|_| !facts.seen.target_groups.is_empty());
    let former = facts.seen.former.probe_ports.iter().copied();
    current.chain(former).chain(shared.map(|(port, _)| (*port).into())).collect()
}

/// `groups` are those that the load balancer should have; `None` keeps those that it has.
pub(in crate::load_balancers) fn for_classic(
    facts: &Facts,
    groups: Option<&[String]>,
    plan: &mut Plan,
) {
    let attached = attached(facts);
    let groups = groups.unwrap_or(&attached);
    let Some(new) = source(facts, groups) else { return };
    let mut request = request(facts);
    request.own_group = own_group::find(facts, Kind::Classic).map(|group| group.id.clone());
    // The rules of an extra group that leaves are the user's. Those of a main one are ours.
    let mut replaced = in_exchange(facts, &attached);
    replaced.extend(facts.seen.former.groups.iter().filter(|id| attached.contains(id)).cloned());
    if attached.iter().all(|id| id != new || !is_trusted(facts, id)) {
        let old: Vec<_> = attached.iter().filter(|id| *id != new).cloned().collect();
        replaced.extend(source(facts, &old).filter(|id| is_trusted(facts, id)).cloned());
    }
    replaced.retain(|id| !groups.contains(id));
    let note = replaced.first().map(|old| format!("{REPLACES}{old}"));
    request.wanted.insert(Rule::all_from(new), note.unwrap_or_default());
    request.before.groups = replaced;
    request.before.groups.insert(new.clone());
    settle(facts, request, plan);
}

/// `subnets` are the ranges from which the load balancer probes, if all are known. `held` are the
/// old target groups that still have a listener. Without a `spec`, the rules stay as they are and
/// only follow the Nodes.
pub(in crate::load_balancers) fn for_network(
    facts: &Facts,
    spec: Option<&Spec>,
    subnets: Option<&[&str]>,
    held: &[&TargetGroup],
    plan: &mut Plan,
) {
    let mut request = request(facts);
    request.described = true;
    request.before.probe_ports = probe_ports(facts);
    let (client, health) = (format!("{CLIENT}{}", facts.name), format!("{HEALTH}{}", facts.name));
    let existing = |keep: &dyn Fn(&Group, &Rule, &String) -> bool| -> Rules {
        let all =
            editable(facts).flat_map(|group| group.rules.iter().map(move |rule| (group, rule)));
        let kept = all.filter(|(group, (rule, note))| keep(group, rule, note));
        kept.map(|(_, (rule, note))| (rule.clone(), note.clone())).collect()
    };
    let probed_now = facts.seen.uses().probe_ports;
    let is_for_our_probes = |group: &Group, rule: &Rule, note: &String| {
        let shared = note.starts_with(HEALTH) && facts.site.cluster.marks(&group.tags);
        *note == health
            || (shared && rule.ports.is_some_and(|(port, _)| probed_now.contains(&port)))
    };
    let Some(spec) = spec else {
        // A stale read must not bring back a rule that has been revoked.
        if facts.seen.is_distrusted {
            return;
        }
        request.wanted =
            existing(&|group, rule, note| *note == client || is_for_our_probes(group, rule, note));
        return settle(facts, request, plan);
    };
    let listening = spec.listeners.iter().map(|it| (&it.node_protocol, it.node_port));
    let forwarded = listening.chain(held.iter().map(|group| (&group.protocol, group.port)));
    let traffic: BTreeSet<_> = forwarded
        .flat_map(|(protocol, port)| transports(protocol).iter().map(move |it| (*it, port)))
        .collect();
    let node_ports: BTreeSet<_> = traffic.iter().map(|(_, port)| *port).collect();
    let wanted_probes = spec.listeners.iter().map(|it| spec.probe.port.unwrap_or(it.node_port));
    let mut probed: BTreeSet<_> =
        wanted_probes.chain(held.iter().map(|group| group.probed_port())).collect();
    let ipv6 = network::has_ipv6_targets(facts, spec);
    let sources = spec.exposure.sources_of(ipv6);
    let everyone = if ipv6 { EVERYONE_V6 } else { EVERYONE };
    let is_open = sources == [Source::Range(everyone.into())];
    // Hidden clients come from where the probes do. Only the load balancer's groups can filter them.
    let is_filtered = facts.seen.network.as_ref().is_some_and(|lb| !lb.groups.is_empty());
    if spec.hides_clients() && is_filtered && !is_open {
        probed.extend(&node_ports);
    }
    let has_udp = traffic.iter().any(|(protocol, _)| *protocol == "udp");
    let needed = has_udp || !is_open || probed != node_ports;
    // Older Go releases make these rules even where all the world is admitted. They open nothing
    // there, so they stay until the ports or the ranges change.
    let open = node_ports.iter().map(|&port| Rule::port("tcp", port, everyone));
    let unchanged = open.eq(existing(&|_, _, note| *note == client).into_keys());
    let signed = existing(&|_, _, note| *note == health);
    match subnets {
        Some(subnets) => {
            let rules = probed
                .iter()
                .flat_map(|&port| subnets.iter().map(move |range| Rule::port("tcp", port, range)));
            let rules = rules.filter(|rule| needed || (unchanged && signed.contains_key(rule)));
            request.wanted.extend(rules.map(|rule| (rule, health.clone())));
        }
        None => request.wanted = existing(&is_for_our_probes),
    }
    for (protocol, port) in traffic {
        let rules = sources.iter().map(|source| Rule::new(protocol, port, source.clone()));
        request.wanted.extend(rules.map(|rule| (rule, client.clone())));
    }
    take_over(facts, plan);
    settle(facts, request, plan);
}

/// A node port belongs to one Service. The rules that its former owner still has on it go before
/// ours are made: that Service would revoke an equal one, and a wider one would admit strangers.
fn take_over(facts: &Facts, plan: &mut Plan) {
    let ports: BTreeSet<_> = spec::node_ports(facts.service).collect();
    let is_left_over = |(rule, note): &(&Rule, &String)| {
        let port = rule.ports.map(|(port, _)| port).filter(|port| ports.contains(port));
        let signer = balancer_of(note).filter(|name| *name != facts.name);
        let Some((port, signer)) = port.zip(signer) else { return false };
        let mut services = facts.cluster.services.values();
        services.find(|service| service.uid.cloud_name() == signer).is_some_and(|former| {
            former.want != facts.service.want || spec::node_ports(former).all(|other| other != port)
        })
    };
    for group in editable(facts) {
        let rules = group
            .rules
            .iter()
            .filter(is_left_over)
            .map(|(rule, note)| (rule.clone(), note.clone()));
        add(plan, Stage::Prepare, RuleEdit::new(Action::Delete, &group.id, rules.collect()));
    }
}

/// Removes all rules of a Service, once its load balancer has gone.
pub(in crate::load_balancers) fn release(facts: &Facts, plan: &mut Plan) {
    let mut request = request(facts);
    request.described = true;
    request.own_group = own_group::find(facts, Kind::Classic).map(|group| group.id.clone());
    request.before.groups = &trusted(facts) | &facts.seen.former.groups;
    // After a crash, only the annotation tells which group a deleted load balancer had.
    let annotations = Annotations::new(&facts.service.annotations);
    let was_classic = !facts.service.ingress.is_empty()
        && annotations.raw(&annotations::TYPE).is_none_or(str::is_empty);
    if was_classic && request.own_group.is_none() && request.before.groups.is_empty() {
        let named = annotations.list(&annotations::GROUPS).into_iter().map(str::to_owned);
        let named: Vec<_> = named.chain(facts.site.config.classic_group.clone()).collect();
        request.before.groups.extend(source(facts, &named).cloned());
    }
    request.before.probe_ports = probe_ports(facts);
    request.hosts = hosts(facts, &request, &mut Plan::default());
    edit_groups(facts, request, plan);
}

fn add(plan: &mut Plan, stage: Stage, edit: RuleEdit) {
    let group = edit.group.clone();
    plan.edit_rules(stage, edit, &group);
}

fn settle(facts: &Facts, mut request: Request, plan: &mut Plan) {
    if facts.site.config.leave_node_groups {
        return;
    }
    request.hosts = hosts(facts, &request, plan);
    request.complete =
        facts.backends.is_some_and(|b| b.undecided.is_empty() && !b.machines.is_empty());
    edit_groups(facts, request, plan);
}

/// Each group gets what it lacks, and then loses what it has too much of.
fn edit_groups(facts: &Facts, request: Request, plan: &mut Plan) {
    let request = Arc::new(request);
    for group in editable(facts) {
        let mut surplus = request.surplus(facts.site, group, &facts.seen.others);
        let removal = |rules| RuleEdit {
            request: Some(request.clone()),
            ..RuleEdit::new(Action::Delete, &group.id, rules)
        };
        if request.hosts.contains(&group.id) {
            let is_stranger = |rule: &Rule, note: &mut String| request.is_stranger(rule, note);
            let strangers: Rules = surplus.extract_if(.., is_stranger).collect();
            let stage = if strangers.is_empty() { Stage::Join } else { Stage::AdmitOnNodes };
            let mut missing = request.missing(group);
            missing.extend(group.to_reassert(&request.wanted, &strangers));
            add(plan, stage, RuleEdit::new(Action::Create, &group.id, missing));
            add(plan, Stage::RestrictOnNodes, removal(strangers));
        }
        add(plan, Stage::Close, removal(surplus));
    }
}

/// The machine's groups that could hold its rules: the tagged ones, or else its only one. `None` if
/// it has several and none is tagged.
pub(in crate::load_balancers) fn candidates<'a>(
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
    let mut hosts = hosts_of(facts, &backends.machines, |group| request.is_in(group), plan);
    // Revoking a rule may cut the connections that are draining.
    let draining = backends.draining.iter().flat_map(|m| candidates(cluster, groups, m)).flatten();
    let is_host = |id: &&String| groups.get(*id).is_some_and(|group| request.is_in(group));
    hosts.extend(draining.filter(is_host).cloned());
    hosts
}

/// One group for each machine. One that `holds_rules` already is preferred.
pub(in crate::load_balancers) fn hosts_of(
    facts: &Facts,
    machines: &[Arc<Machine>],
    holds_rules: impl Fn(&Group) -> bool,
    plan: &mut Plan,
) -> BTreeSet<String> {
    let (cluster, groups) = (&facts.site.cluster, &facts.seen.groups);
    let (mut hosts, mut sorts) = (BTreeSet::new(), BTreeSet::new());
    for machine in machines.iter().filter(|machine| sorts.insert(&machine.groups)) {
        let rank = |id: &&String| {
            let group = groups.get(*id);
            (group.map(|g| (!holds_rules(g), cluster.membership(&g.tags))), (*id).clone())
        };
        match candidates(cluster, groups, machine) {
            Some(ids) => hosts.extend(ids.into_iter().min_by_key(rank).cloned()),
            None => plan.unmet(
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
