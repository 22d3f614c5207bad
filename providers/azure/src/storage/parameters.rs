//! The keys of storage classes for file shares.

use cloud_api::Setting;

use crate::placement::{DELIMITER, GROUP, LOCATION, SUBSCRIPTION, TAGS};

const SWITCH: &str = "`true` or `false`";
const SKUS: &str = "a sku such as Standard_LRS, Standard_ZRS, Premium_LRS or PremiumV2_LRS";

pub(super) const SKU: Setting = Setting::new(
    "skuName",
    SKUS,
    "Standard_LRS",
    "The account's sku. Its kind is `FileStorage` for a Premium or V2 sku, and else `StorageV2`",
);
pub(super) const ACCOUNT_TYPE: Setting =
    Setting::new("storageAccountType", SKUS, "", "The same as `skuName`");
pub(super) const ACCOUNT: Setting = Setting::new(
    "storageAccount",
    "the name of a storage account",
    "found or made",
    "An existing account to use",
);
pub(super) const PROTOCOL: Setting =
    Setting::new("protocol", "smb (nfs is not supported yet)", "smb", "How the share is mounted");
pub(super) const SHARE: Setting = Setting::new(
    "shareName",
    "the name of a share",
    "the volume's name",
    "`${pvc.metadata.name}`, `${pvc.metadata.namespace}` and `${pv.metadata.name}` are filled in",
);
pub(super) const PREFIX: Setting = Setting::new(
    "shareNamePrefix",
    "the start of a share's name",
    "",
    "Put before the volume's name",
);
pub(super) const MATCH_TAGS: Setting =
    Setting::new("matchTags", SWITCH, "false", "Reuse only an account that has `tags`");
pub(super) const STORE_KEY: Setting = Setting::new(
    "storeAccountKey",
    SWITCH,
    "true",
    "Keep the account's key in a Secret for the nodes",
);
pub(super) const SECRET: Setting = Setting::new(
    "secretName",
    "the name of a Secret",
    "azure-storage-account-<account>-secret",
    "That Secret",
);
pub(super) const SECRET_NAMESPACE: Setting =
    Setting::new("secretNamespace", "a namespace", "the claim's", "That Secret's namespace");
pub(super) const SERVER: Setting = Setting::new(
    "server",
    "a host name",
    "<account>.file.<storage suffix>",
    "Where the share is reached",
);

pub(super) const CLASS: &[Setting] = &[
    SKU,
    ACCOUNT_TYPE,
    ACCOUNT,
    LOCATION,
    GROUP,
    SUBSCRIPTION,
    PROTOCOL,
    SHARE,
    PREFIX,
    TAGS,
    DELIMITER,
    MATCH_TAGS,
    STORE_KEY,
    SECRET,
    SECRET_NAMESPACE,
    SERVER,
];
