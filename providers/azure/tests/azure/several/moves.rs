//! A Service that goes from one load balancer to another.

use cloud_api::{Impact, IpFamily, Mode, Scope};
use cloud_mocks::cloud::MockCloud;
use serde_json::json;

use super::{add_to_set, home, keys, local, names, on, pools, refusal, run_pods, two};
use crate::{
    DENY, INTERNAL, LINK, NO_FLOATING_IP, annotated, follow_to_the_end, plain, reached, rig_with,
    sources,
};

const RANGE: (&str, &str) = ("azure-allowed-ip-ranges", "10.9.0.0/16");

#[tokio::test]
async fn a_service_keeps_its_addresses_and_its_sources() {
    for (more, is_dual, expected) in [
        (&[RANGE][..], true, "blue"),
        (&[RANGE, NO_FLOATING_IP], false, "blue"),
        (&[RANGE, INTERNAL], true, "blue-internal"),
        (&[RANGE, INTERNAL, DENY, LINK], false, "blue-internal"),
    ] {
        let (mut rig, [_, second]) = two().await;
        let [before, after] = ["prod", "blue"].map(|balancer| {
            let mut web = on("web", balancer, more);
            web.ip_families.extend(is_dual.then_some(IpFamily::V6));
            web
        });
        // It takes the lowest private address, which is free again when `web` moves.
        let gone = on("gone", "prod", &[INTERNAL]);
        rig.apply(&gone).await;
        let addresses = rig.apply(&before).await.state;
        rig.delete(&gone).await;

        assert_eq!(rig.apply(&after).await.state, addresses, "{more:?}");

        assert_eq!(home(&rig, &after), expected);
        assert!(reached(&rig, &after).contains(&second.node_name));
        assert_eq!(sources(&rig, &after, 80), [RANGE.1]);
        assert!(rig.cloud.tap().calls().iter().all(|call| call.status != 400), "{more:?}");
        rig.assert_settled().await;
        rig.delete(&after).await;
        assert_eq!(rig.cloud.leftovers(), [""; 0]);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn the_new_pool_is_filled_before_the_old_load_balancer_lets_go() {
    let (rig, [first, _]) = two().await;
    let web = local(on("web", "prod", &[]));
    run_pods(&rig, &web, &[&first]);
    rig.settle(&[on("a", "prod", &[]), on("b", "blue", &[]), web.clone()].map(|it| rig.put(&it)))
        .await;
    follow_to_the_end(&rig).await;
    rig.cloud.tap().forget();

    rig.apply(&local(on("web", "blue", &[]))).await;

    let writes: Vec<_> = rig.cloud.tap().writes().into_iter().map(|call| call.target).collect();
    assert_eq!(writes, ["blue", "default-web", "prod", "blue"]);
    assert_eq!(reached(&rig, &web), names(&[&first]));
    assert_eq!(pools(&rig, "prod"), ["prod"]);
}

#[tokio::test]
async fn a_service_stays_while_its_load_balancer_takes_it_however_full_that_is() {
    let (rig, _) = two().await;
    for name in ["web", "a", "b"] {
        rig.apply(&on(name, "prod", &[])).await;
    }

    for web in [on("web", "blue,prod", &[]), plain("web")] {
        assert_eq!(rig.apply(&web).await.changes, []);
    }
}

#[tokio::test]
async fn two_services_can_change_places() {
    let (mut rig, _) = two().await;
    let put = |a, b| [rig.put(&on("a", a, &[INTERNAL])), rig.put(&on("b", b, &[INTERNAL]))];
    let before = rig.settle(&put("prod", "blue")).await;

    let after = rig.settle(&put("blue", "prod")).await;

    assert!(before.iter().all(|(uid, report)| after[uid].state == report.state), "{after:?}");
    assert_eq!(home(&rig, &plain("a")), "blue-internal");
    follow_to_the_end(&rig).await;
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_new_service_does_not_take_the_private_address_of_one_that_moves() {
    let (rig, _) = two().await;
    let address = rig.apply(&on("web", "prod", &[INTERNAL])).await.state;
    rig.apply(&on("stays", "prod", &[INTERNAL])).await;
    let due = [on("web", "blue", &[INTERNAL]), on("new", "prod", &[INTERNAL])];

    let reports = rig.settle(&due.each_ref().map(|service| rig.put(service))).await;

    assert_eq!(reports[&due[0].uid].state, address);
    assert!(reports[&due[1].uid].state.is_ok());
}

#[tokio::test]
async fn a_move_that_would_end_the_traffic_for_good_is_refused() {
    let rig = rig_with(keys(&[("prod", json!({})), ("blue", json!({}))])).await;
    add_to_set(&rig, "prod");
    rig.apply(&on("other", "prod", &[])).await;
    rig.apply(&on("web", "prod", &[])).await;
    let moved = on("web", "blue", &[]);
    assert!(refusal(&rig, &moved).await.contains("no Node belongs to the load balancer blue"));

    add_to_set(&rig, "blue");
    let mut sharer = annotated("sharer", &[443], &[]);
    sharer.load_balancer_ip = Some(rig.balancer(&moved).address);
    rig.apply(&sharer).await;
    assert!(refusal(&rig, &moved).await.contains("shares its frontend"));

    rig.delete(&sharer).await;
    rig.delete(&plain("other")).await;
    rig.cloud.edit("loadBalancers/prod", |balancer| {
        crate::add(balancer, "backendAddressPools", json!({ "name": "Theirs" }));
    });
    assert!(refusal(&rig, &moved).await.contains("has to stay, and needs a frontend"));
}

#[tokio::test]
async fn a_plan_says_that_a_move_interrupts_traffic_and_keeps_the_address() {
    let (rig, _) = two().await;
    for more in [&[][..], &[INTERNAL]] {
        let name = format!("web-{}", more.len());
        let addresses = rig.apply(&on(&name, "prod", more)).await.state;
        let uid = rig.put(&on(&name, "blue", more));

        let planned = rig.sync(std::slice::from_ref(&uid), Mode::DryRun, Scope::Everything).await;

        let has = |impact| planned[&uid].changes.iter().any(|change| change.impact == impact);
        assert!(has(Impact::InterruptsTraffic) && !has(Impact::ChangesAddress), "{planned:?}");
        assert_eq!(planned[&uid].state, addresses);
    }
}
