//! Reports on a set of pools: whether it has any members, and which draining Nodes remain.

use cloud_api::{Attached, Members, Node, Warning};

use super::{EXCLUSION_LABEL, Pool, Pools, addresses, is_backend};
use crate::load_balancers::placement::PoolSet;

impl Pools<'_> {
    /// `warnings` are those about Nodes that could not join.
    pub(super) fn member_report(&self, set: &PoolSet, warnings: &[Warning]) -> Members {
        let mut members = Members::default();
        let backends = self.backends_of(set);
        // A shared pool keeps its last Node, and so does any pool while the cluster has no backend.
        let is_last = self.backends.is_empty() || (backends.is_empty() && set.local.is_none());
        for node in self.view.cluster.nodes.iter().filter(|node| node.draining) {
            let mut pools = self.of(set).filter(|pool| self.may_reach(pool, node));
            if let Some(pool) = pools.next() {
                members.attached.insert(node.name.clone(), self.attachment(pool, node, is_last));
            }
        }
        // `BackendsHealthy` already reports a `Local` Service that has no Pod.
        let awaits_pods = set.local.is_some() && self.lacks_nodes(set);
        if !awaits_pods && !self.of(set).any(|pool| self.has_a_backend(pool, &backends)) {
            members.missing = Some(match warnings.first() {
                Some(warning) => warning.message.clone(),
                None if self.backends.is_empty() => {
                    "no Node can be a backend. Add one that is not excluded from load balancers"
                        .into()
                }
                None if self.lacks_nodes(set) => self.why_no_nodes(&set.placement),
                None => {
                    "no Node has joined the backend pool. Check that the VMs are running".into()
                }
            });
        }
        members
    }

    fn has_a_backend(&self, pool: &Pool, backends: &[&Node]) -> bool {
        // We do not change the members of such a pool, so any member counts.
        if pool.set.is_preconfigured() || self.backends.is_empty() {
            return !pool.member_resources.is_empty() || !pool.ips.is_empty();
        }
        let mut nodes = pool.member_resources.keys().map(|id| self.nodes.get(id));
        let mut ips = backends.iter().flat_map(|node| addresses(node));
        // A member may be any Node until all their VMs have been looked up.
        let is_sure = self.located && self.error.is_none();
        nodes.any(|node| node.map_or(!is_sure, |node| is_backend(self.view.config, node)))
            || ips.any(|ip| pool.ips.contains_key(&ip) && pool.down.get(&ip) != Some(&true))
    }

    /// Whether the pool may send the Node new connections.
    fn may_reach(&self, pool: &Pool, node: &Node) -> bool {
        let is_down = |ip| pool.is_probed && pool.down.get(&ip) == Some(&true);
        if addresses(node).any(|ip| pool.ips.contains_key(&ip) && !is_down(ip)) {
            return true;
        }
        match self.view.state.locations.get(&node.name) {
            _ if pool.member_resources.is_empty() => false,
            Some((_, (_, Ok(found)))) => {
                found.iter().any(|it| pool.member_resources.contains_key(&it.member_resource))
            }
            _ => true,
        }
    }

    fn attachment(&self, pool: &Pool, node: &Node, is_last: bool) -> Attached {
        let name = pool.id.last();
        let holds_machines = !self.view.config.pools_hold_addresses;
        if pool.set.is_preconfigured() {
            Attached::Pinned(format!(
                "the backend pool {name} is preconfigured. Take it out by hand"
            ))
        } else if holds_machines && !node.backend && !self.should_remove(pool, node) {
            Attached::Pinned(format!(
                "an outbound rule or somebody else's rule uses the backend pool {name} too. The \
                 label {EXCLUSION_LABEL} takes it out all the same"
            ))
        } else if is_last {
            Attached::Pinned(format!("the backend pool {name} is never emptied. Add a Node"))
        } else {
            Attached::Member
        }
    }
}
