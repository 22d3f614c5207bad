//! The controller side of the file driver.

mod create;
mod locks;
mod snapshots;
mod source;

use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{
    Disk, DiskRequest, Disks, Error, ErrorKind, Parameters, Result, Secrets, Size, Snapshot, Tags,
    Values,
};

use self::locks::Locks;
use self::snapshots::Attempts;
use super::account::{Pool, is_account_name};
use super::api::{ShareApi, ShareProperties, ShareState};
use super::class::{self, digest};
use super::connection::Connection;
use super::management::ManagedShares;
use super::parameters::{ATTRIBUTES, refuse_vhd};
use super::rest::FileService;
use super::secret::{AccountSecret, for_another_account};
use super::share_id::{ShareId, split_snapshot_id};
use crate::arm::{Json, is_forbidden};

const LARGEST_GIB: u64 = 102_400;
/// Several volumes can use a share that their class names. Each adds a metadata key with this
/// prefix to a share that we created, and the share is deleted with the last of them.
const HOLDER: &str = "k8svolume";

/// The state that all calls share.
struct Controller {
    connection: Connection,
    pool: Result<Pool>,
    driver_name: String,
    tags: Tags,
    locks: Locks,
    attempts: Attempts,
}

pub(super) struct Shares {
    controller: Arc<Controller>,
    /// The Secret that this call came with. Its account is reached through the Files REST API.
    secret: Option<AccountSecret>,
}

fn holder_key(volume: &str) -> String {
    format!("{HOLDER}{}", digest(volume, 16))
}

fn has_holders(share: &ShareState) -> bool {
    share.metadata.keys().any(|key| key.starts_with(HOLDER))
}

fn missing(id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("Azure has no share or snapshot {id:?}"))
}

impl Shares {
    pub(super) fn new(connection: Connection, driver_name: &str, tags: Tags) -> Self {
        let read_lag = connection.setup.read_lag;
        let controller = Controller {
            pool: connection.cloud.clone().map(|cloud| Pool::new(cloud, read_lag)),
            driver_name: driver_name.into(),
            locks: Locks::default(),
            attempts: Attempts::new(read_lag),
            connection,
            tags,
        };
        Self { controller: Arc::new(controller), secret: None }
    }

    fn pool(&self) -> Result<&Pool> {
        let pool = self.controller.pool.as_ref();
        pool.map_err(|error| error.clone().context("no Secret of the class opens the account"))
    }

    /// Fills in the id's account. `None` if the id is not one of this driver's.
    fn resolve(&self, mut id: ShareId) -> Result<Option<ShareId>> {
        let open = id.account.is_empty() || id.migrated;
        match &self.secret {
            _ if !id.names_a_share() => return Ok(None),
            Some(secret) if open => id.account = secret.account.clone(),
            None if open && !is_account_name(&id.account) => {
                return Err(Error::unready(format!(
                    "only a Secret names the account of the share {}, and this call has none",
                    id.share
                )));
            }
            _ => {}
        }
        Ok(Some(id).filter(ShareId::is_valid))
    }

    /// The Files REST API of the share's account.
    async fn files(&self, id: &ShareId, suffix: Option<&str>) -> Result<FileService> {
        let key = match self.secret.as_ref().filter(|secret| secret.account == id.account) {
            Some(secret) => secret.key.clone(),
            None => {
                let pool = self.pool()?;
                pool.key(&id.storage_account(&pool.cloud().config), false).await?
            }
        };
        self.controller.connection.files(&id.account, &key, suffix)
    }

    /// The Files REST API if the call has a Secret, and else Resource Manager.
    fn api(&self, id: &ShareId, suffix: Option<&str>) -> Result<Box<dyn ShareApi + '_>> {
        match &self.secret {
            Some(secret) if secret.account != id.account => Err(for_another_account(&id.account)),
            Some(secret) => {
                Ok(Box::new(self.controller.connection.files(&id.account, &secret.key, suffix)?))
            }
            None => {
                let pool = self.pool()?;
                let account = id.storage_account(&pool.cloud().config);
                Ok(Box::new(ManagedShares { management: &pool.management, account }))
            }
        }
    }

    async fn read(&self, text: &str) -> Result<(ShareId, ShareState)> {
        let id = self.resolve(ShareId::split(text))?.ok_or_else(|| missing(text))?;
        let share = self.api(&id, None)?.get(&id.share, None).await?;
        Ok((id, share.ok_or_else(|| missing(text))?))
    }

    /// What Azure says is wrong with the share's account, if the caller may read that.
    async fn problem(&self, id: &ShareId) -> Result<Option<String>> {
        if self.secret.is_some() {
            return Ok(None);
        }
        let pool = self.pool()?;
        let account = id.storage_account(&pool.cloud().config);
        let account = match pool.management.reading().await?.get(&account.id).await {
            Err(error) if is_forbidden(&error) => return Ok(None),
            read => read?.unwrap_or_default(),
        };
        let down = account.is("properties/statusOfPrimary", "unavailable");
        Ok(down.then(|| format!("the storage account {} is unavailable", id.account)))
    }

    /// Deletes the share, unless other volumes use it too. The caller holds its lock.
    async fn release(&self, id: &ShareId, api: &dyn ShareApi) -> Result<()> {
        let Some(mut share) = api.get(&id.share, None).await? else { return Ok(()) };
        if !id.volume.is_empty() {
            if share.metadata.remove(&holder_key(&id.volume)).is_none() {
                tracing::warn!(
                    "the share {} is kept: its class names it, so others may use it",
                    id.share
                );
                return Ok(());
            }
            if has_holders(&share) {
                return api.set_metadata(&id.share, &share.metadata).await;
            }
        }
        api.delete(&id.share, None).await?;
        if let Ok(pool) = self.pool() {
            pool.set_full(&id.account, None);
        }
        Ok(())
    }
}

#[async_trait]
impl Disks for Shares {
    async fn create(&self, request: &DiskRequest) -> Result<Disk> {
        create::Claim::new(self, request)?.provision().await
    }

    async fn find(&self, id: &str) -> Result<Disk> {
        let (share_id, share) = self.read(id).await?;
        let mut disk = Disk::new(id, share.gib);
        disk.shareable = true;
        disk.problem = self.problem(&share_id).await?;
        Ok(disk)
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let Some(id) = self.resolve(ShareId::split(id))? else { return Ok(()) };
        let _lock = self.controller.locks.lock(&id.share).await;
        self.release(&id, self.api(&id, None)?.as_ref()).await
    }

    async fn grow(&self, id: &str, size: Size) -> Result<u64> {
        let _lock = self.controller.locks.lock(&ShareId::split(id).share).await;
        let (id, share) = self.read(id).await?;
        if !id.vhd.is_empty() {
            return Err(refuse_vhd(&id.vhd));
        }
        if size.least <= Some(share.gib) {
            return Ok(share.gib);
        }
        let gib = size.choose(share.gib, share.gib..=LARGEST_GIB)?;
        let wanted = ShareProperties { gib: Some(gib), ..ShareProperties::default() };
        self.api(&id, None)?.update(&id.share, &wanted).await.map(|()| gib)
    }

    async fn modify(&self, id: &str, attributes: &Values) -> Result<()> {
        let wanted = class::performance(&Parameters::strict(attributes, ATTRIBUTES)?)?;
        let (id, _) = self.read(id).await?;
        if wanted == ShareProperties::default() {
            return Ok(());
        }
        self.api(&id, None)?.update(&id.share, &wanted).await
    }

    async fn snapshot(&self, name: &str, id: &str, parameters: &Values) -> Result<Snapshot> {
        snapshots::take(self, name, id, parameters).await
    }

    async fn delete_snapshot(&self, id: &str) -> Result<()> {
        let Some((id, time)) = split_snapshot_id(id) else { return Ok(()) };
        let Some(id) = self.resolve(id)? else { return Ok(()) };
        self.api(&id, None)?.delete(&id.share, Some(time)).await
    }

    fn with_secrets(self: Arc<Self>, secrets: &Secrets) -> Result<Option<Arc<dyn Disks>>> {
        let Some(secret) = AccountSecret::read(secrets)? else { return Ok(None) };
        Ok(Some(Arc::new(Self { controller: self.controller.clone(), secret: Some(secret) })))
    }
}
