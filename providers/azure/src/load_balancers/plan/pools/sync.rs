//! Syncs backend pool members with the Nodes, and empties pools that are about to be deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Error, IpFamily, Members, Warning};

use super::member_resource::MemberResource;
use super::moves::{MemberSync, PoolChange, PoolChanges};
use super::{MACHINES, NonNodeMember, Pool, is_backend};
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::load_balancers::plan::Plan;
use crate::load_balancers::plan::steps::Steps;
use crate::load_balancers::plan::task::Task;
use crate::resource::Id;
use crate::resource::id::{is_name, scale_set_of, segment};
use crate::resource::network::Nic;
use crate::resource::vm::{ScaleSet, Vm};

/// The state of the members of one set of pools.
#[derive(Default)]
pub(in crate::load_balancers::plan) struct Status {
    /// There is work in progress that its Services wait for.
    pub working: bool,
    /// There is work in progress that has taken too long to keep waiting for.
    pub overdue: bool,
    /// A backend that belongs in a pool is not in it, or may not be.
    pub incomplete: bool,
    /// The addresses in a pool are not up to date yet.
    pub is_changing: bool,
    /// Each pool that can have a backend certainly has one.
    pub reaches_a_backend: bool,
    pub error: Option<Error>,
    pub warnings: Vec<Warning>,
    /// When to sync the members again.
    pub due: Option<Duration>,
    pub members: Members,
}

impl Status {
    pub(super) fn again_in(&mut self, delay: Duration) {
        self.due = Some(self.due.map_or(delay, |other| other.min(delay)));
    }
}

impl<'a> Plan<'a> {
    pub(in crate::load_balancers::plan) fn sync_members(&mut self, steps: &mut Steps) {
        let mut synced = BTreeMap::<PoolSet, Vec<&Task>>::new();
        let own = self
            .tasks
            .iter()
            .flat_map(|it| self.pools_to_sync(it).into_iter().map(move |set| (set, it)));
        for (set, task) in own.chain(self.node_handovers()) {
            synced.entry(set).or_default().push(task);
        }
        for (set, synced) in &synced {
            self.sync(set, synced, false, steps);
        }
        self.sync_neighbours(steps);
    }

    /// Syncs one set of pools. If `is_neighbour`, the Services do not wait for it.
    pub(super) fn sync(
        &mut self,
        set: &PoolSet,
        synced: &[&Task],
        is_neighbour: bool,
        steps: &mut Steps,
    ) {
        let Some(task) = synced.iter().min_by_key(|task| task.since) else { return };
        let status = Status { reaches_a_backend: true, ..Status::default() };
        let mut member_sync =
            MemberSync { view: self.view, task, steps, status, empties: false, is_neighbour };
        let pools: Vec<_> = self.pools.of(set).filter(|pool| pool.is_settled).collect();
        if set.is_preconfigured() {
            if !self.pools.has_members(set) {
                let message = "the backend pool is preconfigured, and has no member";
                member_sync.status.warnings.push(Warning::new("EmptyBackendPool", message));
            }
        } else if self.pools.backends.is_empty() {
            // As in Go, a pool is never emptied: it may provide the Nodes' outbound connectivity.
        } else if self.view.config.pools_hold_addresses {
            self.sync_ip_members(set, &pools, synced, &mut member_sync);
        } else {
            self.sync_vm_members(&pools, synced, &mut member_sync);
        }
        member_sync.status.members = self.pools.member_report(set, &member_sync.status.warnings);
        self.members.insert(set.clone(), member_sync.status);
    }

    /// Removes every NIC and VMSS from the load balancer's pools, so that it can be deleted.
    pub(in crate::load_balancers::plan) fn empty_pools(
        &self,
        placement: &Placement,
        task: &Task,
        steps: &mut Steps,
    ) -> Result<bool, Error> {
        let mut member_sync = MemberSync {
            view: self.view,
            task,
            steps,
            status: Status::default(),
            empties: true,
            is_neighbour: false,
        };
        let pools: Vec<_> = self.pools.of(&placement.shared_pools()).collect();
        let is_empty = self.detach(&pools, &mut member_sync);
        member_sync.status.error.map_or(Ok(is_empty), Err)
    }

    /// Removes every NIC, instance and VMSS from the pools, and returns whether that is done. A
    /// VMSS model may reference a pool even with no instance in it.
    pub(super) fn detach(&self, pools: &[&'a Pool<'a>], member_sync: &mut MemberSync) -> bool {
        let config = self.view.config;
        let state = self.view.state;
        let nodes = self.view.cluster.nodes.iter();
        let nodes = nodes.filter_map(|node| node.provider_id.as_deref()?.strip_prefix("azure://"));
        let member_resources =
            pools.iter().flat_map(|pool| pool.member_resources.keys()).map(|id| &**id);
        let known: BTreeSet<Id> =
            nodes.chain(member_resources).filter_map(scale_set_of).map(Id::from).collect();
        let known: Vec<_> = known
            .iter()
            .filter(|id| {
                id.split('/').skip(1).all(is_name)
                    && segment(id, "subscriptions").eq_ignore_ascii_case(&config.subscription)
            })
            .collect();
        let mut groups: BTreeSet<_> =
            known.iter().map(|id| segment(id, "resourceGroups").to_lowercase()).collect();
        groups.extend(member_sync.empties.then(|| config.group.clone()));
        let mut is_sure = true;
        for group in groups {
            is_sure &= member_sync.list_scale_sets(&group);
        }
        // A list may be too stale to show that a VMSS references the pool.
        for id in known.into_iter().filter(|_| member_sync.empties).collect::<Vec<_>>() {
            if !state.is_read(id, member_sync.task.since) || state.is_unknown(id) {
                member_sync.read::<ScaleSet>(id);
                is_sure = false;
            }
        }
        let mut moves = PoolChanges::new();
        for &pool in pools {
            let sets =
                state.all::<ScaleSet>().filter(|(_, set)| set.is_in(&pool.id)).map(|(id, _)| id);
            for id in sets.chain(pool.member_resources.keys()).collect::<BTreeSet<_>>() {
                moves.entry(id.clone()).or_default().push(PoolChange { pool, joins: false });
            }
        }
        member_sync.make(&moves);
        let left_to_azure = !member_sync.status.working && member_sync.status.due.is_none();
        is_sure && (moves.is_empty() || left_to_azure)
    }

    fn sync_vm_members(
        &self,
        pools: &[&'a Pool<'a>],
        synced: &[&Task],
        member_sync: &mut MemberSync,
    ) {
        let all_pools = self.pools;
        if !all_pools.located || member_sync.steps.is_asked(&MACHINES.into()) {
            member_sync.await_call(MACHINES);
        }
        if let Some(error) = all_pools.error {
            member_sync.fail(error.clone());
        }
        let is_complete = all_pools.located && all_pools.error.is_none();
        member_sync.status.incomplete |= !is_complete;
        let backends =
            all_pools.nodes.iter().filter(|(_, node)| is_backend(self.view.config, node));
        let sets: BTreeSet<Id> =
            backends.clone().filter_map(|(id, _)| scale_set_of(id)).map(Id::from).collect();
        let mut moves = PoolChanges::new();
        for &pool in pools {
            if !pool.ips.is_empty() {
                self.clear_addresses(pool, synced, member_sync);
                member_sync.status.incomplete = true;
                continue;
            }
            let mut add = |id: &Id, joins| {
                moves.entry(id.clone()).or_default().push(PoolChange { pool, joins })
            };
            // New instances inherit the pool from the VMSS model.
            for id in
                sets.iter().filter(|id| member_sync.list_scale_sets(segment(id, "resourceGroups")))
            {
                let versions = self.view.state.versions::<ScaleSet>(id);
                if !versions.iter().all(|set| set.is_some_and(|set| set.is_in(&pool.id))) {
                    add(id, true);
                }
            }
            let mut reached = false;
            for (id, node) in backends.clone() {
                match (pool.member_resources.get(id), self.may_join(pool, node)) {
                    (Some(true), true) => reached = true,
                    (_, true) => add(id, true),
                    (_, false) => self.await_entries(member_sync),
                }
            }
            member_sync.status.reaches_a_backend &= reached || pool.family == IpFamily::V6;
            // Remove old members only once a backend is in the pool.
            for id in pool.member_resources.keys().filter(|_| reached) {
                match all_pools.nodes.get(id) {
                    Some(node) if all_pools.should_remove(pool, node) => add(id, false),
                    None if is_complete => match all_pools.non_node_member(pool, id) {
                        NonNodeMember::Stays => {}
                        NonNodeMember::Leaves => add(id, false),
                        NonNodeMember::UnreadNic => member_sync.read::<Nic>(id),
                        NonNodeMember::UnreadVm(vm) => member_sync.read::<Vm>(vm),
                    },
                    _ => {}
                }
            }
        }
        member_sync.make(&moves);
    }

    /// Records that a backend cannot be added until it is in the NSG's entries.
    pub(super) fn await_entries(&self, member_sync: &mut MemberSync) {
        member_sync.status.incomplete = true;
        let Some((id, _)) = self.view.nsg() else { return };
        match self.view.state.check_write(id, member_sync.task.since) {
            Err(error) => member_sync.fail(error),
            Ok(()) => {
                member_sync.steps.watch::<crate::resource::nsg::Nsg>(id, member_sync.task);
                member_sync.status.working = true;
            }
        }
    }
}
