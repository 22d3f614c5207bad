//! What a Service asks for, parsed and validated.

mod addresses;
mod exposure;
mod lint;
mod listeners;

use std::collections::BTreeMap;
use std::fmt;

use cloud_api::{Affinity, Annotations, Error, Result, Service, Tags, TrafficPolicy, Warning};

pub(super) use self::addresses::Addresses;
pub(super) use self::exposure::{EVERYONE, EVERYONE_V6, Exposure};
pub(super) use self::lint::warn_ignored;
pub(super) use self::listeners::{Listener, Tls, transports};
use super::annotations::{self as a, pairs, strings};
use super::attributes::{self, Attributes};
use super::external::{self, External};
use super::probe::Probe;
use crate::config::Config;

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

#[derive(Clone, Debug)]
pub(super) struct Spec {
    pub kind: Kind,
    /// What only a Service of aws-load-balancer-controller has.
    pub external: Option<External>,
    pub exposure: Exposure,
    pub addresses: Addresses,
    /// IDs and names; empty if they are to be discovered.
    pub subnets: Vec<String>,
    pub user_tags: Tags,
    pub listeners: Vec<Listener>,
    pub tls: Tls,
    /// The groups to use in place of our own.
    pub groups: Vec<String>,
    pub extra_groups: Vec<String>,
    /// Classic only. For a target group it is an attribute.
    pub proxy_protocol: bool,
    pub attributes: Attributes,
    /// By the listener's port. A port without any is left out.
    pub target_attributes: BTreeMap<i32, Attributes>,
    pub probe: Probe,
}

/// The ports of the Nodes that Kubernetes has given to the Service.
pub(super) fn node_ports(service: &Service) -> impl Iterator<Item = i32> {
    let health_check = match service.traffic_policy {
        TrafficPolicy::Local { health_check_port } => Some(health_check_port),
        _ => None,
    };
    service.ports.iter().filter_map(|port| port.node_port).chain(health_check).map(i32::from)
}

impl Spec {
    pub fn of(service: &Service, config: &Config, warnings: &mut Vec<Warning>) -> Result<Self> {
        let annotations = Annotations::new(&service.annotations);
        let is_external = external::is_selected(service);
        let is_network = is_external || annotations.raw(&a::TYPE) == Some("nlb");
        let kind = if is_network { Kind::Network } else { Kind::Classic };
        warnings.extend(lint::of(service, kind));
        if !is_external {
            refuse_unsupported(service, kind)?;
        }
        let listeners = listeners::of(service, kind, warnings)?;
        let addresses = Addresses::of(service, kind, &listeners)?;
        let mut spec = Self {
            kind,
            external: is_external
                .then(|| External::of(service, &listeners, warnings))
                .transpose()?,
            exposure: Exposure::of(service, addresses.is_dual_stack(), warnings)?,
            addresses,
            subnets: strings(annotations, &a::SUBNETS),
            user_tags: pairs(annotations, &a::TAGS),
            tls: Tls::of(annotations, kind)?,
            groups: strings(annotations, &a::GROUPS),
            extra_groups: Vec::new(),
            proxy_protocol: false,
            attributes: attributes::of_balancer(annotations, kind)?,
            target_attributes: attributes::of_target_groups(service, &listeners)?,
            probe: Probe::of(service, kind, config, warnings)?,
            listeners,
        };
        if let Some(blank) = annotations.raw(&a::SUBNETS).filter(|_| spec.subnets.is_empty()) {
            return Err(a::SUBNETS.refuse(blank));
        }
        if is_external {
            spec.attributes = external::attributes(annotations, spec.attributes);
        }
        if kind == Kind::Classic {
            spec.proxy_protocol = attributes::proxies_all_ports(annotations)?;
            spec.extra_groups = strings(annotations, &a::EXTRA_GROUPS);
            if spec.groups.is_empty() {
                spec.groups.extend(config.classic_group.clone());
            }
            if spec.probe.protocol == "SSL" && annotations.text(&a::PROBE_PORT).is_none() {
                spec.probe.port = spec.probe.port.or(listeners::tls_node_port(service));
            }
        }
        Ok(spec)
    }

    /// Whether the listener's targets see the client IP.
    pub fn shows_clients(&self, listener: &Listener) -> bool {
        let is_ip = self.external.as_ref().is_some_and(|external| external.ip_targets);
        let attributes = self.target_attributes.get(&listener.port);
        let asked = attributes.and_then(|all| all.get(attributes::CLIENT_IP));
        listener.carries("udp") || asked.map_or(!is_ip, |value| value != "false")
    }

    /// Whether some client IPs are hidden behind the load balancer's own addresses. A dual-stack
    /// NLB translates clients of the other IP family.
    pub fn hides_clients(&self) -> bool {
        self.addresses.is_dual_stack() || !self.listeners.iter().all(|it| self.shows_clients(it))
    }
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
