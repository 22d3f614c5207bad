//! Polls the cloud's health check results: often while they are expected to change, and rarely once
//! they are healthy.

use std::time::Duration;

use cloud_api::{EndpointState, ErrorKind, HealthCheck, Result, Uid};
use futures::FutureExt;
use tokio::time::Instant;

use super::backends::Results;
use super::entry::{Outcome, reason};
use super::{ClusterApi, Condition, Controller, Job};

/// The minimum and maximum poll interval while something is wrong.
const UNHEALTHY_POLL: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// The maximum poll interval while a Pod waits for its readiness gate.
const READINESS_GATE_POLL: Duration = Duration::from_secs(10);
/// The poll interval otherwise, unless the resync period is shorter.
const HEALTHY_POLL: Duration = Duration::from_secs(300);
/// How long Node changes are debounced before every Service's health is evaluated again.
const NODE_DEBOUNCE: Duration = Duration::from_millis(250);

/// A value of the `state` label of the backends metric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum HealthLevel {
    Healthy,
    Degraded,
    Down,
    #[default]
    Unknown,
}

impl HealthLevel {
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
pub(super) struct HealthMonitor {
    /// The latest results that were read.
    pub results: Option<Results>,
    /// The condition, if the last read had no results.
    problem: Option<(HealthLevel, Condition)>,
    /// `None` until the first read.
    pub condition: Option<Condition>,
    pub level: HealthLevel,
    /// Whether the last read showed no load balancer.
    pub is_missing: bool,
    /// Since when the results have been expected to change.
    unsettled_since: Option<Instant>,
    began: Option<Instant>,
    pub is_reading: bool,
    pub due: Option<Instant>,
}

impl HealthMonitor {
    pub fn is_unread(&self) -> bool {
        self.condition.is_none()
    }

    fn is_denied(&self) -> bool {
        self.problem.as_ref().is_some_and(|(_, condition)| condition.reason == "PermissionDenied")
    }

    /// Schedules an early read, because something happened that may change the results.
    pub fn read_soon(&mut self) {
        let now = Instant::now();
        if !self.is_denied() {
            self.unsettled_since = Some(now);
            self.read_by(self.began.map_or(now, |began| began + UNHEALTHY_POLL.0));
        }
    }

    fn read_by(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }

    /// Schedules the next read. The interval grows the longer the results stay unhealthy.
    fn read_while_unsettled(&mut self) {
        let waited = self.unsettled_since.get_or_insert_with(Instant::now).elapsed();
        self.read_by(Instant::now() + (waited / 3).clamp(UNHEALTHY_POLL.0, UNHEALTHY_POLL.1));
    }
}

impl<A: ClusterApi> Controller<'_, A> {
    pub(super) fn next_health_read(&self) -> Option<Instant> {
        let entries = self.entries.values().filter(|entry| entry.may_read_health());
        entries.filter_map(|entry| entry.health.due).min().filter(|_| self.checks.is_some())
    }

    /// Starts the reads that are due, and those that are nearly due so that they share cloud calls.
    pub(super) fn read_health(&mut self) {
        let Some(checks) = self.checks else { return };
        let now = Instant::now();
        let cluster = self.snapshot.live().now();
        for (uid, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.may_read_health()) {
            let monitor = &mut entry.health;
            let early = monitor.began.map(|began| began.elapsed() / 10).unwrap_or_default();
            if monitor.due.take_if(|due| *due <= now + early).is_none() {
                continue;
            }
            monitor.began = Some(now);
            monitor.is_reading = true;
            let uid = uid.clone();
            let service = entry.service();
            let cluster = cluster.clone();
            let api = self.api;
            let view = entry.view.clone();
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
            |reason, message: &str| (HealthLevel::Unknown, Condition::new(None, reason, message));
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
                Some((HealthLevel::Down, Condition::new(Some(false), "NotFound", message)))
            }
            // The read may be stale, from before the load balancer was created.
            Ok(None) if monitor.results.is_some() => None,
            Ok(None) => Some(unknown("Pending", "The cloud does not show the load balancer yet")),
            Err(error) => {
                tracing::debug!("the health checks were not read: {error}");
                is_final = error.kind() == ErrorKind::Denied;
                // Results that can never be refreshed would keep a marked Node for ever.
                monitor.results.take_if(|_| is_final);
                Some(unknown(reason(&error), &format!("The health checks cannot be read: {error}")))
            }
        };
        if monitor.problem.is_some() && !is_final {
            monitor.read_while_unsettled();
        }
        let resync = self.options.resync.period;
        let settled = if resync.is_zero() { HEALTHY_POLL } else { HEALTHY_POLL.min(resync) };
        monitor.read_by(Instant::now() + settled.max(UNHEALTHY_POLL.0));
        self.evaluate_health(uid, true);
        // An outage may be caused by drift, so check for it now.
        let has_failed = self.entries.get(uid).is_some_and(|entry| {
            let has_pods = entry.endpoints.as_ref().is_none_or(|endpoints| endpoints.any);
            has_pods
                && entry.health.level == HealthLevel::Down
                && entry.outcome == Outcome::Ready
                && entry.is_served()
        });
        if has_failed && was != HealthLevel::Down && is_confirmed && !resync.is_zero() {
            self.start(Job::Check, vec![uid.clone()]);
        }
        self.decide_drains_if_any();
    }

    /// Schedules a new evaluation of every Service's health, since the Nodes have changed.
    pub(super) fn schedule_health_evaluation(&mut self) {
        self.health_evaluation_at.get_or_insert_with(|| Instant::now() + NODE_DEBOUNCE);
    }

    pub(super) fn evaluate_all_health(&mut self) {
        self.health_evaluation_at = None;
        for uid in self.entries.keys().cloned().collect::<Vec<_>>() {
            self.evaluate_health(&uid, false);
        }
    }

    /// Sets the condition from the last results and from what Kubernetes knows now.
    pub(super) fn evaluate_health(&mut self, uid: &Uid, was_read: bool) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        if let Some((level, condition)) = entry.health.problem.clone() {
            entry.health.level = level;
            entry.health.condition = Some(condition);
        } else if let Some(mut results) = entry.health.results.take() {
            let mut backends = entry.backends(&self.nodes, self.balancers);
            // Drop the results of Pods and Nodes that are no longer targets.
            results.retain(|name| {
                let node = self.nodes.get(name);
                node.is_some_and(|node| backends.should_pass(node)) && !entry.drain.is_leaving(name)
            });
            results.retain_endpoints(|address| backends.pods().any(|it| it.address == address));
            backends.results = Some(&results);
            let tally = backends.tally(&entry.drain.kept);
            let condition = tally.condition();
            // No need to poll: the watches report when there is an endpoint or a Node again.
            let is_idle = tally.lacks_endpoints || tally.total() == 0;
            let has_gated_pod = backends.pods().any(|it| it.state == EndpointState::Gated);
            let is_settled = is_idle || (condition.is_true() && !tally.has_stale_result);
            let level = match (condition.is_true(), tally.serves()) {
                (true, _) => HealthLevel::Healthy,
                (false, true) => HealthLevel::Degraded,
                (false, false) => HealthLevel::Down,
            };
            drop((tally, backends));
            let monitor = &mut entry.health;
            let has_changed = monitor.condition.as_ref() != Some(&condition);
            if is_settled {
                monitor.unsettled_since = None;
            } else if was_read {
                monitor.read_while_unsettled();
            } else if has_changed || monitor.unsettled_since.is_none() {
                monitor.read_soon();
            }
            if has_gated_pod {
                monitor.read_by(Instant::now() + READINESS_GATE_POLL);
            }
            monitor.results = Some(results);
            monitor.level = level;
            monitor.condition = Some(condition);
        }
        self.refresh(uid);
    }
}
