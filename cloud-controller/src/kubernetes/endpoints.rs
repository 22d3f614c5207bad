//! The ready endpoints of our Services. Only the EndpointSlices with their names are watched.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{ErrorKind, Result, TrafficPolicy, Uid};
use cloud_controller_core::services::Endpoints;
use k8s_openapi::api::discovery::v1::{EndpointConditions, EndpointSlice};
use kube::api::ListParams;
use kube::runtime::watcher;
use kube::{Api, Client};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::slim::{Slim, View};
use super::{Cache, Delta, ServiceView, explain};
use crate::failures::Failures;
use crate::queue::wake_at;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
/// For how long changes are gathered. A new Service restarts the watch.
const GATHER: Duration = Duration::from_millis(200);
const AFTER_AN_ERROR: Duration = Duration::from_secs(5);
/// The roles of Go's manifests for AWS do not allow this watch.
const AFTER_A_REFUSAL: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, PartialEq)]
struct SliceView {
    uid: String,
    /// The namespace and the name of its Service.
    service: (String, String),
    /// The Nodes of its ready endpoints. One outside of the cluster has none.
    ready: BTreeSet<Option<String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Endpoint {
    conditions: EndpointConditions,
    node_name: Option<String>,
}

impl View for SliceView {
    type Object = EndpointSlice;
    type Spec = Option<Vec<Endpoint>>;
    type Status = IgnoredAny;

    fn of(Slim { metadata, spec, .. }: Slim<Self>) -> Option<Self> {
        let ready = spec.into_iter().flatten().filter(|it| it.conditions.ready != Some(false));
        Some(Self {
            uid: metadata.uid?,
            service: (metadata.namespace?, metadata.labels?.remove(SERVICE_LABEL)?),
            ready: ready.map(|endpoint| endpoint.node_name).collect(),
        })
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}

type Known = Arc<Mutex<HashMap<Uid, Arc<Endpoints>>>>;

/// The watch ends when this is dropped.
pub(crate) struct EndpointCache {
    known: Known,
    _watch: AbortOnDropHandle<()>,
}

impl EndpointCache {
    /// Waits for the first list, or for its failure. Also gives each Service whose endpoints change.
    pub async fn start(
        client: Client,
        services: Arc<Cache<ServiceView>>,
    ) -> (Self, UnboundedReceiver<Uid>) {
        let (changed, changes) = mpsc::unbounded_channel();
        let (_, service_changes) = services.list_and_subscribe();
        let known = Known::default();
        let mut follower = Follower {
            client,
            services,
            known: known.clone(),
            changed,
            watch: None,
            retry_at: None,
            failures: Failures::default(),
        };
        follower.update().await;
        let watch = AbortOnDropHandle::new(tokio::spawn(follower.run(service_changes)));
        (Self { known, _watch: watch }, changes)
    }

    /// `None` if they have not been read, or may not be.
    pub fn get(&self, service: &Uid) -> Option<Arc<Endpoints>> {
        self.known.lock().get(service).cloned()
    }
}

struct Watch {
    names: BTreeSet<String>,
    slices: Cache<SliceView>,
    changes: UnboundedReceiver<Delta<SliceView>>,
}

struct Follower {
    client: Client,
    services: Arc<Cache<ServiceView>>,
    known: Known,
    changed: UnboundedSender<Uid>,
    watch: Option<Watch>,
    retry_at: Option<Instant>,
    failures: Failures<()>,
}

impl Follower {
    async fn run(mut self, mut services: UnboundedReceiver<Delta<ServiceView>>) {
        loop {
            let slices = async { self.watch.as_mut()?.changes.recv().await };
            tokio::select! {
                Some(_) = services.recv() => {}
                Some(_) = slices => {}
                () = wake_at(self.retry_at) => {}
            }
            sleep(GATHER).await;
            while services.try_recv().is_ok() {}
            while self.watch.as_mut().is_some_and(|watch| watch.changes.try_recv().is_ok()) {}
            self.update().await;
        }
    }

    async fn update(&mut self) {
        let services = self.services.list();
        let names: BTreeSet<_> = services.iter().map(|view| view.service.name.clone()).collect();
        self.retry_at.take_if(|at| *at <= Instant::now());
        let is_covered = self.watch.as_ref().is_some_and(|watch| watch.names.is_superset(&names));
        if names.is_empty() {
            self.watch = None;
        } else if !is_covered && self.retry_at.is_none() {
            match self.start_watch(names).await {
                Ok(watch) => self.watch = Some(watch),
                Err(error) => {
                    let is_refused = error.kind() == ErrorKind::Denied;
                    let delay = if is_refused { AFTER_A_REFUSAL } else { AFTER_AN_ERROR };
                    self.retry_at = Some(Instant::now() + delay);
                    self.failures.note((), "listing endpointslices, which drains rely on", &error);
                }
            }
        }
        self.publish(&services);
    }

    async fn start_watch(&self, names: BTreeSet<String>) -> Result<Watch> {
        let listed: Vec<_> = names.iter().map(String::as_str).collect();
        let selector = format!("{SERVICE_LABEL} in ({})", listed.join(","));
        // A cache would try for ever.
        let one = ListParams::default().limit(1);
        let api = Api::<Slim<SliceView>>::all(self.client.clone());
        api.list(&one).await.map_err(explain)?;
        let config = watcher::Config::default().labels(&selector);
        let slices = Cache::start_with(self.client.clone(), config).await;
        let (_, changes) = slices.list_and_subscribe();
        Ok(Watch { names, slices, changes })
    }

    fn publish(&self, services: &[Arc<ServiceView>]) {
        let slices = self.watch.iter().flat_map(|watch| watch.slices.list()).collect::<Vec<_>>();
        let mut ready = BTreeMap::<_, BTreeSet<_>>::new();
        for slice in &slices {
            ready.entry((&slice.service.0, &slice.service.1)).or_default().extend(&slice.ready);
        }
        let mut known = self.known.lock();
        let mut old = std::mem::take(&mut *known);
        for service in services.iter().map(|view| &view.service) {
            if self.watch.as_ref().is_none_or(|watch| !watch.names.contains(&service.name)) {
                continue;
            }
            let ready = ready.remove(&(&service.namespace, &service.name)).unwrap_or_default();
            let mut endpoints = Endpoints { any: !ready.is_empty(), nodes: BTreeSet::new() };
            if service.traffic_policy != TrafficPolicy::Cluster {
                endpoints.nodes = ready.into_iter().flatten().cloned().collect();
            }
            if old.remove(&service.uid).is_none_or(|old| *old != endpoints) {
                // The operator's commands do not listen.
                let _ = self.changed.send(service.uid.clone());
            }
            known.insert(service.uid.clone(), Arc::new(endpoints));
        }
    }
}
