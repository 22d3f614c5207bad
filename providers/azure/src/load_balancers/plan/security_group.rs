//! One write of the security group, worked out from all Services.
//!
//! The unit is an entry: one destination of one rule. Due Services get the entries that they
//! want. Any other entry stays if a Service that is not being settled may rely on it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Action, Change, Error, Impact, IpFamily};
use serde_json::Value;

use super::children::Children;
use super::footprint::{self, Footprint, Footprints};
use super::security_rule::{self, PRIORITIES, Shape, joined};
use super::{Facts, Merged, SECURITY_RULES as RULES, Task, frontend, members, names, public_ip};
use crate::arm::{Edit, Json};
use crate::load_balancers::spec::Spec;

const PRIORITY: &str = "properties/priority";
const KIND: &str = "security rule";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// Adds entries only, while the load balancer still has its old rules.
    Open,
    /// Also removes those that nobody needs.
    Close,
}

struct Plan<'a> {
    facts: Facts<'a>,
    tasks: &'a [&'a Task],
    now: Footprints,
    /// From before the load balancers were written.
    former: &'a Footprints,
    rules: Children,
    /// The Nodes behind the load balancers, unless the cluster has none at all.
    nodes: Option<BTreeSet<IpAddr>>,
    /// The due Service that has, had or wants each address.
    settled: BTreeMap<String, &'a Task>,
    /// The prefixes of the others that have each address.
    unsettled: BTreeMap<String, Vec<String>>,
    /// The wanted entries, by lower-cased rule name.
    wanted: BTreeMap<String, (Shape, BTreeSet<String>)>,
    merged: Merged,
}

pub(crate) fn plan(facts: Facts, former: &Footprints, stage: Stage, tasks: &[&Task]) -> Merged {
    let Some(group) = &facts.snapshot.security_group else { return Merged::default() };
    let nodes = members::backends(facts.config, facts.cluster);
    let mut plan = Plan {
        facts,
        tasks,
        now: footprint::survey(facts),
        former,
        rules: Children::new(group.items(RULES)),
        nodes: nodes.map(|nodes| nodes.iter().flat_map(|node| members::addresses(node)).collect()),
        settled: BTreeMap::new(),
        unsettled: BTreeMap::new(),
        wanted: BTreeMap::new(),
        merged: Merged::default(),
    };
    plan.sort_addresses();
    for task in tasks {
        for (shape, destinations) in plan.entries(task, group) {
            plan.add(task, shape, destinations);
        }
    }
    for rule in group.items(RULES) {
        plan.prune(rule, stage);
    }

    let (mut merged, mut body) = (plan.merged, group.clone());
    let mut change = Change::new(Action::Update, "security group", group.name());
    if group.in_state("Failed") {
        change = change.field("provisioningState", "Failed", "Succeeded");
    }
    let change = facts.config.tags.apply(&mut body, change);
    if !change.fields.is_empty() {
        let uses_it = |task: &&&Task| task.spec().is_some_and(|spec| !spec.access.is_empty());
        // The write that failed may have been the last one for a Service that is leaving.
        let leaver = tasks.iter().find(|task| task.leaves() && group.in_state("Failed"));
        merged.note_whole(tasks.iter().find(uses_it).or(leaver).copied(), change);
    }
    body.set(RULES, plan.rules.into_list());
    merged.edit = (!merged.changes.is_empty()).then_some(Edit::Put(body));
    merged
}

impl<'a> Plan<'a> {
    fn sort_addresses(&mut self) {
        let due: BTreeMap<_, _> =
            self.tasks.iter().filter(|t| !t.follows()).map(|&t| (&t.prefix, t)).collect();
        for (prefix, footprint) in self.former.iter().chain(&self.now) {
            if let Some(task) = due.get(prefix) {
                self.settled.extend(footprint.addresses.iter().map(|a| (a.clone(), *task)));
            }
        }
        for (prefix, footprint) in self.now.iter().filter(|(prefix, _)| !due.contains_key(prefix)) {
            for address in &footprint.addresses {
                self.unsettled.entry(address.clone()).or_default().push(prefix.clone());
            }
        }
    }

    fn is_frontend(&self, address: &str) -> bool {
        self.settled.contains_key(address) || self.unsettled.contains_key(address)
    }

    /// The spec of a Service that is not being settled. `None` if it cannot be known.
    fn spec_of(&self, prefix: &str) -> Option<Spec> {
        let mut services = self.facts.cluster.services.values();
        let service = services.find(|service| service.uid.cloud_name() == prefix)?;
        Spec::parse(service, self.facts.config).0.ok()
    }

    fn may_deny(&self, prefix: &str, footprint: &Footprint) -> bool {
        !footprint.ports.is_empty()
            && self.spec_of(prefix).is_none_or(|spec| spec.access.deny_others)
    }

    /// The destinations for traffic to the node ports in `ports`.
    fn machines(
        &self,
        family: IpFamily,
        ports: Option<&Footprint>,
        group: &Value,
    ) -> BTreeSet<String> {
        if let Some(nodes) = &self.nodes {
            return nodes
                .iter()
                .filter(|ip| IpFamily::of(**ip) == family)
                .map(ToString::to_string)
                .collect();
        }
        let ours = |rule: &&Value| {
            let shape = Shape::of(rule);
            shape.family() == family && ports.is_some_and(|f| shape.touches(&f.node_ports))
        };
        let rules =
            group.items(RULES).iter().filter(|rule| security_rule::is_managed(rule)).filter(ours);
        rules.flat_map(security_rule::destinations).filter(|a| !self.is_frontend(a)).collect()
    }

    fn entries(&self, task: &Task, group: &Value) -> Vec<(Shape, BTreeSet<String>)> {
        match task.spec() {
            Some(spec) => self.entries_of_spec(task, spec, group),
            None if task.follows() => self.entries_that_follow(task, group),
            None => Vec::new(),
        }
    }

    fn entries_of_spec(
        &self,
        task: &Task,
        spec: &Spec,
        group: &Value,
    ) -> Vec<(Shape, BTreeSet<String>)> {
        let mut entries = Vec::new();
        for family in [IpFamily::V4, IpFamily::V6] {
            let mut destinations = match spec.stacks.iter().find(|stack| stack.family == family) {
                None => BTreeSet::new(),
                Some(_) if !spec.floating_ip => {
                    self.machines(family, self.former.get(&task.prefix), group)
                }
                Some(stack) => {
                    frontend::wanted_address(self.facts, task, spec, stack).into_iter().collect()
                }
            };
            let more = spec.additional_ips.iter().filter(|ip| IpFamily::of(**ip) == family);
            destinations.extend(more.map(ToString::to_string));
            let shapes = Shape::wanted(&task.service, spec, family).into_iter();
            entries.extend(shapes.map(|shape| (shape, destinations.clone())));
        }
        entries
    }

    /// The Service's observed rules for node ports, with today's Nodes.
    fn entries_that_follow(&self, task: &Task, group: &Value) -> Vec<(Shape, BTreeSet<String>)> {
        let Some(footprint) = self.now.get(&task.prefix).filter(|f| !f.node_ports.is_empty())
        else {
            return Vec::new();
        };
        let to_machines = |rule: &&Value| {
            security_rule::is_managed(rule)
                && security_rule::destinations(rule).iter().any(|a| !self.is_frontend(a))
        };
        let shapes: Vec<_> = group.items(RULES).iter().filter(to_machines).map(Shape::of).collect();
        if !shapes.iter().any(|shape| shape.touches(&footprint.node_ports)) {
            // Its rules went with the last backend.
            let spec = self.spec_of(&task.prefix).filter(|spec| !spec.floating_ip);
            return spec.map(|spec| self.entries_of_spec(task, &spec, group)).unwrap_or_default();
        }
        let ours = |s: &Shape| {
            if s.allow {
                s.touches(&footprint.node_ports)
            } else {
                self.may_deny(&task.prefix, footprint)
            }
        };
        let entry = |shape: Shape| {
            let machines = self.machines(shape.family(), Some(footprint), group);
            (shape, machines)
        };
        shapes.into_iter().filter(ours).map(entry).collect()
    }

    fn add(&mut self, task: &Task, shape: Shape, destinations: BTreeSet<String>) {
        if destinations.is_empty() {
            return;
        }
        let entry = self.wanted.entry(shape.name.to_lowercase());
        entry.or_insert_with(|| (shape.clone(), BTreeSet::new())).1.extend(destinations.clone());
        let observed = self.rules.get(&shape.name);
        let present = observed.map(security_rule::destinations).unwrap_or_default();
        let added: BTreeSet<_> = destinations.difference(&present).cloned().collect();
        let old = observed.map(Shape::of);
        let action = if observed.is_some() { Action::Update } else { Action::Create };
        let mut change = Change::new(action, KIND, &shape.name);
        let describe = |s: &Shape| {
            let access = if s.allow { "allow" } else { "deny" };
            [access.into(), s.protocol.to_lowercase(), joined(&s.sources), joined(&s.ports)]
        };
        let fields = ["access", "protocol", "sources", "ports"].iter();
        for ((field, old), new) in
            fields.zip(old.as_ref().map(describe).unwrap_or_default()).zip(describe(&shape))
        {
            change = change.field(field, old, new);
        }
        change = change.field("destinations", "", joined(&added));
        if change.fields.is_empty() {
            return;
        }
        let mut rule = observed.cloned().unwrap_or_default();
        if rule.is_null() {
            let taken: BTreeSet<_> = self.rules.all().map(|rule| rule.number(PRIORITY)).collect();
            let mut free = (*PRIORITIES.start()..*PRIORITIES.end()).filter(|p| !taken.contains(p));
            let Some(priority) = (if shape.allow { free.next() } else { free.next_back() }) else {
                let error =
                    Error::unready("the security group has no free priority from 500 to 4095");
                self.merged.errors.insert(task.service.uid.clone(), error);
                return;
            };
            rule.set(PRIORITY, priority);
        }
        shape.write(&mut rule);
        security_rule::set_destinations(&mut rule, &(&present | &added));
        self.rules.put(rule);
        self.merged.note(
            task,
            if shape.allow { change } else { change.impact(Impact::InterruptsTraffic) },
        );
    }

    fn prune(&mut self, observed: &Value, stage: Stage) {
        let shape = Shape::of(observed);
        let managed = security_rule::is_managed(observed);
        let owner = self.tasks.iter().copied().find(|t| {
            !t.follows() && shape.name.to_lowercase().starts_with(&format!("{}-", t.prefix))
        });
        let shared =
            shape.name.starts_with("shared-") && PRIORITIES.contains(&observed.number(PRIORITY));
        // An old deny rule comes before the new allow rules, so it goes as they come.
        let due =
            stage == Stage::Close || (!shape.allow && owner.is_some_and(|t| t.spec().is_some()));
        let Some(mut rule) = self.rules.get(&shape.name).filter(|_| due).cloned() else { return };
        let mut destinations = security_rule::destinations(&rule);
        let mut dropped = BTreeMap::<&str, (&Task, BTreeSet<String>)>::new();
        for address in destinations.clone() {
            let by = match owner {
                _ if managed => self.dropper(&shape, &address),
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
            if shape.allow {
                shape.touches(&footprint.ports) || shape.touches(&footprint.node_ports)
            } else {
                self.may_deny(prefix, footprint)
            }
        })
    }

    /// The due Service on whose account an entry of a managed rule goes, if it goes.
    fn dropper(&self, shape: &Shape, address: &str) -> Option<&'a Task> {
        if self.wanted.get(&shape.name.to_lowercase()).is_some_and(|(_, to)| to.contains(address)) {
            return None;
        }
        if self.is_frontend(address) {
            return self.settled.get(address).copied().filter(|_| !self.is_held(shape, address));
        }
        let relies = |prefix: &str, f: &Footprint| {
            !f.node_ports.is_empty()
                && if shape.allow { shape.touches(&f.node_ports) } else { self.may_deny(prefix, f) }
        };
        let is_due = |prefix: &String| {
            self.tasks.iter().any(|t| t.prefix == *prefix && (!t.follows() || self.nodes.is_some()))
        };
        if self.now.iter().any(|(prefix, f)| {
            names::is_of_a_service(prefix) && relies(prefix, f) && !is_due(prefix)
        }) {
            return None;
        }
        let had_it = |task: &&Task| {
            self.former.get(&task.prefix).is_some_and(|f| {
                !f.node_ports.is_empty() && (!shape.allow || shape.touches(&f.node_ports))
            })
        };
        let mut due = self.tasks.iter().copied();
        if let Some(task) = due
            .clone()
            .filter(|t| {
                !t.follows()
                    || relies(&t.prefix, self.now.get(&t.prefix).unwrap_or(&Footprint::default()))
            })
            .find(had_it)
        {
            return Some(task);
        }
        // What is left is nobody's, unless it is a machine's or an address that Azure still has.
        let theirs = self.facts.snapshot.public_ips().any(|ip| {
            public_ip::address(ip) == address
                && ip.filled("properties/ipConfiguration/id").is_some()
        });
        let stray = address.parse::<IpAddr>().is_ok() && !theirs && self.nodes.is_some();
        due.find(|task| stray && !task.follows())
    }
}
