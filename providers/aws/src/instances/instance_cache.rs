//! A cache of EC2 instances. A stale read never reverts what a newer one showed.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::Result;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::machine::{Machine, by_id};
use crate::api::Apis;

/// How long a load balancer sync reuses the knowledge that an instance runs, or that ELB rejects
/// it.
const CACHE_TTL: Duration = Duration::from_secs(30);
/// An instance that nobody has asked about for this long is forgotten.
const RETENTION: Duration = Duration::from_secs(3600);
/// The minimum and maximum poll interval for an instance that may be new.
const POLL: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(30));

/// What is known of one instance.
#[derive(Clone, Debug, Default)]
pub(crate) struct CachedInstance {
    pub machine: Option<Arc<Machine>>,
    /// Whether ELB has just refused to register it.
    pub refused: bool,
    /// When to poll again, while it may be too new for reads to show it or its tags.
    pub recheck: Option<Duration>,
}

impl CachedInstance {
    pub fn can_be_target(&self) -> bool {
        !self.refused && self.machine.as_ref().is_some_and(|machine| machine.state == "running")
    }
}

struct Entry {
    first_read: Instant,
    last_read: Instant,
    refused: Option<Instant>,
    machine: Option<Arc<Machine>>,
}

pub(crate) struct InstanceCache {
    read_lag: Duration,
    entries: Mutex<HashMap<String, Entry>>,
    /// Lets concurrent syncs share one read.
    turn: tokio::sync::Mutex<()>,
}

impl InstanceCache {
    pub fn new(read_lag: Duration) -> Self {
        Self { read_lag, entries: Mutex::default(), turn: tokio::sync::Mutex::default() }
    }

    fn is_new(&self, entry: &Entry) -> bool {
        entry.last_read < entry.first_read + self.read_lag
    }

    fn listed(&self, entry: &Entry) -> CachedInstance {
        CachedInstance {
            machine: entry.machine.clone(),
            refused: entry.refused.is_some_and(|at| at.elapsed() < CACHE_TTL),
            recheck: self.is_new(entry).then(|| entry.first_read.elapsed().clamp(POLL.0, POLL.1)),
        }
    }

    /// Records a read of the instance that started at `began`.
    pub fn note(&self, id: &str, read: Option<Machine>, began: Instant) -> CachedInstance {
        let mut entries = self.entries.lock();
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| entry.last_read.elapsed() < RETENTION);
        }
        let new = || Entry { first_read: began, last_read: began, refused: None, machine: None };
        let entry = entries.entry(id.into()).or_insert_with(new);
        entry.last_read = began;
        let known = entry.machine.take();
        entry.machine = match (read, known) {
            (_, Some(known)) if known.state == "terminated" => Some(known),
            (None, known) => known.filter(|_| self.is_new(entry)),
            (Some(read), Some(known)) if self.is_new(entry) && read.is_earlier_than(&known) => {
                Some(known)
            }
            (Some(read), _) => Some(Arc::new(read)),
        };
        self.listed(entry)
    }

    /// The instances. Any that is not known to be running and tagged is read again after `since`.
    pub async fn get(
        &self,
        apis: &Apis,
        ids: &[String],
        since: Instant,
    ) -> Result<BTreeMap<String, CachedInstance>> {
        let is_current = |entry: &Entry| {
            let settled =
                entry.machine.as_ref().is_some_and(|m| m.state == "running" && !m.tags.is_empty());
            let trusted = settled && entry.refused.is_none_or(|at| at < entry.last_read);
            entry.last_read > since || (trusted && entry.last_read.elapsed() < CACHE_TTL)
        };
        let _turn = self.turn.lock().await;
        let mut due = BTreeSet::from_iter(ids.iter().cloned());
        due.retain(|id| !self.entries.lock().get(id).is_some_and(is_current));
        let began = Instant::now();
        let mut found = by_id(apis, due.iter().cloned().collect()).await?;
        for id in due {
            self.note(&id, found.remove(&id), began);
        }
        let mut all = ids.iter().map(|id| (id.clone(), CachedInstance::default())).collect();
        self.refresh(&mut all);
        Ok(all)
    }

    /// Updates earlier results from the cache, without a call.
    pub fn refresh(&self, all: &mut BTreeMap<String, CachedInstance>) {
        let entries = self.entries.lock();
        for (id, listed) in all {
            if let Some(entry) = entries.get(id) {
                *listed = self.listed(entry);
            }
        }
    }

    pub fn note_refusal(&self, ids: &[String]) {
        let mut entries = self.entries.lock();
        for id in ids {
            entries.entry(id.clone()).and_modify(|entry| entry.refused = Some(Instant::now()));
        }
    }
}
