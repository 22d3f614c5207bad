//! Backs the disks of a fake cloud with loop devices, which needs root.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::cloud::Machine;
use crate::process::run;
use crate::storage::MockStorage;

/// The loop device of one attachment, and the files that expose it to the machine.
struct Shown {
    device: PathBuf,
    files: Vec<PathBuf>,
}

impl Drop for Shown {
    fn drop(&mut self) {
        self.files.iter().for_each(|file| drop(fs::remove_file(file)));
        let _ = Command::new("losetup").arg("--detach").arg(&self.device).status();
    }
}

struct State {
    /// By the disk's id and the node's name.
    shown: BTreeMap<(String, String), Shown>,
    images: BTreeMap<String, PathBuf>,
    folder: TempDir,
}

/// Keeps a sparse file for each disk and snapshot, and a loop device for each attachment.
pub struct Devices(Arc<Mutex<State>>);

impl Devices {
    /// Keeps the devices in sync with `cloud`, after each of its writes.
    pub fn follow(cloud: &Arc<impl MockStorage>) -> Self {
        assert!(rustix::process::geteuid().is_root(), "loop devices need root");
        let state = State {
            shown: BTreeMap::new(),
            images: BTreeMap::new(),
            folder: TempDir::new().unwrap(),
        };
        let state = Arc::new(Mutex::new(state));
        let (weak_state, weak_cloud) = (Arc::downgrade(&state), Arc::downgrade(cloud));
        cloud.tap().observe(move |call| {
            if let (true, Some(state), Some(cloud)) =
                (call.write, weak_state.upgrade(), weak_cloud.upgrade())
            {
                state.lock().follow(&*cloud);
            }
        });
        Self(state)
    }

    /// The folder that holds the machine's `dev` and `sys`.
    pub fn root(&self, machine: &Machine) -> PathBuf {
        self.0.lock().folder.path().join(&machine.node_name)
    }

    /// The loop devices of the disks that are attached to the machine.
    pub fn attached(&self, machine: &Machine) -> Vec<PathBuf> {
        let state = self.0.lock();
        let on_machine = state.shown.iter().filter(|((_, node), _)| *node == machine.node_name);
        on_machine.map(|(_, shown)| shown.device.clone()).collect()
    }

    /// The loop device of an attached disk.
    pub fn device(&self, id: &str, machine: &Machine) -> PathBuf {
        self.0.lock().shown[&(id.to_lowercase(), machine.node_name.clone())].device.clone()
    }
}

impl State {
    fn follow(&mut self, cloud: &impl MockStorage) {
        let disks = cloud.disks();
        self.shown.retain(|(id, node), _| {
            disks.iter().any(|d| d.id == *id && d.attached.iter().any(|a| a.0 == *node))
        });
        for disk in &disks {
            if !self.images.contains_key(&disk.id) {
                let image = self.folder.path().join(format!("{}.img", self.images.len()));
                if let Some(source) = &disk.source {
                    run(Command::new("cp")
                        .arg("--sparse=always")
                        .arg(&self.images[source])
                        .arg(&image));
                }
                self.images.insert(disk.id.clone(), image);
            }
            let image = &self.images[&disk.id];
            let file = File::options().create(true).append(true).open(image).unwrap();
            let grown = file.metadata().unwrap().len() < disk.gib << 30;
            file.set_len(disk.gib << 30).unwrap();
            for (node, slot) in &disk.attached {
                let shown =
                    self.shown.entry((disk.id.clone(), node.clone())).or_insert_with(|| {
                        let device = PathBuf::from(
                            run(Command::new("losetup").args(["--find", "--show"]).arg(image))
                                .trim(),
                        );
                        let files = cloud.device_files(disk, slot, &device).into_iter();
                        let root = self.folder.path().join(node);
                        Shown {
                            files: files
                                .map(|(path, text)| place(&root.join(path), &text))
                                .collect(),
                            device,
                        }
                    });
                if grown {
                    run(Command::new("losetup").arg("--set-capacity").arg(&shown.device));
                }
            }
        }
    }
}

fn place(path: &Path, text: &str) -> PathBuf {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    if text.starts_with("/dev/") {
        std::os::unix::fs::symlink(text, path)
    } else {
        fs::write(path, text)
    }
    .unwrap();
    path.to_owned()
}
