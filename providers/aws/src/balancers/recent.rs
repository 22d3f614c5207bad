//! What this process remembers of its own work. Losing it loses nothing but time.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::Duration;

use cloud_api::{Tags, Uid};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::api::READ_LAG;

/// How long AWS may take to catch up before the wait is reported as a failure.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Default)]
struct Entry {
    written: Option<Instant>,
    waiting_since: Option<Instant>,
    user_tags: Option<Tags>,
}

#[derive(Default)]
pub(super) struct Recent {
    /// When it was first asked to write. Until then another process may have been the leader.
    started: OnceLock<Instant>,
    entries: Mutex<HashMap<Uid, Entry>>,
}

/// Notes a write when it is dropped, whether the work ended or was abandoned.
pub(super) struct Writing<'a>(&'a Recent, &'a Uid);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.edit(self.1, |entry| entry.written = Some(Instant::now()));
    }
}

impl Recent {
    pub fn start_writing(&self) {
        self.started.get_or_init(Instant::now);
    }

    fn edit<T>(&self, uid: &Uid, edit: impl FnOnce(&mut Entry) -> T) -> T {
        edit(self.entries.lock().entry(uid.clone()).or_default())
    }

    pub fn writing<'a>(&'a self, uid: &'a Uid) -> Writing<'a> {
        Writing(self, uid)
    }

    /// From when reads show all that was written for the Service, by this process or by the one
    /// before it.
    pub fn readable_at(&self, uid: &Uid) -> Option<Instant> {
        let written = self.entries.lock().get(uid).and_then(|entry| entry.written);
        written.or(self.started.get().copied()).map(|written| written + READ_LAG)
    }

    /// Notes that AWS has not caught up, and says whether that is still normal.
    pub fn may_wait(&self, uid: &Uid) -> bool {
        self.edit(uid, |entry| {
            entry.waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE
        })
    }

    /// The user's tags as of the last full sync, which stand in for tags that may not be read.
    pub fn user_tags(&self, uid: &Uid) -> Option<Tags> {
        self.entries.lock().get(uid).and_then(|entry| entry.user_tags.clone())
    }

    pub fn settled(&self, uid: &Uid, user_tags: &Tags) {
        self.edit(uid, |entry| {
            (entry.waiting_since, entry.user_tags) = (None, Some(user_tags.clone()))
        });
    }

    /// Keeps the time of the deletion until reads show it: the Service may want a load balancer
    /// again at once.
    pub fn forget(&self, uid: &Uid) {
        self.edit(uid, |entry| (entry.waiting_since, entry.user_tags) = (None, None));
        self.entries.lock().retain(|_, entry| {
            let lagging = entry.written.is_some_and(|written| written.elapsed() < READ_LAG);
            lagging || entry.waiting_since.is_some() || entry.user_tags.is_some()
        });
    }
}
