//! The flags of `plan`, `doctor` and `orphans`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};

use super::ManagerFlags;
use crate::tools::names::is_dns_label;

/// Each takes the controller's own flags, so that it sees what the controller would.
#[derive(Debug, Args)]
pub(crate) struct ToolFlags {
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
    /// Only the Services in this namespace (`orphans` ignores it)
    #[arg(short, long, value_name = "NAME", value_parser = namespace)]
    pub namespace: Option<String>,
    /// The AWS profile to use, in place of AWS_PROFILE
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Output,
    /// Whether routes are left out for lack of `--cluster-cidr`.
    #[arg(skip)]
    pub skips_routes: bool,
    #[command(flatten)]
    pub manager: ManagerFlags,
}

impl ToolFlags {
    /// The controller refuses to start without `--cluster-cidr`. A tool does the rest of its work.
    pub(super) fn allow_no_cluster_cidr(&mut self) {
        let manager = &mut self.manager;
        if !manager.has_cluster_cidr() {
            self.skips_routes =
                manager.configure_cloud_routes && manager.wants(super::Controller::Route);
            manager.configure_cloud_routes = false;
            manager.pod_ranges.allocate_node_cidrs = false;
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
}

#[derive(Debug, Args)]
pub(crate) struct PlanFlags {
    /// Plan only the Services in this YAML or JSON file or directory, as if they were applied; -
    /// for standard input
    #[arg(short, long, value_name = "PATH")]
    pub filename: Vec<PathBuf>,
    /// Read the subdirectories of -f too
    #[arg(short = 'R', long, default_value = "false")]
    pub recursive: bool,
    #[command(flatten)]
    pub tool: ToolFlags,
}

#[derive(Debug, Args)]
pub(crate) struct DoctorFlags {
    /// `service`, to check only one Service
    #[arg(value_name = "KIND")]
    kind: Option<String>,
    /// That Service, as NAME or NAMESPACE/NAME
    #[arg(value_name = "NAME")]
    name: Option<String>,
    /// The account whose RBAC rules are checked, as NAMESPACE/NAME
    #[arg(long, value_name = "ACCOUNT")]
    pub service_account: Option<String>,
    #[command(flatten)]
    pub tool: ToolFlags,
}

/// The Service that `doctor service` is asked about.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct ServiceName<'a> {
    /// `None` stands for the context's namespace.
    pub namespace: Option<&'a str>,
    pub name: &'a str,
}

impl DoctorFlags {
    /// Reads `service NAME`, `service NAMESPACE/NAME` or `service/NAME`. Both parts are DNS labels,
    /// and so are safe in a URL.
    pub fn service(&self) -> Result<Option<ServiceName<'_>>> {
        const EXPECTED: &str = "expected NAMESPACE/NAME or NAME in lower case, such as default/web";
        let Some(first) = self.kind.as_deref() else { return Ok(None) };
        let (kind, text) = match self.name.as_deref() {
            Some(name) => (first, name),
            None => first.split_once('/').unwrap_or((first, "")),
        };
        if !["service", "services", "svc"].contains(&kind.to_lowercase().as_str()) {
            bail!("{kind:?} cannot be checked on its own; use `doctor service NAME`");
        }
        let (namespace, name) = match text.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (None, text),
        };
        ensure!(is_dns_label(name) && namespace.is_none_or(is_dns_label), "{text:?}: {EXPECTED}");
        let flag = self.tool.namespace.as_deref();
        if let Some((named, flag)) = namespace.zip(flag) {
            ensure!(named == flag, "{text} is not in the namespace {flag} that --namespace names");
        }
        Ok(Some(ServiceName { namespace: namespace.or(flag), name }))
    }
}

fn namespace(text: &str) -> Result<String> {
    is_dns_label(text).then(|| text.to_owned()).context("expected a name such as kube-system")
}
