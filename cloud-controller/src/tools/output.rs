//! Standard output, in colour only on a terminal.

use std::fmt::Display;
use std::io::{IsTerminal, Write};

use clap::builder::styling::{AnsiColor, Style};

use crate::cli::Output;

pub(super) fn paint(text: impl Display, colour: AnsiColor) -> String {
    let wanted = std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let style = if wanted { colour.on_default() } else { Style::new() };
    format!("{style}{text}{style:#}")
}

/// Text from the cloud or the cluster, on one line and unable to steer a terminal.
pub(super) fn plain(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

pub(super) fn print(output: Output, json: &serde_json::Value, text: &str) {
    let text = if output == Output::Json { &format!("{json:#}\n") } else { text };
    // A reader that has seen enough, such as `head`, is no failure.
    let _ = std::io::stdout().write_all(text.as_bytes());
}
