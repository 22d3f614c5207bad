//! The tags of volumes and snapshots.

use cloud_api::{Error, Parameters, Result, Tags};

use super::class::Performance;
use super::parameters::TAGS;
use crate::cluster_tag::ClusterTag;

pub(super) const VOLUME_NAME: &str = "CSIVolumeName";
pub(super) const SNAPSHOT_NAME: &str = "CSIVolumeSnapshotName";
const RATIO: &str = "ebs.csi.aws.com/IOPSPerGb";
const KEEP_RATIO: &str = "ebs.csi.aws.com/AllowAutoIOPSIncreaseOnModify";

/// The fields of a tag's template, and what the sidecars call them.
const FIELDS: [(&str, &str); 6] = [
    (".PVCName", "pvc/name"),
    (".PVCNamespace", "pvc/namespace"),
    (".PVName", "pv/name"),
    (".VolumeSnapshotName", "volumesnapshot/name"),
    (".VolumeSnapshotNamespace", "volumesnapshot/namespace"),
    (".VolumeSnapshotContentName", "volumesnapshotcontent/name"),
];

pub(super) struct TagPolicy {
    cluster_id: Option<String>,
    extra: Tags,
}

impl TagPolicy {
    pub fn new(cluster_id: Option<String>, extra: Tags) -> Result<Self> {
        extra
            .keys()
            .try_for_each(|key| check(key))
            .map_err(|error| error.context("--extra-tags"))?;
        Ok(Self { cluster_id, extra })
    }

    /// The tags of a new volume or snapshot, which is found again by the tag `name_key`.
    pub fn of_new(&self, name_key: &str, name: &str, parameters: &Parameters) -> Result<Tags> {
        let mut tags = Tags::new();
        if let Some(id) = &self.cluster_id {
            tags.insert("Name".into(), format!("{id}-dynamic-{name}"));
            tags.insert("ebs.csi.aws.com/cluster-name".into(), id.clone());
        }
        tags.extend(self.extra.clone().into_iter().chain(of_user(parameters)?));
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

/// The tags that `tagSpecification*` asks for.
pub(super) fn of_user(parameters: &Parameters) -> Result<Tags> {
    let tag = |text: &str| {
        let (key, value) = text.split_once('=').ok_or_else(|| TAGS.refuse(text))?;
        let key = fill(key.trim(), parameters)?;
        check(&key).and(fill(value.trim(), parameters)).map(|value| (key, value))
    };
    parameters.all(&TAGS).map(tag).collect()
}

fn fill(template: &str, parameters: &Parameters) -> Result<String> {
    let mut parts = template.split("{{");
    let mut filled = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let known = part.split_once("}}").and_then(|(action, rest)| {
            Some((FIELDS.iter().find(|(field, _)| *field == action.trim())?.1, rest))
        });
        let unsupported = || {
            format!(
                "{}: in {template:?}, only plain fields such as {{{{ .PVCName }}}} are supported",
                TAGS.name
            )
        };
        let (field, rest) = known.ok_or_else(|| Error::invalid(unsupported()))?;
        filled.extend([parameters.metadata(field).unwrap_or_default(), rest]);
    }
    Ok(filled)
}

/// The tags by which a volume remembers its ratio of IOPS to size.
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
