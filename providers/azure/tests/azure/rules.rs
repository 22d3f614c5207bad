//! Load balancing rules and probes.

use cloud_api::{Affinity, ErrorKind, TrafficPolicy};
use cloud_mocks::azure::resource_id;
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use crate::{INTERNAL, add, annotated, plain, rig, rig_with, users_ip};

#[tokio::test]
async fn changing_session_affinity_updates_the_rule_in_place() {
    let (rig, mut web) = (rig().await, plain("web"));
    rig.apply(&web).await;
    web.affinity = Affinity::ClientIp;

    let report = rig.apply(&web).await;

    let rule = format!("update load balancing rule {}-TCP-80", web.uid.cloud_name());
    assert_eq!(report.changes.len(), 1);
    assert_eq!(
        report.changes[0].to_string(),
        format!("{rule} (loadDistribution: Default -> SourceIP)")
    );
    assert_eq!(rig.cloud.rules(web.uid.as_str())[0]["properties"]["loadDistribution"], "SourceIP");
}

#[tokio::test]
async fn a_state_under_gos_names_is_adopted_without_a_write() {
    let (mut rig, web) = (rig().await, annotated("web", &[80, 443], &[]));
    let (p, lb) = (web.uid.cloud_name(), resource_id("Microsoft.Network/loadBalancers/prod"));
    let name = format!("publicIPAddresses/prod-{p}");
    let ip = users_ip(&rig, &format!("prod-{p}"));
    rig.cloud.edit(&name, |ip| {
        ip["tags"] = json!({ "k8s-azure-service": "default/web", "k8s-azure-cluster-name": "prod" })
    });
    let mut balancer = json!({ "sku": { "name": "Standard" } });
    add(
        &mut balancer,
        "frontendIPConfigurations",
        json!({ "name": p, "properties": { "publicIPAddress": { "id": ip["id"] } } }),
    );
    add(&mut balancer, "backendAddressPools", json!({ "name": "prod" }));
    for port in &web.ports {
        let name = format!("{p}-TCP-{}", port.port);
        let probe = json!({ "protocol": "Tcp", "port": port.node_port, "intervalInSeconds": 5, "probeThreshold": 2 });
        add(&mut balancer, "probes", json!({ "name": name, "properties": probe }));
        let rule = json!({
            "protocol": "Tcp", "frontendPort": port.port, "backendPort": port.port, "enableFloatingIP": true, "enableTcpReset": true,
            "frontendIPConfiguration": { "id": format!("{lb}/frontendIPConfigurations/{p}").to_uppercase() },
            "backendAddressPool": { "id": format!("{lb}/backendAddressPools/prod") },
            "probe": { "id": format!("{lb}/probes/{name}") },
        });
        add(&mut balancer, "loadBalancingRules", json!({ "name": name, "properties": rule }));
    }
    rig.cloud.put("loadBalancers/prod", balancer);
    let rule = json!({ "name": "k8s-azure-lb_allow_IPv4_556f7044ec033071ec0dfcf7cd85bc93", "properties": {
        "protocol": "Tcp", "access": "Allow", "direction": "Inbound", "priority": 500, "sourcePortRange": "*",
        "sourceAddressPrefix": "Internet", "destinationPortRanges": ["443", "80"], "destinationAddressPrefix": ip["properties"]["ipAddress"],
    }});
    rig.cloud.edit("networkSecurityGroups/nsg", |group| add(group, "securityRules", rule));
    rig.put(&web);

    rig.assert_settled().await;
}

#[tokio::test]
async fn a_probe_paths_case_and_the_tcp_reset_of_an_ha_rule_are_applied() {
    let rig = rig().await;
    let web = |path, no_reset| {
        let probe = [
            ("port_80_health-probe_protocol", "http"),
            ("port_80_health-probe_request-path", path),
        ];
        let ha = [
            INTERNAL,
            ("azure-load-balancer-enable-high-availability-ports", "true"),
            ("azure-load-balancer-disable-tcp-reset", no_reset),
        ];
        annotated("web", &[80, 443], &[&probe[..], &ha].concat())
    };
    assert_eq!(rig.apply(&web("/ready", "false")).await.warnings, []);

    rig.apply(&web("/Ready", "true")).await;

    let held = rig.cloud.get("loadBalancers/prod-internal")["properties"].take();
    assert_eq!(held["probes"][0]["properties"]["requestPath"], "/Ready");
    assert_eq!(held["loadBalancingRules"].as_array().unwrap().len(), 1);
    assert_eq!(held["loadBalancingRules"][0]["properties"]["enableTcpReset"], false);
}

#[tokio::test]
async fn the_shared_probe_goes_with_its_last_rule() {
    let rig = rig_with(json!({ "clusterServiceLoadBalancerHealthProbeMode": "shared" })).await;
    let ports = || {
        let probes = rig.cloud.get("loadBalancers/prod")["properties"]["probes"].take();
        Vec::from_iter(
            probes.as_array().unwrap().iter().map(|probe| probe["properties"]["port"].clone()),
        )
    };
    let (mut one, two) = (plain("one"), plain("two"));
    rig.settle(&[rig.put(&one), rig.put(&two)]).await;
    assert_eq!(ports(), [10256]);

    one.traffic_policy = TrafficPolicy::Local { health_check_port: 32000 };
    rig.apply(&one).await;
    assert_eq!(ports(), [10256, 32000]);
    rig.delete(&two).await;
    assert_eq!(ports(), [32000]);
}

#[tokio::test]
async fn outbound_rules_and_unknown_properties_survive() {
    let (rig, web) = (rig().await, plain("web"));
    rig.apply(&web).await;
    let ip = users_ip(&rig, "egress");
    rig.cloud.edit("loadBalancers/prod", |lb| {
        let frontend = format!("{}/frontendIPConfigurations/egress", lb["id"].as_str().unwrap());
        add(lb, "frontendIPConfigurations", json!({ "name": "egress", "properties": { "publicIPAddress": { "id": ip["id"] } } }));
        add(lb, "outboundRules", json!({ "name": "out", "properties": { "frontendIPConfigurations": [{ "id": frontend }] } }));
        lb["properties"]["novel"] = json!({ "a": [] });
    });

    rig.delete(&web).await;

    let held = rig.cloud.get("loadBalancers/prod")["properties"].take();
    assert_eq!(
        (&held["outboundRules"][0]["name"], &held["novel"]),
        (&json!("out"), &json!({ "a": [] }))
    );
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_wrong_annotation_is_named_and_reaches_no_request() {
    let rig = rig().await;
    for (name, value) in [
        (INTERNAL.0, "True"),
        ("azure-load-balancer-tcp-idle-timeout", "2"),
        ("azure-pip-name", "../x"),
        ("azure-load-balancer-resource-group", "a/b?c"),
        ("azure-allowed-ip-ranges", "10.1.2.3/8"),
        ("azure-allowed-ip-ranges", ","),
        ("port_80_health-probe_interval", "1"),
    ] {
        let error =
            rig.try_apply(&annotated("web", &[80], &[(name, value)])).await.state.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains(&format!("{name}: {value:?} is not")), "{error}");
    }
    assert_eq!(rig.cloud.tap().writes(), []);

    let report = rig.apply(&annotated("web", &[80], &[("azure-dns-lable-name", "x")])).await;
    assert!(report.warnings[0].message.ends_with("azure-dns-label-name?"));
}

#[tokio::test]
async fn a_basic_load_balancer_is_never_written() {
    let (rig, web) = (rig().await, plain("web"));
    rig.cloud.put("loadBalancers/prod", json!({ "sku": { "name": "Basic" } }));

    assert!(rig.try_apply(&web).await.state.unwrap_err().to_string().contains("Basic"));
    rig.delete(&web).await;

    assert!(rig.cloud.tap().writes().iter().all(|call| !call.operation.contains("loadBalancers")));
}
