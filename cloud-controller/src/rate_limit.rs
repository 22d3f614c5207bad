//! A token bucket, as flags describe it.

use std::time::Duration;

use cloud_kit::{Limit, Throttle};

/// Allows `burst` calls at once and `rate` a second after that, in FIFO order.
pub(crate) struct RateLimit {
    throttle: Throttle,
    limit: Limit,
    burst: u32,
}

impl RateLimit {
    /// `None` unless both numbers are positive.
    pub fn new(rate: f64, burst: u32) -> Option<Self> {
        let interval = Duration::try_from_secs_f64(1.0 / rate).ok().filter(|_| burst > 0)?;
        let limit = Limit::new(burst, 1, interval.min(Duration::from_secs(3600)));
        Some(Self { throttle: Throttle::new(Duration::MAX), limit, burst })
    }

    pub fn burst(&self) -> usize {
        self.burst as usize
    }

    /// Waits for one token.
    pub async fn take(&self) {
        // Only a pause makes this fail, and nothing pauses it.
        drop(self.throttle.acquire("", self.limit).await);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_goes_at_once_and_the_rest_at_the_rate() {
        let limit = RateLimit::new(10.0, 5).unwrap();
        let started = Instant::now();
        futures::future::join_all((0..5).map(|_| limit.take())).await;
        assert_eq!(started.elapsed(), Duration::ZERO);
        futures::future::join_all((0..20).map(|_| limit.take())).await;
        assert_eq!(started.elapsed(), Duration::from_secs(2));
    }

    #[test]
    fn a_rate_that_is_not_positive_is_no_limit() {
        assert!([0.0, -1.0, f64::NAN].into_iter().all(|rate| RateLimit::new(rate, 5).is_none()));
    }
}
