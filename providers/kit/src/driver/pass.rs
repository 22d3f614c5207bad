//! The input of [`Reconciler::next`](super::Reconciler::next), other than the state.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use cloud_api::{Cluster, Error, Mode, Uid};
use tokio::time::Instant;

use super::Task;
use super::job::Job;
use crate::bisection::Bisection;

/// The Services in progress, and the cluster as it is now.
#[non_exhaustive]
pub struct Pass<'a, W> {
    /// The newest Services and Nodes.
    pub cluster: &'a Arc<Cluster>,
    /// Whether writes are sent or simulated.
    pub mode: Mode,
    /// The current time, so that planning needs no clock.
    pub now: Instant,
    pub(super) jobs: &'a BTreeMap<Uid, Job<W>>,
    pub(super) busy: &'a HashMap<String, Instant>,
    /// By resource. `None` when the driver plans for all Services.
    pub(super) bisections: Option<&'a BTreeMap<String, Bisection<Uid>>>,
}

impl<'a, W> Pass<'a, W> {
    /// The Services in progress, in the order of their UIDs.
    pub fn tasks(&self) -> impl Iterator<Item = &'a Task<W>> + Clone + use<'a, W> {
        self.jobs.values().map(|job| &job.task)
    }

    /// The Services whose changes may go into the next write of `resource`. The entries of all
    /// other Services in it must stay unchanged.
    pub fn writers(&self, resource: &str) -> Vec<&'a Task<W>> {
        let group = self.bisections.and_then(|all| all.get(resource)?.peek());
        let may_write = |(uid, job): &(&Uid, &Job<W>)| {
            job.failure(resource).is_none() && group.is_none_or(|group| group.contains(uid))
        };
        self.jobs.iter().filter(may_write).map(|(_, job)| &job.task).collect()
    }

    /// The error that stops the Service's steps on `resource` in this sync.
    pub fn failure(&self, uid: &Uid, resource: &str) -> Option<&'a Error> {
        self.jobs.get(uid)?.failure(resource)
    }

    /// Whether a call on `resource` is in flight.
    pub fn is_busy(&self, resource: &str) -> bool {
        self.busy.contains_key(resource)
    }

    /// When the call on `resource` began, if one is in flight.
    pub fn busy_since(&self, resource: &str) -> Option<Instant> {
        self.busy.get(resource).copied()
    }

    /// Whether a step for the Service has failed, so that its report will be an error.
    pub fn has_failed(&self, uid: &Uid) -> bool {
        self.jobs.get(uid).is_some_and(Job::has_failed)
    }
}
