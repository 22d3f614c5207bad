//! Creates a disk. Its name is derived from the request's, so a retry finds the same disk.

use cloud_api::{Content, Disk, DiskRequest, Error, ErrorKind, Parameters, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::class::{self, DEFAULT_SKU, Performance};
use super::parameters::{ATTRIBUTES, CLASS, NAME, PERFORMANCE_PLUS};
use super::{
    DISKS, KUBERNETES_ZONE, ManagedDisks, REQUESTED_SIZE, SIZE, SNAPSHOTS, is_shareable, retryable,
    tuning,
};
use crate::arm::{Condition, Json};
use crate::placement::{self, Placement};
use crate::resource::disk::CreationData;
use crate::resource::id::resource_id;

const MAX_NAME: usize = 80;
const MIN_GIB_WITH_PERFORMANCE_PLUS: u64 = 513;
pub(super) const SOURCE: &str = "properties/creationData/sourceResourceId";

/// The name of the disk or snapshot for a request. A name that Azure would reject is replaced by
/// its hash, so the result is deterministic.
pub(super) fn resource_name(name: &str) -> String {
    let cut = &name[..name.floor_char_boundary(MAX_NAME)];
    let is_valid = cut.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        && cut.starts_with(|c: char| c.is_ascii_alphanumeric())
        && !cut.ends_with(['-', '.']);
    if is_valid { cut.to_owned() } else { format!("pvc-{}", hex::encode(Sha256::digest(name))) }
}

/// Creates the resource unless it exists and has not failed, and returns it.
pub(super) async fn put_once(
    disks: &ManagedDisks,
    id: &str,
    present: Option<Value>,
    body: Value,
) -> Result<Value> {
    let arm = &disks.cloud.arm;
    let condition = Condition::unchanged(present.as_ref());
    if let Some(whole) = present.filter(|resource| !resource.in_state("Failed")) {
        return Ok(whole);
    }
    match arm.put_and_get(id, &condition, &body).await {
        Err(error) if !matches!(arm.get(id).await, Ok(None)) => Err(retryable(error)),
        outcome => outcome,
    }
}

pub(super) async fn create(disks: &ManagedDisks, request: &DiskRequest) -> Result<Disk> {
    let class = Parameters::strict(&request.parameters, CLASS)?;
    let attributes = Parameters::strict(&request.attributes, ATTRIBUTES)?;
    let chosen_sku = Performance::read(&attributes)?.sku;
    let parameters = class.overlaid(attributes);
    let mut performance = Performance::read(&parameters)?;
    performance.sku = chosen_sku.or(performance.sku);
    let sku = performance.sku.unwrap_or(DEFAULT_SKU);
    performance.check(sku)?;
    class::check_attach_parameters(&parameters, sku)?;
    tuning::settings(&request.parameters)?;
    let place = Placement::read(&parameters, &disks.cloud.config)?;
    let name = parameters.text(&NAME).map(|name| placement::fill(name, &parameters));
    let id = resource_id(
        &place.subscription,
        &place.group,
        DISKS,
        &resource_name(name.as_ref().unwrap_or(&request.name)),
    );

    let (kind, source_id) = match &request.content {
        Content::Blank => ("", ""),
        Content::Restored(id) => (SNAPSHOTS, id.as_str()),
        Content::Cloned(id) => (DISKS, id.as_str()),
        _ => return Err(Error::invalid("this kind of source is not supported")),
    };
    let present = disks.read(DISKS, &id).await.map_err(retryable)?;
    // A retry must succeed even if the source has been deleted since.
    let source = match &present {
        None if !kind.is_empty() => disks.existing(kind, source_id).await?,
        _ => Value::Null,
    };
    let plus = parameters.flag(&PERFORMANCE_PLUS)? == Some(true);
    // A disk whose creation failed is written again, and keeps the size that it got from its
    // source.
    let failed = present.as_ref().filter(|disk| disk.in_state("Failed"));
    let least = failed.unwrap_or(&source).number(SIZE);
    let least = least.max(if plus { MIN_GIB_WITH_PERFORMANCE_PLUS } else { 1 });
    let gib = request.size.choose(least, least..=class::largest(sku))?;

    let properties =
        class::properties(&parameters, &performance, CreationData::from_source(source_id), gib)?;
    let mut body = json!({
        "location": place.location,
        "sku": { "name": sku },
        "tags": placement::tags(&parameters, &disks.tags)?,
        "properties": properties,
    });
    let mut zones: Vec<String> = Vec::new();
    if let Some(present) = &present {
        zones.extend(present.texts("zones").map(Into::into));
    } else if !sku.ends_with("ZRS") {
        let original = (kind == DISKS).then_some(&source);
        zones.extend(zone(request, &disks.flags.zone_key, &place.location, original)?);
    }
    if !zones.is_empty() {
        body.set("zones", zones);
    }
    if let Some(edge_zone) = &disks.cloud.config.edge_zone {
        body.set("extendedLocation", edge_zone.clone());
    }
    if request.shared && !is_shareable(&body) {
        return Err(Error::invalid("a disk for several nodes needs maxShares of 2 or more"));
    }

    let resource = put_once(disks, &id, present, body).await?;
    // `diskName` can give two PVCs the same disk, and deleting one would destroy the other's data.
    let holder = resource.tag("kubernetes.io-created-for-pv-name");
    if let Some(other) = holder.filter(|&other| other != request.name) {
        let message = format!("the disk of this name belongs to the volume {other}");
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    let mut disk = disks.describe(&id, &resource);
    if !request.size.admits(disk.gib)
        || !resource.is(SOURCE, source_id)
        || (request.shared && !disk.shareable)
    {
        let message =
            format!("the disk of this name has another size ({} GiB), source or access", disk.gib);
        return Err(Error::new(ErrorKind::AlreadyExists, message));
    }
    disk.context = request.parameters.clone();
    disk.context.insert(REQUESTED_SIZE.into(), disk.gib.to_string());
    Ok(disk)
}

/// The number of the disk's zone; `None` for a non-zonal disk. A clone stays in its source's zone,
/// unless the source is zone-redundant.
fn zone(
    request: &DiskRequest,
    key: &str,
    location: &str,
    original: Option<&Value>,
) -> Result<Option<String>> {
    let named =
        request.places.iter().filter_map(|place| place.get(key).or(place.get(KUBERNETES_ZONE)));
    // A non-zonal VM reports an empty zone, or its fault domain.
    let number = |zone: &String| match zone.to_lowercase().rsplit_once('-') {
        Some((region, number)) => (region == location).then(|| Some(number.to_owned())),
        None => Some(None),
    };
    let anywhere = named.clone().next().is_none();
    let mut allowed = named.filter_map(number);
    let original = original.filter(|disk| !disk.text("sku/name").ends_with("ZRS"));
    let chosen = match original.map(|disk| disk.texts("zones").next().map(str::to_owned)) {
        Some(zone) => {
            (anywhere || zone.is_none() || allowed.any(|allowed| allowed == zone)).then_some(zone)
        }
        None => allowed.next().or(anywhere.then_some(None)),
    };
    chosen.ok_or_else(|| {
        Error::new(
            ErrorKind::Exhausted,
            format!("no allowed zone in {location} can hold this disk"),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_azure_would_refuse_is_replaced_the_same_way_each_time() {
        assert_eq!(resource_name(&"a".repeat(128)), "a".repeat(80));
        assert_eq!(resource_name("../x?y"), resource_name("../x?y"));
        assert!(
            resource_name("../x?y").starts_with("pvc-") && resource_name("é").len() <= MAX_NAME
        );
    }
}
