//! Schedules repeat syncs after a change, because the change may have been based on stale reads.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

/// The pending confirmation syncs, by key.
///
/// A change is followed by three: after 1/30 of the read lag, 1/5 of it, and all of it. The last
/// one therefore has consistent reads. Each time is rounded up to a fixed interval, so that keys
/// which changed at about the same time share one batch of reads.
pub struct Confirmations<K> {
    read_lag: Duration,
    origin: Instant,
    /// The times of the syncs, latest first.
    passes: BTreeMap<K, Vec<Instant>>,
}

impl<K: Ord + Clone> Confirmations<K> {
    /// With a `read_lag` of zero there is nothing to confirm.
    pub fn new(read_lag: Duration) -> Self {
        Self { read_lag, origin: Instant::now(), passes: BTreeMap::new() }
    }

    /// Starts the key's passes again from now.
    pub fn restart(&mut self, key: K) {
        let lag = self.read_lag;
        if !lag.is_zero() {
            let passes = [(lag, lag / 10), (lag / 5, lag / 10), (lag / 30, lag / 30)];
            self.passes.insert(key, passes.map(|(delay, grid)| self.after(delay, grid)).into());
        }
    }

    fn after(&self, delay: Duration, grid: Duration) -> Instant {
        let earliest = self.origin.elapsed() + delay;
        let past_the_grid = earliest.as_nanos().checked_rem(grid.as_nanos()).unwrap_or(0);
        self.origin + earliest + grid - Duration::from_nanos_u128(past_the_grid)
    }

    pub fn remove(&mut self, key: &K) {
        self.passes.remove(key);
    }

    /// Whether a pass is still to come.
    pub fn contains(&self, key: &K) -> bool {
        self.passes.contains_key(key)
    }

    /// When the next pass is due.
    pub fn next_due(&self) -> Option<Instant> {
        self.passes.values().filter_map(|passes| passes.last()).min().copied()
    }

    /// The keys that have a pass due now, in order.
    pub fn take_due(&mut self) -> Vec<K> {
        let now = Instant::now();
        let mut due = Vec::new();
        self.passes.retain(|key, passes| {
            if passes.last().is_some_and(|&first| first <= now) {
                due.push(key.clone());
                passes.retain(|&at| at > now);
            }
            !passes.is_empty()
        });
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn changes_close_in_time_share_three_passes_and_the_last_is_after_the_lag() {
        let began = Instant::now();
        let mut confirmations = Confirmations::new(Duration::from_secs(300));
        for key in ["a", "b"] {
            tokio::time::sleep(Duration::from_secs(2)).await;
            confirmations.restart(key);
        }
        let mut passes = Vec::new();
        while let Some(at) = confirmations.next_due() {
            tokio::time::sleep_until(at).await;
            passes.push((began.elapsed().as_secs(), confirmations.take_due().len()));
        }
        assert_eq!(passes, [(20, 2), (90, 2), (330, 2)]);
    }
}
