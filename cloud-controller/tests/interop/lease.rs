//! One Lease, shared with a Go replica as in a rolling update.

use std::process::Command;
use std::time::Duration;

use cloud_mocks::aws::MockAws;
use cloud_mocks::cluster::User;
use cloud_mocks::process::Process;
use cloud_mocks::programs;
use cloud_mocks::world::World;

const TIMING: [&str; 4] = [
    "--leader-elect=true",
    "--leader-elect-lease-duration=6s",
    "--leader-elect-renew-deadline=5s",
    "--leader-elect-retry-period=500ms",
];
const GO_LEADS: &str = "successfully acquired lease";
const LONGER_THAN_THE_LEASE: Duration = Duration::from_secs(9);

#[tokio::test]
#[ignore = "needs a peer: make interop"]
async fn we_and_go_each_stand_by_while_the_other_leads_and_then_take_over() {
    let world = World::new(crate::BINARY, MockAws::start().await).await;
    // Without a cloud provider it calls nothing but the API server.
    let start_go = || {
        let mut go = Command::new(programs::go_controller());
        go.env_clear().args(TIMING).args(["--controllers=ttl", "--secure-port=0"]);
        go.arg("--leader-elect-resource-name=cloud-controller-manager");
        Process::spawn(go.arg("--kubeconfig").arg(world.cluster.kubeconfig(User::Admin)))
    };
    let go = start_go();
    go.logged(GO_LEADS).await;

    let mut ours = world.start(&TIMING);
    ours.logged("waiting for the Lease").await;
    tokio::time::sleep(LONGER_THAN_THE_LEASE).await;
    assert!(!ours.log().contains("leading"));
    drop(go);
    ours.logged("leading").await;

    let go = start_go();
    go.logged("attempting to acquire leader lease").await;
    tokio::time::sleep(LONGER_THAN_THE_LEASE).await;
    assert!(!go.log().contains(GO_LEADS));
    assert!(ours.terminate().await.success());
    go.logged(GO_LEADS).await;
}
