//! A token bucket and a pause for each of a cloud's rate limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// The size and refill rate of a token bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    size: u32,
    /// The time to refill one token.
    interval: Duration,
}

impl Limit {
    /// No bucket: only a [pause](Throttle::pause) holds calls back.
    pub const NONE: Self = Self { size: 1, interval: Duration::ZERO };

    /// A bucket of `size` tokens that gains `refill` of them in each `period`.
    pub const fn new(size: u32, refill: u32, period: Duration) -> Self {
        match period.checked_div(refill) {
            Some(interval) => Self { size, interval },
            None => Self::NONE,
        }
    }

    /// The time to refill all tokens but one.
    fn slack(self) -> Duration {
        self.interval * self.size.saturating_sub(1)
    }
}

#[derive(Debug)]
struct Times {
    full_at: Instant,
    paused_until: Instant,
}

#[derive(Debug)]
struct Bucket {
    times: Mutex<Times>,
    /// Serves callers in order.
    queue: tokio::sync::Mutex<()>,
    /// A separate queue for low-priority callers, so that they block no others.
    low_priority: tokio::sync::Mutex<()>,
}

/// Rate limits calls by key. A key names one of the cloud's limits, such as an API action or a
/// resource.
#[derive(Debug)]
pub struct Throttle {
    longest_pause: Duration,
    buckets: Mutex<HashMap<String, Arc<Bucket>>>,
}

impl Throttle {
    /// A call that would wait for a pause longer than `longest_pause` fails instead, so that its
    /// caller can report the throttling.
    pub fn new(longest_pause: Duration) -> Self {
        Self { longest_pause, buckets: Mutex::default() }
    }

    /// Waits until the key is not paused and has a token, and takes it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Busy`], with the time that is left, if the pause is too long to wait for.
    pub async fn acquire(&self, key: &str, limit: Limit) -> Result<()> {
        let bucket = self.bucket(key);
        let _first = bucket.queue.lock().await;
        self.take(key, &bucket, limit).await
    }

    /// Like [`Throttle::acquire`], at low priority: it takes a token only while the bucket is over
    /// half full, so it never takes one that another caller is waiting for.
    ///
    /// # Errors
    ///
    /// As for [`Throttle::acquire`].
    pub async fn acquire_spare(&self, key: &str, limit: Limit) -> Result<()> {
        let bucket = self.bucket(key);
        let _first = bucket.low_priority.lock().await;
        self.take(key, &bucket, Limit { size: limit.size / 2, ..limit }).await
    }

    async fn take(&self, key: &str, bucket: &Bucket, limit: Limit) -> Result<()> {
        loop {
            let wait = {
                let mut times = bucket.times.lock();
                let now = Instant::now();
                let pause = times.paused_until - now;
                if pause > self.longest_pause {
                    let message = format!("{key} is throttled for {}s more", pause.as_secs());
                    return Err(Error::new(ErrorKind::Busy, message).with_retry_after(pause));
                }
                let wait = pause.max(times.full_at - (now + limit.slack()));
                if wait.is_zero() {
                    times.full_at = times.full_at.max(now) + limit.interval;
                    return Ok(());
                }
                wait
            };
            sleep(wait).await;
        }
    }

    /// Records that the cloud has throttled a call. Calls with this key wait for `length`, and the
    /// bucket then restarts with one token.
    pub fn pause(&self, key: &str, limit: Limit, length: Duration) {
        let bucket = self.bucket(key);
        let mut times = bucket.times.lock();
        times.paused_until = times.paused_until.max(Instant::now() + length);
        times.full_at = times.full_at.max(times.paused_until + limit.slack());
    }

    fn bucket(&self, key: &str) -> Arc<Bucket> {
        let mut buckets = self.buckets.lock();
        if let Some(bucket) = buckets.get(key) {
            return bucket.clone();
        }
        let now = Instant::now();
        // A full bucket that nobody waits for is the same as a new one.
        if buckets.len() == buckets.capacity() {
            buckets.retain(|_, bucket| {
                Arc::strong_count(bucket) > 1 || bucket.times.lock().full_at > now
            });
        }
        let times = Mutex::new(Times { full_at: now, paused_until: now });
        let bucket =
            Arc::new(Bucket { times, queue: Default::default(), low_priority: Default::default() });
        buckets.insert(key.to_owned(), bucket.clone());
        bucket
    }
}
