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

/// Text from the cloud or the cluster, on one line and without escape sequences.
pub(super) fn plain(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

pub(super) fn print(output: Output, json: &serde_json::Value, text: &str) {
    match output {
        Output::Text => write_out(text),
        Output::Json => write_out(&format!("{json:#}\n")),
    }
}

/// Unlike `print!`, it does not panic when a reader such as `head` closes the pipe.
pub(crate) fn write_out(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}
