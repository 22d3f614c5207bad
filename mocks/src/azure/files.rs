//! The Files REST API, at `/files/<account>`: who may call it, and its shares.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use quick_xml::escape::escape;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::document::{Outcome, Refused, key, require, text, top, with};
use super::file_tree::{Entry, EntryKind, Tree};
use super::manager::{Manager, header};
use super::shares::{ACCOUNT_IS_FULL, no_share};
use super::{login, shared_key};
use crate::tap::{Call, Refusal};
use crate::wire::{Request, Response};

/// The headers that stand for a share's properties in Resource Manager.
const PROPERTIES: [(&str, &str); 6] = [
    ("x-ms-share-quota", "shareQuota"),
    ("x-ms-enabled-protocols", "enabledProtocols"),
    ("x-ms-access-tier", "accessTier"),
    ("x-ms-root-squash", "rootSquash"),
    ("x-ms-share-provisioned-iops", "provisionedIops"),
    ("x-ms-share-provisioned-bandwidth-mibps", "provisionedBandwidthMibps"),
];

/// The keys and files of storage accounts, which are not ARM resources.
#[derive(Default)]
pub(super) struct Files {
    /// By account, the keys that have been rotated.
    pub keys: BTreeMap<String, [Value; 2]>,
    /// By the lower-cased ID of a share or a snapshot.
    pub trees: BTreeMap<String, Tree>,
}

impl Files {
    pub(super) fn tree(&mut self, id: &str) -> &mut Tree {
        let empty = || Tree::from([(String::new(), Entry::new(EntryKind::Directory, ""))]);
        self.trees.entry(id.to_lowercase()).or_insert_with(empty)
    }
}

/// The account, the share and the path inside it.
pub(super) fn address(path: &str) -> Option<[String; 3]> {
    let mut parts = path.strip_prefix("/files/")?.splitn(3, '/');
    let mut next = || percent_decode_str(parts.next().unwrap_or_default()).decode_utf8_lossy();
    Some([next().into(), next().into(), next().into()])
}

/// Names such as `PUT share`, `PUT share snapshot`, `GET directory list` and `HEAD file`.
pub(super) fn classify(request: &Request) -> Option<Call> {
    let ([_, share, _], query) = (address(request.uri().path())?, login::query(request));
    let unnamed = if share.is_empty() { "account" } else { "file" };
    let kind = query.get("restype").map_or(unnamed, String::as_str);
    let part = query.get("comp").map(|part| format!(" {part}")).unwrap_or_default();
    let operation = format!("{} {kind}{part}", request.method());
    let write = !request.method().is_safe();
    Some(Call { api: "files", operation, target: share, write, status: 0 })
}

pub(super) fn answer(status: u16, xml: &str) -> Response {
    let prolog = if xml.is_empty() { "" } else { "\u{feff}<?xml version=\"1.0\"?>" };
    http::Response::builder().status(status).body(format!("{prolog}{xml}").into()).unwrap()
}

fn error(Refused(status, code, message): Refused) -> Response {
    let message = escape(message);
    let xml =
        format!("<Error><Code>{code}</Code><Message>{message}\nRequestId:0</Message></Error>");
    with(answer(status, &xml), "x-ms-error-code", code)
}

pub(super) fn refuse(refusal: Refusal) -> Response {
    let (status, code) = match refusal {
        Refusal::Throttled => (503, "ServerBusy"),
        Refusal::Internal | Refusal::OperationFails => (500, "InternalError"),
        Refusal::Denied => (403, "AuthorizationFailure"),
        Refusal::Quota => (413, "ShareSizeLimitReached"),
        Refusal::Conflict => (409, "ShareBeingDeleted"),
        Refusal::Stale => (412, "ConditionNotMet"),
    };
    error(Refused(status, code, "The request was refused.".into()))
}

fn metadata(request: &Request) -> Value {
    let pairs = request.headers().iter().filter_map(|(name, value)| {
        Some((name.as_str().strip_prefix("x-ms-meta-")?, value.to_str().ok()?))
    });
    pairs.collect()
}

fn properties(request: &Request) -> Value {
    let pairs = PROPERTIES.iter().filter_map(|&(name, property)| {
        let value = header(request, name)?;
        Some((property, value.parse::<u64>().map_or_else(|_| json!(value), Value::from)))
    });
    json!({ "properties": pairs.collect::<Value>() })
}

fn describe(share: &Value) -> Response {
    let (mut response, share) = (answer(200, ""), &share["properties"]);
    for (name, property) in PROPERTIES.into_iter().filter(|row| !share[row.1].is_null()) {
        response = with(response, name, share[property].to_string().trim_matches('"'));
    }
    for (name, value) in share["metadata"].as_object().into_iter().flatten() {
        let name: http::HeaderName = format!("x-ms-meta-{name}").parse().unwrap();
        response.headers_mut().insert(name, text(value).parse().unwrap());
    }
    response
}

impl Manager {
    pub(super) fn serve_files(&mut self, request: &Request, now: Instant) -> Option<Response> {
        let [account, share, path] = address(request.uri().path())?;
        let outcome = match self.admit_to_account(request, &account) {
            Err(refused) => Err(refused),
            Ok(account) => {
                let id = format!("{account}/fileServices/default/shares/{share}");
                match classify(request)?.operation.as_str() {
                    "GET account list" => Ok(self.list_shares(&account, request)),
                    operation if operation.contains(" share") => {
                        self.serve_share(operation, &id, request).transpose()?
                    }
                    operation => {
                        self.serve_tree(operation, &id, &path, request, now).transpose()?
                    }
                }
            }
        };
        let mut response = outcome.unwrap_or_else(error);
        if request.method() == http::Method::HEAD {
            response.body_mut().clear();
        }
        Some(response)
    }

    pub(super) fn account_named(&self, name: &str) -> Option<&Value> {
        self.store.all("storageAccounts").find(|account| account["name"] == name)
    }

    /// The ID of the account, if the caller may use it.
    fn admit_to_account(&self, request: &Request, name: &str) -> Outcome<String> {
        let forbidden = |code| Refused(403, code, "The request is not authorized.".into());
        require(header(request, "x-ms-version").is_some(), "MissingRequiredHeader", "version")?;
        if request.method() == http::Method::PUT && header(request, "content-length").is_none() {
            return Err(Refused(411, "MissingContentLengthHeader", "No length.".into()));
        }
        let signed = |key: &Value| shared_key::is_signed(request, name, text(&key["value"]));
        let account = self.account_named(name).filter(|_| self.keys(name).iter().any(signed));
        let account = account.ok_or_else(|| forbidden("AuthenticationFailed"))?;
        if account["properties"]["allowSharedKeyAccess"] == false {
            return Err(forbidden("KeyBasedAuthenticationNotPermitted"));
        }
        if self.outside_the_network
            && account["properties"]["networkAcls"]["defaultAction"] == "Deny"
        {
            return Err(forbidden("AuthorizationFailure"));
        }
        Ok(text(&account["id"]).into())
    }

    fn serve_share(
        &mut self,
        operation: &str,
        id: &str,
        request: &Request,
    ) -> Outcome<Option<Response>> {
        let query = login::query(request);
        let time = query.get("sharesnapshot").map(String::as_str);
        if operation == "PUT share" {
            if self.store.find(id).is_some() {
                return Err(Refused(409, "ShareAlreadyExists", "The share exists.".into()));
            }
            let mut share = properties(request);
            share["properties"]["metadata"] = metadata(request);
            // The Go driver recognises a full account by this response.
            let full = |it: Refused| if it.1 == ACCOUNT_IS_FULL { no_share() } else { it };
            return self.save_share(id, &share).map(|_| Some(answer(201, ""))).map_err(full);
        }
        let share = self.share(id, time)?;
        let change = match operation {
            "GET share" | "HEAD share" => return Ok(Some(describe(&share))),
            "PUT share properties" => properties(request),
            "PUT share metadata" => json!({ "properties": { "metadata": metadata(request) } }),
            "PUT share snapshot" => {
                let snapshot = self.take_snapshot(id, &metadata(request))?;
                let time = text(&snapshot["properties"]["snapshotTime"]);
                return Ok(Some(with(answer(201, ""), "x-ms-snapshot", time)));
            }
            "DELETE share" => {
                let alone = time.is_none() && header(request, "x-ms-delete-snapshots").is_none();
                if alone && !self.snapshots_of(id).is_empty() {
                    return Err(Refused(409, "ShareHasSnapshots", "It has snapshots.".into()));
                }
                return self.delete_share(id, time).map(|()| Some(answer(202, "")));
            }
            _ => return Ok(None),
        };
        self.save_share(id, &change).map(|_| Some(answer(200, "")))
    }

    fn list_shares(&self, account: &str, request: &Request) -> Response {
        let query = login::query(request);
        let includes = |what| query.get("include").is_some_and(|list| list.contains(what));
        let snapshots = self.store.all("shareSnapshots").filter(|_| includes("snapshots"));
        let all = self.store.all("shares").chain(snapshots);
        let prefix = query.get("prefix").map_or("", String::as_str);
        let listed = all.filter(|it| {
            top(&key(it)) == account.to_lowercase() && text(&it["name"]).starts_with(prefix)
        });
        let item = |share: &Value| {
            let properties = &share["properties"];
            let mut xml = format!("<Share><Name>{}</Name>", text(&share["name"]));
            if let Some(time) = properties["snapshotTime"].as_str() {
                xml += &format!("<Snapshot>{time}</Snapshot>");
            }
            xml += &format!("<Properties><Quota>{}</Quota></Properties>", properties["shareQuota"]);
            if let Some(pairs) = properties["metadata"].as_object().filter(|_| includes("metadata"))
            {
                let pair = |(name, value)| format!("<{name}>{}</{name}>", escape(text(value)));
                xml +=
                    &format!("<Metadata>{}</Metadata>", pairs.iter().map(pair).collect::<String>());
            }
            xml + "</Share>"
        };
        self.page("Shares", listed.map(item).collect(), request)
    }

    /// The part of a listing that the request's marker points at.
    pub(super) fn page(&self, element: &str, items: Vec<String>, request: &Request) -> Response {
        let marker = login::query(request).remove("marker");
        let start = marker.as_ref().map_or(0, |it| it.trim_start_matches("/at+").parse().unwrap());
        let end = items.len().min(start + self.page_size.max(usize::from(marker.is_some())));
        let next = if end < items.len() {
            format!("<NextMarker>/at+{end}</NextMarker>")
        } else {
            "<NextMarker />".into()
        };
        let items = items[start.min(end)..end].concat();
        let xml = format!(
            "<EnumerationResults><{element}>{items}</{element}>{next}</EnumerationResults>"
        );
        answer(200, &xml)
    }
}
