//! Rate limiting, retries and shared reads.

use std::time::Duration;

use std::sync::atomic::{AtomicU32, Ordering};

use cloud_api::{Error, ErrorKind};
use cloud_kit::{Failure, Limit, Retry, SharedRead, Throttle};
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::SECOND;

#[tokio::test(start_paused = true)]
async fn a_bucket_allows_its_size_at_once_and_then_its_rate() {
    let (throttle, began) = (Throttle::new(60 * SECOND), Instant::now());
    let call = async |_| {
        throttle.acquire("create", Limit::new(3, 1, 5 * SECOND)).await.unwrap();
        began.elapsed().as_secs()
    };

    assert_eq!(join_all((0..5).map(call)).await, [0, 0, 0, 5, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_back_only_its_key_and_a_long_one_is_an_error() {
    let (throttle, began) = (Throttle::new(60 * SECOND), Instant::now());
    throttle.pause("short", Limit::NONE, 7 * SECOND);
    throttle.pause("long", Limit::NONE, 100 * SECOND);

    for n in 0..100 {
        throttle.acquire(&n.to_string(), Limit::NONE).await.unwrap();
    }
    let error = throttle.acquire("long", Limit::NONE).await.unwrap_err();
    assert_eq!((error.kind(), error.retry_after()), (ErrorKind::Busy, Some(100 * SECOND)));
    throttle.acquire("short", Limit::NONE).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_retry_waits_as_the_cloud_asks_unless_that_is_too_long() {
    let attempts_and_seconds = async |failure: Failure| {
        let (attempts, began) = (AtomicU32::new(0), Instant::now());
        let attempt = || async {
            attempts.fetch_add(1, Ordering::SeqCst);
            Err::<(), _>(failure.clone())
        };
        Retry::new(3, SECOND, 30 * SECOND).run(attempt).await.unwrap_err();
        (attempts.into_inner(), began.elapsed().as_secs())
    };
    let busy = |wait| Failure::Retryable(Error::transient("busy").with_retry_after(wait));

    assert_eq!(attempts_and_seconds(busy(10 * SECOND)).await, (3, 20));
    assert_eq!(attempts_and_seconds(busy(31 * SECOND)).await, (1, 0));
    assert_eq!(attempts_and_seconds(Error::invalid("no").into()).await, (1, 0));
}

#[tokio::test(start_paused = true)]
async fn callers_share_a_read_only_if_it_began_after_they_came() {
    let (listing, reads) = (SharedRead::new(SECOND / 4), AtomicU32::new(0));
    let get = async |delay| {
        sleep(delay).await;
        let read = async {
            let number = reads.fetch_add(1, Ordering::SeqCst);
            sleep(SECOND).await;
            Ok(number)
        };
        *listing.get(Instant::now(), read).await.unwrap().value
    };

    let numbers = join_all([0, 0, 1, 2].map(|quarters| get(quarters * SECOND / 4))).await;

    assert_eq!(numbers, [0, 0, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn calls_of_low_priority_leave_half_of_the_bucket_and_wait_for_all_others() {
    let throttle = Throttle::new(Duration::from_secs(60));
    let (limit, began) = (Limit::new(10, 1, Duration::from_secs(1)), Instant::now());
    for _ in 0..5 {
        throttle.acquire_spare("reads", limit).await.unwrap();
    }
    let spare = async {
        throttle.acquire_spare("reads", limit).await.unwrap();
        began.elapsed().as_secs()
    };
    let others = async {
        let mut times = Vec::new();
        for _ in 0..8 {
            throttle.acquire("reads", limit).await.unwrap();
            times.push(began.elapsed().as_secs());
        }
        times
    };

    assert_eq!(tokio::join!(spare, others), (9, vec![0, 0, 0, 0, 0, 1, 2, 3]));
}
