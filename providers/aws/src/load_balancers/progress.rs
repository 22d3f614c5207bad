//! The state of one sync of one Service: its calls and their results.

use std::sync::Arc;

use cloud_api::{Mode, Result, Warning};
use tokio::sync::watch;
use tokio::time::Instant;

use super::apply::Target;
use super::members::Machines;
use super::observe::Query;
use super::observed::ObservedState;
use super::order::Rejections;
use super::recent_writes::Read;
use super::spec::Spec;
use super::steps::Write;

/// The resource key of every read.
pub(super) const READ: &str = "reads";

pub(crate) struct Wanted {
    pub(super) spec: Result<Arc<Spec>>,
    pub(super) warnings: Vec<Warning>,
    /// Dropped when the sync ends, which cancels its writes that still wait for a rate limit token.
    pub(super) alive: watch::Sender<()>,
}

#[derive(Default)]
pub(crate) struct SyncState {
    /// The sync that the other fields belong to. An interrupted one leaves its state to the next.
    pub(super) sync: Option<watch::Receiver<()>>,
    pub(super) read: Option<Arc<Read>>,
    /// `read` with the writes since applied: see [`RecentWrites::outcomes`].
    ///
    /// [`RecentWrites::outcomes`]: super::recent_writes::RecentWrites::outcomes
    pub(super) outcomes: Vec<ObservedState>,
    /// The same without trusting the read, while that may miss an earlier process's writes.
    pub(super) distrusted: Option<ObservedState>,
    pub(super) machines: Machines,
    pub(super) simulated: Vec<Write>,
    pub(super) rejections: Rejections,
    /// The warnings of the plans whose writes were sent.
    pub(super) warnings: Vec<Warning>,
    pub(super) calls_under_way: usize,
    pub(super) written_since_read: bool,
}

impl SyncState {
    pub(super) fn is_from(&self, sync: &watch::Receiver<()>) -> bool {
        self.sync.as_ref().is_some_and(|own| own.same_channel(sync))
    }
}

pub(crate) struct Call {
    pub(super) request: Request,
    pub(super) mode: Mode,
    /// Closed when the sync that planned it has ended.
    pub(super) sync: watch::Receiver<()>,
}

pub(super) enum Request {
    Read(Query),
    /// Instance IDs, and when the sync began.
    Instances(Vec<String>, Instant),
    Write(Box<Write>, Target, Vec<Warning>),
}

impl Call {
    pub(super) fn write(&self) -> Option<&Write> {
        if let Request::Write(write, ..) = &self.request { Some(write) } else { None }
    }
}

#[derive(Default)]
pub(crate) struct Reply {
    pub(super) read: Option<Box<Read>>,
    pub(super) machines: Machines,
}
