//! Services on the cluster's shared load balancers, as a [`Reconciler`].
//!
//! [`plan`] is pure: from the Services and the [`State`] it gives the calls that are safe now.
//! [`observe`] and [`apply`] make them, and decide nothing.

pub(crate) mod annotations;
mod apply;
mod call;
mod health;
mod observe;
pub(crate) mod placement;
pub(crate) mod plan;
mod spec;
mod state;

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, NodeFilter, Report, Result, Scope, Service, Warning};
use cloud_kit::{Next, Overlay, Pass, Reconciler, Recovery, Task};
use tokio::time::Instant;

use self::call::{Call, Doc, Reply};
pub(crate) use self::health::RuleHealth;
use self::observe::Caches;
use self::spec::Spec;
use self::state::State;
use crate::Cloud;
use crate::arm::{blocker, is_about_content, is_stale};
use crate::resource::{Id, Name};

pub(crate) struct Balancers {
    cloud: Arc<Cloud>,
    read_lag: Duration,
    /// Own writes of the resources that are listed. A read by ID does not lag.
    overlay: Overlay<Id, Doc>,
    caches: Caches,
}

/// A Service, parsed.
pub(crate) struct Wanted {
    /// What the names of its resources start with.
    prefix: Name,
    spec: Result<Spec>,
    warnings: Vec<Warning>,
}

impl Balancers {
    pub(crate) fn new(cloud: Arc<Cloud>, read_lag: Duration) -> Self {
        Self { cloud, read_lag, overlay: Overlay::new(read_lag), caches: Caches::default() }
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
        Wanted { prefix: service.uid.cloud_name().into(), spec, warnings }
    }

    fn next(&self, pass: &Pass<Wanted>, state: &State) -> Next<Call> {
        plan::next(&self.cloud.config, pass, state)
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
        // The state keeps the errors of reads and of background writes, and the plan weighs them.
        let Call::Write(write) = call else { return Recovery::Replan };
        if write.background || is_stale(error) || (write.merged && blocker(error).is_some()) {
            Recovery::Replan
        } else if write.merged && is_about_content(error) {
            Recovery::Bisect
        } else {
            Recovery::Fail
        }
    }

    /// The plan reports on each Service whose resources have been read.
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
        Some(plan::NODE_LABELS.map(String::from).into())
    }

    fn node_filter(&self, _: &Service) -> NodeFilter<'_> {
        Box::new(|node| plan::is_eligible(&self.cloud.config, node))
    }
}
