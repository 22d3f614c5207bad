//! Whether traffic flows: the conditions, `doctor service`, and drains.

mod drains;
mod health;
mod outages;

use cloud_mocks::cloud::{Machine, MockCloud, Probe};
use cloud_mocks::process::{Process, eventually};
use cloud_mocks::rbac;
use cloud_mocks::world::{Exposed, World};
use serde_json::{Value, json};

pub const READY: &str = "cloud-controller/LoadBalancerReady";
pub const HEALTHY: &str = "cloud-controller/BackendsHealthy";
const DRAINED: &str = "cloud-controller/Drained";
const NODE_PORT: u16 = 30080;
/// The `healthCheckNodePort` of a Local Service.
const HEALTH_PORT: u16 = 30099;
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const NLB: (&str, &str) = ("service.beta.kubernetes.io/aws-load-balancer-type", "nlb");

fn annotated(pairs: &[(&str, &str)]) -> Value {
    let annotations: serde_json::Map<_, _> =
        pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    json!({"metadata": {"annotations": annotations}})
}

fn local(mut overlay: Value) -> Value {
    overlay["spec"]["externalTrafficPolicy"] = "Local".into();
    overlay["spec"]["healthCheckNodePort"] = HEALTH_PORT.into();
    overlay
}

/// A controller, three Nodes, and the Service `web` with ready Pods on the first two.
struct Scene<C> {
    world: World<C>,
    controller: Process,
    nodes: Vec<Machine>,
    web: Exposed,
}

impl<C: MockCloud> Scene<C> {
    async fn new(world: World<C>, flags: &[&str], overlay: Value) -> Self {
        let config = world.cloud.cloud_config();
        Self::with_config(world, &config, flags, overlay).await
    }

    /// The controller may read EndpointSlices, as under our chart.
    async fn with_config(
        world: World<C>,
        config: &str,
        flags: &[&str],
        mut overlay: Value,
    ) -> Self {
        rbac::allow_endpoint_slices(&world.cluster).await;
        let nodes: Vec<_> = (0..3).map(|_| world.cloud.launch()).collect();
        for node in &nodes {
            world.register_initialised(node).await;
        }
        if overlay["spec"]["ports"].is_null() {
            overlay["spec"]["ports"] = json!([{"port": 80, "nodePort": NODE_PORT}]);
        }
        let web = world.create("web", overlay).await;
        let controller = Process::spawn(world.command_with_config(config).args(flags));
        let scene = Self { world, controller, nodes, web };
        scene.set_pods(&[0, 1]).await;
        scene
    }

    /// Acts as the EndpointSlice controller, and as the kube-proxies that answer a Local Service's
    /// health checks.
    async fn set_pods(&self, on: &[usize]) {
        for (index, node) in self.nodes.iter().enumerate() {
            let result = if on.contains(&index) { Probe::Passes } else { Probe::Status(503) };
            self.world.cloud.set_probe(&node.ip, HEALTH_PORT, result);
        }
        self.set_endpoints(on).await;
    }

    async fn set_endpoints(&self, on: &[usize]) {
        let endpoint = |(index, node): (usize, &Machine)| {
            json!({
                "addresses": [format!("10.244.{index}.5")], "nodeName": node.node_name,
                "conditions": {"ready": on.contains(&index)},
            })
        };
        let slice = json!({
            "metadata": {"name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4",
            "endpoints": self.nodes.iter().enumerate().map(endpoint).collect::<Vec<_>>(),
        });
        let (cluster, path) = (&self.world.cluster, format!("{SLICES}/web-1"));
        match cluster.get(&path).await {
            Some(_) => cluster.patch(&path, &slice).await,
            None => cluster.create(SLICES, &slice).await,
        };
    }

    /// Waits until the Service's condition has this status and reason, and returns its message.
    async fn says(&self, kind: &str, status: &str, reason: &str) -> String {
        says(&self.world, &self.web.path(), [kind, status, reason]).await
    }

    async fn serves(&self) {
        self.says(READY, "True", "Ready").await;
        self.says(HEALTHY, "True", "Healthy").await;
    }
}

pub async fn condition(world: &World<impl MockCloud>, path: &str, kind: &str) -> Option<Value> {
    let object = world.cluster.get(path).await?;
    object["status"]["conditions"].as_array()?.iter().find(|it| it["type"] == kind).cloned()
}

/// Waits until a condition has this type, status and reason, and returns its message.
pub async fn says(
    world: &World<impl MockCloud>,
    path: &str,
    [kind, status, reason]: [&str; 3],
) -> String {
    eventually(&format!("{kind} of {path} is {status} ({reason})"), async || {
        let found = condition(world, path, kind).await?;
        (found["status"] == status && found["reason"] == reason)
            .then(|| found["message"].as_str().unwrap().to_owned())
    })
    .await
}
