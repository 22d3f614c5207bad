//! Identifies a Node's instance: by providerID, or else by the Node's name.

use std::net::Ipv4Addr;

use cloud_api::{Error, Node, Result};

use crate::config::region_of;

/// What to ask EC2 for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Locator {
    Id(String),
    PrivateName(String),
    /// The address of a Fargate task.
    Fargate(String),
}

impl Locator {
    pub fn of(node: &Node, region: &str) -> Result<Self> {
        let name = node.name.as_str();
        match &node.provider_id {
            Some(id) => Self::from_provider_id(id, region)
                .map_err(|why| Error::invalid(format!("providerID {id:?} {why}"))),
            None if name.starts_with("i-") => Ok(Self::Id(first_label(name).into())),
            None => Ok(fargate(name).unwrap_or_else(|| Self::PrivateName(name.into()))),
        }
    }

    fn from_provider_id(provider_id: &str, region: &str) -> Result<Self, String> {
        let malformed = || "is not of the form aws:///<zone>/<instance-id>".to_owned();
        let path = provider_id.strip_prefix("aws://").unwrap_or(provider_id);
        let segments: Vec<_> = path.split('/').filter(|segment| !segment.is_empty()).collect();
        let (last, before) = segments.split_last().ok_or_else(malformed)?;
        if path.contains(':') {
            return Err(malformed());
        }
        if before.first().and_then(|zone| region_of(zone)).is_some_and(|other| other != region) {
            return Err(format!("is outside the region {region}"));
        }
        match last.strip_prefix("i-") {
            Some(id) if !id.is_empty() && id.chars().all(|c| c.is_ascii_alphanumeric()) => {
                Ok(Self::Id((*last).into()))
            }
            _ => fargate(last).ok_or_else(malformed),
        }
    }
}

fn first_label(name: &str) -> &str {
    name.split_once('.').map_or(name, |(label, _)| label)
}

/// The address in a name such as `ip-10-0-0-1.ec2.internal`.
fn embedded_ip(name: &str) -> Option<Ipv4Addr> {
    first_label(name).strip_prefix("ip-")?.replace('-', ".").parse().ok()
}

fn fargate(name: &str) -> Option<Locator> {
    let rest = name.strip_prefix("fargate-")?;
    rest.parse().ok().or_else(|| embedded_ip(rest)).map(|ip| Locator::Fargate(ip.to_string()))
}

/// Whether the name has the form that EC2 assigns in `region`. Only then does a name that is not
/// found mean that the instance is gone: under a custom domain, a live one is not found either.
pub(super) fn is_ec2_name(name: &str, region: &str) -> bool {
    let domain = match region {
        "us-east-1" => "ec2.internal".to_owned(),
        _ => format!("{region}.compute.internal"),
    };
    embedded_ip(name).is_some() && name.split_once('.').is_some_and(|(_, rest)| rest == domain)
}

/// Whether a Node's name is an instance ID for certain, and not merely starts like one.
pub(super) fn is_instance_id(id: &str) -> bool {
    let is_hex = |id: &str| matches!(id.len(), 8 | 17) && id.chars().all(|c| c.is_ascii_hexdigit());
    id.strip_prefix("i-").is_some_and(is_hex)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn locate(provider_id: &str) -> Result<Locator> {
        let mut node = Node::new("n");
        node.provider_id = Some(provider_id.into());
        Locator::of(&node, "us-east-1")
    }

    #[test]
    fn all_forms_of_a_provider_id_are_read() {
        for id in ["aws:///us-east-1a/i-0abc", "aws:///use1-az1/i-0abc", "aws:////i-0abc", "i-0abc"]
        {
            assert_eq!(locate(id), Ok(Locator::Id("i-0abc".into())));
        }
        for name in ["fargate-10.0.0.7", "fargate-ip-10-0-0-7.ec2.internal"] {
            let found = locate(&format!("aws:///us-east-1a/task/{name}"));
            assert_eq!(found, Ok(Locator::Fargate("10.0.0.7".into())));
        }
    }

    #[test]
    fn a_malformed_or_foreign_provider_id_is_an_error() {
        for id in
            ["aws:///", "aws:///us-east-1a/vol-1", "gce://p/i-1", "i-*", "aws:///us-east-11a/i-1"]
        {
            assert!(locate(id).is_err(), "{id}");
        }
    }
}
