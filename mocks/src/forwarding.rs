//! What a data plane needs to know of a fake cloud to forward real packets.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;

use crate::storage::MockStorage;

/// One TCP port of one IPv4 address of a load balancer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frontend {
    /// Its DNS name or IP address.
    pub address: String,
    /// The port on which it listens.
    pub port: u16,
    /// Whether only the cloud's own network has a route to it.
    pub internal: bool,
    /// Who may connect to it.
    pub firewall: Firewall,
    /// What a backend sees of a connection.
    pub delivery: Delivery,
    /// Whether the client's address alone chooses the backend.
    pub source_affinity: bool,
    /// Whether all backends get connections when none is healthy.
    pub fails_open: bool,
    /// How backends are probed.
    pub health_check: HealthCheck,
    /// The backends that get new connections or keep open ones.
    pub backends: Vec<Backend>,
    /// Whether connections stay open after their backend has left `backends`.
    pub keeps_connections: bool,
}

/// How a connection arrives at a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// From the load balancer, at this port of the backend.
    Proxied(u16),
    /// From the client, at this port of the backend.
    Translated(u16),
    /// Unchanged, and so addressed to the frontend.
    FloatingIp,
}

/// A load balancer's probe.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// The backend's port.
    pub port: u16,
    /// The path of an HTTP probe. A TCP probe has none.
    pub path: Option<String>,
    /// The highest HTTP status that passes.
    pub highest_status: u16,
    /// The time between probes.
    pub interval: Duration,
    /// How long a probe may take.
    pub timeout: Duration,
    /// The passes in a row that make a backend healthy.
    pub healthy_threshold: u32,
    /// The failures in a row that make it unhealthy.
    pub unhealthy_threshold: u32,
}

/// A machine behind a frontend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    /// Its address.
    pub ip: Ipv4Addr,
    /// Its registration state in the load balancer, regardless of its health.
    pub state: BackendState,
    /// The clients whose connections the machine's firewall admits.
    pub firewall: Firewall,
    /// Whether that firewall admits the probe.
    pub admits_probe: bool,
}

/// The registration state of a [`Backend`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendState {
    /// It is probed, and gets new connections while it is healthy.
    InService,
    /// It is probed, and gets no new connections.
    Standby,
    /// It is no longer probed, and still gets new connections if it was healthy.
    Deregistering,
    /// It only keeps its open connections.
    Draining,
}

/// An ordered list of rules, where the first match wins. A source that matches none is dropped.
pub type Firewall = Vec<FirewallRule>;

/// One rule of a [`Firewall`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FirewallRule {
    /// Whether it admits or drops.
    pub allow: bool,
    /// The sources that it matches.
    pub source: Ipv4Net,
    /// Whether it matches all other sources instead.
    pub negated: bool,
}

impl FirewallRule {
    /// Admits a range.
    pub fn allow(source: Ipv4Net) -> Self {
        Self { allow: true, source, negated: false }
    }

    /// Admits everybody.
    pub fn allow_all() -> Self {
        Self::allow(Ipv4Net::default())
    }
}

/// A fake cloud whose present state, without any read lag, a data plane can follow.
pub trait MockNetwork: MockStorage {
    /// The range of the VPC or virtual network.
    fn network(&self) -> Ipv4Net;

    /// Everything that listens.
    fn frontends(&self) -> Vec<Frontend>;

    /// The machine that each route delivers to.
    fn next_hops(&self) -> BTreeMap<Ipv4Net, Ipv4Addr>;
}
