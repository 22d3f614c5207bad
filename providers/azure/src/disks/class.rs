//! Converts StorageClass parameters to the properties of a managed disk.

use cloud_api::{Error, Parameters, Result};

use super::parameters::*;
use crate::resource::disk::{CreationData, DiskProperties, Encryption};

pub(super) const DEFAULT_SKU: &str = "StandardSSD_LRS";
const ULTRA: &str = "UltraSSD_LRS";
const CACHING_MODES: [&str; 3] = ["None", "ReadOnly", "ReadWrite"];

/// Whether a disk of this SKU has configurable IOPS and throughput, and no host cache.
pub(super) fn is_tunable(sku: &str) -> bool {
    [ULTRA, "PremiumV2_LRS"].contains(&sku)
}

/// The largest size in GiB.
pub(super) fn largest(sku: &str) -> u64 {
    if is_tunable(sku) { 65_536 } else { 32_767 }
}

/// The settings that a VolumeAttributesClass can change.
pub(super) struct Performance {
    pub sku: Option<&'static str>,
    pub iops: Option<u32>,
    pub throughput: Option<u32>,
}

impl Performance {
    pub fn read(parameters: &Parameters) -> Result<Self> {
        let sku = parameters.choice(&SKU, &SKUS)?.or(parameters.choice(&ACCOUNT_TYPE, &SKUS)?);
        Ok(Self {
            sku,
            iops: parameters.number(&IOPS)?,
            throughput: parameters.number(&THROUGHPUT)?,
        })
    }

    /// `otherwise` is the SKU to assume if none is set.
    pub fn check(&self, otherwise: &str) -> Result<()> {
        let sku = self.sku.unwrap_or(otherwise);
        if self.iops.or(self.throughput).is_some() && !is_tunable(sku) {
            return Err(Error::invalid(format!(
                "{} and {} cannot be set for {sku}",
                IOPS.name, THROUGHPUT.name
            )));
        }
        Ok(())
    }
}

pub(super) fn caching(parameters: &Parameters) -> Result<Option<&'static str>> {
    parameters.choice(&CACHING, &CACHING_MODES)
}

/// Validates the keys that are used only at attach or mount time, so that a mistake shows at once.
pub(super) fn check_attach_parameters(parameters: &Parameters, sku: &str) -> Result<()> {
    if parameters.text(&KIND).is_some_and(|kind| !kind.eq_ignore_ascii_case("managed")) {
        let kind = parameters.text(&KIND).unwrap_or_default();
        return Err(Error::invalid(format!(
            "kind: {kind:?} is not supported: Azure has retired unmanaged VHD disks"
        )));
    }
    if is_tunable(sku) && caching(parameters)?.is_some_and(|mode| mode != "None") {
        return Err(Error::invalid(format!(
            "{}: a disk of {sku} can only have None",
            CACHING.name
        )));
    }
    parameters.choice(&FS_TYPE, &["ext2", "ext3", "ext4", "xfs", "btrfs"])?;
    parameters.flag(&WRITE_ACCELERATOR)?;
    parameters.number(&ATTACH_DELAY).and(caching(parameters)).map(drop)
}

/// Who may export a disk or a snapshot.
pub(super) struct Export {
    pub policy: &'static str,
    pub access_id: Option<String>,
    pub public: &'static str,
}

impl Export {
    pub fn read(parameters: &Parameters) -> Result<Self> {
        let policy = parameters.choice(&ACCESS_POLICY, &["DenyAll", "AllowAll", "AllowPrivate"])?;
        let access_id = parameters.text(&ACCESS_ID).map(str::to_owned);
        if (policy == Some("AllowPrivate")) != access_id.is_some() {
            return Err(Error::invalid(format!(
                "set both {} and {}: AllowPrivate, or neither",
                ACCESS_ID.name, ACCESS_POLICY.name
            )));
        }
        let public = parameters.choice(&PUBLIC_ACCESS, &["Enabled", "Disabled"])?;
        Ok(Self {
            policy: policy.unwrap_or("DenyAll"),
            public: public.unwrap_or("Disabled"),
            access_id,
        })
    }
}

/// The properties of a new disk.
pub(super) fn properties(
    parameters: &Parameters,
    performance: &Performance,
    mut creation: CreationData,
    gib: u64,
) -> Result<DiskProperties> {
    let sku = performance.sku.unwrap_or(DEFAULT_SKU);
    creation.performance_plus = parameters.flag(&PERFORMANCE_PLUS)? == Some(true);
    creation.logical_sector_size = parameters
        .parse(&SECTOR_SIZE, |text| text.parse().ok().filter(|size| [512, 4096].contains(size)))?;
    if creation.logical_sector_size.is_some() && !is_tunable(sku) {
        return Err(Error::invalid(format!("{} cannot be set for {sku}", SECTOR_SIZE.name)));
    }
    // An Ultra disk has no default IOPS or throughput, so it gets at least the minimum for its
    // size.
    let least_iops = (sku == ULTRA).then(|| gib.clamp(500, 160_000) as u32);
    let iops = performance.iops.or(least_iops);
    let least_throughput = iops.filter(|_| sku == ULTRA).map(|iops| (iops / 256 + 1).max(100));
    let export = Export::read(parameters)?;
    Ok(DiskProperties {
        creation_data: creation,
        size_gib: gib,
        iops,
        throughput: performance.throughput.or(least_throughput),
        max_shares: parameters
            .parse(&SHARES, |text| text.parse().ok().filter(|&shares| shares >= 1))?,
        bursting_enabled: parameters.flag(&BURSTING)? == Some(true),
        encryption: encryption(parameters)?,
        network_access_policy: export.policy.into(),
        public_network_access: export.public.into(),
        disk_access_id: export.access_id,
        ..DiskProperties::default()
    })
}

fn encryption(parameters: &Parameters) -> Result<Option<Encryption>> {
    let kinds = ["EncryptionAtRestWithCustomerKey", "EncryptionAtRestWithPlatformAndCustomerKeys"];
    match (parameters.text(&ENCRYPTION_SET), parameters.choice(&ENCRYPTION_TYPE, &kinds)?) {
        (Some(set), kind) => Ok(Some(Encryption {
            disk_encryption_set_id: set.into(),
            kind: kind.unwrap_or(kinds[0]).into(),
            ..Encryption::default()
        })),
        (None, Some(_)) => {
            Err(Error::invalid(format!("{} needs {}", ENCRYPTION_TYPE.name, ENCRYPTION_SET.name)))
        }
        (None, None) => Ok(None),
    }
}
