//! An EC2 instance, reduced to what the provider uses, and the calls that read it.

use std::collections::{BTreeMap, BTreeSet};

use aws_sdk_ec2::types as ec2;
use cloud_api::{Address, AddressKind, IpFamily, Result, Tags};
use futures::future::try_join_all;

use crate::api::{Apis, FILTER_VALUES, filter, from_ec2_tags, text};

/// An instance, or the network interface of a Fargate task.
#[derive(Clone, Debug, Default)]
pub(crate) struct Machine {
    pub id: String,
    pub state: String,
    pub instance_type: Option<String>,
    pub zone: String,
    pub vpc: String,
    pub subnet: Option<String>,
    pub private_name: String,
    pub groups: Vec<String>,
    pub tags: Tags,
    pub checks_source: bool,
    /// The primary ENI, if there are several. EC2 then requires it in place of the instance ID.
    pub primary_of_several: Option<String>,
    ipv4: Vec<Address>,
    ipv6: Vec<Address>,
}

fn addresses<'a>(pairs: impl IntoIterator<Item = (AddressKind, Option<&'a str>)>) -> Vec<Address> {
    let address = |(kind, value): (_, Option<&str>)| {
        value.filter(|value| !value.is_empty()).map(|value| Address::new(kind, value))
    };
    pairs.into_iter().filter_map(address).collect()
}

impl Machine {
    fn from_instance(instance: &ec2::Instance) -> Option<Self> {
        let state = instance.state()?.name()?.as_str();
        let in_use = |nic: &&ec2::InstanceNetworkInterface| {
            nic.status() == Some(&ec2::NetworkInterfaceStatus::InUse)
        };
        let mut nics: Vec<_> = instance.network_interfaces().iter().filter(in_use).collect();
        nics.sort_by_key(|nic| {
            let place = nic.attachment().map(|a| (a.device_index(), a.network_card_index()));
            (place.is_none(), place)
        });
        let private = nics.iter().flat_map(|nic| {
            let mut ips: Vec<_> = nic.private_ip_addresses().iter().collect();
            ips.sort_by_key(|ip| ip.primary() != Some(true));
            ips.into_iter().map(|ip| (AddressKind::InternalIp, ip.private_ip_address()))
        });
        let rest = [
            (AddressKind::ExternalIp, instance.public_ip_address()),
            (AddressKind::InternalDns, instance.private_dns_name()),
            (AddressKind::Hostname, instance.private_dns_name()),
            (AddressKind::ExternalDns, instance.public_dns_name()),
        ];
        let first_ipv6 = nics.iter().filter_map(|nic| nic.ipv6_addresses().first());
        let several = nics.first().filter(|_| instance.network_interfaces().len() > 1);
        Some(Self {
            primary_of_several: several.and_then(|nic| nic.network_interface_id.clone()),
            id: text(instance.instance_id()),
            state: state.into(),
            instance_type: instance.instance_type().map(|kind| kind.as_str().into()),
            zone: text(instance.placement().and_then(ec2::Placement::availability_zone)),
            vpc: text(instance.vpc_id()),
            subnet: instance.subnet_id.clone(),
            private_name: text(instance.private_dns_name()),
            groups: instance.security_groups().iter().map(|g| text(g.group_id())).collect(),
            tags: from_ec2_tags(instance.tags()),
            checks_source: instance.source_dest_check() != Some(false),
            ipv4: addresses(private.chain(rest)),
            ipv6: addresses(first_ipv6.map(|ip| (AddressKind::InternalIp, ip.ipv6_address()))),
        })
    }

    fn from_interface(nic: &ec2::NetworkInterface) -> Self {
        let ipv6 = nic.ipv6_addresses().first().and_then(|ip| ip.ipv6_address());
        Self {
            id: text(nic.private_ip_address()),
            zone: text(nic.availability_zone()),
            ipv4: addresses([
                (AddressKind::InternalIp, nic.private_ip_address()),
                (AddressKind::InternalDns, nic.private_dns_name()),
            ]),
            ipv6: addresses([
                (AddressKind::InternalIp, ipv6),
                (AddressKind::InternalDns, nic.private_dns_name()),
            ]),
            ..Self::default()
        }
    }

    /// A Fargate task under the name of its Node, which stands in for an instance ID.
    pub(super) fn named(self, node: &str) -> Self {
        Self { id: node.into(), ..self }
    }

    /// Whether it is being terminated, or has been.
    pub fn is_ending(&self) -> bool {
        matches!(self.state.as_str(), "shutting-down" | "terminated")
    }

    /// Whether this read of a new instance shows an earlier stage of its start than `other`.
    pub(super) fn is_earlier_than(&self, other: &Self) -> bool {
        (self.state == "pending" && other.state == "running")
            || (self.tags.is_empty() && !other.tags.is_empty())
    }

    /// Whether it is a Fargate task, which has no state, type or tags.
    pub fn is_fargate(&self) -> bool {
        self.state.is_empty()
    }

    /// Its addresses, family by family.
    pub fn addresses(&self, families: &[IpFamily]) -> Vec<Address> {
        let of = |family: &IpFamily| if *family == IpFamily::V4 { &self.ipv4 } else { &self.ipv6 };
        let mut listed = BTreeSet::new();
        families.iter().flat_map(of).filter(|address| listed.insert(*address)).cloned().collect()
    }
}

/// The instances with one of `values`. Unlike a list of IDs, a filter does not fail on a value
/// that is unknown.
pub(super) async fn matching(apis: &Apis, name: &str, values: &[String]) -> Result<Vec<Machine>> {
    let read = values.chunks(FILTER_VALUES).map(|chunk| {
        apis.ec2.list(
            "DescribeInstances",
            move |c, token| {
                let request = c.describe_instances().filters(filter(name, chunk));
                request.max_results(1000).set_next_token(token).send()
            },
            |page| {
                let instances = page.reservations().iter().flat_map(ec2::Reservation::instances);
                (instances.filter_map(Machine::from_instance).collect(), page.next_token)
            },
        )
    });
    Ok(try_join_all(read).await?.concat())
}

/// Those of the instances that EC2 lists, by ID.
pub(crate) async fn by_id(apis: &Apis, ids: Vec<String>) -> Result<BTreeMap<String, Machine>> {
    let machines = matching(apis, "instance-id", &ids).await?;
    Ok(machines.into_iter().map(|machine| (machine.id.clone(), machine)).collect())
}

/// The attached interfaces with these addresses. Each has its address as its ID.
pub(super) async fn interfaces(apis: &Apis, vpc: &str, ips: &[String]) -> Result<Vec<Machine>> {
    let read = ips.chunks(FILTER_VALUES - 2).map(|chunk| {
        apis.ec2.list(
            "DescribeNetworkInterfaces",
            move |c, token| {
                c.describe_network_interfaces()
                    .filters(filter("attachment.status", &["attached"]))
                    .filters(filter("vpc-id", &[vpc]))
                    .filters(filter("private-ip-address", chunk))
                    .max_results(1000)
                    .set_next_token(token)
                    .send()
            },
            |page| {
                let nics = page.network_interfaces().iter().map(Machine::from_interface);
                (nics.collect(), page.next_token)
            },
        )
    });
    Ok(try_join_all(read).await?.concat())
}
