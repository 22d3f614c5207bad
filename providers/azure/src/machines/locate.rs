//! Finds the VM of a Node.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Error, Node, Result};
use serde_json::Value;

use super::id::{MachineId, SCALE_SETS, VMS, instance_number};
use crate::Cloud;
use crate::arm::Json;
use crate::resource::id::{is_name, resource_id, segment};

pub(crate) const MANAGED_LABEL: &str = "kubernetes.azure.com/managed";
pub(crate) const GROUP_LABEL: &str = "kubernetes.azure.com/resource-group";

/// Whether a label says that the Node is not Azure's.
pub(crate) fn is_opted_out(node: &Node) -> bool {
    node.labels.get(MANAGED_LABEL).is_some_and(|value| value.eq_ignore_ascii_case("false"))
}

/// Whether the Node is not a virtual machine of Azure, by its label or its providerID.
pub(crate) fn is_unmanaged(node: &Node) -> bool {
    let foreign = |id: &String| {
        let id = id.to_lowercase();
        !id.starts_with("azure://") || !id.contains("/providers/microsoft.compute/")
    };
    is_opted_out(node) || node.provider_id.as_ref().is_some_and(foreign)
}

/// The resource ID of each Node's VM, which may not exist; `None` for an unmanaged Node.
pub(crate) async fn locate(cloud: &Cloud, nodes: &[Arc<Node>]) -> Vec<Result<Option<MachineId>>> {
    let mut listings = Listings { cloud, read: BTreeMap::new() };
    let mut ids = Vec::with_capacity(nodes.len());
    for node in nodes {
        ids.push(match &node.provider_id {
            _ if is_unmanaged(node) => Ok(None),
            Some(provider_id) => by_provider_id(cloud, provider_id).map(Some),
            None => listings.by_name(node).await.map(Some),
        });
    }
    ids
}

pub(crate) fn by_provider_id(cloud: &Cloud, provider_id: &str) -> Result<MachineId> {
    let id = provider_id.split_once("://").and_then(|(_, id)| MachineId::parse(id));
    let id =
        id.ok_or_else(|| Error::invalid(format!("providerID {provider_id:?} is malformed")))?;
    let ours = &cloud.config.subscription;
    if !segment(id.as_str(), "subscriptions").eq_ignore_ascii_case(ours) {
        return Err(Error::invalid(format!("{provider_id} is outside the subscription {ours}")));
    }
    Ok(id)
}

/// Collections that are listed at most once.
struct Listings<'a> {
    cloud: &'a Cloud,
    read: BTreeMap<String, Result<Vec<Value>>>,
}

impl Listings<'_> {
    async fn of(&mut self, group: &str, kind: &str) -> Result<&[Value]> {
        let path = resource_id(&self.cloud.config.subscription, group, kind, "");
        if !self.read.contains_key(&path) {
            let listing = self.cloud.arm.list(path.trim_end_matches('/')).await;
            self.read.insert(path.clone(), listing);
        }
        self.read.get(&path).map_or(Ok(&[]), |listing| listing.as_deref().map_err(Error::clone))
    }

    async fn by_name(&mut self, node: &Node) -> Result<MachineId> {
        let config = &self.cloud.config;
        let group = node.labels.get(GROUP_LABEL).unwrap_or(&config.group);
        let unfit = || {
            Error::invalid(format!(
                "the resource group {group:?} and the Node name {:?} do not form a valid VM ID",
                node.name
            ))
        };
        if !is_name(group) || !is_name(&node.name) {
            return Err(unfit());
        }
        // Try VMs first: a name such as `pool-master` also parses as an instance of the VMSS
        // `pool-`.
        let machines = self.of(group, VMS).await?;
        let by = |path| machines.iter().find(|machine| machine.is(path, &node.name));
        let machine = by("name").or_else(|| by("properties/osProfile/computerName"));
        let mut id = machine.map(|machine| machine.id().to_owned());
        if id.is_none() && config.uniform_sets {
            id = self.of(group, SCALE_SETS).await?.iter().find_map(|set| instance_of(set, node));
        }
        // A list may not show a new VMSS yet. Most have their instances' name prefix as name, so
        // try that.
        let prefix = node.name.get(..node.name.len().saturating_sub(6)).unwrap_or_default();
        if id.is_none()
            && config.uniform_sets
            && is_name(prefix)
            && instance_number(&node.name, prefix).is_some()
        {
            let set = resource_id(&config.subscription, group, SCALE_SETS, prefix);
            id = self.cloud.arm.get(&set).await?.and_then(|set| instance_of(&set, node));
        }
        let id = id.unwrap_or_else(|| resource_id(&config.subscription, group, VMS, &node.name));
        MachineId::parse(&id).ok_or_else(unfit)
    }
}

fn instance_of(set: &Value, node: &Node) -> Option<String> {
    let prefix = set.filled("properties/virtualMachineProfile/osProfile/computerNamePrefix");
    let number = instance_number(&node.name, prefix.unwrap_or(set.name()))?;
    let uniform = !set.is("properties/orchestrationMode", "Flexible");
    uniform.then(|| format!("{}/virtualMachines/{number}", set.id()))
}
