//! Applies additions and removals to a draft of the NSG.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::{Action, Change, Error, Impact, Part, Result};

use super::rule_spec::{PRIORITIES, RuleSpec, joined};
use super::{Addition, Removal, node_port_description};
use crate::load_balancers::plan::task::Task;
use crate::load_balancers::plan::view::View;
use crate::resource::Name;
use crate::resource::nsg::Nsg;

const KIND: &str = "security rule";

impl Addition<'_> {
    /// `None` if the draft already has the entries.
    pub(in crate::load_balancers::plan) fn apply(
        &self,
        view: &View,
        draft: &mut Nsg,
    ) -> Result<Option<Change>> {
        let rule_spec = &self.rule_spec;
        let old = draft.rules.get(&rule_spec.name);
        let present = old.map(|rule| rule.destinations()).unwrap_or_default();
        let added = &self.destinations - &present;
        let old_rule_spec = old.map(RuleSpec::of);
        if added.is_empty() && old_rule_spec.as_ref() == Some(rule_spec) {
            return Ok(None);
        }
        let mut rule = old.cloned().unwrap_or_default();
        if old.is_none() {
            rule.priority = free_priority(draft, rule_spec)?;
            rule.description =
                if self.for_nodes { node_port_description(view) } else { String::new() };
        }
        rule_spec.write(&mut rule);
        rule.set_destinations(&(&present | &added));
        draft.rules.put(rule);

        let texts = |it: &RuleSpec| {
            let access = if it.allow { "allow" } else { "deny" };
            [access.into(), it.protocol.key().into(), joined(&it.sources), joined(&it.ports)]
        };
        let action = if old_rule_spec.is_some() { Action::Update } else { Action::Create };
        let mut change = Change::new(action, KIND, rule_spec.name.clone()).part(Part::Firewall);
        let values =
            old_rule_spec.as_ref().map(texts).unwrap_or_default().into_iter().zip(texts(rule_spec));
        for (field, (old, new)) in
            ["access", "protocol", "sources", "ports"].into_iter().zip(values)
        {
            change = change.field(field, old, new);
        }
        let impact = if rule_spec.allow { Impact::None } else { Impact::InterruptsTraffic };
        Ok(Some(change.field("destinations", "", joined(&added)).impact(impact)))
    }
}

/// Allow rules take the lowest free priority, and deny rules the highest.
fn free_priority(nsg: &Nsg, rule_spec: &RuleSpec) -> Result<u32> {
    let taken: BTreeSet<_> = nsg.rules.iter().map(|rule| rule.priority).collect();
    let mut free = (*PRIORITIES.start()..*PRIORITIES.end()).filter(|it| !taken.contains(it));
    let priority = if rule_spec.allow { free.next() } else { free.next_back() };
    priority.ok_or_else(|| {
        Error::unready(
            "the security group has no free priority from 500 to 4095; delete the rules that are \
             not needed",
        )
    })
}

impl<'a> Removal<'a> {
    /// Returns one change for each rule and Service. An entry is attributed to its first Service.
    pub(in crate::load_balancers::plan) fn apply_all(
        removals: &[&Self],
        draft: &mut Nsg,
    ) -> Vec<(&'a Task<'a>, Change)> {
        let mut by_rule = BTreeMap::<&Name, Vec<&Self>>::new();
        for removal in removals {
            by_rule.entry(&removal.rule).or_default().push(removal);
        }
        let mut changes = Vec::new();
        for (name, removals) in by_rule {
            let Some(mut rule) = draft.rules.get(name).cloned() else { continue };
            let mut left = rule.destinations();
            let mut by_task = BTreeMap::<_, (_, BTreeSet<_>)>::new();
            for removal in removals.iter().filter(|it| left.remove(&it.destination)) {
                if let Some(task) = removal.tasks.first() {
                    let entry = by_task.entry(task.uid()).or_insert((*task, BTreeSet::new()));
                    entry.1.insert(removal.destination.clone());
                }
            }
            let action = if left.is_empty() { Action::Delete } else { Action::Update };
            let impact =
                if rule.access.is("Allow") { Impact::InterruptsTraffic } else { Impact::None };
            for (task, gone) in by_task.into_values() {
                let change =
                    Change::new(action, KIND, name.clone()).part(Part::Firewall).impact(impact);
                changes.push((task, change.field("destinations", joined(&gone), "")));
            }
            rule.set_destinations(&left);
            if left.is_empty() { draft.rules.remove(name) } else { draft.rules.put(rule) }
        }
        changes
    }
}
