//! Finds the machines of many Nodes in a few calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Error, Node, Result};
use tokio::time::Instant;

use super::locator::{Locator, is_ec2_name, is_instance_id};
use super::machine::{self, Machine};
use crate::account::{Account, Site};

/// For each Node its machine, or `None` if that is certainly gone.
pub(crate) async fn find(account: &Account, nodes: &[Arc<Node>]) -> Vec<Result<Option<Machine>>> {
    let Account { apis, site, instance_cache, .. } = account;
    let began = Instant::now();
    let locators: Vec<_> = nodes.iter().map(|node| Locator::of(node, &site.region)).collect();
    let mut ids = Vec::new();
    let mut names = Vec::new();
    let mut ips = Vec::new();
    for locator in locators.iter().flatten().cloned() {
        match locator {
            Locator::Id(id) => ids.push(id),
            Locator::PrivateName(name) => names.push(name),
            Locator::Fargate(ip) => ips.push(ip),
        }
    }
    let (by_id, named, tasks) = futures::join!(
        machine::by_id(apis, ids),
        machine::matching(apis, "private-dns-name", &names),
        machine::interfaces(apis, &site.vpc, &ips),
    );
    let by_name = named.map(|machines| {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        machines
            .into_iter()
            .filter(|machine| machine.state != "terminated")
            .for_each(|m| by_name.entry(m.private_name.clone()).or_default().push(m));
        by_name
    });
    let answer = |(node, locator): (&Arc<Node>, Result<Locator>)| match locator? {
        Locator::Id(id) => {
            let read = by_id.as_ref().map_err(Error::clone)?.get(&id);
            let listed = instance_cache.note(&id, read.cloned(), began);
            match listed.machine {
                Some(machine) => Ok((machine.state != "terminated").then(|| (*machine).clone())),
                None if !is_instance_id(&id) => Err(unknown(&node.name)),
                // A terminated instance stays listed for a while, and a new one may not be yet.
                None if listed.recheck.is_some() => {
                    Err(Error::transient(format!("EC2 does not list {id} yet")))
                }
                None => Ok(None),
            }
        }
        Locator::PrivateName(name) => {
            let namesakes = by_name.as_ref().map_err(Error::clone)?.get(&name);
            let chosen = choose(site, &name, namesakes.map_or(&[], Vec::as_slice))?;
            Ok(chosen.inspect(|machine| {
                drop(instance_cache.note(&machine.id, Some(machine.clone()), began))
            }))
        }
        Locator::Fargate(ip) => {
            let task = tasks.as_ref().map_err(Error::clone)?.iter().find(|task| task.id == ip);
            Ok(task.map(|task| task.clone().named(&node.name)))
        }
    };
    nodes.iter().zip(locators).map(answer).collect()
}

/// Private DNS names repeat across VPCs, so only instances with the cluster tag count.
fn choose(site: &Site, name: &str, namesakes: &[Machine]) -> Result<Option<Machine>> {
    let ours: Vec<_> = namesakes.iter().filter(|m| site.cluster.marks(&m.tags)).collect();
    match (ours.as_slice(), namesakes.iter().find(|machine| machine.vpc == site.vpc)) {
        ([one], _) => Ok(Some((*one).clone())),
        ([a, b, ..], _) => Err(Error::unready(format!(
            "the instances {} and {} are both named {name}",
            a.id, b.id
        ))),
        ([], Some(untagged)) => Err(Error::unready(format!(
            "the instance {} is named {name} but lacks the tag {}",
            untagged.id,
            site.cluster.key()
        ))),
        ([], None) if is_ec2_name(name, &site.region) => Ok(None),
        ([], None) => Err(unknown(name)),
    }
}

fn unknown(name: &str) -> Error {
    Error::unready(format!(
        "no instance has the ID or the private DNS name {name}; start the kubelet with --provider-id"
    ))
}
