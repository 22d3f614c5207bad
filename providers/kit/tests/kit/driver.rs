//! The driver, on a cloud that has one shared list of Services for each namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::{
    Action, Batch, Change, Cluster, Error, Fence, Live, LoadBalancers, Mode, Report, Result, Scope,
    Service, State, Uid,
};
use cloud_kit::{Driver, Next, Pass, Reconciler, Recovery, Step, Task};
use futures::StreamExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::SECOND;

type List = BTreeSet<String>;

/// A write takes a second, or a minute in the namespace `slow`. A name that starts with `bad` is
/// refused, and one that starts with `lost` is accepted and not stored.
#[derive(Default)]
struct Lists {
    writes: Mutex<Vec<List>>,
}

impl Reconciler for Lists {
    const SHARED: bool = true;
    type Wanted = ();
    type State = BTreeMap<String, List>;
    type Call = (String, List);
    type Reply = List;

    fn wanted(&self, _: &Service, _: Scope) {}

    fn next(&self, pass: &Pass<()>, state: &Self::State) -> Next<Self::Call> {
        let namespaces: List = pass.tasks().map(|task| task.service.namespace.clone()).collect();
        let step = |namespace: String| {
            let mut list = state.get(&namespace).cloned().unwrap_or_default();
            let mut changes = Vec::new();
            for Task { service, .. } in pass.writers(&namespace) {
                if service.namespace == namespace && list.insert(service.name.clone()) {
                    let change = Change::new(Action::Create, "entry", &service.name);
                    changes.push((service.uid.clone(), vec![change]));
                }
            }
            let step = Step::write(&namespace, (namespace.clone(), list), changes);
            let since = pass.tasks().map(|task| task.since).min().unwrap();
            match namespace.as_str() {
                "background" => step.background(),
                "later" => step.not_before(since + 10 * SECOND),
                _ => step,
            }
        };
        namespaces.into_iter().map(step).collect::<Vec<_>>().into()
    }

    async fn send(&self, (namespace, list): &Self::Call) -> Result<List> {
        self.writes.lock().push(list.clone());
        sleep(if namespace == "slow" { 60 * SECOND } else { SECOND }).await;
        match list.iter().find(|name| name.starts_with("bad")) {
            Some(name) => Err(Error::invalid(name)),
            None => Ok(list.iter().filter(|name| !name.starts_with("lost")).cloned().collect()),
        }
    }

    fn simulate(&self, _: &Self::State, (_, list): &Self::Call) -> Result<List> {
        Ok(list.clone())
    }

    fn fold(&self, state: &mut Self::State, call: &Self::Call, _: Instant, result: Result<List>) {
        state.extend(result.map(|list| (call.0.clone(), list)));
    }

    fn recovery(&self, _: &Self::Call, _: &Error) -> Recovery {
        Recovery::Bisect
    }

    fn report(&self, _: &Task<()>, _: &Pass<()>, _: &Self::State) -> Report {
        Report::new(Ok(State::Ready(Vec::new())))
    }
}

struct Rig {
    cloud: Arc<Lists>,
    driver: Driver<Lists>,
    cluster: Arc<Mutex<Arc<Cluster>>>,
}

impl Rig {
    fn new() -> Self {
        let cloud = Arc::new(Lists::default());
        Self { driver: Driver::new(cloud.clone()), cloud, cluster: Arc::default() }
    }

    fn put(&self, service: Service) {
        let mut cluster = self.cluster.lock();
        Arc::make_mut(&mut cluster).services.insert(service.uid.clone(), service.into());
    }

    fn batch(&self, namespace: &str, names: &[impl AsRef<str>]) -> Batch {
        let due: Vec<_> = names.iter().map(|name| Uid::new(name.as_ref())).collect();
        due.iter().for_each(|uid| self.put(Service::new(uid.clone(), namespace, uid.as_str())));
        let cluster = self.cluster.clone();
        Batch::new(due, Live::new(move || cluster.lock().clone()))
    }

    async fn sync(&self, batch: Batch) -> BTreeMap<String, Report> {
        self.driver.sync(batch).map(|(uid, report)| (uid.to_string(), report)).collect().await
    }

    fn writes(&self) -> usize {
        self.cloud.writes.lock().len()
    }
}

#[tokio::test(start_paused = true)]
async fn services_that_arrive_during_a_write_share_the_next() {
    let rig = Rig::new();
    let late = async |name| {
        sleep(SECOND / 2).await;
        rig.sync(rig.batch("default", &[name])).await
    };

    tokio::join!(rig.sync(rig.batch("default", &["a", "b"])), late("c"), late("d"));

    let sizes: Vec<_> = rig.cloud.writes.lock().iter().map(List::len).collect();
    assert_eq!(sizes, [2, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_resource_holds_up_no_other() {
    let (rig, began) = (Rig::new(), Instant::now());
    let quick = async {
        rig.sync(rig.batch("default", &["b"])).await;
        began.elapsed()
    };

    let (_, took) = tokio::join!(rig.sync(rig.batch("slow", &["a"])), quick);

    assert_eq!(took.as_secs(), 1);
}

#[tokio::test(start_paused = true)]
async fn among_many_refused_services_the_good_are_served_and_each_bad_gets_its_own_error() {
    let rig = Rig::new();
    let name = |n| format!("{}-{n}", if n % 8 == 0 { "good" } else { "bad" });
    let names: Vec<_> = (0..64).map(name).collect();

    let reports = rig.sync(rig.batch("default", &names)).await;

    assert_eq!(reports.len(), 64);
    for (name, report) in reports {
        match report.state {
            Ok(_) => assert!(name.starts_with("good") && report.changes.len() == 1, "{name}"),
            Err(error) => assert_eq!(error.to_string(), name),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_edit_ends_a_sync_that_waits_for_a_slow_call() {
    let (rig, began) = (Rig::new(), Instant::now());
    let edit = async {
        sleep(SECOND).await;
        rig.put(Service::new(Uid::new("a"), "default", "a"));
    };

    let (reports, ()) = tokio::join!(rig.sync(rig.batch("slow", &["a"])), edit);

    assert!(matches!(reports["a"].state, Ok(State::Pending(_))));
    assert_eq!(began.elapsed().as_secs(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_lists_the_changes_and_a_closed_fence_fails_and_neither_writes() {
    let rig = Rig::new();
    let (mut dry, mut fenced) = (rig.batch("default", &["a"]), rig.batch("default", &["a"]));
    dry.mode = Mode::DryRun;
    fenced.fence = Fence::new(|| false);

    assert_eq!(rig.sync(dry).await["a"].changes.len(), 1);
    assert!(rig.sync(fenced).await["a"].state.is_err());
    assert_eq!(rig.writes(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_never_takes_effect_ends_in_an_error() {
    let rig = Rig::new();

    let reports = rig.sync(rig.batch("default", &["lost"])).await;

    let error = reports["lost"].state.clone().unwrap_err();
    assert_eq!(error.to_string(), "default has not reached the desired state after 32 calls");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_stream_starts_no_further_write() {
    let rig = Rig::new();

    drop(tokio::time::timeout(SECOND / 2, rig.sync(rig.batch("default", &["lost"]))).await);
    sleep(60 * SECOND).await;

    assert_eq!(rig.writes(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_background_step_holds_no_report_and_runs_on() {
    let (rig, began) = (Rig::new(), Instant::now());

    rig.sync(rig.batch("background", &["a"])).await;
    assert_eq!(began.elapsed().as_secs(), 0);
    rig.sync(rig.batch("background", &["a"])).await;
    sleep(5 * SECOND).await;

    assert_eq!(rig.writes(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_held_back_serves_those_who_come_meanwhile() {
    let (rig, began) = (Rig::new(), Instant::now());
    let late = async {
        sleep(5 * SECOND).await;
        rig.sync(rig.batch("later", &["b"])).await
    };

    tokio::join!(rig.sync(rig.batch("later", &["a"])), late);

    assert_eq!((rig.writes(), began.elapsed().as_secs()), (1, 11));
}
