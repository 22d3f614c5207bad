//! Unusual Azure states that cloud-provider-azure handles, and the shape of its requests.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{ConfigFile, Lookup, Purpose, State};
use cloud_mocks::azure::{Kind, resource_id};
use cloud_mocks::cloud::MockCloud;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::{
    INTERNAL, LINK, Rig, add, add_nodes, annotated, follow_to_the_end, plain, reached, rig,
    rig_with, users_ip,
};

fn scale_set() -> String {
    resource_id("Microsoft.Compute/virtualMachineScaleSets/pool")
}

fn state(rig: &Rig, name: &str) -> Value {
    rig.cloud.get(name)["properties"]["provisioningState"].take()
}

#[tokio::test]
async fn a_failed_nic_is_mended_before_it_joins() {
    let rig = rig().await;
    rig.add_node();
    rig.cloud.set_failed("networkInterfaces/node-0-nic");

    let report = rig.apply(&plain("web")).await;

    let nic = report.changes.iter().filter(|change| change.kind == "network interface");
    assert!(nic.map(|change| &change.fields[0].name).eq(["provisioningState", "joins"]));
}

#[tokio::test]
async fn a_failed_public_ip_or_member_that_blocks_the_load_balancer_is_mended() {
    let rig = rig().await;
    rig.add_node();
    users_ip(&rig, "mine");
    rig.apply(&annotated("idle", &[80], &[("azure-pip-name", "mine")])).await;
    let blockers = ["publicIPAddresses/mine", "networkInterfaces/node-0-nic"];
    blockers.iter().for_each(|name| rig.cloud.set_failed(name));

    rig.apply(&plain("web")).await;

    assert_eq!(blockers.map(|name| state(&rig, name)), ["Succeeded"; 2]);
}

#[tokio::test]
async fn a_pool_keeps_its_members_while_no_node_is_a_backend() {
    for pools in ["nodeIPConfiguration", "nodeIP"] {
        let rig = rig_with(json!({ "loadBalancerBackendPoolConfigurationType": pools })).await;
        let machine = rig.add_node();
        rig.apply(&plain("web")).await;
        rig.edit_node(&machine, |node| node.backend = false);

        rig.follow_nodes().await;

        assert_eq!(reached(&rig, &plain("web")), ["node-0"]);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn only_the_exclusion_label_takes_a_node_out_of_a_pool_that_is_its_way_out() {
    let rig = rig().await;
    let machines = add_nodes(&rig, Kind::Plain, 4);
    rig.apply(&plain("web")).await;
    rig.cloud.edit("loadBalancers/prod", |balancer| {
        let pool = json!({ "id": balancer["properties"]["backendAddressPools"][0]["id"] });
        add(
            balancer,
            "outboundRules",
            json!({ "name": "out", "properties": { "backendAddressPool": pool } }),
        );
    });
    rig.remove_node(&machines[1]);
    rig.edit_node(&machines[2], |node| node.backend = false);
    rig.edit_node(&machines[3], |node| {
        node.backend = false;
        node.labels = [("node.kubernetes.io/exclude-from-external-load-balancers", "")].into();
    });

    rig.follow_nodes().await;

    assert_eq!(reached(&rig, &plain("web")), ["node-0", "node-1", "node-2"]);
}

#[tokio::test]
async fn a_load_balancer_that_has_to_stay_keeps_its_last_frontend() {
    let rig = rig_with(json!({ "preConfiguredBackendPoolLoadBalancerTypes": "all" })).await;
    assert_eq!(rig.apply(&plain("web")).await.warnings[0].reason, "EmptyBackendPool");

    let report = rig.delete(&plain("web")).await;

    assert_eq!(report.warnings[0].reason, "PublicIPInUse");
    assert!(rig.cloud.balancer(plain("web").uid.as_str()).is_none());
    assert!(!rig.cloud.describe().contains("allow"));
}

#[tokio::test]
async fn another_subnet_name_in_the_config_moves_no_frontend_but_the_annotation_does() {
    let (mut rig, web) = (rig().await, annotated("web", &[80], &[INTERNAL]));
    rig.apply(&web).await;
    let config = rig.cloud.config_with(json!({ "subnetName": "other" }));
    rig.setup.config = Some(ConfigFile::new("azure.json", &config));
    rig.assert_settled().await;

    rig.apply(&annotated(
        "web",
        &[80],
        &[INTERNAL, ("azure-load-balancer-internal-subnet", "other")],
    ))
    .await;

    assert!(rig.balancer(&web).address.starts_with("10.225."));
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_scale_set_and_its_instances_get_the_requests_that_go_sends() {
    let rig = rig().await;
    add_nodes(&rig, Kind::Uniform, 1);
    let zone = json!({ "name": "losangeles", "type": "EdgeZone" });
    rig.cloud.force(&scale_set(), |set| set["extendedLocation"] = zone);
    let sent = Arc::new(Mutex::new(Vec::new()));
    let log = sent.clone();
    rig.cloud.tap().overhear(move |request| {
        if request.method() == "PUT" && request.uri().path().contains("Microsoft.Compute") {
            let body: Value = serde_json::from_slice(request.body()).unwrap();
            let keys = |it: &Value| it.as_object().unwrap().keys().cloned().collect::<Vec<_>>();
            let mut keys = [keys(&body), keys(&body["properties"])].concat();
            keys.sort();
            log.lock().push(format!("{} {}", request.uri().query().unwrap(), keys.join(" ")));
        }
    });

    rig.apply(&plain("web")).await;

    let mut sent = sent.lock().clone();
    sent.sort();
    sent.dedup();
    assert_eq!(
        sent,
        [
            "api-version=2025-04-01 etag extendedLocation location properties virtualMachineProfile",
            "api-version=2025-04-01 etag hardwareProfile location networkProfileConfiguration properties",
        ]
    );
}

#[tokio::test]
async fn a_scale_set_without_instances_leaves_a_pool_before_the_load_balancer_goes() {
    let rig = rig().await;
    let machine = add_nodes(&rig, Kind::Uniform, 1).remove(0);
    rig.add_node();
    rig.apply(&plain("web")).await;
    rig.cloud.terminate(&machine);
    rig.remove_node(&machine);

    rig.delete(&plain("web")).await;

    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn an_instance_that_is_stuck_in_updating_still_joins() {
    let rig = rig().await;
    add_nodes(&rig, Kind::Uniform, 1);
    rig.cloud.hold(&format!("{}/virtualMachines/0", scale_set()), Duration::from_secs(86_400));

    rig.apply(&plain("web")).await;
    follow_to_the_end(&rig).await;

    assert_eq!(reached(&rig, &plain("web")).len(), 1);
}

#[tokio::test]
async fn a_load_balancer_that_is_stuck_in_updating_is_written_in_the_end_and_azure_says_why_not() {
    let rig = rig().await;
    rig.apply(&plain("web")).await;
    rig.cloud.hold("loadBalancers/prod", Duration::from_secs(86_400));

    assert!(matches!(rig.try_apply(&plain("web")).await.state, Ok(State::Ready(_))));
    let error = rig.try_apply(&annotated("web", &[443], &[])).await.state.unwrap_err();

    assert!(error.to_string().contains("RetryableErrorDueToAnotherOperation"), "{error}");
}

#[tokio::test]
async fn a_public_ip_on_a_nat_gateway_is_left_to_it() {
    let (rig, web) = (rig().await, plain("web"));
    rig.apply(&web).await;
    let name = format!("publicIPAddresses/prod-{}", web.uid.cloud_name());
    let gateway = rig.cloud.put("natGateways/out", json!({}));
    rig.cloud.edit(&name, |ip| ip["properties"]["natGateway"] = json!({ "id": gateway["id"] }));

    assert_eq!(rig.delete(&web).await.warnings[0].reason, "PublicIPInUse");

    assert!(rig.cloud.get(&name)["tags"]["k8s-azure-service"].is_null());
}

#[tokio::test]
async fn a_basic_public_ip_is_refused_by_name_before_any_write() {
    let rig = rig().await;
    rig.cloud.put("publicIPAddresses/old", json!({}));

    let error = rig.try_apply(&annotated("web", &[80], &[("azure-pip-name", "old")])).await.state;

    assert_eq!(error.unwrap_err().to_string(), "old is a Basic public IP: upgrade it to Standard");
    assert_eq!(rig.cloud.tap().writes(), []);
}

#[tokio::test]
async fn a_machine_behind_another_load_balancer_stays_out_with_a_warning() {
    let rig = rig().await;
    add_nodes(&rig, Kind::Plain, 2);
    let pools = json!({ "backendAddressPools": [{ "name": "pool" }] });
    let other = rig.cloud.put("loadBalancers/other", json!({ "properties": pools }));
    rig.cloud.edit("networkInterfaces/node-1-nic", |nic| {
        let pool = json!({ "id": other["properties"]["backendAddressPools"][0]["id"] });
        add(&mut nic["properties"]["ipConfigurations"][0], "loadBalancerBackendAddressPools", pool);
    });

    let report = rig.apply(&plain("web")).await;

    assert!(report.warnings[0].message.ends_with("behind the load balancer other"));
    assert_eq!(reached(&rig, &plain("web")), ["node-0"]);
}

#[tokio::test]
async fn a_private_link_follows_its_primary_address_and_is_visible_to_all_with_a_star() {
    let rig = rig().await;
    let web = |addresses| {
        let count = ("azure-pls-ip-configuration-ip-address-count", "2");
        let more = [("azure-pls-visibility", "a *"), ("azure-pls-name", "link"), count];
        annotated(
            "web",
            &[80],
            &[&[INTERNAL, LINK, ("azure-pls-ip-configuration-ip-address", addresses)][..], &more]
                .concat(),
        )
    };
    rig.apply(&web("10.224.9.1 10.224.9.2")).await;

    rig.apply(&web("10.224.9.2 10.224.9.1")).await;

    let link = rig.cloud.get("privateLinkServices/link")["properties"].take();
    assert_eq!(link["ipConfigurations"][0]["properties"]["privateIPAddress"], "10.224.9.2");
    assert_eq!(
        (&link["visibility"]["subscriptions"], &link["autoApproval"]),
        (&json!(["*"]), &Value::Null)
    );
}

#[tokio::test]
async fn a_lone_machine_is_in_zone_0_and_one_that_is_being_deleted_is_gone() {
    let rig = rig().await;
    let machines = add_nodes(&rig, Kind::Zoneless, 2);
    let id = machines[1].provider_id.trim_start_matches("azure://");
    rig.cloud.force(id, |vm| vm["properties"]["provisioningState"] = "Deleting".into());

    let instances = rig.provider.instances().unwrap();
    let answers = instances.look_up(&rig.cluster().nodes, Purpose::Initialise).await;

    assert!(matches!(&answers[0], Ok(Lookup::Found(it)) if it.zone.as_deref() == Some("0")));
    assert_eq!(answers[1], Ok(Lookup::Gone));
}
