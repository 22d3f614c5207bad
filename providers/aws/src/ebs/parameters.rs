//! The keys of storage classes for EBS.

use cloud_api::Setting;

const NUMBER: &str = "a whole number";
const SWITCH: &str = "`true` or `false`";

pub(super) const TYPES: [&str; 7] = ["gp3", "gp2", "io1", "io2", "st1", "sc1", "standard"];
const TYPE_VALUES: &str = "one of gp3, gp2, io1, io2, st1, sc1, standard";

pub(super) const TYPE: Setting = Setting::new("type", TYPE_VALUES, "gp3", "The volume type");
pub(super) const VOLUME_TYPE: Setting =
    Setting::new("volumeType", TYPE_VALUES, "", "The same as `type`");
pub(super) const IOPS: Setting =
    Setting::new("iops", NUMBER, "", "Provisioned IOPS, lowered to what the type and size allow");
pub(super) const IOPS_PER_GIB: Setting =
    Setting::new("iopsPerGB", NUMBER, "", "IOPS for each GiB, in place of `iops`");
pub(super) const RAISE_IOPS: Setting =
    Setting::new("allowAutoIOPSPerGBIncrease", SWITCH, "false", "Raise IOPS to the type's minimum");
pub(super) const KEEP_RATIO: Setting = Setting::new(
    "allowAutoIOPSIncreaseOnModify",
    SWITCH,
    "false",
    "Keep `iopsPerGB` when the volume grows",
);
pub(super) const THROUGHPUT: Setting =
    Setting::new("throughput", NUMBER, "125", "MiB/s of a gp3 volume");
pub(super) const ENCRYPTED: Setting =
    Setting::new("encrypted", SWITCH, "false", "Encrypt the volume");
pub(super) const KEY: Setting =
    Setting::new("kmsKeyId", "a KMS key", "", "The key to encrypt with");
pub(super) const INITIALIZATION_RATE: Setting = Setting::new(
    "volumeInitializationRate",
    NUMBER,
    "",
    "MiB/s at which a restored volume is filled",
);
pub(super) const TAGS: Setting = Setting::new(
    "tagSpecification*",
    "`key=value`",
    "",
    "A tag. `{{ .PVCName }}`, `{{ .PVCNamespace }}` and `{{ .PVName }}` are filled in, or for a snapshot \
     `{{ .VolumeSnapshotName }}`, `{{ .VolumeSnapshotNamespace }}` and `{{ .VolumeSnapshotContentName }}`. \
     Template functions are not supported",
);
pub(super) const UNTAG: Setting =
    Setting::new("tagDeletion*", "a tag's key", "", "A tag to remove");

pub(super) const BLOCK_SIZE: Setting =
    Setting::new("blockSize", NUMBER, "", "The filesystem's block size");
pub(super) const INODE_SIZE: Setting =
    Setting::new("inodeSize", NUMBER, "", "The filesystem's inode size");
pub(super) const BYTES_PER_INODE: Setting =
    Setting::new("bytesPerInode", NUMBER, "", "`-i` of mkfs, for ext3 and ext4");
pub(super) const INODES: Setting =
    Setting::new("numberOfInodes", NUMBER, "", "`-N` of mkfs, for ext3 and ext4");
pub(super) const BIG_ALLOC: Setting =
    Setting::new("ext4BigAlloc", SWITCH, "false", "ext4's `bigalloc` feature");
pub(super) const CLUSTER_SIZE: Setting =
    Setting::new("ext4ClusterSize", NUMBER, "", "The cluster size under `bigalloc`");
pub(super) const FS_ENCRYPTION: Setting =
    Setting::new("ext4EncryptionSupport", SWITCH, "false", "ext4's `encrypt` feature");

/// These reach the node in the volume's context, in lower case.
pub(super) const FORMAT: [Setting; 7] =
    [BLOCK_SIZE, INODE_SIZE, BYTES_PER_INODE, INODES, BIG_ALLOC, CLUSTER_SIZE, FS_ENCRYPTION];

pub(super) const CLASS: &[Setting] = &[
    TYPE,
    IOPS,
    IOPS_PER_GIB,
    RAISE_IOPS,
    KEEP_RATIO,
    THROUGHPUT,
    ENCRYPTED,
    KEY,
    INITIALIZATION_RATE,
    TAGS,
    BLOCK_SIZE,
    INODE_SIZE,
    BYTES_PER_INODE,
    INODES,
    BIG_ALLOC,
    CLUSTER_SIZE,
    FS_ENCRYPTION,
    Setting::new("fstype", "any", "", "No effect: use `csi.storage.k8s.io/fstype`"),
    Setting::new("blockExpress", "any", "", "No effect: every io2 volume is Block Express"),
    Setting::unsupported(
        "blockAttachUntilInitialized",
        "a restored volume is attached as soon as it is available",
    ),
];

pub(super) const ATTRIBUTES: &[Setting] =
    &[TYPE, VOLUME_TYPE, IOPS, IOPS_PER_GIB, KEEP_RATIO, THROUGHPUT, TAGS, UNTAG];

pub(super) const SNAPSHOT: &[Setting] = &[
    TAGS,
    Setting::unsupported("fastSnapshotRestoreAvailabilityZones", "turn fast restore on in EC2"),
    Setting::unsupported("outpostArn", "snapshots are stored in the region"),
    Setting::unsupported("lock*", "lock snapshots in EC2"),
];
