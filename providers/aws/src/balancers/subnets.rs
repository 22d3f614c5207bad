//! Chooses the subnets of a load balancer.

use std::collections::BTreeMap;

use cloud_api::{Error, Result, Tags};

use super::annotations::SUBNETS;
use crate::account::Site;
use crate::cluster_tag::Membership;

#[derive(Clone, Debug, Default)]
pub(super) struct Subnet {
    pub id: String,
    pub zone: String,
    pub cidr: String,
    pub tags: Tags,
    /// Whether its route table leads to an internet gateway.
    pub public: bool,
    /// Whether it lies in a Local or Wavelength Zone.
    pub at_edge: bool,
}

/// The subnets that `named` lists, in that order; if it is empty, the best one of each zone.
pub(super) fn choose<'a>(
    site: &Site,
    all: &'a [Subnet],
    named: &[String],
    internal: bool,
) -> Result<Vec<&'a Subnet>> {
    if named.is_empty() {
        discover(site, all, internal)
    } else {
        named.iter().map(|name| resolve(site, all, name)).collect()
    }
}

fn resolve<'a>(site: &Site, all: &'a [Subnet], name: &str) -> Result<&'a Subnet> {
    let is_meant = |subnet: &&Subnet| match name.starts_with("subnet-") {
        true => subnet.id == name,
        false => subnet.tags.get("Name").is_some_and(|tag| tag == name),
    };
    match all.iter().filter(is_meant).collect::<Vec<_>>().as_slice() {
        [one] => Ok(one),
        found => Err(Error::unready(format!(
            "{}: {name:?} must match one subnet of {}, and matches {}",
            SUBNETS.name,
            site.vpc,
            found.len()
        ))),
    }
}

/// Why the subnet is no candidate, if it is none.
pub(super) fn objection(
    site: &Site,
    all: &[Subnet],
    subnet: &Subnet,
    internal: bool,
) -> Option<&'static str> {
    let is_foreign = |subnet: &Subnet| site.cluster.membership(&subnet.tags) == Membership::Foreign;
    let is_last_resort =
        site.fallback_subnet.as_ref() == Some(&subnet.id) && all.iter().all(is_foreign);
    if is_foreign(subnet) && !is_last_resort {
        Some("it is tagged only for other clusters")
    } else if subnet.at_edge {
        Some("it is in a Local or Wavelength Zone")
    } else if !internal && !subnet.public {
        Some("it has no route to an internet gateway")
    } else {
        None
    }
}

fn discover<'a>(site: &Site, all: &'a [Subnet], internal: bool) -> Result<Vec<&'a Subnet>> {
    let mut candidates: Vec<_> =
        all.iter().filter(|subnet| objection(site, all, subnet, internal).is_none()).collect();
    let role = if internal { "kubernetes.io/role/internal-elb" } else { "kubernetes.io/role/elb" };
    candidates.sort_by_key(|s| (!s.tags.contains_key(role), !site.cluster.marks(&s.tags), &s.id));
    let mut by_zone = BTreeMap::new();
    for subnet in candidates {
        by_zone.entry(&subnet.zone).or_insert(subnet);
    }
    if by_zone.is_empty() {
        let sort = if internal { "subnet" } else { "subnet with a route to an internet gateway" };
        return Err(Error::unready(format!(
            "{} has no {sort} that this cluster may use; give one the tags {} and {role}",
            site.vpc,
            site.cluster.key()
        )));
    }
    Ok(by_zone.into_values().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: &str = "kubernetes.io/cluster/prod";

    fn subnet(id: &str, zone: &str, public: bool, keys: &[&str]) -> Subnet {
        let tags = keys.iter().map(|&key| (key.into(), String::new())).collect();
        Subnet { id: id.into(), zone: zone.into(), public, tags, ..Subnet::default() }
    }

    fn chosen(all: &[Subnet], internal: bool) -> Result<Vec<&str>> {
        let mut site = Site { fallback_subnet: Some("own".into()), ..Site::default() };
        site.cluster.id = "prod".into();
        Ok(choose(&site, all, &[], internal)?.iter().map(|subnet| subnet.id.as_str()).collect())
    }

    #[test]
    fn the_role_beats_the_cluster_tag_which_beats_the_smaller_id() {
        let all = [
            subnet("1", "a", true, &[OURS]),
            subnet("2", "a", true, &["kubernetes.io/role/elb"]),
            subnet("3", "b", true, &[]),
            subnet("4", "b", true, &[OURS]),
            subnet("6", "c", true, &[]),
            subnet("5", "c", false, &[]),
            Subnet { at_edge: true, ..subnet("7", "d", true, &[OURS]) },
        ];
        assert_eq!(chosen(&all, false), Ok(vec!["2", "4", "6"]));
        assert_eq!(chosen(&all, true), Ok(vec!["1", "4", "5"]));
    }

    #[test]
    fn another_clusters_subnet_is_used_only_if_it_is_the_fallback() {
        let foreign = |id| subnet(id, "a", true, &["kubernetes.io/cluster/other"]);
        assert_eq!(chosen(&[foreign("1"), foreign("own")], false), Ok(vec!["own"]));
        assert!(chosen(&[foreign("1")], false).is_err());
    }
}
