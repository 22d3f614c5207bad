//! What a provider is given when it starts.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::{Fence, Metrics};

/// A cloud config, from a file or a Secret. Its `Debug` form leaves the text out.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct ConfigFile {
    /// Where it came from. Every error about it starts with this.
    pub origin: String,
    /// Its text, without a byte-order mark. It may hold secrets.
    pub text: String,
}

impl ConfigFile {
    /// A config with the given text, less its byte-order mark.
    pub fn new(origin: impl Into<String>, text: &str) -> Self {
        Self { origin: origin.into(), text: text.trim_start_matches('\u{feff}').to_owned() }
    }
}

impl fmt::Debug for ConfigFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ConfigFile").field("origin", &self.origin).finish_non_exhaustive()
    }
}

/// The settings of one provider.
#[derive(Clone)]
#[non_exhaustive]
pub struct Setup {
    /// `--cluster-name`.
    pub cluster_name: String,
    /// `--cloud-config`, if it was given.
    pub config: Option<ConfigFile>,
    /// The environment variables. They may hold secrets.
    pub env: BTreeMap<String, String>,
    /// Where measurements go.
    pub metrics: Arc<dyn Metrics>,
    /// To be checked before each write.
    pub fence: Fence,
    /// `--cloud-read-lag`: how long after a write the cloud's reads may be stale.
    pub read_lag: Duration,
    /// Whether a person is running `plan`, `doctor` or `orphans`. The provider may then fall back
    /// on the credentials and settings of the cloud's own CLI.
    pub interactive: bool,
    /// `--profile` of those commands: the profile of that CLI to use.
    pub profile: Option<String>,
}

impl Setup {
    /// The default of [`Setup::read_lag`].
    pub const READ_LAG: Duration = Duration::from_secs(300);

    /// A setup with no config, an empty environment, no metrics and an open fence.
    pub fn new(cluster_name: impl Into<String>) -> Self {
        Self {
            cluster_name: cluster_name.into(),
            config: None,
            env: BTreeMap::new(),
            metrics: Arc::new(()),
            fence: Fence::default(),
            read_lag: Self::READ_LAG,
            interactive: false,
            profile: None,
        }
    }

    /// The environment variable `name`, unless it is unset or empty.
    pub fn var(&self, name: &str) -> Option<&str> {
        self.env.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

impl fmt::Debug for Setup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Setup")
            .field("cluster_name", &self.cluster_name)
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
