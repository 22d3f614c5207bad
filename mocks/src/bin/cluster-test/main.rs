//! `make cluster-test`: our image and chart on real kubelets, with real packets through a fake
//! cloud's load balancers.
//!
//! The program runs in five roles. On the machine, [`host`] prepares and cleans up. It starts one
//! [`vpc`] for each cluster, which starts each Node, whose init is [`boot`]. Pods run [`server`].

#![allow(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    reason = "a step that fails must end the test"
)]

mod boot;
mod cgroups;
mod chart;
mod client;
mod data_plane;
mod endpoints;
mod health;
mod host;
mod image;
mod keep;
mod needs;
mod node;
mod outages;
mod plan;
mod replacement;
mod rig;
mod rollout;
mod ruleset;
mod server;
mod shell;
mod traffic;
mod upgrade;
mod volume;
mod vpc;
mod workload;

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args[..] {
        ["as-vpc", folder, ref plan @ ..] => vpc::run(Path::new(folder), plan),
        ["as-launcher", folder] => boot::launch(Path::new(folder)),
        ["as-node", folder] => boot::init(Path::new(folder)),
        ["as-importer", folder] => image::import(Path::new(folder)),
        ["as-server"] => server::main(),
        _ => return host::main(&args),
    }
    ExitCode::SUCCESS
}
