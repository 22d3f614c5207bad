//! Creates a share in an account that has room, and creates an account if none has.

use cloud_api::{Error, ErrorKind, Result};

use super::Claim;
use crate::arm::is_missing;
use crate::storage::StorageAccount;
use crate::storage::account::{Candidate, MAX_ACCOUNTS, Wanted};
use crate::storage::api::{ShareProperties, is_full};
use crate::storage::class::digest;
use crate::storage::share_id::ShareId;

impl Claim<'_> {
    /// Creates the share in the first account with room. A copy is fastest `beside` its source.
    pub(super) async fn place(
        &self,
        wanted: &Wanted,
        candidates: Vec<Candidate>,
        beside: Option<&str>,
        share: &ShareProperties,
    ) -> Result<ShareId> {
        let available = candidates.into_iter().filter(|candidate| candidate.available);
        let mut accounts: Vec<_> = available.map(|candidate| candidate.account).collect();
        if self.class.spread {
            accounts.sort_by_cached_key(|it| digest(&format!("{}{}", it.name, self.id.share), 16));
        }
        accounts.sort_by_key(|account| Some(account.name.as_str()) != beside);
        for account in &accounts {
            if let Some(id) = self.try_in(wanted, account, share).await? {
                return Ok(id);
            }
        }
        for round in 0..MAX_ACCOUNTS {
            if let Some(account) = self.shares.pool()?.generate(wanted, round).await?
                && !accounts.contains(&account)
            {
                if self.look_in(&account.name).await?.is_some() {
                    return Err(Error::transient(format!(
                        "the share {} has appeared since it was looked up; a retry will use it",
                        self.id.share
                    )));
                }
                if let Some(id) = self.try_in(wanted, &account, share).await? {
                    return Ok(id);
                }
            }
        }
        let message = format!("all {MAX_ACCOUNTS} storage accounts of the class are full");
        Err(Error::new(ErrorKind::Exhausted, message))
    }

    /// `None` if the account is full or gone.
    async fn try_in(
        &self,
        wanted: &Wanted,
        account: &StorageAccount,
        share: &ShareProperties,
    ) -> Result<Option<ShareId>> {
        let pool = self.shares.pool()?;
        if !pool.has_room(account, share.gib.unwrap_or_default(), self.class.account_quota).await? {
            return Ok(None);
        }
        self.prepare(wanted, account).await?;
        let id = self.id_in(&account.name);
        match self.create(&id, share).await {
            Err(error) if is_full(&error) => {
                tracing::info!("the storage account {} is full: {error}", account.name);
                pool.set_full(&account.name, share.gib);
                Ok(None)
            }
            Err(error) if is_missing(&error) => Ok(None),
            outcome => outcome.map(|()| Some(id)),
        }
    }

    pub(super) async fn prepare(&self, wanted: &Wanted, account: &StorageAccount) -> Result<()> {
        let suffix = self.shares.controller.connection.suffix(self.suffix());
        self.shares.pool()?.prepare(wanted, account, suffix).await
    }
}
