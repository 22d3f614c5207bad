//! Tracks what the controllers are doing, so that the search knows when they are idle.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Longer than the batching delay of any work queue.
pub(super) const GATHERING: Duration = Duration::from_millis(1200);

/// Why a piece of work will be retried.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Unfinished {
    Pending,
    Failed(String),
}

struct State {
    running: usize,
    last: Instant,
    unfinished: BTreeMap<String, Unfinished>,
}

/// The work in one process that may write to the cloud. Clones share their state.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

/// A guard that counts as work in progress until it is dropped.
pub(super) struct Running(Activity);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.0.lock().running -= 1;
        self.0.touch();
    }
}

impl Activity {
    pub fn new() -> Self {
        let state = State { running: 0, last: Instant::now(), unfinished: BTreeMap::new() };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn begin(&self) -> Running {
        self.0.lock().running += 1;
        Running(self.clone())
    }

    /// Notes that work may be about to start.
    pub fn touch(&self) {
        self.0.lock().last = Instant::now();
    }

    /// Records how the work called `name` has ended.
    pub fn ended(&self, name: String, unfinished: Option<Unfinished>) {
        let all = &mut self.0.lock().unfinished;
        match unfinished {
            Some(why) => all.insert(name, why),
            None => all.remove(&name),
        };
    }

    /// For how long nothing has been running.
    pub fn idle(&self) -> Duration {
        let state = self.0.lock();
        if state.running == 0 { state.last.elapsed() } else { Duration::ZERO }
    }

    pub fn unfinished(&self) -> BTreeMap<String, Unfinished> {
        self.0.lock().unfinished.clone()
    }

    /// Whether no write can be in flight.
    pub fn is_quiet(&self) -> bool {
        self.idle() >= GATHERING && self.0.lock().unfinished.is_empty()
    }
}
