//! Snapshots of managed disks.

use std::time::SystemTime;

use azure_core::time::parse_rfc3339;
use cloud_api::{Error, ErrorKind, Parameters, Result, Snapshot, Values};
use serde_json::{Value, json};

use super::class::Export;
use super::create::{SOURCE, put_once, resource_name};
use super::parameters::{AUTH_MODE, INCREMENTAL, INSTANT_ACCESS, SNAPSHOT};
use super::{DISKS, ManagedDisks, SIZE, SNAPSHOTS, canonical, is_id, missing, retryable};
use crate::arm::Json;
use crate::config::region;
use crate::placement::{self, GROUP, LOCATION, Placement};
use crate::resource::disk::{CreationData, SnapshotProperties};
use crate::resource::id::{name_of, resource_id, segment};

const SOURCE_TAG: &str = "source_volume_id";
const INSTANT_MINUTES: &str = "properties/creationData/instantAccessDurationMinutes";

/// The source disk of a snapshot. A cross-region copy has a snapshot as source, and the disk in a
/// tag.
fn disk_of(resource: &Value) -> &str {
    let source = resource.text(SOURCE);
    resource.tag(SOURCE_TAG).filter(|_| is_id(SNAPSHOTS, source)).unwrap_or(source)
}

/// The ID of the temporary snapshot in the disk's region, from which a cross-region one is copied.
fn local_snapshot_id(id: &str) -> String {
    let name = resource_name(&format!("local_{}", name_of(id)));
    resource_id(segment(id, "subscriptions"), segment(id, "resourceGroups"), SNAPSHOTS, &name)
}

fn snapshot(id: &str, resource: &Value) -> Snapshot {
    let taken = parse_rfc3339(resource.text("properties/timeCreated"))
        .map_or(SystemTime::UNIX_EPOCH, Into::into);
    let mut snapshot = Snapshot::new(id, disk_of(resource), resource.number(SIZE), taken);
    // Only snapshots that are copied in the background have a percentage.
    let copied =
        resource.at("properties/completionPercent").as_f64().is_none_or(|percent| percent >= 100.0);
    snapshot.ready =
        (copied || resource.number(INSTANT_MINUTES) > 0) && resource.in_state("Succeeded");
    snapshot
}

/// Without an id, lists the snapshots in the cluster's resource group.
pub(super) async fn list(disks: &ManagedDisks, id: Option<&str>) -> Result<Vec<Snapshot>> {
    if let Some(id) = id {
        return Ok(disks
            .read(SNAPSHOTS, id)
            .await?
            .iter()
            .map(|found| snapshot(id, found))
            .collect());
    }
    let config = &disks.cloud.config;
    let id_of = |name: &str| resource_id(&config.subscription, &config.group, SNAPSHOTS, name);
    let all = disks.cloud.arm.list(id_of("").trim_end_matches('/')).await?;
    Ok(all.iter().map(|found| snapshot(&id_of(found.name()), found)).collect())
}

pub(super) async fn take(
    disks: &ManagedDisks,
    name: &str,
    source: &str,
    given: &Values,
) -> Result<Snapshot> {
    let parameters = Parameters::strict(given, SNAPSHOT)?;
    let mut place = Placement::read(&parameters, &disks.cloud.config)?;
    let mut tags = placement::tags(&parameters, &disks.tags)?;
    tags.insert(SOURCE_TAG.into(), source.into());
    let export = Export::read(&parameters)?;
    let incremental = parameters.flag(&INCREMENTAL)?.unwrap_or(true);
    let instant_minutes = parameters.parse(&INSTANT_ACCESS, |text| {
        text.parse::<u32>().ok().filter(|n| (60..=300).contains(n))
    })?;
    let auth_mode = parameters.choice(&AUTH_MODE, &["None", "AzureActiveDirectory"])?;
    let properties = SnapshotProperties {
        creation_data: CreationData::from_source(source),
        incremental: Some(incremental),
        data_access_auth_mode: auth_mode.map(Into::into),
        network_access_policy: export.policy.into(),
        public_network_access: export.public.into(),
        disk_access_id: export.access_id,
        ..SnapshotProperties::default()
    };

    if !is_id(DISKS, source) {
        return Err(missing(source));
    }
    if parameters.text(&GROUP).is_none() {
        place.subscription = segment(source, "subscriptions").into();
        place.group = segment(source, "resourceGroups").into();
    }
    let id = resource_id(&place.subscription, &place.group, SNAPSHOTS, &resource_name(name));
    let local_id = local_snapshot_id(&id);
    let elsewhere = parameters.text(&LOCATION).map(|_| place.location.as_str());
    let present = disks.read(SNAPSHOTS, &id).await.map_err(retryable)?;
    let local = match elsewhere {
        Some(_) => disks.read(SNAPSHOTS, &local_id).await.map_err(retryable)?,
        None => None,
    };
    if let Some(other) =
        present.iter().chain(&local).map(disk_of).find(|disk| !disk.eq_ignore_ascii_case(source))
    {
        let message = format!("a snapshot of this name exists, and its source is {other}");
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    let home = match local.as_ref().or(present.as_ref()) {
        Some(made) => region(made.text("location")),
        None => region(disks.existing(DISKS, source).await?.text("location")),
    };
    let mut body = json!({ "location": home, "tags": tags, "properties": properties });
    if let Some(edge_zone) = &disks.cloud.config.edge_zone {
        body.set("extendedLocation", edge_zone.clone());
    }
    let mut taken = match elsewhere.filter(|location| *location != home) {
        None => {
            if let Some(minutes) = instant_minutes {
                body.set(INSTANT_MINUTES, minutes);
            }
            snapshot(&id, &put_once(disks, &id, present, body).await?)
        }
        Some(_) if !incremental => {
            return Err(Error::invalid("a snapshot in another region must be incremental"));
        }
        Some(location) => {
            let local = put_once(disks, &local_id, local, body.clone()).await?;
            copy(disks, &id, present, &local, location, body).await.map_err(retryable)?
        }
    };
    taken.source = source.into();
    Ok(taken)
}

/// Copies `local` to another region once it is ready, and deletes it once the copy is ready.
async fn copy(
    disks: &ManagedDisks,
    id: &str,
    present: Option<Value>,
    local: &Value,
    location: &str,
    mut body: Value,
) -> Result<Snapshot> {
    let original = snapshot(id, local);
    if !original.ready {
        return Ok(original);
    }
    body.set("location", location);
    body.set("properties/creationData/createOption", "CopyStart");
    body.set(SOURCE, local.id());
    let copy = snapshot(id, &put_once(disks, id, present, body).await?);
    if copy.ready {
        disks.remove(SNAPSHOTS, local.id()).await?;
    }
    Ok(copy)
}

/// Deletes the snapshot, and the temporary one of an unfinished cross-region copy.
pub(super) async fn delete(disks: &ManagedDisks, id: &str) -> Result<()> {
    let Some(id) = canonical(SNAPSHOTS, id) else { return Ok(()) };
    disks.remove(SNAPSHOTS, &id).await?;
    let local = disks.read(SNAPSHOTS, &local_snapshot_id(&id)).await?;
    match local.filter(|local| local.tag(SOURCE_TAG).is_some()) {
        Some(local) => disks.remove(SNAPSHOTS, local.id()).await,
        None => Ok(()),
    }
}
