//! Creates a volume exactly once, however often and with whatever parameters it is retried.

use aws_sdk_ec2::types::{ResourceType, TagSpecification, Volume};
use cloud_api::{Content, Disk, DiskRequest, Error, ErrorKind, Parameters, Result, Values};
use tokio::time::Instant;

use super::class::{self, Performance};
use super::create_call::{CreateParams, Placement, await_available, create_idempotently};
use super::parameters::{
    ATTRIBUTES, AWAIT_INITIALIZATION, CLASS, ENCRYPTED, INITIALIZATION_RATE, KEY,
};
use super::{DRIVER_ZONE, Ebs, OUTPOST, ZONE, classify, disk, gib, is_id, signed, snapshots, tags};
use crate::api::{ec2_tags, of_unknown_outcome};

const DEFAULT_GIB: u64 = 100;

impl Placement {
    fn of(segments: &Values) -> Option<Self> {
        let zone = segments.get(ZONE).or(segments.get(DRIVER_ZONE)).cloned();
        let zone_id = segments.get("topology.k8s.aws/zone-id").filter(|_| zone.is_none()).cloned();
        let outpost =
            match OUTPOST.map(|key| segments.get(&format!("topology.ebs.csi.aws.com/{key}"))) {
                [Some(partition), Some(region), Some(account), Some(id)] => {
                    Some(format!("arn:{partition}:outposts:{region}:{account}:outpost/{id}"))
                }
                _ => None,
            };
        (zone.is_some() || zone_id.is_some()).then_some(Self { zone, zone_id, outpost })
    }

    fn holds(&self, volume: &Volume) -> bool {
        match &self.zone {
            Some(_) => self.zone == volume.availability_zone,
            None => self.zone_id == volume.availability_zone_id,
        }
    }
}

pub(super) async fn create(ebs: &Ebs, request: &DiskRequest) -> Result<Disk> {
    let class = Parameters::strict(&request.parameters, CLASS)?;
    let attributes = Parameters::strict(&request.attributes, ATTRIBUTES)?;
    let performance = Performance::read(&class)?.overlaid(Performance::read(&attributes)?);
    let mut context = class::format_context(&class)?;
    if class.flag(&AWAIT_INITIALIZATION)? == Some(true) {
        context.insert(AWAIT_INITIALIZATION.name.to_lowercase(), "true".into());
    }
    let parameters = class.overlaid(attributes);
    let mut tags = ebs.tags.of_new(tags::VOLUME_NAME, &request.name, &parameters)?;
    tags.extend(tags::of_ratio(&performance));
    let kind = performance.kind.unwrap_or("gp3");
    if request.shared && !kind.starts_with("io2") {
        return Err(Error::invalid("only a volume of type io2 can be attached to several nodes"));
    }
    let key = parameters.text(&KEY);
    let encrypted = parameters.flag(&ENCRYPTED)?;
    let initialization_rate = signed(parameters.number(&INITIALIZATION_RATE)?);

    // The provisioner leaks a volume after a final error, so none is returned while one may exist.
    let began = Instant::now();
    let retryable = |error: Error| of_unknown_outcome(&error);
    let classify_unless_created = |error: Error| {
        let is_of_ec2 = error.code().is_some()
            || (error.kind() == ErrorKind::NotFound && has_well_formed_source(request));
        let may_exist = began < ebs.recent_writes.started + ebs.recent_writes.read_lag
            || ebs.creations.may_hide(&request.name, began);
        if is_of_ec2 && may_exist { retryable(error) } else { classify(error) }
    };
    let volume = match ebs.named(&request.name).await.map_err(retryable)? {
        Some(volume) => volume,
        None => {
            let (least, place) = source(ebs, request).await.map_err(classify_unless_created)?;
            let (smallest, largest) = class::sizes(kind).into_inner();
            let gib = request
                .size
                .choose(least.unwrap_or(DEFAULT_GIB), smallest.max(least.unwrap_or(0))..=largest)?;
            let params = CreateParams {
                content: &request.content,
                iops: signed(
                    ebs.allowed_iops(kind, performance.iops_for(kind, gib), place.zone.as_deref())
                        .await,
                ),
                throughput: signed(performance.throughput.filter(|_| kind.starts_with("gp3"))),
                shared: request.shared.then_some(true),
                encrypted: (encrypted == Some(true) || key.is_some()).then_some(true),
                tags: TagSpecification::builder()
                    .resource_type(ResourceType::Volume)
                    .set_tags(Some(ec2_tags(&tags)))
                    .build(),
                gib,
                kind,
                key,
                initialization_rate,
                place,
            };
            create_idempotently(ebs, &request.name, &params)
                .await
                .map_err(classify_unless_created)?
        }
    };
    check(&volume, request)?;
    let mut disk = disk(&await_available(ebs, &request.name, volume, key).await?);
    disk.context = context;
    Ok(disk)
}

fn has_well_formed_source(request: &DiskRequest) -> bool {
    match &request.content {
        Content::Restored(id) => is_id("snap", id),
        Content::Cloned(id) => is_id("vol", id),
        _ => false,
    }
}

/// The size of the volume's source, if it has one, and where the volume must be created.
async fn source(ebs: &Ebs, request: &DiskRequest) -> Result<(Option<u64>, Placement)> {
    let mut places = request.places.iter().filter_map(Placement::of).peekable();
    let least = match &request.content {
        Content::Blank => None,
        Content::Restored(id) => Some(snapshots::existing(ebs, id).await?.gib),
        Content::Cloned(id) => {
            let original = ebs.existing(id).await?;
            if places.peek().is_some() && !places.any(|place| place.holds(&original)) {
                return Err(Error::new(
                    ErrorKind::Exhausted,
                    format!("a clone must be in the zone of {id}"),
                ));
            }
            return Ok((
                Some(gib(original.size)),
                Placement { zone: original.availability_zone, ..Placement::default() },
            ));
        }
        _ => return Err(Error::invalid("this kind of source is not supported")),
    };
    match places.next() {
        Some(place) => Ok((least, place)),
        None if request.places.is_empty() => {
            Ok((least, Placement { zone: Some(ebs.first_zone().await?), ..Placement::default() }))
        }
        None => {
            Err(Error::new(ErrorKind::Exhausted, format!("no allowed topology has the key {ZONE}")))
        }
    }
}

fn check(volume: &Volume, request: &DiskRequest) -> Result<()> {
    let same_content = match &request.content {
        Content::Restored(id) => volume.snapshot_id() == Some(id),
        Content::Cloned(id) => volume.source_volume_id().is_none_or(|source| source == id),
        _ => volume.snapshot_id().is_none_or(str::is_empty),
    };
    let found = disk(volume);
    if same_content && request.size.admits(found.gib) && (found.shareable || !request.shared) {
        return Ok(());
    }
    let message = format!(
        "{} has this name, but another size ({} GiB), source or access",
        found.id, found.gib
    );
    Err(Error::new(ErrorKind::AlreadyExists, message))
}

impl Ebs {
    async fn first_zone(&self) -> Result<String> {
        let first = self.zone.get_or_try_init(async || {
            let zones = self
                .ec2
                .call("DescribeAvailabilityZones", |c| c.describe_availability_zones().send());
            let zones = zones.await?.availability_zones.into_iter().flatten();
            let names = zones
                .filter(|zone| zone.zone_type() == Some("availability-zone"))
                .filter_map(|zone| zone.zone_name);
            names.min().ok_or_else(|| Error::unready("the region has no zone"))
        });
        first.await.cloned()
    }
}
