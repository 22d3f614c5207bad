//! Read-your-writes on an eventually consistent API: this process's writes override stale reads.

use std::collections::BTreeMap;
use std::ops::RangeBounds;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Observed;

/// How long a write is remembered beyond the read lag, since an older read may still be in use.
const GRACE: Duration = Duration::from_secs(900);

#[derive(Clone, Debug)]
struct Entry<V> {
    /// The last write that is known to have succeeded. An inner `None` is a deletion.
    stored: Option<Option<V>>,
    /// A later write whose outcome is not known.
    unconfirmed: Option<Option<V>>,
    /// When the last write ended. `None` while it is in flight.
    ended: Option<Instant>,
}

#[derive(Debug)]
struct Entries<K, V> {
    by_key: BTreeMap<K, Entry<V>>,
    pruned: Instant,
}

/// Remembers each write for as long as reads may be stale. A read that shows the write does not end
/// that, since the next read may be stale again.
///
/// Make the key as fine-grained as the cloud's writes: a rule or a member, if those are written one
/// by one. Changes that others make to the same key stay hidden until the read lag has passed.
#[derive(Debug)]
pub struct Overlay<K, V> {
    read_lag: Duration,
    entries: Mutex<Entries<K, V>>,
}

impl<K: Ord + Clone, V: Clone> Overlay<K, V> {
    /// An overlay for reads that lag by up to `read_lag`.
    pub fn new(read_lag: Duration) -> Self {
        let entries = Entries { by_key: BTreeMap::new(), pruned: Instant::now() };
        Self { read_lag, entries: Mutex::new(entries) }
    }

    /// Records a successful write. `None` is a deletion.
    pub fn record(&self, key: K, stored: Option<V>) {
        let entry = Entry { stored: Some(stored), unconfirmed: None, ended: Some(Instant::now()) };
        self.insert(key, entry);
    }

    /// Records a write that is about to be sent. Until its result is known, the key reads as
    /// [`Observed::Writing`], so that the planner repeats the write or reverts it.
    pub fn begin(&self, key: K, new: Option<V>) -> PendingWrite<'_, K, V> {
        let before = self.entries.lock().by_key.get(&key).cloned();
        let recent = before.as_ref().filter(|entry| self.covers(entry, Instant::now()));
        let stored = recent.and_then(|entry| entry.stored.clone());
        self.insert(key.clone(), Entry { stored, unconfirmed: Some(new), ended: None });
        PendingWrite { overlay: self, key, before }
    }

    /// What is known of a resource, given a read of it that started at `began`.
    pub fn view(&self, key: &K, read: Option<V>, began: Instant) -> Observed<V> {
        match self.entries.lock().by_key.get(key).filter(|entry| self.covers(entry, began)) {
            Some(entry) => entry.over(read),
            None => read.into(),
        }
    }

    /// The same for a listing of the keys in `range`. Absent resources are left out.
    pub fn view_all(
        &self,
        range: impl RangeBounds<K>,
        mut listed: BTreeMap<K, V>,
        began: Instant,
    ) -> BTreeMap<K, Observed<V>> {
        let mut seen = BTreeMap::new();
        for (key, entry) in self.entries.lock().by_key.range(range) {
            if self.covers(entry, began) {
                seen.insert(key.clone(), entry.over(listed.remove(key)));
            }
        }
        seen.retain(|_, observed| !matches!(observed, Observed::Absent));
        seen.extend(listed.into_iter().map(|(key, value)| (key, Observed::Settled(value))));
        seen
    }

    /// The keys whose writes may be missing from a read that started at `began`.
    pub fn keys(&self, began: Instant) -> Vec<K> {
        let entries = self.entries.lock();
        let recent = entries.by_key.iter().filter(|(_, entry)| self.covers(entry, began));
        recent.map(|(key, _)| key.clone()).collect()
    }

    /// Whether a write of the key is in flight.
    pub fn is_under_way(&self, key: &K) -> bool {
        self.entries.lock().by_key.get(key).is_some_and(|entry| entry.ended.is_none())
    }

    /// Whether the last write of the key had ended before `moment`.
    pub fn ended_before(&self, key: &K, moment: Instant) -> bool {
        let ended = self.entries.lock().by_key.get(key).and_then(|entry| entry.ended);
        ended.is_some_and(|ended| ended < moment)
    }

    fn covers(&self, entry: &Entry<V>, began: Instant) -> bool {
        entry.ended.is_none_or(|ended| began <= ended + self.read_lag)
    }

    fn insert(&self, key: K, entry: Entry<V>) {
        let mut entries = self.entries.lock();
        if entries.pruned.elapsed() > GRACE {
            let kept = self.read_lag + GRACE;
            entries.by_key.retain(|_, old| old.ended.is_none_or(|ended| ended.elapsed() < kept));
            entries.pruned = Instant::now();
        }
        entries.by_key.insert(key, entry);
    }
}

impl<V: Clone> Entry<V> {
    fn over(&self, read: Option<V>) -> Observed<V> {
        let old = self.stored.clone().unwrap_or(read);
        match &self.unconfirmed {
            Some(new) => Observed::Writing { old, new: new.clone() },
            None => old.into(),
        }
    }
}

/// A write that has been sent. Drop it if the reply was lost or was a 5xx: the outcome then stays
/// unknown until reads can be trusted.
#[derive(Debug)]
#[must_use = "dropping it says that the outcome is not known"]
pub struct PendingWrite<'a, K: Ord + Clone, V: Clone> {
    overlay: &'a Overlay<K, V>,
    key: K,
    before: Option<Entry<V>>,
}

impl<K: Ord + Clone, V: Clone> PendingWrite<'_, K, V> {
    /// Records that the write succeeded, and what the cloud stored.
    pub fn stored(self, stored: Option<V>) {
        self.overlay.record(self.key.clone(), stored);
    }

    /// Records that the cloud rejected the write, and that no attempt had an effect.
    pub fn refused(mut self) {
        let by_key = &mut self.overlay.entries.lock().by_key;
        match self.before.take() {
            Some(before) => by_key.insert(self.key.clone(), before),
            None => by_key.remove(&self.key),
        };
    }
}

impl<K: Ord + Clone, V: Clone> Drop for PendingWrite<'_, K, V> {
    fn drop(&mut self) {
        if let Some(entry) = self.overlay.entries.lock().by_key.get_mut(&self.key) {
            entry.ended.get_or_insert_with(Instant::now);
        }
    }
}
