//! What a provider implements to be run by the [`Driver`](super::Driver).

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{
    Change, Error, Membership, NodeFilter, OtherController, Report, Result, Scope, Service, Uid,
};
use tokio::time::Instant;

use super::{Pass, Task};

/// A cloud's load balancers, as one pure step function and the calls that it asks for.
///
/// The driver asks [`next`](Self::next) for the steps that are safe now, sends them, folds each
/// reply into the state, and asks again. Reads are steps too, and the state starts empty, so the
/// path after a crash is the only path. Only [`send`](Self::send) does I/O.
pub trait Reconciler: Send + Sync + 'static {
    /// Whether Services share resources. If so, all that are due share one state, and one write
    /// can serve many. If not, each has a state of its own.
    const SHARED: bool;

    /// A Service's spec in the cloud's terms, or why it is invalid.
    type Wanted: Send + Sync;
    /// What has been observed. It lasts while any Service or call is in progress, so compare a
    /// read's age with [`Task::since`].
    type State: Default + Send;
    /// A read or a write, with all that is needed to send it.
    type Call: Send + Sync;
    /// What the cloud answered.
    type Reply: Send;

    /// Parses a Service, once for each sync.
    fn wanted(&self, service: &Service, scope: Scope) -> Self::Wanted;

    /// The steps that are safe now. It remembers nothing. It should list a step that is needed
    /// even if the resource is busy, since that keeps the step's Services from being reported.
    fn next(&self, pass: &Pass<Self::Wanted>, state: &Self::State) -> Next<Self::Call>;

    /// Makes the call, and waits until the cloud has finished it.
    fn send(&self, call: &Self::Call) -> impl Future<Output = Result<Self::Reply>> + Send;

    /// The reply that a write would get. A dry run uses this in place of `send`.
    ///
    /// # Errors
    ///
    /// If the cloud is sure to refuse it.
    fn simulate(&self, state: &Self::State, call: &Self::Call) -> Result<Self::Reply>;

    /// Notes in the state that the call is under way.
    fn begin(&self, _state: &mut Self::State, _call: &Self::Call) {}

    /// Takes the result of a call that `began` then into the state.
    fn fold(
        &self,
        state: &mut Self::State,
        call: &Self::Call,
        began: Instant,
        result: Result<Self::Reply>,
    );

    /// What follows from a failed call.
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
    /// The cloud refused the content. The write is tried for fewer Services at a time, and one
    /// that is refused alone fails. A read that `next` needs first must name the same resource.
    Bisect,
    /// Nobody fails: `fold` has taken note, as of a stale etag, and `next` knows what to do.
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
    /// A read, which a dry run sends too. `resource` is any name: steps that share it are sent one
    /// at a time, the first in [`Next::steps`] first.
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

    /// Lets the step's Services be reported while it runs, unless they are [`Next::waiting`]. It
    /// then runs on, and its result is folded.
    #[must_use]
    pub fn background(self) -> Self {
        Self { background: true, ..self }
    }

    /// Holds the step back until `time`, as for a poll. Its resource stays free until then.
    #[must_use]
    pub fn not_before(self, time: Instant) -> Self {
        Self { not_before: Some(time), ..self }
    }

    /// The call that it makes.
    pub fn call(&self) -> &C {
        &self.call
    }
}

/// The answer of [`Reconciler::next`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Next<C> {
    /// The steps that are safe now.
    pub steps: Vec<Step<C>>,
    /// Services without a step, which wait for the steps of others. They are reported when no
    /// call is under way.
    pub waiting: BTreeSet<Uid>,
    /// When to ask again, even if no call has ended by then.
    pub wake_at: Option<Instant>,
    /// Reports that fell out of the planning. For these Services [`Reconciler::report`] is not
    /// asked. Like any other, such a report is used only if no step is left for its Service.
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
