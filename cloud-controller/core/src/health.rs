//! Whether the process is alive and ready: which controllers died, and which work is stuck.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Every call has a timeout, so work that takes this long is stuck.
const STUCK_WORK: Duration = Duration::from_secs(30 * 60);
/// Controllers that have waited this long for their caches have failed to start.
const STUCK_START: Duration = Duration::from_secs(5 * 60);

#[derive(Default)]
struct State {
    dead: Vec<&'static str>,
    starting_since: Option<Instant>,
    work: BTreeMap<u64, (&'static str, Instant)>,
    next_id: u64,
}

/// The health of the process. Clones share their state.
#[derive(Clone, Default)]
pub struct Health(Arc<Mutex<State>>);

/// Tracks work in progress until it is dropped.
pub struct Working {
    health: Health,
    id: u64,
    pub since: Instant,
}

impl Drop for Working {
    fn drop(&mut self) {
        self.health.0.lock().work.remove(&self.id);
    }
}

impl Health {
    pub fn died(&self, controller: &'static str) {
        self.0.lock().dead.push(controller);
    }

    /// Records whether the controllers are waiting for their caches to sync. A standby is not.
    pub fn set_starting(&self, starting: bool) {
        self.0.lock().starting_since = starting.then(Instant::now);
    }

    /// Notes that an item of `queue` is being worked on.
    pub fn working(&self, queue: &'static str) -> Working {
        let mut state = self.0.lock();
        let since = Instant::now();
        state.next_id += 1;
        let id = state.next_id;
        state.work.insert(id, (queue, since));
        Working { health: self.clone(), id, since }
    }

    /// The age of each piece of work of `queue`.
    pub fn ages(&self, queue: &str) -> Vec<Duration> {
        let state = self.0.lock();
        state.work.values().filter(|work| work.0 == queue).map(|work| work.1.elapsed()).collect()
    }

    /// Why the process should be restarted, if it should.
    pub fn liveness(&self) -> Result<(), String> {
        let state = self.0.lock();
        if let Some(controller) = state.dead.first() {
            return Err(format!("{controller} has died"));
        }
        if state.starting_since.is_some_and(|since| since.elapsed() > STUCK_START) {
            return Err("the controllers cannot start: Services or Nodes cannot be listed".into());
        }
        match state.work.first_key_value() {
            Some((_, (queue, since))) if since.elapsed() > STUCK_WORK => {
                Err(format!("work of the queue {queue} is stuck"))
            }
            _ => Ok(()),
        }
    }

    /// Why the process is not ready, if it is not. A standby is ready.
    pub fn readiness(&self) -> Result<(), String> {
        self.liveness()?;
        match self.0.lock().starting_since {
            Some(_) => Err("the caches are still filling".into()),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn stuck_work_is_unhealthy_until_it_ends() {
        let health = Health::default();
        let working = health.working("service");
        assert_eq!(health.liveness(), Ok(()));
        tokio::time::sleep(STUCK_WORK * 2).await;
        assert_eq!(health.liveness(), Err("work of the queue service is stuck".into()));
        drop(working);
        assert_eq!(health.liveness(), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn controllers_that_cannot_start_are_unready_and_then_unhealthy() {
        let health = Health::default();
        health.set_starting(true);
        assert!(health.liveness().is_ok() && health.readiness().is_err());
        tokio::time::sleep(STUCK_START * 2).await;
        assert!(health.liveness().is_err());
    }
}
