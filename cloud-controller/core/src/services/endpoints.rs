//! Publishes endpoint changes to the provider's snapshot, at most once a second for each Service.
//!
//! The rate limit applies to the snapshot, so it holds for every kind of sync.

use std::time::Duration;

use cloud_api::{Membership, Uid};
use tokio::time::Instant;

use super::entry::Entry;
use super::{ClusterApi, Controller};

/// The minimum time from a sync that wrote to the next endpoint change that the provider sees.
const SPACING: Duration = Duration::from_secs(1);

/// When the Service's next endpoint change may be published. `None` during a sync.
fn due(entry: &Entry, now: Instant) -> Option<Instant> {
    entry.syncing_since.is_none().then(|| entry.changed_at.map_or(now, |at| at + SPACING))
}

impl<A: ClusterApi> Controller<'_, A> {
    pub(super) fn endpoints_changed(&mut self, uids: &[Uid]) {
        for uid in uids {
            let Some(entry) = self.entries.get_mut(uid) else { continue };
            entry.endpoints = self.api.endpoints(uid);
            self.follow_endpoints(uid);
        }
        self.decide_drains_if_any();
        uids.iter().for_each(|uid| self.evaluate_health(uid, false));
    }

    /// Handles new endpoints, or a Service edit that may have changed its `Membership`.
    pub(super) fn follow_endpoints(&mut self, uid: &Uid) {
        let Some(entry) = self.entries.get(uid) else { return };
        let is_followed = self.balancers.membership(&entry.view.service) != Membership::Nodes;
        let newest = entry.endpoints.as_ref().and_then(|it| it.all.clone()).filter(|_| is_followed);
        self.pending_endpoints.remove(uid);
        match (self.snapshot.endpoints(uid), newest) {
            (shown, newest) if shown == newest => {}
            (Some(_), Some(newest)) => drop(self.pending_endpoints.insert(uid.clone(), newest)),
            (_, newest) => {
                if newest.is_some() && !entry.is_unsynced() {
                    self.members.add_after(uid.clone(), Duration::ZERO);
                }
                self.snapshot.set_endpoints(uid, newest);
            }
        }
    }

    pub(super) fn next_endpoints(&self) -> Option<Instant> {
        let now = Instant::now();
        self.pending_endpoints.keys().filter_map(|uid| due(self.entries.get(uid)?, now)).min()
    }

    pub(super) fn publish_endpoints(&mut self) {
        let now = Instant::now();
        let is_due = |uid: &Uid, _: &mut _| {
            self.entries.get(uid).and_then(|entry| due(entry, now)).is_some_and(|at| at <= now)
        };
        for (uid, endpoints) in self.pending_endpoints.extract_if(.., is_due) {
            self.snapshot.set_endpoints(&uid, Some(endpoints));
            self.members.add_after(uid, Duration::ZERO);
        }
    }
}
