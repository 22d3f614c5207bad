//! Where the cloud config comes from, and connecting to the cloud with it.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cloud_api::{CloudProvider, ConfigFile, Error, ProviderFactory, Setup};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use crate::cli::go_drivers::ConfigSearch;
use crate::cli::{CloudFlags, given};
use crate::failures::Failures;
use crate::kubernetes::{Connector, explain};

/// The maximum size of a config, which is also that of a Secret.
const MAX_BYTES: u64 = 1 << 20;
const RELOAD_PERIOD: Duration = Duration::from_secs(5);

/// A file, a key of a Secret, or nothing.
pub(crate) enum Source {
    None,
    File(String),
    Secret { api: Box<Api<Secret>>, origin: String, name: String, key: String },
}

impl Source {
    /// The file if there is one, else the Secret if the flags ask for it.
    pub async fn new(
        flags: &CloudFlags,
        provider: &str,
        connector: impl AsyncFnOnce() -> Result<Connector>,
    ) -> Result<Self> {
        if let Some(path) = given(&flags.cloud_config) {
            return Ok(Self::File(path.to_owned()));
        }
        let name = match given(&flags.cloud_config_secret_name) {
            Some(name) => name.to_owned(),
            None if flags.enable_dynamic_reloading => format!("{provider}-cloud-provider"),
            None => return Ok(Self::None),
        };
        let namespace = &flags.cloud_config_secret_namespace;
        let key = &flags.cloud_config_key;
        Ok(Self::secret(connector().await?.client(), namespace, &name, key))
    }

    fn secret(client: Client, namespace: &str, name: &str, key: &str) -> Self {
        Self::Secret {
            api: Box::new(Api::namespaced(client, namespace)),
            origin: format!("Secret {namespace}/{name}, key {key}"),
            name: name.into(),
            key: key.into(),
        }
    }

    pub async fn read(&self) -> Result<Option<ConfigFile>> {
        match self {
            Self::None => Ok(None),
            Self::File(path) => {
                let file = std::fs::File::open(path).map_err(anyhow::Error::from);
                let config = file.and_then(|file| decode(path, file));
                config.map(Some).with_context(|| format!("cannot read the cloud config {path}"))
            }
            Self::Secret { api, origin, name, key } => {
                let read = async {
                    let mut data = api.get(name).await.map_err(explain)?.data.unwrap_or_default();
                    decode(origin, &data.remove(key).context("there is no such key")?.0[..])
                };
                read.await.map(Some).with_context(|| format!("cannot read the {origin}"))
            }
        }
    }

    /// Waits until the config differs from that of `setup` and the provider accepts it. An invalid
    /// config is logged and ignored.
    pub async fn reconnect(
        &self,
        factory: &dyn ProviderFactory,
        setup: &mut Setup,
    ) -> Arc<dyn CloudProvider> {
        let mut failures = Failures::default();
        loop {
            tokio::time::sleep(RELOAD_PERIOD).await;
            let mut next = setup.clone();
            let connected = match self.read().await {
                Ok(config) if config == setup.config => continue,
                Ok(config) => {
                    next.config = config;
                    factory.connect(&next).await
                }
                Err(error) => Err(Error::transient(format!("{error:#}"))),
            };
            match connected {
                Ok(provider) => {
                    *setup = next;
                    return provider;
                }
                Err(error) => failures.note((), "keeping the old cloud config", &error),
            };
        }
    }
}

/// Looks for the config where the Go CSI driver does.
pub(crate) async fn search(
    places: &ConfigSearch,
    client: Option<Client>,
) -> Result<Option<ConfigFile>> {
    if let Some(((namespace, name), client)) = places.secret.as_ref().zip(client) {
        match Source::secret(client, namespace, name, "cloud-config").read().await {
            Ok(config) => return Ok(config),
            Err(error) => tracing::info!("trying {}: {error:#}", places.file),
        }
    }
    match Source::File(places.file.clone()).read().await {
        Err(error) if places.may_be_missing => {
            tracing::warn!("running without a cloud config: {error:#}");
            Ok(None)
        }
        read => read,
    }
}

fn decode(origin: &str, reader: impl Read) -> Result<ConfigFile> {
    let mut bytes = Vec::new();
    reader.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than the limit of 1 MiB");
    let text = str::from_utf8(&bytes).ok().context("it is not UTF-8 text; save it as UTF-8")?;
    Ok(ConfigFile::new(origin, text))
}

/// A setup with the cluster's name and the environment of this process.
pub(crate) fn setup(flags: &CloudFlags) -> Setup {
    let mut setup = Setup::new(&flags.cluster_name);
    setup.read_lag = flags.cloud_read_lag;
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        name.into_string().ok().zip(value.into_string().ok())
    };
    setup.env = std::env::vars_os().filter_map(text).collect();
    setup
}
