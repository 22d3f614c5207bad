//! How the network security group (NSG) differs from what all Services need.
//!
//! The unit is an entry: one destination of one rule. A difference counts if any version of the
//! NSG has it, so an entry is in place only once the write that adds it has ended.

mod edit;
mod shape;
mod stale;
mod wanted;

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::Uid;

use self::shape::Shape;
pub(crate) use self::shape::is_managed;
use super::pools::Pools;
use super::task::Task;
use super::view::View;
use crate::load_balancers::placement::PoolSet;
use crate::resource::nsg::{Nsg, SecurityRule};
use crate::resource::{Id, Name, Resource};

/// A rule and some destinations of it.
type Entries = (Shape, BTreeSet<String>);

struct Rule<'a> {
    shape: Shape,
    destinations: BTreeSet<String>,
    resource: &'a Resource<SecurityRule>,
}

/// One version of the NSG.
type Rules<'a> = BTreeMap<Name, Rule<'a>>;

/// Entries that are missing.
pub(super) struct Addition<'a> {
    /// `None` if they keep a Service that is not due in step with the Nodes.
    pub task: Option<&'a Task<'a>>,
    shape: Shape,
    pub destinations: BTreeSet<String>,
    /// Whether they are for node ports.
    for_nodes: bool,
    /// The pools whose members get traffic on those ports already.
    pub in_use_on: Vec<PoolSet>,
}

/// An entry that is not wanted.
pub(super) struct Removal<'a> {
    /// The Services on whose account it goes.
    pub tasks: Vec<&'a Task<'a>>,
    rule: Name,
    pub destination: String,
    /// A load balancing rule that is on its way out still relies on it.
    pub in_use: bool,
    pub denies: bool,
    /// The public IP that has to be read by ID first, since only its state makes the entry ours.
    pub evidence: Option<&'a Id>,
}

#[derive(Default)]
pub(super) struct Diff<'a> {
    pub additions: Vec<Addition<'a>>,
    pub removals: Vec<Removal<'a>>,
    /// The due Services that need any entry, missing or not.
    pub users: BTreeSet<&'a Uid>,
}

/// What the two halves of the comparison share.
struct Survey<'a> {
    view: &'a View<'a>,
    pools: &'a Pools<'a>,
    /// By prefix.
    tasks: BTreeMap<&'a Name, &'a Task<'a>>,
    /// The newest first.
    versions: Vec<Rules<'a>>,
    /// The prefixes of the Services that have, had or ask for each address.
    claims: BTreeMap<String, Vec<&'a Name>>,
}

impl<'a> Diff<'a> {
    pub(super) fn new(view: &'a View<'a>, pools: &'a Pools<'a>, tasks: &'a [Task<'a>]) -> Self {
        let mut diff = Self::default();
        let Some((id, _)) = view.nsg().filter(|_| !tasks.is_empty()) else { return diff };
        let mut survey = Survey {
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
            let kept = survey.entries_that_follow(task, footprint);
            for (shape, destinations) in own.into_iter().chain(kept) {
                if destinations.is_empty() || shape.ports.is_empty() {
                    continue;
                }
                diff.users.extend(task.map(Task::uid));
                let missing: BTreeSet<_> = survey
                    .versions
                    .iter()
                    .flat_map(|rules| {
                        let rule = rules.get(&shape.name).filter(|rule| rule.shape == shape);
                        destinations
                            .iter()
                            .filter(move |it| rule.is_none_or(|r| !r.destinations.contains(*it)))
                    })
                    .cloned()
                    .collect();
                if !missing.is_empty() {
                    let paths = footprint.paths.iter().filter(|path| {
                        shape.touches_node_port(&path.route)
                            || (shape.denies_all() && path.route.node_port().is_some())
                    });
                    diff.additions.push(Addition {
                        in_use_on: paths.map(|path| path.pools()).collect(),
                        task: task.filter(|task| !task.has_failed),
                        shape: shape.clone(),
                        for_nodes: missing.iter().any(|it| !survey.is_frontend(task, it)),
                        destinations: missing,
                    });
                }
                let entry = wanted.entry(shape.name.clone()).or_insert((shape, BTreeSet::new()));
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

impl<'a> Survey<'a> {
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
        shape: Shape::of(resource),
        destinations: SecurityRule::destinations(resource),
        resource,
    };
    nsg.rules.iter().map(|resource| (resource.name.clone(), rule(resource))).collect()
}

/// Whether a managed rule admits anything to one of the footprint's node ports.
pub(super) fn admits_node_ports(view: &View, footprint: &super::footprint::Footprint) -> bool {
    let rules = view.nsg().into_iter().flat_map(|(_, nsg)| nsg.rules.iter());
    let mut shapes = rules.filter(|rule| is_managed(rule)).map(Shape::of);
    shapes
        .any(|it| it.allow && footprint.paths.iter().any(|path| it.touches_node_port(&path.route)))
}

/// The description of each rule that we make for node ports. Once the Nodes that such a rule names
/// are gone, nothing else tells it from another cluster's.
fn mark(view: &View) -> String {
    format!("Node ports behind {}", view.config.balancer_id.last())
}
