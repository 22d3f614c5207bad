//! What Azure knows about the machine behind a Node.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use cloud_api::{Address, AddressKind, Error, Instance, Instances, Lookup, Node, Purpose, Result};
use futures::future::join_all;
use serde_json::Value;

use crate::Cloud;
use crate::arm::{Fetched, Json, from_model, primary};
use crate::machines::{self, IP_CONFIGURATIONS, Machine};

const SHUT_DOWN: [&str; 3] = ["stopped", "deallocated", "deallocating"];

#[async_trait]
impl Instances for Cloud {
    async fn look_up(
        &self,
        nodes: &[Arc<Node>],
        purpose: Purpose,
    ) -> Vec<Result<Lookup<Instance>>> {
        let machines = self.machines(nodes).await;
        let machines = join_all(machines.into_iter().map(|m| self.with_view(m, purpose))).await;
        let network = match purpose {
            Purpose::Liveness => None,
            _ => Some(self.network_of(&machines).await),
        };
        let describe = |node: &Node, machine: &Machine| {
            let mut instance = describe(machine, &self.config.location);
            if let Some((interfaces, public_ips)) = &network {
                instance.addresses = addresses(node, machine.interface(interfaces)?, public_ips)?;
            }
            Ok(instance)
        };
        let answers = nodes.iter().zip(&machines);
        answers.map(|(node, answer)| machines::and_then(answer, |m| describe(node, m))).collect()
    }

    fn grace_period(&self) -> Duration {
        self.config.grace_period
    }

    fn fences_shut_down_nodes(&self) -> bool {
        true
    }
}

impl Cloud {
    /// Adds the instance view where it is needed. Scale set instances come with theirs.
    async fn with_view(
        &self,
        answer: Result<Lookup<Machine>>,
        purpose: Purpose,
    ) -> Result<Lookup<Machine>> {
        let mut machine = match answer? {
            Lookup::Found(machine) if machine.id.scale_set().is_none() => machine,
            other => return Ok(other),
        };
        let zoneless = machine.resource.items("zones").is_empty();
        if purpose == Purpose::Liveness || (purpose == Purpose::Initialise && zoneless) {
            let Some(view) = self.arm.instance_view(machine.id.as_str()).await? else {
                return Ok(Lookup::Gone);
            };
            machine.resource.set("properties/instanceView", from_model(&view));
        }
        Ok(Lookup::Found(machine))
    }

    /// The primary interfaces of the machines, and their public IPs.
    async fn network_of(&self, machines: &[Result<Lookup<Machine>>]) -> (Fetched, Fetched) {
        let interfaces = self.interfaces(machines).await;
        let ids: Vec<_> = interfaces.found().filter_map(public_ip_id).map(str::to_owned).collect();
        (interfaces, self.arm.get_many(ids).await)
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

fn describe(machine: &Machine, region: &str) -> Instance {
    let resource = &machine.resource;
    let mut instance = Instance::new(machine.id.provider_id());
    let size = resource.filled("properties/hardwareProfile/vmSize");
    instance.instance_type = size.or(resource.filled("sku/name")).map(str::to_owned);
    let fault_domain = resource.shown("properties/instanceView/platformFaultDomain");
    instance.zone = zone(region, resource.texts("zones").next().unwrap_or_default(), &fault_domain);
    instance.region = Some(region.to_owned());
    // A machine that is being created or updated passes through these states too.
    instance.shut_down = resource.in_state("Succeeded")
        && power_state(resource).is_some_and(|state| SHUT_DOWN.contains(&state.as_str()));
    instance
}

fn primary_configuration(interface: &Value) -> Option<&Value> {
    let all = interface.items(IP_CONFIGURATIONS);
    all.get(primary(all))
}

fn public_ip_id(interface: &Value) -> Option<&str> {
    primary_configuration(interface)?.filled("properties/publicIPAddress/id")
}

fn addresses(node: &Node, interface: &Value, public_ips: &Fetched) -> Result<Vec<Address>> {
    let private =
        primary_configuration(interface).and_then(|c| c.filled("properties/privateIPAddress"));
    let none = || Error::transient(format!("{} has no private address yet", interface.name()));
    let mut addresses = vec![
        Address::new(AddressKind::InternalIp, private.ok_or_else(none)?),
        Address::new(AddressKind::Hostname, &node.name),
    ];
    if let Some(id) = public_ip_id(interface) {
        let public = public_ips.get(id)?.and_then(|ip| ip.filled("properties/ipAddress"));
        addresses.extend(public.map(|ip| Address::new(AddressKind::ExternalIp, ip)));
    }
    Ok(addresses)
}
