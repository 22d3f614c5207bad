//! Handles the provider's report on one Service: events, logs, metrics, retries and confirmation
//! syncs.

use std::collections::BTreeMap;

use cloud_api::{Error, ErrorKind, Metrics, Report, Service, State, Uid, Want, Warning};
use tokio::time::Instant;

use super::entry::Outcome;
use super::{ClusterApi, Controller, EventType, Job};
use crate::metrics;
use crate::text::abridge;

/// More warnings than this with one reason become one event.
const MAX_EVENTS_PER_REASON: usize = 3;

impl<A: ClusterApi> Controller<'_, A> {
    fn normal(&self, service: &Service, reason: &'static str, message: &str) {
        self.api.event(service, EventType::Normal, reason, message.to_owned());
    }

    pub(super) fn warning(&self, service: &Service, reason: &'static str, message: impl ToString) {
        self.api.event(service, EventType::Warning, reason, abridge(message.to_string()));
    }

    fn warnings(&self, service: &Service, warnings: Vec<Warning>) {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for warning in warnings {
            by_reason.entry(warning.reason).or_default().push(warning.message);
        }
        for (reason, messages) in by_reason {
            match &messages[..] {
                [first, rest @ ..] if messages.len() > MAX_EVENTS_PER_REASON => {
                    self.warning(service, reason, format!("{first} (and {} more)", rest.len()));
                }
                few => few.iter().for_each(|message| self.warning(service, reason, message)),
            }
        }
    }

    /// Sends the events for the start of a full sync. It replaces a queued members sync, which is
    /// queued again if the full sync fails.
    pub(super) fn begin_full_sync(&mut self, due: &[Uid]) {
        let has_backend = self.nodes.values().any(|state| state.node.backend);
        for uid in due {
            let Some(entry) = self.entries.get_mut(uid) else { continue };
            entry.needs_members_sync |= self.members.contains(uid);
            self.members.remove(uid);
            let service = entry.view.service.clone();
            if service.want == Want::Absent {
                self.normal(&service, "DeletingLoadBalancer", "Deleting load balancer");
                continue;
            }
            self.normal(&service, "EnsuringLoadBalancer", "Ensuring load balancer");
            if !has_backend {
                self.warning(&service, "UnAvailableLoadBalancer", "No Node can be a backend");
            }
        }
    }

    pub(super) fn reported(&mut self, job: Job, uid: &Uid, mut report: Report) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let began = entry.syncing_since.take().unwrap_or_else(Instant::now);
        let service = entry.view.service.clone();
        let _span = entry.span().entered();
        if job == Job::Check {
            self.checked(&service, &report);
            return self.refresh(uid);
        }
        if !report.changes.is_empty() {
            entry.changed_at = Some(Instant::now());
        }
        report.changes.iter().for_each(|change| tracing::info!("{}", abridge(change)));
        // A confirmation sync that changes nothing gets no events and no further confirmation.
        let is_notable = matches!(job, Job::Full | Job::Members)
            || !report.changes.is_empty()
            || (job == Job::ConfirmFull && !matches!(report.state, Ok(State::Ready(_))));
        self.observe(job, uid, &report, began, is_notable);
        if is_notable {
            self.warnings(&service, std::mem::take(&mut report.warnings));
        }
        let members_due = report.members_due;
        if matches!(job, Job::Full | Job::ConfirmFull) {
            self.synced(&service, report, began, is_notable);
        } else {
            self.members_synced(&service, &report, is_notable);
        }
        if let Some(delay) = members_due {
            self.members.add_after(uid.clone(), delay);
        }
        if self.entries.get(uid).is_some_and(|entry| !entry.has_load_balancer()) {
            self.decide_drains_if_any();
        }
        self.update_drained_conditions();
        self.refresh(uid);
    }

    /// Records what a sync saw of the load balancer, for the conditions.
    fn observe(&mut self, job: Job, uid: &Uid, report: &Report, began: Instant, is_notable: bool) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let is_full = matches!(job, Job::Full | Job::ConfirmFull);
        if is_full {
            entry.applied = entry.attempted;
            entry.unmet = report.warnings.iter().find(|warning| warning.is_unmet).cloned();
            entry.health.is_missing &= report.state.is_err();
        }
        if let Some(members) = &report.members {
            entry.no_members.clone_from(&members.missing);
        }
        match &report.state {
            Err(error) if error.kind() != ErrorKind::Invalid => {
                entry.members_error = Some(error.clone());
            }
            _ => entry.members_error = None,
        }
        if (is_full && is_notable) || !report.changes.is_empty() {
            entry.health.read_soon();
        }
        let is_awaited = |name: &str| {
            self.marked.get(name).is_some_and(|marked| !marked.is_kept && !marked.is_drained())
        };
        if let Some(delay) = entry.drain.note(report, began, is_awaited) {
            self.members.add_after(uid.clone(), delay);
        }
    }

    fn synced(&mut self, service: &Service, report: Report, began: Instant, is_notable: bool) {
        let uid = &service.uid;
        self.full.done(uid);
        self.unsynced.as_mut().map(|unsynced| unsynced.remove(uid));
        if report.state.is_ok() {
            self.full.succeeded(uid);
        }
        if is_notable {
            self.confirm_full.remove(uid);
        }
        let present = service.want == Want::Present;
        // A queued edit may have made the Service want a load balancer again.
        let is_current = !self.full.contains(uid);
        let mut ingress = None;
        let outcome = match report.state {
            Ok(State::Ready(addresses)) if present => {
                if is_notable {
                    self.normal(service, "EnsuredLoadBalancer", "Ensured load balancer");
                    self.confirm_members.remove(uid);
                    self.confirm_full.restart(uid.clone());
                }
                ingress = Some(addresses);
                Outcome::Ready
            }
            Ok(State::Gone) if !present && is_current => self.gone(service, began),
            Ok(State::Elsewhere) if is_current => Outcome::Elsewhere,
            Ok(State::Pending(delay)) => {
                self.full.add_after(uid.clone(), delay);
                Outcome::Pending
            }
            // The Service was edited during the sync.
            Ok(_) => {
                self.full.add_after(uid.clone(), super::FULL.first_retry);
                Outcome::Unknown
            }
            Err(error) => self.failed(service, error),
        };
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let is_retried = matches!(outcome, Outcome::Failed(_)) && self.full.contains(uid);
        if std::mem::take(&mut entry.needs_members_sync) && is_retried {
            self.members.add(uid.clone());
        }
        if ingress.is_some() || outcome == Outcome::Elsewhere {
            entry.ingress = ingress;
        }
        entry.drift = None;
        entry.outcome = outcome;
    }

    /// Handles `State::Gone`. Reads may not yet show what an earlier process created.
    fn gone(&mut self, service: &Service, began: Instant) -> Outcome {
        let is_inherited = self.entries.get(&service.uid).is_some_and(|entry| entry.is_inherited);
        let trusted_from = self.started + self.read_lag;
        if is_inherited && began < trusted_from {
            let delay = (trusted_from - Instant::now()).min(self.read_lag / 5);
            self.full.add_after(service.uid.clone(), delay);
            return Outcome::GoneUnconfirmed;
        }
        self.normal(service, "DeletedLoadBalancer", "Deleted load balancer");
        Outcome::Gone
    }

    fn failed(&mut self, service: &Service, error: Error) -> Outcome {
        let uid = service.uid.clone();
        let name = format!("Service {service}");
        let present = service.want == Want::Present;
        if present && error.kind() == ErrorKind::Invalid {
            // The provider still updates the members of an invalid Service.
            self.confirm_members.restart(uid.clone());
            self.full.give_up(uid, name, &error);
        } else {
            self.full.retry(uid, name, &error);
        }
        let reason = if present { "SyncLoadBalancerFailed" } else { "DeleteLoadBalancerFailed" };
        self.warning(service, reason, &error);
        Outcome::Failed(error)
    }

    fn members_synced(&mut self, service: &Service, report: &Report, is_notable: bool) {
        let uid = &service.uid;
        let metrics = &self.options.metrics;
        if let Some(timing) = self.members.done(uid) {
            metrics.count(&metrics::MEMBER_SYNCS, &[]);
            metrics.record(&metrics::MEMBER_LATENCY, &[], timing.due.elapsed().as_secs_f64());
            metrics.record(&metrics::MEMBER_TIME, &[], timing.started.elapsed().as_secs_f64());
        }
        match &report.state {
            Ok(State::Pending(delay)) => self.members.add_after(uid.clone(), *delay),
            Err(error) if error.kind() != ErrorKind::Invalid => {
                metrics.count(&metrics::MEMBER_ERRORS, &[]);
                self.warning(service, "UpdateLoadBalancerFailed", error);
                let subject = format_args!("the members of Service {service}");
                self.members.retry(uid.clone(), subject, error);
            }
            // The full sync has told the user why the Service is invalid.
            _ => {
                self.members.succeeded(uid);
                if !report.changes.is_empty() {
                    self.normal(service, "UpdatedLoadBalancer", "Updated the members");
                }
                if is_notable {
                    self.confirm_members.restart(uid.clone());
                }
            }
        }
    }

    fn checked(&mut self, service: &Service, report: &Report) {
        // The difference may come from a queued edit rather than from drift.
        if self.is_queued(&service.uid) {
            return;
        }
        if let Err(error) = &report.state {
            return tracing::debug!("not checked for drift: {error}");
        }
        let drifted = !report.changes.is_empty();
        if let Some(entry) = self.entries.get_mut(&service.uid) {
            let changes: Vec<_> = report.changes.iter().map(ToString::to_string).collect();
            entry.drift = drifted.then(|| changes.join(", "));
            if !drifted {
                entry.health.is_missing = false;
                entry.no_members = report.members.as_ref().and_then(|it| it.missing.clone());
            }
        }
        if drifted {
            let resync = self.options.resync;
            let message =
                resync.report(&self.options.metrics, "service", &service.name, &report.changes);
            self.warning(service, "DriftDetected", message);
            if resync.repairs {
                self.full.add(service.uid.clone());
            }
        }
    }
}
