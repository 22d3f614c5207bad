//! Keeps the members of the pools in line with the Nodes, and empties pools that are about to go.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Error, IpFamily, Members, Warning};

use super::holder::Holder;
use super::moves::{Move, Mover, Moves};
use super::{MACHINES, Pool, Stranger, is_backend};
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::load_balancers::plan::Plan;
use crate::load_balancers::plan::steps::Steps;
use crate::load_balancers::plan::task::Task;
use crate::resource::Id;
use crate::resource::id::{is_name, scale_set_of, segment};
use crate::resource::network::Nic;
use crate::resource::vm::{ScaleSet, Vm};

/// How the members of one set of pools stand.
#[derive(Default)]
pub(in crate::load_balancers::plan) struct Status {
    /// There is work that its Services wait for.
    pub working: bool,
    /// There is work that has taken too long for that.
    pub overdue: bool,
    /// A backend that could be in a pool is not, or not surely.
    pub incomplete: bool,
    /// The addresses in a pool are not yet as they should be.
    pub is_changing: bool,
    /// Some backend is surely in each pool that any could be in.
    pub reaches_a_backend: bool,
    pub error: Option<Error>,
    pub warnings: Vec<Warning>,
    /// When to look again.
    pub due: Option<Duration>,
    pub members: Members,
}

impl Status {
    pub(super) fn again_in(&mut self, delay: Duration) {
        self.due = Some(self.due.map_or(delay, |other| other.min(delay)));
    }
}

impl<'a> Plan<'a> {
    pub(in crate::load_balancers::plan) fn follow_nodes(&mut self, steps: &mut Steps) {
        let mut followers = BTreeMap::<PoolSet, Vec<&Task>>::new();
        let own = self
            .tasks
            .iter()
            .flat_map(|it| self.followed(it).into_iter().map(move |set| (set, it)));
        for (set, task) in own.chain(self.bequests()) {
            followers.entry(set).or_default().push(task);
        }
        for (set, followers) in &followers {
            self.follow(set, followers, false, steps);
        }
        self.tend_neighbours(steps);
    }

    /// Keeps one set of pools in line. Guests do not wait for that.
    pub(super) fn follow(
        &mut self,
        set: &PoolSet,
        followers: &[&Task],
        is_guest: bool,
        steps: &mut Steps,
    ) {
        let Some(task) = followers.iter().min_by_key(|task| task.since) else { return };
        let status = Status { reaches_a_backend: true, ..Status::default() };
        let mut mover = Mover { view: self.view, task, steps, status, empties: false, is_guest };
        let pools: Vec<_> = self.pools.of(set).filter(|pool| pool.is_settled).collect();
        if set.is_preconfigured() {
            if !self.pools.has_members(set) {
                let message = "the backend pool is preconfigured, and has no member";
                mover.status.warnings.push(Warning::new("EmptyBackendPool", message));
            }
        } else if self.pools.backends.is_empty() {
            // As in Go, a pool is never emptied: it may be the Nodes' way to the internet.
        } else if self.view.config.pools_hold_addresses {
            self.hold_addresses(set, &pools, followers, &mut mover);
        } else {
            self.hold_machines(&pools, followers, &mut mover);
        }
        mover.status.members = self.pools.standing(set, &mover.status.warnings);
        self.members.insert(set.clone(), mover.status);
    }

    /// Takes every holder out of the load balancer's pools, so that it can be deleted.
    pub(in crate::load_balancers::plan) fn empty_pools(
        &self,
        placement: &Placement,
        task: &Task,
        steps: &mut Steps,
    ) -> Result<bool, Error> {
        let mut mover = Mover {
            view: self.view,
            task,
            steps,
            status: Status::default(),
            empties: true,
            is_guest: false,
        };
        let pools: Vec<_> = self.pools.of(&placement.shared_pools()).collect();
        let is_empty = self.detach(&pools, &mut mover);
        mover.status.error.map_or(Ok(is_empty), Err)
    }

    /// Whether no holder names the pools. A scale set's model may, even with no instance.
    pub(super) fn detach(&self, pools: &[&'a Pool<'a>], mover: &mut Mover) -> bool {
        let (config, state) = (self.view.config, self.view.state);
        let nodes = self.view.cluster.nodes.iter();
        let nodes = nodes.filter_map(|node| node.provider_id.as_deref()?.strip_prefix("azure://"));
        let holders = pools.iter().flat_map(|pool| pool.holders.keys()).map(|id| &**id);
        let known: BTreeSet<Id> =
            nodes.chain(holders).filter_map(scale_set_of).map(Id::from).collect();
        let known: Vec<_> = known
            .iter()
            .filter(|id| {
                id.split('/').skip(1).all(is_name)
                    && segment(id, "subscriptions").eq_ignore_ascii_case(&config.subscription)
            })
            .collect();
        let mut groups: BTreeSet<_> =
            known.iter().map(|id| segment(id, "resourceGroups").to_lowercase()).collect();
        groups.extend(mover.empties.then(|| config.group.clone()));
        let mut is_sure = true;
        for group in groups {
            is_sure &= mover.list_scale_sets(&group);
        }
        // A listing may be too old to show that a set names the pool.
        for id in known.into_iter().filter(|_| mover.empties).collect::<Vec<_>>() {
            if !state.is_read(id, mover.task.since) || state.is_unknown(id) {
                mover.read::<ScaleSet>(id);
                is_sure = false;
            }
        }
        let mut moves = Moves::new();
        for &pool in pools {
            let sets =
                state.all::<ScaleSet>().filter(|(_, set)| set.is_in(&pool.id)).map(|(id, _)| id);
            for id in sets.chain(pool.holders.keys()).collect::<BTreeSet<_>>() {
                moves.entry(id.clone()).or_default().push(Move { pool, joins: false });
            }
        }
        mover.make(&moves);
        let left_to_azure = !mover.status.working && mover.status.due.is_none();
        is_sure && (moves.is_empty() || left_to_azure)
    }

    fn hold_machines(&self, pools: &[&'a Pool<'a>], followers: &[&Task], mover: &mut Mover) {
        let fleet = self.pools;
        if !fleet.located || mover.steps.is_asked(&MACHINES.into()) {
            mover.await_call(MACHINES);
        }
        if let Some(error) = fleet.error {
            mover.fail(error.clone());
        }
        let is_complete = fleet.located && fleet.error.is_none();
        mover.status.incomplete |= !is_complete;
        let backends = fleet.nodes.iter().filter(|(_, node)| is_backend(self.view.config, node));
        let sets: BTreeSet<Id> =
            backends.clone().filter_map(|(id, _)| scale_set_of(id)).map(Id::from).collect();
        let mut moves = Moves::new();
        for &pool in pools {
            if !pool.ips.is_empty() {
                self.clear_addresses(pool, followers, mover);
                mover.status.incomplete = true;
                continue;
            }
            let mut add =
                |id: &Id, joins| moves.entry(id.clone()).or_default().push(Move { pool, joins });
            // New instances inherit the pool from their set.
            for id in sets.iter().filter(|id| mover.list_scale_sets(segment(id, "resourceGroups")))
            {
                let versions = self.view.state.versions::<ScaleSet>(id);
                if !versions.iter().all(|set| set.is_some_and(|set| set.is_in(&pool.id))) {
                    add(id, true);
                }
            }
            let mut reached = false;
            for (id, node) in backends.clone() {
                match (pool.holders.get(id), self.may_join(pool, node)) {
                    (Some(true), true) => reached = true,
                    (_, true) => add(id, true),
                    (_, false) => self.await_entries(mover),
                }
            }
            mover.status.reaches_a_backend &= reached || pool.family == IpFamily::V6;
            // The old members are all that a pool has until a backend is in it.
            for id in pool.holders.keys().filter(|_| reached) {
                match fleet.nodes.get(id) {
                    Some(node) if fleet.is_expelled(pool, node) => add(id, false),
                    None if is_complete => match fleet.stranger(pool, id) {
                        Stranger::Stays => {}
                        Stranger::Leaves => add(id, false),
                        Stranger::UnreadNic => mover.read::<Nic>(id),
                        Stranger::UnreadVm(vm) => mover.read::<Vm>(vm),
                    },
                    _ => {}
                }
            }
        }
        mover.make(&moves);
    }

    /// Notes that a backend cannot join until the NSG names it.
    pub(super) fn await_entries(&self, mover: &mut Mover) {
        mover.status.incomplete = true;
        let Some((id, _)) = self.view.nsg() else { return };
        match self.view.state.check_write(id, mover.task.since) {
            Err(error) => mover.fail(error),
            Ok(()) => {
                mover.steps.watch::<crate::resource::nsg::Nsg>(id, mover.task);
                mover.status.working = true;
            }
        }
    }
}
