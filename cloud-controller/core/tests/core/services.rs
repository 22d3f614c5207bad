//! The service controller on a paused clock, with a provider that only records its calls.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Action, Batch, BoxStream, Change, Error, LoadBalancers, Mode, Node, Report, Result, Scope,
    Service, State, Uid, Want, Warning,
};
use cloud_controller_core::Delta;
use cloud_controller_core::services::{
    ClusterApi, Condition, Endpoints, EventType, NodeState, ServiceView, Write,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{HOUR, Running, start_controller, view, web};

type Answer = Box<dyn Fn(u64, &mut Report) + Send + Sync>;

/// Acts as the provider and the API server. Times are seconds since the start.
struct Recorder {
    began: Instant,
    answer: Answer,
    /// The time, the scope and the number of Services of each call that may write.
    syncs: Mutex<Vec<(u64, Scope, usize)>>,
    releases: Mutex<Vec<u64>>,
    warnings: Mutex<Vec<String>>,
    conditions: Mutex<Vec<String>>,
}

impl LoadBalancers for Recorder {
    fn sync(&self, batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        let (now, cluster) = (self.began.elapsed().as_secs(), batch.cluster.now());
        if batch.mode == Mode::Apply {
            self.syncs.lock().push((now, batch.scope, batch.due.len()));
        }
        let report = move |uid: Uid| {
            let is_absent = cluster.services[&uid].want == Want::Absent;
            let state = if is_absent { State::Gone } else { State::Ready(Vec::new()) };
            let mut report = Report::new(Ok(state));
            (self.answer)(now, &mut report);
            (uid, report)
        };
        stream::iter(batch.due).map(report).boxed()
    }

    fn read_lag(&self) -> Duration {
        Duration::from_secs(300)
    }

    fn node_labels(&self, _: &Service) -> Option<Vec<String>> {
        Some(vec!["role".into()])
    }
}

impl ClusterApi for Recorder {
    fn endpoints(&self, _: &Uid) -> Option<Arc<Endpoints>> {
        None
    }

    async fn write_drained(&self, _: &NodeState, _: Option<&Condition>) -> Result<()> {
        Ok(())
    }

    async fn write(&self, _: &ServiceView, write: &Write) -> Result<()> {
        match write {
            Write::Release { .. } => self.releases.lock().push(self.began.elapsed().as_secs()),
            Write::Status(view) => {
                self.conditions.lock().push(view.condition.clone().unwrap().message)
            }
            Write::Claim => {}
        }
        Ok(())
    }

    fn event(&self, _: &Service, kind: EventType, _: &'static str, message: String) {
        self.warnings.lock().extend((kind == EventType::Warning).then_some(message));
    }
}

fn start(
    present: Vec<Arc<ServiceView>>,
    answer: impl Fn(u64, &mut Report) + Send + Sync + 'static,
) -> Running<Recorder> {
    let seen = Arc::new(Recorder {
        began: Instant::now(),
        answer: Box::new(answer),
        syncs: Mutex::default(),
        releases: Mutex::default(),
        warnings: Mutex::default(),
        conditions: Mutex::default(),
    });
    start_controller(seen, None, present, vec![NodeState::new(Node::new("node").into())])
}

#[tokio::test(start_paused = true)]
async fn a_start_is_confirmed_three_times_in_one_batch_each_and_then_nothing_is_synced() {
    let running = start(["a", "b"].map(|name| view(name, Want::Present, true)).into(), |_, _| {});

    sleep(HOUR).await;

    assert_eq!(*running.seen.syncs.lock(), [0, 20, 90, 330].map(|at| (at, Scope::Everything, 2)));
}

#[tokio::test(start_paused = true)]
async fn a_repair_by_a_confirming_pass_is_no_drift_and_is_confirmed_in_turn() {
    let running = start(web(), |now, report| {
        report.changes.extend((now <= 330).then(|| Change::new(Action::Update, "rule", "80")));
    });

    sleep(HOUR).await;

    assert!(running.seen.syncs.lock().last().unwrap().0 > 620);
    assert_eq!(*running.seen.warnings.lock(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn only_a_service_of_an_earlier_process_keeps_its_finalizer_until_the_read_lag_has_passed() {
    let present = vec![view("old", Want::Absent, true), view("new", Want::Present, false)];
    let running = start(present, |_, _| {});
    sleep(Duration::from_secs(5)).await;

    let deleted = Delta { old: None, new: Some(view("new", Want::Absent, true)) };
    running.services.unbounded_send(deleted).unwrap();
    sleep(HOUR).await;

    assert_eq!(*running.seen.releases.lock(), [5, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_label_costs_a_sync_only_if_the_members_depend_on_it() {
    let running = start(web(), |_, _| {});
    for (label, syncs) in [("team", 0), ("role", 4)] {
        sleep(HOUR).await;
        running.seen.syncs.lock().clear();
        let mut labelled = Node::new("node");
        labelled.labels = [(label, "web")].into();

        let state = |node: Node| Some(Arc::new(NodeState::new(node.into())));
        let delta = Delta { old: state(Node::new("node")), new: state(labelled) };
        running.nodes.unbounded_send(delta).unwrap();
        sleep(HOUR).await;

        let scopes: Vec<_> = running.seen.syncs.lock().iter().map(|sync| sync.1).collect();
        assert_eq!(scopes, vec![Scope::Members; syncs], "{label}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_warnings_is_one_event_and_a_huge_error_is_cut_short() {
    let running = start(web(), |_, report| {
        let warning = |n| Warning::new("UnknownAnnotation", format!("a-{n} is not known"));
        report.warnings = (0..1000).map(warning).collect();
        report.state = Err(Error::invalid(format!("idle: {} is no number", "é".repeat(100_000))));
    });

    sleep(Duration::from_secs(1)).await;

    let (warnings, conditions) = (running.seen.warnings.lock(), running.seen.conditions.lock());
    assert_eq!(*warnings, ["a-0 is not known (and 999 more)", &conditions[0]]);
    let error = &conditions[0];
    assert!(error.len() < 1024 && error.starts_with("idle: ") && error.ends_with("is no number"));
}
