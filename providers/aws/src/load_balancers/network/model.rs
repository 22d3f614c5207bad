//! A network load balancer with its target groups, the writes that change them, and their effects.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::Tags;

use crate::load_balancers::attributes::{self, Attributes};
use crate::load_balancers::members::Ids;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::seen::Seen;
use crate::load_balancers::spec::{self, Kind};

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Network {
    pub arn: String,
    pub hostname: String,
    /// Why AWS could not set it up.
    pub failure: Option<String>,
    pub listeners: Vec<Listener>,
    pub internal: bool,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::load_balancers) struct Listener {
    pub arn: String,
    pub port: i32,
    pub protocol: String,
    pub certificate: Option<String>,
    pub tls_policy: Option<String>,
    /// The name of its target group.
    pub target: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::load_balancers) enum Health {
    /// It gets no traffic until its first probes have passed.
    Initial,
    Healthy,
    /// It fails its probes or is not probed, so waiting would not help.
    Other,
}

/// An instance's ID and a port.
pub(in crate::load_balancers) type Target = (String, i32);

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct TargetGroup {
    pub arn: String,
    pub name: String,
    /// The name of the load balancer that uses it.
    pub balancer: Option<String>,
    pub node_port: i32,
    pub protocol: String,
    pub probe: Probe,
    /// The instances on the node port, without those that are draining.
    pub members: BTreeMap<String, Health>,
    /// The instances that have been deregistered, and whose connections may still be open.
    pub draining: Ids,
    /// The targets that somebody has registered on other ports.
    pub strays: BTreeSet<Target>,
    /// `None` if they were not read.
    pub attributes: Option<Attributes>,
}

impl TargetGroup {
    /// All else can be changed in place.
    pub fn serves(&self, listener: &spec::Listener) -> bool {
        self.node_port == listener.node_port && self.protocol == listener.node_protocol
    }

    pub fn probed_port(&self) -> i32 {
        self.probe.port.unwrap_or(self.node_port)
    }
}

/// A subnet, with the Elastic IP and the private address that the load balancer gets in it.
pub(in crate::load_balancers) type Mapping = (String, Option<String>, Option<String>);

/// Target groups go by name.
#[derive(Clone, Debug)]
pub(in crate::load_balancers) enum Write {
    Create {
        lb: Box<Network>,
        mappings: Vec<Mapping>,
        tags: Tags,
    },
    Delete,
    /// Tags the companions with these ARNs, and then the load balancer.
    Tag(Vec<String>, Tags),
    SetGroups(Vec<String>),
    SetAttributes(Attributes),
    CreateTargetGroup {
        group: Box<TargetGroup>,
        tags: Tags,
    },
    DeleteTargetGroup(String),
    SetProbe {
        group: String,
        probe: Probe,
        old_port: i32,
    },
    SetTargetAttributes(String, Attributes),
    /// Reads a new target group's attributes, and sets those that differ from these.
    InheritAttributes(String, Attributes),
    /// The instances join on the group's port.
    Register(String, i32, Ids),
    Deregister(String, Vec<Target>),
    Listen(Listener, Tags),
    ModifyListener {
        new: Listener,
        old_target: String,
    },
    Unlisten(Listener),
}

impl Write {
    pub fn resource(&self) -> String {
        match self {
            Self::Create { .. } | Self::Delete => "the network load balancer".into(),
            Self::Tag(..) => "the tags".into(),
            Self::SetGroups(_) => "the security groups".into(),
            Self::SetAttributes(_) => "the attributes".into(),
            Self::CreateTargetGroup { group, .. } => group.name.clone(),
            Self::DeleteTargetGroup(group) => group.clone(),
            Self::SetProbe { group, .. } => format!("the health check of {group}"),
            Self::SetTargetAttributes(group, _) => format!("the attributes of {group}"),
            Self::InheritAttributes(group, _) => format!("the inherited attributes of {group}"),
            Self::Register(group, ..) => format!("the targets of {group}"),
            Self::Deregister(group, _) => format!("the old targets of {group}"),
            Self::Listen(listener, _)
            | Self::ModifyListener { new: listener, .. }
            | Self::Unlisten(listener) => format!("the listener on port {}", listener.port),
        }
    }

    pub(in crate::load_balancers) fn fold(&self, name: &str, seen: &mut Seen) {
        let edit = |seen: &mut Seen, group: &str, edit: &dyn Fn(&mut TargetGroup)| {
            seen.target_groups.iter_mut().filter(|g| g.name == group).for_each(edit);
        };
        // Replaces the listener on a port, and moves the target groups' attachment with it.
        let listen = |seen: &mut Seen, port: i32, old_target: &str, new: Option<&Listener>| {
            let Some(lb) = &mut seen.network else { return };
            lb.listeners.retain(|listener| listener.port != port);
            lb.listeners.extend(new.cloned());
            if lb.listeners.iter().all(|listener| listener.target != old_target) {
                edit(seen, old_target, &|group| group.balancer = None);
            }
            if let Some(new) = new {
                edit(seen, &new.target, &|group| group.balancer = Some(name.into()));
            }
        };
        match self {
            Self::Create { lb, tags, .. } => {
                if seen.network.as_ref().is_none_or(|old| old.arn != lb.arn) {
                    seen.network = Some((**lb).clone());
                }
                seen.tags.get_or_insert_default().extend(tags.clone());
            }
            Self::Delete => {
                seen.network = None;
                seen.attributes = None;
                seen.tags = None;
                seen.target_groups.iter_mut().for_each(|group| group.balancer = None);
            }
            Self::Tag(_, new) => seen.tags.iter_mut().for_each(|tags| tags.extend(new.clone())),
            Self::SetGroups(ids) => {
                seen.network.iter_mut().for_each(|lb| lb.groups.clone_from(ids))
            }
            Self::SetAttributes(new) => {
                let all = seen.attributes.get_or_insert_with(|| attributes::initial(Kind::Network));
                all.extend(new.clone());
            }
            Self::CreateTargetGroup { group, .. } => {
                seen.target_groups.retain(|old| old.name != group.name || old.arn == group.arn);
                if seen.target_groups.iter().all(|old| old.name != group.name) {
                    let read = seen.read_targets.get(&group.arn);
                    seen.target_groups.push(read.unwrap_or(group).clone());
                }
            }
            Self::DeleteTargetGroup(group) => seen.target_groups.retain(|old| old.name != *group),
            Self::SetProbe { group, probe, old_port } => {
                seen.former.probe_ports.insert(*old_port);
                edit(seen, group, &|group| group.probe = probe.clone());
            }
            Self::SetTargetAttributes(group, new) | Self::InheritAttributes(group, new) => {
                edit(seen, group, &|g| g.attributes.get_or_insert_default().extend(new.clone()));
            }
            Self::Register(group, _, ids) => edit(seen, group, &|group| {
                for id in ids {
                    group.members.entry(id.clone()).or_insert(Health::Initial);
                }
            }),
            Self::Deregister(group, targets) => edit(seen, group, &|group| {
                let port = group.node_port;
                let leaves = |id: &String, _: &mut Health| targets.contains(&(id.clone(), port));
                group.draining.extend(group.members.extract_if(.., leaves).map(|(id, _)| id));
                group.strays.retain(|stray| !targets.contains(stray));
            }),
            Self::Listen(new, _) => listen(seen, new.port, "", Some(new)),
            Self::ModifyListener { new, old_target } => {
                listen(seen, new.port, old_target, Some(new))
            }
            Self::Unlisten(old) => listen(seen, old.port, &old.target, None),
        }
    }
}
