//! Attaches and detaches disks. Azure runs one operation on a machine at a time, so the wishes
//! that wait for one machine go in one write.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use azure_mgmt_compute::models::{CreateOption, DataDisk};
use cloud_api::{Attachment, Error, ErrorKind, Lookup, Node, Parameters, Records, Result};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::parameters::{ATTACH_DELAY, CLASS, WRITE_ACCELERATOR};
use super::{DISKS, LUN, ManagedDisks, SIZE, class, holders, is_id, is_shareable, missing};
use crate::arm::{Json, MAX_REPLANS, from_model, is_about_content, is_name, is_stale, name_of};
use crate::machines::MachineId;

const DATA_DISKS: &str = "properties/storageProfile/dataDisks";
const DEFAULT_DELAY_MILLIS: u32 = 1000;
const LUNS: u64 = 64;
/// From this size in GiB on, a disk cannot have a host cache.
const UNCACHED_GIB: u64 = 4096;

#[derive(Clone)]
enum Wish {
    /// The entry for the machine's list, still without its LUN, and the LUNs that it must avoid.
    Attach(Value, BTreeSet<u64>),
    Detach,
}

#[derive(Default)]
struct Desk {
    /// By the disk's lower-cased ID.
    wishes: Mutex<BTreeMap<String, Wish>>,
    turn: tokio::sync::Mutex<()>,
}

/// The desk of each machine that has calls in flight, by its lower-cased ID.
#[derive(Default)]
pub(super) struct Machines(Mutex<HashMap<String, Weak<Desk>>>);

/// Withdraws a wish when its call ends.
struct Waiting(Arc<Desk>, String);

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.wishes.lock().remove(&self.1);
    }
}

impl Machines {
    fn wish(&self, machine: &MachineId, disk: &str, wish: Wish) -> Waiting {
        let (mut desks, key) = (self.0.lock(), machine.as_str().to_lowercase());
        desks.retain(|_, desk| desk.strong_count() > 0);
        let desk = desks.get(&key).and_then(Weak::upgrade).unwrap_or_default();
        desks.insert(key, Arc::downgrade(&desk));
        desk.wishes.lock().insert(disk.to_lowercase(), wish);
        Waiting(desk, disk.to_lowercase())
    }
}

fn entry_of<'a>(machine: &'a Value, disk: &str) -> Option<&'a Value> {
    machine.items(DATA_DISKS).iter().find(|entry| entry.is("managedDisk/id", disk))
}

fn luns(records: &Records) -> BTreeSet<u64> {
    records.others.iter().filter_map(|context| context.get(LUN)?.parse().ok()).collect()
}

/// The machine of a node, unless Azure says that there is none.
async fn machine_of(disks: &ManagedDisks, node: &str) -> Result<Option<MachineId>> {
    if !is_name(node) {
        return Ok(None);
    }
    match disks.cloud.machines(&[Arc::new(Node::new(node))]).await.pop().transpose()? {
        Some(Lookup::Found(machine)) => Ok(Some(machine.id)),
        _ => Ok(None),
    }
}

/// Returns the disk's LUN.
pub(super) async fn attach(disks: &ManagedDisks, attachment: &Attachment) -> Result<u64> {
    let (id, context) = (&attachment.disk, Parameters::lenient(&attachment.context, CLASS));
    let (disk, machine) =
        tokio::try_join!(disks.existing(DISKS, id), machine_of(disks, &attachment.node))?;
    let machine = machine.ok_or_else(|| missing(&attachment.node))?;
    let other = holders(&disk).find(|holder| !holder.eq_ignore_ascii_case(machine.as_str()));
    if let Some(other) = other.filter(|_| !is_shareable(&disk)) {
        reclaim(disks, attachment, other).await?;
    }

    let uncached = class::is_tunable(disk.text("sku/name"))
        || is_shareable(&disk)
        || disk.number(SIZE) >= UNCACHED_GIB;
    let mut entry = DataDisk::new(0, CreateOption::Attach);
    entry.name = Some(disk.name().into());
    entry.write_accelerator_enabled = context.flag(&WRITE_ACCELERATOR)?.filter(|&on| on);
    let mut entry = from_model(&entry);
    entry.set("managedDisk/id", disk.id());
    entry.set(
        "caching",
        if uncached { "None" } else { class::caching(&context)?.unwrap_or("ReadOnly") },
    );
    // A disk that was detached by hand leaves its LUN in a record, by which a node may still mount.
    let taken = attachment
        .records
        .as_ref()
        .and_then(|all| all.get(&attachment.node))
        .map(luns)
        .unwrap_or_default();
    let delay = context.number(&ATTACH_DELAY)?.unwrap_or(DEFAULT_DELAY_MILLIS).min(60_000);
    let after = fulfil(
        disks,
        &machine,
        id,
        Wish::Attach(entry, taken),
        Duration::from_millis(delay.into()),
    )
    .await?;
    let lun =
        after.as_ref().and_then(|machine| entry_of(machine, id)).map(|entry| entry.number("lun"));
    lun.ok_or_else(|| missing(&attachment.node))
}

pub(super) async fn detach(disks: &ManagedDisks, id: &str, node: &str) -> Result<()> {
    if !is_id(DISKS, id) {
        return Ok(());
    }
    let machine = match machine_of(disks, node).await? {
        None => holder_named(disks, id, node).await?,
        found => found,
    };
    let Some(machine) = machine else { return Ok(()) };
    fulfil(disks, &machine, id, Wish::Detach, Duration::ZERO).await.map(drop)
}

/// A node's name does not lead to a machine in another resource group, but its disk does.
async fn holder_named(disks: &ManagedDisks, id: &str, node: &str) -> Result<Option<MachineId>> {
    let disk = disks.read(DISKS, id).await?.unwrap_or_default();
    for holder in Vec::from_iter(holders(&disk).filter_map(MachineId::parse)) {
        let machine = disks.cloud.arm.get(holder.as_str()).await?.unwrap_or_default();
        if machine.is("name", node) || machine.is("properties/osProfile/computerName", node) {
            return Ok(Some(holder));
        }
    }
    Ok(None)
}

/// Takes a disk off the machine that it was left on, but only if that is a node of this cluster
/// on which Kubernetes knows no use for it, under this ID or at its LUN.
async fn reclaim(disks: &ManagedDisks, attachment: &Attachment, holder: &str) -> Result<()> {
    let in_use = || {
        Error::new(
            ErrorKind::InUse,
            format!("{} is attached to {holder}", name_of(&attachment.disk)),
        )
    };
    let (machine, all) =
        MachineId::parse(holder).zip(attachment.records.as_ref()).ok_or_else(in_use)?;
    let resource = disks.cloud.arm.get(machine.as_str()).await?.ok_or_else(in_use)?;
    let node = resource.text("properties/osProfile/computerName").to_lowercase();
    let records = all.get(&node).ok_or_else(in_use)?;
    let lun = entry_of(&resource, &attachment.disk).map(|entry| entry.number("lun"));
    if records.holds_this_disk || lun.is_none_or(|lun| luns(records).contains(&lun)) {
        return Err(in_use());
    }
    tracing::warn!("detaching {} from {node}, where it was left", name_of(&attachment.disk));
    fulfil(disks, &machine, &attachment.disk, Wish::Detach, Duration::ZERO).await.map(drop)
}

/// Makes the wish so, along with all others that wait, and returns the machine if it exists.
async fn fulfil(
    disks: &ManagedDisks,
    id: &MachineId,
    disk: &str,
    wish: Wish,
    delay: Duration,
) -> Result<Option<Value>> {
    let (arm, waiting) = (&disks.cloud.arm, disks.machines.wish(id, disk, wish.clone()));
    tokio::time::sleep(delay).await;
    let _turn = waiting.0.turn.lock().await;
    let (mut alone, mut written) = (false, false);
    for _ in 0..=MAX_REPLANS {
        let Some(machine) = arm.get_settled(id.as_str()).await? else { return Ok(None) };
        // After a failed operation the list says what was asked for, and not what happened.
        let is_so = entry_of(&machine, disk).is_some() == matches!(wish, Wish::Attach(..));
        if is_so && (written || !machine.in_state("Failed")) {
            return Ok(Some(machine));
        }
        let mut wishes = waiting.0.wishes.lock().clone();
        wishes.retain(|other, _| !alone || *other == waiting.1);
        let mut body = json!({ "location": machine.text("location") });
        body.set(DATA_DISKS, plan(machine.items(DATA_DISKS), &wishes, &waiting.1)?);
        // An instance of a scale set has no PATCH, and its PUT changes only what it is sent.
        let method = if id.scale_set().is_some() { http::Method::PUT } else { http::Method::PATCH };
        match arm.amend(method, id.as_str(), &machine, &body).await {
            Ok(()) => written = true,
            Err(error) if is_stale(&error) => {}
            Err(error) if is_about_content(&error) && wishes.len() > 1 => alone = true,
            Err(error) if error.to_string().contains("maximum number of data disks") => {
                return Err(Error::new(ErrorKind::Exhausted, error.to_string()));
            }
            Err(error) => return Err(error),
        }
    }
    Err(Error::transient(format!("{} keeps changing", name_of(id.as_str()))))
}

/// The machine's list of disks once the wishes are met. Only the lack of a LUN for `own` fails.
fn plan(present: &[Value], wishes: &BTreeMap<String, Wish>, own: &str) -> Result<Vec<Value>> {
    let key = |entry: &Value| entry.text("managedDisk/id").to_lowercase();
    // The LUN of a disk that goes in this write is not used again in it.
    let mut used: BTreeSet<_> = present.iter().map(|entry| entry.number("lun")).collect();
    let mut list = present.to_vec();
    list.retain(|entry| !matches!(wishes.get(&key(entry)), Some(Wish::Detach)));
    for (disk, wish) in
        wishes.iter().filter(|(disk, _)| !present.iter().any(|entry| key(entry) == **disk))
    {
        let Wish::Attach(entry, taken) = wish else { continue };
        match (0..LUNS).find(|lun| !used.contains(lun) && !taken.contains(lun)) {
            Some(lun) => {
                used.insert(lun);
                let mut entry = entry.clone();
                entry.set("lun", lun);
                list.push(entry);
            }
            None if disk == own => {
                return Err(Error::new(ErrorKind::Exhausted, "the machine has no free LUN"));
            }
            None => {}
        }
    }
    Ok(list)
}
