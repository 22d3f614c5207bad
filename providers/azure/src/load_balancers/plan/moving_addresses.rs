//! Protects the private address of a Service that moves from one load balancer to another.
//!
//! During the move the address is free, and Azure could assign it to a new dynamic frontend.

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{Scope, Service, Uid, Want};
use cloud_kit::Pass;
use tokio::time::Instant;

use super::Plan;
use super::balancer::Diff;
use super::steps::Steps;
use super::task::Task;
use super::view::View;
use crate::load_balancers::Wanted;
use crate::load_balancers::spec::Spec;
use crate::resource::Resource;
use crate::resource::load_balancer::LoadBalancer;
use crate::resource::network::IpAllocationMethod;

/// How long a new frontend waits for the retry of a failed move, which may never succeed.
const WAIT_LIMIT: Duration = Duration::from_secs(30);
/// The total limit on that wait, however often calls fail.
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// The internal Services whose addresses are moving between two frontends, or are about to.
#[derive(Default)]
pub(super) struct MovingAddresses<'a> {
    services: BTreeSet<&'a Uid>,
    /// Whether any of them is being synced.
    is_moving: bool,
    failed_at: Option<Instant>,
}

impl<'a> MovingAddresses<'a> {
    pub(super) fn new(plan: &Plan<'a>, pass: &Pass<Wanted>) -> Self {
        let view = plan.view;
        let needs_address = |task: &&Task| {
            task.spec().is_some_and(|spec| spec.internal) && task.addresses.contains(&None)
        };
        let due: Vec<_> = plan.active().into_iter().filter(needs_address).collect();
        if !view.config.has_several_balancers() || due.is_empty() {
            return Self::default();
        }
        let held = held_addresses(view);
        let services = view.cluster.services.values().filter(|it| has_released(view, it, &held));
        let mut services: BTreeSet<_> = services.map(|service| &service.uid).collect();
        let is_letting_go = |task: &&&Task| {
            task.spec().is_some_and(|it| !it.old_holders.is_empty() && plan.may_hand_over(task, it))
        };
        services.extend(due.iter().filter(is_letting_go).map(|task| task.uid()));
        // Look at the pass: a Service that waits for a read is not among the plan's tasks.
        let mut syncing = pass.tasks().filter(|it| it.scope == Scope::Everything);
        let is_moving = syncing.any(|it| services.contains(&it.service.uid));
        Self { services, is_moving, failed_at: view.state.failed_at }
    }

    /// Whether the Service's new frontends must wait, because their addresses are dynamic.
    pub(super) fn hold_back(&self, task: &Task, diff: &Diff, steps: &mut Steps) -> bool {
        let dynamic = Some(IpAllocationMethod::Dynamic);
        if self.services.is_empty()
            || self.services.contains(task.uid())
            || diff.frontends.iter().all(|frontend| frontend.allocation != dynamic)
        {
            return false;
        }
        let stalled_at = self.failed_at.map_or(task.since, |at| at.max(task.since));
        let deadline = (stalled_at + WAIT_LIMIT).min(task.since + LONGEST_WAIT);
        if deadline > steps.pass.now {
            steps.wake_at(deadline);
        }
        self.is_moving || deadline > steps.pass.now
    }
}

/// The addresses that are on some frontend both before and after any write in flight.
fn held_addresses(view: &View) -> BTreeSet<String> {
    let addresses = |balancer: Option<&Resource<LoadBalancer>>| -> BTreeSet<String> {
        let frontends = balancer.into_iter().flat_map(|it| it.frontends.iter());
        frontends.filter_map(|frontend| view.frontend_address(frontend)).collect()
    };
    let mut held = BTreeSet::new();
    for placement in &view.placements {
        let versions = view.state.versions(&placement.id).into_iter().map(addresses);
        held.extend(versions.reduce(|a, b| &a & &b).unwrap_or_default());
    }
    held
}

/// Whether the status of an internal Service has an address that may be on no frontend.
fn has_released(view: &View, service: &Service, held: &BTreeSet<String>) -> bool {
    let status = service.ingress.iter().map(ToString::to_string);
    let loose: Vec<_> = status.filter(|address| !held.contains(address)).collect();
    let is_own = |spec: Spec| {
        let more: Vec<_> = spec.additional_ips.iter().map(ToString::to_string).collect();
        spec.internal && loose.iter().any(|address| !more.contains(address))
    };
    service.want == Want::Present
        && !loose.is_empty()
        && Spec::parse(service, view.config).0.is_ok_and(is_own)
}
