//! The fake's load balancers, NSG and routes, for a data plane.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;
use serde_json::Value;

use super::MockAzure;
use super::document::{both, children, key, text};
use super::store::Store;
use crate::forwarding::{
    Backend, BackendState, Delivery, Firewall, FirewallRule, Frontend, HealthCheck, MockNetwork,
};

fn virtual_network() -> Ipv4Net {
    "10.224.0.0/12".parse().unwrap()
}

fn port(value: &Value) -> u16 {
    value.as_u64().expect("a port") as u16
}

/// An IPv4 range, a single address or `*`.
fn range(prefix: &str) -> Option<Ipv4Net> {
    if prefix == "*" {
        return Some(Ipv4Net::default());
    }
    prefix.parse().ok().or_else(|| prefix.parse::<Ipv4Addr>().ok().map(Ipv4Net::from))
}

fn covers_port(ports: &str, port: u16) -> bool {
    let (from, to) = ports.split_once('-').unwrap_or((ports, ports));
    ports == "*" || (from.parse().unwrap()..=to.parse().unwrap()).contains(&port)
}

fn health_check(probe: &Value) -> HealthCheck {
    let interval = Duration::from_secs(probe["intervalInSeconds"].as_u64().unwrap_or(15));
    // Azure ignores `numberOfProbes`.
    let threshold = probe["probeThreshold"].as_u64().unwrap_or(1) as u32;
    HealthCheck {
        port: port(&probe["port"]),
        path: (probe["protocol"] != "Tcp").then(|| text(&probe["requestPath"]).into()),
        highest_status: 200,
        interval,
        timeout: interval,
        healthy_threshold: threshold,
        unhealthy_threshold: threshold,
    }
}

impl Store {
    /// The inbound NSG rules for a TCP destination, each as whether it allows and its source. They
    /// are in priority order, followed by Azure's default rules.
    fn inbound_rules(&self, ip: Ipv4Addr, port: u16) -> Vec<(bool, String)> {
        let mut found = Vec::new();
        for rule in self.security_rules() {
            let properties = &rule["properties"];
            let mut destinations = both(rule, "destinationAddressPrefix").into_iter();
            if properties["direction"] != "Outbound"
                && ["Tcp", "*"].contains(&text(&properties["protocol"]))
                && destinations.any(|to| range(&to).is_some_and(|to| to.contains(&ip)))
                && both(rule, "destinationPortRange").iter().any(|ports| covers_port(ports, port))
            {
                let allow = properties["access"] == "Allow";
                found.extend(both(rule, "sourceAddressPrefix").into_iter().map(|s| (allow, s)));
            }
        }
        found.extend(["VirtualNetwork", "AzureLoadBalancer"].map(|tag| (true, tag.into())));
        found
    }

    fn firewall(&self, ip: Ipv4Addr, port: u16) -> Firewall {
        let rule = |(allow, source): (bool, String)| {
            let negated = source == "Internet";
            let is_tag = negated || source == "VirtualNetwork";
            let source = if is_tag { virtual_network() } else { range(&source)? };
            Some(FirewallRule { allow, source, negated })
        };
        self.inbound_rules(ip, port).into_iter().filter_map(rule).collect()
    }

    fn admits_probe(&self, ip: Ipv4Addr, port: u16) -> bool {
        let mut rules = self.inbound_rules(ip, port).into_iter();
        let first = rules.find(|(_, source)| ["AzureLoadBalancer", "*"].contains(&source.as_str()));
        first.is_some_and(|(allow, _)| allow)
    }

    fn frontend(&self, rule: &Value) -> Option<Frontend> {
        let configuration = self.find(&key(&rule["frontendIPConfiguration"]))?;
        let address: Ipv4Addr = self.address(configuration).parse().ok()?;
        let health_check = health_check(&self.find(&key(&rule["probe"]))?["properties"]);
        let floating = rule["enableFloatingIP"] == true;
        let backend_port = port(&rule["backendPort"]);
        let pool = key(&rule["backendAddressPool"]);
        let admin_states = self.admin_states(&pool);
        let backend = |ip: String| {
            let is_down = admin_states.get(ip.as_str()) == Some(&"Down");
            let ip = ip.parse().ok()?;
            Some(Backend {
                ip,
                state: if is_down { BackendState::Standby } else { BackendState::InService },
                firewall: self.firewall(if floating { address } else { ip }, backend_port),
                admits_probe: self.admits_probe(ip, health_check.port),
            })
        };
        Some(Frontend {
            address: address.to_string(),
            port: port(&rule["frontendPort"]),
            internal: configuration["properties"]["subnet"].is_object(),
            firewall: vec![FirewallRule::allow_all()],
            delivery: if floating {
                Delivery::FloatingIp
            } else {
                Delivery::Translated(backend_port)
            },
            source_affinity: text(&rule["loadDistribution"]).starts_with("SourceIP"),
            fails_open: false,
            backends: self.members(&pool).into_values().filter_map(backend).collect(),
            health_check,
            keeps_connections: true,
        })
    }
}

impl MockAzure {
    /// Makes the fake advertise `origin` as its address, for callers that reach it through a relay.
    pub fn set_origin(&self, origin: &str) {
        self.state().origin = origin.into();
    }
}

impl MockNetwork for MockAzure {
    fn network(&self) -> Ipv4Net {
        virtual_network()
    }

    fn frontends(&self) -> Vec<Frontend> {
        let store = &self.state().store;
        let rules = store.rules_of("").map(|rule| &rule["properties"]);
        rules.filter(|rule| rule["protocol"] == "Tcp").filter_map(|r| store.frontend(r)).collect()
    }

    fn next_hops(&self) -> BTreeMap<Ipv4Net, Ipv4Addr> {
        let store = &self.state().store;
        let hop = |route: &Value| {
            let route = &route["properties"];
            let range = text(&route["addressPrefix"]).parse().ok()?;
            Some((range, text(&route["nextHopIpAddress"]).parse().ok()?))
        };
        store.all("routeTables").flat_map(|t| children(t, "routes")).filter_map(hop).collect()
    }
}
