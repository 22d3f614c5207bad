//! The documented token buckets: the subscription's, and then each resource provider's.

use std::collections::BTreeMap;

use http::Method;
use serde_json::json;
use tokio::time::Instant;

use super::document::{Refused, full_type, reply, with};
use crate::wire::{Request, Response};

const MINUTE: f64 = 60.0;

#[derive(Clone, Copy)]
struct Limit {
    size: f64,
    per_second: f64,
}

/// The token count of each bucket that has been used, and when it was counted.
#[derive(Default)]
pub(super) struct Buckets(BTreeMap<String, (f64, Instant)>);

impl Buckets {
    /// Takes the request's tokens. Returns the header for the subscription's remaining tokens, and
    /// its value.
    pub(super) fn take(
        &mut self,
        request: &Request,
        now: Instant,
    ) -> Result<(&'static str, u64), Box<Response>> {
        let (header, size, per_second) = match *request.method() {
            Method::GET => ("x-ms-ratelimit-remaining-subscription-reads", 250.0, 25.0),
            Method::DELETE => ("x-ms-ratelimit-remaining-subscription-deletes", 200.0, 10.0),
            _ => ("x-ms-ratelimit-remaining-subscription-writes", 200.0, 10.0),
        };
        let left = self.take_one(header, Limit { size, per_second }, now).map_err(|seconds| {
            let message = "The number of requests for the subscription exceeded the limit.";
            let refused = Refused(429, "SubscriptionRequestsThrottled", message.into());
            with(refused.response(), "retry-after", seconds)
        })?;
        if let Some((name, limit)) = provider_limit(request) {
            self.take_one(&name, limit, now).map_err(|seconds| {
                let message = "The server rejected the request because too many were received.";
                let details = [json!({ "code": "TooManyRequests", "message": name })];
                let error =
                    json!({ "code": "OperationNotAllowed", "message": message, "details": details });
                let response = with(reply(429, &json!({ "error": error })), header, left);
                with(response, "retry-after", seconds)
            })?;
        }
        Ok((header, left))
    }

    /// The metadata service answers five requests a second.
    pub(super) fn admit_to_metadata(&mut self, now: Instant) -> bool {
        self.take_one("imds", Limit { size: 5.0, per_second: 5.0 }, now).is_ok()
    }

    /// The tokens that are left, or the seconds until there is one.
    fn take_one(&mut self, name: &str, limit: Limit, now: Instant) -> Result<u64, u64> {
        let (level, since) = self.0.get(name).copied().unwrap_or((limit.size, now));
        let refill = (now - since).as_secs_f64() * limit.per_second;
        let level = f64::min(limit.size, level + refill) - 1.0;
        if level < 0.0 {
            return Err((-level / limit.per_second).ceil() as u64);
        }
        self.0.insert(name.to_owned(), (level, now));
        Ok(level as u64)
    }
}

/// The bucket of a resource provider that the request draws on.
fn provider_limit(request: &Request) -> Option<(String, Limit)> {
    let path = request.uri().path().to_lowercase();
    let path = path.trim_end_matches("/instanceview");
    let kind = full_type(path);
    let (provider, kind) = kind.split_once('/')?;
    let reads = request.method() == Method::GET;
    let lists = reads && !path.matches('/').count().is_multiple_of(2);
    let machine = kind.ends_with("virtualmachines") || kind == "virtualmachinescalesets";
    let (name, size, per_minute) = match provider {
        "microsoft.compute" if kind == "locations/operations" => (path.to_owned(), 45.0, 15.0),
        "microsoft.compute" if machine && lists => (format!("list {kind}"), 900.0, 300.0),
        "microsoft.compute" if machine && reads => (format!("read {path}"), 36.0, 12.0),
        "microsoft.compute" if machine => (format!("write {path}"), 12.0, 4.0),
        "microsoft.storage" if lists => ("list storage".into(), 100.0, 20.0),
        "microsoft.network" if reads => ("read network".into(), 10_000.0, 2000.0),
        "microsoft.network" => ("write network".into(), 1000.0, 200.0),
        _ => return None,
    };
    Some((name, Limit { size, per_second: per_minute / MINUTE }))
}
