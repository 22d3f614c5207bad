//! A plan: typed writes in fixed stages.

use std::time::Duration;

use cloud_api::{Action, Change, Error, Warning};

use super::groups::RuleEdit;
use super::{classic, network, own_group};

/// The label of [`Write::existence`] that says nothing about any one Service.
pub(super) const SHARED_GROUP: &str = "the backend group";

/// When a write is sent. Whatever is made comes before whatever is broken, and the writes of one
/// stage do not depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// The load balancer's own security group exists.
    Group,
    /// It admits the new sources.
    Admit,
    /// It stops admitting others to the wanted ports, before a new listener lets them in.
    Restrict,
    /// The load balancer and its target groups exist, with their old and new groups and subnets.
    Make,
    /// They have their settings.
    Configure,
    /// Backend ports have their policies, and other Services' rules are off our node ports.
    Prepare,
    /// The same two steps on the Nodes, if they admit sources to our node ports that must go.
    AdmitOnNodes,
    RestrictOnNodes,
    /// The Nodes admit the new traffic, and are members.
    Join,
    /// Listeners that a stale read may hide are made again.
    Reassert,
    /// Listeners that stand in the way of new ones go.
    Vacate,
    Listen,
    /// New listeners and their backend ports get their policies.
    Bind,
    /// Old listeners and members go, or the whole load balancer.
    Leave,
    /// The Nodes stop admitting the old traffic.
    Close,
    /// The load balancer lets go of old ports and groups.
    Detach,
    /// What nothing uses any more goes.
    Remove,
    /// Tags come last, so that a refused one holds up no traffic.
    Tag,
}

#[derive(Clone, Debug)]
pub(super) enum Write {
    Group(own_group::Write),
    /// The same for the backend group, which all external Services share.
    SharedGroup(own_group::Write),
    Rules(RuleEdit),
    Classic(classic::Write),
    Network(network::Write),
}

impl Write {
    /// Names what is written. The writes of one stage differ in it.
    pub fn resource(&self) -> String {
        match self {
            Self::Group(write) | Self::SharedGroup(write) => write.resource().into(),
            Self::Rules(edit) if edit.action == Action::Create => {
                format!("rules of {}", edit.group)
            }
            Self::Rules(edit) if edit.action == Action::Update => {
                format!("descriptions in {}", edit.group)
            }
            Self::Rules(edit) => format!("old rules of {}", edit.group),
            Self::Classic(write) => write.resource(),
            Self::Network(write) => write.resource(),
        }
    }

    /// Whether it makes (`true`) or deletes the resource with this label.
    pub fn existence(&self) -> Option<(&str, bool)> {
        use {classic::Write as Classic, network::Write as Network, own_group::Write as Group};
        Some(match self {
            Self::Group(Group::Create { group, .. }) => (&group.name, true),
            Self::Group(Group::Delete { name, .. }) => (name, false),
            Self::SharedGroup(Group::Create { .. }) => (SHARED_GROUP, true),
            Self::SharedGroup(Group::Delete { .. }) => (SHARED_GROUP, false),
            Self::Classic(Classic::Create { .. }) => ("CLB", true),
            Self::Classic(Classic::Delete { .. }) => ("CLB", false),
            Self::Network(Network::Create { .. }) => ("NLB", true),
            Self::Network(Network::Delete(_)) => ("NLB", false),
            Self::Network(Network::CreateTargetGroup { group, .. }) => (&group.name, true),
            Self::Network(Network::DeleteTargetGroup(name)) => (name, false),
            _ => return None,
        })
    }
}

#[derive(Clone, Debug)]
pub(super) struct Planned {
    pub stage: Stage,
    pub write: Write,
    pub changes: Vec<Change>,
}

/// All the writes that are left. Only the first stage is ever sent, and the rest is planned again,
/// so a later write may name a resource that does not exist yet.
#[derive(Default)]
pub(super) struct Plan {
    pub writes: Vec<Planned>,
    pub warnings: Vec<Warning>,
    /// Why the Service cannot be served as it asks. Its members still follow the Nodes.
    pub refusal: Option<Error>,
    /// Why more clients reach the load balancer than the Service asks for.
    pub overexposure: Option<String>,
    /// Whether a listener keeps its target group until the next one is in service.
    pub holds_listener: bool,
    /// Whether a member stays until another is in service.
    pub holds_member: bool,
    /// When to look again at an instance that cannot join yet.
    pub members_due: Option<Duration>,
}

impl Plan {
    pub fn add(&mut self, stage: Stage, write: Write, changes: impl IntoIterator<Item = Change>) {
        self.writes.push(Planned { stage, write, changes: changes.into_iter().collect() });
    }

    pub fn warn(&mut self, reason: &'static str, message: impl Into<String>) {
        self.warnings.push(Warning::new(reason, message));
    }

    /// Warns that the load balancer will not be as the Service asks.
    pub fn unmet(&mut self, reason: &'static str, message: impl Into<String>) {
        self.warnings.push(Warning::unmet(reason, message));
    }

    /// Warns that more clients reach it than the Service asks for. It then gets no new listener.
    pub fn overexposed(&mut self, reason: &'static str, message: String) {
        self.unmet(reason, &message);
        self.overexposure.get_or_insert(message);
    }

    /// Adds a write of rules, if it has any. `group` is the group's name for people.
    pub fn edit_rules(&mut self, stage: Stage, edit: RuleEdit, group: &str) {
        if !edit.rules.is_empty() {
            let changes = edit.changes(group);
            self.add(stage, Write::Rules(edit), changes);
        }
    }

    pub fn recheck_members(&mut self, delay: Option<Duration>) {
        self.members_due = self.members_due.into_iter().chain(delay).min();
    }
}

/// A list for people.
pub(super) fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(", ")
}
