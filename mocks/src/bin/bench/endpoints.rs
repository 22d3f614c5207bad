//! How fast, and with how many calls, a target group follows its Pods.

use std::ops::Range;
use std::time::{Duration, Instant};

use cloud_mocks::aws::MockAws;
use cloud_mocks::cloud::{Machine, MockCloud};
use cloud_mocks::rbac;
use cloud_mocks::world::Exposed;
use serde_json::json;
use tokio::time::sleep;

use crate::arena::{Arena, Contender, patiently};
use crate::results::median;

pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const PODS: usize = 500;
const LONE_CHANGES: usize = 9;
/// The rollout replaces this many Pods at a time, at this interval.
const SURGE: (usize, Duration) = (5, Duration::from_millis(100));

fn address(pod: usize) -> String {
    format!("10.0.{}.{}", 16 + pod / 200, 10 + pod % 200)
}

struct Rollout {
    arena: Arena<MockAws>,
    service: Exposed,
    machines: Vec<Machine>,
}

impl Rollout {
    /// Plays the EndpointSlice controller.
    async fn set_pods(&self, pods: Range<usize>) {
        let endpoint = |pod: usize| {
            let node = &self.machines[pod % self.machines.len()].node_name;
            json!({"addresses": [address(pod)], "nodeName": node})
        };
        let patch = json!({"endpoints": pods.map(endpoint).collect::<Vec<_>>()});
        self.arena.world.cluster.patch(&format!("{SLICES}/direct"), &patch).await;
    }

    async fn followed(&self, pods: Range<usize>) {
        let wanted = pods.map(address).collect();
        let cloud = &self.arena.world.cloud;
        patiently(async || {
            cloud.balancer(&self.service.uid).unwrap().listeners[&80].members == wanted
        })
        .await;
    }
}

pub async fn rollout() {
    let arena = Arena::<MockAws>::new(Contender::Ours).await;
    let (world, machines) = (&arena.world, arena.add_nodes(20).await);
    rbac::allow_external_services(&world.cluster).await;
    let config = world.cloud.cloud_config() + "\n[Global]\nServeExternalLoadBalancers = true";
    let _process = arena.start_with(&config, &[]);
    let annotations = json!({"service.beta.kubernetes.io/aws-load-balancer-type": "nlb-ip"});
    let ports = json!([{"name": "http", "port": 80}]);
    let service = world
        .expose(
            "direct",
            json!({"metadata": {"annotations": annotations}, "spec": {"ports": ports}}),
        )
        .await;
    let slice = json!({
        "metadata": {"name": "direct", "labels": {"kubernetes.io/service-name": "direct"}},
        "addressType": "IPv4", "ports": ports,
    });
    world.cluster.create(SLICES, &slice).await;
    let run = Rollout { arena, service, machines };
    run.set_pods(0..PODS).await;
    run.followed(0..PODS).await;
    run.arena.slow_down();

    let mut seconds = Vec::new();
    for first in 1..=LONE_CHANGES {
        sleep(Duration::from_secs(3)).await;
        run.set_pods(first..first + PODS).await;
        let started = Instant::now();
        run.followed(first..first + PODS).await;
        seconds.push(started.elapsed().as_secs_f64());
    }
    let row = Contender::Ours.row("AWS: 500 Pods behind IP targets");
    row.record("Seconds for a lone change", median(&mut seconds));

    let tap = run.arena.world.cloud.tap();
    tap.forget();
    let (started, last) = (Instant::now(), LONE_CHANGES + PODS);
    for first in (LONE_CHANGES..=last).step_by(SURGE.0) {
        run.set_pods(first..first + PODS).await;
        sleep(SURGE.1).await;
    }
    run.followed(last..last + PODS).await;
    row.record("Seconds for a rollout", started.elapsed().as_secs_f64());
    for operation in ["RegisterTargets", "DeregisterTargets"] {
        let calls = tap.timed_calls().into_iter().filter(|(_, call)| call.operation == operation);
        let times: Vec<_> = calls.map(|(at, _)| at).collect();
        let gap = times.windows(2).map(|pair| pair[1] - pair[0]).min().unwrap_or_default();
        row.record(operation, times.len() as f64);
        row.record(&format!("Least seconds between {operation}"), gap.as_secs_f64());
    }
}
