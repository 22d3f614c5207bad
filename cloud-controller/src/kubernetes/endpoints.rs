//! The endpoints of our Services. Only EndpointSlices labelled with their names are watched.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Endpoint, EndpointState, Error, ErrorKind, LoadBalancers, Membership, Result, Service,
    TrafficPolicy, Uid,
};
use cloud_controller_core::services::Endpoints;
use futures::future::join_all;
use kube::Client;
use kube::runtime::watcher;
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::gates::{Gates, PodView};
use super::slices::{Entry, SERVICE_LABEL, SliceView};
use super::{Cache, Delta, ServiceView};
use crate::failures::Failures;
use crate::queue::wake_at;

/// How long changes are debounced, since each new Service restarts the watch.
const DEBOUNCE: Duration = Duration::from_millis(200);
const RETRY_AFTER_ERROR: Duration = Duration::from_secs(5);
/// The retry delay after a 403. The RBAC in Go's AWS manifests forbids this watch.
const RETRY_AFTER_FORBIDDEN: Duration = Duration::from_secs(300);

type EndpointsByService = Arc<Mutex<HashMap<Uid, Arc<Endpoints>>>>;

/// The watch ends when this is dropped.
pub(crate) struct EndpointCache {
    known: EndpointsByService,
    /// `None` if the cloud has no readiness gates.
    pub gates: Option<Arc<Gates>>,
    _watch: AbortOnDropHandle<()>,
}

impl EndpointCache {
    /// Waits for the first list, or for its failure. Also returns a channel of the Services whose
    /// endpoints change.
    pub async fn start(
        client: Client,
        services: Arc<Cache<ServiceView>>,
        balancers: Option<Arc<dyn LoadBalancers>>,
    ) -> (Self, UnboundedReceiver<Uid>) {
        let (changed, changes) = mpsc::unbounded_channel();
        let (_, service_changes) = services.list_and_subscribe();
        let known = EndpointsByService::default();
        let (pod_changed, pod_changes) = mpsc::unbounded_channel();
        let prefix = balancers.as_ref().and_then(|it| it.other_controller()?.readiness_gate_prefix);
        let gates = prefix.map(|prefix| Arc::new(Gates::new(client.clone(), prefix, pod_changed)));
        let mut endpoint_watcher = EndpointWatcher {
            client,
            services,
            balancers,
            gates: gates.clone(),
            known: known.clone(),
            changed,
            watch: None,
            retry_at: None,
            pods_retry_at: None,
            failures: Failures::default(),
        };
        endpoint_watcher.update().await;
        let watch = AbortOnDropHandle::new(tokio::spawn(
            endpoint_watcher.run(service_changes, pod_changes),
        ));
        (Self { known, gates, _watch: watch }, changes)
    }

    /// The Service's endpoints. `None` if they have not been read, or RBAC forbids it.
    pub fn get(&self, service: &Uid) -> Option<Arc<Endpoints>> {
        self.known.lock().get(service).cloned()
    }
}

struct Watch {
    names: BTreeSet<String>,
    slices: Cache<SliceView>,
    changes: UnboundedReceiver<Delta<SliceView>>,
}

struct EndpointWatcher {
    client: Client,
    services: Arc<Cache<ServiceView>>,
    balancers: Option<Arc<dyn LoadBalancers>>,
    gates: Option<Arc<Gates>>,
    known: EndpointsByService,
    changed: UnboundedSender<Uid>,
    watch: Option<Watch>,
    retry_at: Option<Instant>,
    pods_retry_at: Option<Instant>,
    failures: Failures<&'static str>,
}

impl EndpointWatcher {
    async fn run(
        mut self,
        mut services: UnboundedReceiver<Delta<ServiceView>>,
        mut pods: UnboundedReceiver<Delta<PodView>>,
    ) {
        loop {
            let slices = async { self.watch.as_mut()?.changes.recv().await };
            tokio::select! {
                Some(_) = services.recv() => {}
                Some(_) = slices => {}
                Some(_) = pods.recv() => {}
                () = wake_at(self.retry_at) => {}
                () = wake_at(self.pods_retry_at) => {}
            }
            sleep(DEBOUNCE).await;
            while services.try_recv().is_ok() || pods.try_recv().is_ok() {}
            while self.watch.as_mut().is_some_and(|watch| watch.changes.try_recv().is_ok()) {}
            self.update().await;
        }
    }

    async fn update(&mut self) {
        let services = self.services.list();
        let names: BTreeSet<_> = services.iter().map(|view| view.service.name.clone()).collect();
        self.retry_at.take_if(|at| *at <= Instant::now());
        self.pods_retry_at.take_if(|at| *at <= Instant::now());
        let is_covered = self.watch.as_ref().is_some_and(|watch| watch.names.is_superset(&names));
        if names.is_empty() {
            self.watch = None;
        } else if !is_covered && self.retry_at.is_none() {
            match self.start_watch(names).await {
                Ok(watch) => self.watch = Some(watch),
                Err(error) => {
                    let subject = "listing endpointslices, which drains rely on";
                    self.retry_at = Some(self.failed(subject, &error));
                }
            }
        }
        let slices: Vec<_> = self.watch.iter().flat_map(|watch| watch.slices.list()).collect();
        let mut entries = BTreeMap::<_, Vec<_>>::new();
        for slice in &slices {
            entries.entry((&slice.service.0, &slice.service.1)).or_default().extend(&slice.entries);
        }
        let is_watched = |name| self.watch.as_ref().is_some_and(|watch| watch.names.contains(name));
        let services = services.iter().map(|view| &*view.service).filter(|it| is_watched(&it.name));
        let services: Vec<_> = services
            .map(|it| (it, entries.remove(&(&it.namespace, &it.name)).unwrap_or_default()))
            .collect();
        self.watch_pods(&services).await;
        self.publish(&services);
    }

    /// Logs the failure, and says when to try again.
    fn failed(&mut self, subject: &'static str, error: &Error) -> Instant {
        let is_refused = error.kind() == ErrorKind::Denied;
        let delay = if is_refused { RETRY_AFTER_FORBIDDEN } else { RETRY_AFTER_ERROR };
        self.failures.note(subject, subject, error);
        Instant::now() + delay
    }

    fn membership(&self, service: &Service) -> Membership {
        self.balancers.as_ref().map_or(Membership::Nodes, |it| it.membership(service))
    }

    /// Only a Pod that is not ready can be waiting for a readiness gate.
    async fn watch_pods(&mut self, services: &[(&Service, Vec<&Entry>)]) {
        let Some(gates) = self.gates.clone() else { return };
        let direct = services.iter().filter(|(it, _)| self.membership(it) == Membership::Endpoints);
        gates.retain(&direct.clone().map(|(service, _)| *service).collect::<Vec<_>>());
        let is_starting =
            |it: &&Entry| !it.is_serving && it.endpoint.state != EndpointState::Terminating;
        let due = direct.filter(|(_, entries)| entries.iter().any(is_starting));
        let watches: Vec<_> = due.map(|(service, _)| gates.watch(service)).collect();
        if self.pods_retry_at.is_some() {
            return;
        }
        if let Some(error) = join_all(watches).await.into_iter().find_map(Result::err) {
            self.pods_retry_at =
                Some(self.failed("listing Pods for their readiness gates", &error));
        }
    }

    async fn start_watch(&self, names: BTreeSet<String>) -> Result<Watch> {
        let listed: Vec<_> = names.iter().map(String::as_str).collect();
        let selector = format!("{SERVICE_LABEL} in ({})", listed.join(","));
        let config = watcher::Config::default().labels(&selector);
        let slices = Cache::try_start(self.client.clone(), config).await?;
        let (_, changes) = slices.list_and_subscribe();
        Ok(Watch { names, slices, changes })
    }

    fn publish(&self, services: &[(&Service, Vec<&Entry>)]) {
        let mut known = self.known.lock();
        let mut old = std::mem::take(&mut *known);
        for (service, entries) in services {
            let ready = || entries.iter().filter(|entry| entry.is_ready);
            let mut endpoints = Endpoints { any: ready().next().is_some(), ..Endpoints::default() };
            if service.traffic_policy != TrafficPolicy::Cluster {
                endpoints.nodes = ready().filter_map(|it| it.endpoint.node.clone()).collect();
            }
            if self.membership(service) != Membership::Nodes {
                endpoints.all = Some(self.with_gates(service, entries));
            }
            if old.remove(&service.uid).is_none_or(|old| *old != endpoints) {
                // The CLI tools drop the receiver.
                let _ = self.changed.send(service.uid.clone());
            }
            known.insert(service.uid.clone(), Arc::new(endpoints));
        }
    }

    /// An endpoint may be in two slices for a moment.
    fn with_gates(&self, service: &Service, entries: &[&Entry]) -> Arc<[Endpoint]> {
        let gated = self.gates.as_ref().map(|it| it.gated(&service.uid)).unwrap_or_default();
        let endpoint = |entry: &&Entry| {
            let mut endpoint = entry.endpoint.clone();
            let is_gated = endpoint.pod.as_ref().is_some_and(|name| gated.contains(name));
            if is_gated && endpoint.state == EndpointState::NotReady {
                endpoint.state = EndpointState::Gated;
            }
            endpoint
        };
        entries.iter().map(endpoint).collect::<BTreeSet<_>>().into_iter().collect()
    }
}
