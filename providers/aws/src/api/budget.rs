//! The share of an API's rate limit that this process may use.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// A token bucket that serves its callers in order.
pub(super) struct Budget {
    /// The time that one token takes to come back.
    interval: Duration,
    /// The time that all but one take.
    slack: Duration,
    /// When the bucket is full again.
    full_at: parking_lot::Mutex<Instant>,
    queue: tokio::sync::Mutex<()>,
}

impl Budget {
    /// Nine tenths of a limit of AWS, which leaves room for the rest of the account.
    pub fn below(burst: u32, per_second: u32) -> Arc<Self> {
        let interval = Duration::from_secs(10) / (per_second * 9);
        Arc::new(Self {
            interval,
            slack: interval * (burst * 9 / 10 - 1),
            full_at: parking_lot::Mutex::new(Instant::now()),
            queue: tokio::sync::Mutex::new(()),
        })
    }

    /// Waits for a token and takes it.
    pub async fn spend(&self) {
        let _first = self.queue.lock().await;
        loop {
            let now = Instant::now();
            let wait = {
                let mut full_at = self.full_at.lock();
                let wait = full_at.saturating_duration_since(now + self.slack);
                if wait.is_zero() {
                    *full_at = now.max(*full_at) + self.interval;
                    return;
                }
                wait
            };
            sleep_until(now + wait).await;
        }
    }

    /// After AWS has throttled one caller, lets nobody call for `wait` and then starts slowly.
    pub fn pause(&self, wait: Duration) {
        let mut full_at = self.full_at.lock();
        *full_at = (Instant::now() + wait + self.slack).max(*full_at);
    }
}
