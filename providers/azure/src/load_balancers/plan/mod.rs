//! The planner: from the Services and the observed state, returns the calls that are safe now.
//!
//! It keeps no state. Each module diffs one kind of resource against the desired state, and
//! [`order`] decides which of those differences may be written yet.
//!
//! Terms used in these modules:
//!
//! - A *task* is a Service that is being synced.
//! - A *stack* is the part of a Service for one IP family.
//! - A *prefix* is the Service's cloud name, with which the names of its resources start.
//! - The *versions* of a resource are its states before and after a write in flight.
//! - An *NSG entry* is one destination of one NSG rule.
//! - A *config entry* is one item of `multipleStandardLoadBalancerConfigurations`.

mod balancer;
mod footprint;
mod frontend;
mod moving;
mod moving_addresses;
pub(crate) mod names;
pub(crate) mod nsg;
mod order;
mod placing;
mod pools;
mod private_link;
mod probe;
pub(crate) mod public_ip;
mod reads;
mod report;
mod rule;
mod session_affinity;
mod shared_writes;
mod steps;
mod task;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Error, Uid};
use cloud_kit::{Next, Pass};

use self::moving_addresses::MovingAddresses;
use self::placing::Placer;
use self::pools::Pools;
pub(super) use self::pools::{NODE_LABELS, is_eligible};
use self::steps::Steps;
use self::task::Task;
use self::view::View;
use super::Wanted;
use super::assignment_cache::Assignments;
use super::call::Call;
use super::placement::PoolSet;
use super::state::State;
use crate::config::Config;

/// How the cloud differs from the desired state of the Services being synced.
struct Plan<'a> {
    view: &'a View<'a>,
    tasks: &'a [Task<'a>],
    pools: &'a Pools<'a>,
    nsg: nsg::Diff<'a>,
    /// The Services for which nothing may be written until their public IPs have been read by ID.
    unconfirmed: BTreeSet<&'a Uid>,
    /// The state of the members of each set of backend pools.
    members: BTreeMap<PoolSet, pools::Status>,
    /// When each Service must be synced again for backend pools that are not its own.
    revisits: BTreeMap<&'a Uid, Duration>,
    /// Whether all Services wait for the VM sets of the Nodes to be read.
    awaits_machines: bool,
    /// The Services that have failed.
    errors: BTreeMap<&'a Uid, Error>,
}

pub(super) fn next(
    config: &Config,
    pass: &Pass<Wanted>,
    state: &State,
) -> (Next<Call>, Option<Assignments>) {
    let view = View::new(config, pass, state);
    let mut steps = Steps::new(pass, state);
    let mut next = Next::default();
    let mut tasks = Vec::new();
    let mut placer = Placer::default();
    for due in pass.tasks() {
        let mut task = Task::new(due, pass);
        match reads::prerequisites(&view, &task, &mut steps) {
            Ok(true) => {
                task.examine(&view, &mut placer);
                tasks.push(task);
            }
            Ok(false) => {}
            Err(error) => drop(next.reports.insert(task.uid().clone(), task.report(Err(error)))),
        }
    }

    let pools = Pools::new(&view, &tasks);
    let mut plan = Plan {
        view: &view,
        tasks: &tasks,
        pools: &pools,
        nsg: nsg::Diff::new(&view, &pools, &tasks),
        unconfirmed: BTreeSet::new(),
        members: BTreeMap::new(),
        revisits: BTreeMap::new(),
        awaits_machines: false,
        errors: BTreeMap::new(),
    };
    plan.confirm_public_ips(&mut steps);
    plan.check_destinations();
    plan.sync_members(&mut steps);
    plan.write_nsg(&mut steps);
    plan.write_private_links(&mut steps);
    let moving_addresses = MovingAddresses::new(&plan, pass);
    for placement in &view.placements {
        plan.write_balancer(placement, &moving_addresses, &mut steps);
    }
    plan.write_public_ips(&mut steps);
    plan.report(&mut steps, &mut next);
    steps.finish(&mut next);
    (next, pools.assignments(&tasks))
}

impl<'a> Plan<'a> {
    /// The Services for which anything may be written.
    fn active(&self) -> Vec<&'a Task<'a>> {
        let is_active = |uid| !self.unconfirmed.contains(uid) && !self.errors.contains_key(uid);
        self.tasks.iter().filter(|task| is_active(task.uid())).collect()
    }

    fn fail(&mut self, task: &'a Task<'a>, error: Error) {
        self.errors.entry(task.uid()).or_insert(error);
    }
}
