//! Injects each kind of fault at each cloud call of an operation, and compares the outcomes.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cloud_mocks::tap::{Call, Fault, Refusal, Tap};
use tokio::time::{Instant, sleep};

use super::process::{Process, Stop};
use super::{LAG, Violation, exemptions};

/// How many times an operation is tried once the faults have stopped.
const TRIES: u32 = 8;

/// An operation whose crash points are searched.
#[allow(async_fn_in_trait, reason = "a trial runs on one thread")]
pub trait Trial {
    /// A fake cloud and the product that is connected to it.
    type World;

    /// A new world, just before the operation. It must pause tokio's clock.
    async fn prepare(&self) -> Self::World;

    /// The tap that records the calls to the world's cloud and injects faults.
    fn tap(&self, world: &Self::World) -> Tap;

    /// A hook that runs right before the first attempt, once the world is idle.
    async fn prelude(&self, _world: &mut Self::World) {}

    /// Runs the operation once. After an error it is retried, as a controller would.
    async fn attempt(&self, world: &mut Self::World) -> Result<(), String>;

    /// A hook that runs right after the first attempt, whatever its result.
    fn interlude(&self, _world: &mut Self::World) {}

    /// Reconnects the product, with no in-memory state.
    async fn restart(&self, world: &mut Self::World);

    /// The cloud's final state, one fact per line and without server-generated values, or the first
    /// invariant violation.
    fn state(&self, world: &Self::World) -> Result<BTreeSet<String>, Violation>;

    /// Retries the operation until it succeeds, and returns the state once reads have caught up.
    async fn rest(&self, world: &mut Self::World) -> Result<BTreeSet<String>, Violation> {
        let mut tries = 0;
        while let Err(error) = self.attempt(world).await {
            if tries == TRIES {
                self.state(world)?;
                return Err(Violation::new(1, format!("it keeps failing: {error}")));
            }
            sleep(Duration::from_millis(500) * (1 << tries)).await;
            tries += 1;
        }
        sleep(2 * LAG).await;
        self.state(world)
    }
}

/// What goes wrong at one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum CallFault {
    /// The process is killed, and another starts at once.
    Killed(Stop),
    /// The call gets a 5xx, and so does each retry of it during that attempt.
    Fails,
    /// The write takes effect and its reply is lost.
    LosesReply,
    /// The write is accepted and its long-running operation fails.
    OperationFails,
}

/// The size of a search.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The calls of the run without faults.
    pub calls: usize,
    /// The runs with a fault.
    pub points: usize,
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} crash points in {} calls", self.points, self.calls)
    }
}

/// Like [`try_crash_points`], for a plain `#[test]`: it prints the counts or panics.
pub fn crash_points(trial: &impl Trial) {
    match try_crash_points(trial) {
        Ok(tally) => println!("searched {tally}"),
        Err(violation) => panic!("{violation}"),
    }
}

/// Runs the trial without faults, and then once for each call and each kind of fault. Every run
/// must end in the same state, in which a new process writes nothing. It creates its own runtimes.
///
/// Unless `SEARCH_EXHAUSTIVE` is set, a run stops as soon as it duplicates an earlier one: when it
/// is killed at the same time after the same writes, or reaches the state that is known to need no
/// write.
pub fn try_crash_points(trial: &impl Trial) -> Result<Tally, Violation> {
    let mut known = Known::default();
    let calls = run(trial, None, &mut known).map_err(|v| v.during("the run without faults"))?;
    let mut tally = Tally { calls: calls.len(), points: 0 };
    assert!(!calls.is_empty(), "the operation makes no call");
    let mut reads = BTreeSet::new();
    for (at, call) in calls.iter().enumerate() {
        // Polling repeats a read. Until the next write, failing the same read again tests nothing
        // new.
        if call.write {
            reads.clear();
        } else if !reads.insert((&call.operation, &call.target)) && !is_exhaustive() {
            continue;
        }
        let mut call_faults = vec![CallFault::Killed(Stop::Before), CallFault::Killed(Stop::After)];
        call_faults.push(CallFault::Fails);
        call_faults.extend(call.write.then_some(CallFault::LosesReply));
        call_faults.extend((call.write && call.api == "arm").then_some(CallFault::OperationFails));
        for call_fault in call_faults {
            run(trial, Some((at, call_fault)), &mut known).map_err(|violation| {
                let Call { operation, target, .. } = call;
                violation.during(format!("{call_fault:?} at call {at}, {operation} {target}"))
            })?;
            tally.points += 1;
        }
    }
    Ok(tally)
}

fn is_exhaustive() -> bool {
    std::env::var_os("SEARCH_EXHAUSTIVE").is_some()
}

/// What the runs so far have shown.
#[derive(Default)]
struct Known {
    /// The state of the run without faults.
    expected: Option<BTreeSet<String>>,
    /// For each kill so far, the writes that had taken effect and the milliseconds since the start.
    deaths: Vec<(Vec<Call>, u128)>,
}

/// Runs the trial once, with the fault at `point` if any. Returns the calls of the first attempt.
fn run<T: Trial>(
    trial: &T,
    point: Option<(usize, CallFault)>,
    known: &mut Known,
) -> Result<Vec<Call>, Violation> {
    let exhaustive = is_exhaustive();
    let (mut process, mut world) = Process::start(trial.prepare());
    let started = process.run(async {
        trial.prelude(&mut world).await;
        Instant::now()
    });
    let tap = trial.tap(&world);
    tap.forget();
    let hit = Arc::new(AtomicBool::new(point.is_none()));
    let stop = point.and_then(|(at, call_fault)| arm(&tap, at, call_fault, hit.clone()));
    let survived = process.run_until(&tap, stop, trial.attempt(&mut world)).is_some();
    assert!(!survived || hit.load(Ordering::SeqCst), "{point:?} was never reached");
    let calls = tap.calls();
    tap.heal();
    let checked = process.run(async {
        if !survived {
            let landed = tap.writes().into_iter().filter(|write| write.status < 500).collect();
            let death = (landed, started.elapsed().as_millis());
            if known.deaths.contains(&death) && !exhaustive {
                return Ok(());
            }
            known.deaths.push(death);
        }
        trial.interlude(&mut world);
        if !survived {
            trial.restart(&mut world).await;
        }
        let state = trial.rest(&mut world).await?;
        Violation::unless_same(1, known.expected.get_or_insert_with(|| state.clone()), &state)?;
        if point.is_none() || exhaustive {
            pass_once_more(trial, &mut world).await?;
        }
        Ok(())
    });
    checked.map(|()| calls).map_err(|violation: Violation| violation.with_timeline(&tap))
}

fn arm(tap: &Tap, at: usize, call_fault: CallFault, hit: Arc<AtomicBool>) -> Option<(usize, Stop)> {
    let fault = match call_fault {
        CallFault::Killed(stop) => return Some((at, stop)),
        CallFault::Fails => Fault::Refuse(Refusal::Internal),
        CallFault::LosesReply => Fault::LoseReply,
        CallFault::OperationFails => Fault::Refuse(Refusal::OperationFails),
    };
    let (mut numbers, mut victim) = (0.., None);
    tap.inject(move |call| {
        let first = numbers.next() == Some(at);
        if first {
            hit.store(true, Ordering::SeqCst);
            victim = Some(call.clone()).filter(|_| call_fault == CallFault::Fails);
        }
        (first || victim.as_ref() == Some(call)).then_some(fault)
    });
    None
}

/// Checks that a new process writes nothing.
pub(super) async fn pass_once_more<T: Trial>(
    trial: &T,
    world: &mut T::World,
) -> Result<(), Violation> {
    let written = trial.tap(world).writes().len();
    trial.restart(world).await;
    let again = trial.attempt(world).await;
    let writes = trial.tap(world).writes();
    match (writes.iter().skip(written).find(|write| !exemptions::is_refused_removal(write)), again)
    {
        (Some(write), _) => Err(Violation::new(1, format!("one more pass writes: {write:?}"))),
        (_, Err(error)) => Err(Violation::new(1, format!("one more pass fails: {error}"))),
        _ => Ok(()),
    }
}
