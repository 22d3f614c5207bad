//! What one load balancer needs of the Nodes' groups, and which rules that adds to or removes from
//! each. All Services share these groups, and some of the rules.

use std::collections::BTreeSet;

use crate::account::Site;
use crate::load_balancers::groups::{Group, Rule, Rules};
use crate::load_balancers::seen::Uses;
use crate::load_balancers::spec::EVERYONE;

/// The descriptions that mark the rules of network load balancers. The first two go on with the
/// load balancer's name; the third is shared by all.
pub(super) const CLIENT: &str = "kubernetes.io/rule/nlb/client=";
pub(super) const HEALTH: &str = "kubernetes.io/rule/nlb/health=";
const MTU: &str = "kubernetes.io/rule/nlb/mtu";

/// Describes the rule for a classic load balancer's new group, and goes on with the old one's ID.
/// After a crash, nothing else tells the old group from an extra one whose rule is the user's.
pub(super) const REPLACES: &str = "kubernetes.io/rule/elb/replaces=";

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Request {
    pub(super) balancer: String,
    pub(super) wanted: Rules,
    /// The groups that should hold the wanted rules.
    pub(super) hosts: BTreeSet<String>,
    /// Whether `hosts` is complete, so that other groups may lose the wanted rules.
    pub(super) complete: bool,
    /// Whether the rules with the load balancer's name in their description are concerned.
    pub(super) described: bool,
    /// The load balancer's own group. Any rule that trusts it is ours.
    pub(super) own_group: Option<String>,
    /// What it has used so far and may share with others.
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
            None => self.signed(note),
        })
    }

    fn signed(&self, description: &str) -> bool {
        self.described && balancer_of(description) == Some(&self.balancer)
    }

    /// Whether a surplus rule admits clients to a node port that stays. A probe's rule on a port
    /// that opens to all goes in the same call: left alone, it would pass for one of Go's.
    pub(super) fn is_stranger(&self, rule: &Rule, description: &str) -> bool {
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

    /// `others` is what all other load balancers use.
    pub(in crate::load_balancers) fn surplus(
        &self,
        site: &Site,
        group: &Group,
        others: &Uses,
    ) -> Rules {
        let host = self.hosts.contains(&group.id);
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
                // The first to probe a port names its rule, and the last removes it.
                (None, Some(port)) if others.probe_ports.contains(&port) => false,
                (None, Some(port)) if others.traffic_ports.contains(&port) => self.signed(note),
                (None, Some(port))
                    if self.before.probe_ports.contains(&port) && is_the_clusters =>
                {
                    true
                }
                (None, _) => self.signed(note),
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
