//! Leader election.

use std::time::Duration;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::process::{Signal, eventually};
use cloud_mocks::world::World;
use serde_json::{Value, json};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases";
const LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/cloud-controller-manager";
pub const ELECT: [&str; 4] = [
    "--leader-elect",
    "--leader-elect-lease-duration=6s",
    "--leader-elect-renew-deadline=5s",
    "--leader-elect-retry-period=200ms",
];

async fn lease(world: &World<impl MockCloud>) -> Value {
    eventually("there is a Lease", async || world.cluster.get(LEASE).await).await["spec"].take()
}

#[tokio::test]
async fn a_standby_takes_over_at_once_when_the_leader_is_told_to_stop() {
    let world = crate::on_aws().await;
    let patient = [&ELECT[..], &["--leader-elect-lease-duration=1h"]].concat();
    let mut leader = world.start(&patient);
    leader.logged("leading").await;
    let first = lease(&world).await;
    assert_eq!(
        (&first["leaseDurationSeconds"], &first["leaseTransitions"]),
        (&json!(3600), &json!(0))
    );
    let mut standby = world.start(&patient);
    standby.logged("waiting for the Lease").await;
    world.add_node().await;
    assert!(!standby.log().contains("leading"));

    assert!(leader.terminate().await.success());

    world.expose("web", json!({})).await;
    let second = lease(&world).await;
    assert_ne!(second["holderIdentity"], first["holderIdentity"]);
    assert_eq!(second["leaseTransitions"], 1);
    standby.signal(Signal::INT);
    assert!(standby.exited().await.success());
    assert_eq!(lease(&world).await["holderIdentity"], "");
}

#[tokio::test]
async fn a_lease_expires_by_our_own_clock_and_a_leader_that_loses_it_exits() {
    let world = crate::on_aws().await;
    // A Lease holder whose clock is years behind, but who keeps renewing.
    let held = |n: u32| {
        let renewed = format!("2001-01-01T00:00:00.{n:06}Z");
        let spec =
            json!({"holderIdentity": "go_1", "leaseDurationSeconds": 3, "renewTime": renewed});
        json!({"metadata": {"name": "cloud-controller-manager"}, "spec": spec})
    };
    world.cluster.create(LEASES, &held(0)).await;
    let controller = world.start(&ELECT);
    controller.logged("waiting for the Lease").await;
    for n in 1..=20 {
        assert!(!controller.log().contains("leading"));
        world.cluster.patch(LEASE, &held(n)).await;
        tokio::time::sleep(Duration::from_millis(250)).await;
    }

    controller.logged("leading").await;

    world.cluster.patch(LEASE, &held(0)).await;
    assert!(controller.failure().await.contains("the Lease was lost"));
    assert_eq!(lease(&world).await["holderIdentity"], "go_1");
}

#[tokio::test]
async fn a_leader_that_cannot_renew_exits() {
    let mut world = crate::on_aws().await;
    let controller = world.start(&ELECT);
    controller.logged("leading").await;

    world.cluster.stop_api_server();

    assert!(controller.failure().await.contains("the Lease was lost"));
}
