//! The pools of other load balancers, which gain and lose Nodes as a Service's own comes and goes.
//!
//! Their Services are not due for that, so the Service that causes the change sees to it. A dry run
//! for other Services passes over such a change, which would otherwise count as their drift.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use cloud_api::{IpFamily, Node, Result, Want};

use super::moves::Mover;
use super::{Pool, Pools, Status, addresses};
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::load_balancers::plan::Plan;
use crate::load_balancers::plan::steps::Steps;
use crate::load_balancers::plan::task::Task;

/// When to look again at a neighbour whose members are still changing.
const SOON: Duration = Duration::from_secs(5);

impl Pools<'_> {
    /// The shared pools that can be kept in line, whoever is due.
    fn neighbours(&self) -> impl Iterator<Item = PoolSet> {
        let is_kept = |placement: &&Placement| {
            self.assignment.as_ref().is_some_and(|it| it.live.contains(&placement.entry))
                && !placement.preconfigured
                && !self.emptied.contains(&placement.id)
                && self.view.balancer(placement).is_some_and(|it| !it.is_basic())
        };
        self.view.placements.iter().filter(is_kept).map(Placement::shared_pools)
    }

    /// The pools that have yet to take in a Node of an entry whose last load balancer is going.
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
            let mut heirs =
                self.backends_of(set).into_iter().filter(|it| assignment.has(entry, it));
            heirs.any(|node| self.of(set).any(|pool| lacks(pool, node)))
        };
        self.neighbours().filter(is_awaited).collect()
    }

    /// By address, the entry that each Node belongs to and whether a due Service is on it.
    pub(super) fn hosts(&self, tasks: &[Task]) -> BTreeMap<IpAddr, (usize, bool)> {
        let Some(assignment) = &self.assignment else { return BTreeMap::new() };
        let due: BTreeSet<_> = tasks.iter().filter_map(|task| self.entry_of(task)).collect();
        let mut all = BTreeMap::new();
        for node in self.view.cluster.nodes.iter().filter(|node| node.backend) {
            if let Some(entry) = assignment.seats.get(node.name.as_str()) {
                all.extend(addresses(node).map(|ip| (ip, (*entry, due.contains(entry)))));
            }
        }
        all
    }

    /// Whether this is a dry run, and the address is that of a Node which belongs to a load
    /// balancer without a due Service. One that is not due may be bringing it in or passing it on.
    pub(in crate::load_balancers::plan) fn is_left_alone(&self, ip: &IpAddr) -> bool {
        self.view.dry_run && self.hosts.get(ip).is_some_and(|(_, is_due)| !is_due)
    }

    /// Whether the address is that of a Node which belongs to the Service's load balancer.
    pub(in crate::load_balancers::plan) fn is_host_of(&self, task: &Task, ip: &IpAddr) -> bool {
        self.hosts.get(ip).is_some_and(|(entry, _)| self.entry_of(task) == Some(*entry))
    }

    /// The other entries that members of the pools belong to.
    fn claimants(&self, set: &PoolSet) -> BTreeSet<usize> {
        let Some(assignment) = &self.assignment else { return BTreeSet::new() };
        let seat = |node: &Node| assignment.seats.get(node.name.as_str()).copied();
        let strays = self.view.cluster.nodes.iter().filter(|node| {
            seat(node).is_some_and(|entry| entry != set.placement.entry) && self.may_hold(set, node)
        });
        strays.filter_map(|node| seat(node)).collect()
    }
}

impl<'a> Plan<'a> {
    /// Each Service that is about to delete a load balancer, with the pools that it waits for.
    pub(super) fn bequests(&self) -> Vec<(PoolSet, &'a Task<'a>)> {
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

    /// Whether the Nodes that the load balancer leaves behind have joined their next one. Once it
    /// is deleted, no Service is left to try again.
    pub(in crate::load_balancers::plan) fn has_passed_on_nodes(
        &self,
        placement: &Placement,
    ) -> Result<bool> {
        let awaited = self.pools.awaited_by(placement.entry);
        match awaited.iter().find_map(|set| self.members.get(set)?.error.clone()) {
            Some(error) => Err(error),
            None => Ok(self.pools.is_assigned()? && awaited.is_empty()),
        }
    }

    /// Takes the Nodes of a Service's load balancer out of the others, and keeps the shared pools
    /// beside a `Local` Service in line. The Service waits for neither, and comes back until both
    /// are done.
    pub(super) fn tend_neighbours(&mut self, steps: &mut Steps) {
        if self.pools.assignment.is_none() {
            return;
        }
        let pools = self.pools;
        let staying = self.tasks.iter().filter(|task| task.service.want == Want::Present);
        let tasks: Vec<_> = staying.filter_map(|it| Some((it, pools.entry_of(it)?))).collect();
        // Which Nodes stray is known only once their machines are.
        if let Some((task, _)) = tasks.first() {
            let status = Status::default();
            let mut mover =
                Mover { view: self.view, task, steps, status, empties: false, is_guest: true };
            self.await_assignment(&mut mover);
            self.awaits_machines = mover.status.working;
            if let Some(delay) = mover.status.due {
                self.revisits.extend(tasks.iter().map(|(task, _)| (task.uid(), delay)));
            }
        }
        let tends_beside = !self.view.is_partial_check;
        for set in pools.neighbours().filter(|set| pools.of(set).all(|it| it.holders.is_empty())) {
            let claimants = pools.claimants(&set);
            let is_beside = |task: &Task| {
                self.view
                    .footprint(task.prefix())
                    .paths
                    .iter()
                    .any(|path| path.local.is_some() && path.placement == set.placement)
            };
            let guests = tasks
                .iter()
                .filter(|(it, entry)| claimants.contains(entry) || (tends_beside && is_beside(it)));
            let guests: Vec<_> = guests.map(|(task, _)| *task).collect();
            if !guests.is_empty() && !self.members.contains_key(&set) {
                self.follow(&set, &guests, true, steps);
            }
            if let Some(status) =
                self.members.get(&set).filter(|it| it.is_changing || it.incomplete)
            {
                let delay = status.due.unwrap_or(SOON);
                self.revisits.extend(guests.iter().map(|task| (task.uid(), delay)));
            }
        }
    }
}
