//! One write of the security group, worked out from all Services.
//!
//! The unit is an entry: one destination of one rule. Due Services get the entries that they
//! want. Any other entry stays if a Service that is not being settled may rely on it.

mod entries;
mod pruning;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Action, Change};
use serde_json::Value;

use super::children::Children;
use super::footprint::{self, Footprint, Footprints};
use super::security_rule::{self, Shape};
use super::{Facts, Goal, Merged, SECURITY_RULES as RULES, Task, members};
use crate::arm::{Edit, Json, Step};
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
    stage: Stage,
    tasks: &'a [&'a Task],
    now: &'a Footprints,
    /// From before the load balancers were written.
    former: &'a Footprints,
    observed: &'a [Value],
    rules: Children,
    /// The Nodes behind the load balancers, unless the cluster has none at all.
    nodes: Option<BTreeSet<IpAddr>>,
    /// The addresses of all Nodes.
    own_machines: BTreeSet<IpAddr>,
    /// The machines that the rules for each Service's former node ports name.
    reached: BTreeMap<String, BTreeSet<String>>,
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
    let now = footprint::survey(facts);
    let mut plan = Plan { stage, ..Plan::new(facts, group, former, &now, tasks) };
    for task in tasks {
        for (shape, destinations) in plan.entries(task) {
            plan.add(task, shape, destinations);
        }
    }
    for rule in group.items(RULES) {
        plan.prune(rule);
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

/// Names new Nodes in the rules for every Service's node ports, since they are about to join the
/// pools of those that are not due too.
pub(crate) fn admit_nodes(facts: Facts, group: &Value) -> Option<Step> {
    let now = footprint::survey(facts);
    let mut plan = Plan::new(facts, group, &now, &now, &[]);
    for service in facts.cluster.services.values() {
        let task =
            Task { service: service.clone(), prefix: service.uid.cloud_name(), goal: Goal::Follow };
        let Some(footprint) = now.get(&task.prefix).filter(|f| !f.node_ports.is_empty()) else {
            continue;
        };
        // Rules that are missing for another reason than an empty pool are left to its own turn.
        if plan.reached.get(&task.prefix).is_none_or(BTreeSet::is_empty)
            && footprint.sides.iter().any(|&side| members::has_members(facts, side))
        {
            continue;
        }
        for (shape, machines) in plan.entries(&task) {
            plan.add(&task, shape, machines);
        }
    }
    let changes: Vec<_> = plan.merged.changes.into_values().flatten().collect();
    let mut body = group.clone();
    body.set(RULES, plan.rules.into_list());
    (!changes.is_empty()).then_some(Step { edit: Edit::Put(body), changes })
}

/// The destinations of which only Azure can say whether anybody still has them.
pub(crate) fn unexplained(facts: Facts, now: &Footprints) -> BTreeSet<IpAddr> {
    let group = facts.snapshot.security_group.as_ref();
    group.map(|group| Plan::new(facts, group, now, now, &[]).unexplained()).unwrap_or_default()
}

impl<'a> Plan<'a> {
    fn new(
        facts: Facts<'a>,
        group: &'a Value,
        former: &'a Footprints,
        now: &'a Footprints,
        tasks: &'a [&'a Task],
    ) -> Self {
        let nodes = members::backends(facts.config, facts.cluster);
        let mut plan = Self {
            facts,
            stage: Stage::Close,
            tasks,
            now,
            former,
            observed: group.items(RULES),
            rules: Children::new(group.items(RULES)),
            nodes: nodes.map(|all| all.iter().flat_map(|node| members::addresses(node)).collect()),
            own_machines: facts.cluster.nodes.iter().flat_map(|node| node.internal_ips()).collect(),
            reached: BTreeMap::new(),
            settled: BTreeMap::new(),
            unsettled: BTreeMap::new(),
            wanted: BTreeMap::new(),
            merged: Merged::default(),
        };
        plan.sort_addresses();
        for (prefix, footprint) in former.iter().filter(|(_, f)| !f.node_ports.is_empty()) {
            let machines = plan.rules_for(footprint).into_iter().flat_map(|(_, named)| named);
            plan.reached.insert(prefix.clone(), machines.collect());
        }
        plan
    }

    fn sort_addresses(&mut self) {
        let due: BTreeMap<_, _> =
            self.tasks.iter().filter(|t| !t.follows()).map(|&t| (&t.prefix, t)).collect();
        for (prefix, footprint) in self.former.iter().chain(self.now) {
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

    /// The observed rules for the footprint's node ports, each with the machines that it names.
    fn rules_for(&self, footprint: &Footprint) -> Vec<(Shape, BTreeSet<String>)> {
        if footprint.node_ports.is_empty() {
            return Vec::new();
        }
        let managed = self.observed.iter().filter(|rule| security_rule::is_managed(rule));
        let entry = |rule| {
            let shape = Some(Shape::of(rule)).filter(|s| s.touches(&footprint.node_ports))?;
            let mut machines = security_rule::destinations(rule);
            machines.retain(|address| !self.is_frontend(address));
            (!machines.is_empty()).then_some((shape, machines))
        };
        managed.filter_map(entry).collect()
    }
}
