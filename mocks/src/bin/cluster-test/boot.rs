//! Runs inside a Node: sets up its mounts, and is the init process that keeps its daemons running.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cloud_mocks::process::run;
use cloud_mocks::programs;
use rustix::process::{WaitOptions, wait};

use crate::cgroups;
use crate::shell::{command, daemon, exec, write};
use crate::vpc::{GATEWAY, POD_RANGE};

/// The host-wide sysctls that the kubelet sets, unless they already have these values.
pub const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/keys/root_maxbytes", "25000000"),
];

fn name(folder: &Path) -> &str {
    folder.file_name().unwrap().to_str().unwrap()
}

/// Runs in the Node's other namespaces. A cgroup namespace takes the cgroup of its first process
/// as its root, so it comes last.
pub fn launch(folder: &Path) {
    cgroups::enter(name(folder));
    let mut init = command("unshare --cgroup");
    let error = init.arg(std::env::current_exe().unwrap()).arg("as-node").arg(folder).exec();
    panic!("unshare: {error}");
}

/// The Node's pid 1.
pub fn init(folder: &Path) {
    assert_eq!(std::process::id(), 1, "a Node needs namespaces of its own");
    let programs = programs::whole_cluster();
    std::env::set_current_dir(folder).unwrap();
    let ip = fs::read_to_string("ip").unwrap();
    rustix::system::sethostname(name(folder).as_bytes()).unwrap();
    mount_filesystems();
    shield_sysctls();
    exec("mount --make-rshared /");
    connect(&ip);
    // The kubelet's open of this FIFO would block without a writer.
    let _kmsg = File::options().read(true).write(true).open("/dev/kmsg").unwrap();

    let mut kubelet = Command::new(programs.join("kubelet"));
    kubelet.args(["--config=kubelet.json", "--kubeconfig=kubelet.kubeconfig", "--v=2"]);
    kubelet.arg("--cloud-provider=external");
    let mut proxy = Command::new(programs.join("kube-proxy"));
    proxy.args(["--kubeconfig=kube-proxy.kubeconfig", "--v=2", "--oom-score-adj=0"]);
    // Any other value resizes the host's conntrack table.
    proxy.arg("--conntrack-max-per-core=0").arg(format!("--cluster-cidr={POD_RANGE}"));
    let containerd = command("containerd --config=containerd.toml");
    supervise([("containerd", containerd), ("kubelet", kubelet), ("kube-proxy", proxy)]);
}

fn mount_filesystems() {
    let v2 = cgroups::is_v2();
    exec("mount -t overlay -o lowerdir=/etc,upperdir=etc,workdir=etc-work overlay /etc");
    exec("mount --bind var /var");
    exec("mount -t tmpfs tmpfs /run");
    exec("mount --rbind dev /dev");
    exec("mount -t devpts -o newinstance,ptmxmode=0666 devpts /dev/pts");
    exec("mount -t sysfs -o ro sysfs /sys");
    cgroups::mount(v2);
}

/// Leaves only the network namespace's own sysctls writable.
fn shield_sysctls() {
    exec("mount --bind /proc/sys /proc/sys");
    exec("mount --bind /proc/sys/net /proc/sys/net");
    exec("mount -o remount,bind,ro /proc/sys");
    for (name, value) in KUBELET_SYSCTLS {
        let stand_in = Path::new("/run/sysctls").join(name);
        write(&stand_in, format!("{value}\n"));
        run(command("mount --bind").arg(stand_in).arg(Path::new("/proc/sys").join(name)));
    }
}

/// As in a cloud, everything goes through the VPC's router.
fn connect(ip: &str) {
    while !Path::new("/sys/class/net/eth0").exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
    exec("ip link set lo up");
    exec("ip link set eth0 up");
    exec(&format!("ip address add {ip}/32 dev eth0"));
    exec(&format!("ip route add default via {GATEWAY} dev eth0 onlink"));
    write("/proc/sys/net/ipv4/ip_forward", "1");
    exec(&format!("iptables -t nat -A POSTROUTING -s {POD_RANGE} ! -d {POD_RANGE} -j MASQUERADE"));
}

/// Reaps orphans, and restarts a daemon that exits, as kube-proxy does when its Node gets an
/// address.
fn supervise(mut daemons: [(&str, Command); 3]) {
    let mut start = |index: usize| {
        let (name, command) = &mut daemons[index];
        (daemon(command, &Path::new("logs").join(format!("{name}.log"))), index)
    };
    let mut running: BTreeMap<u32, usize> = (0..3).map(&mut start).collect();
    loop {
        if let Ok(Some((pid, _))) = wait(WaitOptions::empty())
            && let Some(index) = running.remove(&pid.as_raw_pid().cast_unsigned())
        {
            std::thread::sleep(Duration::from_secs(1));
            running.extend([start(index)]);
        }
    }
}
