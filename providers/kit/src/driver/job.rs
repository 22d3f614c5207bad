//! One sync of one Service, from its start to its report.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Batch, Change, Cluster, Error, Report, Result, Scope, Service, State, Uid, Want};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::Reconciler;

/// A sync that writes one resource this often, or fails on it this often, is not converging.
const MAX_WRITES: u32 = 32;
/// The same limit for calls of any kind. It is higher, since reads for other Services count too.
const MAX_CALLS: u32 = 2000;

/// A Service that is being synced.
#[derive(Debug)]
#[non_exhaustive]
pub struct Task<W> {
    /// The Service when the sync began. An edit ends the sync.
    pub service: Arc<Service>,
    /// How much of it to reconcile.
    pub scope: Scope,
    /// When the sync began. A read that began earlier is stale for this sync.
    pub since: Instant,
    /// The result of [`Reconciler::wanted`].
    pub wanted: W,
}

#[derive(Default)]
struct CallCount {
    calls: u32,
    writes: u32,
    last_error: Option<Error>,
}

pub(super) struct Job<W> {
    pub task: Task<W>,
    pub changes: Vec<Change>,
    /// The resources on which it has failed, in order.
    failures: Vec<(String, Error)>,
    call_counts: HashMap<String, CallCount>,
    reports: UnboundedSender<(Uid, Report)>,
}

impl<W> Job<W> {
    /// Returns `None` if the Service needs no work. Its report has then been sent.
    pub fn admit(
        reconciler: &impl Reconciler<Wanted = W>,
        batch: &Batch,
        uid: &Uid,
        reports: &UnboundedSender<(Uid, Report)>,
    ) -> Option<Self> {
        let report = match batch.cluster.now().services.get(uid) {
            None => Report::unlisted(uid),
            Some(service) if service.paused => Report::paused(),
            Some(service) if !is_known(service.want, batch.scope) => {
                let want = service.want;
                let scope = batch.scope;
                let message =
                    format!("this provider version does not support {want:?} with {scope:?}");
                Report::new(Err(Error::invalid(message)))
            }
            Some(service) => {
                let task = Task {
                    service: service.clone(),
                    scope: batch.scope,
                    since: Instant::now(),
                    wanted: reconciler.wanted(service, batch.scope),
                };
                return Some(Self {
                    task,
                    changes: Vec::new(),
                    failures: Vec::new(),
                    call_counts: HashMap::new(),
                    reports: reports.clone(),
                });
            }
        };
        drop(reports.send((uid.clone(), report)));
        None
    }

    /// The report that ends the job early, if its caller is gone or its Service has changed. A slow
    /// call then does not delay the Service's next edit.
    pub fn interruption(&self, cluster: &Cluster) -> Option<Report> {
        let uid = &self.task.service.uid;
        match cluster.services.get(uid) {
            None => Some(Report::unlisted(uid)),
            Some(now) if now.paused => Some(Report::paused()),
            Some(now) if self.reports.is_closed() || is_edited(&self.task.service, now) => {
                Some(Report::new(Ok(State::Pending(Duration::ZERO))))
            }
            Some(_) => None,
        }
    }

    pub fn failure(&self, resource: &str) -> Option<&Error> {
        self.failures.iter().find(|(failed, _)| failed == resource).map(|(_, error)| error)
    }

    pub fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn fail(&mut self, resource: &str, error: &Error) {
        self.failures.push((resource.to_owned(), error.clone()));
    }

    /// Counts a finished call, and fails the job if the resource does not converge.
    pub fn count(&mut self, resource: &str, writes: bool, result: Result<(), &Error>) {
        let count = self.call_counts.entry(resource.to_owned()).or_default();
        count.calls += 1;
        count.writes += u32::from(writes || result.is_err());
        if let Err(error) = result {
            count.last_error = Some(error.clone());
        }
        if count.writes >= MAX_WRITES || count.calls >= MAX_CALLS {
            let message =
                format!("{resource} has not reached the desired state after {} calls", count.calls);
            let error = count.last_error.take().unwrap_or_else(|| Error::transient(message));
            self.fail(resource, &error);
        }
    }

    pub fn finish(mut self, mut report: Report) {
        self.changes.append(&mut report.changes);
        report.changes = self.changes;
        if let Some((_, error)) = self.failures.into_iter().next() {
            report.state = Err(error);
        }
        drop(self.reports.send((self.task.service.uid.clone(), report)));
    }
}

fn is_known(want: Want, scope: Scope) -> bool {
    matches!((want, scope), (Want::Present | Want::Absent, Scope::Everything | Scope::Members))
}

/// Ignores a change of the status alone.
fn is_edited(old: &Arc<Service>, new: &Arc<Service>) -> bool {
    if Arc::ptr_eq(old, new) {
        return false;
    }
    let mut same_status = Service::clone(old);
    same_status.ingress.clone_from(&new.ingress);
    same_status != **new
}
