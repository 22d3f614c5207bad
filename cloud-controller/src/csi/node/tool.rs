//! Runs the system's storage tools: with an argument vector, never through a shell.

use std::process::Stdio;

use cloud_api::{Error, Result};
use tokio::process::Command;

/// How a tool ended.
pub(super) struct Ran {
    program: String,
    /// -1 if a signal ended it.
    pub code: i32,
    pub output: String,
    pub complaints: String,
}

impl Ran {
    /// An error with the tool's own words. It leaves out the arguments, in which a user's mount
    /// options may hold a secret.
    pub fn error(&self) -> Error {
        let words = format!("{} {}", self.complaints.trim(), self.output.trim());
        Error::transient(format!(
            "{} ended with status {}: {}",
            self.program,
            self.code,
            words.trim()
        ))
    }
}

/// Runs a tool to its end, whatever its status.
pub(super) async fn attempt(command: &mut Command) -> Result<Ran> {
    let program = command.as_std().get_program().display().to_string();
    tracing::debug!("running {program}");
    let ended = command.stdin(Stdio::null()).env("LC_ALL", "C").output().await;
    let ended =
        ended.map_err(|error| Error::transient(format!("cannot run {program}: {error}")))?;
    Ok(Ran {
        program,
        code: ended.status.code().unwrap_or(-1),
        output: String::from_utf8_lossy(&ended.stdout).into_owned(),
        complaints: String::from_utf8_lossy(&ended.stderr).into_owned(),
    })
}

/// Runs a tool that must succeed.
pub(super) async fn run(command: &mut Command) -> Result<()> {
    let ran = attempt(command).await?;
    if ran.code == 0 { Ok(()) } else { Err(ran.error()) }
}
