//! Retries a call with exponential backoff and jitter.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use cloud_api::{Error, Result};

/// A failed attempt. `?` on a [`cloud_api::Error`] gives [`Failure::Final`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// The same call would fail again.
    Final(Error),
    /// The same call may work later, but not before [`Error::retry_after`].
    Retryable(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// A retry policy: the number of attempts and the backoff between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retry {
    attempts: usize,
    first_wait: Duration,
    longest_wait: Duration,
}

impl Retry {
    /// Up to `attempts` calls. The wait starts at `first_wait` and doubles, and jitter adds up to
    /// as much again. If the cloud asks for a wait over `longest_wait`, its error is returned.
    pub const fn new(attempts: usize, first_wait: Duration, longest_wait: Duration) -> Self {
        Self { attempts, first_wait, longest_wait }
    }

    /// Calls `attempt` until it works.
    ///
    /// # Errors
    ///
    /// That of the last attempt.
    pub async fn run<T, F>(self, attempt: impl FnMut() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let backoff = ExponentialBuilder::new()
            .with_min_delay(self.first_wait)
            .with_max_delay(self.longest_wait)
            .with_max_times(self.attempts.saturating_sub(1))
            .with_jitter();
        let wait = |failure: &Failure, backoff: Option<Duration>| {
            let Failure::Retryable(error) = failure else { return None };
            let asked = error.retry_after().unwrap_or_default();
            backoff.filter(|_| asked <= self.longest_wait).map(|backoff| backoff.max(asked))
        };
        let outcome = attempt.retry(backoff).sleep(tokio::time::sleep).adjust(wait).await;
        outcome.map_err(|(Failure::Final(error) | Failure::Retryable(error))| error)
    }
}
