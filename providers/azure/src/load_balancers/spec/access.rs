//! Who may connect to a Service.

use std::collections::BTreeSet;

use cloud_api::{Error, IpNet, Result};

use super::reader::Reader;
use crate::load_balancers::annotations as known;

pub(crate) const INTERNET: &str = "Internet";
const MAX_SOURCES: usize = 4000;

/// Empty if the Service needs no NSG rules.
#[derive(Debug, Default)]
pub(crate) struct Access {
    pub service_tags: BTreeSet<String>,
    /// Aggregated, of both families.
    pub ranges: Vec<IpNet>,
    pub deny_others: bool,
}

impl Access {
    pub(super) fn read(reader: &Reader, internal: bool) -> Result<Self> {
        if reader.strict_switch(known::NO_SECURITY_RULES)? {
            return Ok(Self::default());
        }
        let mut ranges = reader.list(known::ALLOWED_RANGES, range)?;
        ranges.extend(reader.list(known::SOURCE_RANGES, range)?);
        let field = &reader.service.source_ranges;
        if !field.is_empty() && !ranges.is_empty() {
            return Err(Error::invalid(format!(
                "spec.loadBalancerSourceRanges cannot be combined with {} or {}",
                known::ALLOWED_RANGES.name,
                known::SOURCE_RANGES.name
            )));
        }
        for text in field {
            ranges.push(range(text.trim()).ok_or_else(|| {
                Error::invalid(format!(
                    "spec.loadBalancerSourceRanges: {text:?} is not a CIDR range without host \
                     bits, such as 203.0.113.0/24"
                ))
            })?);
        }
        let tag = |text: &str| (!text.contains(char::is_whitespace)).then(|| text.to_owned());
        let mut service_tags = BTreeSet::from_iter(reader.list(known::SERVICE_TAGS, tag)?);
        if !internal && ranges.is_empty() && service_tags.is_empty() {
            service_tags.insert(INTERNET.into());
        }
        let deny_others = reader.strict_switch(known::DENY_OTHERS)?;
        if deny_others && ranges.is_empty() {
            return Err(Error::invalid(format!(
                "{} denies nothing without source ranges; set spec.loadBalancerSourceRanges or {}",
                known::DENY_OTHERS.name,
                known::ALLOWED_RANGES.name
            )));
        }
        let ranges = IpNet::aggregate(&ranges);
        if ranges.len() > MAX_SOURCES {
            let count = ranges.len();
            let message = format!("it has {count} source ranges, and an NSG holds {MAX_SOURCES}");
            return Err(Error::invalid(message));
        }
        Ok(Self { service_tags, ranges, deny_others })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.service_tags.is_empty() && self.ranges.is_empty()
    }
}

/// Rejects a range with host bits: dropping them would allow more than was typed.
fn range(text: &str) -> Option<IpNet> {
    text.parse().ok().filter(|range: &IpNet| range.trunc() == *range)
}
