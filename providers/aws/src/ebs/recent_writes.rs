//! This process's recent writes, to correct EC2's eventually consistent reads.

use std::collections::HashMap;
use std::time::Duration;

use cloud_kit::{Observed, Overlay};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

const MISSING_ID_TTL: Duration = Duration::from_secs(24 * 3600);

/// Keys that are remembered for a while.
pub(super) struct Recent(Overlay<String, ()>);

impl Recent {
    pub fn new(length: Duration) -> Self {
        Self(Overlay::new(length))
    }

    pub fn insert(&self, key: &str) {
        self.0.record(key.into(), Some(()));
    }

    pub fn contains(&self, key: &str, at: Instant) -> bool {
        self.0.view(&key.into(), None, at) != Observed::Absent
    }
}

pub(super) struct RecentWrites {
    pub read_lag: Duration,
    pub started: Instant,
    /// The volumes that this process has just created. No other process has used them.
    pub created: Recent,
    /// The volumes and snapshots that it has deleted.
    pub deleted: Recent,
    /// When each id was first missing from a read.
    missed: Mutex<HashMap<String, Instant>>,
}

impl RecentWrites {
    pub fn new(read_lag: Duration) -> Self {
        Self {
            read_lag,
            started: Instant::now(),
            created: Recent::new(read_lag),
            deleted: Recent::new(read_lag),
            missed: Mutex::default(),
        }
    }

    /// Whether a read that started at `began` shows all that another process did to the volume
    /// before this one `took_over`.
    pub fn shows_former_writes(&self, id: &str, took_over: Instant, began: Instant) -> bool {
        began >= took_over + self.read_lag || self.created.contains(id, began)
    }

    /// Whether a resource that is missing from a read started at `began` does not exist. An id
    /// shows that it once existed, so it must have been missing for the whole read lag.
    pub fn is_surely_absent(&self, id: &str, began: Instant) -> bool {
        // EC2 makes ids of 8 or 17 hex digits only.
        let digits = id.split_once('-').map_or(id, |(_, digits)| digits);
        if ![8, 17].contains(&digits.len()) || !digits.bytes().all(|b| b.is_ascii_hexdigit()) {
            return true;
        }
        let mut missed = self.missed.lock();
        missed.retain(|_, first| first.elapsed() < MISSING_ID_TTL);
        began >= *missed.entry(id.into()).or_insert(began) + self.read_lag
    }
}

/// Waits before the next poll. The wait grows with the time since the `first` poll.
pub(super) async fn pause(first: Instant) {
    sleep((first.elapsed() / 10).clamp(Duration::from_millis(200), Duration::from_secs(10))).await;
}
