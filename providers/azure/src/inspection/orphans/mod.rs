//! Finds what deleted Services, Nodes and PersistentVolumes have left in the subscription.

mod az;
mod load_balancers;
mod nsg;

use std::collections::BTreeSet;

use azure_core::time::parse_rfc3339;
use cloud_api::{Error, ErrorKind, Orphan, OrphanCheck, Result, Survey};
use serde_json::Value;

use self::az::{Az, literal};
use super::Inventory;
use crate::arm::Json;
use crate::config::Config;
use crate::load_balancers::plan::{names, public_ip};
use crate::resource::id::{resource_id, segment};
use crate::resource::network::{PrivateLinkService, PublicIp, Route};
use crate::resource::{Id, Name, Resource, tags};
use crate::{Cloud, machines, routes};

struct Search<'a> {
    survey: &'a Survey,
    inventory: &'a Inventory,
    private_links: Vec<Resource<PrivateLinkService>>,
    config: &'a Config,
    /// The cloud names of the Services that exist.
    live: BTreeSet<String>,
    orphaned_frontends: BTreeSet<Id>,
    found: Vec<Orphan>,
}

pub(super) async fn search(cloud: &Cloud, survey: &Survey) -> Result<Vec<Orphan>> {
    let config = &cloud.config;
    let inventory = Inventory::read(cloud).await?;
    let vms = machines::locate(cloud, &survey.cluster.nodes).await;
    let mut groups =
        vms.iter().flatten().flatten().map(|id| segment(id.as_str(), "resourceGroups"));
    if !groups.any(|group| group.eq_ignore_ascii_case(&config.group)) {
        let message = format!("no Node's VM is in the resource group {}", config.group);
        return Err(Error::invalid(message));
    }
    let mut search = Search {
        survey,
        inventory: &inventory,
        private_links: private_links(cloud).await?,
        config,
        live: survey.cloud_names(),
        orphaned_frontends: BTreeSet::new(),
        found: Vec::new(),
    };
    let mut addresses = BTreeSet::new();
    for balancer in &inventory.balancers {
        addresses.extend(search.load_balancer(balancer));
    }
    // An NSG entry goes before its public IP, whose address Azure then gives to others.
    let unused_ips: Vec<_> =
        inventory.public_ips.iter().filter(|ip| search.is_unused(ip)).collect();
    addresses.extend(unused_ips.iter().map(|ip| ip.ip_address.clone()));
    let nsg = match &config.security_group_id {
        Some(id) => cloud.arm.read(id).await?.unwrap_or_default(),
        None => Resource::default(),
    };
    search.nsg(&nsg, &addresses);
    for ip in unused_ips {
        let orphan = search.public_ip(ip).only_if(search.is_closed(&nsg, &ip.ip_address));
        search.found.push(orphan);
    }
    if let Some(id) = config.route_table_id.as_ref().filter(|_| !survey.cluster_cidrs.is_empty()) {
        let table = cloud.arm.read(id).await?.unwrap_or_default();
        for route in routes::stale(&table, &survey.route_request()) {
            search.found.push(search.route(route));
        }
    }
    let disks = resource_id(&config.subscription, &config.group, "Microsoft.Compute", "disks");
    match cloud.arm.list(&disks).await {
        Err(error) if error.kind() == ErrorKind::Denied => {
            tracing::warn!("disks were not searched: {error}");
        }
        disks => search.found.extend(disks?.iter().filter_map(|it| orphaned_disk(survey, it))),
    }
    Ok(search.found)
}

/// A deleted Service may have named any resource group, so the whole subscription is tried first.
async fn private_links(cloud: &Cloud) -> Result<Vec<Resource<PrivateLinkService>>> {
    const COLLECTION: &str = "privateLinkServices";
    let config = &cloud.config;
    let subscription = &config.network_subscription;
    let everywhere =
        format!("/subscriptions/{subscription}/providers/Microsoft.Network/{COLLECTION}");
    let usual = config.network_collection(&config.private_link_group, COLLECTION);
    for (scope, collection) in [("the subscription", &*everywhere), ("their group", &*usual)] {
        match cloud.arm.list_as(collection, Resource::parse).await {
            Err(error) if error.kind() == ErrorKind::Denied => {
                tracing::warn!("private link services were not searched in {scope}: {error}");
            }
            listed => return listed?.into_iter().collect(),
        }
    }
    Ok(Vec::new())
}

impl Search<'_> {
    /// Whether the name starts with the UID of a Service that no longer exists.
    fn is_dead(&self, name: &Name) -> bool {
        names::is_of_a_service(name) && !self.live.contains(names::owner(name).key())
    }

    /// A public IP without the cluster's tag is from an old release, and only its name marks it.
    fn is_unused(&self, ip: &Resource<PublicIp>) -> bool {
        let cluster = &self.config.cluster;
        let services = public_ip::holders(ip, cluster);
        let user = &ip.ip_configuration.id;
        let rest = ip.name.strip_prefix(&**cluster).and_then(|rest| rest.strip_prefix('-'));
        let is_ours = rest.is_some_and(names::is_of_a_service)
            || public_ip::CLUSTER.iter().any(|key| tags::find(&ip.tags, key).is_some());
        is_ours
            && !services.is_empty()
            && !services.iter().any(|name| self.survey.has_service(name))
            && ip.nat_gateway.id.is_empty()
            && (user.is_empty() || self.orphaned_frontends.contains(user))
    }

    fn public_ip(&self, ip: &Resource<PublicIp>) -> Orphan {
        let services = public_ip::holders(ip, &self.config.cluster).into_iter().map(String::from);
        let services = services.collect::<Vec<_>>().join(", ");
        let evidence =
            format!("it is tagged for {services}, which no longer exists, and is unused");
        let orphan = Az::new("network public-ip", &ip.id).delete("public IP", &evidence);
        orphan.only_if([is_detached(ip)])
    }

    /// A new Node may have the old one's name, pod CIDR and address, and so the very same route.
    fn route(&self, route: &Resource<Route>) -> Orphan {
        let az = Az::new("network route-table route", &route.id);
        let hop = &route.next_hop_ip_address;
        let query = format!("nextHopIpAddress == {}", literal(hop.as_str()));
        let orphan = az
            .delete("route", "it is within --cluster-cidr, and no Node has this pod CIDR")
            .only_if([az.check(&query, "its next hop has changed")]);
        self.only_if_free(orphan, hop)
    }

    /// Guards the orphan against a new user of a public or private address.
    fn only_if_free(&self, orphan: Orphan, address: &str) -> Orphan {
        let public = self.inventory.public_ips.iter().find(|ip| ip.ip_address == address);
        match (public, &self.config.vnet_id) {
            (Some(ip), _) => orphan.only_if([is_detached(ip)]),
            (None, Some(vnet)) => orphan.only_if([az::is_free(vnet, address)]),
            (None, None) => orphan.with_caution(format!(
                "{address} may be in use again, and the cloud config has no vnetName to check it in"
            )),
        }
    }
}

/// The address is compared too, since the public IP may have been recreated under its name.
fn is_detached(ip: &Resource<PublicIp>) -> OrphanCheck {
    let address = literal(Some(ip.ip_address.as_str()).filter(|address| !address.is_empty()));
    let query = format!("ipAddress == {address} && !ipConfiguration && !natGateway");
    Az::new("network public-ip", &ip.id).check(&query, &format!("{} is in use", ip.name))
}

/// No tag names a disk's cluster, so the resource group stands for it.
fn orphaned_disk(survey: &Survey, disk: &Value) -> Option<Orphan> {
    let created = parse_rfc3339(disk.text("properties/timeCreated")).ok().map(Into::into);
    let is_orphan = disk.tag("k8s-azure-created-by") == Some("kubernetes-azure-dd")
        && disk.filled("managedBy").is_none()
        && survey.lacks_volume(disk.id(), created);
    if !is_orphan {
        return None;
    }
    let evidence = "a disk driver created it in the cluster's resource group, it is detached, and \
                    no PersistentVolume of this cluster names it";
    let claim = disk.tag("kubernetes.io-created-for-pvc-namespace");
    let claim = claim.zip(disk.tag("kubernetes.io-created-for-pvc-name"));
    let orphan = Az::new("disk", &disk.id().into()).orphan("disk", evidence, "delete", &["--yes"]);
    Some(orphan.with_data(disk["properties"]["diskSizeGB"].as_u64(), created, claim))
}
