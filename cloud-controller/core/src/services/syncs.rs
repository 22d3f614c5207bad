//! Calls to the provider: queued syncs, confirmation syncs and drift checks.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::Duration;

use cloud_api::{Batch, Error, Mode, Report, Scope, Uid};
use futures::StreamExt;
use futures::stream::{self, BoxStream};
use tokio::time::Instant;

use super::entry::Outcome;
use super::{ClusterApi, Controller};

/// Drift checks are spread over this many slots of the resync period, one slot for each Service.
pub(super) const SLOTS: u32 = 10;

/// What the provider is asked to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Job {
    Full,
    Members,
    /// A repeat of `Full` or `Members`, which may have been based on stale reads.
    ConfirmFull,
    ConfirmMembers,
    /// A dry run that looks for drift.
    Check,
}

impl<A: ClusterApi> Controller<'_, A> {
    pub(super) fn next_confirmation(&self) -> Option<Instant> {
        self.confirm_full.next_due().into_iter().chain(self.confirm_members.next_due()).min()
    }

    /// Starts the confirmation syncs that are due. They repair what they find, whatever `--drift`
    /// says. A Service that is being synced is queued instead.
    pub(super) fn confirm(&mut self) {
        let full = self.confirm_full.take_due();
        let mut members = self.confirm_members.take_due();
        members.retain(|uid| full.binary_search(uid).is_err());
        for (job, due) in [(Job::ConfirmFull, full), (Job::ConfirmMembers, members)] {
            let queue = if job == Job::ConfirmFull { &mut self.full } else { &mut self.members };
            let mut idle = Vec::new();
            for uid in due {
                let Some(entry) = self.entries.get(&uid).filter(|_| !queue.contains(&uid)) else {
                    continue;
                };
                if entry.is_served() {
                    idle.push(uid);
                } else if entry.syncing_since.is_some() {
                    queue.add_after(uid, Duration::ZERO);
                }
            }
            self.start(job, idle);
        }
    }

    /// Checks the confirmed Services of one slot for drift. Also retries the invalid ones, since
    /// the cause may have been a conflict with another Service.
    pub(super) fn resync(&mut self, slot: u32) {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let mut due = Vec::new();
        for (uid, entry) in &self.entries {
            let in_slot = hasher.hash_one(uid) % u64::from(SLOTS) == u64::from(slot);
            let is_unsettled = self.is_queued(uid) || self.confirm_full.contains(uid);
            if !in_slot || !entry.is_served() || is_unsettled {
                continue;
            }
            match entry.outcome {
                Outcome::Ready => due.push(uid.clone()),
                _ => self.full.add(uid.clone()),
            }
        }
        self.start(Job::Check, due);
    }

    pub(super) fn is_queued(&self, uid: &Uid) -> bool {
        self.full.contains(uid) || self.members.contains(uid)
    }

    pub(super) fn start(&mut self, job: Job, due: Vec<Uid>) {
        if due.is_empty() {
            return;
        }
        for uid in &due {
            if let Some(entry) = self.entries.get_mut(uid) {
                entry.syncing_since = Some(Instant::now());
                if matches!(job, Job::Full | Job::ConfirmFull) {
                    entry.attempted = entry.generation;
                }
            }
        }
        let unanswered = due.iter().cloned().collect();
        let mut batch = Batch::new(due, self.snapshot.live());
        batch.fence = self.options.fence.clone();
        match job {
            Job::Full | Job::ConfirmFull => {}
            Job::Members | Job::ConfirmMembers => batch.scope = Scope::Members,
            Job::Check => batch.mode = Mode::DryRun,
        }
        let reports = exactly_once(self.balancers.sync(batch), unanswered);
        self.reports.push(reports.map(move |(uid, report)| (job, uid, report)).boxed());
    }
}

/// One report for each of `unanswered`, even from a provider that breaks that guarantee.
fn exactly_once(
    reports: BoxStream<'_, (Uid, Report)>,
    unanswered: BTreeSet<Uid>,
) -> impl futures::Stream<Item = (Uid, Report)> {
    stream::unfold((reports.fuse(), unanswered), async |(mut reports, mut unanswered)| {
        while let Some((uid, report)) = reports.next().await {
            if unanswered.remove(&uid) {
                return Some(((uid, report), (reports, unanswered)));
            }
        }
        let uid = unanswered.pop_first()?;
        let silence = Report::new(Err(Error::transient("the provider gave no report")));
        Some(((uid, silence), (reports, unanswered)))
    })
}
