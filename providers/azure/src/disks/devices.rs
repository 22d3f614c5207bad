//! Finds the block device at a LUN, by SCSI or NVMe.

use std::fs;
use std::path::{Path, PathBuf};

/// The prefix of the VMBus id of the SCSI controller for data disks. The OS disk and the temporary
/// disk are on another controller, at the same LUNs.
const DATA_CONTROLLER: &str = "f8b3781b";
/// The model of the NVMe controller for managed disks. Local disks have other models.
const NVME_MODEL: &str = "MSFT NVME ACCELERATOR V1";
/// The NVMe namespace of LUN 0. Namespace 1 is the OS disk.
const FIRST_NAMESPACE: u64 = 2;
const SECTORS_IN_GIB: u64 = 1 << 21;

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn file_starts_with(file: &Path, start: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.to_uppercase().starts_with(start))
}

fn number(file: &Path) -> Option<u64> {
    fs::read_to_string(file).ok()?.trim().parse().ok()
}

pub(super) fn at_lun(root: &Path, lun: u64) -> Option<PathBuf> {
    let is_scsi = |device: &PathBuf| {
        device.to_string_lossy().ends_with(&format!(":{lun}"))
            && file_starts_with(&device.join("vendor"), "MSFT")
            && file_starts_with(&device.join("model"), "VIRTUAL DISK")
            && device
                .canonicalize()
                .is_ok_and(|path| path.to_string_lossy().contains(DATA_CONTROLLER))
    };
    let is_nvme = |block: &PathBuf| {
        file_starts_with(&block.join("device/model"), NVME_MODEL)
            && number(&block.join("nsid")).and_then(|id| id.checked_sub(FIRST_NAMESPACE))
                == Some(lun)
    };
    let file_of = |block: PathBuf| Some(root.join("dev").join(block.file_name()?));
    let scsi = entries(root.join("sys/bus/scsi/devices")).filter(is_scsi);
    let links =
        [format!("dev/disk/azure/scsi1/lun{lun}"), format!("dev/disk/azure/data/by-lun/{lun}")];
    scsi.flat_map(|device| entries(device.join("block")))
        .filter_map(file_of)
        .chain(links.map(|link| root.join(link)))
        .chain(entries(root.join("sys/block")).filter(is_nvme).filter_map(file_of))
        .find_map(|device| device.canonicalize().ok())
}

/// The device's size in GiB, from sysfs.
pub(super) fn gib(root: &Path, device: &Path) -> Option<u64> {
    let sectors = number(&root.join("sys/block").join(device.file_name()?).join("size"))?;
    Some(sectors.div_ceil(SECTORS_IN_GIB))
}

/// Makes the kernel scan for new SCSI disks.
pub(super) fn scan(root: &Path) {
    for host in entries(root.join("sys/class/scsi_host")) {
        if let Err(error) = fs::write(host.join("scan"), "- - -") {
            tracing::debug!("{}: {error}", host.display());
        }
    }
}
