//! The StorageClass parameters for EBS.

use cloud_api::Setting;

const NUMBER: &str = "a whole number";
const SWITCH: &str = "`true` or `false`";

pub(super) const TYPES: [&str; 9] =
    ["gp3", "gp3a", "gp2", "io1", "io2", "io2a", "st1", "sc1", "standard"];
const TYPE_VALUES: &str = "one of gp3, gp3a, gp2, io1, io2, io2a, st1, sc1, standard";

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
    "MiB/s at which a restored volume is initialized",
);
pub(super) const AWAIT_INITIALIZATION: Setting = Setting::new(
    "blockAttachUntilInitialized",
    SWITCH,
    "false",
    "Delay the attach until a restored volume is fully initialized",
);
pub(super) const TAGS: Setting = Setting::new(
    "tagSpecification*",
    "`key=value`",
    "",
    "A tag. `{{ .PVCName }}`, `{{ .PVCNamespace }}` and `{{ .PVName }}` are filled in, or for a snapshot \
     `{{ .VolumeSnapshotName }}`, `{{ .VolumeSnapshotNamespace }}` and `{{ .VolumeSnapshotContentName }}`. \
     The functions are `contains`, `field`, `index`, `lastIndex`, `substring`, `toLower` and `toUpper`",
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
    AWAIT_INITIALIZATION,
];

pub(super) const ATTRIBUTES: &[Setting] =
    &[TYPE, VOLUME_TYPE, IOPS, IOPS_PER_GIB, KEEP_RATIO, THROUGHPUT, TAGS, UNTAG];

pub(super) const FAST_RESTORE: Setting = Setting::new(
    "fastSnapshotRestoreAvailabilityZones",
    "a list of zones",
    "",
    "Where fast snapshot restore is turned on",
);
pub(super) const OUTPOST_ARN: Setting =
    Setting::new("outpostArn", "an ARN", "", "The Outpost that stores the snapshot");
pub(super) const LOCK_MODE: Setting =
    Setting::new("lockMode", "governance or compliance", "", "Lock the snapshot against deletion");
pub(super) const LOCK_DAYS: Setting =
    Setting::new("lockDuration", NUMBER, "", "The days that the lock lasts");
pub(super) const LOCK_END: Setting = Setting::new(
    "lockExpirationDate",
    "a time such as 2030-12-31T23:59:59Z",
    "",
    "When the lock ends, in place of `lockDuration`",
);
pub(super) const LOCK_COOL_OFF: Setting = Setting::new(
    "lockCoolOffPeriod",
    NUMBER,
    "",
    "The hours in which a compliance lock can be undone",
);

pub(super) const SNAPSHOT: &[Setting] =
    &[TAGS, FAST_RESTORE, OUTPOST_ARN, LOCK_MODE, LOCK_DAYS, LOCK_END, LOCK_COOL_OFF];
