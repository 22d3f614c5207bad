//! The cloud-controller binary: the only place that names a provider.

use cloud_controller::{Program, cancel_on_signal};

#[tokio::main(worker_threads = 2)]
async fn main() -> std::process::ExitCode {
    let program = Program::new().provider(cloud_controller_azure::Azure::default());
    program.run(std::env::args_os(), cancel_on_signal()).await
}
