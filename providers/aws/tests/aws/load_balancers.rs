//! Classic load balancers and NLBs, beyond the provider-neutral guarantees.

use std::time::Duration;

use cloud_api::{Mode, Scope, TrafficPolicy};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};

use crate::rig;
use crate::scene::*;

#[tokio::test]
async fn both_kinds_are_made_changed_and_deleted_under_our_policy_while_reads_lag() {
    let mut rig = rig().await;
    let machine = rig.add_node();
    rig.cloud.set_page_size(1);
    lag(&mut rig, Duration::from_millis(1500)).await;
    for kind in ["", "nlb"] {
        rig.apply(&annotated(service("web", &[80]), &[("type", kind)])).await;
        let mut web = annotated(
            service("web", &[80, 443]),
            &[
                ("type", kind),
                ("ssl-cert", "arn:aws:acm:us-east-1:123456789012:certificate/1"),
                ("ssl-ports", " 443 "),
                ("ssl-negotiation-policy", "ELBSecurityPolicy-TLS-1-2-2017-01"),
                ("proxy-protocol", "*"),
                ("cross-zone-load-balancing-enabled", "true"),
                ("additional-resource-tags", "team=web"),
            ],
        );
        web.traffic_policy = TrafficPolicy::Local { health_check_port: 32000 };
        web.source_ranges = vec!["203.0.113.0/24".into()];

        rig.apply(&web).await;

        let listeners = rig.balancer(&web).listeners;
        assert_eq!(listeners.len(), 2);
        for listener in listeners.values() {
            assert_eq!(Vec::from_iter(&listener.reachable), [&machine.node_name]);
            assert_eq!(Vec::from_iter(&listener.sources), ["203.0.113.0/24"]);
        }
        tokio::time::sleep(Duration::from_secs(2)).await;
        rig.assert_settled().await;
        rig.delete(&web).await;
        assert_eq!(rig.cloud.leftovers(), [""; 0]);
    }
}

#[tokio::test]
async fn a_half_made_load_balancer_leaves_nothing_even_if_its_type_and_ports_change() {
    let mut rig = rig().await;
    rig.add_node();
    for (kind, other) in [("", "nlb"), ("nlb", "")] {
        rig.cloud.tap().fail("CreateLoadBalancer", 1, Fault::Refuse(Refusal::Quota));
        assert!(
            rig.try_apply(&annotated(service("web", &[80]), &[("type", kind)]))
                .await
                .state
                .is_err()
        );
        assert_ne!(rig.cloud.leftovers(), [""; 0]);
        rig.restart().await;

        rig.delete(&annotated(service("web", &[443]), &[("type", other)])).await;

        assert_eq!(rig.cloud.leftovers(), [""; 0]);
    }
}

#[tokio::test]
async fn subnets_shared_with_another_cluster_are_used_and_its_own_is_not() {
    let rig = rig().await;
    rig.apply(&service("web", &[80])).await;
    let text = rig.cloud.describe();
    assert_eq!(
        [0, 1, 2, 3, 4].map(|n| text.contains(&format!("subnet-000{n}"))),
        [false, true, true, true, false]
    );
}

#[tokio::test]
async fn the_companions_of_a_load_balancer_that_vanished_are_deleted() {
    let (mut rig, _) = scene("NLBSecurityGroupMode = Managed").await;
    for service in [web(&[]), web(&[NLB])] {
        rig.apply(&service).await;
        rig.cloud.delete_balancers();
        rig.restart().await;
        rig.delete(&service).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING);
    }
}

#[tokio::test]
async fn a_network_probe_takes_a_timeout_or_a_threshold_that_changes_alone() {
    let (rig, _) = scene("").await;
    rig.apply(&web(&[NLB])).await;
    rig.apply(&web(&[NLB, ("healthcheck-timeout", "4")])).await;
    rig.apply(&web(&[NLB, ("healthcheck-timeout", "4"), ("healthcheck-unhealthy-threshold", "9")]))
        .await;
    assert_has(&rig, &["TimeoutSeconds=4", "UnhealthyThresholdCount=9"]);
    assert_eq!(rig.cloud.tap().count("CreateTargetGroup"), 1);
}

#[tokio::test]
async fn a_new_target_group_inherits_the_attributes_of_the_one_it_replaces() {
    let (rig, _) = scene("").await;
    rig.apply(&web(&[NLB, ("target-group-attributes", "proxy_protocol_v2.enabled=true")])).await;
    rig.apply(&web(&[NLB, CERTIFICATE, ("backend-protocol", "ssl")])).await;
    assert_has(&rig, &["setting Protocol=TLS", "proxy_protocol_v2.enabled=true"]);
    assert_eq!(count(&rig, "Port=30080"), 1);
}

#[tokio::test]
async fn tags_are_split_at_the_first_equals_sign_and_reach_a_live_load_balancer() {
    let (rig, _) = scene("").await;
    rig.apply(&web(&[NLB, ("additional-resource-tags", "team=web")])).await;
    rig.apply(&web(&[NLB, ("additional-resource-tags", "team=a=b, tier=1")])).await;
    // The load balancer, its listener and its target group.
    assert_eq!(["team=a=b", "tier=1", "team=web"].map(|tag| count(&rig, tag)), [3, 3, 0]);
}

#[tokio::test]
async fn the_kind_is_not_guessed_from_the_hostname() {
    let (mut rig, _) = scene("").await;
    rig.cloud.set_domain("amazonaws.com.cn");
    for (service, misnamed) in [(web(&[]), web(&[NLB])), (web(&[NLB]), web(&[]))] {
        rig.apply(&service).await;
        rig.apply(&service).await;
        rig.assert_settled().await;
        rig.delete(&misnamed).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING);
    }
}

#[tokio::test]
async fn a_changed_scheme_or_network_subnet_gets_a_warning_and_no_write() {
    let (rig, _) = scene("").await;
    let (internal, moved) = (("internal", "true"), ("subnets", "subnet-0001"));
    for (kind, edit) in [("", internal), ("nlb", internal), ("nlb", moved)] {
        rig.apply(&web(&[("type", kind)])).await;
        let report = rig.apply(&web(&[("type", kind), edit])).await;
        assert_eq!((reasons(&report), &report.changes), (vec!["ImmutableSetting"], &vec![]));
        rig.delete(&web(&[])).await;
    }
}

#[tokio::test]
async fn a_draining_target_counts_as_absent() {
    let (mut rig, _) = scene("").await;
    let machine = rig.add_node();
    rig.apply(&web(&[NLB])).await;
    rig.remove_node(&machine);
    rig.follow_nodes().await;
    rig.assert_settled().await;
    rig.join(&machine);
    rig.follow_nodes().await;
    assert_eq!(rig.balancer(&web(&[])).listeners[&80].members.len(), 2);
}

#[tokio::test]
async fn a_stopped_instance_holds_no_address_back_and_joins_once_it_runs() {
    let (rig, machine) = scene("").await;
    rig.cloud.set_stopped(&machine, true);
    let delay = rig.apply(&web(&[NLB])).await.members_due.unwrap();
    rig.cloud.set_stopped(&machine, false);
    tokio::time::sleep(delay).await;
    let reports = rig.sync(&rig.uids(), Mode::Apply, Scope::Members).await;
    assert_eq!(reports[&web(&[]).uid].members_due, None);
    assert_eq!(rig.balancer(&web(&[])).listeners[&80].reachable.len(), 1);
}

#[tokio::test]
async fn only_the_labels_that_select_nodes_concern_a_service() {
    let (rig, _) = scene("").await;
    let labels = |service| rig.provider.load_balancers().unwrap().node_labels(&service).unwrap();
    assert_eq!(labels(web(&[])), NOTHING);
    assert_eq!(labels(web(&[("target-node-labels", "pool=edge,gpu")])), ["gpu", "pool"]);
}

#[tokio::test]
async fn more_than_a_hundred_targets_join_in_several_calls() {
    let (rig, _) = scene("").await;
    (0..149).for_each(|_| drop(rig.add_node()));
    rig.apply(&web(&[NLB])).await;
    assert_eq!((reachable(&rig, &web(&[])), rig.cloud.tap().count("RegisterTargets")), (150, 2));
}

#[tokio::test]
async fn a_node_is_a_member_whatever_form_its_zone_has_and_one_that_is_left_out_is_named() {
    let (rig, machine) = scene("").await;
    let foreign = rig.add_node();
    rig.edit_node(&machine, |node| {
        node.provider_id = Some(format!("aws:///use1-az1/{}", id(&machine)))
    });
    rig.edit_node(&foreign, |node| node.provider_id = Some(rig.cloud.foreign_provider_id()));
    let report = rig.apply(&web(&[])).await;
    assert!(report.warnings[0].message.contains(&foreign.node_name), "{report:?}");
    assert_eq!(reachable(&rig, &web(&[])), 1);
}

#[tokio::test]
async fn while_no_node_is_listed_an_old_target_of_two_groups_joins_a_new_one() {
    let (mut rig, machine) = scene("").await;
    rig.apply(&annotated(service("web", &[80, 81]), &[NLB])).await;
    rig.edit(|cluster| cluster.nodes.clear());
    rig.restart().await;
    rig.apply(&annotated(service("web", &[80, 81]), &[NLB])).await;
    tokio::time::sleep(std::time::Duration::from_secs(600)).await;
    let moved = annotated(service("web", &[443]), &[NLB]);

    rig.apply(&moved).await;

    assert!(rig.balancer(&moved).listeners[&443].members.iter().eq([&machine.node_name]));
}

#[tokio::test]
async fn while_no_node_is_listed_a_new_target_group_takes_the_old_targets_that_still_run() {
    let (rig, ended) = scene("").await;
    let running = rig.add_node();
    rig.apply(&web(&[NLB])).await;
    rig.cloud.terminate(&ended);
    rig.edit(|cluster| cluster.nodes.clear());
    let moved = annotated(service("web", &[443]), &[NLB]);

    rig.apply(&moved).await;

    assert!(rig.balancer(&moved).listeners[&443].members.iter().eq([&running.node_name]));
}
