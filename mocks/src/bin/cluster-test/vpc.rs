//! The init of a VPC: network, mount and pid namespaces with no link to the host's network. When it
//! exits, the cluster stops.

use std::net::Ipv4Addr;
use std::path::Path;
use std::time::Duration;

use crate::plan::{Check, Plan};
use crate::replacement::Steps;
use crate::rig::{self, Rig};
use crate::shell::{exec, say, write};
use crate::{keep, outages, replacement, traffic, upgrade, volume};

pub const BRIDGE: &str = "vpc";
/// The router. The control plane, the cloud's API and the load balancers' probes use its address.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
pub const POD_RANGE: &str = "10.244.0.0/16";
const LIFETIME: Duration = Duration::from_secs(45 * 60);

#[tokio::main]
pub async fn run(folder: &Path, args: &[&str]) {
    assert_eq!(std::process::id(), 1, "a VPC needs namespaces of its own");
    end_on_failure(folder);
    make_network();
    let plan = Plan::parse(args).unwrap();
    let cluster = plan.clusters()[0];
    say(format!("== {}", cluster.name()));
    let mut rig = Rig::start(folder, cluster).await;
    if plan.keep {
        return keep::running(&rig).await;
    }
    std::thread::spawn(|| {
        std::thread::sleep(LIFETIME);
        panic!("the cluster has run for {LIFETIME:?}");
    });
    rig.install().await;
    for check in plan.checks(cluster) {
        match check {
            Check::Upgrade => upgrade::run_all(&rig).await,
            Check::Routes => traffic::routes(&rig).await,
            Check::Balancers => traffic::balancers(&rig).await,
            Check::Affinity => traffic::affinity(&rig).await,
            Check::Volume => volume::moves_with_its_pod(&rig).await,
            Check::Rollout => crate::rollout::run(&rig, plan.short).await,
            Check::Drain => replacement::run(&mut rig, Steps::Manual, plan.short).await,
            Check::PlainDrain => replacement::run(&mut rig, Steps::PlainDrain, plan.short).await,
            Check::Outages => outages::plant_all(&rig).await,
        }
    }
    let unknown = rig.cloud.tap().surprises();
    assert!(unknown.is_empty(), "requests that the fake does not know: {unknown:#?}");
    std::process::exit(0);
}

/// A panic on any thread ends the VPC, as does the end of its standard input.
fn end_on_failure(folder: &Path) {
    let folder = folder.to_owned();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("FAILED: {panic}");
        rig::dump_state(&folder);
        std::process::exit(1);
    }));
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        std::process::exit(1);
    });
}

fn make_network() {
    exec("ip link set lo up");
    // A bridge with an explicit MAC address keeps it when ports are added and removed.
    exec(&format!("ip link add {BRIDGE} address 02:00:00:00:00:01 type bridge"));
    exec(&format!("ip address add {GATEWAY}/32 dev {BRIDGE}"));
    exec(&format!("ip link set {BRIDGE} up"));
    exec(&format!("ip route add default dev {BRIDGE}"));
    write("/proc/sys/net/ipv4/ip_forward", "1");
    for device in ["all", BRIDGE] {
        write(format!("/proc/sys/net/ipv4/conf/{device}/send_redirects"), "0");
        write(format!("/proc/sys/net/ipv4/conf/{device}/rp_filter"), "0");
    }
}
