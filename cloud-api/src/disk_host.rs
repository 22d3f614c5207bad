//! The node side of a storage driver: describes this machine and finds volumes on it.

use std::path::{Path, PathBuf};

use async_trait::async_trait;

use crate::{Error, Result, SecretName, Secrets, Values};

/// Finds volumes on the machine that this process runs on. Formatting and mounting are the
/// caller's work.
#[async_trait]
pub trait DiskHost: Send + Sync {
    /// Describes this machine.
    async fn describe(&self) -> Result<Host>;

    /// Where the volume is, or `None` if it has not appeared yet. The caller then retries.
    ///
    /// The caller formats the device if it is blank, so never return one that may belong to another
    /// volume. Unknown keys in the contexts must be ignored.
    async fn locate(&self, volume: &Volume) -> Result<Option<Source>>;

    /// The Secret to read into [`Volume::secrets`] if the request came without any.
    fn secret_of(&self, _volume: &Volume) -> Option<SecretName> {
        None
    }

    /// Whether the share is mounted for each Pod instead of being staged, because it needs
    /// something from the Pod's context, such as a service account token.
    fn needs_pod(&self, _volume: &Volume) -> bool {
        false
    }

    /// Makes the kernel notice that `device` was expanded, where that is not automatic.
    async fn rescan(&self, _device: &Path) -> Result<()> {
        Ok(())
    }
}

/// A machine that volumes can be attached to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Host {
    /// The id by which [`crate::Disks::attach`] finds it.
    pub node_id: String,
    /// Its topology segments.
    pub place: Values,
    /// How many of this driver's volumes it can take, if there is a limit.
    pub max_volumes: Option<u32>,
}

impl Host {
    /// A machine without topology or a volume limit.
    pub fn new(node_id: impl Into<String>) -> Self {
        Self { node_id: node_id.into(), ..Self::default() }
    }
}

/// What a node is told about a volume.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Volume {
    /// Its id.
    pub id: String,
    /// Its volume context, which another driver or a person may have written.
    pub context: Values,
    /// The publish context that [`crate::Disks::attach`] returned.
    pub attachment: Values,
    /// The Secret that goes with it, if any.
    pub secrets: Secrets,
    /// The requested filesystem type.
    pub fs_type: Option<String>,
    /// The requested mount options, one in each entry.
    pub options: Vec<String>,
    /// The Pod's `fsGroup`, for [`Ability::MountGroup`](crate::Ability::MountGroup).
    pub group: Option<u32>,
    /// Whether it is an inline volume in a Pod's spec. Its context is then untrusted input, and
    /// must give no access beyond the Pod's namespace.
    pub inline: bool,
}

impl Volume {
    /// A volume of which only the id is known.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), ..Self::default() }
    }
}

/// Where a volume is. Exhaustive on purpose: a caller must not guess how to mount a new kind.
#[derive(Clone, Debug)]
pub enum Source {
    /// On a block device.
    Device(Device),
    /// On a server.
    Share(Share),
}

/// A block device, and how to format it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Device {
    /// The device file.
    pub path: PathBuf,
    /// The filesystem type from the volume context, which overrides the one in the request.
    pub fs_type: Option<String>,
    /// More arguments for `mkfs.ext2`, `mkfs.ext3` and `mkfs.ext4`.
    pub ext_arguments: Vec<String>,
    /// More arguments for `mkfs.xfs`.
    pub xfs_arguments: Vec<String>,
    /// Whether blocks that were never written may read as random bytes rather than as zeros.
    pub blank_may_be_random: bool,
}

impl Device {
    /// A device that reads as zeros while it is blank.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), ..Self::default() }
    }

    /// The partition with this number, as the kernel names it. No number, or the `0` of a migrated
    /// in-tree volume, means the whole device.
    ///
    /// # Errors
    ///
    /// If `number` is not a number.
    pub fn partition(mut self, number: Option<&String>) -> Result<Self> {
        let Some(text) = number.filter(|text| !matches!(text.as_str(), "" | "0")) else {
            return Ok(self);
        };
        let number: u8 = text
            .parse()
            .map_err(|_| Error::invalid(format!("partition: {text:?} is not a number")))?;
        let path = self.path.as_mut_os_string();
        let separator =
            if path.as_encoded_bytes().last().is_some_and(u8::is_ascii_digit) { "p" } else { "" };
        path.push(format!("{separator}{number}"));
        Ok(self)
    }
}

/// A network filesystem.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Share {
    /// Its type, such as `cifs`.
    pub fs_type: String,
    /// Its address, as `mount` takes it.
    pub address: String,
    /// Mount options, each used unless the user gives one of the same name.
    pub options: Vec<String>,
    /// Environment variables for `mount`, which keep a key out of its arguments.
    pub environment: Secrets,
    /// The permissions to give its root once it is mounted.
    pub mode: Option<u32>,
    /// The group ownership to set after mounting, where no mount option can do that.
    pub ownership: Option<Ownership>,
}

/// When the files of a share are changed to a Pod's `fsGroup`, as in `fsGroupChangePolicy`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ownership {
    /// On each mount.
    Always(u32),
    /// Only if the root does not belong to the group yet.
    OnRootMismatch(u32),
}

impl Share {
    /// A share without options.
    pub fn new(fs_type: impl Into<String>, address: impl Into<String>) -> Self {
        Self { fs_type: fs_type.into(), address: address.into(), ..Self::default() }
    }
}
