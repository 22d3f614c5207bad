//! Computes the Node rules that each load balancer needs, and which security groups get them.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Action, Annotations};

use super::request::{CLIENT, HEALTH, REPLACES, Request, balancer_of};
use crate::cluster_tag::ClusterTag;
use crate::instances::Machine;
use crate::load_balancers::groups::{Group, Groups, Rule, RuleEdit, Rules, Source};
use crate::load_balancers::network::{self, TargetGroup};
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{self, EVERYONE, EVERYONE_V6, Kind, Spec, transports};
use crate::load_balancers::steps::{Plan, Stage};
use crate::load_balancers::{annotations, own_group};

/// The CLB security group that the Nodes allow: the first tagged one, else the first. One that is
/// yet to be created is ours, and so will be tagged.
fn source<'a>(input: &PlanInput, groups: &'a [String]) -> Option<&'a String> {
    let tagged = |id: &&String| {
        input.observed.groups.get(*id).is_none_or(|group| input.site.cluster.marks(&group.tags))
    };
    groups.iter().find(tagged).or(groups.first())
}

/// The CLB's groups. AWS does not keep their order, so ours and those the Nodes allow go first.
fn attached(input: &PlanInput) -> Vec<String> {
    let mut groups =
        input.observed.classic.as_ref().map(|lb| lb.groups.clone()).unwrap_or_default();
    let own = own_group::find(input, Kind::Classic).map(|group| &group.id);
    groups.sort_by_cached_key(|id| (Some(id) != own, !is_trusted(input, id)));
    groups
}

fn is_trusted(input: &PlanInput, id: &str) -> bool {
    let rule = Rule::all_from(id);
    input.observed.groups.values().any(|group| group.id != id && group.rules.contains_key(&rule))
}

/// The old and the new security group of a replacement that was interrupted.
fn groups_being_replaced(input: &PlanInput, attached: &[String]) -> BTreeSet<String> {
    let rules = input.observed.groups.values().flat_map(|group| &group.rules);
    let pairs = rules.filter_map(|(rule, note)| {
        Some([note.strip_prefix(REPLACES)?.to_owned(), rule.trusted_group()?.clone()])
    });
    pairs.filter(|pair| pair.iter().all(|id| attached.contains(id))).flatten().collect()
}

/// The CLB security groups that the Nodes allow now.
pub(in crate::load_balancers) fn trusted(input: &PlanInput) -> BTreeSet<String> {
    let attached = attached(input);
    let mut trusted = groups_being_replaced(input, &attached);
    trusted.extend(source(input, &attached).cloned());
    trusted
}

/// The groups whose rules we may edit. The one of `ElbSecurityGroup` is never edited.
pub(in crate::load_balancers) fn editable<'a>(
    input: &PlanInput<'a>,
) -> impl Iterator<Item = &'a Group> {
    let config = &input.site.config;
    let groups = input.observed.groups.values().map(|group| &**group);
    groups.filter(|group| {
        !config.leave_node_groups && config.classic_group.as_ref() != Some(&group.id)
    })
}

fn request(input: &PlanInput) -> Request {
    Request { balancer: input.service.uid.cloud_name(), ..Request::default() }
}

/// The ports that the load balancer health checks, or did until recently.
fn probe_ports(input: &PlanInput) -> BTreeSet<i32> {
    let current = input.observed.target_groups.iter().filter_map(|group| group.probe.port);
    let shared =
        input.site.config.shared_probe.iter().filter(|_| !input.observed.target_groups.is_empty());
    let former = input.observed.former.probe_ports.iter().copied();
    current.chain(former).chain(shared.map(|(port, _)| (*port).into())).collect()
}

/// `groups` are those that the load balancer should have; `None` keeps those that it has.
pub(in crate::load_balancers) fn for_classic(
    input: &PlanInput,
    groups: Option<&[String]>,
    plan: &mut Plan,
) {
    let attached = attached(input);
    let groups = groups.unwrap_or(&attached);
    let Some(new) = source(input, groups) else { return };
    let mut request = request(input);
    request.own_group = own_group::find(input, Kind::Classic).map(|group| group.id.clone());
    // When a group is detached, the Node rules for it are ours only if it was the main group.
    let mut replaced = groups_being_replaced(input, &attached);
    replaced
        .extend(input.observed.former.groups.iter().filter(|id| attached.contains(id)).cloned());
    if attached.iter().all(|id| id != new || !is_trusted(input, id)) {
        let old: Vec<_> = attached.iter().filter(|id| *id != new).cloned().collect();
        replaced.extend(source(input, &old).filter(|id| is_trusted(input, id)).cloned());
    }
    replaced.retain(|id| !groups.contains(id));
    let note = replaced.first().map(|old| format!("{REPLACES}{old}"));
    request.wanted.insert(Rule::all_from(new), note.unwrap_or_default());
    request.before.groups = replaced;
    request.before.groups.insert(new.clone());
    plan_rules(input, request, plan);
}

/// `subnets` are the source ranges of the health checks, if all are known. `held` are the old
/// target groups that still have a listener. Without a `spec`, the rules stay as they are and are
/// only copied to the groups of new Nodes.
pub(in crate::load_balancers) fn for_network(
    input: &PlanInput,
    spec: Option<&Spec>,
    subnets: Option<&[&str]>,
    held: &[&TargetGroup],
    plan: &mut Plan,
) {
    let mut request = request(input);
    request.described = true;
    request.before.probe_ports = probe_ports(input);
    let client = format!("{CLIENT}{}", input.name);
    let health = format!("{HEALTH}{}", input.name);
    let existing = |keep: &dyn Fn(&Group, &Rule, &String) -> bool| -> Rules {
        let all =
            editable(input).flat_map(|group| group.rules.iter().map(move |rule| (group, rule)));
        let kept = all.filter(|(group, (rule, note))| keep(group, rule, note));
        kept.map(|(_, (rule, note))| (rule.clone(), note.clone())).collect()
    };
    let probed_now = input.observed.uses().probe_ports;
    let is_for_our_probes = |group: &Group, rule: &Rule, note: &String| {
        let shared = note.starts_with(HEALTH) && input.site.cluster.marks(&group.tags);
        *note == health
            || (shared && rule.ports.is_some_and(|(port, _)| probed_now.contains(&port)))
    };
    let Some(spec) = spec else {
        // A stale read must not bring back a rule that has been revoked.
        if input.observed.is_distrusted {
            return;
        }
        request.wanted =
            existing(&|group, rule, note| *note == client || is_for_our_probes(group, rule, note));
        return plan_rules(input, request, plan);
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
    let ipv6 = network::has_ipv6_targets(input, spec);
    let sources = spec.exposure.sources_of(ipv6);
    let everyone = if ipv6 { EVERYONE_V6 } else { EVERYONE };
    let is_open = sources == [Source::Range(everyone.into())];
    // Without client IP preservation, traffic comes from the same subnets as health checks, and
    // only the NLB's own security groups can filter it.
    let is_filtered = input.observed.network.as_ref().is_some_and(|lb| !lb.groups.is_empty());
    if spec.hides_clients() && is_filtered && !is_open {
        probed.extend(&node_ports);
    }
    let has_udp = traffic.iter().any(|(protocol, _)| *protocol == "udp");
    let needed = has_udp || !is_open || probed != node_ports;
    // Older Go releases create these rules even if the port is open to everyone. They expose
    // nothing more there, so they stay until the ports or the ranges change.
    let open = node_ports.iter().map(|&port| Rule::port("tcp", port, everyone));
    let unchanged = open.eq(existing(&|_, _, note| *note == client).into_keys());
    let own_health_rules = existing(&|_, _, note| *note == health);
    match subnets {
        Some(subnets) => {
            let rules = probed
                .iter()
                .flat_map(|&port| subnets.iter().map(move |range| Rule::port("tcp", port, range)));
            let rules =
                rules.filter(|rule| needed || (unchanged && own_health_rules.contains_key(rule)));
            request.wanted.extend(rules.map(|rule| (rule, health.clone())));
        }
        None => request.wanted = existing(&is_for_our_probes),
    }
    for (protocol, port) in traffic {
        let rules = sources.iter().map(|source| Rule::new(protocol, port, source.clone()));
        request.wanted.extend(rules.map(|rule| (rule, client.clone())));
    }
    revoke_previous_owner(input, plan);
    plan_rules(input, request, plan);
}

/// Revokes the rules that a node port's previous Service still has on it, before ours are added.
/// That Service would later revoke an identical rule, and a wider one would allow too much.
fn revoke_previous_owner(input: &PlanInput, plan: &mut Plan) {
    let ports: BTreeSet<_> = spec::node_ports(input.service).collect();
    let is_left_over = |(rule, note): &(&Rule, &String)| {
        let port = rule.ports.map(|(port, _)| port).filter(|port| ports.contains(port));
        let signer = balancer_of(note).filter(|name| *name != input.name);
        let Some((port, signer)) = port.zip(signer) else { return false };
        let mut services = input.cluster.services.values();
        services.find(|service| service.uid.cloud_name() == signer).is_some_and(|former| {
            former.want != input.service.want || spec::node_ports(former).all(|other| other != port)
        })
    };
    for group in editable(input) {
        let rules = group
            .rules
            .iter()
            .filter(is_left_over)
            .map(|(rule, note)| (rule.clone(), note.clone()));
        add(plan, Stage::Prepare, RuleEdit::new(Action::Delete, &group.id, rules.collect()));
    }
}

/// Removes all rules of a Service, once its load balancer has gone.
pub(in crate::load_balancers) fn release(input: &PlanInput, plan: &mut Plan) {
    let mut request = request(input);
    request.described = true;
    request.own_group = own_group::find(input, Kind::Classic).map(|group| group.id.clone());
    request.before.groups = &trusted(input) | &input.observed.former.groups;
    // After a crash, only the annotation tells which group a deleted load balancer had.
    let annotations = Annotations::new(&input.service.annotations);
    let was_classic = !input.service.ingress.is_empty()
        && annotations.raw(&annotations::TYPE).is_none_or(str::is_empty);
    if was_classic && request.own_group.is_none() && request.before.groups.is_empty() {
        let named = annotations.list(&annotations::GROUPS).into_iter().map(str::to_owned);
        let named: Vec<_> = named.chain(input.site.config.classic_group.clone()).collect();
        request.before.groups.extend(source(input, &named).cloned());
    }
    request.before.probe_ports = probe_ports(input);
    request.host_groups = host_groups(input, &request, &mut Plan::default());
    edit_groups(input, request, plan);
}

fn add(plan: &mut Plan, stage: Stage, edit: RuleEdit) {
    let group = edit.group.clone();
    plan.edit_rules(stage, edit, &group);
}

fn plan_rules(input: &PlanInput, mut request: Request, plan: &mut Plan) {
    if input.site.config.leave_node_groups {
        return;
    }
    request.host_groups = host_groups(input, &request, plan);
    request.complete =
        input.backends.is_some_and(|b| b.undecided.is_empty() && !b.machines.is_empty());
    edit_groups(input, request, plan);
}

/// Adds each group's missing rules, and then removes its surplus ones.
fn edit_groups(input: &PlanInput, request: Request, plan: &mut Plan) {
    let request = Arc::new(request);
    for group in editable(input) {
        let mut surplus = request.surplus(input.site, group, &input.observed.others);
        let removal = |rules| RuleEdit {
            request: Some(request.clone()),
            ..RuleEdit::new(Action::Delete, &group.id, rules)
        };
        if request.host_groups.contains(&group.id) {
            let allows_unwanted_source =
                |rule: &Rule, note: &mut String| request.allows_unwanted_source(rule, note);
            let unwanted: Rules = surplus.extract_if(.., allows_unwanted_source).collect();
            let stage = if unwanted.is_empty() { Stage::Register } else { Stage::AllowOnNodes };
            let mut missing = request.missing(group);
            missing.extend(group.to_reassert(&request.wanted, &unwanted));
            add(plan, stage, RuleEdit::new(Action::Create, &group.id, missing));
            add(plan, Stage::RestrictOnNodes, removal(unwanted));
        }
        add(plan, Stage::RevokeOnNodes, removal(surplus));
    }
}

/// The instance's groups that could hold the rules: the tagged ones, or else its only one. `None`
/// if it has several and none is tagged.
pub(in crate::load_balancers) fn candidates<'a>(
    cluster: &ClusterTag,
    groups: &Groups,
    machine: &'a Machine,
) -> Option<Vec<&'a String>> {
    let is_tagged = |id: &&String| groups.get(*id).is_some_and(|group| cluster.marks(&group.tags));
    match machine.groups.iter().filter(is_tagged).collect::<Vec<_>>() {
        tagged if !tagged.is_empty() => Some(tagged),
        _ => (machine.groups.len() < 2).then(|| machine.groups.iter().collect()),
    }
}

/// The security groups that get the rules: one for each Node.
fn host_groups(input: &PlanInput, request: &Request, plan: &mut Plan) -> BTreeSet<String> {
    let cluster = &input.site.cluster;
    let groups = &input.observed.groups;
    let Some(backends) = input.backends else {
        let holding = groups.values().filter(|group| request.is_in(group));
        let ours = holding.filter(|group| request.described || cluster.marks(&group.tags));
        return ours.map(|group| group.id.clone()).collect();
    };
    let mut host_groups = hosts_of(input, &backends.machines, |group| request.is_in(group), plan);
    // Revoking a rule may cut the connections that are draining.
    let draining = backends.draining.iter().flat_map(|m| candidates(cluster, groups, m)).flatten();
    let is_host = |id: &&String| groups.get(*id).is_some_and(|group| request.is_in(group));
    host_groups.extend(draining.filter(is_host).cloned());
    host_groups
}

/// One security group for each instance. One that `holds_rules` already is preferred.
pub(in crate::load_balancers) fn hosts_of(
    input: &PlanInput,
    machines: &[Arc<Machine>],
    holds_rules: impl Fn(&Group) -> bool,
    plan: &mut Plan,
) -> BTreeSet<String> {
    let cluster = &input.site.cluster;
    let groups = &input.observed.groups;
    let mut host_groups = BTreeSet::new();
    let mut sorts = BTreeSet::new();
    for machine in machines.iter().filter(|machine| sorts.insert(&machine.groups)) {
        let rank = |id: &&String| {
            let group = groups.get(*id);
            (group.map(|g| (!holds_rules(g), cluster.membership(&g.tags))), (*id).clone())
        };
        match candidates(cluster, groups, machine) {
            Some(ids) => host_groups.extend(ids.into_iter().min_by_key(rank).cloned()),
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
    host_groups
}
