//! `orphans`, after Services were removed by force while no controller ran.

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::csi::{Driver, claim};
use cloud_mocks::storage::MockStorage;
use cloud_mocks::world::{World, node_path};
use serde_json::{Value, json};

use super::{items, run, text};
use crate::pod_network::{ROUTES, network, set_pod_range};

const OURS: (&str, &str) = ("kubernetes.io/cluster/prod", "owned");

on_both_clouds!(the_kubeconfig_of_another_cluster_is_refused);

/// Leaks a route, a disk and a Service for each of `overlays`, beside one of each that is in use.
/// Returns the kinds of the orphans, in order.
async fn kinds_after_leaks(world: &World<impl MockStorage>, overlays: &[Value]) -> Vec<String> {
    let mut controller = world.start(&ROUTES);
    let machines = [world.add_node().await, world.add_node().await];
    for (machine, range) in machines.iter().zip(["10.244.1.0/24", "10.244.2.0/24"]) {
        set_pod_range(world, machine, range).await;
        network(world, machine, "RouteCreated").await;
    }
    let (mut live, mut dead) = (Vec::new(), Vec::new());
    for (n, overlay) in overlays.iter().enumerate() {
        live.push(world.expose(&format!("live-{n}"), overlay.clone()).await);
        dead.push(world.expose(&format!("dead-{n}"), overlay.clone()).await);
    }
    world.quiet().await;
    controller.terminate().await;
    assert_eq!(run(world, "orphans", &[]).await, (0, json!({"orphans": []})));

    let driver = Driver::start(crate::BINARY, &world.cloud, None, |command| {
        command.arg("--k8s-tag-cluster-id=prod");
    })
    .await;
    let used = driver.create(claim("pvc-live", &machines[0])).await.volume_id;
    let mut request = claim("pvc-dead", &machines[0]);
    for (field, value) in [("namespace", "shop"), ("name", "orders")] {
        request.parameters.insert(format!("csi.storage.k8s.io/pvc/{field}"), value.into());
    }
    let leaked = driver.create(request).await.volume_id;
    let csi = json!({"driver": "any.example.com", "volumeHandle": used});
    let spec =
        json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "csi": csi});
    let volume = json!({"metadata": {"name": "pvc-live"}, "spec": spec});
    world.cluster.create("/api/v1/persistentvolumes", &volume).await;
    for service in &dead {
        world.edit(service, json!({"metadata": {"finalizers": null}})).await;
        world.cluster.delete(&service.path()).await;
    }
    world.cluster.delete(&node_path(&machines[1])).await;

    let (status, report) = run(world, "orphans", &[]).await;

    let (all, name) = (report.to_string(), |uid| cloud_api::Uid::new(uid).cloud_name());
    assert_eq!(status, 0);
    for leak in dead.iter().map(|s| name(&s.uid)).chain([leaked]) {
        assert!(all.contains(&leak), "{leak} is missing from {report:#}");
    }
    for spared in live.iter().map(|s| name(&s.uid)).chain([used, "alike".into(), "live-".into()]) {
        assert!(!all.contains(&spared), "{spared} is among {report:#}");
    }
    let disk = items(&report["orphans"]).last().unwrap();
    let details = &disk["details"];
    assert_eq!((text(&details["size"]), text(&details["claim"])), ("1 GiB", "shop/orders"));
    assert!(text(&details["age"]).ends_with('d') && disk["caution"].is_string(), "{disk:#}");
    let mut kinds =
        Vec::from_iter(items(&report["orphans"]).iter().map(|o| text(&o["kind"]).to_owned()));
    assert_eq!(kinds.iter().filter(|kind| *kind == "route").count(), 1);
    kinds.dedup();
    kinds
}

#[tokio::test]
async fn on_aws_leaks_are_found_in_a_working_order_and_look_alikes_are_spared() {
    let world = crate::on_aws().await;
    let service = ("kubernetes.io/service-name", "default/alike");
    let look_alikes: [&[_]; 4] = [
        &[service],
        &[service, ("kubernetes.io/cluster/staging", "owned")],
        &[service, (OURS.0, "shared")],
        &[service, OURS, ("elbv2.k8s.aws/cluster", "prod")],
    ];
    world.cloud.add_group("sg-alike", &[OURS]);
    for (n, tags) in look_alikes.into_iter().enumerate() {
        let mut call = format!(
            "Version=2012-06-01&Action=CreateLoadBalancer&LoadBalancerName=a{n:031}&Subnets.member.1=subnet-0001\
             &SecurityGroups.member.1=sg-alike&Listeners.member.1.InstanceProtocol=TCP\
             &Listeners.member.1.Protocol=TCP&Listeners.member.1.LoadBalancerPort=80&Listeners.member.1.InstancePort=80"
        );
        for (n, (key, value)) in (1..).zip(tags) {
            call += &format!("&Tags.member.{n}.Key={key}&Tags.member.{n}.Value={value}");
        }
        crate::by_hand(&world.cloud, call).await;
    }
    let network = json!({"service.beta.kubernetes.io/aws-load-balancer-type": "nlb"});

    let kinds =
        kinds_after_leaks(&world, &[json!({}), json!({"metadata": {"annotations": network}})])
            .await;

    let wanted = "classic load balancer, network load balancer, target group, security group rule, \
                  security group, route, volume";
    assert_eq!(kinds.join(", "), wanted);
}

#[tokio::test]
async fn on_azure_leaks_are_found_in_a_working_order_and_look_alikes_are_spared() {
    let world = crate::on_azure().await;
    for (name, tags) in [
        ("alike-untagged", json!({})),
        ("alike-users", json!({"k8s-azure-cluster-name": "prod"})),
        (
            "alike-theirs",
            json!({"k8s-azure-cluster-name": "staging", "k8s-azure-service": "default/x"}),
        ),
    ] {
        let properties = json!({"publicIPAllocationMethod": "Static"});
        let address = json!({"sku": {"name": "Standard"}, "tags": tags, "properties": properties});
        world.cloud.put(&format!("publicIPAddresses/{name}"), address);
    }

    let kinds = kinds_after_leaks(&world, &[json!({})]).await;

    let wanted = "rule, probe, frontend, part of a security rule, public IP, route, disk";
    assert_eq!(kinds.join(", "), wanted);
}

#[tokio::test]
async fn on_azure_a_private_link_service_is_found_in_any_resource_group_and_goes_before_its_frontend()
 {
    let world = crate::on_azure().await;
    let annotations = json!({
        "service.beta.kubernetes.io/azure-load-balancer-internal": "true",
        "service.beta.kubernetes.io/azure-pls-create": "true",
        "service.beta.kubernetes.io/azure-pls-resource-group": "links-rg",
    });

    let kinds =
        kinds_after_leaks(&world, &[json!({"metadata": {"annotations": annotations}})]).await;

    assert_eq!(kinds.join(", "), "rule, private link service, probe, frontend, route, disk");
}

async fn the_kubeconfig_of_another_cluster_is_refused(world: World<impl MockCloud>) {
    let stranger = world.cloud.launch();
    world.register_initialised(&stranger).await;
    world.cloud.terminate(&stranger);

    let (status, output, log) = world.tool("orphans", world.command(), &[]).await;

    assert_eq!((status, &*output), (1, ""));
    assert!(log.contains("for another cluster"), "{log}");
}
