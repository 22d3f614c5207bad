//! The node, node lifecycle and tagging controllers.

use std::time::Duration;

use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::process::until;
use cloud_mocks::tap::{Fault, Refusal};
use cloud_mocks::world::{UNINITIALIZED, World, has_taint, node_path};
use serde_json::json;

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
const BRISK: [&str; 2] = ["--node-monitor-period=200ms", "--node-deletion-grace-period=0"];

on_both_clouds!(
    a_new_node_gets_its_identity_and_loses_its_taint,
    a_stopped_node_is_tainted_and_one_that_is_gone_is_deleted,
    a_node_is_not_deleted_on_doubt,
    instances_are_tagged_while_they_are_nodes,
);

async fn a_new_node_gets_its_identity_and_loses_its_taint(world: World<impl MockCloud>) {
    let _controller = world.start(&["--node-status-update-frequency=1s"]);
    let (machine, misconfigured) = (world.cloud.launch(), world.cloud.launch());
    let node_ip = |ip: &str| json!({"metadata": {"annotations": {"alpha.kubernetes.io/provided-node-ip": ip}}});
    world.register_as(&misconfigured, node_ip("192.0.2.1")).await;
    let taints = json!([{"key": UNINITIALIZED, "effect": "NoSchedule"}, {"key": "mine", "effect": "NoSchedule"}]);
    world.register_as(&machine, json!({"spec": {"taints": taints}})).await;

    let node = world.initialised(&machine).await;

    assert_eq!(node["spec"]["providerID"], machine.provider_id);
    assert!(has_taint(&node, "mine"));
    assert_eq!(
        node["status"]["addresses"][0],
        json!({"type": "InternalIP", "address": machine.ip})
    );
    for (label, value) in [
        ("node.kubernetes.io/instance-type", &machine.instance_type),
        ("beta.kubernetes.io/instance-type", &machine.instance_type),
        ("topology.kubernetes.io/zone", &machine.zone),
        ("failure-domain.beta.kubernetes.io/zone", &machine.zone),
        ("topology.kubernetes.io/region", &machine.region),
        ("failure-domain.beta.kubernetes.io/region", &machine.region),
    ] {
        assert_eq!(&node["metadata"]["labels"][label], value, "{label}");
    }
    world.event(&machine.node_name, "Synced").await;

    assert!(world.event(&misconfigured.node_name, "SyncNodeFailed").await.contains("192.0.2.1"));
    assert!(has_taint(&world.node(&misconfigured).await.unwrap(), UNINITIALIZED));
    world.cluster.patch(&node_path(&misconfigured), &node_ip(&misconfigured.ip)).await;
    world.initialised(&misconfigured).await;

    let stale = json!({"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.2"}]}});
    world.cluster.patch(&format!("{}/status", node_path(&machine)), &stale).await;
    until("the addresses are refreshed", async || {
        world.node(&machine).await.unwrap()["status"]["addresses"] == node["status"]["addresses"]
    })
    .await;
}

async fn a_stopped_node_is_tainted_and_one_that_is_gone_is_deleted(world: World<impl MockCloud>) {
    let _controller = world.start(&BRISK);
    let (machine, _witness) = (world.add_node().await, world.add_node().await);
    let is_tainted = async |key| has_taint(&world.node(&machine).await.unwrap(), key);
    world.quiet().await;

    world.cloud.set_stopped(&machine, true);
    world.set_ready(&machine, "Unknown").await;
    until("it is tainted", async || is_tainted(SHUTDOWN).await).await;
    assert_eq!(is_tainted(OUT_OF_SERVICE).await, world.cloud.provider() == "azure");

    world.cloud.set_stopped(&machine, false);
    world.set_ready(&machine, "True").await;
    until("the taints are lifted", async || {
        !is_tainted(SHUTDOWN).await && !is_tainted(OUT_OF_SERVICE).await
    })
    .await;

    world.cloud.terminate(&machine);
    world.quiet().await;
    assert!(world.node(&machine).await.is_some(), "a Ready Node was deleted");
    world.set_ready(&machine, "False").await;
    until("it is deleted", async || world.node(&machine).await.is_none()).await;
    world.event(&machine.node_name, "DeletingNode").await;
}

async fn a_node_is_not_deleted_on_doubt(world: World<impl MockCloud>) {
    let gone = world.cloud.launch();
    let (node_name, provider_id) = ("stranger".to_owned(), world.cloud.foreign_provider_id());
    let stranger = Machine { node_name, provider_id, ..gone.clone() };
    for machine in [&gone, &stranger] {
        world.register_initialised(machine).await;
        world.set_ready(machine, "Unknown").await;
    }
    world.cloud.terminate(&gone);
    let survives_some_passes = async || {
        tokio::time::sleep(Duration::from_millis(1500)).await;
        assert!(world.node(&gone).await.is_some());
    };

    // No instance at all is found, as with the credentials of another account.
    let controller = world.start(&BRISK);
    assert!(world.event(&gone.node_name, "DeletingNodeRefused").await.contains("another account"));
    survives_some_passes().await;
    drop(controller);

    // The Node is younger than the grace period.
    let controller =
        world.start(&["--node-monitor-period=200ms", "--node-deletion-grace-period=1h"]);
    world.add_node().await;
    survives_some_passes().await;

    // The cloud fails.
    drop(controller);
    world.cloud.tap().inject(|call| {
        let is_look_up = call.operation == "DescribeInstances" || call.api == "arm";
        is_look_up.then_some(Fault::Refuse(Refusal::Denied))
    });
    let controller = world.start(&BRISK);
    controller.logged(&format!("Node {}:", gone.node_name)).await;
    survives_some_passes().await;

    world.cloud.tap().heal();
    until("it is deleted", async || world.node(&gone).await.is_none()).await;
    assert!(world.node(&stranger).await.is_some(), "a Node of another region was deleted");
}

async fn instances_are_tagged_while_they_are_nodes(world: World<impl MockCloud>) {
    let flags = ["--controllers=*,tagging", "--tags=b=2,a=1", "--resources=instance"];
    let controller = world.start(&flags);
    let machine = world.cloud.launch();
    let before = world.cloud.instance_tags(&machine);
    world.register(&machine).await;

    let label = format!("k8s.io/cloud-provider-{}", world.cloud.provider());
    until("the Node is labelled", async || {
        world.node(&machine).await.unwrap()["metadata"]["labels"][&label]
            == "9dc867b7f2bf1e40160f90e46628512e"
    })
    .await;
    let tags = world.cloud.instance_tags(&machine);
    assert_eq!((&*tags["a"], &*tags["b"], tags.len()), ("1", "2", before.len() + 2));

    drop(controller);
    let _controller = world.start_without_writes(world.command().args(flags)).await;
    world.cluster.delete(&node_path(&machine)).await;
    until("the tags are off", async || world.cloud.instance_tags(&machine) == before).await;
}
