//! Pure decisions: from what Services want and what was observed to what must be written.

pub(super) mod balancer;
mod children;
pub(super) mod footprint;
pub(super) mod frontend;
pub(super) mod members;
pub(super) mod names;
pub(super) mod private_link;
mod probe;
pub(super) mod public_ip;
mod rule;
pub(super) mod security_group;
pub(super) mod security_rule;
mod session_affinity;

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Change, Cluster, Error, Result, Service, Uid};
use serde_json::Value;

use super::observe::Snapshot;
use super::spec::Spec;
use crate::arm::{Edit, Step};
use crate::config::Config;

pub(super) const FRONTENDS: &str = "properties/frontendIPConfigurations";
pub(super) const POOLS: &str = "properties/backendAddressPools";
pub(super) const RULES: &str = "properties/loadBalancingRules";
const SECURITY_RULES: &str = "properties/securityRules";
pub(super) const PROBES: &str = "properties/probes";

/// Which of the cluster's two load balancers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Public,
    Internal,
}

impl Side {
    pub(super) const BOTH: [Self; 2] = [Self::Public, Self::Internal];

    pub(super) fn balancer_id(self, config: &Config) -> String {
        let suffix = if self == Self::Internal { "-internal" } else { "" };
        format!("{}{suffix}", config.balancer_id)
    }

    pub(super) fn is_preconfigured(self, config: &Config) -> bool {
        let own = if self == Self::Internal { "internal" } else { "external" };
        ["all", own].contains(&config.preconfigured)
    }
}

/// A due Service, and what is to become of it.
#[derive(Clone)]
pub(super) struct Task {
    pub service: Arc<Service>,
    /// What the names of its resources start with.
    pub prefix: String,
    pub goal: Goal,
}

#[derive(Clone)]
pub(super) enum Goal {
    Serve(Arc<Spec>),
    Leave,
    /// Its settings stay, and its members follow the Nodes.
    Follow,
}

impl Task {
    pub(super) fn spec(&self) -> Option<&Arc<Spec>> {
        match &self.goal {
            Goal::Serve(spec) => Some(spec),
            _ => None,
        }
    }

    pub(super) fn leaves(&self) -> bool {
        matches!(self.goal, Goal::Leave)
    }

    pub(super) fn follows(&self) -> bool {
        matches!(self.goal, Goal::Follow)
    }
}

/// All that a plan may depend on.
#[derive(Clone, Copy)]
pub(super) struct Facts<'a> {
    pub config: &'a Config,
    pub cluster: &'a Cluster,
    pub snapshot: &'a Snapshot,
}

/// One write of a shared resource, for many Services.
#[derive(Default)]
pub(super) struct Merged {
    pub edit: Option<Edit>,
    /// What it changes for each Service that it changes anything for.
    pub changes: BTreeMap<Uid, Vec<Change>>,
    /// The Services that were left out.
    pub errors: BTreeMap<Uid, Error>,
}

impl Merged {
    fn note(&mut self, task: &Task, change: Change) {
        self.changes.entry(task.service.uid.clone()).or_default().push(change);
    }

    /// Notes a change to the resource as a whole, with a Service that it is made for.
    fn note_whole(&mut self, fallback: Option<&Task>, change: Change) {
        match (self.changes.values_mut().next(), fallback) {
            (Some(changes), _) => changes.insert(0, change),
            (None, Some(task)) => self.note(task, change),
            (None, None) => {}
        }
    }
}

pub(super) type Planner = dyn Fn(Option<&Value>) -> Result<Option<Step>> + Send + Sync;

/// Work on a resource that is not shared by all, and so runs beside the shared writes. It is
/// planned again if the resource has changed meanwhile.
pub(super) struct Errand {
    pub id: String,
    /// `None` if it has to be read first.
    pub observed: Option<Option<Value>>,
    pub plan: Box<Planner>,
}
