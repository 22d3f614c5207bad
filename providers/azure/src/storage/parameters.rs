//! The parameters of classes and volume contexts, and parsers for the values that they share.

use cloud_api::{Error, Parameters, Result, Setting};

use crate::placement::{self, DELIMITER, GROUP, LOCATION, SUBSCRIPTION, TAGS};
use crate::resource::id::is_name;

pub(super) const SWITCH: &str = "`true` or `false`";
pub(super) const POLICIES: &str = "OnRootMismatch, Always or None";
pub(super) const GROUP_POLICIES: &[&str] = &["OnRootMismatch", "Always", "None"];
const SKUS: &str = "a sku such as Standard_LRS, Standard_ZRS, Premium_LRS or PremiumV2_LRS";
const TIERS: &str = "TransactionOptimized, Hot, Cool or Premium";
const GROUP_NAME: &str = "the name of a resource group";
const NUMBER: &str = "a whole number";
const NO_KERBEROS: &str = "`false` (Kerberos mounts are not supported)";
const KERBEROS: &str = "Refused if true: it asks for a Kerberos mount";
const KATA: &str = "No effect: it is for Go's `--enable-kata-cc-mount`";

/// Declares a constant for each row, and `$table`, which lists `$first` and then the rows.
macro_rules! table {
    ($table:ident = [$($first:expr),*]; $($constant:ident = $name:literal, $values:expr, $default:literal, $meaning:expr;)+) => {
        $(pub(super) const $constant: Setting = Setting::new($name, $values, $default, $meaning);)+
        pub(super) const $table: &[Setting] = &[$($first,)* $($constant),+];
    };
}

table! { ATTRIBUTES = [];
    IOPS = "provisionedIOPS", NUMBER, "by size", "The IOPS of a share of a V2 sku";
    BANDWIDTH = "provisionedBandwidth", NUMBER, "by size", "The MiB/s of a share of a V2 sku";
}

table! { SNAPSHOT_CLASS = [DATA_PLANE];
    METADATA = "metadata", "a list of `key=value`, whose keys are identifiers other than `initiator`", "",
        "The snapshot's metadata";
}

table! { CLASS = [LOCATION, GROUP, SUBSCRIPTION, TAGS, DELIMITER, IOPS, BANDWIDTH, DISK];
    SKU = "skuName", SKUS, "Standard_LRS; Premium_LRS for NFS",
        "The account's sku. Its kind is `FileStorage` for a Premium or V2 sku, and else `StorageV2`";
    ACCOUNT_TYPE = "storageAccountType", SKUS, "", "The same as `skuName`";
    ACCOUNT = "storageAccount", "the name of a storage account", "found or made", "An existing account to use";
    CREATE_ACCOUNT = "createAccount", SWITCH, "false",
        "Make an account for each volume; with `storageAccount`, make that one if it is missing";
    MATCH_TAGS = "matchTags", SWITCH, "false", "Reuse only an account that has `tags`";
    SPREAD = "selectRandomMatchingAccount", SWITCH, "false", "Spread the volumes over all accounts that match";
    ACCOUNT_QUOTA = "accountQuota", "a number of GiB from 100 up", "",
        "Put no more shares into an account whose shares have more than this";
    ACCOUNT_TIER = "accountAccessTier", "Hot, Cool, Cold or Premium", "", "The account's access tier";
    LARGE_SHARES = "enableLargeFileShares", SWITCH, "Azure's", "Whether a standard account allows shares above 5 TiB";
    BLOB_ACCESS = "allowBlobPublicAccess", SWITCH, "false", "Whether the account's blobs may be made public";
    SHARED_KEYS = "allowSharedKeyAccess", SWITCH, "true", "Whether the account's keys work";
    CROSS_TENANT = "allowCrossTenantReplication", SWITCH, "Azure's", "Whether the account may replicate to another tenant";
    INFRA_ENCRYPTION = "requireInfraEncryption", SWITCH, "false", "Whether the account has infrastructure (double) encryption";
    NO_RETENTION = "disableDeleteRetentionPolicy", SWITCH, "false", "Turn off the account's soft delete of shares";
    MULTICHANNEL = "enableMultichannel", SWITCH, "Azure's", "SMB Multichannel, on a premium account";
    PUBLIC_NETWORK = "publicNetworkAccess", "Enabled, Disabled or SecuredByPerimeter", "Azure's",
        "Whether the account has a public endpoint";
    ENDPOINT_TYPE = "networkEndpointType", "privateEndpoint or serviceEndpoint", "none; serviceEndpoint for NFS",
        "How the nodes reach an account that is closed to other networks";
    VNET_GROUP = "vnetResourceGroup", GROUP_NAME, "the cloud config's", "The resource group of that network";
    VNET = "vnetName", "the name of a virtual network", "the cloud config's", "That network";
    SUBNETS = "subnetName", "a comma-separated list of subnets", "all; for a private endpoint, the cloud config's",
        "The subnets that the account admits, or the one that holds its private endpoint";
    VNET_LINK = "vnetLinkName", "the name of a virtual network link", "<vnetName>-vnetlink",
        "The private DNS zone's link to the network";
    DNS_GROUP = "privateDNSZoneResourceGroup", GROUP_NAME, "the network's", "Where the private DNS zone is";
    DATA_PLANE = "useDataPlaneAPI", "`true`, `false` or `oauth`", "false",
        "With `true`, create it through the Files REST API. With `oauth`, Resource Manager is used";
    PROTOCOL = "protocol", "smb or nfs", "smb", "How the share is mounted";
    FS_TYPE = "fsType", "cifs, smb or nfs (VHDs are not supported)", "", "`nfs` is the same as `protocol: nfs`";
    SHARE = "shareName", "the name of a share", "the volume's name",
        "`${pvc.metadata.name}`, `${pvc.metadata.namespace}` and `${pv.metadata.name}` are filled in";
    PREFIX = "shareNamePrefix", "the start of a share's name", "", "Put before the volume's name";
    SHARE_TIER = "shareAccessTier", TIERS, "Azure's", "The share's access tier";
    TIER = "accessTier", TIERS, "", "The same as `shareAccessTier`";
    ROOT_SQUASH = "rootSquashType", "NoRootSquash, RootSquash or AllSquash", "NoRootSquash",
        "Which users an NFS share maps to nobody";
    FOLDER = "folderName", "a path inside the share, with all its fields filled in", "the root",
        "The folder to mount. The same fields are filled in as in `shareName`";
    CREATE_FOLDER = "createFolderIfNotExist", SWITCH, "false", "Have the node create that folder";
    STORE_KEY = "storeAccountKey", SWITCH, "true", "Keep the account's key in a Secret for the nodes";
    SECRET = "secretName", "the name of a Secret", "azure-storage-account-<account>-secret", "That Secret";
    SECRET_NAMESPACE = "secretNamespace", "a namespace", "the claim's", "That Secret's namespace";
    SECRET_CACHE = "useSecretCache", SWITCH, "false", "No effect: the Secret is always stored";
    LATEST_KEY = "getLatestAccountKey", SWITCH, "false", "Use the newer of the account's two keys";
    CLIENT = "clientID", "a client ID", "", "The workload identity as which a Pod's token fetches the key";
    TENANT = "tenantID", "a tenant ID", "the cloud config's", "That identity's tenant";
    SERVER = "server", "a host name", "<account>.file.<storage suffix>", "Where the share is reached";
    SUFFIX = "storageEndpointSuffix", "a domain such as core.windows.net", "the cloud's", "The storage suffix";
    MOUNT_PERMISSIONS = "mountPermissions", "an octal file mode", "0777",
        "The permissions of an NFS share's root; 0 leaves them alone";
    GROUP_POLICY = "fsGroupChangePolicy", POLICIES, "OnRootMismatch",
        "When the files of an NFS share are changed to a Pod's `fsGroup`";
    ENCRYPT = "encryptInTransit", "`false` (NFS over TLS is not supported)", "false",
        "Refused if true for NFS: it needs the `aznfs` helper on the host";
    WITH_IDENTITY = "mountWithManagedIdentity", NO_KERBEROS, "false", KERBEROS;
    WITH_OAUTH = "mountWithOAuthToken", NO_KERBEROS, "false", KERBEROS;
    WITH_POD_TOKEN = "mountWithWorkloadIdentityToken", NO_KERBEROS, "false", KERBEROS;
    KATA_LABEL = "confidentialContainerLabel", "any", "", KATA;
    KATA_HANDLER = "runtimeClassHandler", "any", "", KATA;
}

table! { CONTEXT_ONLY = [];
    SECRET_ONLY = "getAccountKeyFromSecret", SWITCH, "false", "Never fetch the key as the node";
    MOUNT_OPTIONS = "mountOptions", "an SMB mount option that a Pod may choose", "", "The options of an inline volume";
}

pub(super) const DISK: Setting = Setting::unsupported("diskName", "it names a VHD inside a share");

/// A boolean in any of the forms that Go accepts.
pub(super) fn switch(parameters: &Parameters, key: &Setting) -> Result<Option<bool>> {
    parameters.parse(key, |text| match text.to_lowercase().as_str() {
        "true" | "t" | "1" => Some(true),
        "false" | "f" | "0" => Some(false),
        _ => None,
    })
}

pub(super) fn is_on(parameters: &Parameters, key: &Setting) -> Result<bool> {
    Ok(switch(parameters, key)?.unwrap_or(false))
}

/// A value that is safe as one segment of a path or as a host.
pub(super) fn name(parameters: &Parameters, key: &Setting) -> Result<Option<String>> {
    parameters.parse(key, |text| is_name(text).then(|| text.to_owned()))
}

pub(super) fn uses_data_plane(parameters: &Parameters) -> Result<bool> {
    Ok(parameters.choice(&DATA_PLANE, &["true", "false", "oauth"])? == Some("true"))
}

/// The mount settings that both a class and a volume context can have.
pub(super) struct Mounting {
    pub nfs: bool,
    pub create_folder: bool,
    pub server: Option<String>,
    pub suffix: Option<String>,
    pub permissions: Option<u32>,
    pub group_policy: Option<&'static str>,
    pub client: Option<String>,
    pub tenant: Option<String>,
    pub latest_key: bool,
}

impl Mounting {
    /// Rejects each unsupported kind of mount, naming its parameter.
    pub(super) fn read(parameters: &Parameters) -> Result<Self> {
        let protocol = parameters.choice(&PROTOCOL, &["smb", "nfs"])?;
        let fs_type = parameters.choice(&FS_TYPE, &["cifs", "smb", "nfs"])?;
        if protocol == Some("nfs") && fs_type.is_some_and(|other| other != "nfs") {
            return Err(Error::invalid("fsType must be nfs, or absent, with protocol: nfs"));
        }
        if let Some(disk) = parameters.text(&DISK) {
            return Err(refuse_vhd(disk));
        }
        let nfs = protocol == Some("nfs") || fs_type == Some("nfs");
        let of_nfs = nfs.then_some(&ENCRYPT);
        for key in [&WITH_IDENTITY, &WITH_OAUTH, &WITH_POD_TOKEN].into_iter().chain(of_nfs) {
            if is_on(parameters, key)? {
                return Err(key.refuse("true"));
            }
        }
        let mode = |text| u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
        Ok(Self {
            nfs,
            create_folder: is_on(parameters, &CREATE_FOLDER)?,
            server: name(parameters, &SERVER)?,
            suffix: name(parameters, &SUFFIX)?,
            permissions: parameters.parse(&MOUNT_PERMISSIONS, mode)?,
            group_policy: parameters.choice(&GROUP_POLICY, GROUP_POLICIES)?,
            client: name(parameters, &CLIENT)?,
            tenant: name(parameters, &TENANT)?,
            latest_key: is_on(parameters, &LATEST_KEY)?,
        })
    }
}

pub(super) fn refuse_vhd(disk: &str) -> Error {
    Error::invalid(format!("{}: {disk:?} is a VHD, and those are not supported", DISK.name))
}

/// Whether the path is a valid folder that cannot escape the share.
pub(super) fn is_folder(path: &str) -> bool {
    path.split('/').all(|part| {
        !part.is_empty()
            && !part.ends_with(['.', ' '])
            && !part.contains(|c: char| c.is_control() || "\\:*?\"<>|".contains(c))
    })
}

/// The folder to mount, if not the root. A variable that cannot be expanded is an error, since all
/// PVCs would otherwise share one folder.
pub(super) fn folder(parameters: &Parameters) -> Result<Option<String>> {
    let filled = placement::fill(parameters.text(&FOLDER).unwrap_or_default(), parameters);
    match filled.trim_matches('/') {
        "" => Ok(None),
        path if is_folder(path) && !path.contains("${") => Ok(Some(path.into())),
        _ => Err(FOLDER.refuse(&filled)),
    }
}
