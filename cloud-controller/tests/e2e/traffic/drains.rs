//! Draining Nodes that are marked for removal.

use std::collections::BTreeSet;
use std::time::Duration;

use cloud_mocks::cloud::{MockCloud, Probe};
use cloud_mocks::process::until;
use cloud_mocks::world::{World, node_path};
use serde_json::{Value, json};

use super::{DRAINED, HEALTH_PORT, HEALTHY, NLB, Scene, annotated, condition, local, says};

const KARPENTER: &str = "karpenter.sh/disrupted";

impl<C: MockCloud> Scene<C> {
    async fn patch_node(&self, index: usize, patch: Value) {
        self.world.cluster.patch(&node_path(&self.nodes[index]), &patch).await;
    }

    async fn taint(&self, index: usize, key: &str) {
        let taints = json!([{"key": key, "effect": "NoSchedule"}]);
        self.patch_node(index, json!({"spec": {"taints": taints}})).await;
    }

    async fn unmark(&self, index: usize) {
        self.patch_node(index, json!({"spec": {"taints": [], "unschedulable": false}})).await;
        let path = node_path(&self.nodes[index]);
        until("the condition is gone", async || {
            condition(&self.world, &path, DRAINED).await.is_none()
        })
        .await;
    }

    async fn node_says(&self, index: usize, status: &str, reason: &str) -> String {
        says(&self.world, &node_path(&self.nodes[index]), [DRAINED, status, reason]).await
    }

    /// The indexes of the Nodes that get new connections.
    fn members(&self) -> Vec<usize> {
        let balancer = self.world.cloud.balancer(&self.web.uid).unwrap();
        let names: &BTreeSet<_> = &balancer.listeners[&80].members;
        (0..self.nodes.len()).filter(|&it| names.contains(&self.nodes[it].node_name)).collect()
    }

    async fn has_members(&self, indexes: &[usize]) {
        until(&format!("the members are {indexes:?}"), async || self.members() == indexes).await;
    }
}

on_both_clouds!(
    each_mark_takes_a_node_out_and_its_removal_brings_it_back,
    the_last_node_stays_unless_it_is_excluded,
    the_node_with_the_last_pod_stays_until_its_successor_is_healthy,
    a_paused_service_blocks_a_drain_by_name,
);

async fn each_mark_takes_a_node_out_and_its_removal_brings_it_back(world: World<impl MockCloud>) {
    let scene = Scene::new(world, &["--drain-cordoned-nodes"], json!({})).await;
    scene.serves().await;
    let handler = |event| format!("aws-node-termination-handler/{event}");
    let taints = ["spot-itn", "scheduled-maintenance", "asg-lifecycle-termination"].map(handler);
    let autoscalers = [KARPENTER, "karpenter.sh/disruption", "ToBeDeletedByClusterAutoscaler"];
    let taints = taints.iter().map(String::as_str).chain(autoscalers);

    for taint in taints.map(Some).chain([None]) {
        match taint {
            Some(key) => scene.taint(0, key).await,
            None => scene.patch_node(0, json!({"spec": {"unschedulable": true}})).await,
        }
        scene.node_says(0, "True", "Drained").await;
        assert_eq!(scene.members(), [1, 2], "{taint:?}");

        scene.unmark(0).await;
        scene.has_members(&[0, 1, 2]).await;
    }
}

#[tokio::test]
async fn a_cordon_or_a_rebalance_recommendation_is_no_mark_by_default() {
    let scene = Scene::new(crate::on_aws().await, &[], json!({})).await;
    scene.serves().await;

    scene.patch_node(0, json!({"spec": {"unschedulable": true}})).await;
    scene.taint(0, "aws-node-termination-handler/rebalance-recommendation").await;
    scene.taint(1, KARPENTER).await;

    scene.node_says(1, "True", "Drained").await;
    assert_eq!(scene.members(), [0, 2]);
}

async fn the_last_node_stays_unless_it_is_excluded(world: World<impl MockCloud>) {
    let scene = Scene::new(world, &[], json!({})).await;
    scene.serves().await;
    for index in [2, 1] {
        scene.taint(index, KARPENTER).await;
        scene.node_says(index, "True", "Drained").await;
    }

    scene.taint(0, KARPENTER).await;

    let message = scene.node_says(0, "False", "LastServingNode").await;
    assert!(message.contains("Service default/web. Add a replica"), "{message}");
    scene.world.quiet().await;
    assert_eq!(scene.members(), [0]);

    let label = json!({"node.kubernetes.io/exclude-from-external-load-balancers": ""});
    scene.patch_node(0, json!({"metadata": {"labels": label}})).await;

    // Another marked Node is now the last one that can serve.
    scene.node_says(2, "False", "LastServingNode").await;
    scene.node_says(0, "True", "Drained").await;
    scene.has_members(&[2]).await;
}

async fn the_node_with_the_last_pod_stays_until_its_successor_is_healthy(
    world: World<impl MockCloud>,
) {
    let mut scene = Scene::new(world, &[], local(json!({}))).await;
    scene.set_pods(&[0]).await;
    until("one Pod is left", async || {
        scene.says(HEALTHY, "True", "Healthy").await.starts_with("1 of 1")
    })
    .await;

    scene.taint(0, KARPENTER).await;
    scene.node_says(0, "False", "LastServingNode").await;
    scene.set_endpoints(&[0, 2]).await;
    scene.says(HEALTHY, "False", "UnhealthyTargets").await;

    scene.controller.terminate().await;
    let (status, plan, _) = scene.world.tool("plan", scene.world.command(), &[]).await;
    assert!(status != 1 && !plan.contains("Service default/web"), "{plan}");
    scene.controller = scene.world.start_without_writes(&mut scene.world.command()).await;
    scene.node_says(0, "False", "LastServingNode").await;
    assert_eq!(scene.members(), [0, 1, 2]);

    scene.world.cloud.set_probe(&scene.nodes[2].ip, HEALTH_PORT, Probe::Passes);

    scene.node_says(0, "True", "Drained").await;
    assert_eq!(scene.members(), [1, 2]);
    scene.controller.terminate().await;
    scene.controller = scene.world.start_without_writes(&mut scene.world.command()).await;
    let drained = condition(&scene.world, &node_path(&scene.nodes[0]), DRAINED).await;
    assert_eq!(drained.unwrap()["status"], "True");
}

async fn a_paused_service_blocks_a_drain_by_name(world: World<impl MockCloud>) {
    let scene = Scene::new(world, &[], json!({})).await;
    scene.serves().await;
    scene.world.edit(&scene.web, annotated(&[("cloud-controller/paused", "true")])).await;
    scene.says(super::READY, "False", "Paused").await;

    scene.taint(0, KARPENTER).await;

    assert!(scene.node_says(0, "False", "Blocked").await.contains("default/web"));
    scene.world.edit(&scene.web, annotated(&[("cloud-controller/paused", "false")])).await;
    scene.node_says(0, "True", "Drained").await;
}

#[tokio::test]
async fn a_node_is_not_drained_while_an_nlb_lists_it_as_draining() {
    let world = crate::on_aws().await;
    world.cloud.set_slow_states(Duration::from_secs(2));
    let scene = Scene::new(world, &[], annotated(&[NLB])).await;
    scene.serves().await;

    scene.taint(0, KARPENTER).await;

    scene.has_members(&[1, 2]).await;
    assert!(scene.node_says(0, "False", "Draining").await.contains("default/web"));
    scene.node_says(0, "True", "Drained").await;
    assert_eq!(scene.world.cloud.draining(), [""; 0]);
}

#[tokio::test]
async fn on_aws_a_node_that_one_service_needs_leaves_the_load_balancers_of_the_others() {
    let scene = Scene::new(crate::on_aws().await, &[], local(json!({}))).await;
    let other = scene.world.expose("other", json!({})).await;
    scene.set_pods(&[0]).await;
    until("one Pod is left", async || {
        scene.says(HEALTHY, "True", "Healthy").await.starts_with("1 of 1")
    })
    .await;

    scene.taint(0, KARPENTER).await;

    scene.world.balancer(&other, "it has left", |it| it.listeners[&80].members.len() == 2).await;
    let message = scene.node_says(0, "False", "LastServingNode").await;
    assert!(message.contains("default/web") && !message.contains("default/other"), "{message}");
    assert_eq!(scene.members(), [0, 1, 2]);
}

#[tokio::test]
async fn without_endpointslices_only_the_mark_that_go_obeys_takes_a_node_from_a_local_service() {
    let scene = Scene::new(crate::on_aws().await, &[], local(json!({}))).await;
    let Scene { world, controller, nodes, web } = scene;
    drop(controller);
    let binding = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/test:slices";
    world.cluster.delete(binding).await;
    let scene = Scene { controller: world.start(&[]), world, nodes, web };
    scene.serves().await;
    assert_eq!(scene.says(HEALTHY, "True", "Healthy").await, "2 of 3 targets are healthy");

    scene.taint(0, KARPENTER).await;
    scene.taint(2, "ToBeDeletedByClusterAutoscaler").await;

    assert!(scene.node_says(0, "False", "LastServingNode").await.contains("endpointslices"));
    scene.node_says(2, "True", "Drained").await;
    assert_eq!(scene.members(), [0, 1]);
}

#[tokio::test]
async fn in_a_pool_of_addresses_a_marked_node_stays_listed_with_the_admin_state_down() {
    let world = crate::on_azure().await;
    let config =
        world.cloud.config_with(json!({"loadBalancerBackendPoolConfigurationType": "nodeIP"}));
    let scene = Scene::with_config(world, &config, &[], json!({})).await;
    scene.serves().await;
    let states = || {
        let pool =
            &scene.world.cloud.get("loadBalancers/prod")["properties"]["backendAddressPools"][0];
        let entries = pool["properties"]["loadBalancerBackendAddresses"].as_array().unwrap().iter();
        entries.map(|entry| entry["properties"]["adminState"] == "Down").collect::<Vec<_>>()
    };

    scene.taint(0, KARPENTER).await;
    scene.node_says(0, "True", "Drained").await;
    assert_eq!(states(), [true, false, false]);

    scene.unmark(0).await;
    scene.has_members(&[0, 1, 2]).await;

    // A UDP rule has no probe, and `adminState` has no effect on it.
    let udp = json!({"spec": {"ports": [{"port": 53, "protocol": "UDP"}]}});
    scene.world.expose("dns", udp).await;
    scene.taint(0, KARPENTER).await;
    scene.node_says(0, "True", "Drained").await;
    assert_eq!(states(), [false, false]);
}

#[tokio::test]
async fn a_node_stays_in_a_pool_that_is_its_way_to_the_internet_and_says_so() {
    let scene = Scene::new(crate::on_azure().await, &[], json!({})).await;
    scene.serves().await;
    scene.world.cloud.edit("loadBalancers/prod", |balancer| {
        let all = &mut balancer["properties"];
        all["loadBalancingRules"][0]["properties"]["disableOutboundSnat"] = true.into();
        let rule = json!({
            "backendAddressPool": {"id": all["backendAddressPools"][0]["id"]}, "protocol": "All",
            "frontendIPConfigurations": [{"id": all["frontendIPConfigurations"][0]["id"]}],
        });
        all["outboundRules"] = json!([{"name": "egress", "properties": rule}]);
    });

    scene.taint(0, KARPENTER).await;

    let message = scene.node_says(0, "False", "Blocked").await;
    assert!(message.contains("exclude-from-external-load-balancers"), "{message}");
    assert_eq!(scene.members(), [0, 1, 2]);
}
