//! Makes the planned reads. List results are corrected with this process's recent writes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{ErrorKind, Lookup, Node, Result};
use cloud_kit::Observed;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::Balancers;
use super::call::{Doc, Location, ParseBody, ParseItem};
use crate::arm::{Condition, Json};
use crate::config::region;
use crate::machines::{self, Machine, MachineId};
use crate::resource::Id;
use crate::resource::id::{kind_of, segment};

const ZONES_TTL: Duration = Duration::from_secs(30 * 60);
/// Compute allows few reads of each VM, and a VM seldom gets another NIC.
const LOCATION_TTL: Duration = Duration::from_secs(5 * 60);
const LISTED: [&str; 3] = ["publicIPAddresses", "privateLinkServices", "virtualMachineScaleSets"];

#[derive(Default)]
pub(super) struct Caches {
    zones: Mutex<Option<(Instant, Vec<String>)>>,
    /// By Node name.
    locations: Mutex<BTreeMap<String, Located>>,
}

/// When a Node's VM was looked up, the Node as it was then, and the result.
type Located = (Instant, Arc<Node>, Location);

/// Whether resources of this type are found by listing.
pub(super) fn is_listed(id: &Id) -> bool {
    LISTED.iter().any(|kind| kind.eq_ignore_ascii_case(kind_of(id)))
}

/// Whether two versions of a Node are the same VM.
pub(super) fn is_same_machine(a: &Node, b: &Node) -> bool {
    a.provider_id == b.provider_id && a.internal_ips().eq(b.internal_ips())
}

/// An instance of a uniform VMSS has its backend pools in its own NIC configuration.
fn of_instance(vm: Id) -> Location {
    Location {
        member_resource: vm.clone(),
        vm_set: segment(&vm, "virtualMachineScaleSets").into(),
        vm,
    }
}

impl Balancers {
    pub(super) async fn get(&self, id: &Id, parse: ParseBody) -> Result<Option<Doc>> {
        let body = self.cloud.arm.get_body(id, &Condition::None).await?;
        let resource = body.as_ref().map(parse).transpose()?;
        // The GET resolves a write of unknown outcome, and adds what Azure assigned, such as an
        // address.
        if !matches!(self.overlay.view(id, None, Instant::now()), Observed::Absent) {
            self.overlay.record(id.clone(), resource.clone());
        }
        Ok(resource)
    }

    /// Includes our recent writes of this type in other resource groups, since a Service's
    /// annotation may no longer name the group that it used before.
    pub(super) async fn list(
        &self,
        collection: &Id,
        parse: ParseItem,
    ) -> Result<BTreeMap<Id, Observed<Doc>>> {
        let began = Instant::now();
        let keyed = |item: Value| Ok((Id::from(item.id()), parse(item)?));
        let listed = self.cloud.arm.list_as(collection, keyed).await?;
        let mut all = self.overlay.view_all(.., listed.into_iter().collect::<Result<_>>()?, began);
        all.retain(|id, _| kind_of(id).eq_ignore_ascii_case(kind_of(collection)));
        Ok(all)
    }

    pub(super) async fn zones(&self) -> Result<Vec<String>> {
        let cached = self.caches.zones.lock().clone();
        if let Some((_, zones)) = cached.filter(|(at, _)| at.elapsed() < ZONES_TTL) {
            return Ok(zones);
        }
        let config = &self.cloud.config;
        let subscription = &config.network_subscription;
        let path = format!("/subscriptions/{subscription}/providers/Microsoft.Compute");
        let provider = self.cloud.arm.get(&path).await?.unwrap_or_default();
        let types = provider.items("resourceTypes").iter();
        let zones: BTreeSet<_> = types
            .filter(|kind| kind.is("resourceType", "virtualMachines"))
            .flat_map(|kind| kind.items("zoneMappings"))
            .filter(|mapping| region(mapping.text("location")) == config.location)
            .flat_map(|mapping| mapping.texts("zones"))
            .collect();
        let zones: Vec<_> = zones.into_iter().map(str::to_owned).collect();
        *self.caches.zones.lock() = Some((Instant::now(), zones.clone()));
        Ok(zones)
    }

    pub(super) async fn locate(&self, nodes: &[Arc<Node>]) -> Vec<Result<Option<Location>>> {
        self.caches.locations.lock().retain(|_, (at, ..)| at.elapsed() < LOCATION_TTL);
        let mut answers = Vec::new();
        let mut lone = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let cached = self.caches.locations.lock().get(&node.name).cloned();
            if let Some((.., location)) = cached.filter(|(_, old, _)| is_same_machine(old, node)) {
                answers.push(Ok(Some(location)));
                continue;
            }
            let id = node
                .provider_id
                .as_deref()
                .and_then(|id| machines::by_provider_id(&self.cloud, id).ok());
            let instance = id.filter(|id| id.scale_set().is_some()).as_ref().map(MachineId::id);
            if instance.is_none() {
                lone.push((index, node.clone()));
            }
            answers.push(Ok(instance.map(of_instance)));
        }
        let (indexes, lone): (Vec<_>, Vec<_>) = lone.into_iter().unzip();
        let read = self.cloud.machines(&lone, |vm| (vm.primary_nic().cloned(), vm.vm_set())).await;
        for ((index, node), answer) in indexes.into_iter().zip(lone).zip(read) {
            answers[index] = match answer {
                Ok(Lookup::Found(Machine { id, .. })) if id.scale_set().is_some() => {
                    Ok(Some(of_instance(id.id())))
                }
                Ok(Lookup::Found(Machine { id, details: (nic, vm_set) })) => {
                    Ok(nic.map(|member_resource| Location { vm: id.id(), member_resource, vm_set }))
                }
                // A Node that can never be a member, such as one in another region, is no failure.
                Err(error) if error.kind() != ErrorKind::Invalid => Err(error),
                _ => Ok(None),
            };
            if let Ok(Some(location)) = &answers[index] {
                let entry = (Instant::now(), node.clone(), location.clone());
                self.caches.locations.lock().insert(node.name.clone(), entry);
            }
        }
        answers
    }
}
