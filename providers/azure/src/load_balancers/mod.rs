//! Services on the cluster's shared load balancers, as a [`Reconciler`].
//!
//! [`plan`] is pure: from the Services and the [`State`] it returns the calls that are safe now.
//! [`observe`] and [`apply`] make those calls, and decide nothing.

pub(crate) mod annotations;
mod apply;
mod assignment_cache;
mod call;
mod health;
mod observe;
pub(crate) mod placement;
pub(crate) mod plan;
mod spec;
mod state;

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, Membership, NodeFilter, Report, Result, Scope, Service, Warning};
use cloud_kit::{Next, Overlay, Pass, Reconciler, Recovery, Task};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::assignment_cache::AssignmentCache;
use self::call::{Call, Doc, Reply};
pub(crate) use self::health::RuleHealth;
use self::observe::Caches;
use self::spec::{Spec, has_local_pools};
use self::state::State;
use crate::Cloud;
use crate::arm::{blocker, is_content_error, is_stale};
use crate::resource::{Id, Name};

pub(crate) struct Balancers {
    cloud: Arc<Cloud>,
    read_lag: Duration,
    /// Our writes to resources that are listed, since lists may be stale. A GET by ID never is.
    overlay: Overlay<Id, Doc>,
    caches: Caches,
    assignment_cache: Mutex<AssignmentCache>,
}

/// A Service, parsed.
pub(crate) struct Wanted {
    /// The prefix of its resources' names.
    prefix: Name,
    /// The names that its own backend pools would have.
    local_pools: [Name; 2],
    spec: Result<Spec>,
    warnings: Vec<Warning>,
}

impl Balancers {
    pub(crate) fn new(cloud: Arc<Cloud>, read_lag: Duration) -> Self {
        Self {
            cloud,
            read_lag,
            overlay: Overlay::new(read_lag),
            caches: Caches::default(),
            assignment_cache: Mutex::default(),
        }
    }
}

impl Reconciler for Balancers {
    const SHARED: bool = true;
    type Wanted = Wanted;
    type State = State;
    type Call = Call;
    type Reply = Reply;

    fn wanted(&self, service: &Service, _: Scope) -> Wanted {
        let (spec, warnings) = Spec::parse(service, &self.cloud.config);
        let local_pools = plan::names::local_pools(service);
        Wanted { prefix: service.uid.cloud_name().into(), local_pools, spec, warnings }
    }

    fn next(&self, pass: &Pass<Wanted>, state: &State) -> Next<Call> {
        let (next, assignments) = plan::next(&self.cloud.config, pass, state);
        if let Some(assignments) = assignments {
            self.assignment_cache.lock().note(assignments, pass.mode, pass.cluster);
        }
        next
    }

    async fn send(&self, call: &Call) -> Result<Reply> {
        match call {
            Call::Get(id, parse) => self.get(id, *parse).await.map(Reply::Resource),
            Call::List(collection, parse) => {
                self.list(collection, *parse).await.map(Reply::Listing)
            }
            Call::Zones => self.zones().await.map(Reply::Zones),
            Call::Locate(nodes) => Ok(Reply::Located(self.locate(nodes).await)),
            Call::Write(write) => self.apply(write).await.map(|()| Reply::Written),
        }
    }

    fn simulate(&self, _: &State, _: &Call) -> Result<Reply> {
        Ok(Reply::Simulated)
    }

    fn begin(&self, state: &mut State, call: &Call) {
        if let Call::Write(write) = call {
            state.begin(write);
        }
    }

    fn fold(&self, state: &mut State, call: &Call, began: Instant, result: Result<Reply>) {
        state.fold(call, began, result, self.read_lag);
    }

    fn recovery(&self, call: &Call, error: &Error) -> Recovery {
        // The state records the errors of reads and background writes, and the plan handles them.
        let Call::Write(write) = call else { return Recovery::Replan };
        if write.background || is_stale(error) || (write.merged && blocker(error).is_some()) {
            Recovery::Replan
        } else if write.merged && is_content_error(error) {
            Recovery::Bisect
        } else {
            Recovery::Fail
        }
    }

    /// Only reached if the Service's resources were not read: otherwise the plan has the report.
    fn report(&self, task: &Task<Wanted>, _: &Pass<Wanted>, _: &State) -> Report {
        Report::new(Err(Error::transient(format!(
            "the resources of {} were not read",
            task.service
        ))))
    }

    fn read_lag(&self) -> Duration {
        self.read_lag
    }

    fn node_labels(&self, _: &Service) -> Option<Vec<String>> {
        let selectors = self.cloud.config.balancers.iter().flat_map(|it| &it.node_selector);
        let keys = plan::NODE_LABELS.into_iter().chain(selectors.flat_map(|it| it.keys()));
        Some(keys.map(String::from).collect())
    }

    fn node_filter(&self, service: &Service) -> NodeFilter<'_> {
        let config = &self.cloud.config;
        // The pools of a `Local` Service accept Nodes that belong to any load balancer.
        let takes_any = has_local_pools(service, config);
        let belongs = self.assignment_cache.lock().filter(&service.uid);
        Box::new(move |node| plan::is_eligible(config, node) && (takes_any || belongs(&node.name)))
    }

    fn membership(&self, service: &Service) -> Membership {
        if has_local_pools(service, &self.cloud.config) {
            Membership::EndpointNodes
        } else {
            Membership::Nodes
        }
    }

    fn needs_namespace_labels(&self) -> bool {
        self.cloud.config.balancers.iter().any(|entry| entry.namespace_selector.is_some())
    }
}
