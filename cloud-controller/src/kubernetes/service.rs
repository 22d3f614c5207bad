//! The cached form of a Service, and which Services we manage.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{
    Affinity, Ingress, IpFamily, Labels, OtherController, Port, Protocol, Result, Service,
    TrafficPolicy, Uid, Want,
};
use cloud_controller_core::services::ServiceView;
use k8s_openapi::api::core::v1::{
    self as core, LoadBalancerIngress, LoadBalancerStatus, ServicePort, ServiceSpec,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ListParams;
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::mpsc::{self, UnboundedReceiver};

use super::slim::{Slim, View};
use super::{Cache, condition, explain};
use crate::cli::boolean;

pub(super) const FINALIZER: &str = "service.kubernetes.io/load-balancer-cleanup";
pub(super) const READY: &str = "cloud-controller/LoadBalancerReady";
pub(super) const HEALTHY: &str = "cloud-controller/BackendsHealthy";
const PAUSED: &str = "cloud-controller/paused";
/// An annotation that we write: the comma-separated readiness gates for the Service's new Pods.
pub(super) const READINESS_GATES: &str = "cloud-controller/readiness-gates";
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

    fn of(object: Slim<Self>) -> Option<Self> {
        read(object, None, |_| {})
    }

    fn uid(&self) -> &str {
        self.service.uid.as_str()
    }
}

/// Watches the Services that we manage. Also returns a channel of those that have no address and
/// wait for the other controller, each time that they are seen.
pub(crate) async fn watch_services(
    client: Client,
    other: Option<OtherController>,
) -> (Cache<ServiceView>, UnboundedReceiver<Service>) {
    let (sender, waiting) = mpsc::unbounded_channel();
    // The CLI tools drop the receiver.
    let read = move |object| read(object, other, |service| drop(sender.send(service.clone())));
    (Cache::start_reading(client, Default::default(), read).await, waiting)
}

fn read(
    Slim { metadata, spec, status }: Slim<ServiceView>,
    other: Option<OtherController>,
    waits: impl FnOnce(&Service),
) -> Option<ServiceView> {
    let finalizers = metadata.finalizers.unwrap_or_default();
    let is_balancer = spec.type_.as_deref() == Some("LoadBalancer");
    let is_deleted = metadata.deletion_timestamp.is_some();
    let conditions = status.conditions.unwrap_or_default();
    let condition = condition::find(&conditions, READY);

    let mut service = Service::new(Uid::new(&metadata.uid?), metadata.namespace?, metadata.name?);
    service.annotations = metadata.annotations.unwrap_or_default();
    service.annotations.remove(LAST_APPLIED);
    let gates = service.annotations.remove(READINESS_GATES).unwrap_or_default();
    service.labels = metadata.labels.into_iter().flatten().collect();
    let addresses = status.load_balancer.and_then(|balancer| balancer.ingress);
    service.ingress = addresses.into_iter().flatten().filter_map(ingress).collect();
    copy_spec(spec, &mut service);
    // Any value but false pauses: someone who mistypes it in an emergency still wants that.
    let pause = service.annotations.get(PAUSED).map_or("", |value| value.trim());
    service.paused = !pause.is_empty() && boolean(pause) != Some(false);

    let selects_other = other.is_some_and(|other| other.is_selected_by(&service));
    let replaced = other.filter(|other| other.is_replaced);
    if is_balancer && selects_other && replaced.is_none() && service.ingress.is_empty() {
        waits(&service);
    }
    let has = |finalizer: &str| finalizers.iter().any(|name| name == finalizer);
    let has_class = service.class.is_some();
    let is_ours = is_balancer && (!has_class || (selects_other && replaced.is_some()));
    // Other controllers use the standard finalizer too, and the one that we replace also serves
    // other classes and types. Such a Service was ours before only if it still has our condition.
    let has_usual = has(FINALIZER) && (!has_class || condition.is_some());
    let has_replaced = replaced.is_some_and(|other| has(other.finalizer))
        && (condition.is_some() || if selects_other { is_deleted } else { !has_class });
    let has_finalizer = if is_ours && !is_deleted {
        has(finalizer(&service, other))
    } else if has_usual || has_replaced {
        service.want = Want::Absent;
        true
    } else {
        return None;
    };
    Some(ServiceView {
        has_finalizer,
        is_ours,
        condition,
        health: condition::find(&conditions, HEALTHY),
        readiness_gates: gates.split_terminator(',').map(str::to_owned).collect(),
        ..ServiceView::new(Arc::new(service))
    })
}

/// The finalizer that the Service should have.
pub(super) fn finalizer(service: &Service, other: Option<OtherController>) -> &'static str {
    let replaced = other.filter(|other| other.is_replaced && other.is_selected_by(service));
    replaced.map_or(FINALIZER, |other| other.finalizer)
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
    service.selector = spec.selector.into_iter().flatten().collect();
    service.class = spec.load_balancer_class;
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
    port.target_port = match entry.target_port {
        Some(IntOrString::String(_)) => None,
        Some(IntOrString::Int(number)) => port_number(number).or(port.target_port),
        None => port.target_port,
    };
    port.app_protocol = entry.app_protocol;
    Some(port)
}

fn ingress(entry: LoadBalancerIngress) -> Option<Ingress> {
    let ip = entry.ip.and_then(|ip| ip.parse().ok()).map(Ingress::Ip);
    ip.or(entry.hostname.map(Ingress::Hostname))
}

/// Reads a Service from JSON; `None` if it does not concern us.
pub(crate) fn parse_service(
    object: Value,
    other: Option<OtherController>,
) -> serde_json::Result<Option<ServiceView>> {
    serde_json::from_value(object).map(|object| read(object, other, |_| {}))
}

/// The readiness gates of the Services that select a Pod with these labels.
pub(crate) async fn readiness_gates(
    client: Client,
    namespace: &str,
    labels: &Labels,
) -> Result<BTreeSet<String>> {
    let api = Api::<Slim<ServiceView>>::namespaced(client, namespace);
    let listed = api.list(&ListParams::default().fields("spec.type=LoadBalancer")).await;
    let gates = |Slim { metadata, spec, .. }: Slim<ServiceView>| {
        let selector = spec.selector.filter(|it| !it.is_empty())?;
        let selects = selector.iter().all(|(key, value)| labels.get(key) == Some(value));
        let gates = metadata.annotations?.remove(READINESS_GATES)?;
        (selects && metadata.deletion_timestamp.is_none()).then_some(gates)
    };
    let lists: Vec<_> = listed.map_err(explain)?.into_iter().filter_map(gates).collect();
    Ok(lists.iter().flat_map(|list| list.split_terminator(',')).map(str::to_owned).collect())
}
