//! Batches the changes of many Services into one write of the NSG, or of a load balancer.

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{Action, Change, Error, Result};
use tokio::time::Instant;

use super::balancer::{Diff, remove_frontend};
use super::moving_addresses::MovingAddresses;
use super::nsg::{Addition, Removal};
use super::steps::{Changes, Steps};
use super::task::Task;
use super::{Plan, public_ip};
use crate::arm::Condition;
use crate::load_balancers::call::Write;
use crate::load_balancers::placement::Placement;
use crate::resource::id::kind_of;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::network::{Nic, PublicIp};
use crate::resource::nsg::Nsg;
use crate::resource::{Id, Model, Resource};

/// How long a new Service waits for others whose public IPs are still being created.
const BATCH_WINDOW: Duration = Duration::from_secs(3);

fn note(changes: &mut Changes, task: &Task, more: impl IntoIterator<Item = Change>) {
    for change in more {
        changes.entry(task.uid().clone()).or_default().push(change);
    }
}

impl<'a> Plan<'a> {
    /// The Services whose changes may go into the next write of the resource.
    fn writers(&self, id: &Id, steps: &Steps) -> Vec<&'a Task<'a>> {
        let allowed: BTreeSet<_> =
            steps.pass.writers(id.key()).iter().map(|it| &it.service.uid).collect();
        self.active().into_iter().filter(|task| allowed.contains(task.uid())).collect()
    }

    pub(super) fn write_nsg(&mut self, steps: &mut Steps) {
        let Some((id, old)) = self.view.nsg() else { return };
        self.add_nodes_to_nsg(id, old, steps);
        let writers = self.writers(id, steps);
        let mut draft = old.clone();
        let mut changes = Changes::new();
        let mut written = BTreeSet::new();
        for &task in &writers {
            match self.add_entries(Some(task), &mut draft) {
                Ok(more) => {
                    note(&mut changes, task, more);
                    written.insert(task.uid());
                }
                Err(error) => self.fail(task, error),
            }
        }
        let mut removals = Vec::new();
        for removal in self.nsg.removals.iter().filter(|it| self.may_remove_entry(it)) {
            let is_proven = removal.evidence.is_none_or(|ip| {
                let unproven = removal
                    .tasks
                    .iter()
                    .filter(|task| steps.confirm::<PublicIp>(ip, task) != Ok(true));
                unproven.count() == 0
            });
            if is_proven && removal.tasks.iter().all(|task| written.contains(task.uid())) {
                removals.push(removal);
            }
        }
        for (task, change) in Removal::apply_all(&removals, &mut draft) {
            note(&mut changes, task, [change]);
        }
        let users: Vec<_> =
            writers.iter().copied().filter(|it| self.nsg.users.contains(it.uid())).collect();
        self.finish(id, Some(old), draft, "security group", &users, changes, steps);
    }

    /// Adds all of a Service's entries, or none.
    fn add_entries(&self, task: Option<&Task>, draft: &mut Resource<Nsg>) -> Result<Vec<Change>> {
        // A dry run ignores the entries for the pools of other Services.
        let is_elsewhere = |it: &Addition| {
            self.view.dry_run
                && self.view.config.has_several_balancers()
                && it.task.is_none()
                && !it.in_use_on.iter().any(|set| self.members.contains_key(set))
        };
        let own =
            self.nsg.additions.iter().filter(|it| it.task.map(Task::uid) == task.map(Task::uid));
        let own = own.filter(|it| !is_elsewhere(it));
        let mut changes = Vec::new();
        let mut trial = None;
        for addition in own {
            changes.extend(addition.apply(self.view, trial.get_or_insert_with(|| draft.clone()))?);
        }
        if let Some(trial) = trial {
            *draft = trial;
        }
        Ok(changes)
    }

    /// Adds new Nodes to the entries of Services that are not being synced, before the Nodes join
    /// their pools. It is a separate write, so that a rejection fails none of the synced Services.
    fn add_nodes_to_nsg(&self, id: &Id, old: &Resource<Nsg>, steps: &mut Steps) {
        // With several load balancers, any Service's sync may move Nodes to another load balancer.
        let synced = self.tasks.iter().filter(|task| {
            self.view.config.has_several_balancers()
                || self.view.placements.iter().any(|it| self.syncs_members_of(task, it))
        });
        let Some(task) = synced.min_by_key(|task| task.since) else { return };
        let mut draft = old.clone();
        let changes = self.add_entries(None, &mut draft).unwrap_or_default();
        if !changes.is_empty()
            && self.view.state.check_write(id, task.since).is_ok()
            && steps.is_writable::<Nsg>(id, &[task])
        {
            let write = Write::put(id, Some(old), draft).background();
            steps.write_at(steps.pass.now, write, [(task.uid().clone(), changes)].into());
        }
    }

    pub(super) fn write_balancer(
        &mut self,
        placement: &Placement,
        moving_addresses: &MovingAddresses,
        steps: &mut Steps,
    ) {
        let view = self.view;
        let id = &placement.id;
        let old = view.balancer(placement);
        let writers = self.writers(id, steps);
        let mut due = writers.clone();
        due.retain(|task| task.diffs.iter().any(|(it, _)| it == placement));
        // Removals go first, so that a new Service can reuse their ports.
        due.sort_by_key(|task| task.is_served_on(placement));
        let mut draft = old
            .cloned()
            .unwrap_or_else(|| view.config.new_resource::<LoadBalancer>(id).with_standard_sku());
        let mut changes = Changes::new();
        for &task in &due {
            let reserves = self.must_reserve(task, placement);
            let prepares = task.is_served_on(placement)
                && task.spec().is_some_and(|spec| self.awaits_pools(task, spec));
            if !reserves && !prepares && !self.may_update_rules(task, placement) {
                continue;
            }
            // On a conflict with another Service in this batch, skip: the next plan reports the
            // error.
            let Ok(diff) = Diff::new(view, task, placement, Some(&draft)) else { continue };
            if prepares {
                note(&mut changes, task, diff.put_pools(&mut draft));
                continue;
            }
            if moving_addresses.hold_back(task, &diff, steps) {
                continue;
            }
            if reserves {
                note(&mut changes, task, diff.reserve(view, task, &mut draft));
                continue;
            }
            note(&mut changes, task, diff.update_rules(view, &mut draft));
            for name in &diff.old_frontends {
                if draft
                    .frontends
                    .get(name)
                    .is_some_and(|it| self.may_remove_frontend(task, placement, it))
                {
                    let is_moved =
                        task.spec().is_some_and(|spec| spec.old_holders.contains(placement));
                    note(&mut changes, task, [remove_frontend(&mut draft, name, is_moved)]);
                }
            }
        }
        due.retain(|task| changes.contains_key(task.uid()));
        let unblocked = match due.first() {
            Some(task) => self.unblock(id, task, steps),
            None => Ok(true),
        };
        let outcome = match (unblocked, old, due.first()) {
            (Ok(true), Some(_), Some(task)) if draft.frontends.iter().len() == 0 => {
                self.delete_balancer(placement, task, &due, changes, steps)
            }
            (Ok(true), ..) if old.is_none_or(|old| !old.is_basic()) || !changes.is_empty() => {
                let users: Vec<_> =
                    writers.into_iter().filter(|it| it.is_served_on(placement)).collect();
                self.finish(id, old, draft, "load balancer", &users, changes, steps);
                Ok(())
            }
            (outcome, ..) => outcome.map(drop),
        };
        if let Err(error) = outcome {
            due.into_iter().for_each(|task| self.fail(task, error.clone()));
        }
    }

    /// Azure refuses to delete a load balancer while a NIC or a VMSS references its pools.
    fn delete_balancer(
        &self,
        placement: &Placement,
        task: &Task,
        writers: &[&Task],
        mut changes: Changes,
        steps: &mut Steps,
    ) -> Result<()> {
        let id = &placement.id;
        if self.has_handed_over_nodes(placement)?
            && self.empty_pools(placement, task, steps)?
            && steps.is_writable::<LoadBalancer>(id, writers)
        {
            let old = self.view.balancer(placement);
            let own = changes.entry(task.uid().clone()).or_default();
            own.insert(0, Change::new(Action::Delete, "load balancer", id.last()));
            // The ETag protects a frontend that someone has just added.
            let write = Write::delete(id, Condition::etag(old.and_then(|it| it.etag.as_deref())));
            steps.write_at(
                steps.pass.now,
                Write { touches: self.moved_ips(old, None), ..write },
                changes,
            );
        }
        Ok(())
    }

    /// Adds the resource-wide changes (tags, a failed state), and plans the write if there is one.
    /// `users` are the Services that depend on the resource.
    #[expect(clippy::too_many_arguments)]
    fn finish<P: Model>(
        &self,
        id: &Id,
        old: Option<&Resource<P>>,
        mut draft: Resource<P>,
        kind: &str,
        users: &[&Task],
        mut changes: Changes,
        steps: &mut Steps,
    ) {
        let state = self.view.state;
        if old.is_none() && changes.is_empty() {
            return;
        }
        if !users.is_empty() || !changes.is_empty() {
            draft.tags = self.view.config.tags.apply_to_shared(&draft.tags);
        }
        let mut background = false;
        if old.is_none_or(|old| old.tags != draft.tags || old.has_failed()) {
            let action = if old.is_some() { Action::Update } else { Action::Create };
            let none = Resource::default();
            let change =
                old.unwrap_or(&none).describe(Change::new(action, kind, id.last()), &draft.tags);
            // The failed write may have been the last one for a Service that has since left the
            // resource.
            let may_try = |task: &&Task| state.check_write(id, task.since).is_ok();
            let other = self.tasks.iter().min_by_key(|task| task.since).filter(may_try);
            background = changes.is_empty() && users.is_empty();
            let first = changes.keys().next().or(users.first().copied().or(other).map(Task::uid));
            let Some(uid) = first.cloned() else { return };
            changes.entry(uid).or_default().insert(0, change);
        }
        let writers: Vec<_> =
            self.tasks.iter().filter(|it| changes.contains_key(it.uid())).collect();
        if changes.is_empty() || !steps.is_writable::<P>(id, &writers) {
            return;
        }
        let write = Write::put(id, old, draft);
        let new = write.new.as_ref().and_then(crate::load_balancers::call::downcast);
        let touches = self.moved_ips(state.newest(id), new);
        let write = Write { merged: true, background, touches, ..write };
        steps.write_at(self.batch_time(&writers, steps.pass.now), write, changes);
    }

    /// The public IPs that a write detaches from a load balancer, which changes their ETags.
    fn moved_ips(
        &self,
        old: Option<&Resource<LoadBalancer>>,
        new: Option<&Resource<LoadBalancer>>,
    ) -> Vec<Id> {
        let is_gone =
            |id: &Id| !id.is_empty() && new.is_none_or(|new| new.frontend_with(id).is_none());
        old.iter()
            .flat_map(|it| it.frontends.iter())
            .map(|it| it.public_ip.id.clone())
            .filter(is_gone)
            .collect()
    }

    /// When to send the write. A single Service or an edit goes at once; a burst of new ones is
    /// batched.
    fn batch_time(&self, writers: &[&Task], now: Instant) -> Instant {
        let is_coming = |task: &Task| {
            task.is_new() && !task.public_ips.is_empty() && task.addresses.contains(&None)
        };
        let gathers = writers.iter().all(|task| task.is_new()) && self.tasks.iter().any(is_coming);
        let oldest = writers.iter().map(|task| task.since).min();
        oldest.filter(|_| gathers).map_or(now, |since| since + BATCH_WINDOW)
    }

    /// Whether the load balancer can be written. Azure rejects the write while a public IP or a NIC
    /// that it uses is `Failed`, whoever owns it. Writing that resource back unchanged repairs it.
    fn unblock(&self, id: &Id, task: &Task, steps: &mut Steps) -> Result<bool> {
        match self.view.state.blockers.get(id) {
            None => Ok(true),
            Some((it, at)) if kind_of(it).eq_ignore_ascii_case(public_ip::COLLECTION) => {
                self.repair::<PublicIp>(it, *at, task, steps)
            }
            Some((it, at)) if kind_of(it).eq_ignore_ascii_case("networkInterfaces") => {
                self.repair::<Nic>(it, *at, task, steps)
            }
            Some((it, at)) if *at >= task.since => Err(Error::unready(format!(
                "{} cannot be written until {it} is provisioned",
                id.last()
            ))),
            Some(_) => Ok(true),
        }
    }

    fn repair<P: Model>(
        &self,
        id: &Id,
        since: Instant,
        task: &Task,
        steps: &mut Steps,
    ) -> Result<bool> {
        let state = self.view.state;
        state.check_write(id, task.since).and(state.check_read(id, task.since))?;
        if !state.is_confirmed(id, since) {
            steps.get::<P>(id, task, false);
            return Ok(false);
        }
        if !steps.is_writable::<P>(id, &[task]) {
            return Ok(false);
        }
        let Some(old) = state.newest::<P>(id).filter(|it| it.has_failed()) else { return Ok(true) };
        let change = old.describe(Change::new(Action::Update, "resource", id.last()), &old.tags);
        steps.write(Write::put(id, Some(old), old.clone()), task, change);
        Ok(false)
    }
}
