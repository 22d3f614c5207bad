//! The tags of volumes and snapshots.

use cloud_api::{Error, Parameters, Result, Tags};

use super::class::Performance;
use super::parameters::TAGS;
use super::template::{Problem, fill};
use crate::cluster_tag::ClusterTag;

pub(super) const VOLUME_NAME: &str = "CSIVolumeName";
pub(super) const SNAPSHOT_NAME: &str = "CSIVolumeSnapshotName";
const RATIO: &str = "ebs.csi.aws.com/IOPSPerGb";
const KEEP_RATIO: &str = "ebs.csi.aws.com/AllowAutoIOPSIncreaseOnModify";

pub(super) struct TagPolicy {
    cluster_id: Option<String>,
    extra: Tags,
    /// Whether a bad tag is left out rather than refused.
    only_warns: bool,
}

impl TagPolicy {
    pub fn new(cluster_id: Option<String>, extra: Tags, only_warns: bool) -> Result<Self> {
        let mut policy = Self { cluster_id, extra: Tags::new(), only_warns };
        let checked = extra.into_iter().map(|(key, value)| check(&key).map(|()| (key, value)));
        policy.extra = policy.valid(checked).map_err(|error| error.context("--extra-tags"))?;
        Ok(policy)
    }

    fn valid(&self, tags: impl Iterator<Item = Result<(String, String)>>) -> Result<Tags> {
        let counts = |tag: &Result<(String, String)>| match tag {
            Err(error) if self.only_warns => {
                tracing::warn!("{error}; the tag is left out");
                false
            }
            _ => true,
        };
        tags.filter(counts).collect()
    }

    /// The tags that `tagSpecification*` asks for.
    pub fn of_user(&self, parameters: &Parameters) -> Result<Tags> {
        self.valid(parameters.all(&TAGS).map(|text| filled(text, parameters)))
    }

    /// The tags of a new volume or snapshot, which is found again by the tag `name_key`.
    pub fn of_new(&self, name_key: &str, name: &str, parameters: &Parameters) -> Result<Tags> {
        let mut tags = Tags::new();
        if let Some(id) = &self.cluster_id {
            tags.insert("Name".into(), format!("{id}-dynamic-{name}"));
            tags.insert("ebs.csi.aws.com/cluster-name".into(), id.clone());
        }
        let extra = self.extra.iter().map(|(key, value)| format!("{key}={value}"));
        tags.extend(self.valid(extra.map(|text| filled(&text, parameters)))?);
        tags.extend(self.of_user(parameters)?);
        for field in ["pvc/name", "pvc/namespace", "pv/name"] {
            let tag = |value: &str| (format!("kubernetes.io/created-for/{field}"), value.into());
            tags.extend(parameters.metadata(field).map(tag));
        }
        // IAM policies match on the second.
        tags.extend([
            (name_key.into(), name.into()),
            ("ebs.csi.aws.com/cluster".into(), "true".into()),
        ]);
        let cluster =
            self.cluster_id.clone().map(|id| ClusterTag { id, legacy: name_key == VOLUME_NAME });
        Ok(match cluster {
            Some(cluster) => cluster.stamp(tags),
            None => tags,
        })
    }
}

/// Refuses the keys that the driver and Kubernetes rely on.
pub(super) fn check(key: &str) -> Result<()> {
    let reserved = ["CSIVolume", "kubernetes.io", "ebs.csi.aws.com/"]
        .iter()
        .any(|start| key.starts_with(start));
    if reserved { Err(Error::invalid(format!("the tag key {key:?} is reserved"))) } else { Ok(()) }
}

/// Validates the tags of a class, as far as that can be done without a PVC.
pub(super) fn check_class(parameters: &Parameters) -> Result<()> {
    parameters.all(&TAGS).try_for_each(|text| specified(text, parameters).map(drop))
}

fn filled(text: &str, parameters: &Parameters) -> Result<(String, String)> {
    let lacking =
        || Error::invalid(format!("the tag {text:?} asks for a part that the name lacks"));
    specified(text, parameters)?.ok_or_else(lacking)
}

/// `None` if the template does not apply to this PVC's names.
fn specified(text: &str, parameters: &Parameters) -> Result<Option<(String, String)>> {
    let (key, value) = text.split_once('=').ok_or_else(|| TAGS.refuse(text))?;
    match (fill(key.trim(), parameters), fill(value.trim(), parameters)) {
        (Ok(key), Ok(value)) => check(&key).map(|()| Some((key, value))),
        (Err(Problem::Unsupported(what)), _) | (_, Err(Problem::Unsupported(what))) => {
            Err(Error::invalid(format!("{}: in {text:?}, {what} is not supported", TAGS.name)))
        }
        _ => Ok(None),
    }
}

/// The tags that record a volume's ratio of IOPS to size.
pub(super) fn of_ratio(performance: &Performance) -> Tags {
    let ratio = performance.iops_per_gib.map(|ratio| (RATIO.into(), ratio.to_string()));
    ratio
        .into_iter()
        .chain(performance.keep_ratio.map(|keep| (KEEP_RATIO.into(), keep.to_string())))
        .collect()
}

/// The ratio that a volume with these tags keeps as it grows.
pub(super) fn kept_ratio(tags: &Tags) -> Option<u32> {
    tags.get(RATIO)
        .filter(|_| tags.get(KEEP_RATIO).is_some_and(|keep| keep == "true"))?
        .parse()
        .ok()
}
