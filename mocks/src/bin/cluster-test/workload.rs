//! The application under test, and its Services.

use std::net::{Ipv4Addr, SocketAddrV4};

use cloud_mocks::world::{self, Exposed};
use serde_json::{Value, json};

use crate::rig::{Fake, Rig, condition, text};
use crate::shell::{require, wait};
use crate::{image, server};

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const AWS: &str = "service.beta.kubernetes.io/aws-load-balancer";
pub const AZURE: &str = "service.beta.kubernetes.io/azure";
const PRE_STOP_SECONDS: u32 = 5;

/// The spec of a Pod that runs [`server`].
pub fn pod_spec() -> Value {
    json!({
        "containers": [{
            "name": "server", "image": image::IDLE, "command": ["/server", "as-server"],
            "env": [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "readinessProbe": {
                "httpGet": {"path": "/hello", "port": server::PORT},
                "periodSeconds": 1, "timeoutSeconds": 5,
            },
            "volumeMounts": [{"name": "server", "mountPath": "/server", "readOnly": true}],
        }],
        "volumes": [{"name": "server", "hostPath": {"path": std::env::current_exe().unwrap()}}],
    })
}

/// A typical well-configured workload: two spread replicas, a disruption budget and a short
/// `preStop`.
pub async fn deploy(rig: &Rig) {
    let labels = json!({"app": "web"});
    let selector = json!({"matchLabels": labels});
    let mut spec = pod_spec();
    spec["containers"][0]["lifecycle"] =
        json!({"preStop": {"sleep": {"seconds": PRE_STOP_SECONDS}}});
    let apart = json!([{"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}]);
    spec["affinity"] =
        json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}});
    let template = json!({"metadata": {"labels": labels}, "spec": spec});
    let deployment = json!({
        "metadata": {"name": "web"},
        "spec": {"replicas": 2, "selector": selector, "template": template},
    });
    rig.cluster.create("/apis/apps/v1/namespaces/default/deployments", &deployment).await;
    let budget =
        json!({"metadata": {"name": "web"}, "spec": {"minAvailable": 1, "selector": selector}});
    rig.cluster.create("/apis/policy/v1/namespaces/default/poddisruptionbudgets", &budget).await;
    rig.kubectl("rollout status deployment/web --timeout=180s");
}

/// A Pod that is ready.
pub struct Pod {
    pub name: String,
    pub node: String,
    pub address: SocketAddrV4,
}

impl Pod {
    pub fn if_ready(pod: &Value) -> Option<Self> {
        let ready = condition(pod, "Ready")["status"] == "True";
        (ready && pod["metadata"]["deletionTimestamp"].is_null()).then(|| Self {
            name: text(&pod["metadata"]["name"]).into(),
            node: text(&pod["spec"]["nodeName"]).into(),
            address: SocketAddrV4::new(
                text(&pod["status"]["podIP"]).parse().unwrap(),
                server::PORT,
            ),
        })
    }
}

pub async fn replicas(rig: &Rig) -> Vec<Pod> {
    let pods = rig.cluster.list(&format!("{PODS}?labelSelector=app=web")).await;
    pods.iter().filter_map(Pod::if_ready).collect()
}

/// A kind of load balancer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Classic,
    Nlb,
    Azure,
}

impl Kind {
    pub fn all(rig: &Rig) -> Vec<Self> {
        match rig.fake {
            Fake::Aws(_) => vec![Self::Classic, Self::Nlb],
            Fake::Azure(_) => vec![Self::Azure],
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Nlb => "nlb",
            Self::Azure => "azure",
        }
    }

    /// A Service for the workload. On AWS it is probed as often as on Azure, to save time.
    pub fn service(self) -> Value {
        let annotations = match self {
            Self::Classic => json!({
                format!("{AWS}-connection-draining-enabled"): "true",
                // The controller waits out this whole timeout in real time.
                format!("{AWS}-connection-draining-timeout"): "30",
                format!("{AWS}-healthcheck-interval"): "5",
                format!("{AWS}-healthcheck-timeout"): "4",
            }),
            Self::Nlb => json!({
                format!("{AWS}-type"): "nlb",
                format!("{AWS}-healthcheck-interval"): "5",
                format!("{AWS}-healthcheck-timeout"): "4",
            }),
            Self::Azure => json!({}),
        };
        let ports = json!([{"name": "http", "port": 80, "targetPort": server::PORT}]);
        json!({
            "metadata": {"annotations": annotations},
            "spec": {"selector": {"app": "web"}, "ports": ports},
        })
    }
}

pub fn annotate(service: &mut Value, key: &str, value: &str) {
    service["metadata"]["annotations"][key] = value.into();
}

/// A Service whose load balancer is serving traffic.
pub struct Service {
    pub exposed: Exposed,
    pub address: SocketAddrV4,
}

/// Creates the Services, and waits until each load balancer uses every Node.
pub async fn expose(rig: &Rig, manifests: Vec<(String, Value)>) -> Vec<Service> {
    let mut created = Vec::new();
    for (name, manifest) in manifests {
        created.push(world::create_service(&rig.cluster, &name, manifest).await);
    }
    let mut services = Vec::new();
    for exposed in created {
        let address = serving(rig, &exposed).await;
        services.push(Service { exposed, address });
    }
    services
}

/// Waits until the data plane reports that the load balancer sends to every Node and to no other
/// machine.
pub async fn serving(rig: &Rig, service: &Exposed) -> SocketAddrV4 {
    let nodes = rig.nodes.iter().map(|node| node.machine.ip.parse::<Ipv4Addr>().unwrap()).collect();
    wait(&format!("every Node is healthy behind {}", service.name), async || {
        let status = rig.get(&service.path()).await?["status"].take();
        let ingress = &status["loadBalancer"]["ingress"][0];
        let address = ingress["ip"].as_str().or(ingress["hostname"].as_str());
        let address = address.ok_or_else(|| status.to_string())?;
        let healthy = rig.data_plane.healthy_receivers(address);
        require(healthy == nodes, format!("only {healthy:?}"))?;
        Ok(SocketAddrV4::new(rig.data_plane.resolve(address), 80))
    })
    .await
}

pub async fn delete(rig: &Rig, services: &[Service]) {
    for service in services {
        rig.cluster.delete(&service.exposed.path()).await;
    }
    for Service { exposed, .. } in services {
        let gone = async || require(rig.get(&exposed.path()).await.is_err(), "it is still there");
        wait(&format!("{} is gone", exposed.name), gone).await;
    }
}
