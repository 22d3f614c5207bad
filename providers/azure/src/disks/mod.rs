//! `disk.csi.azure.com`: managed disks and their snapshots.

mod attach;
mod class;
mod create;
mod devices;
mod host;
mod limit;
mod listing;
mod options;
mod parameters;
mod snapshots;
mod tuning;
mod vm_update;

use std::sync::Arc;

use async_trait::async_trait;
use cloud_api::{
    Ability, Attachment, Disk, DiskHost, DiskRequest, Disks, DriverInfo, DriverOptions, Error,
    ErrorKind, Metric, MetricKind, Parameters, Result, Setup, Size, Snapshot, StorageDriver, Tags,
    Values,
};
use cloud_kit::{SharedRead, VolumeLocks};
use serde_json::{Value, json};

use self::class::Performance;
use self::options::Flags;
use crate::arm::{self, Condition, Json};
use crate::resource::id::{is_name, name_of, resource_id, scale_set_of};
use crate::{Azure, Cloud};

const NAME: &str = "disk.csi.azure.com";
const DISKS: &str = "Microsoft.Compute/disks";
const SNAPSHOTS: &str = "Microsoft.Compute/snapshots";
const KUBERNETES_ZONE: &str = "topology.kubernetes.io/zone";
const LUN: &str = "LUN";
const REQUESTED_SIZE: &str = "requestedsizegib";
const SIZE: &str = "properties/diskSizeGB";

const CALL_METRICS: [Metric; 2] = [
    Metric::new(
        MetricKind::Histogram,
        "azuredisk_csi_driver_operation_duration_seconds",
        &["operation", "success"],
        "How long CSI calls take.",
    ),
    Metric::new(
        MetricKind::Counter,
        "azuredisk_csi_driver_operations_total",
        &["operation", "success"],
        "CSI calls.",
    ),
];

pub(crate) struct Driver(pub Azure);

/// Applies the flags to a `Cloud` that is not shared yet.
fn with_flags(mut cloud: Arc<Cloud>, flags: &Flags) -> Result<Arc<Cloud>> {
    let own =
        Arc::get_mut(&mut cloud).ok_or_else(|| Error::transient("the connection is shared"))?;
    own.arm.add_to_user_agent(&flags.user_agent);
    if let Some(vm_type) = flags.vm_type {
        own.config.uniform_sets = vm_type == "vmss";
    }
    Ok(cloud)
}

#[async_trait]
impl StorageDriver for Driver {
    fn info(&self) -> DriverInfo {
        let mut info = DriverInfo::new("disk", NAME);
        info.reads_records = true;
        info.parameters = parameters::CLASS.to_vec();
        info.attributes = parameters::ATTRIBUTES.to_vec();
        info.snapshot_parameters = parameters::SNAPSHOT.to_vec();
        info.abilities = vec![Ability::ListVolumes];
        info.options = options::ALL.to_vec();
        info.metrics = arm::METRICS.to_vec();
        info.call_metrics = Some(CALL_METRICS);
        info
    }

    fn check(&self, given: &Values) -> Result<()> {
        let class = Parameters::strict(given, parameters::CLASS)?;
        let performance = Performance::read(&class)?;
        performance.check(class::DEFAULT_SKU)?;
        class::check_attach_parameters(&class, performance.sku.unwrap_or(class::DEFAULT_SKU))?;
        tuning::settings(given)?;
        class::Export::read(&class).map(drop)
    }

    async fn disks(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn Disks>> {
        let flags = Flags::read(options)?;
        Ok(Arc::new(ManagedDisks {
            cloud: with_flags(self.0.cloud(setup).await?, &flags)?,
            flags,
            tags: options.extra_tags.clone(),
            machines: attach::MachineLookUps::default(),
            queues: vm_update::VmQueues::default(),
            attachments: listing::AttachmentCache::new(setup.read_lag),
            locks: VolumeLocks::default(),
        }))
    }

    async fn host(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn DiskHost>> {
        let flags = Flags::read(options)?;
        let cloud = self.0.cloud_if_configured(setup).await.unwrap_or_else(|error| {
            tracing::info!("the node plugin runs without Resource Manager: {error}");
            None
        });
        let cloud = cloud.map(|cloud| with_flags(cloud, &flags)).transpose()?;
        Ok(Arc::new(host::AzureHost {
            cloud,
            transport: self.0.transport(setup)?,
            setup: setup.clone(),
            options: options.clone(),
            flags,
            metadata: SharedRead::new(host::METADATA_SPACING),
            vm: SharedRead::new(host::VM_SPACING),
        }))
    }
}

struct ManagedDisks {
    cloud: Arc<Cloud>,
    flags: Flags,
    tags: Tags,
    machines: attach::MachineLookUps,
    queues: vm_update::VmQueues,
    attachments: listing::AttachmentCache,
    locks: VolumeLocks,
}

/// `id` with its fixed parts in Azure's letter case, if it is the ID of a resource of this kind.
fn canonical(kind: &str, id: &str) -> Option<String> {
    let ["", _, subscription, _, group, _, _, _, name] = id.split('/').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let plain = [subscription, group, name].into_iter().all(is_name);
    Some(resource_id(subscription, group, kind, name))
        .filter(|spelt| plain && spelt.eq_ignore_ascii_case(id))
}

fn is_id(kind: &str, id: &str) -> bool {
    canonical(kind, id).is_some()
}

/// The id of an unmanaged disk is the URL of its VHD.
fn refuse_unmanaged(id: &str) -> Result<()> {
    if id.starts_with("https://") || id.starts_with("http://") {
        return Err(Error::invalid(
            "unmanaged VHD disks are not supported: Azure has retired them",
        ));
    }
    Ok(())
}

fn missing(id: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("Azure has no {id:?}"))
}

/// The IDs of the VMs that a disk is attached to. For a VMSS instance, Azure ends the ID in the
/// instance's name, such as `pool_0`, which is converted to its number here.
fn attached_vms(disk: &Value) -> impl Iterator<Item = String> {
    let named = disk.filled("managedBy").into_iter().chain(disk.texts("managedByExtended"));
    named.map(|id| match scale_set_of(id).zip(name_of(id).rsplit('_').next()) {
        Some((set, number)) => format!("{set}/virtualMachines/{number}"),
        None => id.to_owned(),
    })
}

fn is_shareable(disk: &Value) -> bool {
    disk.number("properties/maxShares") > 1
}

/// The sidecars leak a disk or snapshot after a final error, so none is returned while one may
/// exist.
fn retryable(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Busy | ErrorKind::Transient => error,
        _ => Error::transient(error.to_string()),
    }
}

impl ManagedDisks {
    fn describe(&self, id: &str, resource: &Value) -> Disk {
        let mut disk = Disk::new(id, resource.number(SIZE));
        let in_zone =
            |number: &str| format!("{}-{number}", resource.text("location").to_lowercase());
        let mut zones: Vec<_> = resource.texts("zones").map(in_zone).collect();
        if resource.text("sku/name").ends_with("ZRS") {
            zones = ["1", "2", "3", "4"].map(in_zone).into();
        }
        // A non-zonal VM reports an empty zone.
        if zones.len() != 1 {
            zones.push(String::new());
        }
        disk.places = zones
            .into_iter()
            .map(|zone| Values::from([(self.flags.zone_key.clone(), zone)]))
            .collect();
        disk.shareable = is_shareable(resource);
        disk
    }

    /// Reads the disk or snapshot, once no operation is running on it.
    async fn read(&self, kind: &str, id: &str) -> Result<Option<Value>> {
        let Some(id) = canonical(kind, id) else { return Ok(None) };
        self.cloud.arm.get_settled(&id).await
    }

    async fn existing(&self, kind: &str, id: &str) -> Result<Value> {
        self.read(kind, id).await?.ok_or_else(|| missing(id))
    }

    async fn remove(&self, kind: &str, id: &str) -> Result<()> {
        let Some(resource) = self.read(kind, id).await? else { return Ok(()) };
        if let Some(holder) = attached_vms(&resource).next() {
            return Err(Error::new(
                ErrorKind::InUse,
                format!("{} is attached to {}", name_of(id), name_of(&holder)),
            ));
        }
        self.cloud.arm.delete(resource.id(), &Condition::unchanged(Some(&resource))).await
    }
}

#[async_trait]
impl Disks for ManagedDisks {
    async fn create(&self, request: &DiskRequest) -> Result<Disk> {
        create::create(self, request).await
    }

    async fn find(&self, id: &str) -> Result<Disk> {
        self.describe_fully(id, &self.existing(DISKS, id).await?).await
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.locks.deleting(&id.to_lowercase(), self.remove(DISKS, id)).await?;
        self.attachments.deleted(id);
        Ok(())
    }

    async fn grow(&self, id: &str, size: Size) -> Result<u64> {
        let disk = self.existing(DISKS, id).await?;
        let present = disk.number(SIZE);
        // After a failed resize, Azure shows the requested size and not the real one.
        if size.least <= Some(present) && !disk.in_state("Failed") {
            return Ok(present);
        }
        let gib = size.choose(present, present..=class::largest(disk.text("sku/name")))?;
        self.cloud
            .arm
            .patch(disk.id(), &Condition::None, &json!({ "properties": { "diskSizeGB": gib } }))
            .await
            .map(|()| gib)
    }

    async fn attach(&self, attachment: &Attachment) -> Result<Values> {
        refuse_unmanaged(&attachment.disk)?;
        let attach = attach::attach(self, attachment);
        let lun = self.locks.attaching(&attachment.disk.to_lowercase(), attach).await?;
        Ok(Values::from([(LUN.into(), lun.to_string())]))
    }

    async fn detach(&self, id: &str, node: &str) -> Result<()> {
        attach::detach(self, id, node).await
    }

    async fn modify(&self, id: &str, attributes: &Values) -> Result<()> {
        let performance =
            Performance::read(&Parameters::strict(attributes, parameters::ATTRIBUTES)?)?;
        let disk = self.existing(DISKS, id).await?;
        performance.check(disk.text("sku/name"))?;
        let mut patch = Value::Null;
        for (path, wanted) in [
            ("sku/name", json!(performance.sku)),
            ("properties/diskIOPSReadWrite", json!(performance.iops)),
            ("properties/diskMBpsReadWrite", json!(performance.throughput)),
        ] {
            if !wanted.is_null() && (*disk.at(path) != wanted || disk.in_state("Failed")) {
                patch.set(path, wanted);
            }
        }
        if patch.is_null() {
            Ok(())
        } else {
            self.cloud.arm.patch(disk.id(), &Condition::None, &patch).await
        }
    }

    async fn snapshot(&self, name: &str, id: &str, parameters: &Values) -> Result<Snapshot> {
        snapshots::take(self, name, id, parameters).await
    }

    async fn delete_snapshot(&self, id: &str) -> Result<()> {
        snapshots::delete(self, id).await
    }

    async fn snapshots(&self, id: Option<&str>) -> Result<Vec<Snapshot>> {
        snapshots::list(self, id).await
    }

    async fn volumes(&self) -> Result<Vec<Disk>> {
        listing::volumes(self).await
    }
}
