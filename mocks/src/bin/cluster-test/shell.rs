//! Helpers that run the host's programs and poll for results.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use cloud_mocks::process::run;

/// Long enough for the slowest health check on a busy machine.
const WAIT_LIMIT: Duration = Duration::from_secs(180);

/// Prints a line of progress, after the time in UTC as the logs have it.
pub fn say(text: impl AsRef<str>) {
    println!("{}  {}", jiff::Timestamp::now().strftime("%T"), text.as_ref());
}

/// A command from words that hold no spaces. Add paths as further arguments.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a [`command`] that must succeed.
pub fn exec(line: &str) -> String {
    run(&mut command(line))
}

/// Runs a command that must succeed, with `input` as its standard input.
pub fn feed(command: &mut Command, input: &str) {
    command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {errors}\n{input}");
}

/// Starts a program that ends with its pid namespace, and returns its pid.
pub fn daemon(command: &mut Command, log: &Path) -> u32 {
    let log = File::options().create(true).append(true).open(log).unwrap();
    command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
    command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}")).id()
}

/// Writes a file, and makes its folder.
pub fn write(path: impl AsRef<Path>, text: impl AsRef<[u8]>) {
    let path = path.as_ref();
    let written = fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text));
    written.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
}

/// Polls until `probe` succeeds. If that takes too long, fails with its last error.
pub async fn wait<T>(what: &str, mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(why) => assert!(started.elapsed() < WAIT_LIMIT, "timed out until {what}: {why}"),
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// For [`wait`]: an error with `state` unless `holds` is true.
pub fn require(holds: bool, state: impl std::fmt::Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(state.to_string()) }
}
