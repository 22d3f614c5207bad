//! Random histories of volumes on a harsh fake, for drivers of block devices.
//!
//! | Invariant | What must hold |
//! |---|---|
//! | 1 | The device that a node finds is the volume's. A volume also keeps its id, so no filesystem is formatted twice |
//! | 2 | OK means that the cloud has done it. An error that a retry could cure has a retryable kind, and retries end in OK |
//! | 3 | A volume that is attached, or on its way there, is not deleted |
//! | 4 | A retry makes no second volume or snapshot, and nothing is left after the last delete |

mod history;
mod judge;
mod sabotage;
mod sidecars;

use std::cell::RefCell;
use std::sync::Arc;

use cloud_api::{Disks, Values};
use cloud_mocks::cloud::Machine;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::storage::MockStorage;
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use self::history::{History, Trouble};
pub use self::sabotage::Flaw;
use self::sidecars::Progress;
use super::Violation;
use super::process::Process;
use super::seeds::for_each_seed;
use crate::Rig;
use crate::disks::connect;

/// What a history needs to know of one cloud.
pub struct VolumeTarget<C> {
    /// Launches a machine of the kind that the number chooses.
    pub launch: fn(&C, u8) -> Machine,
    /// Causes the machine fault that the number chooses. Returns whether attaches to it now fail.
    pub disturb: fn(&C, &Machine, u8) -> bool,
    /// The attribute that sets a disk's kind, and two of its values.
    pub kinds: (&'static str, [&'static str; 2]),
}

/// Checks one history for each seed, chosen as for [`histories`](super::histories). `rig` creates a
/// rig on a paused clock. It panics with the seed of the first that breaks an invariant.
pub fn volume_histories<C: MockStorage>(
    rig: impl AsyncFn() -> Rig<C>,
    target: &VolumeTarget<C>,
    count: u64,
) {
    for_each_seed(count, |seed| {
        if let Err(violation) = check(&rig, target, seed, None) {
            panic!("{violation}\nTo repeat: SEARCH_SEED={seed} SEARCH_HISTORIES=1");
        }
    });
}

/// Whether a driver with this flaw is seen to break the invariant, in up to 100 histories.
pub fn is_caught<C: MockStorage>(
    rig: impl AsyncFn() -> Rig<C>,
    target: &VolumeTarget<C>,
    flaw: Flaw,
    invariant: u8,
) -> bool {
    let mut broken = (0..100).filter_map(|seed| check(&rig, target, seed, Some(flaw)).err());
    broken.any(|violation| violation.invariant == invariant)
}

/// What has happened to a machine.
#[derive(Clone, Copy, Default)]
struct Health {
    has_ended: bool,
    is_broken: bool,
}

/// The state that survives a restart of the driver.
struct World<'a, C> {
    rig: Rig<C>,
    target: &'a VolumeTarget<C>,
    history: History,
    began: Instant,
    machines: Vec<Machine>,
    health: RefCell<Vec<Health>>,
    troubles_done: RefCell<usize>,
    volumes: Vec<RefCell<Progress>>,
    rng: RefCell<fastrand::Rng>,
    /// When a call was last refused for a permission or a quota.
    refused: Arc<Mutex<Option<Instant>>>,
    /// The metadata service describes one machine at a time.
    on_a_node: tokio::sync::Mutex<()>,
}

fn check<C: MockStorage>(
    rig: &impl AsyncFn() -> Rig<C>,
    target: &VolumeTarget<C>,
    seed: u64,
    flaw: Option<Flaw>,
) -> Result<(), Violation> {
    let (mut process, world) = Process::start(World::new(rig, target, seed));
    let tap = world.rig.cloud.tap().clone();
    let mut kills = world.history.kills.iter().copied();
    let outcome = loop {
        tap.heal();
        world.inject_faults();
        if let Some(outcome) = process.run_until(&tap, kills.next(), world.serve(flaw)) {
            break outcome;
        }
    };
    let outcome = process.run(async { outcome.and_then(|()| world.judge_the_end()) });
    outcome.map_err(|violation| process.run(async { violation.with_timeline(&tap) }))
}

impl<'a, C: MockStorage> World<'a, C> {
    async fn new(rig: &impl AsyncFn() -> Rig<C>, target: &'a VolumeTarget<C>, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut rig, history) = (rig().await, History::random(&mut rng));
        let mut machines: Vec<Machine> = Vec::new();
        while machines.len() < history::MACHINES {
            let machine = (target.launch)(&rig.cloud, rng.u8(..));
            if machines.first().is_none_or(|first| first.zone == machine.zone) {
                machines.push(machine);
            }
        }
        let harshness = Harshness { seed, ..Harshness::SEARCH };
        sleep(harshness.read_lag).await;
        rig.make_harsh(harshness).await;
        rig.cloud.tap().set_latency(history::LATENCY);
        Self {
            volumes: history.volumes.iter().map(|_| RefCell::default()).collect(),
            health: vec![Health::default(); machines.len()].into(),
            troubles_done: 0.into(),
            began: Instant::now(),
            rng: rng.into(),
            refused: Arc::default(),
            on_a_node: tokio::sync::Mutex::default(),
            rig,
            target,
            history,
            machines,
        }
    }

    fn inject_faults(&self) {
        let (mut rng, refused) = (self.rng.borrow_mut().fork(), self.refused.clone());
        let (percent, calm) = (self.history.fault_percent, self.began + history::STORM);
        self.rig.cloud.tap().inject(move |call| {
            let strikes = call.api != "login" && Instant::now() < calm && rng.u8(..100) < percent;
            let fault = strikes.then(|| history::fault(&mut rng, call))?;
            if history::is_final(fault) {
                *refused.lock() = Some(Instant::now());
            }
            Some(fault)
        });
    }

    /// Runs one driver process, from its start to its end.
    async fn serve(&self, flaw: Option<Flaw>) -> Result<(), Violation> {
        let mut disks: Arc<dyn Disks> = connect(&self.rig).await;
        if let Some(flaw) = flaw {
            disks = Arc::new(sabotage::Flawed::new(disks, flaw));
        }
        let lives = try_join_all((0..self.volumes.len()).map(|volume| self.live(&*disks, volume)));
        tokio::select! {
            biased;
            outcome = lives => outcome.map(drop),
            never = self.make_trouble() => match never {},
        }
    }

    async fn make_trouble(&self) -> std::convert::Infallible {
        let done = *self.troubles_done.borrow();
        for &(at, number, trouble) in &self.history.troubles[done..] {
            sleep_until(self.began + at).await;
            *self.troubles_done.borrow_mut() += 1;
            let (cloud, machine) = (&*self.rig.cloud, &self.machines[number]);
            let health = &mut self.health.borrow_mut()[number];
            cloud.tap().note(format!("{trouble:?} on {}", machine.node_name));
            match trouble {
                _ if health.has_ended => {}
                Trouble::End => {
                    cloud.terminate(machine);
                    health.has_ended = true;
                }
                Trouble::OfTheCloud(kind) => {
                    health.is_broken |= (self.target.disturb)(cloud, machine, kind)
                }
            }
        }
        std::future::pending().await
    }

    fn attributes(&self, kind: usize) -> Values {
        let (key, values) = self.target.kinds;
        Values::from([(key.into(), values[kind].into())])
    }
}
