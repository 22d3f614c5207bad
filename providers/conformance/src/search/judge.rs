//! The judge checks each write by what clients and other owners see before and after it, and each
//! report against the cloud's state.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Cluster, Endpoint, Impact, Ingress, Node, Service, Uid, Want};
use cloud_mocks::cloud::Balancer;
use cloud_mocks::inspect::{Facts, Inspect};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::traffic::{self, Step};
use super::{Layout, Violation, exemptions};

pub(super) type SharedJudge = Arc<Mutex<Judge>>;

/// What others own, which no write may change.
#[derive(Clone, Default)]
pub(super) struct Foreign {
    facts: Facts,
    /// The resources that others own entirely, so that nothing may be added to them either.
    resources: BTreeSet<String>,
}

fn resource(fact: &str) -> &str {
    fact.split_once(": ").map_or(fact, |(resource, _)| resource)
}

impl Foreign {
    /// Treats everything that `after` adds to `before` as foreign.
    pub fn added(before: &Facts, after: &Facts) -> Self {
        let facts = after - before;
        let old: BTreeSet<_> = before.iter().map(|fact| resource(fact)).collect();
        let new = facts.iter().map(|fact| resource(fact)).filter(|name| !old.contains(name));
        Self { resources: new.map(str::to_owned).collect(), facts }
    }

    fn contains(&self, fact: &str) -> bool {
        self.facts.contains(fact) || self.resources.contains(resource(fact))
    }
}

/// The part of [`Inspect`] that the judge uses, as a trait object.
trait Cloud: Send + Sync {
    fn facts(&self) -> Facts;
    fn fronts(&self, uid: &Uid) -> Vec<Balancer>;
    fn routes(&self) -> BTreeMap<String, String>;
    fn probe_range(&self) -> Option<cloud_api::IpNet>;
}

impl<C: Inspect> Cloud for C {
    fn facts(&self) -> Facts {
        Inspect::facts(self)
    }

    fn fronts(&self, uid: &Uid) -> Vec<Balancer> {
        Inspect::fronts(self, uid.as_str())
    }

    fn routes(&self) -> BTreeMap<String, String> {
        cloud_mocks::cloud::MockCloud::routes(self)
    }

    fn probe_range(&self) -> Option<cloud_api::IpNet> {
        Inspect::probe_range(self)
    }
}

/// The history of one Service since the controllers were last idle.
#[derive(Default)]
struct Record {
    /// The specs that it has had, the oldest first.
    specs: Vec<Service>,
    /// The index of the first spec for which a write may still be in flight.
    first_in_flight: usize,
    /// The endpoints for which a write may still be in flight, the oldest first.
    endpoints: Vec<Arc<[Endpoint]>>,
    fronts: Vec<Balancer>,
}

pub(super) struct Judge {
    cloud: Arc<dyn Cloud>,
    /// The disruption that a change from one spec to another is allowed to cause.
    impact: fn(&Service, &Service) -> Impact,
    pub layout: Option<Layout>,
    pub read_lag: Duration,
    pub foreign: Foreign,
    /// When each machine that exists was launched, by the name of its Node.
    pub machines: BTreeMap<String, Instant>,
    /// When a process last replaced one that had been working.
    pub took_over: Option<Instant>,
    /// When somebody else last terminated a machine or changed a resource of ours.
    pub outside_edit: Option<Instant>,
    /// When somebody else last opened a firewall of ours to all.
    pub opened: Option<Instant>,
    /// When somebody else last deleted listeners of ours.
    pub listeners_dropped: Option<Instant>,
    pub is_tampered_with: bool,
    records: BTreeMap<Uid, Record>,
    /// The lists of Nodes for which a write may still be in flight, the oldest first.
    node_lists: Vec<Vec<Arc<Node>>>,
    routes: BTreeMap<String, String>,
    /// The first violation found.
    pub violation: Option<Violation>,
}

impl Judge {
    pub fn new(cloud: Arc<impl Inspect>, impact: fn(&Service, &Service) -> Impact) -> Self {
        Self {
            cloud,
            impact,
            layout: None,
            read_lag: Duration::ZERO,
            foreign: Foreign::default(),
            machines: BTreeMap::new(),
            took_over: None,
            outside_edit: None,
            opened: None,
            listeners_dropped: None,
            is_tampered_with: false,
            records: BTreeMap::new(),
            node_lists: Vec::new(),
            routes: BTreeMap::new(),
            violation: None,
        }
    }

    pub fn report(&mut self, invariant: u8, what: String) {
        self.violation.get_or_insert(Violation::new(invariant, what));
    }

    /// Records edits in the cluster. If the controllers were idle, no write for an earlier spec or
    /// list of Nodes is in flight, and the cloud's state comes from the last spec alone.
    pub fn cluster_changed(&mut self, cluster: &Cluster, was_quiet: bool) {
        let is_settled = was_quiet
            && !exemptions::may_rest_on_stale_reads(self.took_over, Instant::now(), self.read_lag);
        if is_settled {
            self.node_lists.clear();
        }
        if self.node_lists.last() != Some(&cluster.nodes) {
            self.node_lists.push(cluster.nodes.clone());
        }
        for service in cluster.services.values() {
            self.records.entry(service.uid.clone()).or_default();
        }
        for (uid, Record { specs, first_in_flight, endpoints, .. }) in &mut self.records {
            if is_settled {
                endpoints.drain(..endpoints.len().saturating_sub(1));
            }
            let newest = cluster.endpoints.get(uid).filter(|&it| endpoints.last() != Some(it));
            endpoints.extend(newest.cloned());
            if is_settled && specs.last().is_some_and(|last| last.allowed_sources().is_ok()) {
                specs.drain(..specs.len() - 1);
            }
            let mut spec = cluster.services.get(uid).map(|service| without_status(service));
            if spec.is_none() {
                spec = specs.last().cloned();
                spec.iter_mut().for_each(|deleted| deleted.want = Want::Absent);
            }
            if specs.last() != spec.as_ref() {
                specs.extend(spec);
            }
            if is_settled {
                *first_in_flight = specs.len() - 1;
            }
        }
    }

    /// Takes the cloud's current state as the baseline, after an edit that was not the provider's.
    pub fn look(&mut self) {
        for (uid, record) in &mut self.records {
            record.fronts = self.cloud.fronts(uid);
        }
        self.routes = self.cloud.routes();
    }

    /// Checks what has changed since the last baseline.
    pub fn judge(&mut self, cause: &str) {
        let mut theirs = self.cloud.facts();
        theirs.retain(|fact| self.foreign.contains(fact));
        let mut verdicts = vec![Violation::unless_same(3, &self.foreign.facts, &theirs)];
        let may_be_emptied =
            exemptions::may_not_know_of_outside_edit(self.outside_edit, self.read_lag);
        let may_be_open = exemptions::may_not_know_of_open_firewall(self.opened, self.read_lag);
        let may_lack_listener =
            exemptions::may_not_know_of_lost_listener(self.listeners_dropped, self.read_lag);
        for (uid, record) in &mut self.records {
            let before = std::mem::replace(&mut record.fronts, self.cloud.fronts(uid));
            let step = Step {
                before: &before,
                after: &record.fronts,
                specs: &record.specs,
                in_flight: &record.specs[record.first_in_flight..],
                node_lists: &self.node_lists,
                endpoints: &record.endpoints,
                probes: self.cloud.probe_range(),
                impact: self.impact,
                layout: self.layout,
                may_be_emptied,
                may_be_open,
                may_lack_listener,
            };
            verdicts.push(step.judge().map_err(|violation| violation.during(&record.specs[0])));
        }
        let before = std::mem::replace(&mut self.routes, self.cloud.routes());
        let lost = before.iter().filter(|(range, to)| self.routes.get(*range) != Some(to));
        verdicts.extend(lost.map(|(range, to)| self.may_lose_route(range, to)));
        if let Some(violation) = verdicts.into_iter().find_map(Result::err) {
            self.violation.get_or_insert(violation.during(format!("after {cause}")));
        }
    }

    fn may_lose_route(&self, range: &str, to: &str) -> Result<(), Violation> {
        let wants = |node: &Arc<Node>| {
            node.name == to && node.pod_cidrs.iter().any(|cidr| cidr.to_string() == range)
        };
        let mut listed = self.node_lists.iter().filter(|nodes| !nodes.is_empty());
        let invariant = if listed.clone().next().is_some() { 4 } else { 5 };
        if listed.any(|nodes| !nodes.iter().any(wants)) {
            return Ok(());
        }
        Err(Violation::new(invariant, format!("the route of {range} to {to} is gone")))
    }

    /// Ready must mean that each port has a listener, and that it allows no unwanted source.
    pub fn reported_ready(&mut self, service: &Service, began: Instant) {
        let newest = self.records.get(&service.uid).and_then(|record| record.specs.last());
        if newest != Some(&without_status(service))
            || self.is_tampered_with
            || exemptions::may_rest_on_stale_reads(self.took_over, began, self.read_lag)
        {
            return;
        }
        let fronts = self.cloud.fronts(&service.uid);
        if let Some(what) = traffic::mismatch(&fronts, service, self.cloud.probe_range()) {
            self.report(1, format!("{service} is reported Ready, and {what}"));
        }
    }

    /// A Service that moves is on no load balancer for a while, so only its status tells whether
    /// it has kept its address.
    pub fn addresses_reported(&mut self, service: &Service, new: &[Ingress]) {
        let Some(record) = self.records.get(&service.uid).filter(|_| self.layout.is_some()) else {
            return;
        };
        let costs_address = |new: &Service| {
            new.want == Want::Absent
                || record.specs.iter().any(|old| (self.impact)(old, new) == Impact::ChangesAddress)
        };
        let Some(lost) = service.ingress.iter().find(|old| !new.contains(old)) else { return };
        if !record.specs.iter().any(costs_address) {
            self.report(4, format!("{service} has lost the address {lost}"));
        }
    }

    pub fn finalizer_removed(&mut self, service: &Service) {
        let others = self.records.values().filter_map(|record| record.specs.last());
        let others: Vec<_> = others.filter(|other| other.uid != service.uid).collect();
        if exemptions::may_outlive_its_service(&others) {
            return;
        }
        let names = [service.uid.cloud_name(), service.to_string()];
        let mut left = self.cloud.facts();
        left.retain(|fact| names.iter().any(|n| fact.contains(n)) && !self.foreign.contains(fact));
        if !left.is_empty() {
            self.report(2, format!("{service} is reported gone, and has left {left:#?}"));
        }
    }

    pub fn drift_reported(&mut self, service: &Service, message: &str) {
        if !self.is_tampered_with {
            self.report(1, format!("nobody else has touched {service}, and: {message}"));
        }
    }

    pub fn reported_gone(&mut self, node: &str, began: Instant) {
        let Some(&launched) = self.machines.get(node) else { return };
        if !exemptions::is_too_young_to_show(launched, began, self.read_lag) {
            self.report(5, format!("{node} exists and is reported gone"));
        }
    }
}

fn without_status(service: &Service) -> Service {
    let mut spec = service.clone();
    spec.ingress.clear();
    spec
}
