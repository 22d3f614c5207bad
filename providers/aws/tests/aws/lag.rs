//! Eventual consistency: stale and out-of-order reads, and writes whose outcome is unknown.

use std::time::Duration;

use cloud_api::{Mode, Purpose, Scope, State, Tags, Want};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::tap::Fault;
use tokio::time::sleep;

use crate::scene::*;

const OFFICE: &str = "203.0.113.0/24";

/// A rig with `nodes` Nodes that all reads already show, on a fake whose reads lag from now on.
async fn lagging(seed: u64, nodes: usize) -> (Rig, Vec<cloud_mocks::cloud::Machine>) {
    if seed > 0 {
        tokio::time::resume();
    }
    let mut rig = crate::rig().await;
    let machines = (0..nodes).map(|_| rig.add_node()).collect();
    rig.make_harsh(Harshness { slow_states: Duration::ZERO, seed, ..Harshness::SEARCH }).await;
    (rig, machines)
}

#[tokio::test]
async fn source_ranges_that_are_dropped_and_put_back_leave_nothing_open() {
    for seed in 0..6 {
        let (rig, _) = lagging(seed, 1).await;
        let open = web(&[("type", ["", "nlb"][seed as usize % 2])]);
        for service in [from(&open, &[OFFICE]), open.clone(), from(&open, &[OFFICE])] {
            rig.apply(&service).await;
        }
        assert_eq!(sources(&rig, &open), [OFFICE], "seed {seed}");
    }
}

#[tokio::test]
async fn a_service_that_is_deleted_as_soon_as_it_has_its_address_leaves_nothing() {
    for seed in 0..6 {
        let (rig, _) = lagging(seed, 1).await;
        let web = web(&[("type", ["", "nlb"][seed as usize % 2])]);
        for _ in 0..2 {
            rig.apply(&web).await;
            rig.delete(&web).await;
            assert_eq!(rig.cloud.leftovers(), NOTHING, "seed {seed}");
        }
    }
}

#[tokio::test]
async fn nodes_that_leave_and_come_back_at_once_are_all_members() {
    for seed in 0..6 {
        let (rig, machines) = lagging(seed, 5).await;
        let web = web(&[("type", ["", "nlb"][seed as usize % 2])]);
        rig.apply(&web).await;
        sleep(Harshness::SEARCH.read_lag * 2).await;
        for backend in [false, true] {
            machines[1..].iter().for_each(|m| rig.edit_node(m, |node| node.backend = backend));
            rig.follow_nodes().await;
        }
        assert_eq!(reachable(&rig, &web), 5, "seed {seed}");
    }
}

#[tokio::test]
async fn no_read_makes_a_settled_service_be_written_again() {
    let (rig, _) = lagging(0, 2).await;
    let tuned = [CERTIFICATE, ("additional-resource-tags", "a=b"), ("healthcheck-interval", "20")];
    for (name, kind) in [("classic", ""), ("network", "nlb")] {
        let service = annotated(service(name, &[80]), &[("type", kind)]);
        rig.apply(&service).await;
        rig.apply(&from(&annotated(service, &tuned), &[OFFICE])).await;
    }
    rig.cloud.tap().forget();

    for _ in 0..25 {
        rig.settle(&rig.uids()).await;
        sleep(Duration::from_secs(15)).await;
    }

    assert_eq!(rig.cloud.tap().writes(), []);
}

#[tokio::test]
async fn a_write_of_unknown_outcome_is_undone_though_no_read_shows_it() {
    let (mut rig, _) = scene("").await;
    lag(&mut rig, Duration::from_secs(300)).await;
    let narrow = from(&web(&[]), &[OFFICE]);
    rig.apply(&narrow).await;
    let settled = rig.cloud.snapshot();
    for (operation, edited) in [
        ("AuthorizeSecurityGroupIngress", web(&[])),
        ("RevokeSecurityGroupIngress", from(&narrow, &["198.51.100.0/24"])),
        (
            "ModifyLoadBalancerAttributes",
            annotated(narrow.clone(), &[("connection-idle-timeout", "9")]),
        ),
        ("DeleteLoadBalancerListeners", annotated(narrow.clone(), &[CERTIFICATE])),
    ] {
        rig.cloud.tap().fail(operation, 99, Fault::LoseReply);
        rig.try_apply(&edited).await.state.unwrap_err();
        rig.cloud.tap().heal();
        assert_ne!(rig.cloud.snapshot(), settled);

        rig.apply(&narrow).await;

        assert_eq!(rig.cloud.snapshot(), settled, "after {operation}");
    }
}

#[tokio::test]
async fn a_load_balancer_that_may_have_been_made_holds_the_deletion_until_reads_show_it() {
    let (mut rig, _) = scene("").await;
    lag(&mut rig, Duration::from_secs(300)).await;
    rig.cloud.tap().fail("CreateLoadBalancer", 4, Fault::LoseReply);
    rig.try_apply(&web(&[NLB])).await.state.unwrap_err();

    rig.delete(&web(&[NLB])).await;

    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn a_new_leader_waits_for_the_load_balancer_that_the_status_names() {
    let (mut rig, _) = scene("").await;
    lag(&mut rig, Duration::from_secs(300)).await;
    rig.apply(&web(&[])).await;
    rig.restart().await;
    rig.cloud.tap().forget();
    let mut absent = web(&[]);
    absent.want = Want::Absent;

    for service in [web(&[NLB]), absent] {
        let due = [rig.put(&service)];
        let reports = rig.sync(&due, Mode::Apply, Scope::Everything).await;
        assert!(matches!(reports[&due[0]].state, Ok(State::Pending(_))), "{reports:?}");
    }

    assert_eq!(rig.cloud.tap().writes(), []);
    rig.delete(&web(&[])).await;
    assert_eq!(rig.cloud.leftovers(), NOTHING);
}

#[tokio::test]
async fn an_instance_that_ec2_does_not_list_yet_is_not_gone_and_joins_once_it_is_listed() {
    let (mut rig, _) = scene("").await;
    lag(&mut rig, Duration::from_secs(20)).await;
    rig.apply(&web(&[NLB])).await;
    let machine = rig.add_node();
    look_up(&rig, cloud_api::Node::new(id(&machine)), Purpose::Liveness).await.unwrap_err();

    follow_nodes_to_the_end(&rig).await;

    assert_eq!(reachable(&rig, &web(&[])), 2);
}

#[tokio::test]
async fn routes_and_instance_tags_that_no_read_shows_are_removed() {
    let (mut rig, machine) = scene("").await;
    rig.add_node();
    lag(&mut rig, Duration::from_secs(300)).await;
    give_pods(&rig, &machine, &["10.244.0.0/24"]);
    route(&rig).await.unwrap();
    assert_eq!(route(&rig).await.unwrap().changes, []);
    let (nodes, tags) = (rig.cluster().nodes.clone(), Tags::from([("team".into(), "web".into())]));
    let tagger = rig.provider.instance_tags().unwrap();
    tagger.add(&nodes, &tags, Mode::Apply).await;
    assert!(rig.cloud.instance_tags(&machine).contains_key("team"));

    tagger.remove(&nodes, &tags, Mode::Apply).await;
    rig.remove_node(&machine);
    route(&rig).await.unwrap();

    assert!(!rig.cloud.instance_tags(&machine).contains_key("team"));
    assert_eq!(rig.cloud.destinations("rtb-private"), NOTHING);
}

#[tokio::test]
async fn a_new_leader_removes_no_path_for_one_that_only_a_stale_read_shows() {
    for kind in ["", "nlb"] {
        let (mut rig, machines) = lagging(kind.len() as u64, 2).await;
        lag(&mut rig, Duration::from_secs(300)).await;
        let open = web(&[("type", kind)]);
        rig.apply(&from(&open, &[OFFICE, "0.0.0.0/0"])).await;
        sleep(Duration::from_secs(400)).await;
        rig.edit_node(&machines[0], |node| node.backend = false);
        rig.apply(&open).await;
        rig.restart().await;
        rig.edit_node(&machines[0], |node| node.backend = true);
        rig.edit_node(&machines[1], |node| node.backend = false);

        rig.apply(&from(&open, &[OFFICE])).await;

        assert_eq!((sources(&rig, &open), reachable(&rig, &open)), (vec![OFFICE.into()], 1));
    }
}

#[tokio::test]
async fn a_new_leader_does_not_replace_a_classic_listener_that_has_been_replaced_already() {
    let (mut rig, _) = scene("").await;
    rig.apply(&web(&[])).await;
    lag(&mut rig, Duration::from_secs(300)).await;
    rig.apply(&web(&[CERTIFICATE])).await;
    rig.restart().await;
    rig.cloud.tap().forget();

    rig.apply(&web(&[CERTIFICATE])).await;

    assert_eq!(rig.cloud.tap().count("DeleteLoadBalancerListeners"), 0);
}
