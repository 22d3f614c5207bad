//! The flags of `plan`, `doctor` and `orphans`.

use clap::{Args, ValueEnum};

use super::ManagerFlags;

/// Each takes the controller's own flags, so that it sees what the controller would.
#[derive(Debug, Args)]
pub(crate) struct ToolFlags {
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Output,
    #[command(flatten)]
    pub manager: ManagerFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Output {
    Text,
    Json,
}

#[derive(Debug, Args)]
pub(crate) struct PlanFlags {
    /// Plan only the Services in this YAML or JSON file, as if they were applied; - for standard
    /// input
    #[arg(short, long, value_name = "FILE")]
    pub filename: Vec<String>,
    #[command(flatten)]
    pub tool: ToolFlags,
}

#[derive(Debug, Args)]
pub(crate) struct DoctorFlags {
    /// The account whose RBAC rules are checked, as NAMESPACE/NAME
    #[arg(long, value_name = "ACCOUNT")]
    pub service_account: Option<String>,
    #[command(flatten)]
    pub tool: ToolFlags,
}
