//! How many calls the work takes, under the rate limits.

use std::time::Duration;

use cloud_api::{Lookup, Node, Purpose, State};
use cloud_conformance::{Rig, service};
use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::MockCloud;

use crate::rig;
use crate::scene::annotated;

/// Settles 40 Services at once, half of each kind, and gives the calls that it took.
async fn burst(rig: &Rig<MockAws>) -> usize {
    rig.add_node();
    rig.cloud.limit_rates();
    let kind = |n: usize| [("type", ["", "nlb"][n % 2])];
    let due: Vec<_> = (0..40)
        .map(|n| rig.put(&annotated(service(&format!("web-{n}"), &[80]), &kind(n))))
        .collect();
    assert!(
        rig.settle(&due).await.values().all(|report| matches!(report.state, Ok(State::Ready(_))))
    );
    let calls = rig.cloud.tap().calls().len();
    tokio::time::sleep(Duration::from_secs(60)).await;
    rig.cloud.tap().forget();
    calls
}

#[tokio::test]
async fn a_burst_of_services_shares_its_reads_and_its_node_rule_writes() {
    let mut rig = rig().await;

    let creating = burst(&rig).await;
    rig.assert_settled().await;

    let restarting = rig.cloud.tap().calls().len();
    assert!(creating <= 200 && restarting <= 90, "{creating} and {restarting} calls");
}

#[tokio::test]
async fn a_hundred_nodes_join_with_one_write_for_each_load_balancer() {
    let rig = rig().await;
    burst(&rig).await;
    (0..100).for_each(|_| drop(rig.add_node()));

    rig.follow_nodes().await;

    let tap = rig.cloud.tap();
    assert_eq!(tap.writes().len(), 40);
    assert!(tap.calls().len() <= 70, "{} calls", tap.calls().len());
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
