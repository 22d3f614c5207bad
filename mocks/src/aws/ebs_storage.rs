//! Test helpers that inspect the fake's volumes and inject faults.

use std::collections::BTreeMap;
use std::path::Path;

use super::ebs_limits::is_xen;
use super::query::Query;
use super::{MockAws, instance_id};
use crate::cloud::{Machine, MockCloud};
use crate::storage::{MockStorage, StoredDisk};

impl MockAws {
    /// Makes every attachment with this device name stay `attaching` until it is detached.
    pub fn stick_device_name(&self, name: &str) {
        self.wire.state().account.ebs.stuck_names.insert(name.into());
    }

    /// Makes the next modification of a volume be accepted, and then end as `failed`.
    pub fn fail_next_modification(&self) {
        self.wire.state().account.ebs.next_modification_fails = true;
    }

    /// Creates a volume as another program would, from the parameters of CreateVolume. Returns its
    /// id.
    pub fn create_volume(&self, parameters: &[(&str, &str)]) -> String {
        self.as_another_program("CreateVolume", parameters)["volumeId"].as_str().unwrap().into()
    }

    /// Attaches a volume as another program would.
    pub fn attach_volume(&self, id: &str, machine: &Machine, device: &str) {
        let parameters =
            [("VolumeId", id), ("InstanceId", instance_id(machine)), ("Device", device)];
        self.as_another_program("AttachVolume", &parameters);
    }

    fn as_another_program(&self, action: &str, parameters: &[(&str, &str)]) -> serde_json::Value {
        let q = Query(parameters.iter().map(|&(key, value)| (key.into(), value.into())).collect());
        let now = tokio::time::Instant::now();
        let answer = self.wire.state().change(|account| account.serve_ebs(action, &q, now));
        answer.and_then(Result::ok).unwrap_or_else(|| panic!("EC2 refuses {action}"))
    }

    /// Makes a volume fail its status checks.
    pub fn impair_volume(&self, id: &str) {
        self.wire.state().account.ebs.impaired.insert(id.into());
    }

    /// The parameters that a snapshot was created, locked and given fast restores with.
    pub fn snapshot_settings(&self, id: &str) -> BTreeMap<String, String> {
        self.wire.state().account.ebs.snapshot_settings[id].clone()
    }

    /// The parameters that a volume was created and modified with, such as `Iops`, and its tags.
    pub fn volume(&self, id: &str) -> (BTreeMap<String, String>, BTreeMap<String, String>) {
        let account = &self.wire.state().account;
        (account.ebs.volumes[id].settings.0.clone(), account.tags_of(id).into_iter().collect())
    }
}

impl MockStorage for MockAws {
    fn disks(&self) -> Vec<StoredDisk> {
        let account = &self.wire.state().account;
        let now = tokio::time::Instant::now();
        let volumes = account
            .ebs
            .volumes
            .iter()
            .filter(|(_, volume)| volume.gone_at.is_none())
            .map(|(id, volume)| StoredDisk {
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
                    .filter(|(_, attachment)| attachment.gone_at.is_none_or(|moment| now < moment))
                    .map(|(id, attachment)| {
                        (account.instances[id].name(), attachment.device.clone())
                    })
                    .collect(),
            });
        let snapshots = account.ebs.snapshots.iter().map(|(id, snapshot)| {
            let (id, source) = (id.clone(), Some(snapshot.volume.clone()));
            StoredDisk {
                id,
                source,
                is_snapshot: true,
                gib: snapshot.size as u64,
                ..StoredDisk::default()
            }
        });
        volumes.chain(snapshots).collect()
    }

    fn is_in_transit(&self, disk: &str, machine: &Machine) -> bool {
        let account = &self.wire.state().account;
        let now = tokio::time::Instant::now();
        let volume = account.ebs.volumes.get(disk);
        let attachment = volume.and_then(|volume| volume.attachments.get(instance_id(machine)));
        attachment.is_some_and(|attachment| match attachment.gone_at {
            Some(moment) => now < moment,
            None => attachment.attached_at.is_none_or(|moment| now < moment),
        })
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

    /// Nitro shows a volume's ID as a serial number, and Xen only the name of its attachment.
    fn device_files(&self, disk: &StoredDisk, slot: &str, device: &Path) -> Vec<(String, String)> {
        let fake = self.wire.state();
        let local = fake.local_instance.as_ref().map(|id| &fake.account.instances[id]);
        if local.is_some_and(|instance| is_xen(instance.hardware.instance_type)) {
            return vec![(slot.trim_start_matches('/').into(), device.display().to_string())];
        }
        let name = device.file_name().unwrap().display();
        let serial = format!("{}  \n", disk.id.replace('-', ""));
        vec![
            (format!("dev/{name}"), device.display().to_string()),
            (format!("sys/block/{name}/device/serial"), serial),
        ]
    }
}
