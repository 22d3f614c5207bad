//! Runs a [`Reconciler`]: gives each Service to the worker that owns its resources.

mod job;
mod pass;
mod reconciler;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Batch, BoxStream, LoadBalancers, Mode, NodeFilter, Report, Service, Uid};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedSender, error::SendError};

use self::job::Job;
pub use self::job::Task;
pub use self::pass::Pass;
pub use self::reconciler::{Next, Reconciler, Recovery, Step};
use self::worker::{Submission, Worker};

/// The inbox of each worker that writes, by Service. The key of the shared worker is `None`.
type Inboxes<R> = Mutex<HashMap<Option<Uid>, UnboundedSender<Submission<R>>>>;

/// Implements [`LoadBalancers`] with a [`Reconciler`].
///
/// # Guarantees
///
/// - Calls on one resource are serialised. Calls on different resources are concurrent.
/// - A Service that arrives during a write of a shared resource joins the next write.
/// - A Service is reported when it has no step left and no call in flight. If it is edited before
///   that, it is reported [pending](cloud_api::State::Pending) at once, and its next sync takes
///   over the calls in flight.
/// - A dry run uses the same loop with a separate state, and simulates each write.
pub struct Driver<R: Reconciler> {
    reconciler: Arc<R>,
    inboxes: Arc<Inboxes<R>>,
}

impl<R: Reconciler> Driver<R> {
    /// Wraps `reconciler`.
    pub fn new(reconciler: impl Into<Arc<R>>) -> Self {
        Self { reconciler: reconciler.into(), inboxes: Arc::default() }
    }

    fn submit(&self, key: Option<Uid>, mut submission: Submission<R>) {
        let inboxes = match submission.1.mode {
            Mode::Apply => self.inboxes.clone(),
            _ => Arc::default(),
        };
        let mut open = inboxes.lock();
        if let Some(inbox) = open.get(&key) {
            match inbox.send(submission) {
                Ok(()) => return,
                Err(SendError(returned)) => submission = returned,
            }
        }
        let mut worker = Worker::new(self.reconciler.clone(), &submission.1);
        let (sender, mut inbox) = mpsc::unbounded_channel();
        drop(sender.send(submission));
        open.insert(key.clone(), sender);
        drop(open);
        tokio::spawn(async move {
            loop {
                worker.drain(&mut inbox).await;
                let mut open = inboxes.lock();
                if inbox.is_empty() {
                    open.remove(&key);
                    return;
                }
            }
        });
    }
}

impl<R: Reconciler> LoadBalancers for Driver<R> {
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        let start = async move {
            let batch = Arc::new(batch);
            let (sender, mut reports) = mpsc::unbounded_channel();
            let admit = |uid| Job::admit(&*self.reconciler, &batch, uid, &sender);
            let jobs: Vec<_> = batch.due.iter().filter_map(admit).collect();
            if R::SHARED {
                self.submit(None, (jobs, batch));
            } else {
                for job in jobs {
                    self.submit(Some(job.task.service.uid.clone()), (vec![job], batch.clone()));
                }
            }
            stream::poll_fn(move |context| reports.poll_recv(context))
        };
        stream::once(start).flatten().boxed()
    }

    fn read_lag(&self) -> Duration {
        self.reconciler.read_lag()
    }

    fn needs_namespace_labels(&self) -> bool {
        self.reconciler.needs_namespace_labels()
    }

    fn node_labels(&self, service: &Service) -> Option<Vec<String>> {
        self.reconciler.node_labels(service)
    }

    fn node_filter(&self, service: &Service) -> NodeFilter<'_> {
        self.reconciler.node_filter(service)
    }

    fn membership(&self, service: &Service) -> cloud_api::Membership {
        self.reconciler.membership(service)
    }

    fn other_controller(&self) -> Option<cloud_api::OtherController> {
        self.reconciler.other_controller()
    }
}
