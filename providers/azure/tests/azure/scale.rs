//! How many calls the work takes, with 50 ms for a call and 1 s for an operation.

use std::time::Duration;

use cloud_api::{Lookup, Purpose};
use cloud_mocks::azure::Kind;
use cloud_mocks::cloud::MockCloud;
use futures::future::join_all;
use tokio::time::{Instant, sleep};

use crate::{Rig, plain, rig};

async fn paced() -> Rig {
    let rig = rig().await;
    rig.cloud.tap().set_latency(Duration::from_millis(50));
    rig.cloud.state().rate_limited = true;
    rig
}

fn calls(rig: &Rig) -> usize {
    rig.cloud.tap().calls().iter().filter(|call| call.api == "arm").count()
}

#[tokio::test]
async fn a_hundred_services_in_two_seconds_share_a_few_writes() {
    let (rig, started) = (&paced().await, Instant::now());
    rig.add_node();

    join_all((0..100).map(|n| async move {
        sleep(Duration::from_millis(20 * n)).await;
        rig.apply(&plain(&format!("web-{n}"))).await;
    }))
    .await;

    let tap = rig.cloud.tap();
    let writes = tap.count("PUT loadBalancers") + tap.count("PUT networkSecurityGroups");
    println!("{writes} shared writes, {} calls, {:?}", calls(rig), started.elapsed());
    assert!(writes <= 10);
    assert!(tap.calls().iter().all(|call| call.status != 429));
}

#[tokio::test]
async fn beside_250_services_a_restart_takes_a_few_reads_and_a_new_one_three_operations() {
    let mut rig = paced().await;
    rig.add_node();
    let due = Vec::from_iter((0..250).map(|n| rig.put(&plain(&format!("web-{n}")))));
    assert!(rig.settle(&due).await.values().all(|report| report.state.is_ok()));
    sleep(Duration::from_secs(60)).await;

    rig.assert_settled().await;
    let (reads, started) = (calls(&rig), Instant::now());
    rig.apply(&plain("new")).await;

    println!("{reads} reads on restart, {:?} for a new Service", started.elapsed());
    assert!(reads <= 10);
    assert_eq!(rig.cloud.tap().writes().len(), 3);
    assert!(started.elapsed() < Duration::from_secs(3));
}

#[tokio::test]
async fn a_thousand_scale_set_nodes_are_looked_up_by_name_in_few_calls() {
    let rig = paced().await;
    let node = |_| cloud_api::Node::new(rig.cloud.launch_as(Kind::Uniform).node_name).into();
    let nodes = Vec::from_iter((0..1000).map(node));

    let answers = rig.provider.instances().unwrap().look_up(&nodes, Purpose::Initialise).await;

    println!("{} calls for 1,000 Nodes", calls(&rig));
    assert!(answers.iter().all(|answer| matches!(answer, Ok(Lookup::Found(_)))));
    assert!(calls(&rig) < 50);
}
