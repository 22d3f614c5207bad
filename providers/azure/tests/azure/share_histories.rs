//! Random histories of several volumes at once on the harsh fake, with faults, deadlines and kills.

use std::cell::{Cell, RefCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Content, Disk, DiskRequest, Disks, ErrorKind, Result, Size, Values};
use cloud_mocks::azure::ACCOUNT_KEY;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::tap::{Fault, Refusal};
use fastrand::Rng;
use futures::future::join_all;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Rig;
use crate::share_rig::*;

const DEFAULT_HISTORIES: u64 = 36;
const WAIT_LIMIT: usize = 400;
/// Two such shares fill a premium account.
const LARGE_GIB: u64 = 45_000;
const OF_THE_SECRET: &str = "secret";

#[derive(Clone, Copy)]
struct Class {
    parameters: Pairs<'static>,
    gib: u64,
    has_secret: bool,
}

const fn class(parameters: Pairs<'static>) -> Class {
    Class { parameters, gib: 5, has_secret: false }
}

const COMMON: Pairs = &[("shareName", "common"), ("folderName", "${pv.metadata.name}")];
const CLASSES: [Class; 10] = [
    class(&[]),
    Class { gib: LARGE_GIB, ..class(&[("skuName", "Premium_LRS")]) },
    Class { gib: LARGE_GIB, ..class(&[("skuName", "Premium_LRS"), ("useDataPlaneAPI", "true")]) },
    class(&[("protocol", "nfs")]),
    class(COMMON),
    class(&[("networkEndpointType", "privateEndpoint")]),
    class(&[("createAccount", "true"), ("disableDeleteRetentionPolicy", "true")]),
    class(&[("enableLargeFileShares", "true")]),
    class(&[("selectRandomMatchingAccount", "true"), ("accountQuota", "101")]),
    Class { has_secret: true, ..class(&[]) },
];

struct World {
    rig: Rig,
    process: RefCell<Arc<dyn Disks>>,
    killed: Notify,
    rng: RefCell<Rng>,
    /// Whether permissions and keys change during the history, so that a call may be denied.
    denies: bool,
    /// Whether faults, kills and deadlines have ended.
    calm: Cell<bool>,
}

impl World {
    fn below(&self, bound: u64) -> u64 {
        self.rng.borrow_mut().u64(..bound)
    }

    async fn pause(&self) {
        let longest = [1, 2_000, 30_000, 400_000][self.below(4) as usize];
        sleep(Duration::from_millis(self.below(longest))).await;
    }

    fn shares_named(&self, volume: &str) -> usize {
        let name = |share: &Value| share["name"].as_str().unwrap().replace("pvcn", "pvc");
        self.rig.cloud.shares().iter().filter(|share| name(share) == volume).count()
    }

    /// Calls as a CSI sidecar does: retries until it succeeds, and sometimes repeats it once more.
    async fn insist<T: PartialEq + std::fmt::Debug>(
        &self,
        class: Class,
        volume: &str,
        call: impl AsyncFn(&dyn Disks) -> Result<T>,
    ) -> T {
        let mut answer = None;
        for _ in 0..WAIT_LIMIT {
            let mut disks = self.process.borrow().clone();
            if class.has_secret {
                disks = disks.with_secrets(&secret(OF_THE_SECRET, ACCOUNT_KEY)).unwrap().unwrap();
            }
            let expires = !self.calm.get() && self.below(4) == 0;
            let deadline =
                Duration::from_millis(if expires { self.below(5_000) } else { 86_400_000 });
            let before = self.shares_named(volume);
            let outcome = tokio::select! {
                biased;
                () = self.killed.notified() => None,
                outcome = tokio::time::timeout(deadline, call(disks.as_ref())) => outcome.ok(),
            };
            let after = self.shares_named(volume);
            assert!(after <= 1 && self.shares_named("common") <= 1, "{volume} has a second share");
            self.rig.cloud.tap().note(format!("{volume}: {outcome:?}"));
            match outcome {
                Some(Ok(value)) => {
                    assert!(answer.as_ref().is_none_or(|it| *it == value), "{answer:?}, {value:?}");
                    if self.below(4) != 0 {
                        return value;
                    }
                    answer = Some(value);
                }
                Some(Err(error)) => match error.kind() {
                    ErrorKind::Busy | ErrorKind::Transient => {}
                    ErrorKind::Denied if self.denies && after <= before => {}
                    _ => panic!("{volume} got a final error that a retry could cure: {error}"),
                },
                None => {}
            }
            sleep(Duration::from_millis(self.below(30_000))).await;
        }
        panic!("a call on {volume} never works");
    }

    async fn create(&self, class: Class, name: &str, content: Content) -> Disk {
        let mut request: DiskRequest =
            claim(name, &[class.parameters, &[("csi.storage.k8s.io/pv/name", name)]].concat());
        request.size = Size::at_least(class.gib);
        request.content = content;
        // The key may have been rotated between two answers.
        let create = async |disks: &dyn Disks| {
            let mut disk = disks.create(&request).await?;
            disk.secret = None;
            Ok(disk)
        };
        let disk = self.insist(class, name, create).await;
        assert_eq!(stored_share(&self.rig, &disk.id)["properties"]["shareQuota"], disk.gib);
        assert!(disk.gib >= class.gib);
        disk
    }

    async fn delete(&self, class: Class, name: &str, disk: &Disk) {
        self.insist(class, name, async |disks| disks.delete(&disk.id).await).await;
        assert_eq!(self.shares_named(name), 0, "{name} is still there");
    }

    /// What the file `owner` holds at the address that a node would mount.
    async fn owner_at_mount(&self, class: Class, name: &str, disk: &Disk) -> String {
        let mut volume = volume_of(disk);
        volume.secrets = secret(place(&disk.id).0, ACCOUNT_KEY);
        let host = self.insist(class, name, async |_| self.address(&volume).await).await;
        let mut parts = host.split('/').filter(|part| !part.is_empty());
        let account = parts.next().unwrap().split('.').next().unwrap();
        let mut parts = parts.skip_while(|part| *part == account);
        let tree =
            self.rig.cloud.entries(account, parts.next().unwrap()).expect("a share is there");
        tree[&parts.chain(["owner"]).collect::<Vec<_>>().join("/")].content.clone()
    }

    async fn address(&self, volume: &cloud_api::Volume) -> Result<String> {
        let host = self.rig.driver("file").host(&self.rig.setup, &Default::default()).await?;
        Ok(locate(host.as_ref(), volume).await?.address)
    }

    /// One volume from its claim to its deletion.
    async fn live(&self, name: String, class: Class) {
        self.pause().await;
        let disk = self.create(class, &name, Content::Blank).await;
        let alone = class.parameters != COMMON;
        let marker = if alone { "owner".into() } else { format!("{name}/owner") };
        write_file(&self.rig, &disk.id, &marker, &name);
        for step in 0..self.below(4) {
            self.pause().await;
            write_file(&self.rig, &disk.id, &format!("data/{step}"), &name);
            match self.below(3) {
                0 if class.gib != LARGE_GIB && alone => {
                    let gib = 200 + step;
                    let grow = async |it: &dyn Disks| it.grow(&disk.id, Size::at_least(gib)).await;
                    assert_eq!(self.insist(class, &name, grow).await, gib);
                    assert_eq!(stored_share(&self.rig, &disk.id)["properties"]["shareQuota"], gib);
                }
                way if alone => self.copy(class, &format!("{name}-{step}"), &disk, way == 1).await,
                _ => {}
            }
        }
        assert_eq!(self.owner_at_mount(class, &name, &disk).await, name);
        self.delete(class, &name, &disk).await;
    }

    async fn copy(&self, class: Class, name: &str, source: &Disk, restores: bool) {
        let expected = entries(&self.rig, &source.id);
        let snapshots = || {
            let all = self.rig.cloud.share_snapshots();
            all.iter().filter(|it| it["properties"]["metadata"]["initiator"] == name).count()
        };
        let mut content = Content::Cloned(source.id.clone());
        if restores {
            let take = async |it: &dyn Disks| it.snapshot(name, &source.id, &Values::new()).await;
            content = Content::Restored(self.insist(class, name, take).await.id);
            assert_eq!(snapshots(), 1);
            write_file(&self.rig, &source.id, name, "after the snapshot");
        }
        let copy = self.create(class, name, content.clone()).await;
        assert_eq!(entries(&self.rig, &copy.id), expected);
        if let Content::Restored(id) = content {
            self.insist(class, name, async |disks| disks.delete_snapshot(&id).await).await;
            assert_eq!(snapshots(), 0);
        }
        self.delete(class, name, &copy).await;
    }

    /// Kills the controller, adds accounts and rotates keys, until the history's faults end.
    async fn disturb(&self) {
        for event in 0..self.below(20) {
            self.pause().await;
            let accounts = self.rig.cloud.accounts();
            let account = accounts[self.below(accounts.len() as u64) as usize]["name"].as_str();
            match self.below(5) {
                0 => {
                    let now = json!({ "creationTime": jiff::Timestamp::now().to_string() });
                    plant(&self.rig, &format!("anew{event}"), json!({ "properties": now }));
                }
                1 if self.denies && account != Some(OF_THE_SECRET) => {
                    self.rig.cloud.rotate_key(account.unwrap(), 0);
                }
                _ => {
                    let driver = self.rig.driver("file");
                    if let Ok(new) = driver.disks(&self.rig.setup, &Default::default()).await {
                        self.rig.cloud.tap().note("killed".into());
                        self.process.replace(new);
                        self.killed.notify_waiters();
                    }
                }
            }
        }
        sleep(Duration::from_secs(1200)).await;
        self.rig.cloud.tap().heal();
        self.calm.set(true);
    }
}

async fn history(seed: u64, timeline: &RefCell<Option<cloud_mocks::tap::Tap>>) {
    // The jitter of retries comes from the thread's generator.
    fastrand::seed(seed);
    let mut rng = Rng::with_seed(seed);
    let mut rig = crate::disks::rig().await;
    let closed = json!({ "tags": { "skip-matching": "" } });
    plant(&rig, OF_THE_SECRET, closed);
    (0..rng.u8(..3)).for_each(|n| plant(&rig, &format!("old{n}"), json!({})));
    rig.make_harsh(Harshness { seed, ..Harshness::SEARCH }).await;
    rig.cloud.state().page_size = rng.usize(1..20);
    let process = RefCell::new(controller(&rig).await);

    let (tap, denies) = (rig.cloud.tap(), rng.u8(..3) == 0);
    timeline.replace(Some(tap.clone()));
    tap.set_latency(Duration::from_millis(rng.u64(..300)));
    let mut faults = vec![Fault::LoseReply, Fault::LoseReply, Fault::Hang, Fault::RetryAfter(70)];
    faults.push(Fault::Slow(Duration::from_secs(rng.u64(..90))));
    let refusals =
        [Refusal::Throttled, Refusal::Internal, Refusal::Conflict, Refusal::OperationFails];
    faults.extend(refusals.into_iter().chain(denies.then_some(Refusal::Denied)).map(Fault::Refuse));
    let (percent, mut dice) = (rng.u8(..25), rng.fork());
    tap.inject(move |_| (dice.u8(..100) < percent).then(|| faults[dice.usize(..faults.len())]));

    let classes: Vec<_> = (0..rng.u8(1..4)).map(|_| rng.choice(CLASSES).unwrap()).collect();
    let volumes: Vec<_> = (0..rng.u8(2..8)).map(|_| *rng.choice(&classes).unwrap()).collect();
    let (killed, calm) = Default::default();
    let world = World { rig, process, killed, rng: RefCell::new(rng), denies, calm };
    let lives = volumes.iter().enumerate().map(|(n, class)| world.live(format!("pvc-{n}"), *class));
    tokio::join!(biased; join_all(lives), world.disturb());

    let cloud = &world.rig.cloud;
    assert_eq!([cloud.shares(), cloud.share_snapshots()].concat(), [Value::Null; 0]);
}

fn number(variable: &str) -> Option<u64> {
    let text = std::env::var(variable).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} is not a number")))
}

/// Checks the seeds from `SEARCH_SEED` on: `SEARCH_HISTORIES` of them, or as many as fit into
/// `SEARCH_SECONDS`.
#[test]
fn volume_histories_of_shares_keep_the_invariants() {
    let now = std::time::Instant::now;
    let deadline = number("SEARCH_SECONDS").map(|seconds| now() + Duration::from_secs(seconds));
    let count = number("SEARCH_HISTORIES").or(deadline.map(|_| u64::MAX));
    let first = number("SEARCH_SEED").unwrap_or(0);
    let mut searched = 0;
    while searched < count.unwrap_or(DEFAULT_HISTORIES) && deadline.is_none_or(|end| now() < end) {
        let (seed, tap) = (first + searched, RefCell::new(None));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        if catch_unwind(AssertUnwindSafe(|| runtime.block_on(history(seed, &tap)))).is_err() {
            let lines = tap.take().map(|tap| tap.timeline(|call| call.write)).unwrap_or_default();
            let last = lines[lines.len().saturating_sub(60)..].join("\n");
            panic!("{last}\nTo repeat: SEARCH_SEED={seed} SEARCH_HISTORIES=1");
        }
        searched += 1;
    }
    println!("searched {searched} histories from seed {first}");
}
