//! Pod readiness gates that wait for a load balancer's health check.
//!
//! A gate opens once its Pod is healthy, and then stays open: a Pod that is not ready leaves the
//! load balancer, and could never become healthy again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use cloud_api::{ErrorKind, HealthCheck, Labels, Result, Service, TargetState, Uid};
use cloud_controller_core::services::Condition;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Pod, PodIP, PodReadinessGate};
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;

use super::slim::{Slim, View};
use super::{Cache, Delta, condition, explain};

/// A Pod that has readiness gates. A cache holds only those whose containers are ready.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct PodView {
    uid: String,
    name: String,
    addresses: Vec<IpAddr>,
    /// The condition of each gate.
    gates: BTreeMap<String, Option<Condition>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Spec {
    readiness_gates: Vec<PodReadinessGate>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Status {
    conditions: Vec<condition::Stored>,
    #[serde(rename = "podIPs")]
    pod_ips: Vec<PodIP>,
}

impl PodView {
    fn read(Slim { metadata, spec, status }: Slim<Self>) -> Option<Self> {
        let find = |kind: &str| condition::find(&status.conditions, kind);
        let gates = spec.readiness_gates.into_iter().map(|gate| gate.condition_type);
        let view = Self {
            uid: metadata.uid?,
            name: metadata.name?,
            addresses: status.pod_ips.iter().filter_map(|it| it.ip.parse().ok()).collect(),
            gates: gates.map(|gate| (gate.clone(), find(&gate))).collect(),
        };
        (!view.gates.is_empty()).then_some(view)
    }
}

impl View for PodView {
    type Object = Pod;
    type Spec = Spec;
    type Status = Status;

    fn of(pod: Slim<Self>) -> Option<Self> {
        condition::find(&pod.status.conditions, "ContainersReady").filter(Condition::is_true)?;
        Self::read(pod)
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}

/// For each Service that has had an unready Pod: its selector, and a cache of its Pods.
type Watches = HashMap<Uid, (Labels, Cache<PodView>)>;

pub(crate) struct Gates {
    client: Client,
    prefix: &'static str,
    watches: Mutex<Watches>,
    changed: UnboundedSender<Delta<PodView>>,
}

impl Gates {
    pub(super) fn new(
        client: Client,
        prefix: &'static str,
        changed: UnboundedSender<Delta<PodView>>,
    ) -> Self {
        Self { client, prefix, watches: Mutex::default(), changed }
    }

    /// Stops the watches of Services that are gone or whose selector has changed.
    pub(super) fn retain(&self, services: &[&Service]) {
        self.watches.lock().retain(|uid, (selector, _)| {
            services.iter().any(|service| service.uid == *uid && service.selector == *selector)
        });
    }

    /// Watches the Service's Pods, unless it does so already.
    pub(super) async fn watch(&self, service: &Service) -> Result<()> {
        let pairs: Vec<_> = service.selector.iter().map(|(k, v)| format!("{k}={v}")).collect();
        if pairs.is_empty() || self.watches.lock().contains_key(&service.uid) {
            return Ok(());
        }
        let namespace = format!("metadata.namespace={}", service.namespace);
        let config = watcher::Config::default().labels(&pairs.join(",")).fields(&namespace);
        let pods = Cache::try_start(self.client.clone(), config).await?;
        pods.notify(self.changed.clone());
        self.watches.lock().insert(service.uid.clone(), (service.selector.clone(), pods));
        Ok(())
    }

    fn pods(&self, service: &Uid) -> Vec<Arc<PodView>> {
        self.watches.lock().get(service).map(|(_, pods)| pods.list()).unwrap_or_default()
    }

    /// The names of the Service's Pods whose containers are ready, and that have such a gate.
    pub(super) fn gated(&self, service: &Uid) -> BTreeSet<String> {
        let is_gated = |pod: &Arc<PodView>| pod.gates.keys().any(|it| it.starts_with(self.prefix));
        self.pods(service).into_iter().filter(is_gated).map(|pod| pod.name.clone()).collect()
    }

    /// Updates the gates that are still closed from the results in `checks`.
    pub async fn set(&self, service: &Service, checks: &[HealthCheck]) -> Result<()> {
        let verdict = |pod: &PodView, gate: &String| {
            let check = checks.iter().find(|it| it.readiness_gate.as_ref() == Some(gate))?;
            let targets = check.endpoints.iter().filter(|it| pod.addresses.contains(&it.address));
            let worst = targets.max_by_key(|target| target.state)?;
            Some(match worst.state {
                TargetState::Healthy => Condition::new(Some(true), "Healthy", "It is healthy"),
                _ => Condition::new(Some(false), "NotHealthy", &worst.reason),
            })
        };
        self.write(service, &self.pods(&service.uid), verdict).await
    }

    /// Opens gates whose health check is gone, also on the Pods that are still starting.
    pub async fn open(&self, service: &Service, gone: &BTreeSet<String>) -> Result<()> {
        if gone.is_empty() {
            return Ok(());
        }
        // List the whole namespace: the selector may have changed together with the port.
        let listed = match self.api(service).list(&ListParams::default()).await.map_err(explain) {
            // Without this permission no gate has ever opened, and it must not block a deletion.
            Err(error) if error.kind() == ErrorKind::Denied => return Ok(()),
            listed => listed?,
        };
        let pods: Vec<_> = listed.into_iter().filter_map(PodView::read).map(Arc::new).collect();
        let open = || Condition::new(Some(true), "NoHealthCheck", "Its health check is gone");
        self.write(service, &pods, |_, gate| gone.contains(gate).then(open)).await
    }

    fn api(&self, service: &Service) -> Api<Slim<PodView>> {
        Api::namespaced(self.client.clone(), &service.namespace)
    }

    async fn write(
        &self,
        service: &Service,
        pods: &[Arc<PodView>],
        verdict: impl Fn(&PodView, &String) -> Option<Condition>,
    ) -> Result<()> {
        let api = &self.api(service);
        let options = &PatchParams::default();
        let mut writes = Vec::new();
        for pod in pods {
            let closed =
                pod.gates.iter().filter(|(_, it)| !it.as_ref().is_some_and(Condition::is_true));
            let conditions: Vec<_> = closed
                .filter_map(|(gate, old)| {
                    condition::patch(gate, old.as_ref(), Some(&verdict(pod, gate)?))
                })
                .collect();
            if conditions.is_empty() {
                continue;
            }
            let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": conditions}});
            writes.push(async move {
                match api.patch_status(&pod.name, options, &Patch::Strategic(patch)).await {
                    Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
                    result => result.map(drop).map_err(explain),
                }
            });
        }
        join_all(writes).await.into_iter().collect()
    }
}
