//! Diffs the network security group (NSG) against what all Services need.
//!
//! The unit is an entry: one destination of one rule. A difference counts if any version of the NSG
//! has it, so an entry is in place only once the write that adds it has finished.

mod edit;
mod rule_spec;
mod stale;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::Uid;

use self::rule_spec::RuleSpec;
pub(crate) use self::rule_spec::is_managed;
use super::pools::Pools;
use super::task::Task;
use super::view::View;
use crate::load_balancers::placement::PoolSet;
use crate::resource::nsg::{Nsg, SecurityRule};
use crate::resource::{Id, Name, Resource};

/// A rule and some destinations of it.
type Entries = (RuleSpec, BTreeSet<String>);

struct Rule<'a> {
    rule_spec: RuleSpec,
    destinations: BTreeSet<String>,
    resource: &'a Resource<SecurityRule>,
}

/// One version of the NSG.
type Rules<'a> = BTreeMap<Name, Rule<'a>>;

/// Entries that are missing.
pub(super) struct Addition<'a> {
    /// `None` if they add new Nodes for a Service that is not being synced.
    pub task: Option<&'a Task<'a>>,
    rule_spec: RuleSpec,
    pub destinations: BTreeSet<String>,
    /// Whether they are for node ports.
    for_nodes: bool,
    /// The pools whose members already get traffic on those ports.
    pub in_use_on: Vec<PoolSet>,
}

/// An entry that is no longer needed.
pub(super) struct Removal<'a> {
    /// The Services that the removal is attributed to.
    pub tasks: Vec<&'a Task<'a>>,
    rule: Name,
    pub destination: String,
    /// Whether a load balancing rule that has yet to be removed still relies on it.
    pub in_use: bool,
    pub denies: bool,
    /// A public IP to confirm with a GET first, since only its state shows that the entry is ours.
    pub evidence: Option<&'a Id>,
}

#[derive(Default)]
pub(super) struct Diff<'a> {
    pub additions: Vec<Addition<'a>>,
    pub removals: Vec<Removal<'a>>,
    /// The Services being synced that need any entry, missing or not.
    pub users: BTreeSet<&'a Uid>,
}

/// The input for finding both the missing and the stale entries.
struct Comparison<'a> {
    view: &'a View<'a>,
    pools: &'a Pools<'a>,
    /// By prefix.
    tasks: BTreeMap<&'a Name, &'a Task<'a>>,
    /// The newest first.
    versions: Vec<Rules<'a>>,
    /// The prefixes of the Services that have, had or request each address.
    claims: BTreeMap<String, Vec<&'a Name>>,
}

impl<'a> Diff<'a> {
    pub(super) fn new(view: &'a View<'a>, pools: &'a Pools<'a>, tasks: &'a [Task<'a>]) -> Self {
        let mut diff = Self::default();
        let Some((id, _)) = view.nsg().filter(|_| !tasks.is_empty()) else { return diff };
        let mut survey = Comparison {
            view,
            pools,
            tasks: tasks.iter().map(|task| (task.prefix(), task)).collect(),
            versions: view
                .state
                .versions::<Nsg>(id)
                .into_iter()
                .flatten()
                .map(|it| index(it))
                .collect(),
            claims: BTreeMap::new(),
        };
        for (prefix, footprint) in &view.footprints {
            for address in footprint.addresses(view) {
                survey.claims.entry(address).or_default().push(prefix);
            }
        }

        let mut wanted = BTreeMap::<Name, Entries>::new();
        for (prefix, footprint) in &view.footprints {
            let task = survey.tasks.get(prefix).copied();
            let own = task.map(|task| survey.entries_of_task(task)).unwrap_or_default();
            let kept = survey.entries_of_existing_paths(task, footprint);
            for (rule_spec, destinations) in own.into_iter().chain(kept) {
                if destinations.is_empty() || rule_spec.ports.is_empty() {
                    continue;
                }
                diff.users.extend(task.map(Task::uid));
                let missing: BTreeSet<_> = survey
                    .versions
                    .iter()
                    .flat_map(|rules| {
                        let rule =
                            rules.get(&rule_spec.name).filter(|rule| rule.rule_spec == rule_spec);
                        destinations
                            .iter()
                            .filter(move |it| rule.is_none_or(|r| !r.destinations.contains(*it)))
                    })
                    .cloned()
                    .collect();
                if !missing.is_empty() {
                    let paths = footprint.paths.iter().filter(|path| {
                        rule_spec.touches_node_port(&path.route)
                            || (rule_spec.denies_all() && path.route.node_port().is_some())
                    });
                    diff.additions.push(Addition {
                        in_use_on: paths.map(|path| path.pools()).collect(),
                        task: task.filter(|task| !task.has_failed),
                        rule_spec: rule_spec.clone(),
                        for_nodes: missing.iter().any(|it| !survey.is_frontend(task, it)),
                        destinations: missing,
                    });
                }
                let entry =
                    wanted.entry(rule_spec.name.clone()).or_insert((rule_spec, BTreeSet::new()));
                entry.1.extend(destinations);
            }
        }
        diff.removals = survey.removals(&wanted);
        diff
    }

    pub(super) fn lacks_entries(&self, task: &Task) -> bool {
        self.additions.iter().any(|it| it.task.is_some_and(|other| other.uid() == task.uid()))
    }

    pub(super) fn stale_entries(&self, task: &Task) -> impl Iterator<Item = &Removal<'a>> {
        self.removals.iter().filter(|it| it.tasks.iter().any(|other| other.uid() == task.uid()))
    }
}

impl<'a> Comparison<'a> {
    fn is_frontend(&self, task: Option<&Task>, address: &str) -> bool {
        self.claims.contains_key(address)
            || task.is_some_and(|task| task.addresses.iter().flatten().any(|it| it == address))
    }

    fn newest(&self) -> impl Iterator<Item = &Rule<'a>> {
        self.versions.iter().take(1).flat_map(Rules::values)
    }
}

fn index(nsg: &Nsg) -> Rules<'_> {
    let rule = |resource| Rule {
        rule_spec: RuleSpec::of(resource),
        destinations: SecurityRule::destinations(resource),
        resource,
    };
    nsg.rules.iter().map(|resource| (resource.name.clone(), rule(resource))).collect()
}

/// Whether a managed rule allows any traffic to one of the footprint's node ports.
pub(super) fn admits_node_ports(view: &View, footprint: &super::footprint::Footprint) -> bool {
    let rules = view.nsg().into_iter().flat_map(|(_, nsg)| nsg.rules.iter());
    let mut rule_specs = rules.filter(|rule| is_managed(rule)).map(RuleSpec::of);
    rule_specs
        .any(|it| it.allow && footprint.paths.iter().any(|path| it.touches_node_port(&path.route)))
}

/// The description of each rule that we create for node ports. Once the Nodes in such a rule are
/// gone, nothing else distinguishes it from another cluster's rule.
fn node_port_description(view: &View) -> String {
    format!("Node ports behind {}", view.config.balancer_id.last())
}
