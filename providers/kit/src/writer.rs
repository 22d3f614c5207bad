//! Serialises the writes to each resource, and batches the requests that are waiting.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cloud_api::{Error, Result};
use futures::channel::oneshot;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use crate::bisection::Bisection;

/// How requests for one resource become one write.
pub trait MergedWrite<Request, Answer>: Sync {
    /// Applies all the requests, and returns their results in order. It must be idempotent.
    ///
    /// # Errors
    ///
    /// If the write as a whole fails.
    fn write(
        &self,
        resource: &str,
        requests: &[Request],
    ) -> impl Future<Output = Result<Vec<Result<Answer>>>> + Send;

    /// Whether the cloud rejected the content, so that the write may succeed without some requests.
    fn is_refusal(&self, error: &Error) -> bool;

    /// Whether the error names this request, which shortens the bisection.
    fn blames(&self, _error: &Error, _request: &Request) -> bool {
        false
    }

    /// The minimum time from the start of a write of this many requests to the start of the next. A
    /// burst then needs fewer calls.
    fn spacing(&self, _requests: usize) -> Duration {
        Duration::ZERO
    }
}

type Waiting<Request, Answer> = (Request, oneshot::Sender<Result<Answer>>);

struct Queue<Request, Answer> {
    waiting: Mutex<Vec<Waiting<Request, Answer>>>,
    /// Holds the earliest start of the next write.
    turn: tokio::sync::Mutex<Option<Instant>>,
}

/// Makes one write at a time for each resource; different resources are written concurrently.
/// Requests that arrive during a write are batched into the next. If the cloud rejects a batch, it
/// is bisected until each request has succeeded or has been rejected on its own.
///
/// It spawns no task: one of the callers makes the write, and another takes over if it is dropped.
pub struct Writer<Request, Answer> {
    queues: Mutex<HashMap<String, Weak<Queue<Request, Answer>>>>,
    patience: Option<Duration>,
}

impl<Request, Answer> Default for Writer<Request, Answer> {
    fn default() -> Self {
        Self { queues: Mutex::default(), patience: None }
    }
}

impl<Request: Clone, Answer> Writer<Request, Answer> {
    /// Lets the next write start once the current one has taken this long, so that a hung call
    /// blocks no other. Use it only if the writes are deltas that are safe to run concurrently.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    /// Waits for a write of `resource` that includes `request`.
    ///
    /// # Errors
    ///
    /// If this request is rejected, or the whole write fails.
    pub async fn submit(
        &self,
        resource: &str,
        request: Request,
        merged: &impl MergedWrite<Request, Answer>,
    ) -> Result<Answer> {
        let queue = self.queue(resource);
        loop {
            let (sender, mut answer) = oneshot::channel();
            queue.waiting.lock().push((request.clone(), sender));
            let mut turn = tokio::select! {
                biased;
                answer = &mut answer => match answer {
                    Ok(answer) => return answer,
                    // The caller that was making the write was dropped.
                    Err(oneshot::Canceled) => continue,
                },
                turn = queue.turn.lock() => turn,
            };
            if let Some(start) = turn.filter(|start| *start > Instant::now()) {
                sleep_until(start).await;
            }
            // Lets other callers that are ready to run join this batch.
            tokio::task::yield_now().await;
            let waiting = std::mem::take(&mut *queue.waiting.lock());
            *turn = Some(Instant::now() + merged.spacing(waiting.len()));
            let mut write = pin!(write_all(resource, waiting, merged));
            if timeout(self.patience.unwrap_or(Duration::MAX), &mut write).await.is_err() {
                drop(turn);
                write.await;
            }
            if let Ok(answer) = answer.await {
                return answer;
            }
        }
    }

    fn queue(&self, resource: &str) -> Arc<Queue<Request, Answer>> {
        let mut queues = self.queues.lock();
        queues.get(resource).and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = Arc::new(Queue { waiting: Mutex::default(), turn: Default::default() });
            queues.retain(|_, other| other.strong_count() > 0);
            queues.insert(resource.to_owned(), Arc::downgrade(&queue));
            queue
        })
    }
}

async fn write_all<Request: Clone, Answer>(
    resource: &str,
    all: Vec<Waiting<Request, Answer>>,
    merged: &impl MergedWrite<Request, Answer>,
) {
    let mut bisection = Bisection::default();
    let mut first = Some(all);
    while let Some(mut group) = first.take().or_else(|| bisection.pop()) {
        group.retain(|(_, sender)| !sender.is_canceled());
        if group.is_empty() {
            continue;
        }
        let requests: Vec<_> = group.iter().map(|(request, _)| request.clone()).collect();
        let mut answers = match merged.write(resource, &requests).await {
            Ok(answers) => answers.into_iter(),
            Err(error) if group.len() > 1 && merged.is_refusal(&error) => {
                bisection.split(group, |(request, _)| merged.blames(&error, request));
                continue;
            }
            Err(error) => group.iter().map(|_| Err(error.clone())).collect::<Vec<_>>().into_iter(),
        };
        for (_, sender) in group {
            let missing = || {
                Err(Error::transient(format!(
                    "the write of {resource} returned no result for this request"
                )))
            };
            drop(sender.send(answers.next().unwrap_or_else(missing)));
        }
    }
}
