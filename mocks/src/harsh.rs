//! Settings for a fake's eventual consistency and slow state transitions.

use std::time::Duration;

use tokio::time::Instant;

/// The settings of [`MockCloud::make_harsh`](crate::cloud::MockCloud::make_harsh).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Harshness {
    /// The greatest age of a read.
    pub read_lag: Duration,
    /// How long a state such as `provisioning`, `initial` or `draining` lasts.
    pub slow_states: Duration,
    /// Seeds the random age of each read.
    pub seed: u64,
}

impl Harshness {
    /// The delays that the clouds' documentation allows, for a paused clock.
    pub const SEARCH: Self =
        Self { read_lag: Duration::from_secs(300), slow_states: Duration::from_secs(90), seed: 0 };

    /// The same behaviour with delays short enough for a real clock.
    pub const REAL_TIME: Self =
        Self { read_lag: Duration::from_secs(2), slow_states: Duration::from_secs(2), seed: 0 };
}

/// Picks a random age for each read of each resource, so a later read can show an earlier state.
/// The default does not lag.
#[derive(Clone, Debug)]
pub struct Lag {
    longest: Duration,
    rng: fastrand::Rng,
}

impl Default for Lag {
    fn default() -> Self {
        Self::new(Duration::ZERO, 0)
    }
}

impl Lag {
    /// Reads of up to this age.
    pub fn new(longest: Duration, seed: u64) -> Self {
        Self { longest, rng: fastrand::Rng::with_seed(seed) }
    }

    /// The greatest age of a read. Older versions of a resource need not be kept.
    pub fn longest(&self) -> Duration {
        self.longest
    }

    /// The age of one read of one resource. A third are current, a third are as old as they can
    /// be, and the rest lie between.
    pub fn age(&mut self) -> Duration {
        match self.rng.u8(..3) {
            0 => Duration::ZERO,
            1 => self.longest,
            _ => self.longest.mul_f64(self.rng.f64()),
        }
    }

    /// The version that one read shows, out of a resource's versions with the times at which they
    /// were written, the oldest first. `None` if the read is older than all of them.
    pub fn pick<'a, T>(&mut self, versions: &'a [(Instant, T)], now: Instant) -> Option<&'a T> {
        let age = self.age();
        versions.iter().rev().find(|(written, _)| *written + age <= now).map(|(_, value)| value)
    }
}
