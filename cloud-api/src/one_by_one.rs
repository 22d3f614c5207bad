//! Load balancers for a cloud that has no use for batches.

use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream, StreamExt};

use crate::{
    Batch, Error, Ingress, LoadBalancers, Mode, Node, Report, Result, Service, State, Uid, Want,
};

/// How many Services of one batch are worked on together.
const CONCURRENCY: usize = 8;

/// One load balancer for each Service. Wrap it in [`OneByOne`] to get [`LoadBalancers`].
///
/// Both methods must be idempotent. They may run at the same time for different Services.
#[async_trait]
pub trait SimpleLoadBalancers: Send + Sync {
    /// Creates or updates the Service's load balancer and says where it is reached.
    /// `backends` is `None` if the members must stay as they are.
    async fn ensure(
        &self,
        service: &Service,
        backends: Option<&[Arc<Node>]>,
    ) -> Result<Vec<Ingress>>;

    /// Removes all that the Service has in the cloud. Nothing to remove is a success.
    async fn delete(&self, service: &Service) -> Result<()>;
}

/// Turns [`SimpleLoadBalancers`] into [`LoadBalancers`].
///
/// It has no dry run, and settles all of a Service whatever the [`Scope`](crate::Scope).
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
        Report::new(match (batch.mode, service.want) {
            (Mode::DryRun, _) => Err(Error::invalid("this cloud provider has no dry run")),
            (Mode::Apply, Want::Absent) => self.0.delete(service).await.map(|()| State::Gone),
            (Mode::Apply, Want::Present) => {
                self.0.ensure(service, cluster.backends().as_deref()).await.map(State::Ready)
            }
        })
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
