//! What a Service asks for, checked and typed.

use std::fmt;
use std::net::Ipv4Addr;

use cloud_api::{
    Affinity, Annotations, Error, IpFamily, IpNet, Port, Protocol, Result, Service, Setting, Tags,
    TrafficPolicy, Warning,
};

use super::annotations::{self as a, ANNOTATIONS, pairs};
use super::attributes::{self, Attributes};
use super::probe::Probe;
use crate::config::Config;

pub(super) const EVERYONE: &str = "0.0.0.0/0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Classic,
    Network,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Classic {
            "classic load balancer"
        } else {
            "network load balancer"
        })
    }
}

/// One port, with the protocols on both sides of the load balancer in upper case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Listener {
    pub port: i32,
    pub protocol: String,
    pub node_port: i32,
    pub node_protocol: String,
    pub certificate: Option<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Spec {
    pub kind: Kind,
    pub internal: bool,
    /// IDs and names; empty if they are to be discovered.
    pub subnets: Vec<String>,
    pub user_tags: Tags,
    pub listeners: Vec<Listener>,
    pub udp: bool,
    pub tls_policy: Option<String>,
    /// IPv4 ranges.
    pub sources: Vec<String>,
    /// The groups to use in place of our own.
    pub groups: Vec<String>,
    pub extra_groups: Vec<String>,
    pub proxy_protocol: bool,
    pub attributes: Attributes,
    pub target_attributes: Attributes,
    pub probe: Probe,
    pub eips: Vec<String>,
    pub private_ips: Vec<String>,
}

/// Whether aws-load-balancer-controller serves the Service.
pub(super) fn is_elsewhere(service: &Service) -> bool {
    matches!(Annotations::new(&service.annotations).raw(&a::TYPE), Some("external" | "nlb-ip"))
}

/// The ports of the Nodes that Kubernetes has given to the Service.
pub(super) fn node_ports(service: &Service) -> impl Iterator<Item = i32> {
    let health_check = match service.traffic_policy {
        TrafficPolicy::Local { health_check_port } => Some(health_check_port),
        _ => None,
    };
    service.ports.iter().filter_map(|port| port.node_port).chain(health_check).map(i32::from)
}

/// A warning for each of `settings` that is set, though `why` makes it idle.
pub(super) fn inert(annotations: Annotations, settings: &[Setting], why: &str) -> Vec<Warning> {
    let set = settings.iter().filter(|setting| annotations.text(setting).is_some());
    set.map(|s| Warning::new("IgnoredAnnotation", format!("{} has no effect: {why}", s.name)))
        .collect()
}

impl Spec {
    pub fn of(service: &Service, config: &Config, warnings: &mut Vec<Warning>) -> Result<Self> {
        let annotations = Annotations::new(&service.annotations);
        let list = |setting| annotations.list(setting).into_iter().map(str::to_owned).collect();
        let network = annotations.raw(&a::TYPE) == Some("nlb");
        let kind = if network { Kind::Network } else { Kind::Classic };
        warnings.extend(lint(annotations, kind, config));
        let udp = check_ports(service, kind)?;
        refuse_unsupported(service, kind)?;

        let mut spec = Self {
            kind,
            internal: annotations.raw(&a::INTERNAL).is_some_and(|v| !matches!(v, "" | "false")),
            subnets: list(&a::SUBNETS),
            user_tags: pairs(annotations, &a::TAGS),
            listeners: Vec::new(),
            udp,
            tls_policy: annotations.text(&a::TLS_POLICY).map(str::to_owned),
            sources: sources(service, warnings)?,
            groups: Vec::new(),
            extra_groups: list(&a::EXTRA_GROUPS),
            proxy_protocol: false,
            attributes: attributes::of_balancer(annotations, kind)?,
            target_attributes: attributes::of_target_groups(annotations, udp)?,
            probe: Probe::of(service, kind, config, warnings)?,
            eips: Vec::new(),
            private_ips: Vec::new(),
        };
        if let Some(blank) = annotations.raw(&a::SUBNETS).filter(|_| spec.subnets.is_empty()) {
            return Err(a::SUBNETS.refuse(blank));
        }
        if !network || config.managed_nlb_groups {
            spec.groups = list(&a::GROUPS);
        }
        if network {
            (spec.eips, spec.private_ips) = (list(&a::EIPS), list(&a::PRIVATE_IPS));
            if let Some(bad) = spec.private_ips.iter().find(|ip| ip.parse::<Ipv4Addr>().is_err()) {
                return Err(a::PRIVATE_IPS.refuse(bad));
            }
        } else {
            let all_ports = annotations.parse(&a::PROXY, |text| (text == "*").then_some(()))?;
            spec.proxy_protocol = all_ports.is_some();
            if spec.groups.is_empty() {
                spec.groups.extend(config.classic_group.clone());
            }
        }
        for port in &service.ports {
            match port.node_port {
                Some(node_port) => {
                    spec.listeners.push(listener(annotations, kind, port, node_port)?)
                }
                None => warnings.push(Warning::unmet(
                    "PortSkipped",
                    format!("port {} has no node port, so it gets no listener", port.port),
                )),
            }
        }
        if spec.listeners.is_empty() {
            return Err(Error::invalid("a load balancer needs a port that has a node port"));
        }
        if !spec.groups.is_empty() && !network && spec.sources != [EVERYONE] {
            let why = "the source ranges have no effect: the load balancer's security groups are \
                       yours, and are never edited";
            warnings.push(Warning::new("SourceRangesIgnored", why));
        }
        Ok(spec)
    }
}

/// Warns of annotations that do not do what they seem to.
fn lint(annotations: Annotations, kind: Kind, config: &Config) -> Vec<Warning> {
    let mut warnings = annotations.unknown(ANNOTATIONS, |name| name.starts_with(a::PREFIX));
    let idle = if kind == Kind::Classic { a::NETWORK_ONLY } else { a::CLASSIC_ONLY };
    warnings.extend(inert(annotations, idle, &format!("this is a {kind}")));
    if kind == Kind::Network && !config.managed_nlb_groups {
        warnings.extend(inert(annotations, &[a::GROUPS], "NLBSecurityGroupMode is not Managed"));
    }
    for (setting, usual, effect) in [
        (a::TYPE, &["nlb"][..], "this is a classic load balancer"),
        (a::INTERNAL, &["true", "false", EVERYONE], "it counts as true"),
        (a::BACKEND, &["http", "https", "ssl", "tcp"], "traffic is passed on as it is"),
    ] {
        if let Some(odd) = annotations.raw(&setting).filter(|v| !v.is_empty() && !usual.contains(v))
        {
            warnings
                .push(Warning::new("OddAnnotation", format!("{}; {effect}", setting.refuse(odd))));
        }
    }
    warnings
}

fn refuse_unsupported(service: &Service, kind: Kind) -> Result<()> {
    if service.affinity != Affinity::None {
        return Err(Error::invalid("spec.sessionAffinity must be None on AWS"));
    }
    if service.load_balancer_ip.as_ref().is_some_and(|ip| !ip.is_empty()) {
        let instead = a::EIPS.name;
        return Err(Error::invalid(format!(
            "spec.loadBalancerIP cannot be set on AWS; see {instead}"
        )));
    }
    let wrong = if kind == Kind::Classic { a::TARGET_ATTRIBUTES } else { a::EXTRA_GROUPS };
    match Annotations::new(&service.annotations).text(&wrong) {
        Some(_) => Err(Error::invalid(format!("{} cannot be set on a {kind}", wrong.name))),
        None => Ok(()),
    }
}

/// Whether the ports are UDP.
fn check_ports(service: &Service, kind: Kind) -> Result<bool> {
    let has = |protocol| service.ports.iter().any(|port| port.protocol == protocol);
    let why = match (has(Protocol::Tcp), has(Protocol::Udp)) {
        _ if has(Protocol::Sctp) => "AWS load balancers do not carry SCTP".into(),
        (true, true) => "the ports of one load balancer must be all TCP or all UDP".into(),
        (_, true) if kind == Kind::Classic => {
            format!("a {kind} does not carry UDP; set {} to nlb", a::TYPE.name)
        }
        (_, udp) => return Ok(udp),
    };
    Err(Error::invalid(why))
}

fn sources(service: &Service, warnings: &mut Vec<Warning>) -> Result<Vec<String>> {
    let ranges = service.allowed_sources()?;
    let is_v4 = |range: &&IpNet| matches!(range, IpNet::V4(_));
    if service.ip_families.contains(&IpFamily::V6) || !ranges.iter().flatten().all(|r| is_v4(&r)) {
        let why = "the load balancer has IPv4 addresses only, so no IPv6 client reaches it";
        warnings.push(Warning::new("IPv6NotServed", why));
    }
    Ok(match ranges {
        Some(ranges) => ranges.iter().filter(is_v4).map(IpNet::to_string).collect(),
        None => vec![EVERYONE.into()],
    })
}

fn listener(annotations: Annotations, kind: Kind, port: &Port, node_port: u16) -> Result<Listener> {
    let tls_ports = annotations.list(&a::TLS_PORTS);
    let names = |item: &&str| *item == "*" || *item == port.name || item.parse() == Ok(port.port);
    let listed = tls_ports.is_empty() || tls_ports.iter().any(names);
    let certificate =
        annotations.text(&a::CERTIFICATE).filter(|_| listed && port.protocol == Protocol::Tcp);
    let backend = annotations.text(&a::BACKEND).unwrap_or("tcp");
    let (protocol, node_protocol) = match (kind, certificate.is_some(), backend) {
        _ if port.protocol == Protocol::Udp => ("UDP", "UDP"),
        (Kind::Network, true, "ssl") => ("TLS", "TLS"),
        (Kind::Network, true, _) => ("TLS", "TCP"),
        (Kind::Classic, true, "tcp") => ("SSL", "TCP"),
        (Kind::Classic, true, "ssl") => ("SSL", "SSL"),
        (Kind::Classic, true, "http") => ("HTTPS", "HTTP"),
        (Kind::Classic, true, "https") => ("HTTPS", "HTTPS"),
        (Kind::Classic, true, other) => return Err(a::BACKEND.refuse(other)),
        (Kind::Classic, false, "http") => ("HTTP", "HTTP"),
        (_, false, _) => ("TCP", "TCP"),
    };
    Ok(Listener {
        port: port.port.into(),
        protocol: protocol.into(),
        node_port: node_port.into(),
        node_protocol: node_protocol.into(),
        certificate: certificate.map(str::to_owned),
    })
}
