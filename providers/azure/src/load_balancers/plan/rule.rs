//! Load balancing rules: what a port's rule is, and when an observed one differs.

use cloud_api::{Action, Change, Impact, IpFamily, Part, Protocol};

use super::placing::Placed;
use super::task::Task;
use super::{names, session_affinity};
use crate::config::Config;
use crate::load_balancers::spec::{Listener, Spec, Stack};
use crate::resource::load_balancer::{LoadDistribution, Rule, TransportProtocol};
use crate::resource::{Id, Name, Reference, Resource, spelling};

pub(super) const KIND: &str = "load balancing rule";
const DEFAULT_IDLE_MINUTES: u16 = 4;

/// The traffic that a rule matches, and the port that it forwards to. Port 0 is all ports.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Route {
    pub protocol: TransportProtocol,
    pub port: u16,
    pub backend_port: u16,
    /// Packets keep the frontend's address as their destination.
    pub floating: bool,
}

impl Route {
    pub(super) fn of(rule: &Rule) -> Self {
        Self {
            protocol: rule.protocol.clone().unwrap_or(TransportProtocol::All),
            port: rule.frontend_port.unwrap_or_default(),
            backend_port: rule.backend_port.unwrap_or_default(),
            floating: rule.floating_ip.unwrap_or_default(),
        }
    }

    pub(super) fn wanted(spec: &Spec, stack: &Stack, listener: &Listener) -> Self {
        // Azure has no floating IP for internal IPv6.
        let can_float = !spec.internal || stack.family == IpFamily::V4;
        if spec.ha_ports {
            let protocol = TransportProtocol::All;
            return Self { protocol, port: 0, backend_port: 0, floating: can_float };
        }
        let port = &listener.port;
        let protocol = match port.protocol {
            Protocol::Tcp => TransportProtocol::Tcp,
            Protocol::Udp => TransportProtocol::Udp,
            _ => TransportProtocol::All,
        };
        let floating = can_float && spec.floating_ip;
        let backend_port = if floating { port.port } else { port.node_port.unwrap_or_default() };
        Self { protocol, port: port.port, backend_port, floating }
    }

    /// The node port that traffic goes to, unless the rule uses floating IP.
    pub(super) fn node_port(&self) -> Option<u16> {
        (!self.floating && self.backend_port > 0).then_some(self.backend_port)
    }
}

/// The fields that we manage, with Azure's defaults for absent ones.
#[derive(PartialEq)]
struct Settings {
    route: Route,
    frontend: Id,
    pool: Id,
    probe: Id,
    distribution: LoadDistribution,
    idle_minutes: u16,
    tcp_reset: bool,
    no_outbound_snat: bool,
}

impl Settings {
    fn of(rule: &Rule) -> Self {
        let route = Route::of(rule);
        let can_reset = route.protocol == TransportProtocol::Tcp || route.port == 0;
        Self {
            route,
            frontend: rule.frontend.id.clone(),
            pool: rule.pool.id.clone(),
            probe: rule.probe.id.clone(),
            distribution: session_affinity::observed(rule),
            idle_minutes: rule.idle_timeout_in_minutes.unwrap_or(DEFAULT_IDLE_MINUTES),
            tcp_reset: can_reset && rule.enable_tcp_reset == Some(true),
            no_outbound_snat: rule.disable_outbound_snat == Some(true),
        }
    }
}

pub(super) fn wanted(
    config: &Config,
    task: &Task,
    spec: &Placed,
    stack: &Stack,
    listener: &Listener,
    frontend: &Name,
    probe: Option<&Name>,
) -> Resource<Rule> {
    let route = Route::wanted(spec, stack, listener);
    let resets = spec.ha_ports || route.protocol == TransportProtocol::Tcp;
    let placement = &spec.placement;
    let rule = Rule {
        protocol: Some(route.protocol),
        frontend: Reference::to(&placement.frontend(frontend)),
        frontend_port: Some(route.port),
        pool: Reference::to(&placement.pool(&stack.pool)),
        backend_port: Some(route.backend_port),
        probe: probe.map(|name| Reference::to(&placement.probe(name))).unwrap_or_default(),
        load_distribution: Some(session_affinity::load_distribution(task.service.affinity)),
        idle_timeout_in_minutes: Some(spec.idle_minutes.into()),
        floating_ip: Some(route.floating),
        enable_tcp_reset: resets.then_some(spec.tcp_reset),
        disable_outbound_snat: Some(config.disable_outbound_snat),
        ..Rule::default()
    };
    let port = &listener.port;
    Resource::new(names::rule(task.prefix(), spec, stack, port.protocol, port.port), rule)
}

pub(super) fn differs(old: &Rule, new: &Rule) -> bool {
    Settings::of(old) != Settings::of(new)
}

pub(super) fn describe(old: Option<&Resource<Rule>>, new: &Resource<Rule>) -> Change {
    let name = new.name.clone();
    let new = Settings::of(new);
    let Some(old) = old.map(|old| Settings::of(old)) else {
        return Change::new(Action::Create, KIND, name)
            .part(Part::Listener)
            .field("protocol", "", spelling(&new.route.protocol))
            .field("frontendIPConfiguration", "", new.frontend.last())
            .field("backendAddressPool", "", new.pool.last())
            .field("frontendPort", "", new.route.port)
            .field("backendPort", "", new.route.backend_port)
            .field("idleTimeoutInMinutes", DEFAULT_IDLE_MINUTES, new.idle_minutes)
            .field("probe", "", new.probe.last())
            .field(session_affinity::FIELD, "", spelling(&new.distribution));
    };
    let link = |change: Change, field, old: &Id, new: &Id| {
        if old == new { change } else { change.field(field, old.last(), new.last()) }
    };
    let reroutes = old.route != new.route || old.frontend != new.frontend || old.pool != new.pool;
    let mut change = Change::new(Action::Update, KIND, name)
        .part(Part::Listener)
        .impact(if reroutes { Impact::InterruptsTraffic } else { Impact::None })
        .field("protocol", spelling(&old.route.protocol), spelling(&new.route.protocol));
    change = link(change, "frontendIPConfiguration", &old.frontend, &new.frontend);
    change = link(change, "backendAddressPool", &old.pool, &new.pool)
        .field("frontendPort", old.route.port, new.route.port)
        .field("backendPort", old.route.backend_port, new.route.backend_port)
        .field("enableFloatingIP", old.route.floating, new.route.floating)
        .field("enableTcpReset", old.tcp_reset, new.tcp_reset)
        .field("disableOutboundSnat", old.no_outbound_snat, new.no_outbound_snat)
        .field("idleTimeoutInMinutes", old.idle_minutes, new.idle_minutes);
    let [was, is] = [&old, &new].map(|settings| spelling(&settings.distribution));
    link(change, "probe", &old.probe, &new.probe).field(session_affinity::FIELD, was, is)
}

/// Whether `other`, a rule, NAT rule or NAT pool, conflicts with the port of `rule`.
pub(super) fn clashes(rule: &Rule, other: &Rule) -> bool {
    let port = rule.frontend_port.unwrap_or_default();
    let range = other.frontend_port_range_start.zip(other.frontend_port_range_end);
    let same_port = other.frontend_port == Some(port)
        || range.is_some_and(|(first, last)| port > 0 && (first..=last).contains(&port));
    let any = [&rule.protocol, &other.protocol].contains(&&Some(TransportProtocol::All));
    same_port && rule.frontend.id == other.frontend.id && (any || rule.protocol == other.protocol)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn rule(more: Value) -> Resource<Rule> {
        let mut json = json!({ "protocol": "Tcp", "frontendPort": 80, "probe": { "id": "/a/B" } });
        json.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        Resource::parse(json!({ "name": "r", "properties": json })).unwrap()
    }

    #[test]
    fn only_the_fields_that_we_manage_make_a_difference() {
        for (more, expected) in [
            (json!({ "loadDistribution": "Default", "idleTimeoutInMinutes": 4 }), false),
            (json!({ "enableTcpReset": false, "probe": { "id": "/A/b" }, "novel": 1 }), false),
            (json!({ "loadDistribution": "SourceIP" }), true),
            (json!({ "enableTcpReset": true }), true),
            (json!({ "probe": null }), true),
        ] {
            assert_eq!(differs(&rule(json!({})), &rule(more.clone())), expected, "{more}");
        }
    }

    #[test]
    fn a_nat_rule_or_pool_takes_a_port_too() {
        let range = json!({ "frontendPort": null, "frontendPortRangeStart": 70, "frontendPortRangeEnd": 90 });
        for (other, expected) in [
            (range, true),
            (json!({ "protocol": "All" }), true),
            (json!({ "protocol": "Udp" }), false),
            (json!({ "frontendIPConfiguration": { "id": "/other" } }), false),
        ] {
            assert_eq!(clashes(&rule(json!({})), &rule(other.clone())), expected, "{other}");
        }
    }
}
