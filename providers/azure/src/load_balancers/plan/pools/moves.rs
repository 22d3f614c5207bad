//! Turns backend pool changes into writes of NICs, scale sets and VMSS instances.
//!
//! These run in the background: a slow or rejected write does not fail a Service.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Change, Error, Part, Result, Warning};

use super::member_resource::{JoinError, MemberResource};
use super::{Pool, Status};
use crate::arm::is_forbidden;
use crate::load_balancers::call::{Call, Write, parse_item};
use crate::load_balancers::plan::steps::Steps;
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::plan::view::View;
use crate::machines::SCALE_SETS;
use crate::resource::id::{resource_id, scale_set_of};
use crate::resource::network::Nic;
use crate::resource::vm::{ScaleSet, Vm};
use crate::resource::{Id, Model, Provisioning, Resource};

/// How long Services wait for one call about a Node before they are reported without it.
const WAIT_LIMIT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(15);
/// The poll interval for a stopped instance, since no event says that it has started.
const INACTIVE_POLL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) struct PoolChange<'a> {
    pub pool: &'a Pool<'a>,
    pub joins: bool,
}

/// By the ID of the NIC, VMSS or instance.
pub(super) type PoolChanges<'a> = BTreeMap<Id, Vec<PoolChange<'a>>>;

enum Outcome {
    /// A call is planned or in flight.
    Working,
    Inactive,
    /// Nothing can be done, and waiting will not change that.
    Skipped(Option<Warning>),
}

/// Plans the member updates of a set of pools under one Service, on behalf of all that use it.
pub(super) struct MemberSync<'a, 'b> {
    pub view: &'a View<'a>,
    pub task: &'a Task<'a>,
    pub steps: &'a mut Steps<'b>,
    pub status: Status,
    /// Whether the pool is about to be deleted, so that stopped instances must be removed too.
    pub empties: bool,
    /// Whether the pools are not the Service's own, so that it does not wait for them.
    pub is_neighbour: bool,
}

impl MemberSync<'_, '_> {
    /// Records a background call that is planned or in flight. Returns whether to keep waiting.
    pub(super) fn await_call(&mut self, key: &str) -> bool {
        let now = self.steps.pass.now;
        let deadline = self.steps.pass.busy_since(key).unwrap_or(now) + WAIT_LIMIT;
        if deadline > now {
            self.status.working = true;
            self.steps.wake_at(deadline);
        } else {
            self.status.overdue = true;
            self.status.again_in(WAIT_LIMIT);
        }
        deadline > now
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.status.again_in(RETRY_DELAY);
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

    /// Lists the scale sets of a resource group, and returns whether that is done. A 403 counts as
    /// done: the role of a cluster of standalone VMs does not allow this.
    pub(super) fn list_scale_sets(&mut self, group: &str) -> bool {
        let path = resource_id(&self.view.config.subscription, group, SCALE_SETS, "");
        let collection = Id::from(path.trim_end_matches('/'));
        match self.view.state.listings.get(&collection).filter(|(at, _)| *at >= self.task.since) {
            Some((_, Err(error))) if !is_forbidden(error) => self.fail(error.clone()),
            Some(_) => return true,
            None => {
                let call = Call::List(collection.clone(), parse_item::<ScaleSet>);
                self.steps.ask(&collection, call, self.task.uid(), self.steps.pass.now, true);
                self.await_call(collection.key());
            }
        }
        false
    }

    /// Plans the writes. Scale sets go first, so that a new instance inherits the change.
    pub(super) fn make(&mut self, moves: &PoolChanges) {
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
                Ok(Outcome::Inactive) => self.status.again_in(INACTIVE_POLL),
                Ok(Outcome::Skipped(warning)) => self.status.warnings.extend(warning),
                Err(error) => self.fail(error),
            }
        }
    }

    fn step<P: Model>(&mut self, id: &Id, moves: &[PoolChange]) -> Result<Outcome>
    where
        Resource<P>: MemberResource,
    {
        let state = self.view.state;
        let since = self.task.since;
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
        for &PoolChange { pool, joins } in moves {
            if old.is_in(&pool.id) == joins {
                // The load balancer was read later and disagrees, so read this resource again.
                self.steps.get::<P>(id, self.task, true);
                return Ok(Outcome::Working);
            }
            if !joins {
                new.leave(&pool.id);
            } else if let Err(obstacle) = new.join(self.view.config, pool) {
                if let JoinError::OtherBalancer(other) = obstacle {
                    let message = format!(
                        "{} cannot be added to the backend pool: it is behind the load \
                             balancer {other}",
                        old.name
                    );
                    outcome = Outcome::Skipped(Some(Warning::new("NodeNotInPool", message)));
                }
                continue;
            }
            moved = true;
            let name = format!("{}/{}", pool.placement.id.last(), pool.id.last());
            change = change.field(if joins { "joins" } else { "leaves" }, "", name);
            // Traffic does not depend on a VMSS model, or on a VM that is being removed.
            let is_model = scale_set_of(id).is_some_and(|set| set.len() == id.len());
            change.part = change.part.or((joins && !is_model).then_some(Part::Members));
        }
        if !moved {
            return Ok(outcome);
        }
        if old.needs_repair() && moves.iter().all(|it| it.joins) {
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
