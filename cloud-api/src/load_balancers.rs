//! Load balancers for Services.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::BoxStream;

use crate::{
    Change, Error, Fence, Ingress, Live, Membership, Mode, Node, OtherController, Result, Service,
    Uid, Warning,
};

/// Settles the load balancers of many Services at once, and answers for each as it finishes.
///
/// # Guarantees
///
/// - Each due Service gets exactly one [`Report`]. A bad or slow one holds up no other beyond
///   one shared write.
/// - A Service that is not due keeps the entries that it has in a shared resource.
/// - An invalid Service gets an [`Invalid`](crate::ErrorKind::Invalid) error. Its load balancer
///   keeps its settings, its members still follow the Nodes, and it can still be deleted.
/// - [`State::Gone`] means that nothing of the Service is left, even if the load balancer itself
///   had vanished before or was never finished.
/// - A cluster without Nodes leaves members as they are: see [`crate::Cluster::backends`].
///
/// # Assumptions
///
/// Calls may overlap, but never on the same Service. A due Service stays listed in the cluster
/// until its report is out. The caller keeps polling the stream or drops it; dropping it starts
/// no further write for its Services.
pub trait LoadBalancers: Send + Sync {
    /// Brings the cloud in line with what the due Services want.
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)>;

    /// How long after a write this cloud's reads may still show the state before it, which is
    /// [`Setup::read_lag`](crate::Setup::read_lag) if they lag at all.
    ///
    /// For this long after each change the caller syncs the Service a few more times. For this
    /// long after its own start, it does not trust [`State::Gone`] for a Service that an earlier
    /// process worked on. So a provider has to allow only for the writes of this process.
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

    /// Which Nodes this cloud would put behind the Service's load balancer, whatever
    /// [`Node::backend`] says. The caller counts on no other to serve it.
    fn node_filter(&self, _service: &Service) -> NodeFilter<'_> {
        Box::new(|_| true)
    }

    /// What the Service's members follow. Unless it is the Nodes, the caller fills in
    /// [`Cluster::endpoints`](crate::Cluster::endpoints), and syncs the [`Scope::Members`] when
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

/// How much of a load balancer is due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// All of it.
    Everything,
    /// Only the Nodes or the endpoints changed: settle the members and the rules that admit traffic
    /// to them. A load balancer that does not exist is not created. The caller looks only at
    /// whether the state is an error, so [`State::Ready`] may repeat the Service's status.
    Members,
}

/// The work of one call to [`LoadBalancers::sync`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The Services to settle.
    pub due: Vec<Uid>,
    /// Where to read them, and the Nodes.
    pub cluster: Live,
    /// Whether to write.
    pub mode: Mode,
    /// How much to settle.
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

/// Where a Service's load balancer stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    /// It is as wanted, at these addresses. In a dry run they are those that it has now, if any.
    Ready(Vec<Ingress>),
    /// The cloud needs time, and nothing is wrong. Ask again after this long.
    Pending(Duration),
    /// The Service is wanted absent, and nothing of it is left.
    Gone,
    /// Another controller serves this Service. Its status must be left alone.
    Elsewhere,
}

/// The answer for one Service.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// Where it stands, or why it could not be settled.
    pub state: Result<State>,
    /// What was changed, or would be in a dry run. Empty if the cloud was as wanted.
    pub changes: Vec<Change>,
    /// What the user should know.
    pub warnings: Vec<Warning>,
    /// When to settle the [`Scope::Members`] again though no Node changes, because one of them
    /// cannot join yet. Unlike [`State::Pending`], this does not hold the address back.
    pub members_due: Option<Duration>,
    /// How the members stand. Without this, a sync that succeeds is taken to have put the backends
    /// in, and to have ended all traffic to the other Nodes.
    pub members: Option<Members>,
}

/// The members of a load balancer after a sync.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Members {
    /// If no backend is a member: the cause, and the cure.
    pub missing: Option<String>,
    /// By name, the [draining](Node::draining) Nodes that the load balancer has not let go of.
    pub attached: BTreeMap<String, Attached>,
    /// For how long traffic may still reach a Node after the load balancer has let go of it, or
    /// has begun to.
    pub drain_time: Duration,
}

/// Why a draining Node is still behind a load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attached {
    /// It has yet to be taken out.
    Member,
    /// It is out, and the cloud is draining its connections.
    Draining,
    /// It will not be taken out. This is the cause, and the cure.
    Pinned(String),
}

impl Report {
    /// A report without changes or warnings.
    pub fn new(state: Result<State>) -> Self {
        Self { state, changes: Vec::new(), warnings: Vec::new(), members_due: None, members: None }
    }

    /// The answer for a due Service that the cluster does not list.
    pub fn unlisted(uid: &Uid) -> Self {
        Self::new(Err(Error::transient(format!("no Service with UID {uid} is listed"))))
    }

    /// The report on a Service that was paused while it waited for its turn.
    pub fn paused() -> Self {
        Self::new(Ok(State::Pending(Duration::from_secs(1))))
    }
}
