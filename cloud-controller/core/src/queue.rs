//! A work queue that deduplicates keys, hands them out in batches, and backs off after failures.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, Metrics};
use tokio::time::Instant;

use crate::failures::Failures;
use crate::health::{Health, Working};
use crate::metrics::{self, Registry};

/// The debouncing and the backoff of a queue.
#[derive(Clone, Copy)]
pub struct Pace {
    /// A key is handed out at once if there was no batch in the last `patience`. Otherwise it waits
    /// until nothing was added for `quiet`, but no longer than `patience` after the last batch.
    pub quiet: Duration,
    pub patience: Duration,
    /// The wait after a failure doubles from `first_retry` to `last_retry`.
    pub first_retry: Duration,
    pub last_retry: Duration,
}

/// The queue names in metrics. They match the Go controllers' where those have such a queue.
pub const NAMES: [&str; 8] =
    ["service", "service-status", "node", "node-status", "Nodes", "Routes", "Tagging", "Ranges"];

pub struct Queue<K> {
    name: &'static str,
    pace: Pace,
    due: BTreeMap<K, Instant>,
    running: HashMap<K, (Instant, Working)>,
    failures: Failures<K>,
    last_add: Instant,
    last_batch: Option<Instant>,
    metrics: Arc<Registry>,
    health: Health,
}

/// When finished work became due, and when it started.
pub struct Timing {
    pub due: Instant,
    pub started: Instant,
}

impl<K: Clone + Ord + Hash> Queue<K> {
    pub fn new(name: &'static str, pace: Pace, metrics: Arc<Registry>, health: Health) -> Self {
        use metrics::{QUEUE_ADDS, QUEUE_DEPTH, QUEUE_RETRIES, QUEUE_WAIT, QUEUE_WORK};
        for metric in [QUEUE_DEPTH, QUEUE_ADDS, QUEUE_RETRIES, QUEUE_WAIT, QUEUE_WORK] {
            metrics.declare(&metric, &[name]);
        }
        Self {
            name,
            pace,
            due: BTreeMap::new(),
            running: HashMap::new(),
            failures: Failures::default(),
            last_add: Instant::now(),
            last_batch: None,
            metrics,
            health,
        }
    }

    /// Makes `key` due now, cutting short any backoff.
    pub fn add(&mut self, key: K) {
        self.last_add = Instant::now();
        self.add_after(key, Duration::ZERO);
    }

    /// Makes `key` due after `delay`, unless it is due sooner.
    pub fn add_after(&mut self, key: K, delay: Duration) {
        let at = Instant::now() + delay.min(Duration::from_secs(24 * 3600));
        self.metrics.count(&metrics::QUEUE_ADDS, &[self.name]);
        self.due.entry(key).and_modify(|due| *due = at.min(*due)).or_insert(at);
    }

    /// Logs a failure without queuing the key again, and returns how many there were in a row.
    pub fn give_up(&mut self, key: K, subject: impl Display, error: &Error) -> u32 {
        self.failures.note(key, subject, error)
    }

    /// Logs a failure, queues the key again, and returns how many failures there were in a row.
    pub fn retry(&mut self, key: K, subject: impl Display, error: &Error) -> u32 {
        let failures = self.give_up(key.clone(), subject, error);
        let doubled = self.pace.first_retry.saturating_mul(2u32.saturating_pow(failures - 1));
        let backoff = doubled.min(self.pace.last_retry);
        self.metrics.count(&metrics::QUEUE_RETRIES, &[self.name]);
        self.add_after(key, backoff.max(error.retry_after().unwrap_or_default()));
        failures
    }

    /// Resets the key's backoff.
    pub fn succeeded(&mut self, key: &K) {
        self.failures.forget(key);
    }

    /// Drops the key, whether it is due, backing off or running.
    pub fn remove(&mut self, key: &K) {
        self.running.remove(key);
        self.due.remove(key);
        self.failures.forget(key);
    }

    /// Whether the key is due, now or later.
    pub fn contains(&self, key: &K) -> bool {
        self.due.contains_key(key)
    }

    /// When the next batch of `eligible` keys is due.
    pub fn next_batch(&self, eligible: impl Fn(&K) -> bool) -> Option<Instant> {
        let now = Instant::now();
        let depth = self.due.iter().filter(|&(key, &due)| due <= now && eligible(key)).count();
        self.metrics.record(&metrics::QUEUE_DEPTH, &[self.name], depth as f64);
        let first = *self.due.iter().filter(|(key, _)| eligible(key)).map(|(_, due)| due).min()?;
        let gathered = self
            .last_batch
            .map(|last| (self.last_add + self.pace.quiet).min(last + self.pace.patience));
        Some(gathered.map_or(first, |gathered| gathered.max(first)))
    }

    /// Takes the `eligible` keys that are due. Each counts as running until [`Queue::done`].
    pub fn take(&mut self, eligible: impl Fn(&K) -> bool) -> Vec<K> {
        let now = Instant::now();
        // Keys that failed together are due a moment apart. Retry them in one batch.
        let soon = now + self.pace.quiet.min(self.pace.first_retry / 2);
        let is_due = |key: &K, due: &mut Instant| *due <= soon && eligible(key);
        let taken: Vec<_> = self.due.extract_if(.., is_due).collect();
        self.last_batch = Some(now);
        let start = |(key, due): (K, Instant)| {
            self.metrics.record(&metrics::QUEUE_WAIT, &[self.name], due.elapsed().as_secs_f64());
            self.running.insert(key.clone(), (due, self.health.working(self.name)));
            key
        };
        taken.into_iter().map(start).collect()
    }

    /// Marks the work on a key as finished, whatever its result.
    pub fn done(&mut self, key: &K) -> Option<Timing> {
        let (due, working) = self.running.remove(key)?;
        let took = working.since.elapsed().as_secs_f64();
        self.metrics.record(&metrics::QUEUE_WORK, &[self.name], took);
        Some(Timing { due, started: working.since })
    }

    /// Ends the work on every key that is still running, such as those of deleted objects.
    pub fn end_batch(&mut self) {
        self.running.clear();
    }

    /// Ends the work on a key, and retries it if that failed.
    pub fn finish(&mut self, key: K, subject: impl Display, result: &Result<(), Error>) {
        self.done(&key);
        match result {
            Ok(()) => self.succeeded(&key),
            Err(error) => drop(self.retry(key, subject, error)),
        }
    }
}

/// Sleeps until `when`, or for ever.
pub async fn wake_at(when: Option<Instant>) {
    match when {
        Some(when) => tokio::time::sleep_until(when).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn millis(n: u64) -> Duration {
        Duration::from_millis(n)
    }

    fn queue() -> Queue<u32> {
        let pace = Pace {
            quiet: millis(100),
            patience: millis(1000),
            first_retry: millis(5000),
            last_retry: millis(300_000),
        };
        Queue::new("service", pace, Arc::new(Registry::new(&[]).unwrap()), Health::default())
    }

    fn wait(queue: &Queue<u32>) -> Duration {
        queue.next_batch(|_| true).unwrap() - Instant::now()
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_key_goes_at_once_and_a_burst_is_merged() {
        let mut queue = queue();
        queue.add(0);
        assert_eq!(wait(&queue), millis(0));
        queue.take(|_| true);
        for key in 1..20 {
            tokio::time::sleep(millis(50)).await;
            queue.add(key);
            assert_eq!(wait(&queue), millis(100.min(1000 - 50 * u64::from(key))));
        }
        assert_eq!(queue.take(|_| true).len(), 19);
    }

    #[tokio::test(start_paused = true)]
    async fn backoff_doubles_to_its_limit_and_obeys_the_cloud() {
        let mut queue = queue();
        let error = Error::transient("no");
        for seconds in [5, 10, 20, 40, 80, 160, 300, 300] {
            queue.retry(1, "one", &error);
            assert_eq!(wait(&queue).as_secs(), seconds);
            tokio::time::sleep(wait(&queue)).await;
            assert_eq!(queue.take(|_| true), [1]);
        }
        queue.succeeded(&1);
        queue.retry(1, "one", &error.with_retry_after(millis(42_000)));
        assert_eq!(wait(&queue).as_secs(), 42);
    }
}
