//! What a provider implements to be run by the [`Driver`](super::Driver).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{
    Change, Error, Membership, NodeFilter, OtherController, Report, Result, Scope, Service, Uid,
};
use tokio::time::Instant;

use super::{Pass, Task};

/// A cloud's load balancers, as a pure planning function and the calls that it asks for.
///
/// The driver asks [`next`](Self::next) for the steps that are safe now, sends them, applies each
/// reply to the state, and asks again. Reads are steps too, and the state starts empty, so crash
/// recovery uses the same code as every other sync. Only [`send`](Self::send) does I/O.
pub trait Reconciler: Send + Sync + 'static {
    /// Whether Services share resources. If so, all that are due share one state, and one write
    /// can serve many. If not, each has a state of its own.
    const SHARED: bool;

    /// A Service's spec in the cloud's terms, or why it is invalid.
    type Wanted: Send + Sync;
    /// What has been read from the cloud. It is kept while any Service or call is in progress, so
    /// compare the time of a read with [`Task::since`].
    type State: Default + Send;
    /// A read or a write, with all that is needed to send it.
    type Call: Send + Sync;
    /// What the cloud answered.
    type Reply: Send;

    /// Parses a Service, once for each sync.
    fn wanted(&self, service: &Service, scope: Scope) -> Self::Wanted;

    /// The steps that are safe now. It must keep no state of its own. It should list a needed step
    /// even if the resource is busy, so that the step's Services are not reported too early.
    fn next(&self, pass: &Pass<Self::Wanted>, state: &Self::State) -> Next<Self::Call>;

    /// Makes the call, and waits until the cloud has finished it.
    fn send(&self, call: &Self::Call) -> impl Future<Output = Result<Self::Reply>> + Send;

    /// The reply that a write would get. A dry run uses this in place of `send`.
    ///
    /// # Errors
    ///
    /// If the cloud is certain to reject the write.
    fn simulate(&self, state: &Self::State, call: &Self::Call) -> Result<Self::Reply>;

    /// Records in the state that the call is in flight.
    fn begin(&self, _state: &mut Self::State, _call: &Self::Call) {}

    /// Applies the result of a call to the state. `began` is when the call started.
    fn fold(
        &self,
        state: &mut Self::State,
        call: &Self::Call,
        began: Instant,
        result: Result<Self::Reply>,
    );

    /// How to handle a failed call.
    fn recovery(&self, _call: &Self::Call, _error: &Error) -> Recovery {
        Recovery::Fail
    }

    /// The report on a Service for which no step is left. The driver adds the changes that were
    /// made, and replaces the state if a step has failed.
    fn report(
        &self,
        task: &Task<Self::Wanted>,
        pass: &Pass<Self::Wanted>,
        state: &Self::State,
    ) -> Report;

    /// See [`cloud_api::LoadBalancers::read_lag`].
    fn read_lag(&self) -> Duration {
        Duration::ZERO
    }

    /// See [`cloud_api::LoadBalancers::needs_namespace_labels`].
    fn needs_namespace_labels(&self) -> bool {
        false
    }

    /// See [`cloud_api::LoadBalancers::node_labels`].
    fn node_labels(&self, _service: &Service) -> Option<Vec<String>> {
        None
    }

    /// See [`cloud_api::LoadBalancers::node_filter`].
    fn node_filter(&self, _service: &Service) -> NodeFilter<'_> {
        Box::new(|_| true)
    }

    /// See [`cloud_api::LoadBalancers::membership`].
    fn membership(&self, _service: &Service) -> Membership {
        Membership::Nodes
    }

    /// See [`cloud_api::LoadBalancers::other_controller`].
    fn other_controller(&self) -> Option<OtherController> {
        None
    }
}

/// What the driver does after a failed call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recovery {
    /// The step's Services get the error, and no further step on that resource. Their steps on
    /// other resources go on.
    Fail,
    /// The cloud rejected the content. The write is retried with fewer Services at a time, and a
    /// Service fails if it is rejected on its own. If `next` needs a read first, that read must
    /// name the same resource.
    Bisect,
    /// No Service fails: `fold` has recorded the error, such as a stale ETag, and `next` handles
    /// it.
    Replan,
}

/// One call, on one resource, for some Services.
#[derive(Debug)]
pub struct Step<C> {
    pub(super) resource: String,
    pub(super) call: C,
    pub(super) writes: bool,
    pub(super) background: bool,
    pub(super) not_before: Option<Instant>,
    /// Each Service that waits for the step, with what the step changes for it.
    pub(super) services: BTreeMap<Uid, Vec<Change>>,
}

impl<C> Step<C> {
    /// A read, which a dry run sends too. `resource` is any key: steps with the same key are sent
    /// one at a time, in the order of [`Next::steps`].
    pub fn read(
        resource: impl Into<String>,
        call: C,
        services: impl IntoIterator<Item = Uid>,
    ) -> Self {
        let services = services.into_iter().map(|uid| (uid, Vec::new())).collect();
        Self {
            resource: resource.into(),
            call,
            writes: false,
            background: false,
            not_before: None,
            services,
        }
    }

    /// A write. One that merges several Services must be planned from [`Pass::writers`].
    pub fn write(
        resource: impl Into<String>,
        call: C,
        changes: impl IntoIterator<Item = (Uid, Vec<Change>)>,
    ) -> Self {
        let services = changes.into_iter().collect();
        Self { writes: true, services, ..Self::read(resource, call, []) }
    }

    /// Lets the step's Services be reported while it runs, unless they are [`Next::waiting`]. The
    /// call continues, and its result is still applied to the state.
    #[must_use]
    pub fn background(self) -> Self {
        Self { background: true, ..self }
    }

    /// Delays the step until `time`, as for polling. Its resource is not busy until then.
    #[must_use]
    pub fn not_before(self, time: Instant) -> Self {
        Self { not_before: Some(time), ..self }
    }

    /// The call that it makes.
    pub fn call(&self) -> &C {
        &self.call
    }
}

/// The result of [`Reconciler::next`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Next<C> {
    /// The steps that are safe now.
    pub steps: Vec<Step<C>>,
    /// Services without a step, which wait for the steps of others. They are reported when no call
    /// is in flight.
    pub waiting: BTreeSet<Uid>,
    /// When to ask again, even if no call has ended by then.
    pub wake_at: Option<Instant>,
    /// Reports that planning has already produced. [`Reconciler::report`] is not called for these
    /// Services. Like any report, one is used only if its Service has no step left.
    pub reports: BTreeMap<Uid, Report>,
}

impl<C> Default for Next<C> {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl<C> From<Vec<Step<C>>> for Next<C> {
    fn from(steps: Vec<Step<C>>) -> Self {
        Self { steps, waiting: BTreeSet::new(), wake_at: None, reports: BTreeMap::new() }
    }
}
