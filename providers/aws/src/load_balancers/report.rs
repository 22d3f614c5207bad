//! What a Service is told when no step is left for it.

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{Error, Ingress, Mode, Report, Result, Scope, State, Want, Warning};
use cloud_kit::{Pass, Task};
use tokio::time::Instant;

use super::order::Setback;
use super::progress::{Progress, Wanted};
use super::reconciler::Balancers;
use super::spec::Kind;
use super::steps::Plan;

/// How often to look whether new targets are in service.
const HEALTH_POLL: Duration = Duration::from_secs(10);
/// The least and the most time between two tries while AWS catches up.
const WAIT_POLL: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));

impl Balancers {
    pub(super) fn conclude(
        &self,
        task: &Task<Wanted>,
        pass: &Pass<Wanted>,
        state: &Progress,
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
        let skipped = state.setbacks.values().filter(|(kind, _)| *kind == Setback::Skip);
        report
            .warnings
            .extend(skipped.map(|(_, why)| Warning::unmet("SettingRefused", why.to_string())));
        if state.read.as_ref().is_some_and(|read| read.tags_denied) {
            report.warnings.extend(self.observer.warn_of_tags());
        }
        report
    }

    /// `Pending`, for a time that grows with the wait, until `patience` is used up.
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
        state: &Progress,
        plan: &Plan,
    ) -> Result<State> {
        let (service, name) = (&task.service, task.service.uid.cloud_name());
        let setbacks = || state.setbacks.values();
        if let Some((_, error)) = setbacks().find(|(kind, _)| *kind == Setback::Full) {
            return Err(error.clone());
        }
        for (kind, error) in setbacks() {
            match kind {
                Setback::Wait(_) if task.scope == Scope::Members => return Err(error.clone()),
                Setback::Wait(patience) => return self.wait(name, *patience, error),
                _ => {}
            }
        }
        if mode == Mode::Apply && task.scope == Scope::Everything {
            self.waiting.lock().remove(&name);
        }
        let (Some(read), Some(seen)) = (&state.read, state.outcomes.first()) else {
            return Err(Error::transient("the load balancer was not read"));
        };
        let unseen = self.awaits_evidence(service, mode, read, seen);
        let spec = match (task.scope, service.want, &plan.refusal) {
            (Scope::Members, ..) => return Ok(State::Ready(service.ingress.clone())),
            _ if unseen => return Ok(State::Pending(WAIT_POLL.1.min(self.account.read_lag))),
            (_, Want::Absent, _) if !self.may_have_more(read, seen) => return Ok(State::Gone),
            (_, Want::Absent, _) => {
                return Ok(State::Pending(WAIT_POLL.1.min(self.account.read_lag)));
            }
            (_, _, Some(refusal)) => return Err(refusal.clone()),
            _ => task.wanted.spec.as_ref().map_err(Error::clone)?,
        };
        let failure = seen.network.as_ref().and_then(|lb| lb.failure.as_ref());
        if let Some(why) = failure.filter(|_| spec.kind == Kind::Network) {
            return Err(Error::unready(format!("AWS could not set the load balancer up: {why}")));
        }
        if plan.holds_listener {
            return Ok(State::Pending(HEALTH_POLL));
        }
        if mode == Mode::Apply && plan.writes.is_empty() {
            self.observer.note_tags(&name, &spec.user_tags);
        }
        let hostname = seen.hostname(spec.kind).filter(|hostname| !hostname.is_empty());
        Ok(State::Ready(hostname.cloned().into_iter().map(Ingress::Hostname).collect()))
    }
}
