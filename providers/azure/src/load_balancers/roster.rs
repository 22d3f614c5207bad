//! Which Nodes stand behind which Service, as the last plan found it.
//!
//! With several load balancers that depends on what Azure holds, and the service controller asks
//! between syncs. No plan reads this.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Cluster, Mode, Uid};

/// Indexes in [`Config::balancers`](crate::config::Config::balancers).
#[derive(Default)]
pub(super) struct Seating {
    pub services: BTreeMap<Uid, usize>,
    /// By name.
    pub nodes: Arc<BTreeMap<String, usize>>,
}

#[derive(Default)]
pub(super) struct Roster {
    seating: Seating,
    has_applied: bool,
}

impl Roster {
    /// A dry run counts only in a process that makes nothing else, such as `plan` or `doctor`.
    pub(super) fn note(&mut self, new: Seating, mode: Mode, cluster: &Cluster) {
        self.has_applied |= mode == Mode::Apply;
        if mode == Mode::Apply || !self.has_applied {
            self.seating.nodes = new.nodes;
            self.seating.services.extend(new.services);
            self.seating.services.retain(|uid, _| cluster.services.contains_key(uid));
        }
    }

    /// Tells the names of the Nodes that belong to the Service's load balancer. Until a plan has
    /// placed the Service, any Node may.
    pub(super) fn filter(&self, service: &Uid) -> impl Fn(&str) -> bool + use<> {
        let entry = self.seating.services.get(service).copied();
        let nodes = self.seating.nodes.clone();
        move |name| entry.is_none_or(|entry| nodes.get(name) == Some(&entry))
    }
}
