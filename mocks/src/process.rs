//! Child processes that end with the test, and waiting for what they do.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use tempfile::NamedTempFile;

/// Long enough for a machine that is also compiling.
const WAIT_LIMIT: Duration = Duration::from_secs(90);
const LOG_TAIL: usize = 60;

/// Polls until `probe` gives a value, and fails the test if that takes too long.
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = probe().await {
            return value;
        }
        assert!(started.elapsed() < WAIT_LIMIT, "timed out waiting until {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Polls until `holds`, and fails the test if that takes too long.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// A free loopback port, below the range from which the kernel serves outgoing connections. None is
/// given twice, since its first user may not have bound it yet.
pub fn free_port() -> u16 {
    static GIVEN: Mutex<BTreeSet<u16>> = Mutex::new(BTreeSet::new());
    let free =
        |port: &u16| GIVEN.lock().insert(*port) && TcpListener::bind(("127.0.0.1", *port)).is_ok();
    (0..1000).map(|_| fastrand::u16(12000..30000)).find(free).expect("a free port")
}

/// Runs a program that must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [out, err] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?}: {err}{out}");
    out.into_owned()
}

/// A running program. Dropping it kills it, and shows the end of its log if the test is failing.
pub struct Process {
    name: String,
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Starts `command`, with both of its outputs going to one log.
    pub fn spawn(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(output()).stderr(output()).spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let name = Path::new(command.get_program()).file_name().unwrap().display().to_string();
        Self { name, child, log }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.log.path()).unwrap()).into_owned()
    }

    /// Where its output goes.
    pub fn log_path(&self) -> &Path {
        self.log.path()
    }

    /// Waits until it has printed `text`.
    pub async fn logged(&self, text: &str) {
        until(&format!("{} logs {text:?}", self.name), async || self.log().contains(text)).await;
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Whether it still runs.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits until it ends by itself.
    pub async fn exited(&mut self) -> ExitStatus {
        eventually(&format!("{} exits", self.name), async || self.child.try_wait().unwrap()).await
    }

    /// Waits until it ends with a failure, and returns what it printed.
    pub async fn failure(mut self) -> String {
        assert!(!self.exited().await.success(), "{} did not fail", self.name);
        self.log()
    }

    /// Sends SIGTERM and waits until it ends.
    pub async fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.exited().await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Either call fails only if the process has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() && !["etcd", "kube-apiserver"].contains(&self.name.as_str()) {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LOG_TAIL)..];
            eprintln!("--- the log of {} ends:\n{}", self.name, tail.join("\n"));
        }
    }
}
