//! Drift: changes that were made in the cloud outside the controller.

use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::process::until;
use cloud_mocks::storage::MockStorage;
use cloud_mocks::world::{Exposed, World};
use serde_json::json;

use crate::pod_network::{ROUTES, network, set_pod_range};

const TAGGING: [&str; 3] = ["--controllers=*,tagging", "--tags=team=web", "--resources=instance"];

#[tokio::test]
async fn on_aws_drift_is_reported_by_default_and_repaired_on_request() {
    let world = crate::on_aws().await;
    let tamper = async |web: &Exposed, machine: &Machine| {
        let (name, id) = (cloud_api::Uid::new(&web.uid).cloud_name(), world.cloud.node_id(machine));
        for call in [
            format!("Version=2012-06-01&Action=DeleteLoadBalancerListeners&LoadBalancerName={name}&LoadBalancerPorts.member.1=80"),
            "Version=2016-11-15&Action=DeleteRoute&RouteTableId=rtb-private&DestinationCidrBlock=10.244.1.0/24".into(),
            format!("Version=2016-11-15&Action=DeleteTags&ResourceId.1={id}&Tag.1.Key=team&Tag.1.Value=web"),
        ] {
            crate::by_hand(&world.cloud, call).await;
        }
    };
    reported_and_then_repaired(&world, tamper).await;
}

#[tokio::test]
async fn on_azure_drift_is_reported_by_default_and_repaired_on_request() {
    let world = crate::on_azure().await;
    let tamper = async |_: &Exposed, machine: &Machine| {
        world.cloud.edit("loadBalancers/prod", |balancer| {
            balancer["properties"]["loadBalancingRules"] = json!([])
        });
        world.cloud.edit("routeTables/routes", |table| table["properties"]["routes"] = json!([]));
        world
            .cloud
            .edit(machine.provider_id.trim_start_matches("azure://"), |vm| vm["tags"] = json!({}));
    };
    reported_and_then_repaired(&world, tamper).await;
}

/// `tamper` removes the Service's listener, the Node's route and its instance's tag.
async fn reported_and_then_repaired(
    world: &World<impl MockCloud>,
    tamper: impl AsyncFn(&Exposed, &Machine),
) {
    let flags = [&ROUTES[..], &TAGGING, &["--resync-period=2s"]].concat();
    let controller = world.start(&flags);
    let machine = world.add_node().await;
    set_pod_range(world, &machine, "10.244.1.0/24").await;
    network(world, &machine, "RouteCreated").await;
    let web = world.expose("web", json!({})).await;
    let is_whole = || {
        let serves =
            world.cloud.balancer(&web.uid).is_some_and(|balancer| balancer.listeners.len() == 1);
        serves
            && world.cloud.routes().len() == 1
            && world.cloud.instance_tags(&machine).contains_key("team")
    };
    until("all is in place", async || is_whole()).await;
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    assert!(!controller.log().contains("outside this controller"), "{}", controller.log());

    tamper(&web, &machine).await;
    world.cloud.tap().forget();

    assert!(world.event("web", "DriftDetected").await.contains("--drift=repair would: create"));
    for kind in ["route", "tag"] {
        controller.logged(&format!("{kind} {}: The cloud was changed", machine.node_name)).await;
    }
    world.event(&machine.node_name, "DriftDetected").await;
    assert_eq!(world.cloud.tap().writes(), []);

    drop(controller);
    let _controller = world.start(&[&flags[..], &["--drift=repair"]].concat());
    until("the start has mended it", async || is_whole()).await;
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    tamper(&web, &machine).await;
    until("the resync has mended it", async || is_whole()).await;
}
