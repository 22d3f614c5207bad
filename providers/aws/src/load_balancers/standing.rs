//! Reports on a load balancer's members after a sync: whether it has any, and which still drain.

use std::time::Duration;

use cloud_api::{Annotations, Attached, Cluster, Members, Service, Want};
use cloud_kit::{Pass, Task};

use super::annotations::{DRAINING, DRAINING_TIMEOUT, NODE_LABELS, flag};
use super::members::{self, Backends};
use super::observed::ObservedState;
use super::progress::{SyncState, Wanted};
use super::reconciler::Balancers;

/// For about this long an NLB goes on sending new connections to a deregistered target.
const NLB_PROPAGATION: Duration = Duration::from_secs(120);
const DEFAULT_DRAINING_SECONDS: u64 = 300;

impl Balancers {
    pub(super) fn standing(
        &self,
        task: &Task<Wanted>,
        pass: &Pass<Wanted>,
        state: &SyncState,
    ) -> Option<Members> {
        let site = &self.account.site;
        let service = &*task.service;
        let read = state.read.as_ref()?;
        let observed = state.outcomes.first()?;
        if service.want != Want::Present
            || self.awaits_consistent_read(service, pass.mode, read, observed)
        {
            return None;
        }
        let mut members = Members::default();
        for node in pass.cluster.nodes.iter().filter(|node| node.draining) {
            let Some(id) = members::instance_of(site, node) else { continue };
            let mut groups = state.outcomes.iter().flat_map(|observed| &observed.target_groups);
            if state.outcomes.iter().any(|observed| is_member(observed, &id)) {
                members.attached.insert(node.name.clone(), Attached::Member);
            } else if groups.any(|group| group.draining.iter().any(|(other, _)| *other == id)) {
                members.attached.insert(node.name.clone(), Attached::Draining);
            }
        }
        if !members::has_instances(service, observed) && observed.network.is_some() {
            members.missing = why_no_pod(pass.cluster, service, observed);
            return Some(members);
        }
        if observed.network.is_some() {
            members.drain_time = NLB_PROPAGATION.min(self.account.read_lag);
        } else if observed.classic.is_some() {
            members.drain_time = connection_draining(service);
        }
        let backends = Backends::of(site, pass.cluster, service, &state.machines);
        members.missing = why_empty(pass.cluster, service, observed, backends.as_ref());
        Some(members)
    }
}

/// A target group that no listener uses gets no traffic.
fn is_member(observed: &ObservedState, id: &str) -> bool {
    let mut groups = observed.target_groups.iter().filter(|group| group.balancer.is_some());
    observed.classic.iter().any(|lb| lb.members.contains(id))
        || groups.any(|group| group.has_member(id))
}

/// The longest that a CLB keeps a deregistered instance's connections. Go's IAM policy does not
/// allow the call that would show when they have ended.
pub(super) fn connection_draining(service: &Service) -> Duration {
    let annotations = Annotations::new(&service.annotations);
    if !flag(annotations, &DRAINING).is_ok_and(|on| on) {
        return Duration::ZERO;
    }
    let seconds = annotations.text(&DRAINING_TIMEOUT).and_then(|text| text.parse::<u16>().ok());
    Duration::from_secs(seconds.map_or(DEFAULT_DRAINING_SECONDS, u64::from))
}

fn why_no_pod(cluster: &Cluster, service: &Service, observed: &ObservedState) -> Option<String> {
    let why = match cluster.endpoints.get(&service.uid) {
        None => "its endpoints cannot be read. Let the controller list and watch endpointslices",
        Some(_) if observed.target_groups.iter().any(|group| !group.members.is_empty()) => {
            return None;
        }
        Some(_) => {
            "the Service has no ready endpoint. Check its selector, its target ports and its Pods"
        }
    };
    Some(why.into())
}

fn why_empty(
    cluster: &Cluster,
    service: &Service,
    observed: &ObservedState,
    backends: Option<&Backends>,
) -> Option<String> {
    if observed.classic.is_none() && observed.network.is_none() {
        return Some("it does not exist. Change any annotation of the Service to make it".into());
    }
    let Some(backends) = backends else {
        let has_members = observed.classic.iter().any(|lb| !lb.members.is_empty())
            || observed.target_groups.iter().any(|group| !group.members.is_empty());
        return (!has_members).then(|| "the cluster has no Node. Add one".into());
    };
    let ids = backends.machines.iter().map(|machine| &machine.id);
    if ids.chain(backends.undecided.keys()).any(|id| is_member(observed, id)) {
        return None;
    }
    let nodes = cluster.backends_of(&service.uid).unwrap_or_default();
    let is_selected = members::selector(service);
    Some(if nodes.is_empty() {
        "every Node is excluded from load balancers or marked for removal. Add a Node".into()
    } else if !nodes.iter().any(|node| is_selected(node)) {
        format!("{} matches no Node. Correct it, or label the Nodes", NODE_LABELS.name)
    } else if let Some(warning) = backends.warnings.first() {
        warning.message.clone()
    } else {
        "no Node's instance could be registered. Check that the instances are running".into()
    })
}
