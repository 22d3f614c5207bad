//! What follows from the provider's report on one Service: events, logs, metrics and retries.

use cloud_api::{ErrorKind, Metrics, Report, State, Uid, Want};

use super::entry::Outcome;
use super::{Controller, Job};
use crate::metrics;

impl Controller<'_> {
    /// Says that a full sync starts. It settles the members too, unless it fails.
    pub(super) fn announce(&mut self, uid: &Uid) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        entry.owes_members |= self.members.contains(uid);
        self.members.remove(uid);
        let (events, subject) = (&self.context.events, entry.view.subject());
        if entry.view.service.want == Want::Absent {
            return events.normal(subject, "DeletingLoadBalancer", "Deleting load balancer");
        }
        events.normal(subject.clone(), "EnsuringLoadBalancer", "Ensuring load balancer");
        if !self.context.nodes.any(|view| view.node.backend) {
            events.warning(subject, "UnAvailableLoadBalancer", "No Node can be a backend");
        }
    }

    pub(super) fn reported(&mut self, job: Job, uid: &Uid, report: Report) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        entry.syncing = false;
        if job != Job::Check {
            for change in &report.changes {
                tracing::info!("Service {}: {change}", entry.view.service);
            }
        }
        let members_due = report.members_due.filter(|_| job != Job::Check);
        match job {
            Job::Full => self.synced(uid, report),
            Job::Members => self.followed_nodes(uid, &report),
            Job::Check => self.checked(uid, &report),
        }
        if let Some(delay) = members_due {
            self.members.add_after(uid.clone(), delay);
        }
        self.refresh(uid);
    }

    fn synced(&mut self, uid: &Uid, report: Report) {
        self.full.done(uid);
        self.unsynced.as_mut().map(|unsynced| unsynced.remove(uid));
        let Some(entry) = self.entries.get_mut(uid) else { return };
        let (events, view) = (&self.context.events, entry.view.clone());
        let (name, present) =
            (format!("Service {}", view.service), view.service.want == Want::Present);
        for warning in report.warnings {
            events.warning(view.subject(), warning.reason, warning.message);
        }
        if report.state.is_ok() {
            self.full.succeeded(uid);
        }
        let mut members_are_settled = true;
        entry.drifted = false;
        entry.outcome = match report.state {
            Ok(State::Ready(ingress)) if present => {
                events.normal(view.subject(), "EnsuredLoadBalancer", "Ensured load balancer");
                entry.ingress = Some(ingress);
                Outcome::Ready
            }
            // An edit that is queued may have made the Service want one again in between.
            Ok(State::Gone) if !present && !self.full.contains(uid) => {
                events.normal(view.subject(), "DeletedLoadBalancer", "Deleted load balancer");
                Outcome::Gone
            }
            Ok(State::Elsewhere) if !self.full.contains(uid) => {
                entry.ingress = None;
                Outcome::Elsewhere
            }
            Ok(State::Pending(delay)) => {
                self.full.add_after(uid.clone(), delay);
                Outcome::Pending
            }
            // The Service changed its mind during the sync.
            Ok(_) => {
                self.full.add_after(uid.clone(), super::FULL.first_retry);
                Outcome::Unknown
            }
            Err(error) => {
                if present && error.kind() == ErrorKind::Invalid {
                    self.full.give_up(uid.clone(), name, &error);
                } else {
                    self.full.retry(uid.clone(), name, &error);
                    members_are_settled = false;
                }
                let reason =
                    if present { "SyncLoadBalancerFailed" } else { "DeleteLoadBalancerFailed" };
                events.warning(view.subject(), reason, &error);
                Outcome::Failed(error)
            }
        };
        if std::mem::take(&mut entry.owes_members) && !members_are_settled {
            self.members.add(uid.clone());
        }
    }

    fn followed_nodes(&mut self, uid: &Uid, report: &Report) {
        let (Some(entry), Some(timing)) = (self.entries.get(uid), self.members.done(uid)) else {
            return;
        };
        let (events, metrics, view) = (&self.context.events, &self.context.metrics, &entry.view);
        metrics.count(&metrics::MEMBER_SYNCS, &[]);
        metrics.record(&metrics::MEMBER_LATENCY, &[], timing.due.elapsed().as_secs_f64());
        metrics.record(&metrics::MEMBER_TIME, &[], timing.started.elapsed().as_secs_f64());
        match &report.state {
            Ok(State::Pending(delay)) => self.members.add_after(uid.clone(), *delay),
            Err(error) if error.kind() != ErrorKind::Invalid => {
                metrics.count(&metrics::MEMBER_ERRORS, &[]);
                events.warning(view.subject(), "UpdateLoadBalancerFailed", error);
                let subject = format_args!("the members of Service {}", view.service);
                self.members.retry(uid.clone(), subject, error);
            }
            // The full sync has told the user why the Service is invalid.
            _ => {
                self.members.succeeded(uid);
                if !report.changes.is_empty() {
                    events.normal(view.subject(), "UpdatedLoadBalancer", "Updated the members");
                }
            }
        }
    }

    fn checked(&mut self, uid: &Uid, report: &Report) {
        // What the dry run found may be an edit in the cluster that is about to be applied.
        let overtaken = self.is_queued(uid);
        let Some(entry) = self.entries.get_mut(uid).filter(|_| !overtaken) else { return };
        if let Err(error) = &report.state {
            return tracing::debug!(
                "Service {} was not checked for drift: {error}",
                entry.view.service
            );
        }
        entry.drifted = !report.changes.is_empty();
        if entry.drifted
            && self.context.drifted("service", Some(entry.view.subject()), &report.changes)
        {
            self.full.add(uid.clone());
        }
    }
}
