//! A list of sub-resources, found by name in any case and written back in its order.

use std::collections::BTreeMap;

use cloud_api::{Action, Change};
use serde_json::{Value, json};

use super::names;
use crate::arm::{Json, name_of};

pub(super) struct Children {
    by_name: BTreeMap<String, (usize, Value)>,
    added: usize,
}

impl Children {
    pub(super) fn new(items: &[Value]) -> Self {
        let entry =
            |(place, item): (usize, &Value)| (item.name().to_lowercase(), (place, item.clone()));
        Self { by_name: items.iter().enumerate().map(entry).collect(), added: items.len() }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Value> {
        self.by_name.get(&name.to_lowercase()).map(|(_, item)| item)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Value> {
        self.by_name.values().map(|(_, item)| item)
    }

    /// Those of the Service with this prefix.
    pub(super) fn owned<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Value> {
        let from = self.by_name.range(prefix.to_owned()..);
        let near = from.take_while(move |(name, _)| name.starts_with(prefix));
        near.filter(move |(name, _)| names::owner(name) == prefix).map(|(_, (_, item))| item)
    }

    pub(super) fn put(&mut self, item: Value) {
        self.added += 1;
        let new = (self.added, Value::Null);
        let slot = self.by_name.entry(item.name().to_lowercase()).or_insert(new);
        slot.1 = item;
    }

    pub(super) fn remove(&mut self, name: &str) -> Option<Value> {
        self.by_name.remove(&name.to_lowercase()).map(|(_, item)| item)
    }

    /// Adds the child, or writes its `properties` over the present ones if `differences` finds
    /// any. Properties that are not `managed` stay.
    pub(super) fn settle(
        &mut self,
        kind: &str,
        wanted: &Value,
        managed: &[&str],
        differences: impl Fn(Change, &Value, &Value) -> Change,
    ) -> Option<Change> {
        let observed = self.get(wanted.name());
        let action = if observed.is_some() { Action::Update } else { Action::Create };
        let old = observed.map_or(&Value::Null, |item| item.at("properties"));
        let new = wanted.at("properties");
        let change = differences(Change::new(action, kind, wanted.name()), old, new);
        if observed.is_some() && change.fields.is_empty() {
            return None;
        }
        let mut item = observed.cloned().unwrap_or_else(|| json!({ "name": wanted.name() }));
        managed.iter().for_each(|property| item.unset(property));
        for (property, value) in new.as_object().into_iter().flatten() {
            item.set(&format!("properties/{property}"), value.clone());
        }
        self.put(item);
        Some(change)
    }

    pub(super) fn into_list(self) -> Vec<Value> {
        let mut items = Vec::from_iter(self.by_name.into_values());
        items.sort_by_key(|(place, _)| *place);
        items.into_iter().map(|(_, item)| item).collect()
    }
}

/// Notes a text or an ID that differs other than in case.
pub(super) fn differ_in_any_case(change: Change, field: &str, old: &Value, new: &Value) -> Change {
    let text = |side: &Value| side.at(field).filled("id").unwrap_or(side.text(field)).to_owned();
    let (old, new) = (text(old), text(new));
    match (name_of(&old), name_of(&new)) {
        _ if old.eq_ignore_ascii_case(&new) => change,
        (short_old, short_new) if short_old != short_new => {
            change.field(field, short_old, short_new)
        }
        _ => change.field(field, old, new),
    }
}
