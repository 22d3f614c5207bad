//! What Azure knows about the VM behind a Node.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cloud_api::{Address, AddressKind, Error, Instance, Instances, Lookup, Node, Purpose, Result};
use futures::future::join_all;
use tracing::Instrument;

use crate::Cloud;
use crate::arm::Fetched;
use crate::machines::{self, Machine};
use crate::resource::network::{Nic, PublicIp};
use crate::resource::vm::Vm;
use crate::resource::{Id, Provisioning, Resource};

const SHUT_DOWN: [&str; 3] = ["stopped", "deallocated", "deallocating"];

type Answer = Result<Lookup<Machine<VmSummary>>>;

/// The fields of a VM that we use.
#[derive(Clone)]
struct VmSummary {
    size: Option<String>,
    zone: String,
    nic: Option<Id>,
    provisioning: Provisioning,
    in_scale_set: bool,
    has_view: bool,
    fault_domain: Option<u32>,
    stopped: bool,
    running: bool,
}

impl VmSummary {
    fn of(vm: Resource<Vm>) -> Self {
        let sku = || vm.sku.as_ref().map(|sku| sku.name.to_string());
        Self {
            size: vm.hardware_profile.vm_size.clone().or_else(sku),
            zone: vm.zones.first().cloned().unwrap_or_default(),
            nic: vm.primary_nic().cloned(),
            provisioning: vm.provisioning(),
            in_scale_set: vm.id.key().contains("/virtualmachinescalesets/")
                || !vm.virtual_machine_scale_set.id.is_empty(),
            has_view: vm.instance_view.is_some(),
            fault_domain: vm.instance_view.as_ref().and_then(|view| view.platform_fault_domain),
            stopped: vm.power_state().is_some_and(|state| SHUT_DOWN.contains(&state)),
            running: vm.power_state() == Some("running"),
        }
    }

    /// Whether the VM needs a GET of its own. A list of standalone VMs has no instance view, and
    /// any list may be stale, so it is not trusted to get a Node tainted, untainted or deleted.
    fn needs_own_read(&self, purpose: Purpose) -> bool {
        let needs_view = purpose == Purpose::Liveness
            || (purpose == Purpose::Initialise && self.zone.is_empty());
        (needs_view && !self.has_view)
            || purpose == Purpose::Recovery
            || (purpose == Purpose::Liveness && self.stopped)
            || self.provisioning == Provisioning::Deleting
    }
}

struct Network {
    /// The private address and the ID of the public IP of each primary IP configuration.
    nics: Fetched<Option<(String, Id)>>,
    public_ips: Fetched<String>,
}

#[async_trait]
impl Instances for Cloud {
    async fn look_up(
        &self,
        nodes: &[Arc<Node>],
        purpose: Purpose,
    ) -> Vec<Result<Lookup<Instance>>> {
        let listed = nodes.iter().zip(self.machines(nodes, VmSummary::of).await);
        let confirm = |(node, answer): (&Arc<Node>, Answer)| {
            let span = tracing::error_span!("look_up", node = %node.name);
            self.confirm(answer, purpose).instrument(span)
        };
        let confirmations: Vec<_> = listed.map(confirm).collect();
        let machines = join_all(confirmations).await;
        let network = match purpose {
            Purpose::Liveness | Purpose::Recovery => None,
            _ => Some(self.network_of(&machines).await),
        };
        let describe = |node: &Node, machine: &Machine<VmSummary>| {
            let mut instance = describe(machine, &self.config.location);
            if instance.zone.is_none() && purpose == Purpose::Initialise {
                return Err(Error::transient(format!("{} has no fault domain yet", node.name)));
            }
            if let Some(network) = &network {
                instance.addresses = network.addresses(node, &machine.details)?;
            }
            Ok(instance)
        };
        let answers = nodes.iter().zip(machines);
        answers.map(|(node, answer)| machines::and_then(&answer, |m| describe(node, m))).collect()
    }

    fn grace_period(&self) -> Duration {
        self.config.grace_period
    }

    fn fences_shut_down_nodes(&self) -> bool {
        true
    }
}

impl Cloud {
    async fn confirm(&self, answer: Answer, purpose: Purpose) -> Answer {
        match answer? {
            Lookup::Found(Machine { id, details }) if details.needs_own_read(purpose) => {
                let read = self.arm.read(id.as_str()).await?.map(VmSummary::of);
                let read = read.filter(|vm| vm.provisioning != Provisioning::Deleting);
                Ok(read.map_or(Lookup::Gone, |details| Lookup::Found(Machine { id, details })))
            }
            lookup => Ok(lookup),
        }
    }

    async fn network_of(&self, machines: &[Answer]) -> Network {
        let ids: Vec<_> = machines::found(machines).filter_map(|m| m.details.nic.clone()).collect();
        let addresses = |nic: Resource<Nic>| {
            nic.primary_configuration().map(|it| (it.private_ip.clone(), it.public_ip.id.clone()))
        };
        let nics = self.arm.get_many(ids, addresses).await;
        let ids = nics.found().flatten().map(|(_, public)| public.clone());
        let ids: Vec<_> = ids.filter(|id| !id.is_empty()).collect();
        let address = |ip: Resource<PublicIp>| ip.ip_address.clone();
        Network { nics, public_ips: self.arm.get_many(ids, address).await }
    }
}

/// The zone label: `<region>-<zone>`, or the fault domain of a non-zonal VM.
pub(crate) fn zone(region: &str, zone: &str, fault_domain: &str) -> Option<String> {
    match (zone, fault_domain) {
        ("", "") => None,
        ("", domain) => Some(domain.to_owned()),
        _ => Some(format!("{region}-{zone}")),
    }
}

fn describe(Machine { id, details }: &Machine<VmSummary>, region: &str) -> Instance {
    // A standalone VM has no fault domain, and Go labels it 0.
    let lone = (details.has_view && !details.in_scale_set).then_some(0);
    let fault_domain = details.fault_domain.or(lone).map(|domain| domain.to_string());
    let mut instance = Instance::new(id.provider_id());
    instance.instance_type = details.size.clone();
    instance.zone = zone(region, &details.zone, &fault_domain.unwrap_or_default());
    instance.region = Some(region.to_owned());
    // A VM that is being created or updated passes through the stopped states too.
    instance.shut_down = details.provisioning == Provisioning::Succeeded && details.stopped;
    instance.running = details.running;
    instance
}

impl Network {
    fn addresses(&self, node: &Node, vm: &VmSummary) -> Result<Vec<Address>> {
        let lacks = |what| Error::transient(format!("the machine of {} has no {what}", node.name));
        let nic = vm.nic.as_ref().map(|id| self.nics.get(id)).transpose()?.flatten();
        let configuration = nic.ok_or_else(|| lacks("network interface"))?.as_ref();
        let (private, public) = configuration
            .filter(|(private, _)| !private.is_empty())
            .ok_or_else(|| lacks("private address yet"))?;
        let mut addresses = vec![
            Address::new(AddressKind::InternalIp, private),
            Address::new(AddressKind::Hostname, &node.name),
        ];
        if !public.is_empty() {
            let public = self.public_ips.get(public)?.filter(|ip| !ip.is_empty());
            addresses.extend(public.map(|ip| Address::new(AddressKind::ExternalIp, ip)));
        }
        Ok(addresses)
    }
}
