//! When listings show what was last written for a Service. An earlier sync could overlook a public
//! IP that was just made, or use one that was just deleted.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use cloud_api::Uid;
use parking_lot::Mutex;
use tokio::time::Instant;

const LAG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct ListLag {
    /// When it was first asked. Until then another process may have been the leader.
    started: OnceLock<Instant>,
    written: Mutex<HashMap<Uid, Instant>>,
}

impl ListLag {
    pub(super) fn note_write(&self, uid: &Uid) {
        let mut written = self.written.lock();
        written.retain(|_, at| at.elapsed() < LAG);
        written.insert(uid.clone(), Instant::now());
    }

    /// `None` if the lag is over.
    pub(super) fn ends(&self, uid: &Uid) -> Option<Instant> {
        let started = *self.started.get_or_init(Instant::now);
        let written = self.written.lock().get(uid).copied().unwrap_or(started);
        Some(written + LAG).filter(|end| *end > Instant::now())
    }
}
