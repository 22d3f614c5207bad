//! A Kubernetes Node, reduced to what a cloud needs.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::Labels;

/// A machine of the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Node {
    /// The Node's name.
    pub name: String,
    /// `spec.providerID`, unless it is empty. A provider then looks the Node up by name.
    pub provider_id: Option<String>,
    /// All of its labels.
    pub labels: Labels,
    /// `status.addresses`, in order.
    pub addresses: Vec<Address>,
    /// `spec.podCIDRs`.
    pub pod_cidrs: Vec<IpNet>,
    /// Whether Kubernetes wants it behind load balancers. A provider may narrow this further.
    pub backend: bool,
    /// Whether it is marked for removal. It is then not a `backend`, unless it is the last Node
    /// that serves some Service: see [`Cluster::backends_of`](crate::Cluster::backends_of). Its
    /// open connections should finish, so the firewall rules that allow them stay.
    pub draining: bool,
}

impl Node {
    /// A backend Node with a name and nothing else.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            provider_id: None,
            labels: Labels::default(),
            addresses: Vec::new(),
            pod_cidrs: Vec::new(),
            backend: true,
            draining: false,
        }
    }

    /// Its `InternalIP` addresses, in order.
    pub fn internal_ips(&self) -> impl Iterator<Item = IpAddr> {
        let internal = self.addresses.iter().filter(|a| a.kind == AddressKind::InternalIp);
        internal.filter_map(|address| address.value.parse().ok())
    }
}

/// The `type` of a Node's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum AddressKind {
    /// `InternalIP`.
    InternalIp,
    /// `ExternalIP`.
    ExternalIp,
    /// `InternalDNS`.
    InternalDns,
    /// `ExternalDNS`.
    ExternalDns,
    /// `Hostname`.
    Hostname,
}

impl AddressKind {
    /// The name that Kubernetes uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::InternalIp => "InternalIP",
            Self::ExternalIp => "ExternalIP",
            Self::InternalDns => "InternalDNS",
            Self::ExternalDns => "ExternalDNS",
            Self::Hostname => "Hostname",
        }
    }

    /// The kind that Kubernetes calls `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::InternalIp, Self::ExternalIp, Self::InternalDns, Self::ExternalDns, Self::Hostname]
            .into_iter()
            .find(|kind| kind.as_str() == name)
    }
}

/// One way to reach a Node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Address {
    /// What it is.
    pub kind: AddressKind,
    /// An IP address or a name.
    pub value: String,
}

impl Address {
    /// An address of the given kind.
    pub fn new(kind: AddressKind, value: impl Into<String>) -> Self {
        Self { kind, value: value.into() }
    }
}
