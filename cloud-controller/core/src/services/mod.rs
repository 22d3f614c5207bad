//! The service controller: gives each `LoadBalancer` Service its load balancer.
//!
//! One loop owns all state. It hands batches of Services to the provider and handles each report as
//! it arrives, while a separate queue writes the finalizer and the status. So a slow cloud delays
//! no write to the API server, and a failed write repeats no cloud call.

mod api;
pub mod backends;
pub mod drain;
mod drained;
mod endpoints;
mod entry;
mod health;
mod members;
mod reports;
mod snapshot;
mod syncs;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    BackendHealth, Endpoint, Fence, HealthCheck, LoadBalancers, Metrics, Report, Result, Uid, Want,
};
use futures::future::BoxFuture;
use futures::stream::{BoxStream, FuturesUnordered, SelectAll};
use futures::{FutureExt, StreamExt};
use tokio::time::Instant;

pub use self::api::{
    ClusterApi, Condition, Endpoints, EventType, Mark, NodeState, ServiceView, Write,
};
use self::backends::Nodes;
use self::drained::Marked;
use self::entry::{Entry, Phase};
pub use self::entry::{HAND_OVER, REPAIR};
use self::health::HealthLevel;
use self::members::NodeChanges;
use self::snapshot::Snapshot;
use self::syncs::{Job, SLOTS};
use crate::Delta;
use crate::confirmation::Confirmations;
use crate::drift::Resync;
use crate::health::Health;
use crate::metrics::{self, Registry};
use crate::queue::{Pace, Queue, wake_at};
use crate::ticker::Ticker;

const FULL: Pace = Pace {
    quiet: Duration::from_millis(100),
    patience: Duration::from_secs(1),
    first_retry: Duration::from_secs(5),
    last_retry: Duration::from_secs(300),
};
/// Each Node change touches every load balancer, so a scale-up is debounced for longer.
const MEMBERS: Pace =
    Pace { quiet: Duration::from_millis(500), patience: Duration::from_secs(5), ..FULL };
const STATUS: Pace = Pace {
    quiet: Duration::ZERO,
    patience: Duration::ZERO,
    first_retry: Duration::from_millis(500),
    last_retry: Duration::from_secs(60),
};
/// How many writes to the API server are in flight.
const MAX_WRITES_IN_FLIGHT: usize = 32;
/// How many changes from a watch are taken at once.
const CHUNK: usize = 1024;

pub struct Options {
    pub metrics: Arc<Registry>,
    pub health: Health,
    pub resync: Resync,
    pub fence: Fence,
    /// `None` if the cloud does not expose health check results.
    pub checks: Option<Arc<dyn BackendHealth>>,
}

/// The cluster at the start, and its changes from then on.
pub struct Watches {
    pub services: Vec<Arc<ServiceView>>,
    pub nodes: Vec<NodeState>,
    pub service_changes: BoxStream<'static, Delta<ServiceView>>,
    pub node_changes: BoxStream<'static, Delta<NodeState>>,
    /// The Services for which [`ClusterApi::endpoints`] has changed.
    pub endpoint_changes: BoxStream<'static, Uid>,
}

type HealthRead = (Uid, Result<Option<Vec<HealthCheck>>>);

struct Controller<'a, A> {
    api: &'a Arc<A>,
    balancers: &'a dyn LoadBalancers,
    checks: Option<&'a dyn BackendHealth>,
    options: &'a Options,
    started: Instant,
    read_lag: Duration,
    entries: BTreeMap<Uid, Entry>,
    nodes: Nodes,
    marked: BTreeMap<String, Marked>,
    /// The next time at which a draining Node's traffic ends.
    next_drain_end: Option<Instant>,
    /// When to evaluate every Service's health again.
    health_evaluation_at: Option<Instant>,
    snapshot: Snapshot,
    /// The endpoints that are newer than the snapshot's.
    pending_endpoints: BTreeMap<Uid, Arc<[Endpoint]>>,
    full: Queue<Uid>,
    members: Queue<Uid>,
    status: Queue<Uid>,
    node_status: Queue<String>,
    confirm_full: Confirmations<Uid>,
    confirm_members: Confirmations<Uid>,
    reports: SelectAll<BoxStream<'a, (Job, Uid, Report)>>,
    writes: FuturesUnordered<BoxFuture<'a, (Uid, Write, Result<()>)>>,
    node_writes: FuturesUnordered<BoxFuture<'a, (String, Result<Option<Condition>>)>>,
    health_reads: FuturesUnordered<BoxFuture<'a, HealthRead>>,
    /// The Services that were there at the start and have had no report yet.
    unsynced: Option<BTreeSet<Uid>>,
}

/// Runs until it is dropped.
pub async fn run(
    api: Arc<impl ClusterApi>,
    balancers: Arc<dyn LoadBalancers>,
    options: Options,
    watches: Watches,
) {
    let mut controller = Controller::new(&api, &*balancers, &options);
    controller.take_over(watches.services, watches.nodes);
    let mut services = watches.service_changes.ready_chunks(CHUNK);
    let mut nodes = watches.node_changes.ready_chunks(CHUNK);
    let mut endpoints = watches.endpoint_changes.ready_chunks(CHUNK);
    let part = options.resync.period / SLOTS;
    let mut ticker = Ticker::new(part, part);
    let mut slot = 0;
    loop {
        if controller.unsynced.take_if(|unsynced| unsynced.is_empty()).is_some() {
            tracing::info!("every Service has been synced once");
        }
        let next_batch = controller.batch_times().into_iter().flatten().min();
        let next_confirmation = controller.next_confirmation();
        let next_health_read = controller.next_health_read();
        let next_endpoints = controller.next_endpoints();
        // Watch events come first, so that a batch includes every known change.
        tokio::select! {
            biased;
            Some(deltas) = services.next() => {
                deltas.into_iter().for_each(|delta| controller.service_changed(delta));
                controller.decide_drains_if_any();
            }
            Some(deltas) = nodes.next() => controller.nodes_changed(&deltas),
            Some(uids) = endpoints.next() => controller.endpoints_changed(&uids),
            Some((name, result)) = controller.node_writes.next() => {
                controller.wrote_drained(name, result);
            }
            Some((uid, write, result)) = controller.writes.next() => {
                controller.written(&uid, &write, result);
            }
            Some((job, uid, report)) = controller.reports.next() => {
                controller.reported(job, &uid, report);
            }
            () = wake_at(next_endpoints) => controller.publish_endpoints(),
            () = wake_at(next_batch) => controller.dispatch(),
            () = wake_at(next_confirmation) => controller.confirm(),
            () = wake_at(controller.next_drain_end) => controller.update_drained_conditions(),
            () = wake_at(controller.health_evaluation_at) => controller.evaluate_all_health(),
            Some((uid, read)) = controller.health_reads.next() => {
                controller.health_was_read(&uid, read);
            }
            () = wake_at(next_health_read) => controller.read_health(),
            () = ticker.tick() => {
                slot = (slot + 1) % SLOTS;
                controller.resync(slot);
            }
        }
    }
}

impl<'a, A: ClusterApi> Controller<'a, A> {
    fn new(api: &'a Arc<A>, balancers: &'a dyn LoadBalancers, options: &'a Options) -> Self {
        for phase in Phase::ALL {
            options.metrics.record(&metrics::SERVICES, &[phase.label()], 0.0);
        }
        for level in HealthLevel::ALL {
            options.metrics.record(&metrics::BACKENDS, &[level.label()], 0.0);
        }
        let node_status =
            Queue::new("node-status", STATUS, options.metrics.clone(), options.health.clone());
        let queue =
            |name, pace| Queue::new(name, pace, options.metrics.clone(), options.health.clone());
        let read_lag = balancers.read_lag();
        Self {
            api,
            balancers,
            checks: options.checks.as_deref(),
            options,
            started: Instant::now(),
            read_lag,
            entries: BTreeMap::new(),
            nodes: Nodes::new(),
            marked: BTreeMap::new(),
            next_drain_end: None,
            health_evaluation_at: None,
            snapshot: Snapshot::default(),
            pending_endpoints: BTreeMap::new(),
            full: queue("service", FULL),
            members: queue("node", MEMBERS),
            status: queue("service-status", STATUS),
            node_status,
            confirm_full: Confirmations::new(read_lag),
            confirm_members: Confirmations::new(read_lag),
            reports: SelectAll::new(),
            writes: FuturesUnordered::new(),
            node_writes: FuturesUnordered::new(),
            health_reads: FuturesUnordered::new(),
            unsynced: None,
        }
    }

    fn take_over(&mut self, services: Vec<Arc<ServiceView>>, nodes: Vec<NodeState>) {
        self.nodes = nodes.into_iter().map(|state| (state.node.name.clone(), state)).collect();
        for view in services {
            self.service_changed(Delta { old: None, new: Some(view) });
        }
        self.decide_drains();
        for entry in self.entries.values_mut() {
            entry.is_inherited = entry.view.has_finalizer;
        }
        let active = self.entries.iter().filter(|(_, entry)| !entry.is_stopped());
        self.unsynced = Some(active.map(|(uid, _)| uid.clone()).collect());
    }

    fn service_changed(&mut self, delta: Delta<ServiceView>) {
        let Some(view) = delta.new.clone().or(delta.old) else { return };
        let uid = view.service.uid.clone();
        let due = match (self.entries.get_mut(&uid), delta.new) {
            (Some(entry), new) => entry.update(new),
            (None, Some(new)) => {
                let mut entry = Entry::new(new, &self.nodes);
                entry.endpoints = self.api.endpoints(&uid);
                // A sync normally starts the health polling, but a paused Service gets none.
                if view.service.paused {
                    entry.health.read_soon();
                }
                self.entries.insert(uid.clone(), entry).is_none()
            }
            (None, None) => return,
        };
        self.follow_endpoints(&uid);
        if due {
            self.full.add(uid.clone());
            if let Some(why) = &view.hold {
                self.warning(&view.service, HAND_OVER, why);
            }
            if view.service.paused {
                let message = "Nothing is written for this Service, not even its deletion, until \
                               the annotation cloud-controller/paused is removed";
                self.warning(&view.service, "LoadBalancerPaused", message);
            }
        }
        self.refresh(&uid);
    }

    fn nodes_changed(&mut self, deltas: &[Delta<NodeState>]) {
        for delta in deltas {
            if let Some(new) = &delta.new {
                self.nodes.insert(new.node.name.clone(), NodeState::clone(new));
            } else if let Some(old) = &delta.old {
                self.nodes.remove(&old.node.name);
                self.marked.remove(&old.node.name);
            }
        }
        self.decide_drains();
        self.schedule_health_evaluation();
        let changes = NodeChanges::of(deltas);
        for (uid, entry) in self.entries.iter().filter(|_| !changes.is_empty()) {
            if changes.concern(self.balancers.node_labels(&entry.view.service)) {
                self.members.add(uid.clone());
            }
        }
    }

    fn decide_drains_if_any(&mut self) {
        if !self.marked.is_empty() {
            self.decide_drains();
        }
    }

    /// Propagates a changed entry to the provider's snapshot, the metrics and the API server.
    fn refresh(&mut self, uid: &Uid) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        if entry.is_abandoned() {
            return self.forget(uid);
        }
        self.snapshot.put(entry.service());
        let counted = (entry.phase(), entry.health.level);
        let old = entry.counted.replace(counted);
        if entry.write().is_some() && !entry.writing && !self.status.contains(uid) {
            self.status.add(uid.clone());
        }
        self.recount(old, Some(counted));
    }

    fn forget(&mut self, uid: &Uid) {
        let old = self.entries.remove(uid).and_then(|entry| entry.counted);
        self.recount(old, None);
        self.snapshot.remove(uid);
        self.pending_endpoints.remove(uid);
        for queue in [&mut self.full, &mut self.members, &mut self.status] {
            queue.remove(uid);
        }
        self.confirm_full.remove(uid);
        self.confirm_members.remove(uid);
        self.unsynced.as_mut().map(|unsynced| unsynced.remove(uid));
    }

    fn recount(&self, old: Option<(Phase, HealthLevel)>, new: Option<(Phase, HealthLevel)>) {
        for (counted, step) in [(old, -1.0), (new, 1.0)] {
            if let Some((phase, level)) = counted {
                self.options.metrics.adjust(&metrics::SERVICES, &[phase.label()], step);
                self.options.metrics.adjust(&metrics::BACKENDS, &[level.label()], step);
            }
        }
    }

    /// When each of the four queues has its next batch.
    fn batch_times(&self) -> [Option<Instant>; 4] {
        let entries = &self.entries;
        let room = self.writes.len() < MAX_WRITES_IN_FLIGHT;
        [
            self.full.next_batch(holds(entries, Entry::may_sync)),
            self.members.next_batch(holds(entries, Entry::is_served)),
            room.then(|| self.status.next_batch(holds(entries, |entry| !entry.writing))).flatten(),
            self.node_status.next_batch(|_| true),
        ]
    }

    fn dispatch(&mut self) {
        let times = self.batch_times();
        let now = Instant::now();
        let [full, members, status, node_status] = times.map(|at| at.is_some_and(|at| at <= now));
        if full {
            let due = self.full.take(holds(&self.entries, Entry::may_sync));
            self.begin_full_sync(&due);
            self.start(Job::Full, due);
        }
        if members {
            let due = self.members.take(holds(&self.entries, Entry::is_served));
            self.start(Job::Members, due);
        }
        if status {
            for uid in self.status.take(holds(&self.entries, |entry| !entry.writing)) {
                self.start_write(uid);
            }
        }
        if node_status {
            for name in self.node_status.take(|_| true) {
                self.write_drained(name);
            }
        }
    }

    fn start_write(&mut self, uid: Uid) {
        let planned = self.entries.get_mut(&uid).and_then(|entry| Some((entry.write()?, entry)));
        let Some((write, entry)) = planned else {
            self.status.done(&uid);
            return;
        };
        entry.writing = true;
        let api = self.api;
        let view = entry.view.clone();
        let send = async move {
            let result = api.write(&view, &write).await;
            (uid, write, result)
        };
        self.writes.push(send.boxed());
    }

    fn written(&mut self, uid: &Uid, write: &Write, result: Result<()>) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        entry.writing = false;
        let service = entry.view.service.clone();
        let _span = entry.span().entered();
        self.status.finish(uid.clone(), format_args!("Service {service}"), &result);
        match (result, write) {
            (Ok(()), Write::Release { .. }) if entry.view.service.want == Want::Absent => {
                return self.forget(uid);
            }
            (Ok(()), write) => entry.wrote(write),
            (Err(error), _) => self.warning(&service, "SyncLoadBalancerFailed", error),
        }
        self.refresh(uid);
    }
}

fn holds(entries: &BTreeMap<Uid, Entry>, test: impl Fn(&Entry) -> bool) -> impl Fn(&Uid) -> bool {
    move |uid| entries.get(uid).is_some_and(&test)
}
