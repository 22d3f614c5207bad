//! The earlier versions of resources, which listings may still show.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use crate::harsh::Lag;

#[derive(Default)]
pub(super) struct History {
    /// By lower-cased ID, when a resource changed and what it was before, the oldest first.
    changes: BTreeMap<String, Vec<(Instant, Option<Value>)>>,
    pub lag: Lag,
    /// No listing is newer than this.
    pub least_age: Duration,
    /// The time to record for changes, if it is not the current time.
    pub backdated_to: Option<Instant>,
}

impl History {
    pub(super) fn note(&mut self, id: &str, before: Option<Value>) {
        let kept_for = self.lag.longest().max(self.least_age);
        if !kept_for.is_zero() {
            let changes = self.changes.entry(id.to_lowercase()).or_default();
            changes.retain(|(at, _)| at.elapsed() < kept_for);
            changes.push((self.backdated_to.unwrap_or_else(Instant::now), before));
        }
    }

    pub(super) fn clear(&mut self) {
        self.changes.clear();
    }

    /// The resources that have earlier versions, the deleted ones among them.
    pub(super) fn ids(&self) -> impl Iterator<Item = &String> {
        self.changes.keys()
    }

    pub(super) fn draw_age(&mut self) -> Duration {
        self.lag.age().max(self.least_age)
    }

    /// The resource as it was `age` ago.
    pub(super) fn as_of<'a>(
        &'a self,
        id: &str,
        age: Duration,
        present: Option<&'a Value>,
    ) -> Option<&'a Value> {
        let since = self.changes.get(id).into_iter().flatten().find(|(at, _)| at.elapsed() < age);
        since.map_or(present, |(_, before)| before.as_ref())
    }
}
