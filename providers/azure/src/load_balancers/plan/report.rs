//! Decides whether a Service is up to date, and builds its report.

use std::time::Duration;

use cloud_api::{Ingress, Members, Report, Result, State, Warning};
use cloud_kit::Next;

use super::pools::Status;
use super::steps::Steps;
use super::task::{Goal, Task};
use super::{Plan, private_link, public_ip};
use crate::load_balancers::call::Call;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::network::PublicIp;
use crate::resource::nsg::Nsg;

/// When to sync again if nothing can be done now.
const RETRY: Duration = Duration::from_secs(5);

impl Plan<'_> {
    /// Whether the Service's own resources need no write. Pool members are checked separately.
    pub(super) fn is_up_to_date(&self, task: &Task) -> bool {
        task.diffs.is_empty()
            && !self.nsg.lacks_entries(task)
            && self.nsg.stale_entries(task).next().is_none()
            && public_ip::unwanted(self.view, task).is_empty()
            && (task.spec().is_none() || self.is_serving(task))
    }

    /// A new address is reported only once no running operation can undo it.
    fn is_done(&self, task: &Task) -> bool {
        let state = self.view.state;
        let is_in_doubt = task.spec().is_some_and(|spec| {
            let nsg = self.view.nsg().filter(|_| self.nsg.users.contains(task.uid()));
            let is_busy =
                state.is_busy(&spec.placement.id) || nsg.is_some_and(|(id, _)| state.is_busy(id));
            nsg.is_some_and(|(_, nsg)| nsg.has_failed())
                || (is_busy && ingress(task) != task.service.ingress)
        });
        self.is_up_to_date(task) && !is_in_doubt
    }

    pub(super) fn report(&self, steps: &mut Steps, next: &mut Next<Call>) {
        for task in self.tasks {
            let pools_to_sync = self.pools_to_sync(task);
            let members: Vec<_> =
                pools_to_sync.iter().filter_map(|it| self.members.get(it)).collect();
            let has_stopped = task.has_failed || self.errors.contains_key(task.uid());
            let is_done = self.is_done(task);
            if !is_done && !has_stopped {
                self.watch(task, steps);
            }
            let report = self.report_on(task, is_done, &members);
            // Do not wait for a member whose update has failed.
            let is_stuck = report.state.is_err() && task.error.is_none();
            let is_working = self.awaits_machines || members.iter().any(|it| it.working);
            if is_working || (!is_done && !has_stopped && !is_stuck) {
                next.waiting.insert(task.uid().clone());
            }
            next.reports.insert(task.uid().clone(), report);
        }
    }

    /// Polls other clients' operations on the resources that the Service needs.
    fn watch(&self, task: &Task, steps: &mut Steps) {
        let footprint = self.view.footprint(task.prefix());
        for placement in &self.view.placements {
            let holds_its_ips =
                !placement.internal && !public_ip::unwanted(self.view, task).is_empty();
            if footprint.is_on(placement) || task.is_served_on(placement) || holds_its_ips {
                steps.watch::<LoadBalancer>(&placement.id, task);
            }
        }
        if let Some((id, _)) = self.view.nsg() {
            steps.watch::<Nsg>(id, task);
        }
        for id in &task.public_ips {
            steps.watch::<PublicIp>(id, task);
        }
    }

    fn report_on(&self, task: &Task, is_done: bool, members: &[&Status]) -> Report {
        let mut report = task.report(self.state_of(task, is_done, members));
        report.warnings.extend(public_ip::warnings(self.view, task));
        report.warnings.extend(private_link::warning(self.view, task));
        for status in members {
            report.warnings.extend(status.warnings.iter().cloned());
            let failure = status.error.as_ref().filter(|_| report.state.is_ok());
            let message = failure.map(|error| {
                format!("the backend pool could not be updated to match the Nodes: {error}")
            });
            report.warnings.extend(message.map(|message| Warning::new("NodeNotInPool", message)));
        }
        let revisit = self.revisits.get(task.uid()).copied();
        report.members_due = members.iter().filter_map(|status| status.due).chain(revisit).min();
        report.members = member_report(task, members);
        report
    }

    fn state_of(&self, task: &Task, is_done: bool, members: &[&Status]) -> Result<State> {
        if let Some(error) = self.errors.get(task.uid()).or(task.error.as_ref()) {
            return Err(error.clone());
        }
        // One Node's error fails a Service only if it has no other backend, or is waiting to move.
        let elsewhere =
            task.diffs.iter().any(|(it, _)| !task.is_served_on(it)) && self.is_serving(task);
        let needs =
            |status: &&&Status| !status.reaches_a_backend || (elsewhere && status.incomplete);
        if let Some(error) = members.iter().filter(needs).find_map(|status| status.error.clone()) {
            return Err(error);
        }
        let is_filling = members.iter().filter(needs).any(|status| status.overdue);
        Ok(match task.goal {
            _ if !is_done || members.iter().any(|status| status.working) => State::Pending(RETRY),
            Goal::Serve(_) if is_filling && task.is_new() => State::Pending(RETRY),
            Goal::Serve(_) => State::Ready(ingress(task)),
            Goal::MembersOnly => State::Ready(task.service.ingress.clone()),
            Goal::Delete => State::Gone,
            Goal::Recreate => State::Pending(RETRY),
        })
    }
}

/// Merges the member states of all pools: a moving Service is on two load balancers for a while.
fn member_report(task: &Task, statuses: &[&Status]) -> Option<Members> {
    let (first, others) = statuses.split_first().filter(|_| !task.leaves())?;
    let mut members = first.members.clone();
    for status in others {
        members.attached.extend(status.members.attached.clone());
        members.missing.take_if(|_| status.members.missing.is_none());
    }
    Some(members)
}

/// The addresses for the Service's status. If they are unchanged, their order is kept.
fn ingress(task: &Task) -> Vec<Ingress> {
    let own = task.addresses.iter().flatten().filter_map(|address| address.parse().ok());
    let more = task.spec().into_iter().flat_map(|spec| spec.additional_ips.iter().copied());
    let all: Vec<_> = own.chain(more).map(Ingress::Ip).collect();
    let status = &task.service.ingress;
    let same = status.len() == all.len() && all.iter().all(|entry| status.contains(entry));
    if same { status.clone() } else { all }
}
