//! The resource ID of a Node's VM.

use crate::resource::Id;
use crate::resource::id::{is_name, resource_id, scale_set_of};

pub(crate) const VMS: &str = "Microsoft.Compute/virtualMachines";
pub(crate) const SCALE_SETS: &str = "Microsoft.Compute/virtualMachineScaleSets";

/// A VM, standalone or in a flexible VMSS, or an instance of a uniform VMSS.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MachineId(String);

impl MachineId {
    /// Reads a resource ID whose fixed parts are in any case.
    pub(crate) fn parse(id: &str) -> Option<Self> {
        let parts: Vec<_> = id.strip_prefix('/')?.split('/').collect();
        let [_, subscription, _, group, _, _, _, name, instance @ ..] = parts.as_slice() else {
            return None;
        };
        let group = group.to_lowercase();
        let canonical = match instance {
            [] => resource_id(subscription, &group, VMS, name),
            [_, number] if number.parse::<u64>().is_ok() => {
                let set = resource_id(subscription, &group, SCALE_SETS, name);
                format!("{set}/virtualMachines/{number}")
            }
            _ => return None,
        };
        let same = canonical.to_lowercase() == id.to_lowercase();
        (same && parts.iter().all(|part| is_name(part))).then_some(Self(canonical))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn id(&self) -> Id {
        self.as_str().into()
    }

    pub(crate) fn provider_id(&self) -> String {
        format!("azure://{}", self.0)
    }

    /// Its uniform scale set.
    pub(crate) fn scale_set(&self) -> Option<Id> {
        scale_set_of(&self.0).map(Id::from)
    }
}

/// The instance number in the name of a uniform scale set's Node: six base-36 digits.
pub(super) fn instance_number(node_name: &str, prefix: &str) -> Option<u64> {
    let name = node_name.to_lowercase();
    let digits = name.strip_prefix(&prefix.to_lowercase())?;
    let well_formed = digits.len() == 6 && digits.bytes().all(|b| b.is_ascii_alphanumeric());
    u64::from_str_radix(digits, 36).ok().filter(|_| well_formed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_provider_id_has_its_resource_group_in_lower_case() {
        let id = "/subscriptions/s/resourcegroups/MC_Prod/providers/microsoft.compute/virtualMachines/Vm";
        assert_eq!(
            MachineId::parse(id).unwrap().provider_id(),
            "azure:///subscriptions/s/resourceGroups/mc_prod/providers/Microsoft.Compute/virtualMachines/Vm"
        );
    }

    #[test]
    fn other_resources_and_odd_names_are_no_machines() {
        let base = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute";
        for tail in
            ["disks/d", "virtualMachines/..", "virtualMachines/a?b", "virtualMachineScaleSets/s"]
        {
            assert_eq!(MachineId::parse(&format!("{base}/{tail}")), None, "{tail}");
        }
    }

    #[test]
    fn a_scale_set_node_name_ends_in_base_36() {
        assert_eq!(instance_number("pool00000a", "Pool"), Some(10));
        assert_eq!(instance_number("pool100000a", "pool"), None);
    }
}
