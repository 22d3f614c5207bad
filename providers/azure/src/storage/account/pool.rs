//! Finds and caches the storage accounts that may hold a class's shares.
//!
//! A retry must find the account that an earlier attempt chose, even after a restart and with a
//! stale list. So a share goes only into an account with a generated name, which is read by that
//! name, or into one that is too old for any list to miss.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::Result;
use cloud_kit::{Observed, Overlay, SharedRead};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::network::{PrivateEndpoint, open_subnets};
use super::{AccountKey, NetworkAccess, StorageAccount, Wanted, create_generated, read_or_create};
use crate::Cloud;
use crate::arm::{Condition, Json};
use crate::storage::management::{Management, shares_of};

/// How many generated accounts one class can fill.
pub(in crate::storage) const MAX_ACCOUNTS: u32 = 50;
/// How long account reads are cached for later PVCs.
const CACHE_TTL: Duration = Duration::from_secs(15);
/// How long we cache that a network or a file service was set up, or that an account was full.
const SETUP_TTL: Duration = Duration::from_secs(600);

/// An account in which an earlier attempt may have made the share.
pub(in crate::storage) struct Candidate {
    pub account: StorageAccount,
    /// Whether it can be given new shares.
    pub available: bool,
}

/// Cached reads that concurrent callers share, by resource ID.
struct ReadCache<T>(Mutex<HashMap<String, Arc<SharedRead<T>>>>);

impl<T> ReadCache<T> {
    /// A result that is at most `age` old. A cached error is retried.
    async fn get<F>(&self, id: &str, age: Duration, read: impl Fn() -> F) -> Result<Arc<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let new = || Arc::new(SharedRead::new(Duration::ZERO));
        let shared = self.0.lock().entry(id.to_lowercase()).or_insert_with(new).clone();
        let now = Instant::now();
        let reading = match shared.get(now.checked_sub(age).unwrap_or(now), read()).await {
            Err(_) if !age.is_zero() => shared.get(now, read()).await,
            reading => reading,
        };
        Ok(reading?.value)
    }
}

fn cached<V: Clone>(memory: &Overlay<String, V>, key: &str) -> Option<V> {
    match memory.view(&key.to_owned(), None, Instant::now()) {
        Observed::Settled(value) => Some(value),
        _ => None,
    }
}

pub(in crate::storage) struct Pool {
    pub management: Management,
    read_lag: Duration,
    listings: ReadCache<Vec<Value>>,
    keys: ReadCache<Value>,
    /// The generated accounts that were found ready, by name.
    generated: Overlay<String, Value>,
    /// By account, the smallest share that it had no room for.
    full: Overlay<String, u64>,
    /// By account, the GiB of its shares.
    used: Overlay<String, u64>,
    /// The subnets that have the service endpoint, by the class's network settings.
    subnets: Overlay<String, Vec<String>>,
    /// The accounts whose file service and private endpoint are already set up for a class.
    prepared: Overlay<String, ()>,
    /// Held while an account is created, so that concurrent PVCs reuse it.
    creating: tokio::sync::Mutex<()>,
    /// The same for networks and file services.
    preparing: tokio::sync::Mutex<()>,
}

impl Pool {
    pub(in crate::storage) fn new(cloud: Arc<Cloud>, read_lag: Duration) -> Self {
        Self {
            management: Management::new(cloud),
            read_lag,
            listings: ReadCache(Mutex::default()),
            keys: ReadCache(Mutex::default()),
            generated: Overlay::new(CACHE_TTL),
            full: Overlay::new(SETUP_TTL),
            used: Overlay::new(CACHE_TTL + read_lag),
            subnets: Overlay::new(SETUP_TTL),
            prepared: Overlay::new(SETUP_TTL),
            creating: Default::default(),
            preparing: Default::default(),
        }
    }

    pub(in crate::storage) fn cloud(&self) -> &Cloud {
        &self.management.cloud
    }

    /// A key that was listed after this call began, so never one from before a rotation.
    pub(in crate::storage) async fn key(
        &self,
        account: &StorageAccount,
        latest: bool,
    ) -> Result<AccountKey> {
        let list = || async { self.management.writing().await?.post(&account.keys_path()).await };
        AccountKey::pick(&*self.keys.get(&account.id, Duration::ZERO, list).await?, latest)
    }

    /// The existing accounts of the class, by name.
    pub(in crate::storage) async fn candidates(&self, wanted: &Wanted) -> Result<Vec<Candidate>> {
        let mut found = BTreeMap::new();
        if wanted.features.only_for.is_none() {
            let list = || async { self.management.listing().await?.list(&wanted.collection).await };
            let listed = self.listings.get(&wanted.collection, CACHE_TTL, list).await?;
            for account in listed.iter().filter(|account| wanted.matches(account)) {
                let available = wanted.is_available(account) && self.is_in_every_listing(account);
                found.insert(account.name().to_owned(), available);
            }
        }
        for round in 0..MAX_ACCOUNTS {
            let account = wanted.generated(round);
            let Some(present) = self.read_generated(&account).await? else { break };
            found.insert(account.name, wanted.accepts_generated(&present).unwrap_or(false));
        }
        let candidate = |(name, available): (String, _)| Candidate {
            account: wanted.account(&name),
            available,
        };
        Ok(found.into_iter().map(candidate).collect())
    }

    fn is_in_every_listing(&self, account: &Value) -> bool {
        let created = account.text("properties/creationTime").parse::<Timestamp>();
        self.read_lag.is_zero()
            || created.ok().is_none_or(|created| {
                Timestamp::now().duration_since(created).as_secs_f64() > self.read_lag.as_secs_f64()
            })
    }

    async fn read_generated(&self, account: &StorageAccount) -> Result<Option<Value>> {
        if let Some(present) = cached(&self.generated, &account.name) {
            return Ok(Some(present));
        }
        let present = self.management.reading().await?.get(&account.id).await?;
        self.remember(account, present.as_ref());
        Ok(present)
    }

    fn remember(&self, account: &StorageAccount, present: Option<&Value>) {
        let ready = present.filter(|present| present.in_state("Succeeded"));
        self.generated.record(account.name.clone(), ready.cloned());
    }

    /// The class's `round`th generated account, created if it is missing. `None` if it is unusable.
    pub(in crate::storage) async fn generate(
        &self,
        wanted: &Wanted,
        round: u32,
    ) -> Result<Option<StorageAccount>> {
        let account = wanted.generated(round);
        // An account for a single volume is not shared, so it needs no lock.
        let shared = wanted.features.only_for.is_none();
        let _turn = if shared { Some(self.creating.lock().await) } else { None };
        let mut present = cached(&self.generated, &account.name);
        if present.is_none() {
            present = create_generated(self.management.writing().await?, wanted, &account).await?;
            self.remember(&account, present.as_ref());
        }
        let Some(present) = present else { return Ok(None) };
        Ok(wanted.accepts_generated(&present)?.then_some(account))
    }

    /// Creates an account that the class names, if it is missing.
    pub(in crate::storage) async fn create_named(
        &self,
        wanted: &Wanted,
        account: &StorageAccount,
    ) -> Result<()> {
        let _turn = self.creating.lock().await;
        read_or_create(self.management.reading().await?, wanted, account, true).await.map(drop)
    }

    /// Whether a share of this size is worth trying in the account.
    pub(in crate::storage) async fn has_room(
        &self,
        account: &StorageAccount,
        gib: u64,
        quota: Option<u64>,
    ) -> Result<bool> {
        if cached(&self.full, &account.name).is_some_and(|refused| gib >= refused) {
            return Ok(false);
        }
        let Some(quota) = quota else { return Ok(true) };
        let shares = shares_of(account);
        let list = || async { self.management.listing().await?.list(&shares).await };
        let listed = self.listings.get(&shares, CACHE_TTL, list).await?;
        let listed = listed.iter().map(|share| share.number("properties/shareQuota")).sum::<u64>();
        // A list may miss the most recently created shares.
        let used = listed.max(cached(&self.used, &account.name).unwrap_or(0));
        if used <= quota {
            self.used.record(account.name.clone(), Some(used + gib));
        }
        Ok(used <= quota)
    }

    /// Records that the account had no room for so many GiB, or that it may have room again.
    pub(in crate::storage) fn set_full(&self, account: &str, gib: Option<u64>) {
        self.full.record(account.into(), gib);
    }

    /// The subnets that the class's accounts must admit, each with the service endpoint.
    pub(in crate::storage) async fn subnets(&self, access: &NetworkAccess) -> Result<Vec<String>> {
        let NetworkAccess::Subnets(network) = access else { return Ok(Vec::new()) };
        let key = json!(network).to_string();
        let _turn = self.preparing.lock().await;
        if let Some(subnets) = cached(&self.subnets, &key) {
            return Ok(subnets);
        }
        let subnets = open_subnets(self.cloud(), network).await?;
        self.subnets.record(key, Some(subnets.clone()));
        Ok(subnets)
    }

    /// Applies the settings that cannot be given at account creation, before the first share.
    pub(in crate::storage) async fn prepare(
        &self,
        wanted: &Wanted,
        account: &StorageAccount,
        storage_suffix: &str,
    ) -> Result<()> {
        let features = &wanted.features;
        let private = matches!(features.network, NetworkAccess::Private { .. });
        if !private && features.file_service().is_empty() {
            return Ok(());
        }
        let key = json!([account.name, features, storage_suffix]).to_string();
        let _turn = self.preparing.lock().await;
        if cached(&self.prepared, &key).is_some() {
            return Ok(());
        }
        self.set_file_service(account, &features.file_service()).await?;
        if let NetworkAccess::Private { network, link, dns_group } = &features.network {
            let link = link.as_deref();
            let dns_group = dns_group.as_deref();
            let endpoint = PrivateEndpoint { account, network, link, dns_group, storage_suffix };
            endpoint.ensure(self.cloud()).await?;
        }
        self.prepared.record(key, Some(()));
        Ok(())
    }

    async fn set_file_service(
        &self,
        account: &StorageAccount,
        switches: &[(&str, bool)],
    ) -> Result<()> {
        if switches.is_empty() {
            return Ok(());
        }
        let id = format!("{}/fileServices/default", account.id);
        let present = self.management.reading().await?.get(&id).await?.unwrap_or_default();
        let mut change = Value::Null;
        for &(path, on) in switches.iter().filter(|(path, on)| present.flag(path) != *on) {
            change.set(path, on);
        }
        if change.is_null() {
            return Ok(());
        }
        if change.flag("properties/shareDeleteRetentionPolicy/enabled") {
            change.set("properties/shareDeleteRetentionPolicy/days", 7);
        }
        self.management.writing().await?.put(&id, &Condition::None, &change).await
    }
}
