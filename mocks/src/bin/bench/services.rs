//! The scenarios about Services.

use std::time::{Duration, Instant};

use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::harsh::Harshness;
use cloud_mocks::process::Process;
use cloud_mocks::world::{Exposed, node_path};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::arena::Contender::Ours;
use crate::arena::{Arena, BenchCloud, Contender, patiently};
use crate::figures::{Figures, Stopwatch};
use crate::results::Row;

/// A burst that has not ended by then is recorded as far as it has got.
const BURST_LIMIT: Duration = Duration::from_secs(20 * 60);

/// Creates `count` Services at once, and waits for all their addresses.
pub async fn create<C: BenchCloud>(contender: Contender, count: usize) -> Figures {
    let arena = Arena::<C>::new(contender).await;
    let (process, ..) = arena.settled(0).await;
    arena.slow_down();
    let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&process));
    arena.addressed(&arena.create_services("new", count).await).await;
    stopwatch.stop(&process)
}

/// The seconds until all the Services have followed a Node that joins, and then leaves.
async fn join_and_leave<C: BenchCloud>(
    arena: &Arena<C>,
    services: &[Exposed],
    machine: &Machine,
) -> [f64; 2] {
    let world = &arena.world;
    let followed = async |is_member: bool| {
        let started = Instant::now();
        let follows = |service: &Exposed| {
            let balancer = world.cloud.balancer(&service.uid).unwrap();
            balancer.listeners[&80].members.contains(&machine.node_name) == is_member
        };
        patiently(async || services.iter().all(follows)).await;
        started.elapsed().as_secs_f64()
    };
    world.register_initialised(machine).await;
    let joined = followed(true).await;
    // Until the write has ended, and the next change is not gathered with this one.
    sleep(Duration::from_secs(2)).await;
    // Go 1.25 would leave the interface of a deleted Node in an Azure pool.
    let labels = json!({"node.kubernetes.io/exclude-from-external-load-balancers": "true"});
    world.cluster.patch(&node_path(machine), &json!({"metadata": {"labels": labels}})).await;
    [joined, followed(false).await]
}

/// Waits for the Services' addresses, and restarts a contender that crashes, with no delay. Go 1.25
/// crashes when it cannot yet read a classic load balancer that it has just created.
async fn record_until_addressed<C: BenchCloud>(
    arena: &Arena<C>,
    process: &mut Process,
    mut stopwatch: Stopwatch,
    services: &[Exposed],
    row: Row<'_>,
) -> Figures {
    let mut restarts = 0.0;
    let restart_after_crashes = patiently(async || {
        if !process.is_running() {
            *process = arena.start();
            stopwatch.follow_new_process();
            restarts += 1.0;
        }
        false
    });
    tokio::select! {
        _ = timeout(BURST_LIMIT, arena.addressed(services)) => {}
        () = restart_after_crashes => {}
    }
    let figures = stopwatch.stop(process);
    figures.record(row);
    row.record("Restarts after a crash", restarts);
    figures
}

pub async fn burst<C: BenchCloud>(contender: Contender) {
    let title = format!("{}: 100 new Services at once, while a Node joins and leaves", C::NAME);
    let row = contender.row(&title);
    let arena = Arena::<C>::new(contender).await;
    let (mut process, _, existing) = arena.settled(10).await;
    // A machine boots for a while before it is a Node.
    let machine = arena.world.cloud.launch();
    arena.slow_down();
    // The fake's buckets start full. Wait until ours have refilled after the existing Services.
    sleep(Duration::from_secs(30)).await;
    let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&process));
    let new = arena.create_services("new", 100).await;
    let burst = async {
        let figures = record_until_addressed(&arena, &mut process, stopwatch, &new, row).await;
        let services = arena.world.cluster.list("/api/v1/services").await;
        let served =
            services.iter().filter(|it| it["status"]["loadBalancer"]["ingress"].is_array());
        row.record("Services with an address", (served.count() - existing.len()) as f64);
        let shared = ["PUT loadBalancers", "PUT networkSecurityGroups"];
        let writes = figures.count(|call| shared.contains(&&*call.operation));
        if writes > 0.0 {
            row.record("Writes of the load balancer and the NSG", writes);
        }
    };
    let node = timeout(BURST_LIMIT, join_and_leave(&arena, &existing, &machine));
    match tokio::join!(burst, node).1 {
        Ok([joined, left]) => {
            row.record("Seconds to join 10 load balancers", joined);
            row.record("Seconds to leave them", left);
        }
        Err(_) => eprintln!("the load balancers did not follow the Node within {BURST_LIMIT:?}"),
    }
}

pub async fn edit(contender: Contender) {
    let arena = Arena::<MockAzure>::new(contender).await;
    let (world, (process, _, services)) = (&arena.world, arena.settled(10).await);
    let (key, value) = world.cloud.internal_annotation();
    let inner = world.expose("inner", json!({"metadata": {"annotations": {key: value}}})).await;
    arena.slow_down();
    let web = &services[0];
    let ensured = async || {
        let path = format!("/api/v1/events?fieldSelector=involvedObject.name={}", web.name);
        let events = world.cluster.list(&path).await.into_iter();
        let events = events.filter(|event| event["reason"] == "EnsuredLoadBalancer");
        events.filter_map(|event| event["count"].as_u64()).sum::<u64>()
    };
    let restrict = async |range: &str| {
        sleep(Duration::from_secs(5)).await;
        let before = ensured().await;
        let stopwatch = Stopwatch::start(world.cloud.tap(), Some(&process));
        world.edit(web, json!({"spec": {"loadBalancerSourceRanges": [range]}})).await;
        patiently(async || ensured().await > before).await;
        let figures = stopwatch.stop(&process);
        let sources = world.cloud.balancer(&web.uid).unwrap().listeners[&80].sources.clone();
        assert_eq!(sources, [range.to_owned()].into());
        figures
    };
    let title = "Azure: an edit of one Service's source ranges";
    restrict("203.0.113.0/24").await.record(contender.row(title));
    world.cloud.hold("loadBalancers/prod-internal", Duration::from_secs(65));
    // Go has one worker, which this edit would occupy.
    if contender == Ours {
        world.edit(&inner, json!({"spec": {"sessionAffinity": "ClientIP"}})).await;
    }
    let title = "Azure: the same edit while the other load balancer is busy";
    restrict("192.0.2.0/24").await.record(contender.row(title));
}

pub async fn restart<C: BenchCloud>(contender: Contender) {
    let arena = Arena::<C>::new(contender).await;
    drop(arena.settled(100).await);
    arena.slow_down();
    sleep(Harshness::REAL_TIME.read_lag).await;
    let tap = arena.world.cloud.tap();
    let (stopwatch, mut process) = (Stopwatch::start(tap, None), arena.start());
    arena.synced(&process, 100).await;
    let title = format!("{}: a restart on 100 Services", C::NAME);
    stopwatch.stop(&process).record(contender.row(&title));

    // Until the rate limits have recovered.
    sleep(Duration::from_secs(10)).await;
    let stopwatch = Stopwatch::start(tap, Some(&process));
    let new = [arena.world.create("new", json!({})).await];
    let title = format!("{}: one new Service beside them", C::NAME);
    record_until_addressed(&arena, &mut process, stopwatch, &new, contender.row(&title)).await;
}

/// With the default read lag, so it takes six minutes.
pub async fn confirming<C: BenchCloud>() {
    let arena = Arena::<C>::new(Ours).await;
    drop(arena.settled(100).await);
    arena.slow_down();
    sleep(Harshness::REAL_TIME.read_lag).await;
    let flags = ["--cloud-read-lag=5m", "--resync-period=0", "--controllers=service"];
    let process = arena.start_with(&arena.world.cloud.config_for(Ours), &flags);
    arena.synced(&process, 100).await;
    let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&process));
    sleep(Duration::from_secs(350)).await;
    let title = format!("{}: the confirming passes after a restart on 100 Services", C::NAME);
    stopwatch.stop(&process).record(Ours.row(&title));
}
