//! The two conditions of a Service that is, or may be, serving traffic.

use std::time::Duration;

use cloud_mocks::azure::Role;
use cloud_mocks::cloud::{MockCloud, Probe};
use cloud_mocks::world::World;
use serde_json::{Value, json};

use super::{HEALTH_PORT, HEALTHY, NLB, READY, Scene, annotated, local};

async fn names_the_unhealthy_node(world: World<impl MockCloud>, overlay: Value, reason: &str) {
    let scene = Scene::new(world, &["--resync-period=2s"], local(overlay)).await;
    scene.serves().await;
    assert_eq!(scene.says(HEALTHY, "True", "Healthy").await, "2 of 2 targets are healthy");

    let sick = &scene.nodes[1];
    scene.world.cloud.set_probe(&sick.ip, HEALTH_PORT, Probe::TimesOut);

    let message = scene.says(HEALTHY, "False", "UnhealthyTargets").await;
    let start = format!("1 of 2 targets are healthy. Not healthy: {} (HTTP :30099", sick.node_name);
    assert!(message.starts_with(&start) && message.contains(reason), "{message}");
    scene.world.cloud.set_probe(&sick.ip, HEALTH_PORT, Probe::Passes);
    scene.serves().await;
}

#[tokio::test]
async fn a_classic_load_balancer_counts_the_nodes_with_pods_and_gives_its_reason() {
    names_the_unhealthy_node(crate::on_aws().await, json!({}), "UnhealthyThreshold").await;
}

#[tokio::test]
async fn an_nlb_counts_the_nodes_with_pods_and_gives_its_reason() {
    let reason = "Target.FailedHealthChecks";
    names_the_unhealthy_node(crate::on_aws().await, annotated(&[NLB]), reason).await;
}

#[tokio::test]
async fn azure_counts_the_nodes_with_pods_and_gives_its_reason() {
    let world = crate::on_azure().await;
    world.cloud.state().role = Some(Role::controller());
    world.cloud.state().operation_time = Duration::from_millis(300);
    names_the_unhealthy_node(world, json!({}), "Down_Probe_TcpProbeTimeout").await;
}

async fn is_unknown_without(world: World<impl MockCloud>, action: &str) {
    let scene = Scene::new(world, &[], json!({})).await;

    let message = scene.says(HEALTHY, "Unknown", "PermissionDenied").await;

    assert!(message.contains(action), "{message}");
    scene.says(READY, "True", "Ready").await;
}

#[tokio::test]
async fn under_the_policy_for_go_a_classic_load_balancer_is_ready_and_its_health_unknown() {
    let world = crate::on_aws().await;
    world.cloud.enforce_published_policy();
    is_unknown_without(world, "DescribeInstanceHealth").await;
}

#[tokio::test]
async fn under_the_role_for_go_an_azure_load_balancer_is_ready_and_its_health_unknown() {
    let world = crate::on_azure().await;
    world.cloud.state().role = Some(Role::go());
    is_unknown_without(world, "loadBalancingRules/health/action").await;
}

on_both_clouds!(an_edit_is_not_ready_until_it_is_applied);
async fn an_edit_is_not_ready_until_it_is_applied(world: World<impl MockCloud>) {
    let scene = Scene::new(world, &[], json!({})).await;
    scene.serves().await;
    scene.world.cloud.tap().set_latency(Duration::from_secs(1));

    let ranges = json!({"spec": {"loadBalancerSourceRanges": ["203.0.113.0/24"]}});
    scene.world.edit(&scene.web, ranges).await;

    assert!(scene.says(READY, "False", "Pending").await.contains("not been applied"));
    scene.world.cloud.tap().set_latency(Duration::ZERO);
    scene.says(READY, "True", "Ready").await;
    let balancer = scene.world.cloud.balancer(&scene.web.uid).unwrap();
    assert_eq!(Vec::from_iter(&balancer.listeners[&80].sources), ["203.0.113.0/24"]);
}

#[tokio::test]
async fn a_public_load_balancer_that_is_asked_to_become_internal_is_not_ready() {
    let scene = Scene::new(crate::on_aws().await, &[], json!({})).await;
    scene.serves().await;

    scene.world.edit(&scene.web, annotated(&[scene.world.cloud.internal_annotation()])).await;

    let message = scene.says(READY, "False", "ImmutableSetting").await;
    assert!(message.contains("stays internet-facing; only a new Service"), "{message}");
}

#[tokio::test]
async fn a_port_that_is_taken_names_the_service_that_has_it() {
    let world = crate::on_azure().await;
    let ip =
        json!({"sku": {"name": "Standard"}, "properties": {"publicIPAllocationMethod": "Static"}});
    world.cloud.put("publicIPAddresses/shared", ip);
    let shared = annotated(&[("service.beta.kubernetes.io/azure-pip-name", "shared")]);
    let scene = Scene::new(world, &[], shared.clone()).await;
    scene.serves().await;

    let second = scene.world.create("second", shared).await;

    let message =
        super::says(&scene.world, &second.path(), [READY, "False", "CloudNotSetUp"]).await;
    assert_eq!(message, "port 80 of this address is taken by Service default/web");
}
