//! This process's recent writes, which override stale reads.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use cloud_kit::{Observed, Overlay, PendingWrite};
use tokio::time::Instant;

use super::external::Neighbours;
use super::groups::{Groups, Rule};
use super::observed::{ObservedState, Uses};
use super::steps::Write;

/// The result of reading one Service's resources.
#[derive(Clone, Debug)]
pub(super) struct Read {
    /// The Service's cloud name, which is its load balancer's unless it is external.
    pub name: String,
    /// When the earliest of its calls began.
    pub began: Instant,
    pub observed: ObservedState,
    /// What each load balancer of the region uses, by name.
    pub uses: Arc<BTreeMap<String, Uses>>,
    /// Whether the tags are needed, but IAM denies reading them.
    pub tags_denied: bool,
}

type Serial = (String, u64);

pub(super) struct RecentWrites {
    /// Each load balancer's writes in order, except rule edits. Writes of the shared backend group
    /// have an empty name.
    journal: Overlay<Serial, Write>,
    serial: AtomicU64,
    /// The description of each rule, by group. All Services write the Nodes' groups.
    pub rules: Overlay<(String, Rule), String>,
    pub uses: Overlay<String, Uses>,
    /// The load balancers with a rule that was not found when it was revoked. Someone may have
    /// edited it into another rule, which reads may not show yet.
    pub missed: Overlay<String, ()>,
    /// The security groups of each network load balancer, by ARN.
    pub attached: Overlay<String, Vec<String>>,
}

impl RecentWrites {
    pub fn new(read_lag: Duration) -> Self {
        Self {
            journal: Overlay::new(read_lag),
            serial: AtomicU64::new(0),
            rules: Overlay::new(read_lag),
            uses: Overlay::new(read_lag),
            missed: Overlay::new(read_lag),
            attached: Overlay::new(read_lag),
        }
    }

    pub fn begin(&self, name: &str, write: &Write) -> PendingWrite<'_, Serial, Write> {
        let serial = self.serial.fetch_add(1, Ordering::Relaxed);
        let name = if matches!(write, Write::SharedGroup(_)) { "" } else { name };
        self.journal.begin((name.into(), serial), Some(write.clone()))
    }

    /// Each state that the Service's resources may be in. In the first, no write of unknown outcome
    /// has taken effect, and in each of the others one has. `simulated` are a dry run's writes.
    pub fn outcomes(&self, read: &Read, simulated: &[Write]) -> Vec<ObservedState> {
        let writes_of = |name: &str| {
            let range = (name.to_owned(), 0)..=(name.to_owned(), u64::MAX);
            self.journal.view_all(range, BTreeMap::new(), read.began)
        };
        let mut journal = writes_of("");
        journal.append(&mut writes_of(&read.name));
        let mut outcomes = vec![read.observed.clone()];
        for entry in journal.values() {
            let Some(write) = entry.versions().next() else { continue };
            match (entry, write.existence()) {
                (Observed::Settled(_), _) => {
                    outcomes.iter_mut().for_each(|observed| observed.fold(write));
                }
                // The new resource's ID is unknown, so only a read can find it.
                (_, Some((label, true))) => {
                    for observed in &mut outcomes {
                        observed.maybe_made.insert(label.into());
                    }
                }
                _ => {
                    let mut observed = outcomes[0].clone();
                    observed.fold(write);
                    outcomes.push(observed);
                }
            }
        }
        let others = self.others(read);
        let neighbours = self.neighbours(read);
        for observed in &mut outcomes {
            observed.neighbours = neighbours.clone();
            self.put_rules_over(&mut observed.groups, read.began);
            observed.others = others.clone();
            simulated.iter().for_each(|write| observed.fold(write));
        }
        outcomes
    }

    /// The state in which only this process's own writes are assumed to be in place.
    pub fn distrusted(&self, read: &Read) -> Option<ObservedState> {
        let mut read = read.clone();
        read.observed.distrust();
        self.outcomes(&read, &[]).into_iter().next()
    }

    fn put_rules_over(&self, groups: &mut Arc<Groups>, began: Instant) {
        for (id, rule) in self.rules.keys(began) {
            let Some(group) = groups.get(&id) else { continue };
            let listed = group.rules.get(&rule).cloned();
            let key = (id.clone(), rule.clone());
            let is_unlisted = listed.is_none() && self.rules.ended_before(&key, began);
            let known = self.rules.view(&key, listed.clone(), began);
            if known == listed.into() && !group.unsure.contains(&rule) {
                continue;
            }
            let Some(group) = Arc::make_mut(groups).get_mut(&id).map(Arc::make_mut) else {
                continue;
            };
            group.rules.remove(&rule);
            group.unsure.remove(&rule);
            if let Some(description) = known.versions().next() {
                group.rules.insert(rule.clone(), description.clone());
                group.unlisted.extend(is_unlisted.then(|| rule.clone()));
                group.unsure.extend((!known.surely(|rule| rule.is_some())).then_some(rule));
            }
        }
    }

    fn neighbours(&self, read: &Read) -> Arc<Neighbours> {
        let mut neighbours = read.observed.neighbours.clone();
        if !neighbours.groups.is_empty() {
            let all = self.attached.view_all(.., neighbours.groups.clone(), read.began);
            let known = |(arn, groups): (_, Observed<_>)| Some((arn, groups.settled().cloned()?));
            let groups = &mut Arc::make_mut(&mut neighbours).groups;
            *groups = all.into_iter().filter_map(known).collect();
            groups
                .retain(|arn, _| read.observed.network.as_ref().is_none_or(|own| own.arn != *arn));
        }
        neighbours
    }

    fn others(&self, read: &Read) -> Uses {
        let written = self.uses.view_all(.., BTreeMap::new(), read.began);
        let listed = read.uses.iter().filter(|(name, _)| !written.contains_key(*name));
        let written = written.iter().filter_map(|(name, uses)| Some((name, uses.settled()?)));
        let mut sum = Uses::default();
        for (_, uses) in listed.chain(written).filter(|(name, _)| **name != read.name) {
            sum.groups.extend(uses.groups.iter().cloned());
            sum.probe_ports.extend(&uses.probe_ports);
            sum.traffic_ports.extend(&uses.traffic_ports);
        }
        sum
    }
}
