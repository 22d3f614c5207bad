//! The entries that Services want, and how they are added.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, IpFamily};

use super::{KIND, PRIORITY, Plan, Stage};
use crate::arm::Json;
use crate::load_balancers::plan::footprint::Footprint;
use crate::load_balancers::plan::security_rule::{self, PRIORITIES, Shape, joined};
use crate::load_balancers::plan::{Side, Task, frontend, members};
use crate::load_balancers::spec::Spec;

type Entries = Vec<(Shape, BTreeSet<String>)>;

impl Plan<'_> {
    pub(super) fn entries(&self, task: &Task) -> Entries {
        match task.spec() {
            Some(spec) => self.entries_of_spec(task, spec),
            None if task.follows() => self.entries_that_follow(task),
            None => Vec::new(),
        }
    }

    /// The destinations for traffic to the node ports of `footprint`.
    fn machines(&self, family: IpFamily, footprint: Option<&Footprint>) -> BTreeSet<String> {
        let Some(nodes) = &self.nodes else {
            let rules = footprint.into_iter().flat_map(|footprint| self.rules_for(footprint));
            let rules = rules.filter(|(shape, _)| shape.family() == family);
            return rules.flat_map(|(_, machines)| machines).collect();
        };
        nodes.iter().filter(|ip| IpFamily::of(**ip) == family).map(ToString::to_string).collect()
    }

    fn entries_of_spec(&self, task: &Task, spec: &Spec) -> Entries {
        let mut entries = Vec::new();
        for family in [IpFamily::V4, IpFamily::V6] {
            let more = spec.additional_ips.iter().filter(|ip| IpFamily::of(**ip) == family);
            let mut addresses: BTreeSet<_> = more.map(ToString::to_string).collect();
            let mut machines = BTreeSet::new();
            match spec.stacks.iter().find(|stack| stack.family == family) {
                None => {}
                Some(_) if !spec.floating_ip => {
                    machines = self.machines(family, self.former.get(&task.prefix));
                }
                Some(stack) => {
                    addresses.extend(frontend::wanted_address(self.facts, task, spec, stack));
                }
            }
            let ports =
                || task.service.ports.iter().filter_map(|port| port.node_port.map(u64::from));
            if self.guards_anew(spec, &Shape::deny(family, ports()), &machines) {
                let all = self.own_machines.iter().filter(|ip| IpFamily::of(**ip) == family);
                machines.extend(all.map(ToString::to_string));
            }
            let allows = Shape::allows(&task.service, spec, family).into_iter();
            entries.extend(allows.map(|shape| (shape, &addresses | &machines)));
            if spec.access.deny_others {
                entries.push((Shape::deny_all(family), addresses));
                entries.extend(self.guard(family, ports(), &machines));
            }
        }
        entries
    }

    /// Whether `deny` is about to be made over a pool that may still hold Nodes that are leaving it.
    /// The rules then name all Nodes, until the closing write.
    fn guards_anew(&self, spec: &Spec, deny: &Shape, backends: &BTreeSet<String>) -> bool {
        self.stage == Stage::Open
            && spec.access.deny_others
            && !spec.floating_ip
            && spec.stacks.iter().any(|stack| stack.family == deny.family())
            && !self.observed.iter().any(|rule| rule.is("name", &deny.name))
            && self.shut_off(deny.family()).is_disjoint(backends)
            && members::has_members(self.facts, spec.side)
    }

    /// The Service's observed rules for node ports, with today's Nodes.
    fn entries_that_follow(&self, task: &Task) -> Entries {
        let Some(footprint) = self.now.get(&task.prefix).filter(|f| !f.node_ports.is_empty())
        else {
            return Vec::new();
        };
        let observed = self.rules_for(footprint);
        if observed.is_empty() {
            return self.entries_that_return(task, footprint);
        }
        if self.fitting_spec(task, footprint).is_some_and(|spec| spec.access.is_empty()) {
            // A restriction that is being lifted is not spread.
            return observed;
        }
        let mut entries = Vec::new();
        for family in [IpFamily::V4, IpFamily::V6] {
            let (machines, shut) = (self.machines(family, Some(footprint)), self.shut_off(family));
            let mut is_shut = !shut.is_disjoint(&machines);
            for (shape, named) in observed.iter().filter(|(shape, _)| shape.family() == family) {
                let to = if shape.allow { machines.clone() } else { &machines - &shut };
                entries.push((shape.clone(), to));
                is_shut |= !shut.is_disjoint(named);
            }
            if is_shut && self.may_deny(&task.prefix, footprint) {
                let ports = footprint.node_ports.iter().map(|(_, port)| *port);
                entries.extend(self.guard(family, ports, &machines));
            }
        }
        entries
    }

    /// The Service's spec, if it still asks for the node ports and the load balancer that it has.
    fn fitting_spec(&self, task: &Task, footprint: &Footprint) -> Option<Spec> {
        let asked = Vec::from_iter(task.service.ports.iter().filter_map(|port| port.node_port));
        let is_asked = |(_, port): &(_, u64)| asked.iter().any(|it| u64::from(*it) == *port);
        self.spec_of(&task.prefix).filter(|spec| {
            !spec.floating_ip
                && footprint.sides.iter().eq([&spec.side])
                && footprint.node_ports.iter().all(is_asked)
        })
    }

    /// Rules go with the last backend, and only the spec can bring them back. If that does not
    /// describe the load balancer as it is, an internal Service stays shut until its full sync.
    fn entries_that_return(&self, task: &Task, footprint: &Footprint) -> Entries {
        let ports = || footprint.node_ports.iter().map(|(_, port)| *port);
        if let Some(spec) = self.fitting_spec(task, footprint) {
            return self.entries_of_spec(task, &spec);
        }
        let side = Side::Internal;
        if !footprint.sides.contains(&side) || members::has_members(self.facts, side) {
            return Vec::new();
        }
        let guard = |family| self.guard(family, ports(), &self.machines(family, Some(footprint)));
        [IpFamily::V4, IpFamily::V6].into_iter().flat_map(guard).collect()
    }

    /// Denies only the Service's own ports on the machines, since other Services have theirs there
    /// too. A machine that the Go controller has put in the deny-all rule stays in it.
    fn guard(
        &self,
        family: IpFamily,
        ports: impl Iterator<Item = u64>,
        machines: &BTreeSet<String>,
    ) -> [(Shape, BTreeSet<String>); 2] {
        let shut = self.shut_off(family);
        [
            (Shape::deny_all(family), machines & &shut),
            (Shape::deny(family, ports), machines - &shut),
        ]
    }

    /// The observed destinations of the deny-all rule.
    fn shut_off(&self, family: IpFamily) -> BTreeSet<String> {
        let name = Shape::deny_all(family).name;
        let rule = self.observed.iter().find(|rule| rule.is("name", &name));
        rule.map(security_rule::destinations).unwrap_or_default()
    }

    pub(super) fn add(&mut self, task: &Task, shape: Shape, destinations: BTreeSet<String>) {
        if destinations.is_empty() || shape.ports.is_empty() {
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
}
