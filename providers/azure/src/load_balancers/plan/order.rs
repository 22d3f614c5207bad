//! All that orders one write after another.
//!
//! Each predicate holds on both sides of a write that is under way. So whichever writes land, and
//! wherever the process dies, no Service is open to more than it asks for or loses a way that it
//! still needs.
//!
//! 1. A frontend comes only once its public IP is settled.
//! 2. A rule opens a new path only once the NSG entries for that path are settled, and no backend
//!    is on its way out of the pool.
//! 3. A Node joins a pool only once the entries for node ports name it.
//! 4. A Service leaves its old load balancer only once its new path is whole, unless that path
//!    needs its address: see [`moving`](super::moving).
//! 5. Teardown is the reverse: rules, then NSG entries, then the frontend or the public IP that
//!    tells whose those entries are.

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
    /// Rule 1.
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

    /// Whether what the NSG shows is in force.
    fn is_nsg_settled(&self) -> bool {
        self.view.nsg().is_none_or(|(id, nsg)| !nsg.has_failed() && !self.view.state.is_busy(id))
    }

    pub(super) fn has_entries(&self, task: &Task) -> bool {
        !self.nsg.lacks_entries(task)
            && (self.is_nsg_settled() || !self.nsg.users.contains(task.uid()))
    }

    /// Whether the Service's frontends have to come before its rules, since the entries that guard
    /// them need the address that Azure chooses.
    pub(super) fn must_reserve(&self, task: &Task, placement: &Placement) -> bool {
        task.spec().is_some_and(|spec| {
            spec.placement == *placement
                && spec.givers.is_empty()
                && placement.internal
                && spec.access.deny_others
                && spec.floating_ip
                && task.addresses.contains(&None)
        })
    }

    /// Rules 1, 2 and 4: whether the Service's rules on the load balancer may be made as it wants.
    pub(super) fn may_settle_rules(&self, task: &Task, placement: &Placement) -> bool {
        let Some(spec) = task.spec() else { return true };
        if spec.givers.contains(placement) {
            return self.may_hand_over(task, spec);
        }
        if spec.placement != *placement {
            return self.is_whole(task, spec);
        }
        if !spec.givers.is_empty() || self.awaits_pools(task, spec) {
            return false;
        }
        let present = &self.view.footprint(task.prefix()).paths;
        let opens = !task.paths.iter().all(|path| present.contains(path));
        // Azure's default rules keep a new public address shut, so its two writes need no order.
        let is_shut = present.is_empty()
            && !placement.internal
            && spec.floating_ip
            && !spec.access.deny_others;
        let names_members =
            spec.floating_ip || spec.access.is_empty() || !self.pools.has_strangers(&spec.pools());
        let is_guarded =
            self.has_entries(task) && names_members && !self.must_reserve(task, placement);
        let may_open = (is_shut || is_guarded) && !self.pools.is_losing_a_backend(&spec.pools());
        self.has_public_ips(task) && (!opens || may_open)
    }

    /// Rule 3.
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

    /// Whether the Service's own load balancer has all that it wants.
    pub(super) fn is_serving(&self, task: &Task) -> bool {
        let Some(spec) = task.spec() else { return false };
        self.view.balancer(&spec.placement).is_some_and(|it| !it.has_failed())
            && !task.diffs.iter().any(|(_, diff)| diff.adds())
            && !task.addresses.contains(&None)
            && self.has_public_ips(task)
    }

    /// Rule 4: whether traffic gets through to every backend.
    fn is_whole(&self, task: &Task, spec: &Placed) -> bool {
        let id = &spec.placement.id;
        self.is_serving(task)
            && !self.view.state.is_busy(id)
            && self.has_entries(task)
            && self.members.get(&spec.pools()).is_some_and(|members| !members.incomplete)
    }

    /// Rule 5. While somebody else's operation runs, a load balancer may still have rules that it
    /// no longer shows.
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

    /// Rule 5. A public IP with the Service's tag tells whose the entries are as well as the
    /// frontend does.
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

    /// Rule 5.
    pub(super) fn may_release(&self, task: &Task, public_ip: &Id) -> bool {
        let state = self.view.state;
        let user = state.any::<PublicIp>(public_ip).map(|ip| &ip.ip_configuration.id);
        let has_let_go = |placement: &Placement| {
            let id = &placement.id;
            let versions = state.versions::<LoadBalancer>(id).into_iter();
            let has_it: Vec<_> = versions
                .map(|it| it.and_then(|it| it.frontend_with(public_ip)).is_some())
                .collect();
            // Of several load balancers, only the one that the IP names is waited for.
            let may_use_it =
                !self.view.config.has_several_balancers() || user.is_some_and(|it| it.is_in(id));
            has_it.first() == has_it.last() && !(may_use_it && state.is_busy(id))
        };
        task.diffs.is_empty()
            && self.nsg.stale_entries(task).next().is_none()
            && self.view.side(false).all(has_let_go)
    }

    /// Whether the Service keeps the members of the load balancer in line. The pools of one that is
    /// about to be deleted are emptied instead.
    pub(super) fn follows(&self, task: &Task, placement: &Placement) -> bool {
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
        task.follows() && is_on && !is_leaving
    }

    /// The pools whose members the Service keeps in line, and waits for.
    pub(super) fn followed(&self, task: &Task) -> BTreeSet<PoolSet> {
        let paths = &self.view.footprint(task.prefix()).paths;
        let mut sets = BTreeSet::new();
        for placement in self.view.placements.iter().filter(|it| self.follows(task, it)) {
            let used = paths.iter().filter(|it| it.placement == *placement).map(|it| it.pools());
            let wanted = task.spec().filter(|it| it.placement == *placement).map(Placed::pools);
            let mut own = used.chain(wanted).peekable();
            sets.extend(own.peek().is_none().then(|| placement.shared_pools()));
            sets.extend(own);
        }
        sets
    }
}

/// The load balancers whose last frontends the Services are about to take away.
pub(super) fn emptied(view: &View, tasks: &[Task]) -> BTreeSet<Id> {
    let is_being_emptied = |placement: &&Placement| {
        let diffs = tasks.iter().flat_map(|task| &task.diffs).filter(|(it, _)| it == *placement);
        let old: BTreeSet<_> = diffs.flat_map(|(_, diff)| &diff.old_frontends).collect();
        let mut frontends = view.balancer(placement).into_iter().flat_map(|it| it.frontends.iter());
        !old.is_empty() && frontends.all(|frontend| old.contains(&frontend.name))
    };
    view.placements.iter().filter(is_being_emptied).map(|it| it.id.clone()).collect()
}

/// Refuses, while no Node is listed, what only the Nodes could make whole: leaving members for the
/// other load balancer or for node ports, and NSG entries that would have to name the members.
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
