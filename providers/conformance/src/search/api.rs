//! An in-memory API server, with only what the service controller uses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Cluster, Endpoint, Error, Node, Result, Service, Uid, Want};
use cloud_controller_core::Delta;
use cloud_controller_core::services::{
    ClusterApi, Condition, Endpoints, EventType, NodeState, ServiceView, Write,
};
use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::judge::SharedJudge;

/// The one-way latency of a write.
const LATENCY: Duration = Duration::from_millis(5);

/// The finalizer and the condition of a Service, which a provider does not see.
#[derive(Clone, Default)]
pub(super) struct Marks {
    has_finalizer: bool,
    condition: Option<Condition>,
}

type Watches<V> = Vec<UnboundedSender<Delta<V>>>;

#[derive(Default)]
struct State {
    marks: BTreeMap<Uid, Marks>,
    /// The Services as last sent to the watches.
    services: BTreeMap<Uid, Arc<ServiceView>>,
    nodes: BTreeMap<String, Arc<Node>>,
    service_watches: Watches<ServiceView>,
    node_watches: Watches<Node>,
    endpoints: BTreeMap<Uid, Arc<[Endpoint]>>,
    endpoint_watches: Vec<UnboundedSender<Uid>>,
}

pub(super) struct Api {
    cluster: Arc<Mutex<Arc<Cluster>>>,
    judge: SharedJudge,
    state: Mutex<State>,
}

impl Api {
    pub fn new(cluster: Arc<Mutex<Arc<Cluster>>>, judge: SharedJudge) -> Self {
        Self { cluster, judge, state: Mutex::default() }
    }

    pub fn marks(&self) -> BTreeMap<Uid, Marks> {
        self.state.lock().marks.clone()
    }

    pub fn set_marks(&self, marks: BTreeMap<Uid, Marks>) {
        self.state.lock().marks = marks;
    }

    pub fn services(&self) -> Vec<Arc<ServiceView>> {
        self.state.lock().services.values().cloned().collect()
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.state.lock().nodes.values().cloned().collect()
    }

    pub fn watch_services(&self) -> UnboundedReceiver<Delta<ServiceView>> {
        let (sender, receiver) = mpsc::unbounded();
        self.state.lock().service_watches.push(sender);
        receiver
    }

    pub fn watch_nodes(&self) -> UnboundedReceiver<Delta<Node>> {
        let (sender, receiver) = mpsc::unbounded();
        self.state.lock().node_watches.push(sender);
        receiver
    }

    pub fn watch_endpoints(&self) -> UnboundedReceiver<Uid> {
        let (sender, receiver) = mpsc::unbounded();
        self.state.lock().endpoint_watches.push(sender);
        receiver
    }

    /// Removes the deleted Services that no finalizer holds, and tells the watches what changed.
    pub fn publish(&self) -> Arc<Cluster> {
        let (mut cluster, state) = (self.cluster.lock(), &mut *self.state.lock());
        let marks = |uid: &Uid| state.marks.get(uid).cloned().unwrap_or_default();
        let services = &mut Arc::make_mut(&mut cluster).services;
        services.retain(|uid, service| service.want == Want::Present || marks(uid).has_finalizer);
        let view = |(uid, service): (&Uid, &Arc<Service>)| {
            let Marks { has_finalizer, condition } = marks(uid);
            let view =
                ServiceView { has_finalizer, condition, ..ServiceView::new(service.clone()) };
            (uid.clone(), Arc::new(view))
        };
        let services = services.iter().map(view).collect();
        let nodes = cluster.nodes.iter().map(|node| (node.name.clone(), node.clone())).collect();
        announce(&mut state.services, services, &mut state.service_watches);
        announce(&mut state.nodes, nodes, &mut state.node_watches);
        for (uid, endpoints) in &cluster.endpoints {
            if state.endpoints.get(uid) != Some(endpoints) {
                state.endpoint_watches.retain(|watch| watch.unbounded_send(uid.clone()).is_ok());
            }
        }
        state.endpoints.clone_from(&cluster.endpoints);
        cluster.clone()
    }

    fn store(&self, uid: &Uid, write: &Write) -> Result<()> {
        let (mut cluster, mut state) = (self.cluster.lock(), self.state.lock());
        let Some(service) = Arc::make_mut(&mut cluster).services.get_mut(uid) else {
            let is_release = matches!(write, Write::Release { .. });
            return if is_release { Ok(()) } else { Err(Error::transient("no such Service")) };
        };
        let marks = state.marks.entry(uid.clone()).or_default();
        match write {
            Write::Claim => marks.has_finalizer = true,
            Write::Status(wanted) => {
                marks.condition.clone_from(&wanted.condition);
                self.judge.lock().addresses_reported(service, &wanted.service.ingress);
                Arc::make_mut(service).ingress.clone_from(&wanted.service.ingress);
            }
            Write::Release { clear_addresses } => {
                *marks = Marks::default();
                Arc::make_mut(service).ingress.retain(|_| !clear_addresses);
                self.judge.lock().finalizer_removed(service);
            }
        }
        Ok(())
    }
}

fn announce<K: Ord, V: PartialEq>(
    told: &mut BTreeMap<K, Arc<V>>,
    now: BTreeMap<K, Arc<V>>,
    watches: &mut Watches<V>,
) {
    let mut send = |old: Option<&Arc<V>>, new: Option<&Arc<V>>| {
        let delta = || Delta { old: old.cloned(), new: new.cloned() };
        watches.retain(|watch| old == new || watch.unbounded_send(delta()).is_ok());
    };
    now.iter().for_each(|(key, new)| send(told.get(key), Some(new)));
    told.iter()
        .filter(|(key, _)| !now.contains_key(key))
        .for_each(|(_, old)| send(Some(old), None));
    *told = now;
}

impl ClusterApi for Api {
    fn endpoints(&self, service: &Uid) -> Option<Arc<Endpoints>> {
        let all = self.state.lock().endpoints.get(service)?.clone();
        let nodes = all.iter().filter(|it| it.is_target()).filter_map(|it| it.node.clone());
        Some(Arc::new(Endpoints { any: !all.is_empty(), nodes: nodes.collect(), all: Some(all) }))
    }

    async fn write_drained(&self, _: &NodeState, _: Option<&Condition>) -> Result<()> {
        Ok(())
    }

    async fn write(&self, view: &ServiceView, write: &Write) -> Result<()> {
        sleep(LATENCY).await;
        let stored = self.store(&view.service.uid, write);
        self.publish();
        sleep(LATENCY).await;
        stored
    }

    fn event(&self, service: &Service, _: EventType, reason: &'static str, message: String) {
        if reason == "DriftDetected" {
            self.judge.lock().drift_reported(service, &message);
        }
    }
}
