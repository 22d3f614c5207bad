//! The observed resources of one Service, and how each write changes them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cloud_api::Tags;

use super::attributes::Attributes;
use super::classic::Classic;
use super::external::Neighbours;
use super::groups::Groups;
use super::network::{Network, TargetGroup};
use super::spec::Kind;
use super::steps::Write;
use super::subnets::Subnet;

/// The groups and ports that several load balancers can share, so that one Node rule serves them
/// all.
#[derive(Clone, Debug, Default)]
pub(super) struct Uses {
    pub groups: BTreeSet<String>,
    /// The ports that health checks name explicitly.
    pub probe_ports: BTreeSet<i32>,
    /// The node ports of the target groups whose health check uses the traffic port.
    pub traffic_ports: BTreeSet<i32>,
}

impl Uses {
    pub fn add_probe(&mut self, group: &TargetGroup) {
        match group.probe.port {
            Some(port) => self.probe_ports.insert(port),
            None => self.traffic_ports.insert(group.port),
        };
    }
}

/// One Service's resources. Parts that the plan does not need are not read.
#[derive(Clone, Debug, Default)]
pub(super) struct ObservedState {
    pub classic: Option<Classic>,
    pub network: Option<Network>,
    /// An NLB that was created while the Service had its other type, `nlb` or `external`.
    pub second_network: Option<Network>,
    /// What the external Services have to know of all load balancers.
    pub neighbours: Arc<Neighbours>,
    pub target_groups: Vec<TargetGroup>,
    /// The target groups with their members as read, by ARN. That includes those that this process
    /// has created and the list does not show yet.
    pub read_targets: Arc<BTreeMap<String, TargetGroup>>,
    pub groups: Arc<Groups>,
    pub subnets: Arc<Vec<Subnet>>,
    /// What all other load balancers use.
    pub others: Uses,
    /// What this load balancer used until a recent write. The Nodes may still have rules for it.
    pub former: Uses,
    /// The attributes of the load balancer of the desired kind.
    pub attributes: Option<Attributes>,
    pub tags: Option<Tags>,
    /// Whether this process has recently made (`true`) or deleted each resource, by the label of
    /// [`Write::existence`].
    pub existence: BTreeMap<String, bool>,
    /// The resources that a write of unknown outcome may have made.
    pub maybe_made: BTreeSet<String>,
    /// See [`ObservedState::distrust`].
    pub is_distrusted: bool,
}

impl ObservedState {
    pub fn hostname(&self, kind: Kind) -> Option<&String> {
        match kind {
            Kind::Classic => self.classic.as_ref().map(|lb| &lb.hostname),
            Kind::Network => self.network.as_ref().map(|lb| &lb.hostname),
        }
    }

    /// The ARNs of its resources by name.
    pub fn arns(&self, name: &str) -> BTreeMap<String, String> {
        let groups = self.target_groups.iter().map(|group| (group.name.clone(), group.arn.clone()));
        groups.chain(self.network.iter().map(|lb| (name.to_owned(), lb.arn.clone()))).collect()
    }

    pub fn is_new(&self, label: &str) -> bool {
        self.existence.get(label) == Some(&true)
    }

    pub fn uses(&self) -> Uses {
        let mut uses = Uses::default();
        uses.groups.extend(self.classic.iter().flat_map(|lb| lb.groups.clone()));
        for group in self.target_groups.iter().filter(|_| self.network.is_some()) {
            uses.add_probe(group);
        }
        uses
    }

    /// Marks everything that carries traffic as unconfirmed: the rules, members and listeners.
    pub fn distrust(&mut self) {
        for group in Arc::make_mut(&mut self.groups).values_mut().map(Arc::make_mut) {
            group.unsure = group.rules.keys().cloned().collect();
        }
        if let Some(lb) = &mut self.classic {
            lb.members.clear();
            lb.listeners.clear();
        }
        let listeners = self.network.iter_mut().flat_map(|lb| &mut lb.listeners);
        listeners.for_each(|listener| listener.protocol.clear());
        self.target_groups.iter_mut().for_each(|group| group.members.clear());
        self.is_distrusted = true;
    }

    /// Applies a write. It is idempotent, so the result is the same whether or not the read already
    /// showed the write.
    pub fn fold(&mut self, write: &Write) {
        if let Some((label, exists)) = write.existence() {
            self.existence.insert(label.into(), exists);
            self.maybe_made.remove(label);
        }
        match write {
            Write::Group(write) | Write::SharedGroup(write) => {
                write.fold(Arc::make_mut(&mut self.groups))
            }
            Write::Rules(edit) => edit.fold(Arc::make_mut(&mut self.groups)),
            Write::Classic(write) => write.fold(self),
            Write::Network(write) => write.fold(self),
        }
    }
}
