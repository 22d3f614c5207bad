//! The command line, in the syntax of the Go programs that this one replaces.

mod connection;
mod csi;
pub(crate) mod go_drivers;
mod go_syntax;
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
pub(crate) use self::tools::{DoctorFlags, Output, PlanFlags, ToolFlags};
use crate::reference::Page;

/// Gives Services their load balancers and Nodes their identity in a cloud.
///
/// Without a command it is the cloud controller manager.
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
    /// Stands in for a program that a Go driver's manifest runs and that has no work here.
    #[command(skip)]
    Companion {
        note: &'static str,
        /// Whether it is a container that must keep running.
        stays: bool,
    },
    /// Show what the controller would change, and change nothing
    ///
    /// The exit status is 0 for no changes, 2 for changes and 1 for errors.
    Plan(Box<PlanFlags>),
    /// Check the config, the permissions, the cloud's set-up and every Service
    ///
    /// `doctor service NAMESPACE/NAME` follows a request's path to one Service, and stops at the
    /// first broken step. The exit status is 1 if there is a problem.
    Doctor(Box<DoctorFlags>),
    /// List what the cluster owns in the cloud and no longer uses, and delete nothing
    Orphans(Box<ToolFlags>),
    /// Initialise this machine's own Node, as cloud-node-manager does
    NodeManager(Box<NodeManagerFlags>),
    /// Serve volumes to Kubernetes as a CSI driver
    Csi(Box<CsiFlags>),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print a reference page of the manual
    #[command(hide = true)]
    Reference { page: Page },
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
    let cli = Cli::from_arg_matches(&definition().try_get_matches_from(args)?)?;
    Ok(cli.command.unwrap_or(Command::Manager(cli.manager)))
}

#[cfg(test)]
mod tests;
