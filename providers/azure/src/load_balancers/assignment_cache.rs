//! Caches which load balancer each Service and Node belongs to, as of the last plan.
//!
//! With several load balancers that depends on the state in Azure, and the service controller asks
//! between syncs. No plan reads this cache.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Cluster, Mode, Uid};

/// Indexes in [`Config::balancers`](crate::config::Config::balancers).
#[derive(Default)]
pub(super) struct Assignments {
    pub services: BTreeMap<Uid, usize>,
    /// By name.
    pub nodes: Arc<BTreeMap<String, usize>>,
}

#[derive(Default)]
pub(super) struct AssignmentCache {
    assignments: Assignments,
    has_applied: bool,
}

impl AssignmentCache {
    /// Records a plan's result. Dry runs count only in a read-only process, such as `plan` or
    /// `doctor`.
    pub(super) fn note(&mut self, new: Assignments, mode: Mode, cluster: &Cluster) {
        self.has_applied |= mode == Mode::Apply;
        if mode == Mode::Apply || !self.has_applied {
            self.assignments.nodes = new.nodes;
            self.assignments.services.extend(new.services);
            self.assignments.services.retain(|uid, _| cluster.services.contains_key(uid));
        }
    }

    /// A test for whether a Node name belongs to the Service's load balancer. Until a plan has
    /// placed the Service, every Node does.
    pub(super) fn filter(&self, service: &Uid) -> impl Fn(&str) -> bool + use<> {
        let entry = self.assignments.services.get(service).copied();
        let nodes = self.assignments.nodes.clone();
        move |name| entry.is_none_or(|entry| nodes.get(name) == Some(&entry))
    }
}
