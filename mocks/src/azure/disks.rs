//! Managed disks, their snapshots, and the data disks of machines.

use std::collections::BTreeSet;
use std::path::Path;

use http::Method;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::document::{
    Outcome, Refused, default, full_type, key, last, list, reply, require, text,
};
use super::manager::Manager;
use super::{MockAzure, machine_key};
use crate::cloud::{Machine, MockCloud};
use crate::storage::{MockStorage, StoredDisk};
use crate::wire::{Request, Response};

/// The VM sizes that the fake knows, each with its maximum number of data disks.
const SIZES: [(&str, usize); 3] =
    [("Standard_D4s_v5", 8), ("Standard_D16s_v5", 32), ("Standard_Z2_v9", 12)];
const SKUS: [&str; 7] = [
    "Standard_LRS",
    "StandardSSD_LRS",
    "StandardSSD_ZRS",
    "Premium_LRS",
    "Premium_ZRS",
    "PremiumV2_LRS",
    "UltraSSD_LRS",
];

pub(super) fn data_disks(machine: &Value) -> &[Value] {
    list(&machine["properties"]["storageProfile"]["dataDisks"])
}

fn size(resource: &Value) -> u64 {
    resource["properties"]["diskSizeGB"].as_u64().unwrap_or(0)
}

fn is_tunable(disk: &Value) -> bool {
    ["PremiumV2_LRS", "UltraSSD_LRS"].contains(&text(&disk["sku"]["name"]))
}

/// Drops the disks that a VM's finished operation has detached. Its instance view lists the rest.
pub(super) fn end_detaches(machine: &mut Value) {
    if let Some(Value::Array(disks)) = machine.pointer_mut("/properties/storageProfile/dataDisks") {
        disks.retain(|entry| entry["toBeDetached"] != true);
        let status = |entry: &Value| json!({ "name": last(&key(&entry["managedDisk"])) });
        machine["properties"]["instanceView"]["disks"] =
            data_disks(machine).iter().map(status).collect();
    }
}

/// The VM's name in a disk's `managedBy`. For a VMSS instance, that differs from its ID.
fn manager_name(machine: &Value) -> String {
    let (collection, _) = text(&machine["id"]).rsplit_once('/').unwrap();
    format!("{collection}/{}", text(&machine["name"]))
}

/// Applies a PATCH.
pub(super) fn merge(base: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields.iter().for_each(|(name, value)| merge(&mut base[name], value)),
        None => *base = patch.clone(),
    }
}

impl Manager {
    /// `None` if the request is not specific to disks.
    pub(super) fn serve_disks(
        &mut self,
        request: &Request,
        body: &Value,
        now: Instant,
    ) -> Option<Response> {
        let (path, method) = (request.uri().path(), request.method());
        let kind = full_type(path).to_lowercase();
        let kind = kind.strip_prefix("microsoft.compute/")?;
        if kind == "locations/vmsizes" {
            let sizes = SIZES.map(|(name, most)| json!({ "name": name, "maxDataDiskCount": most }));
            return Some(reply(200, &json!({ "value": sizes })));
        }
        let of_machine = body["properties"]["storageProfile"].is_object()
            && body["properties"]["networkProfileConfiguration"].is_null();
        match (kind, method.as_str()) {
            ("disks", "GET") => {
                self.note_holders();
                return None;
            }
            ("snapshots", "GET") => {
                self.end_copies(now);
                return None;
            }
            ("disks" | "snapshots", "PUT" | "PATCH" | "DELETE") => self.note_holders(),
            ("virtualmachines", "PATCH" | "PUT")
            | ("virtualmachinescalesets/virtualmachines", "PUT")
                if of_machine =>
            {
                self.note_holders()
            }
            _ => return None,
        }
        let old = self.store.find(path).cloned();
        if let Some(refusal) =
            self.precondition(request, old.as_ref(), method == Method::PUT && !of_machine)
        {
            return Some(refusal);
        }
        let (old, mut new) = (old.unwrap_or_default(), body.clone());
        let id = old["id"].as_str().unwrap_or(path).to_owned();
        if method == Method::DELETE {
            let attached = Refused(
                409,
                "OperationNotAllowed",
                format!("Disk {} is attached to a VM.", last(path)),
            );
            return Some(if old["managedBy"].is_null() {
                self.start_on(request, &id, 202, now, (true, false))
            } else {
                attached.response()
            });
        }
        if method == Method::PATCH || of_machine {
            new = old.clone();
            merge(&mut new, body);
        }
        let checked = if of_machine {
            self.check_data_disks(&new)
        } else {
            self.accept_disk(kind, &id, &old, &mut new)
        };
        if let Err(refused) = checked {
            return Some(refused.response());
        }
        if of_machine || new["properties"]["completionPercent"] == 0 {
            self.disks_written.insert(id.to_lowercase(), now);
        }
        self.store.put(&id, new, "Updating");
        let status = if kind == "virtualmachines" && method == Method::PUT { 200 } else { 202 };
        Some(self.start(request, &id, status, now, false))
    }

    /// Why a write cannot begin, if it cannot.
    pub(super) fn precondition(
        &mut self,
        request: &Request,
        old: Option<&Value>,
        creates: bool,
    ) -> Option<Response> {
        let path = request.uri().path();
        let etag = request.headers().get("if-match").map(|etag| etag.to_str().unwrap());
        if let Some(refusal) = old.and_then(|_| self.conflict(path)) {
            return Some(refusal);
        }
        let (status, code) = match old {
            None if request.method() == Method::DELETE => return Some(reply(204, &Value::Null)),
            None if !creates => (404, "ResourceNotFound"),
            Some(old) if etag.is_some_and(|etag| old["etag"] != etag) => {
                (412, "PreconditionFailed")
            }
            _ => return None,
        };
        Some(Refused(status, code, format!("The request on {path} cannot go on.")).response())
    }

    /// The machines that a disk is attached to, with its LUN on each.
    fn holders<'a>(&'a self, disk: &'a str) -> impl Iterator<Item = (&'a Value, &'a Value)> {
        self.store.all("virtualMachines").filter_map(move |machine| {
            let entry =
                data_disks(machine).iter().find(|entry| key(&entry["managedDisk"]) == disk)?;
            Some((machine, &entry["lun"]))
        })
    }

    /// Completes snapshot copies to another region, which take as long as `slow_states`.
    fn end_copies(&mut self, now: Instant) {
        for (id, began) in &self.disks_written {
            if id.contains("/snapshots/")
                && *began + self.slow_states <= now
                && let Some(snapshot) = self.store.resources.get_mut(id)
            {
                snapshot["properties"]["completionPercent"] = 100.into();
            }
        }
    }

    /// Updates each disk's `managedBy` to match the VMs' data disks.
    fn note_holders(&mut self) {
        for id in Vec::from_iter(self.store.all("disks").map(key)) {
            let holders =
                Vec::from_iter(self.holders(&id).map(|(machine, _)| manager_name(machine)));
            let disk = self.store.resources.get_mut(&id).unwrap();
            (disk["managedBy"], disk["managedByExtended"]) =
                (json!(holders.first()), json!(holders));
        }
    }

    fn accept_disk(&self, kind: &str, id: &str, old: &Value, new: &mut Value) -> Outcome {
        let name = last(id);
        let fits = name.len() <= 80
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        require(fits, "InvalidParameter", name)?;
        require(new["location"].is_string(), "LocationRequired", name)?;
        let creation = new["properties"]["creationData"].clone();
        require(
            old.is_null() || old["properties"]["creationData"] == creation,
            "PropertyChangeNotAllowed",
            "creationData",
        )?;
        require(
            old.is_null() || list(&old["zones"]) == list(&new["zones"]),
            "PropertyChangeNotAllowed",
            "zones",
        )?;
        let mut least = size(old).max(1);
        match text(&creation["createOption"]) {
            option @ ("Copy" | "CopyStart") if old.is_null() => {
                let source = self.store.find(text(&creation["sourceResourceId"]));
                require(source.is_some(), "NotFound", "the source")?;
                let source = source.unwrap();
                let is_local = source["location"] == new["location"];
                require(is_local == (option == "Copy"), "InvalidParameter", "the source's region")?;
                if option == "CopyStart" {
                    let incremental =
                        [source, &*new].map(|it| it["properties"]["incremental"] == true);
                    require(incremental == [true; 2], "InvalidParameter", "incremental")?;
                    new["properties"]["completionPercent"] = 0.into();
                }
                least = size(source);
                default(&mut new["properties"]["diskSizeGB"], least);
            }
            option => require(
                ["Copy", "CopyStart", "Empty"].contains(&option),
                "InvalidParameter",
                "createOption",
            )?,
        }
        default(&mut new["properties"]["diskSizeGB"], size(old));
        require(size(new) >= least, "InvalidResizeWithName", "diskSizeGB")?;
        default(&mut new["properties"]["timeCreated"], "2026-01-01T00:00:00.1234567+00:00");
        if kind == "disks" {
            let (sku, properties) = (text(&new["sku"]["name"]), &new["properties"]);
            require(SKUS.contains(&sku), "InvalidParameter", "sku")?;
            require(
                !sku.ends_with("ZRS") || list(&new["zones"]).is_empty(),
                "InvalidParameter",
                "a ZRS disk has no zone",
            )?;
            require(
                is_tunable(new) || properties["diskIOPSReadWrite"].is_null(),
                "InvalidParameter",
                "diskIOPSReadWrite",
            )?;
        }
        Ok(())
    }

    fn check_data_disks(&self, machine: &Value) -> Outcome {
        let vm_size = &machine["properties"]["hardwareProfile"]["vmSize"];
        let (_, most) = SIZES.into_iter().find(|(name, _)| vm_size == name).unwrap_or(SIZES[0]);
        if data_disks(machine).len() > most {
            let message = format!(
                "The maximum number of data disks allowed to be attached to a VM of this size is {most}."
            );
            return Err(Refused(409, "OperationNotAllowed", message));
        }
        let mut luns = BTreeSet::new();
        for entry in data_disks(machine) {
            let id = key(&entry["managedDisk"]);
            require(
                entry["lun"].as_u64().is_some_and(|lun| lun < 64 && luns.insert(lun)),
                "InvalidParameter",
                "lun",
            )?;
            require(entry["createOption"] == "Attach", "InvalidParameter", "createOption")?;
            let disk = self
                .store
                .find(&id)
                .ok_or_else(|| Refused(404, "NotFound", format!("Disk {id} is not found.")))?;
            require(
                list(&disk["zones"]).is_empty() || disk["zones"] == machine["zones"],
                "BadRequest",
                "the disk is in another zone",
            )?;
            let shares = disk["properties"]["maxShares"].as_u64().unwrap_or(1);
            let others =
                self.holders(&id).filter(|(other, _)| key(other) != key(machine)).count() as u64;
            require(others < shares, "AttachDiskWhileBeingDetached", &id)?;
            let cacheable = !is_tunable(disk) && shares == 1 && size(disk) < 4096;
            require(cacheable || entry["caching"] == "None", "InvalidParameter", "caching")?;
        }
        Ok(())
    }
}

impl MockStorage for MockAzure {
    fn disks(&self) -> Vec<StoredDisk> {
        let state = self.state();
        let stored = |resource: &Value| {
            let (id, source) = (
                key(resource),
                resource["properties"]["creationData"]["sourceResourceId"].as_str(),
            );
            let holders = state.holders(&id);
            let attached = holders
                .map(|(vm, lun)| {
                    (text(&vm["properties"]["osProfile"]["computerName"]).into(), lun.to_string())
                })
                .collect();
            StoredDisk {
                is_snapshot: id.contains("/snapshots/"),
                gib: size(resource),
                kind: text(&resource["sku"]["name"]).into(),
                source: source.map(str::to_lowercase),
                attached,
                id,
            }
        };
        state.store.all("disks").chain(state.store.all("snapshots")).map(stored).collect()
    }

    fn is_in_transit(&self, disk: &str, machine: &Machine) -> bool {
        let state = self.state();
        let Some(machine) = state.store.find(&machine_key(machine)) else { return false };
        let mut shown = list(&machine["properties"]["instanceView"]["disks"]).iter();
        let entry = data_disks(machine).iter().find(|entry| key(&entry["managedDisk"]) == disk);
        entry.is_some_and(|entry| {
            entry["toBeDetached"] == true || !shown.any(|status| status["name"] == last(disk))
        })
    }

    fn node_id(&self, machine: &Machine) -> String {
        machine.node_name.clone()
    }

    fn run_on(&self, machine: &Machine) -> Vec<(String, String)> {
        self.state().local_machine = Some(machine_key(machine));
        self.env()
    }

    fn device_files(&self, _: &StoredDisk, lun: &str, device: &Path) -> Vec<(String, String)> {
        vec![(format!("dev/disk/azure/scsi1/lun{lun}"), device.display().to_string())]
    }
}
