//! One pause for all callers when Resource Manager throttles, or is about to.

use std::time::Duration;

use cloud_api::{Error, ErrorKind, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

/// A call that would wait longer fails, so that its Service can say why.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// The calls that are left to the subscription's other clients.
const RESERVE: u64 = 10;
const REFILL_PAUSE: Duration = Duration::from_secs(1);

/// The allowance of one class of calls: reads, writes or deletes.
#[derive(Default)]
pub(super) struct Budget {
    paused_until: Mutex<Option<Instant>>,
}

impl Budget {
    /// Waits until calls may be made.
    pub(super) async fn admit(&self) -> Result<()> {
        loop {
            let until = *self.paused_until.lock();
            let wait = until.map(|until| until - Instant::now()).unwrap_or_default();
            if wait.is_zero() {
                return Ok(());
            }
            if wait > LONGEST_WAIT {
                let message = format!("Azure throttles these calls for {}s more", wait.as_secs());
                return Err(Error::new(ErrorKind::Busy, message).with_retry_after(wait));
            }
            tokio::time::sleep(wait).await;
        }
    }

    pub(super) fn pause(&self, length: Duration) {
        let mut until = self.paused_until.lock();
        *until = (*until).max(Some(Instant::now() + length));
    }

    /// Takes note of how many calls Azure says are left.
    pub(super) fn note_remaining(&self, calls: u64) {
        if calls < RESERVE {
            self.pause(REFILL_PAUSE);
        }
    }
}
