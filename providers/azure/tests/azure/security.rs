//! The network security group (NSG).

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

#[tokio::test]
async fn restricting_a_service_without_floating_ip_leaves_the_other_ports_of_the_nodes_open() {
    let (rig, api) = (rig().await, annotated("api", &[80], &[INTERNAL, NO_FLOATING_IP]));
    let web = annotated("web", &[80], &[INTERNAL, NO_FLOATING_IP, RANGE, DENY]);
    let node = rig.add_node();
    rig.apply(&api).await;

    rig.apply(&web).await;

    assert_eq!(sources(&rig, &api, 80), ["VirtualNetwork"]);
    let port = web.ports[0].node_port.unwrap();
    assert!(rig.cloud.describe().contains(&format!("deny * {port} from * to {}\n", node.ip)));
}

#[tokio::test]
async fn the_nodes_in_gos_deny_all_rule_stay_in_it_and_new_ones_get_the_narrow_rule() {
    let mut rig = rig().await;
    let web = annotated("web", &[80], &[INTERNAL, NO_FLOATING_IP, RANGE, DENY]);
    let (old, leaving) = (rig.add_node(), rig.add_node());
    rig.apply(&web).await;
    rig.cloud.edit("networkSecurityGroups/nsg", |group| {
        let rule = &mut group["properties"]["securityRules"][1];
        rule["name"] = "k8s-azure-lb_deny-all_IPv4".into();
        rule["properties"]["destinationPortRanges"] = json!([]);
        rule["properties"]["destinationPortRange"] = "*".into();
    });
    rig.assert_settled().await;

    let new = rig.add_node();
    rig.remove_node(&leaving);
    rig.follow_nodes().await;

    let (rules, port) = (rig.cloud.describe(), web.ports[0].node_port.unwrap());
    assert!(rules.contains(&format!("deny * * from * to {}\n", old.ip)), "{rules}");
    assert!(rules.contains(&format!("deny * {port} from * to {}\n", new.ip)), "{rules}");
    rig.assert_settled().await;
    rig.delete(&web).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_destination_that_is_not_known_to_be_ours_stays() {
    let (rig, web) = (rig().await, annotated("web", &[80], &[INTERNAL, RANGE]));
    rig.add_node();
    rig.apply(&web).await;
    let (own, stranger) = (rig.balancer(&web).address, rig.cloud.launch().ip);
    let (vacant, distant) = ("10.225.7.7", "20.99.0.1");
    rig.cloud.edit("networkSecurityGroups/nsg", |group| {
        let rule = &mut group["properties"]["securityRules"][0]["properties"];
        rule["destinationAddressPrefix"] = json!(null);
        rule["destinationAddressPrefixes"] = json!([own, stranger, vacant, distant]);
    });

    rig.apply(&web).await;
    rig.delete(&web).await;

    let rules = rig.cloud.describe();
    assert!(rules.contains(&format!("to {stranger}, {vacant}, {distant}\n")), "{rules}");
}

#[tokio::test]
async fn an_invalid_service_without_floating_ip_is_not_opened_by_its_first_backend() {
    let (rig, web) =
        (rig().await, annotated("web", &[80], &[INTERNAL, NO_FLOATING_IP, RANGE, DENY]));
    rig.apply(&web).await;
    rig.put(&annotated("web", &[80], &[(RANGE.0, "all")]));
    rig.add_node();

    rig.follow_nodes().await;
    assert_eq!(sources(&rig, &web, 80), [""; 0]);

    rig.apply(&annotated("web", &[80], &[INTERNAL, NO_FLOATING_IP])).await;
    assert_eq!(sources(&rig, &web, 80), ["VirtualNetwork"]);
}
