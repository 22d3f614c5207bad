//! The CSI capabilities of this process: the driver's abilities, minus those that flags turn off.

use cloud_api::{Ability, DriverInfo};

use super::proto::{ControllerRpc, NodeRpc};
use crate::cli::{CsiFlags, given};

#[derive(Clone)]
pub(super) struct PluginSpec {
    /// The CSI name.
    pub name: String,
    pub block: bool,
    pub reads_records: bool,
    pub inline_volumes: bool,
    pub controller: Vec<ControllerRpc>,
    pub node: Vec<NodeRpc>,
}

fn enabled<T, const N: usize>(rpcs: [(T, bool); N]) -> Vec<T> {
    rpcs.into_iter().filter_map(|(rpc, on)| on.then_some(rpc)).collect()
}

impl PluginSpec {
    pub fn new(info: &DriverInfo, flags: &CsiFlags) -> Self {
        let lists = flags.enable_list_volumes && info.can(Ability::ListVolumes);
        let lists_snapshots = flags.enable_list_snapshots && info.can(Ability::ListSnapshots);
        let controller = enabled([
            (ControllerRpc::CreateDeleteVolume, true),
            (ControllerRpc::ExpandVolume, true),
            (ControllerRpc::SingleNodeMultiWriter, true),
            (ControllerRpc::GetVolume, true),
            (ControllerRpc::VolumeCondition, true),
            (ControllerRpc::PublishUnpublishVolume, info.block),
            (ControllerRpc::CreateDeleteSnapshot, info.can(Ability::Snapshots)),
            (ControllerRpc::ListSnapshots, lists_snapshots),
            (ControllerRpc::CloneVolume, info.can(Ability::Clones)),
            (ControllerRpc::ModifyVolume, info.can(Ability::Modify)),
            (ControllerRpc::ListVolumes, lists),
            (ControllerRpc::ListVolumesPublishedNodes, lists),
        ]);
        let sets_group = flags.enable_volume_mount_group && info.can(Ability::MountGroup);
        let node = enabled([
            (NodeRpc::StageUnstageVolume, true),
            (NodeRpc::SingleNodeMultiWriter, true),
            (NodeRpc::GetVolumeStats, flags.enable_get_volume_stats),
            (NodeRpc::VolumeCondition, flags.enable_get_volume_stats),
            (NodeRpc::ExpandVolume, info.block),
            (NodeRpc::VolumeMountGroup, sets_group),
        ]);
        Self {
            name: given(&flags.driver_name).unwrap_or(info.name).into(),
            block: info.block,
            reads_records: info.reads_records,
            inline_volumes: info.can(Ability::InlineVolumes),
            controller,
            node,
        }
    }
}
