//! A CSI driver that a cloud offers, with its controller side and its node side.

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;

use crate::{DiskHost, Disks, Metric, Node, Parameters, Result, Setting, Setup, Tags, Values};

/// One value of `--driver`. Its two sides connect separately, since a node often has no credentials
/// and a controller no metadata service.
#[async_trait]
pub trait StorageDriver: Send + Sync {
    /// What it is called and what it can do.
    fn info(&self) -> DriverInfo;

    /// Validates a StorageClass as [`Disks::create`] would, without calling the cloud.
    ///
    /// # Errors
    ///
    /// For the first invalid parameter.
    fn check(&self, parameters: &Values) -> Result<()> {
        Parameters::strict(parameters, &self.info().parameters).map(drop)
    }

    /// Connects the controller side. It writes nothing to the cloud.
    async fn disks(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn Disks>>;

    /// Connects the node side.
    async fn host(&self, setup: &Setup, options: &DriverOptions) -> Result<Arc<dyn DiskHost>>;
}

/// The name and the abilities of a [`StorageDriver`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The value of `--driver`: `disk` or `file`, say.
    pub kind: &'static str,
    /// The CSI name, which users store in StorageClasses.
    pub name: &'static str,
    /// Whether its volumes are block devices, which are zonal and can be attached, modified, cloned
    /// and snapshotted. Otherwise they are file shares, which are created, expanded and deleted.
    pub block: bool,
    /// Whether [`Disks::attach`] reads [`crate::Attachment::records`].
    pub reads_records: bool,
    /// The parameters of a StorageClass.
    pub parameters: Vec<Setting>,
    /// The parameters of a VolumeAttributesClass.
    pub attributes: Vec<Setting>,
    /// The parameters of a VolumeSnapshotClass.
    pub snapshot_parameters: Vec<Setting>,
    /// What it can do beyond what [`DriverInfo::block`] implies.
    pub abilities: Vec<Ability>,
    /// The keys of [`DriverOptions::options`]. Each has the name of its flag in the Go driver.
    pub options: Vec<Setting>,
    /// The metrics that it records in [`Setup::metrics`].
    pub metrics: Vec<Metric>,
    /// A histogram and a counter for its CSI calls, with the labels `operation` and `success`.
    pub call_metrics: Option<[Metric; 2]>,
}

/// Something that not every driver can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ability {
    /// [`Disks::snapshot`], [`Disks::delete_snapshot`], and restoring from a snapshot.
    Snapshots,
    /// [`Disks::snapshots`].
    ListSnapshots,
    /// Cloning volumes.
    Clones,
    /// [`Disks::modify`].
    Modify,
    /// [`Disks::volumes`].
    ListVolumes,
    /// It applies [`Volume::group`](crate::Volume::group) itself, so the kubelet does not.
    MountGroup,
    /// Volumes that are [inline](crate::Volume::inline).
    InlineVolumes,
}

impl DriverInfo {
    /// A driver of block devices that takes no parameters.
    pub fn new(kind: &'static str, name: &'static str) -> Self {
        Self {
            kind,
            name,
            block: true,
            reads_records: false,
            parameters: Vec::new(),
            attributes: Vec::new(),
            snapshot_parameters: Vec::new(),
            abilities: Vec::new(),
            options: Vec::new(),
            metrics: Vec::new(),
            call_metrics: None,
        }
    }

    /// Whether it has the ability, by [`DriverInfo::abilities`] or by [`DriverInfo::block`].
    pub fn can(&self, ability: Ability) -> bool {
        use Ability::{Clones, ListSnapshots, Modify, Snapshots};
        self.abilities.contains(&ability)
            || (self.block && matches!(ability, Snapshots | ListSnapshots | Clones | Modify))
    }
}

/// The flags of a storage driver.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DriverOptions {
    /// The cluster ID for the tags of volumes, in place of the one in the cloud config.
    pub cluster_id: Option<String>,
    /// More tags for each volume and snapshot.
    pub extra_tags: Tags,
    /// This machine's id, in place of the one that the driver would find.
    pub node_id: Option<String>,
    /// This machine's Node, as far as it is known: without a cluster it has only a name.
    pub node: Node,
    /// How many attachment slots to reserve, in place of the number that the driver detects.
    pub reserved_attachments: Option<u32>,
    /// The folder that holds this machine's `dev` and `sys`.
    pub root: PathBuf,
    /// The CSI name that it serves under, if that is not [`DriverInfo::name`].
    pub name: Option<String>,
    /// The values of [`DriverInfo::options`] that were given. Switches are `true` or `false`.
    pub options: Parameters,
}

impl Default for DriverOptions {
    fn default() -> Self {
        Self {
            cluster_id: None,
            extra_tags: Tags::new(),
            node_id: None,
            node: Node::new(""),
            reserved_attachments: None,
            root: "/".into(),
            name: None,
            options: Parameters::default(),
        }
    }
}
