//! What a run cost.

use std::time::Instant;

use cloud_mocks::process::Process;
use cloud_mocks::tap::{Call, Tap};

use crate::results::Row;

#[derive(Clone, Debug, Default)]
pub struct Figures {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_mib: f64,
    /// How much of the machine's CPU time all processes used meanwhile.
    pub busy_percent: f64,
    /// Throttled ones included. Sign-ins and metadata are left out.
    pub calls: Vec<Call>,
}

impl Figures {
    pub fn count(&self, test: impl Fn(&Call) -> bool) -> f64 {
        self.calls.iter().filter(|call| test(call)).count() as f64
    }

    pub fn record(&self, row: Row) {
        row.record("Seconds", self.seconds);
        row.record("Reads", self.count(|call| !call.write));
        row.record("Writes", self.count(|call| call.write));
        row.record("Peak MiB", self.peak_mib);
        row.record("CPU seconds", self.cpu_seconds);
        row.record("Machine busy %", self.busy_percent.round());
    }
}

/// Measures from its start. The peak is that of the process's whole life.
pub struct Stopwatch {
    tap: Tap,
    started: Instant,
    cpu_seconds: f64,
    ticks: Ticks,
}

impl Stopwatch {
    /// Without a process, all the CPU time of the one given to [`Stopwatch::stop`] counts.
    pub fn start(tap: &Tap, process: Option<&Process>) -> Self {
        tap.forget();
        Self {
            tap: tap.clone(),
            cpu_seconds: process.map_or(0.0, cpu_seconds),
            ticks: Ticks::now(),
            started: Instant::now(),
        }
    }

    /// After a restart, the CPU time and the peak are those of the new process alone.
    pub fn follow_new_process(&mut self) {
        self.cpu_seconds = 0.0;
    }

    pub fn stop(self, process: &Process) -> Figures {
        let (seconds, mut calls) = (self.started.elapsed().as_secs_f64(), self.tap.calls());
        calls.retain(|call| !["login", "imds"].contains(&call.api));
        let peak_mib = mib(process, "VmHWM:");
        let cpu_seconds = cpu_seconds(process) - self.cpu_seconds;
        let now = Ticks::now();
        let idle = (now.idle - self.ticks.idle) / (now.all - self.ticks.all).max(1.0);
        Figures { seconds, calls, peak_mib, cpu_seconds, busy_percent: 100.0 * (1.0 - idle) }
    }
}

/// The CPU time of the whole machine.
struct Ticks {
    idle: f64,
    all: f64,
}

impl Ticks {
    fn now() -> Self {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        let fields = stat.split_whitespace().skip(1).take(8);
        let ticks: Vec<f64> = fields.map(|field| field.parse().unwrap()).collect();
        // The fourth field is `idle`, and the fifth `iowait`.
        Self { idle: ticks[3] + ticks[4], all: ticks.iter().sum() }
    }
}

/// A figure of the process's memory, by its label in `/proc`.
pub fn mib(process: &Process, label: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let size = status.lines().find_map(|line| line.strip_prefix(label)).expect("the process runs");
    size.trim_end_matches("kB").trim().parse::<f64>().unwrap() / 1024.0
}

/// The scheduler counts in nanoseconds, where `stat` has hundredths of a second. It counts by
/// thread, and the threads that do either controller's work last as long as the process.
fn cpu_seconds(process: &Process) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let stats = threads
        .flatten()
        .filter_map(|it| std::fs::read_to_string(it.path().join("schedstat")).ok());
    stats.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
}
