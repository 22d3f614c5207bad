//! Two ways for concurrent syncs to share one call. Neither spawns a task, so dropping a sync
//! ends its work.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::Result;
use futures::channel::oneshot;
use tokio::time::{Instant, sleep_until};

/// The least time between two reads of one listing, so that a burst shares them.
const SPACING: Duration = Duration::from_millis(250);

type Reading<T> = (Instant, Result<Arc<T>>);

/// A listing that is read once for all who can accept its age. A failure is shared too.
pub(crate) struct Listing<T>(tokio::sync::Mutex<Option<Reading<T>>>);

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self(tokio::sync::Mutex::new(None))
    }
}

impl<T> Listing<T> {
    /// The result of a `read` that began after `since`.
    pub async fn get(
        &self,
        since: Instant,
        read: impl Future<Output = Result<T>>,
    ) -> Result<Arc<T>> {
        let mut last = self.0.lock().await;
        match &*last {
            Some((began, result)) if *began > since => return result.clone(),
            Some((began, _)) => sleep_until(*began + SPACING).await,
            None => {}
        }
        if Instant::now() <= since {
            sleep_until(since + Duration::from_millis(1)).await;
        }
        let began = Instant::now();
        let result = read.await.map(Arc::new);
        *last = Some((began, result.clone()));
        result
    }
}

/// Serves all waiting questions in one turn, one turn at a time. `S` is kept between turns.
pub(crate) struct Turns<Q, A, S = ()> {
    waiting: parking_lot::Mutex<Vec<(Q, oneshot::Sender<A>)>>,
    turn: tokio::sync::Mutex<(S, Option<Instant>)>,
}

impl<Q, A, S: Default> Default for Turns<Q, A, S> {
    fn default() -> Self {
        Self { waiting: parking_lot::Mutex::default(), turn: tokio::sync::Mutex::default() }
    }
}

/// Answers a turn's questions.
pub(crate) trait Serve<Q, A, S>: Sync {
    /// One answer for each question, in order. Setting `rest` delays the next turn until then.
    fn serve(
        &self,
        questions: Vec<Q>,
        state: &mut S,
        rest: &mut Option<Instant>,
    ) -> impl Future<Output = Vec<A>> + Send;
}

impl<Q: Clone, A, S> Turns<Q, A, S> {
    /// Waits for a turn that answers `question`, and runs that turn if nobody else does.
    pub async fn ask(&self, question: Q, server: &impl Serve<Q, A, S>) -> A {
        loop {
            let (sender, mut answer) = oneshot::channel();
            self.waiting.lock().push((question.clone(), sender));
            let mut turn = tokio::select! {
                biased;
                answer = &mut answer => match answer {
                    Ok(answer) => return answer,
                    // Whoever ran the turn was dropped.
                    Err(oneshot::Canceled) => continue,
                },
                turn = self.turn.lock() => turn,
            };
            let (state, rest) = &mut *turn;
            match *rest {
                Some(rest) if rest > Instant::now() => sleep_until(rest).await,
                // Lets the rest of the batch join in.
                _ => tokio::task::yield_now().await,
            }
            let waiting = std::mem::take(&mut *self.waiting.lock());
            let (questions, senders): (Vec<_>, Vec<_>) =
                waiting.into_iter().filter(|(_, sender)| !sender.is_canceled()).unzip();
            for (sender, answer) in
                senders.into_iter().zip(server.serve(questions, state, rest).await)
            {
                drop(sender.send(answer));
            }
            if let Ok(answer) = answer.await {
                return answer;
            }
        }
    }
}
