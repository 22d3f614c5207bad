//! The volume type, performance and format options of a StorageClass.

use std::ops::RangeInclusive;

use cloud_api::{Device, Error, Parameters, Result, Values};

use super::parameters::*;

/// The IOPS that a volume type can have.
pub(super) struct IopsLimits {
    pub least: u32,
    /// What every zone allows.
    pub everywhere: u32,
    /// What the best zones allow.
    pub most: u32,
    per_gib: u32,
}

pub(super) fn iops_limits(kind: &str) -> Option<IopsLimits> {
    let (least, everywhere, most, per_gib) = match kind {
        "gp3" => (3000, 16_000, 80_000, 500),
        "io1" => (100, 64_000, 64_000, 50),
        "io2" => (100, 256_000, 256_000, 1000),
        _ => return None,
    };
    Some(IopsLimits { least, everywhere, most, per_gib })
}

/// Whether the type's IOPS follow from its size alone.
pub(super) fn has_fixed_iops(kind: &str) -> bool {
    ["gp2", "st1", "sc1", "standard"].contains(&kind)
}

/// The sizes that a volume type can have, in GiB.
pub(super) fn sizes(kind: &str) -> RangeInclusive<u64> {
    match kind {
        "gp3" | "gp3a" => 1..=65_536,
        "io2" | "io2a" => 4..=65_536,
        "io1" => 4..=16_384,
        "st1" | "sc1" => 125..=16_384,
        "standard" => 1..=1024,
        _ => 1..=16_384,
    }
}

/// The settings that a VolumeAttributesClass can change. `None` leaves a setting as it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Performance {
    pub kind: Option<&'static str>,
    pub iops: Option<u32>,
    pub iops_per_gib: Option<u32>,
    pub throughput: Option<u32>,
    pub keep_ratio: Option<bool>,
    pub raise_iops: bool,
}

impl Performance {
    pub fn read(parameters: &Parameters) -> Result<Self> {
        let this = Self {
            kind: parameters.choice(&TYPE, &TYPES)?.or(parameters.choice(&VOLUME_TYPE, &TYPES)?),
            iops: parameters.number(&IOPS)?,
            iops_per_gib: parameters.number(&IOPS_PER_GIB)?,
            throughput: parameters.number(&THROUGHPUT)?,
            keep_ratio: parameters.flag(&KEEP_RATIO)?,
            raise_iops: parameters.flag(&RAISE_IOPS)?.unwrap_or(false),
        };
        match (this.iops, this.iops_per_gib) {
            (Some(_), Some(_)) => Err(Error::invalid("iops and iopsPerGB cannot both be given")),
            _ => Ok(this),
        }
    }

    /// These settings, overridden by those of `stronger`.
    pub fn overlaid(self, stronger: Self) -> Self {
        let sets_iops = stronger.iops.or(stronger.iops_per_gib).is_some();
        let speed = if sets_iops { &stronger } else { &self };
        Self {
            kind: stronger.kind.or(self.kind),
            iops: speed.iops,
            iops_per_gib: speed.iops_per_gib,
            throughput: stronger.throughput.or(self.throughput),
            keep_ratio: stronger.keep_ratio.or(self.keep_ratio),
            raise_iops: self.raise_iops,
        }
    }

    /// The IOPS to request, within all limits except the type's maximum.
    pub fn iops_for(&self, kind: &str, gib: u64) -> Option<u32> {
        let gib = u32::try_from(gib).unwrap_or(u32::MAX);
        let wanted = self.iops.or(self.iops_per_gib.map(|ratio| ratio.saturating_mul(gib)));
        let wanted = wanted.filter(|&iops| iops > 0 && !has_fixed_iops(kind))?;
        // For a type whose limits we do not know, leave validation to EC2.
        let Some(limits) = iops_limits(kind) else { return Some(wanted) };
        let capped = wanted.min(limits.per_gib.saturating_mul(gib));
        // Every gp3 volume has its minimum for free.
        Some(if self.raise_iops || kind == "gp3" { capped.max(limits.least) } else { capped })
    }
}

/// The validated format options of a class, as they go into the volume context.
pub(super) fn format_context(parameters: &Parameters) -> Result<Values> {
    apply_format(parameters, &mut Device::default())?;
    let entry = |key: &cloud_api::Setting| {
        Some((key.name.to_lowercase(), parameters.text(key)?.to_owned()))
    };
    Ok(FORMAT.iter().filter_map(entry).collect())
}

/// Adds the mkfs arguments for the format options.
pub(super) fn apply_format(parameters: &Parameters, device: &mut Device) -> Result<()> {
    let mut features = Vec::new();
    for (key, feature) in [(&BIG_ALLOC, "bigalloc"), (&FS_ENCRYPTION, "encrypt")] {
        features.extend(parameters.flag(key)?.filter(|&on| on).map(|_| feature));
    }
    if parameters.text(&CLUSTER_SIZE).is_some() && !features.contains(&"bigalloc") {
        return Err(Error::invalid("ext4ClusterSize needs ext4BigAlloc"));
    }
    if !features.is_empty() {
        device.ext_arguments.extend(["-O".into(), features.join(",")]);
    }
    let sizes = [(&BLOCK_SIZE, "-b", Some("-b")), (&INODE_SIZE, "-I", Some("-i"))];
    let ext_only =
        [(&BYTES_PER_INODE, "-i", None), (&INODES, "-N", None), (&CLUSTER_SIZE, "-C", None)];
    for (key, ext, xfs) in sizes.into_iter().chain(ext_only) {
        // mkfs also takes a unit, as in `4k`.
        let is_plain = |text: &&str| text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        let Some(value) = parameters.parse(key, |text| Some(text).filter(is_plain))? else {
            continue;
        };
        device.ext_arguments.extend([ext.into(), value.into()]);
        device
            .xfs_arguments
            .extend(xfs.into_iter().flat_map(|flag| [flag.into(), format!("size={value}")]));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn iops_are_capped_by_the_size_and_raised_only_on_request() {
        let ratio = |ratio, raise_iops| Performance {
            iops_per_gib: Some(ratio),
            raise_iops,
            ..Performance::default()
        };
        assert_eq!(ratio(100, false).iops_for("io1", 10), Some(500));
        assert_eq!(ratio(10, false).iops_for("io2", 4), Some(40));
        assert_eq!(ratio(10, true).iops_for("io2", 4), Some(100));
        assert_eq!(ratio(10, false).iops_for("gp3", 4), Some(3000));
        assert_eq!(ratio(10, false).iops_for("gp2", 100), None);
    }
}
