//! Nodes that are marked for removal: which of them must stay, and their `Drained` conditions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::Result;
use futures::FutureExt;
use tokio::time::Instant;

use super::backends::some;
use super::drain::{LAST_SERVING, Progress};
use super::{ClusterApi, Condition, Controller};

/// A Node that is marked for removal, or still has the `Drained` condition of an earlier mark.
pub(super) struct Marked {
    /// The condition that it should have.
    wanted: Option<Condition>,
    pub is_kept: bool,
    pub is_writing: bool,
}

impl Marked {
    /// A stale read does not reset this. Only a Service that needs the Node again does.
    pub fn is_drained(&self) -> bool {
        self.wanted.as_ref().is_some_and(Condition::is_true)
    }
}

impl<A: ClusterApi> Controller<'_, A> {
    /// Decides for each Service which marked Nodes stay, then updates the provider's snapshot. The
    /// provider thus never sees a mark without that decision.
    pub(super) fn decide_drains(&mut self) {
        for (name, state) in &self.nodes {
            if state.mark.is_some() || state.drained.is_some() {
                let wanted = state.drained.as_deref().cloned();
                let is_kept = wanted.as_ref().is_some_and(|it| it.reason == LAST_SERVING);
                let marked = Marked { wanted, is_kept, is_writing: false };
                self.marked.entry(name.clone()).or_insert(marked);
            }
        }
        let mut last_serving = BTreeMap::new();
        for (uid, entry) in &mut self.entries {
            if self.marked.is_empty() && entry.drain.is_empty() {
                continue;
            }
            let mut drain = std::mem::take(&mut entry.drain);
            if entry.has_load_balancer() {
                let awaits_results = self.checks.is_some() && entry.health.is_unread();
                let has_changed =
                    drain.decide(&entry.backends(&self.nodes, self.balancers), awaits_results);
                // The first sync of a Service updates its members anyway.
                if has_changed && !entry.is_unsynced() {
                    self.members.add(uid.clone());
                }
                entry.drain = drain;
            }
            if !entry.drain.kept.is_empty() {
                last_serving.insert(uid.clone(), entry.drain.kept.clone());
            }
        }
        let kept: BTreeSet<_> = last_serving.values().flatten().collect();
        for (name, marked) in &mut self.marked {
            if std::mem::replace(&mut marked.is_kept, kept.contains(name)) != marked.is_kept {
                for (uid, entry) in &mut self.entries {
                    entry.drain.restart(name);
                    self.members.add(uid.clone());
                }
            }
        }
        self.snapshot.set_nodes(&self.nodes, last_serving);
        self.update_drained_conditions();
    }

    /// Computes each `Drained` condition, and queues those that have changed.
    pub(super) fn update_drained_conditions(&mut self) {
        self.next_drain_end = None;
        for name in self.marked.keys().cloned().collect::<Vec<_>>() {
            let state = self.nodes.get(&name);
            let actual = state.and_then(|state| state.drained.as_deref()).cloned();
            let has_mark = state.is_some_and(|state| state.mark.is_some());
            let condition = has_mark.then(|| self.drained_condition(&name));
            let Some(marked) = self.marked.get_mut(&name) else { continue };
            if !has_mark || marked.is_kept || !marked.is_drained() {
                marked.wanted = condition;
            }
            if marked.is_writing {
                continue;
            }
            if marked.wanted != actual {
                if !self.node_status.contains(&name) {
                    self.node_status.add(name);
                }
            } else if !has_mark {
                self.node_status.remove(&name);
                self.marked.remove(&name);
            }
        }
    }

    fn drained_condition(&mut self, name: &str) -> Condition {
        let mut keepers = Vec::new();
        let mut waiting = Vec::new();
        let mut blocker = None;
        let mut is_blind = false;
        for entry in self.entries.values().filter(|entry| entry.has_load_balancer()) {
            let service = &entry.view.service;
            match entry.drain.progress(name) {
                Progress::Kept => {
                    keepers.push(service.to_string());
                    is_blind |= entry.backends(&self.nodes, self.balancers).is_blind();
                }
                Progress::Pinned(why) => {
                    blocker = Some(format!("It stays behind Service {service}: {why}"));
                }
                Progress::Out(at) if at <= Instant::now() => {}
                Progress::Out(at) => {
                    self.next_drain_end =
                        Some(self.next_drain_end.map_or(at, |other| at.min(other)));
                    waiting.push(service.to_string());
                }
                // A load balancer without an address has no clients.
                Progress::Leaving if entry.service().ingress.is_empty() => {}
                Progress::Leaving => match entry.blocker() {
                    Some(why) => {
                        blocker = Some(format!("It stays behind Service {service}: {why}"))
                    }
                    None => waiting.push(service.to_string()),
                },
            }
        }
        keepers.sort();
        waiting.sort();
        // After a restart, `Drain::resume` parses the Service names out of this message.
        let keepers = keepers.join(", ");
        let (reason, message) = if is_blind {
            let fix = "Let the controller list and watch endpointslices, or drain the Node anyway";
            (LAST_SERVING, format!("It may have the last Pod of Service {keepers}. {fix}"))
        } else if !keepers.is_empty() {
            let fix = "Add a replica on another Node, and wait until that Node is healthy";
            (LAST_SERVING, format!("It is the last Node that serves Service {keepers}. {fix}"))
        } else if let Some(why) = blocker {
            ("Blocked", why)
        } else if !waiting.is_empty() {
            ("Draining", format!("Traffic may still come through Service {}", some(&waiting)))
        } else {
            return Condition::new(Some(true), "Drained", "No load balancer sends traffic to it");
        };
        Condition::new(Some(false), reason, message)
    }

    pub(super) fn write_drained(&mut self, name: String) {
        let (Some(marked), Some(state)) = (self.marked.get_mut(&name), self.nodes.get(&name))
        else {
            return self.node_status.remove(&name);
        };
        if marked.wanted.as_ref() == state.drained.as_deref() {
            return self.node_status.remove(&name);
        }
        marked.is_writing = true;
        let api = self.api;
        let state = state.clone();
        let wanted = marked.wanted.clone();
        let send = async move {
            let result = api.write_drained(&state, wanted.as_ref()).await;
            (name, result.map(|()| wanted))
        };
        self.node_writes.push(send.boxed());
    }

    /// Updates the cached Node after a write, without waiting for the watch event.
    pub(super) fn wrote_drained(&mut self, name: String, result: Result<Option<Condition>>) {
        let _span = tracing::error_span!("sync", node = %name).entered();
        self.marked.entry(name.clone()).and_modify(|marked| marked.is_writing = false);
        let result = result.map(|written| {
            if let Some(Condition { reason, message, .. }) = &written {
                tracing::info!("{reason}: {message}");
            }
            let written = written.map(Arc::new);
            self.nodes.entry(name.clone()).and_modify(|state| state.drained = written);
        });
        self.node_status.finish(name.clone(), format_args!("Node {name}"), &result);
        self.update_drained_conditions();
    }
}
