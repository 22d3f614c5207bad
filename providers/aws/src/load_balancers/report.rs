//! Builds a Service's report when it has no step left.

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{Error, Ingress, Mode, Report, Result, Scope, State, Want, Warning};
use cloud_kit::{Pass, Task};
use tokio::time::Instant;

use super::order::Rejection;
use super::progress::{SyncState, Wanted};
use super::reconciler::Balancers;
use super::spec::Kind;
use super::steps::Plan;

/// The poll interval while new targets are not healthy yet.
const HEALTH_POLL: Duration = Duration::from_secs(10);
/// The minimum and maximum retry interval while AWS is catching up.
const WAIT_POLL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

impl Balancers {
    pub(super) fn build_report(
        &self,
        task: &Task<Wanted>,
        pass: &Pass<Wanted>,
        state: &SyncState,
    ) -> Report {
        if let Some(state) = self.without_work(task) {
            return Report::new(Ok(state));
        }
        let mut plan = self.plan(task, pass.cluster, pass.mode, state);
        plan.recheck_members(plan.holds_member.then_some(HEALTH_POLL));
        let mut report = Report::new(self.state(task, pass.mode, state, &plan));
        report.members_due = plan.members_due;
        report.members = self.standing(task, pass, state);
        let planned: BTreeSet<_> = state.warnings.iter().chain(&plan.warnings).collect();
        report.warnings = task.wanted.warnings.iter().chain(planned).cloned().collect();
        let skipped = state.rejections.values().filter(|(kind, _)| *kind == Rejection::Skip);
        report
            .warnings
            .extend(skipped.map(|(_, why)| Warning::unmet("SettingRefused", why.to_string())));
        if state.read.as_ref().is_some_and(|read| read.tags_denied) {
            report.warnings.extend(self.observer.warn_of_tags());
        }
        report
    }

    /// `Pending`, with a delay that grows with the wait. Fails once `patience` has passed.
    fn wait(&self, name: String, patience: Duration, error: &Error) -> Result<State> {
        let waited = self.waiting.lock().entry(name).or_insert_with(Instant::now).elapsed();
        if waited > patience {
            return Err(error.clone());
        }
        Ok(State::Pending(waited.clamp(WAIT_POLL.0, WAIT_POLL.1)))
    }

    fn state(
        &self,
        task: &Task<Wanted>,
        mode: Mode,
        state: &SyncState,
        plan: &Plan,
    ) -> Result<State> {
        let service = &task.service;
        let name = task.service.uid.cloud_name();
        let rejections = || state.rejections.values();
        if let Some((_, error)) = rejections().find(|(kind, _)| *kind == Rejection::Full) {
            return Err(error.clone());
        }
        for (kind, error) in rejections() {
            match kind {
                Rejection::Wait(_) if task.scope == Scope::Members => return Err(error.clone()),
                Rejection::Wait(patience) => return self.wait(name, *patience, error),
                _ => {}
            }
        }
        if mode == Mode::Apply && task.scope == Scope::Everything {
            self.waiting.lock().remove(&name);
        }
        let (Some(read), Some(observed)) = (&state.read, state.outcomes.first()) else {
            return Err(Error::transient("the load balancer was not read"));
        };
        let unseen = self.awaits_consistent_read(service, mode, read, observed);
        let spec = match (task.scope, service.want, &plan.refusal) {
            (Scope::Members, ..) => return Ok(State::Ready(service.ingress.clone())),
            _ if unseen => return Ok(State::Pending(WAIT_POLL.1.min(self.account.read_lag))),
            (_, Want::Absent, _) if !self.may_have_more(read, observed) => return Ok(State::Gone),
            (_, Want::Absent, _) => {
                return Ok(State::Pending(WAIT_POLL.1.min(self.account.read_lag)));
            }
            (_, _, Some(refusal)) => return Err(refusal.clone()),
            _ => task.wanted.spec.as_ref().map_err(Error::clone)?,
        };
        let failure = observed.network.as_ref().and_then(|lb| lb.failure.as_ref());
        if let Some(why) = failure.filter(|_| spec.kind == Kind::Network) {
            return Err(Error::unready(format!("AWS could not set the load balancer up: {why}")));
        }
        if plan.holds_listener {
            return Ok(State::Pending(HEALTH_POLL));
        }
        if mode == Mode::Apply && plan.writes.is_empty() {
            self.observer.note_tags(&name, &spec.user_tags);
        }
        let hostname = observed.hostname(spec.kind).filter(|hostname| !hostname.is_empty());
        // The API server accepts only lower case, and a custom name may have capitals.
        let ingress = hostname.map(|it| Ingress::Hostname(it.to_lowercase()));
        Ok(State::Ready(ingress.into_iter().collect()))
    }
}
