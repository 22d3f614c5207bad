//! The calls on one account's shares, which Resource Manager and the Files REST API both offer.

use async_trait::async_trait;
use cloud_api::{Error, Result, Values};

use super::share_id::SnapshotTime;

/// The key in a snapshot's metadata that holds its CSI name, as in Go.
pub(super) const SNAPSHOT_NAME: &str = "initiator";

/// The observed state of a share or a snapshot.
pub(super) struct ShareState {
    pub gib: u64,
    pub nfs: bool,
    pub metadata: Values,
}

/// The properties to write. Those that are `None` keep their value, or get Azure's default.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) struct ShareProperties {
    pub gib: Option<u64>,
    pub protocol: Option<&'static str>,
    pub tier: Option<&'static str>,
    pub root_squash: Option<&'static str>,
    pub iops: Option<u64>,
    pub bandwidth: Option<u64>,
}

impl ShareProperties {
    /// Those that are set, each with its name in Resource Manager and its header in the REST API.
    pub(super) fn fields(&self) -> Vec<(&'static str, &'static str, serde_json::Value)> {
        let mut fields: Vec<(_, _, serde_json::Value)> = vec![
            ("shareQuota", "x-ms-share-quota", self.gib.into()),
            ("enabledProtocols", "x-ms-enabled-protocols", self.protocol.into()),
            ("accessTier", "x-ms-access-tier", self.tier.into()),
            ("rootSquash", "x-ms-root-squash", self.root_squash.into()),
            ("provisionedIops", "x-ms-share-provisioned-iops", self.iops.into()),
            (
                "provisionedBandwidthMibps",
                "x-ms-share-provisioned-bandwidth-mibps",
                self.bandwidth.into(),
            ),
        ];
        fields.retain(|(_, _, value)| !value.is_null());
        fields
    }
}

/// A snapshot in a listing.
pub(super) struct ListedSnapshot {
    pub share: String,
    pub time: SnapshotTime,
    /// Its CSI name, if the listing shows metadata.
    pub name: Option<String>,
}

#[async_trait]
pub(super) trait ShareApi: Send + Sync {
    /// The share or its snapshot; `None` if Azure says that there is none. This is never stale.
    async fn get(&self, share: &str, at: Option<SnapshotTime>) -> Result<Option<ShareState>>;

    async fn create(&self, share: &str, wanted: &ShareProperties, metadata: &Values) -> Result<()>;

    async fn update(&self, share: &str, wanted: &ShareProperties) -> Result<()>;

    /// Replaces all metadata.
    async fn set_metadata(&self, share: &str, metadata: &Values) -> Result<()>;

    /// Deletes the share or its snapshot. It succeeds if there is none.
    async fn delete(&self, share: &str, at: Option<SnapshotTime>) -> Result<()>;

    /// Never retries, since each request takes another snapshot.
    async fn take_snapshot(&self, share: &str, metadata: &Values) -> Result<SnapshotTime>;

    /// The snapshots of the share, and maybe of others.
    async fn snapshots(&self, share: &str) -> Result<Vec<ListedSnapshot>>;

    /// Whether that listing may be out of date.
    fn listing_lags(&self) -> bool;
}

/// Whether the account has no room for more GiB, IOPS or shares.
pub(super) fn is_full(error: &Error) -> bool {
    error.code().is_some_and(|code| code.ends_with("ExceedsAccountLimit"))
}
