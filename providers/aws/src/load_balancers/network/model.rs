//! A network load balancer with its target groups, the writes that change them, and their effects.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::Tags;

use crate::load_balancers::attributes::{self, Attributes};
use crate::load_balancers::observed::ObservedState;
use crate::load_balancers::probe::Probe;
use crate::load_balancers::spec::{self, Kind, Spec};

#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Network {
    pub arn: String,
    pub name: String,
    pub vpc: String,
    /// The `namespace/name` of the external Service that owns it, from its tags.
    pub stack: Option<String>,
    pub hostname: String,
    /// Why AWS could not provision it.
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
    /// This and `attributes` are read only if the Service manages them.
    pub extra_certificates: BTreeSet<String>,
    pub attributes: Attributes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::load_balancers) enum Health {
    /// It gets no traffic until its first health checks have passed.
    Initial,
    Healthy,
    /// It is unhealthy or is not checked, so waiting would not help.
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
    /// The external Service that owns it, from its tags, and that Service's port.
    pub stack: Option<String>,
    pub service_port: Option<i32>,
    /// The node port. The targets of an external Service may have another.
    pub port: i32,
    pub protocol: String,
    pub has_ip_targets: bool,
    pub is_ipv6: bool,
    pub probe: Probe,
    /// The registered targets, without those that are draining.
    pub members: BTreeMap<Target, Health>,
    /// The targets that have been deregistered, and whose connections may still be open.
    pub draining: BTreeSet<Target>,
    /// `None` if they were not read.
    pub attributes: Option<Attributes>,
}

impl TargetGroup {
    /// Whether it fits the listener. All its other settings can be changed in place.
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

/// A write to an NLB. Target groups are identified by name.
#[derive(Clone, Debug)]
pub(in crate::load_balancers) enum Write {
    Create {
        lb: Box<Network>,
        tags: Tags,
    },
    /// With the load balancer's name.
    Delete(String),
    /// Tags the target groups and listeners with these ARNs, and then the load balancer.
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
    /// The instances of one write are all registered on the same port.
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

    pub(in crate::load_balancers) fn fold(&self, observed: &mut ObservedState) {
        let edit = |observed: &mut ObservedState, group: &str, edit: &dyn Fn(&mut TargetGroup)| {
            observed.target_groups.iter_mut().filter(|g| g.name == group).for_each(edit);
        };
        // Replaces the listener on a port, and moves the target groups' attachment with it.
        let listen =
            |observed: &mut ObservedState, port: i32, old_target: &str, new: Option<&Listener>| {
                let Some(lb) = &mut observed.network else { return };
                lb.listeners.retain(|listener| listener.port != port);
                lb.listeners.extend(new.cloned());
                let name = lb.name.clone();
                if lb.listeners.iter().all(|listener| listener.target != old_target) {
                    edit(observed, old_target, &|group| group.balancer = None);
                }
                if let Some(new) = new {
                    edit(observed, &new.target, &|group| group.balancer = Some(name.clone()));
                }
            };
        let edit_listener =
            |observed: &mut ObservedState, port: i32, edit: &dyn Fn(&mut Listener)| {
                let listeners = observed.network.iter_mut().flat_map(|lb| &mut lb.listeners);
                listeners.filter(|listener| listener.port == port).for_each(edit);
            };
        match self {
            Self::Create { lb, tags, .. } => {
                if observed.network.as_ref().is_none_or(|old| old.arn != lb.arn) {
                    observed.network = Some((**lb).clone());
                }
                observed.tags.get_or_insert_default().extend(tags.clone());
            }
            Self::Delete(name) => {
                observed.second_network.take_if(|lb| lb.name == *name);
                if observed.network.take_if(|lb| lb.name == *name).is_some() {
                    observed.network = observed.second_network.take();
                }
                observed.attributes = None;
                observed.tags = None;
                observed.target_groups.iter_mut().for_each(|group| group.balancer = None);
            }
            Self::Tag(_, new) => observed.tags.iter_mut().for_each(|tags| tags.extend(new.clone())),
            Self::SetGroups { ids, exempts_private_link } => {
                if let Some(lb) = &mut observed.network {
                    lb.groups.clone_from(ids);
                    lb.exempts_private_link =
                        exempts_private_link.unwrap_or(lb.exempts_private_link);
                }
            }
            Self::SetDualStack(on) => {
                observed.network.iter_mut().for_each(|lb| lb.dual_stack = *on)
            }
            Self::SetSubnets { mappings, source_nat } => {
                if let Some(lb) = &mut observed.network {
                    lb.mappings.clone_from(mappings);
                    lb.source_nat = *source_nat;
                }
            }
            Self::SetAttributes(new) => {
                let all =
                    observed.attributes.get_or_insert_with(|| attributes::initial(Kind::Network));
                all.extend(new.clone());
            }
            Self::CreateTargetGroup { group, .. } => {
                observed.target_groups.retain(|old| old.name != group.name || old.arn == group.arn);
                if observed.target_groups.iter().all(|old| old.name != group.name) {
                    let read = observed.read_targets.get(&group.arn);
                    observed.target_groups.push(read.unwrap_or(group).clone());
                }
            }
            Self::DeleteTargetGroup(group) => {
                observed.target_groups.retain(|old| old.name != *group)
            }
            Self::SetProbe { group, probe, old_port } => {
                observed.former.probe_ports.insert(*old_port);
                edit(observed, group, &|group| group.probe = probe.clone());
            }
            Self::SetTargetAttributes(group, new) | Self::InheritAttributes(group, new) => {
                edit(observed, group, &|g| {
                    g.attributes.get_or_insert_default().extend(new.clone())
                });
            }
            Self::Register(group, targets) => edit(observed, group, &|group| {
                for target in targets {
                    group.members.entry(target.clone()).or_insert(Health::Initial);
                }
            }),
            Self::Deregister(group, targets) => edit(observed, group, &|group| {
                let leaving = targets.iter().filter(|it| group.members.remove(*it).is_some());
                group.draining.extend(leaving.cloned());
            }),
            Self::Certificate(listener, arn, is_wanted) => {
                edit_listener(observed, listener.port, &|it| {
                    it.extra_certificates.remove(arn);
                    it.extra_certificates.extend(is_wanted.then(|| arn.clone()));
                })
            }
            Self::SetListenerAttributes(listener, new) => {
                edit_listener(observed, listener.port, &|it| it.attributes.extend(new.clone()));
            }
            Self::Listen(new, _) => listen(observed, new.port, "", Some(new)),
            Self::ModifyListener { new, old_target } => {
                listen(observed, new.port, old_target, Some(new))
            }
            Self::Unlisten(old) => listen(observed, old.port, &old.target, None),
        }
    }
}
