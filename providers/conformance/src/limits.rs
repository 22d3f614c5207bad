//! What a provider does at the limits: throttling, quotas and users' text.

#![allow(missing_docs, reason = "each name is the sentence that it checks")]

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    DriverOptions, ErrorKind, Mode, Node, Purpose, RouteRequest, Scope, Service, Setting,
};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::tap::{Fault, Refusal};
use parking_lot::Mutex;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tokio::time::{Instant, sleep};

use crate::disks::{request, values};
use crate::{Rig, service};

pub async fn retry_after_holds_back_every_caller_of_the_api(rig: Rig<impl MockCloud>) {
    rig.add_node();
    let (nodes, instances) = (rig.cluster().nodes.clone(), rig.provider.instances().unwrap());
    instances.look_up(&nodes, Purpose::Liveness).await;
    sleep(Duration::from_secs(5)).await;
    let times = Arc::new(Mutex::new(Vec::new()));
    let seen = times.clone();
    rig.cloud.tap().inject(move |_| {
        seen.lock().push(Instant::now());
        (seen.lock().len() == 1).then_some(Fault::RetryAfter(7))
    });

    let (answers, routed) = tokio::join!(instances.look_up(&nodes, Purpose::Liveness), async {
        sleep(Duration::from_secs(1)).await;
        let request = RouteRequest::new(nodes.clone(), vec!["10.244.0.0/16".parse().unwrap()]);
        rig.provider.routes().unwrap().sync(&request).await
    });

    assert!(answers[0].is_ok() && routed.is_ok(), "{answers:?} {routed:?}");
    let times = times.lock();
    assert!(times.len() > 2 && times[1] - times[0] >= Duration::from_secs(7), "{times:?}");
}

pub async fn a_used_up_quota_is_reported_at_once_with_the_clouds_code(rig: Rig<impl MockCloud>) {
    rig.add_node();
    rig.cloud.tap().inject(|call| call.write.then_some(Fault::Refuse(Refusal::Quota)));
    let started = Instant::now();

    let error = rig.try_apply(&service("web", &[80])).await.state.unwrap_err();

    assert_eq!(error.kind(), ErrorKind::Exhausted);
    assert!(error.to_string().contains(error.code().unwrap()), "{error}");
    assert_eq!(rig.cloud.tap().writes().len(), 1);
    assert!(started.elapsed() < Duration::from_secs(3), "{:?}", started.elapsed());
}

const MEANINGFUL: [&str; 3] = ["../evil/?evil=*#", "..", "*"];

fn random_text() -> impl Strategy<Value = String> {
    prop_oneof![
        r"\PC{0,12}",
        r"[-+]?[0-9]{1,22}",
        r"([0-9a-f.:/=, *]|é|true|10\.0\.0\.0|http|sg-|/subscriptions/){0,12}",
    ]
}

fn with(base: &Service, setting: &Setting, value: &str) -> Service {
    let mut service = base.clone();
    service.annotations.insert(setting.name.replace("<n>", "80"), value.into());
    service
}

/// Applies `base` with each annotation in turn set to text that has special meaning in a URL path,
/// a query or a filter. The caller checks the requests for the word `evil`, a `*` and a `..`.
pub async fn apply_meaningful_text(rig: &Rig<impl MockCloud>, base: &Service, table: &[Setting]) {
    for setting in table {
        for value in MEANINGFUL {
            rig.try_apply(&with(base, setting, value)).await;
        }
    }
}

/// Plans `base` with random annotations, and looks up random providerIDs. Each call must return.
pub async fn feed_random_text(rig: &Rig<impl MockCloud>, base: &Service, table: &[Setting]) {
    let text = random_text();
    let tail = r"(aws|azure)?(:///?)?([a-z0-9/.é-]|i-0|subscriptions/|virtualMachines/){0,12}";
    let own = rig.add_node().provider_id;
    let id = (0..=own.len(), tail).prop_map(|(kept, tail)| format!("{}{tail}", &own[..kept]));
    let mut runner = TestRunner::deterministic();
    for setting in table {
        let (mut due, mut nodes) = (Vec::new(), Vec::new());
        for n in 0..8 {
            let mut random = with(base, setting, &text.new_tree(&mut runner).unwrap().current());
            random.uid = service(&n.to_string(), &[]).uid;
            due.push(rig.put(&random));
            let mut node = Node::new(text.new_tree(&mut runner).unwrap().current());
            node.provider_id = (n > 0).then(|| id.new_tree(&mut runner).unwrap().current());
            nodes.push(Arc::new(node));
        }
        assert_eq!(rig.sync(&due, Mode::DryRun, Scope::Everything).await.len(), due.len());
        let answers = rig.provider.instances().unwrap().look_up(&nodes, Purpose::Liveness).await;
        assert_eq!(answers.len(), nodes.len());
    }
}

/// Like [`apply_meaningful_text`], for the StorageClass parameters of one kind of storage.
pub async fn create_with_meaningful_text(rig: &Rig<impl MockCloud>, kind: &str) {
    create_with(rig, kind, || MEANINGFUL.map(String::from).into()).await;
}

/// Creates volumes with random parameters, and looks up malformed IDs. Each call must return.
pub async fn feed_random_storage_text(rig: &Rig<impl MockCloud>, kind: &str) {
    let (text, mut runner) = (random_text(), TestRunner::deterministic());
    let mut draw = || text.new_tree(&mut runner).unwrap().current();
    let made = create_with(rig, kind, || Vec::from_iter((0..6).map(|_| draw()))).await;
    let disks = rig.driver(kind).disks(&rig.setup, &DriverOptions::default()).await.unwrap();
    assert!(disks.find(&made).await.is_ok());
    for (cut, _) in made.char_indices() {
        let (head, tail) = made.split_at(cut);
        for id in [format!("{head}{}", draw()), format!("{head}{}{tail}", draw())] {
            drop(disks.find(&id).await);
        }
    }
}

/// Sets each parameter in turn to each of `texts`. If a volume is created anyway, returns its ID.
async fn create_with(
    rig: &Rig<impl MockCloud>,
    kind: &str,
    mut texts: impl FnMut() -> Vec<String>,
) -> String {
    let (driver, machine) = (rig.driver(kind), rig.cloud.launch());
    let disks = driver.disks(&rig.setup, &DriverOptions::default()).await.unwrap();
    let mut names = (0..).map(|n| format!("pvc-{n}"));
    for setting in driver.info().parameters {
        for (text, name) in texts().into_iter().zip(&mut names) {
            let mut wanted = request(&name, 4, &machine);
            wanted.parameters = values(&[(&setting.name.replace("<n>", "1"), &text)]);
            drop(disks.create(&wanted).await);
        }
    }
    disks.create(&request("pvc-plain", 4, &machine)).await.unwrap().id
}
