//! Finds what Services, Nodes and PersistentVolumes that are gone have left in the subscription.

use std::collections::BTreeSet;

use azure_core::time::parse_rfc3339;
use cloud_api::{Error, Orphan, Result, Survey};
use serde_json::Value;

use super::Inventory;
use crate::arm::Json;
use crate::config::Config;
use crate::load_balancers::plan::{names, nsg, public_ip};
use crate::resource::id::{resource_id, segment};
use crate::resource::load_balancer::{Frontend, LoadBalancer};
use crate::resource::network::PublicIp;
use crate::resource::nsg::Nsg;
use crate::resource::{Id, Name, Resource, tags};
use crate::{Cloud, machines, routes};

const NO_SERVICE: &str = "it is named after a Service's UID, and no Service has that UID";

struct Search<'a> {
    survey: &'a Survey,
    inventory: &'a Inventory,
    config: &'a Config,
    live: BTreeSet<String>,
    /// The orphans so far.
    gone: BTreeSet<Id>,
    found: Vec<Orphan>,
}

pub(super) async fn search(cloud: &Cloud, survey: &Survey) -> Result<Vec<Orphan>> {
    let config = &cloud.config;
    let inventory = Inventory::read(cloud).await?;
    let ids = machines::locate(cloud, &survey.cluster.nodes).await;
    if !ids
        .iter()
        .flatten()
        .flatten()
        .any(|id| segment(id.as_str(), "resourceGroups").eq_ignore_ascii_case(&config.group))
    {
        return Err(Error::invalid(format!(
            "no Node's machine is in the resource group {}",
            config.group
        )));
    }
    let mut search = Search {
        survey,
        inventory: &inventory,
        config,
        live: survey.cloud_names(),
        gone: BTreeSet::new(),
        found: Vec::new(),
    };
    let mut addresses = BTreeSet::new();
    for balancer in &inventory.balancers {
        addresses.extend(search.balancer(balancer));
    }
    // Security rules go before the addresses that they open, which Azure gives to others again.
    let unused_ips: Vec<_> =
        inventory.public_ips.iter().filter(|ip| search.is_unused(ip, &config.cluster)).collect();
    addresses.extend(unused_ips.iter().map(|ip| ip.ip_address.clone()));
    if let Some(id) = &config.security_group_id {
        search.nsg(&cloud.arm.read(id).await?.unwrap_or_default(), &addresses);
    }
    for ip in unused_ips {
        let holders = public_ip::holders(ip, &config.cluster).into_iter().map(String::from);
        let holders = holders.collect::<Vec<_>>().join(", ");
        let evidence = format!(
            "its tags give it to {holders} of this cluster, which is gone, and nothing live uses it"
        );
        search.delete("public IP", &ip.id, &evidence, &["network", "public-ip"]);
    }
    if let Some(id) = config.route_table_id.as_ref().filter(|_| !survey.cluster_cidrs.is_empty()) {
        for route in
            routes::stale(&cloud.arm.read(id).await?.unwrap_or_default(), &survey.route_request())
        {
            let evidence = "it lies in --cluster-cidr, and no Node has this pod range";
            search.delete("route", &route.id, evidence, &["network", "route-table", "route"]);
        }
    }
    let disks = resource_id(&config.subscription, &config.group, "Microsoft.Compute", "disks");
    match cloud.arm.list(&disks).await {
        Err(error) if error.kind() == cloud_api::ErrorKind::Denied => {
            tracing::warn!("disks were not searched: {error}")
        }
        disks => disks?.iter().for_each(|disk| search.disk(disk)),
    }
    Ok(search.found)
}

impl Search<'_> {
    fn delete(&mut self, kind: &str, id: &Id, evidence: &str, group: &[&str]) {
        let yes: &[&str] = if kind == "disk" { &["--yes"] } else { &[] };
        let command = [&["az"], group, &["delete", "--ids", id], yes].concat();
        self.found.push(Orphan::new(kind, id.last(), evidence, &command));
        self.gone.insert(id.clone());
    }

    fn is_dead(&self, name: &Name) -> bool {
        names::is_of_a_service(name) && !self.live.contains(names::owner(name).key())
    }

    /// Returns the addresses of the frontends that go.
    fn balancer(&mut self, balancer: &Resource<LoadBalancer>) -> Vec<String> {
        let (rules, live): (Vec<_>, Vec<_>) =
            balancer.rules.iter().partition(|it| self.is_dead(&it.name));
        let probes = balancer.probes.iter().filter(|probe| {
            self.is_dead(&probe.name) && live.iter().all(|rule| rule.probe.id != probe.id)
        });
        let probes: Vec<_> = probes.map(|probe| &probe.id).collect();
        let frontends = balancer.frontends.iter().filter(|frontend| {
            self.is_dead(&frontend.name)
                && balancer.users_of(&frontend.name).all(|it| self.is_dead(it))
        });
        let frontends: Vec<_> = frontends.collect();
        // Azure keeps no load balancer without a frontend.
        if !frontends.is_empty() && frontends.len() == balancer.frontends.iter().len() {
            let evidence = "each of its frontends is named after a Service that is gone";
            self.delete("load balancer", &balancer.id, evidence, &["network", "lb"]);
            self.gone.extend(frontends.iter().map(|frontend| frontend.id.clone()));
        } else {
            for (kind, group, ids) in [
                ("rule", "rule", rules.iter().map(|rule| &rule.id).collect()),
                ("probe", "probe", probes),
                (
                    "frontend",
                    "frontend-ip",
                    frontends.iter().map(|frontend| &frontend.id).collect(),
                ),
            ] {
                for id in ids {
                    self.delete(kind, id, NO_SERVICE, &["network", "lb", group]);
                }
            }
            self.local_pools(balancer);
        }
        frontends.into_iter().map(|frontend| self.address(frontend)).collect()
    }

    /// Go leaves the pools of a `Local` Service behind when the Service is deleted.
    fn local_pools(&mut self, balancer: &LoadBalancer) {
        let services = self.survey.cluster.services.values();
        let live: BTreeSet<_> = services.flat_map(|service| names::local_pools(service)).collect();
        for pool in balancer.pools.iter() {
            if names::may_be_local_pool(self.config, pool)
                && !live.contains(&pool.name)
                && balancer.users_of_pool(&pool.name).all(|rule| self.is_dead(rule))
            {
                let evidence = "it is named like the pool of a Local Service, no Service has that \
                                name, and no live rule uses it";
                self.delete("backend pool", &pool.id, evidence, &["network", "lb", "address-pool"]);
            }
        }
    }

    fn address(&self, frontend: &Frontend) -> String {
        let public = self.inventory.public_ips.iter().find(|ip| ip.id == frontend.public_ip.id);
        public.map_or(&frontend.private_ip, |ip| &ip.ip_address).clone()
    }

    /// An address without the cluster's tag is from an old release, and is ours only by its name.
    fn is_unused(&self, ip: &Resource<PublicIp>, cluster: &str) -> bool {
        let holders = public_ip::holders(ip, cluster);
        let user = &ip.ip_configuration.id;
        let rest = ip.name.strip_prefix(cluster).and_then(|rest| rest.strip_prefix('-'));
        let is_ours = rest.is_some_and(names::is_of_a_service)
            || public_ip::CLUSTER.iter().any(|key| tags::find(&ip.tags, key).is_some());
        is_ours
            && !holders.is_empty()
            && !holders.iter().any(|name| self.survey.has_service(name))
            && ip.nat_gateway.id.is_empty()
            && (user.is_empty() || self.gone.contains(user))
    }

    /// Another cluster may share the NSG, so a rule counts only by the addresses that it opens.
    fn nsg(&mut self, nsg: &Resource<Nsg>, addresses: &BTreeSet<String>) {
        for rule in nsg.rules.iter() {
            let (dead, live): (Vec<_>, Vec<_>) =
                rule.destinations().into_iter().partition(|address| addresses.contains(address));
            if dead.is_empty() || !(nsg::is_managed(rule) || self.is_dead(&rule.name)) {
                continue;
            }
            let evidence = format!("it opens {}, which no Service has", dead.join(", "));
            if live.is_empty() {
                self.delete("security rule", &rule.id, &evidence, &["network", "nsg", "rule"]);
                continue;
            }
            let mut command = vec!["az", "network", "nsg", "rule", "update", "--ids", &rule.id];
            command.push("--destination-address-prefixes");
            command.extend(live.iter().map(String::as_str));
            self.found.push(Orphan::new(
                "part of a security rule",
                rule.name.clone(),
                evidence,
                &command,
            ));
        }
    }

    /// A disk has no tag that names its cluster, so the resource group stands for that.
    fn disk(&mut self, disk: &Value) {
        let created = parse_rfc3339(disk.text("properties/timeCreated")).ok().map(Into::into);
        let by_a_driver = disk.tag("k8s-azure-created-by") == Some("kubernetes-azure-dd");
        if by_a_driver
            && disk.filled("managedBy").is_none()
            && self.survey.lacks_volume(disk.id(), created)
        {
            let evidence = "a disk driver made it in the cluster's resource group, it is detached, and no PersistentVolume of this cluster names it";
            self.delete("disk", &disk.id().into(), evidence, &["disk"]);
        }
    }
}
