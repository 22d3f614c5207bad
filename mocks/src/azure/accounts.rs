//! Storage accounts, their keys and their file service.

use base64::prelude::*;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::MockAzure;
use super::disks::merge;
use super::document::{
    Outcome, Refused, children, default, full_type, key, last, list, reply, require, text, top,
    with,
};
use super::manager::Manager;
use crate::wire::{Request, Response};

/// The first key of every storage account, until it is rotated.
pub const ACCOUNT_KEY: &str = "bWFkZS11cC1hY2NvdW50LWtleQ==";
const SECOND_KEY: &str = "bWFkZS11cC1zZWNvbmQta2V5";

pub(super) fn no_account(path: &str) -> Refused {
    Refused(404, "ParentResourceNotFound", format!("{} was not found.", top(path)))
}

fn check_account(name: &str, account: &Value) -> Outcome {
    let fits = (3..=24).contains(&name.len())
        && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit());
    require(fits, "AccountNameInvalid", name)?;
    require(account["location"].is_string(), "LocationRequired", name)?;
    let (sku, classic) =
        (text(&account["sku"]["name"]), ["Standard_LRS", "Standard_GRS", "Standard_RAGRS"]);
    let premium = ["Premium_LRS", "Premium_ZRS"].contains(&sku);
    let goes_together = match text(&account["kind"]) {
        "StorageV2" => sku.starts_with("Standard_") || sku == "Premium_LRS",
        "FileStorage" => premium || sku.contains("V2_"),
        "BlockBlobStorage" => premium,
        "Storage" | "BlobStorage" => classic.contains(&sku),
        _ => return require(false, "AccountPropertyIsInvalid", "kind"),
    };
    require(goes_together, "InvalidValuesForRequestParameters", "kind and sku")
}

impl Manager {
    /// `None` if the request is no write of an account, and not about its keys or file service.
    pub(super) fn serve_accounts(
        &mut self,
        request: &Request,
        body: &Value,
        now: Instant,
    ) -> Option<Response> {
        let path = request.uri().path();
        let kind = full_type(path);
        let account = self.store.find(&top(path)).cloned();
        let answer = match (kind.strip_prefix("Microsoft.Storage/")?, request.method().as_str()) {
            ("storageAccounts", "PUT") => return self.put_account(request, body, now),
            ("storageAccounts/listKeys" | "storageAccounts/fileServices", _)
                if account.is_none() =>
            {
                return Some(no_account(path).response());
            }
            ("storageAccounts/listKeys", "POST") => json!({ "keys": self.keys(last(&top(path))) }),
            ("storageAccounts/fileServices", "GET") => self.file_service(path),
            ("storageAccounts/fileServices", "PUT") => {
                let premium = text(&account?["sku"]["name"]).starts_with("Premium");
                let smb = &body["properties"]["protocolSettings"]["smb"];
                if !premium && smb["multichannel"].is_object() {
                    let message = "SMB Multichannel is not supported for the account.".into();
                    return Some(Refused(409, "FeatureNotSupportedForAccount", message).response());
                }
                let mut service = self.file_service(path);
                merge(&mut service, body);
                self.store.put(path, service.clone(), "Succeeded");
                service
            }
            _ => return None,
        };
        Some(reply(200, &answer))
    }

    fn file_service(&self, path: &str) -> Value {
        let retention = json!({ "enabled": true, "days": 7 });
        let new = json!({ "properties": { "shareDeleteRetentionPolicy": retention } });
        self.store.find(path).cloned().unwrap_or(new)
    }

    /// The two keys of an account, as `listKeys` shows them.
    pub(super) fn keys(&self, account: &str) -> [Value; 2] {
        self.files.keys.get(account).cloned().unwrap_or_else(|| {
            [("key1", ACCOUNT_KEY), ("key2", SECOND_KEY)].map(|(name, value)| {
                json!({ "keyName": name, "value": value, "creationTime": "2020-01-01T00:00:00Z" })
            })
        })
    }

    fn put_account(&mut self, request: &Request, body: &Value, now: Instant) -> Option<Response> {
        let path = request.uri().path();
        let old = self.store.find(path).cloned().unwrap_or_default();
        if let Some(refusal) =
            self.precondition(request, Some(&old).filter(|it| it.is_object()), true)
        {
            return Some(refusal);
        }
        let elsewhere =
            |other: &Value| other["name"] == last(path) && key(other) != path.to_lowercase();
        if self.store.all("storageAccounts").any(elsewhere) {
            let taken = Refused(409, "StorageAccountAlreadyTaken", "The name is taken.".into());
            return Some(taken.response());
        }
        if let Err(refused) = check_account(last(path), body).and(self.check_network_rules(body)) {
            return Some(refused.response());
        }
        let mut new = body.clone();
        for kept in ["creationTime", "privateEndpointConnections"] {
            new["properties"][kept] = old["properties"][kept].clone();
        }
        default(&mut new["properties"]["creationTime"], jiff::Timestamp::now().to_string());
        self.store.put(path, new, "Succeeded");
        // Creating an account returns an empty body, and is polled only through `Location`.
        let mut accepted = self.start(request, path, 202, now, false);
        let link = accepted.headers_mut().remove("azure-asyncoperation")?;
        Some(with(
            accepted,
            "location",
            link.to_str().ok()?.replace("/operations/", "/asyncoperations/"),
        ))
    }

    /// A rule can name only a subnet that has the service endpoint.
    fn check_network_rules(&self, account: &Value) -> Outcome {
        list(&account["properties"]["networkAcls"]["virtualNetworkRules"]).iter().try_for_each(
            |rule| {
                let subnet = self.store.find(&key(rule)).unwrap_or(&Value::Null);
                let mut endpoints = children(subnet, "serviceEndpoints").iter();
                let served =
                    endpoints.any(|it| text(&it["service"]).starts_with("Microsoft.Storage"));
                require(served, "NetworkAclsValidationFailure", &key(rule))
            },
        )
    }

    /// The answer at the `Location` of an account that is being created.
    pub(super) fn poll_account(&self, path: &str, now: Instant) -> Option<Response> {
        let number = path.split_once("/asyncoperations/")?.1.parse::<usize>().ok()?;
        let running = self.store.operations.get(number)?.ends > now;
        Some(with(
            reply(if running { 202 } else { 200 }, &Value::Null),
            "retry-after",
            self.retry_after,
        ))
    }
}

impl MockAzure {
    /// All storage accounts.
    pub fn accounts(&self) -> Vec<Value> {
        self.state().store.all("storageAccounts").cloned().collect()
    }

    /// Replaces the first (0) or the second (1) key of an account, and returns the new one.
    pub fn rotate_key(&self, account: &str, index: usize) -> String {
        let mut state = self.state();
        let serial = state.store.next();
        let new = BASE64_STANDARD.encode(format!("made-up-key-{serial}"));
        let mut keys = state.keys(account);
        keys[index]["value"] = new.clone().into();
        keys[index]["creationTime"] = jiff::Timestamp::now().to_string().into();
        state.files.keys.insert(account.into(), keys);
        new
    }

    /// Whether the key is valid for the account.
    pub fn accepts_key(&self, account: &str, key: &str) -> bool {
        self.state().keys(account).iter().any(|it| it["value"] == key)
    }

    /// All snapshots of file shares.
    pub fn share_snapshots(&self) -> Vec<Value> {
        self.state().store.all("shareSnapshots").cloned().collect()
    }

    /// All file shares.
    pub fn shares(&self) -> Vec<Value> {
        self.state().store.all("shares").cloned().collect()
    }
}
