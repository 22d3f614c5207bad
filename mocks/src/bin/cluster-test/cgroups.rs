//! A cgroup for the test, and one within it for each Node, which the Node sees as its root.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::shell::{exec, write};

const MOUNT: &str = "/sys/fs/cgroup";
const NAME: &str = "cloud-controller-cluster-test";

pub fn is_v2() -> bool {
    Path::new(MOUNT).join("cgroup.controllers").exists()
}

/// Each v1 hierarchy's controllers, such as `cpu,cpuacct` or `name=systemd`, with our path in it.
fn v1_hierarchies() -> Vec<(String, String)> {
    let table = fs::read_to_string("/proc/self/cgroup").unwrap();
    let entries = table.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    let v1 = entries.filter(|(controllers, _)| !controllers.is_empty());
    v1.map(|(controllers, path)| (controllers.into(), path.into())).collect()
}

fn v1_mount(controllers: &str) -> PathBuf {
    Path::new(MOUNT).join(controllers.trim_start_matches("name="))
}

/// The test's cgroup in each hierarchy. In v1 it is a child of the current one. In v2 a cgroup
/// that holds processes cannot hand controllers down, so it is a child of the root.
fn roots() -> Vec<PathBuf> {
    if is_v2() {
        return vec![Path::new(MOUNT).join(NAME)];
    }
    let root = |(controllers, path): (String, String)| v1_mount(&controllers).join(path).join(NAME);
    v1_hierarchies().into_iter().map(root).collect()
}

fn create(cgroup: &Path) -> io::Result<()> {
    fs::create_dir(cgroup)?;
    // A v1 cpuset takes no process until it has CPUs and memory nodes.
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if !is_v2() && cgroup.join(file).exists() {
            fs::write(cgroup.join(file), fs::read(cgroup.with_file_name(file))?)?;
        }
    }
    Ok(())
}

/// Lets the children of a v2 cgroup use all of its controllers.
fn delegate(cgroup: &Path) -> io::Result<()> {
    let controllers = fs::read_to_string(cgroup.join("cgroup.controllers"))?;
    let enable = |name| fs::write(cgroup.join("cgroup.subtree_control"), format!("+{name}"));
    controllers.split_whitespace().try_for_each(enable)
}

pub fn create_root() -> Result<(), String> {
    for root in roots() {
        let created = create(&root).and_then(|()| if is_v2() { delegate(&root) } else { Ok(()) });
        created.map_err(|error| format!("{}: {error}", root.display()))?;
    }
    Ok(())
}

/// Moves this process into a new cgroup for a Node.
pub fn enter(node: &str) {
    for root in roots() {
        create(&root.join(node)).unwrap();
        write(root.join(node).join("cgroup.procs"), "0");
    }
}

/// Mounts the hierarchies in a Node, from within its cgroup namespace and on a new `/sys`.
pub fn mount(v2: bool) {
    if v2 {
        exec(&format!("mount -t cgroup2 cgroup2 {MOUNT}"));
        let root = Path::new(MOUNT);
        write(root.join("init/cgroup.procs"), "0");
        delegate(root).unwrap();
        return;
    }
    exec(&format!("mount -t tmpfs tmpfs {MOUNT}"));
    for (controllers, _) in v1_hierarchies() {
        let point = v1_mount(&controllers);
        fs::create_dir(&point).unwrap();
        let none = if controllers.starts_with("name=") { "none," } else { "" };
        exec(&format!("mount -t cgroup -o {none}{controllers} cgroup {}", point.display()));
        for alias in controllers.split(',').filter(|_| controllers.contains(',')) {
            std::os::unix::fs::symlink(&point, Path::new(MOUNT).join(alias)).unwrap();
        }
    }
}

fn remove(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}

/// Removes the test's cgroup, once the processes that were killed with the VPC have exited.
pub fn remove_root() {
    let started = Instant::now();
    for root in roots().iter().filter(|root| root.exists()) {
        while let Err(error) = remove(root) {
            assert!(started.elapsed() < Duration::from_secs(30), "{}: {error}", root.display());
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}
