//! How Go programs spell flags, booleans and durations.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Arg, ArgAction, Command};
use jiff::SignedDuration;

/// Makes a command, and those below it, read flags as Go does: a repeated flag keeps its last
/// value, a value may start with a dash, and a boolean is bare or has its value after `=`.
pub(super) fn adopt(command: Command) -> Command {
    let adopt_flag = |flag: Arg| match flag.get_action() {
        ArgAction::SetTrue => flag
            .action(ArgAction::Set)
            .value_parser(|text: &str| boolean(text).ok_or("expected true or false"))
            .value_name("BOOL")
            .hide_possible_values(true)
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        ArgAction::Set | ArgAction::Append if !flag.is_positional() => {
            flag.allow_hyphen_values(true)
        }
        _ => flag,
    };
    command.args_override_self(true).mut_args(adopt_flag).mut_subcommands(adopt)
}

/// Go takes `--cluster_name` for `--cluster-name`.
pub(super) fn normalise(arg: OsString) -> OsString {
    match arg.to_str() {
        Some(flag) if flag.starts_with("--") => {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            (name.replace('_', "-") + value).into()
        }
        _ => arg,
    }
}

/// The value of a flag, unless it is empty, which for Go is the same as absent.
pub(crate) fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

/// A boolean in any of Go's spellings.
pub(crate) fn boolean(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// Longer than any period that makes sense, and short enough to add to a clock.
const LONGEST: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A duration such as `300ms`, `1.5h`, `2h45m` or `0`.
pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse() };
    let duration = parsed.ok().and_then(|signed| Duration::try_from(signed).ok());
    duration.filter(|&d| d <= LONGEST).ok_or("expected a duration such as 300ms, 1.5h or 2h45m")
}

/// A duration that is not zero.
pub(super) fn period(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|period| !period.is_zero()).ok_or("expected more than 0")
}
