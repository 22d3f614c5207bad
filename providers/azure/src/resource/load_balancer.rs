//! A load balancer with its frontends, backend pools, rules and probes.

use std::net::IpAddr;
use std::sync::Arc;

use super::network::IpConfiguration;
use super::{Children, Id, Name, Reference, Resource, id};

/// A frontend has the fields of a NIC's IP configuration.
pub(crate) type Frontend = IpConfiguration;

open_enum! {
    TransportProtocol { Tcp, Udp, All }
    LoadDistribution { Default, #[serde(rename = "SourceIP")] SourceIp }
}

model! {
    LoadBalancer {
        #[serde(rename = "frontendIPConfigurations")]
        frontends: Children<Frontend>,
        #[serde(rename = "backendAddressPools")]
        pools: Children<BackendPool>,
        #[serde(rename = "loadBalancingRules")]
        rules: Children<Rule>,
        probes: Children<Probe>,
        inbound_nat_rules: Vec<Resource<Rule>>,
        inbound_nat_pools: Vec<Resource<Rule>>,
        outbound_rules: Vec<Resource<OutboundRule>>,
    }

    BackendPool {
        /// Shared between copies of the pool, since there may be thousands.
        #[serde(rename = "loadBalancerBackendAddresses")]
        addresses: Option<Vec<Arc<Resource<BackendAddress>>>>,
        /// Read-only: membership is written on each NIC.
        #[serde(rename = "backendIPConfigurations")]
        ip_configurations: Vec<Reference>,
        virtual_network: Option<Reference>,
    }

    /// An entry without an address represents a NIC, and is read-only.
    BackendAddress {
        ip_address: String,
        /// `Up` and `Down` overrule the probe.
        admin_state: Name,
        virtual_network: Option<Reference>,
    }

    /// A load balancing rule, or an inbound NAT rule or pool.
    Rule {
        protocol: Option<TransportProtocol>,
        #[serde(rename = "frontendIPConfiguration")]
        frontend: Reference,
        frontend_port: Option<u16>,
        frontend_port_range_start: Option<u16>,
        frontend_port_range_end: Option<u16>,
        #[serde(rename = "backendAddressPool")]
        pool: Reference,
        #[serde(rename = "backendAddressPools")]
        pools: Vec<Reference>,
        backend_port: Option<u16>,
        probe: Reference,
        load_distribution: Option<LoadDistribution>,
        idle_timeout_in_minutes: Option<u16>,
        #[serde(rename = "enableFloatingIP")]
        floating_ip: Option<bool>,
        enable_tcp_reset: Option<bool>,
        disable_outbound_snat: Option<bool>,
    }

    Probe {
        protocol: Name,
        port: u16,
        request_path: String,
        interval_in_seconds: u32,
        probe_threshold: u32,
        number_of_probes: u32,
    }

    OutboundRule {
        #[serde(rename = "frontendIPConfigurations")]
        frontends: Vec<Reference>,
        #[serde(rename = "backendAddressPool")]
        pool: Reference,
    }
}

impl LoadBalancer {
    /// The load balancing rules, and the inbound NAT rules and pools.
    pub(crate) fn inbound(&self) -> impl Iterator<Item = &Resource<Rule>> {
        self.rules.iter().chain(&self.inbound_nat_rules).chain(&self.inbound_nat_pools)
    }

    /// The names of the rules of any kind that are on a frontend.
    pub(crate) fn users_of<'a>(&'a self, frontend: &'a Name) -> impl Iterator<Item = &'a Name> {
        let is_it = |link: &Reference| frontend.is(id::name_of(&link.id));
        let inbound = self.inbound().filter(move |rule| is_it(&rule.frontend));
        let outbound = self.outbound_rules.iter().filter(move |r| r.frontends.iter().any(is_it));
        inbound.map(|rule| &rule.name).chain(outbound.map(|rule| &rule.name))
    }

    /// The names of the rules of any kind that lead to a pool.
    pub(crate) fn users_of_pool<'a>(&'a self, pool: &'a Name) -> impl Iterator<Item = &'a Name> {
        let is_it = |link: &Reference| pool.is(id::name_of(&link.id));
        let inbound =
            self.inbound().filter(move |rule| is_it(&rule.pool) || rule.pools.iter().any(is_it));
        let outbound = self.outbound_rules.iter().filter(move |rule| is_it(&rule.pool));
        inbound.map(|rule| &rule.name).chain(outbound.map(|rule| &rule.name))
    }

    /// The frontend that has a public IP.
    pub(crate) fn frontend_with(&self, public_ip: &Id) -> Option<&Resource<Frontend>> {
        self.frontends.iter().find(|frontend| frontend.public_ip.id == *public_ip)
    }
}

impl BackendPool {
    /// The members that are given by address.
    pub(crate) fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().flatten().filter_map(|entry| entry.ip_address.parse().ok())
    }

    /// Those of them that get no new connection, whatever the probe says.
    pub(crate) fn down(&self) -> impl Iterator<Item = IpAddr> {
        let down = self.addresses.iter().flatten().filter(|entry| entry.admin_state.is("Down"));
        down.filter_map(|entry| entry.ip_address.parse().ok())
    }

    /// The IDs of the NICs and VMSS instances that reference the pool.
    pub(crate) fn member_resources(&self) -> impl Iterator<Item = Id> {
        self.ip_configurations.iter().map(|link| {
            let levels = if id::scale_set_of(&link.id).is_some() { 2 } else { 1 };
            id::ancestor(&link.id, levels).into()
        })
    }

    pub(crate) fn has_members(&self) -> bool {
        !self.ip_configurations.is_empty() || self.ips().next().is_some()
    }
}
