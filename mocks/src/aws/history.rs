//! The recent versions of each resource, from which stale reads are served.

use std::collections::{BTreeMap, BTreeSet};

use tokio::time::Instant;

use super::account::{Account, Group, Instance, LoadBalancer, TargetGroup};
use super::ebs::{Snapshot, Volume};
use super::query::Tags;
use crate::harsh::Lag;

/// A resource with its tags, or `None` while it does not exist.
type Version<T> = Option<(T, Tags)>;

/// The former versions of one kind of resource, each with the time at which it was replaced.
struct Past<T> {
    versions: BTreeMap<String, Vec<(Instant, Version<T>)>>,
    table: fn(&mut Account) -> &mut BTreeMap<String, T>,
    /// The key of a resource's tags.
    tag_key: fn(&str, &T) -> String,
}

/// Puts the account back as it was before a read, or records what a write has changed.
type Afterwards<'a> = Box<dyn FnOnce(&mut Account) + 'a>;

trait Kind: Send {
    fn watch(&mut self, account: &mut Account, now: Instant) -> Afterwards<'_>;
    fn rewind(&mut self, account: &mut Account, ages: &mut Ages, now: Instant) -> Afterwards<'_>;
}

impl<T: Clone + PartialEq + Send + 'static> Past<T> {
    fn of(table: fn(&mut Account) -> &mut BTreeMap<String, T>) -> Self {
        Self { versions: BTreeMap::new(), table, tag_key: |id, _| id.into() }
    }

    fn get(&self, account: &mut Account, id: &str) -> Version<T> {
        let resource = (self.table)(account).get(id)?.clone();
        let tags = account.tags_of(&(self.tag_key)(id, &resource));
        Some((resource, tags))
    }

    fn put(&self, account: &mut Account, id: &str, version: Version<T>) {
        (self.table)(account).remove(id);
        if let Some((resource, tags)) = version {
            account.tags.insert((self.tag_key)(id, &resource), tags);
            (self.table)(account).insert(id.into(), resource);
        }
    }

    fn ids(&self, account: &mut Account) -> BTreeSet<String> {
        (self.table)(account).keys().cloned().collect()
    }
}

impl<T: Clone + PartialEq + Send + 'static> Kind for Past<T> {
    fn watch(&mut self, account: &mut Account, now: Instant) -> Afterwards<'_> {
        let ids = self.ids(account).into_iter();
        let mut before: BTreeMap<_, _> =
            ids.map(|id| (id.clone(), self.get(account, &id))).collect();
        Box::new(move |account| {
            for id in self.ids(account) {
                before.entry(id).or_default();
            }
            for (id, old) in before {
                if old != self.get(account, &id) {
                    self.versions.entry(id).or_default().push((now, old));
                }
            }
        })
    }

    fn rewind(&mut self, account: &mut Account, ages: &mut Ages, now: Instant) -> Afterwards<'_> {
        let longest = ages.lag.longest();
        self.versions.retain(|_, versions| {
            versions.retain(|(replaced, _)| *replaced + longest > now);
            !versions.is_empty()
        });
        let mut present = Vec::new();
        let mut ids = self.ids(account);
        ids.extend(self.versions.keys().cloned());
        for id in ids {
            let age = if ages.fixed { longest } else { ages.lag.age() };
            let mut versions = self.versions.get(&id).into_iter().flatten();
            if let Some((_, old)) = versions.find(|(replaced, _)| *replaced + age > now) {
                present.push((id.clone(), self.get(account, &id)));
                self.put(account, &id, old.clone());
            }
            account.ages.insert(id, age);
        }
        Box::new(move |account| {
            account.ages.clear();
            for (id, version) in present {
                self.put(account, &id, version);
            }
        })
    }
}

/// How stale reads are.
#[derive(Default)]
pub(super) struct Ages {
    pub lag: Lag,
    /// Whether every read has the maximum lag.
    pub fixed: bool,
}

pub(super) struct History {
    pub ages: Ages,
    /// Each kind, with the words in the names of the actions that concern it.
    kinds: Vec<(&'static [&'static str], Box<dyn Kind>)>,
}

impl History {
    pub fn new(ages: Ages) -> Self {
        let network = Past::<LoadBalancer> {
            tag_key: |_, lb| lb.arn.clone(),
            ..Past::<LoadBalancer>::of(|account| &mut account.network)
        };
        let kinds: Vec<(&[_], Box<dyn Kind>)> = vec![
            (&["elb:"], Box::new(Past::<LoadBalancer>::of(|account| &mut account.classic))),
            (&["elbv2:"], Box::new(network)),
            (&["elbv2:"], Box::new(Past::<TargetGroup>::of(|account| &mut account.target_groups))),
            (
                &["SecurityGroup", "ec2:CreateTags", "ec2:DeleteTags"],
                Box::new(Past::<Group>::of(|account| &mut account.groups)),
            ),
            (
                &["ec2:DescribeInstance", "ec2:Modify", "ec2:CreateTags", "ec2:DeleteTags"],
                Box::new(Past::<Instance>::of(|account| &mut account.instances)),
            ),
            (&["Route"], Box::new(Past::of(|account| &mut account.routes))),
            (
                &["Volume", "ec2:DescribeInstances", "ec2:CreateTags", "ec2:DeleteTags"],
                Box::new(Past::<Volume>::of(|account| &mut account.ebs.volumes)),
            ),
            (&["Snapshot"], Box::new(Past::<Snapshot>::of(|account| &mut account.ebs.snapshots))),
        ];
        Self { ages, kinds }
    }

    /// Drops the recorded versions, and keeps the lag settings.
    pub fn clear(&mut self) {
        *self = Self::new(std::mem::take(&mut self.ages));
    }

    /// Lets `edit` change the account, and remembers what it replaced. `action` is such as
    /// `ec2:CreateRoute`, or `None` if anything may change.
    pub fn write<R>(
        &mut self,
        account: &mut Account,
        action: Option<&str>,
        now: Instant,
        edit: impl FnOnce(&mut Account) -> R,
    ) -> R {
        let lags = !self.ages.lag.longest().is_zero();
        let kinds = self.kinds.iter_mut().filter(|(words, _)| lags && concerns(action, words));
        let records: Vec<_> = kinds.map(|(_, kind)| kind.watch(account, now)).collect();
        let result = edit(account);
        records.into_iter().for_each(|record| record(account));
        result
    }

    /// Runs `read` on a view of the account in which each resource lags independently.
    pub fn read<R>(
        &mut self,
        account: &mut Account,
        action: &str,
        now: Instant,
        read: impl FnOnce(&mut Account) -> R,
    ) -> R {
        let Self { ages, kinds } = self;
        let lags = !ages.lag.longest().is_zero();
        let kinds = kinds.iter_mut().filter(|(words, _)| lags && concerns(Some(action), words));
        let undo: Vec<_> = kinds.map(|(_, kind)| kind.rewind(account, ages, now)).collect();
        let result = read(account);
        undo.into_iter().for_each(|undo| undo(account));
        result
    }
}

fn concerns(action: Option<&str>, words: &[&str]) -> bool {
    action.is_none_or(|action| words.iter().any(|word| action.contains(word)))
}
