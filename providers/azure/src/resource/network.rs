//! Public IPs, NICs, subnets, private link services and route tables.

use std::net::IpAddr;

use cloud_api::{IpFamily, IpNet};

use super::{Children, Name, Reference, Resource};

open_enum! {
    IpAllocationMethod { Static, Dynamic }
    IpVersion { IPv4, IPv6 }
    RouteNextHopType { VirtualAppliance }
}

model! {
    PublicIp {
        ip_address: String,
        #[serde(rename = "publicIPAddressVersion")]
        version: Option<IpVersion>,
        #[serde(rename = "publicIPAllocationMethod")]
        allocation: Option<IpAllocationMethod>,
        #[serde(rename = "publicIPPrefix")]
        prefix: Reference,
        dns_settings: DnsSettings,
        ip_tags: Vec<IpTag>,
        /// Read-only: the frontend or NIC that has it.
        ip_configuration: Reference,
        nat_gateway: Reference,
    }

    DnsSettings {
        domain_name_label: Name,
    }

    IpTag {
        ip_tag_type: String,
        tag: String,
    }

    /// A network interface, or its template in a scale set.
    Nic {
        primary: Option<bool>,
        ip_configurations: Vec<Resource<IpConfiguration>>,
        virtual_machine: Reference,
    }

    IpConfiguration {
        primary: Option<bool>,
        #[serde(rename = "privateIPAddress")]
        private_ip: String,
        #[serde(rename = "privateIPAddressVersion")]
        version: Option<IpVersion>,
        #[serde(rename = "privateIPAllocationMethod")]
        allocation: Option<IpAllocationMethod>,
        #[serde(rename = "publicIPAddress")]
        public_ip: Reference,
        subnet: Reference,
        #[serde(rename = "loadBalancerBackendAddressPools")]
        pools: Option<Vec<Reference>>,
    }

    Subnet {
        address_prefix: String,
        address_prefixes: Vec<String>,
        private_link_service_network_policies: Name,
    }

    PrivateLinkService {
        #[serde(rename = "loadBalancerFrontendIpConfigurations")]
        frontends: Vec<Reference>,
        ip_configurations: Vec<Resource<IpConfiguration>>,
        private_endpoint_connections: Vec<Reference>,
        fqdns: Option<Vec<String>>,
        visibility: Subscriptions,
        auto_approval: Subscriptions,
        enable_proxy_protocol: Option<bool>,
    }

    Subscriptions {
        subscriptions: Option<Vec<String>>,
    }

    RouteTable {
        routes: Children<Route>,
    }

    Route {
        address_prefix: String,
        next_hop_type: Option<RouteNextHopType>,
        next_hop_ip_address: String,
    }
}

pub(crate) fn version(family: IpFamily) -> IpVersion {
    if family == IpFamily::V6 { IpVersion::IPv6 } else { IpVersion::IPv4 }
}

/// Of several NICs or IP configurations, the index of the primary one, or else of the first.
pub(crate) fn primary<P>(items: &[Resource<P>], flag: impl Fn(&P) -> Option<bool>) -> usize {
    items.iter().position(|item| flag(item) == Some(true)).unwrap_or(0)
}

impl PublicIp {
    pub(crate) fn family(&self) -> IpFamily {
        if self.version == Some(IpVersion::IPv6) { IpFamily::V6 } else { IpFamily::V4 }
    }
}

impl IpConfiguration {
    pub(crate) fn family(&self) -> IpFamily {
        let v6 = self.version == Some(IpVersion::IPv6) || self.private_ip.contains(':');
        if v6 { IpFamily::V6 } else { IpFamily::V4 }
    }

    pub(crate) fn address(&self) -> Option<IpAddr> {
        self.private_ip.parse().ok()
    }
}

impl Nic {
    pub(crate) fn primary_configuration(&self) -> Option<&Resource<IpConfiguration>> {
        self.ip_configurations.get(primary(&self.ip_configurations, |it| it.primary))
    }

    /// Of the IP configurations of the family, the index of the primary one or the first.
    pub(crate) fn index_for(&self, family: IpFamily) -> Option<usize> {
        let all = &self.ip_configurations;
        let mut order = std::iter::once(primary(all, |it| it.primary)).chain(0..all.len());
        order.find(|&index| all.get(index).is_some_and(|it| it.family() == family))
    }

    pub(crate) fn address(&self, family: IpFamily) -> Option<IpAddr> {
        self.ip_configurations.get(self.index_for(family)?)?.address()
    }
}

impl Subnet {
    pub(crate) fn contains(&self, ip: IpAddr) -> bool {
        let mut ranges = self.address_prefixes.iter().chain([&self.address_prefix]);
        ranges.any(|range| range.parse().is_ok_and(|range: IpNet| range.contains(&ip)))
    }
}
