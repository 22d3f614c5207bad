//! Which Node changes can affect a load balancer's members.

use std::collections::BTreeSet;

use super::NodeState;
use crate::Delta;

/// A summary of a batch of Node changes.
#[derive(Default)]
pub(super) struct NodeChanges {
    /// A Node was added or deleted, or changed in a way that affects every load balancer.
    structural: bool,
    /// The keys of the labels that changed.
    labels: BTreeSet<String>,
}

impl NodeChanges {
    pub fn of(deltas: &[Delta<NodeState>]) -> Self {
        let mut changes = Self::default();
        for delta in deltas {
            let [old, new] = [&delta.old, &delta.new].map(|side| {
                side.as_ref().filter(|state| state.is_initialised).map(|state| &state.node)
            });
            let (Some(old), Some(new)) = (old, new) else {
                changes.structural |= old.is_some() || new.is_some();
                continue;
            };
            changes.structural |= old.backend != new.backend
                || old.provider_id != new.provider_id
                || !old.internal_ips().eq(new.internal_ips());
            let before: BTreeSet<_> = old.labels.iter().collect();
            let after: BTreeSet<_> = new.labels.iter().collect();
            let differing = before.symmetric_difference(&after);
            changes.labels.extend(differing.map(|(key, _)| (*key).to_owned()));
        }
        changes
    }

    pub fn is_empty(&self) -> bool {
        !self.structural && self.labels.is_empty()
    }

    /// Whether members that depend on these labels may need a sync. `None` means any label.
    pub fn concern(&self, labels: Option<Vec<String>>) -> bool {
        self.structural
            || labels.is_none_or(|keys| keys.iter().any(|key| self.labels.contains(key)))
    }
}
