//! Parses CSI volume capabilities and capacity ranges.

use cloud_api::{Secrets, Size, Values, Volume};
use tonic::Status;

use super::proto::volume_capability::AccessType;
use super::proto::{CapacityRange, Mode, MountVolume, VolumeCapability};

const GIB: u64 = 1 << 30;
pub(super) const FILESYSTEMS: [&str; 5] = ["ext4", "ext3", "ext2", "xfs", "btrfs"];

/// A validated volume capability.
#[derive(Clone, Debug)]
pub(super) struct Access {
    /// `None` for a raw block device.
    pub mount: Option<MountVolume>,
    pub mode: Mode,
}

impl Access {
    pub fn new(capability: Option<&VolumeCapability>) -> Result<Self, Status> {
        let missing =
            || Status::invalid_argument("a volume capability with a type and a mode is required");
        let capability = capability.ok_or_else(missing)?;
        let mode =
            capability.access_mode.map(|mode| mode.mode()).filter(|&mode| mode != Mode::Unknown);
        let mount = match capability.access_type.as_ref().ok_or_else(missing)? {
            AccessType::Block(_) => None,
            AccessType::Mount(mount) => Some(mount.clone()),
        };
        Ok(Self { mount, mode: mode.ok_or_else(missing)? })
    }

    pub fn all(capabilities: &[VolumeCapability]) -> Result<Vec<Self>, Status> {
        Self::new(capabilities.first())?;
        capabilities.iter().map(|capability| Self::new(Some(capability))).collect()
    }

    /// Like [`Access::new`], but also fails if this kind of driver does not support the capability.
    pub fn supported(
        capability: Option<&VolumeCapability>,
        block_driver: bool,
    ) -> Result<Self, Status> {
        let access = Self::new(capability)?;
        access
            .unsupported_reason(block_driver)
            .map_or(Ok(access), |why| Err(Status::invalid_argument(why)))
    }

    pub fn spans_nodes(&self) -> bool {
        matches!(
            self.mode,
            Mode::MultiNodeReaderOnly | Mode::MultiNodeSingleWriter | Mode::MultiNodeMultiWriter
        )
    }

    /// The mount options, one in each entry.
    pub fn options(&self) -> Vec<String> {
        let flags = self.mount.iter().flat_map(|mount| &mount.mount_flags);
        // Commas inside quotes, as in an SELinux context, belong to their option.
        let split = |flag: &String| {
            if flag.contains('"') {
                vec![flag.clone()]
            } else {
                flag.split(',').map(|option| option.trim().to_owned()).collect()
            }
        };
        flags.flat_map(split).filter(|option| !option.is_empty()).collect()
    }

    pub fn fs_type(&self) -> Option<String> {
        self.mount.as_ref().map(|mount| mount.fs_type.clone()).filter(|name| !name.is_empty())
    }

    /// The volume, with the mount settings of this capability.
    pub fn volume(&self, id: &str, context: Values, secrets: Values) -> Result<Volume, Status> {
        let group = self.mount.as_ref().map(|mount| &mount.volume_mount_group);
        let group = group.filter(|text| !text.is_empty()).map(|text| {
            let refusal = format!("volume_mount_group: {text:?} is not a group ID");
            text.parse().map_err(|_| Status::invalid_argument(refusal))
        });
        let mut volume = Volume::new(id);
        volume.context = context;
        volume.secrets = Secrets::new(secrets);
        volume.fs_type = self.fs_type();
        volume.options = self.options();
        volume.group = group.transpose()?;
        Ok(volume)
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self.mode, Mode::SingleNodeReaderOnly | Mode::MultiNodeReaderOnly)
            || self.options().iter().any(|option| option == "ro")
    }

    /// Why this kind of driver does not support the capability, if it does not.
    pub fn unsupported_reason(&self, block_driver: bool) -> Option<String> {
        match &self.mount {
            None if !block_driver => Some("a share cannot be a raw block device".into()),
            Some(_) if block_driver && self.spans_nodes() => Some(
                "a disk's filesystem cannot be mounted on several nodes; use volumeMode: Block"
                    .into(),
            ),
            Some(MountVolume { fs_type, .. }) if block_driver && !fs_type.is_empty() => {
                let known = FILESYSTEMS.contains(&fs_type.to_lowercase().as_str());
                (!known).then(|| {
                    format!("the filesystem {fs_type:?} is not one of {}", FILESYSTEMS.join(", "))
                })
            }
            _ => None,
        }
    }
}

/// Converts a capacity range in bytes to whole GiB.
pub(super) fn size(range: Option<CapacityRange>) -> Result<Size, Status> {
    let CapacityRange { required_bytes, limit_bytes } = range.unwrap_or_default();
    let bytes = |bytes: i64| {
        u64::try_from(bytes)
            .map_err(|_| Status::invalid_argument("capacity_range must not be negative"))
    };
    let required = bytes(required_bytes)?;
    let limit = bytes(limit_bytes)?;
    let mut size = Size::default();
    size.least = (required > 0).then(|| required.div_ceil(GIB));
    size.most = (limit > 0).then_some(limit / GIB);
    if size.admits(size.least.unwrap_or(1)) {
        Ok(size)
    } else {
        Err(Status::out_of_range("volume sizes are whole GiB, and capacity_range includes none"))
    }
}

pub(super) fn bytes(gib: u64) -> i64 {
    gib.saturating_mul(GIB).try_into().unwrap_or(i64::MAX)
}
