//! Classic load balancers.

mod apply;
mod listeners;
mod observe;
mod plan;

use std::collections::BTreeMap;

use cloud_api::Tags;

pub(super) use self::apply::apply;
pub(super) use self::observe::{attributes, list, tags};
pub(super) use self::plan::{delete, ensure, follow_nodes};
use super::attributes::Attributes;
use super::members::Ids;
use super::probe::Probe;
use super::spec::Listener;

/// A classic load balancer as it is.
#[derive(Clone, Debug, Default)]
pub(super) struct Classic {
    pub hostname: String,
    pub internal: bool,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
    listeners: Vec<Listener>,
    /// The names of all its policies but those for sticky sessions.
    policies: Vec<String>,
    /// The names of the policies in force, by port and by node port.
    listener_policies: BTreeMap<i32, Vec<String>>,
    backend_policies: BTreeMap<i32, Vec<String>>,
    probe: Probe,
    members: Ids,
}

pub(super) enum Step {
    Create {
        internal: bool,
        subnets: Vec<String>,
        groups: Vec<String>,
        listeners: Vec<Listener>,
        tags: Tags,
    },
    Delete,
    Tag(Tags),
    SetGroups(Vec<String>),
    /// In order: each subnet, and whether it is attached or detached.
    MoveSubnets(Vec<(String, bool)>),
    /// All attributes, since AWS resets those of a section that are left out.
    SetAttributes(Attributes),
    SetProbe(Probe),
    Listen(Vec<Listener>),
    Unlisten(Vec<i32>),
    CreatePolicy(Policy),
    SetListenerPolicies(i32, Vec<String>),
    SetBackendPolicies(i32, Vec<String>),
    Register(Ids),
    Deregister(Ids),
}

/// A policy with one attribute.
pub(super) struct Policy {
    name: String,
    kind: &'static str,
    attribute: (&'static str, String),
}
