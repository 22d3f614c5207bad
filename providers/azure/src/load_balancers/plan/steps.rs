//! Collects the steps of one plan. A write without a current ETag is replaced by a read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Change, Result, Uid};
use cloud_kit::{Next, Pass, Step};
use tokio::time::Instant;

use super::task::Task;
use crate::load_balancers::Wanted;
use crate::load_balancers::call::{Call, Write, parse_body, parse_item};
use crate::load_balancers::state::State;
use crate::resource::{Id, Model};

/// New Services that come in a burst share one read of each resource for this long.
const BURST_SPACING: Duration = Duration::from_millis(250);
const SHORTEST_POLL: Duration = Duration::from_secs(1);
const LONGEST_POLL: Duration = Duration::from_secs(5);

/// What a write changes for each Service that waits for it.
pub(super) type Changes = BTreeMap<Uid, Vec<Change>>;

struct Read {
    call: Call,
    services: BTreeSet<Uid>,
    not_before: Instant,
    background: bool,
}

pub(super) struct Steps<'a> {
    pub pass: &'a Pass<'a, Wanted>,
    /// When the longest-running sync began.
    pub oldest: Instant,
    state: &'a State,
    writes: Vec<Step<Call>>,
    /// Each with the start of the sync that it is for.
    last_writes: Vec<(Instant, Step<Call>)>,
    reads: BTreeMap<Id, Read>,
    wake_at: Option<Instant>,
    has_located: bool,
}

impl<'a> Steps<'a> {
    pub(super) fn new(pass: &'a Pass<'a, Wanted>, state: &'a State) -> Self {
        let oldest = pass.tasks().map(|task| task.since).min().unwrap_or(pass.now);
        Self {
            pass,
            oldest,
            state,
            writes: Vec::new(),
            last_writes: Vec::new(),
            reads: BTreeMap::new(),
            wake_at: None,
            has_located: false,
        }
    }

    /// Requests a read. Duplicates are merged: the earliest time and the highest priority win.
    pub(super) fn ask(
        &mut self,
        key: &Id,
        call: Call,
        uid: &Uid,
        not_before: Instant,
        background: bool,
    ) {
        let new = Read { call, services: BTreeSet::new(), not_before, background };
        let read = self.reads.entry(key.clone()).or_insert(new);
        read.services.insert(uid.clone());
        read.not_before = read.not_before.min(not_before);
        read.background &= background;
    }

    pub(super) fn is_asked(&self, key: &Id) -> bool {
        self.reads.contains_key(key)
    }

    /// True once in each plan, since one lookup of the Nodes' VMs serves all Services.
    pub(super) fn is_first_to_locate(&mut self) -> bool {
        !std::mem::replace(&mut self.has_located, true)
    }

    pub(super) fn get<P: Model>(&mut self, id: &Id, task: &Task, background: bool) {
        self.ask(id, Call::Get(id.clone(), parse_body::<P>), task.uid(), self.pass.now, background);
    }

    /// Whether the resource has been read during this Service's sync. If not, requests the read.
    pub(super) fn read<P: Model>(&mut self, id: &Id, task: &Task) -> Result<bool> {
        let is_read = self.state.is_read(id, task.since);
        if !is_read {
            let time = self.spaced(task, self.state.read_at(id));
            self.ask(id, Call::Get(id.clone(), parse_body::<P>), task.uid(), time, false);
        }
        self.state.check_read(id, task.since).map(|()| is_read)
    }

    /// Like `read`, but also requires that we have not written the resource since.
    pub(super) fn confirm<P: Model>(&mut self, id: &Id, task: &Task) -> Result<bool> {
        let is_confirmed = self.state.is_confirmed(id, task.since);
        if !is_confirmed {
            self.get::<P>(id, task, false);
        }
        self.state.check_read(id, task.since).map(|()| is_confirmed)
    }

    /// Like `read`, for a list call.
    pub(super) fn list<P: Model>(&mut self, collection: &Id, task: &Task) -> Result<bool> {
        match self.state.listings.get(collection) {
            Some((at, outcome)) if *at >= task.since => outcome.clone().map(|()| true),
            older => {
                let time = self.spaced(task, older.map(|(at, _)| *at));
                let call = Call::List(collection.clone(), parse_item::<P>);
                self.ask(collection, call, task.uid(), time, false);
                Ok(false)
            }
        }
    }

    fn spaced(&self, task: &Task, last: Option<Instant>) -> Instant {
        last.filter(|_| task.is_new()).map_or(self.pass.now, |last| last + BURST_SPACING)
    }

    /// Polls the resource while the outcome of an operation on it is unknown.
    pub(super) fn watch<P: Model>(&mut self, id: &Id, task: &Task) {
        if self.state.is_writing(id) && !self.pass.is_busy(id.key()) {
            self.get::<P>(id, task, false);
        } else if self.state.is_busy(id) {
            let pause = self.state.busy_for(id).unwrap_or_default() / 8;
            let last = self.state.read_at(id).unwrap_or(self.pass.now);
            let time = last + pause.clamp(SHORTEST_POLL, LONGEST_POLL);
            self.ask(id, Call::Get(id.clone(), parse_body::<P>), task.uid(), time, false);
        }
    }

    /// Whether a write of the resource can be sent now. If not, requests the read that comes first.
    pub(super) fn is_writable<P: Model>(&mut self, id: &Id, tasks: &[&Task]) -> bool {
        for task in tasks {
            if self.state.has_stale_etag(id) {
                self.get::<P>(id, task, false);
            }
            self.watch::<P>(id, task);
        }
        !self.state.has_stale_etag(id) && !self.state.is_busy(id)
    }

    pub(super) fn write(&mut self, write: Write, task: &Task, change: Change) {
        self.write_at(self.pass.now, write, [(task.uid().clone(), vec![change])].into());
    }

    pub(super) fn write_at(&mut self, time: Instant, write: Write, changes: Changes) {
        let background = write.background;
        let step =
            Step::write(write.id.key().to_owned(), Call::Write(write), changes).not_before(time);
        self.writes.push(if background { step.background() } else { step });
    }

    /// Plans a low-priority write: it yields to the batched write of its resource, and to those of
    /// older syncs. Endpoints can change continuously, and must not starve other writes.
    pub(super) fn write_last(&mut self, task: &Task, write: Write, changes: Changes) {
        self.write_at(self.pass.now, write, changes);
        self.last_writes.extend(self.writes.pop().map(|step| (task.since, step)));
    }

    pub(super) fn wake_at(&mut self, time: Instant) {
        self.wake_at = Some(self.wake_at.map_or(time, |other| other.min(time)));
    }

    /// Writes go first, so that the reads of a burst cannot starve them.
    pub(super) fn finish(mut self, next: &mut Next<Call>) {
        next.wake_at = self.wake_at;
        next.steps = self.writes;
        self.last_writes.sort_by_key(|(since, _)| *since);
        next.steps.extend(self.last_writes.into_iter().map(|(_, step)| step));
        for (key, read) in self.reads {
            let step = Step::read(key.key(), read.call, read.services).not_before(read.not_before);
            next.steps.push(if read.background { step.background() } else { step });
        }
    }
}
