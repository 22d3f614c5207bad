//! What a small cluster costs while nothing changes: 20 Nodes and 20 Services.

use std::collections::BTreeMap;
use std::time::Duration;

use cloud_mocks::rbac;
use serde_json::json;
use tokio::time::sleep;

use crate::arena::{Arena, BenchCloud, Contender, many};
use crate::endpoints::SLICES;
use crate::figures::{Stopwatch, mib};

const SERVICES: usize = 20;
/// Outlasts the confirming passes.
const WARM_UP: Duration = Duration::from_secs(6 * 60);
/// Two resync periods, and four of the health reads and of the Nodes' address refresh.
const WINDOW: Duration = Duration::from_secs(20 * 60);

pub async fn memory<C: BenchCloud>(contender: Contender) {
    let arena = Arena::<C>::new(contender).await;
    let (process, machines, _) = arena.settled(SERVICES).await;
    arena.slow_down();
    let stopwatch = Stopwatch::start(arena.world.cloud.tap(), Some(&process));
    for second in 0..20 {
        let time = format!("2026-01-01T00:00:{second:02}Z");
        let beat = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": time});
        let patch = json!({"status": {"conditions": [beat]}});
        many(&machines, async |machine| {
            let path = format!("/api/v1/nodes/{}/status", machine.node_name);
            arena.world.cluster.patch(&path, &patch).await
        })
        .await;
        sleep(Duration::from_secs(1)).await;
    }
    let title =
        format!("{}: a small cluster, with a heartbeat from each Node each second", C::NAME);
    let row = contender.row(&title);
    stopwatch.stop(&process).record(row);
    row.record("MiB that are not mapped files", mib(&process, "RssAnon:"));
}

/// With our default periods, and Services whose backends are healthy.
pub async fn calls<C: BenchCloud>(contender: Contender) {
    let arena = Arena::<C>::new(contender).await;
    let world = &arena.world;
    rbac::allow_endpoint_slices(&world.cluster).await;
    let machines = arena.add_nodes(20).await;
    let process = arena.start_with(&world.cloud.config_for(contender), &["--cloud-read-lag=5m"]);
    let services = arena.create_services("web", SERVICES).await;
    for service in &services {
        let labels = json!({"kubernetes.io/service-name": service.name});
        let slice = json!({
            "metadata": {"name": service.name, "labels": labels}, "addressType": "IPv4",
            "endpoints": [{"addresses": ["10.244.0.5"], "nodeName": machines[0].node_name}],
        });
        world.cluster.create(SLICES, &slice).await;
    }
    arena.addressed(&services).await;
    arena.slow_down();
    sleep(WARM_UP).await;

    let stopwatch = Stopwatch::start(world.cloud.tap(), Some(&process));
    sleep(WINDOW).await;
    let figures = stopwatch.stop(&process);
    let title = format!("{}: an idle small cluster, for each hour", C::NAME);
    let row = contender.row(&title);
    let hourly = |count: f64| count * 3600.0 / WINDOW.as_secs_f64();
    row.record("Calls", hourly(figures.calls.len() as f64));
    row.record("Writes", hourly(figures.count(|call| call.write)));
    row.record("CPU seconds", hourly(figures.cpu_seconds));
    row.record("Peak MiB", figures.peak_mib);
    let mut operations = BTreeMap::<_, f64>::new();
    for call in &figures.calls {
        *operations.entry(&call.operation).or_default() += 1.0;
    }
    for (operation, count) in operations {
        row.record(operation, hourly(count));
    }
}
