//! File shares and their snapshots: the rules that both APIs apply, and Resource Manager's side.

use serde_json::{Value, json};

use super::accounts::no_account;
use super::disks::merge;
use super::document::{Outcome, Refused, default, full_type, key, last, reply, require, text, top};
use super::login;
use super::manager::{Manager, header};
use crate::wire::{Request, Response};

const LARGEST_GIB: u64 = 102_400;
/// The first version of Resource Manager's API that knows provisioned IOPS and bandwidth.
const PROVISIONED_V2_SINCE: &str = "2024-01-01";
pub(super) const ACCOUNT_IS_FULL: &str = "TotalSharesProvisionedCapacityExceedsAccountLimit";

/// Where the store keeps a snapshot. Azure gives it no ID of its own.
pub(super) fn snapshot_id(share: &str, time: &str) -> String {
    format!("{share}/shareSnapshots/{time}")
}

pub(super) fn no_share() -> Refused {
    Refused(404, "ShareNotFound", "The specified share does not exist.".into())
}

fn check_share(name: &str, account: &Value, share: &Value) -> Outcome {
    let plain = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    require(
        plain && (3..=63).contains(&name.len()) && !name.contains("--") && !name.ends_with('-'),
        "InvalidResourceName",
        name,
    )?;
    let (sku, share) = (text(&account["sku"]["name"]), &share["properties"]);
    let holds_files = account["kind"] == "FileStorage"
        || (account["kind"] == "StorageV2" && sku.starts_with("Standard"));
    require(holds_files, "FeatureNotSupportedForAccount", "file shares")?;
    let nfs = share["enabledProtocols"] == "NFS";
    require(!nfs || sku.starts_with("Premium"), "InvalidHeaderValue", "enabledProtocols")?;
    require(nfs || share["rootSquash"].is_null(), "InvalidHeaderValue", "rootSquash")?;
    let provisioned =
        !share["provisionedIops"].is_null() || !share["provisionedBandwidthMibps"].is_null();
    require(!provisioned || sku.contains("V2_"), "UnsupportedHeader", "provisionedIops")?;
    let least = match sku {
        _ if sku.starts_with("Premium_") => 100,
        _ if sku.contains("V2_") => 32,
        _ => 1,
    };
    require(
        share["shareQuota"].as_u64().is_some_and(|gib| (least..=LARGEST_GIB).contains(&gib)),
        "InvalidHeaderValue",
        "shareQuota",
    )?;
    check_metadata(&share["metadata"])
}

/// Names are C# identifiers, and all pairs together have at most 8 KiB.
fn check_metadata(metadata: &Value) -> Outcome {
    let mut size = 0;
    for (name, value) in metadata.as_object().into_iter().flatten() {
        let identifier = name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && name.starts_with(|first: char| !first.is_ascii_digit());
        require(identifier, "InvalidMetadata", name)?;
        size += name.len() + text(value).len();
    }
    require(size <= 8192, "MetadataTooLarge", "metadata")
}

impl Manager {
    /// `None` if the request is not about shares.
    pub(super) fn serve_shares(&mut self, request: &Request, body: &Value) -> Option<Response> {
        let (path, query) = (request.uri().path(), login::query(request));
        if full_type(path) != "Microsoft.Storage/storageAccounts/fileServices/shares" {
            return None;
        }
        if self.store.find(&top(path)).is_none() {
            return Some(no_account(path).response());
        }
        let method = request.method().as_str();
        let old = self.store.find(path).cloned();
        if method != "GET"
            && let Some(refusal) = self.precondition(request, old.as_ref(), method == "PUT")
        {
            return Some(refusal);
        }
        let mut body = body.clone();
        if query["api-version"].as_str() < PROVISIONED_V2_SINCE
            && let Some(properties) = body.get_mut("properties").and_then(Value::as_object_mut)
        {
            properties.retain(|name, _| !name.starts_with("provisioned"));
        }
        let of_snapshots = query.get("$expand").is_some_and(|what| what == "snapshots");
        let time = header(request, "x-ms-snapshot");
        let outcome = match method {
            "GET" if path.ends_with("/default/shares") && of_snapshots => {
                Ok(self.list_with_snapshots(path, query.get("$filter").map_or("", String::as_str)))
            }
            "GET" if path.ends_with("/default/shares") => return None,
            "GET" => self.share(path, time),
            "PUT" if of_snapshots => self.take_snapshot(path, &body["properties"]["metadata"]),
            "PUT" | "PATCH" => self.save_share(path, &body),
            "DELETE" => self.delete_share(path, time).map(|()| Value::Null),
            _ => return None,
        };
        Some(outcome.map_or_else(|refused| refused.response(), |body| reply(200, &body)))
    }

    /// Resource Manager lists snapshots without their metadata.
    fn list_with_snapshots(&mut self, path: &str, filter: &str) -> Value {
        let inner = filter.strip_prefix("startswith(name, ").and_then(|it| it.strip_suffix(')'));
        let prefix = inner.unwrap_or(filter);
        let mut items = Vec::new();
        for share in self.store.listing(path) {
            if text(&share["name"]).starts_with(prefix) {
                items.extend(self.store.listing(&format!("{}/shareSnapshots", key(&share))));
                items.push(share);
            }
        }
        for item in &mut items {
            item["properties"].as_object_mut().unwrap().remove("metadata");
        }
        json!({ "value": items })
    }

    /// A share, or its snapshot of that time.
    pub(super) fn share(&self, id: &str, time: Option<&str>) -> Outcome<Value> {
        let share = self.store.find(id).ok_or_else(no_share)?;
        let Some(time) = time else { return Ok(share.clone()) };
        let message = "The specified share snapshot does not exist.";
        let snapshot = self.store.find(&snapshot_id(id, time)).cloned();
        snapshot.ok_or(Refused(404, "ShareSnapshotNotFound", message.into()))
    }

    /// Creates or changes a share. Metadata are replaced as a whole.
    pub(super) fn save_share(&mut self, id: &str, change: &Value) -> Outcome<Value> {
        let account = self.store.find(&top(id)).ok_or_else(|| no_account(id))?;
        let mut share = self.store.find(id).cloned().unwrap_or_default();
        if change["properties"]["metadata"].is_object() {
            share["properties"]["metadata"] = json!({});
        }
        merge(&mut share, change);
        default(&mut share["properties"]["enabledProtocols"], "SMB");
        check_share(last(id), account, &share)?;
        // The shares of a premium account are limited to 100 TiB in total.
        let is_sibling =
            |other: &&Value| top(&key(other)) == key(account) && key(other) != id.to_lowercase();
        let shares = self.store.all("shares").filter(is_sibling).chain([&share]);
        let gib: u64 = shares.filter_map(|share| share["properties"]["shareQuota"].as_u64()).sum();
        let premium = text(&account["sku"]["name"]).starts_with("Premium_");
        require(gib <= LARGEST_GIB || !premium, ACCOUNT_IS_FULL, "shareQuota")?;
        self.store.put(id, share, "Succeeded");
        self.share(id, None)
    }

    pub(super) fn take_snapshot(&mut self, id: &str, metadata: &Value) -> Outcome<Value> {
        let mut snapshot = self.share(id, None)?;
        check_metadata(metadata)?;
        if metadata.as_object().is_some_and(|pairs| !pairs.is_empty()) {
            snapshot["properties"]["metadata"] = metadata.clone();
        }
        let second = jiff::Timestamp::from_second(1_750_000_000 + i64::from(self.store.next()));
        let time = second.unwrap().strftime("%Y-%m-%dT%H:%M:%S.0000000Z").to_string();
        snapshot["properties"]["snapshotTime"] = time.clone().into();
        self.store.put(&snapshot_id(id, &time), snapshot, "Succeeded");
        let tree = self.files.tree(id).clone();
        *self.files.tree(&snapshot_id(id, &time)) = tree;
        self.share(id, Some(&time))
    }

    pub(super) fn snapshots_of(&self, id: &str) -> Vec<Value> {
        let inside = format!("{}/", id.to_lowercase());
        let all = self.store.all("shareSnapshots");
        all.filter(|it| key(it).starts_with(&inside)).cloned().collect()
    }

    /// Deletes one snapshot, or a share with all of them.
    pub(super) fn delete_share(&mut self, id: &str, time: Option<&str>) -> Outcome {
        let mut doomed = vec![self.share(id, time)?];
        if time.is_none() {
            doomed.extend(self.snapshots_of(id));
        }
        for id in doomed.iter().map(key) {
            self.store.remove(&id);
            self.files.trees.remove(&id);
        }
        Ok(())
    }
}
