//! The Node security group rules for external NLBs that have no security group, such as those from
//! before aws-load-balancer-controller 2.6. They allow CIDR ranges, and Services with the same
//! target port share them.

use std::collections::BTreeSet;

use cloud_api::{Action, IpNet, Service, Want};

use super::node_rules::{OURS, THEIRS, add_or_adopt, target_ports};
use crate::load_balancers::groups::{Group, Rule, RuleEdit, Source};
use crate::load_balancers::network::{self, Network};
use crate::load_balancers::node_rules::editable;
use crate::load_balancers::plan::PlanInput;
use crate::load_balancers::spec::{self, Spec, transports};
use crate::load_balancers::steps::{Plan, Stage};

/// The rules of one Service.
#[derive(Default)]
struct Wanted {
    needed: BTreeSet<Rule>,
    /// Health check rules that a client rule makes redundant. They stay if they exist.
    spare: BTreeSet<Rule>,
}

/// `None` if the ports of its targets are not known.
fn wanted(
    input: &PlanInput,
    service: &Service,
    spec: &Spec,
    lb: &Network,
    ipv6: bool,
) -> Option<Wanted> {
    let mut wanted = Wanted::default();
    if spec.external.as_ref()?.manages_rules == Some(false) {
        return Some(wanted);
    }
    let ids = lb.subnets();
    let subnets = input.observed.subnets.iter().filter(|subnet| ids.contains(&subnet.id));
    let subnets: Vec<_> =
        subnets.filter_map(|it| Some(Source::Range(it.range(ipv6)?.into()))).collect();
    let clients = if lb.internal && !spec.exposure.names_sources {
        let ranges =
            input.observed.neighbours.vpc_ranges.iter().filter(|it| it.contains(':') == ipv6);
        ranges.cloned().map(Source::Range).collect()
    } else {
        spec.exposure.sources_of(ipv6)
    };
    for listener in &spec.listeners {
        let sources = if spec.shows_clients(listener) { &clients } else { &subnets };
        for port in target_ports(input, service, listener.port, ipv6)? {
            for protocol in transports(&listener.protocol) {
                wanted
                    .needed
                    .extend(sources.iter().map(|it| Rule::new(protocol, port, it.clone())));
            }
            for subnet in &subnets {
                let probe = Rule::new("tcp", spec.probe.port.unwrap_or(port), subnet.clone());
                let is_spare =
                    wanted.needed.iter().any(|rule| *rule != probe && includes(rule, &probe));
                if is_spare { &mut wanted.spare } else { &mut wanted.needed }.insert(probe);
            }
        }
    }
    Some(wanted)
}

fn includes(wide: &Rule, narrow: &Rule) -> bool {
    let range = |rule: &Rule| match &rule.source {
        Source::Range(range) => range.parse::<IpNet>().ok(),
        _ => None,
    };
    (&wide.protocol, wide.ports) == (&narrow.protocol, narrow.ports)
        && range(wide).zip(range(narrow)).is_some_and(|(wide, narrow)| wide.contains(&narrow))
}

pub(super) fn admit(
    input: &PlanInput,
    spec: &Spec,
    lb: &Network,
    host_groups: &[&Group],
    plan: &mut Plan,
) {
    let ipv6 = network::has_ipv6_targets(input, spec);
    let Some(Wanted { needed, spare }) = wanted(input, input.service, spec, lb, ipv6) else {
        return;
    };
    for host in host_groups {
        let present = spare.iter().filter(|rule| host.has(rule));
        add_or_adopt(
            host,
            needed.iter().chain(present).cloned().collect(),
            Stage::AllowOnNodes,
            plan,
        );
    }
    let ports: BTreeSet<_> = needed.iter().filter_map(|rule| rule.ports).collect();
    let members = input.observed.target_groups.iter().flat_map(|group| group.members.keys());
    let old_ports: BTreeSet<_> = members.map(|&(_, port)| (port, port)).collect();
    let stage = |rule: &Rule| match rule.ports {
        _ if needed.contains(rule) || spare.contains(rule) => None,
        Some(own) if ports.contains(&own) => Some(Stage::RestrictOnNodes),
        Some(old) if old_ports.contains(&old) => None,
        _ => Some(Stage::RevokeOnNodes),
    };
    revoke(input, stage, plan);
}

/// Removes the rules that no Service wants, once a load balancer has gone.
pub(super) fn release(input: &PlanInput, plan: &mut Plan) {
    revoke(input, |_| Some(Stage::RevokeOnNodes), plan);
}

/// Revokes each of our rules at its `stage`, unless it has none or another Service may need it. The
/// other controller's rules on the Service's node ports count as ours.
fn revoke(input: &PlanInput, stage: impl Fn(&Rule) -> Option<Stage>, plan: &mut Plan) {
    let node_ports: BTreeSet<_> = spec::node_ports(input.service).map(|it| (it, it)).collect();
    let is_ours = |rule: &Rule, description: &str| {
        let is_on_node_port = rule.ports.is_some_and(|ports| node_ports.contains(&ports));
        !matches!(rule.source, Source::Group(_))
            && (description == OURS || (description == THEIRS && is_on_node_port))
    };
    let others = std::cell::LazyCell::new(|| others(input));
    for group in editable(input) {
        for due in [Stage::RestrictOnNodes, Stage::RevokeOnNodes] {
            let mut rules = group.rules.clone();
            rules.retain(|rule, description| {
                is_ours(rule, description)
                    && stage(rule) == Some(due)
                    && !others.iter().any(|other| other.may_want(rule))
            });
            plan.edit_rules(due, RuleEdit::new(Action::Delete, &group.id, rules), &group.id);
        }
    }
}

/// Another Service whose NLB has no security group, with its rules if they are known.
struct Other<'a>(&'a Service, Option<Vec<Wanted>>);

impl Other<'_> {
    fn may_want(&self, rule: &Rule) -> bool {
        let Self(service, wanted) = self;
        let Some(wanted) = wanted else {
            let may_be_its =
                |port: &cloud_api::Port| port.target_port.is_none_or(|it| rule.opens(it.into()));
            return spec::node_ports(service).any(|port| rule.opens(port))
                || (super::has_ip_targets(service) && service.ports.iter().any(may_be_its));
        };
        wanted.iter().any(|wanted| wanted.needed.contains(rule) || wanted.spare.contains(rule))
    }
}

fn others<'a>(input: &PlanInput<'a>) -> Vec<Other<'a>> {
    let other = |service: &'a Service| {
        let lb = input.observed.neighbours.without_groups.get(&service.to_string())?;
        let spec = Spec::of(service, &input.site.config, &mut Vec::new()).ok();
        let of_family = |ipv6| wanted(input, service, spec.as_ref()?, lb, ipv6);
        Some(Other(service, [false, true].into_iter().map(of_family).collect()))
    };
    let present = input.cluster.services.values().filter(|it| it.want == Want::Present);
    present.filter(|it| it.uid != input.service.uid).filter_map(|it| other(it)).collect()
}
