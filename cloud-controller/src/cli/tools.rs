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
    /// Check only one object of this kind
    #[arg(value_name = "KIND", requires = "name")]
    kind: Option<Kind>,
    /// The object to check
    #[arg(value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    pub name: Option<(String, String)>,
    /// The account whose RBAC rules are checked, as NAMESPACE/NAME
    #[arg(long, value_name = "ACCOUNT")]
    pub service_account: Option<String>,
    #[command(flatten)]
    pub tool: ToolFlags,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Kind {
    #[value(alias = "svc", alias = "services")]
    Service,
}

/// Both parts are DNS labels, and so are safe in a URL.
fn namespaced(text: &str) -> Result<(String, String), &'static str> {
    let is_label = |part: &str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !part.is_empty() && part.chars().all(is_allowed)
    };
    let parts =
        text.split_once('/').filter(|(namespace, name)| is_label(namespace) && is_label(name));
    let (namespace, name) =
        parts.ok_or("expected NAMESPACE/NAME in lower case, such as default/web")?;
    Ok((namespace.into(), name.into()))
}
