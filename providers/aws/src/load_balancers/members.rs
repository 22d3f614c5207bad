//! The instances that belong behind a load balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Annotations, Change, Cluster, Impact, Node, Part, Service, Want, Warning};

use super::annotations::{NODE_LABELS, pairs};
use super::external;
use super::observed::ObservedState;
use crate::account::Site;
use crate::instances::{CachedInstance, Locator, Machine};

/// The poll interval for an instance that could not be registered.
const START_POLL: Duration = Duration::from_secs(60);

pub(super) type Ids = BTreeSet<String>;
/// What is known of each instance, by ID.
pub(super) type Machines = BTreeMap<String, CachedInstance>;

/// The instances of a Service's Nodes.
#[derive(Debug, Default)]
pub(super) struct Backends {
    /// Those with the cluster's tag.
    pub machines: Vec<Arc<Machine>>,
    /// Those that are neither added nor removed, because EC2 may not show them or their tags yet,
    /// or ELB has rejected them. Each has the delay after which to check again.
    pub undecided: BTreeMap<String, Option<Duration>>,
    /// The instances of draining Nodes, which are not members but may still have open connections.
    pub draining: Vec<Arc<Machine>>,
    pub warnings: Vec<Warning>,
}

/// The instances to register and deregister for one list of members.
#[derive(Default)]
pub(super) struct MemberDiff {
    pub join: Ids,
    pub leave: Ids,
    /// When to retry an instance that cannot be registered now.
    pub recheck: Option<Duration>,
    /// Whether an instance is expected to be registered soon. Until then the last members stay.
    pub expects_more: bool,
}

pub(super) fn instance_of(site: &Site, node: &Node) -> Option<String> {
    match Locator::of(node, &site.region) {
        Ok(Locator::Id(id)) if node.provider_id.is_some() => Some(id),
        _ => None,
    }
}

/// Whether instances are, or should be, among the members.
pub(super) fn has_instances(service: &Service, observed: &ObservedState) -> bool {
    !external::has_ip_targets(service)
        || observed.classic.is_some()
        || observed.target_groups.iter().any(|group| !group.has_ip_targets)
}

/// The instances that a plan needs: those of the Nodes or, if there is no Node, the current
/// targets.
pub(super) fn instances(
    site: &Site,
    cluster: &Cluster,
    service: &Service,
    observed: &ObservedState,
) -> Vec<String> {
    // On deletion, instances are needed only to find untagged groups with a rule for a user's
    // group.
    if service.want == Want::Absent
        && observed.classic.is_none()
        && observed.former.groups.is_empty()
    {
        return Vec::new();
    }
    if cluster.nodes.is_empty() {
        let groups = observed.target_groups.iter().filter(|group| !group.has_ip_targets);
        return groups.flat_map(|group| group.members.keys().map(|(id, _)| id.clone())).collect();
    }
    let mut nodes = external::nodes_of_pods(cluster, service);
    if has_instances(service, observed) {
        nodes.extend(
            cluster.nodes.iter().map(|node| &**node).filter(|it| it.backend || it.draining),
        );
    }
    nodes.into_iter().filter_map(|node| instance_of(site, node)).collect()
}

/// Whether a Node has the labels that the Service asks for.
pub(super) fn selector(service: &Service) -> impl Fn(&Node) -> bool + use<> {
    let labels = pairs(Annotations::new(&service.annotations), &NODE_LABELS);
    move |node| {
        labels.iter().all(|(key, value)| {
            node.labels.get(key).is_some_and(|actual| value.is_empty() || actual == value)
        })
    }
}

impl Backends {
    /// `None` if the cluster has no Node at all, and members must stay as they are.
    pub fn of(site: &Site, cluster: &Cluster, service: &Service, known: &Machines) -> Option<Self> {
        let is_selected = selector(service);
        let mut backends = Self::default();
        let mut untagged = Vec::new();
        let draining = cluster.nodes.iter().filter(|node| node.draining && is_selected(node));
        let draining = draining.filter_map(|node| known.get(&instance_of(site, node)?));
        backends.draining = draining.filter_map(|listed| listed.machine.clone()).collect();
        for node in cluster.backends_of(&service.uid)?.iter().filter(|node| is_selected(node)) {
            let Some(id) = instance_of(site, node) else {
                // One Warning names the first such Node.
                if let (Err(why), []) = (Locator::of(node, &site.region), &backends.warnings[..]) {
                    let why = format!("the Node {} gets no traffic: {why}", node.name);
                    backends.warnings.push(Warning::new("NodeSkipped", why));
                }
                continue;
            };
            let listed = known.get(&id).cloned().unwrap_or_default();
            match listed.machine.filter(|machine| !machine.is_ending()) {
                Some(_) if listed.refused => drop(backends.undecided.insert(id, Some(START_POLL))),
                Some(machine) if site.cluster.marks(&machine.tags) => {
                    backends.machines.push(machine)
                }
                Some(_) => {
                    untagged.push(node.name.clone());
                    backends.undecided.extend(listed.recheck.map(|delay| (id, Some(delay))));
                }
                None => drop(backends.undecided.insert(id, listed.recheck)),
            }
        }
        if let Some(name) = untagged.first() {
            let count = untagged.len();
            let key = site.cluster.key();
            let why = format!(
                "{count} Nodes, such as {name}, get no traffic: their instances lack the tag {key}"
            );
            backends.warnings.push(Warning::new("UntaggedInstances", why));
        }
        Some(backends)
    }

    /// An instance must be running to be registered with a target group, but stays in it when
    /// stopped.
    pub fn moves(&self, current: &Ids, running_only: bool) -> MemberDiff {
        let absent = self.machines.iter().filter(|m| !current.contains(&m.id));
        let (able, unable): (Vec<_>, Vec<_>) =
            absent.partition(|m| !running_only || m.state == "running");
        let known: BTreeSet<_> =
            self.machines.iter().map(|m| &m.id).chain(self.undecided.keys()).collect();
        let undecided = self.undecided.values().flatten().copied();
        MemberDiff {
            join: able.iter().map(|m| m.id.clone()).collect(),
            leave: current.iter().filter(|id| !known.contains(id)).cloned().collect(),
            expects_more: self
                .undecided
                .iter()
                .any(|(id, due)| due.is_some() && !current.contains(id)),
            recheck: undecided.chain(unable.first().map(|_| START_POLL)).min(),
        }
    }
}

/// Describes the registration (`Create`) or deregistration (`Delete`) of instances.
pub(super) fn change<'a>(
    action: Action,
    of: &str,
    ids: impl IntoIterator<Item = &'a String>,
) -> Change {
    let ids = super::steps::listed(ids);
    let change = Change::new(action, "members of", of).part(Part::Members);
    match action {
        Action::Create => change.field("Instances", "", ids),
        _ => change.field("Instances", ids, "").impact(Impact::InterruptsTraffic),
    }
}
