//! The scenarios about Nodes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::world::{Exposed, node_path};
use serde_json::json;
use tokio::time::timeout;

use crate::arena::Contender::{Go, Ours};
use crate::arena::{Arena, BenchCloud, Contender, go_peer, many, patiently, realistic};
use crate::figures::{Figures, Stopwatch};
use crate::results::Row;
use crate::services;

/// A scale-up that has not ended by then is recorded as far as it has got.
const SCALE_UP_LIMIT: Duration = Duration::from_secs(60);

pub async fn scale_up(contender: Contender) {
    let arena = Arena::<MockAws>::new(contender).await;
    let (world, (process, present, services)) = (&arena.world, arena.settled(50).await);
    arena.slow_down();
    tokio::time::sleep(Duration::from_secs(10)).await;
    let stopwatch = Stopwatch::start(world.cloud.tap(), Some(&process));
    let mut pace = tokio::time::interval(Duration::from_millis(20));
    for _ in 0..100 {
        pace.tick().await;
        world.register_initialised(&world.cloud.launch()).await;
    }
    let is_complete = |service: &&Exposed| {
        let balancer = world.cloud.balancer(&service.uid).unwrap();
        balancer.listeners[&80].members.len() == present.len() + 100
    };
    let _ = timeout(SCALE_UP_LIMIT, patiently(async || services.iter().all(|it| is_complete(&it))))
        .await;
    let figures = stopwatch.stop(&process);
    let row = contender.row("AWS: 100 Nodes join within 2 s, behind 50 Services");
    figures.record(row);
    row.record(
        "Load balancers with every Node",
        services.iter().filter(is_complete).count() as f64,
    );
    let mut writes = BTreeMap::<_, u32>::new();
    for call in &figures.calls {
        if call.operation.starts_with("Register") && call.status == 200 {
            *writes.entry(&call.target).or_default() += 1;
        }
    }
    let most = writes.into_values().max().unwrap_or(0);
    row.record("Most writes for one load balancer", most.into());
}

async fn register<C: BenchCloud>(arena: &Arena<C>, count: usize) -> Vec<Machine> {
    let machines: Vec<_> = (0..count).map(|_| arena.world.cloud.launch_in_group()).collect();
    many(&machines, async |machine| {
        arena.world.register_as(machine, realistic(machine, false)).await
    })
    .await;
    machines
}

/// Starts the controller on `count` Nodes that wait to be initialised.
async fn initialise_in<C: BenchCloud>(arena: &Arena<C>, count: usize) -> Figures {
    register(arena, count).await;
    arena.slow_down();
    let (stopwatch, process) = (Stopwatch::start(arena.world.cloud.tap(), None), arena.start());
    patiently(async || process.log().matches(" is initialised").count() >= count).await;
    stopwatch.stop(&process)
}

pub async fn initialise<C: BenchCloud>() {
    let ours = initialise_in(&Arena::<C>::new(Ours).await, 1000).await;
    let table = &format!("{}: 1,000 new Nodes", C::NAME);
    ours.record(Ours.row(table));

    let arena = Arena::<C>::new(Ours).await;
    let (cluster, machines, started) =
        (&arena.world.cluster, register(&arena, 1000).await, Instant::now());
    many(&machines, async |machine| {
        let (path, name) = (node_path(machine), &machine.node_name);
        let addresses = json!([{"type": "InternalIP", "address": machine.ip}, {"type": "Hostname", "address": name}]);
        cluster.patch(&format!("{path}/status"), &json!({"status": {"addresses": addresses}})).await;
        let labels = json!({"topology.kubernetes.io/zone": machine.zone, "topology.kubernetes.io/region": machine.region});
        cluster.patch(&path, &json!({"metadata": {"labels": labels}, "spec": {"taints": [], "providerID": machine.provider_id}})).await;
        let event = json!({"metadata": {"name": name}, "involvedObject": {"kind": "Node", "name": name}, "reason": "Synced"});
        cluster.create("/api/v1/namespaces/default/events", &event).await;
    })
    .await;
    let row = Row { table, name: "The same writes to the API server, with no controller" };
    row.record("Seconds", started.elapsed().as_secs_f64());
}

/// Each contender fills pools of addresses, and runs until all 50 Services have theirs.
pub async fn large_cluster(contender: Contender) {
    if contender == Go && go_peer().is_none() {
        return println!("Go is left out of azure-large: 1.25 has no nodeIP pools. Set GO_PEER.");
    }
    let arena = Arena::<MockAzure>::new(contender).await;
    arena.add_nodes(5000).await;
    let plain = json!({"spec": {"type": "ClusterIP"}});
    many(0..9950, async |n| arena.world.create(&format!("plain-{n}"), plain.clone()).await).await;
    let services = arena.create_services("web", 50).await;
    arena.slow_down();
    let cloud = &arena.world.cloud;
    let mut config: serde_json::Value = serde_json::from_str(&cloud.config_for(contender)).unwrap();
    config["loadBalancerBackendPoolConfigurationType"] = "nodeIP".into();

    let stopwatch = Stopwatch::start(cloud.tap(), None);
    // As in Azure's chart, where the node manager initialises Nodes.
    let process = arena.start_with(&config.to_string(), &["--controllers=*,-cloud-node"]);
    arena.addressed(&services).await;
    let title = "Azure: 5,000 Nodes and 10,000 Services, 50 of them load balancers";
    stopwatch.stop(&process).record(contender.row(title));
    let balancer = cloud.balancer(&services[49].uid).unwrap();
    assert_eq!(balancer.listeners[&80].members.len(), 5000);
}

async fn more_nodes<C: BenchCloud>() {
    let table = &format!("{}: ten times the Nodes", C::NAME);
    let nodes = async |count| initialise_in(&Arena::<C>::new(Ours).await, count).await;
    let (few, lots) = (nodes(200).await, nodes(2000).await);
    few.record(Row { table, name: "200" });
    let row = Row { table, name: "2,000" };
    lots.record(row);
    row.record("KiB for each more Node", (lots.peak_mib - few.peak_mib) * 1024.0 / 1800.0);
}

pub async fn growth() {
    more_nodes::<MockAws>().await;
    more_nodes::<MockAzure>().await;
    for count in [25, 250] {
        let row = Row { table: "Azure: ten times the Services", name: &count.to_string() };
        services::create::<MockAzure>(Ours, count).await.record(row);
    }
}
