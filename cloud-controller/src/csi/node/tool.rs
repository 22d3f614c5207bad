//! Runs the system's storage tools: with an argument vector, never through a shell.

use std::process::Stdio;

use cloud_api::{Error, Result};
use tokio::process::Command;

/// The exit status and output of a tool.
pub(super) struct ToolOutput {
    program: String,
    /// -1 if a signal ended it.
    pub code: i32,
    pub output: String,
    pub stderr: String,
}

impl ToolOutput {
    /// An error with the tool's output. It leaves out the arguments, since a user's mount options
    /// may hold a secret.
    pub fn error(&self) -> Error {
        let words = format!("{} {}", self.stderr.trim(), self.output.trim());
        Error::transient(format!(
            "{} ended with status {}: {}",
            self.program,
            self.code,
            words.trim()
        ))
    }
}

/// Runs a tool to its end, whatever its status.
pub(super) async fn attempt(command: &mut Command) -> Result<ToolOutput> {
    let program = command.as_std().get_program().display().to_string();
    tracing::debug!("running {program}");
    let ended = command.stdin(Stdio::null()).env("LC_ALL", "C").output().await;
    let ended =
        ended.map_err(|error| Error::transient(format!("cannot run {program}: {error}")))?;
    Ok(ToolOutput {
        program,
        code: ended.status.code().unwrap_or(-1),
        output: String::from_utf8_lossy(&ended.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&ended.stderr).into_owned(),
    })
}

/// Runs a tool that must succeed.
pub(super) async fn run(command: &mut Command) -> Result<()> {
    let ran = attempt(command).await?;
    if ran.code == 0 { Ok(()) } else { Err(ran.error()) }
}
