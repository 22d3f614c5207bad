//! Volumes in the cloud: block devices and file shares.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;

use crate::{Error, ErrorKind, Result};

/// Text values by key: parameters, contexts and topology segments.
pub type Values = BTreeMap<String, String>;

/// Creates, attaches and deletes volumes.
///
/// # Guarantees
///
/// - Every method is idempotent, also across a restart: a repeated call gives the same answer, and
///   never a second volume or snapshot.
/// - A method returns when its work is done, except that a snapshot may not be ready yet.
/// - [`ErrorKind::NotFound`] is returned only if the cloud says so, or for an id that this driver
///   could not have created.
/// - An unsupported parameter gives an [`ErrorKind::Invalid`] that names it, before any write.
///
/// # Assumptions
///
/// Calls may be concurrent, but never two of one method for the same volume and node.
#[async_trait]
pub trait Disks: Send + Sync {
    /// Creates a volume: blank, restored from a snapshot, or cloned. If a volume of that name
    /// exists and does not match the request, the error is [`ErrorKind::AlreadyExists`].
    async fn create(&self, request: &DiskRequest) -> Result<Disk>;

    /// Describes a volume. Its context may be empty.
    async fn find(&self, id: &str) -> Result<Disk>;

    /// Deletes a volume. It succeeds if the volume does not exist, and fails with
    /// [`ErrorKind::InUse`] if it is attached.
    async fn delete(&self, id: &str) -> Result<()>;

    /// Expands a volume, never shrinks it, and returns its size in GiB.
    async fn grow(&self, id: &str, size: Size) -> Result<u64>;

    /// Attaches a volume, and returns the publish context that its node needs to find the device.
    /// It fails with [`ErrorKind::InUse`] if the volume is on another node and cannot be shared.
    async fn attach(&self, _attachment: &Attachment) -> Result<Values> {
        Err(unsupported("attach volumes"))
    }

    /// Detaches a volume. It is a success if the volume or the node is gone.
    async fn detach(&self, _id: &str, _node: &str) -> Result<()> {
        Err(unsupported("detach volumes"))
    }

    /// Applies the parameters of a VolumeAttributesClass.
    async fn modify(&self, _id: &str, _attributes: &Values) -> Result<()> {
        Err(unsupported("modify volumes"))
    }

    /// Takes a snapshot. If one of that name exists for another volume, the error is
    /// [`ErrorKind::AlreadyExists`].
    async fn snapshot(&self, _name: &str, _id: &str, _parameters: &Values) -> Result<Snapshot> {
        Err(unsupported("take snapshots"))
    }

    /// Deletes a snapshot. It succeeds if the snapshot does not exist.
    async fn delete_snapshot(&self, _id: &str) -> Result<()> {
        Err(unsupported("delete snapshots"))
    }

    /// The snapshot with this id if there is one, or without an id all of them, in any order.
    async fn snapshots(&self, _id: Option<&str>) -> Result<Vec<Snapshot>> {
        Err(unsupported("list snapshots"))
    }

    /// The volumes of the cluster, in any order, for [`Ability::ListVolumes`]. Each attachment that
    /// this process has reported as done is among their [`Disk::nodes`].
    ///
    /// [`Ability::ListVolumes`]: crate::Ability::ListVolumes
    async fn volumes(&self) -> Result<Vec<Disk>> {
        Err(unsupported("list volumes"))
    }

    /// The driver to use for a call that came with a StorageClass's Secret. `None` if the driver
    /// does not use the Secret.
    ///
    /// # Errors
    ///
    /// If the Secret is meant for this driver, and is incomplete.
    fn with_secrets(self: Arc<Self>, _secrets: &Secrets) -> Result<Option<Arc<dyn Disks>>> {
        Ok(None)
    }
}

fn unsupported(verb: &str) -> Error {
    Error::invalid(format!("this driver cannot {verb}"))
}

/// A capacity range, in GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Size {
    /// The minimum.
    pub least: Option<u64>,
    /// The maximum.
    pub most: Option<u64>,
}

impl Size {
    /// Any size from `gib` up.
    pub fn at_least(gib: u64) -> Self {
        Self { least: Some(gib), most: None }
    }

    /// Whether this size is within the range.
    pub fn admits(self, gib: u64) -> bool {
        self.least.is_none_or(|least| gib >= least) && self.most.is_none_or(|most| gib <= most)
    }

    /// The smallest size within both this range and `possible`. If the range has no minimum, the
    /// size closest to `default`.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::OutOfRange`] if there is none.
    pub fn choose(self, default: u64, possible: std::ops::RangeInclusive<u64>) -> Result<u64> {
        let wanted = self.least.unwrap_or(default.min(self.most.unwrap_or(default)));
        let gib = wanted.max(*possible.start());
        if self.admits(gib) && possible.contains(&gib) {
            return Ok(gib);
        }
        let (least, most) = possible.into_inner();
        let message = format!(
            "the requested capacity range is outside the supported sizes ({least} to {most} GiB)"
        );
        Err(Error::new(ErrorKind::OutOfRange, message))
    }
}

/// The content source of a new volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Content {
    /// Nothing.
    #[default]
    Blank,
    /// The snapshot with this id.
    Restored(String),
    /// The volume with this id.
    Cloned(String),
}

/// The arguments of [`Disks::create`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DiskRequest {
    /// The name by which a retry finds the volume.
    pub name: String,
    /// Its capacity range.
    pub size: Size,
    /// The parameters of its StorageClass, as typed. Read them through [`crate::Parameters`].
    pub parameters: Values,
    /// The parameters of its VolumeAttributesClass, which override those of the StorageClass.
    pub attributes: Values,
    /// The allowed topologies, the preferred one first. Empty for any.
    pub places: Vec<Values>,
    /// Its content source.
    pub content: Content,
    /// Whether several nodes must be able to use it at once.
    pub shared: bool,
    /// The requested filesystem type, if any.
    pub fs_type: Option<String>,
}

impl DiskRequest {
    /// A blank volume of any size, anywhere.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }
}

/// A volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Disk {
    /// Its id, which users store in PersistentVolumes.
    pub id: String,
    /// Its size in GiB.
    pub gib: u64,
    /// The topologies from which it is accessible. Empty for all.
    pub places: Vec<Values>,
    /// The volume context, which is stored in the PersistentVolume. It must hold no secret.
    pub context: Values,
    /// Whether several nodes can use it at once.
    pub shareable: bool,
    /// A Secret to create for the nodes, if the driver runs in a cluster.
    pub secret: Option<(SecretName, Secrets)>,
    /// Whether to overwrite that Secret if it exists, as after a key rotation.
    pub replaces_secret: bool,
    /// The ids of the nodes that it is attached to. [`Disks::create`] may leave them out.
    pub nodes: Vec<String>,
    /// What the cloud says is wrong with it.
    pub problem: Option<String>,
}

impl Disk {
    /// A volume that can be reached from everywhere.
    pub fn new(id: impl Into<String>, gib: u64) -> Self {
        Self { id: id.into(), gib, ..Self::default() }
    }
}

/// Where a Kubernetes Secret is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SecretName {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

impl SecretName {
    /// The Secret `namespace/name`.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// Secret values by key. Its `Debug` form shows only the keys.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secrets(Values);

impl Secrets {
    /// Wraps `values`.
    pub fn new(values: Values) -> Self {
        Self(values)
    }

    /// The values, which must reach no log, error or command line.
    pub fn expose(&self) -> &Values {
        &self.0
    }
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// The arguments of [`Disks::attach`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Attachment {
    /// The volume's id.
    pub disk: String,
    /// The node's id, from [`crate::Host::node_id`].
    pub node: String,
    /// The volume context. Unknown keys must be ignored.
    pub context: Values,
    /// The VolumeAttachments of every node of the cluster, by node id. `None` without a cluster.
    pub records: Option<BTreeMap<String, Records>>,
    /// The Node object, whose providerID or labels may be needed to find the machine. `None`
    /// without a cluster.
    pub node_object: Option<crate::Node>,
}

impl Attachment {
    /// An attachment without a context or records.
    pub fn new(disk: impl Into<String>, node: impl Into<String>) -> Self {
        Self { disk: disk.into(), node: node.into(), ..Self::default() }
    }
}

/// The VolumeAttachments of one node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Records {
    /// Whether one is for the volume that is being attached.
    pub holds_this_disk: bool,
    /// What [`Disks::attach`] returned for each of the others.
    pub others: BTreeSet<Values>,
}

/// A snapshot of a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its id.
    pub id: String,
    /// The id of its volume.
    pub source: String,
    /// That volume's size in GiB.
    pub gib: u64,
    /// When it was taken.
    pub taken: SystemTime,
    /// Whether a volume can be restored from it yet.
    pub ready: bool,
}

impl Snapshot {
    /// A snapshot that is ready.
    pub fn new(
        id: impl Into<String>,
        source: impl Into<String>,
        gib: u64,
        taken: SystemTime,
    ) -> Self {
        Self { id: id.into(), source: source.into(), gib, taken, ready: true }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_the_smallest_that_suits_both_sides() {
        let size = |least, most| Size { least, most }.choose(100, 4..=1000).map_err(|e| e.kind());
        assert_eq!(size(None, None), Ok(100));
        assert_eq!(size(None, Some(10)), Ok(10));
        assert_eq!(size(Some(1), None), Ok(4));
        assert_eq!(size(Some(1), Some(2)), Err(ErrorKind::OutOfRange));
        assert_eq!(size(Some(2000), None), Err(ErrorKind::OutOfRange));
    }
}
