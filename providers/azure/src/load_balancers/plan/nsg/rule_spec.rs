//! An NSG rule without its destinations. Its name is a hash of what it allows, so Services with the
//! same sources and ports share one rule.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use cloud_api::{IpFamily, IpNet, Protocol, Service};
use md5::{Digest, Md5};

use crate::load_balancers::plan::rule::Route;
use crate::load_balancers::spec::{INTERNET, Spec};
use crate::resource::load_balancer::TransportProtocol;
use crate::resource::nsg::SecurityRule;
use crate::resource::{Name, Resource};

const PREFIX: &str = "k8s-azure-lb";
const ANY: &str = "*";
pub(super) const PRIORITIES: RangeInclusive<u32> = 500..=4096;

/// Its lists are sorted as text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct RuleSpec {
    pub name: Name,
    pub allow: bool,
    pub protocol: Name,
    pub sources: BTreeSet<String>,
    pub ports: BTreeSet<String>,
}

impl RuleSpec {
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
        Self { name: name.into(), allow, protocol: protocol.into(), sources, ports }
    }

    pub(super) fn deny_all(family: IpFamily) -> Self {
        let name = format!("{PREFIX}_deny-all_{family}").into();
        let any = BTreeSet::from([ANY.to_owned()]);
        Self { name, allow: false, protocol: ANY.into(), sources: any.clone(), ports: any }
    }

    /// Denies node ports for all protocols, since Kubernetes gives each number to one Service.
    pub(super) fn deny(family: IpFamily, ports: impl Iterator<Item = u16>) -> Self {
        let ports = ports.map(|port| port.to_string()).collect();
        Self::new(false, family, ANY, [ANY.to_owned()].into(), ports)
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

    pub(super) fn of(rule: &Resource<SecurityRule>) -> Self {
        Self {
            name: rule.name.clone(),
            allow: rule.access.is("Allow"),
            protocol: rule.protocol.clone(),
            sources: rule.sources(),
            ports: rule.ports(),
        }
    }

    pub(super) fn write(&self, rule: &mut Resource<SecurityRule>) {
        rule.name = self.name.clone();
        rule.access = if self.allow { "Allow" } else { "Deny" }.into();
        rule.direction = "Inbound".into();
        rule.protocol = self.protocol.clone();
        rule.source_port_range = ANY.into();
        rule.set_sources(&self.sources);
        rule.set_ports(&self.ports);
    }

    pub(super) fn denies_all(&self) -> bool {
        !self.allow && self.ports.contains(ANY)
    }

    pub(super) fn family(&self) -> IpFamily {
        if self.name.key().contains("_ipv6") { IpFamily::V6 } else { IpFamily::V4 }
    }

    /// Whether the rule applies to the route's traffic to `port`. Port 0 is all ports.
    pub(super) fn touches(&self, route: &Route, port: u16) -> bool {
        let same_protocol = match route.protocol {
            TransportProtocol::Tcp => self.protocol.is("Tcp"),
            TransportProtocol::Udp => self.protocol.is("Udp"),
            _ => true,
        };
        port == 0 || ((same_protocol || !self.allow) && self.ports.contains(&port.to_string()))
    }

    pub(super) fn touches_node_port(&self, route: &Route) -> bool {
        route.node_port().is_some_and(|port| self.touches(route, port))
    }

    /// Whether `other` allows everything that this rule does.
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
            && self.protocol == other.protocol
            && self.ports.is_subset(&other.ports)
            && self.sources.iter().all(covered)
    }
}

/// Whether we or the Go controller created the rule, under the current naming scheme.
pub(crate) fn is_managed(rule: &Resource<SecurityRule>) -> bool {
    rule.name.starts_with(PREFIX) && PRIORITIES.contains(&rule.priority)
}

pub(super) fn joined(texts: &BTreeSet<String>) -> String {
    texts.iter().map(String::as_str).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_name_hashes_the_ports_sorted_as_text() {
        let ports = ["80".to_owned(), "443".to_owned()].into();
        let rule_spec =
            RuleSpec::new(true, IpFamily::V4, "Tcp", [INTERNET.to_owned()].into(), ports);
        assert_eq!(&*rule_spec.name, "k8s-azure-lb_allow_IPv4_556f7044ec033071ec0dfcf7cd85bc93");
    }
}
