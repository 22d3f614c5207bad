//! Which entries go. Another cluster may share the group and its rules, so an entry goes only if
//! its destination is known to be ours, or nobody's.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Action, Change, Impact};
use serde_json::Value;

use super::{KIND, PRIORITY, Plan, Stage};
use crate::arm::Json;
use crate::load_balancers::plan::footprint::Footprint;
use crate::load_balancers::plan::security_rule::{self, PRIORITIES, Shape, joined};
use crate::load_balancers::plan::{Task, names, public_ip};

impl<'a> Plan<'a> {
    pub(super) fn prune(&mut self, observed: &Value) {
        let shape = Shape::of(observed);
        let managed = security_rule::is_managed(observed);
        let owner = self.tasks.iter().copied().find(|t| {
            !t.follows() && shape.name.to_lowercase().starts_with(&format!("{}-", t.prefix))
        });
        let shared =
            shape.name.starts_with("shared-") && PRIORITIES.contains(&observed.number(PRIORITY));
        // An old deny rule comes before the new allow rules, so it goes as they come.
        let due = self.stage == Stage::Close
            || (!shape.allow && owner.is_some_and(|t| t.spec().is_some()));
        let Some(mut rule) = self.rules.get(&shape.name).filter(|_| due).cloned() else { return };
        let mut destinations = security_rule::destinations(&rule);
        let for_nodes = !shape.denies_all()
            && destinations
                .iter()
                .any(|to| to.parse().is_ok_and(|ip| self.own_machines.contains(&ip)));
        let mut dropped = BTreeMap::<&str, (&Task, BTreeSet<String>)>::new();
        for address in destinations.clone() {
            let by = match owner {
                _ if managed => self.dropper(&shape, &address, for_nodes),
                _ if self.is_still_wanted(&shape, &address) => None,
                None if shared && !self.is_held(&shape, &address) => {
                    self.settled.get(&address).copied()
                }
                owner => owner,
            };
            if let Some(task) = by {
                destinations.remove(&address);
                dropped.entry(&task.prefix).or_insert((task, BTreeSet::new())).1.insert(address);
            }
        }
        if dropped.is_empty() {
            return;
        }
        let action = if destinations.is_empty() { Action::Delete } else { Action::Update };
        for (task, addresses) in dropped.into_values() {
            let change = Change::new(action, KIND, &shape.name).field(
                "destinations",
                joined(&addresses),
                "",
            );
            self.merged.note(
                task,
                if shape.allow { change.impact(Impact::InterruptsTraffic) } else { change },
            );
        }
        security_rule::set_destinations(&mut rule, &destinations);
        if destinations.is_empty() {
            self.rules.remove(&shape.name);
        } else {
            self.rules.put(rule);
        }
    }

    /// Whether a rule under an older name admits no more than is wanted. It may then stay.
    fn is_still_wanted(&self, shape: &Shape, address: &str) -> bool {
        self.wanted.values().any(|(wanted, to)| to.contains(address) && shape.is_within(wanted))
    }

    /// Whether a Service that shares the address with a due one needs the entry.
    fn is_held(&self, shape: &Shape, address: &str) -> bool {
        let others = self.unsettled.get(address).into_iter().flatten();
        others.filter_map(|prefix| self.now.get_key_value(prefix)).any(|(prefix, footprint)| {
            if !shape.denies_all() {
                shape.touches(&footprint.ports) || shape.touches(&footprint.node_ports)
            } else {
                self.may_deny(prefix, footprint)
            }
        })
    }

    /// The due Service on whose account an entry of a managed rule goes, if it goes. A rule is
    /// `for_nodes` if it names one of ours for some ports; its other machines were ours too.
    fn dropper(&self, shape: &Shape, address: &str, for_nodes: bool) -> Option<&'a Task> {
        if self.wanted.get(&shape.name.to_lowercase()).is_some_and(|(_, to)| to.contains(address)) {
            return None;
        }
        if self.is_frontend(address) {
            return self.settled.get(address).copied().filter(|_| !self.is_held(shape, address));
        }
        let relies = |prefix: &str, footprint: &Footprint| match shape.denies_all() {
            true => !footprint.node_ports.is_empty() && self.may_deny(prefix, footprint),
            false => shape.touches(&footprint.node_ports),
        };
        let is_due = |prefix: &String| {
            self.tasks.iter().any(|t| t.prefix == *prefix && (!t.follows() || self.nodes.is_some()))
        };
        if self.now.iter().any(|(prefix, f)| {
            names::is_of_a_service(prefix) && relies(prefix, f) && !is_due(prefix)
        }) {
            return None;
        }
        let may_drop = |task: &&Task| {
            !task.follows() || self.now.get(&task.prefix).is_some_and(|f| relies(&task.prefix, f))
        };
        let had_it = |task: &&Task| match shape.denies_all() {
            true => self.reached.get(&task.prefix).is_some_and(|all| all.contains(address)),
            false => self.former.get(&task.prefix).is_some_and(|f| shape.touches(&f.node_ports)),
        };
        let mut due = self.tasks.iter().copied();
        due.clone().filter(may_drop).find(had_it).or_else(|| {
            let stray = self.nodes.is_some() && (for_nodes || self.is_stray(address));
            due.find(|task| stray && !task.follows())
        })
    }

    /// Whether a destination that no Service accounts for can be nobody else's.
    fn is_stray(&self, address: &str) -> bool {
        let (snapshot, cluster) = (self.facts.snapshot, &self.facts.config.cluster);
        match snapshot.public_ips().find(|ip| public_ip::address(ip) == address) {
            Some(ip) => public_ip::is_spare(ip, cluster),
            None if self.reached.values().any(|machines| machines.contains(address)) => true,
            None => address
                .parse()
                .is_ok_and(|ip| self.own_machines.contains(&ip) || snapshot.vacant.contains(&ip)),
        }
    }

    /// The destinations of managed rules that nothing in the cluster or the snapshot explains.
    pub(super) fn unexplained(&self) -> BTreeSet<IpAddr> {
        let mut known: BTreeSet<_> = self.reached.values().flatten().cloned().collect();
        known.extend(self.facts.snapshot.public_ips().map(public_ip::address));
        let managed = self.observed.iter().filter(|rule| security_rule::is_managed(rule));
        managed
            .flat_map(security_rule::destinations)
            .filter(|address| !self.is_frontend(address) && !known.contains(address))
            .filter_map(|address| address.parse().ok())
            .filter(|ip| !self.own_machines.contains(ip))
            .collect()
    }
}
