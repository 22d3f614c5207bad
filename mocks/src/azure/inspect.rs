//! Lets the fault search inspect and tamper with the fake subscription.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::document::{both, children, children_mut, key, last, text};
use super::store::Store;
use super::{MockAzure, machines, network_id};
use crate::cloud::Balancer;
use crate::inspect::{Facts, Inspect, Paging, STRANGER, Tampering, cloud_name};

const GROUP: &str = "networkSecurityGroups/nsg";
const DESTINATIONS: &str = "destinationAddressPrefix";

/// A copy of the resources, with the counters from which names and addresses are made.
pub struct Saved(BTreeMap<String, Value>, u32, u32);

struct Reading<'a> {
    /// The resource that holds each IP address that Azure assigned.
    holders: BTreeMap<&'a str, &'a str>,
    facts: Facts,
}

fn short(id: &str) -> &str {
    id.split_once("/providers/").and_then(|(_, tail)| tail.split_once('/')).map_or(id, |t| t.1)
}

fn is_machine(path: &str) -> bool {
    path.starts_with("networkInterfaces") || path.starts_with("virtualMachine")
}

impl Reading<'_> {
    fn read(&mut self, path: &str, value: &Value) {
        let shown = match value {
            Value::Object(fields) => return self.read_fields(path, fields),
            Value::Array(items) => {
                return items.iter().for_each(|item| match item["name"].as_str() {
                    Some(name) => self.read(&format!("{path}/{name}"), item),
                    None => self.read(path, item),
                });
            }
            Value::Null => return,
            Value::String(text) => match self.holders.get(text.as_str()) {
                Some(holder) => format!("the address of {holder}"),
                None => short(text).to_lowercase(),
            },
            other => other.to_string(),
        };
        self.facts.insert(format!("{path} = {shown}"));
    }

    fn read_fields(&mut self, path: &str, fields: &serde_json::Map<String, Value>) {
        for (name, value) in fields {
            match name.as_str() {
                "etag" | "type" | "instanceView" => {}
                "id" if fields.contains_key("name") => {}
                // A VM's provisioning state reflects its last write, which may be anybody's.
                "provisioningState" if value != "Failed" || is_machine(path) => {}
                "priority" if path.contains("/k8s-azure-lb") => {}
                "properties" => self.read(path, value),
                "destinationAddressPrefixes" => self.read(&format!("{path}/{DESTINATIONS}"), value),
                _ => self.read(&format!("{path}/{name}"), value),
            }
        }
    }
}

impl Store {
    fn facts(&self) -> Facts {
        let public = self.all("publicIPAddresses").map(|ip| (ip, "ipAddress"));
        let frontends =
            self.all("loadBalancers").flat_map(|lb| children(lb, "frontendIPConfigurations"));
        let holders = public.chain(frontends.map(|frontend| (frontend, "privateIPAddress")));
        let holders = holders.filter_map(|(holder, field)| {
            Some((holder["properties"][field].as_str()?, text(&holder["name"])))
        });
        let mut reading = Reading { holders: holders.collect(), facts: Facts::new() };
        for resource in self.resources.values() {
            reading.read(&format!("{}: ", short(text(&resource["id"]))), resource);
        }
        reading.facts
    }

    /// Changes the resources of a type as another client would, bypassing all validation.
    fn rewrite(&mut self, kind: &str, edit: impl Fn(&mut Value)) {
        for old in self.all(kind).cloned().collect::<Vec<_>>() {
            let mut new = old.clone();
            edit(&mut new);
            if new != old {
                machines::mirror_interface(self, &new);
                self.put(text(&old["id"]), new, text(&old["properties"]["provisioningState"]));
            }
        }
    }
}

/// Empties each list called `name`, however deep it lies.
fn empty(value: &mut Value, name: &str) {
    match value {
        Value::Object(fields) => {
            fields.remove(name);
            fields.values_mut().for_each(|inner| empty(inner, name));
        }
        Value::Array(items) => items.iter_mut().for_each(|inner| empty(inner, name)),
        _ => {}
    }
}

fn set_destinations(rule: &mut Value, all: Vec<String>) {
    rule["properties"][DESTINATIONS] = Value::Null;
    *children_mut(rule, "destinationAddressPrefixes") = all.into_iter().map(Value::from).collect();
}

fn security_rule(name: &str, priority: usize, source: &str, to: &str, port: u16) -> Value {
    json!({ "name": name, "properties": {
        "protocol": "Tcp", "access": "Allow", "direction": "Inbound", "priority": priority,
        "sourceAddressPrefix": source, "sourcePortRange": "*",
        DESTINATIONS: to, "destinationPortRange": port.to_string(),
    }})
}

impl MockAzure {
    /// Makes a static public IP with these tags as somebody else would.
    pub fn public_ip(&self, name: &str, tags: Value) -> Value {
        let properties = json!({ "publicIPAllocationMethod": "Static" });
        let ip = json!({ "sku": { "name": "Standard" }, "tags": tags, "properties": properties });
        self.put(&format!("publicIPAddresses/{name}"), ip)
    }

    /// Gives the other cluster an internal frontend, a Node, and a public IP in a subscription that
    /// ours cannot see. Each is a destination of an NSG rule that either cluster might have
    /// created.
    fn plant_restricted_services(&self) {
        let subnet = json!({ "id": network_id("virtualNetworks/vnet/subnets/other") });
        let holder = |name, address| {
            json!([{ "name": name, "properties": { "subnet": subnet,
                "privateIPAllocationMethod": "Static", "privateIPAddress": address } }])
        };
        let (frontend, node, distant) = ("10.225.9.1", "10.225.9.2", "20.99.0.1");
        let properties = json!({ "frontendIPConfigurations": holder(STRANGER, frontend) });
        let balancer = json!({ "sku": { "name": "Standard" }, "properties": properties });
        self.put("loadBalancers/staging-internal", balancer);
        let properties = json!({ "ipConfigurations": holder("primary", node) });
        self.put("networkInterfaces/staging-nic", json!({ "properties": properties }));
        self.edit(GROUP, |group| {
            let rules = children_mut(group, "securityRules");
            for (n, (to, port)) in [(frontend, 80), (node, 31999), (distant, 80)].iter().enumerate()
            {
                let name = format!("k8s-azure-lb_allow_IPv4_{n:032x}");
                rules.push(security_rule(&name, 520 + n, "10.8.0.0/16", to, *port));
            }
            let mut deny = security_rule("k8s-azure-lb_deny-all_IPv4", 4095, "*", "", 0);
            for field in ["protocol", "destinationPortRange"] {
                deny["properties"][field] = "*".into();
            }
            deny["properties"]["access"] = "Deny".into();
            set_destinations(&mut deny, [frontend, node, distant].map(String::from).into());
            rules.push(deny);
        });
    }

    fn plant_outbound_rule(&self) {
        let ip = self.public_ip("outbound", json!({}));
        let child = |tail: &str| json!({ "id": network_id(&format!("loadBalancers/prod/{tail}")) });
        self.edit("loadBalancers/prod", |balancer| {
            balancer["properties"]["novelty"] = true.into();
            let frontend = json!({ "publicIPAddress": { "id": ip["id"] } });
            let rule = json!({
                "protocol": "All", "backendAddressPool": child("backendAddressPools/outbound"),
                "frontendIPConfigurations": [child("frontendIPConfigurations/outbound")],
            });
            for (list, properties) in [
                ("frontendIPConfigurations", frontend),
                ("backendAddressPools", json!({})),
                ("outboundRules", rule),
            ] {
                let item = json!({ "name": "outbound", "properties": properties });
                children_mut(balancer, list).push(item);
            }
        });
    }
}

impl Inspect for MockAzure {
    type Saved = Saved;

    fn save(&self) -> Saved {
        let mut state = self.state();
        Saved(state.store.resources.clone(), state.store.next(), state.launched)
    }

    fn restore(&self, Saved(resources, serial, launched): &Saved) {
        let mut state = self.state();
        state.store.resources = resources.clone();
        state.store.history.clear();
        (state.store.serial, state.launched) = (*serial, *launched);
    }

    fn facts(&self) -> Facts {
        self.state().store.facts()
    }

    fn fronts(&self, uid: &str) -> Vec<Balancer> {
        self.state().store.fronts(uid)
    }

    fn probe_range(&self) -> Option<IpNet> {
        None
    }

    fn plant(&self) {
        let tags =
            json!({ "k8s-azure-cluster-name": "staging", "k8s-azure-service": "default/web" });
        let ip = self.public_ip(&format!("staging-{STRANGER}"), tags.clone());
        self.public_ip("staging-unattached", tags);
        let frontend =
            json!({ "name": STRANGER, "properties": { "publicIPAddress": { "id": ip["id"] } } });
        let properties = json!({ "frontendIPConfigurations": [frontend] });
        let balancer = json!({ "sku": { "name": "Standard" }, "properties": properties });
        self.put("loadBalancers/staging", balancer);
        let address = text(&ip["properties"]["ipAddress"]);
        self.edit(GROUP, |group| {
            group["properties"]["novelty"] = true.into();
            let rules = children_mut(group, "securityRules");
            // Clusters that share an NSG also share the rules that have the same ports.
            for rule in rules.iter_mut().filter(|rule| rule["properties"]["access"] == "Allow") {
                set_destinations(rule, [both(rule, DESTINATIONS), vec![address.into()]].concat());
            }
            let older = format!("{STRANGER}-TCP-80-Internet");
            rules.push(security_rule(&older, 510, "Internet", address, 80));
            rules.push(security_rule("ssh", 511, "198.51.100.0/24", "*", 22));
        });
        if !self.get("loadBalancers/prod").is_null() {
            self.plant_outbound_rule();
            self.plant_restricted_services();
        }
        self.edit("routeTables/routes", |table| {
            table["properties"]["disableBgpRoutePropagation"] = true.into();
            for (name, to) in [("staging-node", "10.245.0.0/24"), ("firewall", "10.240.0.0/12")] {
                let route = json!({ "name": name, "properties": { "addressPrefix": to,
                    "nextHopType": "VirtualAppliance", "nextHopIpAddress": "10.225.0.4" } });
                children_mut(table, "routes").push(route);
            }
        });
    }

    fn tamper(&self, uid: &str, tampering: Tampering) {
        let (name, fronts) = (cloud_name(uid), self.fronts(uid));
        if tampering == Tampering::Litter {
            self.put(&format!("routeTables/{name}"), json!({}));
        }
        let store = &mut self.state().store;
        let mut keep = |kind, list, kept: &dyn Fn(&mut Value) -> bool| {
            store.rewrite(kind, |resource| children_mut(resource, list).retain_mut(kept));
        };
        match tampering {
            Tampering::DropListeners => keep("loadBalancers", "loadBalancingRules", &|rule| {
                !last(&key(rule)).starts_with(&name)
            }),
            Tampering::Close => keep("networkSecurityGroups", "securityRules", &|rule| {
                let mut left = both(rule, DESTINATIONS);
                left.retain(|to| fronts.iter().all(|front| front.address != *to));
                let allows = rule["properties"]["access"] == "Allow";
                if allows && left != both(rule, DESTINATIONS) {
                    set_destinations(rule, left);
                }
                !both(rule, DESTINATIONS).is_empty()
            }),
            Tampering::Open => keep("networkSecurityGroups", "securityRules", &|rule| {
                let only_ours = matches!(&both(rule, DESTINATIONS)[..], [to] if fronts.iter().any(|f| f.address == *to));
                if only_ours && rule["properties"]["access"] == "Allow" {
                    rule["properties"]["sourceAddressPrefix"] = "Internet".into();
                    children_mut(rule, "sourceAddressPrefixes").clear();
                }
                true
            }),
            Tampering::HarmStranger => {
                keep("networkSecurityGroups", "securityRules", &|rule| rule["name"] != "ssh")
            }
            Tampering::DropRoutes => keep("routeTables", "routes", &|route| {
                !text(&route["properties"]["addressPrefix"]).starts_with("10.244.")
            }),
            Tampering::DropMembers if !fronts.is_empty() => {
                for kind in ["virtualMachines", "networkInterfaces"] {
                    store.rewrite(kind, |it| empty(it, "loadBalancerBackendAddressPools"));
                }
                store.rewrite("loadBalancers", |it| empty(it, "loadBalancerBackendAddresses"));
            }
            Tampering::DropMembers | Tampering::Litter => {}
        }
    }

    fn set_paging(&self, paging: Paging) {
        self.state().page_size = paging.size(100);
    }
}
