//! The order of writes, when targets become healthy and when node ports are reassigned.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Impact, Mode, Scope, Service, State, TrafficPolicy};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::inspect::{Inspect, Tampering};
use tokio::time::{Instant, sleep};

use crate::scene::*;

const WARM_UP: Duration = Duration::from_secs(90);

fn on_node_port(mut service: Service, port: u16) -> Service {
    service.ports[0].node_port = Some(port);
    service
}

/// A rig with an NLB in service. It fails the test if a write leaves the NLB's port without a Node.
async fn serving() -> (Rig, cloud_mocks::cloud::Machine) {
    let (rig, machine) = scene("").await;
    rig.cloud.set_slow_states(WARM_UP);
    let started = Instant::now();
    rig.apply(&web(&[NLB])).await;
    assert!(started.elapsed() < Duration::from_secs(1), "the address waited for a slow state");
    sleep(WARM_UP).await;
    let (cloud, uid) = (Arc::downgrade(&rig.cloud), web(&[]).uid);
    rig.cloud.tap().observe(move |call| {
        let balancer = cloud.upgrade().unwrap().balancer(uid.as_str()).unwrap();
        assert!(!balancer.listeners[&80].reachable.is_empty(), "no Node is reached after {call:?}");
    });
    (rig, machine)
}

#[tokio::test]
async fn a_probe_changes_in_place_and_loses_no_request() {
    let (rig, _) = serving().await;
    let mut local = web(&[NLB]);
    local.traffic_policy = TrafficPolicy::Local { health_check_port: 32000 };

    for (service, has) in [
        (web(&[NLB, ("healthcheck-interval", "5")]), "IntervalSeconds=5"),
        (local, "CheckProtocol=HTTP"),
        (web(&[NLB]), "CheckProtocol=TCP"),
    ] {
        rig.apply(&service).await;
        assert_has(&rig, &[has]);
    }

    assert_eq!(rig.cloud.tap().count("CreateTargetGroup"), 1);
}

#[tokio::test]
async fn a_target_group_whose_probe_has_changed_is_found_after_its_load_balancer_has_gone() {
    let (mut rig, _) = scene("").await;
    rig.apply(&web(&[NLB, ("healthcheck-interval", "77"), ("healthcheck-protocol", "https")]))
        .await;
    rig.apply(&web(&[NLB])).await;
    rig.cloud.delete_balancers();
    rig.restart().await;
    rig.delete(&web(&[NLB])).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn a_listener_moves_once_its_new_target_group_is_in_service_and_ranges_narrow_at_once() {
    let (rig, _) = serving().await;
    let moved = from(&on_node_port(web(&[NLB]), 30081), &["203.0.113.0/24"]);
    let due = [rig.put(&moved)];
    let planned = rig.sync(&due, Mode::DryRun, Scope::Everything).await.remove(&due[0]).unwrap();
    let listener = planned.changes.iter().find(|change| change.kind == "listener").unwrap();
    assert_eq!(listener.impact, Impact::InterruptsTraffic);

    let first = rig.sync(&due, Mode::Apply, Scope::Everything).await.remove(&due[0]).unwrap();

    assert!(matches!(first.state, Ok(State::Pending(_))), "{first:?}");
    assert_eq!(sources(&rig, &moved), ["203.0.113.0/24"]);
    rig.apply(&moved).await;
    assert_eq!((count(&rig, "Port=30080"), count(&rig, "Port=30081")), (0, 1));
    assert!(rig.cloud.rules(NODES).iter().all(|rule| !rule.contains("30080")));
}

#[tokio::test]
async fn a_listener_does_not_wait_for_targets_that_are_probed_only_once_it_uses_them() {
    let (rig, _) = scene("").await;
    rig.cloud.set_slow_states(WARM_UP);
    rig.cloud.probe_attached_groups_only();
    rig.apply(&web(&[NLB])).await;
    sleep(WARM_UP).await;
    let due = [rig.put(&on_node_port(web(&[NLB]), 30081))];

    let report = rig.sync(&due, Mode::Apply, Scope::Everything).await.remove(&due[0]).unwrap();

    assert!(matches!(report.state, Ok(State::Ready(_))), "{report:?}");
    assert_eq!(count(&rig, "Port=30080"), 0);
}

#[tokio::test]
async fn the_last_node_in_service_leaves_once_its_successor_is_in_service() {
    let (rig, old) = serving().await;
    let new = rig.add_node();
    rig.remove_node(&old);

    follow_nodes_to_the_end(&rig).await;

    assert!(rig.balancer(&web(&[])).listeners[&80].members.iter().eq([&new.node_name]));
}

#[tokio::test]
async fn a_node_port_that_changes_hands_admits_the_clients_of_its_new_owner_and_no_others() {
    let (mut rig, _) = scene("").await;
    let nlb = |name, port| on_node_port(annotated(service(name, &[80]), &[NLB]), port);
    for range in ["0.0.0.0/0", "203.0.113.0/24"] {
        for order in [&[&[0][..], &[1]][..], &[&[1], &[0]], &[&[0, 1]]] {
            rig.apply(&nlb("blue", 30080)).await;
            let both = [nlb("blue", 30081), from(&nlb("green", 30080), &[range])];
            let uids = both.each_ref().map(|service| rig.put(service));

            for due in order {
                rig.settle(&due.iter().map(|&n| uids[n].clone()).collect::<Vec<_>>()).await;
                if due.contains(&1) {
                    assert_eq!(sources(&rig, &both[1]), [range], "{order:?}");
                }
            }

            assert_eq!(
                both.each_ref().map(|service| reachable(&rig, service)),
                [1, 1],
                "{order:?}"
            );
            rig.assert_settled().await;
            rig.delete(&both[0]).await;
            assert_eq!(sources(&rig, &both[1]), [range], "{order:?}");
            rig.delete(&both[1]).await;
            assert_eq!(rig.cloud.leftovers(), NOTHING);
        }
    }
}

#[tokio::test]
async fn a_shared_rule_survives_its_last_user_leaving_while_the_next_arrives() {
    let (rig, _) = scene("ElbSecurityGroup = sg-shared").await;
    rig.cloud.add_group("sg-shared", &[]);
    rig.cloud.tap().set_latency(Duration::from_millis(50));
    let [leaving, arriving] = ["leaving", "arriving"].map(|name| service(name, &[80]));
    for delay in (0..600).step_by(25) {
        rig.apply(&leaving).await;

        tokio::join!(rig.apply(&arriving), async {
            sleep(Duration::from_millis(delay)).await;
            rig.delete(&leaving).await;
        });

        assert_eq!(reachable(&rig, &arriving), 1, "after {delay} ms");
        rig.delete(&arriving).await;
    }
}

#[tokio::test]
async fn the_clean_up_of_a_service_spares_the_target_group_of_its_namesake() {
    let (rig, _) = scene("").await;
    rig.apply(&web(&[NLB])).await;
    let mut again = web(&[NLB]);
    again.uid = service("again", &[]).uid;
    rig.put(&again);

    rig.delete(&web(&[NLB])).await;
    rig.apply(&again).await;

    assert_eq!(reachable(&rig, &again), 1);
    rig.delete(&again).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn a_new_classic_load_balancer_gets_the_proxy_policy_before_its_members_and_tags_last() {
    let (rig, _) = scene("").await;
    let position = |operation: &str| {
        rig.cloud.tap().writes().iter().position(|c| c.operation == operation).unwrap()
    };
    rig.apply(&web(&[("proxy-protocol", "*")])).await;
    assert!(
        position("SetLoadBalancerPoliciesForBackendServer")
            < position("RegisterInstancesWithLoadBalancer")
    );

    rig.apply(&web(&[CERTIFICATE, ("additional-resource-tags", "a=b")])).await;

    assert!(
        position("CreateLoadBalancerListeners") < position("CreateTags").min(position("AddTags"))
    );
}

#[tokio::test]
async fn a_firewall_that_was_opened_is_closed_before_listeners_and_members_come_back() {
    for kind in ["", "nlb"] {
        for loss in [Tampering::DropListeners, Tampering::DropMembers] {
            let (mut rig, _) = scene("").await;
            let service = from(&web(&[("type", kind)]), &["203.0.113.0/24"]);
            rig.apply(&service).await;
            rig.cloud.tamper(service.uid.as_str(), Tampering::Open);
            rig.cloud.tamper(service.uid.as_str(), loss);
            rig.restart().await;
            let (cloud, uid) = (Arc::downgrade(&rig.cloud), service.uid.clone());
            rig.cloud.tap().observe(move |call| {
                let balancer = cloud.upgrade().unwrap().balancer(uid.as_str()).unwrap();
                let mut serving = balancer.listeners.values().filter(|it| !it.members.is_empty());
                let is_open = serving.any(|listener| listener.sources.contains("0.0.0.0/0"));
                assert!(!is_open, "{kind} after {loss:?}: open to all after {call:?}");
            });

            rig.apply(&service).await;

            assert_eq!(sources(&rig, &service), ["203.0.113.0/24"]);
            assert_eq!(reachable(&rig, &service), 1);
            tokio::time::resume();
        }
    }
}

#[tokio::test]
async fn a_new_rule_that_somebody_widens_is_made_again_before_the_wide_one_goes() {
    for kind in ["", "nlb"] {
        let (mut rig, _) = scene("").await;
        rig.make_harsh(Harshness::SEARCH).await;
        sleep(Harshness::SEARCH.read_lag * 2).await;
        let service = from(&web(&[("type", kind)]), &["203.0.113.0/24"]);
        let written = Instant::now();
        rig.apply(&service).await;
        rig.cloud.tamper(service.uid.as_str(), Tampering::Open);
        let (cloud, uid) = (Arc::downgrade(&rig.cloud), service.uid.clone());
        rig.cloud.tap().observe(move |call| {
            let balancer = cloud.upgrade().unwrap().balancer(uid.as_str()).unwrap();
            let is_closed = balancer.listeners.values().any(|it| it.sources.is_empty());
            assert!(!is_closed, "{kind}: closed to all after {call:?}");
        });

        while sources(&rig, &service) == ["0.0.0.0/0"] {
            assert!(written.elapsed() < Harshness::SEARCH.read_lag, "{kind}: it stays open");
            sleep(Duration::from_secs(15)).await;
            rig.apply(&service).await;
        }

        assert_eq!(sources(&rig, &service), ["203.0.113.0/24"]);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_rule_that_somebody_widens_just_before_the_deletion_is_not_left() {
    for seed in 0..8 {
        let (mut rig, _) = scene("").await;
        rig.make_harsh(Harshness { seed, ..Harshness::SEARCH }).await;
        sleep(Harshness::SEARCH.read_lag * 2).await;
        let service = from(&web(&[("type", "nlb")]), &["203.0.113.0/24"]);
        rig.apply(&service).await;
        rig.cloud.tamper(service.uid.as_str(), Tampering::Open);

        rig.delete(&service).await;

        let mut left = rig.cloud.facts();
        left.retain(|fact| fact.contains(&service.uid.cloud_name()));
        assert!(left.is_empty(), "seed {seed}: {left:?}");
        tokio::time::resume();
    }
}
