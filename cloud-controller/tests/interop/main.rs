//! The real binary beside programs that we did not write. These tests fetch those programs, so
//! each is marked `#[ignore = "needs a peer: make interop"]`.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "these are tests")]

mod aws;
mod azure;
mod chart;
mod lease;
mod orphans;

const BINARY: &str = env!("CARGO_BIN_EXE_cloud-controller");
