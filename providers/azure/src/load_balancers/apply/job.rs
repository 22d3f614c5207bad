//! A due Service on its way through the rounds, and the work that it has between them.

use cloud_api::{Batch, Change, Error, Live, Mode, Report, Result, Scope, State, Uid, Warning};
use serde_json::Value;
use tokio::sync::mpsc::UnboundedSender;

use crate::Cloud;
use crate::arm::Json;
use crate::load_balancers::observe::Snapshot;
use crate::load_balancers::plan::Errand;

/// A Service that needs more rounds is being changed behind our back.
const MAX_ROUNDS: usize = 6;

pub(crate) struct Job {
    pub uid: Uid,
    pub(super) cluster: Live,
    pub(super) scope: Scope,
    pub(super) changes: Vec<Change>,
    pub(super) warnings: Vec<Warning>,
    /// Whether others were in its last round, and are likely to come back with it.
    pub had_company: bool,
    /// What it wrote between rounds: the ID, the etag before and the resource after.
    written: Vec<(String, Option<String>, Option<Value>)>,
    rounds: usize,
    reply: UnboundedSender<(Uid, Report)>,
}

impl Job {
    pub(crate) fn new(uid: Uid, batch: &Batch, reply: UnboundedSender<(Uid, Report)>) -> Self {
        let (cluster, scope) = (batch.cluster.clone(), batch.scope);
        let (changes, warnings, written) = Default::default();
        Self {
            uid,
            cluster,
            scope,
            changes,
            warnings,
            had_company: false,
            written,
            rounds: 0,
            reply,
        }
    }

    /// Ends when the caller has dropped its stream.
    pub(crate) fn abandoned(&self) -> impl Future<Output = ()> + use<> {
        let reply = self.reply.clone();
        async move { reply.closed().await }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.reply.is_closed()
    }

    /// Puts its own writes over a listing that does not show them yet.
    pub(super) fn correct(&self, snapshot: &mut Snapshot) {
        for (id, before, after) in &self.written {
            let listed = snapshot.own(id);
            if listed.is_none_or(|r| r.in_flux() || r.filled("etag") == before.as_deref()) {
                snapshot.remember(id, after.clone());
            }
        }
    }

    pub(super) fn report(self, state: Result<State>) {
        let mut report = Report::new(state);
        (report.changes, report.warnings) = (self.changes, self.warnings);
        // Nobody may be listening any more.
        let _ = self.reply.send((self.uid, report));
    }
}

/// What a job does after a round.
pub(crate) struct Sequel {
    pub(super) job: Job,
    pub(super) errands: Vec<Errand>,
    /// What to report after the errands; `None` for another round.
    pub(super) outcome: Option<Result<State>>,
}

impl Sequel {
    /// Gives the job back if it needs another round. With `rehearsal`, it is a dry run.
    pub(crate) async fn run(self, cloud: &Cloud, rehearsal: Option<&mut Snapshot>) -> Option<Job> {
        let Self { mut job, errands, outcome } = self;
        let writes = !errands.is_empty() && rehearsal.is_none();
        let done = tokio::select! {
            biased;
            () = job.abandoned() => None,
            done = run_errands(cloud, &mut job, errands, rehearsal) => Some(done),
        };
        if writes {
            cloud.list_lag.note_write(&job.uid);
        }
        job.rounds += 1;
        match (done?, outcome) {
            (Err(error), _) => job.report(Err(error)),
            (Ok(()), Some(outcome)) => job.report(outcome),
            (Ok(()), None) if job.rounds < MAX_ROUNDS => return Some(job),
            (Ok(()), None) => job.report(Err(Error::transient("its resources keep changing"))),
        }
        None
    }
}

async fn run_errands(
    cloud: &Cloud,
    job: &mut Job,
    errands: Vec<Errand>,
    mut rehearsal: Option<&mut Snapshot>,
) -> Result<()> {
    let mode = if rehearsal.is_some() { Mode::DryRun } else { Mode::Apply };
    for Errand { id, observed, plan } in errands {
        let rehearsed = rehearsal.as_ref().and_then(|snapshot| snapshot.own(&id)).cloned();
        let observed = match (rehearsed, observed) {
            (Some(resource), _) => Some(resource),
            (None, Some(observed)) => observed,
            (None, None) => cloud.arm.get_settled(&id).await?,
        };
        let before = observed.as_ref().and_then(|r| r.filled("etag")).map(str::to_owned);
        let (after, changes) = cloud.arm.update(mode, &id, observed, plan.as_ref()).await?;
        job.changes.extend(changes);
        match &mut rehearsal {
            Some(snapshot) => snapshot.remember(&id, after),
            None => job.written.push((id, before, after)),
        }
    }
    Ok(())
}
