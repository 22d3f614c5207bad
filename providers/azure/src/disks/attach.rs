//! Attaches and detaches disks: finds the node's VM, and queues the change to its data disks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Attachment, Error, ErrorKind, Node, Parameters, Records, Result};
use cloud_kit::{MergedWrite, Writer};
use serde_json::{Value, json};

use super::parameters::{ATTACH_DELAY, CLASS, KIND, WRITE_ACCELERATOR};
use super::vm_update::{DATA_DISKS, DiskOp, entry_of};
use super::{
    DISKS, LUN, ManagedDisks, SIZE, attached_vms, canonical, class, is_shareable, missing,
};
use crate::arm::Json;
use crate::machines::{MachineId, locate};
use crate::resource::id::{is_name, name_of};

const DEFAULT_DELAY_MILLIS: u32 = 1000;
/// From this size in GiB on, a disk cannot have a host cache.
const UNCACHED_GIB: u64 = 4096;

/// Batches concurrent VM lookups, so that they share one list call.
pub(super) type MachineLookUps = Writer<Arc<Node>, Option<MachineId>>;

impl MergedWrite<Arc<Node>, Option<MachineId>> for ManagedDisks {
    async fn write(&self, _: &str, nodes: &[Arc<Node>]) -> Result<Vec<Result<Option<MachineId>>>> {
        Ok(locate(&self.cloud, nodes).await)
    }

    fn is_refusal(&self, _: &Error) -> bool {
        false
    }
}

fn luns(records: &Records) -> BTreeSet<u64> {
    records.others.iter().filter_map(|context| context.get(LUN)?.parse().ok()).collect()
}

/// The resource ID of the node's VM. The VM may not exist.
async fn machine_of(disks: &ManagedDisks, node: Node) -> Result<Option<MachineId>> {
    if !is_name(&node.name) {
        return Ok(None);
    }
    disks.machines.submit("machines", Arc::new(node), disks).await
}

/// Returns the disk's LUN.
pub(super) async fn attach(disks: &ManagedDisks, attachment: &Attachment) -> Result<u64> {
    let id = &attachment.disk;
    let context = Parameters::lenient(&attachment.context, CLASS);
    let mut node = attachment.node_object.clone().unwrap_or_else(|| Node::new(""));
    node.name.clone_from(&attachment.node);
    let (disk, machine) = tokio::try_join!(disks.existing(DISKS, id), machine_of(disks, node))?;
    let machine = machine.ok_or_else(|| missing(&attachment.node))?;
    let entry = entry(disks, &disk, &context)?;
    let other = attached_vms(&disk).find(|holder| !holder.eq_ignore_ascii_case(machine.as_str()));
    if let Some(other) = other.filter(|_| !is_shareable(&disk)) {
        disks.cloud.arm.get(machine.as_str()).await?.ok_or_else(|| missing(&attachment.node))?;
        reclaim(disks, attachment, &other).await?;
    }
    // After a manual detach, a VolumeAttachment still has the old LUN, and a node may mount by it.
    let records = attachment.records.as_ref().and_then(|all| all.get(&attachment.node));
    let reserved_luns = records.map(luns).unwrap_or_default();
    let delay = context.number(&ATTACH_DELAY)?.unwrap_or(DEFAULT_DELAY_MILLIS).min(60_000);
    tokio::time::sleep(Duration::from_millis(delay.into())).await;
    let op = DiskOp::Attach { disk: id.clone(), entry, reserved_luns };
    let lun = submit(disks, &machine, op).await?.ok_or_else(|| missing(id))?;
    disks.attachments.attached(id, &attachment.node, &machine);
    Ok(lun)
}

/// The disk's entry in a VM's `dataDisks`, without its LUN.
fn entry(disks: &ManagedDisks, disk: &Value, context: &Parameters) -> Result<Value> {
    let uncached = class::is_tunable(disk.text("sku/name"))
        || is_shareable(disk)
        || disk.number(SIZE) >= UNCACHED_GIB;
    let is_in_tree = context.text(&KIND).is_some_and(|kind| kind.eq_ignore_ascii_case("managed"));
    let caching = match class::caching(context)? {
        _ if uncached => "None",
        Some("ReadWrite") if is_in_tree && disks.flags.converts_caching => "ReadOnly",
        mode => mode.unwrap_or("ReadOnly"),
    };
    // The Go driver keeps this setting in a tag.
    let accelerated = context.flag(&WRITE_ACCELERATOR)? == Some(true)
        || disk.tag(WRITE_ACCELERATOR.name).is_some_and(|tag| tag.eq_ignore_ascii_case("true"));
    let mut entry = json!({
        "name": disk.name(),
        "lun": 0,
        "createOption": "Attach",
        "caching": caching,
        "managedDisk": { "id": disk.id() },
    });
    if accelerated {
        entry.set("writeAcceleratorEnabled", true);
    }
    if let Some(set) = disk.filled("properties/encryption/diskEncryptionSetId") {
        entry.set("managedDisk/diskEncryptionSet/id", set);
    }
    Ok(entry)
}

pub(super) async fn detach(disks: &ManagedDisks, id: &str, node: &str) -> Result<()> {
    let Some(id) = canonical(DISKS, id) else { return Ok(()) };
    let (disk, named) =
        tokio::try_join!(disks.cloud.arm.get(&id), machine_of(disks, Node::new(node)))?;
    let mut others: Vec<_> = attached_vms(&disk.unwrap_or_default())
        .filter_map(|holder| MachineId::parse(&holder))
        .collect();
    if let Some(named) = named {
        if detach_from(disks, &named, &id).await? {
            return Ok(());
        }
        others.retain(|other| *other != named);
    }
    // A VM in another resource group is not found by the node's name, but the disk's `managedBy`
    // has it.
    for holder in others {
        if disks
            .attachments
            .names_of(disks, &holder)
            .await?
            .iter()
            .any(|name| name.eq_ignore_ascii_case(node))
        {
            detach_from(disks, &holder, &id).await?;
        }
    }
    Ok(())
}

/// Returns whether the VM exists.
async fn detach_from(disks: &ManagedDisks, machine: &MachineId, id: &str) -> Result<bool> {
    match submit(disks, machine, DiskOp::Detach { disk: id.into() }).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        outcome => outcome.inspect(|_| disks.attachments.detached(id)).map(|_| true),
    }
}

/// Detaches a disk that was left on another VM. That VM must be a node of this cluster, with no
/// VolumeAttachment for this disk or for its LUN.
async fn reclaim(disks: &ManagedDisks, attachment: &Attachment, holder: &str) -> Result<()> {
    let id = &attachment.disk;
    let in_use =
        || Error::new(ErrorKind::InUse, format!("{} is attached to {holder}", name_of(id)));
    let (machine, all) =
        MachineId::parse(holder).zip(attachment.records.as_ref()).ok_or_else(in_use)?;
    let resource = disks.cloud.arm.get(machine.as_str()).await?.ok_or_else(in_use)?;
    let node = resource.text("properties/osProfile/computerName").to_lowercase();
    let records = all.get(&node).ok_or_else(in_use)?;
    let lun = entry_of(resource.items(DATA_DISKS), id).map(|entry| entry.number("lun"));
    if records.holds_this_disk || lun.is_none_or(|lun| luns(records).contains(&lun)) {
        return Err(in_use());
    }
    tracing::warn!("detaching {} from {node}, where it was left", name_of(id));
    detach_from(disks, &machine, id).await.map(drop)
}

async fn submit(disks: &ManagedDisks, machine: &MachineId, op: DiskOp) -> Result<Option<u64>> {
    disks.queues.submit(machine.as_str(), op, disks).await
}
