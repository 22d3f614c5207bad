//! Azure: whether four load balancers take 300 Services as fast as one takes 75.

use cloud_mocks::azure::{Kind, MockAzure};
use cloud_mocks::cloud::{CLUSTER, MockCloud};
use serde_json::{Value, json};

use crate::arena::Contender::Ours;
use crate::arena::{Arena, many, realistic};
use crate::figures::{Figures, Stopwatch};
use crate::results::Row;

const SERVICES_EACH: usize = 75;
const NODES: usize = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Case {
    Internal,
    Public,
    /// As if the subscription had no rate limits.
    PublicUnthrottled,
}

/// Creates 75 Services for each load balancer at once, and waits for all their addresses.
async fn fill(balancers: usize, case: Case) -> Figures {
    let arena = Arena::<MockAzure>::new(Ours).await;
    let world = &arena.world;
    let entry = |n: usize| {
        let name = if n == 0 { CLUSTER.into() } else { format!("lb-{n}") };
        json!({"name": name, "primaryVMSet": format!("set{n}")})
    };
    let config = world.cloud.config_with(json!({
        "loadBalancerBackendPoolConfigurationType": "nodeIP",
        "multipleStandardLoadBalancerConfigurations": (0..balancers).map(entry).collect::<Value>(),
    }));
    for n in 0..NODES {
        let machine = world.cloud.launch_in(Kind::Uniform, &format!("set{}", n % balancers));
        world.register_as(&machine, realistic(&machine, true)).await;
    }
    let process = arena.start_with(&config, &[]);
    arena.synced(&process, 0).await;
    world.quiet().await;
    arena.slow_down();
    world.cloud.state().rate_limited = case != Case::PublicUnthrottled;
    let (key, value) = world.cloud.internal_annotation();
    let internal = json!({"metadata": {"annotations": {key: value}}});
    let overlay = if case == Case::Internal { internal } else { json!({}) };

    let stopwatch = Stopwatch::start(world.cloud.tap(), Some(&process));
    let create = async |n| world.create(&format!("web-{n}"), overlay.clone()).await;
    let services = many(0..SERVICES_EACH * balancers, create).await;
    // A request for each Service would load the API server that the controller is writing to.
    crate::arena::patiently(async || {
        let listed =
            world.cluster.list("/api/v1/services?fieldSelector=spec.type=LoadBalancer").await;
        listed.iter().all(|service| service["status"]["loadBalancer"]["ingress"].is_array())
    })
    .await;
    let figures = stopwatch.stop(&process);

    for service in &services {
        let balancer = world.cloud.balancer(&service.uid).unwrap();
        assert!(!balancer.listeners[&80].reachable.is_empty(), "{} reaches no Node", service.name);
    }
    figures
}

pub async fn compare() {
    for (case, table) in [
        (Case::Internal, "Azure: internal Services"),
        (Case::Public, "Azure: public Services"),
        (Case::PublicUnthrottled, "Azure: public Services without ARM's rate limits"),
    ] {
        fill(4, case).await.record(Row { table, name: "300 on 4 load balancers" });
        fill(1, case).await.record(Row { table, name: "75 on 1" });
    }
}
