//! A stand-in for a process: a runtime that can be killed with all of its tasks.

use std::sync::Arc;
use std::time::Duration;

use cloud_mocks::tap::{Fault, Tap};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio::time::{self, Instant};

/// A new runtime starts at the real time, which must be behind the paused clock.
const HEAD_START: Duration = Duration::from_secs(60);

/// Whether the call at which a process is killed reaches the cloud.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stop {
    Before,
    After,
}

pub(super) struct Process(Runtime);

impl Process {
    /// Runs `prepare`, which pauses the clock, and then waits until the world is idle.
    pub fn start<T>(prepare: impl Future<Output = T>) -> (Self, T) {
        let process = Self::new();
        let world = process.run(prepare);
        process.run(async { time::sleep(HEAD_START).await });
        (process, world)
    }

    fn new() -> Self {
        // Seeds the retry jitter.
        fastrand::seed(0);
        Self(Builder::new_current_thread().enable_all().build().unwrap())
    }

    pub fn run<T>(&self, work: impl Future<Output = T>) -> T {
        self.0.block_on(work)
    }

    /// Returns `None` if the process was killed at the call with the given number. A new process
    /// then replaces it and continues its clock, and the caller must clear the tap's faults.
    pub fn run_until<T>(
        &mut self,
        tap: &Tap,
        stop: Option<(usize, Stop)>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let Some((at, stop)) = stop else { return Some(self.run(work)) };
        let (killed, mut numbers) = (Arc::new(Notify::new()), 0..);
        let signal = killed.clone();
        tap.inject(move |_| {
            let number = numbers.next().filter(|&number| number >= at)?;
            signal.notify_one();
            let lands = number == at && stop == Stop::After;
            Some(if lands { Fault::Slow(Duration::from_secs(3600)) } else { Fault::Hang })
        });
        let ended = self.run(async {
            tokio::select! {
                biased;
                () = killed.notified() => Err(Instant::now()),
                output = work => Ok(output),
            }
        });
        let &Err(death) = &ended else { return ended.ok() };
        self.run(async { tap.note("the process is killed".into()) });
        *self = Self::new();
        self.run(async {
            time::pause();
            time::advance(death - Instant::now()).await;
        });
        None
    }
}
