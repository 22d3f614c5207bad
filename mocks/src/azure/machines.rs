//! VMs and scale sets (VMSS), with their NICs.

use serde_json::{Value, json};

use super::document::{key, text};
use super::manager::Manager;
use super::store::Store;
use super::{REGION, resource_id};
use crate::cloud::Machine;

const SIZE: &str = "Standard_D4s_v5";

/// How a VM is deployed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A standalone VM.
    Plain,
    /// A standalone VM in no zone.
    Zoneless,
    /// In the uniform scale set `pool`.
    Uniform,
    /// In the flexible scale set `flex`, where its name is not its Node's.
    Flexible,
    /// In the availability set `base`, and in no zone.
    AvailabilitySet,
}

pub(super) fn statuses(power: &str) -> Value {
    let status = |code: String| json!({ "code": code, "level": "Info" });
    json!([status("ProvisioningState/succeeded".into()), status(format!("PowerState/{power}"))])
}

fn configurations() -> Value {
    let subnet =
        json!({ "id": resource_id("Microsoft.Network/virtualNetworks/vnet/subnets/nodes") });
    let one = |name, version, primary| json!({ "name": name, "properties": { "primary": primary, "privateIPAddressVersion": version, "subnet": subnet } });
    json!([one("ipconfig1", "IPv4", true), one("ipconfig2", "IPv6", false)])
}

impl Manager {
    /// Without `set_name`, a VM in a scale set or availability set goes in its kind's default set.
    pub(super) fn launch(&mut self, kind: Kind, set_name: Option<&str>) -> Machine {
        let n = self.launched;
        self.launched += 1;
        let (ip, zone) =
            (format!("10.224.{}.{}", 1 + n / 250, 4 + n % 250), (1 + n % 3).to_string());
        let mut machine = json!({ "location": REGION, "zones": [zone], "tags": { "role": "node" }, "properties": {
            "hardwareProfile": { "vmSize": SIZE }, "instanceView": { "statuses": statuses("running") },
            "storageProfile": { "dataDisks": [] },
        }});
        match kind {
            Kind::Plain => {}
            Kind::Zoneless => drop(machine.as_object_mut().unwrap().remove("zones")),
            Kind::AvailabilitySet => {
                let name = set_name.unwrap_or("base");
                let set = resource_id(&format!("Microsoft.Compute/availabilitySets/{name}"));
                // ARM gives the name of this set in upper case.
                let set =
                    set.replace(&format!("Sets/{name}"), &format!("Sets/{}", name.to_uppercase()));
                machine.as_object_mut().unwrap().remove("zones");
                machine["properties"]["availabilitySet"] = json!({ "id": set });
                machine["properties"]["instanceView"]["platformFaultDomain"] = (n % 2).into();
            }
            _ => machine["properties"]["instanceView"]["platformFaultDomain"] = 0.into(),
        }
        let (id, node_name) = match kind {
            Kind::Plain | Kind::Zoneless | Kind::AvailabilitySet => (
                resource_id(&format!("Microsoft.Compute/virtualMachines/node-{n}")),
                format!("node-{n}"),
            ),
            Kind::Flexible => {
                let name = set_name.unwrap_or("flex");
                let set = self.scale_set(name, "Flexible");
                machine["properties"]["virtualMachineScaleSet"] = json!({ "id": set["id"] });
                (
                    resource_id(&format!("Microsoft.Compute/virtualMachines/{name}_{n:08x}")),
                    format!("{name}{n:06}"),
                )
            }
            Kind::Uniform => {
                let name = set_name.unwrap_or("pool");
                let set = self.scale_set(name, "Uniform");
                let digits = (0..6)
                    .rev()
                    .map(|place| char::from_digit(n / 36u32.pow(place) % 36, 36).unwrap());
                machine["name"] = format!("{name}_{n}").into();
                machine["instanceId"] = n.to_string().into();
                machine["sku"] = set["sku"].clone();
                machine["tags"] = set["tags"].clone();
                machine["properties"]["networkProfileConfiguration"] =
                    set["properties"]["virtualMachineProfile"]["networkProfile"].clone();
                (
                    format!("{}/virtualMachines/{n}", text(&set["id"])),
                    format!("{name}{}", String::from_iter(digits)),
                )
            }
        };
        let interface_id = match kind {
            Kind::Uniform => format!("{id}/networkInterfaces/nic"),
            _ => resource_id(&format!("Microsoft.Network/networkInterfaces/{node_name}-nic")),
        };
        let mut all = configurations();
        all[0]["properties"]["privateIPAddress"] = ip.clone().into();
        all[1]["properties"]["privateIPAddress"] = format!("fd00:224::1:{n:x}").into();
        let properties =
            json!({ "primary": true, "virtualMachine": { "id": id }, "ipConfigurations": all });
        self.store.put(
            &interface_id,
            json!({ "location": REGION, "properties": properties }),
            "Succeeded",
        );
        machine["properties"]["osProfile"] = json!({ "computerName": node_name });
        machine["properties"]["networkProfile"] =
            json!({ "networkInterfaces": [{ "id": interface_id }] });
        mirror_interface(&mut self.store, &machine);
        self.store.put(&id, machine, "Succeeded");
        self.local_machine.get_or_insert(id.clone());
        let provider_id = format!("azure://{id}");
        let zone = match kind {
            Kind::Zoneless => "0".into(),
            Kind::AvailabilitySet => (n % 2).to_string(),
            _ => format!("{REGION}-{zone}"),
        };
        Machine {
            node_name,
            provider_id,
            ip,
            zone,
            region: REGION.into(),
            instance_type: SIZE.into(),
        }
    }

    fn scale_set(&mut self, name: &str, mode: &str) -> Value {
        let id = resource_id(&format!("Microsoft.Compute/virtualMachineScaleSets/{name}"));
        if self.store.find(&id).is_none() {
            let interface = json!({ "name": "nic", "properties": { "primary": true, "ipConfigurations": configurations() } });
            let profile = json!({ "osProfile": { "computerNamePrefix": name }, "networkProfile": { "networkInterfaceConfigurations": [interface] } });
            let properties = json!({ "orchestrationMode": mode, "virtualMachineProfile": profile });
            let set = json!({ "location": REGION, "sku": { "name": SIZE }, "tags": { "role": "node" }, "properties": properties });
            self.store.put(&id, set, "Succeeded");
        }
        self.store.find(&id).unwrap().clone()
    }
}

/// Updates the NIC of a uniform VMSS instance to match the instance's network configuration.
pub(super) fn mirror_interface(store: &mut Store, machine: &Value) {
    let properties = &machine["properties"];
    let wanted = &properties["networkProfileConfiguration"]["networkInterfaceConfigurations"][0];
    let id = key(&properties["networkProfile"]["networkInterfaces"][0]);
    let Some(interface) = wanted.as_object().and_then(|_| store.edit(&id)) else { return };
    for index in 0..2 {
        let pools = &wanted["properties"]["ipConfigurations"][index]["properties"]["loadBalancerBackendAddressPools"];
        interface["properties"]["ipConfigurations"][index]["properties"]["loadBalancerBackendAddressPools"] =
            pools.clone();
    }
}
