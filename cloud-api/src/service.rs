//! A Kubernetes Service, reduced to what a load balancer needs.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::{Error, Labels, Result};

/// A Service's UID. Unlike its name, it is never reused.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uid(Arc<str>);

impl Uid {
    /// Wraps `metadata.uid`.
    pub fn new(uid: &str) -> Self {
        Self(uid.into())
    }

    /// The UID as Kubernetes wrote it.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The base name of the Service's cloud resources: `a` and the UID without its dashes, cut to
    /// 32 characters.
    pub fn cloud_name(&self) -> String {
        "a".chars().chain(self.0.chars().filter(|&c| c != '-')).take(32).collect()
    }

    /// Whether `name` has the form of a [cloud name](Self::cloud_name).
    pub fn is_cloud_name(name: &str) -> bool {
        name.len() == 32 && name.starts_with('a') && name.bytes().all(|b| b.is_ascii_hexdigit())
    }
}

impl fmt::Display for Uid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Whether a Service should have a load balancer. A missing Service never means "delete".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Want {
    /// It should have one.
    Present,
    /// It is being deleted or has another type now. Its other fields may be stale or invalid, and
    /// must not block the clean-up.
    Absent,
}

/// A port's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        })
    }
}

/// `spec.sessionAffinity`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Affinity {
    /// Any backend will do.
    None,
    /// A client address always reaches the same backend.
    ClientIp,
}

/// `spec.externalTrafficPolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TrafficPolicy {
    /// Every Node forwards traffic.
    Cluster,
    /// Only Nodes with an endpoint forward traffic. They report that at `/healthz` on this port.
    Local {
        /// `spec.healthCheckNodePort`.
        health_check_port: u16,
    },
}

/// An IP version. Exhaustive on purpose: providers match on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpFamily {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl IpFamily {
    /// The family of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

impl fmt::Display for IpFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::V4 { "IPv4" } else { "IPv6" })
    }
}

/// One entry of `spec.ports`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name; empty if it has none.
    pub name: String,
    /// Its protocol.
    pub protocol: Protocol,
    /// The port that clients connect to.
    pub port: u16,
    /// The port on each Node, unless `allocateLoadBalancerNodePorts` is off.
    pub node_port: Option<u16>,
    /// The port on each Pod, unless `targetPort` is a name.
    pub target_port: Option<u16>,
    /// `appProtocol`.
    pub app_protocol: Option<String>,
}

impl Port {
    /// An unnamed port.
    pub fn new(protocol: Protocol, port: u16, node_port: Option<u16>) -> Self {
        let target_port = Some(port);
        Self { name: String::new(), protocol, port, node_port, target_port, app_protocol: None }
    }
}

/// Where clients reach a load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ingress {
    /// An address.
    Ip(IpAddr),
    /// A DNS name.
    Hostname(String),
}

impl fmt::Display for Ingress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Hostname(name) => name.fmt(f),
        }
    }
}

/// A Service that has, had or wants a load balancer. It displays as `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Service {
    /// Its UID.
    pub uid: Uid,
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Whether it should have a load balancer.
    pub want: Want,
    /// Whether the user has paused all writes for it. A provider checks this when it starts on the
    /// Service, and returns [`crate::Report::paused`].
    pub paused: bool,
    /// Its annotations, as the user typed them. Read them through [`crate::Annotations`].
    pub annotations: BTreeMap<String, String>,
    /// Its labels.
    pub labels: Labels,
    /// The labels of its Namespace, if the provider
    /// [needs them](crate::LoadBalancers::needs_namespace_labels) and they are known.
    pub namespace_labels: Option<Labels>,
    /// `spec.selector`.
    pub selector: Labels,
    /// `spec.loadBalancerClass`. A provider sees only the class of its
    /// [`OtherController`](crate::OtherController), or any class if the Service is
    /// [`Want::Absent`].
    pub class: Option<String>,
    /// Its ports, in order.
    pub ports: Vec<Port>,
    /// Its session affinity.
    pub affinity: Affinity,
    /// Its external traffic policy.
    pub traffic_policy: TrafficPolicy,
    /// `spec.loadBalancerSourceRanges`, unchecked. See [`Service::allowed_sources`].
    pub source_ranges: Vec<String>,
    /// `spec.loadBalancerIP`, unchecked.
    pub load_balancer_ip: Option<String>,
    /// `spec.ipFamilies`, the primary one first.
    pub ip_families: Vec<IpFamily>,
    /// What its status says now.
    pub ingress: Vec<Ingress>,
}

impl Service {
    /// The annotation that [`Service::allowed_sources`] reads if the spec has no source ranges.
    pub const SOURCE_RANGES: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";

    /// An IPv4 Service that wants a load balancer and has no ports yet.
    pub fn new(uid: Uid, namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self {
            uid,
            namespace: namespace.into(),
            name: name.into(),
            want: Want::Present,
            paused: false,
            annotations: BTreeMap::new(),
            labels: Labels::default(),
            namespace_labels: None,
            selector: Labels::default(),
            class: None,
            ports: Vec::new(),
            affinity: Affinity::None,
            traffic_policy: TrafficPolicy::Cluster,
            source_ranges: Vec::new(),
            load_balancer_ip: None,
            ip_families: vec![IpFamily::V4],
            ingress: Vec::new(),
        }
    }

    /// The ranges that may connect, sorted and without host bits: those of the spec, else those of
    /// the `load-balancer-source-ranges` annotation. `None` means that neither is set.
    ///
    /// # Errors
    ///
    /// If any entry is invalid, so that a typo never widens access.
    pub fn allowed_sources(&self) -> Result<Option<Vec<IpNet>>> {
        let annotation = self.annotations.get(Self::SOURCE_RANGES).map_or("", |text| text.trim());
        let (origin, entries): (_, Vec<&str>) = if !self.source_ranges.is_empty() {
            let entries = self.source_ranges.iter().map(String::as_str);
            ("spec.loadBalancerSourceRanges", entries.collect())
        } else if !annotation.is_empty() {
            (Self::SOURCE_RANGES, annotation.split(',').collect())
        } else {
            return Ok(None);
        };
        let parse = |entry: &str| match entry.trim().parse::<IpNet>() {
            Ok(range) => Ok(range.trunc()),
            Err(_) => Err(Error::invalid(format!(
                "{origin}: {entry:?} is not a CIDR range such as 203.0.113.0/24"
            ))),
        };
        let mut ranges = entries.into_iter().map(parse).collect::<Result<Vec<_>>>()?;
        ranges.sort();
        ranges.dedup();
        Ok(Some(ranges))
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn annotated(ranges: &str) -> Service {
        let mut service = Service::new(Uid::new("u"), "default", "web");
        service.annotations.insert(Service::SOURCE_RANGES.into(), ranges.into());
        service
    }

    #[test]
    fn the_cloud_name_is_the_uid_without_dashes_cut_to_32() {
        let uid = Uid::new("0a1b2c3d-1111-2222-3333-444455556666");
        assert_eq!(uid.cloud_name(), "a0a1b2c3d11112222333344445555666");
    }

    #[test]
    fn the_spec_beats_the_annotation() {
        let mut service = annotated("nonsense");
        service.source_ranges = vec![" 10.1.2.3/8 ".into()];
        assert_eq!(service.allowed_sources(), Ok(Some(vec!["10.0.0.0/8".parse().unwrap()])));
    }

    #[test]
    fn a_blank_annotation_restricts_nothing() {
        assert_eq!(annotated(" ").allowed_sources(), Ok(None));
    }

    #[test]
    fn one_bad_range_fails_them_all() {
        for text in ["10.0.0.0/8, 10.0.0.1", ",", "10.0.0.0/33"] {
            let error = annotated(text).allowed_sources().unwrap_err();
            assert!(error.to_string().starts_with(Service::SOURCE_RANGES), "{error}");
        }
    }
}
