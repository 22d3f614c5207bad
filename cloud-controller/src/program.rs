//! The program as a whole: its providers, its commands and its exit status.

use std::ffi::OsString;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use cloud_api::ProviderFactory;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::cli::{self, Command};
use crate::tools::output::write_out;
use crate::tools::{doctor, orphans, plan};
use crate::{csi, manager, node_manager, reference};

/// cloud-controller with a set of providers to choose from.
#[derive(Default)]
pub struct Program {
    providers: Vec<Arc<dyn ProviderFactory>>,
    node_manager_of: Option<&'static str>,
}

impl Program {
    /// A program without providers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a value of `--cloud-provider`.
    #[must_use]
    pub fn provider(mut self, provider: impl ProviderFactory + 'static) -> Self {
        self.providers.push(Arc::new(provider));
        self
    }

    /// Names the provider of a node manager that is started without `--cloud-provider`.
    #[must_use]
    pub fn node_manager_of(mut self, provider: &'static str) -> Self {
        self.node_manager_of = Some(provider);
        self
    }

    /// Does what `args` say, the first being the program's name, until it is done or `shutdown`
    /// is cancelled. Errors go to standard error.
    pub async fn run(
        self,
        args: impl IntoIterator<Item = impl Into<OsString>>,
        shutdown: CancellationToken,
    ) -> ExitCode {
        let command = match cli::parse(args.into_iter().map(Into::into)) {
            Ok(command) => command,
            Err(usage) => {
                // Nothing is left to do if the terminal is gone.
                let _ = usage.print();
                return if usage.use_stderr() { ExitCode::FAILURE } else { ExitCode::SUCCESS };
            }
        };
        self.execute(command, &shutdown).await.unwrap_or_else(|error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        })
    }

    async fn execute(&self, command: Command, shutdown: &CancellationToken) -> Result<ExitCode> {
        // An error means that the embedding program has chosen a provider already.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        match command {
            Command::Manager(flags) => {
                let factory = self.choose(flags.cloud.cloud_provider.as_deref())?;
                manager::run(&flags, factory, shutdown).await?;
            }
            Command::NodeManager(flags) => {
                let name = flags.cloud.cloud_provider.as_deref().or(self.node_manager_of);
                node_manager::run(&flags, self.choose(name)?, shutdown).await?;
            }
            Command::Csi(flags) => {
                let factory = self.choose(flags.cloud.cloud_provider.as_deref())?;
                csi::run(&flags, factory, shutdown).await?;
            }
            Command::Companion { note, keeps_running } => {
                eprintln!("cloud-controller: {note}");
                if keeps_running {
                    shutdown.cancelled().await;
                }
            }
            Command::Plan(flags) => {
                let factory = self.choose(flags.tool.manager.cloud.cloud_provider.as_deref())?;
                return interruptible(shutdown, plan::run(&flags, &*factory)).await?;
            }
            Command::Doctor(flags) => {
                let factory = self.choose(flags.tool.manager.cloud.cloud_provider.as_deref())?;
                return interruptible(shutdown, doctor::run(&flags, &*factory)).await?;
            }
            Command::Orphans(flags) => {
                let factory = self.choose(flags.manager.cloud.cloud_provider.as_deref())?;
                interruptible(shutdown, orphans::run(&flags, &*factory)).await??;
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(
                    shell,
                    &mut cli::definition(),
                    "cloud-controller",
                    &mut script,
                );
                write_out(&String::from_utf8_lossy(&script));
            }
            Command::Reference { page } => write_out(&reference::render(page, &self.providers)),
            Command::Version => write_out(&cli::definition().render_version()),
        }
        Ok(ExitCode::SUCCESS)
    }

    fn choose(&self, name: Option<&str>) -> Result<Arc<dyn ProviderFactory>> {
        let found = self.providers.iter().find(|provider| Some(provider.name()) == name);
        found.cloned().with_context(|| {
            let known: Vec<_> = self.providers.iter().map(|provider| provider.name()).collect();
            let problem = match name {
                Some(name) => format!("--cloud-provider: {name:?} is not known"),
                None => "--cloud-provider is required".to_owned(),
            };
            format!("{problem}; the known providers are: {}", known.join(", "))
        })
    }
}

/// For a command whose exit status is its answer, so an interruption is a failure.
async fn interruptible<T>(
    shutdown: &CancellationToken,
    work: impl Future<Output = T>,
) -> Result<T> {
    shutdown.run_until_cancelled(work).await.context("interrupted")
}

/// A token that SIGTERM or SIGINT cancels. Call it inside a tokio runtime.
pub fn cancel_on_signal() -> CancellationToken {
    let token = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        // Without a handler the signal still ends the process, without a clean shutdown.
        let Ok(mut signal) = signal(kind) else { continue };
        let token = token.clone();
        tokio::spawn(async move {
            signal.recv().await;
            token.cancel();
        });
    }
    token
}
