//! The cached forms of VolumeAttachments and CSINodes.

use std::collections::BTreeMap;

use cloud_api::Values;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver, VolumeAttachment};
use serde::Deserialize;

use super::slim::{Slim, View};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AttachmentView {
    uid: String,
    pub name: String,
    pub driver: String,
    pub node: String,
    /// The publish context that the driver returned when it attached the volume.
    pub context: Values,
}

/// The fields that we use of either kind's spec and status.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Fields {
    attacher: String,
    node_name: String,
    attachment_metadata: Values,
    drivers: Option<Vec<CSINodeDriver>>,
}

impl View for AttachmentView {
    type Object = VolumeAttachment;
    type Spec = Fields;
    type Status = Fields;

    fn of(Slim { metadata, spec, status }: Slim<Self>) -> Option<Self> {
        let uid = metadata.uid?;
        let name = metadata.name?;
        let context = status.attachment_metadata;
        Some(Self { uid, name, driver: spec.attacher, node: spec.node_name, context })
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}

/// The drivers that are registered on one Node.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DriversView {
    uid: String,
    /// The Node's id, by driver.
    pub ids: BTreeMap<String, String>,
}

impl View for DriversView {
    type Object = CSINode;
    type Spec = Fields;
    type Status = Fields;

    fn of(Slim { metadata, spec, .. }: Slim<Self>) -> Option<Self> {
        let ids = spec.drivers.into_iter().flatten().map(|driver| (driver.name, driver.node_id));
        Some(Self { uid: metadata.uid?, ids: ids.collect() })
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}
