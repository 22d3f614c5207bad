//! Finds or creates a storage account, always with its kind.

mod features;
mod kind;
mod network;
mod pool;
mod wanted;

use std::fmt;
use std::sync::Arc;

use cloud_api::{Error, ErrorKind, Result, Tags};
use jiff::Timestamp;
use serde_json::Value;

pub(super) use self::features::{Features, NetworkAccess, VirtualNetwork};
pub use self::kind::{AccessTier, AccountKind, AccountSku};
pub(super) use self::pool::{Candidate, MAX_ACCOUNTS, Pool};
pub(super) use self::wanted::Wanted;
use crate::Cloud;
use crate::arm::{Arm, Condition, Json, is_stale};

pub(super) const ACCOUNTS: &str = "Microsoft.Storage/storageAccounts";
/// How many generated names are tried, since account names are globally unique.
const NAMES: u32 = 5;

/// The storage account that is wanted. By default: any `StorageV2` account of sku `Standard_LRS`
/// in the cluster's resource group and region.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AccountRequest {
    /// Its name, if it must be a particular account.
    pub name: Option<String>,
    /// Whether an account of that name is created if it does not exist.
    pub create_named: bool,
    /// What a generated name starts with: up to eight lower-case letters and digits.
    pub prefix: String,
    /// Its kind.
    pub kind: AccountKind,
    /// Its sku.
    pub sku: AccountSku,
    /// The tier of its blobs, if that matters.
    pub access_tier: Option<AccessTier>,
    /// Its region, if not the cluster's.
    pub location: Option<String>,
    /// Its resource group, if not the cluster's.
    pub resource_group: Option<String>,
    /// Its subscription, if not the cluster's.
    pub subscription: Option<String>,
    /// The tags of a new account.
    pub tags: Tags,
    /// Whether an account must have those tags to be reused.
    pub match_tags: bool,
}

/// A storage account that exists.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StorageAccount {
    /// Its resource ID.
    pub id: String,
    /// Its name.
    pub name: String,
}

impl StorageAccount {
    pub(super) fn keys_path(&self) -> String {
        format!("{}/listKeys", self.id)
    }
}

/// The key to all data of an account. Its `Debug` form does not show it.
#[derive(Clone, PartialEq, Eq)]
pub struct AccountKey(String);

impl AccountKey {
    pub(super) fn new(key: &str) -> Self {
        Self(key.into())
    }

    /// The first key in the answer of `listKeys`, or the newest.
    pub(super) fn pick(answer: &Value, latest: bool) -> Result<Self> {
        let keys = answer.items("keys").iter().filter(|key| key.filled("value").is_some());
        let created = |key: &&Value| key.text("creationTime").parse::<Timestamp>().ok();
        let key = keys.rev().max_by_key(|key| created(key).filter(|_| latest));
        key.map(|key| Self::new(key.text("value")))
            .ok_or_else(|| Error::transient("Azure lists no key of the storage account"))
    }

    /// The key, which must reach no log, error or command line.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for AccountKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AccountKey(..)")
    }
}

/// The storage accounts of a subscription. Get it from
/// [`Azure::storage_accounts`](crate::Azure::storage_accounts).
pub struct StorageAccounts {
    cloud: Arc<Cloud>,
    /// Held while an account is created, so that concurrent requests reuse it.
    turn: tokio::sync::Mutex<()>,
}

impl fmt::Debug for StorageAccounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StorageAccounts").finish_non_exhaustive()
    }
}

pub(super) fn is_account_name(name: &str) -> bool {
    (3..=24).contains(&name.len())
        && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit())
}

impl StorageAccounts {
    pub(crate) fn new(cloud: Arc<Cloud>) -> Self {
        Self { cloud, turn: tokio::sync::Mutex::default() }
    }

    /// An account whose kind, sku and location all match, created if there is none. Concurrent and
    /// repeated requests make one account, not several.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Invalid`], before any call, for a kind that cannot have the sku. For a named
    /// account, [`ErrorKind::AlreadyExists`] if it does not match, and [`ErrorKind::NotFound`] if
    /// it is missing and was not to be created.
    pub async fn ensure(&self, request: &AccountRequest) -> Result<StorageAccount> {
        let arm = &self.cloud.arm;
        let wanted = Wanted::new(request.clone(), Features::default(), &self.cloud.config)?;
        let _turn = self.turn.lock().await;
        if let Some(name) = &request.name {
            let account = wanted.account(name);
            return match read_or_create(arm, &wanted, &account, request.create_named).await? {
                Some(found) if wanted.has_kind_sku_and_location(&found) => Ok(account),
                Some(found) => {
                    let shape =
                        ["kind", "sku/name", "location"].map(|path| found.text(path)).join(", ");
                    Err(Error::new(
                        ErrorKind::AlreadyExists,
                        format!("the storage account {name} is {shape}"),
                    ))
                }
                None => Err(Error::new(
                    ErrorKind::NotFound,
                    format!("there is no storage account {name}"),
                )),
            };
        }
        let listed = arm.list(&wanted.collection).await?;
        let fitting = listed.iter().filter(|it| wanted.matches(it) && wanted.is_available(it));
        if let Some(name) = fitting.map(Json::name).min() {
            return Ok(wanted.account(name));
        }
        for round in 0..NAMES {
            let account = wanted.generated(round);
            if let Some(found) = create_generated(arm, &wanted, &account).await?
                && wanted.accepts_generated(&found)?
            {
                return Ok(account);
            }
        }
        Err(Error::unready("no free name for a storage account was found"))
    }

    /// The first key of an account.
    ///
    /// # Errors
    ///
    /// If the keys may not be listed.
    pub async fn key(&self, account: &StorageAccount) -> Result<AccountKey> {
        AccountKey::pick(&self.cloud.arm.post(&account.keys_path()).await?, false)
    }
}

/// The account, created if it is missing. `None` if someone else has taken its name.
async fn create_generated(
    arm: &Arm,
    wanted: &Wanted,
    account: &StorageAccount,
) -> Result<Option<Value>> {
    match read_or_create(arm, wanted, account, true).await {
        Err(error) if error.code() == Some("StorageAccountAlreadyTaken") => Ok(None),
        outcome => outcome,
    }
}

async fn read_or_create(
    arm: &Arm,
    wanted: &Wanted,
    account: &StorageAccount,
    create: bool,
) -> Result<Option<Value>> {
    let present = arm.get_settled(&account.id).await?;
    if !create || present.as_ref().is_some_and(|present| !present.in_state("Failed")) {
        return Ok(present);
    }
    let condition = Condition::unchanged(present.as_ref());
    match arm.put_and_get(&account.id, &condition, &wanted.body()).await {
        // Another process, or our own request whose reply was lost, got there first.
        Err(error)
            if is_stale(&error) || error.code() == Some("StorageAccountOperationInProgress") =>
        {
            arm.get_settled(&account.id).await?.map(Some).ok_or(error)
        }
        made => made.map(Some),
    }
}
