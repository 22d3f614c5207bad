//! Keeps the members of the pools in line with the Nodes, and empties pools that are about to go.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Change, Error, IpFamily, Members, Part, Warning};

use super::holder::Holder;
use super::moves::{Move, Mover, Moves};
use super::{EXCLUSION_LABEL, MACHINES, Pool, Stranger, addresses, is_backend};
use crate::load_balancers::call::Write;
use crate::load_balancers::placement::Placement;
use crate::load_balancers::plan::Plan;
use crate::load_balancers::plan::steps::{Changes, Steps};
use crate::load_balancers::plan::task::Task;
use crate::resource::id::{is_name, scale_set_of, segment};
use crate::resource::load_balancer::{BackendAddress, LoadBalancer};
use crate::resource::network::Nic;
use crate::resource::vm::{ScaleSet, Vm};
use crate::resource::{Id, Reference, Resource};

/// How the members of one load balancer stand.
#[derive(Default)]
pub(in crate::load_balancers::plan) struct Status {
    /// There is work that its Services wait for.
    pub working: bool,
    /// There is work that has taken too long for that.
    pub overdue: bool,
    /// A backend that could be in a pool is not, or not surely.
    pub incomplete: bool,
    /// Some backend is surely in each pool that any could be in.
    pub reaches_a_backend: bool,
    pub error: Option<Error>,
    pub warnings: Vec<Warning>,
    /// When to look again.
    pub due: Option<Duration>,
    pub members: Members,
}

/// A change of the addresses in a pool.
#[derive(Default)]
struct Edit<'a> {
    /// With the names of their Nodes.
    joining: BTreeMap<IpAddr, &'a str>,
    leaving: Vec<IpAddr>,
    /// These get the `adminState` `Down`.
    disabled: Vec<IpAddr>,
    /// These lose it.
    enabled: Vec<IpAddr>,
}

impl Status {
    pub(super) fn again_in(&mut self, delay: Duration) {
        self.due = Some(self.due.map_or(delay, |other| other.min(delay)));
    }
}

impl<'a> Plan<'a> {
    pub(in crate::load_balancers::plan) fn follow_nodes(&mut self, steps: &mut Steps) {
        for placement in &self.view.placements {
            let followers: Vec<_> =
                self.tasks.iter().filter(|it| self.follows(it, placement)).collect();
            let Some(task) = followers.iter().min_by_key(|task| task.since) else { continue };
            let status = Status { reaches_a_backend: true, ..Status::default() };
            let mut mover = Mover { view: self.view, task, steps, status, empties: false };
            let pools: Vec<_> = self.pools.on(placement).filter(|pool| pool.is_settled).collect();
            if placement.preconfigured {
                if !self.pools.has_members(placement) {
                    let message = "the backend pool is preconfigured, and has no member";
                    mover.status.warnings.push(Warning::new("EmptyBackendPool", message));
                }
            } else if self.pools.backends.is_empty() {
                // As in Go, a pool is never emptied: it may be the Nodes' way to the internet.
            } else if self.view.config.pools_hold_addresses {
                self.hold_addresses(&pools, &followers, &mut mover);
            } else {
                self.hold_machines(&pools, &followers, &mut mover);
            }
            mover.status.members = self.pools.standing(placement, &mover.status.warnings);
            self.members.insert(placement.id.clone(), mover.status);
        }
    }

    /// Takes every holder out of the load balancer's pools, so that it can be deleted.
    pub(in crate::load_balancers::plan) fn empty_pools(
        &self,
        placement: &Placement,
        task: &Task,
        steps: &mut Steps,
    ) -> Result<bool, Error> {
        let mut mover =
            Mover { view: self.view, task, steps, status: Status::default(), empties: true };
        let pools: Vec<_> = self.pools.on(placement).collect();
        let is_empty = self.detach(&pools, &mut mover);
        mover.status.error.map_or(Ok(is_empty), Err)
    }

    /// Whether no holder names the pools. A scale set's model may, even with no instance.
    fn detach(&self, pools: &[&'a Pool<'a>], mover: &mut Mover) -> bool {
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

    fn hold_addresses(&self, pools: &[&'a Pool<'a>], followers: &[&Task], mover: &mut Mover) {
        // A pool holds machines or addresses, so a change of the type empties it first.
        mover.empties = pools.iter().any(|pool| !pool.holders.is_empty());
        let is_free = self.detach(pools, mover) || !mover.empties;
        for pool in pools {
            let of_family = |node| addresses(node).find(|ip| IpFamily::of(*ip) == pool.family);
            let backends = self.pools.backends.iter();
            let wanted: BTreeMap<_, _> =
                backends.filter_map(|it| Some((of_family(it)?, *it))).collect();
            let is_in = |ip: &IpAddr| pool.ips.get(ip) == Some(&true);
            let reached = wanted.iter().any(|(ip, node)| is_in(ip) && self.may_join(pool, node));
            mover.status.reaches_a_backend &= reached || wanted.is_empty();
            mover.status.incomplete |= !wanted.keys().all(is_in);
            let mut joining = wanted.clone();
            joining.retain(|ip, _| !is_in(ip));
            joining.retain(|_, node| self.may_join(pool, node));
            if !wanted.values().all(|node| self.may_join(pool, node)) {
                self.await_entries(mover);
            }
            let mut edit = Edit {
                joining: joining.iter().map(|(ip, node)| (*ip, node.name.as_str())).collect(),
                enabled: pool.down.keys().filter(|ip| wanted.contains_key(ip)).copied().collect(),
                ..Edit::default()
            };
            let draining = self.view.cluster.nodes.iter().filter(|node| {
                node.draining && pool.is_probed && !node.labels.contains_key(EXCLUSION_LABEL)
            });
            let draining: BTreeSet<_> = draining.filter_map(|node| of_family(node)).collect();
            // The write that takes members out also puts the first backend in.
            let unwanted = pool.ips.keys().filter(|ip| !wanted.contains_key(ip));
            for ip in unwanted.filter(|_| reached || !joining.is_empty()) {
                if !draining.contains(ip) {
                    edit.leaving.push(*ip);
                } else if pool.down.get(ip) != Some(&true) {
                    edit.disabled.push(*ip);
                }
            }
            if is_free {
                self.write_addresses(pool, &edit, followers, mover);
            }
        }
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
                let edit = Edit { leaving: pool.ips.keys().copied().collect(), ..Edit::default() };
                self.write_addresses(pool, &edit, followers, mover);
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
    fn await_entries(&self, mover: &mut Mover) {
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

    /// A pool is written at its own ID, which is an operation on its load balancer.
    fn write_addresses(&self, pool: &Pool, edit: &Edit, followers: &[&Task], mover: &mut Mover) {
        let id = &pool.placement.id;
        let Edit { joining, leaving, disabled, enabled } = edit;
        if joining.is_empty() && [leaving, disabled, enabled].iter().all(|ips| ips.is_empty()) {
            return;
        }
        let old = self.view.balancer(pool.placement);
        let Some(old) = old.filter(|_| mover.steps.is_writable::<LoadBalancer>(id, followers))
        else {
            return;
        };
        let mut new = pool.resource.clone();
        let entries = new.addresses.get_or_insert_default();
        entries.retain(|it| it.ip_address.parse().is_ok_and(|ip| !leaving.contains(&ip)));
        for entry in entries.iter_mut() {
            let is_among =
                |ips: &[IpAddr]| entry.ip_address.parse().is_ok_and(|ip| ips.contains(&ip));
            if is_among(disabled) {
                entry.admin_state = "Down".into();
            } else if is_among(enabled) {
                entry.admin_state = "None".into();
            }
        }
        for (ip, &name) in joining {
            let address =
                BackendAddress { ip_address: ip.to_string(), ..BackendAddress::default() };
            entries.push(Resource::new(name.into(), address));
        }
        // Azure takes the network on the pool or on its entries, never on both.
        entries.iter_mut().for_each(|entry| entry.virtual_network = None);
        let network = pool.resource.virtual_network.clone().or(self
            .view
            .config
            .vnet_id
            .as_ref()
            .map(Reference::to));
        new.virtual_network = network.filter(|_| !entries.is_empty());
        new.ip_configurations.clear();

        let list = |ips: Vec<String>| ips.join(",");
        let change = Change::new(Action::Update, "backend pool", new.name.clone())
            .part(Part::Members)
            .field("added", "", list(joining.keys().map(ToString::to_string).collect()))
            .field("removed", "", list(leaving.iter().map(ToString::to_string).collect()))
            .field("adminState Down", "", list(disabled.iter().map(ToString::to_string).collect()))
            .field("adminState None", "", list(enabled.iter().map(ToString::to_string).collect()));
        let mut changes: Changes =
            followers.iter().map(|it| (it.uid().clone(), Vec::new())).collect();
        changes.insert(mover.task.uid().clone(), vec![change]);
        let mut balancer = old.clone();
        balancer.pools.put(new.clone());
        let write = Write {
            path: pool.id.clone(),
            body: Some(Arc::new(new)),
            ..Write::put(id, Some(old), balancer)
        };
        mover.steps.write_at(mover.steps.pass.now, write, changes);
    }
}
