//! Replaces the Nodes in turn under steady requests, and counts the requests that fail.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;

use crate::chart::{self, Variant};
use crate::client::{self, STRANGER};
use crate::rig::Rig;
use crate::shell::{say, write};
use crate::workload::{self, Kind, Service};

const REQUEST_INTERVAL: Duration = Duration::from_millis(20);
const LEAST_REQUESTS: usize = 1000;
pub const TIMEOUT: &str = "--timeout=180s";
/// The two ways to mark a Node for draining. The Nodes alternate between them.
const MARKS: [&str; 2] = ["cordon NODE", "taint node NODE karpenter.sh/disrupted:NoSchedule"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Steps {
    /// Mark, wait for `Drained`, drain, and wait for `BackendsHealthy`.
    Manual,
    /// Only `kubectl drain`, with the controller set to ignore cordons.
    PlainDrain,
}

pub struct Tally {
    pub sent: usize,
    /// When each failed request was sent, and its error.
    pub failures: Vec<(jiff::Timestamp, String)>,
}

pub async fn run(rig: &mut Rig, steps: Steps, short: bool) {
    let label = if steps == Steps::Manual { "drain" } else { "plain-drain" };
    if steps == Steps::PlainDrain {
        chart::install(rig, Variant::IgnoringCordons);
    }
    let mut manifests = Vec::new();
    for kind in Kind::all(rig) {
        for policy in ["Cluster", "Local"] {
            let mut service = kind.service();
            service["spec"]["externalTrafficPolicy"] = policy.into();
            manifests.push((format!("{}-{}", kind.name(), policy.to_lowercase()), service));
        }
    }
    let services = workload::expose(rig, manifests).await;
    if steps == Steps::Manual {
        wait_for_healthy_backends(rig, &services);
    }
    let done = Arc::new(AtomicBool::new(false));
    let load = |service: &Service| tokio::spawn(send_requests(service.address, done.clone()));
    let loads: Vec<_> = services.iter().map(load).collect();
    let turns = if short { 1 } else { rig.nodes.len() };
    for mark in MARKS.iter().cycle().take(turns) {
        say(format!("{label}: replacing {}", rig.nodes[0].name()));
        replace_oldest(rig, steps, mark, &services).await;
    }
    // The requests go on until no load balancer uses a machine that has gone.
    for service in &services {
        workload::serving(rig, &service.exposed).await;
    }
    done.store(true, Ordering::Relaxed);

    let mut failed = BTreeMap::new();
    for (service, load) in services.iter().zip(loads) {
        let name = &service.exposed.name;
        let Tally { sent, failures } = load.await.unwrap();
        say(format!("{label}: {name}: {} of {sent} requests failed", failures.len()));
        let lines: String = failures.iter().map(|(at, why)| format!("{at} {why}\n")).collect();
        write(rig.folder.join(format!("logs/{label}-{name}.log")), lines);
        *failed.entry(name.split('-').next().unwrap()).or_insert(0) += failures.len();
    }
    if steps == Steps::Manual {
        assert!(failed.values().all(|&count| count == 0), "requests failed: {failed:?}");
        say("ok: by the manual's steps, no request fails");
    } else {
        assert!(failed.values().all(|&count| count > 0), "the test cannot fail: {failed:?}");
        say("ok: with a plain drain, requests fail on each kind of load balancer");
    }
    workload::delete(rig, &services).await;
}

async fn replace_oldest(rig: &mut Rig, steps: Steps, mark: &str, services: &[Service]) {
    rig.add_node().await;
    let old = rig.nodes[0].name();
    if steps == Steps::Manual {
        rig.kubectl(&mark.replace("NODE", old));
        rig.kubectl(&format!("wait node/{old} --for=condition=cloud-controller/Drained {TIMEOUT}"));
    }
    rig.kubectl(&format!("drain {old} --ignore-daemonsets --delete-emptydir-data {TIMEOUT}"));
    rig.remove_oldest_node().await;
    rig.kubectl(&format!("rollout status deployment/web {TIMEOUT}"));
    if steps == Steps::Manual {
        wait_for_healthy_backends(rig, services);
    }
}

fn wait_for_healthy_backends(rig: &Rig, services: &[Service]) {
    let names: Vec<_> = services.iter().map(|service| service.exposed.name.as_str()).collect();
    let healthy = "--for=condition=cloud-controller/BackendsHealthy";
    rig.kubectl(&format!("wait service {} {healthy} {TIMEOUT}", names.join(" ")));
}

/// Sends requests at a steady rate, without waiting for earlier ones.
pub async fn send_requests(to: SocketAddrV4, done: Arc<AtomicBool>) -> Tally {
    let mut ticks = tokio::time::interval(REQUEST_INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut requests = JoinSet::new();
    while !done.load(Ordering::Relaxed) || requests.len() < LEAST_REQUESTS {
        ticks.tick().await;
        let sent = jiff::Timestamp::now();
        requests
            .spawn(async move { client::hello(STRANGER, to).await.err().map(|why| (sent, why)) });
    }
    let sent = requests.len();
    let mut failures: Vec<_> = requests.join_all().await.into_iter().flatten().collect();
    failures.sort();
    Tally { sent, failures }
}
