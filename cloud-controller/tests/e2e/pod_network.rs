//! The route and node IPAM controllers, and the node manager.

use std::collections::BTreeMap;

use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::cluster::User;
use cloud_mocks::process::{Process, eventually, until};
use cloud_mocks::tap::{Fault, Refusal};
use cloud_mocks::world::{UNINITIALIZED, World, has_taint, node_path};
use serde_json::{Value, json};

pub const ROUTES: [&str; 3] = [
    "--configure-cloud-routes",
    "--cluster-cidr=10.244.0.0/16",
    "--route-reconciliation-period=300ms",
];

on_both_clouds!(routes_follow_node_events_and_cost_nothing_when_idle);

pub async fn set_pod_range(world: &World<impl MockCloud>, machine: &Machine, range: &str) {
    world
        .cluster
        .patch(&node_path(machine), &json!({"spec": {"podCIDR": range, "podCIDRs": [range]}}))
        .await;
}

/// Waits until the Node's `NetworkUnavailable` condition has `reason`, and returns its status.
pub async fn network(world: &World<impl MockCloud>, machine: &Machine, reason: &str) -> Value {
    eventually(&format!("the network of {} is {reason}", machine.node_name), async || {
        let node = world.node(machine).await?;
        let mut conditions = node["status"]["conditions"].as_array()?.iter();
        let found = conditions.find(|c| c["type"] == "NetworkUnavailable" && c["reason"] == reason);
        Some(found?["status"].clone())
    })
    .await
}

async fn routes_follow_node_events_and_cost_nothing_when_idle(world: World<impl MockCloud>) {
    let _controller = world.start(&ROUTES);
    let (one, two) = (world.add_node().await, world.add_node().await);
    set_pod_range(&world, &one, "10.244.1.0/24").await;
    assert_eq!(network(&world, &one, "RouteCreated").await, "False");

    world.cloud.tap().inject(|call| call.write.then_some(Fault::Refuse(Refusal::Quota)));
    set_pod_range(&world, &two, "10.244.2.0/24").await;
    assert_eq!(network(&world, &two, "NoRouteCreated").await, "True");
    world.event(&two.node_name, "FailedToCreateRoute").await;
    assert_eq!(network(&world, &one, "RouteCreated").await, "False");
    world.cloud.tap().heal();
    network(&world, &two, "RouteCreated").await;
    assert_eq!(world.cloud.routes().len(), 2);

    world.cluster.delete(&node_path(&one)).await;
    let left = BTreeMap::from([("10.244.2.0/24".to_owned(), two.node_name)]);
    until("the stale route is gone", async || world.cloud.routes() == left).await;
    world.quiet().await;
}

#[tokio::test]
async fn on_azure_nodes_get_pod_ranges_that_overlap_no_other() {
    let world = crate::on_azure().await;
    let [old, new, late] = [(); 3].map(|()| world.cloud.launch());
    let held = ["10.244.1.0/24", "fd00:244::/64"];
    world.register_as(&old, json!({"spec": {"podCIDRs": held}})).await;
    let _controller = world.start(&[
        "--allocate-node-cidrs",
        "--cluster-cidr=10.244.0.0/22,fd00:244::/48",
        "--service-cluster-ip-range=10.244.0.0/24,fd00:96::/108",
        "--node-cidr-mask-size-ipv4=23",
    ]);
    let ranges = async |machine| {
        let ranges = async || {
            Some(world.node(machine).await?["spec"]["podCIDRs"].take()).filter(Value::is_array)
        };
        eventually("it has pod ranges", ranges).await
    };

    world.register(&new).await;
    assert_eq!(ranges(&new).await, json!(["10.244.2.0/23", "fd00:244:0:1::/64"]));

    world.register(&late).await;
    world.event(&late.node_name, "CIDRNotAvailable").await;
    world.cluster.delete(&node_path(&new)).await;
    assert_eq!(ranges(&late).await[0], "10.244.2.0/23");
    assert_eq!(ranges(&old).await, json!(held));
}

#[tokio::test]
async fn as_cloud_node_manager_it_initialises_only_its_own_node_and_needs_no_credentials() {
    let world = crate::on_azure().await;
    let (own, other) = (world.cloud.launch(), world.cloud.launch());
    let program = world.cluster.folder().join("cloud-node-manager");
    std::os::unix::fs::symlink(crate::BINARY, &program).unwrap();
    let mut command = std::process::Command::new(program);
    command.env_clear().envs(world.cloud.env()).args([
        "--wait-routes=true",
        "--node-name",
        &own.node_name,
        "--kubeconfig",
    ]);
    let _manager = Process::spawn(command.arg(world.cluster.kubeconfig(User::Controller)));
    world.register(&other).await;
    world.register(&own).await;

    let node = world.initialised(&own).await;

    assert_eq!(node["spec"]["providerID"], own.provider_id);
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], own.zone);
    assert_eq!(network(&world, &own, "NodeInitialization").await, "True");
    assert!(has_taint(&world.node(&other).await.unwrap(), UNINITIALIZED));
    assert!(world.cloud.tap().calls().iter().all(|call| call.api == "imds"));
}
