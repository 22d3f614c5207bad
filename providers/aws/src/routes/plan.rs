//! Decides which routes to add, replace and remove.

use std::collections::{BTreeMap, BTreeSet};

use cloud_api::{Action, Change, Error, Impact, IpNet, Node, Result, RouteRequest};

use super::tables::{Table, Target};
use crate::instances::Machine;

/// A change to one destination in one table.
pub(super) struct RouteChange {
    pub table: String,
    pub destination: IpNet,
    pub old: Option<Target>,
    /// The instance to route to.
    pub new: Option<String>,
    /// Its primary interface, if it has several.
    pub interface: Option<String>,
}

/// The work for one Node.
#[derive(Default)]
pub(super) struct NodePlan {
    /// An instance whose source/destination check is still on, and so drops its Pods' packets.
    pub forward: Option<Machine>,
    pub steps: Vec<RouteChange>,
    /// Why some route of the Node cannot be made.
    pub obstacle: Option<Error>,
}

impl RouteChange {
    pub fn change(&self) -> Change {
        let (action, impact) = match (&self.old, &self.new) {
            (None, _) | (Some(Target::Maybe(_)), Some(_)) => (Action::Create, Impact::None),
            (Some(Target::Instance(_)), None) => (Action::Delete, Impact::InterruptsTraffic),
            (Some(_), None) => (Action::Delete, Impact::None),
            (Some(_), Some(_)) => (Action::Update, Impact::None),
        };
        let old = match &self.old {
            Some(Target::Instance(id)) => id,
            Some(Target::Blackhole) => "blackhole",
            _ => "",
        };
        Change::new(action, "route", format!("{} in {}", self.destination, self.table))
            .field("InstanceId", old, self.new.as_deref().unwrap_or_default())
            .impact(impact)
    }
}

/// Whether every table has every route of the Node.
pub(super) fn is_routed(node: &Node, instance: &str, tables: &[Table]) -> bool {
    let target = Target::Instance(instance.into());
    tables.iter().all(|t| node.pod_cidrs.iter().all(|c| t.routes.get(&c.trunc()) == Some(&target)))
}

pub(super) fn for_node(
    request: &RouteRequest,
    node: &Node,
    machine: &Result<Option<Machine>>,
    tables: &[Table],
) -> NodePlan {
    let mut plan = NodePlan::default();
    let machine = match machine {
        Ok(Some(machine)) if machine.is_fargate() => return plan,
        Ok(Some(machine)) => machine,
        Ok(None) => {
            return NodePlan { obstacle: Some(Error::unready("its instance is gone")), ..plan };
        }
        Err(error) => return NodePlan { obstacle: Some(error.clone()), ..plan },
    };
    // AWS marks the routes to a stopped instance as blackholes until it starts again.
    if !matches!(machine.state.as_str(), "running" | "pending") {
        plan.obstacle = Some(Error::unready(format!("its instance is {}", machine.state)));
        return plan;
    }
    for table in tables {
        for destination in node.pod_cidrs.iter().map(IpNet::trunc) {
            let claimed = || {
                let mut others = request.nodes.iter().filter(|other| other.name != node.name);
                others.any(|other| other.pod_cidrs.contains(&destination))
            };
            match table.routes.get(&destination) {
                Some(Target::Instance(id)) if *id == machine.id => {}
                Some(old)
                    if *old == Target::Other
                        || (matches!(old, Target::Instance(_))
                            && (!request.may_delete(&destination) || claimed())) =>
                {
                    let why = format!("{} already routes {destination} elsewhere", table.id);
                    plan.obstacle = Some(Error::unready(why));
                }
                old => plan.steps.push(RouteChange {
                    table: table.id.clone(),
                    destination,
                    old: old.cloned(),
                    new: Some(machine.id.clone()),
                    interface: machine.primary_of_several.clone(),
                }),
            }
        }
    }
    plan.forward = (machine.checks_source && !plan.steps.is_empty()).then(|| machine.clone());
    plan
}

/// The removal of the routes that no Node wants. `machines` holds those that were looked up.
pub(super) fn stale(
    request: &RouteRequest,
    machines: &BTreeMap<&str, Result<Option<Machine>>>,
    tables: &[Table],
) -> Vec<RouteChange> {
    let alive = request.nodes.iter().filter(|n| !matches!(machines.get(&*n.name), Some(Ok(None))));
    let wanted: BTreeSet<_> = alive.flat_map(|node| &node.pod_cidrs).map(IpNet::trunc).collect();
    let mut steps = Vec::new();
    for table in tables {
        for (&destination, target) in &table.routes {
            if *target != Target::Other
                && request.may_delete(&destination)
                && !wanted.contains(&destination)
            {
                let table = table.id.clone();
                let old = Some(target.clone());
                steps.push(RouteChange { table, destination, old, new: None, interface: None });
            }
        }
    }
    steps
}
