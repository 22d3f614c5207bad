//! Resource Manager as a state machine: tokens, roles, rate limits, paging and operations.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::document::{
    Refused, children, children_mut, full_type, key, last, references, reply, text, top, with,
};
use super::store::{Operation, Store};
use super::{REGION, SUBSCRIPTION, login, machines, resources};
use crate::tap::{Call, Refusal};
use crate::wire::{Fake, Request, Response, Unknown};

const READABLE: [&str; 13] = [
    "disks",
    "snapshots",
    "storageaccounts",
    "loadbalancers",
    "publicipaddresses",
    "networksecuritygroups",
    "routetables",
    "privatelinkservices",
    "virtualnetworks",
    "networkinterfaces",
    "virtualmachines",
    "virtualmachinescalesets",
    "availabilitysets",
];

/// The state behind a [`MockAzure`](super::MockAzure). Its public fields are its switches.
#[derive(Default)]
pub struct Manager {
    /// How many resources a page holds. With 0, the first holds none and the others one.
    pub page_size: usize,
    /// How long each write takes.
    pub operation_time: Duration,
    /// The `Retry-After` of an operation that is running, in seconds.
    pub retry_after: u64,
    /// Whether the subscription's token buckets apply.
    pub rate_limited: bool,
    /// The actions that callers may take. `None` allows all.
    pub role: Option<Vec<String>>,
    /// The federated token that signs in.
    pub federated_token: String,
    /// The certificate that signs in, as DER.
    pub certificate: Vec<u8>,
    /// The kind of credential of each sign-in so far.
    pub sign_ins: Vec<String>,
    /// The `Authorization` values that are good. Clear it to let them expire.
    pub tokens: BTreeSet<String>,
    pub(super) origin: String,
    pub(super) local_machine: Option<String>,
    pub(super) store: Store,
    pub(super) launched: u32,
    buckets: BTreeMap<&'static str, (f64, Instant)>,
}

fn missing(path: &str) -> Response {
    Refused(404, "ResourceNotFound", format!("The resource {path} was not found.")).response()
}

fn header<'a>(request: &'a Request, name: &str) -> Option<&'a str> {
    request.headers().get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

impl Fake for Manager {
    fn classify(&self, request: &Request) -> Call {
        let (path, method) = (request.uri().path(), request.method());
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
        let write = api == "arm" && method != Method::GET && kind != "listKeys";
        Call { api, operation: format!("{method} {kind}"), target: target.into(), write, status: 0 }
    }

    fn handle(&mut self, request: &Request, now: Instant) -> Result<Response, Unknown> {
        self.store.advance(now);
        let response = match self.classify(request).api {
            "arm" => self.admit(request, now),
            _ => self.serve_login(request),
        };
        response.ok_or_else(|| Unknown(format!("{} {}", request.method(), request.uri())))
    }

    fn refuse(&mut self, request: &Request, refusal: Refusal, now: Instant) -> Response {
        self.store.advance(now);
        let (status, code) = match refusal {
            Refusal::OperationFails if self.classify(request).write => {
                let path = request.uri().path();
                // A network resource fails as a whole, with all that lies in it.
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
        if let Some(action) = self.forbidden(request, &body) {
            return refuse(
                403,
                "AuthorizationFailed",
                format!("The client may not perform {action}."),
            );
        }
        let (class, size, refill) = match *request.method() {
            Method::GET => ("x-ms-ratelimit-remaining-subscription-reads", 250.0, 25.0),
            Method::DELETE => ("x-ms-ratelimit-remaining-subscription-deletes", 200.0, 10.0),
            _ => ("x-ms-ratelimit-remaining-subscription-writes", 200.0, 10.0),
        };
        let (level, since) =
            self.buckets.get(class).copied().filter(|_| self.rate_limited).unwrap_or((size, now));
        let level = f64::min(size, level + (now - since).as_secs_f64() * refill) - 1.0;
        if level < 0.0 {
            return Some(self.refuse(request, Refusal::Throttled, now));
        }
        self.buckets.insert(class, (level, now));
        let of_storage = self.serve_disks(request, &body, now);
        let of_storage = of_storage.or_else(|| self.serve_accounts(request, &body, now));
        let of_storage = of_storage.or_else(|| self.poll_account(path, now));
        let response = match *request.method() {
            _ if of_storage.is_some() => of_storage,
            Method::GET => self.read(request, now),
            Method::PATCH => self.patch_tags(path, &body),
            Method::PUT if !body.is_object() => {
                refuse(400, "InvalidRequestContent", "No JSON object.".into())
            }
            Method::PUT | Method::DELETE => self.write(request, body, now),
            _ => None,
        };
        Some(with(response?, class, level as u64))
    }

    /// An action that the request needs and the role lacks. Referring to a resource is one too.
    fn forbidden(&self, request: &Request, body: &Value) -> Option<String> {
        let (role, path) = (self.role.as_ref()?, request.uri().path());
        let verb = match *request.method() {
            Method::GET => "read",
            Method::DELETE => "delete",
            Method::POST => "action",
            _ => "write",
        };
        let mut needed = vec![match full_type(path) {
            // Whoever began the operation may follow it.
            kind if kind.ends_with("/asyncoperations") => return None,
            kind if kind.contains('/') => format!("{kind}/{verb}"),
            _ => "Microsoft.Resources/subscriptions/providers/read".into(),
        }];
        let mut targets = Vec::new();
        references(&body["properties"], &mut targets);
        let joins = |target: &&String| {
            target.contains("/microsoft.network/")
                && top(target) != top(path).to_lowercase()
                && !target.contains("/ipconfigurations/")
                && !path.contains("/publicIPAddresses/") | target.contains("prefixes")
        };
        needed.extend(targets.iter().filter(joins).map(|target| match full_type(target) {
            kind if kind.ends_with("virtualnetworks") => format!("{kind}/joinLoadBalancer/action"),
            kind => format!("{kind}/join/action"),
        }));
        needed
            .into_iter()
            .find(|action| !role.iter().any(|allowed| allowed.eq_ignore_ascii_case(action)))
    }

    fn read(&self, request: &Request, now: Instant) -> Option<Response> {
        let (path, query) = (request.uri().path(), login::query(request));
        let kind = full_type(path).to_lowercase();
        if kind.ends_with("/locations/operations") {
            let operation = self.store.operations.get(last(path).parse::<usize>().ok()?)?;
            return Some(match (operation.ends <= now, operation.fails) {
                (false, _) => with(
                    reply(200, &json!({ "status": "InProgress" })),
                    "retry-after",
                    self.retry_after,
                ),
                (_, false) => reply(200, &json!({ "status": "Succeeded" })),
                _ => reply(
                    200,
                    &json!({ "status": "Failed", "error": { "code": "InternalOperationError", "message": "The operation failed." } }),
                ),
            });
        }
        if kind == "microsoft.compute" {
            let zones = json!([{ "location": "West Europe", "zones": ["2", "3", "1"] }]);
            return Some(reply(
                200,
                &json!({ "resourceTypes": [{ "resourceType": "virtualMachines", "zoneMappings": zones }] }),
            ));
        }
        if kind.ends_with("/virtualnetworks/checkipaddressavailability") {
            let address = query.get("ipAddress")?.parse().ok()?;
            let available = !self.store.private_addresses("").contains(&address);
            return Some(reply(200, &json!({ "available": available })));
        }
        let outer = kind.split('/').nth(1).filter(|outer| READABLE.contains(outer))?;
        let index = self.store.back_references(outer);
        let show = |resource: &Value| {
            let mut shown = Store::render(resource, &index);
            if !query.get("$expand").is_some_and(|what| what.eq_ignore_ascii_case("instanceView")) {
                shown["properties"].as_object_mut().unwrap().remove("instanceView");
            }
            shown
        };
        if let Some(machine) = path.strip_suffix("/instanceView") {
            return Some(self.store.find(machine).map_or_else(
                || missing(machine),
                |m| reply(200, &m["properties"]["instanceView"]),
            ));
        }
        if path.matches('/').count().is_multiple_of(2) {
            let found = self.store.resources.get(&path.to_lowercase()).map(show).or_else(|| {
                let parent = show(self.store.find(&top(path))?);
                let mut all =
                    parent["properties"].as_object()?.values().flat_map(super::document::list);
                all.find(|child| key(child) == path.to_lowercase()).cloned()
            });
            return Some(found.map_or_else(|| missing(path), |found| reply(200, &found)));
        }
        if path.matches('/').count() > 8 && self.store.find(&top(path)).is_none() {
            return Some(missing(path));
        }
        let all = self.store.listing(path);
        let after = query.get("$skiptoken").cloned().unwrap_or_default();
        let rest: Vec<_> = all.into_iter().filter(|resource| key(resource) > after).collect();
        let size = self.page_size.max(usize::from(!after.is_empty()));
        let shown = &rest[..rest.len().min(size)];
        let mut page =
            json!({ "value": shown.iter().map(|resource| show(resource)).collect::<Vec<_>>() });
        if rest.len() > shown.len() {
            let mut next = query.clone();
            next.insert("$skiptoken".into(), shown.last().map_or("/".into(), |last| key(last)));
            let next =
                url::form_urlencoded::Serializer::new(String::new()).extend_pairs(next).finish();
            page["nextLink"] = format!("{}{path}?{next}", self.origin).into();
        }
        Some(reply(200, &page))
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
        if self.store.is_busy(&id) {
            return refuse(429, "RetryableErrorDueToAnotherOperation");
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
                _ => Some(self.start_on(request, &id, 202, now, (true, false))),
            };
        }
        if let Err(refused) = resources::accept(&mut self.store, &id, &mut body)? {
            return Some(refused.response());
        }
        machines::mirror_interface(&mut self.store, &body);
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
        let number = self.store.begin(Operation {
            resource: id.into(),
            ends: now + self.operation_time,
            deletes,
            fails,
        });
        let body = self
            .store
            .find(request.uri().path())
            .filter(|_| status != 202)
            .cloned()
            .unwrap_or_default();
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
            let resource = self.store.resources.get_mut(&id)?;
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
