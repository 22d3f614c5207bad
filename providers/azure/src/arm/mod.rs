//! Calls to Azure Resource Manager (ARM): tokens, timeouts, retries, throttling and metrics.

mod body;
mod failure;
mod health;
mod json;
mod read;
mod share_snapshots;
mod versions;
mod write;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Fence, Metric, MetricKind, Metrics, Result, Setup};
use cloud_kit::{Failure, Limit, Retry, Throttle};
use http::{HeaderMap, Method};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use url::Url;

pub(crate) use self::body::Body;
pub(crate) use self::failure::{blocker, is_content_error, is_forbidden, is_missing, is_stale};
pub(crate) use self::json::Json;
pub(crate) use self::read::Fetched;
pub(crate) use self::write::{Condition, MAX_REPLANS};
use crate::credentials::{Credentials, Tenant};
use crate::resource::id::{self, is_name, segment};
use crate::transport::{self, Transport};

const CALLS_IN_FLIGHT: usize = 64;
const FIRST_WAIT: Duration = Duration::from_millis(200);
/// A call that would wait longer fails instead, so that its caller can report the throttling.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const TRANSIENT_RETRY: Retry = Retry::new(4, FIRST_WAIT, LONGEST_WAIT);
const BUSY_RETRY: Retry = Retry::new(10, FIRST_WAIT, LONGEST_WAIT);
/// For a 429 without `Retry-After`.
const DEFAULT_PAUSE: Duration = Duration::from_secs(10);
/// The calls that are reserved for the subscription's other clients, and the time to refill them.
const RESERVE: u64 = 10;
const REFILL_PAUSE: Duration = Duration::from_secs(1);

const LABELS: &[&str] = &["request", "resource_group", "subscription_id", "source"];
const DURATION: Metric = Metric::new(
    MetricKind::Histogram,
    "cloudprovider_azure_api_request_duration_seconds",
    LABELS,
    "How long calls to Azure Resource Manager take.",
);
const ERRORS: Metric = Metric::new(
    MetricKind::Counter,
    "cloudprovider_azure_api_request_errors",
    LABELS,
    "Calls to Azure Resource Manager that failed.",
);
const THROTTLED: Metric = Metric::new(
    MetricKind::Counter,
    "cloudprovider_azure_api_request_throttled_count",
    LABELS,
    "Calls that Azure Resource Manager throttled.",
);
pub(crate) const METRICS: [Metric; 3] = [DURATION, ERRORS, THROTTLED];

/// The identity and scope of the calls.
pub(crate) struct Caller {
    /// Calls to this subscription carry the network tenant's token.
    pub network_subscription: String,
    /// The cluster's resource group, which is assumed to exist.
    pub group: String,
    pub user_agent: String,
}

pub(crate) struct Arm {
    endpoint: Url,
    transport: Arc<dyn Transport>,
    credentials: Credentials,
    caller: Caller,
    metrics: Arc<dyn Metrics>,
    fence: Fence,
    in_flight: Semaphore,
    throttle: Throttle,
    /// Serialises the write requests to each VMSS, by lower-cased ID.
    senders: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
}

struct Call<'a> {
    method: Method,
    url: Url,
    condition: &'a Condition,
    body: Option<Body>,
}

impl Call<'_> {
    fn get(url: Url) -> Self {
        Self { method: Method::GET, url, condition: &Condition::None, body: None }
    }

    /// ARM refuses a POST without `Content-Length`, so it gets an empty object.
    fn post(url: Url) -> Self {
        Self { method: Method::POST, body: Some(Body(b"{}".into())), ..Self::get(url) }
    }

    /// A query for the health status is a POST that changes nothing.
    fn writes(&self) -> bool {
        let is_query = self.method == Method::POST && self.url.path().ends_with("/health");
        self.method != Method::GET && !is_query
    }

    /// Which of the subscription's limits it counts against.
    fn class(&self) -> &'static str {
        match self.method {
            Method::GET => "reads",
            Method::DELETE => "deletes",
            _ => "writes",
        }
    }

    /// The throttle keys for the subscription's limit and the resource provider's. Compute limits
    /// each VM, VMSS and operation separately; other providers limit each resource type.
    fn limits(&self) -> [String; 2] {
        let path = self.url.path();
        let subscription = format!("{} of {}", self.class(), segment(path, "subscriptions"));
        let of_compute = segment(path, "providers").eq_ignore_ascii_case("Microsoft.Compute");
        let own = if of_compute { path } else { id::kind_of(path) };
        [subscription, format!("{} of {}", self.class(), own.to_lowercase())]
    }
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Body,
}

impl Reply {
    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    fn retry_after(&self) -> Option<Duration> {
        let seconds: u32 = self.header("retry-after")?.parse().ok()?;
        Some(Duration::from_secs(seconds.into()))
    }
}

impl Arm {
    pub(crate) fn new(
        endpoint: Url,
        transport: Arc<dyn Transport>,
        credentials: Credentials,
        caller: Caller,
        setup: &Setup,
    ) -> Self {
        Self {
            endpoint,
            transport,
            credentials,
            caller,
            metrics: setup.metrics.clone(),
            fence: setup.fence.clone(),
            in_flight: Semaphore::new(CALLS_IN_FLIGHT),
            throttle: Throttle::new(LONGEST_WAIT),
            senders: Mutex::default(),
        }
    }

    fn url(&self, path: &str, method: &Method) -> Result<Url> {
        if !path.starts_with("/subscriptions/") || !path.split('/').skip(1).all(is_name) {
            return Err(Error::invalid(format!("{path:?} is not an Azure resource ID")));
        }
        let query = versions::query(&self.endpoint, path, method == Method::GET);
        Ok(transport::at(&self.endpoint, path, Some(query)))
    }

    /// Parses a link from a response. It must be on the ARM host, since it gets our token.
    fn follow(&self, link: &str) -> Result<Url> {
        let url = Url::parse(link).ok().filter(|url| url.origin() == self.endpoint.origin());
        url.ok_or_else(|| Error::transient(format!("Azure sent a link to another host: {link}")))
    }

    pub(crate) fn add_to_user_agent(&mut self, text: &str) {
        self.caller.user_agent = format!("{} {text}", self.caller.user_agent).trim_end().into();
    }

    /// Makes a call, with retries.
    async fn send(&self, call: &Call<'_>) -> Result<Reply> {
        let retry_if = |kind| {
            move |error: Error| match error.kind() {
                other if other != kind || is_stale(&error) => Failure::Final(error),
                _ => Failure::Retryable(error),
            }
        };
        let once = || async {
            match self.attempt(call).await {
                Err(error) if failure::is_bad_token(&error) => {
                    self.credentials.forget();
                    self.attempt(call).await
                }
                outcome => outcome,
            }
            .map_err(retry_if(ErrorKind::Transient))
        };
        let steady =
            || async { TRANSIENT_RETRY.run(once).await.map_err(retry_if(ErrorKind::Busy)) };
        let outcome = BUSY_RETRY.run(steady).await;
        outcome.map_err(|error| error.context(describe(&call.method, call.url.path())))
    }

    async fn attempt(&self, call: &Call<'_>) -> Result<Reply> {
        let [subscription, own] = call.limits();
        let head = self.head(call).await?;
        self.throttle.acquire(&own, Limit::NONE).await?;
        self.throttle.acquire(&subscription, Limit::NONE).await?;
        let _permit = self.in_flight.acquire().await;
        // The calls ahead in the queue may have been throttled.
        self.throttle.acquire(&subscription, Limit::NONE).await?;
        if call.writes() {
            self.fence.check()?;
        }
        let started = Instant::now();
        let body = call.body.as_ref().map(|body| body.0.clone()).unwrap_or_default();
        let response = transport::exchange(self.transport.as_ref(), head, body).await;
        self.record(&DURATION, call, started.elapsed().as_secs_f64());
        let (head, body) = response.inspect_err(|_| self.record(&ERRORS, call, 1.0))?.into_parts();
        let status = head.status.as_u16();
        tracing::debug!(method = %call.method, path = call.url.path(), status, "called Azure");

        if status == 200
            && call.method == Method::GET
            && !body.is_empty()
            && let Err(error) = serde_json::from_slice::<IgnoredAny>(&body)
        {
            return Err(Error::transient(format!("the response is not JSON: {error}")));
        }
        let reply = Reply { status, headers: head.headers, body: Body(body) };
        let remaining = format!("x-ms-ratelimit-remaining-subscription-{}", call.class());
        let remaining: Option<u64> = reply.header(&remaining).and_then(|n| n.parse().ok());
        if remaining.is_some_and(|n| n < RESERVE) {
            self.throttle.pause(&subscription, Limit::NONE, REFILL_PAUSE);
        }
        if remaining.is_some_and(|n| n < health::RESERVE) {
            self.pause_health_queries();
        }
        if head.status.is_success() {
            return Ok(reply);
        }
        let mut error = failure::from_body(status, &reply.body.to_value());
        // ARM has returned this for a group that exists. Trusting it would delete every Node.
        if error.code() == Some("ResourceGroupNotFound")
            && segment(call.url.path(), "resourceGroups").eq_ignore_ascii_case(&self.caller.group)
        {
            error = Error::transient(error.to_string());
        }
        if let Some(delay) = reply.retry_after() {
            error = error.with_retry_after(delay);
        }
        if status == 429 && !failure::is_busy(&error) {
            self.record(&THROTTLED, call, 1.0);
            let key = if failure::is_subscription_throttle(&error) { &subscription } else { &own };
            self.throttle.pause(key, Limit::NONE, reply.retry_after().unwrap_or(DEFAULT_PAUSE));
        }
        if !failure::is_missing(&error) {
            self.record(&ERRORS, call, 1.0);
        }
        Err(error)
    }

    async fn head(&self, call: &Call<'_>) -> Result<http::request::Builder> {
        let subscription = segment(call.url.path(), "subscriptions");
        let (own, other) = if subscription.eq_ignore_ascii_case(&self.caller.network_subscription) {
            (Tenant::Network, Tenant::Home)
        } else {
            (Tenant::Home, Tenant::Network)
        };
        let mut head = http::Request::builder()
            .method(&call.method)
            .uri(call.url.as_str())
            .header("accept", "application/json")
            .header("user-agent", &self.caller.user_agent)
            .header("authorization", self.credentials.bearer(own).await?);
        if call.body.is_some() {
            head = head.header("content-type", "application/json");
            if self.credentials.spans_tenants() {
                let bearer = self.credentials.bearer(other).await?;
                head = head.header("x-ms-authorization-auxiliary", bearer);
            }
        }
        Ok(match call.condition {
            Condition::None => head,
            Condition::Absent => head.header("if-none-match", "*"),
            Condition::Etag(etag) => head.header("if-match", etag),
            Condition::ShareSnapshot(time) => head.header("x-ms-snapshot", time),
        })
    }

    fn record(&self, metric: &Metric, call: &Call<'_>, value: f64) {
        let path = call.url.path();
        let request = format!("{}_{}", id::kind_of(path), call.method).to_lowercase();
        let group = segment(path, "resourceGroups").to_lowercase();
        self.metrics.record(metric, &[&request, &group, segment(path, "subscriptions"), ""], value);
    }
}

/// A short description of a call for errors, such as `PUT loadBalancers/prod`.
fn describe(method: &Method, path: &str) -> String {
    let tail = path.split_once("/providers/").and_then(|(_, rest)| rest.split_once('/'));
    format!("{method} {}", tail.map_or(path, |(_, tail)| tail))
}
