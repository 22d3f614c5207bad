//! Calls to Azure Resource Manager: tokens, deadlines, retries, throttling and metrics.
//!
//! The generated SDK clients cannot send `If-Match`, lose unknown properties and poll wrongly, so
//! shared resources go through [`read`] and [`write`] as raw JSON. [`sdk`] has the sound rest.

mod budget;
mod failure;
mod halving;
mod id;
mod json;
mod read;
mod sdk;
mod write;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Fence, Metric, MetricKind, Metrics, Result, Setup};
use http::{HeaderMap, Method};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use url::Url;

use self::budget::{Budget, LONGEST_WAIT};
pub(crate) use self::failure::{is_about_content, is_stale};
pub(crate) use self::halving::Halving;
pub(crate) use self::id::{ancestor, is_name, name_of, resource_id, scale_set_of, segment};
pub(crate) use self::json::{Json, from_model, primary};
pub(crate) use self::read::Fetched;
pub(crate) use self::write::{Edit, MAX_REPLANS, Step};
use crate::config::Config;
use crate::credentials::{Credentials, Tenant};
use crate::transport::{self, Transport};

const CALLS_IN_FLIGHT: usize = 64;
const FIRST_DELAY: Duration = Duration::from_millis(200);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
const RETRIES: u32 = 3;
const RETRIES_WHEN_BUSY: u32 = 12;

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

pub(crate) struct Arm {
    endpoint: Url,
    transport: Arc<dyn Transport>,
    credentials: Credentials,
    network_subscription: String,
    user_agent: String,
    metrics: Arc<dyn Metrics>,
    fence: Fence,
    in_flight: Semaphore,
    reads: Budget,
    writes: Budget,
    deletes: Budget,
    /// Whose turn it is to write each resource, by lower-cased ID.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
}

struct Call<'a> {
    method: Method,
    url: Url,
    /// `If-Match` or `If-None-Match`, with its value.
    condition: Option<(&'static str, &'a str)>,
    body: Option<&'a Value>,
}

impl Call<'_> {
    fn get(url: Url) -> Self {
        Self { method: Method::GET, url, condition: None, body: None }
    }
}

struct Reply {
    status: u16,
    headers: HeaderMap,
    body: Value,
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
        config: &Config,
        setup: &Setup,
    ) -> Arc<Self> {
        let agent = format!("cloud-controller/{} {}", env!("CARGO_PKG_VERSION"), config.user_agent);
        Arc::new(Self {
            endpoint,
            transport,
            credentials,
            network_subscription: config.network_subscription.clone(),
            user_agent: agent.trim_end().to_owned(),
            metrics: setup.metrics.clone(),
            fence: setup.fence.clone(),
            in_flight: Semaphore::new(CALLS_IN_FLIGHT),
            reads: Budget::default(),
            writes: Budget::default(),
            deletes: Budget::default(),
            turns: Mutex::default(),
        })
    }

    fn url(&self, path: &str, method: &Method) -> Result<Url> {
        if !path.starts_with("/subscriptions/") || !path.split('/').skip(1).all(is_name) {
            return Err(Error::invalid(format!("{path:?} is not an Azure resource ID")));
        }
        Ok(transport::at(&self.endpoint, path, Some(id::query(path, method == Method::GET))))
    }

    /// A link from an answer. Our token goes to no other host.
    fn follow(&self, link: &str) -> Result<Url> {
        let url = Url::parse(link).ok().filter(|url| url.origin() == self.endpoint.origin());
        url.ok_or_else(|| Error::transient(format!("Azure sent a link to another host: {link}")))
    }

    /// Makes a call, and repeats it while that can help.
    async fn send(&self, call: &Call<'_>) -> Result<Reply> {
        let (mut tries, mut signed_in_again) = (0, false);
        loop {
            let error = match self.attempt(call).await {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            let bad_token = error.code().is_some_and(|code| code.contains("AuthenticationToken"));
            if bad_token && !std::mem::replace(&mut signed_in_again, true) {
                self.credentials.forget();
                continue;
            }
            let allowed = match error.kind() {
                ErrorKind::Busy if !is_stale(&error) => RETRIES_WHEN_BUSY,
                ErrorKind::Transient => RETRIES,
                _ => 0,
            };
            let backoff = (FIRST_DELAY * 2u32.pow(tries)).min(LONGEST_DELAY);
            let delay = error.retry_after().unwrap_or_default().max(backoff);
            if tries >= allowed || delay > LONGEST_WAIT {
                return Err(error.context(describe(&call.method, call.url.path())));
            }
            tries += 1;
            tokio::time::sleep(delay).await;
        }
    }

    async fn attempt(&self, call: &Call<'_>) -> Result<Reply> {
        let (budget, class) = match call.method {
            Method::GET => (&self.reads, "x-ms-ratelimit-remaining-subscription-reads"),
            Method::DELETE => (&self.deletes, "x-ms-ratelimit-remaining-subscription-deletes"),
            _ => (&self.writes, "x-ms-ratelimit-remaining-subscription-writes"),
        };
        let head = self.head(call).await?;
        budget.admit().await?;
        let _permit = self.in_flight.acquire().await;
        // The calls ahead in the queue may have been throttled.
        budget.admit().await?;
        if call.method != Method::GET {
            self.fence.check()?;
        }
        let started = Instant::now();
        let body = call.body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let response = transport::exchange(self.transport.as_ref(), head, body).await;
        self.record(&DURATION, call, started.elapsed().as_secs_f64());
        let (head, body) = response.inspect_err(|_| self.record(&ERRORS, call, 1.0))?.into_parts();
        let status = head.status.as_u16();
        tracing::debug!(method = %call.method, path = call.url.path(), status, "called Azure");

        let body = match serde_json::from_slice(&body) {
            Ok(body) => body,
            Err(error) if status == 200 && call.method == Method::GET && !body.is_empty() => {
                return Err(Error::transient(format!("the answer is not JSON: {error}")));
            }
            Err(_) => Value::Null,
        };
        let reply = Reply { status, headers: head.headers, body };
        if let Some(calls) = reply.header(class).and_then(|calls| calls.parse().ok()) {
            budget.note_remaining(calls);
        }
        if head.status.is_success() {
            return Ok(reply);
        }
        let mut error = failure::from_body(status, &reply.body);
        if let Some(delay) = reply.retry_after() {
            error = error.with_retry_after(delay);
        }
        if status == 429 && !failure::is_busy(&error) {
            self.record(&THROTTLED, call, 1.0);
            budget.pause(reply.retry_after().unwrap_or(LONGEST_DELAY));
        }
        if !failure::is_missing(&error) {
            self.record(&ERRORS, call, 1.0);
        }
        Err(error)
    }

    async fn head(&self, call: &Call<'_>) -> Result<http::request::Builder> {
        let subscription = segment(call.url.path(), "subscriptions");
        let (own, other) = if subscription.eq_ignore_ascii_case(&self.network_subscription) {
            (Tenant::Network, Tenant::Home)
        } else {
            (Tenant::Home, Tenant::Network)
        };
        let mut head = http::Request::builder()
            .method(&call.method)
            .uri(call.url.as_str())
            .header("user-agent", &self.user_agent)
            .header("authorization", self.credentials.bearer(own).await?);
        if call.body.is_some() {
            head = head.header("content-type", "application/json");
            if self.credentials.spans_tenants() {
                let bearer = self.credentials.bearer(other).await?;
                head = head.header("x-ms-authorization-auxiliary", bearer);
            }
        }
        Ok(call.condition.iter().fold(head, |head, (name, value)| head.header(*name, *value)))
    }

    fn record(&self, metric: &Metric, call: &Call<'_>, value: f64) {
        let path = call.url.path();
        let request = format!("{}_{}", id::kind_of(path), call.method).to_lowercase();
        let group = segment(path, "resourceGroups").to_lowercase();
        self.metrics.record(metric, &[&request, &group, segment(path, "subscriptions"), ""], value);
    }
}

/// A call in a few words, such as `PUT loadBalancers/prod`.
fn describe(method: &Method, path: &str) -> String {
    let tail = path.split_once("/providers/").and_then(|(_, rest)| rest.split_once('/'));
    format!("{method} {}", tail.map_or(path, |(_, tail)| tail))
}
