//! The listeners that a Service's ports ask for.

use std::collections::BTreeSet;

use cloud_api::{Annotations, Error, Port, Protocol, Result, Service, Warning};

use super::Kind;
use crate::load_balancers::annotations::{self as a, strings};
use crate::load_balancers::external;

/// A placeholder port for a target group whose Pods use a named port. No traffic goes to it.
const NAMED_PORT: u16 = 1;
const ALPN_POLICIES: [&str; 5] =
    ["HTTP1Only", "HTTP2Only", "HTTP2Optional", "HTTP2Preferred", "None"];

/// One port, with the protocols on both sides of the load balancer in upper case.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::load_balancers) struct Listener {
    pub port: i32,
    pub protocol: String,
    /// With IP targets, the target port.
    pub node_port: i32,
    pub node_protocol: String,
    /// The default certificate.
    pub certificate: Option<String>,
}

impl Listener {
    pub fn carries(&self, transport: &str) -> bool {
        transports(&self.protocol).contains(&transport)
    }
}

/// A listener's or a target group's protocol, as security group rules spell it.
pub(in crate::load_balancers) fn transports(protocol: &str) -> &'static [&'static str] {
    match protocol {
        "UDP" => &["udp"],
        "TCP_UDP" => &["tcp", "udp"],
        _ => &["tcp"],
    }
}

/// What all TLS listeners share. `None` leaves a setting as it is.
#[derive(Clone, Debug)]
pub(in crate::load_balancers) struct Tls {
    pub policy: Option<String>,
    pub alpn: Option<String>,
    /// The certificates beside the default one.
    pub extra_certificates: BTreeSet<String>,
}

impl Tls {
    pub(super) fn of(annotations: Annotations, kind: Kind) -> Result<Self> {
        let mut all = strings(annotations, &a::CERTIFICATE).into_iter();
        let default = all.next();
        let extra_certificates: BTreeSet<_> =
            all.filter(|it| Some(it) != default.as_ref()).collect();
        if kind == Kind::Classic && !extra_certificates.is_empty() {
            let name = a::CERTIFICATE.name;
            let other = a::TYPE.name;
            return Err(Error::invalid(format!(
                "{name}: a {kind} takes one certificate; for several, set {other} to nlb"
            )));
        }
        let known = |text: &str| ALPN_POLICIES.contains(&text).then(|| text.to_owned());
        Ok(Self {
            policy: annotations.text(&a::TLS_POLICY).map(str::to_owned),
            alpn: if kind == Kind::Network { annotations.parse(&a::ALPN, known)? } else { None },
            extra_certificates,
        })
    }
}

/// One for each port number, in the order of the ports.
pub(super) fn of(
    service: &Service,
    kind: Kind,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<Listener>> {
    let annotations = Annotations::new(&service.annotations);
    let to_pods = external::has_ip_targets(service);
    let mut listeners = Vec::<Listener>::new();
    for port in &service.ports {
        check_protocol(port, kind)?;
        let behind = if to_pods { port.target_port.or(Some(NAMED_PORT)) } else { port.node_port };
        let Some(behind) = behind else {
            let why = format!("port {} has no node port, so it gets no listener", port.port);
            warnings.push(Warning::unmet("PortSkipped", why));
            continue;
        };
        let new = listener(annotations, kind, port, behind)?;
        let Some(twin) = listeners.iter_mut().find(|twin| twin.port == new.port) else {
            listeners.push(new);
            continue;
        };
        if twin.node_port != new.node_port {
            let field = if to_pods { "targetPort" } else { "nodePort" };
            return Err(Error::invalid(format!(
                "TCP and UDP on port {} share one listener, so give them the same {field}",
                port.port
            )));
        }
        if twin.certificate.is_some() || new.certificate.is_some() {
            return Err(Error::invalid(format!(
                "port {} carries UDP too, so it cannot end TLS; leave it out of {}",
                port.port,
                a::TLS_PORTS.name
            )));
        }
        twin.protocol = "TCP_UDP".into();
        twin.node_protocol = "TCP_UDP".into();
    }
    if listeners.is_empty() {
        return Err(Error::invalid("a load balancer needs a port that has a node port"));
    }
    Ok(listeners)
}

fn check_protocol(port: &Port, kind: Kind) -> Result<()> {
    match port.protocol {
        Protocol::Tcp => Ok(()),
        Protocol::Udp if kind == Kind::Network => Ok(()),
        Protocol::Udp => {
            Err(Error::invalid(format!("a {kind} does not carry UDP; set {} to nlb", a::TYPE.name)))
        }
        other => Err(Error::invalid(format!("AWS load balancers do not carry {other}"))),
    }
}

fn is_tls_port(annotations: Annotations, port: &Port) -> bool {
    let listed = annotations.list(&a::TLS_PORTS);
    let names = |item: &&str| *item == "*" || *item == port.name || item.parse() == Ok(port.port);
    listed.is_empty() || listed.iter().any(names)
}

/// The node port for an SSL health check: that of the first TLS port, with port 80 last.
pub(super) fn tls_node_port(service: &Service) -> Option<i32> {
    let annotations = Annotations::new(&service.annotations);
    let ports = service.ports.iter().filter(|port| port.node_port.is_some());
    let best = ports.min_by_key(|port| (!is_tls_port(annotations, port), port.port == 80));
    best?.node_port.map(i32::from)
}

fn listener(annotations: Annotations, kind: Kind, port: &Port, node_port: u16) -> Result<Listener> {
    let certificate = annotations.list(&a::CERTIFICATE).first().copied();
    let certificate =
        certificate.filter(|_| is_tls_port(annotations, port) && port.protocol == Protocol::Tcp);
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
