//! When the controller reads health checks and reports a Node as drained, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Attached, BackendHealth, Batch, BoxStream, Cluster, Error, ErrorKind, HealthCheck, Ingress,
    LoadBalancers, Members, Node, Report, Result, Service, State, Target, TargetState, Uid,
    async_trait,
};
use cloud_controller_core::Delta;
use cloud_controller_core::services::{
    ClusterApi, Condition, Endpoints, EventType, Mark, NodeState, ServiceView, Write,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{HOUR, Running, start_controller, web};

/// What the cloud answers at each second since the start.
#[derive(Clone, Copy)]
struct Script {
    health: fn(u64) -> Result<TargetState>,
    is_draining: fn(u64) -> bool,
}

/// Acts as the provider and the API server, for one Service and the Nodes `a` and `b`.
struct Recorder {
    began: Instant,
    script: Script,
    reads: Mutex<Vec<u64>>,
    /// The time and the reason of each write of `Drained`.
    drained: Mutex<Vec<(u64, String)>>,
}

impl Recorder {
    fn now(&self) -> u64 {
        self.began.elapsed().as_secs()
    }
}

impl LoadBalancers for Recorder {
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        let mut members = Members::default();
        members.drain_time = Duration::from_secs(120);
        if (self.script.is_draining)(self.now()) {
            members.attached.insert("a".into(), Attached::Draining);
        }
        let mut report = Report::new(Ok(State::Ready(vec![Ingress::Hostname("web".into())])));
        report.members = Some(members);
        stream::iter(batch.due).map(move |uid| (uid, report.clone())).boxed()
    }
}

#[async_trait]
impl BackendHealth for Recorder {
    async fn health_checks(&self, _: &Service, all: &Cluster) -> Result<Option<Vec<HealthCheck>>> {
        self.reads.lock().push(self.now());
        let state = (self.script.health)(self.now())?;
        let mut check = HealthCheck::new("TCP", 30080);
        check.targets = all.nodes.iter().map(|it| Target::new(it.clone(), state, "why")).collect();
        Ok(Some(vec![check]))
    }
}

impl ClusterApi for Recorder {
    fn endpoints(&self, _: &Uid) -> Option<Arc<Endpoints>> {
        None
    }

    async fn write_drained(&self, _: &NodeState, condition: Option<&Condition>) -> Result<()> {
        self.drained.lock().push((self.now(), condition.unwrap().reason.clone()));
        Ok(())
    }

    async fn write(&self, _: &ServiceView, _: &Write) -> Result<()> {
        Ok(())
    }

    fn event(&self, _: &Service, _: EventType, _: &'static str, _: String) {}
}

fn node(name: &str) -> NodeState {
    NodeState::new(Node::new(name).into())
}

fn start(script: Script) -> Running<Recorder> {
    let seen = Arc::new(Recorder {
        began: Instant::now(),
        script,
        reads: Mutex::default(),
        drained: Mutex::default(),
    });
    start_controller(seen.clone(), Some(seen), web(), vec![node("a"), node("b")])
}

const CALM: Script = Script { health: |_| Ok(TargetState::Healthy), is_draining: |_| false };

fn gaps(times: &[u64]) -> Vec<u64> {
    times.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

#[tokio::test(start_paused = true)]
async fn health_is_read_often_while_targets_start_and_every_five_minutes_afterwards() {
    let health = |now| Ok(if now < 90 { TargetState::Starting } else { TargetState::Healthy });
    let running = start(Script { health, ..CALM });

    sleep(HOUR).await;

    let reads = running.seen.reads.lock();
    let healthy = reads.iter().position(|&at| at >= 90).unwrap();
    assert_eq!(reads[..4], [0, 2, 4, 6]);
    assert!(reads[healthy] <= 120 && healthy < 20, "{reads:?}");
    assert!(gaps(&reads[healthy..]).iter().all(|&gap| gap == 300), "{reads:?}");
}

#[tokio::test(start_paused = true)]
async fn a_service_that_stays_down_is_read_once_a_minute_and_counted() {
    let running = start(Script { health: |_| Ok(TargetState::Failing), ..CALM });

    sleep(HOUR).await;

    assert_eq!(gaps(&running.seen.reads.lock()).last(), Some(&60));
    let metrics = running.metrics.render().unwrap();
    assert!(metrics.contains("cloud_controller_service_backends{state=\"down\"} 1"), "{metrics}");
}

#[tokio::test(start_paused = true)]
async fn a_read_that_is_denied_is_tried_again_only_every_five_minutes() {
    let health = |_| Err(Error::new(ErrorKind::Denied, "no"));
    let running = start(Script { health, ..CALM });

    sleep(HOUR / 4 + Duration::from_secs(1)).await;

    assert_eq!(*running.seen.reads.lock(), [0, 300, 600, 900]);
}

/// The writes of `Drained` after a Node is marked for draining at second 1,000.
async fn drain(is_draining: fn(u64) -> bool) -> Vec<(u64, String)> {
    let running = start(Script { is_draining, ..CALM });
    sleep(Duration::from_secs(1000)).await;
    let marked = NodeState { mark: Some(Mark::Other), ..node("a") };
    running
        .nodes
        .unbounded_send(Delta { old: Some(node("a").into()), new: Some(marked.into()) })
        .unwrap();
    sleep(HOUR).await;
    running.seen.drained.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_no_longer_listed_is_drained_only_after_the_drain_time() {
    assert_eq!(drain(|_| false).await, [(1000, "Draining".into()), (1120, "Drained".into())]);
}

#[tokio::test(start_paused = true)]
async fn a_node_is_drained_once_the_cloud_has_finished_and_an_older_read_does_not_undo_that() {
    let writes = drain(|now| !(1300..1400).contains(&now)).await;

    assert_eq!(writes, [(1000, "Draining".into()), (1300, "Drained".into())]);
}
