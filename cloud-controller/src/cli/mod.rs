//! The command line, in the syntax of the Go programs that this one replaces.

mod connection;
mod csi;
pub(crate) mod go_drivers;
mod go_syntax;
mod help;
pub(crate) mod legacy;
mod manager;
mod node_manager;
mod selection;
mod serving;
mod tools;

use std::ffi::OsString;
use std::path::Path;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

pub(crate) use self::connection::{CloudFlags, KubeFlags, LogFlags, LogFormat};
pub(crate) use self::csi::{CsiFlags, CsiMode};
pub(crate) use self::go_syntax::{boolean, given};
pub(crate) use self::manager::{DriftPolicy, ElectionFlags, ManagerFlags, tags};
pub(crate) use self::node_manager::{NodeManagerFlags, node_name};
pub(crate) use self::selection::Controller;
pub(crate) use self::serving::ServingFlags;
pub(crate) use self::tools::{DoctorFlags, Output, PlanFlags, ServiceName, ToolFlags};
use crate::reference::Page;

/// A Kubernetes cloud controller manager and CSI driver. Without a command, it runs the manager.
#[derive(Debug, Parser)]
#[command(name = "cloud-controller", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    manager: Box<ManagerFlags>,
}

/// What the program was asked to do.
#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    #[command(skip)]
    Manager(Box<ManagerFlags>),
    /// Replaces a helper program in a Go driver's manifest, which has nothing to do here.
    #[command(skip)]
    Companion {
        note: &'static str,
        /// Whether it is a container that must keep running.
        keeps_running: bool,
    },
    /// Show what the controller would change, and change nothing
    #[command(after_help = "The exit status is 0 for no changes, 2 for changes and 1 for errors.")]
    Plan(Box<PlanFlags>),
    /// Check the config, the permissions, the cloud's set-up and every Service
    #[command(after_help = "`doctor service NAME` follows a request's path to one Service, and \
        stops at the first broken step. The exit status is 1 if there is a problem.")]
    Doctor(Box<DoctorFlags>),
    /// Print a script that deletes the cloud resources that the cluster no longer uses
    Orphans(Box<ToolFlags>),
    /// Initialise this machine's own Node, as cloud-node-manager does
    NodeManager(Box<NodeManagerFlags>),
    /// Serve volumes to Kubernetes as a CSI driver
    Csi(Box<CsiFlags>),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print a reference page of the manual
    Reference { page: Page },
    /// Print the version
    Version,
}

/// The definition of every command and flag.
pub(crate) fn definition() -> clap::Command {
    go_syntax::adopt(Cli::command())
}

/// Reads the arguments. Under the name of a Go program, they are that program's.
pub(crate) fn parse(args: impl Iterator<Item = OsString>) -> Result<Command, clap::Error> {
    let mut args: Vec<_> = args.map(go_syntax::normalise).collect();
    let name = args.first().and_then(|path| Path::new(path).file_name()?.to_str());
    let name = name.unwrap_or_default().to_owned();
    if let Some(driver) = go_drivers::DRIVERS.iter().find(|driver| driver.program == name) {
        return go_drivers::parse(driver, args);
    }
    if name == "cloud-node-manager" {
        args.insert(1, "node-manager".into());
    }
    go_drivers::companion(&name).map_or_else(|| parse_own(args), Ok)
}

fn parse_own(args: Vec<OsString>) -> Result<Command, clap::Error> {
    let cli = Cli::from_arg_matches(&help::shorten(definition()).try_get_matches_from(args)?)?;
    let mut command = cli.command.unwrap_or(Command::Manager(cli.manager));
    match &mut command {
        Command::Plan(flags) => flags.tool.allow_no_cluster_cidr(),
        Command::Doctor(flags) => flags.tool.allow_no_cluster_cidr(),
        Command::Orphans(flags) => flags.allow_no_cluster_cidr(),
        _ => {}
    }
    Ok(command)
}

#[cfg(test)]
mod tests;
