//! The private link service that a Service asks for.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use cloud_api::Result;

use super::reader::Reader;
use crate::load_balancers::annotations as known;

#[derive(Clone, Debug)]
pub(crate) struct PrivateLink {
    pub name: Option<String>,
    pub subnet: Option<String>,
    pub address_count: usize,
    pub static_addresses: Vec<Ipv4Addr>,
    pub fqdns: BTreeSet<String>,
    pub visibility: BTreeSet<String>,
    pub auto_approval: BTreeSet<String>,
    pub proxy_protocol: bool,
}

impl PrivateLink {
    pub(super) fn read(reader: &Reader) -> Result<Option<Self>> {
        if !reader.switch(known::LINK) {
            let details =
                known::ALL.iter().filter(|s| s.name.contains("-pls-") && **s != known::LINK);
            reader.warn_ignored(&details.copied().collect::<Vec<_>>(), "without azure-pls-create");
            return Ok(None);
        }
        reader.name(known::LINK_GROUP)?;
        let count = |text: &str| text.parse().ok().filter(|count| (1..=8).contains(count));
        let address_count = reader.parse(known::LINK_COUNT, count)?.unwrap_or(1);
        let static_addresses = reader.parse(known::LINK_ADDRESSES, |text| {
            let all: Option<Vec<_>> = text.split_whitespace().map(|ip| ip.parse().ok()).collect();
            all.filter(|all| all.len() <= address_count)
        })?;
        let words = |setting| {
            reader.text(setting).unwrap_or_default().split_whitespace().map(str::to_owned).collect()
        };
        let mut visibility: BTreeSet<String> = words(known::LINK_VISIBILITY);
        if visibility.contains("*") {
            visibility.retain(|word| word == "*");
        }
        Ok(Some(Self {
            name: reader.name(known::LINK_NAME)?,
            subnet: reader.name(known::LINK_SUBNET)?,
            address_count,
            static_addresses: static_addresses.unwrap_or_default(),
            fqdns: words(known::LINK_FQDNS),
            visibility,
            auto_approval: words(known::LINK_APPROVAL),
            proxy_protocol: reader.switch(known::LINK_PROXY_PROTOCOL),
        }))
    }
}
