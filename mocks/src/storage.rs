//! What the tests can ask of any fake cloud's disks.

use std::path::Path;

use crate::cloud::{Machine, MockCloud};

/// A disk or a snapshot in a fake cloud.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredDisk {
    /// Its id, in lower case.
    pub id: String,
    /// Whether it is a snapshot.
    pub is_snapshot: bool,
    /// Its size in GiB.
    pub gib: u64,
    /// Its type or sku.
    pub kind: String,
    /// The id of the disk or snapshot that it was copied from.
    pub source: Option<String>,
    /// The node name of each machine that it is attached to, with its device name or LUN there.
    pub attached: Vec<(String, String)>,
}

/// A fake cloud with disks.
pub trait MockStorage: MockCloud {
    /// All disks and snapshots, oldest first where the fake knows their age.
    fn disks(&self) -> Vec<StoredDisk>;

    /// The id by which a CSI driver knows the machine.
    fn node_id(&self, machine: &Machine) -> String;

    /// Makes the metadata service describe this machine, and returns the environment that leads a
    /// process to it.
    fn run_on(&self, machine: &Machine) -> Vec<(String, String)>;

    /// The files by which a machine's kernel shows `device` as an attached disk, by their paths
    /// below the machine's root. A text that starts with `/dev/` is the target of a link.
    fn device_files(&self, disk: &StoredDisk, slot: &str, device: &Path) -> Vec<(String, String)>;
}
