//! The flags of the cloud controller manager.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use cloud_api::{IpNet, Tags};

use super::go_syntax::{duration, period};
use super::legacy::LegacyFlags;
use super::selection::{self, Choice, Controller};
use super::{CloudFlags, KubeFlags, LogFlags, ServingFlags};

#[derive(Debug, Args)]
pub(crate) struct ManagerFlags {
    #[command(flatten)]
    pub cloud: CloudFlags,
    #[command(flatten)]
    pub kube: KubeFlags,
    /// The controllers to run: `x` turns one on, `-x` turns it off, and `*` stands for all but
    /// tagging. They are service, cloud-node, cloud-node-lifecycle, route, node-ipam and tagging
    #[arg(long, value_name = "LIST", default_value = "*", value_delimiter = ',')]
    #[arg(value_parser = selection::parse)]
    controllers: Vec<Choice>,
    /// Keep a cloud route to each Node's pod CIDRs; needs --cluster-cidr
    #[arg(long, default_value = "true")]
    pub configure_cloud_routes: bool,
    /// The CIDR range of the Pods, or one for each IP family
    #[arg(long, value_name = "CIDRS", default_value = "", hide_default_value = true)]
    cluster_cidr: String,
    /// Let each controller write as its own service account in kube-system
    #[arg(long, default_value = "false")]
    pub use_service_account_credentials: bool,
    /// Log what would be changed, continuously, and neither write nor take the Lease
    #[arg(long, default_value = "false")]
    pub dry_run: bool,
    /// How often to check the cloud for drift; 0 for never
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    pub resync_period: Duration,
    /// What to do about drift
    #[arg(long, value_name = "POLICY", default_value = "report")]
    pub drift: DriftPolicy,
    /// Take a cordoned Node out of its load balancers, like one that is tainted for removal
    #[arg(long, default_value = "false")]
    pub drain_cordoned_nodes: bool,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub nodes: NodeFlags,
    #[command(flatten)]
    pub election: ElectionFlags,
    #[command(flatten)]
    pub pod_ranges: PodRangeFlags,
    #[command(flatten)]
    pub tagging: TaggingFlags,
    #[command(flatten)]
    pub serving: ServingFlags,
    #[command(flatten)]
    pub legacy: LegacyFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum DriftPolicy {
    /// Report it in an event and a metric
    Report,
    /// Report it, and undo it
    Repair,
}

impl ManagerFlags {
    /// Whether `--controllers` leaves `controller` on.
    pub fn wants(&self, controller: Controller) -> bool {
        selection::is_on(&self.controllers, controller)
    }

    pub(super) fn has_cluster_cidr(&self) -> bool {
        self.cluster_cidr.split(',').any(|item| !item.trim().is_empty())
    }

    /// `--cluster-cidr`, which `purpose` cannot do without.
    pub fn cluster_cidrs(&self, purpose: &str) -> Result<Vec<IpNet>> {
        let cidrs = cidrs("--cluster-cidr", &self.cluster_cidr)?;
        ensure!(!cidrs.is_empty(), "--cluster-cidr is required {purpose}");
        Ok(cidrs)
    }
}

/// No range, one, or one for each IP family.
fn cidrs(flag: &str, list: &str) -> Result<Vec<IpNet>> {
    let parse = |item: &str| {
        let range = item.parse::<IpNet>().ok().map(|range| range.trunc());
        range.with_context(|| format!("{flag}: {item:?} is not a CIDR range such as 10.244.0.0/16"))
    };
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    let ranges = items.map(parse).collect::<Result<Vec<_>>>()?;
    match ranges[..] {
        [] | [_] => Ok(ranges),
        [a, b] if a.addr().is_ipv4() != b.addr().is_ipv4() => Ok(ranges),
        _ => bail!("{flag}: give one range, or one for each IP family"),
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Nodes")]
pub(crate) struct NodeFlags {
    /// How often the Nodes' addresses are read from the cloud
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = period)]
    pub node_status_update_frequency: Duration,
    /// How often the instances of Nodes that are not Ready are looked up
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = period)]
    pub node_monitor_period: Duration,
    /// The age below which a Node is not deleted, since the cloud may not list its instance yet
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    pub node_deletion_grace_period: Duration,
    /// The wait before routes that failed are tried again. Routes otherwise follow Node events
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = period)]
    pub route_reconciliation_period: Duration,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Leader election")]
pub(crate) struct ElectionFlags {
    /// Work only while holding a Lease, so that replicas can stand by
    #[arg(long, default_value = "true")]
    pub leader_elect: bool,
    /// How long a Lease must stay unchanged before another replica takes it
    #[arg(long = "leader-elect-lease-duration", value_name = "DURATION", default_value = "15s")]
    #[arg(value_parser = period)]
    pub lease_duration: Duration,
    /// How long the leader works on without a renewal before it exits
    #[arg(long = "leader-elect-renew-deadline", value_name = "DURATION", default_value = "10s")]
    #[arg(value_parser = period)]
    pub renew_deadline: Duration,
    /// The wait between tries to take or renew the Lease
    #[arg(long = "leader-elect-retry-period", value_name = "DURATION", default_value = "2s")]
    #[arg(value_parser = period)]
    pub retry_period: Duration,
    /// The kind of lock
    #[arg(long, value_name = "KIND", default_value = "leases", value_parser = ["leases"])]
    leader_elect_resource_lock: String,
    /// The Lease's name
    #[arg(long = "leader-elect-resource-name", value_name = "NAME")]
    #[arg(default_value = "cloud-controller-manager")]
    pub lease_name: String,
    /// The Lease's namespace
    #[arg(long = "leader-elect-resource-namespace", value_name = "NAME")]
    #[arg(default_value = "kube-system")]
    pub lease_namespace: String,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Pod CIDRs (node-ipam)")]
pub(crate) struct PodRangeFlags {
    /// Give each Node pod CIDRs out of --cluster-cidr, on clouds whose Go controller does
    #[arg(long, default_value = "false")]
    pub allocate_node_cidrs: bool,
    /// How pod CIDRs are chosen. Only RangeAllocator is supported
    #[arg(long, value_name = "TYPE", default_value = "RangeAllocator")]
    pub cidr_allocator_type: String,
    /// Ranges to leave out, since Services use them
    #[arg(long, value_name = "CIDRS", default_value = "", hide_default_value = true)]
    service_cluster_ip_range: String,
    /// The prefix length of a pod CIDR in a single-stack cluster
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size: Option<u8>,
    /// The prefix length of an IPv4 pod CIDR; 24 if not given
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size_ipv4: Option<u8>,
    /// The prefix length of an IPv6 pod CIDR; 64 if not given
    #[arg(long, value_name = "BITS")]
    node_cidr_mask_size_ipv6: Option<u8>,
}

impl PodRangeFlags {
    pub fn service_ranges(&self) -> Result<Vec<IpNet>> {
        cidrs("--service-cluster-ip-range", &self.service_cluster_ip_range)
    }

    /// The prefix length of the pod CIDRs allocated from `cluster`, one of `families` cluster ranges.
    pub fn mask_size(&self, cluster: IpNet, families: usize) -> Result<u8> {
        let set = |size: Option<u8>| size.filter(|&bits| bits != 0);
        let (of_family, default) = match cluster {
            IpNet::V4(_) => (self.node_cidr_mask_size_ipv4, 24),
            IpNet::V6(_) => (self.node_cidr_mask_size_ipv6, 64),
        };
        let single = set(self.node_cidr_mask_size).filter(|_| families == 1);
        let size = set(of_family).or(single).unwrap_or(default);
        ensure!(
            (cluster.prefix_len()..=cluster.max_prefix_len()).contains(&size),
            "--node-cidr-mask-size: /{size} ranges cannot be allocated from --cluster-cidr {cluster}"
        );
        Ok(size)
    }
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Instance tags (tagging)")]
pub(crate) struct TaggingFlags {
    /// The tags to put on each Node's instance, as `key=value,...`
    #[arg(long, value_name = "TAGS", value_delimiter = ',')]
    tags: Vec<String>,
    /// What to tag
    #[arg(long, value_name = "KIND", value_delimiter = ',', value_parser = ["instance"])]
    resources: Vec<String>,
    /// Nodes to tag a second; 0 for no limit
    #[arg(long = "tagging-controller-rate-limit", value_name = "N", default_value_t = 0.0)]
    pub rate_limit: f64,
    /// Nodes to tag at once; 0 for no limit
    #[arg(long = "tagging-controller-burst-limit", value_name = "N", default_value_t = 0)]
    pub burst_limit: u32,
}

impl TaggingFlags {
    pub fn tags(&self) -> Result<Tags> {
        let tags = tags("--tags", &self.tags)?;
        ensure!(
            !tags.is_empty() && !self.resources.is_empty(),
            "the tagging controller needs --tags and --resources=instance"
        );
        Ok(tags)
    }
}

/// The `key=value` items of `flag`.
pub(crate) fn tags(flag: &str, items: &[String]) -> Result<Tags> {
    let pair = |item: &String| match item.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => {
            Ok((key.trim().to_owned(), value.trim().to_owned()))
        }
        _ => bail!("{flag}: {item:?} is not key=value"),
    };
    items.iter().filter(|item| !item.trim().is_empty()).map(pair).collect()
}
