//! The order of a move to other backend pools, on the same load balancer or on another of its kind.
//!
//! An address can be on one frontend only. So a Service that keeps its address leaves its old load
//! balancer before it enters the new one, and is not reached in between. All else comes first.

use cloud_api::{Error, Result};

use super::balancer::Diff;
use super::placing::Placed;
use super::task::Task;
use super::view::View;
use super::{Plan, frontend, names};

/// Refuses a move whose address the old load balancer cannot let go of.
pub(super) fn check_givers(view: &View, task: &Task, spec: &Placed) -> Result<()> {
    for giver in &spec.givers {
        let Some(balancer) = view.balancer(giver) else { continue };
        let going = Diff::new(view, task, giver, Some(balancer))?.old_frontends;
        let mut held = frontend::held(view, task, spec, balancer).into_iter();
        let Some(name) = held.find(|name| !going.contains(name)) else { continue };
        let reason = match balancer.users_of(&name).find(|it| names::owner(it) != *task.prefix()) {
            Some(rule) => format!("the rule {rule} shares its frontend"),
            None => "that load balancer has to stay, and needs a frontend".into(),
        };
        return Err(Error::unready(format!(
            "it cannot take its address from {} to {}: {reason}",
            giver.id.last(),
            spec.placement.id.last()
        )));
    }
    Ok(())
}

impl Plan<'_> {
    /// Refuses to lead a Service from pools that have members to a load balancer without Nodes.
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

    /// Whether the Service's traffic is about to go to other pools with no overlap, so that those
    /// have to be made and filled before its rules change.
    pub(super) fn awaits_pools(&self, task: &Task, spec: &Placed) -> bool {
        let placement = &spec.placement;
        let mut present = self.view.footprint(task.prefix()).paths.iter();
        let reroutes = !spec.givers.is_empty()
            || present.any(|path| path.placement == *placement && path.local != spec.local);
        // No load balancer can be made, or kept, for the sake of a pool alone.
        if !reroutes || !self.follows(task, placement) {
            return false;
        }
        let pools = spec.pools();
        !spec.stacks.iter().all(|stack| self.pools.is_settled(&pools, stack.family))
            || self.members.get(&pools).is_none_or(|members| members.incomplete)
    }

    /// Whether nothing but the Service's address keeps the new load balancer from serving it.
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
