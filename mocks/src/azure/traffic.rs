//! The fake as clients and users see it: which backends are reachable, and what is left over.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde_json::Value;

use super::document::{both, children, key, last, list, references, text};
use super::store::Store;
use crate::cloud::{Balancer, Listener};
use crate::inspect::cloud_name;

fn of_a_service(name: &str) -> bool {
    name.split('-').any(|part| part.len() == 32 && part.starts_with('a'))
}

impl Store {
    /// Each IP configuration of each machine, with its Node's name.
    fn configurations(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.all("networkInterfaces").flat_map(|interface| {
            let machine = self.find(&key(&interface["properties"]["virtualMachine"]));
            let name = machine
                .map_or("", |machine| text(&machine["properties"]["osProfile"]["computerName"]));
            children(interface, "ipConfigurations").iter().map(move |c| (name, &c["properties"]))
        })
    }

    /// The addresses of a pool's members, by Node name.
    pub(super) fn members(&self, pool_id: &str) -> BTreeMap<String, String> {
        let listed = self.admin_states(pool_id);
        let inside = self.configurations().filter(|(_, c)| {
            list(&c["loadBalancerBackendAddressPools"]).iter().any(|pool| key(pool) == pool_id)
                || listed.contains_key(text(&c["privateIPAddress"]))
        });
        inside.map(|(name, c)| (name.to_owned(), text(&c["privateIPAddress"]).to_owned())).collect()
    }

    /// The `adminState` of each address that the pool lists.
    pub(super) fn admin_states(&self, pool_id: &str) -> BTreeMap<&str, &str> {
        let pool = self.find(pool_id).into_iter();
        let entries = pool.flat_map(|pool| children(pool, "loadBalancerBackendAddresses"));
        let entries = entries.map(|entry| &entry["properties"]);
        entries
            .filter_map(|it| {
                Some((it["ipAddress"].as_str()?, it["adminState"].as_str().unwrap_or("None")))
            })
            .collect()
    }

    /// The names of the Nodes whose machines do not run.
    pub(super) fn stopped(&self) -> BTreeSet<&str> {
        let machines = self.all("virtualMachines").map(|machine| &machine["properties"]);
        machines
            .filter(|m| m["instanceView"]["statuses"][1]["code"] != "PowerState/running")
            .map(|m| text(&m["osProfile"]["computerName"]))
            .collect()
    }

    pub(super) fn address(&self, frontend: &Value) -> String {
        let public = self.find(&key(&frontend["properties"]["publicIPAddress"]));
        text(public.map_or(
            &frontend["properties"]["privateIPAddress"],
            |ip| &ip["properties"]["ipAddress"],
        ))
        .into()
    }

    pub(super) fn security_rules(&self) -> Vec<&Value> {
        let mut rules: Vec<_> =
            self.all("networkSecurityGroups").flat_map(|g| children(g, "securityRules")).collect();
        rules.sort_by_key(|rule| rule["properties"]["priority"].as_u64());
        rules
    }

    /// The sources that reach the destination. Azure's default rules admit the virtual network.
    fn sources(
        &self,
        protocol: &str,
        destination: &str,
        port: u64,
        internal: bool,
    ) -> BTreeSet<String> {
        let mut sources = BTreeSet::new();
        for rule in self.security_rules() {
            let has = |field, value: &str| both(rule, field).iter().any(|v| v == value || v == "*");
            let same = [protocol, "*"].contains(&text(&rule["properties"]["protocol"]));
            if same
                && has("destinationAddressPrefix", destination)
                && has("destinationPortRange", &port.to_string())
            {
                if rule["properties"]["access"] == "Deny" {
                    return sources;
                }
                let named = |source: String| {
                    if source == "Internet" || source == "*" { "0.0.0.0/0".into() } else { source }
                };
                sources.extend(both(rule, "sourceAddressPrefix").into_iter().map(named));
            }
        }
        if internal && sources.is_empty() {
            sources.insert("VirtualNetwork".into());
        }
        sources
    }

    /// A load balancer that is being deleted serves until its operation has ended.
    pub(super) fn rules_of<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a Value> {
        let balancers = self.all("loadBalancers");
        let rules = balancers.flat_map(|balancer| children(balancer, "loadBalancingRules"));
        rules.filter(move |rule| text(&rule["name"]).starts_with(prefix))
    }

    pub(super) fn fronts(&self, uid: &str) -> Vec<Balancer> {
        let mut found = Vec::<Balancer>::new();
        let stopped = self.stopped();
        for rule in self.rules_of(&cloud_name(uid)).map(|rule| &rule["properties"]) {
            let frontend = self.find(&key(&rule["frontendIPConfiguration"])).unwrap();
            let (address, internal) =
                (self.address(frontend), frontend["properties"]["subnet"].is_object());
            if found.iter().all(|front| front.address != address) {
                found.push(Balancer { address: address.clone(), internal, ..Balancer::default() });
            }
            let balancer = found.iter_mut().find(|front| front.address == address).unwrap();
            let sources = |to: &str| {
                self.sources(
                    text(&rule["protocol"]),
                    to,
                    rule["backendPort"].as_u64().unwrap_or(0),
                    internal,
                )
            };
            let floating = rule["enableFloatingIP"] == true;
            let mut listener = Listener::default();
            listener.sources.extend(floating.then(|| sources(&address)).into_iter().flatten());
            let pool = key(&rule["backendAddressPool"]);
            let admin_states = self.admin_states(&pool);
            for (name, ip) in self.members(&pool) {
                if admin_states.get(ip.as_str()) == Some(&"Down") {
                    continue;
                }
                let admitted = sources(if floating { &address } else { &ip });
                if !admitted.is_empty() && !stopped.contains(name.as_str()) {
                    listener.reachable.insert(name.clone());
                }
                listener.sources.extend(admitted);
                listener.members.insert(name);
            }
            balancer.listeners.insert(rule["frontendPort"].as_u64().unwrap() as u16, listener);
        }
        found
    }

    pub(super) fn routes(&self) -> BTreeMap<String, String> {
        let routes = self
            .all("routeTables")
            .flat_map(|table| children(table, "routes"))
            .map(|r| &r["properties"]);
        let entry = |route: &Value| {
            let hop = self
                .configurations()
                .find(|(_, c)| c["privateIPAddress"] == route["nextHopIpAddress"]);
            (text(&route["addressPrefix"]).to_owned(), hop.map_or("", |(name, _)| name).to_owned())
        };
        routes.filter(|route| route["nextHopType"] == "VirtualAppliance").map(entry).collect()
    }

    pub(super) fn leftovers(&self) -> Vec<String> {
        let mut left = Vec::new();
        for resource in self.resources.values() {
            let (kind, name) = (last(text(&resource["type"])), text(&resource["name"]));
            let tagged = ["k8s-azure-service", "service", "k8s-azure-owner-service"]
                .iter()
                .any(|tag| !text(&resource["tags"][tag]).is_empty());
            let frontends = children(resource, "frontendIPConfigurations");
            if tagged
                || (kind == "loadBalancers"
                    && frontends.iter().all(|f| of_a_service(text(&f["name"]))))
            {
                left.push(format!("{kind} {name}"));
            }
            for list in
                ["frontendIPConfigurations", "loadBalancingRules", "probes", "securityRules"]
            {
                let names = children(resource, list).iter().map(|child| text(&child["name"]));
                let ours = |name: &&str| {
                    of_a_service(name)
                        || ["k8s-azure-lb", "shared-", "cluster-service"]
                            .iter()
                            .any(|p| name.starts_with(p))
                };
                left.extend(names.filter(ours).map(|name| format!("{list} {name}")));
            }
            let mut targets = Vec::new();
            references(&resource["properties"], &mut targets);
            let dangling = targets
                .iter()
                .filter(|id| id.contains("/backendaddresspools/") && self.find(id).is_none());
            left.extend(dangling.map(|pool| format!("{name} in {pool}")));
        }
        left
    }

    pub(super) fn describe(&self) -> String {
        let mut out = String::new();
        for balancer in self.all("loadBalancers") {
            writeln!(out, "load balancer {}", text(&balancer["name"])).unwrap();
            for frontend in children(balancer, "frontendIPConfigurations") {
                writeln!(out, "  frontend {}", self.address(frontend)).unwrap();
                for rule in
                    children(balancer, "loadBalancingRules").iter().map(|rule| &rule["properties"])
                {
                    if key(&rule["frontendIPConfiguration"]) == key(frontend) {
                        let (protocol, distribution) =
                            (text(&rule["protocol"]), text(&rule["loadDistribution"]));
                        writeln!(
                            out,
                            "    rule {protocol} {}, loadDistribution {distribution}",
                            rule["frontendPort"]
                        )
                        .unwrap();
                    }
                }
            }
            for pool in children(balancer, "backendAddressPools") {
                let members = Vec::from_iter(self.members(&key(pool)).into_keys());
                writeln!(out, "  pool {}: {}", text(&pool["name"]), members.join(", ")).unwrap();
            }
        }
        for (index, rule) in self.security_rules().into_iter().enumerate() {
            let [from, to, ports] =
                ["sourceAddressPrefix", "destinationAddressPrefix", "destinationPortRange"]
                    .map(|f| both(rule, f).join(", "));
            let (access, protocol) = (
                text(&rule["properties"]["access"]).to_lowercase(),
                text(&rule["properties"]["protocol"]),
            );
            let heading = if index == 0 { "security group\n" } else { "" };
            writeln!(out, "{heading}  {access} {protocol} {ports} from {from} to {to}").unwrap();
        }
        out
    }
}
