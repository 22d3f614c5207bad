//! The service controller.

use std::collections::BTreeSet;

use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::process::{eventually, until};
use cloud_mocks::tap::{Fault, Refusal};
use cloud_mocks::world::{Exposed, World, node_path};
use serde_json::{Value, json};

const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";

on_both_clouds!(
    a_service_is_served_changed_adopted_after_a_restart_and_deleted,
    members_follow_the_nodes_that_may_be_backends,
    heartbeats_of_ready_nodes_cost_no_call,
    only_unclassed_load_balancers_are_ours_and_type_changes_are_followed,
    a_service_that_cannot_be_served_says_why_and_harms_nothing,
    a_refusal_of_the_cloud_reaches_the_events_and_is_retried,
    a_paused_service_is_not_written_until_it_is_resumed,
);

pub async fn reaches(world: &World<impl MockCloud>, service: &Exposed, machines: &[&Machine]) {
    let names: BTreeSet<_> = machines.iter().map(|machine| machine.node_name.clone()).collect();
    let what = format!("{} reaches {names:?}", service.name);
    let holds = |balancer: &cloud_mocks::cloud::Balancer| {
        let mut listeners = balancer.listeners.values();
        listeners.len() > 0 && listeners.all(|l| l.members == names && l.reachable == names)
    };
    world.balancer(service, &what, holds).await;
}

/// Waits until our condition has `reason`, and returns it.
pub async fn condition(world: &World<impl MockCloud>, service: &Exposed, reason: &str) -> Value {
    eventually(&format!("the condition of {} is {reason}", service.name), async || {
        let condition =
            world.cluster.get(&service.path()).await?["status"]["conditions"][0].clone();
        (condition["reason"] == reason).then_some(condition)
    })
    .await
}

async fn finalizers(world: &World<impl MockCloud>, service: &Exposed) -> Value {
    world.cluster.get(&service.path()).await.unwrap()["metadata"]["finalizers"].take()
}

async fn a_service_is_served_changed_adopted_after_a_restart_and_deleted(
    world: World<impl MockCloud>,
) {
    let mut controller = world.start(&[]);
    let machine = world.add_node().await;
    let (key, value) = world.cloud.internal_annotation();
    let web = world.expose("web", json!({})).await;
    let local = json!({
        "metadata": {"annotations": {key: value}},
        "spec": {"externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["10.0.0.0/8"]},
    });
    let intranet = world.expose("intranet", local).await;

    let address = world.address(&web).await;
    assert_eq!(world.cloud.balancer(&web.uid).unwrap().address, address);
    assert!(world.cloud.balancer(&intranet.uid).unwrap().internal);
    assert_eq!(finalizers(&world, &web).await, json!([FINALIZER]));
    assert_eq!(condition(&world, &web, "Ready").await["status"], "True");
    reaches(&world, &web, &[&machine]).await;
    world.event("web", "EnsuringLoadBalancer").await;
    world.event("web", "EnsuredLoadBalancer").await;

    let ports = json!([{"name": "https", "port": 443}]);
    world
        .edit(
            &web,
            json!({"spec": {"ports": ports, "loadBalancerSourceRanges": ["203.0.113.0/24"]}}),
        )
        .await;
    let changed = world.balancer(&web, "only 443 is open, to one range", |balancer| {
        balancer.listeners.keys().eq(&[443])
            && balancer.listeners[&443].sources.iter().eq(["203.0.113.0/24"])
    });
    assert_eq!(changed.await.address, address);
    world.quiet().await;

    assert!(controller.terminate().await.success());
    let before = world.cluster.get(&web.path()).await;
    let _controller = world.start_without_writes(&mut world.command()).await;
    assert_eq!(world.cluster.get(&web.path()).await, before, "the restart wrote the Service");

    world.delete(&web).await;
    world.delete(&intranet).await;
    assert_eq!(world.cloud.leftovers(), [""; 0]);
    world.event("web", "DeletedLoadBalancer").await;
}

async fn members_follow_the_nodes_that_may_be_backends(world: World<impl MockCloud>) {
    let _controller = world.start(&[]);
    let web = world.expose("web", json!({})).await;
    world.event("web", "UnAvailableLoadBalancer").await;
    let [unready, labelled, tainted] =
        [world.add_node().await, world.add_node().await, world.add_node().await];
    // Without this Node, the tainted one would be the last serving backend, and would be kept.
    let other = world.add_node().await;
    world.set_ready(&unready, "False").await;
    world.cluster.patch(&node_path(&unready), &json!({"spec": {"unschedulable": true}})).await;
    reaches(&world, &web, &[&unready, &labelled, &tainted, &other]).await;

    let exclude = |value| json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": value}}});
    let taints = json!([{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]);
    world.cluster.patch(&node_path(&labelled), &exclude(json!(""))).await;
    world.cluster.patch(&node_path(&tainted), &json!({"spec": {"taints": taints}})).await;
    reaches(&world, &web, &[&unready, &other]).await;

    world.cluster.patch(&node_path(&tainted), &json!({"spec": {"taints": []}})).await;
    reaches(&world, &web, &[&unready, &tainted, &other]).await;

    world.cluster.patch(&node_path(&labelled), &exclude(Value::Null)).await;
    world.cluster.delete(&node_path(&unready)).await;
    reaches(&world, &web, &[&labelled, &tainted, &other]).await;
    world.event("web", "UpdatedLoadBalancer").await;
}

async fn heartbeats_of_ready_nodes_cost_no_call(world: World<impl MockCloud>) {
    let first = world.start(&[]);
    let machine = world.add_node().await;
    reaches(&world, &world.expose("web", json!({})).await, &[&machine]).await;
    world.quiet().await;
    drop(first);
    let flags = ["--resync-period=0", "--node-monitor-period=100ms"];
    let _controller = world.start_without_writes(world.command().args(flags)).await;
    world.cloud.tap().forget();

    for second in 0..10 {
        let at = format!("2026-01-01T00:00:0{second}Z");
        let beat = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": at});
        let status = json!({"status": {"conditions": [beat]}});
        world.cluster.patch(&format!("{}/status", node_path(&machine)), &status).await;
    }
    world.quiet().await;

    assert_eq!(world.cloud.tap().calls(), []);
}

async fn only_unclassed_load_balancers_are_ours_and_type_changes_are_followed(
    world: World<impl MockCloud>,
) {
    let controller = world.start(&[]);
    world.add_node().await;
    let theirs = json!({"metadata": {"finalizers": [FINALIZER]}, "spec": {"loadBalancerClass": "example.com/other"}});
    let classed = world.create("classed", theirs).await;
    let web = world.create("web", json!({"spec": {"type": "NodePort"}})).await;
    world.cluster.delete(&classed.path()).await;

    world.edit(&web, json!({"spec": {"type": "LoadBalancer"}})).await;
    world.address(&web).await;
    world.edit(&web, json!({"spec": {"type": "NodePort"}})).await;
    until("the finalizer is off", async || finalizers(&world, &web).await.is_null()).await;
    assert_eq!(
        world.cluster.get(&web.path()).await.unwrap()["status"],
        json!({"loadBalancer": {}})
    );
    assert_eq!(world.cloud.leftovers(), [""; 0]);

    // A type change, a deletion and a change to a class, all while no controller runs.
    let [retyped, deleted, moved] = [
        world.expose("retyped", json!({})).await,
        world.expose("deleted", json!({})).await,
        world.expose("moved", json!({})).await,
    ];
    drop(controller);
    world.edit(&retyped, json!({"spec": {"type": "NodePort"}})).await;
    world.cluster.delete(&deleted.path()).await;
    world.edit(&moved, json!({"spec": {"type": "NodePort"}})).await;
    world
        .edit(
            &moved,
            json!({"spec": {"type": "LoadBalancer", "loadBalancerClass": "example.com/other"}}),
        )
        .await;
    let _controller = world.start(&[]);
    until("the three are released", async || {
        world.cluster.get(&deleted.path()).await.is_none()
            && finalizers(&world, &retyped).await.is_null()
            && finalizers(&world, &moved).await.is_null()
    })
    .await;
    assert_eq!(world.cloud.leftovers(), [""; 0]);

    // Someone takes the finalizer off and deletes the Service by force.
    let forced =
        world.expose("forced", json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    world.cloud.tap().set_latency(std::time::Duration::from_millis(100));
    world.cluster.delete(&forced.path()).await;
    world.edit(&forced, json!({"metadata": {"finalizers": null}})).await;
    until("its load balancer is gone", async || world.cloud.leftovers().is_empty()).await;

    assert_eq!(finalizers(&world, &classed).await, json!([FINALIZER]));
    assert_eq!(world.events("classed").await, []);
}

async fn a_service_that_cannot_be_served_says_why_and_harms_nothing(world: World<impl MockCloud>) {
    let _controller = world.start(&[]);
    let first = world.add_node().await;
    let web = world
        .expose("web", json!({"spec": {"loadBalancerSourceRanges": ["203.0.113.0/24"]}}))
        .await;
    let before = world.cloud.balancer(&web.uid).unwrap().listeners[&80].sources.clone();

    // The API server checks source ranges itself, so the mistake is in an annotation.
    let name = match world.cloud.provider() {
        "aws" => "service.beta.kubernetes.io/aws-load-balancer-connection-idle-timeout",
        _ => "service.beta.kubernetes.io/azure-load-balancer-tcp-idle-timeout",
    };
    let mistake = json!({"metadata": {"annotations": {name: "soon"}}, "spec": {"loadBalancerSourceRanges": null}});
    world.edit(&web, mistake).await;

    let message = world.event("web", "SyncLoadBalancerFailed").await;
    assert!(message.contains(name) && message.contains("\"soon\""), "{message}");
    assert_eq!(condition(&world, &web, "Invalid").await["message"], message);
    let misspelt = name.replace("idle", "idel");
    let other = world.expose("other", json!({"metadata": {"annotations": {misspelt: "10"}}})).await;
    assert!(
        world.event("other", "UnknownAnnotation").await.contains(&format!("did you mean {name}?"))
    );
    let second = world.add_node().await;
    reaches(&world, &web, &[&first, &second]).await;
    assert_eq!(world.cloud.balancer(&web.uid).unwrap().listeners[&80].sources, before);

    world.delete(&web).await;
    world.delete(&other).await;
    assert_eq!(world.cloud.leftovers(), [""; 0]);
}

async fn a_refusal_of_the_cloud_reaches_the_events_and_is_retried(world: World<impl MockCloud>) {
    let controller = world.start(&[]);
    world.add_node().await;
    world.cloud.tap().inject(|call| call.write.then_some(Fault::Refuse(Refusal::Denied)));

    let web = world.create("web", json!({})).await;

    let message = world.event("web", "SyncLoadBalancerFailed").await;
    let codes = ["UnauthorizedOperation", "AccessDenied", "AuthorizationFailed"];
    assert!(codes.iter().any(|code| message.contains(code)), "{message}");
    condition(&world, &web, "PermissionDenied").await;
    controller.logged("Service default/web: the same error, 2 times now").await;
    let in_full = |line: &&str| {
        line.contains("Service default/web") && codes.iter().any(|c| line.contains(c))
    };
    assert_eq!(controller.log().lines().filter(in_full).count(), 1);

    world.cloud.tap().heal();
    world.address(&web).await;
}

async fn a_paused_service_is_not_written_until_it_is_resumed(world: World<impl MockCloud>) {
    let _controller = world.start(&[]);
    world.add_node().await;
    let web = world.expose("web", json!({})).await;
    let pause =
        |value: Value| json!({"metadata": {"annotations": {"cloud-controller/paused": value}}});
    world.edit(&web, pause(json!("true"))).await;
    world.event("web", "LoadBalancerPaused").await;
    condition(&world, &web, "Paused").await;
    world.quiet().await;
    world.cloud.tap().forget();

    world.edit(&web, json!({"spec": {"ports": [{"port": 443}]}})).await;
    world.add_node().await;
    world.cluster.delete(&web.path()).await;
    world.quiet().await;
    assert_eq!(world.cloud.tap().writes(), []);

    world.edit(&web, pause(Value::Null)).await;
    until("web is gone", async || world.cluster.get(&web.path()).await.is_none()).await;
    assert_eq!(world.cloud.leftovers(), [""; 0]);
}
