//! Invariant 4: compares which sources reach which backends of a Service before and after a write.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::{Endpoint, Impact, IpNet, Node, Service, Want};
use cloud_mocks::cloud::Balancer;

use super::{Layout, Violation, exemptions};

/// One Service before and after one write.
pub(super) struct Step<'a> {
    pub before: &'a [Balancer],
    pub after: &'a [Balancer],
    /// The specs whose settings may still be partly in the cloud.
    pub specs: &'a [Service],
    /// The specs that the write may have been planned for. The next field has the lists of Nodes.
    pub in_flight: &'a [Service],
    pub node_lists: &'a [Vec<Arc<Node>>],
    /// The lists of endpoints that the write may have been planned for.
    pub endpoints: &'a [Arc<[Endpoint]>],
    pub probes: Option<IpNet>,
    pub impact: fn(&Service, &Service) -> Impact,
    pub layout: Option<Layout>,
    pub may_be_emptied: bool,
    pub may_be_open: bool,
    pub may_lack_listener: bool,
}

fn has_port(service: &Service, port: u16) -> bool {
    service.ports.iter().any(|wanted| wanted.port == port)
}

/// Whether the spec allows `source` on `port`. An invalid Service allows none.
fn admits(service: &Service, port: u16, source: &str) -> bool {
    let inside = |range: &IpNet| source.parse::<IpNet>().is_ok_and(|s| range.contains(&s));
    let ranges = service.allowed_sources();
    has_port(service, port) && ranges.is_ok_and(|r| r.is_none_or(|r| r.iter().any(inside)))
}

fn sources(fronts: &[Balancer], port: u16) -> BTreeSet<&String> {
    fronts.iter().filter_map(|front| front.listeners.get(&port)).flat_map(|l| &l.sources).collect()
}

fn reached(fronts: &[Balancer], port: u16) -> BTreeSet<&String> {
    let listeners = fronts.iter().filter_map(|front| front.listeners.get(&port));
    listeners.flat_map(|listener| &listener.reachable).collect()
}

fn ports(fronts: &[Balancer]) -> BTreeSet<u16> {
    fronts.iter().flat_map(|front| front.listeners.keys().copied()).collect()
}

/// The first port of `spec` that has no listener, or admits a source that `spec` does not.
pub(super) fn mismatch(
    fronts: &[Balancer],
    spec: &Service,
    probes: Option<IpNet>,
) -> Option<String> {
    spec.ports.iter().map(|wanted| wanted.port).find_map(|port| {
        if !ports(fronts).contains(&port) {
            return Some(format!("port {port} has no listener"));
        }
        let is_stranger = |source: &&String| {
            !admits(spec, port, source) && !exemptions::is_health_check(probes, source)
        };
        let stranger = sources(fronts, port).into_iter().find(is_stranger)?;
        Some(format!("port {port} admits {stranger}"))
    })
}

impl Step<'_> {
    /// A write in flight cannot be cancelled, so it passes if it is right for any spec and any list
    /// of Nodes that it may have been planned for. Otherwise the violation for the newest is
    /// returned.
    pub fn judge(&self) -> Result<(), Violation> {
        if self.before == self.after {
            return Ok(());
        }
        self.admits_no_stranger()?;
        let mut verdict = Ok(());
        for spec in self.in_flight {
            for nodes in self.node_lists {
                verdict = self.breaks_nothing_in_layout(spec, nodes);
                if verdict.is_ok() {
                    return Ok(());
                }
            }
        }
        verdict
    }

    fn admits_no_stranger(&self) -> Result<(), Violation> {
        for port in ports(self.after) {
            for source in &sources(self.after, port) - &sources(self.before, port) {
                let is_excused = exemptions::is_health_check(self.probes, source)
                    || (self.may_be_open && source == "0.0.0.0/0");
                if !is_excused && !self.specs.iter().any(|spec| admits(spec, port, source)) {
                    return Err(Violation::new(4, format!("port {port} admits {source}")));
                }
            }
        }
        Ok(())
    }

    /// Whether an edit on the way to `spec` cannot avoid this disruption.
    fn may_cost(&self, spec: &Service, cost: Impact) -> bool {
        self.specs.iter().any(|old| (self.impact)(old, spec) == cost)
    }

    fn breaks_nothing_in_layout(
        &self,
        spec: &Service,
        nodes: &[Arc<Node>],
    ) -> Result<(), Violation> {
        let Some(layout) = self.layout else { return self.breaks_nothing(spec, nodes) };
        if self.specs.iter().any(|old| (layout.may_move)(old, spec)) {
            return Ok(());
        }
        let lists = self.endpoints.iter().map(|it| layout.nodes_for(self.specs, nodes, it));
        let verdicts = lists.map(|nodes| self.breaks_nothing(spec, &nodes));
        verdicts.reduce(Result::or).unwrap_or_else(|| self.breaks_nothing(spec, nodes))
    }

    fn breaks_nothing(&self, spec: &Service, nodes: &[Arc<Node>]) -> Result<(), Violation> {
        if spec.want == Want::Absent {
            return Ok(());
        }
        let broken = |what| Violation::new(if nodes.is_empty() { 5 } else { 4 }, what);
        let mut compared = vec![(self.before, self.after)];
        for old in self.before.iter().filter(|_| !self.may_cost(spec, Impact::ChangesAddress)) {
            let new = self.after.iter().find(|new| new.address == old.address);
            let new = new.ok_or_else(|| broken(format!("the address {} is gone", old.address)))?;
            compared.push((std::slice::from_ref(old), std::slice::from_ref(new)));
        }
        if self.may_cost(spec, Impact::InterruptsTraffic) {
            return Ok(());
        }
        for (before, after) in compared {
            for port in ports(before) {
                self.keeps_port(spec, nodes, port, before, after).map_err(broken)?;
            }
        }
        Ok(())
    }

    fn keeps_port(
        &self,
        spec: &Service,
        nodes: &[Arc<Node>],
        port: u16,
        before: &[Balancer],
        after: &[Balancer],
    ) -> Result<(), String> {
        // An invalid Service keeps the listeners that it has.
        let frozen = spec.allowed_sources().is_err();
        let wanted = frozen || has_port(spec, port);
        let complete = spec.ports.iter().all(|wanted| ports(after).contains(&wanted.port));
        if !ports(after).contains(&port) && (wanted || !(complete || self.may_lack_listener)) {
            return Err(format!("the listener on port {port} is gone too soon"));
        }
        if !wanted || (!nodes.is_empty() && nodes.iter().all(|node| !node.backend)) {
            return Ok(());
        }

        let is_backend =
            |name: &str| nodes.is_empty() || nodes.iter().any(|n| n.name == name && n.backend);
        let (old, new) = (reached(before, port), reached(after, port));
        let is_emptied = new.is_empty() && !self.may_be_emptied;
        // A Pod backend is named by its IP address. It must be removed once it terminates, even if
        // it is the last one.
        let must_stay = |name: &str| match name.parse() {
            Ok(address) => self.endpoints.iter().all(|endpoints| {
                endpoints.iter().any(|it| it.is_target() && it.address == address)
            }),
            Err::<std::net::IpAddr, _>(_) => is_emptied || is_backend(name),
        };
        if let Some(name) = old.difference(&new).find(|name| must_stay(name)) {
            return Err(format!("port {port} no longer reaches {name}"));
        }
        if (old.is_empty() || self.may_be_emptied) && exemptions::has_nobody_to_admit(after, port) {
            return Ok(());
        }

        let is_covered = |old: &str| {
            let covers = |new: &&String| match (old.parse::<IpNet>(), new.parse::<IpNet>()) {
                (Ok(old), Ok(new)) => new.contains(&old),
                _ => *new == old,
            };
            sources(after, port).iter().any(covers)
        };
        let must_stay = |old: &str| {
            (frozen && !exemptions::is_gap_in_a_restriction(&sources(before, port), old))
                || (admits(spec, port, old)
                    && !exemptions::is_outside_the_network(after, spec, old)
                    && !self.may_cost(spec, Impact::ChangesAddress))
        };
        match sources(before, port).iter().find(|old| must_stay(old) && !is_covered(old)) {
            Some(old) => Err(format!("port {port} no longer admits {old}")),
            None => Ok(()),
        }
    }
}
