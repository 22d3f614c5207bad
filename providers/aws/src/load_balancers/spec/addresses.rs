//! The addresses of a network load balancer, and their IP families.

use std::net::{Ipv4Addr, Ipv6Addr};

use cloud_api::{Annotations, Error, IpFamily, IpNet, Result, Service, Setting};

use super::{Kind, Listener};
use crate::load_balancers::annotations::{self as a, either, strings};
use crate::load_balancers::external;

const SOURCE_NAT_PREFIX_LENGTH: u8 = 80;

/// Each list is empty, or has one item for each subnet.
#[derive(Clone, Debug, Default)]
pub(in crate::load_balancers) struct Addresses {
    /// `None` leaves an existing load balancer as it is, here and in `source_nat`.
    pub dual_stack: Option<bool>,
    pub source_nat: Option<bool>,
    /// Whether the first target group is of IPv6.
    pub ipv6_targets: bool,
    pub eips: Vec<String>,
    pub private_ips: Vec<String>,
    pub ipv6: Vec<String>,
    pub source_nat_prefixes: Vec<String>,
}

impl Addresses {
    pub(super) fn of(service: &Service, kind: Kind, listeners: &[Listener]) -> Result<Self> {
        if kind == Kind::Classic {
            return Ok(Self::default());
        }
        let annotations = Annotations::new(&service.annotations);
        let checked = |setting: &Setting, is_valid: fn(&str) -> bool| {
            let items = strings(annotations, setting);
            match items.iter().find(|item| !is_valid(item)) {
                Some(bad) => Err(setting.refuse(bad)),
                None => Ok(items),
            }
        };
        let is_prefix = |text: &str| {
            let is_long = |it: IpNet| it.prefix_len() == SOURCE_NAT_PREFIX_LENGTH;
            text == "auto_assigned" || text.parse().is_ok_and(is_long)
        };
        // Go leaves both settings to the user, and aws-load-balancer-controller turns them off.
        let is_external = external::is_selected(service);
        let default = is_external.then_some(false);
        let mut addresses = Self {
            dual_stack: either(annotations, &a::ADDRESS_TYPE, ["dualstack", "ipv4"])?.or(default),
            source_nat: either(annotations, &a::SOURCE_NAT, ["on", "off"])?.or(default),
            ipv6_targets: false,
            eips: strings(annotations, &a::EIPS),
            private_ips: checked(&a::PRIVATE_IPS, |text| text.parse::<Ipv4Addr>().is_ok())?,
            ipv6: checked(&a::IPV6_ADDRESSES, |text| text.parse::<Ipv6Addr>().is_ok())?,
            source_nat_prefixes: checked(&a::SOURCE_NAT_PREFIXES, is_prefix)?,
        };
        let has_udp = listeners.iter().any(|listener| listener.carries("udp"));
        let families = &service.ip_families;
        addresses.ipv6_targets = addresses.is_dual_stack()
            && families.contains(&IpFamily::V6)
            && (is_external || has_udp || families.first() == Some(&IpFamily::V6));
        addresses.check(has_udp)?;
        if external::has_ip_targets(service)
            && !addresses.ipv6_targets
            && !families.contains(&IpFamily::V4)
        {
            let name = a::ADDRESS_TYPE.name;
            return Err(Error::invalid(format!("Pods of IPv6 only need {name} to be dualstack")));
        }
        Ok(addresses)
    }

    pub fn is_dual_stack(&self) -> bool {
        self.dual_stack == Some(true)
    }

    fn check(&self, has_udp: bool) -> Result<()> {
        let dual_stack =
            (self.is_dual_stack(), format!("{} to be dualstack", a::ADDRESS_TYPE.name));
        let source_nat =
            (self.source_nat == Some(true), format!("{} to be on", a::SOURCE_NAT.name));
        let ipv6_targets =
            (self.ipv6_targets, "IPv6 in spec.ipFamilies, for its target group".into());
        let udp = (has_udp && self.is_dual_stack(), "UDP on a dual-stack load balancer");
        let needs = [
            ((!self.ipv6.is_empty(), a::IPV6_ADDRESSES.name), &dual_stack),
            ((source_nat.0, a::SOURCE_NAT.name), &dual_stack),
            ((!self.source_nat_prefixes.is_empty(), a::SOURCE_NAT_PREFIXES.name), &source_nat),
            (udp, &source_nat),
            (udp, &ipv6_targets),
        ];
        match needs.into_iter().find(|((is_asked, _), (is_met, _))| *is_asked && !is_met) {
            Some(((_, what), (_, need))) => Err(Error::invalid(format!("{what} needs {need}"))),
            None => Ok(()),
        }
    }
}
