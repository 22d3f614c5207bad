//! The example that adds a provider from outside.

use cloud_controller::{CancellationToken, Program};
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::process::until;
use cloud_mocks::world::controller_command;
use serde_json::json;

#[allow(dead_code, reason = "its main is not called")]
#[path = "../../examples/third_cloud.rs"]
mod example;

/// The arguments of an ordinary run, for a [`Program`] in this process.
pub fn arguments(
    cluster: &cloud_mocks::cluster::TestCluster,
    provider: &str,
) -> Vec<std::ffi::OsString> {
    let command = controller_command("cloud-controller".as_ref(), cluster, provider);
    std::iter::once(command.get_program())
        .chain(command.get_args())
        .map(ToOwned::to_owned)
        .collect()
}

#[tokio::test]
async fn a_provider_from_outside_gets_the_whole_controller() {
    let (world, shutdown) = (crate::on_aws().await, CancellationToken::new());
    let user = async {
        let machine = world.cloud.launch();
        world.register(&machine).await;
        let provider_id = format!("rack://{}", machine.node_name);
        until("the Node is initialised", async || {
            world.node(&machine).await.unwrap()["spec"]["providerID"] == provider_id
        })
        .await;
        let web = world.create("web", json!({})).await;
        assert_eq!(world.address(&web).await, "192.0.2.1");
        world.delete(&web).await;
        shutdown.cancel();
    };

    let program = Program::new().provider(example::Rack);
    let (exit, ()) =
        tokio::join!(program.run(arguments(&world.cluster, "rack"), shutdown.clone()), user);

    assert_eq!(exit, std::process::ExitCode::SUCCESS);
}
