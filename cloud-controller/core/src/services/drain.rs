//! Tracks the removal of marked Nodes from one Service's load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Attached, ErrorKind, Report, Service, State};
use tokio::time::Instant;

use super::backends::{Backends, Nodes};

/// The reason of the `Drained` condition on the last Node that serves a Service.
pub(super) const LAST_SERVING: &str = "LastServingNode";
/// The minimum and maximum interval for polling a Node that the cloud is draining.
const POLL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));

struct Leaving {
    /// When the removal was decided. Reports of syncs that began earlier are ignored.
    since: Instant,
    attached: Option<Attached>,
    /// The earliest time at which traffic ends, once the Node has been removed.
    drained_at: Option<Instant>,
}

impl Leaving {
    fn new() -> Self {
        Self { since: Instant::now(), attached: Some(Attached::Member), drained_at: None }
    }
}

/// The drain progress of one marked Node on one load balancer.
pub(super) enum Progress<'a> {
    Kept,
    Pinned(&'a str),
    Leaving,
    /// It was removed, and its traffic ends at this time.
    Out(Instant),
}

#[derive(Default)]
pub struct Drain {
    /// The marked Nodes that stay because they are the last that serve the Service.
    pub kept: BTreeSet<String>,
    /// The other marked Nodes.
    leaving: BTreeMap<String, Leaving>,
}

impl Drain {
    /// Restores the decisions of an earlier process from the Nodes' `Drained` conditions.
    pub fn resume(service: &Service, nodes: &Nodes) -> Self {
        let mut drain = Self::default();
        for (name, state) in nodes.iter().filter(|(_, state)| state.mark.is_some()) {
            let keeps = state.drained.as_ref().is_some_and(|condition| {
                let mut words = condition.message.split([' ', ',', '.']);
                condition.reason == LAST_SERVING && words.any(|word| word == service.to_string())
            });
            if keeps {
                drain.kept.insert(name.clone());
            } else if state.drained.is_some() || service.ingress.is_empty() {
                drain.leaving.insert(name.clone(), Leaving::new());
            }
        }
        drain
    }

    /// Decides which marked Nodes stay, and returns whether the members need a sync.
    pub fn decide(&mut self, backends: &Backends, awaits_results: bool) -> bool {
        let is_out = |name: &str| self.is_leaving(name);
        let kept = backends.last_serving(&self.kept, is_out, awaits_results);
        let mut leaving = BTreeMap::new();
        let mut has_changed = kept != self.kept;
        for (name, state) in backends.nodes {
            if state.mark.is_some() && !kept.contains(name) {
                let known = self.leaving.remove(name);
                has_changed |= known.is_none();
                leaving.insert(name.clone(), known.unwrap_or_else(Leaving::new));
            }
        }
        has_changed |= !self.leaving.is_empty();
        self.kept = kept;
        self.leaving = leaving;
        has_changed
    }

    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty() && self.leaving.is_empty()
    }

    pub(super) fn is_leaving(&self, name: &str) -> bool {
        self.leaving.contains_key(name)
    }

    /// Resets a Node's progress, since another Service has kept it, perhaps in a shared pool.
    pub(super) fn restart(&mut self, name: &str) {
        if let Some(leaving) = self.leaving.get_mut(name) {
            *leaving = Leaving::new();
        }
    }

    /// Records the report of a sync that started at `began`. Returns when to poll again, if a Node
    /// that `is_awaited` is still a member or is still being drained by the cloud.
    pub(super) fn note(
        &mut self,
        report: &Report,
        began: Instant,
        is_awaited: impl Fn(&str) -> bool,
    ) -> Option<Duration> {
        let has_settled = match &report.state {
            Ok(state) => !matches!(state, State::Pending(_)),
            Err(error) => error.kind() == ErrorKind::Invalid,
        };
        let members = report.members.as_ref();
        let drain_time = members.map(|members| members.drain_time).unwrap_or_default();
        let is_known = members.is_some() || has_settled;
        let mut again = None;
        for (name, leaving) in &mut self.leaving {
            if is_known && leaving.since <= began {
                leaving.attached = members.and_then(|members| members.attached.get(name)).cloned();
                if matches!(leaving.attached, None | Some(Attached::Draining)) {
                    leaving.drained_at.get_or_insert(Instant::now() + drain_time);
                } else {
                    leaving.drained_at = None;
                }
            }
            // A sync that failed or is pending is retried anyway.
            let is_moving = matches!(leaving.attached, Some(Attached::Member | Attached::Draining));
            if has_settled && is_moving && is_awaited(name) {
                let wait = leaving.drained_at.map_or(POLL.1, |at| at - Instant::now());
                let wait = wait.max((drain_time / 8).clamp(POLL.0, POLL.1));
                again = Some(again.map_or(wait, |other| wait.min(other)));
            }
        }
        again
    }

    pub(super) fn progress(&self, name: &str) -> Progress<'_> {
        match self.leaving.get(name) {
            None if self.kept.contains(name) => Progress::Kept,
            Some(Leaving { attached: Some(Attached::Pinned(why)), .. }) => Progress::Pinned(why),
            Some(Leaving { attached: None, drained_at: Some(at), .. }) => Progress::Out(*at),
            _ => Progress::Leaving,
        }
    }
}
