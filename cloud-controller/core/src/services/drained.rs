//! The Nodes that are marked to go: which of them stay, and their `Drained` conditions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::Result;
use futures::FutureExt;
use tokio::time::Instant;

use super::backends::some;
use super::drain::{LAST_SERVING, Progress};
use super::{ClusterApi, Condition, Controller};

/// A Node that has a mark, or still has the condition from one.
pub(super) struct Marked {
    /// The condition that it should have.
    wanted: Option<Condition>,
    pub is_kept: bool,
    pub is_writing: bool,
}

impl Marked {
    /// A read that goes back in time does not undo this. Only a Service that needs the Node does.
    pub fn is_drained(&self) -> bool {
        self.wanted.as_ref().is_some_and(Condition::is_true)
    }
}

impl<A: ClusterApi> Controller<'_, A> {
    /// Decides for each Service which marked Nodes stay, and shows the Nodes to the provider. It
    /// sees a mark only together with that decision.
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
                // The first sync of a Service settles its members anyway.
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
        self.judge_drains();
    }

    /// Works out each `Drained` condition, and queues those that have to be written.
    pub(super) fn judge_drains(&mut self) {
        self.next_quiet = None;
        for name in self.marked.keys().cloned().collect::<Vec<_>>() {
            let state = self.nodes.get(&name);
            let actual = state.and_then(|state| state.drained.as_deref()).cloned();
            let has_mark = state.is_some_and(|state| state.mark.is_some());
            let verdict = has_mark.then(|| self.verdict(&name));
            let Some(marked) = self.marked.get_mut(&name) else { continue };
            if !has_mark || marked.is_kept || !marked.is_drained() {
                marked.wanted = verdict;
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

    fn verdict(&mut self, name: &str) -> Condition {
        let (mut keepers, mut waiting, mut obstacle) = (Vec::new(), Vec::new(), None);
        let mut is_blind = false;
        for entry in self.entries.values().filter(|entry| entry.has_load_balancer()) {
            let service = &entry.view.service;
            match entry.drain.progress(name) {
                Progress::Kept => {
                    keepers.push(service.to_string());
                    is_blind |= entry.backends(&self.nodes, self.balancers).is_blind();
                }
                Progress::Pinned(why) => {
                    obstacle = Some(format!("It stays behind Service {service}: {why}"));
                }
                Progress::Out(at) if at <= Instant::now() => {}
                Progress::Out(at) => {
                    self.next_quiet = Some(self.next_quiet.map_or(at, |other| at.min(other)));
                    waiting.push(service.to_string());
                }
                // No client knows of a load balancer that has no address.
                Progress::Leaving if entry.service().ingress.is_empty() => {}
                Progress::Leaving => match entry.obstacle() {
                    Some(why) => {
                        obstacle = Some(format!("It stays behind Service {service}: {why}"))
                    }
                    None => waiting.push(service.to_string()),
                },
            }
        }
        keepers.sort();
        waiting.sort();
        // The next process reads from this message which Services keep the Node.
        let keepers = keepers.join(", ");
        let (reason, message) = if is_blind {
            let cure = "Let the controller list and watch endpointslices, or drain the Node anyway";
            (LAST_SERVING, format!("It may have the last Pod of Service {keepers}. {cure}"))
        } else if !keepers.is_empty() {
            let cure = "Add a replica on another Node, and wait until that Node is healthy";
            (LAST_SERVING, format!("It is the last Node that serves Service {keepers}. {cure}"))
        } else if let Some(why) = obstacle {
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
        let (api, state, wanted) = (self.api, state.clone(), marked.wanted.clone());
        let send = async move {
            let result = api.write_drained(&state, wanted.as_ref()).await;
            (name, result.map(|()| wanted))
        };
        self.node_writes.push(send.boxed());
    }

    /// Assumes that a write has landed, without waiting for the watch to say so.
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
        self.judge_drains();
    }
}
