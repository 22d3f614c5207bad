//! `make bench`: our release binary and Go's providers, on the same API server and the same fakes.
//!
//! Arguments name the scenarios to run; without any, all of them do. `GO_PEER` may name another
//! build of the Go controller.

#![allow(clippy::unwrap_used, clippy::expect_used, reason = "a step that fails must end the run")]

mod arena;
mod endpoints;
mod figures;
mod nodes;
mod requests;
mod services;
mod several_balancers;
mod volumes;

use std::process::ExitCode;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use futures::FutureExt;

#[tokio::main]
async fn main() -> ExitCode {
    let scenarios = [
        ("azure-burst", services::burst::<MockAzure>().boxed_local()),
        ("azure-edit", services::edit().boxed_local()),
        ("azure-restart", services::restart::<MockAzure>().boxed_local()),
        ("azure-several", several_balancers::compare().boxed_local()),
        ("aws-burst", services::burst::<MockAws>().boxed_local()),
        ("aws-restart", services::restart::<MockAws>().boxed_local()),
        ("azure-confirming", services::confirming::<MockAzure>().boxed_local()),
        ("aws-confirming", services::confirming::<MockAws>().boxed_local()),
        ("aws-rollout", endpoints::rollout().boxed_local()),
        ("aws-scale-up", nodes::scale_up().boxed_local()),
        ("aws-new-nodes", nodes::initialise::<MockAws>().boxed_local()),
        ("azure-new-nodes", nodes::initialise::<MockAzure>().boxed_local()),
        ("aws-small", services::small_cluster::<MockAws>().boxed_local()),
        ("azure-small", services::small_cluster::<MockAzure>().boxed_local()),
        ("azure-large", nodes::large_cluster().boxed_local()),
        ("growth", nodes::growth().boxed_local()),
        ("azure-attach", volumes::attach_to_one_machine().boxed_local()),
        ("azure-shares", volumes::claim_shares().boxed_local()),
        ("azure-hand-over", volumes::hand_over().boxed_local()),
        ("aws-volumes", volumes::create_and_attach_on_aws().boxed_local()),
        ("aws-node-plugin", volumes::node_plugin::<MockAws>().boxed_local()),
        ("azure-node-plugin", volumes::node_plugin::<MockAzure>().boxed_local()),
        ("aws-requests", requests::compare::<MockAws>().boxed_local()),
        ("azure-requests", requests::compare::<MockAzure>().boxed_local()),
    ];
    let (wanted, names) =
        (Vec::from_iter(std::env::args().skip(1)), scenarios.each_ref().map(|s| s.0));
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("{unknown:?} is not one of: {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    for (name, scenario) in scenarios {
        if wanted.is_empty() || wanted.iter().any(|one| one == name) {
            println!("\n## {name}");
            scenario.await;
        }
    }
    ExitCode::SUCCESS
}
