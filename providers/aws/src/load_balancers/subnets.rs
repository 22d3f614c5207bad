//! Reads the subnets of the VPC, and chooses those of a load balancer.

use std::collections::BTreeMap;
use std::net::IpAddr;

use cloud_api::{Error, IpNet, Result, Tags};
use futures::try_join;

use super::annotations::SUBNETS;
use crate::account::{Account, Site};
use crate::api::{Tolerate, filter, from_ec2_tags, text};
use crate::cluster_tag::Membership;
use crate::routes::tables;

/// How many free addresses ELB needs in a subnet that it is added to.
const MIN_FREE_ADDRESSES: i32 = 8;

#[derive(Clone, Debug, Default)]
pub(super) struct Subnet {
    pub id: String,
    pub zone: String,
    pub cidr: String,
    pub ipv6_cidr: Option<String>,
    pub tags: Tags,
    /// Whether its route table leads to an internet gateway. `None` if no table is shown for it.
    pub public: Option<bool>,
    /// Why it cannot host any load balancer.
    pub unfit: Option<&'static str>,
    /// Whether it has too few free addresses for another load balancer.
    pub full: bool,
}

impl Subnet {
    pub fn range(&self, ipv6: bool) -> Option<&str> {
        if ipv6 { self.ipv6_cidr.as_deref() } else { Some(&self.cidr) }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        let range = self.range(address.is_ipv6()).and_then(|range| range.parse().ok());
        range.is_some_and(|range: IpNet| range.contains(&address))
    }
}

/// The tag that offers a subnet to the load balancers of one scheme.
pub(super) fn role(internal: bool) -> &'static str {
    if internal { "kubernetes.io/role/internal-elb" } else { "kubernetes.io/role/elb" }
}

pub(super) async fn list(account: &Account) -> Result<Vec<Subnet>> {
    let Account { apis, site, .. } = account;
    let subnets = apis.ec2.list(
        "DescribeSubnets",
        |c, token| {
            let request = c.describe_subnets().filters(filter("vpc-id", &[&site.vpc]));
            request.max_results(1000).set_next_token(token).send()
        },
        |page| (page.subnets.unwrap_or_default(), page.next_token),
    );
    // Only discovery needs these two, and a role for Services that name their subnets may lack them.
    let zones = async {
        let read =
            apis.ec2.call("DescribeAvailabilityZones", |c| c.describe_availability_zones().send());
        Ok(read.await.if_permitted()?.and_then(|all| all.availability_zones).unwrap_or_default())
    };
    let tables =
        async { Ok(tables(apis, "vpc-id", &site.vpc).await.if_permitted()?.unwrap_or_default()) };
    let (subnets, tables, zones) = try_join!(subnets, tables, zones)?;
    let subnet = |subnet: &aws_sdk_ec2::types::Subnet| {
        let id = text(subnet.subnet_id());
        let table = tables.iter().find(|table| table.subnets.contains(&id));
        let zone = zones.iter().find(|zone| zone.zone_name() == subnet.availability_zone());
        let at_edge = zone.and_then(|z| z.zone_type()).is_some_and(|t| t != "availability-zone");
        let objections = [
            (at_edge, "it is in a Local or Wavelength Zone"),
            (subnet.outpost_arn().is_some(), "it is on an Outpost"),
            (subnet.cidr_block().is_none(), "it has no IPv4 range"),
        ];
        Subnet {
            zone: text(subnet.availability_zone()),
            cidr: text(subnet.cidr_block()),
            ipv6_cidr: subnet.ipv6_cidr_block_association_set().iter().find_map(|association| {
                let state = association.ipv6_cidr_block_state()?.state()?;
                association.ipv6_cidr_block.clone().filter(|_| state.as_str() == "associated")
            }),
            tags: from_ec2_tags(subnet.tags()),
            public: table.or(tables.iter().find(|table| table.main)).map(|table| table.public),
            unfit: objections.into_iter().find_map(|(holds, why)| holds.then_some(why)),
            full: subnet.available_ip_address_count.is_some_and(|free| free < MIN_FREE_ADDRESSES),
            id,
        }
    };
    Ok(subnets.iter().map(subnet).collect())
}

/// The subnets that `named` lists, in that order; if it is empty, the best one of each zone. Those
/// that are already `attached` need no free addresses.
pub(super) fn choose<'a>(
    site: &Site,
    all: &'a [Subnet],
    named: &[String],
    internal: bool,
    attached: &[String],
) -> Result<Vec<&'a Subnet>> {
    if named.is_empty() {
        discover(site, all, internal, attached)
    } else {
        named.iter().map(|name| resolve(site, all, name)).collect()
    }
}

fn resolve<'a>(site: &Site, all: &'a [Subnet], name: &str) -> Result<&'a Subnet> {
    let is_meant = |subnet: &&Subnet| {
        if name.starts_with("subnet-") {
            subnet.id == name
        } else {
            subnet.tags.get("Name").is_some_and(|tag| tag == name)
        }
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

/// Why discovery cannot use the subnet, if it cannot.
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
    } else if subnet.unfit.is_some() {
        subnet.unfit
    } else if !internal && subnet.public == Some(false) {
        Some("it has no route to an internet gateway")
    } else {
        None
    }
}

fn discover<'a>(
    site: &Site,
    all: &'a [Subnet],
    internal: bool,
    attached: &[String],
) -> Result<Vec<&'a Subnet>> {
    let mut candidates: Vec<_> =
        all.iter().filter(|subnet| objection(site, all, subnet, internal).is_none()).collect();
    // Treating it as private would detach it from a live load balancer.
    if let Some(subnet) = candidates.iter().find(|subnet| !internal && subnet.public.is_none()) {
        let why =
            format!("ec2:DescribeRouteTables is denied, or shows no route table for {}", subnet.id);
        return Err(Error::unready(why));
    }
    candidates.retain(|subnet| !subnet.full || attached.contains(&subnet.id));
    let role = role(internal);
    candidates.sort_by_key(|s| (!s.tags.contains_key(role), !site.cluster.marks(&s.tags), &s.id));
    let mut by_zone = BTreeMap::new();
    for subnet in candidates {
        by_zone.entry(&subnet.zone).or_insert(subnet);
    }
    if by_zone.is_empty() {
        let sort = if internal { "subnet" } else { "subnet with a route to an internet gateway" };
        return Err(Error::unready(format!(
            "{} has no {sort} that this cluster may use and that has {MIN_FREE_ADDRESSES} free addresses; give one the tags {} and {role}",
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
        Subnet { id: id.into(), zone: zone.into(), public: Some(public), tags, ..Subnet::default() }
    }

    fn chosen(all: &[Subnet], internal: bool) -> Result<Vec<&str>> {
        let mut site = Site { fallback_subnet: Some("own".into()), ..Site::default() };
        site.cluster.id = "prod".into();
        Ok(choose(&site, all, &[], internal, &[])?
            .iter()
            .map(|subnet| subnet.id.as_str())
            .collect())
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
            Subnet { unfit: Some("at the edge"), ..subnet("7", "d", true, &[OURS]) },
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
