//! The scenarios about Services.

use std::time::Duration;

use serde_json::json;

use crate::arena::Contender::{Go, Ours};
use crate::arena::{Arena, Contender, Ground, many};
use crate::figures::{Figures, Stopwatch, table};

/// Creates `count` Services at once, and waits for all their addresses.
pub async fn create<C: Ground>(contender: Contender, count: usize) -> Figures {
    let arena = Arena::<C>::new(contender).await;
    let (process, ..) = arena.settled(0).await;
    arena.world.cloud.slow_down();
    let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&process));
    arena.addressed(&arena.create_services(count).await).await;
    stopwatch.stop(&process)
}

pub async fn burst<C: Ground>() {
    let (ours, go) = (create::<C>(Ours, 100).await, create::<C>(Go, 100).await);
    table("100 new Services at once", &[("Ours", &ours), ("Go", &go)]);
    println!("\nThe least possible: {}.", C::least_for(100));
    let shared = |run: &Figures| {
        run.count(|call| {
            ["PUT loadBalancers", "PUT networkSecurityGroups"].contains(&&*call.operation)
        })
    };
    if shared(&ours) > 0.0 {
        println!(
            "Writes of the load balancer and the security group: ours {}, Go {}.",
            shared(&ours),
            shared(&go)
        );
    }
}

pub async fn restart<C: Ground>() {
    let run = async |contender| {
        let arena = Arena::<C>::new(contender).await;
        drop(arena.settled(250).await);
        arena.world.cloud.slow_down();
        let tap = arena.world.cloud.tap();
        let (stopwatch, process) = (Stopwatch::start(tap, None), arena.start());
        arena.synced(&process, 250).await;
        let restarted = stopwatch.stop(&process);

        // Until the rate limits have recovered.
        tokio::time::sleep(Duration::from_secs(10)).await;
        let stopwatch = Stopwatch::start(tap, Some(&process));
        arena.addressed(&[arena.world.create("new", json!({})).await]).await;
        (restarted, stopwatch.stop(&process))
    };
    let (ours, go) = (run(Ours).await, run(Go).await);
    table("A restart on 250 settled Services", &[("Ours", &ours.0), ("Go", &go.0)]);
    let [to_check, to_create] = C::least_beside(250);
    println!("\nThe least possible: {to_check}.");
    table("One new Service beside them", &[("Ours", &ours.1), ("Go", &go.1)]);
    println!("\nThe least possible: {to_create}.");
}

pub async fn small_cluster<C: Ground>() {
    let run = async |contender| {
        let arena = Arena::<C>::new(contender).await;
        let (process, machines, _) = arena.settled(20).await;
        let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&process));
        for second in 0..20 {
            let beat = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": format!("2026-01-01T00:00:{second:02}Z")});
            let (cluster, patch) =
                (&arena.world.cluster, json!({"status": {"conditions": [beat]}}));
            many(&machines, async |machine| {
                cluster.patch(&format!("/api/v1/nodes/{}/status", machine.node_name), &patch).await
            })
            .await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        stopwatch.stop(&process)
    };
    let (ours, go) = (run(Ours).await, run(Go).await);
    table(
        "20 Nodes and 20 Services, idle but for a heartbeat from each Node each second",
        &[("Ours", &ours), ("Go", &go)],
    );
    let operations = Vec::from_iter(ours.calls.iter().map(|call| call.operation.as_str()));
    println!("\nOur calls: {operations:?}.");
}
