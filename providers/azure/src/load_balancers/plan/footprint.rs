//! What each Service occupies in the cloud, which tells whose a shared security rule is.

use std::collections::{BTreeMap, BTreeSet};

use super::{FRONTENDS, Facts, RULES, Side, frontend, names, public_ip, rule};
use crate::arm::Json;

#[derive(Clone, Debug, Default)]
pub(crate) struct Footprint {
    pub sides: BTreeSet<Side>,
    pub addresses: BTreeSet<String>,
    /// The protocols and ports of its rules that keep the frontend's address as destination.
    pub ports: BTreeSet<(String, u64)>,
    /// Those of its rules that send to node ports.
    pub node_ports: BTreeSet<(String, u64)>,
    /// The IDs of the public IPs whose tags list it.
    pub public_ips: Vec<String>,
}

/// By the prefix of the names. Services that the cluster does not list have one too, and so do
/// other people's frontends.
pub(crate) type Footprints = BTreeMap<String, Footprint>;

pub(crate) fn survey(facts: Facts) -> Footprints {
    let mut all = Footprints::new();
    for side in Side::BOTH {
        let Some(balancer) = facts.snapshot.balancer(side) else { continue };
        let mut addresses = BTreeMap::new();
        for frontend in balancer.items(FRONTENDS) {
            let address = frontend::address(facts.snapshot, frontend);
            let footprint = all.entry(names::owner(frontend.name())).or_default();
            footprint.sides.insert(side);
            footprint.addresses.extend(address.clone());
            addresses.insert(frontend.name().to_lowercase(), address);
        }
        for rule in balancer.items(RULES) {
            let footprint = all.entry(names::owner(rule.name())).or_default();
            let address = addresses.get(&rule::frontend_name(rule).to_lowercase());
            footprint.sides.insert(side);
            footprint.addresses.extend(address.cloned().flatten());
            let rule = rule.at("properties");
            let protocol = rule.text("protocol").to_lowercase();
            footprint.ports.insert((protocol.clone(), rule.number("frontendPort")));
            if !rule.flag("enableFloatingIP") && rule.number("backendPort") > 0 {
                footprint.node_ports.insert((protocol, rule.number("backendPort")));
            }
        }
    }
    let mut prefixes = BTreeMap::<String, Vec<String>>::new();
    for service in facts.cluster.services.values() {
        let prefix = service.uid.cloud_name();
        let status = service.ingress.iter().map(ToString::to_string);
        all.entry(prefix.clone()).or_default().addresses.extend(status);
        prefixes.entry(service.to_string().to_lowercase()).or_default().push(prefix);
    }
    for ip in facts.snapshot.public_ips() {
        let holders = public_ip::holders(ip, &facts.config.cluster);
        for prefix in holders.iter().filter_map(|name| prefixes.get(&name.to_lowercase())).flatten()
        {
            let footprint = all.entry(prefix.clone()).or_default();
            footprint.addresses.insert(public_ip::address(ip));
            footprint.public_ips.push(ip.id().to_owned());
        }
    }
    all
}
