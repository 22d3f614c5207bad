//! Load balancing rules: what a port's rule is, and when an observed one differs.

use azure_mgmt_network::models::{
    LoadBalancingRulePropertiesFormat, SubResource, TransportProtocol,
};
use cloud_api::{Action, Change, Impact, IpFamily, Protocol};
use serde_json::{Value, json};

use super::children::{Children, differ_in_any_case};
use super::{Side, Task, names, session_affinity};
use crate::arm::{Json, from_model, name_of};
use crate::config::Config;
use crate::load_balancers::spec::{Listener, Spec, Stack};

pub(super) const KIND: &str = "load balancing rule";

/// The IDs of what a rule connects.
pub(super) struct Ends {
    pub frontend: String,
    pub pool: String,
    pub probe: Option<String>,
}

pub(super) fn wanted(
    config: &Config,
    task: &Task,
    spec: &Spec,
    stack: &Stack,
    listener: &Listener,
    ends: Ends,
) -> Value {
    let port = &listener.port;
    let protocol = match port.protocol {
        Protocol::Tcp if !spec.ha_ports => TransportProtocol::Tcp,
        Protocol::Udp if !spec.ha_ports => TransportProtocol::Udp,
        _ => TransportProtocol::All,
    };
    // Azure has no floating IP for internal IPv6.
    let internal_v6 = spec.side == Side::Internal && stack.family == IpFamily::V6;
    let floating = !internal_v6 && (spec.floating_ip || spec.ha_ports);
    let (frontend_port, backend_port) = match (spec.ha_ports, floating) {
        (true, _) => (0, 0),
        (_, true) => (port.port, port.port),
        _ => (port.port, port.node_port.unwrap_or_default()),
    };
    let resets = spec.ha_ports || protocol == TransportProtocol::Tcp;
    let reference = |id| SubResource { id: Some(id) };
    let properties = LoadBalancingRulePropertiesFormat {
        frontend_ip_configuration: Some(reference(ends.frontend)),
        backend_address_pool: Some(reference(ends.pool)),
        probe: ends.probe.map(reference),
        load_distribution: Some(session_affinity::load_distribution(task.service.affinity)),
        backend_port: Some(backend_port.into()),
        idle_timeout_in_minutes: Some(spec.idle_minutes.into()),
        enable_floating_ip: Some(floating),
        enable_tcp_reset: resets.then_some(spec.tcp_reset),
        disable_outbound_snat: Some(config.disable_outbound_snat),
        ..LoadBalancingRulePropertiesFormat::new(protocol, frontend_port.into())
    };
    let name = names::rule(&task.prefix, spec, stack, port.protocol, port.port);
    json!({ "name": name, "properties": from_model(&properties) })
}

pub(super) fn settle(rules: &mut Children, wanted: &Value) -> Option<Change> {
    rules.settle(KIND, wanted, &["probe", "backendAddressPools", "enableTcpReset"], differences)
}

fn differences(mut change: Change, old: &Value, new: &Value) -> Change {
    let created = change.action == Action::Create;
    for field in ["protocol", "frontendIPConfiguration", "backendAddressPool"] {
        change = differ_in_any_case(change, field, old, new);
    }
    for field in ["frontendPort", "backendPort"] {
        let old = if created { String::new() } else { old.number(field).to_string() };
        change = change.field(field, old, new.number(field));
    }
    if !created {
        change = change.field(
            "enableFloatingIP",
            old.flag("enableFloatingIP"),
            new.flag("enableFloatingIP"),
        );
        if !change.fields.is_empty() {
            change = change.impact(Impact::InterruptsTraffic);
        }
        for field in ["enableTcpReset", "disableOutboundSnat"] {
            if !new.at(field).is_null() {
                change = change.field(field, old.flag(field), new.flag(field));
            }
        }
    }
    let idle = "idleTimeoutInMinutes";
    change = change.field(idle, old.at(idle).as_u64().unwrap_or(4), new.number(idle));
    session_affinity::compare(differ_in_any_case(change, "probe", old, new), old, new)
}

pub(super) fn frontend_name(rule: &Value) -> &str {
    name_of(rule.text("properties/frontendIPConfiguration/id"))
}

/// Whether `other`, a rule, NAT rule or NAT pool, takes the port of `rule`.
pub(super) fn clashes(rule: &Value, other: &Value) -> bool {
    if !frontend_name(rule).eq_ignore_ascii_case(frontend_name(other)) {
        return false;
    }
    let (rule, other) = (rule.at("properties"), other.at("properties"));
    let port = rule.number("frontendPort");
    let range = other.number("frontendPortRangeStart")..=other.number("frontendPortRangeEnd");
    let same_port = other.at("frontendPort") == port || (port > 0 && range.contains(&port));
    let any = rule.is("protocol", "All") || other.is("protocol", "All");
    same_port && (any || other.is("protocol", rule.text("protocol")))
}
