//! Runs CSI calls: one at a time for each volume, to completion, with errors as gRPC codes.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cloud_api::{Error, ErrorKind, Metric, Metrics, Result};
use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use tonic::{Code, Response, Status};
use tracing::Instrument;

use super::proto::{Capabilities, Capability, Kind};

/// How long running calls may take after SIGTERM: less than a Pod's default grace period.
const GRACE: Duration = Duration::from_secs(25);

pub(super) type Answer<T> = Result<Response<T>, Status>;

#[derive(Clone)]
pub(super) struct Calls {
    busy: Arc<Mutex<HashSet<String>>>,
    tasks: TaskTracker,
    metrics: Arc<dyn Metrics>,
    /// The duration and the count of calls, if the driver has such metrics.
    measured: Option<[Metric; 2]>,
}

/// Releases a key when dropped, also if its call panics.
struct KeyGuard(Calls, String);

impl Drop for KeyGuard {
    fn drop(&mut self) {
        self.0.busy.lock().remove(&self.1);
    }
}

impl Calls {
    pub fn new(metrics: Arc<dyn Metrics>, measured: Option<[Metric; 2]>) -> Self {
        Self { busy: Arc::default(), tasks: TaskTracker::new(), metrics, measured }
    }

    /// Runs `work` unless other work on `key` is running. It continues if the caller disconnects,
    /// as sidecars do after 30 seconds: an interrupted format is worse than a late one.
    pub async fn run<T: Send + 'static>(
        &self,
        operation: &'static str,
        key: String,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Answer<T> {
        if !self.busy.lock().insert(key.clone()) {
            return Err(Status::aborted(format!("another call is still working on {key}")));
        }
        let span = tracing::error_span!("csi", volume = %key.trim_start_matches("volume "));
        let claim = KeyGuard(self.clone(), key);
        let call = async move {
            let began = Instant::now();
            let result = work.await;
            match &result {
                Ok(_) => tracing::info!("{operation}: done"),
                Err(error) => tracing::warn!("{operation}: {error}"),
            }
            if let Some([duration, count]) = &claim.0.measured {
                let labels = [operation, if result.is_ok() { "true" } else { "false" }];
                claim.0.metrics.record(duration, &labels, began.elapsed().as_secs_f64());
                claim.0.metrics.record(count, &labels, 1.0);
            }
            drop(claim);
            result
        };
        let task = self.tasks.spawn(call.instrument(span));
        let result =
            task.await.map_err(|_| Status::internal(format!("{operation} ended abruptly")))?;
        result.map(Response::new).map_err(status)
    }

    /// Waits for the running calls, for at most [`GRACE`].
    pub async fn finish(&self) {
        self.tasks.close();
        if tokio::time::timeout(GRACE, self.tasks.wait()).await.is_err() {
            tracing::warn!("abandoning {} calls; their retries will finish them", self.tasks.len());
        }
    }
}

pub(super) fn status(error: Error) -> Status {
    let code = match error.kind() {
        ErrorKind::Invalid => Code::InvalidArgument,
        ErrorKind::NotFound => Code::NotFound,
        ErrorKind::AlreadyExists => Code::AlreadyExists,
        ErrorKind::InUse | ErrorKind::Unready => Code::FailedPrecondition,
        ErrorKind::OutOfRange => Code::OutOfRange,
        ErrorKind::Exhausted => Code::ResourceExhausted,
        ErrorKind::Denied => Code::PermissionDenied,
        // The sidecars take this to mean that the work may still be running, and so retry the
        // volume even if its PVC is deleted meanwhile.
        _ => Code::Unavailable,
    };
    Status::new(code, error.to_string())
}

/// Refuses a request in which one of the named fields is empty.
pub(super) fn require(fields: &[(&str, &str)]) -> Result<(), Status> {
    match fields.iter().find(|(_, value)| value.is_empty()) {
        Some((name, _)) => Err(Status::invalid_argument(format!("{name} is required"))),
        None => Ok(()),
    }
}

pub(super) fn capabilities(rpcs: impl IntoIterator<Item = impl Into<i32>>) -> Answer<Capabilities> {
    let capability = |rpc: i32| Capability { rpc: Some(Kind { r#type: rpc }) };
    let capabilities = rpcs.into_iter().map(Into::into).map(capability).collect();
    Ok(Response::new(Capabilities { capabilities }))
}
