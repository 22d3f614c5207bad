//! Makes snapshots idempotent by name, although Azure takes a new one for each request.
//!
//! A retry finds the snapshot in a list, by the name in its metadata. Where that list may be stale,
//! each attempt and its result are also recorded in the share's metadata, which is never stale.

use std::time::{Duration, SystemTime};

use cloud_api::{Error, ErrorKind, Parameters, Result, Snapshot, Values};
use cloud_kit::{Observed, Overlay};
use tokio::time::Instant;

use super::Shares;
use crate::storage::api::{SNAPSHOT_NAME, ShareApi, ShareState};
use crate::storage::class::digest;
use crate::storage::parameters::{METADATA, SNAPSHOT_CLASS, uses_data_plane};
use crate::storage::secret::field;
use crate::storage::share_id::{ShareId, SnapshotTime};

/// The prefix of a record's key. Its value is [`PENDING`], and then the snapshot's time.
const RECORD: &str = "k8ssnapshot";
const PENDING: &str = "pending";
/// Metadata is limited to 8 KiB. Older snapshots need no record, since every list shows them.
const RECORDS_KEPT: usize = 20;
const SOURCES_TTL: Duration = Duration::from_secs(3600);

/// What this process knows of its own requests.
pub(super) struct Attempts {
    /// From this time on, lists show the snapshots that an earlier process took.
    listings_catch_up: Instant,
    /// By name, the snapshot that was taken, or `None` after a refusal.
    outcomes: Overlay<String, Option<SnapshotTime>>,
    /// By name, the share that a snapshot was taken of.
    sources: Overlay<String, ShareId>,
}

impl Attempts {
    pub(super) fn new(read_lag: Duration) -> Self {
        Self {
            listings_catch_up: Instant::now() + read_lag,
            outcomes: Overlay::new(read_lag),
            sources: Overlay::new(SOURCES_TTL),
        }
    }
}

fn read_metadata(parameters: &Parameters) -> Result<Values> {
    let pair = |item: &str| {
        let (key, value) = item.split_once('=')?;
        let key = key.trim();
        let value = value.trim();
        let valid = key.starts_with(|first: char| !first.is_ascii_digit())
            && key.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
            && !key.eq_ignore_ascii_case(SNAPSHOT_NAME)
            && value.bytes().all(|b| matches!(b, b' '..=b'~'));
        valid.then(|| (key.to_owned(), value.to_owned()))
    };
    Ok(parameters.parse(&METADATA, |list| list.split(',').map(pair).collect())?.unwrap_or_default())
}

pub(super) async fn take(
    shares: &Shares,
    name: &str,
    source: &str,
    parameters: &Values,
) -> Result<Snapshot> {
    let parameters = Parameters::strict(parameters, SNAPSHOT_CLASS)?;
    let data_plane = uses_data_plane(&parameters)?;
    let mut metadata = read_metadata(&parameters)?;
    metadata.insert(SNAPSHOT_NAME.into(), name.into());

    let controller = &shares.controller;
    let _lock = controller.locks.lock(&ShareId::split(source).share).await;
    let (id, share) = shares.read(source).await?;
    let api: Box<dyn ShareApi> = if data_plane {
        Box::new(shares.files(&id, None).await?)
    } else {
        shares.api(&id, None)?
    };
    let attempts = &controller.attempts;
    if let Observed::Settled(other) = attempts.sources.view(&name.into(), None, Instant::now())
        && (&other.account, &other.share) != (&id.account, &id.share)
    {
        return Err(of_another_share(name, &other.share));
    }

    let record = format!("{RECORD}{}", digest(name, 16));
    let mut request = SnapshotRequest { api: api.as_ref(), attempts, name, id: &id, share, record };
    let (time, gib) = match request.find().await? {
        Some(found) => found,
        None => (request.take(&metadata).await?, request.share.gib),
    };
    attempts.sources.record(name.into(), Some(id.clone()));
    let subscription = if id.subscription.is_empty() {
        &controller.connection.subscription
    } else {
        &id.subscription
    };
    Ok(Snapshot::new(
        format!("{source}#{time}#{subscription}"),
        source,
        gib,
        SystemTime::from(time.0),
    ))
}

fn of_another_share(name: &str, share: &str) -> Error {
    Error::new(ErrorKind::AlreadyExists, format!("the snapshot {name} is of the share {share}"))
}

struct SnapshotRequest<'a> {
    api: &'a dyn ShareApi,
    attempts: &'a Attempts,
    name: &'a str,
    id: &'a ShareId,
    share: ShareState,
    /// The key of this name's record.
    record: String,
}

impl SnapshotRequest<'_> {
    /// The snapshot of that time with its size, if it exists and has the name.
    async fn confirm(&self, time: SnapshotTime) -> Result<Option<(SnapshotTime, u64)>> {
        let snapshot = self.api.get(&self.id.share, Some(time)).await?;
        let named = snapshot.filter(|it| field(&it.metadata, &[SNAPSHOT_NAME]) == Some(self.name));
        Ok(named.map(|it| (time, if it.gib == 0 { self.share.gib } else { it.gib })))
    }

    /// Finds the snapshot. `None` only if no earlier attempt can have taken it.
    async fn find(&self) -> Result<Option<(SnapshotTime, u64)>> {
        let began = Instant::now();
        let outcome = self.attempts.outcomes.view(&self.name.into(), None, began);
        let recorded = self.share.metadata.get(&self.record);
        let known = match outcome {
            Observed::Settled(Some(time)) => Some(time),
            _ => recorded.and_then(|text| SnapshotTime::parse(text)),
        };
        if let Some(time) = known
            && let Some(found) = self.confirm(time).await?
        {
            return Ok(Some(found));
        }
        for listed in self.api.snapshots(&self.id.share).await?.into_iter().rev() {
            let has_name = listed.name.as_ref().map(|name| name == self.name);
            if listed.share != self.id.share {
                if has_name == Some(true) {
                    return Err(of_another_share(self.name, &listed.share));
                }
            } else if has_name != Some(false)
                && let Some(found) = self.confirm(listed.time).await?
            {
                return Ok(Some(found));
            }
        }
        let may_be_hidden = match outcome {
            Observed::Writing { .. } => true,
            Observed::Settled(_) => false,
            _ => {
                recorded.is_some_and(|it| it == PENDING) && began < self.attempts.listings_catch_up
            }
        };
        if may_be_hidden && self.api.listing_lags() {
            let message =
                format!("the snapshot {} may have been taken, and is not listed yet", self.name);
            return Err(Error::transient(message));
        }
        Ok(None)
    }

    async fn take(&mut self, metadata: &Values) -> Result<SnapshotTime> {
        self.write_record(PENDING.into()).await?;
        let attempt = self.attempts.outcomes.begin(self.name.into(), None);
        let time = match self.api.take_snapshot(&self.id.share, metadata).await {
            Ok(time) => time,
            Err(error) => {
                if error.kind() != ErrorKind::Transient {
                    attempt.stored(Some(None));
                }
                return Err(error);
            }
        };
        attempt.stored(Some(Some(time)));
        // Best effort: with the record still pending, a retry waits for the listing.
        if let Err(error) = self.write_record(time.to_string()).await {
            tracing::warn!("recording the snapshot {}: {error}", self.name);
        }
        Ok(time)
    }

    async fn write_record(&mut self, value: String) -> Result<()> {
        if !self.api.listing_lags() {
            return Ok(());
        }
        let metadata = &mut self.share.metadata;
        let records = metadata.iter().filter(|(key, _)| key.starts_with(RECORD));
        let mut records: Vec<_> =
            records.map(|(key, value)| (value.clone(), key.clone())).collect();
        // Times sort before `PENDING`, and the oldest first.
        records.sort();
        for (_, key) in records.iter().rev().skip(RECORDS_KEPT) {
            metadata.remove(key);
        }
        metadata.insert(self.record.clone(), value);
        self.api.set_metadata(&self.id.share, metadata).await
    }
}
