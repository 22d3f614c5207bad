//! What we keep of a Service, and how we write to one.

use std::sync::Arc;

use cloud_api::{
    Affinity, Ingress, IpFamily, Port, Protocol, Result, Service, TrafficPolicy, Uid, Want,
};
use cloud_controller_core::services::ServiceView;
use k8s_openapi::api::core::v1::{
    self as core, LoadBalancerIngress, LoadBalancerStatus, ServicePort, ServiceSpec,
};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};

use super::slim::{Slim, View};
use super::{condition, explain};
use crate::cli::boolean;

const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
const READY: &str = "cloud-controller/LoadBalancerReady";
const HEALTHY: &str = "cloud-controller/BackendsHealthy";
const PAUSED: &str = "cloud-controller/paused";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Status {
    load_balancer: Option<LoadBalancerStatus>,
    conditions: Option<Vec<condition::Stored>>,
}

impl View for ServiceView {
    type Object = core::Service;
    type Spec = ServiceSpec;
    type Status = Status;

    fn of(Slim { metadata, spec, status }: Slim<Self>) -> Option<Self> {
        let has_finalizer = metadata.finalizers.iter().flatten().any(|name| name == FINALIZER);
        let conditions = status.conditions.unwrap_or_default();
        let condition = condition::find(&conditions, READY);
        let classed = spec.load_balancer_class.is_some();
        let is_ours = !classed && spec.type_.as_deref() == Some("LoadBalancer");
        let want = if is_ours && metadata.deletion_timestamp.is_none() {
            Want::Present
        } else if has_finalizer && (!classed || condition.is_some()) {
            // Other controllers use the same finalizer. A Service with a class was ours before
            // only if it still has our condition.
            Want::Absent
        } else {
            return None;
        };

        let uid = Uid::new(&metadata.uid?);
        let mut service = Service::new(uid, metadata.namespace?, metadata.name?);
        service.want = want;
        service.annotations = metadata.annotations.unwrap_or_default();
        service.annotations.remove(LAST_APPLIED);
        service.labels = metadata.labels.into_iter().flatten().collect();
        let addresses = status.load_balancer.and_then(|balancer| balancer.ingress);
        service.ingress = addresses.into_iter().flatten().filter_map(ingress).collect();
        copy_spec(spec, &mut service);
        // Whoever mistypes the value in an emergency still wants us to stop.
        let pause = service.annotations.get(PAUSED).map_or("", |value| value.trim());
        service.paused = !pause.is_empty() && boolean(pause) != Some(false);
        Some(Self {
            service: Arc::new(service),
            has_finalizer,
            is_ours,
            condition,
            health: condition::find(&conditions, HEALTHY),
        })
    }

    fn uid(&self) -> &str {
        self.service.uid.as_str()
    }
}

fn copy_spec(spec: ServiceSpec, service: &mut Service) {
    service.ports = spec.ports.into_iter().flatten().filter_map(port).collect();
    if spec.session_affinity.as_deref() == Some("ClientIP") {
        service.affinity = Affinity::ClientIp;
    }
    if spec.external_traffic_policy.as_deref() == Some("Local")
        && let Some(health_check_port) = spec.health_check_node_port.and_then(port_number)
    {
        service.traffic_policy = TrafficPolicy::Local { health_check_port };
    }
    service.source_ranges = spec.load_balancer_source_ranges.unwrap_or_default();
    service.load_balancer_ip = spec.load_balancer_ip.filter(|ip| !ip.is_empty());
    if let Some(families) = spec.ip_families.filter(|families| !families.is_empty()) {
        let family = |name: &String| if name == "IPv6" { IpFamily::V6 } else { IpFamily::V4 };
        service.ip_families = families.iter().map(family).collect();
    }
}

fn port_number(number: i32) -> Option<u16> {
    u16::try_from(number).ok().filter(|&number| number != 0)
}

fn port(entry: ServicePort) -> Option<Port> {
    let protocol = match entry.protocol.as_deref() {
        Some("UDP") => Protocol::Udp,
        Some("SCTP") => Protocol::Sctp,
        _ => Protocol::Tcp,
    };
    let mut port =
        Port::new(protocol, port_number(entry.port)?, entry.node_port.and_then(port_number));
    port.name = entry.name.unwrap_or_default();
    port.app_protocol = entry.app_protocol;
    Some(port)
}

fn ingress(entry: LoadBalancerIngress) -> Option<Ingress> {
    let ip = entry.ip.and_then(|ip| ip.parse().ok()).map(Ingress::Ip);
    ip.or(entry.hostname.map(Ingress::Hostname))
}

/// Reads a Service from JSON; `None` if it does not concern us.
pub(crate) fn parse_service(object: Value) -> serde_json::Result<Option<ServiceView>> {
    serde_json::from_value(object).map(ServiceView::of)
}

/// Writes only to `services/status`, which is all that Go's `service-controller` role may patch.
/// Every write names the Service's UID, so that none can hit a replacement of the same name.
pub(crate) struct ServiceWriter(Client);

impl ServiceWriter {
    pub fn new(client: Client) -> Self {
        Self(client)
    }

    /// Adds the finalizer.
    pub async fn claim(&self, view: &ServiceView) -> Result<()> {
        let patch = json!({"metadata": {"finalizers": [FINALIZER]}});
        self.patch(view, patch).await.map_err(|e| explain(e).context("adding the finalizer"))
    }

    /// Makes the status of `old` that of `new`, if they differ.
    pub async fn update(&self, old: &ServiceView, new: &ServiceView) -> Result<()> {
        let mut status = json!({});
        if old.service.ingress != new.service.ingress {
            let entry = |ingress: &Ingress| match ingress {
                Ingress::Ip(ip) => json!({"ip": ip}),
                name => json!({"hostname": name.to_string()}),
            };
            let entries: Vec<_> = new.service.ingress.iter().map(entry).collect();
            status["loadBalancer"]["ingress"] = json!(entries);
        }
        let conditions = condition_patches(old, Some(new));
        if !conditions.is_empty() {
            status["conditions"] = json!(conditions);
        }
        if status == json!({}) {
            return Ok(());
        }
        let written = self.patch(new, json!({"status": status})).await;
        written.map_err(|error| explain(error).context("writing the status"))
    }

    /// Removes the finalizer and our conditions, and if asked the addresses. A Service that is
    /// gone or replaced already is a success.
    pub async fn release(&self, view: &ServiceView, clear_addresses: bool) -> Result<()> {
        let mut patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}});
        let conditions = condition_patches(view, None);
        if !conditions.is_empty() {
            patch["status"]["conditions"] = json!(conditions);
        }
        if clear_addresses {
            patch["status"]["loadBalancer"]["ingress"] = Value::Null;
        }
        match self.patch(view, patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || is_other_uid(&status) => {
                Ok(())
            }
            result => result.map_err(|error| explain(error).context("removing the finalizer")),
        }
    }

    async fn patch(&self, view: &ServiceView, mut patch: Value) -> kube::Result<()> {
        let Service { namespace, name, uid, .. } = &*view.service;
        patch["metadata"]["uid"] = json!(uid.as_str());
        let api = Api::<Slim<ServiceView>>::namespaced(self.0.clone(), namespace);
        api.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
    }
}

fn is_other_uid(status: &kube::core::Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.is_invalid() && causes.any(|cause| cause.field == "metadata.uid")
}

/// Without `new`, they remove our conditions.
fn condition_patches(old: &ServiceView, new: Option<&ServiceView>) -> Vec<Value> {
    let ready = new.and_then(|new| new.condition.as_ref());
    let healthy = new.and_then(|new| new.health.as_ref());
    let second = condition::patch(HEALTHY, old.health.as_ref(), healthy);
    // The list takes the order of the patch, and scripts read `conditions[0]`.
    let keeps_its_place = || second.as_ref().and(ready).map(|_| json!({"type": READY}));
    let first = condition::patch(READY, old.condition.as_ref(), ready).or_else(keeps_its_place);
    first.into_iter().chain(second).collect()
}
