//! A list of sub-resources, indexed by name and written back in its original order. Clones are
//! cheap.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Model, Name, Resource};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Children<P> {
    /// Each with its place in the list.
    by_name: BTreeMap<Name, (usize, Arc<Resource<P>>)>,
    added: usize,
}

impl<P> Children<P> {
    pub(crate) fn get(&self, name: &Name) -> Option<&Resource<P>> {
        self.by_name.get(name).map(|(_, child)| &**child)
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = &Resource<P>> + Clone {
        self.by_name.values().map(|(_, child)| &**child)
    }

    /// Those whose name is `prefix`, or starts with `prefix-`.
    pub(crate) fn owned_by<'a>(
        &'a self,
        prefix: &'a Name,
    ) -> impl Iterator<Item = &'a Resource<P>> + Clone {
        let rests = self.by_name.range(prefix..).map_while(|(name, (_, child))| {
            Some((name.key().strip_prefix(prefix.key())?, &**child))
        });
        rests.filter(|(rest, _)| rest.is_empty() || rest.starts_with('-')).map(|(_, child)| child)
    }

    /// Adds a child at the end, or replaces the one of its name.
    pub(crate) fn put(&mut self, child: Resource<P>) {
        let place = self.by_name.get(&child.name).map_or(self.added, |(place, _)| *place);
        self.added += 1;
        self.by_name.insert(child.name.clone(), (place, Arc::new(child)));
    }

    pub(crate) fn remove(&mut self, name: &Name) {
        self.by_name.remove(name);
    }
}

impl<P: Serialize> Serialize for Children<P> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut all: Vec<_> = self.by_name.values().collect();
        all.sort_by_key(|(place, _)| *place);
        serializer.collect_seq(all.into_iter().map(|(_, child)| child))
    }
}

impl<'de, P: Model> Deserialize<'de> for Children<P> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut children = Self::default();
        for child in Vec::deserialize(deserializer)? {
            children.put(child);
        }
        Ok(children)
    }
}
