//! The real binary, between a real API server and a fake cloud.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "these are tests")]

mod aws;
mod azure;

const BINARY: &str = env!("CARGO_BIN_EXE_cloud-controller");
