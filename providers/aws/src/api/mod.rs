//! Every call to AWS goes through here, for rate limiting, timeouts, retries and metrics.

mod clients;
mod ebs_metrics;
mod ec2_values;
mod errors;
pub(crate) mod imds;
mod limits;
mod role;
mod trust;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use cloud_api::{Error, ErrorKind, Fence, Metric, MetricKind, Metrics, Result};
use cloud_kit::{Failure, Limit, Retry, Throttle};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

pub(crate) use self::clients::Apis;
pub(crate) use self::ebs_metrics::EBS_METRICS;
use self::ebs_metrics::EbsMetrics;
pub(crate) use self::ec2_values::{FILTER_VALUES, ec2_tags, filter, from_ec2_tags, text};
pub(crate) use self::errors::{Tolerate, causes, may_have_worked, of_unknown_outcome};
use self::limits::Bucket;

const DEADLINE: Duration = Duration::from_secs(30);
/// A call that would wait longer fails instead, so that its caller can report the throttling.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const FIRST_BACKOFF: Duration = Duration::from_millis(200);
const RETRY: Retry = Retry::new(4, FIRST_BACKOFF, LONGEST_WAIT);
const ONCE: Retry = Retry::new(1, FIRST_BACKOFF, LONGEST_WAIT);

tokio::task_local! {
    static WANTED: watch::Receiver<()>;
    static LOW_PRIORITY: ();
}

/// Runs `calls` at low priority: they use only the rate limit tokens that others leave.
pub(crate) async fn at_low_priority<T>(calls: impl Future<Output = T>) -> T {
    LOW_PRIORITY.scope((), calls).await
}

/// Runs `calls`, but starts no further attempt once the sender of `wanted` is dropped. Waiting for
/// a rate limit token can take minutes, and by then the Service may have changed.
pub(crate) async fn unless_superseded<T>(
    wanted: watch::Receiver<()>,
    calls: impl Future<Output = T>,
) -> T {
    WANTED.scope(wanted, calls).await
}

async fn superseded() -> Error {
    match WANTED.try_with(Clone::clone) {
        Ok(mut wanted) => while wanted.changed().await.is_ok() {},
        Err(_) => std::future::pending().await,
    }
    Error::new(ErrorKind::Busy, "the call is no longer wanted")
}

const DURATION: Metric = Metric::new(
    MetricKind::Histogram,
    "cloudprovider_aws_api_request_duration_seconds",
    &["request"],
    "Time that successful AWS requests took.",
);
const ERRORS: Metric = Metric::new(
    MetricKind::Counter,
    "cloudprovider_aws_api_request_errors",
    &["request"],
    "AWS requests that failed.",
);
const THROTTLED: Metric = Metric::new(
    MetricKind::Counter,
    "cloudprovider_aws_api_throttled_requests_total",
    &["operation_name"],
    "AWS requests that were throttled.",
);
const STATUS: Metric = Metric::new(
    MetricKind::Counter,
    "cloudprovider_aws_api_response_status_total",
    &["service", "operation", "status_code"],
    "AWS responses with an error status.",
);
pub(crate) const METRICS: &[Metric] = &[DURATION, ERRORS, THROTTLED, STATUS];

/// One API's client, which can be used only through [`Api::call`].
pub(crate) struct Api<C> {
    client: C,
    middleware: Middleware,
}

struct Middleware {
    /// The SDK's name for the API.
    service: &'static str,
    /// The prefix of its IAM actions.
    iam: &'static str,
    throttle: Arc<Throttle>,
    metrics: Arc<dyn Metrics>,
    /// Recorded in place of the controller's metrics.
    ebs_metrics: Option<EbsMetrics>,
    fence: Fence,
}

impl<C: Sync> Api<C> {
    /// Makes the request that `send` builds. A write may be sent again after a lost reply.
    pub async fn call<T, E, F>(&self, operation: &str, send: impl Fn(&C) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.send(RETRY, operation, send).await
    }

    /// Makes a request without retries, for an operation that has no idempotency token.
    pub async fn call_once<T, E, F>(&self, operation: &str, send: impl Fn(&C) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.send(ONCE, operation, send).await
    }

    async fn send<T, E, F>(
        &self,
        retry: Retry,
        operation: &str,
        send: impl Fn(&C) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let middleware = &self.middleware;
        let writes = !operation.starts_with("Describe");
        let bucket = Bucket::of(middleware.service, operation);
        let unanswered = AtomicBool::new(false);
        let attempt = || async {
            middleware.admit(&bucket, writes).await?;
            let began = Instant::now();
            let failure = match timeout(DEADLINE, Box::pin(send(&self.client))).await {
                Ok(Ok(output)) => {
                    middleware.succeeded(operation, began);
                    return Ok(output);
                }
                Ok(Err(error)) => errors::Failure::of(&error),
                Err(_) => errors::Failure::timed_out(DEADLINE),
            };
            let error = middleware.failed(operation, &bucket, &failure);
            unanswered.fetch_or(writes && may_have_worked(&error), Ordering::Relaxed);
            Err(if failure.is_retryable() {
                Failure::Retryable(error)
            } else {
                Failure::Final(error)
            })
        };
        let outcome = retry.run(attempt).await;
        outcome.map_err(
            |error| if unanswered.into_inner() { of_unknown_outcome(&error) } else { error },
        )
    }

    /// Reads all pages. `send` takes a page token, and `open` returns a page's items and the next
    /// token.
    pub async fn list<T, I, E, F>(
        &self,
        operation: &str,
        send: impl Fn(&C, Option<String>) -> F,
        open: impl Fn(T) -> (Vec<I>, Option<String>),
    ) -> Result<Vec<I>>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let mut all = Vec::new();
        let mut token = None;
        loop {
            let (items, next) = open(self.call(operation, |c| send(c, token.clone())).await?);
            all.extend(items);
            match next.filter(|next| !next.is_empty()) {
                None => return Ok(all),
                next if next == token => {
                    return Err(Error::transient(format!("{operation} repeats a page")));
                }
                next => token = next,
            }
        }
    }
}

impl Middleware {
    fn succeeded(&self, operation: &str, began: Instant) {
        let took = began.elapsed();
        tracing::trace!(self.service, operation, ?took, "called AWS");
        match self.ebs_metrics {
            Some(ebs) => ebs.succeeded(&*self.metrics, operation, took),
            None => {
                self.metrics.record(&DURATION, &[&request_label(operation)], took.as_secs_f64())
            }
        }
    }

    /// Waits until the call may be sent.
    async fn admit(&self, bucket: &Bucket, writes: bool) -> Result<()> {
        let token = async {
            self.throttle.acquire(self.service, Limit::NONE).await?;
            if LOW_PRIORITY.try_get().is_ok() {
                return self.throttle.acquire_spare(&bucket.key, bucket.limit).await;
            }
            self.throttle.acquire(&bucket.key, bucket.limit).await
        };
        tokio::select! {
            biased;
            error = superseded() => return Err(error),
            token = token => token?,
        }
        // Nothing was sent, so the outcome is known.
        let closed = |error: Error| Error::new(ErrorKind::Busy, error.to_string());
        if writes { self.fence.check().map_err(closed) } else { Ok(()) }
    }

    fn count(&self, operation: &str, failure: &errors::Failure, code: Option<&str>) {
        if let Some(ebs) = self.ebs_metrics {
            if let Some(code) = code {
                ebs.refused(&*self.metrics, operation, code, failure.throttled());
            }
            return;
        }
        self.metrics.record(&ERRORS, &[&request_label(operation)], 1.0);
        if let Some(status) = failure.status {
            self.metrics.record(&STATUS, &[self.service, operation, &status.to_string()], 1.0);
        }
        if failure.throttled() {
            self.metrics.record(&THROTTLED, &[operation], 1.0);
        }
    }

    fn failed(&self, operation: &str, bucket: &Bucket, failure: &errors::Failure) -> Error {
        let error = failure.explain(self.iam, operation);
        tracing::debug!("{error}");
        self.count(operation, failure, error.code());
        if !failure.throttled() {
            return failure.retry_after.into_iter().fold(error, Error::with_retry_after);
        }
        let pause = bucket.interval.max(FIRST_BACKOFF);
        self.throttle.pause(&bucket.key, bucket.limit, pause);
        // AWS itself sends no `Retry-After`. One from a proxy applies to the whole API.
        if let Some(asked) = failure.retry_after {
            self.throttle.pause(self.service, Limit::NONE, asked);
        }
        error.with_retry_after(failure.retry_after.unwrap_or(pause))
    }
}

/// The `request` label as in Go: the operation in snake case, with one exception.
fn request_label(operation: &str) -> String {
    if operation == "DescribeInstances" {
        return "describe_instance".into();
    }
    let mut label = String::new();
    for c in operation.chars() {
        if c.is_ascii_uppercase() && !label.is_empty() {
            label.push('_');
        }
        label.push(c.to_ascii_lowercase());
    }
    label
}
