//! What only Azure has.

mod several;

use std::time::Duration;

use cloud_mocks::azure::{Kind, MockAzure, SECRET};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::process::{Process, until};
use cloud_mocks::world::{World, has_taint, node_path};
use serde_json::json;

async fn world() -> World<MockAzure> {
    World::new(crate::BINARY, MockAzure::start().await).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_is_merged_and_session_affinity_changes_a_rule_in_place() {
    let world = world().await;
    let controller = world.start(&["--v=10", "--kube-api-qps=1000", "--kube-api-burst=1000"]);
    world.add_node().await;
    world.cloud.state().operation_time = Duration::from_secs(1);
    world.cloud.state().retry_after = 1;

    let mut services = Vec::new();
    for n in 0..30 {
        services.push(world.create(&format!("web-{n}"), json!({})).await);
    }
    for service in &services {
        world.address(service).await;
    }
    let tap = world.cloud.tap();
    assert!(tap.count("PUT loadBalancers") + tap.count("PUT networkSecurityGroups") <= 10);

    let rule = || world.cloud.rules(&services[0].uid).remove(0);
    let name = rule()["name"].clone();
    for (affinity, distribution) in [("ClientIP", "SourceIP"), ("None", "Default")] {
        world.edit(&services[0], json!({ "spec": { "sessionAffinity": affinity } })).await;
        until(distribution, async || rule()["properties"]["loadDistribution"] == distribution)
            .await;
        assert_eq!(rule()["name"], name);
    }
    let log = controller.log();
    assert!(!log.contains(SECRET) && !log.contains("fake-access-token"));
}

#[tokio::test(flavor = "multi_thread")]
async fn every_kind_of_machine_is_served_with_either_pool_type_endpoint_and_identity() {
    let world = world().await;
    let machines = [Kind::Plain, Kind::Uniform, Kind::Flexible].map(|k| world.cloud.launch_as(k));
    for machine in &machines {
        world.register(machine).await;
    }
    let by_address = json!({ "loadBalancerBackendPoolConfigurationType": "nodeIP", "useManagedIdentityExtension": true });
    for config in [world.cloud.cloud_config(), world.cloud.config_with_environment_file(by_address)]
    {
        let mut controller = Process::spawn(&mut world.command_with_config(&config));
        for machine in &machines {
            assert_eq!(world.initialised(machine).await["spec"]["providerID"], machine.provider_id);
        }
        let web = world.expose("web", json!({})).await;
        world.balancer(&web, "all are reached", |b| b.listeners[&80].reachable.len() == 3).await;
        world.delete(&web).await;
        assert_eq!(world.cloud.leftovers(), [""; 0]);
        controller.terminate().await;
    }
    assert_eq!(world.cloud.state().sign_ins, ["secret", "managed system"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_config_that_cannot_be_served_stops_the_start_before_any_call() {
    let world = world().await;
    for (keys, words) in [
        (json!({ "loadBalancerSku": "basic" }), "Basic sku is retired"),
        (
            json!({ "multipleStandardLoadBalancerConfigurations": [{ "name": "a" }] }),
            "entry 1: primaryVMSet is missing",
        ),
        (json!({ "cloud": "AzureStackCloud" }), "disableAzureStackCloud"),
        (json!({ "disableOutboundSNAT": "maybe" }), "line #: disableOutboundSNAT"),
    ] {
        let config = world.cloud.config_with(keys);
        let line = config.lines().position(|line| line.contains("SNAT")).unwrap_or(0) + 1;
        let log = Process::spawn(&mut world.command_with_config(&config)).failure().await;
        assert!(
            log.contains(&words.replace('#', &line.to_string())) && log.contains(".conf"),
            "{log}"
        );
    }
    let untrusting = Process::spawn(world.command().env_remove("SSL_CERT_FILE"));
    assert!(untrusting.failure().await.contains("certificate"));
    assert_eq!(world.cloud.tap().calls(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_machine_that_runs_again_loses_its_taints_before_its_node_is_ready() {
    const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
    const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
    let world = world().await;
    let machines = [Kind::Plain, Kind::Uniform, Kind::Flexible].map(|it| world.cloud.launch_as(it));
    let fenced = world.cloud.launch();
    for machine in machines.iter().chain([&fenced]) {
        world.register_initialised(machine).await;
        world.set_ready(machine, "Unknown").await;
    }
    let by_hand = json!({"spec": {"taints": [{"key": OUT_OF_SERVICE, "effect": "NoExecute"}]}});
    world.cluster.patch(&node_path(&fenced), &by_hand).await;
    let _controller = world.start(&["--node-monitor-period=200ms"]);
    let taints = async |machine| {
        let node = world.node(machine).await.unwrap();
        [SHUTDOWN, OUT_OF_SERVICE].map(|key| has_taint(&node, key))
    };

    for machine in &machines {
        world.cloud.set_stopped(machine, true);
        until("it is tainted", async || taints(machine).await == [true; 2]).await;
        world.cloud.set_stopped(machine, false);
        until("the taints are lifted", async || taints(machine).await == [false; 2]).await;
    }

    assert_eq!(taints(&fenced).await, [false, true], "an operator's taint was lifted");
}
