//! Writes a VM's list of data disks. Azure runs one operation on a VM at a time, so all attaches
//! and detaches that are queued for one VM go in one update.

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Result};
use cloud_kit::{MergedWrite, Writer};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{ManagedDisks, attached_vms, missing};
use crate::arm::{Condition, Json, MAX_REPLANS, is_content_error, is_stale};
use crate::resource::id::{name_of, scale_set_of};

pub(super) const DATA_DISKS: &str = "properties/storageProfile/dataDisks";
const DISK_ID: &str = "managedDisk/id";
const TO_BE_DETACHED: &str = "toBeDetached";
const LUNS: u64 = 64;
/// How long to wait for another operation on the VM. It may last a day, and a write pre-empts it.
const OPERATION_WAIT: Duration = Duration::from_secs(15);
/// The same for an operation that is detaching a disk. The disk is then force-detached.
const DETACH_WAIT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(super) enum DiskOp {
    Attach {
        disk: String,
        /// The `dataDisks` entry, still without its LUN.
        entry: Value,
        reserved_luns: BTreeSet<u64>,
    },
    Detach {
        disk: String,
    },
}

/// The result of an operation is the disk's LUN afterwards, if it has one. It is
/// [`ErrorKind::NotFound`] if there is no such VM.
pub(super) type VmQueues = Writer<DiskOp, Option<u64>>;

pub(super) fn entry_of<'a>(list: &'a [Value], disk: &str) -> Option<&'a Value> {
    list.iter().find(|entry| entry.is(DISK_ID, disk))
}

fn has_detaching_disk(vm: &Value) -> bool {
    vm.items(DATA_DISKS).iter().any(|entry| entry.flag(TO_BE_DETACHED))
}

impl ManagedDisks {
    /// Reads the VM, once its running operation has ended or the wait has timed out.
    async fn read_vm(&self, id: &str) -> Result<Option<Value>> {
        let started = Instant::now();
        let mut pause = Duration::from_secs(1);
        loop {
            let Some(vm) = self.cloud.arm.get(id).await? else { return Ok(None) };
            let max_wait = if has_detaching_disk(&vm) { DETACH_WAIT } else { OPERATION_WAIT };
            if !vm.is_provisioning() || started.elapsed() >= max_wait {
                return Ok(Some(vm));
            }
            sleep(pause).await;
            pause = OPERATION_WAIT.min(pause * 2);
        }
    }

    /// Whether the operation needs no write. Unless the VM's last operation succeeded, `dataDisks`
    /// shows what was requested and not what is attached.
    async fn is_done(&self, vm: &Value, op: &DiskOp) -> Result<bool> {
        let list = vm.items(DATA_DISKS);
        let is_settled = !vm.is_provisioning() && !vm.in_state("Failed");
        Ok(match op {
            DiskOp::Attach { disk, .. } => {
                is_settled && entry_of(list, disk).is_some_and(|entry| !entry.flag(TO_BE_DETACHED))
            }
            DiskOp::Detach { disk } if entry_of(list, disk).is_some() => false,
            DiskOp::Detach { .. } if is_settled => true,
            DiskOp::Detach { disk } => {
                let disk = self.cloud.arm.get(disk).await?.unwrap_or_default();
                !attached_vms(&disk).any(|holder| holder.eq_ignore_ascii_case(vm.id()))
            }
        })
    }

    async fn send_list(&self, id: &str, vm: &Value, list: &[Value]) -> Result<()> {
        let mut body = json!({ "location": vm.text("location") });
        body.set(DATA_DISKS, list);
        let arm = &self.cloud.arm;
        let condition = Condition::unchanged(Some(vm));
        // A VMSS instance has no PATCH, and its PUT changes only the fields that are sent.
        match scale_set_of(id) {
            Some(_) => arm.put(id, &condition, &body).await,
            None => arm.patch(id, &condition, &body).await,
        }
    }

    /// The VM's disks that the error names and that no longer exist. Azure rejects every VM update
    /// that still lists one.
    async fn deleted_disks(&self, vm: &Value, refusal: &Error) -> Result<Vec<String>> {
        let message = refusal.to_string().to_lowercase();
        let mut gone = Vec::new();
        for id in vm.items(DATA_DISKS).iter().filter_map(|entry| entry.filled(DISK_ID)) {
            if message.contains(&name_of(id).to_lowercase())
                && self.cloud.arm.get(id).await?.is_none()
            {
                tracing::warn!("{} no longer exists, and is taken off {}", name_of(id), vm.name());
                gone.push(id.to_owned());
            }
        }
        Ok(gone)
    }
}

impl MergedWrite<DiskOp, Option<u64>> for ManagedDisks {
    async fn write(&self, id: &str, ops: &[DiskOp]) -> Result<Vec<Result<Option<u64>>>> {
        let mut deleted_disks: Vec<String> = Vec::new();
        let mut failure = None;
        let mut has_forced = false;
        for _ in 0..=MAX_REPLANS {
            let Some(vm) = self.read_vm(id).await? else {
                return Ok(vec![Err(missing(id)); ops.len()]);
            };
            let mut done = Vec::new();
            for op in ops {
                done.push(self.is_done(&vm, op).await?);
            }
            let answers = |otherwise: Error| {
                let each =
                    |(op, &done)| if done { Ok(lun_of(&vm, op)) } else { Err(otherwise.clone()) };
                ops.iter().zip(&done).map(each).collect()
            };
            let mut list = plan(&vm, ops);
            list.retain(|entry| !deleted_disks.iter().any(|disk| entry.is(DISK_ID, disk)));
            let is_idle = list == vm.items(DATA_DISKS)
                && vm.in_state("Succeeded")
                && !has_detaching_disk(&vm);
            if is_idle || done.iter().all(|&done| done) {
                return Ok(answers(Error::new(
                    ErrorKind::Exhausted,
                    "the VM has no free LUN; detach a disk, or use another Node",
                )));
            }
            // After a failed operation, write once more only to force-detach.
            let forces = list.iter().any(|entry| entry.filled("detachOption").is_some());
            if let Some(error) = failure.take().filter(|_| has_forced || !forces) {
                return Ok(answers(error));
            }
            match self.send_list(id, &vm, &list).await {
                Ok(()) => {}
                Err(error) if is_stale(&error) => {}
                Err(error) => {
                    let gone = self.deleted_disks(&vm, &error).await?;
                    let detaches = ops.iter().any(|op| matches!(op, DiskOp::Detach { .. }));
                    if gone.iter().any(|disk| !deleted_disks.contains(disk)) {
                        deleted_disks.extend(gone);
                    } else if ops.len() > 1 && is_content_error(&error) {
                        return Err(error);
                    } else if detaches {
                        has_forced = forces;
                        failure = Some(error);
                    } else {
                        return Ok(answers(error));
                    }
                }
            }
        }
        Err(failure.unwrap_or_else(|| Error::transient(format!("{} keeps changing", name_of(id)))))
    }

    fn is_refusal(&self, error: &Error) -> bool {
        is_content_error(error)
    }
}

fn lun_of(vm: &Value, op: &DiskOp) -> Option<u64> {
    let DiskOp::Attach { disk, .. } = op else { return None };
    entry_of(vm.items(DATA_DISKS), disk).map(|entry| entry.number("lun"))
}

/// The `dataDisks` to send for the operations. A disk is left out if no LUN is free, and one that
/// is being detached must be gone before it is attached again.
fn plan(vm: &Value, ops: &[DiskOp]) -> Vec<Value> {
    let mut list = vm.items(DATA_DISKS).to_vec();
    // A failed or stuck operation did not detach these, so force it.
    for entry in
        list.iter_mut().filter(|entry| entry.flag(TO_BE_DETACHED) && !vm.in_state("Succeeded"))
    {
        entry.set("detachOption", "ForceDetach");
    }
    for op in ops {
        match op {
            DiskOp::Detach { disk } => {
                for entry in list.iter_mut().filter(|entry| entry.is(DISK_ID, disk)) {
                    entry.set(TO_BE_DETACHED, true);
                }
            }
            DiskOp::Attach { disk, entry, reserved_luns } if entry_of(&list, disk).is_none() => {
                let is_used = |lun: &u64| list.iter().any(|entry| entry.number("lun") == *lun);
                if let Some(lun) =
                    (0..LUNS).find(|lun| !is_used(lun) && !reserved_luns.contains(lun))
                {
                    let mut entry = entry.clone();
                    entry.set("lun", lun);
                    list.push(entry);
                }
            }
            DiskOp::Attach { .. } => {}
        }
    }
    list
}
