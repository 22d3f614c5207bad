//! How soon, and how often, a provider is given new endpoints.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Action, Batch, BoxStream, Change, Endpoint, Ingress, LoadBalancers, Membership, Report, Result,
    Service, State, Uid,
};
use cloud_controller_core::services::{
    ClusterApi, Condition, Endpoints, EventType, NodeState, ServiceView, Write,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{start_controller, web};

/// Acts as the provider and the API server, for one Service with one Pod at a time.
struct Recorder {
    began: Instant,
    pod: Mutex<u8>,
    /// The milliseconds since the start at which each new Pod was registered.
    registered: Mutex<Vec<(u128, Arc<[Endpoint]>)>>,
}

fn pod(number: u8) -> Arc<[Endpoint]> {
    [Endpoint::new([10, 0, 0, number].into(), Arc::default())].into()
}

impl LoadBalancers for Recorder {
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        let mut report = Report::new(Ok(State::Ready(vec![Ingress::Hostname("web".into())])));
        let (shown, mut registered) = (batch.cluster.now(), self.registered.lock());
        let shown = &shown.endpoints[&batch.due[0]];
        if registered.last().is_none_or(|(_, last)| last != shown) {
            registered.push((self.began.elapsed().as_millis(), shown.clone()));
            report.changes.push(Change::new(Action::Create, "members of", "web"));
        }
        stream::iter(batch.due).map(move |uid| (uid, report.clone())).boxed()
    }

    /// A read lag that makes confirming passes run between the endpoint changes.
    fn read_lag(&self) -> Duration {
        Duration::from_secs(3)
    }

    fn membership(&self, _: &Service) -> Membership {
        Membership::Endpoints
    }
}

impl ClusterApi for Recorder {
    fn endpoints(&self, _: &Uid) -> Option<Arc<Endpoints>> {
        Some(Arc::new(Endpoints { all: Some(pod(*self.pod.lock())), ..Endpoints::default() }))
    }

    async fn write_drained(&self, _: &NodeState, _: Option<&Condition>) -> Result<()> {
        Ok(())
    }

    async fn write(&self, _: &ServiceView, _: &Write) -> Result<()> {
        Ok(())
    }

    fn event(&self, _: &Service, _: EventType, _: &'static str, _: String) {}
}

#[tokio::test(start_paused = true)]
async fn a_lone_change_goes_at_once_and_a_rollout_once_a_second() {
    let seen =
        Arc::new(Recorder { began: Instant::now(), pod: 0.into(), registered: Mutex::default() });
    let running = start_controller(seen.clone(), None, web(), Vec::new());

    sleep(Duration::from_secs(10)).await;
    for number in 1..=9 {
        *seen.pod.lock() = number;
        running.endpoints.unbounded_send(Uid::new("web")).unwrap();
        sleep(Duration::from_millis(300)).await;
    }
    sleep(Duration::from_secs(10)).await;

    let expected = [(0, 0), (10_000, 1), (11_000, 4), (12_000, 7), (13_000, 9)];
    assert_eq!(*seen.registered.lock(), expected.map(|(at, number)| (at, pod(number))));
}
