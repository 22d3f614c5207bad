//! Lists disks with the nodes that they are attached to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use cloud_api::{Disk, Result};
use cloud_kit::Overlay;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{DISKS, ManagedDisks, attached_vms};
use crate::arm::Json;
use crate::machines::MachineId;
use crate::resource::id::{name_of, resource_id, segment};

/// What this process knows of attachments, to correct list results that may be stale.
pub(super) struct AttachmentCache {
    /// The lower-cased IDs of the disks that it has recently attached or detached.
    own: Overlay<String, ()>,
    /// Disk IDs as Kubernetes spells them, by their lower case. Kubernetes compares them exactly.
    spellings: Mutex<BTreeMap<String, String>>,
    /// The possible Node names of each VM, the likeliest first, by lower-cased VM ID.
    names: Mutex<HashMap<String, Vec<String>>>,
}

impl AttachmentCache {
    pub fn new(read_lag: Duration) -> Self {
        Self { own: Overlay::new(read_lag), spellings: Mutex::default(), names: Mutex::default() }
    }

    pub fn attached(&self, disk: &str, node: &str, machine: &MachineId) {
        self.own.record(disk.to_lowercase(), Some(()));
        self.spellings.lock().insert(disk.to_lowercase(), disk.into());
        self.names.lock().insert(machine.as_str().to_lowercase(), vec![node.into()]);
    }

    pub fn detached(&self, disk: &str) {
        self.own.record(disk.to_lowercase(), None);
    }

    pub fn deleted(&self, disk: &str) {
        self.spellings.lock().remove(&disk.to_lowercase());
    }

    /// The possible Node names of a VM; none if the VM is gone.
    pub async fn names_of(&self, disks: &ManagedDisks, machine: &MachineId) -> Result<Vec<String>> {
        let key = machine.as_str().to_lowercase();
        if let Some(names) = self.names.lock().get(&key) {
            return Ok(names.clone());
        }
        let Some(vm) = disks.cloud.arm.get(machine.as_str()).await? else { return Ok(Vec::new()) };
        let mut names = vec![vm.name(), vm.text("properties/osProfile/computerName")];
        if machine.scale_set().is_some()
            || vm.filled("properties/virtualMachineScaleSet/id").is_some()
        {
            names.reverse();
        }
        let names: Vec<_> =
            names.into_iter().filter(|it| !it.is_empty()).map(str::to_lowercase).collect();
        self.names.lock().insert(key, names.clone());
        Ok(names)
    }
}

impl ManagedDisks {
    /// The disk with its nodes and its condition.
    pub(super) async fn describe_fully(&self, id: &str, resource: &Value) -> Result<Disk> {
        let mut disk = self.describe(id, resource);
        let machines: Vec<_> =
            attached_vms(resource).filter_map(|id| MachineId::parse(&id)).collect();
        let mut nodes = BTreeSet::new();
        for machine in machines {
            nodes.extend(self.attachments.names_of(self, &machine).await?.into_iter().next());
        }
        disk.nodes = nodes.into_iter().collect();
        disk.problem =
            resource.in_state("Failed").then(|| "the disk's last operation failed".into());
        Ok(disk)
    }
}

/// The data disks in the cluster's resource group, and in each group from which one was attached.
pub(super) async fn volumes(disks: &ManagedDisks) -> Result<Vec<Disk>> {
    let config = &disks.cloud.config;
    let began = Instant::now();
    let spellings = disks.attachments.spellings.lock().clone();
    let mut groups = BTreeSet::from([(config.subscription.as_str(), config.group.as_str())]);
    groups.extend(
        spellings.keys().map(|id| (segment(id, "subscriptions"), segment(id, "resourceGroups"))),
    );
    let mut resources = BTreeMap::new();
    for (subscription, group) in groups {
        let id_of = |name: &str| resource_id(subscription, group, DISKS, name);
        for resource in disks.cloud.arm.list(id_of("").trim_end_matches('/')).await? {
            let id = id_of(name_of(resource.id()));
            if resource.filled("properties/osType").is_none()
                || spellings.contains_key(&id.to_lowercase())
            {
                resources.insert(id.to_lowercase(), (id, resource));
            }
        }
    }
    // A list may miss a recent attach or detach. A GET by ID does not.
    for key in disks.attachments.own.keys(began) {
        let Some(id) = super::canonical(DISKS, spellings.get(&key).unwrap_or(&key)) else {
            continue;
        };
        let listed = resources.remove(&key).map(|(id, _)| id);
        if let Some(resource) = disks.cloud.arm.get(&id).await? {
            resources.insert(key, (listed.unwrap_or(id), resource));
        }
    }
    let mut all = Vec::new();
    for (key, (id, resource)) in &resources {
        all.push(disks.describe_fully(spellings.get(key).unwrap_or(id), resource).await?);
    }
    Ok(all)
}
