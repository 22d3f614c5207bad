//! The security group.

use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use crate::{DENY, INTERNAL, NO_FLOATING_IP, add, annotated, plain, rig, sources};

const RANGE: (&str, &str) = ("azure-allowed-ip-ranges", "10.9.0.0/16");

#[tokio::test]
async fn a_service_keeps_its_deny_rule_when_another_on_its_address_is_settled() {
    let rig = rig().await;
    let address = ("azure-load-balancer-ipv4", "10.224.0.99");
    let open = annotated("open", &[443], &[INTERNAL, address]);
    rig.apply(&annotated("closed", &[80], &[INTERNAL, address, RANGE, DENY])).await;

    rig.apply(&open).await;
    rig.delete(&open).await;

    assert!(rig.cloud.describe().contains("deny * * from * to 10.224.0.99"));
}

#[tokio::test]
async fn a_restricted_internal_service_is_never_open_to_the_network() {
    let (rig, web) = (rig().await, annotated("web", &[80], &[INTERNAL, RANGE, DENY]));
    let (cloud, uid) = (rig.cloud.clone(), web.uid.clone());
    rig.cloud.tap().observe(move |_| {
        if let Some(balancer) = cloud.balancer(uid.as_str()) {
            assert!(cloud.describe().contains(&format!("deny * * from * to {}", balancer.address)));
        }
    });

    rig.apply(&web).await;
    assert_eq!(sources(&rig, &web, 80), [RANGE.1]);
    rig.delete(&web).await;
}

#[tokio::test]
async fn rules_for_node_ports_follow_the_nodes_even_of_an_invalid_service() {
    let (rig, web) = (rig().await, annotated("web", &[80], &[NO_FLOATING_IP, RANGE, DENY]));
    let old = rig.add_node();
    rig.apply(&web).await;
    rig.apply(&plain("other")).await;
    rig.put(&annotated("web", &[80], &[NO_FLOATING_IP, (RANGE.0, "all")]));
    let new = rig.add_node();
    rig.remove_node(&old);

    rig.follow_nodes().await;

    assert!(rig.balancer(&web).listeners[&80].reachable.iter().eq([&new.node_name]));
    assert_eq!(sources(&rig, &web, 80), [RANGE.1]);
    assert!(!rig.cloud.describe().contains(&old.ip));
    rig.delete(&web).await;
    rig.delete(&plain("other")).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_rule_under_an_old_name_stays_only_while_it_is_wanted() {
    let (mut rig, web) = (rig().await, plain("web"));
    rig.apply(&web).await;
    let rule = json!({ "name": format!("{}-TCP-80-Internet", web.uid.cloud_name()), "properties": {
        "protocol": "Tcp", "access": "Allow", "direction": "Inbound", "priority": 600, "sourcePortRange": "*",
        "sourceAddressPrefix": "Internet", "destinationPortRange": "80", "destinationAddressPrefix": rig.balancer(&web).address,
    }});
    rig.cloud.edit("networkSecurityGroups/nsg", |group| add(group, "securityRules", rule.clone()));
    rig.assert_settled().await;

    rig.apply(&annotated("web", &[80], &[RANGE])).await;
    assert_eq!(sources(&rig, &web, 80), [RANGE.1]);

    rig.cloud.edit("networkSecurityGroups/nsg", |group| add(group, "securityRules", rule));
    rig.delete(&web).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}
