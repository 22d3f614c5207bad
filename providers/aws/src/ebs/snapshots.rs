//! EBS snapshots.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime};

use aws_sdk_ec2::types::{self as ec2, Filter, ResourceType, SnapshotState, TagSpecification};
use cloud_api::{Error, ErrorKind, Parameters, Result, Snapshot, Tags, Values};
use cloud_kit::{Observed, Overlay};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::parameters::SNAPSHOT;
use super::recent_writes::pause;
use super::snapshot_class::SnapshotClass;
use super::tags::SNAPSHOT_NAME;
use super::{Ebs, gib, is_id, missing, unless_gone};
use crate::api::{Tolerate, ec2_tags, filter, may_have_worked, of_unknown_outcome, text};

pub(super) struct Snapshots {
    /// The snapshots that this process has recently taken, by name. `None` until EC2 has answered.
    own: Overlay<String, Option<Snapshot>>,
    /// The ids of those that it has locked or given fast restores.
    configured: Mutex<HashSet<String>>,
}

impl Snapshots {
    pub fn new(read_lag: Duration) -> Self {
        Self { own: Overlay::new(read_lag), configured: Mutex::default() }
    }
}

fn snapshot(found: &ec2::Snapshot) -> Snapshot {
    let taken =
        found.start_time.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH);
    let mut snapshot = Snapshot::new(
        text(found.snapshot_id()),
        text(found.volume_id()),
        gib(found.volume_size),
        taken,
    );
    snapshot.ready = found.state() == Some(&SnapshotState::Completed);
    snapshot
}

/// `only_ours` leaves out public snapshots and those that other accounts share with us.
async fn describe(
    ebs: &Ebs,
    filter: Option<Filter>,
    only_ours: bool,
) -> Result<Vec<ec2::Snapshot>> {
    let send = |c: &aws_sdk_ec2::Client, token| {
        let describe =
            c.describe_snapshots().set_filters(filter.clone().map(|filter| vec![filter]));
        describe
            .set_owner_ids(only_ours.then(|| vec!["self".into()]))
            .max_results(1000)
            .set_next_token(token)
            .send()
    };
    let began = Instant::now();
    let read = ebs.ec2.list("DescribeSnapshots", send, |page| {
        (page.snapshots.unwrap_or_default(), page.next_token)
    });
    let mut found = read.await?;
    found.retain(|it| {
        !ebs.recent_writes.deleted.contains(it.snapshot_id().unwrap_or_default(), began)
    });
    Ok(found)
}

pub(super) async fn list(ebs: &Ebs, id: Option<&str>) -> Result<Vec<Snapshot>> {
    if id.is_some_and(|id| !is_id("snap", id)) {
        return Ok(Vec::new());
    }
    let began = Instant::now();
    let found = describe(ebs, id.map(|id| filter("snapshot-id", &[id])), id.is_none()).await?;
    let mut all: Vec<_> = found.iter().map(snapshot).collect();
    let own = ebs.snapshots.own.view_all(.., BTreeMap::new(), began);
    for own in own.values().flat_map(Observed::versions).flatten() {
        if id.is_none_or(|id| id == own.id) && all.iter().all(|shown| shown.id != own.id) {
            all.push(own.clone());
        }
    }
    Ok(all)
}

pub(super) async fn existing(ebs: &Ebs, id: &str) -> Result<Snapshot> {
    ebs.shown("snap", id, || async { Ok(list(ebs, Some(id)).await?.pop()) }).await
}

pub(super) async fn take(ebs: &Ebs, name: &str, id: &str, parameters: &Values) -> Result<Snapshot> {
    let parameters = Parameters::strict(parameters, SNAPSHOT)?;
    let tags = ebs.tags.of_new(SNAPSHOT_NAME, name, &parameters)?;
    let class = SnapshotClass::read(&parameters)?;
    if !is_id("vol", id) {
        return Err(missing(id));
    }
    // The snapshotter leaks a snapshot after a final error, so none is returned while one may
    // exist.
    let taken = match named(ebs, name, id).await.map_err(|error| of_unknown_outcome(&error))? {
        Some(Ok(found)) => found,
        Some(Err(failure)) => return Err(failure),
        None => create(ebs, name, id, &tags, &class).await?,
    };
    if taken.source != id {
        let message = format!("a snapshot of this name exists, and its source is {}", taken.source);
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    if class.has_work() && !ebs.snapshots.configured.lock().contains(&taken.id) {
        class.apply(ebs, &taken.id).await.map_err(|error| of_unknown_outcome(&error))?;
        ebs.snapshots.configured.lock().insert(taken.id.clone());
    }
    Ok(taken)
}

/// The snapshot of this name, or why it has failed. CreateSnapshot has no idempotency token, so
/// this polls for as long as a stale read may hide one that this or the previous process took.
async fn named(ebs: &Ebs, name: &str, id: &str) -> Result<Option<Result<Snapshot>>> {
    let started = Instant::now();
    loop {
        let began = Instant::now();
        let by_name = filter(&format!("tag:{SNAPSHOT_NAME}"), &[name]);
        let found = describe(ebs, Some(by_name), true).await?;
        if let Some(found) = found.iter().min_by_key(|found| found.start_time) {
            if found.state() == Some(&SnapshotState::Error) {
                let id = text(found.snapshot_id());
                let why = text(found.state_message());
                return Ok(Some(Err(Error::unready(format!("{id} failed: {why}")))));
            }
            return Ok(Some(Ok(snapshot(found))));
        }
        match ebs.snapshots.own.view(&name.into(), None, began) {
            Observed::Settled(Some(own)) => return Ok(Some(Ok(own))),
            Observed::Absent
                if ebs.recent_writes.shows_former_writes(id, ebs.recent_writes.started, began) =>
            {
                return Ok(None);
            }
            _ => pause(started).await,
        }
    }
}

async fn create(
    ebs: &Ebs,
    name: &str,
    id: &str,
    tags: &Tags,
    class: &SnapshotClass,
) -> Result<Snapshot> {
    ebs.existing(id).await?;
    let tags = TagSpecification::builder()
        .resource_type(ResourceType::Snapshot)
        .set_tags(Some(ec2_tags(tags)))
        .build();
    let description = format!("Created by cloud-controller for volume {id}");
    let pending = ebs.snapshots.own.begin(name.into(), Some(None));
    let made = ebs.ec2.call_once("CreateSnapshot", |c| {
        c.create_snapshot()
            .volume_id(id)
            .description(&description)
            .set_outpost_arn(class.outpost.clone())
            .tag_specifications(tags.clone())
            .send()
    });
    let made = match made.await {
        Ok(made) => made,
        Err(error) if may_have_worked(&error) => return Err(error),
        Err(error) => {
            pending.refused();
            return Err(error);
        }
    };
    let found = ec2::Snapshot::builder()
        .set_snapshot_id(made.snapshot_id)
        .volume_id(id)
        .set_state(made.state);
    let taken =
        snapshot(&found.set_volume_size(made.volume_size).set_start_time(made.start_time).build());
    pending.stored(Some(Some(taken.clone())));
    Ok(taken)
}

pub(super) async fn delete(ebs: &Ebs, id: &str) -> Result<()> {
    if !is_id("snap", id) {
        return Ok(());
    }
    let deleted =
        ebs.ec2.call("DeleteSnapshot", |c| c.delete_snapshot().snapshot_id(id).send()).await;
    if let Err(error) = deleted.tolerate("InvalidSnapshot.NotFound") {
        unless_gone(error, existing(ebs, id)).await?;
    }
    ebs.recent_writes.deleted.insert(id);
    ebs.snapshots.configured.lock().remove(id);
    for (name, own) in ebs.snapshots.own.view_all(.., BTreeMap::new(), Instant::now()) {
        if own.versions().flatten().any(|snapshot| snapshot.id == id) {
            ebs.snapshots.own.record(name, None);
        }
    }
    Ok(())
}
