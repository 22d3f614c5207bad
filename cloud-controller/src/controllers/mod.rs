//! The control loops. Each runs until its future is dropped, and keeps no state that a restart
//! would miss.

pub(crate) mod ipam;
pub(crate) mod lifecycle;
pub(crate) mod node;
pub(crate) mod routes;
pub(crate) mod service;
pub(crate) mod tagging;

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Change, Error, Result};
use kube::Client;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::cli::DriftPolicy;
use crate::health::Health;
use crate::kubernetes::{Cache, Delta, Events, NodeView, Subject};
use crate::metrics::{self, Registry};
use crate::queue::{Pace, Queue, wake_at};

/// How many writes to the API server one controller has in flight.
const WRITES: usize = 32;

/// The pace of work on single Nodes.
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
}

/// How changes made behind our back are found and treated.
#[derive(Clone, Copy)]
pub(crate) struct Resync {
    /// Zero for never.
    pub period: Duration,
    pub policy: DriftPolicy,
}

impl Context {
    fn queue<K: Clone + Eq + Hash>(&self, name: &'static str, pace: Pace) -> Queue<K> {
        Queue::new(name, pace, self.metrics.clone(), self.health.clone())
    }

    /// Tells of drift, and says whether to repair it.
    fn drifted(&self, kind: &str, subject: Option<Subject>, changes: &[Change]) -> bool {
        let repair = self.resync.policy == DriftPolicy::Repair;
        let changes: Vec<_> = changes.iter().map(ToString::to_string).collect();
        let outlook = if repair { "now" } else { "--drift=repair would" };
        let message =
            format!("The cloud was changed behind our back; {outlook}: {}", changes.join(", "));
        self.metrics.count(&metrics::DRIFT, &[kind]);
        tracing::warn!("{kind} {}: {message}", subject.as_ref().map_or("table", |s| &s.name));
        if let Some(subject) = subject {
            self.events.warning(subject, "DriftDetected", message);
        }
        repair
    }
}

/// Ticks once a period, the first time after `first`. A period of zero never ticks.
struct Ticker(Option<Interval>);

impl Ticker {
    fn new(first: Duration, period: Duration) -> Self {
        Self((!period.is_zero()).then(|| {
            let mut interval = tokio::time::interval_at(Instant::now() + first, period);
            interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
            interval
        }))
    }

    async fn tick(&mut self) {
        match &mut self.0 {
            Some(interval) => drop(interval.tick().await),
            None => std::future::pending().await,
        }
    }
}

/// Why a loop over Nodes woke.
enum Wake<K> {
    Changed(Delta<NodeView>),
    Due(Vec<K>),
    Tick,
}

/// Waits for the next thing to do. Changes come first, so that a batch holds all that is known.
async fn next<K: Clone + Eq + Hash>(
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

/// Pairs each Node with the provider's answer about it. If the counts differ, no answer can be
/// trusted to be about its Node.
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

/// Runs `work` on each item, [`WRITES`] at a time, and returns the results in any order.
async fn each<I, F: Future>(items: Vec<I>, work: impl Fn(I) -> F) -> Vec<F::Output> {
    use futures::StreamExt;
    let mut items = items.into_iter();
    let mut running = futures::stream::FuturesUnordered::new();
    let mut results = Vec::new();
    loop {
        running.extend(items.by_ref().take(WRITES - running.len()).map(&work));
        match running.next().await {
            Some(result) => results.push(result),
            None => return results,
        }
    }
}
