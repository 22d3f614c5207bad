//! Every call to AWS goes through here, for its budget, deadline, retries and metrics.

mod budget;
mod clients;
mod ec2_values;
mod errors;
mod role;

use std::sync::Arc;
use std::time::Duration;

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use cloud_api::{Error, ErrorKind, Fence, Metric, MetricKind, Metrics, Result};
use tokio::time::{Instant, sleep, timeout};

use self::budget::Budget;
pub(crate) use self::clients::Apis;
pub(crate) use self::ec2_values::{FILTER_VALUES, ec2_tags, filter, from_ec2_tags, text};
pub(crate) use self::errors::{Tolerate, causes, is_stale};

/// How long after a write AWS may still answer reads with the state before it.
pub(crate) const READ_LAG: Duration = Duration::from_secs(2);

const DEADLINE: Duration = Duration::from_secs(30);
const ATTEMPTS: u32 = 4;
const FIRST_BACKOFF: Duration = Duration::from_millis(200);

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
    "AWS answers with an error status.",
);
pub(crate) const METRICS: &[Metric] = &[DURATION, ERRORS, THROTTLED, STATUS];

/// One API's client, which can be used only through [`Api::call`].
pub(crate) struct Api<C> {
    client: C,
    gate: Gate,
}

struct Gate {
    /// The SDK's name for the API.
    service: &'static str,
    /// The prefix of its IAM actions.
    iam: &'static str,
    reads: Arc<Budget>,
    writes: Arc<Budget>,
    metrics: Arc<dyn Metrics>,
    fence: Fence,
}

impl<C: Sync> Api<C> {
    /// Makes the request that `send` builds. A write may be sent again after a lost reply.
    pub async fn call<T, E, F>(&self, operation: &str, send: impl Fn(&C) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.try_up_to(ATTEMPTS, operation, send).await
    }

    /// Makes a request that must not be repeated blindly, because it takes no token.
    pub async fn call_once<T, E, F>(&self, operation: &str, send: impl Fn(&C) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.try_up_to(1, operation, send).await
    }

    async fn try_up_to<T, E, F>(
        &self,
        attempts: u32,
        operation: &str,
        send: impl Fn(&C) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let (gate, writes) = (&self.gate, !operation.starts_with("Describe"));
        let budget = if writes { &gate.writes } else { &gate.reads };
        let mut attempt = 0;
        loop {
            attempt += 1;
            budget.spend().await;
            if writes {
                gate.fence.check()?;
            }
            let began = Instant::now();
            let failure = match timeout(DEADLINE, Box::pin(send(&self.client))).await {
                Ok(Ok(output)) => {
                    gate.succeeded(operation, began);
                    return Ok(output);
                }
                Ok(Err(error)) => errors::Failure::of(&error),
                Err(_) => errors::Failure::silence(DEADLINE),
            };
            sleep(gate.failed(operation, budget, &failure, attempt, attempts)?).await;
        }
    }

    /// Reads all pages. `send` takes a page's token, and `open` gives its items and the next one.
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
        let (mut all, mut token) = (Vec::new(), None);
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

impl Gate {
    fn succeeded(&self, operation: &str, began: Instant) {
        let took = began.elapsed();
        tracing::trace!(self.service, operation, ?took, "called AWS");
        self.metrics.record(&DURATION, &[&request_label(operation)], took.as_secs_f64());
    }

    /// How long to wait before the next attempt, or the error if there is to be none.
    fn failed(
        &self,
        operation: &str,
        budget: &Budget,
        failure: &errors::Failure,
        attempt: u32,
        attempts: u32,
    ) -> Result<Duration> {
        let error = failure.explain(self.iam, operation);
        tracing::debug!(attempt, "{error}");
        self.metrics.record(&ERRORS, &[&request_label(operation)], 1.0);
        if let Some(status) = failure.status {
            self.metrics.record(&STATUS, &[self.service, operation, &status.to_string()], 1.0);
        }
        let backoff = (FIRST_BACKOFF * (1 << attempt)).mul_f64(0.5 + fastrand::f64() / 2.0);
        let wait = backoff.max(failure.retry_after.unwrap_or_default());
        if failure.throttled() {
            self.metrics.record(&THROTTLED, &[operation], 1.0);
            budget.pause(wait);
        }
        match (failure.passes() && attempt < attempts && wait <= DEADLINE, error.kind()) {
            (true, _) => Ok(wait),
            (false, ErrorKind::Busy) => Err(error.with_retry_after(wait)),
            (false, _) => Err(error),
        }
    }
}

/// The `request` label that dashboards know: the operation in snake case, with one exception.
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
