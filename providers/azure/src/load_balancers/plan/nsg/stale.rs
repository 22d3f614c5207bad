//! Finds the NSG entries to remove. Another cluster may share the NSG and its rules, so an entry is
//! removed only if its destination is known to be ours, or unused.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::{Service, Want};

use super::rule_spec::{PRIORITIES, RuleSpec, is_managed};
use super::{Comparison, Entries, Removal, Rule, node_port_description};
use crate::load_balancers::plan::footprint::{Footprint, Path};
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::plan::{names, public_ip};
use crate::resource::network::PublicIp;
use crate::resource::{Id, Name};

impl<'a> Comparison<'a> {
    pub(super) fn removals(&self, wanted: &BTreeMap<Name, Entries>) -> Vec<Removal<'a>> {
        let nodes = self.view.cluster.nodes.iter().flat_map(|node| node.internal_ips());
        let nodes: BTreeSet<_> = nodes.map(|ip| ip.to_string()).collect();
        let mut seen = BTreeSet::new();
        let mut removals = Vec::new();
        for rule in self.versions.iter().flat_map(|rules| rules.values()) {
            let rule_spec = &rule.rule_spec;
            let managed = is_managed(rule.resource);
            // A rule under an older naming scheme may stay while it allows no more than is desired.
            let is_wanted = |address: &String| match wanted.get(&rule_spec.name) {
                Some((_, to)) => to.contains(address),
                None => {
                    !managed
                        && wanted
                            .values()
                            .any(|(it, to)| to.contains(address) && rule_spec.is_within(it))
                }
            };
            let owner = self
                .tasks
                .get(&names::owner(&rule_spec.name))
                .filter(|task| !task.is_members_only());
            let shared = rule_spec.name.starts_with("shared-")
                && PRIORITIES.contains(&rule.resource.priority);
            if !managed && !shared && owner.is_none() {
                continue;
            }
            for address in rule.destinations.iter().filter(|address| !is_wanted(address)) {
                let mut removal = Removal {
                    tasks: Vec::new(),
                    rule: rule_spec.name.clone(),
                    destination: address.clone(),
                    in_use: false,
                    denies: !rule_spec.allow,
                    evidence: None,
                };
                if let Some(task) = owner {
                    removal.tasks = vec![task];
                    removal.in_use = self.old_paths(task).next().is_some();
                } else if let Some(claimants) = self.claims.get(address) {
                    self.attribute_to_frontend(rule_spec, claimants, &mut removal);
                } else if !managed {
                    continue;
                } else if let Some((id, is_spare)) = self.public_ip_at(address) {
                    removal.tasks = if is_spare { self.default_owners() } else { Vec::new() };
                    removal.evidence = Some(id);
                } else if rule_spec.denies_all() {
                    removal.tasks = self.owners_in_deny_all(address, &nodes);
                } else {
                    removal.tasks = self.owners_of_node_ports(rule, address, &nodes);
                }
                if !removal.tasks.is_empty() && seen.insert((&rule_spec.name, address)) {
                    removals.push(removal);
                }
            }
        }
        removals
    }

    /// The Service's paths that its spec no longer asks for.
    fn old_paths(&self, task: &'a Task) -> impl Iterator<Item = &'a Path> {
        self.view.footprint(task.prefix()).paths.iter().filter(|path| !task.wants(path))
    }

    /// Attributes the removal of an entry for a frontend's address to the synced Services that have
    /// that address. The entry stays if another Service shares the address and relies on it.
    fn attribute_to_frontend(
        &self,
        rule_spec: &RuleSpec,
        claimants: &[&'a Name],
        removal: &mut Removal<'a>,
    ) {
        let touches = |path: &Path| rule_spec.touches(&path.route, path.route.port);
        for prefix in claimants {
            let footprint = self.view.footprint(prefix);
            if let Some(task) = self.tasks.get(prefix).filter(|task| !task.is_members_only()) {
                let is_there =
                    |path: &Path| path.address.as_ref().is_none_or(|it| *it == removal.destination);
                removal.in_use |= self
                    .old_paths(task)
                    .any(|it| is_there(it) && (rule_spec.denies_all() || touches(it)));
                removal.tasks.push(task);
            } else if (rule_spec.denies_all() && self.may_deny(footprint))
                || footprint
                    .paths
                    .iter()
                    .any(|it| touches(it) || rule_spec.touches_node_port(&it.route))
            {
                return removal.tasks.clear();
            }
        }
    }

    /// The synced Services to which the removal of a VM from a node port rule is attributed.
    fn owners_of_node_ports(
        &self,
        rule: &Rule,
        address: &str,
        nodes: &BTreeSet<String>,
    ) -> Vec<&'a Task<'a>> {
        let uses_it = |it: &Footprint| {
            it.paths.iter().any(|path| rule.rule_spec.touches_node_port(&path.route))
        };
        let users: Vec<_> = self.view.footprints.iter().filter(|(_, it)| uses_it(it)).collect();
        if !users.is_empty() {
            let due = users.iter().filter_map(|(prefix, _)| self.tasks.get(prefix).copied());
            let mut due: Vec<_> = due.collect();
            let mut paths = users.iter().flat_map(|(_, footprint)| &footprint.paths);
            let Some(ip) = address.parse().ok().filter(|_| paths.all(|it| it.local.is_none()))
            else {
                return due;
            };
            // A Node leaves one load balancer's shared pools when a Service creates the one it
            // belongs to.
            if self.pools.is_ignored_in_dry_run(&ip) {
                due.clear();
            } else if due.is_empty() && !self.view.dry_run {
                let causes = |task: &&Task| !task.has_failed && self.pools.is_host_of(task, &ip);
                due.extend(self.tasks.values().copied().filter(causes));
            }
            return due;
        }
        let has_ports = |service: &Service| {
            let mut ports = service.ports.iter().filter_map(|port| port.node_port);
            ports.any(|port| rule.rule_spec.ports.contains(&port.to_string()))
        };
        let due = self
            .tasks
            .values()
            .copied()
            .filter(|it| !it.is_members_only() && has_ports(it.service));
        let due: Vec<_> = due.collect();
        if !self.is_for_our_nodes(rule, nodes) && due.is_empty() {
            return Vec::new();
        }
        // A Service that is not being synced may be about to use the rule.
        let mut services = self.view.cluster.services.values();
        let awaited = services.any(|it| it.want == Want::Present && has_ports(it));
        if !due.is_empty() || awaited { due } else { self.default_owners() }
    }

    fn is_for_our_nodes(&self, rule: &Rule, nodes: &BTreeSet<String>) -> bool {
        !rule.rule_spec.denies_all()
            && (rule.resource.description == node_port_description(self.view)
                || !rule.destinations.is_disjoint(nodes))
    }

    /// A VM in the deny-all rule is ours if it is a Node, or is in a rule for our node ports.
    fn owners_in_deny_all(&self, address: &String, nodes: &BTreeSet<String>) -> Vec<&'a Task<'a>> {
        let mut owners = Vec::new();
        for rule in self.newest().filter(|it| is_managed(it.resource) && !it.rule_spec.denies_all())
        {
            if rule.destinations.contains(address) {
                owners.extend(self.owners_of_node_ports(rule, address, nodes));
            }
        }
        let is_unlisted = |it: &Footprint| {
            it.service.is_none() && it.paths.iter().any(|p| p.route.node_port().is_some())
        };
        if self
            .view
            .footprints
            .iter()
            .any(|(prefix, it)| names::is_of_a_service(prefix) && is_unlisted(it))
        {
            return Vec::new();
        }
        if owners.is_empty() && nodes.contains(address) { self.default_owners() } else { owners }
    }

    /// The public IP that has the address, and whether it is certain that no one else uses it.
    fn public_ip_at(&self, address: &str) -> Option<(&'a Id, bool)> {
        let view = self.view;
        let (id, ip) = view.state.all::<PublicIp>().find(|(_, ip)| ip.ip_address == address)?;
        let in_reach =
            self.tasks.values().any(|it| public_ip::is_within_reach(view, Some(it.service), id));
        Some((id, in_reach && public_ip::is_spare(view, ip)))
    }

    /// The Services that remove an unattributed entry. It may belong to any Service that is being
    /// deleted, so all of those wait for it.
    fn default_owners(&self) -> Vec<&'a Task<'a>> {
        let leavers: Vec<_> = self.tasks.values().copied().filter(|task| task.leaves()).collect();
        if !leavers.is_empty() || self.view.is_partial_check {
            return leavers;
        }
        self.tasks.values().copied().filter(|task| !task.is_members_only()).collect()
    }
}
