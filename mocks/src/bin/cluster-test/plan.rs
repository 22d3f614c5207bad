//! The command line: which clusters to start, and what to check on each.

use std::path::PathBuf;

pub const USAGE: &str =
    "usage: cluster-test [--short] [--keep] [--product=FILE] [CLUSTER...] [CHECK...]
clusters: aws azure azure-node-ip
checks:   upgrade routes balancers affinity volume rollout drain plain-drain outages";

/// A cloud, with the config that matters to its load balancers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cluster {
    Aws,
    /// Backend pools hold NICs, which is the default.
    Azure,
    /// Backend pools hold addresses.
    AzureNodeIp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Check {
    Upgrade,
    Routes,
    Balancers,
    Affinity,
    Volume,
    Rollout,
    Drain,
    PlainDrain,
    Outages,
}

const CLUSTERS: [(&str, Cluster); 3] =
    [("aws", Cluster::Aws), ("azure", Cluster::Azure), ("azure-node-ip", Cluster::AzureNodeIp)];

const CHECKS: [(&str, Check); 9] = [
    ("upgrade", Check::Upgrade),
    ("routes", Check::Routes),
    ("balancers", Check::Balancers),
    ("affinity", Check::Affinity),
    ("volume", Check::Volume),
    ("rollout", Check::Rollout),
    ("drain", Check::Drain),
    ("plain-drain", Check::PlainDrain),
    ("outages", Check::Outages),
];

impl Cluster {
    pub fn name(self) -> &'static str {
        CLUSTERS.iter().find(|(_, cluster)| *cluster == self).unwrap().0
    }
}

pub struct Plan {
    /// One Node is replaced instead of each, and the slow checks run only if they are named.
    pub short: bool,
    /// The first cluster starts without our chart, and runs until Ctrl-C. Nothing is checked.
    pub keep: bool,
    pub product: PathBuf,
    clusters: Vec<Cluster>,
    checks: Vec<Check>,
}

impl Plan {
    pub fn parse(args: &[&str]) -> Result<Self, String> {
        let product = std::env::current_exe().unwrap().with_file_name("cloud-controller");
        let mut plan =
            Self { short: false, keep: false, product, clusters: Vec::new(), checks: Vec::new() };
        for &arg in args {
            if arg == "--short" {
                plan.short = true;
            } else if arg == "--keep" {
                plan.keep = true;
            } else if let Some(path) = arg.strip_prefix("--product=") {
                plan.product = path.into();
            } else if let Some((_, cluster)) = CLUSTERS.iter().find(|(name, _)| *name == arg) {
                plan.clusters.push(*cluster);
            } else if let Some((_, check)) = CHECKS.iter().find(|(name, _)| *name == arg) {
                plan.checks.push(*check);
            } else {
                return Err(format!("{arg:?} is not a cluster, a check or a flag"));
            }
        }
        if plan.clusters().is_empty() {
            return Err("none of these checks applies to these clusters".into());
        }
        Ok(plan)
    }

    /// The clusters that have something to check.
    pub fn clusters(&self) -> Vec<Cluster> {
        let wanted = |cluster: &Cluster| {
            let by_default = !(self.short && *cluster == Cluster::AzureNodeIp);
            self.clusters.contains(cluster) || (self.clusters.is_empty() && by_default)
        };
        let all = CLUSTERS.into_iter().map(|(_, cluster)| cluster);
        all.filter(wanted).filter(|&cluster| !self.checks(cluster).is_empty()).collect()
    }

    pub fn checks(&self, cluster: Cluster) -> Vec<Check> {
        let wanted = |check: &Check| {
            let is_slow = matches!(check, Check::PlainDrain | Check::Outages);
            self.checks.contains(check) || (self.checks.is_empty() && !(self.short && is_slow))
        };
        let applies = |check: &Check| match cluster {
            Cluster::Aws => *check != Check::Affinity,
            Cluster::Azure => !matches!(check, Check::Upgrade | Check::Rollout),
            Cluster::AzureNodeIp => matches!(check, Check::Drain | Check::PlainDrain),
        };
        CHECKS.into_iter().map(|(_, check)| check).filter(wanted).filter(applies).collect()
    }

    /// The command line of the same plan for one cluster.
    pub fn args_for(&self, cluster: Cluster) -> Vec<&'static str> {
        let checks = CHECKS.iter().filter(|(_, check)| self.checks(cluster).contains(check));
        let names = checks.map(|(name, _)| *name).chain([cluster.name()]);
        names.chain(self.short.then_some("--short")).chain(self.keep.then_some("--keep")).collect()
    }
}
