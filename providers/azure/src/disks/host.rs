//! The node side of the disk driver: describes this VM, and finds the device of each disk.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cloud_api::{
    Device, DiskHost, DriverOptions, Error, ErrorKind, Host, Parameters, Result, Setup, Source,
    Values, Volume,
};
use cloud_kit::SharedRead;
use serde_json::Value;
use tokio::time::Instant;

use super::options::Flags;
use super::parameters::{CLASS, FS_TYPE};
use super::vm_update::DATA_DISKS;
use super::{DISKS, KUBERNETES_ZONE, LUN, REQUESTED_SIZE, devices, is_id, limit, missing, tuning};
use crate::arm::Json;
use crate::resource::id::name_of;
use crate::transport::Transport;
use crate::{Cloud, metadata};

/// IMDS allows five requests a second, shared by all programs on the VM.
pub(super) const METADATA_SPACING: Duration = Duration::from_millis(500);
/// Compute allows twelve reads of a VM a minute, and the controller needs some of them.
pub(super) const VM_SPACING: Duration = Duration::from_secs(10);
const VM_READ_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct AzureHost {
    /// `None` unless the node has a cloud config with credentials.
    pub cloud: Option<Arc<Cloud>>,
    pub transport: Arc<dyn Transport>,
    pub setup: Setup,
    pub options: DriverOptions,
    pub flags: Flags,
    pub metadata: SharedRead<Value>,
    pub vm: SharedRead<Option<Value>>,
}

/// The Node name of a VM. The VMSS instance `pool_10` is `pool00000a`.
fn node_name(compute: &Value) -> Option<String> {
    let name = compute.filled("name")?;
    if compute.filled("vmScaleSetName").is_none() {
        return Some(name.into());
    }
    let (set, number) = name.rsplit_once('_')?;
    let number: u32 = number.parse().ok()?;
    let digit = |place| char::from_digit(number / 36u32.pow(place) % 36, 36);
    Some(set.chars().chain((0..6).rev().filter_map(digit)).collect())
}

/// Whether a VM's `dataDisks` has the disk at the LUN.
///
/// # Errors
///
/// If it has another disk there, or this one elsewhere.
fn confirms(list: &[Value], id: &str, lun: u64) -> Result<bool> {
    // The metadata service gives the number as text.
    let lun_of = |entry: &Value| entry.at("lun").as_u64().or(entry.text("lun").parse().ok());
    let message = match list.iter().find(|entry| lun_of(entry) == Some(lun)) {
        Some(entry) if entry.is("managedDisk/id", id) => return Ok(true),
        Some(entry) => {
            format!(
                "LUN {lun} holds {}, not {}",
                name_of(entry.text("managedDisk/id")),
                name_of(id)
            )
        }
        None if list.iter().any(|entry| entry.is("managedDisk/id", id)) => {
            format!("{} is not at LUN {lun}", name_of(id))
        }
        None => return Ok(false),
    };
    Err(Error::new(ErrorKind::InUse, message))
}

impl AzureHost {
    /// The `compute` section of this VM's instance metadata.
    async fn compute(&self) -> Result<Value> {
        let read = metadata::document(&*self.transport, &self.setup, "/metadata/instance");
        Ok(self.metadata.get(Instant::now(), read).await?.value.at("compute").clone())
    }

    async fn limit(&self, size: &str) -> u32 {
        if let Some(limit) = limit::known_limit(size) {
            return limit;
        }
        if let Some(cloud) = &self.cloud {
            let path = format!(
                "/subscriptions/{}/providers/Microsoft.Compute/locations/{}/vmSizes",
                cloud.config.subscription, cloud.config.location
            );
            let sizes = cloud.arm.list(&path).await.inspect_err(|error| tracing::warn!("{error}"));
            if let Some(found) = sizes.iter().flatten().find(|found| found.is("name", size)) {
                return found.number("maxDataDiskCount").try_into().unwrap_or(u32::MAX);
            }
        }
        tracing::warn!(
            "the disk limit of {size} is a low estimate; give --cloud-config or --volume-attach-limit"
        );
        limit::estimated_limit(size)
    }

    /// The zone and the VM size, from the Node's labels.
    fn labelled(&self) -> Option<(String, String)> {
        let labels = &self.options.node.labels;
        let size = labels.get("node.kubernetes.io/instance-type")?;
        Some((labels.get(KUBERNETES_ZONE).unwrap_or_default().into(), size.into()))
    }

    /// A device does not say which disk it is, and its LUN may have been reused for another disk
    /// since Kubernetes recorded it. IMDS knows, but may list no disks for minutes, so ARM is asked
    /// next. A node without credentials relies on the controller, which never reuses a LUN that is
    /// still in a VolumeAttachment.
    async fn verify_device(&self, volume: &Volume, lun: u64, device: &Path) -> Result<bool> {
        let compute = self.compute().await?;
        if confirms(compute.items("storageProfile/dataDisks"), &volume.id, lun)? {
            return Ok(true);
        }
        if let Some(cloud) = &self.cloud {
            let read = self.vm.get(Instant::now(), cloud.arm.get(compute.text("resourceId")));
            match tokio::time::timeout(VM_READ_TIMEOUT, read).await {
                Ok(Ok(vm)) => {
                    let list = vm.value.as_ref().as_ref().map(|vm| vm.items(DATA_DISKS));
                    return confirms(list.unwrap_or_default(), &volume.id, lun);
                }
                Ok(Err(error)) => {
                    tracing::info!("Azure cannot confirm the disk at LUN {lun}: {error}")
                }
                Err(_) => tracing::info!("Azure has not confirmed the disk at LUN {lun} in time"),
            }
        }
        let least = volume.context.get(REQUESTED_SIZE).and_then(|gib| gib.parse::<u64>().ok());
        match devices::gib(&self.options.root, device).zip(least) {
            Some((gib, least)) if gib < least => {
                let message =
                    format!("LUN {lun} holds {gib} GiB, less than {}", name_of(&volume.id));
                Err(Error::new(ErrorKind::InUse, message))
            }
            _ => Ok(true),
        }
    }
}

#[async_trait]
impl DiskHost for AzureHost {
    async fn describe(&self) -> Result<Host> {
        let unlabelled =
            || Error::unready("the Node has no label node.kubernetes.io/instance-type");
        let (zone, size) = if self.flags.from_labels {
            self.labelled().ok_or_else(unlabelled)?
        } else {
            match self.compute().await {
                Ok(compute) => {
                    let region = compute.text("location").to_lowercase();
                    let zone = compute.filled("zone").map(|number| format!("{region}-{number}"));
                    (zone.unwrap_or_default(), compute.text("vmSize").to_owned())
                }
                Err(error) => self.labelled().ok_or(error)?,
            }
        };
        let mut host = Host::new(self.options.node_id.as_ref().unwrap_or(&self.options.node.name));
        if self.flags.id_from_imds {
            host.node_id = node_name(&self.compute().await?).unwrap_or(host.node_id);
        }
        // The zone label of a non-zonal VM is its fault domain, a bare number.
        let zone = Some(zone).filter(|zone| self.flags.supports_zones && zone.contains('-'));
        host.place =
            Values::from([(self.flags.zone_key.clone(), zone.clone().unwrap_or_default())]);
        host.place.extend(zone.map(|zone| (KUBERNETES_ZONE.into(), zone)));
        let reserved = self.options.reserved_attachments.unwrap_or(0);
        host.max_volumes = Some(self.limit(&size).await.saturating_sub(reserved).max(1));
        Ok(host)
    }

    async fn locate(&self, volume: &Volume) -> Result<Option<Source>> {
        super::refuse_unmanaged(&volume.id)?;
        if !is_id(DISKS, &volume.id) {
            return Err(missing(&volume.id));
        }
        let lun = volume.attachment.get(LUN).and_then(|lun| lun.parse::<u64>().ok());
        let lun =
            lun.ok_or_else(|| Error::invalid(format!("the publish context has no usable {LUN}")))?;
        let root = &self.options.root;
        let Some(disk) = devices::at_lun(root, lun) else {
            devices::scan(root);
            return Ok(None);
        };
        // The check takes time, in which the LUN may get another device.
        if !self.verify_device(volume, lun, &disk).await?
            || devices::at_lun(root, lun).as_ref() != Some(&disk)
        {
            return Ok(None);
        }
        if self.flags.tunes {
            tuning::apply(root, &disk, &volume.context);
        }
        let mut device = Device::new(disk).partition(volume.context.get("partition"))?;
        device.fs_type =
            Parameters::lenient(&volume.context, CLASS).text(&FS_TYPE).map(str::to_lowercase);
        Ok(device.path.exists().then_some(Source::Device(device)))
    }

    /// Only SCSI disks need a rescan, and only they have this file.
    async fn rescan(&self, device: &Path) -> Result<()> {
        let block =
            self.options.root.join("sys/class/block").join(device.file_name().unwrap_or_default());
        let file = block.join("device/rescan");
        let written = if file.exists() { fs::write(&file, "1") } else { Ok(()) };
        written.map_err(|error| Error::transient(format!("{}: {error}", file.display())))
    }
}
