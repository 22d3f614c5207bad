//! `ebs.csi.aws.com`: EBS volumes and snapshots.

mod attach;
mod class;
mod create;
mod create_call;
mod device_names;
mod host;
mod iops;
mod limit;
mod look_up;
mod modify;
mod options;
mod parameters;
mod recent_writes;
mod snapshot_class;
mod snapshots;
mod tags;
mod template;

use std::sync::Arc;

use async_trait::async_trait;
use aws_config::SdkConfig;
use aws_sdk_ec2::types::{Volume, VolumeState, VolumeStatusInfoStatus};
use cloud_api::{
    Attachment, Disk, DiskHost, DiskRequest, Disks, DriverInfo, DriverOptions, Error, ErrorKind,
    Parameters, Result, Setup, Size, Snapshot, StorageDriver, Values,
};
use cloud_kit::VolumeLocks;

use self::look_up::LookUps;
use self::parameters::AWAIT_INITIALIZATION;
use self::recent_writes::RecentWrites;
use self::tags::TagPolicy;
use crate::api::{Api, Apis, EBS_METRICS, Tolerate, text};
use crate::config::Config;

const ZONE: &str = "topology.kubernetes.io/zone";
const DRIVER_ZONE: &str = "topology.ebs.csi.aws.com/zone";
/// The keys under `topology.ebs.csi.aws.com/` that name an Outpost, in the order of its ARN.
const OUTPOST: [&str; 4] = ["partition", "region", "account-id", "outpost-id"];

pub(crate) struct Driver(pub Option<SdkConfig>);

#[async_trait]
impl StorageDriver for Driver {
    fn info(&self) -> DriverInfo {
        let mut info = DriverInfo::new("disk", "ebs.csi.aws.com");
        info.parameters = parameters::CLASS.to_vec();
        info.attributes = parameters::ATTRIBUTES.to_vec();
        info.snapshot_parameters = parameters::SNAPSHOT.to_vec();
        info.options = options::ALL.to_vec();
        info.metrics = EBS_METRICS.concat();
        info
    }

    fn check(&self, given: &Values) -> Result<()> {
        let class = Parameters::strict(given, parameters::CLASS)?;
        class::Performance::read(&class)?;
        class::format_context(&class).and(tags::check_class(&class)).map(drop)
    }

    /// Needs only a region.
    async fn disks(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn Disks>> {
        let host = host::Ec2Host::new(setup, options, self.0.clone())?;
        let region = host.region().await?;
        let config = Config::of(setup)?.with_ec2_endpoint(setup.var("AWS_EC2_ENDPOINT"), &region);
        let cluster_id =
            options.cluster_id.clone().or(config.cluster.as_ref().map(|tag| tag.id.clone()));
        let flags = &options.options;
        let only_warns = flags.flag(&options::WARN_ON_INVALID_TAG)? == Some(true);
        let deprecated_metrics = flags.flag(&options::DEPRECATED_METRICS)? == Some(true);
        let ec2 = Apis::connect(&config, &region, setup, self.0.as_ref()).await?.ec2;
        Ok(Arc::new(Ebs {
            ec2: ec2.for_ebs(flags.text(&options::USER_AGENT), deprecated_metrics),
            tags: TagPolicy::new(cluster_id, options.extra_tags.clone(), only_warns)?,
            recent_writes: RecentWrites::new(setup.read_lag),
            creations: create_call::Creations::new(setup.read_lag),
            attachments: attach::Attachments::new(setup.read_lag),
            modifications: modify::Modifications::new(setup.read_lag),
            snapshots: snapshots::Snapshots::new(setup.read_lag),
            look_ups: LookUps::default(),
            locks: VolumeLocks::default(),
            zone: tokio::sync::OnceCell::new(),
        }))
    }

    async fn host(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn DiskHost>> {
        Ok(Arc::new(host::Ec2Host::new(setup, options, self.0.clone())?))
    }
}

struct Ebs {
    ec2: Api<aws_sdk_ec2::Client>,
    tags: TagPolicy,
    recent_writes: RecentWrites,
    creations: create_call::Creations,
    attachments: attach::Attachments,
    modifications: modify::Modifications,
    snapshots: snapshots::Snapshots,
    look_ups: LookUps,
    locks: VolumeLocks,
    /// The zone for volumes without topology requirements.
    zone: tokio::sync::OnceCell<String>,
}

/// Whether `id` is `prefix`, a dash, and letters and digits.
fn is_id(prefix: &str, id: &str) -> bool {
    let rest = id.strip_prefix(prefix).and_then(|rest| rest.strip_prefix('-'));
    rest.is_some_and(|rest| !rest.is_empty() && rest.bytes().all(|b| b.is_ascii_alphanumeric()))
}

fn missing(id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("EC2 has no {id:?}"))
}

/// The Go driver reads such an id as the volume that each node has under that device name.
fn refuse_node_local(id: &str) -> Result<()> {
    if id.starts_with("local-ebs://") {
        return Err(Error::invalid("node-local volumes (local-ebs://) are not supported"));
    }
    Ok(())
}

/// Maps EC2's error codes to the error kinds that CSI needs.
fn classify(error: Error) -> Error {
    let Some(code) = error.code().filter(|_| error.kind() == ErrorKind::Unready) else {
        return error;
    };
    let kind = match code {
        "VolumeInUse" | "InvalidSnapshot.InUse" => ErrorKind::InUse,
        "InvalidVolume.NotFound" | "InvalidSnapshot.NotFound" | "InvalidInstanceID.NotFound" => {
            ErrorKind::NotFound
        }
        "InsufficientVolumeCapacity" => ErrorKind::Exhausted,
        _ if code.starts_with("Incorrect") || code.ends_with("RateExceeded") => ErrorKind::Busy,
        _ => return error,
    };
    Error::new(kind, error.to_string()).with_code(code)
}

/// Turns a failed deletion into a success if `look` finds the resource gone. EC2 rejects deleting
/// one that is being deleted, and a tag-based IAM policy denies deleting one that is gone.
async fn unless_gone<T>(error: Error, look: impl Future<Output = Result<T>>) -> Result<()> {
    if !matches!(error.code(), Some("IncorrectState" | "UnauthorizedOperation")) {
        return Err(classify(error));
    }
    match look.await {
        Ok(_) => Err(classify(error)),
        Err(other) if other.kind() == ErrorKind::NotFound => Ok(()),
        Err(other) => Err(other.context(error)),
    }
}

fn signed(number: Option<u32>) -> Option<i32> {
    number.map(|number| number.try_into().unwrap_or(i32::MAX))
}

fn gib(size: Option<i32>) -> u64 {
    size.unwrap_or(0).unsigned_abs().into()
}

/// The topology segments of an Outpost ARN, such as
/// `arn:aws:outposts:us-west-2:111111111111:outpost/op-1`.
fn outpost_segments(arn: &str) -> Values {
    let parts: Vec<_> = arn.split([':', '/']).collect();
    let [_, partition, _, region, account, _, id] = parts[..] else { return Values::new() };
    let segment =
        |(key, value): (&str, &str)| (format!("topology.ebs.csi.aws.com/{key}"), value.into());
    OUTPOST.into_iter().zip([partition, region, account, id]).map(segment).collect()
}

fn disk(volume: &Volume) -> Disk {
    let mut disk = Disk::new(text(volume.volume_id()), gib(volume.size()));
    let mut place = outpost_segments(volume.outpost_arn().unwrap_or_default());
    place.insert(ZONE.into(), text(volume.availability_zone()));
    disk.places = vec![place];
    disk.shareable = volume.multi_attach_enabled().unwrap_or(false);
    disk
}

#[async_trait]
impl Disks for Ebs {
    async fn create(&self, request: &DiskRequest) -> Result<Disk> {
        create::create(self, request).await
    }

    async fn find(&self, id: &str) -> Result<Disk> {
        let volume = self.existing(id).await?;
        let checks = self.status(id).await.if_permitted()?.flatten().and_then(|it| it.status);
        let mut disk = disk(&volume);
        disk.nodes = attach::attachments(&volume).map(|it| text(it.instance_id())).collect();
        if volume.state() == Some(&VolumeState::Error) {
            disk.problem = Some("the volume is in the state error".into());
        } else if checks == Some(VolumeStatusInfoStatus::Impaired) {
            disk.problem = Some("the volume is impaired: it fails EC2's status checks".into());
        }
        Ok(disk)
    }

    async fn delete(&self, id: &str) -> Result<()> {
        if !is_id("vol", id) {
            return Ok(());
        }
        let delete = async {
            let sent = self.ec2.call("DeleteVolume", |c| c.delete_volume().volume_id(id).send());
            if let Err(error) = sent.await.tolerate("InvalidVolume.NotFound") {
                unless_gone(error, self.existing(id)).await?;
            }
            self.recent_writes.deleted.insert(id);
            Ok(())
        };
        self.locks.deleting(id, delete).await
    }

    async fn grow(&self, id: &str, size: Size) -> Result<u64> {
        modify::grow(self, id, size).await.map_err(classify)
    }

    async fn attach(&self, attachment: &Attachment) -> Result<Values> {
        let id = &attachment.disk;
        refuse_node_local(id)?;
        let context = Parameters::lenient(&attachment.context, &[AWAIT_INITIALIZATION]);
        let awaits_initialization = context.flag(&AWAIT_INITIALIZATION)? == Some(true);
        let attach = attach::attach(self, id, &attachment.node);
        let device = self.locks.attaching(id, attach).await.map_err(classify)?;
        if awaits_initialization {
            attach::await_initialized(self, id).await?;
        }
        Ok(Values::from([(host::DEVICE_PATH.into(), device)]))
    }

    async fn detach(&self, id: &str, node: &str) -> Result<()> {
        attach::detach(self, id, node).await.map_err(classify)
    }

    async fn modify(&self, id: &str, attributes: &Values) -> Result<()> {
        modify::modify(self, id, attributes).await.map_err(classify)
    }

    async fn snapshot(&self, name: &str, id: &str, parameters: &Values) -> Result<Snapshot> {
        snapshots::take(self, name, id, parameters).await.map_err(classify)
    }

    async fn delete_snapshot(&self, id: &str) -> Result<()> {
        snapshots::delete(self, id).await
    }

    async fn snapshots(&self, id: Option<&str>) -> Result<Vec<Snapshot>> {
        snapshots::list(self, id).await
    }
}
