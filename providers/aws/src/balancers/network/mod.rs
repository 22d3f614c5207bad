//! Network load balancers.

mod apply;
mod observe;
mod plan;
mod target_groups;

use cloud_api::Tags;

pub(super) use self::apply::apply;
pub(super) use self::observe::{
    attributes, list, list_target_groups, listeners, members, tags, target_attributes,
};
pub(super) use self::plan::{delete, ensure, follow_nodes};
pub(super) use self::target_groups::{of_service, shape};
use super::attributes::Attributes;
use super::members::Ids;
use super::names::Shape;
use super::probe::Probe;

/// A network load balancer as it is.
#[derive(Clone, Debug, Default)]
pub(super) struct Network {
    pub arn: String,
    pub hostname: String,
    /// Why AWS could not set it up.
    pub failure: Option<String>,
    pub listeners: Vec<(String, Front)>,
    internal: bool,
    subnets: Vec<String>,
    pub groups: Vec<String>,
}

/// The settings of a listener.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Front {
    port: i32,
    protocol: String,
    certificate: Option<String>,
    tls_policy: Option<String>,
    /// The name of its target group.
    target: String,
}

#[derive(Clone, Debug, Default)]
pub(super) struct TargetGroup {
    pub arn: String,
    pub name: String,
    /// The name of the load balancer that uses it.
    pub balancer: Option<String>,
    pub shape: Shape,
    pub probe: Probe,
    /// Without those that are draining.
    pub members: Ids,
    /// `None` if they were not read.
    pub attributes: Option<Attributes>,
}

/// A subnet, with the Elastic IP and the private address that the load balancer gets in it.
pub(super) type Mapping = (String, Option<String>, Option<String>);

/// Target groups go by name here, and listeners by ARN.
pub(super) enum Step {
    Create {
        internal: bool,
        subnets: Vec<Mapping>,
        groups: Vec<String>,
        tags: Tags,
    },
    Delete,
    Tag(String, Tags),
    SetGroups(Vec<String>),
    SetAttributes(Attributes),
    CreateTargetGroup {
        name: String,
        shape: Shape,
        probe: Probe,
        tags: Tags,
    },
    DeleteTargetGroup(String),
    SetProbe(String, Probe),
    SetTargetAttributes(String, Attributes),
    /// Reads a new target group's attributes, and sets those that differ from these.
    CopyTargetAttributes(String, Attributes),
    /// `leaving` are deregistered first only if the quota of targets leaves no other way.
    Register {
        group: String,
        ids: Ids,
        leaving: Ids,
    },
    Deregister(String, Ids),
    Listen(Front, Tags),
    ModifyListener(String, Front),
    Unlisten(String),
}
