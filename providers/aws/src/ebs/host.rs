//! The node side of the EBS driver: describes this instance, and finds the device of each volume.

use std::fs;
use std::path::{Path, PathBuf};

use async_trait::async_trait;
use aws_config::SdkConfig;
use cloud_api::{
    Device, DiskHost, DriverOptions, Error, ErrorKind, Host, Parameters, Result, Setup, Source,
    Volume,
};

use super::limit::{UsedSlots, max_volumes};
use super::options::{LEGACY_XFS, MetadataSource, metadata_sources};
use super::{
    DRIVER_ZONE, ZONE, class, device_names, is_id, missing, outpost_segments, parameters,
    refuse_node_local,
};
use crate::config::{Config, region_of};
use crate::identity::Metadata;

pub(super) const DEVICE_PATH: &str = "devicePath";

pub(super) struct Ec2Host {
    config: Config,
    setup: Setup,
    sdk: Option<SdkConfig>,
    options: DriverOptions,
    sources: Vec<MetadataSource>,
    legacy_xfs: bool,
}

struct InstanceInfo {
    id: String,
    zone: String,
    instance_type: String,
    outpost: String,
    volumes: u32,
    interfaces: u32,
}

impl Ec2Host {
    pub fn new(setup: &Setup, options: &DriverOptions, sdk: Option<SdkConfig>) -> Result<Self> {
        Ok(Self {
            config: Config::of(setup)?,
            sources: metadata_sources(&options.options)?,
            legacy_xfs: options.options.flag(&LEGACY_XFS)? == Some(true),
            setup: setup.clone(),
            options: options.clone(),
            sdk,
        })
    }

    /// From the config, the environment, or the first source that knows it.
    pub async fn region(&self) -> Result<String> {
        let variable = self.setup.var("AWS_REGION").or(self.setup.var("AWS_DEFAULT_REGION"));
        if let Some(region) = self.config.region.as_deref().or(variable) {
            return Ok(region.into());
        }
        let labels = &self.options.node.labels;
        let mut error = Error::unready("the Node has no region label");
        for source in &self.sources {
            if *source == MetadataSource::Imds {
                let metadata = Metadata::new(&self.config, &self.setup, self.sdk.as_ref());
                match metadata.get("placement/region").await {
                    Ok(region) => return Ok(region),
                    Err(failure) => error = failure,
                }
            } else if let Some(region) =
                labels.get("topology.kubernetes.io/region").or(labels.get(ZONE).and_then(region_of))
            {
                return Ok(region.into());
            }
        }
        Err(error.context("AWS_REGION is not set"))
    }

    async fn instance_info(&self) -> Result<InstanceInfo> {
        let mut error = Error::unready("the Node lacks its providerID or a label");
        for source in &self.sources {
            if *source == MetadataSource::Imds {
                match self.info_from_metadata().await {
                    Ok(instance_info) => return Ok(instance_info),
                    Err(failure) => error = failure,
                }
            } else if let Some(instance_info) = self.info_from_node(*source) {
                return Ok(instance_info);
            }
        }
        Err(error.context("neither its Node nor metadata describe this machine"))
    }

    async fn info_from_metadata(&self) -> Result<InstanceInfo> {
        let metadata = Metadata::new(&self.config, &self.setup, self.sdk.as_ref());
        let id = metadata.get("instance-id").await?;
        // The mappings date from the last boot, when some of our own volumes may have been
        // attached.
        let ours: Vec<_> =
            device_names::all().filter(|name| name.len() == "/dev/xvdaa".len()).collect();
        let mut volumes = 1;
        for entry in metadata
            .get("block-device-mapping/")
            .await?
            .lines()
            .filter(|entry| entry.starts_with("ebs"))
        {
            let name = metadata.get(&format!("block-device-mapping/{entry}")).await?;
            volumes += u32::from(
                !ours
                    .iter()
                    .any(|own| own.ends_with(&format!("/{}", name.trim_start_matches("/dev/")))),
            );
        }
        Ok(InstanceInfo {
            zone: metadata.get("placement/availability-zone").await?,
            instance_type: metadata.get("instance-type").await?,
            // Only an instance on an Outpost has this path.
            outpost: metadata.get("outpost-arn").await.unwrap_or_default(),
            interfaces: metadata.get("network/interfaces/macs/").await?.lines().count() as u32,
            id,
            volumes,
        })
    }

    /// Reads the Node's providerID and labels, for a Pod that cannot reach IMDS.
    fn info_from_node(&self, source: MetadataSource) -> Option<InstanceInfo> {
        let node = &self.options.node;
        let count = |name: &str, otherwise: u32| match source {
            MetadataSource::LabelledNode => {
                node.labels.get(&format!("ebs.csi.aws.com/{name}"))?.parse().ok()
            }
            _ => Some(otherwise),
        };
        Some(InstanceInfo {
            id: node.provider_id.as_ref()?.rsplit('/').next()?.to_owned(),
            zone: node.labels.get(ZONE)?.into(),
            instance_type: node.labels.get("node.kubernetes.io/instance-type")?.into(),
            outpost: String::new(),
            volumes: count("non-csi-ebs-volumes-count", 0)?.saturating_add(1),
            interfaces: count("enis-count", 1)?,
        })
    }

    /// Reads a sysfs attribute of a block device.
    fn sysfs_attribute(&self, device: &Path, file: &str) -> Option<String> {
        let path =
            self.options.root.join("sys/block").join(device.file_name()?).join("device").join(file);
        Some(fs::read_to_string(path).ok()?.trim().to_owned())
    }

    fn block_devices(&self) -> impl Iterator<Item = PathBuf> {
        let entries =
            fs::read_dir(self.options.root.join("sys/block")).into_iter().flatten().flatten();
        entries.map(|entry| self.options.root.join("dev").join(entry.file_name()))
    }

    /// On Nitro the device's serial number is the volume ID, which is trusted above any name. On
    /// Xen there is no serial number, so only the attachment's device name identifies it.
    fn device_of(&self, volume: &Volume) -> Result<Option<PathBuf>> {
        let serial = volume.id.replace('-', "");
        let serial_of =
            |device: &Path| Some(self.sysfs_attribute(device, "serial")?.replace('-', ""));
        if let Some(device) =
            self.block_devices().find(|device| serial_of(device).as_ref() == Some(&serial))
        {
            return Ok(device.canonicalize().ok());
        }
        let name = volume.attachment.get(DEVICE_PATH).and_then(|path| path.strip_prefix("/dev/"));
        let name = name.filter(|name| name.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        let name = name.ok_or_else(|| {
            Error::invalid(format!("the publish context has no usable {DEVICE_PATH}"))
        })?;
        let dev = self.options.root.join("dev");
        let mut names = [name.to_owned(), name.replacen("sd", "xvd", 1)].into_iter();
        let Some(device) = names.find_map(|name| dev.join(name).canonicalize().ok()) else {
            return Ok(None);
        };
        match serial_of(&device).filter(|other| !other.is_empty()) {
            Some(other) => Err(Error::new(
                ErrorKind::InUse,
                format!("/dev/{name} is {other}, not {}", volume.id),
            )),
            None => Ok(Some(device)),
        }
    }
}

#[async_trait]
impl DiskHost for Ec2Host {
    async fn describe(&self) -> Result<Host> {
        let instance_info = self.instance_info().await?;
        let mut host = Host::new(self.options.node_id.clone().unwrap_or(instance_info.id));
        host.place = outpost_segments(&instance_info.outpost);
        let segments = [
            (ZONE, &*instance_info.zone),
            (DRIVER_ZONE, &*instance_info.zone),
            ("kubernetes.io/os", "linux"),
        ];
        host.place.extend(segments.map(|(key, value)| (key.into(), value.into())));
        let is_store = |device: &PathBuf| {
            self.sysfs_attribute(device, "model")
                .is_some_and(|model| model.contains("Instance Storage"))
        };
        let used = UsedSlots {
            volumes: self.options.reserved_attachments.unwrap_or(instance_info.volumes),
            interfaces: instance_info.interfaces,
            instance_stores: self.block_devices().filter(is_store).count() as u32,
        };
        host.max_volumes = Some(max_volumes(&instance_info.instance_type, used));
        Ok(host)
    }

    async fn locate(&self, volume: &Volume) -> Result<Option<Source>> {
        refuse_node_local(&volume.id)?;
        if !is_id("vol", &volume.id) {
            return Err(missing(&volume.id));
        }
        let Some(disk) = self.device_of(volume)? else { return Ok(None) };
        let mut device = Device::new(disk).partition(volume.context.get("partition"))?;
        device.blank_may_be_random = true;
        class::apply_format(
            &Parameters::lenient(&volume.context, &parameters::FORMAT),
            &mut device,
        )?;
        if self.legacy_xfs {
            let old_format = ["-m", "bigtime=0,inobtcount=0,reflink=0", "-i", "nrext64=0"];
            device.xfs_arguments.extend(old_format.map(Into::into));
        }
        Ok(device.path.exists().then_some(Source::Device(device)))
    }
}
