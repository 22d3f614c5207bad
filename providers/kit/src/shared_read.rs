//! Shares one list call among concurrent callers.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::Result;
use tokio::time::{Instant, sleep_until};

/// The result of a read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Reading<T> {
    /// When the read began. [`Overlay`](crate::Overlay) needs this.
    pub began: Instant,
    /// What it showed.
    pub value: Arc<T>,
}

/// A cached list call, shared by all callers for whom it is recent enough. Errors are shared too.
#[derive(Debug)]
pub struct SharedRead<T> {
    spacing: Duration,
    last: tokio::sync::Mutex<Option<(Instant, Result<Arc<T>>)>>,
}

impl<T> SharedRead<T> {
    /// Two reads begin at least `spacing` apart, so that a burst of callers shares a few of them.
    pub fn new(spacing: Duration) -> Self {
        Self { spacing, last: tokio::sync::Mutex::new(None) }
    }

    /// The result of a read that began after `since`. `read` runs only if there is none.
    ///
    /// # Errors
    ///
    /// That of the read.
    pub async fn get(
        &self,
        since: Instant,
        read: impl Future<Output = Result<T>>,
    ) -> Result<Reading<T>> {
        let mut last = self.last.lock().await;
        let (began, result) = match &*last {
            Some((began, result)) if *began > since => (*began, result.clone()),
            older => {
                let spaced = older.as_ref().map_or(since, |(began, _)| *began + self.spacing);
                // A clock that is coarse or paused may still show `since`.
                let earliest = spaced.max(since + Duration::from_nanos(1));
                if Instant::now() < earliest {
                    sleep_until(earliest).await;
                }
                let began = Instant::now();
                last.insert((began, read.await.map(Arc::new))).clone()
            }
        };
        result.map(|value| Reading { began, value })
    }
}
