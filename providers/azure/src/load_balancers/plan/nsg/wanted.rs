//! The NSG entries that a Service needs: those of its spec, and those that its existing node port
//! rules need as Nodes are added and removed.

use std::collections::BTreeSet;

use cloud_api::{IpFamily, Service, Want};

use super::rule_spec::{RuleSpec, is_managed};
use super::{Comparison, Entries, Rule};
use crate::load_balancers::placement::PoolSet;
use crate::load_balancers::plan::footprint::{Footprint, Path};
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::spec::Spec;

const FAMILIES: [IpFamily; 2] = [IpFamily::V4, IpFamily::V6];

impl<'a> Comparison<'a> {
    pub(super) fn entries_of_task(&self, task: &Task) -> Vec<Entries> {
        let Some(spec) = task.spec() else { return Vec::new() };
        let paths: Vec<_> = self.view.footprint(task.prefix()).paths.iter().collect();
        self.entries_of_spec(task.service, spec, &task.addresses, &[spec.pools()], &paths)
    }

    /// `own` are the addresses of the stacks, as far as they are known.
    fn entries_of_spec(
        &self,
        service: &Service,
        spec: &Spec,
        own: &[Option<String>],
        sets: &[PoolSet],
        paths: &[&Path],
    ) -> Vec<Entries> {
        let mut entries = Vec::new();
        for family in FAMILIES {
            let more = spec.additional_ips.iter().filter(|ip| IpFamily::of(**ip) == family);
            let mut addresses: BTreeSet<_> = more.map(ToString::to_string).collect();
            let mut machines = BTreeSet::new();
            match spec.stacks.iter().position(|stack| stack.family == family) {
                None if addresses.is_empty() => continue,
                None => {}
                Some(index) if spec.floating_ip => {
                    addresses.extend(own.get(index).cloned().flatten())
                }
                Some(_) => machines = self.machines(sets, family, paths),
            }
            let allows = RuleSpec::allows(service, spec, family).into_iter();
            entries.extend(allows.map(|rule_spec| (rule_spec, &addresses | &machines)));
            if spec.access.deny_others {
                entries.push((RuleSpec::deny_all(family), addresses));
                let ports = service.ports.iter().filter_map(|port| port.node_port);
                entries.extend(self.deny_entries(family, ports, &machines));
            }
        }
        entries
    }

    /// For each node port path that no synced spec covers: its existing NSG rules, with the VMs
    /// that are in its pool or are about to be added.
    pub(super) fn entries_of_existing_paths(
        &self,
        task: Option<&Task>,
        footprint: &Footprint,
    ) -> Vec<Entries> {
        let paths = footprint.paths.iter().filter(|path| path.route.node_port().is_some());
        let paths: Vec<_> = paths.filter(|path| !task.is_some_and(|it| it.wants(path))).collect();
        if paths.is_empty() {
            return Vec::new();
        }
        let rules: Vec<_> = self.rules_for(&paths).collect();
        let spec = footprint.service.and_then(|it| Spec::parse(it, self.view.config).0.ok());
        let mut sets: Vec<_> = paths.iter().map(|path| path.pools()).collect();
        sets.dedup();
        let is_empty = !sets.iter().any(|it| self.pools.has_members(it));
        let as_they_are = rules.iter().map(|rule| (rule.rule_spec.clone(), self.machines_in(rule)));
        let Some(service) = footprint.service else { return as_they_are.collect() };
        // A restriction that is being removed is not extended to new Nodes. On those, only the
        // ports that are about to be removed are denied.
        if let Some(spec) = spec.as_ref().filter(|spec| is_unrestricted(spec, &paths)) {
            let mut entries: Vec<_> = as_they_are.collect();
            if spec.internal && (is_empty || !rules.is_empty()) {
                let named: BTreeSet<_> = entries.iter().flat_map(|(_, to)| to.clone()).collect();
                let going = paths.iter().filter(|path| !keeps_port(service, spec, path));
                let ports: Vec<_> = going.filter_map(|path| path.route.node_port()).collect();
                for family in FAMILIES.into_iter().filter(|_| !ports.is_empty()) {
                    let machines = &self.machines(&sets, family, &paths) - &named;
                    entries.push((RuleSpec::deny(family, ports.iter().copied()), machines));
                }
            }
            return entries;
        }
        // NSG rules are deleted with the last backend, so only the spec can recreate them.
        if rules.is_empty()
            && (is_empty || task.is_some_and(Task::is_members_only))
            && let Some(spec) = spec.as_ref().filter(|spec| fits(service, spec, &paths))
        {
            return self.entries_of_spec(service, spec, &[], &sets, &paths);
        }
        let mut entries = Vec::new();
        for family in FAMILIES {
            let machines = self.machines(&sets, family, &paths);
            let shut = self.deny_all_destinations(family);
            let mut is_shut = !shut.is_disjoint(&machines);
            for rule in rules.iter().filter(|rule| rule.rule_spec.family() == family) {
                let to = if rule.rule_spec.allow { machines.clone() } else { &machines - &shut };
                entries.push((rule.rule_spec.clone(), to));
                is_shut |= !shut.is_disjoint(&rule.destinations);
            }
            // If no spec matches an internal Service's current rules, deny its ports until its full
            // sync.
            let unknown =
                rules.is_empty() && is_empty && sets.iter().any(|it| it.placement.internal);
            if unknown || (is_shut && self.may_deny(footprint)) {
                let ports = paths.iter().filter_map(|path| path.route.node_port());
                entries.extend(self.deny_entries(family, ports, &machines));
            }
        }
        entries
    }

    /// The destinations for traffic to node ports. A Node is included from before it joins a pool
    /// until after it has left. While the members are unknown, the existing destinations stay.
    fn machines(&self, sets: &[PoolSet], family: IpFamily, paths: &[&Path]) -> BTreeSet<String> {
        let all = sets.iter().flat_map(|it| self.pools.addresses(it));
        let mut machines: BTreeSet<_> =
            all.filter(|ip| IpFamily::of(*ip) == family).map(|ip| ip.to_string()).collect();
        if self.pools.backends.is_empty()
            || sets.iter().any(|it| self.pools.has_unknown_members(it))
        {
            let rules = self.rules_for(paths).filter(|rule| rule.rule_spec.family() == family);
            machines.extend(rules.flat_map(|rule| self.machines_in(rule)));
        }
        machines
    }

    /// The managed rules that have VMs as destinations for the node ports of the paths.
    pub(super) fn rules_for<'b>(
        &'b self,
        paths: &'b [&Path],
    ) -> impl Iterator<Item = &'b Rule<'a>> {
        self.newest().filter(|rule| {
            is_managed(rule.resource)
                && paths.iter().any(|path| rule.rule_spec.touches_node_port(&path.route))
                && rule.destinations.iter().any(|it| !self.is_frontend(None, it))
        })
    }

    fn machines_in(&self, rule: &Rule) -> BTreeSet<String> {
        rule.destinations.iter().filter(|it| !self.is_frontend(None, it)).cloned().collect()
    }

    /// Denies only the Service's own ports on the VMs, since other Services use them too. A VM that
    /// the Go controller has put in the deny-all rule stays in it.
    fn deny_entries(
        &self,
        family: IpFamily,
        ports: impl Iterator<Item = u16>,
        machines: &BTreeSet<String>,
    ) -> [Entries; 2] {
        let shut = self.deny_all_destinations(family);
        [
            (RuleSpec::deny_all(family), machines & &shut),
            (RuleSpec::deny(family, ports), machines - &shut),
        ]
    }

    /// The destinations of the deny-all rule.
    fn deny_all_destinations(&self, family: IpFamily) -> BTreeSet<String> {
        let rule = self.versions.first().and_then(|all| all.get(&RuleSpec::deny_all(family).name));
        rule.map(|rule| rule.destinations.clone()).unwrap_or_default()
    }

    /// Whether the Service may rely on the deny-all rule. That rule has no ports to match it by.
    pub(super) fn may_deny(&self, footprint: &Footprint) -> bool {
        let says_no = |service: &Service| {
            let spec = Spec::parse(service, self.view.config).0;
            !service.paused
                && service.want == Want::Present
                && spec.is_ok_and(|it| !it.access.deny_others)
        };
        !footprint.paths.is_empty() && !footprint.service.is_some_and(says_no)
    }
}

/// Whether the spec still has the paths' node ports, and the same kind of load balancer.
fn fits(service: &Service, spec: &Spec, paths: &[&Path]) -> bool {
    let is_asked = |path: &&Path| {
        path.placement.internal == spec.internal
            && service.ports.iter().any(|port| port.node_port == path.route.node_port())
    };
    !spec.floating_ip && paths.iter().all(is_asked)
}

/// Whether the spec has the same kind of load balancer as the paths, and no source restriction.
fn is_unrestricted(spec: &Spec, paths: &[&Path]) -> bool {
    spec.access.is_empty() && paths.iter().all(|path| path.placement.internal == spec.internal)
}

/// Whether the spec still has the port or the node port of the path.
fn keeps_port(service: &Service, spec: &Spec, path: &Path) -> bool {
    service.ports.iter().any(|port| {
        port.port == path.route.port
            || (!spec.floating_ip && port.node_port == path.route.node_port())
    })
}
