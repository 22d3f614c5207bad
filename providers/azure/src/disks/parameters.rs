//! The StorageClass parameters for managed disks.

use cloud_api::Setting;

use crate::placement::{DELIMITER, GROUP, LOCATION, SUBSCRIPTION, TAGS};

const NUMBER: &str = "a whole number";
const SWITCH: &str = "`true` or `false`";
const SKU_VALUES: &str = "one of Standard_LRS, StandardSSD_LRS, StandardSSD_ZRS, Premium_LRS, Premium_ZRS, PremiumV2_LRS, UltraSSD_LRS";

pub(super) const SKUS: [&str; 7] = [
    "Standard_LRS",
    "StandardSSD_LRS",
    "StandardSSD_ZRS",
    "Premium_LRS",
    "Premium_ZRS",
    "PremiumV2_LRS",
    "UltraSSD_LRS",
];

pub(super) const SKU: Setting =
    Setting::new("skuName", SKU_VALUES, "StandardSSD_LRS", "The kind of disk");
pub(super) const ACCOUNT_TYPE: Setting =
    Setting::new("storageAccountType", SKU_VALUES, "", "The same as `skuName`");
pub(super) const IOPS: Setting =
    Setting::new("DiskIOPSReadWrite", NUMBER, "", "IOPS of a PremiumV2 or Ultra disk");
pub(super) const THROUGHPUT: Setting =
    Setting::new("DiskMBpsReadWrite", NUMBER, "", "MB/s of a PremiumV2 or Ultra disk");
pub(super) const CACHING: Setting = Setting::new(
    "cachingMode",
    "None, ReadOnly or ReadWrite",
    "ReadOnly",
    "The host caching mode. Disks that cannot have a host cache get None: PremiumV2, Ultra, shared, and those of 4 TiB or more",
);
pub(super) const FS_TYPE: Setting = Setting::new(
    "fsType",
    "ext2, ext3, ext4, xfs or btrfs",
    "ext4",
    "Beats `csi.storage.k8s.io/fstype`",
);
pub(super) const SECTOR_SIZE: Setting = Setting::new(
    "LogicalSectorSize",
    "512 or 4096",
    "4096",
    "The sector size of a PremiumV2 or Ultra disk",
);
pub(super) const ENCRYPTION_SET: Setting =
    Setting::new("diskEncryptionSetID", "a resource ID", "", "The disk encryption set");
pub(super) const ENCRYPTION_TYPE: Setting = Setting::new(
    "diskEncryptionType",
    "EncryptionAtRestWithCustomerKey or EncryptionAtRestWithPlatformAndCustomerKeys",
    "EncryptionAtRestWithCustomerKey",
    "How `diskEncryptionSetID` is used",
);
pub(super) const ACCESS_POLICY: Setting = Setting::new(
    "networkAccessPolicy",
    "DenyAll, AllowAll or AllowPrivate",
    "DenyAll",
    "Who may export it",
);
pub(super) const ACCESS_ID: Setting =
    Setting::new("diskAccessID", "a resource ID", "", "Needed with AllowPrivate");
pub(super) const PUBLIC_ACCESS: Setting = Setting::new(
    "publicNetworkAccess",
    "Enabled or Disabled",
    "Disabled",
    "Whether it may be exported over the internet",
);
pub(super) const SHARES: Setting =
    Setting::new("maxShares", "a whole number from 1", "1", "How many machines may attach it");
pub(super) const BURSTING: Setting =
    Setting::new("enableBursting", SWITCH, "false", "On-demand bursting");
pub(super) const PERFORMANCE_PLUS: Setting = Setting::new(
    "enablePerformancePlus",
    SWITCH,
    "false",
    "Higher limits; raises the size to 513 GiB",
);
pub(super) const WRITE_ACCELERATOR: Setting =
    Setting::new("writeAcceleratorEnabled", SWITCH, "false", "Write Accelerator");
pub(super) const ATTACH_DELAY: Setting = Setting::new(
    "attachDiskInitialDelay",
    "a number of milliseconds",
    "1000",
    "How long an attach waits, so that attaches to one VM are batched",
);
pub(super) const NAME: Setting = Setting::new(
    "diskName",
    "the name of a disk",
    "the volume's name",
    "`${pvc.metadata.name}`, `${pvc.metadata.namespace}` and `${pv.metadata.name}` are filled in",
);
pub(super) const KIND: Setting = Setting::new(
    "kind",
    "managed",
    "managed",
    "`shared` and `dedicated` are refused: Azure has retired unmanaged disks",
);
pub(super) const PROFILE: Setting = Setting::new(
    "perfProfile",
    "none, basic or advanced",
    "none",
    "With `--enable-perf-optimization`, `basic` sets the scheduler mq-deadline and a read-ahead of 8 KiB, and `advanced` applies `device-setting/*`",
);
const USER_AGENT: Setting =
    Setting::new("userAgent", "any", "", "No effect: set `userAgent` in the cloud config");
pub(super) const INCREMENTAL: Setting =
    Setting::new("incremental", SWITCH, "true", "Store only what has changed");
pub(super) const INSTANT_ACCESS: Setting = Setting::new(
    "instantAccessDurationMinutes",
    "a number from 60 to 300",
    "",
    "For how long a snapshot of a PremiumV2 or Ultra disk can be restored while it is being filled",
);
pub(super) const AUTH_MODE: Setting = Setting::new(
    "dataAccessAuthMode",
    "None or AzureActiveDirectory",
    "",
    "What an export must authenticate with",
);

pub(super) const CLASS: &[Setting] = &[
    SKU,
    ACCOUNT_TYPE,
    CACHING,
    FS_TYPE,
    LOCATION,
    GROUP,
    SUBSCRIPTION,
    IOPS,
    THROUGHPUT,
    SECTOR_SIZE,
    ENCRYPTION_SET,
    ENCRYPTION_TYPE,
    ACCESS_POLICY,
    ACCESS_ID,
    PUBLIC_ACCESS,
    TAGS,
    DELIMITER,
    SHARES,
    BURSTING,
    PERFORMANCE_PLUS,
    WRITE_ACCELERATOR,
    ATTACH_DELAY,
    NAME,
    KIND,
    PROFILE,
    USER_AGENT,
    Setting::new("zoned", "any", "", "No effect"),
    Setting::new("enableAsyncAttach", "any", "", "No effect"),
    Setting::new(
        "device-setting/*",
        "any",
        "",
        "A setting of the block device in sysfs, such as `queue/nr_requests`",
    ),
];

pub(super) const ATTRIBUTES: &[Setting] = &[SKU, ACCOUNT_TYPE, IOPS, THROUGHPUT];

pub(super) const SNAPSHOT: &[Setting] = &[
    INCREMENTAL,
    GROUP,
    SUBSCRIPTION,
    LOCATION,
    TAGS,
    DELIMITER,
    AUTH_MODE,
    ACCESS_POLICY,
    ACCESS_ID,
    PUBLIC_ACCESS,
    USER_AGENT,
    INSTANT_ACCESS,
];
