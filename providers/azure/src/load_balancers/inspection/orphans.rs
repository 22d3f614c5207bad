//! Finds what Services, Nodes and PersistentVolumes that are gone have left in the subscription.

use std::collections::BTreeSet;

use azure_core::time::parse_rfc3339;
use cloud_api::{Error, Orphan, Result, Survey};
use serde_json::Value;

use crate::arm::{Json, resource_id, segment};
use crate::load_balancers::observe::Snapshot;
use crate::load_balancers::plan::{
    FRONTENDS, PROBES, RULES, frontend, names, public_ip, security_rule,
};
use crate::{Cloud, machines, resource_tags, routes};

const NO_SERVICE: &str = "it is named after a Service's UID, and no Service has that UID";

struct Search<'a> {
    survey: &'a Survey,
    snapshot: &'a Snapshot,
    live: BTreeSet<String>,
    /// The lower-cased IDs of the orphans so far.
    gone: BTreeSet<String>,
    found: Vec<Orphan>,
}

pub(super) async fn search(cloud: &Cloud, survey: &Survey) -> Result<Vec<Orphan>> {
    let (config, snapshot) = (&cloud.config, super::snapshot(cloud).await?);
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
        snapshot: &snapshot,
        live: survey.cloud_names(),
        gone: BTreeSet::new(),
        found: Vec::new(),
    };
    let mut addresses = BTreeSet::new();
    for balancer in snapshot.balancers.values() {
        addresses.extend(search.balancer(balancer));
    }
    // Security rules go before the addresses that they open, which Azure gives to others again.
    let unused_ips: Vec<_> =
        snapshot.public_ips().filter(|ip| search.is_unused(ip, &config.cluster)).collect();
    addresses.extend(unused_ips.iter().map(|ip| public_ip::address(ip)));
    snapshot.security_group.iter().for_each(|group| search.security_group(group, &addresses));
    for ip in unused_ips {
        let holders = public_ip::holders(ip, &config.cluster).join(", ");
        let evidence = format!(
            "its tags give it to {holders} of this cluster, which is gone, and nothing live uses it"
        );
        search.delete("public IP", ip, &evidence, &["network", "public-ip"]);
    }
    if let Some(id) = config.route_table_id.as_ref().filter(|_| !survey.cluster_cidrs.is_empty()) {
        for route in
            routes::stale(&cloud.arm.get(id).await?.unwrap_or_default(), &survey.route_request())
        {
            let evidence = "it lies in --cluster-cidr, and no Node has this pod range";
            search.delete("route", route, evidence, &["network", "route-table", "route"]);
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
    fn delete(&mut self, kind: &str, resource: &Value, evidence: &str, group: &[&str]) {
        let yes: &[&str] = if kind == "disk" { &["--yes"] } else { &[] };
        let command = [&["az"], group, &["delete", "--ids", resource.id()], yes].concat();
        self.found.push(Orphan::new(kind, resource.name(), evidence, &command));
        self.gone.insert(resource.id().to_lowercase());
    }

    fn is_dead(&self, resource: &Value) -> bool {
        names::is_of_a_service(resource.name())
            && !self.live.contains(&names::owner(resource.name()))
    }

    /// Returns the addresses of the frontends that go.
    fn balancer(&mut self, balancer: &Value) -> Vec<String> {
        let (rules, mut others): (Vec<_>, Vec<_>) =
            balancer.items(RULES).iter().partition(|rule| self.is_dead(rule));
        for list in ["outboundRules", "inboundNatRules", "inboundNatPools"] {
            others.extend(balancer.items(&format!("properties/{list}")));
        }
        let in_use = String::from_iter(others.iter().map(|rule| rule.to_string().to_lowercase()));
        let is_orphan = |child: &&Value| {
            self.is_dead(child) && !in_use.contains(&format!("{}\"", child.id().to_lowercase()))
        };
        let [probes, frontends] = [PROBES, FRONTENDS]
            .map(|list| Vec::from_iter(balancer.items(list).iter().filter(is_orphan)));
        // Azure keeps no load balancer without a frontend.
        if !frontends.is_empty() && frontends.len() == balancer.items(FRONTENDS).len() {
            self.delete(
                "load balancer",
                balancer,
                "each of its frontends is named after a Service that is gone",
                &["network", "lb"],
            );
            self.gone.extend(frontends.iter().map(|frontend| frontend.id().to_lowercase()));
        } else {
            for (kind, group, children) in [
                ("rule", "rule", &rules),
                ("probe", "probe", &probes),
                ("frontend", "frontend-ip", &frontends),
            ] {
                children.iter().for_each(|child| {
                    self.delete(kind, child, NO_SERVICE, &["network", "lb", group])
                });
            }
        }
        frontends.into_iter().filter_map(|child| frontend::address(self.snapshot, child)).collect()
    }

    /// An address without the cluster's tag is from an old release, and is ours only by its name.
    fn is_unused(&self, ip: &Value, cluster: &str) -> bool {
        let (holders, user) =
            (public_ip::holders(ip, cluster), ip.filled("properties/ipConfiguration/id"));
        let named_for = ip
            .name()
            .strip_prefix(cluster)
            .and_then(|rest| rest.strip_prefix('-'))
            .filter(|rest| names::is_of_a_service(rest));
        let is_ours = named_for.is_some()
            || public_ip::CLUSTER.iter().any(|key| resource_tags::get(ip, key).is_some());
        is_ours
            && !holders.is_empty()
            && !holders.iter().any(|name| self.survey.has_service(name))
            && ip.filled("properties/natGateway/id").is_none()
            && user.is_none_or(|id| self.gone.contains(&id.to_lowercase()))
    }

    /// Another cluster may share the group, so a rule counts only by the addresses that it opens.
    fn security_group(&mut self, group: &Value, addresses: &BTreeSet<String>) {
        let rules = group.items("properties/securityRules").iter();
        for rule in Vec::from_iter(
            rules.filter(|rule| security_rule::is_managed(rule) || self.is_dead(rule)),
        ) {
            let (dead, live): (Vec<_>, Vec<_>) = security_rule::destinations(rule)
                .into_iter()
                .partition(|address| addresses.contains(address));
            let evidence = format!("it opens {}, which no Service has", dead.join(", "));
            match (dead.len(), live.len()) {
                (0, _) => {}
                (_, 0) => {
                    self.delete("security rule", rule, &evidence, &["network", "nsg", "rule"])
                }
                _ => {
                    let update = [
                        "az",
                        "network",
                        "nsg",
                        "rule",
                        "update",
                        "--ids",
                        rule.id(),
                        "--destination-address-prefixes",
                    ];
                    let command: Vec<_> =
                        update.into_iter().chain(live.iter().map(String::as_str)).collect();
                    self.found.push(Orphan::new(
                        "part of a security rule",
                        rule.name(),
                        evidence,
                        &command,
                    ));
                }
            }
        }
    }

    /// A disk has no tag that names its cluster, so the resource group stands for that.
    fn disk(&mut self, disk: &Value) {
        let created = parse_rfc3339(disk.text("properties/timeCreated")).ok().map(Into::into);
        let by_a_driver =
            resource_tags::get(disk, "k8s-azure-created-by") == Some("kubernetes-azure-dd");
        if by_a_driver
            && disk.filled("managedBy").is_none()
            && self.survey.lacks_volume(disk.id(), created)
        {
            let evidence = "a disk driver made it in the cluster's resource group, it is detached, and no PersistentVolume of this cluster names it";
            self.delete("disk", disk, evidence, &["disk"]);
        }
    }
}
