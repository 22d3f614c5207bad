//! Both kinds of load balancer, beyond the provider-neutral guarantees.

use std::time::Duration;

use cloud_api::{Service, State, TrafficPolicy};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};

use crate::rig;

fn annotated(mut service: Service, pairs: &[(&str, &str)]) -> Service {
    for (suffix, value) in pairs {
        let name = format!("service.beta.kubernetes.io/aws-load-balancer-{suffix}");
        service.annotations.insert(name, (*value).into());
    }
    service
}

#[tokio::test]
async fn both_kinds_are_made_changed_and_deleted_under_our_policy_while_reads_lag() {
    let policy = include_str!("../../../../deploy/aws/iam-policy.json");
    let mut rig = rig().await;
    let machine = rig.add_node();
    rig.cloud.allow_only(policy.split('"').map(str::to_owned));
    rig.cloud.set_page_size(1);
    rig.cloud.set_lag(Duration::from_millis(1500));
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
async fn a_burst_of_services_shares_its_reads_and_its_node_rule_writes() {
    let mut rig = rig().await;
    rig.add_node();
    rig.cloud.limit_rates();
    let kind = |n: usize| [("type", ["", "nlb"][n % 2])];
    let due: Vec<_> = (0..40)
        .map(|n| rig.put(&annotated(service(&format!("web-{n}"), &[80]), &kind(n))))
        .collect();

    let reports = rig.settle(&due).await;

    assert!(reports.values().all(|report| matches!(report.state, Ok(State::Ready(_)))));
    let creating = rig.cloud.tap().calls().len();
    tokio::time::sleep(Duration::from_secs(60)).await;
    rig.assert_settled().await;
    let restarting = rig.cloud.tap().calls().len();
    assert!(creating <= 200 && restarting <= 90, "{creating} and {restarting} calls");
}
