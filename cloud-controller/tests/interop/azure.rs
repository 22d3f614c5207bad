//! The hand-over between Go's Azure provider and us, on the fake Azure.

use std::process::Command;
use std::sync::Arc;

use cloud_mocks::azure::{Kind, MockAzure};
use cloud_mocks::cloud::{Balancer, CLUSTER, MockCloud};
use cloud_mocks::cluster::User;
use cloud_mocks::process::{Process, until};
use cloud_mocks::programs;
use cloud_mocks::world::{Exposed, World};
use parking_lot::Mutex;
use serde_json::{Value, json};

fn annotated(name: &str, value: &str, spec: Value) -> Value {
    let key = format!("service.beta.kubernetes.io/{name}");
    json!({ "metadata": { "annotations": { key: value } }, "spec": spec })
}

fn varied() -> [(&'static str, Value); 6] {
    let ports = json!([{ "name": "a", "port": 80 }, { "name": "b", "port": 443 }]);
    [
        ("plain", json!({ "spec": { "ports": ports } })),
        ("sticky", json!({ "spec": { "sessionAffinity": "ClientIP" } })),
        (
            "local",
            annotated("azure-dns-label-name", "local", json!({ "externalTrafficPolicy": "Local" })),
        ),
        ("dns", json!({ "spec": { "ports": [{ "port": 53, "protocol": "UDP" }] } })),
        ("admin", json!({ "spec": { "loadBalancerSourceRanges": ["203.0.113.0/24"] } })),
        ("inner", annotated("azure-load-balancer-internal", "true", json!({}))),
    ]
}

fn start_go(world: &World<MockAzure>) -> Process {
    let config = world.cloud.config_with_environment_file(json!({ "vmType": "vmss" }));
    Process::spawn(
        Command::new(programs::go_controller())
            .env_clear()
            .envs(world.cloud.env())
            .args(["--cloud-provider=azure", "--controllers=service", "--leader-elect=false"])
            .args(["--secure-port=0", "--configure-cloud-routes=false", "--v=2"])
            .arg(format!("--cluster-name={CLUSTER}"))
            .arg(format!("--cloud-config={}", world.cluster.write("go.json", &config).display()))
            .arg(format!("--kubeconfig={}", world.cluster.kubeconfig(User::Admin).display())),
    )
}

fn balancers(cloud: &MockAzure, services: &[Exposed]) -> Vec<Option<Balancer>> {
    services.iter().map(|service| cloud.balancer(&service.uid)).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs a peer: make interop"]
async fn we_take_over_from_go_without_an_outage_and_go_takes_it_back() {
    let world = Arc::new(World::new(crate::BINARY, MockAzure::start().await).await);
    for kind in [Kind::Plain, Kind::Uniform] {
        world.register_initialised(&world.cloud.launch_as(kind)).await;
    }
    let go = start_go(&world);
    let mut services = Vec::new();
    for (name, overlay) in varied() {
        services.push(world.expose(name, overlay).await);
    }
    world.quiet().await;
    drop(go);
    let built = balancers(&world.cloud, &services);
    assert!(
        built.iter().flatten().flat_map(|b| b.listeners.values()).all(|l| l.reachable.len() == 2)
    );

    let steps = Arc::new(Mutex::new(Vec::new()));
    let (seen, watched, all) = (steps.clone(), Arc::downgrade(&world), services.clone());
    world.cloud.tap().observe(move |call| {
        if let Some(world) = watched.upgrade().filter(|_| call.write) {
            seen.lock().push(balancers(&world.cloud, &all));
        }
    });
    let mut ours = world.start(&[]);
    ours.logged("every Service has been synced once").await;
    world.quiet().await;
    assert!(!steps.lock().is_empty(), "this Go release uses older security rule names");
    assert!(steps.lock().iter().all(|step| *step == built), "{:#?}", steps.lock());

    // Go's rule for the whole internet must not outlive the restriction.
    world
        .edit(&services[0], json!({ "spec": { "loadBalancerSourceRanges": ["198.51.100.0/24"] } }))
        .await;
    world
        .balancer(&services[0], "it is restricted", |b| {
            b.listeners[&80].sources.iter().eq(["198.51.100.0/24"])
        })
        .await;
    world.delete(&services.remove(1)).await;
    services.push(world.expose("ours", json!({})).await);
    world.quiet().await;
    ours.terminate().await;

    let handed_back = balancers(&world.cloud, &services);
    let go = start_go(&world);
    let ensured = || go.log().matches("reason=\"EnsuredLoadBalancer\"").count();
    until("Go has been through every Service", async || ensured() >= services.len()).await;
    assert_eq!(balancers(&world.cloud, &services), handed_back);
    drop(go);

    let _ours = world.start(&[]);
    for service in &services {
        world.delete(service).await;
    }
    assert_eq!(world.cloud.leftovers(), [""; 0]);
}
