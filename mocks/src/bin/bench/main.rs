//! `make bench`: our release binary and Go's providers, on the same API server and the same fakes.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a step that fails must end the run")]

mod arena;
mod endpoints;
mod figures;
mod idle;
mod nodes;
mod requests;
mod results;
mod services;
mod several_balancers;
mod volumes;

use std::process::ExitCode;

use cloud_mocks::aws::MockAws as Aws;
use cloud_mocks::azure::MockAzure as Azure;
use futures::FutureExt;
use futures::future::LocalBoxFuture;

use self::Scenario::{Alone, Compared};
use crate::arena::Contender;

const USAGE: &str = "usage: bench [--runs=3] [--ours | --go] [--results=FILE] [SCENARIO...]
FILE keeps the figures. Later runs add to it, and --runs=0 only prints its report.";

enum Scenario {
    /// Runs once for each contender.
    Compared(fn(Contender) -> LocalBoxFuture<'static, ()>),
    /// Has no run of Go's own.
    Alone(fn() -> LocalBoxFuture<'static, ()>),
}

const SCENARIOS: &[(&str, Scenario)] = &[
    ("azure-burst", Compared(|who| services::burst::<Azure>(who).boxed_local())),
    ("azure-edit", Compared(|who| services::edit(who).boxed_local())),
    ("azure-restart", Compared(|who| services::restart::<Azure>(who).boxed_local())),
    ("azure-several", Alone(|| several_balancers::compare().boxed_local())),
    ("aws-burst", Compared(|who| services::burst::<Aws>(who).boxed_local())),
    ("aws-restart", Compared(|who| services::restart::<Aws>(who).boxed_local())),
    ("azure-confirming", Alone(|| services::confirming::<Azure>().boxed_local())),
    ("aws-confirming", Alone(|| services::confirming::<Aws>().boxed_local())),
    ("aws-rollout", Alone(|| endpoints::rollout().boxed_local())),
    ("aws-scale-up", Compared(|who| nodes::scale_up(who).boxed_local())),
    ("aws-new-nodes", Alone(|| nodes::initialise::<Aws>().boxed_local())),
    ("azure-new-nodes", Alone(|| nodes::initialise::<Azure>().boxed_local())),
    ("aws-small", Compared(|who| idle::memory::<Aws>(who).boxed_local())),
    ("azure-small", Compared(|who| idle::memory::<Azure>(who).boxed_local())),
    ("aws-idle", Compared(|who| idle::calls::<Aws>(who).boxed_local())),
    ("azure-idle", Compared(|who| idle::calls::<Azure>(who).boxed_local())),
    ("azure-large", Compared(|who| nodes::large_cluster(who).boxed_local())),
    ("growth", Alone(|| nodes::growth().boxed_local())),
    ("azure-attach", Compared(|who| volumes::attach_to_one_machine(who).boxed_local())),
    ("azure-shares", Compared(|who| volumes::claim_shares(who).boxed_local())),
    ("azure-hand-over", Alone(|| volumes::hand_over().boxed_local())),
    ("aws-volumes", Alone(|| volumes::create_and_attach_on_aws().boxed_local())),
    ("aws-node-plugin", Alone(|| volumes::node_plugin::<Aws>().boxed_local())),
    ("azure-node-plugin", Alone(|| volumes::node_plugin::<Azure>().boxed_local())),
    ("aws-requests", Alone(|| requests::compare::<Aws>().boxed_local())),
    ("azure-requests", Alone(|| requests::compare::<Azure>().boxed_local())),
];

#[tokio::main]
async fn main() -> ExitCode {
    let scratch = tempfile::NamedTempFile::new().unwrap();
    let mut file = scratch.path().to_owned();
    let mut runs = 3;
    let mut contenders = vec![Contender::Ours, Contender::Go];
    let mut wanted = Vec::new();
    for arg in std::env::args().skip(1) {
        if let Some(Ok(count)) = arg.strip_prefix("--runs=").map(str::parse) {
            runs = count;
        } else if let Some(path) = arg.strip_prefix("--results=") {
            file = path.into();
        } else if arg == "--ours" {
            contenders = vec![Contender::Ours];
        } else if arg == "--go" {
            contenders = vec![Contender::Go];
        } else if let Some(scenario) = SCENARIOS.iter().find(|(name, _)| *name == arg) {
            wanted.push(scenario);
        } else {
            let names: Vec<_> = SCENARIOS.iter().map(|(name, _)| *name).collect();
            eprintln!(
                "{arg:?} is not a flag or a scenario\n{USAGE}\nscenarios: {}",
                names.join(" ")
            );
            return ExitCode::FAILURE;
        }
    }
    if wanted.is_empty() {
        wanted.extend(SCENARIOS);
    }
    results::keep_in(file);
    for run in 1..=runs {
        for (name, scenario) in &wanted {
            eprintln!("{name}, run {run} of {runs}");
            match scenario {
                Compared(measure) => {
                    for &contender in &contenders {
                        measure(contender).await;
                    }
                }
                Alone(measure) if contenders.contains(&Contender::Ours) => measure().await,
                Alone(_) => eprintln!("{name} has no run of Go's own"),
            }
        }
    }
    results::report();
    ExitCode::SUCCESS
}
