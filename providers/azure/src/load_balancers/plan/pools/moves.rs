//! Turns the pools that holders are to join and leave into steps.
//!
//! These run in the background: a holder that is slow or refused is no Service's failure.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Change, Error, Part, Result, Warning};

use super::holder::{Holder, Obstacle};
use super::{Pool, Status};
use crate::arm::is_forbidden;
use crate::load_balancers::call::{Call, Write, parse};
use crate::load_balancers::plan::steps::Steps;
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::plan::view::View;
use crate::machines::SCALE_SETS;
use crate::resource::id::{resource_id, scale_set_of};
use crate::resource::network::Nic;
use crate::resource::vm::{ScaleSet, Vm};
use crate::resource::{Id, Model, Provisioning, Resource};

/// How long Services wait for one call about a Node before they are reported without it.
const PATIENCE: Duration = Duration::from_secs(5);
const AFTER_A_FAILURE: Duration = Duration::from_secs(15);
/// No event tells that a deallocated instance has started.
const WHILE_INACTIVE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) struct Move<'a> {
    pub pool: &'a Pool<'a>,
    pub joins: bool,
}

/// By holder.
pub(super) type Moves<'a> = BTreeMap<Id, Vec<Move<'a>>>;

enum Outcome {
    /// A call is listed or under way.
    Working,
    Inactive,
    /// Nothing can be done, and waiting will not change that.
    Skipped(Option<Warning>),
}

/// The work on members that one Service asks for, on behalf of all.
pub(super) struct Mover<'a, 'b> {
    pub view: &'a View<'a>,
    pub task: &'a Task<'a>,
    pub steps: &'a mut Steps<'b>,
    pub status: Status,
    /// Inactive instances have to leave too, since the pool is about to go.
    pub empties: bool,
    /// The pools are not the Service's own, so it does not wait for them.
    pub is_guest: bool,
}

impl Mover<'_, '_> {
    /// Takes note of a background call that is listed or under way. Whether it is still waited for.
    pub(super) fn await_call(&mut self, key: &str) -> bool {
        let now = self.steps.pass.now;
        let deadline = self.steps.pass.busy_since(key).unwrap_or(now) + PATIENCE;
        if deadline > now {
            self.status.working = true;
            self.steps.wake_at(deadline);
        } else {
            self.status.overdue = true;
            self.status.again_in(PATIENCE);
        }
        deadline > now
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.status.again_in(AFTER_A_FAILURE);
        self.status.error.get_or_insert(error);
    }

    /// Reads a resource in the background.
    pub(super) fn read<P: Model>(&mut self, id: &Id) {
        match self.view.state.check_read(id, self.task.since) {
            Err(error) => self.fail(error),
            Ok(()) => {
                self.steps.get::<P>(id, self.task, true);
                self.await_call(id.key());
            }
        }
    }

    /// Whether the scale sets of a resource group have been listed. A role for a cluster of lone
    /// VMs has no right to that.
    pub(super) fn list_scale_sets(&mut self, group: &str) -> bool {
        let path = resource_id(&self.view.config.subscription, group, SCALE_SETS, "");
        let collection = Id::from(path.trim_end_matches('/'));
        match self.view.state.listings.get(&collection).filter(|(at, _)| *at >= self.task.since) {
            Some((_, Err(error))) if !is_forbidden(error) => self.fail(error.clone()),
            Some(_) => return true,
            None => {
                let call = Call::List(collection.clone(), parse::<ScaleSet>);
                self.steps.ask(&collection, call, self.task.uid(), self.steps.pass.now, true);
                self.await_call(collection.key());
            }
        }
        false
    }

    /// Scale sets go first, so that an instance that starts meanwhile inherits the change.
    pub(super) fn make(&mut self, moves: &Moves) {
        let is_set = |id: &Id| scale_set_of(id).is_some_and(|set| set.len() == id.len());
        let (sets, machines): (Vec<_>, Vec<_>) = moves.iter().partition(|(id, _)| is_set(id));
        let mut room = self.view.config.batch_size;
        for (id, moves) in sets.into_iter().chain(machines) {
            let outcome = if room == 0 {
                Ok(Outcome::Working)
            } else if is_set(id) {
                self.step::<ScaleSet>(id, moves)
            } else if scale_set_of(id).is_some() {
                self.step::<Vm>(id, moves)
            } else {
                self.step::<Nic>(id, moves)
            };
            let is_stuck = matches!(outcome, Ok(Outcome::Inactive | Outcome::Skipped(_)));
            self.status.incomplete |= !is_stuck && !is_set(id) && moves.iter().any(|it| it.joins);
            match outcome {
                Ok(Outcome::Working) if room > 0 => room -= usize::from(self.await_call(id.key())),
                Ok(Outcome::Working) => {}
                Ok(Outcome::Inactive) => self.status.again_in(WHILE_INACTIVE),
                Ok(Outcome::Skipped(warning)) => self.status.warnings.extend(warning),
                Err(error) => self.fail(error),
            }
        }
    }

    fn step<P: Model>(&mut self, id: &Id, moves: &[Move]) -> Result<Outcome>
    where
        Resource<P>: Holder,
    {
        let (state, since) = (self.view.state, self.task.since);
        state.check_write(id, since).and(state.check_read(id, since))?;
        if !state.is_confirmed(id, since) {
            self.steps.get::<P>(id, self.task, true);
            return Ok(Outcome::Working);
        }
        let old = state.any::<P>(id).filter(|it| it.provisioning() != Provisioning::Deleting);
        let Some(old) = old else { return Ok(Outcome::Skipped(None)) };
        if !old.is_active() && !self.empties {
            return Ok(Outcome::Inactive);
        }
        let mut new = old.clone();
        let mut change = Change::new(Action::Update, Resource::<P>::KIND, old.name.clone());
        let mut outcome = Outcome::Skipped(None);
        let mut moved = false;
        for &Move { pool, joins } in moves {
            if old.is_in(&pool.id) == joins {
                // The load balancer says otherwise, and was read later.
                self.steps.get::<P>(id, self.task, true);
                return Ok(Outcome::Working);
            }
            if !joins {
                new.leave(&pool.id);
            } else if let Err(obstacle) = new.join(self.view.config, pool) {
                if let Obstacle::OtherBalancer(other) = obstacle {
                    let message =
                        format!("{} stays out: it is behind the load balancer {other}", old.name);
                    outcome = Outcome::Skipped(Some(Warning::new("NodeNotInPool", message)));
                }
                continue;
            }
            moved = true;
            let name = format!("{}/{}", pool.placement.id.last(), pool.id.last());
            change = change.field(if joins { "joins" } else { "leaves" }, "", name);
            // Traffic depends on no scale set's model, and on no machine that leaves.
            let is_model = scale_set_of(id).is_some_and(|set| set.len() == id.len());
            change.part = change.part.or((joins && !is_model).then_some(Part::Members));
        }
        if !moved {
            return Ok(outcome);
        }
        if old.needs_mending() && moves.iter().all(|it| it.joins) {
            new = old.clone();
            change = old.describe(
                Change::new(Action::Update, Resource::<P>::KIND, old.name.clone()),
                &old.tags,
            );
        }
        let body = Some(Arc::new(new.request()) as _);
        let touches = moves.iter().map(|it| it.pool.placement.id.clone()).collect();
        let write = Write { body, touches, ..Write::put(id, Some(old), new) };
        self.steps.write(write.background(), self.task, change);
        Ok(Outcome::Working)
    }
}
