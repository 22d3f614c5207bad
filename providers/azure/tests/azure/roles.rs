//! Roles with only the permissions that Go needs, and what our own role has to allow.

use cloud_api::{Lookup, Purpose};
use cloud_mocks::azure::{Kind, Role};
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use crate::{
    DENY, INTERNAL, LINK, add, add_nodes, annotated, follow_to_the_end, plain, reached, rig,
    rig_with,
};

#[tokio::test]
async fn a_role_that_suffices_for_go_serves_nodes_and_services_to_the_end() {
    let inner = [INTERNAL, DENY, LINK, ("azure-allowed-ip-ranges", "10.9.0.0/16")];
    for (role, vm_type, kind) in
        [(Role::go(), "standard", Kind::Plain), (Role::go_with_scale_sets(), "vmss", Kind::Uniform)]
    {
        let rig = rig_with(json!({ "vmType": vm_type })).await;
        rig.cloud.state().role = Some(role);
        let machines = add_nodes(&rig, kind, 4);
        let (nodes, instances) = (rig.cluster().nodes.clone(), rig.provider.instances().unwrap());
        let answers = instances.look_up(&nodes, Purpose::Initialise).await;
        assert!(answers.iter().all(|it| matches!(it, Ok(Lookup::Found(_)))), "{answers:?}");

        for service in [plain("web"), annotated("inner", &[80], &inner)] {
            rig.apply(&service).await;
            follow_to_the_end(&rig).await;
            assert_eq!(reached(&rig, &service).len(), 4);
            rig.delete(&service).await;
        }
        assert_eq!(rig.cloud.leftovers(), [""; 0]);

        rig.cloud.set_stopped(&machines[0], true);
        let answers = instances.look_up(&nodes, Purpose::Liveness).await;
        assert!(matches!(&answers[0], Ok(Lookup::Found(it)) if it.shut_down), "{answers:?}");
        tokio::time::resume();
    }
}

#[tokio::test]
async fn our_role_may_write_an_nsg_whose_rules_name_application_security_groups() {
    let rig = rig().await;
    let group = rig.cloud.put("applicationSecurityGroups/nodes", json!({}));
    rig.cloud.edit("networkSecurityGroups/nsg", |nsg| {
        let rule = json!({
            "protocol": "TCP", "access": "allow", "direction": "Inbound", "priority": 100,
            "sourceAddressPrefix": "*", "sourcePortRange": "*", "destinationPortRange": "22-22",
            "destinationApplicationSecurityGroups": [{ "id": group["id"] }],
        });
        add(nsg, "securityRules", json!({ "name": "ssh", "properties": rule }));
    });
    let theirs =
        || rig.cloud.get("networkSecurityGroups/nsg/securityRules/ssh")["properties"].take();
    let before = theirs();

    rig.apply(&plain("web")).await;

    assert_eq!(theirs(), before);
    let action = "Microsoft.Network/applicationSecurityGroups/joinNetworkSecurityRule/action";
    rig.cloud.state().role = Some(Role::controller().without(action));
    let error = rig.try_apply(&plain("api")).await.state.unwrap_err();
    assert_eq!(error.code(), Some("LinkedAuthorizationFailed"));
}
