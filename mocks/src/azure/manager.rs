//! Resource Manager as a state machine: tokens, roles, rate limits, paging and operations.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::document::{Refused, children, children_mut, key, last, reply, text, top, with};
use super::limits::Buckets;
use super::role::Role;
use super::store::{Ending, Operation, Store};
use super::{REGION, SUBSCRIPTION, login, machines, resources};
use crate::tap::{Call, Refusal};
use crate::wire::{Fake, Request, Response, Unknown};

/// One in this many operations is slow.
const SLOW_ONE_IN: u8 = 16;

/// The state behind a [`MockAzure`](super::MockAzure). Tests configure it through its public
/// fields.
#[derive(Default)]
pub struct Manager {
    /// How many resources a page holds. With 0, the first holds none and the others one.
    pub page_size: usize,
    /// How long each write takes.
    pub operation_time: Duration,
    /// The `Retry-After` of an operation that is running, in seconds.
    pub retry_after: u64,
    /// Whether the token buckets of the subscription and of each resource apply.
    pub rate_limited: bool,
    /// What callers may do. `None` allows all.
    pub role: Option<Role>,
    /// The federated token that sign-in accepts.
    pub federated_token: String,
    /// The certificate that sign-in accepts, as DER.
    pub certificate: Vec<u8>,
    /// The kind of credential of each sign-in so far.
    pub sign_ins: Vec<String>,
    /// The valid `Authorization` values. Clear this to expire them.
    pub tokens: BTreeSet<String>,
    /// By client ID, the Pod's token that signs in as that workload identity.
    pub workload_identities: BTreeMap<String, String>,
    /// Whether callers of the Files REST API are outside of what an account's firewall admits.
    pub outside_the_network: bool,
    pub(super) files: super::files::Files,
    pub(super) health: super::health::Health,
    pub(super) origin: String,
    pub(super) local_machine: Option<String>,
    pub(super) store: Store,
    pub(super) launched: u32,
    pub(super) buckets: Buckets,
    /// How long a slow operation lasts, and how long the metadata service omits a new data disk.
    pub(super) slow_states: Duration,
    /// Picks the slow operations at random. With `None`, none is slow.
    pub(super) slow_operations: Option<fastrand::Rng>,
    /// When each machine's data disks were last written.
    pub(super) disks_written: BTreeMap<String, Instant>,
    /// The lower-cased IDs of the machines whose operations fail.
    pub(super) broken: BTreeSet<String>,
}

pub(super) fn missing(path: &str) -> Response {
    Refused(404, "ResourceNotFound", format!("The resource {path} was not found.")).response()
}

pub(super) fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

impl Fake for Manager {
    fn classify(&self, request: &Request) -> Call {
        let (path, method) = (request.uri().path(), request.method());
        if let Some(call) = super::files::classify(request) {
            return call;
        }
        let (api, kind, target) = if path.starts_with("/subscriptions/") {
            let named = path.matches('/').count().is_multiple_of(2);
            (
                "arm",
                path.rsplit('/').nth(usize::from(named)).unwrap(),
                if named { last(path) } else { "" },
            )
        } else {
            let local = path.starts_with("/metadata/") && !path.ends_with("endpoints");
            (if local { "imds" } else { "login" }, last(path), "")
        };
        let write =
            api == "arm" && method != Method::GET && !["listKeys", "health"].contains(&kind);
        Call { api, operation: format!("{method} {kind}"), target: target.into(), write, status: 0 }
    }

    fn handle(&mut self, request: &Request, now: Instant) -> Result<Response, Unknown> {
        self.store.advance(now);
        let response = match self.classify(request).api {
            "arm" => self.admit(request, now),
            "files" => self.serve_files(request, now),
            _ => self.serve_login(request),
        };
        response.ok_or_else(|| Unknown(format!("{} {}", request.method(), request.uri())))
    }

    fn refuse(&mut self, request: &Request, refusal: Refusal, now: Instant) -> Response {
        self.store.advance(now);
        if self.classify(request).api == "files" {
            return super::files::refuse(refusal);
        }
        let (status, code) = match refusal {
            Refusal::OperationFails if self.classify(request).write => {
                let path = request.uri().path();
                // A network resource fails as a whole, with all its sub-resources.
                let failing =
                    if path.contains("Microsoft.Network") { top(path) } else { path.into() };
                return self.start(request, &failing, 200, now, true);
            }
            Refusal::Throttled => (429, "SubscriptionRequestsThrottled"),
            Refusal::Internal | Refusal::OperationFails => (500, "InternalServerError"),
            Refusal::Denied => (403, "AuthorizationFailed"),
            Refusal::Quota => (400, "QuotaExceeded"),
            Refusal::Conflict => (409, "AnotherOperationInProgress"),
            Refusal::Stale => (412, "PreconditionFailed"),
        };
        let response = match self.classify(request).api {
            "arm" => Refused(status, code, "The request was refused.".into()).response(),
            _ => reply(
                status,
                &json!({ "error": code, "error_description": "The request was refused." }),
            ),
        };
        if status == 429 { with(response, "retry-after", 1) } else { response }
    }
}

impl Manager {
    fn admit(&mut self, request: &Request, now: Instant) -> Option<Response> {
        let path = request.uri().path();
        let refuse =
            |status, code, message: String| Some(Refused(status, code, message).response());
        if !header(request, "authorization").is_some_and(|token| self.tokens.contains(token)) {
            return refuse(
                401,
                "ExpiredAuthenticationToken",
                "The access token is not valid.".into(),
            );
        }
        if !login::query(request).contains_key("api-version") {
            return refuse(
                400,
                "MissingApiVersionParameter",
                "The api-version is required.".into(),
            );
        }
        if path.split('/').nth(2) != Some(SUBSCRIPTION) {
            return refuse(404, "SubscriptionNotFound", "The subscription was not found.".into());
        }
        let body: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        if let Some(Err(refused)) = self.role.as_ref().map(|role| role.check(request, &body)) {
            return Some(refused.response());
        }
        if !self.rate_limited {
            self.buckets = Buckets::default();
        }
        let (class, level) = match self.buckets.take(request, now) {
            Ok(remaining) => remaining,
            Err(throttled) => return Some(*throttled),
        };
        let of_storage = self.serve_disks(request, &body, now);
        let of_storage = of_storage.or_else(|| self.serve_accounts(request, &body, now));
        let of_storage = of_storage.or_else(|| self.serve_shares(request, &body));
        let of_storage = of_storage.or_else(|| self.serve_private_endpoints(request, &body, now));
        let of_storage = of_storage.or_else(|| self.poll_account(path, now));
        let response = match *request.method() {
            _ if of_storage.is_some() => of_storage,
            Method::POST if path.ends_with("/health") => self.start_health_query(path, now),
            Method::GET
                if path.contains("/Microsoft.Network/locations/")
                    && path.contains("/operationResults/") =>
            {
                self.health_result(path, now)
            }
            Method::GET => self.read(request, now),
            Method::PATCH => self.patch_tags(path, &body),
            Method::PUT if !body.is_object() => {
                refuse(400, "InvalidRequestContent", "No JSON object.".into())
            }
            Method::PUT | Method::DELETE => self.write(request, body, now),
            _ => None,
        };
        Some(with(response?, class, level))
    }

    fn write(&mut self, request: &Request, mut body: Value, now: Instant) -> Option<Response> {
        let (path, deletes) = (request.uri().path(), request.method() == Method::DELETE);
        let nested = path.matches('/').count() > 8 && path.contains("Microsoft.Network");
        let existing = self.store.find(path).cloned();
        let holder = self.store.find(&if nested { top(path) } else { path.to_owned() }).cloned();
        let id = holder.as_ref().map_or(path, |holder| text(&holder["id"])).to_owned();
        let refuse = |status, code| {
            Some(Refused(status, code, format!("The request on {id} cannot go on.")).response())
        };
        if existing.is_none() && deletes {
            return Some(reply(204, &Value::Null));
        }
        if holder.is_none() && (nested || path.contains("Microsoft.Compute")) {
            return Some(missing(path));
        }
        if let Some(refusal) = self.conflict(&id) {
            return Some(refusal);
        }
        let etag = existing.as_ref().map(|existing| text(&existing["etag"]));
        let stale = header(request, "if-match").is_some_and(|wanted| Some(wanted) != etag);
        if stale || (header(request, "if-none-match").is_some() && existing.is_some()) {
            return refuse(412, "PreconditionFailed");
        }
        if nested {
            let mut parent = holder?;
            let items = children_mut(&mut parent, path.rsplit('/').nth(1)?);
            items.retain(|child| key(child) != path.to_lowercase());
            if !deletes {
                body["name"] = last(path).into();
                items.push(body);
            }
            body = parent;
            if deletes {
                self.store.put(&id, body, "Updating");
                return Some(self.start_on(request, &id, 202, now, (false, false)));
            }
        } else if deletes {
            let connected = !children(&existing?, "privateEndpointConnections").is_empty();
            return match (self.store.user_of(&id), path.contains("/publicIPAddresses/")) {
                (Some(_), true) => refuse(400, "PublicIPAddressCannotBeDeleted"),
                (Some(_), _) => refuse(400, "ResourceInUseCannotBeDeleted"),
                _ if connected => {
                    refuse(400, "PrivateLinkServiceWithPrivateEndpointConnectionsCannotBeDeleted")
                }
                _ => {
                    self.store.touch_links(&id, &Value::Null);
                    Some(self.start_on(request, &id, 202, now, (true, false)))
                }
            };
        }
        if let Err(refused) = resources::accept(&mut self.store, &id, &mut body)? {
            return Some(refused.response());
        }
        machines::mirror_interface(&mut self.store, &body);
        self.store.touch_links(&id, &body);
        self.store.put(&id, body, "Updating");
        Some(self.start(request, &id, if existing.is_some() { 200 } else { 201 }, now, false))
    }

    pub(super) fn start(
        &mut self,
        request: &Request,
        id: &str,
        status: u16,
        now: Instant,
        fails: bool,
    ) -> Response {
        self.start_on(request, id, status, now, (false, fails))
    }

    pub(super) fn start_on(
        &mut self,
        request: &Request,
        id: &str,
        status: u16,
        now: Instant,
        (deletes, fails): (bool, bool),
    ) -> Response {
        let slow = self.slow_operations.as_mut().is_some_and(|rng| rng.u8(..SLOW_ONE_IN) == 0);
        let ending = if fails || self.is_broken(id) {
            Ending::Fails
        } else if deletes {
            Ending::Deletes
        } else {
            Ending::Succeeds
        };
        let ends = now + if slow { self.slow_states } else { self.operation_time };
        let number = self.store.begin(Operation { resource: id.into(), ends, ending });
        let stored = self.store.find(request.uri().path()).filter(|_| status != 202);
        let body = stored.map(|stored| self.store.accepted(stored, status)).unwrap_or_default();
        let provider = id.split('/').nth(6).unwrap_or_default();
        let link = format!(
            "{}/subscriptions/{SUBSCRIPTION}/providers/{provider}/locations/{REGION}/operations/{number}?api-version=2024-03-01",
            self.origin
        );
        with(
            with(reply(status, &body), "azure-asyncoperation", link),
            "retry-after",
            self.retry_after,
        )
    }

    fn patch_tags(&mut self, path: &str, body: &Value) -> Option<Response> {
        let id = path.strip_suffix("/providers/Microsoft.Resources/tags/default")?;
        if id != top(id) {
            return Some(
                Refused(405, "MethodNotAllowed", "This type has no tags of its own.".into())
                    .response(),
            );
        }
        let Some(found) = self.store.find(id).map(key) else { return Some(missing(id)) };
        let instances =
            self.store.all("virtualMachines").map(key).filter(|other| top(other) == found);
        for id in instances.chain([found.clone()]).collect::<Vec<_>>() {
            let resource = self.store.edit(&id)?;
            super::document::default(&mut resource["tags"], json!({}));
            let tags = resource["tags"].as_object_mut()?;
            for (name, value) in body["properties"]["tags"].as_object()? {
                match text(&body["operation"]) {
                    "Merge" => drop(tags.insert(name.clone(), value.clone())),
                    "Delete" => tags
                        .retain(|other, held| !(other.eq_ignore_ascii_case(name) && held == value)),
                    _ => return None,
                }
            }
        }
        Some(reply(200, &json!({ "properties": { "tags": self.store.find(id)?["tags"] } })))
    }
}
