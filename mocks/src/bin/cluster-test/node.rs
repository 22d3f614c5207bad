//! Manages a Node from the outside: its disk, its link to the VPC, and powering it on and off.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::*;
use cloud_mocks::cloud::Machine;
use cloud_mocks::cluster::TestCluster;
use cloud_mocks::process::{Signal, run};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::process::{Pid, Resource, getrlimit, kill_process};
use serde_json::json;

use crate::shell::{command, daemon, exec, require, wait, write};
use crate::vpc::{BRIDGE, GATEWAY};
use crate::{image, needs};

/// Where a Node, and so the CSI node plugin, finds the device files of its attached disks.
pub const DEVICE_ROOT: &str = "/dev/machine";

pub struct Node {
    pub machine: Machine,
    /// Holds its `var` and `dev`.
    pub folder: PathBuf,
    /// The `unshare` whose child is its init.
    pid: u32,
}

impl Node {
    /// Boots the machine. Its kubelet then registers it.
    pub async fn boot(run: &Path, cluster: &TestCluster, machine: Machine, disks: &Path) -> Self {
        let folder = run.join(&machine.node_name);
        let logs = run.join("logs").join(&machine.node_name);
        fs::create_dir(&logs).unwrap();
        make_disk(&folder, &logs);
        make_dev(&folder.join("dev"), disks);
        configure(&folder, cluster, &machine);

        let mut unshare =
            command("unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc");
        unshare.arg(std::env::current_exe().unwrap()).arg("as-launcher").arg(&folder);
        let pid = daemon(unshare.env_remove("TMPDIR"), &logs.join("init.log"));
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).unwrap();
        wait("the Node has namespaces", async || require(network(pid) != network(1), "not yet"))
            .await;
        exec(&format!("ip link add node{pid} type veth peer name eth0 netns {pid}"));
        exec(&format!("ip link set node{pid} master {BRIDGE} up"));
        Self { machine, folder, pid }
    }

    pub fn name(&self) -> &str {
        &self.machine.node_name
    }

    /// A [`command`] in the Node's network namespace.
    pub fn command(&self, line: &str) -> Command {
        command(&format!("nsenter --net --target {} {line}", self.pid))
    }

    /// Makes `devices` the only loop devices in the Node's `/dev`.
    pub fn show_disks(&self, devices: &[PathBuf]) {
        let dev = self.folder.join("dev");
        for entry in fs::read_dir(&dev).unwrap().map(Result::unwrap) {
            let is_loop = entry.file_name().to_string_lossy().starts_with("loop");
            if is_loop && !devices.contains(&Path::new("/dev").join(entry.file_name())) {
                fs::remove_file(entry.path()).unwrap();
            }
        }
        for device in devices {
            let path = dev.join(device.file_name().unwrap());
            if !path.exists() {
                let number = fs::metadata(device).unwrap().rdev();
                mknodat(CWD, path, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, number).unwrap();
            }
        }
    }

    /// Kills all its processes at once, without notifying any peer.
    pub fn power_off(self) {
        exec(&format!("ip link delete node{}", self.pid));
        kill_process(Pid::from_raw(self.pid.cast_signed()).unwrap(), Signal::KILL).unwrap();
    }
}

fn make_disk(folder: &Path, logs: &Path) {
    for path in ["etc-work", "var/lib", "var/log"] {
        fs::create_dir_all(folder.join(path)).unwrap();
    }
    symlink("/run", folder.join("var/run")).unwrap();
    symlink(logs, folder.join("logs")).unwrap();
    fs::create_dir(logs.join("pods")).unwrap();
    symlink(logs.join("pods"), folder.join("var/log/pods")).unwrap();
    write(folder.join("etc/machine-id"), format!("{:032x}\n", fastrand::u128(..)));
    write(folder.join("etc/resolv.conf"), "");
    image::clone_store(&folder.join("var/lib/containerd"));
}

/// A `/dev` without the host's disks, which privileged Pods would otherwise see.
fn make_dev(dev: &Path, disks: &Path) {
    fs::create_dir(dev).unwrap();
    run(command("mount -t tmpfs -o mode=755 tmpfs").arg(dev));
    run(command("cp --archive /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty")
        .arg(dev));
    run(command("mkfifo").arg(dev.join("kmsg")));
    for folder in [&dev.join("pts"), &dev.join("shm"), &dev.join("machine"), disks] {
        fs::create_dir_all(folder).unwrap();
    }
    symlink("pts/ptmx", dev.join("ptmx")).unwrap();
    symlink("/proc/self/fd", dev.join("fd")).unwrap();
    run(command("mount --bind").arg(disks).arg(dev.join("machine")));
}

fn kubeconfig(cluster: &TestCluster, user: &str, group: &str) -> String {
    let (certificate, key) = cluster.issue(user, group);
    let server = json!({
        "server": format!("https://{GATEWAY}:{}", cluster.port()),
        "certificate-authority-data": BASE64_STANDARD.encode(cluster.authority()),
    });
    let user = json!({
        "client-certificate-data": BASE64_STANDARD.encode(certificate),
        "client-key-data": BASE64_STANDARD.encode(key),
    });
    json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": user}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    })
    .to_string()
}

fn configure(folder: &Path, cluster: &TestCluster, machine: &Machine) {
    write(folder.join("ip"), &machine.ip);
    let user = format!("system:node:{}", machine.node_name);
    write(folder.join("kubelet.kubeconfig"), kubeconfig(cluster, &user, "system:nodes"));
    write(
        folder.join("kube-proxy.kubeconfig"),
        kubeconfig(cluster, "system:kube-proxy", "proxies"),
    );
    let kubelet = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs", "failCgroupV1": false, "failSwapOn": false,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        "nodeStatusUpdateFrequency": "2s",
        // For `kubectl logs`. Only the cluster's own network reaches the kubelet.
        "authentication": {"anonymous": {"enabled": true}}, "authorization": {"mode": "AlwaysAllow"},
        // Neither needs CAP_SYS_RESOURCE with these values.
        "oomScoreAdj": 0, "maxOpenFiles": getrlimit(Resource::Nofile).maximum,
        // Nodes use the host's disk, so Pods must not be evicted however full it is.
        "evictionHard": {"memory.available": "1Mi", "nodefs.available": "1Mi", "imagefs.available": "1Mi"},
        "imageGCHighThresholdPercent": 100, "localStorageCapacityIsolation": false,
    });
    write(folder.join("kubelet.json"), kubelet.to_string());
    let ipam = json!({
        "type": "host-local", "subnet": "{{.PodCIDR}}", "routes": [{"dst": "0.0.0.0/0"}],
    });
    let bridge = json!({"type": "bridge", "bridge": "pods", "isGateway": true, "ipam": ipam});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]});
    write(folder.join("var/lib/cni-template.json"), network.to_string());
    let containerd = format!(
        r#"version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{}"
conf_dir = "/var/lib/cni-config"
conf_template = "/var/lib/cni-template.json"
"#,
        image::IDLE,
        needs::cni_plugins().unwrap().display()
    );
    write(folder.join("containerd.toml"), containerd);
}
