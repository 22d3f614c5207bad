//! The NSG entries of orphaned addresses.
//!
//! Services with the same sources and ports share a rule, and so can other clusters. So an entry
//! is identified by its destination alone, and a command never replaces the list of destinations.

use std::collections::BTreeSet;
use std::net::IpAddr;

use cloud_api::OrphanCheck;

use super::Search;
use super::az::{Az, literal};
use crate::load_balancers::plan::nsg::is_managed;
use crate::resource::Resource;
use crate::resource::nsg::{Nsg, SecurityRule};

impl Search<'_> {
    pub(super) fn nsg(&mut self, nsg: &Nsg, addresses: &BTreeSet<String>) {
        for rule in nsg.rules.iter() {
            let all = rule.destinations();
            let dead: Vec<_> = all.intersection(addresses).map(String::as_str).collect();
            if dead.is_empty() || !self.is_ours(rule) {
                continue;
            }
            let az = Az::new("network nsg rule", &rule.id);
            let evidence = format!("it applies to {}, which no Service has", dead.join(", "));
            let orphan = if dead.len() == all.len() {
                az.delete("security rule", &evidence)
            } else {
                let indexes = indexes_from_last(&rule.destination_address_prefixes, addresses);
                let remove =
                    indexes.iter().map(|it| ["--remove", "destinationAddressPrefixes", it]);
                let options: Vec<_> = remove.flatten().collect();
                az.orphan("part of a security rule", &evidence, "update", &options)
            };
            let mut orphan = dead.iter().fold(orphan, |it, address| self.only_if_free(it, address));
            // This check is the last, to leave the least time for a change before the command.
            orphan.checks.push(az.check(&same_destinations(rule), "its destinations have changed"));
            self.found.push(orphan);
        }
    }

    /// Passes once the entries for `address` are gone. Without its public IP, a later search could
    /// not tell whose they are.
    pub(super) fn is_closed(&self, nsg: &Resource<Nsg>, address: &str) -> Option<OrphanCheck> {
        let rules = nsg.rules.iter().filter(|it| self.is_ours(it));
        let rules = rules.filter(|rule| rule.destinations().contains(address));
        let names: Vec<_> = rules.map(|rule| &*rule.name).collect();
        if names.is_empty() {
            return None;
        }
        let query = format!(
            "!contains(securityRules[?contains({}, name)]\
             .[destinationAddressPrefix, destinationAddressPrefixes][][], {})",
            literal(names),
            literal(address)
        );
        let otherwise = format!("a security rule still names {address}");
        Some(Az::new("network nsg", &nsg.id).check(&query, &otherwise))
    }

    fn is_ours(&self, rule: &Resource<SecurityRule>) -> bool {
        is_managed(rule) || self.is_dead(&rule.name)
    }
}

/// `az` removes by index, one at a time, so the last goes first.
fn indexes_from_last(list: &[String], addresses: &BTreeSet<String>) -> Vec<String> {
    let is_listed =
        |text: &str| text.parse::<IpAddr>().is_ok_and(|ip| addresses.contains(&ip.to_string()));
    let listed = list.iter().enumerate().rev().filter(|(_, text)| is_listed(text));
    listed.map(|(index, _)| index.to_string()).collect()
}

fn same_destinations(rule: &SecurityRule) -> String {
    match &rule.destination_address_prefixes[..] {
        [] => format!("destinationAddressPrefix == {}", literal(&*rule.destination_address_prefix)),
        list => format!("destinationAddressPrefixes == {}", literal(list)),
    }
}
