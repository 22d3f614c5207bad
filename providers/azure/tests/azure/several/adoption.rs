//! Adoption of resources as cloud-provider-azure's source builds them, placed where we would not.

use cloud_api::Service;
use cloud_mocks::azure::{Kind, resource_id};
use cloud_mocks::cloud::{Machine, MockCloud};
use serde_json::{Value, json};

use super::{local, names, run_pods, two};
use crate::{NO_FLOATING_IP, Rig, add_nodes, annotated, plain, reached};

fn link(tail: &str) -> Value {
    json!({ "id": resource_id(&format!("Microsoft.Network/{tail}")) })
}

fn pool(name: &str, machines: &[&Machine]) -> Value {
    let entry =
        |it: &&Machine| json!({ "name": it.node_name, "properties": { "ipAddress": it.ip } });
    json!({ "name": name, "properties": {
        "virtualNetwork": link("virtualNetworks/vnet"),
        "loadBalancerBackendAddresses": machines.iter().map(entry).collect::<Value>(),
    }})
}

fn put_balancer(rig: &Rig, name: &str, pools: Vec<Value>, services: &[(&Service, &str)]) {
    let child = |tail: String| link(&format!("loadBalancers/{name}/{tail}"));
    let (mut frontends, mut rules, mut probes) = (Vec::new(), Vec::new(), Vec::new());
    for (service, pool) in services {
        let prefix = service.uid.cloud_name();
        let tags =
            json!({ "k8s-azure-service": service.to_string(), "k8s-azure-cluster-name": "prod" });
        let ip = rig.cloud.public_ip(&format!("prod-{prefix}"), tags);
        let properties = json!({ "publicIPAddress": { "id": ip["id"] } });
        frontends.push(json!({ "name": prefix, "properties": properties }));
        let (is_local, node_port) = (*pool != "prod", service.ports[0].node_port);
        let probe = format!("{prefix}-TCP-{}", if is_local { 32700 } else { 80 });
        probes.push(json!({ "name": probe, "properties": {
            "protocol": if is_local { "Http" } else { "Tcp" },
            "port": if is_local { Some(32700) } else { node_port },
            "requestPath": is_local.then_some("/healthz"),
            "intervalInSeconds": 5, "probeThreshold": 2,
        }}));
        rules.push(json!({ "name": format!("{prefix}-TCP-80"), "properties": {
            "protocol": "Tcp", "frontendPort": 80,
            "backendPort": if is_local { node_port } else { Some(80) },
            "enableFloatingIP": !is_local, "enableTcpReset": true, "disableOutboundSnat": false,
            "frontendIPConfiguration": child(format!("frontendIPConfigurations/{prefix}")),
            "backendAddressPool": child(format!("backendAddressPools/{pool}")),
            "probe": child(format!("probes/{probe}")),
        }}));
    }
    let properties = json!({
        "frontendIPConfigurations": frontends, "backendAddressPools": pools,
        "loadBalancingRules": rules, "probes": probes,
    });
    let balancer = json!({ "sku": { "name": "Standard" }, "properties": properties });
    rig.cloud.put(&format!("loadBalancers/{name}"), balancer);
}

fn allow(rig: &Rig, hash: &str, priority: u16, port: &str, destinations: &[String]) {
    let rule = json!({ "name": format!("k8s-azure-lb_allow_IPv4_{hash}"), "properties": {
        "protocol": "Tcp", "access": "Allow", "direction": "Inbound", "priority": priority,
        "sourceAddressPrefix": "Internet", "sourcePortRange": "*",
        "destinationAddressPrefixes": destinations, "destinationPortRanges": [port],
    }});
    rig.cloud.edit("networkSecurityGroups/nsg", |nsg| crate::add(nsg, "securityRules", rule));
}

#[tokio::test]
async fn gos_load_balancers_are_adopted_without_a_write_and_deleted_without_a_trace() {
    let (mut rig, [first, second]) = two().await;
    let lone = add_nodes(&rig, Kind::Plain, 2);
    let (web, api) = (plain("web"), plain("api"));
    let mut ingress = local(annotated("ingress", &[80], &[NO_FLOATING_IP]));
    ingress.ports[0].node_port = Some(30080);
    run_pods(&rig, &ingress, &[&second, &lone[0]]);
    // Go creates no shared backend pool where there are only `Local` Services, and leaves a deleted
    // Service's pool behind.
    let pools = vec![pool("default-ingress", &[&second, &lone[0]]), pool("old-web", &[&first])];
    put_balancer(&rig, "prod", pools, &[(&ingress, "default-ingress")]);
    let members = [&second, &lone[0], &lone[1]];
    put_balancer(&rig, "blue", vec![pool("prod", &members)], &[(&web, "prod"), (&api, "prod")]);
    let addresses = [&web, &api].map(|service| rig.balancer(service).address);
    allow(&rig, "d39272f7f57ed937951650d93992ad77", 500, "80", &addresses);
    let nodes = [second.ip.clone(), lone[0].ip.clone()];
    allow(&rig, "bc4e74614871d9c246abe0af3fccced5", 501, "30080", &nodes);
    for service in [&web, &api, &ingress] {
        rig.put(service);
    }

    rig.assert_settled().await;

    assert!(rig.cluster().services.values().all(|service| service.ingress.len() == 1));
    assert_eq!(reached(&rig, &web), names(&members));
    for service in [&web, &api, &ingress] {
        rig.delete(service).await;
    }
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_cluster_that_gets_a_second_load_balancer_keeps_its_services_on_the_first() {
    let ((mut rig, _), web) = (two().await, plain("web"));
    super::reconfigure(&mut rig, &[]).await;
    rig.apply(&web).await;

    super::reconfigure(&mut rig, &[("blue", json!({})), ("prod", json!({}))]).await;

    rig.assert_settled().await;
    assert_eq!(reached(&rig, &web).len(), 2);
}
