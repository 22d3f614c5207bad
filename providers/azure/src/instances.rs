//! What Azure knows about the machine behind a Node.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cloud_api::{Address, AddressKind, Error, Instance, Instances, Lookup, Node, Purpose, Result};
use futures::future::join_all;
use serde_json::{Value, json};

use crate::Cloud;
use crate::arm::{Fetched, Json, from_model, primary};
use crate::machines::{self, IP_CONFIGURATIONS, Machine};

const SHUT_DOWN: [&str; 3] = ["stopped", "deallocated", "deallocating"];

type Answer = Result<Lookup<Machine<Outline>>>;

/// What is used of a machine.
#[derive(Clone, Default)]
struct Outline {
    size: Option<String>,
    zone: String,
    interface_id: Option<String>,
    /// A machine that is being created or updated passes through the stopped states too.
    settled: bool,
    fault_domain: String,
    stopped: bool,
}

impl Outline {
    fn of(machine: &Value) -> Self {
        let size = machine.filled("properties/hardwareProfile/vmSize");
        let mut outline = Self {
            size: size.or(machine.filled("sku/name")).map(str::to_owned),
            zone: machine.texts("zones").next().unwrap_or_default().to_owned(),
            interface_id: machines::interface_id(machine).map(str::to_owned),
            settled: machine.in_state("Succeeded"),
            ..Self::default()
        };
        outline.read_view(machine);
        outline
    }

    fn read_view(&mut self, machine: &Value) {
        self.fault_domain = machine.shown("properties/instanceView/platformFaultDomain");
        self.stopped =
            power_state(machine).is_some_and(|state| SHUT_DOWN.contains(&state.as_str()));
    }
}

struct Network {
    /// The private address and the ID of the public IP of each primary IP configuration.
    interfaces: Fetched<(Option<String>, Option<String>)>,
    public_ips: Fetched<Option<String>>,
}

#[async_trait]
impl Instances for Cloud {
    async fn look_up(
        &self,
        nodes: &[Arc<Node>],
        purpose: Purpose,
    ) -> Vec<Result<Lookup<Instance>>> {
        let mut machines = self.machines_as(nodes, |resource| Outline::of(&resource)).await;
        let lacking = machines.iter_mut().filter(|answer| lacks_view(answer, purpose));
        join_all(Vec::from_iter(lacking).into_iter().map(|answer| self.add_view(answer))).await;
        let network = match purpose {
            Purpose::Liveness => None,
            _ => Some(self.network_of(&machines).await),
        };
        let describe = |node: &Node, machine: &Machine<Outline>| {
            let mut instance = describe(machine, &self.config.location);
            if let Some(network) = &network {
                instance.addresses = network.addresses(node, &machine.resource)?;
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

/// Scale set instances come with their instance view.
fn lacks_view(answer: &Answer, purpose: Purpose) -> bool {
    let Ok(Lookup::Found(Machine { id, resource })) = answer else { return false };
    let needed = purpose == Purpose::Liveness
        || (purpose == Purpose::Initialise && resource.zone.is_empty());
    needed && id.scale_set().is_none()
}

impl Cloud {
    async fn add_view(&self, answer: &mut Answer) {
        let Ok(Lookup::Found(machine)) = answer else { return };
        match self.arm.instance_view(machine.id.as_str()).await {
            Ok(Some(view)) => {
                machine
                    .resource
                    .read_view(&json!({ "properties": { "instanceView": from_model(&view) } }));
            }
            Ok(None) => *answer = Ok(Lookup::Gone),
            Err(error) => *answer = Err(error),
        }
    }

    async fn network_of(&self, machines: &[Answer]) -> Network {
        let ids: Vec<_> =
            machines::found(machines).filter_map(|m| m.resource.interface_id.clone()).collect();
        let addresses = |interface: Value| {
            let all = interface.items(IP_CONFIGURATIONS);
            let field = |path| Some(all.get(primary(all))?.filled(path)?.to_owned());
            (field("properties/privateIPAddress"), field("properties/publicIPAddress/id"))
        };
        let interfaces = self.arm.get_many_as(ids, addresses).await;
        let ids: Vec<_> = interfaces.found().filter_map(|(_, public)| public.clone()).collect();
        let address = |ip: Value| ip.filled("properties/ipAddress").map(str::to_owned);
        Network { interfaces, public_ips: self.arm.get_many_as(ids, address).await }
    }
}

/// The zone label: `<region>-<zone>`, or the fault domain of a machine without a zone.
pub(crate) fn zone(region: &str, zone: &str, fault_domain: &str) -> Option<String> {
    match (zone, fault_domain) {
        ("", "") => None,
        ("", domain) => Some(domain.to_owned()),
        _ => Some(format!("{region}-{zone}")),
    }
}

/// The lower-cased power state in a machine's instance view.
pub(crate) fn power_state(machine: &Value) -> Option<String> {
    let statuses = machine.items("properties/instanceView/statuses").iter();
    let mut codes = statuses.map(|status| status.text("code").to_lowercase());
    codes.find_map(|code| code.strip_prefix("powerstate/").map(str::to_owned))
}

fn describe(Machine { id, resource }: &Machine<Outline>, region: &str) -> Instance {
    let mut instance = Instance::new(id.provider_id());
    instance.instance_type = resource.size.clone();
    instance.zone = zone(region, &resource.zone, &resource.fault_domain);
    instance.region = Some(region.to_owned());
    instance.shut_down = resource.settled && resource.stopped;
    instance
}

impl Network {
    fn addresses(&self, node: &Node, machine: &Outline) -> Result<Vec<Address>> {
        let lacks = |what| Error::transient(format!("the machine of {} has no {what}", node.name));
        let interface = machine.interface_id.as_ref().map(|id| self.interfaces.get(id));
        let (private, public) =
            interface.transpose()?.flatten().ok_or_else(|| lacks("network interface"))?;
        let private = private.as_ref().ok_or_else(|| lacks("private address yet"))?;
        let mut addresses = vec![
            Address::new(AddressKind::InternalIp, private),
            Address::new(AddressKind::Hostname, &node.name),
        ];
        if let Some(id) = public {
            let public = self.public_ips.get(id)?.and_then(Option::as_ref);
            addresses.extend(public.map(|ip| Address::new(AddressKind::ExternalIp, ip)));
        }
        Ok(addresses)
    }
}
