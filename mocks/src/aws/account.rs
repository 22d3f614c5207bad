//! The resources of the fake account.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::query::{Query, Tags};
use crate::cloud::{CLUSTER, Probes};
use crate::inspect::cloud_name;

pub(super) const REGION: &str = "us-east-1";
pub(super) const VPC: &str = "vpc-0001";
pub(super) const NODE_GROUP: &str = "sg-nodes";
pub(super) const OURS: &str = "kubernetes.io/cluster/prod";
pub(super) const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];

#[derive(Clone, PartialEq)]
pub(super) struct Instance {
    pub ip: String,
    pub zone: &'static str,
    pub state: &'static str,
    pub groups: Vec<String>,
    pub checks_source: bool,
    pub hardware: Hardware,
}

/// The type, network interfaces and placement of an instance.
#[derive(Clone, PartialEq)]
pub struct Hardware {
    /// Its type.
    pub instance_type: &'static str,
    /// Its network interfaces, in the order in which EC2 lists them.
    pub interfaces: Vec<Interface>,
    /// Its public address.
    pub public_ip: Option<&'static str>,
    /// Its topology, from the top. Most types have none.
    pub network_nodes: Vec<&'static str>,
}

/// A network interface of an instance.
#[derive(Clone, PartialEq)]
pub struct Interface {
    /// 0 for the primary interface.
    pub device_index: u8,
    /// `in-use`, `attaching` or `detaching`.
    pub status: &'static str,
    /// Its private addresses, the primary one first.
    pub ipv4: Vec<String>,
    /// Its IPv6 addresses.
    pub ipv6: Vec<String>,
}

impl Interface {
    /// An interface that is in use, with `addresses` of either family.
    pub fn new(device_index: u8, addresses: &[&str]) -> Self {
        let (ipv6, ipv4) =
            addresses.iter().map(|&ip| ip.to_owned()).partition(|ip| ip.contains(':'));
        Self { device_index, status: "in-use", ipv4, ipv6 }
    }
}

pub(super) fn private_name(ip: &str) -> String {
    format!("ip-{}.ec2.internal", ip.replace('.', "-"))
}

pub(super) fn interface_id(instance: &str, device_index: u8) -> String {
    format!("eni-{device_index:02x}{}", &instance[4..])
}

impl Instance {
    pub fn name(&self) -> String {
        private_name(&self.ip)
    }
}

#[derive(Clone)]
pub(super) struct Subnet {
    pub zone: &'static str,
    pub cidr: String,
    pub ipv6_cidr: String,
    pub public: bool,
    pub free_addresses: u32,
    /// Whether it is on an Outpost, which supports neither classic load balancers nor NLBs.
    pub on_outpost: bool,
}

/// A protocol, a range of ports (-1 for all) and a source: a CIDR range, a group or a prefix list.
pub(super) type Rule = (String, i32, i32, String);

#[derive(Clone, Default, PartialEq)]
pub(super) struct Group {
    pub name: String,
    pub description: String,
    /// The rules, each with its description.
    pub rules: BTreeMap<Rule, Option<String>>,
}

/// A classic load balancer or an NLB. Settings are stored as the API parameters that set them.
#[derive(Clone, Default, PartialEq)]
pub(super) struct LoadBalancer {
    pub hostname: String,
    pub scheme: String,
    pub subnets: Vec<String>,
    pub groups: Vec<String>,
    pub attributes: Query,
    pub listeners: BTreeMap<u16, Query>,
    /// This field and the next seven are for NLBs only.
    pub arn: String,
    pub is_in_other_vpc: bool,
    /// Until when it is `provisioning`.
    pub active_at: Option<Instant>,
    pub has_endpoint_service: bool,
    pub mappings: Vec<Query>,
    /// Its IP address type and the like, where they are not the default.
    pub settings: Query,
    /// By port, the certificates that were added to a listener, and its attributes that were set.
    pub certificates: BTreeMap<u16, BTreeSet<String>>,
    pub listener_attributes: BTreeMap<u16, Query>,
    /// This field and the rest are for classic load balancers only.
    pub probe: Query,
    pub members: BTreeSet<String>,
    pub draining: BTreeMap<String, Draining>,
    pub policies: BTreeMap<String, Query>,
    pub listener_policies: BTreeMap<u16, Vec<String>>,
    pub backend_policies: BTreeMap<u16, Vec<String>>,
}

#[derive(Clone, PartialEq)]
pub(super) struct TargetGroup {
    pub settings: Query,
    pub attributes: Query,
    /// Until when each member is `initial`. A key is an instance's ID or an IP address, with a space
    /// and a port after it unless that is the group's.
    pub members: BTreeMap<String, Instant>,
    pub draining: BTreeMap<String, Draining>,
}

impl TargetGroup {
    pub fn key(&self, id: &str, port: Option<&str>) -> String {
        let own = port.filter(|port| Some(*port) != self.settings.get("Port"));
        own.map_or_else(|| id.into(), |port| format!("{id} {port}"))
    }

    /// The ID and the port in a member's key.
    pub fn target<'a>(&'a self, key: &'a str) -> (&'a str, u16) {
        let (id, port) = key.split_once(' ').unwrap_or((key, self.settings.get("Port").unwrap()));
        (id, port.parse().unwrap())
    }

    pub fn is_ipv6(&self) -> bool {
        self.settings.get("IpAddressType") == Some("ipv6")
    }
}

/// A target that has been deregistered.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Draining {
    /// Until when it still gets new connections.
    pub receives_until: Instant,
    /// Until when it is listed as draining, and keeps its open connections.
    pub listed_until: Instant,
}

#[derive(Clone, Default)]
pub(super) struct Account {
    serial: u64,
    pub page_size: usize,
    pub quotas_raised: bool,
    pub domain: &'static str,
    /// How long a state such as `provisioning` or `initial` lasts.
    pub slow_states: Duration,
    /// Whether a target group's targets get health checks only while a listener uses it.
    pub probes_attached_only: bool,
    /// Whether the account has had a load balancer, and so has ELB's service-linked role.
    pub has_elb_role: bool,
    /// During a read, how stale it is for each resource.
    pub ages: BTreeMap<String, Duration>,
    /// How long a deleted load balancer keeps its security groups in use. `held` has the end times.
    pub release_delay: Duration,
    pub held: BTreeMap<String, Instant>,
    /// By address, whether each Fargate task runs.
    pub tasks: BTreeMap<String, bool>,
    pub probes: Probes,
    pub instances: BTreeMap<String, Instance>,
    pub subnets: BTreeMap<String, Subnet>,
    pub groups: BTreeMap<String, Group>,
    /// By table, the instance for each destination.
    pub routes: BTreeMap<String, BTreeMap<String, String>>,
    /// Classic load balancers and NLBs are keyed by name, and target groups by ARN.
    pub classic: BTreeMap<String, LoadBalancer>,
    pub network: BTreeMap<String, LoadBalancer>,
    pub target_groups: BTreeMap<String, TargetGroup>,
    /// By ID, ARN or, for classic load balancers, name.
    pub tags: BTreeMap<String, Tags>,
    pub ebs: super::ebs::Ebs,
}

impl Account {
    /// A VPC whose subnets cover each way of tagging. The subnet with the lowest ID is another
    /// cluster's.
    pub fn new() -> Self {
        let mut account = Self {
            page_size: 1000,
            domain: "amazonaws.com",
            has_elb_role: true,
            ..Self::default()
        };
        let (legacy, theirs) =
            (("KubernetesCluster", "staging"), ("kubernetes.io/cluster/staging", "owned"));
        let subnets: [(usize, bool, &[_]); 5] = [
            (0, true, &[theirs, legacy]),
            (0, true, &[(OURS, "owned")]),
            (1, true, &[legacy, theirs, (OURS, "shared")]),
            (2, true, &[(OURS, "shared"), theirs, legacy]),
            (0, false, &[(OURS, "owned"), ("kubernetes.io/role/internal-elb", "1")]),
        ];
        for (n, (zone, public, tags)) in subnets.into_iter().enumerate() {
            let id = format!("subnet-000{n}");
            account.tag(&id, tags);
            account.subnets.insert(
                id,
                Subnet {
                    zone: ZONES[zone],
                    cidr: format!("10.0.{}.0/20", n * 16),
                    ipv6_cidr: format!("2001:db8:0:{}::/64", n + 1),
                    public,
                    free_addresses: 4000,
                    on_outpost: false,
                },
            );
        }
        account
            .groups
            .insert(NODE_GROUP.into(), Group { name: "nodes".into(), ..Group::default() });
        account.routes.extend(["rtb-private", "rtb-public"].map(|id| (id.into(), BTreeMap::new())));
        account.tag(NODE_GROUP, &[(OURS, "owned")]);
        account.tag("rtb-private", &[(OURS, "owned")]);
        account
    }

    /// Whether `moment` has passed for the resource `id`, as seen by the current, possibly stale,
    /// read.
    pub fn has_come(&self, moment: Instant, id: &str, now: Instant) -> bool {
        moment + self.ages.get(id).copied().unwrap_or_default() <= now
    }

    pub fn serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn tag(&mut self, id: &str, tags: &[(&str, &str)]) {
        self.add_tags(id, tags.iter().map(|&(key, value)| (key.into(), value.into())).collect());
    }

    pub fn add_tags(&mut self, id: &str, tags: Tags) {
        super::query::merge(self.tags.entry(id.into()).or_default(), tags);
    }

    pub fn tags_of(&self, id: &str) -> Tags {
        self.tags.get(id).cloned().unwrap_or_default()
    }

    pub fn release(&mut self, deleted: Option<LoadBalancer>, now: Instant) {
        let groups = deleted.into_iter().flat_map(|lb| lb.groups);
        self.held.extend(groups.map(|id| (id, now + self.release_delay)));
    }

    /// The instance that a target is, or that the VPC routes its address to.
    pub fn host_of(&self, target: &str) -> Option<&Instance> {
        let Ok(address) = target.parse::<IpAddr>() else { return self.instances.get(target) };
        let covers = |range: &str| range.parse().is_ok_and(|it: IpNet| it.contains(&address));
        let routed = self.routes.values().flatten().find(|(range, _)| covers(range));
        let has_it = |instance: &&Instance| {
            let mut all = instance.hardware.interfaces.iter();
            all.any(|nic| nic.ipv4.iter().chain(&nic.ipv6).any(|ip| ip == target))
        };
        self.instances.values().find(has_it).or(routed.map(|(_, id)| &self.instances[id]))
    }

    /// The name of the load balancer of the Service with this UID. aws-load-balancer-controller ends
    /// its names with a hash of the cluster, the UID and the scheme.
    pub fn balancer_name(&self, uid: &str) -> String {
        let is_hashed = |(name, lb): &(&String, &LoadBalancer)| {
            let hash = hex::encode(Sha256::digest(format!("{CLUSTER}{uid}{}", lb.scheme)));
            name.ends_with(&hash[..10])
        };
        let mut named = self.network.iter().filter(|(name, _)| name.starts_with("k8s-"));
        named.find(is_hashed).map_or_else(|| cloud_name(uid), |(name, _)| name.clone())
    }

    pub fn balancers(&self) -> impl Iterator<Item = (&String, &LoadBalancer)> {
        self.classic.iter().chain(&self.network)
    }
}
