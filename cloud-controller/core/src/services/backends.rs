//! Which Nodes or Pods serve a Service, according to Kubernetes and the cloud's health checks.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use cloud_api::{
    Cluster, Endpoint, HealthCheck, LoadBalancers, Membership, Node, NodeFilter, Service,
    TargetState, TrafficPolicy, Uid,
};

use super::{Condition, Endpoints, Mark, NodeState};

/// Every Node, by name.
pub type Nodes = BTreeMap<String, NodeState>;

/// How a target fails a health check.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Failure {
    pub state: TargetState,
    /// The check and the cloud's reason.
    pub text: String,
}

/// `None` is healthy.
type Outcome = Option<Arc<Failure>>;

/// The worst result of each target in all health checks.
#[derive(Debug, Default)]
pub struct Results {
    /// Sorted by name.
    nodes: Vec<(Arc<Node>, Outcome)>,
    endpoints: BTreeMap<IpAddr, Outcome>,
}

impl Results {
    pub fn of(checks: &[HealthCheck]) -> Self {
        let mut results = Self::default();
        for check in checks {
            let mut failures = BTreeMap::new();
            let mut outcome = |state, reason: &str| {
                (state != TargetState::Healthy).then(|| {
                    let text = || format!("{check}: {}", reason.trim_end_matches('.'));
                    let failure = || Arc::new(Failure { state, text: text() });
                    failures.entry((state, reason.to_owned())).or_insert_with(failure).clone()
                })
            };
            for target in &check.targets {
                results.nodes.push((target.node.clone(), outcome(target.state, &target.reason)));
            }
            for target in &check.endpoints {
                let worst = results.endpoints.entry(target.address).or_default();
                *worst = worst.take().max(outcome(target.state, &target.reason));
            }
        }
        results.nodes.sort_by(|a, b| a.0.name.cmp(&b.0.name).then_with(|| b.1.cmp(&a.1)));
        results.nodes.dedup_by(|later, first| later.0.name == first.0.name);
        results
    }

    fn get(&self, name: &str) -> Option<&Outcome> {
        let index = self.nodes.binary_search_by(|(node, _)| node.name.as_str().cmp(name)).ok()?;
        Some(&self.nodes[index].1)
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.nodes.retain(|(node, _)| keep(&node.name));
        self.nodes.shrink_to_fit();
    }

    pub(super) fn retain_endpoints(&mut self, keep: impl Fn(IpAddr) -> bool) {
        self.endpoints.retain(|address, _| keep(*address));
    }
}

/// How well a Node can serve a load balancer, from worst to best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    CannotServe,
    /// It was removed from the load balancer, but could serve if it were added again.
    Removed,
    Member,
    Healthy,
}

/// The Nodes and endpoints, as candidates to serve one Service.
pub struct Backends<'a> {
    service: &'a Service,
    pub(super) nodes: &'a Nodes,
    filter: NodeFilter<'a>,
    /// Whether traffic goes straight to the Pods, so that no Node is a member.
    skips_nodes: bool,
    endpoints: Option<&'a Endpoints>,
    pub results: Option<&'a Results>,
}

impl<'a> Backends<'a> {
    pub fn new(
        service: &'a Service,
        nodes: &'a Nodes,
        cloud: &'a dyn LoadBalancers,
        endpoints: Option<&'a Endpoints>,
    ) -> Self {
        let skips_nodes = cloud.membership(service) == Membership::Endpoints;
        let filter = cloud.node_filter(service);
        Self { service, nodes, filter, skips_nodes, endpoints, results: None }
    }

    fn is_local(&self) -> bool {
        self.service.traffic_policy != TrafficPolicy::Cluster && !self.skips_nodes
    }

    /// The endpoints that should be direct targets of the load balancer.
    pub(super) fn pods(&self) -> impl Iterator<Item = &'a Endpoint> + use<'a> {
        let all = self.endpoints.and_then(|it| it.all.as_deref()).filter(|_| self.skips_nodes);
        all.into_iter().flatten().filter(|endpoint| endpoint.is_target())
    }

    /// Whether only the health checks can tell which Nodes have a Pod.
    pub(super) fn is_blind(&self) -> bool {
        self.is_local() && self.endpoints.is_none()
    }

    /// Whether the Node should pass the health checks while it is a member.
    pub(super) fn should_pass(&self, state: &NodeState) -> bool {
        let node = &state.node;
        let has_pod = || self.endpoints.is_none_or(|all| all.nodes.contains(&node.name));
        node.backend
            && !self.skips_nodes
            && state.is_initialised
            && (!self.is_local() || has_pod())
            && (self.filter)(node)
    }

    fn rank(&self, state: &NodeState) -> Rank {
        match self.results.and_then(|results| results.get(&state.node.name)) {
            _ if !state.is_ready || !self.should_pass(state) => Rank::CannotServe,
            Some(None) => Rank::Healthy,
            _ => Rank::Member,
        }
    }

    /// The marked Nodes that the load balancer must keep. `kept` is the previous result, and
    /// `is_out` says whether a marked Node is already being removed.
    ///
    /// The best marked Node is kept if it ranks above every unmarked Node. So it stays until its
    /// replacement is healthy, and is added again if the replacement fails.
    pub fn last_serving(
        &self,
        kept: &BTreeSet<String>,
        is_out: impl Fn(&str) -> bool,
        awaits_results: bool,
    ) -> BTreeSet<String> {
        let marked = self.nodes.iter().filter(|(_, state)| state.mark.is_some());
        let rank = |name: &str, state| match self.rank(state) {
            Rank::CannotServe => Rank::CannotServe,
            _ if is_out(name) => Rank::Removed,
            // An earlier process kept it, perhaps on health results that we have not read yet.
            _ if awaits_results && kept.contains(name) => Rank::Healthy,
            rank => rank,
        };
        let ranked =
            marked.clone().map(|(name, state)| (rank(name, state), kept.contains(name), name));
        let mut staying = self.nodes.values().filter(|state| state.mark.is_none());
        let best = ranked.max().filter(|&(best, ..)| {
            best > Rank::CannotServe && staying.all(|state| self.rank(state) < best)
        });
        // Without endpoints, any Node may have the last Pod. So only the autoscaler's taint, which
        // Go obeys too, removes a Node.
        let may_have_last_pod = marked.filter(|(name, state)| {
            self.is_blind()
                && rank(name, state) >= Rank::Member
                && (state.mark != Some(Mark::Autoscaler) || kept.contains(*name))
        });
        let best = best.map(|(.., name)| name);
        may_have_last_pod.map(|(name, _)| name).chain(best).cloned().collect()
    }

    /// Groups the targets that should be healthy by result. `kept` are the marked Nodes that stay.
    pub fn tally(&self, kept: &BTreeSet<String>) -> Tally<'a> {
        let mut tally = Tally {
            is_blind: self.is_blind(),
            lacks_endpoints: self.endpoints.is_some_and(|endpoints| !endpoints.any)
                && self.pods().next().is_none(),
            ..Tally::default()
        };
        for (name, state) in self.nodes {
            if (state.mark.is_some() && !kept.contains(name)) || !self.should_pass(state) {
                continue;
            }
            match self.results.and_then(|results| results.get(name)) {
                Some(None) => {
                    tally.healthy += 1;
                    tally.has_stale_result |= !state.is_ready;
                }
                Some(Some(failure)) => tally.failing.entry(failure).or_default().push(name),
                None if state.is_ready => tally.unchecked.push(name),
                None => {}
            }
        }
        // A Pod has an endpoint for each IP family, and only one of them is a target.
        let mut pods = BTreeMap::new();
        for endpoint in self.pods() {
            let result = self.results.and_then(|it| it.endpoints.get(&endpoint.address));
            let key = endpoint.pod.as_deref().ok_or(endpoint.address);
            let known: &mut Option<_> = pods.entry(key).or_default();
            *known = known.or(result);
        }
        for (name, result) in pods {
            let name = name.unwrap_or("an endpoint without a Pod");
            match result {
                Some(None) => tally.healthy += 1,
                Some(Some(failure)) => tally.failing.entry(failure).or_default().push(name),
                None => tally.unchecked.push(name),
            }
        }
        tally
    }
}

/// The health check results of the targets that should serve a Service.
#[derive(Default)]
pub struct Tally<'a> {
    pub healthy: usize,
    pub failing: BTreeMap<&'a Failure, Vec<&'a str>>,
    /// The cloud has no result for these.
    pub unchecked: Vec<&'a str>,
    pub lacks_endpoints: bool,
    /// Nodes without a Pod are counted too, and are expected to fail.
    is_blind: bool,
    /// Whether a Node that is not Ready still shows as healthy in the cloud.
    pub(super) has_stale_result: bool,
}

impl Tally<'_> {
    pub fn total(&self) -> usize {
        self.healthy + self.unchecked.len() + self.failing.values().map(Vec::len).sum::<usize>()
    }

    /// Whether some request can be served.
    pub fn serves(&self) -> bool {
        self.healthy > 0 && !self.lacks_endpoints
    }

    /// The `BackendsHealthy` condition.
    pub fn condition(&self) -> Condition {
        let healthy = self.healthy;
        let total = self.total();
        let count = format!("{healthy} of {total} targets are healthy");
        if self.lacks_endpoints {
            let message = "The Service has no ready endpoint. Check its selector and its Pods";
            return Condition::new(Some(false), "NoEndpoints", message);
        }
        if total == 0 {
            let message = "No Node behind the load balancer can serve the Service";
            return Condition::new(Some(false), "NoTargets", message);
        }
        if healthy == total || (self.is_blind && healthy > 0) {
            return Condition::new(Some(true), "Healthy", count);
        }
        let failing = self.failing.iter().rev().map(|(failure, names)| (names, &*failure.text));
        let unchecked = [(&self.unchecked, "not checked by the load balancer yet")];
        let groups = failing.chain(unchecked).filter(|(names, _)| !names.is_empty());
        let details: Vec<_> =
            groups.map(|(names, why)| format!("{} ({why})", some(names))).collect();
        let reason = if self.failing.keys().all(|failure| failure.state == TargetState::Starting) {
            "TargetsStarting"
        } else if healthy == 0 {
            "NoHealthyTarget"
        } else {
            "UnhealthyTargets"
        };
        Condition::new(
            Some(false),
            reason,
            format_args!("{count}. Not healthy: {}", details.join("; ")),
        )
    }
}

/// The first three names, and how many more there are.
pub(super) fn some(names: &[impl AsRef<str>]) -> String {
    let first: Vec<_> = names.iter().take(3).map(AsRef::as_ref).collect();
    match names.len() - first.len() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// Sets the Nodes in the provider's snapshot. Marked Nodes are set to `draining`.
pub fn set_nodes(
    cluster: &mut Cluster,
    nodes: &Nodes,
    last_serving: BTreeMap<Uid, BTreeSet<String>>,
) {
    let for_provider = |(name, state): (&String, &NodeState)| {
        let mut node = state.node.clone();
        if state.mark.is_some() {
            let node = Arc::make_mut(&mut node);
            node.draining = true;
            node.backend &= last_serving.values().any(|kept| kept.contains(name));
        }
        node
    };
    cluster.nodes = nodes.iter().map(for_provider).collect();
    cluster.last_serving = last_serving;
}
