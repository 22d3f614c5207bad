//! VMs, their backend pool memberships, their tags and their routes.

use std::time::Duration;

use cloud_api::{Lookup, Mode, ProviderFactory, Purpose, RouteRequest, Tags};
use cloud_controller_azure::Azure;
use cloud_mocks::azure::{Kind, resource_id};
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use crate::{InProcess, plain, rig, rig_with};

#[tokio::test]
async fn every_kind_of_machine_joins_leaves_and_survives_a_change_of_pool_type() {
    let (mut rig, web) = (rig().await, plain("web"));
    let kinds = [Kind::Plain, Kind::Uniform, Kind::Flexible, Kind::Uniform];
    let machines = kinds.map(|kind| rig.cloud.launch_as(kind));
    machines.iter().for_each(|machine| rig.join(machine));
    rig.apply(&web).await;
    assert_eq!(rig.balancer(&web).listeners[&80].reachable.len(), 4);
    let set = rig.cloud.get(&resource_id("Microsoft.Compute/virtualMachineScaleSets/pool"));
    assert!(set.to_string().contains("backendAddressPools/prod"));
    rig.edit_node(&machines[3], |n| {
        n.labels = [("node-role.kubernetes.io/control-plane", "")].into()
    });

    for pools in ["nodeIPConfiguration", "nodeIP", "nodeIPConfiguration"] {
        let config =
            rig.cloud.config_with(json!({ "loadBalancerBackendPoolConfigurationType": pools }));
        rig.setup.config.as_mut().unwrap().text = config;
        rig.restart().await;
        rig.follow_nodes().await;
        assert_eq!(rig.balancer(&web).listeners[&80].reachable.len(), 3, "{pools}");
        rig.assert_settled().await;
    }
    rig.delete(&web).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_machine_that_a_listing_does_not_show_yet_is_not_gone() {
    let rig = rig().await;
    rig.cloud.set_list_lag(Duration::from_secs(60));
    (0..5).for_each(|_| drop(rig.add_node()));

    let answers =
        rig.provider.instances().unwrap().look_up(&rig.cluster().nodes, Purpose::Liveness).await;

    assert!(answers.iter().all(|answer| matches!(answer, Ok(Lookup::Found(_)))), "{answers:?}");
}

#[tokio::test]
async fn the_metadata_service_describes_the_local_machine() {
    let rig = rig().await;
    let machine = rig.cloud.launch_as(Kind::Uniform);
    let azure = Azure::default().with_transport(InProcess(rig.cloud.wire()));

    let instance = azure.local_instance(&rig.setup, "me").await.unwrap();

    assert_eq!((instance.provider_id, instance.zone), (machine.provider_id, Some(machine.zone)));
    assert!(instance.addresses.iter().map(|a| &a.value).eq([&machine.ip, "fd00:224::1:0", "me"]));
}

#[tokio::test]
async fn a_scale_sets_tags_go_only_with_all_of_its_instances() {
    let rig = rig().await;
    let machines = [Kind::Uniform; 2].map(|kind| rig.cloud.launch_as(kind));
    machines.iter().for_each(|machine| rig.join(machine));
    let (nodes, tagger) = (rig.cluster().nodes.clone(), rig.provider.instance_tags().unwrap());
    let tags = Tags::from([("team".into(), "web".into())]);
    tagger.add(&nodes, &tags, Mode::Apply).await;

    assert!(tagger.remove(&nodes[..1], &tags, Mode::Apply).await[0].is_err());
    assert!(rig.cloud.instance_tags(&machines[1]).contains_key("team"));
    tagger.remove(&nodes, &tags, Mode::Apply).await;
    assert!(!rig.cloud.instance_tags(&machines[1]).contains_key("team"));
}

#[tokio::test]
async fn a_missing_table_is_made_and_losing_node_1_keeps_the_route_of_node_10() {
    let rig = rig_with(json!({ "routeTableName": "new" })).await;
    let machines = Vec::from_iter((0..11).map(|_| rig.add_node()));
    for n in [1, 10] {
        rig.edit_node(&machines[n], |node| {
            node.pod_cidrs = vec![format!("10.244.{n}.0/24").parse().unwrap()]
        });
    }
    let sync = async || {
        let request =
            RouteRequest::new(rig.cluster().nodes.clone(), vec!["10.244.0.0/16".parse().unwrap()]);
        rig.provider.routes().unwrap().sync(&request).await.unwrap();
    };
    sync().await;
    rig.remove_node(&machines[1]);

    sync().await;

    assert!(rig.cloud.routes().into_values().eq(["node-10"]));
    assert_eq!(
        rig.cloud.get("routeTables/new")["properties"]["routes"][0]["name"],
        "node-10____1024410024"
    );
}

#[tokio::test]
async fn a_machine_without_a_zone_is_labelled_with_its_fault_domain() {
    let rig = rig().await;
    let mut machines = crate::add_nodes(&rig, Kind::AvailabilitySet, 2);
    machines.extend(crate::add_nodes(&rig, Kind::Zoneless, 1));

    let instances = rig.provider.instances().unwrap();
    let answers = instances.look_up(&rig.cluster().nodes, Purpose::Initialise).await;

    let zones: Vec<_> = answers.into_iter().map(|it| it.unwrap().map(|it| it.zone)).collect();
    assert_eq!(zones, ["0", "1", "0"].map(|zone| Lookup::Found(Some(zone.into()))));
}

#[tokio::test]
async fn a_machine_counts_as_running_again_only_by_a_read_of_its_own() {
    let rig = rig().await;
    let machines = crate::add_nodes(&rig, Kind::Uniform, 20);
    tokio::time::sleep(std::time::Duration::from_secs(120)).await;
    rig.cloud.set_list_lag(std::time::Duration::from_secs(60));
    rig.cloud.set_stopped(&machines[0], true);
    // Detaching a VM's disks sets it to `Updating`, which hides that it is shut down.
    rig.cloud.force(machines[0].provider_id.trim_start_matches("azure://"), |vm| {
        vm["properties"]["provisioningState"] = "Updating".into();
    });

    let instances = rig.provider.instances().unwrap();
    let answers = instances.look_up(&rig.cluster().nodes, Purpose::Recovery).await;

    let runs = |index: usize| answers[index].clone().unwrap().map(|instance| instance.running);
    assert_eq!([runs(0), runs(1)], [Lookup::Found(false), Lookup::Found(true)]);
}
