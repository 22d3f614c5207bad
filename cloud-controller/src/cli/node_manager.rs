//! The flags of the node manager.

use std::time::Duration;

use clap::Args;

use super::go_syntax::period;
use super::legacy::LegacyFlags;
use super::{CloudFlags, KubeFlags, LogFlags, ServingFlags};

#[derive(Debug, Args)]
#[command(mut_arg("secure_port", |port| port.default_value("0")))]
pub(crate) struct NodeManagerFlags {
    /// This machine's Node; the host name if not given
    #[arg(long, value_name = "NAME")]
    pub node_name: Option<String>,
    /// Mark the Node NetworkUnavailable until the route controller has made its routes
    #[arg(long, default_value = "false")]
    pub wait_routes: bool,
    /// Ask the machine's metadata service. If false, ask the cloud's API, with --cloud-config
    #[arg(long, default_value = "true")]
    pub use_instance_metadata: bool,
    /// Also set the beta forms of the type, zone and region labels
    #[arg(long, default_value = "false")]
    pub enable_deprecated_beta_topology_labels: bool,
    /// How often the Node's addresses are read
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = period)]
    pub node_status_update_frequency: Duration,
    #[command(flatten)]
    pub cloud: CloudFlags,
    #[command(flatten)]
    pub kube: KubeFlags,
    #[command(flatten)]
    pub log: LogFlags,
    #[command(flatten)]
    pub serving: ServingFlags,
    #[command(flatten)]
    pub legacy: LegacyFlags,
}

/// `--node-name`, or else the host name, as a kubelet would register it.
pub(crate) fn node_name(flag: &Option<String>) -> anyhow::Result<String> {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = super::given(flag).unwrap_or(&host).to_lowercase();
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.' | '_'));
    anyhow::ensure!(is_plain, "--node-name: {name:?} is not the name of a Node");
    Ok(name)
}
