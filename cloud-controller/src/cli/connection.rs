//! The flags that every command has: which cloud, which cluster, and how to log.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::go_syntax::duration;

#[derive(Debug, Args)]
pub(crate) struct CloudFlags {
    /// The cloud to work with (required)
    #[arg(long, value_name = "NAME")]
    pub cloud_provider: Option<String>,
    /// The provider's config file
    #[arg(long, value_name = "FILE")]
    pub cloud_config: Option<String>,
    /// The cluster's name, as it appears in the names of cloud resources
    #[arg(long, value_name = "NAME", default_value = "kubernetes")]
    pub cluster_name: String,
    /// How long the cloud's reads may lag behind a write. Changes are confirmed for this long
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = duration)]
    #[arg(help_heading = "Cloud API")]
    pub cloud_read_lag: Duration,

    /// Restart the controllers when the cloud config changes. Without --cloud-config, read it
    /// from a Secret
    #[arg(long, default_value = "false", help_heading = "Config from a Secret")]
    pub enable_dynamic_reloading: bool,
    /// The Secret that holds the cloud config; `<provider>-cloud-provider` if not given
    #[arg(long, value_name = "NAME", help_heading = "Config from a Secret")]
    pub cloud_config_secret_name: Option<String>,
    /// That Secret's namespace
    #[arg(long, value_name = "NAME", default_value = "kube-system")]
    #[arg(help_heading = "Config from a Secret")]
    pub cloud_config_secret_namespace: String,
    /// The key of the cloud config in that Secret
    #[arg(long, value_name = "KEY", default_value = "cloud-config")]
    #[arg(help_heading = "Config from a Secret")]
    pub cloud_config_key: String,
}

#[derive(Debug, Args)]
pub(crate) struct KubeFlags {
    /// The kubeconfig. A controller defaults to its Pod's service account, and a tool to KUBECONFIG
    /// or ~/.kube/config
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<String>,
    /// The API server's address, in place of the one in the kubeconfig
    #[arg(long, value_name = "URL", help_heading = "API server")]
    pub master: Option<String>,
    /// Requests a second that each controller may send; negative for no limit
    #[arg(long, value_name = "N", default_value_t = 20.0, help_heading = "API server")]
    pub kube_api_qps: f64,
    /// The burst of requests that each controller may send
    #[arg(long, value_name = "N", default_value_t = 30, help_heading = "API server")]
    pub kube_api_burst: u32,
}

#[derive(Debug, Args)]
pub(crate) struct LogFlags {
    /// The log level: 4 for debug, 6 for trace
    #[arg(short, long, value_name = "LEVEL", default_value_t = 0)]
    pub v: u32,
    /// The log format
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub logging_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum LogFormat {
    Text,
    Json,
}
