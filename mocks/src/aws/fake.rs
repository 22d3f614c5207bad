//! The front door of the fake: routing, IAM, rate limits and lagging reads.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use super::account::Account;
use super::query::{Answer, Problem, Query, respond, xml};
use crate::tap::{Call, Refusal};
use crate::wire::{Fake, Request, Response, Unknown};

/// EC2 and both load balancing APIs at one address.
pub struct FakeAws {
    pub(super) account: Account,
    pub(super) allowed: Option<BTreeSet<String>>,
    pub(super) rate_limited: bool,
    pub(super) lag: Duration,
    /// The ARN of the one role, and the source account and source ARN that it trusts.
    pub(super) role: Option<[String; 3]>,
    pub(super) signers: BTreeSet<String>,
    /// The instance that the metadata service describes, if not the first.
    pub(super) local_instance: Option<String>,
    /// The account before each write that reads do not show yet, and when they will.
    past: VecDeque<(Instant, Account)>,
    buckets: BTreeMap<&'static str, (Instant, f64)>,
}

impl FakeAws {
    pub(super) fn new() -> Self {
        let (past, buckets) = Default::default();
        Self {
            account: Account::new(),
            allowed: None,
            rate_limited: false,
            lag: Duration::ZERO,
            local_instance: None,
            role: None,
            signers: BTreeSet::new(),
            past,
            buckets,
        }
    }

    fn within_limit(&mut self, call: &Call, now: Instant) -> bool {
        let (burst, rate) = match call.api {
            "ec2" if call.write => return true,
            "ec2" => (100.0, 20.0),
            _ => (40.0, 10.0),
        };
        let (at, tokens) = self.buckets.entry(call.api).or_insert((now, burst));
        *tokens = (*tokens + (now - *at).as_secs_f64() * rate).min(burst);
        *at = now;
        let within = *tokens >= 1.0;
        *tokens -= f64::from(u8::from(within));
        within
    }
}

fn error(api: &str, status: u16, code: &str, message: &str) -> Response {
    let error = json!({"Error": {"Code": code, "Message": message}});
    let body = match api {
        "ec2" => json!({"Response": {"Errors": error}}),
        _ => json!({"ErrorResponse": error}),
    };
    respond(status, xml(&body, ""))
}

fn reply(api: &str, action: &str, answer: Answer) -> Result<Response, Unknown> {
    let body = match answer {
        Ok(body) if api == "ec2" => xml(&body, "item"),
        Ok(body) => xml(&json!({format!("{action}Result"): body}), "member"),
        Err(Problem::Refused(code, message)) => return Ok(error(api, 400, code, &message)),
        Err(Problem::Unknown(what)) => return Err(Unknown(what)),
    };
    Ok(respond(200, format!("<{action}Response>{body}</{action}Response>")))
}

impl Fake for FakeAws {
    fn classify(&self, request: &Request) -> Call {
        if request.uri().path().starts_with("/latest/") {
            let operation = request.uri().path().into();
            return Call { api: "imds", operation, target: String::new(), write: false, status: 0 };
        }
        let q = Query::of(request);
        let api = match q.get("Version") {
            Some("2016-11-15") => "ec2",
            Some("2012-06-01") => "elb",
            Some("2015-12-01") => "elbv2",
            Some("2011-06-15") => "sts",
            _ => "unknown",
        };
        let names = [
            "LoadBalancerName",
            "Name",
            "GroupName",
            "GroupId",
            "TargetGroupArn",
            "LoadBalancerArn",
        ];
        let target = names.iter().find_map(|name| q.get(name)).unwrap_or_default().into();
        let operation = q.text("Action");
        let write = api != "sts" && !operation.starts_with("Describe");
        Call { api, write, operation, target, status: 0 }
    }

    fn handle(&mut self, request: &Request, now: Instant) -> Result<Response, Unknown> {
        let (call, q) = (self.classify(request), Query::of(request));
        let (api, action) = (call.api, call.operation.as_str());
        if api == "imds" {
            return self
                .account
                .metadata(request, self.local_instance.as_ref())
                .ok_or(Unknown(call.operation));
        }
        let Some(signer) = super::iam::signer(request) else {
            return Ok(error(api, 401, "AuthFailure", "the request is not signed"));
        };
        self.signers.insert(signer);
        if api == "sts" {
            return reply(api, action, self.sts(action, request));
        }
        let permission =
            format!("{}:{action}", if api == "ec2" { api } else { "elasticloadbalancing" });
        if self.allowed.as_ref().is_some_and(|allowed| !allowed.contains(&permission)) {
            return Ok(self.refuse(request, Refusal::Denied, now));
        }
        if self.rate_limited && !self.within_limit(&call, now) {
            return Ok(self.refuse(request, Refusal::Throttled, now));
        }
        self.past.retain(|(shown, _)| *shown > now);
        if call.write && !self.lag.is_zero() {
            self.past.push_back((now + self.lag, self.account.clone()));
        }
        let stale = self.past.front_mut().filter(|_| !call.write);
        let account = stale.map_or(&mut self.account, |(_, account)| account);
        let answer = match api {
            "ec2" => {
                account.serve_ebs(action, &q, now).unwrap_or_else(|| account.ec2(action, &q, now))
            }
            "elb" => account.elb(action, &q, now),
            "elbv2" => account.elbv2(action, &q, now),
            _ => Err(Problem::Unknown(format!("{} {} {action}", request.method(), request.uri()))),
        };
        reply(api, action, answer)
    }

    fn refuse(&mut self, request: &Request, refusal: Refusal, _: Instant) -> Response {
        let Call { api, operation, .. } = self.classify(request);
        let (ec2, elb) = match refusal {
            Refusal::Throttled => ((503, "RequestLimitExceeded"), (400, "Throttling")),
            Refusal::Denied => ((403, "UnauthorizedOperation"), (403, "AccessDenied")),
            Refusal::Quota => ((400, "ResourceLimitExceeded"), (400, "TooManyLoadBalancers")),
            Refusal::Conflict | Refusal::Stale => {
                ((400, "DependencyViolation"), (400, "ResourceInUse"))
            }
            Refusal::Internal | Refusal::OperationFails => {
                ((500, "InternalError"), (500, "InternalFailure"))
            }
        };
        let (status, code) = if api == "ec2" { ec2 } else { elb };
        error(api, status, code, &format!("{operation} was refused"))
    }
}
