//! Implements the fake cloud's load balancers, firewalls and routes in the VPC's kernel networking.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloud_mocks::cloud::{Machine, Probe};
use cloud_mocks::forwarding::{Frontend, MockNetwork};
use ipnet::Ipv4Net;
use parking_lot::Mutex;

use crate::health::Prober;
use crate::ruleset::{self, Served};
use crate::shell::{command, exec, feed};
use crate::vpc::BRIDGE;

const TICK: Duration = Duration::from_millis(100);
/// The address of the first load balancer that has a DNS name.
const FIRST_NAMED: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

#[derive(Default)]
struct Shared {
    /// DNS names, in the order of their addresses.
    names: Vec<String>,
    /// By a frontend's address, the machines that get its new connections.
    receivers: BTreeMap<String, BTreeSet<Ipv4Addr>>,
}

pub struct DataPlane(Arc<Mutex<Shared>>);

impl DataPlane {
    /// Keeps the data plane in sync with the fake cloud for as long as the VPC lasts.
    pub fn start(
        cloud: Arc<dyn MockNetwork>,
        machines: Arc<Mutex<Vec<Machine>>>,
        logs: PathBuf,
    ) -> Self {
        let shared = Arc::<Mutex<Shared>>::default();
        let mut follower = Follower {
            cloud,
            machines,
            shared: Self(shared.clone()),
            log: File::create(logs.join("data-plane.log")).unwrap(),
            probers: BTreeMap::new(),
            routed: BTreeSet::new(),
            routes: BTreeMap::new(),
            rules: String::new(),
        };
        std::thread::spawn(move || {
            loop {
                follower.follow_routes();
                follower.follow_frontends();
                std::thread::sleep(TICK);
            }
        });
        Self(shared)
    }

    /// The IP of a load balancer's address, which may be a DNS name.
    pub fn resolve(&self, address: &str) -> Ipv4Addr {
        address.parse().unwrap_or_else(|_| {
            let names = &mut self.0.lock().names;
            let index = names.iter().position(|name| name == address).unwrap_or_else(|| {
                names.push(address.into());
                names.len() - 1
            });
            Ipv4Addr::from_bits(FIRST_NAMED.to_bits() + index as u32)
        })
    }

    /// The machines that are healthy behind this address, and get its new connections.
    pub fn healthy_receivers(&self, address: &str) -> BTreeSet<Ipv4Addr> {
        self.0.lock().receivers.get(address).cloned().unwrap_or_default()
    }
}

struct Follower {
    cloud: Arc<dyn MockNetwork>,
    machines: Arc<Mutex<Vec<Machine>>>,
    shared: DataPlane,
    log: File,
    /// Keyed by frontend address, frontend port and backend IP.
    probers: BTreeMap<(String, u16, Ipv4Addr), Prober>,
    /// The machines that have a routing table.
    routed: BTreeSet<Ipv4Addr>,
    routes: BTreeMap<Ipv4Net, Ipv4Addr>,
    rules: String,
}

impl Follower {
    fn machine_ips(&self) -> Vec<Ipv4Addr> {
        self.machines.lock().iter().map(|machine| machine.ip.parse().unwrap()).collect()
    }

    fn follow_routes(&mut self) {
        for ip in self.machine_ips() {
            if self.routed.insert(ip) {
                let mark = ruleset::mark(ip);
                exec(&format!("ip route add default via {ip} dev {BRIDGE} onlink table {mark}"));
                exec(&format!("ip rule add fwmark {mark} table {mark}"));
            }
        }
        let routes = self.cloud.next_hops();
        for range in self.routes.keys().filter(|range| !routes.contains_key(range)) {
            exec(&format!("ip route delete {range}"));
        }
        for (range, ip) in routes.iter().filter(|(range, ip)| self.routes.get(range) != Some(ip)) {
            exec(&format!("ip route replace {range} via {ip} dev {BRIDGE} onlink"));
        }
        self.routes = routes;
    }

    fn follow_frontends(&mut self) {
        let frontends = self.cloud.frontends();
        let verdicts = self.probe(&frontends);
        let served: Vec<_> = frontends.into_iter().map(|frontend| self.serve(frontend)).collect();
        let rules = ruleset::render(&served, self.cloud.network());
        if rules != self.rules {
            feed(&mut command("iptables-restore"), &rules);
            self.rules = rules;
            self.log_state(&served);
        }
        // Publish health last, so that the cloud's API never reports a backend healthy before it is
        // in use.
        for ((ip, port), verdict) in verdicts {
            self.cloud.set_probe(&ip.to_string(), port, verdict);
        }
        let receivers = |served: &Served| {
            let ips = served.receivers().into_iter().map(|backend| backend.ip);
            (
                served.frontend.address.clone(),
                ips.filter(|ip| served.healthy.contains(ip)).collect(),
            )
        };
        self.shared.0.lock().receivers = served.iter().map(receivers).collect();
    }

    /// Keeps a prober running for each backend, and returns the results by machine and probe port.
    fn probe(&mut self, frontends: &[Frontend]) -> BTreeMap<(Ipv4Addr, u16), Probe> {
        let mut old = std::mem::take(&mut self.probers);
        let mut verdicts = BTreeMap::new();
        for Frontend { address, port, health_check, backends, .. } in frontends {
            for backend in backends {
                let key = (address.clone(), *port, backend.ip);
                let prober =
                    old.remove(&key).unwrap_or_else(|| Prober::start(health_check, backend));
                prober.update(health_check, backend);
                // The fake stores one result for all frontends that probe a port, so keep the
                // worst.
                let verdict = verdicts.entry((backend.ip, health_check.port)).or_default();
                if *verdict == Probe::Passes {
                    *verdict = prober.verdict();
                }
                self.probers.insert(key, prober);
            }
        }
        // A machine must not count as healthy between its registration and the next tick.
        for ip in self.machine_ips() {
            for frontend in frontends {
                verdicts.entry((ip, frontend.health_check.port)).or_insert(Probe::TimesOut);
            }
        }
        verdicts
    }

    fn serve(&self, frontend: Frontend) -> Served {
        let passes = |ip: &Ipv4Addr| {
            self.probers[&(frontend.address.clone(), frontend.port, *ip)].verdict() == Probe::Passes
        };
        let healthy = frontend.backends.iter().map(|backend| backend.ip).filter(passes).collect();
        Served { ip: self.shared.resolve(&frontend.address), healthy, frontend }
    }

    fn log_state(&mut self, served: &[Served]) {
        let mut text = format!("{}\n", jiff::Timestamp::now());
        for Served { frontend, ip, healthy } in served {
            text += &format!("  {ip}:{} {:?}", frontend.port, frontend.delivery);
            for backend in &frontend.backends {
                let health = if healthy.contains(&backend.ip) { "healthy" } else { "unhealthy" };
                text += &format!(", {} {:?} {health}", backend.ip, backend.state);
            }
            text += "\n";
        }
        self.log.write_all(text.as_bytes()).unwrap();
    }
}
