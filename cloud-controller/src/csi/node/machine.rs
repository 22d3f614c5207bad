//! Finds a volume on this machine, fetches its storage key if it needs one, and mounts it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{DiskHost, Error, ErrorKind, Result, Secrets, Source, Volume};
use tokio::time::Instant;

use super::stage;
use crate::csi::access::Access;
use crate::csi::cluster::ClusterLink;

/// How long a device may take to show up. The kubelet tries again after that.
const DEVICE_DEADLINE: Duration = Duration::from_secs(30);
const DEVICE_POLL: Duration = Duration::from_millis(500);
/// The kubelet may put these among a request's secrets.
const POD_TOKENS: &str = "csi.storage.k8s.io/serviceAccount.tokens";

#[derive(Clone)]
pub(super) struct Machine {
    pub host: Arc<dyn DiskHost>,
    pub cluster: Option<Arc<ClusterLink>>,
}

impl Machine {
    /// Waits for the volume to show up.
    pub async fn locate(&self, volume: &Volume) -> Result<Source> {
        let deadline = Instant::now() + DEVICE_DEADLINE;
        while Instant::now() < deadline {
            if let Some(source) = self.host.locate(volume).await? {
                return Ok(source);
            }
            tokio::time::sleep(DEVICE_POLL).await;
        }
        Err(Error::new(ErrorKind::NotFound, "the volume's device has not appeared on this machine"))
    }

    pub async fn mount(&self, volume: &Volume, point: &Path, access: &Access) -> Result<()> {
        let Some(secrets) = self.stored_secrets(volume).await else {
            return stage::stage(&self.locate(volume).await?, point, access).await;
        };
        let mut with_secrets = volume.clone();
        with_secrets.secrets = secrets;
        let first = self.locate(&with_secrets).await?;
        let Err(error) = stage::stage(&first, point, access).await else { return Ok(()) };
        // The key may have been rotated since it was stored.
        match (first, self.host.locate(volume).await) {
            (Source::Share(old), Ok(Some(Source::Share(new))))
                if new.environment != old.environment =>
            {
                tracing::warn!("the stored key did not work, so the cloud's is tried: {error}");
                stage::stage(&Source::Share(new), point, access).await
            }
            _ => Err(error),
        }
    }

    /// The Secret that the driver asks for, if the request came without one.
    async fn stored_secrets(&self, volume: &Volume) -> Option<Secrets> {
        let has_none = volume.secrets.expose().keys().all(|key| key == POD_TOKENS);
        let name = self.host.secret_of(volume).filter(|_| has_none)?;
        // The driver has other sources for the key, and reports an error if they fail too.
        let secrets = self.cluster.as_ref()?.secrets(&name).await;
        let secrets = secrets.inspect_err(|error| tracing::warn!("reading a key: {error}")).ok();
        secrets.filter(|secrets| !secrets.expose().is_empty())
    }
}
