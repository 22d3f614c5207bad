//! Manages shares through Resource Manager, within its rate limits.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cloud_api::{Error, Result, Values};
use cloud_kit::{Limit, Throttle};
use serde_json::{Value, json};

use super::StorageAccount;
use super::api::{ListedSnapshot, ShareApi, ShareProperties, ShareState};
use super::share_id::SnapshotTime;
use crate::Cloud;
use crate::arm::{Arm, Condition, Json};

const SECOND: Duration = Duration::from_secs(1);
/// A subscription's buckets hold 250 reads and 200 writes, and refill at 25 and 10 a second. Its
/// other clients need some of those.
const READS: Limit = Limit::new(120, 20, SECOND);
const WRITES: Limit = Limit::new(120, 8, SECOND);
/// Storage allows 100 listings in 5 minutes.
const LISTINGS: Limit = Limit::new(30, 70, Duration::from_secs(300));

/// A rate-limited ARM client, for bursts of PVCs. Each method waits for a token for one call.
pub(super) struct Management {
    pub cloud: Arc<Cloud>,
    throttle: Throttle,
}

impl Management {
    pub(super) fn new(cloud: Arc<Cloud>) -> Self {
        Self { cloud, throttle: Throttle::new(Duration::MAX) }
    }

    pub(super) async fn reading(&self) -> Result<&Arm> {
        self.throttle.acquire("reads", READS).await.map(|()| &self.cloud.arm)
    }

    pub(super) async fn writing(&self) -> Result<&Arm> {
        self.throttle.acquire("writes", WRITES).await.map(|()| &self.cloud.arm)
    }

    pub(super) async fn listing(&self) -> Result<&Arm> {
        self.throttle.acquire("listings", LISTINGS).await.map(|()| &self.cloud.arm)
    }
}

pub(super) fn shares_of(account: &StorageAccount) -> String {
    format!("{}/fileServices/default/shares", account.id)
}

/// The shares of one account.
pub(super) struct ManagedShares<'a> {
    pub management: &'a Management,
    pub account: StorageAccount,
}

impl ManagedShares<'_> {
    fn id(&self, share: &str) -> String {
        format!("{}/{share}", shares_of(&self.account))
    }
}

fn body(wanted: &ShareProperties) -> Value {
    let fields = wanted.fields().into_iter().map(|(name, _, value)| (name, value));
    json!({ "properties": fields.collect::<Value>() })
}

fn time_of(snapshot: &Value) -> Option<SnapshotTime> {
    SnapshotTime::parse(snapshot.text("properties/snapshotTime"))
}

fn condition(at: Option<SnapshotTime>) -> Condition {
    at.map_or(Condition::None, |time| Condition::ShareSnapshot(time.to_string()))
}

#[async_trait]
impl ShareApi for ManagedShares<'_> {
    async fn get(&self, share: &str, at: Option<SnapshotTime>) -> Result<Option<ShareState>> {
        let found =
            self.management.reading().await?.get_if(&self.id(share), &condition(at)).await?;
        Ok(found.map(|share| {
            let pairs = share.at("properties/metadata").as_object().into_iter().flatten();
            let text =
                |(key, value): (&String, &Value)| Some((key.clone(), value.as_str()?.into()));
            ShareState {
                gib: share.number("properties/shareQuota"),
                nfs: share.is("properties/enabledProtocols", "NFS"),
                metadata: pairs.filter_map(text).collect(),
            }
        }))
    }

    async fn create(&self, share: &str, wanted: &ShareProperties, metadata: &Values) -> Result<()> {
        let mut body = body(wanted);
        body.set("properties/metadata", json!(metadata));
        self.management.writing().await?.put(&self.id(share), &Condition::None, &body).await
    }

    async fn update(&self, share: &str, wanted: &ShareProperties) -> Result<()> {
        let body = body(wanted);
        self.management.writing().await?.patch(&self.id(share), &Condition::None, &body).await
    }

    async fn set_metadata(&self, share: &str, metadata: &Values) -> Result<()> {
        let body = json!({ "properties": { "metadata": metadata } });
        self.management.writing().await?.patch(&self.id(share), &Condition::None, &body).await
    }

    async fn delete(&self, share: &str, at: Option<SnapshotTime>) -> Result<()> {
        self.management.writing().await?.delete(&self.id(share), &condition(at)).await
    }

    async fn take_snapshot(&self, share: &str, metadata: &Values) -> Result<SnapshotTime> {
        let body = json!({ "properties": { "metadata": metadata } });
        let taken = self.management.writing().await?.snapshot_share(&self.id(share), &body).await?;
        time_of(&taken).ok_or_else(|| Error::transient("Azure did not name the snapshot"))
    }

    async fn snapshots(&self, share: &str) -> Result<Vec<ListedSnapshot>> {
        let arm = self.management.listing().await?;
        let all = arm.list_share_snapshots(&shares_of(&self.account), share).await?;
        let listed = |item: &Value| {
            Some(ListedSnapshot { share: item.name().into(), time: time_of(item)?, name: None })
        };
        Ok(all.iter().filter_map(listed).collect())
    }

    fn listing_lags(&self) -> bool {
        true
    }
}
