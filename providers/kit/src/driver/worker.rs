//! The worker loop: plan, send the calls, apply their results, and report.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Batch, Cluster, Error, Fence, Live, Mode, Result, Uid};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::job::Job;
use super::{Pass, Reconciler, Recovery, Step};
use crate::bisection::Bisection;

/// How often the cluster is polled for changes while calls are in flight.
const CLUSTER_POLL: Duration = Duration::from_millis(200);
/// How many Services a span names.
const MAX_NAMES_IN_SPAN: usize = 3;

/// Jobs for a worker, and the batch that they came from.
pub(super) type Submission<R> = (Vec<Job<<R as Reconciler>::Wanted>>, Arc<Batch>);
type FinishedCall<R> = (Step<<R as Reconciler>::Call>, Instant, Result<<R as Reconciler>::Reply>);

pub(super) struct Worker<R: Reconciler> {
    reconciler: Arc<R>,
    mode: Mode,
    live: Live,
    fence: Fence,
    state: R::State,
    jobs: BTreeMap<Uid, Job<R::Wanted>>,
    calls: FuturesUnordered<BoxFuture<'static, FinishedCall<R>>>,
    /// The resources of those calls, each with the call's start.
    busy: HashMap<String, Instant>,
    /// When the next delayed step is due.
    wake_at: Option<Instant>,
    /// The number of calls in flight for each Service, including those of its earlier syncs.
    calls_for: HashMap<Uid, usize>,
    bisections: BTreeMap<String, Bisection<Uid>>,
}

impl<R: Reconciler> Worker<R> {
    pub fn new(reconciler: Arc<R>, batch: &Batch) -> Self {
        Self {
            reconciler,
            mode: batch.mode,
            live: batch.cluster.clone(),
            fence: batch.fence.clone(),
            state: R::State::default(),
            jobs: BTreeMap::new(),
            calls: FuturesUnordered::new(),
            busy: HashMap::new(),
            wake_at: None,
            calls_for: HashMap::new(),
            bisections: BTreeMap::new(),
        }
    }

    /// Works until no job and no call is left.
    pub async fn drain(&mut self, inbox: &mut UnboundedReceiver<Submission<R>>) {
        loop {
            while let Ok(submission) = inbox.try_recv() {
                self.admit(submission);
            }
            let cluster = self.live.now();
            self.advance(&cluster);
            if self.jobs.is_empty() && self.calls.is_empty() {
                return;
            }
            let live = self.live.clone();
            let changed = async {
                while Arc::ptr_eq(&cluster, &live.now()) {
                    sleep(CLUSTER_POLL).await;
                }
            };
            tokio::select! {
                biased;
                Some(ended) = self.calls.next() => self.fold(ended),
                Some(submission) = inbox.recv() => self.admit(submission),
                () = sleep_until(self.wake_at.unwrap_or_else(Instant::now)), if self.wake_at.is_some() => {}
                () = sleep(CLUSTER_POLL).then(|()| changed) => {}
            }
            // Apply all calls that have finished before planning again, so that they share a batch.
            tokio::task::yield_now().await;
            while let Some(Some(ended)) = self.calls.next().now_or_never() {
                self.fold(ended);
            }
        }
    }

    fn admit(&mut self, (jobs, batch): Submission<R>) {
        self.live = batch.cluster.clone();
        self.jobs.extend(jobs.into_iter().map(|job| (job.task.service.uid.clone(), job)));
    }

    fn pass<'a>(&'a self, cluster: &'a Arc<Cluster>) -> Pass<'a, R::Wanted> {
        Pass {
            cluster,
            mode: self.mode,
            now: Instant::now(),
            jobs: &self.jobs,
            busy: &self.busy,
            bisections: None,
        }
    }

    /// Starts every step that can start, and reports each Service that has none left.
    fn advance(&mut self, cluster: &Arc<Cluster>) {
        for (uid, job) in std::mem::take(&mut self.jobs) {
            match job.interruption(cluster) {
                Some(report) => job.finish(report),
                None => drop(self.jobs.insert(uid, job)),
            }
        }
        self.wake_at = None;
        if self.jobs.is_empty() {
            return self.bisections.clear();
        }
        let mut next = self.reconciler.next(&self.pass(cluster), &self.state);
        self.wake_at = next.wake_at;
        let steps: Vec<_> = next.steps.into_iter().filter_map(|step| self.allowed(step)).collect();
        let awaited = steps.iter().filter(|step| !step.background);
        let mut unfinished: BTreeSet<_> =
            awaited.flat_map(|step| step.services.keys().cloned()).collect();
        self.bisect(cluster);
        for step in steps {
            // While a resource is being bisected, the write for all Services has to wait.
            if !self.bisections.contains_key(&step.resource) {
                self.start(step);
            }
        }
        if !self.calls.is_empty() || self.wake_at.is_some() {
            unfinished.extend(next.waiting);
        }

        let pass = self.pass(cluster);
        let mut reports = Vec::new();
        for task in pass.tasks() {
            let uid = &task.service.uid;
            if !unfinished.contains(uid) && !self.calls_for.contains_key(uid) {
                let asked = || self.reconciler.report(task, &pass, &self.state);
                reports.push((uid.clone(), next.reports.remove(uid).unwrap_or_else(asked)));
            }
        }
        for (uid, report) in reports {
            if let Some(job) = self.jobs.remove(&uid) {
                job.finish(report);
            }
        }
    }

    /// The step, unless all of its Services have finished or have failed on its resource.
    fn allowed(&self, mut step: Step<R::Call>) -> Option<Step<R::Call>> {
        step.services.retain(|uid, _| {
            self.jobs.get(uid).is_some_and(|job| job.failure(&step.resource).is_none())
        });
        (!step.services.is_empty()).then_some(step)
    }

    /// Starts a step for the next group on each idle resource that is being bisected.
    fn bisect(&mut self, cluster: &Arc<Cluster>) {
        let resources: Vec<_> = self.bisections.keys().cloned().collect();
        for resource in resources {
            while !self.busy.contains_key(&resource) {
                let pass = Pass { bisections: Some(&self.bisections), ..self.pass(cluster) };
                let steps = self.reconciler.next(&pass, &self.state).steps.into_iter();
                let mut steps = steps.filter(|step| step.resource == resource);
                if let Some(step) = steps.find_map(|step| self.allowed(step)) {
                    self.start(step);
                    break;
                }
                if self.bisections.get_mut(&resource).and_then(Bisection::pop).is_none() {
                    self.bisections.remove(&resource);
                    break;
                }
            }
        }
    }

    fn start(&mut self, step: Step<R::Call>) {
        if self.busy.contains_key(&step.resource) {
            return;
        }
        let began = Instant::now();
        if let Some(time) = step.not_before.filter(|time| *time > began) {
            self.wake_at = Some(self.wake_at.map_or(time, |other| other.min(time)));
            return;
        }
        self.busy.insert(step.resource.clone(), began);
        for uid in step.services.keys().filter(|_| !step.background) {
            *self.calls_for.entry(uid.clone()).or_default() += 1;
        }
        let simulated = (step.writes && self.mode != Mode::Apply)
            .then(|| self.reconciler.simulate(&self.state, &step.call));
        self.reconciler.begin(&mut self.state, &step.call);
        let span = tracing::error_span!("sync", service = %self.names(&step));
        let reconciler = self.reconciler.clone();
        let fence = self.fence.clone();
        let call = async move {
            let result = match (simulated, fence.check()) {
                (Some(result), _) => result,
                (None, Err(closed)) if step.writes => Err(closed),
                (None, _) => reconciler.send(&step.call).await,
            };
            (step, began, result)
        };
        self.calls.push(call.instrument(span).boxed());
    }

    fn names(&self, step: &Step<R::Call>) -> String {
        let jobs = step.services.keys().filter_map(|uid| self.jobs.get(uid));
        let named: Vec<_> =
            jobs.take(MAX_NAMES_IN_SPAN).map(|job| job.task.service.to_string()).collect();
        match step.services.len() - named.len() {
            0 => named.join(","),
            more => format!("{} and {more} more", named.join(",")),
        }
    }

    fn fold(&mut self, (step, began, result): FinishedCall<R>) {
        let Step { resource, call, writes, background, services, .. } = step;
        let error = result.as_ref().err().cloned();
        self.reconciler.fold(&mut self.state, &call, began, result);
        self.busy.remove(&resource);
        let uids: Vec<_> = services.keys().cloned().collect();
        for (uid, changes) in services {
            if !background && let Some(calls) = self.calls_for.remove(&uid).filter(|&n| n > 1) {
                self.calls_for.insert(uid.clone(), calls - 1);
            }
            let Some(job) = self.jobs.get_mut(&uid) else { continue };
            job.count(&resource, writes, error.as_ref().map_or(Ok(()), Err));
            if error.is_none() {
                job.changes.extend(changes);
            }
        }
        if let Some(error) = error {
            let recovery = self.reconciler.recovery(&call, &error);
            self.recover(recovery, &resource, uids, began, &error);
        }
    }

    fn recover(
        &mut self,
        recovery: Recovery,
        resource: &str,
        uids: Vec<Uid>,
        began: Instant,
        error: &Error,
    ) {
        match recovery {
            Recovery::Replan => {}
            Recovery::Bisect if uids.len() > 1 => {
                let text = error.to_string().to_lowercase();
                let bisection = self.bisections.entry(resource.to_owned()).or_default();
                bisection.pop();
                bisection.split(uids, |uid| text.contains(&uid.cloud_name()));
            }
            Recovery::Bisect | Recovery::Fail => {
                for uid in &uids {
                    // A call that was planned for an older spec must not fail the current sync.
                    if let Some(job) = self.jobs.get_mut(uid).filter(|j| j.task.since <= began) {
                        job.fail(resource, error);
                    }
                }
            }
        }
    }
}
