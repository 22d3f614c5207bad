//! Calls that AWS rejects or never answers, and which other work they block.

use std::time::Duration;

use cloud_api::{ErrorKind, Mode, Port, Protocol, Scope, Service, Want};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};
use tokio::time::{Instant, sleep, timeout};

use crate::scene::*;

fn with_ranges(service: &Service, second_byte: u8, count: u16) -> Service {
    let mut service = service.clone();
    service.source_ranges =
        (0..count).map(|n| format!("198.{second_byte}.{}.{}/32", n / 256, n % 256)).collect();
    service
}

#[tokio::test]
async fn a_load_balancer_that_cannot_be_deleted_keeps_serving_and_says_why_at_once() {
    let (rig, _) = scene("").await;
    let uid = web(&[]).uid;
    let refusals: [(_, _, &dyn Fn(bool)); 3] = [
        ("nlb", "OperationNotPermitted", &|on| rig.cloud.set_deletion_protection(uid.as_str(), on)),
        ("nlb", "ResourceInUse", &|on| rig.cloud.set_endpoint_service(uid.as_str(), on)),
        ("", "AccessDenied", &|on| {
            rig.cloud.tap().heal();
            rig.cloud.tap().fail("DeleteLoadBalancer", on.into(), Fault::Refuse(Refusal::Denied));
        }),
    ];
    for (kind, code, refuse) in refusals {
        let mut web = web(&[("type", kind)]);
        rig.apply(&web).await;
        refuse(true);
        web.want = Want::Absent;

        let mut reports = rig.sync(&[rig.put(&web)], Mode::Apply, Scope::Everything).await;

        let error = reports.remove(&uid).unwrap().state.unwrap_err();
        assert!(error.to_string().contains(code), "{error}");
        assert_eq!(reachable(&rig, &web), 1);
        refuse(false);
        rig.delete(&web).await;
        assert_eq!(rig.cloud.leftovers(), NOTHING);
    }
}

#[tokio::test]
async fn ranges_are_swapped_though_the_old_and_the_new_do_not_fit_a_group_together() {
    let (rig, _) = scene("").await;
    for web in [web(&[]), web(&[NLB])] {
        rig.apply(&with_ranges(&web, 18, 20)).await;
        let new = with_ranges(&web, 19, 20);

        rig.apply(&new).await;

        let admitted = sources(&rig, &web);
        assert!(admitted.len() == 20 && admitted.iter().all(|r| new.source_ranges.contains(r)));
        rig.delete(&web).await;
    }
}

#[tokio::test]
async fn ports_are_swapped_though_the_old_and_the_new_listeners_do_not_fit_together() {
    let (rig, _) = scene("").await;
    rig.cloud.raise_quotas();
    let on =
        |ports: std::ops::Range<u16>| annotated(service("web", &ports.collect::<Vec<_>>()), &[NLB]);
    rig.apply(&on(1..31)).await;
    rig.apply(&on(101..131)).await;
    assert!(rig.balancer(&web(&[])).listeners.into_keys().eq(101..131));
}

#[tokio::test]
async fn more_rules_than_any_group_holds_are_refused_with_the_count_and_the_limit() {
    let (rig, _) = scene("").await;
    let mut huge = with_ranges(&web(&[]), 18, 1000);
    huge.ports = (1..=100).map(|port| Port::new(Protocol::Tcp, port, Some(30000 + port))).collect();

    let error = rig.try_apply(&huge).await.state.unwrap_err();

    assert!(error.to_string().contains("101000 security group rules; AWS allows 1000"), "{error}");
    assert_eq!((error.kind(), rig.cloud.tap().writes()), (ErrorKind::Invalid, vec![]));
}

#[tokio::test]
async fn a_conflict_that_persists_is_reported_at_once_in_the_words_of_aws() {
    let (mut rig, _) = scene("").await;
    rig.apply(&web(&[])).await;
    // Reads hide the listener on port 443 for longer than the provider's configured read lag.
    rig.cloud.set_lag(Duration::from_secs(3600));
    let mut both = annotated(service("web", &[80, 443]), &[]);
    both.ports[0].node_port = Some(30080);
    rig.apply(&both).await;
    rig.restart().await;
    both.ports[1].node_port = Some(32000);

    let mut reports = rig.sync(&[rig.put(&both)], Mode::Apply, Scope::Everything).await;

    let error = reports.remove(&both.uid).unwrap().state.unwrap_err();
    assert!(
        error.to_string().contains("CreateLoadBalancerListeners: DuplicateListener"),
        "{error}"
    );
}

#[tokio::test]
async fn a_call_for_one_services_rules_that_hangs_holds_up_no_other() {
    let (rig, _) = scene("").await;
    let [stuck, later] = ["stuck", "later"].map(|name| annotated(service(name, &[80]), &[NLB]));
    rig.cloud.tap().fail("AuthorizeSecurityGroupIngress", 1, Fault::Hang);

    tokio::join!(rig.apply(&stuck), async {
        sleep(Duration::from_millis(100)).await;
        timeout(Duration::from_secs(2), rig.apply(&later)).await.unwrap();
        assert_eq!(reachable(&rig, &later), 1);
    });

    assert_eq!(reachable(&rig, &stuck), 1);
}

#[tokio::test]
async fn services_whose_rules_are_refused_fail_no_other_that_shares_their_call() {
    let (rig, _) = scene("").await;
    let nlb = |n: u8| annotated(service(&format!("web-{n}"), &[80]), &[NLB]);
    let is_good = |n: u8| n.is_multiple_of(4);
    let all: Vec<_> =
        (0..16).map(|n| if is_good(n) { nlb(n) } else { with_ranges(&nlb(n), n, 31) }).collect();

    let reports = rig.settle(&all.iter().map(|service| rig.put(service)).collect::<Vec<_>>()).await;

    for (n, service) in (0..).zip(&all) {
        let kind = reports[&service.uid].state.as_ref().err().map(|error| error.kind());
        assert_eq!(kind, (!is_good(n)).then_some(ErrorKind::Exhausted), "{service}");
    }
}

#[tokio::test]
async fn an_instance_that_elb_refuses_keeps_no_other_out() {
    let (rig, _) = scene("").await;
    let others: Vec<_> = (0..4).map(|_| rig.add_node()).collect();
    rig.apply(&service("first", &[80])).await;
    // The provider still believes that this instance is running.
    rig.cloud.shut_down(&others[1]);

    for (name, kind) in [("classic", ""), ("network", "nlb")] {
        let service = annotated(service(name, &[80]), &[("type", kind)]);
        rig.apply(&service).await;
        assert_eq!(reachable(&rig, &service), 4);
    }
    assert!(rig.cloud.tap().writes().iter().any(|call| call.status == 400));
}

#[tokio::test]
async fn a_service_that_is_deleted_while_it_waits_for_a_token_gets_no_load_balancer() {
    let (rig, _) = scene("").await;
    rig.cloud.limit_rates();
    let first: Vec<_> = (0..15).map(|n| rig.put(&service(&format!("web-{n}"), &[80]))).collect();
    let started = Instant::now();

    tokio::join!(rig.settle(&first), async {
        sleep(Duration::from_secs(1)).await;
        drop(timeout(Duration::from_secs(2), rig.apply(&web(&[]))).await);
        rig.delete(&web(&[])).await;
        assert!(started.elapsed() < Duration::from_secs(5), "{:?}", started.elapsed());
    });

    assert_eq!(rig.cloud.tap().count("CreateLoadBalancer"), 15);
}

#[tokio::test]
async fn a_subnet_that_is_full_or_on_an_outpost_is_passed_over_but_never_detached_for_being_full() {
    let (mut rig, _) = scene("").await;
    rig.cloud.set_tags("subnet-0000", &[(OURS, "owned"), ("kubernetes.io/role/elb", "1")]);
    rig.cloud.set_free_addresses("subnet-0000", 3);
    rig.cloud.move_to_outpost("subnet-0003");

    rig.apply(&web(&[])).await;

    assert_eq!([0, 1, 2, 3].map(|n| count(&rig, &format!("subnet subnet-000{n}"))), [0, 1, 1, 0]);
    rig.cloud.set_free_addresses("subnet-0001", 3);
    rig.assert_settled().await;
}

#[tokio::test]
async fn a_classic_load_balancer_keeps_its_only_subnet_with_a_warning() {
    let (rig, _) = scene("").await;
    rig.apply(&web(&[("subnets", "subnet-0001")])).await;
    let report = rig.apply(&web(&[("subnets", "subnet-0000")])).await;
    assert_eq!((reasons(&report), &report.changes), (vec!["ImmutableSetting"], &vec![]));
}
