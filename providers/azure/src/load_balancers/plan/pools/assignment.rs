//! Assigns each Node to one of several load balancers.
//!
//! As in Go, only load balancers that exist count. A Node goes to the one whose primary VM set it
//! is in, else to one whose selector it matches, else to one without a selector. If several
//! qualify, it stays in its current pool, or goes to the load balancer with the fewest Nodes.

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

/// The config entry of each Node, as an index, by Node name.
type EntryByNode<'a> = BTreeMap<&'a str, usize>;

#[derive(Default)]
pub(super) struct Assignment<'a> {
    /// The config entries whose load balancer certainly exists, and is not being deleted.
    pub live: BTreeSet<usize>,
    pub by_node: EntryByNode<'a>,
    /// For each config entry that is being created or deleted, the assignment if it were live too.
    if_live: BTreeMap<usize, EntryByNode<'a>>,
    /// Whether some Node's VM set has not been read yet. Such a Node stays where it is.
    pub is_pending: bool,
    /// Why some Node's VM set could not be read.
    pub error: Option<&'a Error>,
}

struct NodeInfo<'a> {
    node: &'a Node,
    /// `None` if it is not known, and empty for a standalone VM.
    vm_set: Option<Name>,
    /// The config entries whose shared pools may contain it.
    present: BTreeSet<usize>,
}

/// The uniform VMSS of a Node, taken from its providerID without a read.
pub(super) fn uniform_set(node: &Node) -> Option<Name> {
    let id = node.provider_id.as_deref()?.strip_prefix("azure://")?;
    Some(segment(id, "virtualMachineScaleSets")).filter(|name| !name.is_empty()).map(Name::from)
}

impl<'a> Assignment<'a> {
    /// `emptied` are the load balancers whose last frontends are about to be removed.
    pub(super) fn new(view: &View<'a>, tasks: &[Task], emptied: &BTreeSet<Id>) -> Self {
        let mut assignment = Self::default();
        let mut is_provisioning: BTreeSet<_> =
            tasks.iter().filter_map(Task::spec).map(|spec| spec.placement.entry).collect();
        for placement in &view.placements {
            let versions = view.state.versions::<LoadBalancer>(&placement.id);
            let is_going = emptied.contains(&placement.id) && !has_successor(tasks, placement);
            if versions.iter().all(Option::is_some) && !is_going {
                assignment.live.insert(placement.entry);
            } else if versions.iter().any(Option::is_some) {
                is_provisioning.insert(placement.entry);
            }
        }
        let node_infos = assignment.node_infos(view);
        let entries = &view.config.balancers;
        assignment.by_node = assign(entries, &assignment.live, &node_infos);
        for entry in &is_provisioning - &assignment.live {
            let live = &assignment.live | &BTreeSet::from([entry]);
            assignment.if_live.insert(entry, assign(entries, &live, &node_infos));
        }
        assignment
    }

    fn node_infos(&mut self, view: &View<'a>) -> Vec<NodeInfo<'a>> {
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
        let node_info = |node: &'a std::sync::Arc<Node>| NodeInfo {
            node,
            vm_set: uniform_set(node).or_else(|| self.vm_set(view, node)),
            present: addresses(node).filter_map(|ip| members.get(&ip)).flatten().copied().collect(),
        };
        nodes.map(node_info).collect()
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

    /// Whether the Node belongs to the config entry, or would if that were live.
    pub(super) fn has(&self, entry: usize, node: &Node) -> bool {
        self.if_live.get(&entry).unwrap_or(&self.by_node).get(node.name.as_str()) == Some(&entry)
    }
}

/// Whether a Service that empties the load balancer gets a new frontend under the same config
/// entry. Its old frontend is then removed last, so the entry always has a load balancer.
fn has_successor(tasks: &[Task], placement: &Placement) -> bool {
    tasks.iter().any(|task| {
        task.spec()
            .is_some_and(|it| it.placement.entry == placement.entry && it.old_holders.is_empty())
            && task.diffs.iter().any(|(it, diff)| it == placement && !diff.old_frontends.is_empty())
    })
}

fn assign<'a>(
    entries: &[Entry],
    live: &BTreeSet<usize>,
    node_infos: &[NodeInfo<'a>],
) -> EntryByNode<'a> {
    let mut by_node = EntryByNode::new();
    let mut sizes = BTreeMap::<usize, usize>::new();
    let mut choices: Vec<_> = node_infos.iter().map(|it| (it, it.choices(entries, live))).collect();
    // Assign the Nodes with only one option first, so that the others balance against them.
    choices.sort_by_key(|(_, choices)| choices.len() > 1);
    for (node_info, choices) in choices {
        let Some(entry) = choices.into_iter().min_by_key(|it| sizes.get(it).copied().unwrap_or(0))
        else {
            continue;
        };
        *sizes.entry(entry).or_default() += usize::from(node_info.node.backend);
        by_node.insert(node_info.node.name.as_str(), entry);
    }
    by_node
}

impl NodeInfo<'_> {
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
