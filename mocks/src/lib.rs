//! Stateful fakes of AWS and Azure, a real test cluster, and the demo.
//!
//! Nothing here shares code with the providers, so that it cannot share their mistakes, and
//! nothing here is linked into the product. Everything listens on loopback only, or in a network
//! namespace of its own.

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "this is test support: a broken set-up must fail the test at once"
)]

pub mod aws;
pub mod azure;
pub mod cloud;
pub mod cloud_cli;
pub mod cluster;
pub mod csi;
pub mod devices;
pub mod forwarding;
pub mod harsh;
pub mod inspect;
pub mod process;
pub mod programs;
pub mod rbac;
pub mod storage;
pub mod tap;
pub mod tls;
pub mod wire;
pub mod world;
