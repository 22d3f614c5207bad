//! The machines behind Nodes and their network interfaces, read many at a time.

mod id;
mod locate;

use std::net::IpAddr;
use std::sync::Arc;

use cloud_api::{Error, IpFamily, Lookup, Node, Result};
use serde_json::Value;

pub(crate) use self::id::{MachineId, SCALE_SETS};
pub(crate) use self::locate::{is_opted_out, is_unmanaged, locate};
use crate::Cloud;
use crate::arm::{Fetched, Json, primary};
use crate::config::region;

pub(crate) const IP_CONFIGURATIONS: &str = "properties/ipConfigurations";

/// A machine, with all or some of what Azure says of it.
pub(crate) struct Machine<T = Value> {
    pub id: MachineId,
    pub resource: T,
}

/// The ID of a machine's primary interface.
pub(crate) fn interface_id(machine: &Value) -> Option<&str> {
    let interfaces = machine.items("properties/networkProfile/networkInterfaces");
    interfaces.get(primary(interfaces))?.filled("id")
}

impl Machine {
    /// Its primary interface, out of those that [`Cloud::interfaces`] read.
    pub(crate) fn interface<'a>(&self, interfaces: &'a Fetched) -> Result<&'a Value> {
        let none =
            || Error::transient(format!("{} has no network interface", self.resource.name()));
        interfaces.get(interface_id(&self.resource).ok_or_else(none)?)?.ok_or_else(none)
    }
}

/// The machines that were found.
pub(crate) fn found<T>(
    answers: &[Result<Lookup<Machine<T>>>],
) -> impl Iterator<Item = &Machine<T>> {
    answers.iter().filter_map(|answer| match answer {
        Ok(Lookup::Found(machine)) => Some(machine),
        _ => None,
    })
}

/// Goes on with the machine of an answer, if it has one.
pub(crate) fn and_then<M, T>(
    answer: &Result<Lookup<M>>,
    next: impl FnOnce(&M) -> Result<T>,
) -> Result<Lookup<T>> {
    match answer.as_ref().map_err(Error::clone)? {
        Lookup::Found(machine) => next(machine).map(Lookup::Found),
        Lookup::Gone => Ok(Lookup::Gone),
        Lookup::Unmanaged => Ok(Lookup::Unmanaged),
    }
}

/// The family of an IP configuration, of a frontend too.
pub(crate) fn family_of(configuration: &Value) -> IpFamily {
    let v6 = configuration.is("properties/privateIPAddressVersion", "IPv6")
        || configuration.text("properties/privateIPAddress").contains(':');
    if v6 { IpFamily::V6 } else { IpFamily::V4 }
}

/// Of an interface's IP configurations of the family, the index of the primary or the first.
pub(crate) fn configuration_for(interface: &Value, family: IpFamily) -> Option<usize> {
    let all = interface.items(IP_CONFIGURATIONS);
    let mut order = std::iter::once(primary(all)).chain(0..all.len());
    order.find(|&index| all.get(index).is_some_and(|c| family_of(c) == family))
}

pub(crate) fn private_ip(interface: &Value, family: IpFamily) -> Option<IpAddr> {
    let configuration =
        interface.items(IP_CONFIGURATIONS).get(configuration_for(interface, family)?)?;
    configuration.text("properties/privateIPAddress").parse().ok()
}

impl Cloud {
    /// The machine of each Node, from reads made now.
    pub(crate) async fn machines(&self, nodes: &[Arc<Node>]) -> Vec<Result<Lookup<Machine>>> {
        self.machines_as(nodes, |resource| resource).await
    }

    /// Like [`Cloud::machines`], with only what `keep` makes of each.
    pub(crate) async fn machines_as<T: Clone>(
        &self,
        nodes: &[Arc<Node>],
        keep: impl Fn(Value) -> T,
    ) -> Vec<Result<Lookup<Machine<T>>>> {
        let ids = locate(self, nodes).await;
        let wanted: Vec<_> =
            ids.iter().flatten().flatten().map(|id| id.as_str().to_owned()).collect();
        let ours = &self.config.location;
        let if_local = |resource: Value| match region(resource.text("location")) {
            theirs if theirs == *ours => Ok(keep(resource)),
            theirs => Err(format!("{} is in {theirs}, and the cluster in {ours}", resource.name())),
        };
        let fetched = self.arm.get_many_as(wanted, if_local).await;
        let answer = |id: Result<Option<MachineId>>| {
            let Some(id) = id? else { return Ok(Lookup::Unmanaged) };
            let Some(resource) = fetched.get(id.as_str())? else { return Ok(Lookup::Gone) };
            Ok(Lookup::Found(Machine { id, resource: resource.clone().map_err(Error::invalid)? }))
        };
        ids.into_iter().map(answer).collect()
    }

    /// The primary interfaces of the machines.
    pub(crate) async fn interfaces(&self, machines: &[Result<Lookup<Machine>>]) -> Fetched {
        let ids: Vec<_> =
            found(machines).filter_map(|m| interface_id(&m.resource)).map(str::to_owned).collect();
        self.arm.get_many(ids).await
    }
}
