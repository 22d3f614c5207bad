//! A classic load balancer, the writes that change it, and their effects.

use std::collections::BTreeMap;

use cloud_api::Tags;

use crate::load_balancers::attributes::Attributes;
use crate::load_balancers::members::Ids;
use crate::load_balancers::observed::ObservedState;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::Listener;

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Classic {
    pub hostname: String,
    pub internal: bool,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
    pub listeners: Vec<Listener>,
    /// The names of all its policies but those for sticky sessions.
    pub policies: Vec<String>,
    /// The names of the policies in force, by port and by node port.
    pub listener_policies: BTreeMap<i32, Vec<String>>,
    pub backend_policies: BTreeMap<i32, Vec<String>>,
    pub probe: Probe,
    pub members: Ids,
}

/// A policy with one attribute.
#[derive(Clone, Debug)]
pub(in crate::load_balancers) struct Policy {
    pub name: String,
    pub kind: &'static str,
    pub attribute: (&'static str, String),
}

/// `trusted` are the load balancer's security groups that the Nodes allowed before the write.
#[derive(Clone, Debug)]
pub(in crate::load_balancers) enum Write {
    Create {
        lb: Box<Classic>,
        tags: Tags,
    },
    Delete {
        trusted: Ids,
    },
    Tag(Tags),
    SetGroups {
        groups: Vec<String>,
        trusted: Ids,
    },
    AttachSubnets(Vec<String>),
    DetachSubnets(Vec<String>),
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

impl Write {
    pub fn resource(&self) -> String {
        match self {
            Self::Create { .. } | Self::Delete { .. } => "the classic load balancer".into(),
            Self::Tag(_) => "the tags".into(),
            Self::SetGroups { .. } => "the security groups".into(),
            Self::AttachSubnets(_) | Self::DetachSubnets(_) => "the subnets".into(),
            Self::SetAttributes(_) => "the attributes".into(),
            Self::SetProbe(_) => "the health check".into(),
            Self::Listen(_) => "the listeners".into(),
            Self::Unlisten(_) => "the old listeners".into(),
            Self::CreatePolicy(policy) => policy.name.clone(),
            Self::SetListenerPolicies(port, _) => format!("the policies of port {port}"),
            Self::SetBackendPolicies(port, _) => format!("the policies of node port {port}"),
            Self::Register(_) | Self::Deregister(_) => "the instances".into(),
        }
    }

    pub(in crate::load_balancers) fn fold(&self, observed: &mut ObservedState) {
        match self {
            Self::Create { lb, tags } => {
                if observed.classic.as_ref().is_none_or(|old| old.hostname != lb.hostname) {
                    observed.classic = Some((**lb).clone());
                }
                Self::Listen(lb.listeners.clone()).fold(observed);
                observed.tags.get_or_insert_default().extend(tags.clone());
            }
            Self::Delete { trusted } => {
                observed.former.groups.extend(trusted.clone());
                observed.classic = None;
                observed.attributes = None;
                observed.tags = None;
            }
            Self::SetGroups { trusted, .. } => observed.former.groups.extend(trusted.clone()),
            Self::Tag(new) => observed.tags.iter_mut().for_each(|tags| tags.extend(new.clone())),
            Self::SetAttributes(all) => observed.attributes = Some(all.clone()),
            _ => {}
        }
        let Some(lb) = &mut observed.classic else { return };
        match self {
            Self::SetGroups { groups, .. } => lb.groups.clone_from(groups),
            Self::AttachSubnets(ids) => {
                lb.subnets.retain(|id| !ids.contains(id));
                lb.subnets.extend(ids.clone());
            }
            Self::DetachSubnets(ids) => lb.subnets.retain(|id| !ids.contains(id)),
            Self::SetProbe(probe) => lb.probe = probe.clone(),
            Self::Listen(new) => {
                lb.listeners.retain(|old| new.iter().all(|new| new.port != old.port));
                lb.listeners.extend(new.clone());
            }
            Self::Unlisten(ports) => {
                lb.listeners.retain(|listener| !ports.contains(&listener.port));
                lb.listener_policies.retain(|port, _| !ports.contains(port));
            }
            Self::CreatePolicy(policy) => lb.policies.push(policy.name.clone()),
            Self::SetListenerPolicies(port, names) => {
                drop(lb.listener_policies.insert(*port, names.clone()))
            }
            Self::SetBackendPolicies(port, names) => {
                drop(lb.backend_policies.insert(*port, names.clone()))
            }
            Self::Register(ids) => lb.members.extend(ids.clone()),
            Self::Deregister(ids) => lb.members.retain(|id| !ids.contains(id)),
            Self::Create { .. } | Self::Delete { .. } | Self::Tag(_) | Self::SetAttributes(_) => {}
        }
    }
}
