//! What the tests can ask of any fake cloud's disks.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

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

    /// Whether the disk is still attaching to the machine, or detaching from it.
    fn is_in_transit(&self, disk: &str, machine: &Machine) -> bool;

    /// The id by which a CSI driver knows the machine.
    fn node_id(&self, machine: &Machine) -> String;

    /// Makes the metadata service describe this machine, and returns the environment that points a
    /// process at it.
    fn run_on(&self, machine: &Machine) -> Vec<(String, String)>;

    /// The files by which a machine's kernel shows `device` as an attached disk, by their paths
    /// below the machine's root. A text that starts with `/dev/` is the target of a link.
    fn device_files(&self, disk: &StoredDisk, slot: &str, device: &Path) -> Vec<(String, String)>;
}

/// A folder with the `dev` and `sys` that a machine has now. Each device is a plain file that holds
/// the id of its disk. The metadata service describes this machine from now on.
pub fn device_tree(cloud: &impl MockStorage, machine: &Machine) -> TempDir {
    let root = TempDir::new().unwrap();
    let place = |path: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    };
    cloud.run_on(machine);
    for (number, disk) in cloud.disks().iter().enumerate() {
        for (_, slot) in disk.attached.iter().filter(|(node, _)| *node == machine.node_name) {
            let name = format!("disk{number}");
            let device = place(&format!("devices/{name}"));
            fs::write(&device, &disk.id).unwrap();
            for (path, text) in cloud.device_files(disk, slot, &Path::new("/dev").join(name)) {
                if text.starts_with("/dev/") {
                    std::os::unix::fs::symlink(&device, place(&path)).unwrap();
                } else {
                    fs::write(place(&path), text).unwrap();
                }
            }
        }
    }
    root
}
