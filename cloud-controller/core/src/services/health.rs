//! Asks the cloud for the results of its health checks: often while they are unsettled, and rarely
//! once they are healthy.

use std::time::Duration;

use cloud_api::{EndpointState, ErrorKind, HealthCheck, Result, Uid};
use futures::FutureExt;
use tokio::time::Instant;

use super::backends::Results;
use super::entry::{Outcome, reason};
use super::{ClusterApi, Condition, Controller, Job};

/// The least and the most time between two reads while something is wrong.
const UNSETTLED: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// The most time between two reads while a Pod waits for its readiness gate.
const GATED: Duration = Duration::from_secs(10);
/// The most time between two reads otherwise. A shorter resync period takes its place.
const SETTLED: Duration = Duration::from_secs(300);
/// For how long changes of the Nodes are gathered before every Service's health is judged again.
const GATHER: Duration = Duration::from_millis(250);

/// A value of the `state` label of the metric of backends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Level {
    Healthy,
    Degraded,
    Down,
    #[default]
    Unknown,
}

impl Level {
    pub const ALL: [Self; 4] = [Self::Healthy, Self::Degraded, Self::Down, Self::Unknown];

    pub fn label(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Degraded => "degraded",
            Self::Down => "down",
            Self::Unknown => "unknown",
        }
    }
}

/// What is known of one Service's health checks.
#[derive(Default)]
pub(super) struct Monitor {
    /// Those of the last read that had any.
    pub results: Option<Results>,
    /// The condition, if the last read had no results.
    problem: Option<(Level, Condition)>,
    /// `None` until the first read.
    pub condition: Option<Condition>,
    pub level: Level,
    /// Whether the last read showed no load balancer.
    pub is_missing: bool,
    /// Since when the results have been expected to change.
    unsettled_since: Option<Instant>,
    began: Option<Instant>,
    pub is_reading: bool,
    pub due: Option<Instant>,
}

impl Monitor {
    pub fn is_unread(&self) -> bool {
        self.condition.is_none()
    }

    fn is_denied(&self) -> bool {
        self.problem.as_ref().is_some_and(|(_, condition)| condition.reason == "PermissionDenied")
    }

    /// Reads soon, because something has happened that may change the results.
    pub fn disturb(&mut self) {
        let now = Instant::now();
        if !self.is_denied() {
            self.unsettled_since = Some(now);
            self.read_by(self.began.map_or(now, |began| began + UNSETTLED.0));
        }
    }

    fn read_by(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// The wait grows with the time for which the results have been unsettled.
    fn read_while_unsettled(&mut self) {
        let waited = self.unsettled_since.get_or_insert_with(Instant::now).elapsed();
        self.read_by(Instant::now() + (waited / 3).clamp(UNSETTLED.0, UNSETTLED.1));
    }
}

impl<A: ClusterApi> Controller<'_, A> {
    pub(super) fn next_health_read(&self) -> Option<Instant> {
        let entries = self.entries.values().filter(|entry| entry.may_read_health());
        entries.filter_map(|entry| entry.health.due).min().filter(|_| self.checks.is_some())
    }

    /// Starts the reads that are due. Those that are nearly due go too, and share its calls.
    pub(super) fn read_health(&mut self) {
        let Some(checks) = self.checks else { return };
        let (now, cluster) = (Instant::now(), self.snapshot.live().now());
        for (uid, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.may_read_health()) {
            let monitor = &mut entry.health;
            let early = monitor.began.map(|began| began.elapsed() / 10).unwrap_or_default();
            if monitor.due.take_if(|due| *due <= now + early).is_none() {
                continue;
            }
            monitor.began = Some(now);
            monitor.is_reading = true;
            let (uid, service, cluster) = (uid.clone(), entry.service(), cluster.clone());
            let (api, view) = (self.api, entry.view.clone());
            let read = async move {
                let read = checks.health_checks(&service, &cluster).await;
                if let (Ok(Some(results)), false) = (&read, service.paused || view.hold.is_some()) {
                    api.set_gates(&view, results).await;
                }
                (uid, read)
            };
            self.health_reads.push(tracing::Instrument::instrument(read, entry.span()).boxed());
        }
    }

    pub(super) fn health_was_read(&mut self, uid: &Uid, read: Result<Option<Vec<HealthCheck>>>) {
        let is_confirmed = !self.confirm_full.contains(uid) && !self.is_queued(uid);
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let _span = entry.span().entered();
        let is_confirmed = is_confirmed && entry.syncing_since.is_none();
        let monitor = &mut entry.health;
        monitor.is_reading = false;
        let was = monitor.level;
        let unknown =
            |reason, message: &str| (Level::Unknown, Condition::new(None, reason, message));
        let mut is_final = false;
        monitor.is_missing = is_confirmed && matches!(read, Ok(None));
        monitor.problem = match read {
            Ok(Some(checks)) if checks.is_empty() => {
                is_final = is_confirmed;
                monitor.results = None;
                Some(unknown("NoHealthCheck", "The load balancer has no health check"))
            }
            Ok(Some(checks)) => {
                monitor.results = Some(Results::of(&checks));
                None
            }
            Ok(None) if is_confirmed => {
                monitor.results = None;
                let message = "The cloud shows no load balancer for the Service";
                Some((Level::Down, Condition::new(Some(false), "NotFound", message)))
            }
            // The read may be older than the load balancer.
            Ok(None) if monitor.results.is_some() => None,
            Ok(None) => Some(unknown("Pending", "The cloud does not show the load balancer yet")),
            Err(error) => {
                tracing::debug!("the health checks were not read: {error}");
                is_final = error.kind() == ErrorKind::Denied;
                // Results that cannot be renewed would keep a marked Node for ever.
                monitor.results.take_if(|_| is_final);
                Some(unknown(reason(&error), &format!("The health checks cannot be read: {error}")))
            }
        };
        if monitor.problem.is_some() && !is_final {
            monitor.read_while_unsettled();
        }
        let resync = self.options.resync.period;
        let settled = if resync.is_zero() { SETTLED } else { SETTLED.min(resync) };
        monitor.read_by(Instant::now() + settled.max(UNSETTLED.0));
        self.judge_health(uid, true);
        // The cause of an outage may be somebody's edit in the cloud.
        let has_failed = self.entries.get(uid).is_some_and(|entry| {
            let has_pods = entry.endpoints.as_ref().is_none_or(|endpoints| endpoints.any);
            has_pods
                && entry.health.level == Level::Down
                && entry.outcome == Outcome::Ready
                && entry.is_served()
        });
        if has_failed && was != Level::Down && is_confirmed && !resync.is_zero() {
            self.start(Job::Check, vec![uid.clone()]);
        }
        self.decide_drains_if_any();
    }

    /// Judges every Service's health again shortly, since the Nodes have changed.
    pub(super) fn doubt_health(&mut self) {
        self.health_judged_at.get_or_insert_with(|| Instant::now() + GATHER);
    }

    pub(super) fn judge_all_health(&mut self) {
        self.health_judged_at = None;
        for uid in self.entries.keys().cloned().collect::<Vec<_>>() {
            self.judge_health(&uid, false);
        }
    }

    /// Sets the condition from the last results and from what Kubernetes knows now.
    pub(super) fn judge_health(&mut self, uid: &Uid, was_read: bool) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        if let Some((level, condition)) = entry.health.problem.clone() {
            entry.health.level = level;
            entry.health.condition = Some(condition);
        } else if let Some(mut results) = entry.health.results.take() {
            let mut backends = entry.backends(&self.nodes, self.balancers);
            // A result must not outlive the Pod or the membership that it was about.
            results.retain(|name| {
                let node = self.nodes.get(name);
                node.is_some_and(|node| backends.should_pass(node)) && !entry.drain.has_let_go(name)
            });
            results.retain_endpoints(|address| backends.pods().any(|it| it.address == address));
            backends.results = Some(&results);
            let tally = backends.tally(&entry.drain.kept);
            let condition = tally.condition();
            // The watches tell when there is an endpoint or a Node again.
            let is_idle = tally.lacks_endpoints || tally.total() == 0;
            let has_gated_pod = backends.pods().any(|it| it.state == EndpointState::Gated);
            let is_settled = is_idle || (condition.is_true() && !tally.has_doubt);
            let level = match (condition.is_true(), tally.serves()) {
                (true, _) => Level::Healthy,
                (false, true) => Level::Degraded,
                (false, false) => Level::Down,
            };
            drop((tally, backends));
            let monitor = &mut entry.health;
            let has_changed = monitor.condition.as_ref() != Some(&condition);
            if is_settled {
                monitor.unsettled_since = None;
            } else if was_read {
                monitor.read_while_unsettled();
            } else if has_changed || monitor.unsettled_since.is_none() {
                monitor.disturb();
            }
            if has_gated_pod {
                monitor.read_by(Instant::now() + GATED);
            }
            monitor.results = Some(results);
            monitor.level = level;
            monitor.condition = Some(condition);
        }
        self.refresh(uid);
    }
}
