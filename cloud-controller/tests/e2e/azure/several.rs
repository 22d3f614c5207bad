//! Several Standard load balancers, with the labels and endpoints of a real API server.

use cloud_mocks::azure::{Kind, MockAzure};
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::process::{Process, until};
use cloud_mocks::rbac;
use cloud_mocks::world::{Exposed, World};
use serde_json::json;

use super::world;

const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

/// `blue` takes the Services of labelled Namespaces, and `green` the labelled Services.
async fn set_up(world: &World<MockAzure>) -> (String, [Machine; 3]) {
    let selector = json!({ "matchLabels": { "chosen": "yes" } });
    let config = world.cloud.config_with(json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": [
            { "name": "prod", "primaryVMSet": "a" },
            { "name": "blue", "primaryVMSet": "b", "serviceNamespaceSelector": selector },
            { "name": "green", "primaryVMSet": "c", "serviceLabelSelector": selector },
        ],
    }));
    let machines = ["a", "b", "c"].map(|set| world.cloud.launch_in(Kind::Uniform, set));
    for machine in &machines {
        world.register_initialised(machine).await;
    }
    (config, machines)
}

async fn allow_namespaces(world: &World<MockAzure>) {
    let account = json!({
        "kind": "ServiceAccount", "name": "cloud-controller-manager", "namespace": "kube-system",
    });
    let rule = json!({"apiGroups": [""], "resources": ["namespaces"], "verbs": ["list", "watch"]});
    rbac::grant(&world.cluster, "namespaces", &account, &[rule]).await;
}

async fn comes_to(world: &World<MockAzure>, service: &Exposed, balancer: &str) {
    until(&format!("it is on {balancer}"), async || {
        let is_there = |rule: &serde_json::Value| {
            rule["id"].as_str().unwrap().contains(&format!("/loadBalancers/{balancer}/"))
        };
        world.cloud.rules(&service.uid).iter().any(is_there)
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_follows_its_labels_and_those_of_its_namespace_and_keeps_its_address() {
    let world = world().await;
    let (config, _) = set_up(&world).await;
    let mut controller = Process::spawn(&mut world.command_with_config(&config));
    let web = world.create("web", json!({})).await;
    let refusal = world.event("web", "SyncLoadBalancerFailed").await;
    assert!(refusal.contains("list and watch namespaces"), "{refusal}");
    allow_namespaces(&world).await;
    let address = world.address(&web).await;
    comes_to(&world, &web, "prod").await;
    let label = |value: &str| json!({ "metadata": { "labels": { "chosen": value } } });

    world.edit(&web, label("yes")).await;
    comes_to(&world, &web, "green").await;
    world.edit(&web, label("no")).await;
    world.cluster.patch("/api/v1/namespaces/default", &label("yes")).await;
    comes_to(&world, &web, "blue").await;

    assert_eq!(world.cloud.balancer(&web.uid).unwrap().address, address);
    world.quiet().await;
    controller.terminate().await;
    world.start_without_writes(&mut world.command_with_config(&config)).await.terminate().await;
    let plan = async || world.tool("plan", world.command_with_config(&config), &[]).await.1;
    assert_eq!(plan().await, "No changes.\n");
    world.cluster.patch("/api/v1/namespaces/default", &label("no")).await;
    let plan = plan().await;
    assert!(plan.contains("create load balancer prod"), "{plan}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_pool_of_a_local_service_follows_its_endpoint_slices() {
    let world = world().await;
    let (config, machines) = set_up(&world).await;
    allow_namespaces(&world).await;
    let _controller = Process::spawn(&mut world.command_with_config(&config));
    let web = world.expose("web", json!({ "spec": { "externalTrafficPolicy": "Local" } })).await;
    let slice = json!({
        "metadata": { "name": "web", "labels": { "kubernetes.io/service-name": "web" } },
        "addressType": "IPv4", "endpoints": [],
    });
    world.cluster.create(SLICES, &slice).await;

    for machine in &machines[1..] {
        let pod = json!({ "addresses": ["10.244.0.5"], "nodeName": machine.node_name });
        world.cluster.patch(&format!("{SLICES}/web"), &json!({ "endpoints": [pod] })).await;

        until("the pool has only the Pod's Node", async || {
            let balancer = world.cloud.balancer(&web.uid).unwrap();
            balancer.listeners[&80].members == [machine.node_name.clone()].into()
        })
        .await;
    }
}
