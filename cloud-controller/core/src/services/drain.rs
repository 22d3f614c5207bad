//! How far the marked Nodes have left one Service's load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Attached, ErrorKind, Report, Service, State};
use tokio::time::Instant;

use super::backends::{Backends, Nodes};

/// The reason of `Drained` for a Node that a Service cannot do without.
pub(super) const LAST_SERVING: &str = "LastServingNode";
/// The least and the most time between two looks at a Node that the cloud is draining.
const POLL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(15));

struct Leaving {
    /// Only a sync that began after this knew that the Node is to leave.
    since: Instant,
    attached: Option<Attached>,
    /// When traffic ends at the earliest, once the Node has been taken out.
    quiet_at: Option<Instant>,
}

impl Leaving {
    fn new() -> Self {
        Self { since: Instant::now(), attached: Some(Attached::Member), quiet_at: None }
    }
}

/// Where one marked Node stands with one load balancer.
pub(super) enum Progress<'a> {
    Kept,
    Pinned(&'a str),
    Leaving,
    /// It is out, and its last traffic ends at this time.
    Out(Instant),
}

#[derive(Default)]
pub struct Drain {
    /// The marked Nodes that the load balancer cannot do without.
    pub kept: BTreeSet<String>,
    /// The other marked Nodes.
    leaving: BTreeMap<String, Leaving>,
}

impl Drain {
    /// Takes up what the Nodes' conditions say of earlier decisions.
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

    /// Decides which marked Nodes stay, and says whether the members have to follow.
    pub fn decide(&mut self, backends: &Backends, awaits_results: bool) -> bool {
        let is_out = |name: &str| self.has_let_go(name);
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

    pub(super) fn has_let_go(&self, name: &str) -> bool {
        self.leaving.contains_key(name)
    }

    /// Forgets how far a Node had come. Another Service has kept it, perhaps in a shared pool.
    pub(super) fn restart(&mut self, name: &str) {
        if let Some(leaving) = self.leaving.get_mut(name) {
            *leaving = Leaving::new();
        }
    }

    /// Takes in the report of a sync that `began` then. Says when to look again, if the cloud is
    /// still draining a Node or has yet to take one out that `is_awaited`.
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
                    leaving.quiet_at.get_or_insert(Instant::now() + drain_time);
                } else {
                    leaving.quiet_at = None;
                }
            }
            // A sync that failed or is pending comes back by itself.
            let is_moving = matches!(leaving.attached, Some(Attached::Member | Attached::Draining));
            if has_settled && is_moving && is_awaited(name) {
                let wait = leaving.quiet_at.map_or(POLL.1, |at| at - Instant::now());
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
            Some(Leaving { attached: None, quiet_at: Some(at), .. }) => Progress::Out(*at),
            _ => Progress::Leaving,
        }
    }
}
