//! The rules that make one write wait for another.
//!
//! Each predicate holds both before and after a write in flight. So whichever writes succeed, and
//! wherever the process dies, no Service is more exposed than it asks for, or loses a traffic path
//! that it still needs.
//!
//! 1. A frontend is added only once its public IP is provisioned.
//! 2. A load balancing rule opens a new path only once the NSG entries for that path are in place,
//!    and no backend is being removed from the pool.
//! 3. A Node joins a pool only once it is in the NSG entries for node ports.
//! 4. A Service leaves its old load balancer only once its new path is complete, unless that path
//!    needs its address: see [`moving`](super::moving).
//! 5. Teardown is the reverse: load balancing rules, then NSG entries, then the frontend or the
//!    public IP that identifies the owner of those entries.

use std::collections::BTreeSet;

use cloud_api::{Error, Node, Result, Want};

use super::nsg::{self, Removal};
use super::placing::Placed;
use super::pools::{self, Pool};
use super::task::Task;
use super::view::View;
use super::{Plan, private_link, public_ip};
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::resource::load_balancer::{Frontend, LoadBalancer};
use crate::resource::network::PublicIp;
use crate::resource::{Id, Resource};

impl Plan<'_> {
    /// Rule 1: whether the Service's public IPs are provisioned and up to date.
    pub(super) fn has_public_ips(&self, task: &Task) -> bool {
        let state = self.view.state;
        let is_settled = |id| {
            let ip = state.newest::<PublicIp>(id).filter(|_| !state.is_writing(id));
            ip.is_some_and(|ip| !ip.provisioning().is_running() || !state.is_busy(id))
        };
        task.public_ips
            .iter()
            .zip(&task.addresses)
            .all(|(id, address)| is_settled(id) && address.is_some())
            && public_ip::edits(self.view, task).is_ok_and(|edits| edits.is_empty())
    }

    /// Whether the NSG's rules are in effect: it has not failed, and no operation is running.
    fn is_nsg_settled(&self) -> bool {
        self.view.nsg().is_none_or(|(id, nsg)| !nsg.has_failed() && !self.view.state.is_busy(id))
    }

    pub(super) fn has_entries(&self, task: &Task) -> bool {
        !self.nsg.lacks_entries(task)
            && (self.is_nsg_settled() || !self.nsg.users.contains(task.uid()))
    }

    /// Whether the Service's frontends must be created before its rules, since the NSG entries that
    /// protect them need the address that Azure assigns.
    pub(super) fn must_reserve(&self, task: &Task, placement: &Placement) -> bool {
        task.spec().is_some_and(|spec| {
            spec.placement == *placement
                && spec.old_holders.is_empty()
                && placement.internal
                && spec.access.deny_others
                && spec.floating_ip
                && task.addresses.contains(&None)
        })
    }

    /// Rules 1, 2 and 4: whether the Service's rules on the load balancer may be updated now.
    pub(super) fn may_update_rules(&self, task: &Task, placement: &Placement) -> bool {
        let Some(spec) = task.spec() else { return true };
        if spec.old_holders.contains(placement) {
            return self.may_hand_over(task, spec);
        }
        if spec.placement != *placement {
            return self.is_path_complete(task, spec);
        }
        if !spec.old_holders.is_empty() || self.awaits_pools(task, spec) {
            return false;
        }
        let present = &self.view.footprint(task.prefix()).paths;
        let opens = !task.paths.iter().all(|path| present.contains(path));
        // Azure's default NSG rules block a new public address, so these two writes need no order.
        let is_shut = present.is_empty()
            && !placement.internal
            && spec.floating_ip
            && !spec.access.deny_others;
        let names_members = spec.floating_ip
            || spec.access.is_empty()
            || !self.pools.has_unknown_members(&spec.pools());
        let is_guarded =
            self.has_entries(task) && names_members && !self.must_reserve(task, placement);
        let may_open = (is_shut || is_guarded) && !self.pools.is_losing_a_backend(&spec.pools());
        self.has_public_ips(task) && (!opens || may_open)
    }

    /// Rule 3: whether the Node may be added to the pool.
    pub(super) fn may_join(&self, pool: &Pool, node: &Node) -> bool {
        let is_missing = |ip: std::net::IpAddr| {
            self.nsg.additions.iter().any(|it| {
                it.in_use_on.contains(&pool.set) && it.destinations.contains(&ip.to_string())
            })
        };
        let has_node_ports = || {
            let mut paths = self.view.footprints.values().flat_map(|it| &it.paths);
            paths.any(|path| path.route.node_port().is_some() && path.pools() == pool.set)
        };
        (self.is_nsg_settled() && !pools::addresses(node).any(is_missing)) || !has_node_ports()
    }

    /// Whether the Service's load balancer has everything that the Service needs.
    pub(super) fn is_serving(&self, task: &Task) -> bool {
        let Some(spec) = task.spec() else { return false };
        self.view.balancer(&spec.placement).is_some_and(|it| !it.has_failed())
            && !task.diffs.iter().any(|(_, diff)| diff.adds())
            && !task.addresses.contains(&None)
            && self.has_public_ips(task)
    }

    /// Rule 4: whether traffic reaches every backend on the new path.
    fn is_path_complete(&self, task: &Task, spec: &Placed) -> bool {
        let id = &spec.placement.id;
        self.is_serving(task)
            && !self.view.state.is_busy(id)
            && self.has_entries(task)
            && self.members.get(&spec.pools()).is_some_and(|members| !members.incomplete)
    }

    /// Rule 5: whether an NSG entry may be removed. While someone else's operation is running, a
    /// load balancer may still apply rules that it no longer shows.
    pub(super) fn may_remove_entry(&self, removal: &Removal) -> bool {
        let may_have_rules = |task: &&Task| {
            let footprint = self.view.footprint(task.prefix());
            self.view
                .placements
                .iter()
                .any(|it| footprint.is_on(it) && self.view.state.is_busy(&it.id))
        };
        let may_still_guard = removal.denies && removal.tasks.iter().any(may_have_rules);
        !removal.in_use && !may_still_guard
    }

    /// Rule 5: whether a frontend may be removed. It can go before its NSG entries if a public IP
    /// with the Service's tag still identifies their owner.
    pub(super) fn may_remove_frontend(
        &self,
        task: &Task,
        placement: &Placement,
        frontend: &Resource<Frontend>,
    ) -> bool {
        let view = self.view;
        let address = view.frontend_address(frontend);
        let is_named =
            self.nsg.stale_entries(task).any(|it| Some(&it.destination) == address.as_ref());
        let is_listed =
            |id: &Id| view.state.listings.get(id).is_some_and(|(at, _)| *at >= task.since);
        (!is_named || view.footprint(task.prefix()).tagged_ips.contains(&frontend.public_ip.id))
            && private_link::collections(view, task).iter().all(is_listed)
            && private_link::on_frontend(view, &placement.frontend(&frontend.name)).is_none()
    }

    /// Rule 5: whether the public IP may be released.
    pub(super) fn may_release(&self, task: &Task, public_ip: &Id) -> bool {
        let state = self.view.state;
        let user = state.any::<PublicIp>(public_ip).map(|ip| &ip.ip_configuration.id);
        let has_released = |placement: &Placement| {
            let id = &placement.id;
            let versions = state.versions::<LoadBalancer>(id).into_iter();
            let has_it: Vec<_> = versions
                .map(|it| it.and_then(|it| it.frontend_with(public_ip)).is_some())
                .collect();
            // With several load balancers, wait only for the one that the IP references.
            let may_use_it =
                !self.view.config.has_several_balancers() || user.is_some_and(|it| it.is_in(id));
            has_it.first() == has_it.last() && !(may_use_it && state.is_busy(id))
        };
        task.diffs.is_empty()
            && self.nsg.stale_entries(task).next().is_none()
            && self.view.side(false).all(has_released)
    }

    /// Whether the Service's sync updates the members of this load balancer. The pools of one that
    /// is about to be deleted are emptied instead.
    pub(super) fn syncs_members_of(&self, task: &Task, placement: &Placement) -> bool {
        let is_on = self.view.footprint(task.prefix()).is_on(placement);
        if task.service.want == Want::Absent
            || self.view.balancer(placement).is_none_or(|it| it.is_basic())
        {
            return false;
        }
        if task.is_served_on(placement) {
            return is_on || !self.pools.emptied.contains(&placement.id);
        }
        let is_leaving = task.has_failed
            && task.wanted.spec.as_ref().is_ok_and(|it| it.internal != placement.internal);
        task.is_members_only() && is_on && !is_leaving
    }

    /// The pools whose members the Service's sync updates, and waits for.
    pub(super) fn pools_to_sync(&self, task: &Task) -> BTreeSet<PoolSet> {
        let paths = &self.view.footprint(task.prefix()).paths;
        let mut sets = BTreeSet::new();
        for placement in self.view.placements.iter().filter(|it| self.syncs_members_of(task, it)) {
            let used = paths.iter().filter(|it| it.placement == *placement).map(|it| it.pools());
            let wanted = task.spec().filter(|it| it.placement == *placement).map(Placed::pools);
            let mut own = used.chain(wanted).peekable();
            sets.extend(own.peek().is_none().then(|| placement.shared_pools()));
            sets.extend(own);
        }
        sets
    }
}

/// The load balancers whose last frontends are about to be removed.
pub(super) fn emptied(view: &View, tasks: &[Task]) -> BTreeSet<Id> {
    let is_being_emptied = |placement: &&Placement| {
        let diffs = tasks.iter().flat_map(|task| &task.diffs).filter(|(it, _)| it == *placement);
        let old: BTreeSet<_> = diffs.flat_map(|(_, diff)| &diff.old_frontends).collect();
        let mut frontends = view.balancer(placement).into_iter().flat_map(|it| it.frontends.iter());
        !old.is_empty() && frontends.all(|frontend| old.contains(&frontend.name))
    };
    view.placements.iter().filter(is_being_emptied).map(|it| it.id.clone()).collect()
}

/// While the cluster has no Nodes, rejects changes that need them: a move to the other load
/// balancer or to node ports, and NSG entries that would have to list the members.
pub(super) fn check_without_nodes(view: &View, task: &Task, spec: &Placed) -> Result<()> {
    if !view.cluster.nodes.is_empty() {
        return Ok(());
    }
    let has_members = |placement| {
        view.balancer(placement).is_some_and(|it| it.pools.iter().any(|pool| pool.has_members()))
    };
    let footprint = view.footprint(task.prefix());
    let is_left = |path: &super::footprint::Path| {
        path.pools() != spec.pools() || (!spec.floating_ip && path.route.floating)
    };
    if footprint.paths.iter().any(|path| is_left(path) && has_members(&path.placement)) {
        return Err(Error::unready(
            "the change would cut off the backends while no Node is listed",
        ));
    }
    let names_nodes = !spec.floating_ip && !spec.access.is_empty();
    if names_nodes && has_members(&spec.placement) && !nsg::admits_node_ports(view, footprint) {
        return Err(Error::unready(
            "its security rules have to name the Nodes, and none is listed",
        ));
    }
    Ok(())
}
