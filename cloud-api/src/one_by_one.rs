//! A simpler interface for a cloud whose load balancers need no batching.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream, StreamExt};

use crate::{
    Batch, Change, Error, Ingress, LoadBalancers, Mode, Node, Report, Result, Scope, Service,
    State, Uid, Want,
};

/// How many Services of one batch are synced concurrently.
const CONCURRENCY: usize = 8;

/// One load balancer for each Service. Wrap it in [`OneByOne`] to get [`LoadBalancers`].
///
/// The methods must be idempotent. They may run at the same time for different Services.
#[async_trait]
pub trait SimpleLoadBalancers: Send + Sync {
    /// Creates or updates the Service's load balancer, and returns its addresses. `backends` is
    /// `None` if the members must not change.
    async fn ensure(
        &self,
        service: &Service,
        backends: Option<&[Arc<Node>]>,
    ) -> Result<Vec<Ingress>>;

    /// Deletes all of the Service's cloud resources. It succeeds if there are none.
    async fn delete(&self, service: &Service) -> Result<()>;

    /// Sets the members of a load balancer that has an address, and creates nothing. By default
    /// this calls [`ensure`](Self::ensure), which also restores one that was deleted by hand.
    async fn set_members(&self, service: &Service, backends: &[Arc<Node>]) -> Result<()> {
        self.ensure(service, Some(backends)).await.map(drop)
    }

    /// The changes that `ensure` or `delete` would make. Without it there is no `plan` command and
    /// no drift detection.
    async fn plan(
        &self,
        _service: &Service,
        _backends: Option<&[Arc<Node>]>,
    ) -> Result<Vec<Change>> {
        Err(Error::invalid("this cloud provider has no dry run"))
    }
}

/// Turns [`SimpleLoadBalancers`] into [`LoadBalancers`].
///
/// It checks the fence before each call that may write.
#[derive(Debug)]
pub struct OneByOne<T>(T);

impl<T: SimpleLoadBalancers> OneByOne<T> {
    /// Wraps `simple`.
    pub fn new(simple: T) -> Self {
        Self(simple)
    }

    async fn settle(&self, uid: &Uid, batch: &Batch) -> Report {
        let cluster = batch.cluster.now();
        let Some(service) = cluster.services.get(uid) else {
            return Report::unlisted(uid);
        };
        if service.paused {
            return Report::paused();
        }
        let backends = cluster.backends_of(uid);
        if batch.mode == Mode::Apply {
            return Report::new(self.apply(service, backends.as_deref(), batch).await);
        }
        let mut report = Report::new(Ok(match service.want {
            Want::Present => State::Ready(service.ingress.clone()),
            Want::Absent => State::Gone,
        }));
        match self.0.plan(service, backends.as_deref()).await {
            Ok(changes) => report.changes = changes,
            Err(error) => report.state = Err(error),
        }
        report
    }

    async fn apply(
        &self,
        service: &Service,
        backends: Option<&[Arc<Node>]>,
        batch: &Batch,
    ) -> Result<State> {
        batch.fence.check()?;
        match (batch.scope, service.want) {
            (Scope::Everything, Want::Absent) => self.0.delete(service).await.map(|()| State::Gone),
            (Scope::Everything, Want::Present) => {
                self.0.ensure(service, backends).await.map(State::Ready)
            }
            (Scope::Members, want) => {
                let exists = want == Want::Present && !service.ingress.is_empty();
                if let Some(backends) = backends.filter(|_| exists) {
                    self.0.set_members(service, backends).await?;
                }
                Ok(State::Ready(service.ingress.clone()))
            }
        }
    }
}

impl<T: SimpleLoadBalancers> LoadBalancers for OneByOne<T> {
    fn sync(&self, mut batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        stream::iter(std::mem::take(&mut batch.due))
            .map(move |uid| {
                let batch = batch.clone();
                async move {
                    let report = self.settle(&uid, &batch).await;
                    (uid, report)
                }
            })
            .buffer_unordered(CONCURRENCY)
            .boxed()
    }
}
