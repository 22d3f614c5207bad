//! Load balancers for Services.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::BoxStream;

use crate::{
    Change, Error, Fence, Ingress, Live, Membership, Mode, Node, OtherController, Result, Service,
    Uid, Warning,
};

/// Reconciles the load balancers of a batch of Services, and reports on each as it finishes.
///
/// # Guarantees
///
/// - Each Service in the batch gets exactly one [`Report`]. One that fails or is slow delays the
///   others by at most one shared write.
/// - A Service outside the batch keeps its entries in a shared resource.
/// - An invalid Service gets an [`Invalid`](crate::ErrorKind::Invalid) error. Its load balancer
///   keeps its settings, its members are still updated, and it can still be deleted.
/// - [`State::Gone`] means that none of the Service's resources is left, even if the load balancer
///   itself was already deleted or was never fully created.
/// - In a cluster without Nodes, members do not change: see [`crate::Cluster::backends`].
///
/// # Assumptions
///
/// Calls may be concurrent, but never for the same Service. A Service stays listed in the cluster
/// until it has been reported. The caller keeps polling the stream or drops it; once it is dropped,
/// no further write starts for its Services.
pub trait LoadBalancers: Send + Sync {
    /// Reconciles the cloud with the Services in the batch.
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)>;

    /// How long after a write this cloud's reads may be stale. It is
    /// [`Setup::read_lag`](crate::Setup::read_lag) if the cloud is eventually consistent.
    ///
    /// For this long after each change, the caller syncs the Service a few more times. For this
    /// long after its own start, it does not trust [`State::Gone`] for a Service that an earlier
    /// process worked on. So a provider only has to track the writes of this process.
    fn read_lag(&self) -> Duration {
        Duration::ZERO
    }

    /// Whether the caller has to fill in [`Service::namespace_labels`]. A change of them is then an
    /// edit of the Service.
    fn needs_namespace_labels(&self) -> bool {
        false
    }

    /// The keys of the Node labels on which the Service's members depend. `None` means any label.
    fn node_labels(&self, _service: &Service) -> Option<Vec<String>> {
        None
    }

    /// Which Nodes this cloud would put behind the Service's load balancer, regardless of
    /// [`Node::backend`]. The caller assumes that no other Node can serve the Service.
    fn node_filter(&self, _service: &Service) -> NodeFilter<'_> {
        Box::new(|_| true)
    }

    /// What the Service's load balancer has as members. Unless that is the Nodes, the caller fills
    /// in [`Cluster::endpoints`](crate::Cluster::endpoints), and syncs with [`Scope::Members`] when
    /// they change, at most once a second.
    fn membership(&self, _service: &Service) -> Membership {
        Membership::Nodes
    }

    /// The controller that some Services on this cloud are written for.
    fn other_controller(&self) -> Option<OtherController> {
        None
    }
}

/// See [`LoadBalancers::node_filter`].
pub type NodeFilter<'a> = Box<dyn Fn(&Node) -> bool + Send + 'a>;

/// How much of a load balancer to reconcile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// All of it.
    Everything,
    /// Only the Nodes or the endpoints changed: reconcile the members and the firewall rules that
    /// allow traffic to them. A missing load balancer is not created. The caller only checks
    /// whether the state is an error, so [`State::Ready`] may repeat the Service's status.
    Members,
}

/// The arguments of [`LoadBalancers::sync`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The Services to reconcile.
    pub due: Vec<Uid>,
    /// Where to read them, and the Nodes.
    pub cluster: Live,
    /// Whether to write.
    pub mode: Mode,
    /// How much to reconcile.
    pub scope: Scope,
    /// The same fence as [`Setup::fence`](crate::Setup::fence), for code that has no setup.
    pub fence: Fence,
}

impl Batch {
    /// A batch that applies everything.
    pub fn new(due: Vec<Uid>, cluster: Live) -> Self {
        Self { due, cluster, mode: Mode::Apply, scope: Scope::Everything, fence: Fence::default() }
    }
}

/// The state of a Service's load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It matches the Service, and has these addresses. A dry run gives its current ones, if any.
    Ready(Vec<Ingress>),
    /// The cloud is still working, and nothing is wrong. Sync again after this long.
    Pending(Duration),
    /// The Service is [`Want::Absent`](crate::Want::Absent), and all its resources are deleted.
    Gone,
    /// Another controller serves this Service. Its status must be left alone.
    Elsewhere,
}

/// The result of a sync for one Service.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The state, or why the sync failed.
    pub state: Result<State>,
    /// What was changed, or would be in a dry run. Empty if the cloud was up to date.
    pub changes: Vec<Change>,
    /// What the user should know.
    pub warnings: Vec<Warning>,
    /// When to sync with [`Scope::Members`] again even if no Node changes, because a member cannot
    /// be added yet. Unlike [`State::Pending`], this does not delay publishing the address.
    pub members_due: Option<Duration>,
    /// The state of the members. Without it, the caller assumes that a successful sync has added
    /// all backends and ended all traffic to the other Nodes.
    pub members: Option<Members>,
}

/// The members of a load balancer after a sync.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Members {
    /// If no backend is a member: the cause, and how to fix it.
    pub missing: Option<String>,
    /// The [draining](Node::draining) Nodes that are still behind the load balancer, by name.
    pub attached: BTreeMap<String, Attached>,
    /// How long traffic may still reach a Node after its removal from the load balancer began.
    pub drain_time: Duration,
}

/// Why a draining Node is still behind a load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attached {
    /// It has not been removed yet.
    Member,
    /// It was removed, and the cloud is draining its connections.
    Draining,
    /// It will not be removed. The text gives the cause, and how to fix it.
    Pinned(String),
}

impl Report {
    /// A report without changes or warnings.
    pub fn new(state: Result<State>) -> Self {
        Self { state, changes: Vec::new(), warnings: Vec::new(), members_due: None, members: None }
    }

    /// The report for a Service in the batch that the cluster does not list.
    pub fn unlisted(uid: &Uid) -> Self {
        Self::new(Err(Error::transient(format!("no Service with UID {uid} is listed"))))
    }

    /// The report for a Service that was paused while it was queued.
    pub fn paused() -> Self {
        Self::new(Ok(State::Pending(Duration::from_secs(1))))
    }
}
