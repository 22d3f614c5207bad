//! What the account must look like for load balancers and routes to work.

use std::sync::Arc;

use cloud_api::Severity::{Problem, Warning};
use cloud_api::{Finding, Survey};

use super::Inventory;
use crate::account::{Account, Site};
use crate::instances::Machine;
use crate::load_balancers::groups::DEFAULT_RULE_QUOTA;
use crate::load_balancers::standing::connection_draining;
use crate::load_balancers::subnets::{self, Subnet};
use crate::load_balancers::{annotations, node_rules};
use crate::routes::PodRoutes;

const CLASSIC_QUOTA: usize = 20;
const NETWORK_QUOTA: usize = 50;
const ROUTE_QUOTA: usize = 50;

pub(super) async fn diagnose(account: &Arc<Account>, survey: &Survey) -> Vec<Finding> {
    let site = &account.site;
    let mut findings = vec![Finding::ok(
        "account",
        format!("cluster ID {} in {}, {}", site.cluster.id, site.vpc, site.region),
    )];
    match subnets::list(account).await {
        Ok(all) => findings.extend(of_subnets(site, &all)),
        Err(error) => findings.push(Finding::failure("subnets", &error)),
    }
    match Inventory::read(account, survey).await {
        Ok(inventory) => {
            findings.extend(
                inventory.machines.iter().flat_map(|machine| of_machine(site, &inventory, machine)),
            );
            findings.extend(of_quotas(&inventory));
            findings.extend(of_draining(survey, &inventory));
        }
        Err(error) => findings.push(Finding::failure("load balancers and security groups", &error)),
    }
    if !survey.cluster_cidrs.is_empty() {
        // A missing table shows in the dry run of the routes.
        for table in PodRoutes(account.clone()).cluster_tables().await.unwrap_or_default() {
            findings.push(Finding::quota(
                format!("routes in {}", table.id),
                table.routes.len(),
                ROUTE_QUOTA,
            ));
        }
    }
    findings
}

fn of_subnets(site: &Site, all: &[Subnet]) -> Vec<Finding> {
    let [public, internal] =
        [false, true].map(|internal| subnets::choose(site, all, &[], internal, &[]));
    let mut findings = Vec::new();
    for subnet in all {
        let verdict = |chosen: &cloud_api::Result<Vec<&Subnet>>, internal: bool| {
            let winner = chosen.iter().flatten().find(|chosen| chosen.zone == subnet.zone);
            match (subnets::objection(site, all, subnet, internal), winner) {
                (Some(objection), _) => format!("not chosen, as {objection}"),
                (None, _) if subnet.full => "not chosen, as it has too few free addresses".into(),
                (None, Some(Subnet { id, .. })) if *id != subnet.id => {
                    format!("not chosen, as {id} ranks higher by role tag, cluster tag or ID")
                }
                (None, _) => "chosen".to_owned(),
            }
        };
        let mut message = format!(
            "internet-facing: {}; internal: {}",
            verdict(&public, false),
            verdict(&internal, true)
        );
        if let Some(other) = site.cluster.rival(&subnet.tags) {
            message += &format!("; ours, though its legacy tag names {other}");
        }
        findings.push(Finding::ok(format!("{} in {}", subnet.id, subnet.zone), message));
    }
    // A private cluster has no use for an internet-facing load balancer.
    let remedy = "tag a subnet in each zone as the message says";
    findings.extend(
        public
            .err()
            .map(|error| Finding::new(Warning, "internet-facing load balancers", error, remedy)),
    );
    findings.extend(
        internal.err().map(|error| Finding::new(Problem, "all load balancers", error, remedy)),
    );
    findings
}

fn of_machine(site: &Site, inventory: &Inventory, machine: &Machine) -> Vec<Finding> {
    let (cluster, key, mut findings) = (&site.cluster, site.cluster.key(), Vec::new());
    let mut note = |severity, message: String, remedy: String| {
        findings.push(Finding::new(severity, &machine.id, message, remedy))
    };
    if machine.vpc != site.vpc {
        note(
            Problem,
            format!("it is in {}, not {}", machine.vpc, site.vpc),
            "correct VPC in the cloud config".into(),
        );
    }
    if !cluster.marks(&machine.tags) {
        note(
            Problem,
            "it lacks the cluster's tag, so it gets no traffic".into(),
            format!("tag it {key}=owned"),
        );
    }
    if let Some(other) = cluster.rival(&machine.tags) {
        note(
            Warning,
            format!("its cluster tags conflict: the legacy one names {other}"),
            "remove its KubernetesCluster tag".into(),
        );
    }
    let candidates = node_rules::candidates(cluster, &inventory.groups, machine);
    match (candidates.map(|ids| ids.len()), machine.groups.join(", ")) {
        (None, all) => {
            note(
                Problem,
                format!("its security group is ambiguous: none of {all} is tagged"),
                format!("tag one of them {key}=owned"),
            );
        }
        (Some(2..), all) => note(
            Warning,
            format!("several of its security groups ({all}) are tagged"),
            format!("keep {key} on the one that should get the rules"),
        ),
        _ => {}
    }
    findings
}

/// As in Go, a classic load balancer cuts a leaving Node's connections unless it is told not to.
fn of_draining(survey: &Survey, inventory: &Inventory) -> Vec<Finding> {
    let abrupt = survey.cluster.services.values().filter(|service| {
        inventory.classic.contains_key(&service.uid.cloud_name())
            && connection_draining(service).is_zero()
    });
    let finding = |service| {
        let message = "its classic load balancer cuts open connections when a Node leaves";
        let remedy = format!("annotate it with {}=true", annotations::DRAINING.name);
        Finding::new(Warning, format!("Service {service}"), message, remedy)
    };
    abrupt.map(finding).collect()
}

fn of_quotas(inventory: &Inventory) -> Vec<Finding> {
    let of_nodes = inventory
        .groups
        .values()
        .filter(|group| inventory.machines.iter().any(|m| m.groups.contains(&group.id)));
    let rules = of_nodes.map(|group| {
        Finding::quota(
            format!("inbound rules of {}", group.id),
            group.rules.len(),
            DEFAULT_RULE_QUOTA,
        )
    });
    let balancers = [
        Finding::quota("classic load balancers", inventory.classic.len(), CLASSIC_QUOTA),
        Finding::quota("network load balancers", inventory.network.len(), NETWORK_QUOTA),
    ];
    balancers.into_iter().chain(rules).collect()
}
