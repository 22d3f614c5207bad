//! One slow, failing or throttled resource blocks no other.

use std::time::Duration;

use cloud_api::{ErrorKind, Lookup, Purpose, State, Want};
use cloud_mocks::azure::Kind;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};
use tokio::time::{Instant, sleep};

use crate::{
    add_nodes, annotated, follow_to_the_end, plain, reached, restricted, rig, sources, sync_once,
};

#[tokio::test]
async fn a_nic_whose_write_hangs_or_is_refused_holds_up_no_other_node_or_service() {
    for fault in [Fault::Hang, Fault::Refuse(Refusal::Denied)] {
        let (rig, web) = (rig().await, restricted("web", "203.0.113.0/24"));
        rig.add_node();
        rig.apply(&plain("web")).await;
        rig.cloud
            .tap()
            .inject(move |call| (call.write && call.target == "node-1-nic").then_some(fault));
        add_nodes(&rig, Kind::Plain, 3);
        let started = Instant::now();

        let (report, ()) = tokio::join!(sync_once(&rig, &web), async {
            sleep(Duration::from_millis(1100)).await;
            assert_eq!(sources(&rig, &web, 80), ["203.0.113.0/24"]);
            assert_eq!(reached(&rig, &web), ["node-0", "node-2", "node-3"]);
        });

        assert!(matches!(report.state, Ok(State::Ready(_))) && report.members_due.is_some());
        assert_eq!(report.warnings.len(), usize::from(fault != Fault::Hang), "{report:?}");
        assert!(matches!(sync_once(&rig, &plain("new")).await.state, Ok(State::Ready(_))));
        assert!(started.elapsed() < Duration::from_secs(8), "{:?}", started.elapsed());
        rig.cloud.tap().heal();
        follow_to_the_end(&rig).await;
        assert_eq!(reached(&rig, &web).len(), 4);
        tokio::time::resume();
    }
}

#[tokio::test]
async fn a_new_service_that_reaches_no_node_gets_the_nodes_error() {
    let rig = rig().await;
    rig.add_node();
    rig.cloud.tap().fail("PUT networkInterfaces", 9, Fault::Refuse(Refusal::Denied));

    assert_eq!(sync_once(&rig, &plain("web")).await.state.unwrap_err().kind(), ErrorKind::Denied);
}

#[tokio::test]
async fn among_56_services_with_a_mistyped_service_tag_the_8_good_ones_are_served() {
    let rig = rig().await;
    rig.add_node();
    let tag = |n: usize| if n.is_multiple_of(8) { "Internet".into() } else { format!("Typo{n}x") };
    let service =
        |n| annotated(&format!("web-{n}"), &[80], &[("azure-allowed-service-tags", &tag(n))]);
    let due: Vec<_> = (0..64).map(|n| rig.put(&service(n))).collect();

    let reports = rig.settle(&due).await;

    for (n, uid) in due.iter().enumerate() {
        match &reports[uid].state {
            Ok(_) => assert_eq!((n % 8, reached(&rig, &service(n)).len()), (0, 1)),
            Err(error) => assert!(n % 8 > 0 && error.to_string().contains(&tag(n)), "{n}: {error}"),
        }
    }
}

#[tokio::test]
async fn a_machine_that_compute_throttles_slows_down_nothing_else() {
    let rig = rig().await;
    add_nodes(&rig, Kind::Plain, 2);
    rig.apply(&plain("web")).await;
    rig.cloud.state().rate_limited = true;
    let (nodes, instances) = (rig.cluster().nodes.clone(), rig.provider.instances().unwrap());
    let poll = async {
        for _ in 0..40 {
            instances.look_up(&nodes[..1], Purpose::Liveness).await;
        }
    };
    let others = async {
        sleep(Duration::from_secs(1)).await;
        assert!(rig.cloud.tap().calls().iter().any(|call| call.status == 429));
        let started = Instant::now();
        assert!(matches!(
            instances.look_up(&nodes[1..], Purpose::Liveness).await[0],
            Ok(Lookup::Found(_))
        ));
        rig.apply(&restricted("web", "203.0.113.0/24")).await;
        assert!(started.elapsed() < Duration::from_millis(1200), "{:?}", started.elapsed());
    };

    tokio::join!(poll, others);
}

#[tokio::test]
async fn twenty_instances_of_one_scale_set_all_join_though_their_writes_conflict() {
    let rig = rig().await;
    rig.cloud.state().rate_limited = true;
    add_nodes(&rig, Kind::Uniform, 20);
    let started = Instant::now();

    rig.apply(&plain("web")).await;
    follow_to_the_end(&rig).await;

    assert_eq!(reached(&rig, &plain("web")).len(), 20);
    assert!(started.elapsed() < Duration::from_secs(60), "{:?}", started.elapsed());
}

#[tokio::test]
async fn an_instance_that_was_deallocated_joins_once_it_starts() {
    let rig = rig().await;
    let machines = add_nodes(&rig, Kind::Uniform, 2);
    rig.cloud.set_stopped(&machines[1], true);

    let report = sync_once(&rig, &plain("web")).await;
    assert!(matches!(report.state, Ok(State::Ready(_))) && report.members_due.is_some());
    rig.cloud.set_stopped(&machines[1], false);
    follow_to_the_end(&rig).await;

    assert_eq!(reached(&rig, &plain("web")).len(), 2);
}

#[tokio::test]
async fn a_service_whose_removal_is_refused_keeps_serving_and_is_told_at_once() {
    let (rig, mut web) = (rig().await, restricted("web", "203.0.113.0/24"));
    rig.add_node();
    rig.apply(&plain("other")).await;
    rig.apply(&web).await;
    let (before, started) = (rig.balancer(&web), Instant::now());
    rig.cloud.tap().fail("PUT loadBalancers", 9, Fault::Refuse(Refusal::Denied));
    web.want = Want::Absent;

    let error = rig.try_apply(&web).await.state.unwrap_err();

    assert_eq!((error.code(), started.elapsed().as_secs()), (Some("AuthorizationFailed"), 0));
    assert_eq!(rig.balancer(&web), before);
}

#[tokio::test]
async fn a_write_that_is_always_stale_ends_in_azures_words() {
    let rig = rig().await;
    rig.cloud.tap().fail("PUT loadBalancers", 1000, Fault::Refuse(Refusal::Stale));

    let error = rig.try_apply(&plain("web")).await.state.unwrap_err();

    assert!(error.to_string().contains("PreconditionFailed"), "{error}");
}

#[tokio::test]
async fn more_source_ranges_than_an_nsg_holds_are_refused_before_any_write() {
    let (rig, mut web) = (rig().await, plain("web"));
    web.source_ranges = (0..4001).map(|n| format!("10.{}.{}.1/32", n / 250, n % 250)).collect();

    let error = rig.try_apply(&web).await.state.unwrap_err();

    assert_eq!(error.to_string(), "it has 4001 source ranges, and an NSG holds 4000");
    assert_eq!(rig.cloud.tap().writes(), []);
}

#[tokio::test]
async fn members_depend_on_a_few_labels_only() {
    let labels = rig().await.provider.load_balancers().unwrap().node_labels(&plain("web")).unwrap();

    assert!(labels.contains(&"node-role.kubernetes.io/control-plane".into()));
    assert!(!labels.contains(&"kubernetes.io/hostname".into()));
}
