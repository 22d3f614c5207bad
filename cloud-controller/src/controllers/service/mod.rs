//! The service controller: gives each `LoadBalancer` Service its load balancer.
//!
//! One loop owns all state. It hands batches of due Services to the provider and takes each
//! report as it comes, while a queue of its own brings the finalizer and the status in line. So a
//! slow cloud holds up no write to the API server, and a failed write repeats no cloud call.

mod entry;
mod reports;
mod snapshot;

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Batch, Error, LoadBalancers, Metrics, Mode, Report, Result, Scope, Uid, Want};
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream, FuturesUnordered, SelectAll};
use futures::{FutureExt, StreamExt};

use self::entry::{Entry, Phase, Write};
use self::snapshot::Snapshot;
use super::{Context, Ticker, WRITES};
use crate::kubernetes::{Cache, Delta, NodeView, ServiceView, ServiceWriter, UNINITIALIZED};
use crate::metrics;
use crate::queue::{Pace, Queue, wake_at};

const FULL: Pace = Pace {
    quiet: Duration::from_millis(100),
    patience: Duration::from_secs(1),
    first_retry: Duration::from_secs(5),
    last_retry: Duration::from_secs(300),
};
/// Each round touches every load balancer, so a scale-up is gathered for longer.
const MEMBERS: Pace =
    Pace { quiet: Duration::from_millis(500), patience: Duration::from_secs(5), ..FULL };
const STATUS: Pace = Pace {
    quiet: Duration::ZERO,
    patience: Duration::ZERO,
    first_retry: Duration::from_millis(500),
    last_retry: Duration::from_secs(60),
};
/// The resync period is cut into this many parts, and each Service is checked in one of them.
const SLOTS: u32 = 10;

/// What the provider is asked to do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    Full,
    Members,
    /// A dry run that looks for drift.
    Check,
}

struct Controller<'a> {
    context: &'a Context,
    balancers: &'a dyn LoadBalancers,
    writer: &'a ServiceWriter,
    entries: HashMap<Uid, Entry>,
    snapshot: Snapshot,
    full: Queue<Uid>,
    members: Queue<Uid>,
    status: Queue<Uid>,
    reports: SelectAll<BoxStream<'a, (Job, Uid, Report)>>,
    writes: FuturesUnordered<BoxFuture<'a, (Uid, Write, Result<()>)>>,
    /// The Services that were there at the start and have had no report yet.
    unsynced: Option<HashSet<Uid>>,
}

pub(crate) async fn run(
    context: Context,
    services: Arc<Cache<ServiceView>>,
    balancers: Arc<dyn LoadBalancers>,
) {
    let writer = ServiceWriter::new(context.client.clone());
    let (mut services, mut nodes) = (services.subscribe(), context.nodes.subscribe());
    let mut controller = Controller::new(&context, &*balancers, &writer);
    // The first sync of each Service covers the Nodes that are there now.
    while nodes.try_recv().is_ok() {}
    while let Ok(delta) = services.try_recv() {
        controller.service_changed(delta);
    }
    let active = controller.entries.iter().filter(|(_, entry)| !entry.view.service.paused);
    controller.unsynced = Some(active.map(|(uid, _)| uid.clone()).collect());

    let part = context.resync.period / SLOTS;
    let (mut ticker, mut slot, hasher) = (Ticker::new(part, part), 0, RandomState::new());
    let (mut service_deltas, mut node_deltas) = (Vec::new(), Vec::new());
    loop {
        if controller.unsynced.take_if(|unsynced| unsynced.is_empty()).is_some() {
            tracing::info!("every Service has been synced once");
        }
        let next_batch = controller.next_batch();
        tokio::select! {
            1.. = services.recv_many(&mut service_deltas, 1024) => {
                service_deltas.drain(..).for_each(|delta| controller.service_changed(delta));
            }
            1.. = nodes.recv_many(&mut node_deltas, 1024) => {
                controller.nodes_changed(&std::mem::take(&mut node_deltas));
            }
            Some((job, uid, report)) = controller.reports.next() => {
                controller.reported(job, &uid, report);
            }
            Some((uid, write, result)) = controller.writes.next() => {
                controller.written(&uid, &write, result);
            }
            () = wake_at(next_batch) => controller.dispatch(),
            () = ticker.tick() => {
                slot = (slot + 1) % u64::from(SLOTS);
                controller.resync(|uid| hasher.hash_one(uid) % u64::from(SLOTS) == slot);
            }
        }
    }
}

impl<'a> Controller<'a> {
    fn new(
        context: &'a Context,
        balancers: &'a dyn LoadBalancers,
        writer: &'a ServiceWriter,
    ) -> Self {
        for phase in Phase::ALL {
            context.metrics.record(&metrics::SERVICES, &[phase.label()], 0.0);
        }
        Self {
            context,
            balancers,
            writer,
            entries: HashMap::new(),
            snapshot: Snapshot::new(context.nodes.clone()),
            full: context.queue("service", FULL),
            members: context.queue("node", MEMBERS),
            status: context.queue("service-status", STATUS),
            reports: SelectAll::new(),
            writes: FuturesUnordered::new(),
            unsynced: None,
        }
    }

    fn service_changed(&mut self, delta: Delta<ServiceView>) {
        let Some(view) = delta.new.clone().or(delta.old) else { return };
        let uid = view.service.uid.clone();
        let due = match (self.entries.get_mut(&uid), delta.new) {
            (Some(entry), new) => entry.update(new),
            (None, Some(new)) => self.entries.insert(uid.clone(), Entry::new(new)).is_none(),
            (None, None) => return,
        };
        if due {
            self.full.add(uid.clone());
            if view.service.paused {
                let message = "Nothing is written for this Service, not even its deletion, until \
                               the annotation cloud-controller/paused is removed";
                self.context.events.warning(view.subject(), "LoadBalancerPaused", message);
            }
        }
        self.refresh(&uid);
    }

    fn nodes_changed(&mut self, deltas: &[Delta<NodeView>]) {
        self.snapshot.nodes_changed();
        if deltas.iter().any(moves_members) {
            self.entries.keys().for_each(|uid| self.members.add(uid.clone()));
        }
    }

    /// Passes on a change of an entry: to the provider's view, the metrics and the API server.
    fn refresh(&mut self, uid: &Uid) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        if entry.is_abandoned() {
            return self.forget(uid);
        }
        self.snapshot.put(entry.service());
        let phase = entry.phase();
        let old = entry.counted.replace(phase);
        if entry.write().is_some() && !entry.writing && !self.status.contains(uid) {
            self.status.add(uid.clone());
        }
        self.recount(old, Some(phase));
    }

    fn forget(&mut self, uid: &Uid) {
        let old = self.entries.remove(uid).and_then(|entry| entry.counted);
        self.recount(old, None);
        self.snapshot.remove(uid);
        for queue in [&mut self.full, &mut self.members, &mut self.status] {
            queue.remove(uid);
        }
        self.unsynced.as_mut().map(|unsynced| unsynced.remove(uid));
    }

    fn recount(&self, old: Option<Phase>, new: Option<Phase>) {
        for (phase, step) in [(old, -1.0), (new, 1.0)] {
            if let Some(phase) = phase {
                self.context.metrics.adjust(&metrics::SERVICES, &[phase.label()], step);
            }
        }
    }

    /// When each of the three queues has its next batch.
    fn batch_times(&self) -> [Option<tokio::time::Instant>; 3] {
        let entries = &self.entries;
        let room = self.writes.len() < WRITES;
        [
            self.full.next_batch(holds(entries, Entry::may_sync)),
            self.members.next_batch(holds(entries, Entry::is_served)),
            room.then(|| self.status.next_batch(holds(entries, |entry| !entry.writing))).flatten(),
        ]
    }

    fn next_batch(&self) -> Option<tokio::time::Instant> {
        self.batch_times().into_iter().flatten().min()
    }

    fn dispatch(&mut self) {
        let times = self.batch_times();
        let now = tokio::time::Instant::now();
        let [full, members, status] = times.map(|at| at.is_some_and(|at| at <= now));
        if full {
            let due = self.full.take(holds(&self.entries, Entry::may_sync));
            due.iter().for_each(|uid| self.announce(uid));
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
    }

    /// Checks the settled Services of one slot for drift, and gives the invalid ones another try,
    /// since what made them so may have been another Service.
    fn resync(&mut self, in_slot: impl Fn(&Uid) -> bool) {
        let mut due = Vec::new();
        for (uid, entry) in &self.entries {
            if !in_slot(uid) || !entry.is_served() || self.is_queued(uid) {
                continue;
            }
            match entry.phase() {
                Phase::Ready | Phase::Drifted => due.push(uid.clone()),
                _ => self.full.add(uid.clone()),
            }
        }
        self.start(Job::Check, due);
    }

    fn is_queued(&self, uid: &Uid) -> bool {
        self.full.contains(uid) || self.members.contains(uid)
    }

    fn start(&mut self, job: Job, due: Vec<Uid>) {
        if due.is_empty() {
            return;
        }
        for uid in &due {
            if let Some(entry) = self.entries.get_mut(uid) {
                entry.syncing = true;
            }
        }
        let unanswered: HashSet<_> = due.iter().cloned().collect();
        let mut batch = Batch::new(due, self.snapshot.live());
        match job {
            Job::Full => {}
            Job::Members => batch.scope = Scope::Members,
            Job::Check => batch.mode = Mode::DryRun,
        }
        let reports = exactly_once(self.balancers.sync(batch), unanswered);
        self.reports.push(reports.map(move |(uid, report)| (job, uid, report)).boxed());
    }

    fn start_write(&mut self, uid: Uid) {
        let planned = self.entries.get_mut(&uid).and_then(|entry| Some((entry.write()?, entry)));
        let Some((write, entry)) = planned else {
            self.status.done(&uid);
            return;
        };
        entry.writing = true;
        let (writer, view) = (self.writer, entry.view.clone());
        let send = async move {
            let result = match &write {
                Write::Claim => writer.claim(&view).await,
                Write::Status(wanted) => writer.update(&view, wanted).await,
                Write::Release { clear_addresses } => writer.release(&view, *clear_addresses).await,
            };
            (uid, write, result)
        };
        self.writes.push(send.boxed());
    }

    fn written(&mut self, uid: &Uid, write: &Write, result: Result<()>) {
        let Some(entry) = self.entries.get_mut(uid) else { return };
        entry.writing = false;
        self.status.finish(uid.clone(), format_args!("Service {}", entry.view.service), &result);
        match (result, write) {
            (Ok(()), Write::Release { .. }) if entry.view.service.want == Want::Absent => {
                return self.forget(uid);
            }
            (Ok(()), write) => entry.wrote(write),
            (Err(error), _) => {
                self.context.events.warning(entry.view.subject(), "SyncLoadBalancerFailed", error);
            }
        }
        self.refresh(uid);
    }
}

fn holds(entries: &HashMap<Uid, Entry>, test: impl Fn(&Entry) -> bool) -> impl Fn(&Uid) -> bool {
    move |uid| entries.get(uid).is_some_and(&test)
}

/// Whether a load balancer may have to follow this change. A new Node counts once it is
/// initialised, which spares a round that could not find its instance.
fn moves_members(delta: &Delta<NodeView>) -> bool {
    let pending =
        |view: &NodeView| view.has_taint(UNINITIALIZED) && view.node.provider_id.is_none();
    let (old, new) = match (&delta.old, &delta.new) {
        (_, Some(new)) if pending(new) => return false,
        (Some(old), Some(new)) if !pending(old) => (&old.node, &new.node),
        _ => return true,
    };
    (old.backend, &old.provider_id, &old.labels) != (new.backend, &new.provider_id, &new.labels)
        || !old.internal_ips().eq(new.internal_ips())
}

/// One report for each of `unanswered`, even from a provider that breaks that guarantee.
fn exactly_once(
    reports: BoxStream<'_, (Uid, Report)>,
    unanswered: HashSet<Uid>,
) -> impl futures::Stream<Item = (Uid, Report)> {
    stream::unfold((reports.fuse(), unanswered), async |(mut reports, mut unanswered)| {
        while let Some((uid, report)) = reports.next().await {
            if unanswered.remove(&uid) {
                return Some(((uid, report), (reports, unanswered)));
            }
        }
        let uid = unanswered.extract_if(|_| true).next()?;
        let silence = Report::new(Err(Error::transient("the provider gave no report")));
        Some(((uid, silence), (reports, unanswered)))
    })
}
