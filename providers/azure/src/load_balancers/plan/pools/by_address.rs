//! Syncs IP-based backend pools (`nodeIP`) with their Nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use cloud_api::{Action, Change, IpFamily, Part};

use super::moves::MemberSync;
use super::{EXCLUSION_LABEL, MACHINES, Pool, addresses};
use crate::load_balancers::call::Write;
use crate::load_balancers::placement::PoolSet;
use crate::load_balancers::plan::Plan;
use crate::load_balancers::plan::steps::Changes;
use crate::load_balancers::plan::task::Task;
use crate::resource::load_balancer::{BackendAddress, LoadBalancer};
use crate::resource::{Id, Reference, Resource};

/// A change of the addresses in a pool.
#[derive(Default)]
struct Edit<'a> {
    /// With the names of their Nodes.
    joining: BTreeMap<IpAddr, &'a str>,
    leaving: Vec<IpAddr>,
    /// These get the `adminState` `Down`.
    disabled: Vec<IpAddr>,
    /// These get the `adminState` `None`.
    enabled: Vec<IpAddr>,
}

impl<'a> Plan<'a> {
    pub(super) fn sync_ip_members(
        &self,
        set: &PoolSet,
        pools: &[&'a Pool<'a>],
        synced: &[&Task],
        member_sync: &mut MemberSync,
    ) {
        let is_shared = set.local.is_none();
        if is_shared {
            self.await_assignment(member_sync);
        }
        // A pool holds either NICs or addresses, so a change of its type empties it first.
        member_sync.empties = pools.iter().any(|pool| !pool.member_resources.is_empty());
        let is_free = !is_shared
            || member_sync.is_neighbour
            || self.detach(pools, member_sync)
            || !member_sync.empties;
        let backends = self.pools.backends_of(set);
        let mut draining = self.pools.nodes_of(set);
        draining.retain(|node| node.draining && !node.labels.contains_key(EXCLUSION_LABEL));
        for pool in pools {
            let of_family = |node| addresses(node).find(|ip| IpFamily::of(*ip) == pool.family);
            let wanted: BTreeMap<_, _> =
                backends.iter().filter_map(|it| Some((of_family(it)?, *it))).collect();
            let is_in = |ip: &IpAddr| pool.ips.get(ip) == Some(&true);
            let reached = wanted.iter().any(|(ip, node)| is_in(ip) && self.may_join(pool, node));
            member_sync.status.reaches_a_backend &= reached || wanted.is_empty();
            member_sync.status.incomplete |= !wanted.keys().all(is_in);
            let mut joining = wanted.clone();
            joining.retain(|ip, _| !is_in(ip));
            joining.retain(|_, node| self.may_join(pool, node));
            if !wanted.values().all(|node| self.may_join(pool, node)) {
                self.await_entries(member_sync);
            }
            let mut edit = Edit {
                joining: joining.iter().map(|(ip, node)| (*ip, node.name.as_str())).collect(),
                enabled: pool.down.keys().filter(|ip| wanted.contains_key(ip)).copied().collect(),
                ..Edit::default()
            };
            let draining: BTreeSet<_> = draining.iter().filter_map(|it| of_family(it)).collect();
            // Members are removed only once a backend is in the pool, or is added by the same
            // write. If no backend belongs here, all are removed except a draining Node of a shared
            // pool.
            let may_go = |ip: &&IpAddr| {
                let is_last = is_shared && draining.contains(ip);
                let is_replaced = reached || !joining.is_empty();
                (is_replaced || (backends.is_empty() && !is_last))
                    && !(is_shared && self.pools.is_ignored_in_dry_run(ip))
            };
            for ip in pool.ips.keys().filter(|ip| !wanted.contains_key(ip)).filter(may_go) {
                if !pool.is_probed || !draining.contains(ip) {
                    edit.leaving.push(*ip);
                } else if pool.down.get(ip) != Some(&true) {
                    edit.disabled.push(*ip);
                }
            }
            if is_free {
                self.write_addresses(pool, &edit, synced, member_sync);
            }
        }
    }

    /// Marks the pools as incomplete while some Node's load balancer is not known yet.
    pub(super) fn await_assignment(&self, member_sync: &mut MemberSync) {
        match self.pools.is_assigned() {
            Ok(true) => return,
            Ok(false) => drop(member_sync.await_call(MACHINES)),
            Err(error) => member_sync.fail(error),
        }
        member_sync.status.incomplete = true;
    }

    /// Removes every address, so that the pool can hold NICs.
    pub(super) fn clear_addresses(
        &self,
        pool: &Pool,
        synced: &[&Task],
        member_sync: &mut MemberSync,
    ) {
        let edit = Edit { leaving: pool.ips.keys().copied().collect(), ..Edit::default() };
        self.write_addresses(pool, &edit, synced, member_sync);
    }

    /// Like [`Steps::is_writable`](crate::load_balancers::plan::steps::Steps::is_writable), for a
    /// Service that must not wait for this load balancer.
    fn is_neighbour_writable(&self, id: &Id, member_sync: &mut MemberSync) -> bool {
        let state = self.view.state;
        if let Err(error) = state.check_write(id, member_sync.task.since) {
            member_sync.fail(error);
            return false;
        }
        if state.has_stale_etag(id) {
            member_sync.steps.get::<LoadBalancer>(id, member_sync.task, true);
        }
        !state.has_stale_etag(id) && !state.is_busy(id)
    }

    /// A pool is written at its own ID, but that still counts as an operation on its load balancer.
    fn write_addresses(
        &self,
        pool: &Pool,
        edit: &Edit,
        synced: &[&Task],
        member_sync: &mut MemberSync,
    ) {
        let id = &pool.placement.id;
        let Edit { joining, leaving, disabled, enabled } = edit;
        if joining.is_empty() && [leaving, disabled, enabled].iter().all(|ips| ips.is_empty()) {
            return;
        }
        member_sync.status.is_changing = true;
        let Some(old) = self.view.balancer(pool.placement) else { return };
        let is_writable = if member_sync.is_neighbour {
            self.is_neighbour_writable(id, member_sync)
        } else {
            member_sync.steps.is_writable::<LoadBalancer>(id, synced)
        };
        if !is_writable {
            return;
        }
        let mut new = pool.resource.clone();
        let entries = new.addresses.get_or_insert_default();
        entries.retain(|it| it.ip_address.parse().is_ok_and(|ip| !leaving.contains(&ip)));
        for entry in entries.iter_mut() {
            let is_among =
                |ips: &[IpAddr]| entry.ip_address.parse().is_ok_and(|ip| ips.contains(&ip));
            if is_among(disabled) {
                Arc::make_mut(entry).admin_state = "Down".into();
            } else if is_among(enabled) {
                Arc::make_mut(entry).admin_state = "None".into();
            }
        }
        for (ip, &name) in joining {
            let address =
                BackendAddress { ip_address: ip.to_string(), ..BackendAddress::default() };
            entries.push(Arc::new(Resource::new(name.into(), address)));
        }
        // Azure accepts the virtual network on the pool or on its addresses, never on both.
        for entry in entries.iter_mut().filter(|entry| entry.virtual_network.is_some()) {
            Arc::make_mut(entry).virtual_network = None;
        }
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
        let mut changes: Changes = synced.iter().map(|it| (it.uid().clone(), Vec::new())).collect();
        changes.insert(member_sync.task.uid().clone(), vec![change]);
        let mut balancer = old.clone();
        balancer.pools.put(new.clone());
        let write = Write {
            path: pool.id.clone(),
            body: Some(Arc::new(new)),
            ..Write::put(id, Some(old), balancer)
        };
        if member_sync.is_neighbour {
            member_sync.steps.write_last(member_sync.task, write.background(), changes);
        } else if pool.set.local.is_some() {
            member_sync.steps.write_last(member_sync.task, write, changes);
        } else {
            member_sync.steps.write_at(member_sync.steps.pass.now, write, changes);
        }
    }
}
