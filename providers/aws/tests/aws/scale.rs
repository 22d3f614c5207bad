//! How many calls the work takes, under the rate limits.

use std::time::Duration;

use cloud_api::{Lookup, Mode, Node, Purpose, Scope, Service, State};
use cloud_conformance::service;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::rig;
use crate::scene::{Rig, annotated};

/// The time that 50 load balancers need, at a rate limit of 10 creates and one more every 5 s.
const BURST: Duration = Duration::from_secs(200);
const QUIET: Duration = Duration::from_secs(400);

/// A harsh fake with 50 ms for each call, and three Nodes.
async fn harsh() -> Rig {
    let mut rig = rig().await;
    (0..3).for_each(|_| drop(rig.add_node()));
    rig.cloud.raise_quotas();
    rig.cloud.tap().set_latency(Duration::from_millis(50));
    rig.make_harsh(Harshness::SEARCH).await;
    rig
}

/// Services that alternate between classic load balancers and NLBs, each with its own node port.
fn services(numbers: std::ops::Range<u16>) -> Vec<Service> {
    let one = |n: u16| {
        let kind = ["", "nlb"][usize::from(n % 2)];
        let mut service = annotated(service(&format!("web-{n}"), &[80]), &[("type", kind)]);
        service.ports[0].node_port = Some(30000 + n);
        service
    };
    numbers.map(one).collect()
}

/// Creates the Services 10 ms apart, each with a sync of its own.
async fn burst(rig: &Rig, services: &[Service]) {
    let create = async |(n, service)| {
        sleep(Duration::from_millis(10 * n)).await;
        rig.apply(service).await;
    };
    join_all((0_u64..).zip(services).map(create)).await;
}

/// The number of calls and of writes since the last call of this function.
fn take_counts(rig: &Rig) -> (usize, usize) {
    let tap = rig.cloud.tap();
    assert!(
        tap.calls().iter().all(|call| !call.write || call.status == 200),
        "{:#?}",
        tap.writes()
    );
    let counts = (tap.calls().len(), tap.writes().len());
    tap.forget();
    counts
}

#[tokio::test]
async fn a_hundred_new_services_go_as_fast_as_the_buckets_allow_in_few_calls() {
    let mut rig = harsh().await;
    let started = Instant::now();

    burst(&rig, &services(0..100)).await;

    let (took, (creating, writes)) = (started.elapsed(), take_counts(&rig));
    rig.settle(&rig.uids()).await;
    let confirming = take_counts(&rig);
    sleep(QUIET).await;
    rig.assert_settled().await;
    let restarting = take_counts(&rig);
    println!(
        "{took:?}, {creating} calls, {writes} writes; confirming {confirming:?}; restarting {restarting:?}"
    );
    assert!(took <= BURST.mul_f64(1.1), "{took:?}");
    assert!(creating <= 600, "{creating} calls");
    assert!(confirming.0 <= 150 && confirming.1 == 0, "{confirming:?}");
    assert!(restarting.0 <= 210, "{restarting:?}");
}

#[tokio::test]
async fn a_node_joins_and_leaves_existing_load_balancers_at_once_during_a_burst() {
    let (rig, existing) = (harsh().await, services(100..110));
    let machine = rig.cloud.launch();
    burst(&rig, &existing).await;
    sleep(QUIET).await;
    let (due, new): (Vec<_>, _) = (rig.uids(), services(0..100));

    tokio::join!(burst(&rig, &new), async {
        for (after, members) in [(1, 4), (20, 3), (20, 4)] {
            sleep(Duration::from_secs(after)).await;
            if members == 4 {
                rig.join(&machine)
            } else {
                rig.remove_node(&machine)
            }
            let started = Instant::now();

            let reports = rig.sync(&due, Mode::Apply, Scope::Members).await;

            println!("{members} members after {:?}", started.elapsed());
            assert!(started.elapsed() < Duration::from_millis(1500), "{:?}", started.elapsed());
            assert!(reports.values().all(|report| matches!(report.state, Ok(State::Ready(_)))));
            assert!(
                existing.iter().all(|s| rig.balancer(s).listeners[&80].members.len() == members)
            );
        }
    });
}

#[tokio::test]
async fn a_hundred_nodes_join_with_one_write_for_each_load_balancer() {
    let rig = harsh().await;
    burst(&rig, &services(0..40)).await;
    (0..100).for_each(|_| drop(rig.add_node()));
    sleep(QUIET).await;
    take_counts(&rig);

    rig.follow_nodes().await;

    let (calls, writes) = take_counts(&rig);
    assert!(writes == 40 && calls <= 70, "{calls} calls and {writes} writes");
}

#[tokio::test]
async fn a_thousand_nodes_are_looked_up_by_name_in_few_calls() {
    let rig = rig().await;
    let nodes = Vec::from_iter((0..1000).map(|_| Node::new(rig.cloud.launch().node_name).into()));

    let answers = rig.provider.instances().unwrap().look_up(&nodes, Purpose::Initialise).await;

    assert_eq!(
        answers.iter().filter(|answer| matches!(answer, Ok(Lookup::Found(_)))).count(),
        1000
    );
    assert!(rig.cloud.tap().calls().len() <= 16, "{:#?}", rig.cloud.tap().calls());
}
