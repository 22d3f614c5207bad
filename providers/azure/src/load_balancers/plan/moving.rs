//! Orders a Service's move to other backend pools, on the same load balancer or another one.
//!
//! An address can be on only one frontend. So a Service that keeps its address must leave its old
//! load balancer before it joins the new one, and is unreachable in between. Everything else is
//! prepared first, to keep that gap short.

use cloud_api::{Error, Result};

use super::balancer::Diff;
use super::placing::Placed;
use super::task::Task;
use super::view::View;
use super::{Plan, frontend, names};

/// Fails if the old load balancer cannot release the Service's address.
pub(super) fn check_address_release(view: &View, task: &Task, spec: &Placed) -> Result<()> {
    for old_holder in &spec.old_holders {
        let Some(balancer) = view.balancer(old_holder) else { continue };
        let going = Diff::new(view, task, old_holder, Some(balancer))?.old_frontends;
        let mut held = frontend::held(view, task, spec, balancer).into_iter();
        let Some(name) = held.find(|name| !going.contains(name)) else { continue };
        let reason = match balancer.users_of(&name).find(|it| names::owner(it) != *task.prefix()) {
            Some(rule) => format!("the rule {rule} shares its frontend"),
            None => "that load balancer has to stay, and needs a frontend".into(),
        };
        return Err(Error::unready(format!(
            "it cannot take its address from {} to {}: {reason}",
            old_holder.id.last(),
            spec.placement.id.last()
        )));
    }
    Ok(())
}

impl Plan<'_> {
    /// Fails a Service that would move from pools with members to a load balancer without Nodes.
    pub(super) fn check_destinations(&mut self) {
        for task in self.tasks.iter().filter(|_| self.view.config.has_several_balancers()) {
            let Some(spec) = task.spec() else { continue };
            let wanted = spec.pools();
            let mut present = self.view.footprint(task.prefix()).paths.iter().map(|it| it.pools());
            if !present.any(|pools| pools != wanted && self.pools.has_members(&pools)) {
                continue;
            }
            match self.pools.is_assigned() {
                Err(error) => self.fail(task, error),
                Ok(true) if wanted.local.is_none() && self.pools.lacks_nodes(&wanted) => {
                    let why = self.pools.why_no_nodes(&wanted.placement);
                    self.fail(task, Error::unready(format!("it stays as it is, since {why}")));
                }
                Ok(_) => {}
            }
        }
    }

    /// Whether the Service's traffic is about to switch to other pools with no overlap, so that
    /// those must be created and filled before its rules change.
    pub(super) fn awaits_pools(&self, task: &Task, spec: &Placed) -> bool {
        let placement = &spec.placement;
        let mut present = self.view.footprint(task.prefix()).paths.iter();
        let reroutes = !spec.old_holders.is_empty()
            || present.any(|path| path.placement == *placement && path.local != spec.local);
        // A load balancer cannot exist with only a backend pool.
        if !reroutes || !self.syncs_members_of(task, placement) {
            return false;
        }
        let pools = spec.pools();
        !spec.stacks.iter().all(|stack| self.pools.is_settled(&pools, stack.family))
            || self.members.get(&pools).is_none_or(|members| members.incomplete)
    }

    /// Whether the new load balancer is ready to serve the Service, except for its address.
    pub(super) fn may_hand_over(&self, task: &Task, spec: &Placed) -> bool {
        let placement = &spec.placement;
        self.has_public_ips(task)
            && self.has_entries(task)
            && self.pools.is_assigned() == Ok(true)
            && !self.awaits_pools(task, spec)
            && !self.view.state.is_busy(&placement.id)
            && self.view.balancer(placement).is_none_or(|it| !it.has_failed())
    }
}
