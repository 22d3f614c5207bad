//! The pools of other load balancers, which gain or lose Nodes when a Service's load balancer is
//! deleted or created.
//!
//! Their own Services are not synced for that, so the Service that causes the change updates them.
//! A dry run for other Services ignores such a change, which would otherwise count as drift.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use cloud_api::{IpFamily, Node, Result, Want};

use super::moves::MemberSync;
use super::{Pool, Pools, Status, addresses};
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::load_balancers::plan::Plan;
use crate::load_balancers::plan::steps::Steps;
use crate::load_balancers::plan::task::Task;

/// When to sync again while a neighbour's members are still changing.
const RECHECK_DELAY: Duration = Duration::from_secs(5);

impl Pools<'_> {
    /// The shared pools that any Service's sync may update.
    fn neighbours(&self) -> impl Iterator<Item = PoolSet> {
        let is_kept = |placement: &&Placement| {
            self.assignment.as_ref().is_some_and(|it| it.live.contains(&placement.entry))
                && !placement.preconfigured
                && !self.emptied.contains(&placement.id)
                && self.view.balancer(placement).is_some_and(|it| !it.is_basic())
        };
        self.view.placements.iter().filter(is_kept).map(Placement::shared_pools)
    }

    /// The pools that have yet to add a Node of a config entry whose last load balancer is being
    /// deleted.
    fn awaited_by(&self, entry: usize) -> Vec<PoolSet> {
        let Some(assignment) = self.assignment.as_ref().filter(|it| !it.live.contains(&entry))
        else {
            return Vec::new();
        };
        let lacks = |pool: &Pool, node: &Node| {
            let mut own = addresses(node).filter(|ip| IpFamily::of(*ip) == pool.family);
            pool.is_settled && own.any(|ip| pool.ips.get(&ip) != Some(&true))
        };
        let is_awaited = |set: &PoolSet| {
            let mut inherited =
                self.backends_of(set).into_iter().filter(|it| assignment.has(entry, it));
            inherited.any(|node| self.of(set).any(|pool| lacks(pool, node)))
        };
        self.neighbours().filter(is_awaited).collect()
    }

    /// By Node address: the Node's config entry, and whether a Service being synced is on it.
    pub(super) fn hosts(&self, tasks: &[Task]) -> BTreeMap<IpAddr, (usize, bool)> {
        let Some(assignment) = &self.assignment else { return BTreeMap::new() };
        let due: BTreeSet<_> = tasks.iter().filter_map(|task| self.entry_of(task)).collect();
        let mut all = BTreeMap::new();
        for node in self.view.cluster.nodes.iter().filter(|node| node.backend) {
            if let Some(entry) = assignment.by_node.get(node.name.as_str()) {
                all.extend(addresses(node).map(|ip| (ip, (*entry, due.contains(entry)))));
            }
        }
        all
    }

    /// Whether a dry run should ignore this address: its Node belongs to a load balancer with no
    /// Service in the dry run, and another Service's sync may be moving it.
    pub(in crate::load_balancers::plan) fn is_ignored_in_dry_run(&self, ip: &IpAddr) -> bool {
        self.view.dry_run && self.hosts.get(ip).is_some_and(|(_, is_due)| !is_due)
    }

    /// Whether the address is that of a Node which belongs to the Service's load balancer.
    pub(in crate::load_balancers::plan) fn is_host_of(&self, task: &Task, ip: &IpAddr) -> bool {
        self.hosts.get(ip).is_some_and(|(entry, _)| self.entry_of(task) == Some(*entry))
    }

    /// The other config entries that members of the pools belong to.
    fn claimants(&self, set: &PoolSet) -> BTreeSet<usize> {
        let Some(assignment) = &self.assignment else { return BTreeSet::new() };
        let assign = |node: &Node| assignment.by_node.get(node.name.as_str()).copied();
        let strays = self.view.cluster.nodes.iter().filter(|node| {
            assign(node).is_some_and(|entry| entry != set.placement.entry)
                && self.may_hold(set, node)
        });
        strays.filter_map(|node| assign(node)).collect()
    }
}

impl<'a> Plan<'a> {
    /// Each Service that is about to delete a load balancer, with the pools that it waits for.
    pub(super) fn node_handovers(&self) -> Vec<(PoolSet, &'a Task<'a>)> {
        let mut all = Vec::new();
        let going = self.view.placements.iter().filter(|it| self.pools.emptied.contains(&it.id));
        for placement in going {
            let awaited = self.pools.awaited_by(placement.entry);
            for task in self.active() {
                if !task.has_failed && task.diffs.iter().any(|(it, _)| it == placement) {
                    all.extend(awaited.iter().map(|set| (set.clone(), task)));
                }
            }
        }
        all
    }

    /// Whether the Nodes of this load balancer have joined their next one. That must happen before
    /// it is deleted, since no Service is then left to retry.
    pub(in crate::load_balancers::plan) fn has_handed_over_nodes(
        &self,
        placement: &Placement,
    ) -> Result<bool> {
        let awaited = self.pools.awaited_by(placement.entry);
        match awaited.iter().find_map(|set| self.members.get(set)?.error.clone()) {
            Some(error) => Err(error),
            None => Ok(self.pools.is_assigned()? && awaited.is_empty()),
        }
    }

    /// Removes the Nodes of a Service's load balancer from the other load balancers, and syncs the
    /// shared pools on the load balancer of a `Local` Service. The Service waits for neither, but
    /// is synced again until both are done.
    pub(super) fn sync_neighbours(&mut self, steps: &mut Steps) {
        if self.pools.assignment.is_none() {
            return;
        }
        let pools = self.pools;
        let staying = self.tasks.iter().filter(|task| task.service.want == Want::Present);
        let tasks: Vec<_> = staying.filter_map(|it| Some((it, pools.entry_of(it)?))).collect();
        // Which Nodes are in the wrong pool is known only once their VMs have been looked up.
        if let Some((task, _)) = tasks.first() {
            let status = Status::default();
            let mut member_sync = MemberSync {
                view: self.view,
                task,
                steps,
                status,
                empties: false,
                is_neighbour: true,
            };
            self.await_assignment(&mut member_sync);
            self.awaits_machines = member_sync.status.working;
            if let Some(delay) = member_sync.status.due {
                self.revisits.extend(tasks.iter().map(|(task, _)| (task.uid(), delay)));
            }
        }
        let syncs_beside = !self.view.is_partial_check;
        for set in
            pools.neighbours().filter(|set| pools.of(set).all(|it| it.member_resources.is_empty()))
        {
            let claimants = pools.claimants(&set);
            let is_beside = |task: &Task| {
                self.view
                    .footprint(task.prefix())
                    .paths
                    .iter()
                    .any(|path| path.local.is_some() && path.placement == set.placement)
            };
            let causing = tasks
                .iter()
                .filter(|(it, entry)| claimants.contains(entry) || (syncs_beside && is_beside(it)));
            let causing: Vec<_> = causing.map(|(task, _)| *task).collect();
            if !causing.is_empty() && !self.members.contains_key(&set) {
                self.sync(&set, &causing, true, steps);
            }
            if let Some(status) =
                self.members.get(&set).filter(|it| it.is_changing || it.incomplete)
            {
                let delay = status.due.unwrap_or(RECHECK_DELAY);
                self.revisits.extend(causing.iter().map(|task| (task.uid(), delay)));
            }
        }
    }
}
