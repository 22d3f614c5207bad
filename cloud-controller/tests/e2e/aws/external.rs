//! The Services of aws-load-balancer-controller: who serves them, the hand-over, and their Pods.

use std::process::Command;

use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::{MockCloud, Probe};
use cloud_mocks::process::{Process, eventually, until};
use cloud_mocks::rbac;
use cloud_mocks::world::{Exposed, World};
use serde_json::{Value, json};

use super::{TYPE, world};
use crate::traffic::{HEALTHY, READY, SLICES, condition, says};

const CLASS: &str = "service.k8s.aws/nlb";
const FINALIZER: &str = "service.k8s.aws/resources";
const BINDINGS: &str = "/apis/elbv2.k8s.aws/v1beta1/namespaces/default/targetgroupbindings";
const PODS: &str = "/api/v1/namespaces/default/pods";

fn serving(world: &World<MockAws>) -> Command {
    let config = world.cloud.cloud_config();
    world.command_with_config(&format!("{config}\n[Global]\nServeExternalLoadBalancers = true"))
}

async fn finalizers(world: &World<MockAws>, service: &Exposed) -> Value {
    world.cluster.get(&service.path()).await.unwrap()["metadata"]["finalizers"].take()
}

#[tokio::test(flavor = "multi_thread")]
async fn while_they_are_not_served_each_gets_one_event_that_names_its_controller() {
    let world = world().await;
    let _controller = world.start(&[]);
    let classed = world.create("classed", json!({"spec": {"loadBalancerClass": CLASS}})).await;
    let typed = world.create("typed", json!({"metadata": {"annotations": {TYPE: "nlb-ip"}}})).await;

    for service in [&classed, &typed] {
        let message = world.event(&service.name, "WaitingForController").await;
        assert!(
            message.contains("aws-load-balancer-controller") && message.contains("ServeExternal")
        );
        world.edit(service, json!({"metadata": {"labels": {"edited": "yes"}}})).await;
    }

    world.quiet().await;
    let events =
        world.cluster.list("/api/v1/events?fieldSelector=reason=WaitingForController").await;
    let sent: Vec<_> = events.iter().map(|it| (it["type"].clone(), it["count"].clone())).collect();
    assert_eq!(sent, [(json!("Normal"), json!(1)), (json!("Normal"), json!(1))]);
    assert_eq!(
        (finalizers(&world, &classed).await, world.cloud.tap().writes()),
        (Value::Null, vec![])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_waits_while_it_has_bindings_and_is_then_served_under_that_finalizer() {
    let world = world().await;
    rbac::allow_external_services(&world.cluster).await;
    let version = json!({"name": "v1beta1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let definition = json!({
        "metadata": {"name": "targetgroupbindings.elbv2.k8s.aws"},
        "spec": {
            "group": "elbv2.k8s.aws", "scope": "Namespaced", "versions": [version],
            "names": {"plural": "targetgroupbindings", "kind": "TargetGroupBinding"},
        },
    });
    world
        .cluster
        .create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", &definition)
        .await;
    until("the CRD is served", async || world.cluster.get(BINDINGS).await.is_some()).await;
    let binding = json!({
        "apiVersion": "elbv2.k8s.aws/v1beta1", "kind": "TargetGroupBinding",
        "metadata": {"name": "web-80", "labels": {"service.k8s.aws/stack-name": "web"}},
    });
    world.cluster.create(BINDINGS, &binding).await;
    world.register_initialised(&world.cloud.launch()).await;
    let web = world.create("web", json!({"spec": {"loadBalancerClass": CLASS}})).await;
    let mut controller = Process::spawn(&mut serving(&world));

    let message = says(&world, &web.path(), [READY, "False", "WaitingForHandOver"]).await;
    assert!(message.contains("targetgroupbindings"), "{message}");
    controller.logged("every Service has been synced once").await;
    let (status, plan, _) = world.tool("plan", serving(&world), &[]).await;
    assert!(
        status == 2 && plan.contains("create network load balancer k8s-default-web-"),
        "{plan}"
    );
    assert_eq!(world.cloud.tap().writes(), []);

    world.cluster.delete(&format!("{BINDINGS}/web-80")).await;
    says(&world, &web.path(), [READY, "True", "Ready"]).await;
    assert_eq!(finalizers(&world, &web).await, json!([FINALIZER]));

    // Changing the Service's type clears its `loadBalancerClass`.
    world.edit(&web, json!({"spec": {"type": "ClusterIP"}})).await;
    until("the finalizer is gone", async || finalizers(&world, &web).await.is_null()).await;
    assert_eq!(world.cloud.leftovers(), [""; 0]);
    assert!(controller.is_running());
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_right_to_list_bindings_it_waits_and_other_services_do_not() {
    let world = world().await;
    let _controller = Process::spawn(&mut serving(&world));
    let web = world.create("web", json!({"spec": {"loadBalancerClass": CLASS}})).await;

    let message = says(&world, &web.path(), [READY, "False", "WaitingForHandOver"]).await;

    assert!(message.contains("forbidden"), "{message}");
    world.expose("plain", json!({})).await;
    assert_eq!(world.cloud.balancer(&web.uid), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_port_service_of_that_controller_keeps_its_load_balancer() {
    let world = world().await;
    rbac::allow_external_services(&world.cluster).await;
    let metadata = json!({"annotations": {TYPE: "nlb-ip"}, "finalizers": [FINALIZER]});
    let web =
        world.create("web", json!({"metadata": metadata, "spec": {"type": "NodePort"}})).await;

    let _controller = world.start_without_writes(&mut serving(&world)).await;

    assert_eq!(finalizers(&world, &web).await, json!([FINALIZER]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gated_pod_is_registered_once_its_containers_are_ready_and_its_gate_opens_once_it_is_healthy()
 {
    const ADDRESS: &str = "10.0.16.5";
    let world = world().await;
    rbac::allow_external_services(&world.cluster).await;
    let (machine, cluster) = (world.cloud.launch(), &world.cluster);
    world.register_initialised(&machine).await;
    world.cloud.set_probe(ADDRESS, 8080, Probe::Refused);
    let _controller = Process::spawn(&mut serving(&world));
    let spec = json!({"selector": {"app": "web"}, "ports": [{"name": "http", "port": 80, "targetPort": "http"}]});
    let web = world
        .expose("web", json!({"metadata": {"annotations": {TYPE: "nlb-ip"}}, "spec": spec}))
        .await;
    let gate = eventually("the Service names its gate", async || {
        let service = cluster.get(&web.path()).await?;
        Some(
            service["metadata"]["annotations"]["cloud-controller/readiness-gates"]
                .as_str()?
                .to_owned(),
        )
    })
    .await;
    cluster
        .create(
            "/api/v1/namespaces/default/serviceaccounts",
            &json!({"metadata": {"name": "default"}}),
        )
        .await;
    let pod = json!({
        "metadata": {"name": "web-1", "labels": {"app": "web"}},
        "spec": {"containers": [{"name": "web", "image": "web"}], "readinessGates": [{"conditionType": gate}]},
    });
    cluster.create(PODS, &pod).await;
    let slice = |conditions: Value| {
        let target = json!({"kind": "Pod", "name": "web-1"});
        json!({
            "metadata": {"name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4", "ports": [{"name": "http", "port": 8080}],
            "endpoints": [{"addresses": [ADDRESS], "nodeName": machine.node_name, "targetRef": target, "conditions": conditions}],
        })
    };
    cluster.create(SLICES, &slice(json!({"ready": false, "serving": false}))).await;
    says(&world, &web.path(), [HEALTHY, "False", "NoEndpoints"]).await;
    assert_eq!(world.cloud.tap().count("RegisterTargets"), 0);

    let path = format!("{PODS}/web-1");
    let status = json!({"podIP": ADDRESS, "podIPs": [{"ip": ADDRESS}], "conditions": [{"type": "ContainersReady", "status": "True"}]});
    cluster.patch(&format!("{path}/status"), &json!({"status": status})).await;
    assert!(
        says(&world, &path, [&gate, "False", "NotHealthy"]).await.contains("FailedHealthChecks")
    );
    assert!(
        says(&world, &web.path(), [HEALTHY, "False", "NoHealthyTarget"]).await.contains("web-1")
    );
    let (status, text, _) =
        world.tool("doctor", serving(&world), &["service", "default/web"]).await;
    assert!(status == 1 && text.contains("problem   target port"), "{text}");

    world.cloud.set_probe(ADDRESS, 8080, Probe::Passes);
    says(&world, &path, [&gate, "True", "Healthy"]).await;
    says(&world, &web.path(), [HEALTHY, "True", "Healthy"]).await;

    cluster
        .patch(&format!("{SLICES}/web-1"), &slice(json!({"ready": false, "terminating": true})))
        .await;
    until("it drains", async || !world.cloud.draining().is_empty()).await;
    assert_eq!(condition(&world, &path, &gate).await.unwrap()["status"], "True");

    // This Pod is still pulling its image when the target group is deleted.
    let mut late = pod;
    late["metadata"]["name"] = "web-2".into();
    cluster.create(PODS, &late).await;
    world.edit(&web, json!({"metadata": {"annotations": {TYPE: "external"}}})).await;
    says(&world, &format!("{PODS}/web-2"), [&gate, "True", "NoHealthCheck"]).await;
}
