//! `--use-service-account-credentials`, under the roles that clusters already have.

use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::process::until;
use cloud_mocks::rbac::Manifest;
use cloud_mocks::world::World;
use serde_json::json;

use crate::pod_network::{ROUTES, network, set_pod_range};

const ROLE: &str =
    "/apis/rbac.authorization.k8s.io/v1/clusterroles/system:cloud-controller-manager";

#[tokio::test]
async fn each_controller_works_as_its_own_account() {
    for manifest in [Manifest::Kops, Manifest::AwsChart] {
        let world = World::with_rbac(crate::BINARY, MockAws::start().await, manifest).await;
        // The Pod's own identity loses write access, so any write must come from the service
        // accounts.
        let mut role = world.cluster.get(ROLE).await.unwrap();
        for rule in role["rules"].as_array_mut().unwrap() {
            if ["nodes", "nodes/status", "services", "events"]
                .contains(&rule["resources"][0].as_str().unwrap())
            {
                rule["verbs"] = json!(["list", "watch"]);
            }
        }
        world.cluster.patch(ROLE, &role).await;
        let flags = [
            "--use-service-account-credentials",
            "--leader-elect",
            "--node-deletion-grace-period=0",
        ];
        let _controller =
            world.start(&[&flags[..], &ROUTES[..], &["--node-monitor-period=200ms"]].concat());

        let (machine, doomed) = (world.add_node().await, world.add_node().await);
        set_pod_range(&world, &machine, "10.244.1.0/24").await;
        network(&world, &machine, "RouteCreated").await;
        let web = world.expose("web", json!({})).await;
        world.event("web", "EnsuredLoadBalancer").await;
        world.delete(&web).await;
        world.cloud.terminate(&doomed);
        world.set_ready(&doomed, "Unknown").await;
        until("the Node is deleted", async || world.node(&doomed).await.is_none()).await;
    }
}

#[tokio::test]
async fn a_role_that_may_not_make_tokens_is_refused_rather_than_used_in_their_place() {
    let world = crate::on_azure().await;

    let log = world.start(&["--use-service-account-credentials"]).failure().await;

    assert!(
        log.contains("--use-service-account-credentials") && log.contains("serviceaccounts/token"),
        "{log}"
    );
}
