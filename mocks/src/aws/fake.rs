//! The fake's request handling: routing, IAM, rate limits and stale reads.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::Account;
use super::buckets::Buckets;
use super::history::{Ages, History};
use super::metadata::Metadata;
use super::query::{Answer, Problem, Query, respond, xml};
use crate::tap::{Call, Refusal};
use crate::wire::{Fake, Request, Response, Unknown};

/// EC2 and both load balancing APIs at one address.
pub struct FakeAws {
    pub(super) account: Account,
    /// The statements of the caller's policies. `None` allows everything.
    pub(super) policy: Option<Vec<Value>>,
    /// `None` throttles nothing.
    pub(super) buckets: Option<Buckets>,
    pub(super) history: History,
    pub(super) metadata: Metadata,
    /// The ARN of the one role, and the source account and source ARN that it trusts.
    pub(super) role: Option<[String; 3]>,
    pub(super) signers: BTreeSet<String>,
    /// The instance that the metadata service describes, if not the first.
    pub(super) local_instance: Option<String>,
}

impl FakeAws {
    pub(super) fn new() -> Self {
        Self {
            account: Account::new(),
            policy: None,
            buckets: None,
            history: History::new(Ages::default()),
            metadata: Metadata::default(),
            local_instance: None,
            role: None,
            signers: BTreeSet::new(),
        }
    }

    /// Changes the account out of band. Reads lag behind this as they do behind a write.
    pub(super) fn change<R>(&mut self, edit: impl FnOnce(&mut Account) -> R) -> R {
        self.history.write(&mut self.account, None, Instant::now(), edit)
    }

    /// The error response, if the policy does not allow the request.
    fn deny(&self, api: &str, action: &str, q: &Query) -> Option<Response> {
        let policy = self.policy.as_ref()?;
        let needed = self.account.permissions(api, action, q);
        let missing = needed.iter().find(|permission| !permission.is_granted_by(policy))?;
        let code = if api == "ec2" { "UnauthorizedOperation" } else { "AccessDenied" };
        let why = format!("the caller is not authorized to perform: {}", missing.action);
        Some(error(api, 403, code, &why))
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
                .metadata(request, self.local_instance.as_ref(), self.metadata)
                .ok_or(Unknown(call.operation));
        }
        let Some(signer) = super::iam::signer(request) else {
            return Ok(error(api, 401, "AuthFailure", "the request is not signed"));
        };
        self.signers.insert(signer);
        if api == "sts" {
            return reply(api, action, self.sts(action, request));
        }
        if let Some(denial) = self.deny(api, action, &q) {
            return Ok(denial);
        }
        if self.buckets.as_mut().is_some_and(|buckets| !buckets.take(api, action, now)) {
            return Ok(self.refuse(request, Refusal::Throttled, now));
        }
        let serve = |account: &mut Account| match api {
            "ec2" => {
                account.serve_ebs(action, &q, now).unwrap_or_else(|| account.ec2(action, &q, now))
            }
            "elb" => account.elb(action, &q, now),
            "elbv2" => account.elbv2(action, &q, now),
            _ => Err(Problem::Unknown(format!("{} {} {action}", request.method(), request.uri()))),
        };
        let name = format!("{api}:{action}");
        let answer = if call.write {
            self.history.write(&mut self.account, Some(&name), now, serve)
        } else {
            self.history.read(&mut self.account, &name, now, serve)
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
