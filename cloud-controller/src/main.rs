//! The cloud-controller binary: the only place that names a provider.

use cloud_controller::{Program, cancel_on_signal};

#[tokio::main(worker_threads = 2)]
async fn main() -> std::process::ExitCode {
    let program = Program::new();
    #[cfg(feature = "aws")]
    let program = program.provider(cloud_controller_aws::Aws::default());
    #[cfg(feature = "azure")]
    let program =
        program.provider(cloud_controller_azure::Azure::default()).node_manager_of("azure");
    program.run(std::env::args_os(), cancel_on_signal()).await
}
