//! The flags that the driver shares with the Go driver.

use cloud_api::{Parameters, Result, Setting};

const SWITCH: &str = "`true` or `false`";

pub(super) const LEGACY_XFS: Setting =
    Setting::new("legacy-xfs", SWITCH, "false", "Format XFS so that Linux 5.4 can mount it");
const METADATA_SOURCES: Setting = Setting::new(
    "metadata-sources",
    "a list of imds, kubernetes and metadata-labeler",
    "imds,kubernetes",
    "The sources of instance and region metadata, in order",
);
pub(super) const USER_AGENT: Setting = Setting::new(
    "user-agent-extra",
    "any",
    "",
    "The application in the user agent of calls to EC2",
);
pub(super) const WARN_ON_INVALID_TAG: Setting = Setting::new(
    "warn-on-invalid-tag",
    SWITCH,
    "false",
    "Leave out a tag that is reserved or whose template fails, and go on",
);
pub(super) const DEPRECATED_METRICS: Setting =
    Setting::new("deprecated-metrics", SWITCH, "false", "Also record `cloudprovider_aws_*`");

pub(super) const ALL: [Setting; 6] = [
    Setting::new(
        "csi-mount-point-prefix",
        "a path",
        "",
        "No effect: it selects the volumes for NVMe statistics, which are not served",
    ),
    LEGACY_XFS,
    METADATA_SOURCES,
    USER_AGENT,
    WARN_ON_INVALID_TAG,
    DEPRECATED_METRICS,
];

/// What can describe the instance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum MetadataSource {
    Imds,
    Node,
    /// The Node, with labels that count its interfaces and other volumes.
    LabelledNode,
}

pub(super) fn metadata_sources(options: &Parameters) -> Result<Vec<MetadataSource>> {
    let source = |name: &str| match name.trim().to_lowercase().as_str() {
        "imds" => Some(MetadataSource::Imds),
        "kubernetes" => Some(MetadataSource::Node),
        "metadata-labeler" => Some(MetadataSource::LabelledNode),
        _ => None,
    };
    let given = options.parse(&METADATA_SOURCES, |list| list.split(',').map(source).collect())?;
    Ok(given.unwrap_or_else(|| vec![MetadataSource::Imds, MetadataSource::Node]))
}
