//! Virtual machines (VMs), scale sets (VMSS) and their instances.

use super::network::{Nic, primary};
use super::{Id, Name, Reference, Resource};

model! {
    /// A VM, alone or in a flexible scale set, or an instance of a uniform one.
    Vm {
        hardware_profile: HardwareProfile,
        os_profile: OsProfile,
        network_profile: NicReferences,
        /// Only an instance of a uniform scale set has this.
        network_profile_configuration: NicTemplates,
        virtual_machine_scale_set: Reference,
        availability_set: Reference,
        instance_view: Option<InstanceView>,
    }

    HardwareProfile {
        vm_size: Option<String>,
    }

    OsProfile {
        computer_name: Name,
        computer_name_prefix: Option<String>,
    }

    NicReferences {
        network_interfaces: Vec<Resource<Nic>>,
    }

    NicTemplates {
        #[serde(rename = "networkInterfaceConfigurations")]
        nics: Vec<Resource<Nic>>,
        network_api_version: Option<String>,
    }

    InstanceView {
        platform_fault_domain: Option<u32>,
        statuses: Vec<Status>,
    }

    Status {
        code: Name,
    }

    ScaleSet {
        orchestration_mode: Name,
        #[serde(rename = "virtualMachineProfile")]
        profile: VmProfile,
    }

    VmProfile {
        os_profile: OsProfile,
        network_profile: NicTemplates,
    }
}

impl Vm {
    pub(crate) fn primary_nic(&self) -> Option<&Id> {
        let nics = &self.network_profile.network_interfaces;
        nics.get(primary(nics, |nic| nic.primary)).map(|nic| &nic.id).filter(|id| !id.is_empty())
    }

    /// The name of its flexible scale set or availability set. Empty if it has neither.
    pub(crate) fn vm_set(&self) -> Name {
        let scale_set = Some(&self.virtual_machine_scale_set).filter(|it| !it.id.is_empty());
        scale_set.unwrap_or(&self.availability_set).id.last()
    }

    /// In lower case, such as `running`.
    pub(crate) fn power_state(&self) -> Option<&str> {
        let mut statuses = self.instance_view.as_ref()?.statuses.iter();
        statuses.find_map(|status| status.code.key().strip_prefix("powerstate/"))
    }
}

impl ScaleSet {
    pub(crate) fn is_flexible(&self) -> bool {
        self.orchestration_mode.is("Flexible")
    }
}
