//! Services on the cluster's two shared load balancers.
//!
//! Calls to `sync` queue their Services. One writer takes all that are queued and settles them in
//! a round: [`observe`], then [`plan`] and [`apply`] for each resource. Work on a resource that is
//! not shared, such as a public IP, runs beside the rounds, so that a slow one holds up nobody.

pub(crate) mod annotations;
mod apply;
mod inspection;
mod list_lag;
mod observe;
mod plan;
mod spec;
mod vacancy;

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Batch, BoxStream, LoadBalancers, Mode, Report, Uid};
use futures::future::join_all;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::Instant;

use self::apply::{Job, Round};
pub(crate) use self::list_lag::ListLag;
pub(crate) use self::vacancy::Occupied;
use crate::Cloud;

/// A burst is over when no Service has come for this long.
const QUIET: Duration = Duration::from_millis(100);
const LONGEST_LINGER: Duration = Duration::from_secs(1);

pub(crate) struct Balancers(Arc<Writer>);

struct Writer {
    cloud: Arc<Cloud>,
    zones: OnceCell<Vec<String>>,
    queue: Mutex<Vec<Job>>,
    turn: tokio::sync::Mutex<()>,
}

impl Balancers {
    pub(crate) fn new(cloud: Arc<Cloud>) -> Self {
        let (zones, queue, turn) = Default::default();
        Self(Arc::new(Writer { cloud, zones, queue, turn }))
    }
}

impl LoadBalancers for Balancers {
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        let start = async move {
            let (reply, mut reports) = mpsc::unbounded_channel();
            let jobs =
                batch.due.iter().map(|uid| Job::new(uid.clone(), &batch, reply.clone())).collect();
            if batch.mode == Mode::Apply {
                self.0.admit(jobs);
            } else {
                self.0.rehearse(jobs).await;
            }
            stream::poll_fn(move |context| reports.poll_recv(context))
        };
        stream::once(start).flatten().boxed()
    }
}

impl Writer {
    /// Jobs that have to wait for the listings do so together, and hold up no other.
    fn admit(self: &Arc<Self>, jobs: Vec<Job>) {
        let ends = |job: &Job| self.cloud.list_lag.ends(&job.uid);
        let (late, prompt): (Vec<_>, Vec<_>) =
            jobs.into_iter().partition(|job| ends(job).is_some());
        self.submit(prompt);
        let (writer, until) = (self.clone(), late.iter().filter_map(ends).max());
        tokio::spawn(async move {
            tokio::time::sleep_until(until.unwrap_or_else(Instant::now)).await;
            writer.submit(late);
        });
    }

    fn submit(self: &Arc<Self>, jobs: Vec<Job>) {
        if !jobs.is_empty() {
            self.queue.lock().extend(jobs);
            tokio::spawn(self.clone().take_turn());
        }
    }

    async fn take_turn(self: Arc<Self>) {
        let _turn = self.turn.lock().await;
        self.linger().await;
        let jobs = std::mem::take(&mut *self.queue.lock());
        let callers: Vec<_> = jobs.iter().map(Job::abandoned).collect();
        let mut round = Round::new(&self.cloud, Mode::Apply, jobs);
        let sequels = tokio::select! {
            biased;
            _ = join_all(callers) => return,
            sequels = async {
                let mut snapshot = round.observe(&self.zones).await?;
                Some(round.run(&mut snapshot).await)
            } => sequels.unwrap_or_default(),
        };
        for sequel in sequels {
            let writer = self.clone();
            tokio::spawn(async move {
                if let Some(job) = sequel.run(&writer.cloud, None).await {
                    writer.submit(vec![job]);
                }
            });
        }
    }

    /// A lone Service goes at once. A burst is given a moment to gather.
    async fn linger(&self) {
        let deadline = Instant::now() + LONGEST_LINGER;
        let mut seen = 0;
        while Instant::now() < deadline {
            let (count, crowded) = {
                let queue = self.queue.lock();
                (queue.len(), queue.iter().any(|job| job.had_company))
            };
            if count == seen || (count == 1 && !crowded) {
                return;
            }
            seen = count;
            tokio::time::sleep(QUIET).await;
        }
    }

    /// The same rounds, on a snapshot that takes the writes in place of the cloud.
    async fn rehearse(&self, jobs: Vec<Job>) {
        let mut round = Round::new(&self.cloud, Mode::DryRun, jobs);
        let Some(mut snapshot) = round.observe(&self.zones).await else { return };
        loop {
            let mut again = Vec::new();
            for sequel in round.run(&mut snapshot).await {
                again.extend(sequel.run(&self.cloud, Some(&mut snapshot)).await);
            }
            if again.is_empty() {
                return;
            }
            round = Round::new(&self.cloud, Mode::DryRun, again);
        }
    }
}
