//! A plan: typed changes in fixed stages.

use std::collections::BTreeMap;

use cloud_api::{Change, Warning};

use super::{classic, network, node_rules, own_group};

/// When a step is taken. Whatever is made comes before whatever is broken, and the steps of one
/// stage do not depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// The load balancer's own security group exists.
    Group,
    /// It admits the new sources.
    Admit,
    /// The load balancer and its target groups exist, with their old and new groups and subnets.
    Make,
    /// They have their settings.
    Configure,
    /// The Nodes admit the new traffic, and are members.
    Join,
    /// Listeners that stand in the way of new ones go.
    Vacate,
    Listen,
    /// Listeners and backend ports get their policies.
    Bind,
    /// Old listeners and members go.
    Leave,
    /// The Nodes stop admitting the old traffic.
    Close,
    /// The load balancer lets go of old sources and groups, or goes itself.
    Detach,
    /// What nothing uses any more goes.
    Remove,
}

/// Where a step names a resource that an earlier one makes, it uses the resource's name.
pub(super) enum Step {
    Group(own_group::Step),
    Classic(classic::Step),
    Network(network::Step),
    NodeRules(node_rules::Request),
}

#[derive(Default)]
pub(super) struct Plan {
    pub stages: BTreeMap<Stage, Vec<(Step, Vec<Change>)>>,
    pub warnings: Vec<Warning>,
    /// Whether an instance is left out until it runs.
    pub awaits_instance: bool,
}

impl Plan {
    pub fn add(&mut self, stage: Stage, step: Step, changes: impl IntoIterator<Item = Change>) {
        self.stages.entry(stage).or_default().push((step, changes.into_iter().collect()));
    }

    pub fn warn(&mut self, reason: &'static str, message: impl Into<String>) {
        self.warnings.push(Warning::new(reason, message));
    }

    pub fn into_changes(self) -> Vec<Change> {
        self.stages.into_values().flatten().flat_map(|(_, changes)| changes).collect()
    }
}

/// A list for people.
pub(super) fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(", ")
}
