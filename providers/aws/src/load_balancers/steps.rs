//! A plan: typed writes in fixed stages.

use std::time::Duration;

use cloud_api::{Action, Change, Error, Warning};

use super::groups::RuleEdit;
use super::{classic, network, own_group};

/// The [`Write::existence`] label of the backend group, which belongs to no single Service.
pub(super) const SHARED_GROUP: &str = "the backend group";

/// When a write is sent. The order is make-before-break, and the writes of one stage do not depend
/// on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    /// Create the load balancer's own security group.
    CreateGroup,
    /// Allow the new sources in that group.
    AllowSources,
    /// Revoke other sources on the desired ports, before a new listener would let them in.
    RestrictSources,
    /// Create the load balancer and target groups, with both old and new groups and subnets.
    Create,
    /// Apply their settings.
    Configure,
    /// Set backend port policies, and revoke other Services' rules on our node ports.
    Prepare,
    /// Allow and then restrict on the Nodes, if they allow unwanted sources to our node ports.
    AllowOnNodes,
    RestrictOnNodes,
    /// Allow the new traffic on the Nodes, and register the new members.
    Register,
    /// Create the listeners again, since reads of them may be stale.
    Reassert,
    /// Delete the listeners that conflict with new ones.
    RemoveConflicting,
    Listen,
    /// Set the policies of new listeners and their backend ports.
    SetPolicies,
    /// Remove old listeners and members, or the whole load balancer.
    Deregister,
    /// Revoke the old traffic on the Nodes.
    RevokeOnNodes,
    /// Remove the load balancer's old ports and security groups.
    Detach,
    /// Delete the resources that are now unused.
    DeleteUnused,
    /// Tags come last, so that a rejected tag blocks no traffic.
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
    /// A key for what is written, unique within a stage.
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

/// All the remaining writes. Only the first stage is ever sent, and the rest is planned again, so a
/// later write may name a resource that does not exist yet.
#[derive(Default)]
pub(super) struct Plan {
    pub writes: Vec<Planned>,
    pub warnings: Vec<Warning>,
    /// Why the Service cannot be served as it asks. Its members are still synced.
    pub refusal: Option<Error>,
    /// Why more clients reach the load balancer than the Service asks for.
    pub overexposure: Option<String>,
    /// Whether a listener keeps its target group until the new one is healthy.
    pub holds_listener: bool,
    /// Whether a member stays until another is healthy.
    pub holds_member: bool,
    /// When to check again on an instance that cannot be registered yet.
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

    /// Adds a rule edit, unless it is empty. `group` is the group's display name.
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

/// Joins the items with commas, for messages.
pub(super) fn listed(items: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(", ")
}
