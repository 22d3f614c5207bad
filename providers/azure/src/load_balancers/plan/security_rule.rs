//! One security rule. Its name follows from what it admits, so Services with the same sources
//! and ports share it and differ only in their destinations.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use cloud_api::{IpFamily, IpNet, Protocol, Service};
use md5::{Digest, Md5};
use serde_json::{Value, json};

use crate::arm::Json;
use crate::load_balancers::spec::{INTERNET, Spec};

const PREFIX: &str = "k8s-azure-lb";
const ANY: &str = "*";
pub(super) const PRIORITIES: RangeInclusive<u64> = 500..=4096;
const DESTINATIONS: [&str; 2] = ["destinationAddressPrefix", "destinationAddressPrefixes"];
const SOURCES: [&str; 2] = ["sourceAddressPrefix", "sourceAddressPrefixes"];
const PORTS: [&str; 2] = ["destinationPortRange", "destinationPortRanges"];

/// A rule without its destinations and priority. Its lists are sorted as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub name: String,
    pub allow: bool,
    pub protocol: String,
    pub sources: BTreeSet<String>,
    pub ports: BTreeSet<String>,
}

impl Shape {
    fn new(
        allow: bool,
        family: IpFamily,
        protocol: &str,
        sources: BTreeSet<String>,
        ports: BTreeSet<String>,
    ) -> Self {
        let hash =
            hex::encode(Md5::digest(format!("{protocol}_{}_{}", joined(&sources), joined(&ports))));
        let name = format!("{PREFIX}_{}_{family}_{hash}", if allow { "allow" } else { "deny" });
        Self { name, allow, protocol: protocol.into(), sources, ports }
    }

    pub(super) fn deny_all(family: IpFamily) -> Self {
        let (name, any) = (format!("{PREFIX}_deny-all_{family}"), BTreeSet::from([ANY.to_owned()]));
        Self { name, allow: false, protocol: ANY.into(), sources: any.clone(), ports: any }
    }

    /// Denies node ports. Kubernetes gives each number to one Service, whatever the protocol.
    pub(super) fn deny(family: IpFamily, ports: impl Iterator<Item = u64>) -> Self {
        let ports = ports.map(|port| port.to_string()).collect();
        Self::new(false, family, ANY, [ANY.to_owned()].into(), ports)
    }

    pub(super) fn denies_all(&self) -> bool {
        !self.allow && self.ports.contains(ANY)
    }

    /// The allow rules that the Service needs for one family.
    pub(super) fn allows(service: &Service, spec: &Spec, family: IpFamily) -> Vec<Self> {
        let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
        for port in &service.ports {
            let protocol = match port.protocol {
                Protocol::Tcp => "Tcp",
                Protocol::Udp => "Udp",
                _ => ANY,
            };
            let number = if spec.floating_ip { Some(port.port) } else { port.node_port };
            if let Some(number) = number {
                ports.entry(protocol).or_default().insert(number.to_string());
            }
        }
        let ranges = spec.access.ranges.iter().filter(|range| IpFamily::of(range.addr()) == family);
        let tags = spec.access.service_tags.iter().map(|tag| BTreeSet::from([tag.clone()]));
        let sources =
            tags.chain([ranges.map(ToString::to_string).collect()]).filter(|s| !s.is_empty());
        let allows = sources.flat_map(|sources| {
            ports.iter().map(move |(protocol, ports)| {
                Self::new(true, family, protocol, sources.clone(), ports.clone())
            })
        });
        allows.collect()
    }

    pub(super) fn of(rule: &Value) -> Self {
        Self {
            name: rule.name().to_owned(),
            allow: rule.is("properties/access", "Allow"),
            protocol: rule.text("properties/protocol").to_owned(),
            sources: read(rule, SOURCES),
            ports: read(rule, PORTS),
        }
    }

    pub(super) fn family(&self) -> IpFamily {
        if self.name.to_lowercase().contains("_ipv6") { IpFamily::V6 } else { IpFamily::V4 }
    }

    /// Whether it is about one of these load balancer protocols and ports. Port 0 is all ports.
    pub(super) fn touches(&self, ports: &BTreeSet<(String, u64)>) -> bool {
        ports.iter().any(|(protocol, port)| {
            *port == 0
                || (self.ports.contains(&port.to_string())
                    && (!self.allow
                        || protocol == "all"
                        || self.protocol.eq_ignore_ascii_case(protocol)))
        })
    }

    /// Whether `other` admits all that this rule does.
    pub(super) fn is_within(&self, other: &Self) -> bool {
        let covered = |source: &String| {
            let inside = |wide: &String| match (source.parse::<IpNet>(), wide.parse::<IpNet>()) {
                (Ok(narrow), Ok(wide)) => wide.contains(&narrow),
                (_, Ok(wide)) => wide.prefix_len() == 0 && source == INTERNET,
                _ => source == wide,
            };
            other.sources.iter().any(inside)
        };
        self.allow
            && other.allow
            && self.protocol.eq_ignore_ascii_case(&other.protocol)
            && self.ports.is_subset(&other.ports)
            && self.sources.iter().all(covered)
    }

    pub(super) fn write(&self, rule: &mut Value) {
        rule.set("name", self.name.as_str());
        rule.set("properties/access", if self.allow { "Allow" } else { "Deny" });
        rule.set("properties/direction", "Inbound");
        rule.set("properties/protocol", self.protocol.as_str());
        rule.set("properties/sourcePortRange", ANY);
        write(rule, SOURCES, &self.sources, self.sources.len() == 1);
        write(rule, PORTS, &self.ports, self.denies_all());
    }
}

pub(crate) fn is_managed(rule: &Value) -> bool {
    rule.name().starts_with(PREFIX) && PRIORITIES.contains(&rule.number("properties/priority"))
}

pub(crate) fn destinations(rule: &Value) -> BTreeSet<String> {
    let tidy = |text: String| text.parse::<std::net::IpAddr>().map_or(text, |ip| ip.to_string());
    read(rule, DESTINATIONS).into_iter().map(tidy).collect()
}

pub(super) fn set_destinations(rule: &mut Value, destinations: &BTreeSet<String>) {
    write(rule, DESTINATIONS, destinations, destinations.len() == 1);
}

pub(super) fn joined(texts: &BTreeSet<String>) -> String {
    texts.iter().map(String::as_str).collect::<Vec<_>>().join(",")
}

/// Azure has each list in a singular and a plural field, and sends `[]` for an unused one.
fn read(rule: &Value, [one, many]: [&str; 2]) -> BTreeSet<String> {
    let properties = rule.at("properties");
    properties.filled(one).into_iter().chain(properties.texts(many)).map(str::to_owned).collect()
}

fn write(rule: &mut Value, [one, many]: [&str; 2], values: &BTreeSet<String>, singular: bool) {
    let (field, unused, value) =
        if singular { (one, many, json!(values.first())) } else { (many, one, json!(values)) };
    rule.unset(unused);
    rule.set(&format!("properties/{field}"), value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_hashes_the_ports_sorted_as_text() {
        let ports = ["80".to_owned(), "443".to_owned()].into();
        let shape = Shape::new(true, IpFamily::V4, "Tcp", [INTERNET.to_owned()].into(), ports);
        assert_eq!(shape.name, "k8s-azure-lb_allow_IPv4_556f7044ec033071ec0dfcf7cd85bc93");
    }
}
