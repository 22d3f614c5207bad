//! Leader election on a Lease, by the same rules as Go's client, so that the two can share one.
//!
//! No published crate fits: they write by PATCH, which the existing roles do not allow, or compare
//! `renewTime` with the local clock, which skewed clocks make unsafe.

use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use cloud_api::{Error, Fence, Result};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::cli::ElectionFlags;
use crate::failures::Failures;
use crate::kubernetes::explain;

/// The time until which this process may write. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Term(Arc<Mutex<Option<Instant>>>);

impl Term {
    /// A fence that is open during the term. It reads the clock on each check, so it is closed for
    /// a process that resumes from a freeze before any timer has fired.
    pub fn fence(&self) -> Fence {
        let term = self.clone();
        Fence::new(move || term.end().is_some_and(|end| Instant::now() < end))
    }

    fn end(&self) -> Option<Instant> {
        *self.0.lock()
    }

    fn set_end(&self, end: Option<Instant>) {
        *self.0.lock() = end;
    }
}

/// Rejects timings under which two replicas could both believe that they are the leader.
pub(crate) fn check(flags: &ElectionFlags) -> anyhow::Result<()> {
    // The Lease holds whole seconds.
    let duration = Duration::from_secs(flags.lease_duration.as_secs());
    ensure!(
        duration > flags.renew_deadline,
        "--leader-elect-lease-duration, in whole seconds, must be longer than --leader-elect-renew-deadline"
    );
    ensure!(
        flags.renew_deadline > flags.retry_period.mul_f64(1.2),
        "--leader-elect-renew-deadline must be longer than 1.2 times --leader-elect-retry-period"
    );
    Ok(())
}

pub(crate) struct Elector<'a> {
    flags: &'a ElectionFlags,
    api: Api<Lease>,
    identity: String,
    term: Term,
    /// The Lease as last read, and when we first saw it so, by the local clock.
    seen: Option<(LeaseSpec, Instant)>,
    failures: Failures<()>,
}

impl<'a> Elector<'a> {
    pub fn new(flags: &'a ElectionFlags, client: Client, term: Term) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            flags,
            api: Api::namespaced(client, &flags.lease_namespace),
            identity: format!("{host}_{}", uuid::Uuid::new_v4()),
            term,
            seen: None,
            failures: Failures::default(),
        }
    }

    /// Waits until the Lease is ours.
    pub async fn acquire(&mut self) {
        let ElectionFlags { lease_namespace, lease_name, .. } = self.flags;
        tracing::info!("waiting for the Lease {lease_namespace}/{lease_name} as {}", self.identity);
        while self.try_claim().await != Some(true) {
            sleep(self.flags.retry_period.mul_f64(1.0 + 1.2 * fastrand::f64())).await;
        }
        tracing::info!("leading");
    }

    /// Renews the Lease until it is lost.
    pub async fn hold(&mut self) -> anyhow::Error {
        while let Some(end) = self.term.end().filter(|&end| Instant::now() < end) {
            let renew = async {
                sleep(self.flags.retry_period).await;
                // Once the fence has closed, writes have failed that nothing would retry. So give
                // up.
                if Instant::now() < end { self.try_claim().await } else { Some(false) }
            };
            if !matches!(timeout_at(end, renew).await, Ok(Some(true) | None)) {
                break;
            }
        }
        self.term.set_end(None);
        anyhow::anyhow!("the Lease was lost")
    }

    /// Stops all writes and releases the Lease, so that a standby need not wait for it to expire.
    pub async fn release(&mut self) {
        self.term.set_end(None);
        let release = async {
            let Some(mut lease) = self.api.get_opt(&self.flags.lease_name).await? else {
                return Ok(());
            };
            if let Some(spec) = lease.spec.as_mut().filter(|spec| self.is_ours(spec)) {
                spec.holder_identity = Some(String::new());
                spec.lease_duration_seconds = Some(1);
                self.api.replace(&self.flags.lease_name, &PostParams::default(), &lease).await?;
                tracing::info!("released the Lease");
            }
            Ok(())
        };
        if let Err(error) = within(self.request_timeout(), release).await {
            tracing::warn!("the Lease was not released: {error}");
        }
    }

    fn is_ours(&self, spec: &LeaseSpec) -> bool {
        spec.holder_identity.as_ref() == Some(&self.identity)
    }

    fn request_timeout(&self) -> Duration {
        (self.flags.renew_deadline / 2).max(Duration::from_secs(1))
    }

    /// Whether the Lease is ours now; `None` if that could not be found out.
    async fn try_claim(&mut self) -> Option<bool> {
        // Count the term from here: other replicas start counting later, when they see our write.
        let started = Instant::now();
        match within(self.request_timeout(), self.claim()).await {
            Ok(ours) => {
                self.failures.forget(&());
                self.term.set_end(ours.then_some(started + self.flags.renew_deadline));
                Some(ours)
            }
            Err(error) => {
                self.failures.note((), "leader election", &error);
                None
            }
        }
    }

    async fn claim(&mut self) -> kube::Result<bool> {
        let name = &self.flags.lease_name;
        let post = PostParams::default();
        let Some(mut lease) = self.api.get_opt(name).await? else {
            let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
            let spec =
                self.renewed(LeaseSpec { lease_transitions: Some(-1), ..LeaseSpec::default() });
            return self
                .api
                .create(&post, &Lease { metadata, spec: Some(spec) })
                .await
                .map(|_| true);
        };
        let spec = lease.spec.take().unwrap_or_default();
        self.seen.take_if(|(seen, _)| *seen != spec);
        let unchanged_for =
            self.seen.get_or_insert_with(|| (spec.clone(), Instant::now())).1.elapsed();
        let duration = spec.lease_duration_seconds.unwrap_or(0).try_into().unwrap_or(0);
        let is_free = spec.holder_identity.as_ref().is_none_or(String::is_empty)
            || unchanged_for > Duration::from_secs(duration);
        if !is_free && !self.is_ours(&spec) {
            return Ok(false);
        }
        lease.spec = Some(self.renewed(spec));
        self.api.replace(name, &post, &lease).await.map(|_| true)
    }

    fn renewed(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        if !self.is_ours(&spec) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.unwrap_or(0).saturating_add(1));
        }
        spec.lease_duration_seconds = self.flags.lease_duration.as_secs().try_into().ok();
        spec.renew_time = now;
        spec
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = timeout(limit, call).await;
    answer.map_err(|_| Error::transient("the API server did not answer in time"))?.map_err(explain)
}
