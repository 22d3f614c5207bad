//! What the test requires of the host.

use std::path::{Path, PathBuf};

use cloud_mocks::process::run;
use cloud_mocks::programs;

use crate::shell::{command, exec, say};

/// Programs, with their Debian packages.
const PROGRAMS: [(&str, &str); 11] = [
    ("containerd", "containerd"),
    ("ctr", "containerd"),
    ("runc", "runc"),
    ("iptables-restore", "iptables"),
    ("conntrack", "conntrack"),
    ("ip", "iproute2"),
    ("mmdebstrap", "mmdebstrap"),
    ("buildah", "buildah"),
    ("strip", "binutils"),
    ("unshare", "util-linux"),
    ("losetup", "mount"),
];

/// The folder of the CNI reference plugins.
pub fn cni_plugins() -> Option<PathBuf> {
    let folders = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"].map(PathBuf::from);
    folders.into_iter().find(|folder| folder.join("bridge").exists())
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).exists())
}

fn missing_packages() -> Vec<&'static str> {
    let missing = PROGRAMS.iter().filter(|(program, _)| !is_installed(program));
    let mut packages: Vec<_> = missing.map(|(_, package)| *package).collect();
    packages.dedup();
    packages.extend(cni_plugins().is_none().then_some("containernetworking-plugins"));
    packages
}

/// Installs what is missing, or says why this machine cannot run the test.
pub fn satisfy(product: &Path) -> Result<(), String> {
    if !cfg!(target_os = "linux") || !rustix::process::geteuid().is_root() {
        return Err("it needs root on Linux, for namespaces, cgroups and loop devices".into());
    }
    if !product.is_file() {
        return Err(format!("there is no {}; run `make build`", product.display()));
    }
    let cache = programs::cache().canonicalize().unwrap();
    if ["/var", "/run", "/dev"].iter().any(|hidden| cache.starts_with(hidden)) {
        let cache = cache.display();
        return Err(format!("a Node cannot see {cache}; set XDG_CACHE_HOME to another folder"));
    }
    let packages = missing_packages().join(" ");
    if !packages.is_empty() {
        if !is_installed("apt-get") {
            return Err(format!("install what Debian calls {packages}"));
        }
        say(format!("Installing {packages}"));
        exec("apt-get update -qq");
        let install = format!("apt-get install -y -qq --no-install-recommends {packages}");
        run(command(&install).env("DEBIAN_FRONTEND", "noninteractive"));
    }
    let trials = [
        ("namespaces", "unshare --net --mount --pid --uts --ipc --cgroup --fork --mount-proc true"),
        ("veth devices", "unshare --net ip link add left type veth peer name right"),
        ("bridges", "unshare --net ip link add vpc type bridge"),
        ("policy routing", "unshare --net ip rule add fwmark 1 table 1"),
        ("iptables", "unshare --net iptables -t mangle -A OUTPUT -j CONNMARK --restore-mark"),
        ("loop devices", "losetup --find"),
    ];
    for (what, line) in trials {
        let output = command(line).output().map_err(|error| format!("`{line}`: {error}"))?;
        if !output.status.success() {
            let why = String::from_utf8_lossy(&output.stderr);
            return Err(format!("it needs {what}, and `{line}` says: {}", why.trim()));
        }
    }
    programs::whole_cluster();
    programs::helm();
    Ok(())
}
