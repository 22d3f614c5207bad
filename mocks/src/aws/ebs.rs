//! EBS volumes and snapshots.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::account::{Account, ZONES};
use super::query::{Answer, Query, refused, require};
use super::{MockAws, instance_id};
use crate::cloud::{Machine, MockCloud};
use crate::storage::{MockStorage, StoredDisk};

/// How long creating, attaching and modifying take.
const WORK: Duration = Duration::from_millis(300);
const MAX_ATTACHMENTS: usize = 27;
const MAX_GP3_IOPS: i32 = 80_000;
const STARTED: &str = "2026-01-01T00:00:00Z";

#[derive(Clone)]
struct Volume {
    /// The parameters that it was created with, and then modified with.
    settings: Query,
    ready: Instant,
    /// By instance, the device name and when the attachment is complete.
    attachments: BTreeMap<String, (String, Instant)>,
    modified: Option<Instant>,
}

#[derive(Clone, Default)]
pub(super) struct Ebs {
    volumes: BTreeMap<String, Volume>,
    /// The volume and the size of each.
    snapshots: BTreeMap<String, (String, i32)>,
    /// The request and the volume of each client token. They outlive the volume.
    tokens: BTreeMap<String, (Query, String)>,
}

impl Volume {
    fn size(&self) -> i32 {
        self.settings.text("Size").parse().unwrap()
    }

    fn show(&self, id: &str, now: Instant) -> Value {
        let s = &self.settings;
        let attachments = self.attachments.iter().map(|(instance, (device, done))| {
            json!({"instanceId": instance, "device": device, "status": if now < *done { "attaching" } else { "attached" }})
        });
        let status = match self.attachments.len() {
            _ if now < self.ready => "creating",
            _ if s.text("KmsKeyId").contains("failing") => "error",
            0 => "available",
            _ => "in-use",
        };
        json!({"volumeId": id, "status": status, "size": self.size(), "volumeType": s.get("VolumeType"),
            "availabilityZone": s.get("AvailabilityZone"), "iops": s.get("Iops"), "throughput": s.get("Throughput"),
            "snapshotId": s.text("SnapshotId"), "sourceVolumeId": s.get("SourceVolumeId"), "createTime": STARTED,
            "multiAttachEnabled": s.get("MultiAttachEnabled"), "attachmentSet": Vec::from_iter(attachments)})
    }
}

/// The rules of each volume type.
fn check(settings: &Query) -> Answer<()> {
    let kind = settings.need("VolumeType")?;
    let (sizes, iops, ratio) = match kind.as_str() {
        "gp3" => (1..=65_536, Some(3000..=MAX_GP3_IOPS), 500),
        "io1" => (4..=16_384, Some(100..=64_000), 50),
        "io2" => (4..=65_536, Some(100..=256_000), 1000),
        "gp2" => (1..=16_384, None, 0),
        "st1" | "sc1" => (125..=16_384, None, 0),
        "standard" => (1..=1024, None, 0),
        _ => return Err(refused("UnknownVolumeType", kind)),
    };
    let size = settings.number("Size", sizes)?;
    let combination = |holds, about| require(holds, "InvalidParameterCombination", about);
    combination(settings.get("Iops").is_some() || !kind.starts_with("io"), "iops are required")?;
    combination(settings.get("Throughput").is_none() || kind == "gp3", "throughput is for gp3")?;
    combination(
        settings.get("MultiAttachEnabled").is_none() || kind.starts_with("io"),
        "multi-attach is for io1 and io2",
    )?;
    combination(
        settings.get("KmsKeyId").is_none() || settings.text("Encrypted") == "true",
        "a key needs encryption",
    )?;
    if let Some(given) = settings.get("Iops").map(|iops| iops.parse::<i32>().unwrap()) {
        let range =
            iops.ok_or_else(|| refused("InvalidParameterCombination", "this type has no iops"))?;
        let too_high = format!("Volume iops of {given} is too high; maximum is {}.", range.end());
        require(given <= *range.end(), "InvalidParameterValue", too_high)?;
        let fits = given >= *range.start() && given <= (size * ratio).max(*range.start());
        require(fits, "InvalidParameterValue", "the iops do not fit the size")?;
    }
    Ok(())
}

impl Account {
    /// `None` if the request is not about EBS.
    pub(super) fn serve_ebs(&mut self, action: &str, q: &Query, now: Instant) -> Option<Answer> {
        // A volume with an unusable key is accepted, and then vanishes.
        self.ebs
            .volumes
            .retain(|_, v| now < v.ready || !v.settings.text("KmsKeyId").contains("disabled"));
        let about_volume = q.text("ResourceId.1").starts_with("vol-");
        Some(match action {
            "CreateVolume" => self.create_volume(q.clone(), now),
            "CopyVolumes" => self.copy_volume(q, now),
            "DescribeVolumes" | "DescribeVolumesModifications" | "DescribeSnapshots" => {
                self.describe_ebs(action, q, now)
            }
            "AttachVolume" => self.attach(q, now),
            "DetachVolume" | "DeleteVolume" | "ModifyVolume" | "CreateSnapshot" => {
                self.change_volume(action, q, now)
            }
            "DeleteSnapshot" => {
                let removed = self.ebs.snapshots.remove(&q.text("SnapshotId"));
                removed
                    .map(|_| json!({"return": true}))
                    .ok_or_else(|| refused("InvalidSnapshot.NotFound", q.text("SnapshotId")))
            }
            "CreateTags" | "DeleteTags" if about_volume => {
                let (id, tags) = (q.text("ResourceId.1"), q.pairs("Tag"));
                self.tags
                    .entry(id.clone())
                    .or_default()
                    .retain(|old| tags.iter().all(|new| new.0 != old.0));
                self.add_tags(&id, if action == "CreateTags" { tags } else { Vec::new() });
                Ok(json!({"return": true}))
            }
            _ => return None,
        })
    }

    /// The entries of an instance's `blockDeviceMapping`.
    pub(super) fn block_devices(&self, instance: &str) -> Vec<Value> {
        let devices = self
            .ebs
            .volumes
            .values()
            .filter_map(|volume| Some(volume.attachments.get(instance)?.0.as_str()));
        devices.chain(["/dev/xvda"]).map(|device| json!({"deviceName": device})).collect()
    }

    fn volume(&mut self, id: &str) -> Answer<&mut Volume> {
        self.ebs.volumes.get_mut(id).ok_or_else(|| refused("InvalidVolume.NotFound", id))
    }

    fn create_volume(&mut self, mut q: Query, now: Instant) -> Answer {
        if let Some(number) =
            q.0.remove("AvailabilityZoneId")
                .and_then(|id| id.strip_prefix("use1-az")?.parse::<usize>().ok())
        {
            q.0.insert("AvailabilityZone".into(), ZONES[number - 1].into());
        }
        require(
            ZONES.contains(&q.need("AvailabilityZone")?.as_str()),
            "InvalidZone.NotFound",
            q.text("AvailabilityZone"),
        )?;
        check(&q)?;
        require(q.get("DryRun").is_none(), "DryRunOperation", "the request would have succeeded")?;
        let token = q.need("ClientToken")?;
        require(token.len() <= 64, "InvalidParameterValue", "the token is too long")?;
        if let Some((first, id)) = self.ebs.tokens.get(&token) {
            let volume = self.ebs.volumes.get(id).filter(|_| *first == q);
            return volume
                .map(|volume| volume.show(id, now))
                .ok_or_else(|| refused("IdempotentParameterMismatch", token));
        }
        if let Some(snapshot) = q.get("SnapshotId") {
            let (_, size) = self
                .ebs
                .snapshots
                .get(snapshot)
                .ok_or_else(|| refused("InvalidSnapshot.NotFound", snapshot))?;
            q.number("Size", *size..=i32::MAX)?;
        }
        let id = format!("vol-{:017x}", self.serial());
        self.add_tags(&id, q.pairs("TagSpecification.1.Tag"));
        self.ebs.tokens.insert(token, (q.clone(), id.clone()));
        let volume =
            Volume { settings: q, ready: now + WORK, attachments: BTreeMap::new(), modified: None };
        Ok(self.ebs.volumes.entry(id.clone()).or_insert(volume).show(&id, now))
    }

    fn copy_volume(&mut self, q: &Query, now: Instant) -> Answer {
        let (source, mut q) = (self.volume(&q.need("SourceVolumeId")?)?, q.clone());
        q.number("Size", source.size()..=i32::MAX)?;
        q.0.insert("AvailabilityZone".into(), source.settings.text("AvailabilityZone"));
        Ok(json!({"volumeSet": [self.create_volume(q, now)?]}))
    }

    fn describe_ebs(&self, action: &str, q: &Query, now: Instant) -> Answer {
        let (volumes, by_volume) = (self.ebs.volumes.iter(), [("volume-id", "/volumeId")]);
        let (set, found) = match action {
            "DescribeVolumes" => {
                let all = volumes.map(|(id, volume)| volume.show(id, now));
                (
                    "volumeSet",
                    self.select(q, "VolumeId", "InvalidVolume.NotFound", all, &by_volume)?,
                )
            }
            "DescribeVolumesModifications" => {
                let all = volumes.filter_map(|(id, volume)| {
                    let state =
                        if now < volume.modified? + WORK { "modifying" } else { "optimizing" };
                    Some(json!({"volumeId": id, "modificationState": state}))
                });
                (
                    "volumeModificationSet",
                    self.select(
                        q,
                        "VolumeId",
                        "InvalidVolumeModification.NotFound",
                        all,
                        &by_volume,
                    )?,
                )
            }
            _ => {
                let all = self.ebs.snapshots.iter().map(|(id, (volume, size))| {
                    json!({"snapshotId": id, "volumeId": volume, "volumeSize": size, "status": "completed", "startTime": STARTED})
                });
                (
                    "snapshotSet",
                    self.select(
                        q,
                        "SnapshotId",
                        "InvalidSnapshot.NotFound",
                        all,
                        &[("snapshot-id", "/snapshotId")],
                    )?,
                )
            }
        };
        q.page(set, found, self.page_size)
    }

    fn attach(&mut self, q: &Query, now: Instant) -> Answer {
        let (id, instance, device) =
            (q.need("VolumeId")?, q.need("InstanceId")?, q.need("Device")?);
        let zone = self
            .instances
            .get(&instance)
            .ok_or_else(|| refused("InvalidInstanceID.NotFound", &instance))?
            .zone;
        let devices = self.block_devices(&instance);
        let volume = self.volume(&id)?;
        require(now >= volume.ready, "IncorrectState", &id)?;
        require(
            volume.settings.text("AvailabilityZone") == zone,
            "InvalidVolume.ZoneMismatch",
            &id,
        )?;
        let shared = volume.settings.get("MultiAttachEnabled").is_some()
            && !volume.attachments.contains_key(&instance);
        require(volume.attachments.is_empty() || shared, "VolumeInUse", &id)?;
        let in_use = format!("Attachment point {device} is already in use");
        require(
            devices.iter().all(|other| other["deviceName"] != *device),
            "InvalidParameterValue",
            in_use,
        )?;
        require(devices.len() < MAX_ATTACHMENTS, "AttachmentLimitExceeded", &instance)?;
        volume.attachments.insert(instance, (device, now + WORK));
        Ok(json!({"status": "attaching"}))
    }

    fn change_volume(&mut self, action: &str, q: &Query, now: Instant) -> Answer {
        let (id, serial) = (q.need("VolumeId")?, self.serial());
        let volume = self.volume(&id)?;
        match action {
            "DetachVolume" => drop(
                volume
                    .attachments
                    .remove(&q.need("InstanceId")?)
                    .ok_or_else(|| refused("IncorrectState", id))?,
            ),
            "DeleteVolume" => {
                require(volume.attachments.is_empty(), "VolumeInUse", &id)?;
                self.ebs.volumes.remove(&id);
            }
            "ModifyVolume" => {
                require(
                    volume.modified.is_none_or(|began| now >= began + WORK),
                    "IncorrectModificationState",
                    id,
                )?;
                let mut settings = volume.settings.clone();
                settings.0.extend(q.0.clone());
                settings.number("Size", volume.size()..=i32::MAX)?;
                check(&settings)?;
                (volume.settings, volume.modified) = (settings, Some(now));
            }
            _ => {
                let (snapshot, size) = (format!("snap-{serial:017x}"), volume.size());
                self.add_tags(&snapshot, q.pairs("TagSpecification.1.Tag"));
                self.ebs.snapshots.insert(snapshot.clone(), (id, size));
                return Ok(
                    json!({"snapshotId": snapshot, "volumeSize": size, "status": "completed", "startTime": STARTED}),
                );
            }
        }
        Ok(json!({"return": true}))
    }
}

impl MockAws {
    /// The parameters that a volume was created and modified with, such as `Iops`, and its tags.
    pub fn volume(&self, id: &str) -> (BTreeMap<String, String>, BTreeMap<String, String>) {
        let account = &self.wire.state().account;
        (account.ebs.volumes[id].settings.0.clone(), account.tags_of(id).into_iter().collect())
    }
}

impl MockStorage for MockAws {
    fn disks(&self) -> Vec<StoredDisk> {
        let account = &self.wire.state().account;
        let volumes = account.ebs.volumes.iter().map(|(id, volume)| StoredDisk {
            id: id.clone(),
            is_snapshot: false,
            gib: volume.size() as u64,
            kind: volume.settings.text("VolumeType"),
            source: volume
                .settings
                .get("SnapshotId")
                .or(volume.settings.get("SourceVolumeId"))
                .map(Into::into),
            attached: volume
                .attachments
                .iter()
                .map(|(id, (device, _))| (account.instances[id].name(), device.clone()))
                .collect(),
        });
        let snapshots = account.ebs.snapshots.iter().map(|(id, (volume, size))| {
            let (id, source) = (id.clone(), Some(volume.clone()));
            StoredDisk { id, source, is_snapshot: true, gib: *size as u64, ..StoredDisk::default() }
        });
        volumes.chain(snapshots).collect()
    }

    fn node_id(&self, machine: &Machine) -> String {
        instance_id(machine).into()
    }

    fn run_on(&self, machine: &Machine) -> Vec<(String, String)> {
        self.wire.state().local_instance = Some(self.node_id(machine));
        let metadata = [
            ("AWS_EC2_METADATA_DISABLED", "false"),
            ("AWS_EC2_METADATA_SERVICE_ENDPOINT", &self.url()),
        ];
        self.env()
            .into_iter()
            .chain(metadata.map(|(name, value)| (name.into(), value.into())))
            .collect()
    }

    /// As on Nitro, where the name that a volume was attached under does not show.
    fn device_files(&self, disk: &StoredDisk, _: &str, device: &Path) -> Vec<(String, String)> {
        let name = device.file_name().unwrap().display();
        let serial = format!("{}  \n", disk.id.replace('-', ""));
        vec![
            (format!("dev/{name}"), device.display().to_string()),
            (format!("sys/block/{name}/device/serial"), serial),
        ]
    }
}
