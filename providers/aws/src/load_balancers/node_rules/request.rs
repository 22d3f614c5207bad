//! The Node rules that one load balancer needs, and their diff against each security group. All
//! Services share these groups, and some of the rules.

use std::collections::BTreeSet;

use crate::account::Site;
use crate::load_balancers::groups::{Group, Rule, Rules};
use crate::load_balancers::observed::Uses;
use crate::load_balancers::spec::EVERYONE;

/// The descriptions that mark NLB rules. The first two are followed by the load balancer's name;
/// the third is shared by all.
pub(super) const CLIENT: &str = "kubernetes.io/rule/nlb/client=";
pub(super) const HEALTH: &str = "kubernetes.io/rule/nlb/health=";
const MTU: &str = "kubernetes.io/rule/nlb/mtu";

/// The description of the rule for a CLB's new group, followed by the old group's ID. After a
/// crash, nothing else distinguishes the old group from an extra one whose rule is the user's.
pub(super) const REPLACES: &str = "kubernetes.io/rule/elb/replaces=";

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Request {
    pub(super) balancer: String,
    pub(super) wanted: Rules,
    /// The groups that should hold the wanted rules.
    pub(super) host_groups: BTreeSet<String>,
    /// Whether `host_groups` is complete, so that other groups may lose the wanted rules.
    pub(super) complete: bool,
    /// Whether this covers the rules that have the load balancer's name in their description.
    pub(super) described: bool,
    /// The load balancer's own group. Any rule that allows all traffic from it is ours.
    pub(super) own_group: Option<String>,
    /// The groups and ports that it has used so far, and may share with others.
    pub(super) before: Uses,
}

/// The network load balancer that a rule with this description is for.
pub(in crate::load_balancers) fn balancer_of(description: &str) -> Option<&str> {
    description.strip_prefix(CLIENT).or(description.strip_prefix(HEALTH))
}

impl Request {
    /// Whether the group has rules for this load balancer.
    pub(super) fn is_in(&self, group: &Group) -> bool {
        group.rules.iter().any(|(rule, note)| match rule.trusted_group() {
            Some(source) => self.before.groups.contains(source) && *source != group.id,
            None => self.names_this_balancer(note),
        })
    }

    fn names_this_balancer(&self, description: &str) -> bool {
        self.described && balancer_of(description) == Some(&self.balancer)
    }

    /// Whether a surplus rule allows unwanted clients to a node port that stays. A health check
    /// rule on a port that is opened to all is revoked with them: otherwise it would look like one
    /// of Go's.
    pub(super) fn allows_unwanted_source(&self, rule: &Rule, description: &str) -> bool {
        let mut clients = self.wanted.iter().filter(|(_, note)| note.starts_with(CLIENT));
        if description.starts_with(HEALTH) {
            let open = rule.ports.map(|(port, _)| Rule::port("tcp", port, EVERYONE));
            return clients.any(|(wanted, _)| Some(wanted) == open.as_ref());
        }
        description.starts_with(CLIENT) && clients.any(|(wanted, _)| wanted.ports == rule.ports)
    }

    /// An equal rule under another description counts as present.
    pub(super) fn missing(&self, group: &Group) -> Rules {
        let mut missing = self.wanted.clone();
        for (rule, note) in &self.wanted {
            if group.rules.get(rule).unwrap_or(note).starts_with(CLIENT) {
                missing.extend(Rule::path_mtu(&rule.source).map(|rule| (rule, MTU.into())));
            }
        }
        missing.retain(|rule, _| !group.has(rule));
        missing
    }

    /// The rules to remove from the group. `others` is what all other load balancers use.
    pub(in crate::load_balancers) fn surplus(
        &self,
        site: &Site,
        group: &Group,
        others: &Uses,
    ) -> Rules {
        let host = self.host_groups.contains(&group.id);
        let is_the_clusters = host || site.cluster.marks(&group.tags);
        let goes = |(rule, note): &(&Rule, &String)| {
            let wanted = self.wanted.contains_key(rule);
            let probed = rule.ports.filter(|_| note.starts_with(HEALTH)).map(|(port, _)| port);
            let ours = match (rule.trusted_group(), probed) {
                (Some(source), _) if *source == group.id || others.groups.contains(source) => false,
                (Some(source), _) if !wanted && self.own_group.as_ref() == Some(source) => true,
                (Some(source), _) => {
                    let plain = note.is_empty() || note.starts_with(REPLACES);
                    self.before.groups.contains(source) && plain && is_the_clusters
                }
                // A health check rule is shared: it is named after its first user, and removed by
                // its last.
                (None, Some(port)) if others.probe_ports.contains(&port) => false,
                (None, Some(port)) if others.traffic_ports.contains(&port) => {
                    self.names_this_balancer(note)
                }
                (None, Some(port))
                    if self.before.probe_ports.contains(&port) && is_the_clusters =>
                {
                    true
                }
                (None, _) => self.names_this_balancer(note),
            };
            ours && (!wanted || (self.complete && !host))
        };
        let pair = |(rule, note): (&Rule, &String)| (rule.clone(), note.clone());
        let mut surplus: Rules = group.rules.iter().filter(goes).map(pair).collect();
        if self.described && (is_the_clusters || !surplus.is_empty()) {
            // A path MTU rule names no load balancer, and lasts while any client rule has its source.
            let kept = group.rules.iter().filter(|(rule, _)| !surplus.contains_key(rule));
            let clients = kept.chain(self.wanted.iter().filter(|_| host));
            let clients = clients.filter(|(_, note)| note.starts_with(CLIENT));
            let sources: BTreeSet<_> = clients.map(|(rule, _)| &rule.source).collect();
            let idle =
                |(rule, note): &(&Rule, &String)| *note == MTU && !sources.contains(&rule.source);
            surplus.extend(group.rules.iter().filter(idle).map(pair));
        }
        surplus
    }
}
