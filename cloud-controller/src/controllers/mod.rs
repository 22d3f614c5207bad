//! The control loops. Each runs until its future is dropped, and keeps no state that must survive a
//! restart.

pub(crate) mod ipam;
pub(crate) mod lifecycle;
pub(crate) mod node;
pub(crate) mod routes;
pub(crate) mod service;
pub(crate) mod tagging;

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Change, Error, Fence, Result};
pub(crate) use cloud_controller_core::drift::Resync;
use cloud_controller_core::ticker::Ticker;
use kube::Client;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::health::Health;
use crate::kubernetes::{Cache, Delta, Events, NodeView, Subject};
use crate::metrics::Registry;
use crate::queue::{Pace, Queue, wake_at};

/// How many writes to the API server one controller has in flight.
const MAX_WRITES_IN_FLIGHT: usize = 32;

/// The debouncing and backoff of the per-Node queues.
const NODE_PACE: Pace = Pace {
    quiet: Duration::from_millis(100),
    patience: Duration::from_secs(1),
    first_retry: Duration::from_millis(500),
    last_retry: Duration::from_secs(120),
};

/// What every controller works with.
pub(crate) struct Context {
    /// Its own client, for writes.
    pub client: Client,
    pub events: Events,
    pub nodes: Arc<Cache<NodeView>>,
    pub metrics: Arc<Registry>,
    pub health: Health,
    pub resync: Resync,
    pub fence: Fence,
}

impl Context {
    fn queue<K: Clone + Ord + Hash>(&self, name: &'static str, pace: Pace) -> Queue<K> {
        Queue::new(name, pace, self.metrics.clone(), self.health.clone())
    }

    /// Reports drift, and returns whether to repair it.
    fn drifted(&self, kind: &str, subject: Option<Subject>, changes: &[Change]) -> bool {
        let _span = subject.as_ref().map(|node| node_span(&node.name).entered());
        let name = subject.as_ref().map_or("table", |subject| &subject.name);
        let message = self.resync.report(&self.metrics, kind, name, changes);
        if let Some(subject) = subject {
            self.events.warning(subject, "DriftDetected", message);
        }
        self.resync.repairs
    }
}

/// The span of all log lines about a Node.
fn node_span(name: &str) -> tracing::Span {
    tracing::error_span!("sync", node = %name)
}

/// Why a loop over Nodes woke.
enum Wake<K> {
    Changed(Delta<NodeView>),
    Due(Vec<K>),
    Tick,
}

/// Waits for the next thing to do. Watch events come first, so that a batch includes them all.
async fn next<K: Clone + Ord + Hash>(
    changes: &mut UnboundedReceiver<Delta<NodeView>>,
    queue: &mut Queue<K>,
    ticker: &mut Ticker,
) -> Wake<K> {
    if let Ok(delta) = changes.try_recv() {
        return Wake::Changed(delta);
    }
    tokio::select! {
        Some(delta) = changes.recv() => Wake::Changed(delta),
        () = wake_at(queue.next_batch(|_| true)) => Wake::Due(queue.take(|_| true)),
        () = ticker.tick() => Wake::Tick,
    }
}

/// Pairs each Node with the provider's result for it. If the counts differ, the results cannot be
/// matched to Nodes, so all fail.
pub(crate) fn answered<T>(
    views: Vec<Arc<NodeView>>,
    mut answers: Vec<Result<T>>,
) -> Vec<(Arc<NodeView>, Result<T>)> {
    if answers.len() != views.len() {
        let error = Error::transient("the provider did not give one answer for each Node");
        answers = views.iter().map(|_| Err(error.clone())).collect();
    }
    views.into_iter().zip(answers).collect()
}

/// Runs `work` on each item, [`MAX_WRITES_IN_FLIGHT`] at a time. The results are in any order.
async fn each<I, F: Future>(items: Vec<I>, work: impl Fn(I) -> F) -> Vec<F::Output> {
    use futures::StreamExt;
    let mut items = items.into_iter();
    let mut running = futures::stream::FuturesUnordered::new();
    let mut results = Vec::new();
    loop {
        running.extend(items.by_ref().take(MAX_WRITES_IN_FLIGHT - running.len()).map(&work));
        match running.next().await {
            Some(result) => results.push(result),
            None => return results,
        }
    }
}
