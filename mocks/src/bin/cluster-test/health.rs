//! Probes one backend of one frontend, on the real clock.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::{Arc, Weak};
use std::time::Instant;

use cloud_mocks::cloud::Probe;
use cloud_mocks::forwarding::{Backend, BackendState, HealthCheck};
use parking_lot::Mutex;

struct State {
    check: HealthCheck,
    backend: Backend,
    verdict: Probe,
}

/// Probes until it is dropped.
pub struct Prober(Arc<Mutex<State>>);

impl Prober {
    /// The backend is unhealthy until it has passed the healthy threshold.
    pub fn start(check: &HealthCheck, backend: &Backend) -> Self {
        let state =
            State { check: check.clone(), backend: backend.clone(), verdict: Probe::TimesOut };
        let state = Arc::new(Mutex::new(state));
        let weak = Arc::downgrade(&state);
        std::thread::spawn(move || keep_probing(&weak));
        Self(state)
    }

    pub fn update(&self, check: &HealthCheck, backend: &Backend) {
        let mut state = self.0.lock();
        state.check = check.clone();
        state.backend = backend.clone();
    }

    /// `Passes` while the backend counts as healthy, and otherwise its last failure.
    pub fn verdict(&self) -> Probe {
        self.0.lock().verdict
    }
}

fn keep_probing(state: &Weak<Mutex<State>>) {
    let mut passes = 0;
    let mut failures = 0;
    while let Some(state) = state.upgrade() {
        let started = Instant::now();
        let check = state.lock().check.clone();
        let backend = state.lock().backend.clone();
        if matches!(backend.state, BackendState::InService | BackendState::Standby) {
            let result =
                if backend.admits_probe { probe(backend.ip, &check) } else { Probe::TimesOut };
            passes = if result == Probe::Passes { passes + 1 } else { 0 };
            failures = if result == Probe::Passes { 0 } else { failures + 1 };
            let verdict = &mut state.lock().verdict;
            let still_failing = failures > 0 && *verdict != Probe::Passes;
            if passes >= check.healthy_threshold
                || failures >= check.unhealthy_threshold
                || still_failing
            {
                *verdict = result;
            }
        }
        drop(state);
        std::thread::sleep(check.interval.saturating_sub(started.elapsed()));
    }
}

fn probe(ip: Ipv4Addr, check: &HealthCheck) -> Probe {
    let attempt = || -> io::Result<Probe> {
        let address = SocketAddr::from((ip, check.port));
        let mut stream = TcpStream::connect_timeout(&address, check.timeout)?;
        let Some(path) = &check.path else { return Ok(Probe::Passes) };
        stream.set_read_timeout(Some(check.timeout))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        Ok(match line.split(' ').nth(1).and_then(|status| status.parse().ok()) {
            Some(status) if (200..=check.highest_status).contains(&status) => Probe::Passes,
            Some(status) => Probe::Status(status),
            None => Probe::Refused,
        })
    };
    attempt().unwrap_or_else(|error| match error.kind() {
        ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset => Probe::Refused,
        _ => Probe::TimesOut,
    })
}
