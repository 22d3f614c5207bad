//! `--help`: one screen for each command, with the flags that most users need.

use clap::{Arg, Command};

/// The last line of every help.
pub(super) const FULL_LIST: &str = "For all flags, run `cloud-controller reference flags`.";
const WIDTH: usize = 100;

// A long name in these lists makes clap put each description on a line of its own.
const COMMON: &[&str] = &["cloud-provider", "cloud-config", "cluster-name", "kubeconfig", "v"];
const MANAGER: &[&str] = &["controllers", "cluster-cidr", "dry-run", "leader-elect"];
const TOOLS: &[&str] =
    &["context", "profile", "output", "cluster-cidr", "filename", "recursive", "service-account"];
const NODE_MANAGER: &[&str] = &["node-name", "wait-routes", "use-instance-metadata"];
const CSI: &[&str] =
    &["driver", "mode", "endpoint", "driver-option", "http-endpoint", "node-name", "extra-tags"];

fn is_shown(command: &str, flag: &str) -> bool {
    let own = match command {
        "plan" | "doctor" if flag == "namespace" => return true,
        "plan" | "doctor" | "orphans" => TOOLS,
        "node-manager" => NODE_MANAGER,
        "csi" => CSI,
        _ => MANAGER,
    };
    COMMON.contains(&flag) || own.contains(&flag)
}

/// Hides the other flags from the help of a command and its subcommands. They still work.
pub(super) fn shorten(command: Command) -> Command {
    let name = command.get_name().to_owned();
    let shorten_flag = |flag: Arg| match flag.get_long() {
        Some(long) if !is_shown(&name, long) => flag.hide(true),
        _ => flag.help_heading(None),
    };
    let footer = match command.get_after_help() {
        Some(text) => format!("{text}\n\n{FULL_LIST}"),
        None => FULL_LIST.to_owned(),
    };
    command.mut_args(shorten_flag).after_help(footer).max_term_width(WIDTH).mut_subcommands(shorten)
}
