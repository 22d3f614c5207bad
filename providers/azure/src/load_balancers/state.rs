//! The observed state of Azure, and how fresh each observation is.
//!
//! A GET by ID is current. A list may be minutes old, so it is only used to find resources: no
//! write is based on a list result alone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, Node, Result};
use cloud_kit::Observed;
use tokio::time::Instant;

use super::call::{Call, Doc, Location, Reply, Write, downcast};
use crate::arm::{blocker, is_stale};
use crate::resource::{Id, Model, Provisioning, Resource};

/// How long to wait for another client's operation. It then counts as stuck, and Azure decides
/// whether our write supersedes it.
const LONGEST_OPERATION: Duration = Duration::from_secs(120);
/// A list result never replaces a GET that is more recent than this, even with no read lag.
const MIN_READ_LAG: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Listing,
    Read,
    /// A write of ours is in flight.
    Sending,
    /// It has been written since it was read, so its ETag is stale.
    Written,
}

struct Entry {
    observed: Observed<Doc>,
    source: Source,
    /// When the last read began.
    read_at: Instant,
    /// When the last read began, or when a later write ended.
    known_at: Instant,
    /// Since when reads have shown another client's operation.
    busy_since: Option<Instant>,
    /// Why the last read failed. The earlier value is kept, so that the resource does not look
    /// deleted.
    error: Option<Error>,
}

/// The outcome of a call, and when the call began.
pub(super) type Timed<T> = (Instant, Result<T>);

#[derive(Default)]
pub(crate) struct State {
    entries: BTreeMap<Id, Entry>,
    pub(super) listings: BTreeMap<Id, Timed<()>>,
    pub(super) zones: Option<Timed<Vec<String>>>,
    /// By Node name, with the Node as it was then.
    pub(super) locations: BTreeMap<String, (Arc<Node>, Timed<Option<Location>>)>,
    /// The last background write of each resource, if it failed.
    failures: BTreeMap<Id, (Instant, Error)>,
    /// By load balancer: the referenced resource that blocked its last write, and when.
    pub(super) blockers: BTreeMap<Id, (Id, Instant)>,
    /// When a call last failed.
    pub(super) failed_at: Option<Instant>,
}

impl State {
    /// Every version of the resource that may exist, the newest first. `None` is absence.
    pub(super) fn versions<P: Model>(&self, id: &Id) -> Vec<Option<&Resource<P>>> {
        match self.entries.get(id).map(|entry| &entry.observed) {
            Some(Observed::Settled(doc))
                if self.is_busy(id) && doc.provisioning() == Provisioning::Deleting =>
            {
                vec![None, downcast(doc)]
            }
            Some(Observed::Settled(doc)) => vec![downcast(doc)],
            Some(Observed::Writing { old, new }) => {
                vec![new.as_ref().and_then(downcast), old.as_ref().and_then(downcast)]
            }
            _ => vec![None],
        }
    }

    /// The resource as it is if the write in flight succeeds.
    pub(super) fn newest<P: Model>(&self, id: &Id) -> Option<&Resource<P>> {
        self.versions(id).into_iter().next().flatten()
    }

    /// The newest version of the resource that exists, if any may.
    pub(super) fn any<P: Model>(&self, id: &Id) -> Option<&Resource<P>> {
        self.entries.get(id)?.observed.versions().find_map(downcast)
    }

    /// Each version of each resource of the type.
    pub(super) fn all<P: Model>(&self) -> impl Iterator<Item = (&Id, &Resource<P>)> {
        self.entries.iter().flat_map(|(id, entry)| {
            entry.observed.versions().filter_map(downcast).map(move |resource| (id, resource))
        })
    }

    /// Whether it was read by ID at or after `since`, and changed only by us after that.
    pub(super) fn is_read(&self, id: &Id, since: Instant) -> bool {
        self.entries.get(id).is_some_and(|entry| match entry.source {
            Source::Listing => false,
            Source::Sending => true,
            Source::Read | Source::Written => entry.read_at >= since,
        })
    }

    /// Whether it was read by ID at or after `since`, and we have not written it since.
    pub(super) fn is_confirmed(&self, id: &Id, since: Instant) -> bool {
        self.entries.get(id).is_some_and(|it| it.source == Source::Read && it.read_at >= since)
    }

    /// Whether we have written it since it was last read, or are doing so.
    pub(super) fn has_stale_etag(&self, id: &Id) -> bool {
        self.entries
            .get(id)
            .is_some_and(|it| matches!(it.source, Source::Sending | Source::Written))
    }

    /// Whether a write of ours is in flight, or has an unknown outcome.
    pub(super) fn is_writing(&self, id: &Id) -> bool {
        self.entries.get(id).is_some_and(|it| matches!(it.observed, Observed::Writing { .. }))
    }

    /// Whether another client's operation is running on it. Its state before that is unknown.
    pub(super) fn is_busy(&self, id: &Id) -> bool {
        self.busy_for(id).is_some_and(|time| time < LONGEST_OPERATION)
    }

    pub(super) fn busy_for(&self, id: &Id) -> Option<Duration> {
        let entry = self.entries.get(id)?;
        entry.busy_since.map(|since| entry.read_at - since)
    }

    /// When the last read by ID began.
    pub(super) fn read_at(&self, id: &Id) -> Option<Instant> {
        self.entries.get(id).filter(|it| it.source != Source::Listing).map(|it| it.read_at)
    }

    /// Whether what is known of it is at least as new as `time`.
    pub(super) fn is_known_at(&self, id: &Id, time: Instant) -> bool {
        self.entries.get(id).is_some_and(|entry| match (&entry.observed, entry.source) {
            (Observed::Unknown(_), _) | (_, Source::Listing) => false,
            (Observed::Writing { .. }, _) => true,
            _ => entry.known_at >= time,
        })
    }

    /// Whether its last read failed.
    pub(super) fn is_unknown(&self, id: &Id) -> bool {
        self.entries.get(id).is_some_and(|entry| entry.error.is_some())
    }

    /// Returns the error of a read that began at or after `since`, if it failed.
    pub(super) fn check_read(&self, id: &Id, since: Instant) -> Result<()> {
        let entry = self.entries.get(id).filter(|entry| entry.read_at >= since);
        entry.and_then(|entry| entry.error.clone()).map_or(Ok(()), Err)
    }

    /// Returns the error of a background write that ended at or after `since`, if it failed.
    pub(super) fn check_write(&self, id: &Id, since: Instant) -> Result<()> {
        let failure = self.failures.get(id).filter(|(at, _)| *at >= since);
        failure.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }

    pub(super) fn begin(&mut self, write: &Write) {
        let now = Instant::now();
        let entry = self
            .entries
            .entry(write.id.clone())
            .or_insert_with(|| Entry::new(Observed::Absent, Source::Sending, now));
        let old = entry.observed.settled().cloned();
        entry.observed = Observed::Writing { old, new: write.new.clone() };
        entry.source = Source::Sending;
        entry.busy_since = None;
    }

    pub(super) fn fold(
        &mut self,
        call: &Call,
        began: Instant,
        result: Result<Reply>,
        lag: Duration,
    ) {
        if result.is_err() {
            self.failed_at = Some(Instant::now());
        }
        match (call, result) {
            (Call::Write(write), result) => self.fold_write(write, result),
            (Call::Get(id, _), Ok(Reply::Resource(doc))) => self.fold_read(id, doc.into(), began),
            (Call::Get(id, _), Err(error)) => {
                let unknown = || Entry::new(Observed::Unknown(error.clone()), Source::Read, began);
                let entry = self.entries.entry(id.clone()).or_insert_with(unknown);
                entry.source = Source::Read;
                entry.read_at = began;
                entry.error = Some(error);
            }
            (Call::List(collection, _), result) => {
                let outcome = result.map(|reply| {
                    if let Reply::Listing(listed) = reply {
                        self.fold_listing(collection, listed, began, lag.max(MIN_READ_LAG));
                    }
                });
                self.listings.insert(collection.clone(), (began, outcome));
            }
            (Call::Zones, Ok(Reply::Zones(zones))) => self.zones = Some((began, Ok(zones))),
            (Call::Zones, Err(error)) => self.zones = Some((began, Err(error))),
            (Call::Locate(nodes), Ok(Reply::Located(answers))) => {
                for (node, answer) in nodes.iter().zip(answers) {
                    self.locations.insert(node.name.clone(), (node.clone(), (began, answer)));
                }
            }
            _ => {}
        }
    }

    fn fold_read(&mut self, id: &Id, observed: Observed<Doc>, began: Instant) {
        let running = observed.settled().is_some_and(|doc| doc.provisioning().is_running());
        let earlier = self.entries.get(id).and_then(|entry| entry.busy_since);
        let busy_since = running.then(|| earlier.unwrap_or(began));
        self.entries
            .insert(id.clone(), Entry { busy_since, ..Entry::new(observed, Source::Read, began) });
    }

    fn fold_listing(
        &mut self,
        collection: &Id,
        listed: BTreeMap<Id, Observed<Doc>>,
        began: Instant,
        lag: Duration,
    ) {
        self.entries.retain(|id, entry| {
            let superseded = match entry.source {
                Source::Listing => true,
                Source::Sending => false,
                Source::Read | Source::Written => entry.known_at + lag < began,
            };
            let is_item =
                id.is_in(collection) && id.len() == collection.len() + 1 + id.last().len();
            !(superseded && (is_item || listed.contains_key(id)))
        });
        for (id, observed) in listed {
            self.entries.entry(id).or_insert_with(|| Entry::new(observed, Source::Listing, began));
        }
    }

    fn invalidate_etags(&mut self, ids: &[Id]) {
        for id in ids {
            if let Some(entry) = self.entries.get_mut(id).filter(|it| it.source == Source::Read) {
                entry.source = Source::Written;
            }
        }
    }

    fn fold_write(&mut self, write: &Write, result: Result<Reply>) {
        let now = Instant::now();
        let Some(entry) = self.entries.get_mut(&write.id) else { return };
        entry.source = Source::Written;
        entry.known_at = now;
        match result {
            Ok(Reply::Simulated) => {
                *entry = Entry::new(write.new.clone().into(), Source::Read, now)
            }
            Ok(_) => {
                entry.observed = write.new.clone().into();
                self.blockers.remove(&write.id);
                self.invalidate_etags(&write.touches);
            }
            // The entry keeps both versions until it is read again.
            Err(error) if is_stale(&error) => {}
            Err(error) => {
                self.blockers.extend(blocker(&error).map(|id| (write.id.clone(), (id, now))));
                if write.background {
                    self.failures.insert(write.id.clone(), (now, error));
                }
            }
        }
    }
}

impl Entry {
    fn new(observed: Observed<Doc>, source: Source, at: Instant) -> Self {
        Self { observed, source, read_at: at, known_at: at, busy_since: None, error: None }
    }
}
