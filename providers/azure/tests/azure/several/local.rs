//! The dedicated backend pools of `Local` Services.

use std::sync::Arc;

use cloud_api::{Address, AddressKind, EndpointState, IpFamily, Membership, Survey};
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use super::{local, names, on, pools, refusal, run_pods, two};
use crate::{NO_FLOATING_IP, follow_to_the_end, plain, reached, rig_with};

#[tokio::test]
async fn the_pool_follows_the_endpoints_to_the_nodes_of_any_load_balancer() {
    let (mut rig, [first, second]) = two().await;
    let web = local(on("web", "prod", &[NO_FLOATING_IP]));
    rig.apply(&on("api", "blue", &[])).await;
    run_pods(&rig, &web, &[&first]);
    rig.apply(&web).await;
    assert_eq!(pools(&rig, "prod"), ["default-web"]);
    assert_eq!(reached(&rig, &web), names(&[&first]));

    for machines in [&[&first, &second][..], &[&second], &[], &[&first]] {
        run_pods(&rig, &web, machines);
        follow_to_the_end(&rig).await;

        assert_eq!(reached(&rig, &web), names(machines));
        let nsg = rig.cloud.get("networkSecurityGroups/nsg").to_string();
        assert_eq!(nsg.contains(&second.ip), machines.contains(&&second));
    }
    let balancers = rig.provider.load_balancers().unwrap();
    assert_eq!(balancers.membership(&web), Membership::EndpointNodes);
    assert_eq!(balancers.membership(&plain("api")), Membership::Nodes);
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_node_stays_until_its_pod_has_ended_and_all_are_members_while_that_is_not_known() {
    let ((rig, [first, second]), web) = (two().await, local(plain("web")));
    run_pods(&rig, &web, &[&first]);
    rig.edit(|cluster| {
        let endpoints = cluster.endpoints.get_mut(&web.uid).unwrap();
        Arc::make_mut(endpoints)[0].state = EndpointState::Terminating;
    });
    rig.apply(&web).await;
    assert_eq!(reached(&rig, &web), names(&[&first]));

    rig.edit(|cluster| cluster.endpoints.clear());
    follow_to_the_end(&rig).await;

    assert_eq!(reached(&rig, &web), names(&[&first, &second]));
}

#[tokio::test]
async fn a_change_of_the_traffic_policy_fills_the_new_pool_before_the_rule_leads_to_it() {
    let ((rig, [first, _]), web) = (two().await, local(plain("web")));
    run_pods(&rig, &web, &[&first]);
    rig.apply(&web).await;
    let (cloud, uid) = (Arc::downgrade(&rig.cloud), web.uid.clone());
    rig.cloud.tap().observe(move |call| {
        let balancer = cloud.upgrade().unwrap().balancer(uid.as_str()).unwrap();
        assert!(balancer.listeners[&80].reachable.contains(&first.node_name), "{call:?}");
    });

    rig.apply(&plain("web")).await;
    assert_eq!(pools(&rig, "prod"), ["prod"]);
    rig.apply(&web).await;
    assert_eq!(pools(&rig, "prod"), ["prod", "default-web"]);
    assert_eq!(reached(&rig, &web).len(), 1);
}

#[tokio::test]
async fn each_family_has_a_pool_and_both_go_with_the_service() {
    let ((rig, [first, _]), mut web) = (two().await, local(on("web", "prod", &[])));
    let ipv6 = Address::new(AddressKind::InternalIp, "fd00:224::1:0");
    rig.edit_node(&first, |node| node.addresses.push(ipv6));
    web.ip_families.push(IpFamily::V6);
    rig.apply(&on("api", "prod", &[])).await;
    run_pods(&rig, &web, &[&first]);

    rig.apply(&web).await;
    let pool = rig.cloud.get("loadBalancers/prod/backendAddressPools/default-web-ipv6");
    assert!(pool.to_string().contains("fd00:224::1:0"), "{pool}");
    rig.delete(&web).await;

    assert_eq!(pools(&rig, "prod"), ["prod"]);
}

#[tokio::test]
async fn a_draining_node_is_set_down_only_for_the_services_that_can_do_without_it() {
    let (rig, [first, second]) = two().await;
    let [web, api] = ["web", "api"].map(|name| local(on(name, "prod", &[])));
    run_pods(&rig, &web, &[&first, &second]);
    run_pods(&rig, &api, &[&second]);
    rig.settle(&[rig.put(&web), rig.put(&api)]).await;

    rig.edit_node(&second, |node| node.draining = true);
    rig.edit(|it| drop(it.last_serving.insert(api.uid.clone(), [second.node_name.clone()].into())));
    follow_to_the_end(&rig).await;

    assert_eq!([reached(&rig, &web), reached(&rig, &api)], [names(&[&first]), names(&[&second])]);
}

#[tokio::test]
async fn a_pool_name_that_is_taken_or_too_long_is_refused() {
    let (rig, _) = two().await;
    let named = |namespace: &str, name: &str| {
        let mut service = local(on(name, "prod", &[]));
        service.namespace = namespace.into();
        service
    };
    rig.apply(&named("a-b", "c")).await;

    assert!(refusal(&rig, &named("a", "b-c")).await.contains("a-b-c, which is taken by the rule"));
    assert!(refusal(&rig, &named("prod", "ipv6")).await.contains("the cluster's Services share"));
    assert!(
        refusal(&rig, &named(&"n".repeat(40), &"s".repeat(40))).await.contains("longer than 80")
    );
    rig.delete(&named("a", "b-c")).await;
    assert_eq!(pools(&rig, "prod"), ["a-b-c"]);
}

#[tokio::test]
async fn going_back_to_one_load_balancer_takes_the_pool_away() {
    let ((mut rig, _), web) = (two().await, local(plain("web")));
    rig.apply(&web).await;
    super::reconfigure(&mut rig, &[]).await;

    rig.apply(&web).await;

    assert_eq!(pools(&rig, "prod"), ["prod"]);
    assert_eq!(reached(&rig, &web).len(), 2);
}

#[tokio::test]
async fn a_pool_that_go_left_behind_is_an_orphan_and_keeps_no_load_balancer() {
    let rig = rig_with(super::keys(&[("prod", json!({})), ("blue", json!({}))])).await;
    rig.add_node();
    let web = local(on("web", "blue", &[]));
    rig.apply(&web).await;
    rig.cloud.edit("loadBalancers/blue", |balancer| {
        crate::add(balancer, "backendAddressPools", json!({ "name": "default-gone" }));
    });

    let survey = Survey::new((*rig.cluster()).clone());
    let orphans = rig.provider.inspector().unwrap().orphans(&survey).await.unwrap();
    assert!(matches!(&orphans[..], [pool] if pool.name == "default-gone"), "{orphans:?}");

    rig.delete(&web).await;
    assert_eq!(rig.cloud.leftovers(), [""; 0]);
}
