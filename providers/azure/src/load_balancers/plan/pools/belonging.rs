//! Which Nodes belong in a set of pools.

use std::collections::BTreeSet;

use cloud_api::{Node, Result, Uid};

use super::{Pools, addresses, is_backend};
use crate::load_balancers::assignment_cache::Assignments;
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::spec::has_local_pools;

impl<'a> Pools<'a> {
    /// The Nodes that belong in the pools, provided that they are backends.
    pub(super) fn nodes_of(&self, set: &PoolSet) -> Vec<&'a Node> {
        let nodes = self.view.cluster.nodes.iter().map(|node| &**node);
        match (&set.local, &self.assignment) {
            (Some(service), _) => self.nodes_of_local(set, service),
            (None, Some(all)) => nodes.filter(|node| all.has(set.placement.entry, node)).collect(),
            (None, None) => nodes.collect(),
        }
    }

    /// As in Go, an endpoint counts whether it is ready or not. Its Node is thus a member from
    /// before the Pod is ready until it has ended, and the health probe steers the traffic.
    fn nodes_of_local(&self, set: &PoolSet, service: &Uid) -> Vec<&'a Node> {
        let nodes = self.view.cluster.nodes.iter().map(|node| &**node);
        if let Some(endpoints) = self.view.cluster.endpoints.get(service) {
            let names: BTreeSet<_> = endpoints.iter().filter_map(|it| it.node.as_deref()).collect();
            return nodes.filter(|node| names.contains(node.name.as_str())).collect();
        }
        // While the endpoints are unknown any Node may have one, unless the pools are being
        // removed.
        let service = self.view.cluster.services.get(service);
        let is_local = service.is_some_and(|it| has_local_pools(it, self.view.config));
        nodes.filter(|node| is_local || self.may_hold(set, node)).collect()
    }

    pub(super) fn backends_of(&self, set: &PoolSet) -> Vec<&'a Node> {
        let mut nodes = self.nodes_of(set);
        nodes.retain(|node| is_backend(self.view.config, node));
        if let Some(service) = &set.local {
            let kept = self.view.cluster.last_serving.get(service);
            nodes.retain(|node| !node.draining || kept.is_some_and(|it| it.contains(&node.name)));
        }
        nodes
    }

    pub(super) fn may_hold(&self, set: &PoolSet, node: &Node) -> bool {
        self.of(set).any(|pool| addresses(node).any(|ip| pool.ips.contains_key(&ip)))
    }

    /// Whether it is known which load balancer each Node belongs to.
    pub(in crate::load_balancers::plan) fn is_assigned(&self) -> Result<bool> {
        let Some(assignment) = &self.assignment else { return Ok(true) };
        assignment.error.cloned().map_or(Ok(!assignment.is_pending), Err)
    }

    /// Whether the cluster has backends, but none belongs in these pools.
    pub(in crate::load_balancers::plan) fn lacks_nodes(&self, set: &PoolSet) -> bool {
        !set.is_preconfigured() && !self.backends.is_empty() && self.backends_of(set).is_empty()
    }

    /// Explains why no Node belongs in a load balancer's shared pools, and how to fix it.
    pub(in crate::load_balancers::plan) fn why_no_nodes(&self, placement: &Placement) -> String {
        let entry = self.view.config.balancers.get(placement.entry);
        let set = entry.map(|entry| &*entry.primary_vm_set).unwrap_or_default();
        format!(
            "no Node belongs to the load balancer {}. Add one to its primaryVMSet {set}, or one \
             that matches its nodeSelector",
            placement.id.last()
        )
    }

    /// The config entry of the load balancer that the Service is on, or is moving to.
    pub(super) fn entry_of(&self, task: &Task) -> Option<usize> {
        let footprint = self.view.footprint(task.prefix());
        let present = || self.view.placements.iter().find(|it| footprint.is_on(it));
        task.spec().map(|spec| &spec.placement).or_else(present).map(|it| it.entry)
    }

    /// The assignments of Services and Nodes. `None` with one load balancer, or before any read.
    pub(in crate::load_balancers::plan) fn assignments(
        &self,
        tasks: &[Task],
    ) -> Option<Assignments> {
        let assignment = self.assignment.as_ref().filter(|_| !tasks.is_empty())?;
        let services = tasks.iter().filter_map(|it| Some((it.uid().clone(), self.entry_of(it)?)));
        let nodes = assignment.by_node.iter().map(|(name, entry)| ((*name).to_owned(), *entry));
        Some(Assignments {
            services: services.collect(),
            nodes: std::sync::Arc::new(nodes.collect()),
        })
    }
}
