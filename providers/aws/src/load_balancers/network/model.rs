//! A network load balancer with its target groups, the writes that change them, and their effects.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::Tags;

use crate::load_balancers::attributes::{self, Attributes};
use crate::load_balancers::probe::Probe;
use crate::load_balancers::seen::Seen;
use crate::load_balancers::spec::{self, Kind, Spec};

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Network {
    pub arn: String,
    pub name: String,
    /// The `namespace/name` of the external Service that its tags give it to.
    pub stack: Option<String>,
    pub hostname: String,
    /// Why AWS could not set it up.
    pub failure: Option<String>,
    pub listeners: Vec<Listener>,
    pub internal: bool,
    pub dual_stack: bool,
    /// Whether it has prefixes for IPv6 source NAT.
    pub source_nat: bool,
    pub mappings: Vec<Mapping>,
    pub groups: Vec<String>,
    /// Whether traffic from PrivateLink passes those groups unfiltered.
    pub exempts_private_link: bool,
}

impl Network {
    pub fn subnets(&self) -> Vec<String> {
        self.mappings.iter().map(|mapping| mapping.subnet.clone()).collect()
    }
}

/// A subnet, with the addresses that the load balancer was given in it.
#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Mapping {
    pub subnet: String,
    pub eip: Option<String>,
    pub private_ip: Option<String>,
    pub ipv6: Option<String>,
    pub source_nat_prefix: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::load_balancers) struct Listener {
    pub arn: String,
    pub port: i32,
    pub protocol: String,
    pub certificate: Option<String>,
    pub tls_policy: Option<String>,
    pub alpn: Option<String>,
    /// The name of its target group.
    pub target: String,
    /// This and the next are read only if the Service has a say in them.
    pub extra_certificates: BTreeSet<String>,
    pub attributes: Attributes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::load_balancers) enum Health {
    /// It gets no traffic until its first probes have passed.
    Initial,
    Healthy,
    /// It fails its probes or is not probed, so waiting would not help.
    Other,
}

/// An instance's ID or an IP address, and a port.
pub(in crate::load_balancers) type Target = (String, i32);

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct TargetGroup {
    pub arn: String,
    pub name: String,
    /// The name of the load balancer that uses it.
    pub balancer: Option<String>,
    /// The external Service that its tags give it to, and that Service's port.
    pub stack: Option<String>,
    pub service_port: Option<i32>,
    /// The node port. The targets of an external Service may have another.
    pub port: i32,
    pub protocol: String,
    pub has_ip_targets: bool,
    pub is_ipv6: bool,
    pub probe: Probe,
    /// Without those that are draining.
    pub members: BTreeMap<Target, Health>,
    /// The targets that have been deregistered, and whose connections may still be open.
    pub draining: BTreeSet<Target>,
    /// `None` if they were not read.
    pub attributes: Option<Attributes>,
}

impl TargetGroup {
    /// All else can be changed in place.
    pub fn serves(&self, spec: &Spec, listener: &spec::Listener) -> bool {
        let is_for_it = match &spec.external {
            Some(external) => {
                self.service_port == Some(listener.port)
                    && self.has_ip_targets == external.ip_targets
            }
            None => self.stack.is_none() && self.port == listener.node_port,
        };
        is_for_it && self.protocol == listener.node_protocol
    }

    pub fn probed_port(&self) -> i32 {
        self.probe.port.unwrap_or(self.port)
    }

    /// Whether the instance is a member on any port.
    pub fn has_member(&self, id: &str) -> bool {
        self.members.keys().any(|(member, _)| member == id)
    }
}

/// Target groups go by name.
#[derive(Clone, Debug)]
pub(in crate::load_balancers) enum Write {
    Create {
        lb: Box<Network>,
        tags: Tags,
    },
    /// With the load balancer's name.
    Delete(String),
    /// Tags the companions with these ARNs, and then the load balancer.
    Tag(Vec<String>, Tags),
    SetGroups {
        ids: Vec<String>,
        exempts_private_link: Option<bool>,
    },
    SetDualStack(bool),
    SetSubnets {
        mappings: Vec<Mapping>,
        source_nat: bool,
    },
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
    /// Instances join on one port at a time.
    Register(String, Vec<Target>),
    Deregister(String, Vec<Target>),
    Listen(Listener, Tags),
    ModifyListener {
        new: Listener,
        old_target: String,
    },
    Unlisten(Listener),
    /// Adds (`true`) or removes one of a listener's extra certificates.
    Certificate(Listener, String, bool),
    SetListenerAttributes(Listener, Attributes),
}

impl Write {
    pub fn resource(&self) -> String {
        match self {
            Self::Create { .. } | Self::Delete(_) => "the network load balancer".into(),
            Self::Tag(..) => "the tags".into(),
            Self::SetGroups { .. } => "the security groups".into(),
            Self::SetDualStack(_) => "the IP address type".into(),
            Self::SetSubnets { .. } => "the subnets".into(),
            Self::Certificate(listener, arn, _) => format!("{arn} on port {}", listener.port),
            Self::SetListenerAttributes(it, _) => format!("the attributes of port {}", it.port),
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

    pub(in crate::load_balancers) fn fold(&self, seen: &mut Seen) {
        let edit = |seen: &mut Seen, group: &str, edit: &dyn Fn(&mut TargetGroup)| {
            seen.target_groups.iter_mut().filter(|g| g.name == group).for_each(edit);
        };
        // Replaces the listener on a port, and moves the target groups' attachment with it.
        let listen = |seen: &mut Seen, port: i32, old_target: &str, new: Option<&Listener>| {
            let Some(lb) = &mut seen.network else { return };
            lb.listeners.retain(|listener| listener.port != port);
            lb.listeners.extend(new.cloned());
            let name = lb.name.clone();
            if lb.listeners.iter().all(|listener| listener.target != old_target) {
                edit(seen, old_target, &|group| group.balancer = None);
            }
            if let Some(new) = new {
                edit(seen, &new.target, &|group| group.balancer = Some(name.clone()));
            }
        };
        let edit_listener = |seen: &mut Seen, port: i32, edit: &dyn Fn(&mut Listener)| {
            let listeners = seen.network.iter_mut().flat_map(|lb| &mut lb.listeners);
            listeners.filter(|listener| listener.port == port).for_each(edit);
        };
        match self {
            Self::Create { lb, tags, .. } => {
                if seen.network.as_ref().is_none_or(|old| old.arn != lb.arn) {
                    seen.network = Some((**lb).clone());
                }
                seen.tags.get_or_insert_default().extend(tags.clone());
            }
            Self::Delete(name) => {
                seen.second_network.take_if(|lb| lb.name == *name);
                if seen.network.take_if(|lb| lb.name == *name).is_some() {
                    seen.network = seen.second_network.take();
                }
                seen.attributes = None;
                seen.tags = None;
                seen.target_groups.iter_mut().for_each(|group| group.balancer = None);
            }
            Self::Tag(_, new) => seen.tags.iter_mut().for_each(|tags| tags.extend(new.clone())),
            Self::SetGroups { ids, exempts_private_link } => {
                if let Some(lb) = &mut seen.network {
                    lb.groups.clone_from(ids);
                    lb.exempts_private_link =
                        exempts_private_link.unwrap_or(lb.exempts_private_link);
                }
            }
            Self::SetDualStack(on) => seen.network.iter_mut().for_each(|lb| lb.dual_stack = *on),
            Self::SetSubnets { mappings, source_nat } => {
                if let Some(lb) = &mut seen.network {
                    lb.mappings.clone_from(mappings);
                    lb.source_nat = *source_nat;
                }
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
            Self::Register(group, targets) => edit(seen, group, &|group| {
                for target in targets {
                    group.members.entry(target.clone()).or_insert(Health::Initial);
                }
            }),
            Self::Deregister(group, targets) => edit(seen, group, &|group| {
                let leaving = targets.iter().filter(|it| group.members.remove(*it).is_some());
                group.draining.extend(leaving.cloned());
            }),
            Self::Certificate(listener, arn, is_wanted) => {
                edit_listener(seen, listener.port, &|it| {
                    it.extra_certificates.remove(arn);
                    it.extra_certificates.extend(is_wanted.then(|| arn.clone()));
                })
            }
            Self::SetListenerAttributes(listener, new) => {
                edit_listener(seen, listener.port, &|it| it.attributes.extend(new.clone()));
            }
            Self::Listen(new, _) => listen(seen, new.port, "", Some(new)),
            Self::ModifyListener { new, old_target } => {
                listen(seen, new.port, old_target, Some(new))
            }
            Self::Unlisten(old) => listen(seen, old.port, &old.target, None),
        }
    }
}
