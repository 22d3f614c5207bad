//! Which of several load balancers each Node belongs to.
//!
//! As in Go, only those that exist count. A Node goes to the one whose primary VM set it is in,
//! else to one whose selector it matches, else to one without a selector. Where that leaves a
//! choice it stays in the pool that has it, or takes the load balancer with the fewest Nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Error, IpFamily, Node};

use super::{addresses, is_eligible};
use crate::config::Entry;
use crate::load_balancers::observe::is_same_machine;
use crate::load_balancers::placement::Placement;
use crate::load_balancers::plan::names;
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::plan::view::View;
use crate::resource::id::segment;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::{Id, Name};

/// By the name of each Node, an index in the config's list of load balancers.
type Seats<'a> = BTreeMap<&'a str, usize>;

#[derive(Default)]
pub(super) struct Assignment<'a> {
    /// The entries that surely have a load balancer, and will keep one.
    pub live: BTreeSet<usize>,
    pub seats: Seats<'a>,
    /// For each entry that is coming or going, the seats if it were live too.
    prospects: BTreeMap<usize, Seats<'a>>,
    /// Whether the VM set of some Node has yet to be read. Such a Node stays where it is.
    pub is_pending: bool,
    /// Why that of some Node cannot be.
    pub error: Option<&'a Error>,
}

struct Applicant<'a> {
    node: &'a Node,
    /// `None` if it is not known, and empty for a lone VM.
    vm_set: Option<Name>,
    /// The entries whose shared pools may have it.
    present: BTreeSet<usize>,
}

/// The uniform scale set of a Node, which its providerID tells without a read.
pub(super) fn uniform_set(node: &Node) -> Option<Name> {
    let id = node.provider_id.as_deref()?.strip_prefix("azure://")?;
    Some(segment(id, "virtualMachineScaleSets")).filter(|name| !name.is_empty()).map(Name::from)
}

impl<'a> Assignment<'a> {
    /// `emptied` are the load balancers whose last frontends are about to go.
    pub(super) fn new(view: &View<'a>, tasks: &[Task], emptied: &BTreeSet<Id>) -> Self {
        let mut assignment = Self::default();
        let mut in_flux: BTreeSet<_> =
            tasks.iter().filter_map(Task::spec).map(|spec| spec.placement.entry).collect();
        for placement in &view.placements {
            let versions = view.state.versions::<LoadBalancer>(&placement.id);
            let is_going = emptied.contains(&placement.id) && !has_successor(tasks, placement);
            if versions.iter().all(Option::is_some) && !is_going {
                assignment.live.insert(placement.entry);
            } else if versions.iter().any(Option::is_some) {
                in_flux.insert(placement.entry);
            }
        }
        let applicants = assignment.applicants(view);
        let entries = &view.config.balancers;
        assignment.seats = seat(entries, &assignment.live, &applicants);
        for entry in &in_flux - &assignment.live {
            let live = &assignment.live | &BTreeSet::from([entry]);
            assignment.prospects.insert(entry, seat(entries, &live, &applicants));
        }
        assignment
    }

    fn applicants(&mut self, view: &View<'a>) -> Vec<Applicant<'a>> {
        let mut members = BTreeMap::<IpAddr, BTreeSet<usize>>::new();
        let shared = [IpFamily::V4, IpFamily::V6].map(|it| names::pool(&view.config.cluster, it));
        for placement in &view.placements {
            for balancer in view.state.versions::<LoadBalancer>(&placement.id).into_iter().flatten()
            {
                let pools = shared.iter().filter_map(|name| balancer.pools.get(name));
                for ip in pools.flat_map(|pool| pool.ips()) {
                    members.entry(ip).or_default().insert(placement.entry);
                }
            }
        }
        let nodes = view.cluster.nodes.iter().filter(|node| is_eligible(view.config, node));
        let applicant = |node: &'a std::sync::Arc<Node>| Applicant {
            node,
            vm_set: uniform_set(node).or_else(|| self.vm_set(view, node)),
            present: addresses(node).filter_map(|ip| members.get(&ip)).flatten().copied().collect(),
        };
        nodes.map(applicant).collect()
    }

    fn vm_set(&mut self, view: &View<'a>, node: &Node) -> Option<Name> {
        match view.state.locations.get(&node.name).filter(|(old, _)| is_same_machine(old, node)) {
            Some((_, (_, Ok(found)))) => {
                return Some(found.as_ref().map(|it| it.vm_set.clone()).unwrap_or_default());
            }
            Some((_, (_, Err(error)))) => self.error = Some(error),
            None => self.is_pending = true,
        }
        None
    }

    /// Whether the Node belongs to the entry, or would if that were live.
    pub(super) fn has(&self, entry: usize, node: &Node) -> bool {
        self.prospects.get(&entry).unwrap_or(&self.seats).get(node.name.as_str()) == Some(&entry)
    }
}

/// Whether a Service that empties the load balancer goes to its twin, or to a new frontend on it.
/// Its old frontend then goes last, so the entry is never without a load balancer.
fn has_successor(tasks: &[Task], placement: &Placement) -> bool {
    tasks.iter().any(|task| {
        task.spec().is_some_and(|it| it.placement.entry == placement.entry && it.givers.is_empty())
            && task.diffs.iter().any(|(it, diff)| it == placement && !diff.old_frontends.is_empty())
    })
}

fn seat<'a>(entries: &[Entry], live: &BTreeSet<usize>, applicants: &[Applicant<'a>]) -> Seats<'a> {
    let mut seats = Seats::new();
    let mut sizes = BTreeMap::<usize, usize>::new();
    let mut choices: Vec<_> = applicants.iter().map(|it| (it, it.choices(entries, live))).collect();
    // Those that have no choice are counted before the others choose.
    choices.sort_by_key(|(_, choices)| choices.len() > 1);
    for (applicant, choices) in choices {
        let Some(entry) = choices.into_iter().min_by_key(|it| sizes.get(it).copied().unwrap_or(0))
        else {
            continue;
        };
        *sizes.entry(entry).or_default() += usize::from(applicant.node.backend);
        seats.insert(applicant.node.name.as_str(), entry);
    }
    seats
}

impl Applicant<'_> {
    fn choices(&self, entries: &[Entry], live: &BTreeSet<usize>) -> Vec<usize> {
        let those = |test: &dyn Fn(&Entry) -> bool| -> Vec<usize> {
            live.iter().copied().filter(|index| entries.get(*index).is_some_and(test)).collect()
        };
        let Some(vm_set) = &self.vm_set else {
            return self.present.intersection(live).take(1).copied().collect();
        };
        let labels = &self.node.labels;
        let mut choices = those(&|entry| entry.primary_vm_set == *vm_set);
        if choices.is_empty() {
            choices = those(&|it| it.node_selector.as_ref().is_some_and(|it| it.matches(labels)));
        }
        if choices.is_empty() {
            choices = those(&|entry| entry.node_selector.is_none());
        }
        match choices.iter().find(|index| self.present.contains(index)) {
            Some(present) => vec![*present],
            None => choices,
        }
    }
}
