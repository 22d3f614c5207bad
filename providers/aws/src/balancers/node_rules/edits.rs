//! Which rules a request adds to or removes from each group.

use std::collections::BTreeMap;

use cloud_api::{Action, Change};

use super::{CLIENT, HEALTH, MTU, Phase, REPLACES, Request, Uses};
use crate::balancers::groups::{self, Group, Groups, Rule, Rules};
use crate::cluster_tag::ClusterTag;

/// Rules by the ID of their group.
pub(super) type Edits = BTreeMap<String, Rules>;

impl Request {
    /// `others` is what all other load balancers use.
    pub(super) fn edits(&self, cluster: &ClusterTag, groups: &Groups, others: &Uses) -> Edits {
        let edit = |group: &Group| match self.phase {
            Phase::Open => self.missing(group),
            Phase::Close => self.surplus(group, cluster.marks(&group.tags), others),
        };
        let edits = groups.values().map(|group| (&group.id, edit(group)));
        edits
            .filter(|(_, rules)| !rules.is_empty())
            .map(|(id, rules)| (id.clone(), rules))
            .collect()
    }

    pub(super) fn describe(&self, edits: &Edits) -> Vec<Change> {
        let action = if self.phase == Phase::Open { Action::Create } else { Action::Delete };
        edits.iter().flat_map(|(group, rules)| groups::changes(action, group, rules)).collect()
    }

    /// Whether the group has rules for this load balancer.
    pub(super) fn is_in(&self, group: &Group) -> bool {
        group.rules.iter().any(|(rule, note)| match rule.trusted_group() {
            Some(source) => self.before.groups.contains(source) && *source != group.id,
            None => self.signed(note),
        })
    }

    fn signed(&self, description: &str) -> bool {
        let name = description.strip_prefix(CLIENT).or(description.strip_prefix(HEALTH));
        self.described && name == Some(&self.balancer)
    }

    /// An equal rule under another description counts as present.
    fn missing(&self, group: &Group) -> Rules {
        if !self.hosts.contains(&group.id) {
            return Rules::new();
        }
        let mut missing = self.wanted.clone();
        for (rule, note) in &self.wanted {
            if group.rules.get(rule).unwrap_or(note).starts_with(CLIENT) {
                missing.insert(Rule::path_mtu(rule.source.clone()), MTU.into());
            }
        }
        missing.retain(|rule, _| !group.rules.contains_key(rule));
        missing
    }

    fn surplus(&self, group: &Group, tagged: bool, others: &Uses) -> Rules {
        let host = self.hosts.contains(&group.id);
        let goes = |(rule, note): &(&Rule, &String)| {
            let wanted = self.wanted.contains_key(rule);
            let probed = rule.ports.filter(|_| note.starts_with(HEALTH)).map(|(port, _)| port);
            let ours = match (rule.trusted_group(), probed) {
                (Some(source), _) if *source == group.id || others.groups.contains(source) => false,
                (Some(source), _) if !wanted && self.own_group.as_ref() == Some(source) => true,
                (Some(source), _) => {
                    let plain = note.is_empty() || note.starts_with(REPLACES);
                    self.before.groups.contains(source) && plain && (tagged || host)
                }
                // The first to probe a port names its rule, and the last removes it.
                (None, Some(port)) if others.probe_ports.contains(&port) => false,
                (None, Some(port)) if self.before.probe_ports.contains(&port) => true,
                (None, _) => self.signed(note),
            };
            ours && (!wanted || (self.complete && !host))
        };
        let pair = |(rule, note): (&Rule, &String)| (rule.clone(), note.clone());
        let mut surplus: Rules = group.rules.iter().filter(goes).map(pair).collect();
        // A path MTU rule names no load balancer, and lasts while any client rule has its source.
        let kept = group.rules.iter().filter(|(rule, _)| !surplus.contains_key(rule));
        let clients = kept.chain(self.wanted.iter().filter(|_| host));
        let clients: Vec<_> = clients.filter(|(_, note)| note.starts_with(CLIENT)).collect();
        let idle = |(rule, note): &(&Rule, &String)| {
            *note == MTU && clients.iter().all(|(client, _)| client.source != rule.source)
        };
        if self.described && (tagged || host || !surplus.is_empty()) {
            surplus.extend(group.rules.iter().filter(idle).map(pair));
        }
        surplus
    }
}
