//! What ARM checks and fills in when a load balancer is written.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::document::{
    Outcome, Refused, children, children_mut, default, key, last, references, require, text, top,
};
use super::store::Store;

const FRONTENDS: &str = "frontendIPConfigurations";
const LISTS: [&str; 7] = [
    FRONTENDS,
    "backendAddressPools",
    "loadBalancingRules",
    "probes",
    "inboundNatRules",
    "inboundNatPools",
    "outboundRules",
];
const MAX_FRONTENDS: usize = 600;
const MAX_RULES: usize = 1500;

pub(super) fn accept(store: &Store, id: &str, old: &Value, new: &mut Value) -> Outcome {
    default(&mut new["sku"]["name"], "Basic");
    let mut own = BTreeSet::new();
    for kind in LISTS {
        for child in children_mut(new, kind) {
            child["id"] = format!("{id}/{kind}/{}", text(&child["name"])).into();
            default(&mut child["properties"], json!({}));
            let properties = child["properties"].as_object_mut().unwrap();
            properties.remove("loadBalancingRules");
            properties.remove("backendIPConfigurations");
            // A backend pool entry that represents a NIC is read-only.
            if let Some(Value::Array(entries)) = properties.get_mut("loadBalancerBackendAddresses")
            {
                entries.retain(|it| it["properties"]["networkInterfaceIPConfiguration"].is_null());
            }
            own.insert(key(child));
        }
        for gone in children(old, kind).iter().filter(|child| !own.contains(&key(child))) {
            let code = if kind == FRONTENDS {
                "FrontendIpConfigurationInUse"
            } else {
                "LoadBalancerBackendAddressPoolInUse"
            };
            require(
                !LISTS[..2].contains(&kind) || store.user_of(&key(gone)).is_none(),
                code,
                &key(gone),
            )?;
        }
    }
    let mut targets = Vec::new();
    references(&new["properties"], &mut targets);
    for target in targets.iter().filter(|target| target.contains("/loadbalancers/")) {
        require(own.contains(target), "InvalidResourceReference", target)?;
    }
    require(
        children(new, FRONTENDS).len() <= MAX_FRONTENDS,
        "FrontendIpConfigurationCountLimitReached",
        id,
    )?;
    require(
        children(new, "loadBalancingRules").len() <= MAX_RULES,
        "LoadBalancerRuleCountLimitReached",
        id,
    )?;
    require(
        children(old, FRONTENDS).is_empty() || !children(new, FRONTENDS).is_empty(),
        "LoadBalancerMustHaveFrontendIPConfiguration",
        id,
    )?;
    check_provisioned(store, id, new)?;
    frontends(store, id, old, new)?;
    rules(new)?;
    for probe in children_mut(new, "probes") {
        let (id, probe) = (key(probe), &mut probe["properties"]);
        let web = text(&probe["protocol"]).starts_with("Http");
        require(web || probe["protocol"] == "Tcp", "InvalidProbeProtocol", &id)?;
        require(matches!(probe["port"].as_u64(), Some(1..=65535)), "PortValueIsOutOfRange", &id)?;
        require(web != text(&probe["requestPath"]).is_empty(), "ProbeRequestPathIsInvalid", &id)?;
        default(&mut probe["intervalInSeconds"], 15);
        default(&mut probe["numberOfProbes"], 1);
        default(&mut probe["probeThreshold"], 1);
    }
    for pool in children_mut(new, "backendAddressPools") {
        let (mut addresses, id) = (BTreeSet::new(), key(pool));
        let on_pool = pool["properties"]["virtualNetwork"].is_object();
        for entry in children(pool, "loadBalancerBackendAddresses") {
            let entry = &entry["properties"];
            require(
                on_pool != entry["virtualNetwork"].is_object(),
                "IpBasedLbShouldHaveVnetPropertyEitherOnPoolOrBackendAddressLevel",
                &id,
            )?;
            require(addresses.insert(text(&entry["ipAddress"])), "DuplicateBackendAddress", &id)?;
        }
        require(
            addresses.is_empty() || store.user_of(&id).is_none(),
            "IpBasedPoolCannotHaveNicMembers",
            &id,
        )?;
    }
    Ok(())
}

/// A public IP or a backend's NIC in the `Failed` state blocks every write of the load balancer.
pub(super) fn check_provisioned(store: &Store, id: &str, balancer: &Value) -> Outcome {
    let ips =
        children(balancer, FRONTENDS).iter().map(|it| key(&it["properties"]["publicIPAddress"]));
    let inside = format!("{}/", id.to_lowercase());
    let is_member = |nic: &&Value| {
        let mut targets = Vec::new();
        references(&nic["properties"], &mut targets);
        targets.iter().any(|target| target.starts_with(&inside))
    };
    let has_failed = |it: &&Value| it["properties"]["provisioningState"] == "Failed";
    let mut ips = ips.filter_map(|ip| store.find(&ip));
    let nic = || store.all("networkInterfaces").filter(has_failed).find(is_member);
    let Some(failed) = ips.find(has_failed).or_else(nic) else { return Ok(()) };
    let message = format!(
        "Cannot proceed with operation because resource {} used by resource {id} is not in Succeeded state.",
        text(&failed["id"])
    );
    Err(Refused(400, "ReferencedResourceNotProvisioned", message))
}

fn address(holder: &Value) -> Option<IpAddr> {
    text(&holder["properties"]["privateIPAddress"]).parse().ok()
}

impl Store {
    /// The private IPs that NICs and frontends use, except those of the resource `except`.
    pub(super) fn private_addresses(&self, except: &str) -> BTreeSet<IpAddr> {
        let others = self.resources.values().filter(|other| key(other) != except.to_lowercase());
        let holders = others.flat_map(|other| {
            children(other, "ipConfigurations").iter().chain(children(other, FRONTENDS))
        });
        holders.filter_map(address).collect()
    }
}

fn frontends(store: &Store, id: &str, old: &Value, new: &mut Value) -> Outcome {
    let sku = text(&new["sku"]["name"]).to_owned();
    let mut taken = store.private_addresses(id);
    let reserved: BTreeSet<_> = children(old, FRONTENDS)
        .iter()
        .chain(children(new, FRONTENDS))
        .filter_map(address)
        .collect();
    let (mut public_ips, mut sides) = (BTreeSet::new(), BTreeSet::new());
    for frontend in children_mut(new, FRONTENDS) {
        let id = key(frontend);
        let before = children(old, FRONTENDS).iter().find(|before| key(before) == id);
        let properties = &mut frontend["properties"];
        default(&mut properties["privateIPAllocationMethod"], "Dynamic");
        let (public_ip, subnet) = (key(&properties["publicIPAddress"]), key(&properties["subnet"]));
        require(
            public_ip.is_empty() != subnet.is_empty(),
            "FrontendIPConfigurationHasNoSubnetOrPublicIP",
            &id,
        )?;
        sides.insert(subnet.is_empty());
        let target = store.find(if subnet.is_empty() { &public_ip } else { &subnet });
        require(
            target.is_some(),
            "InvalidResourceReference",
            &format!("{public_ip}{subnet}, named by {id}"),
        )?;
        let target = target.unwrap();
        if subnet.is_empty() {
            let unchanged =
                before.is_some_and(|b| key(&b["properties"]["publicIPAddress"]) == public_ip);
            properties["publicIPAddress"] = json!({ "id": target["id"] });
            require(
                text(&target["sku"]["name"]).eq_ignore_ascii_case(&sku),
                "PublicIPAndLBSkuDoNotMatch",
                &id,
            )?;
            require(
                unchanged || target["properties"]["provisioningState"] == "Succeeded",
                "ReferencedResourceNotProvisioned",
                &public_ip,
            )?;
            // A public IP has one `ipConfiguration`, whichever load balancer asks for it.
            let has_it = |other: &Value| {
                key(other) != top(&id)
                    && children(other, FRONTENDS)
                        .iter()
                        .any(|it| key(&it["properties"]["publicIPAddress"]) == public_ip)
            };
            let is_free = unchanged || !store.all("loadBalancers").any(has_it);
            require(
                is_free && public_ips.insert(public_ip),
                "PublicIPReferencedByMultipleIPConfigs",
                &id,
            )?;
            continue;
        }
        properties["subnet"] = json!({ "id": target["id"] });
        default(&mut properties["privateIPAddressVersion"], "IPv4");
        let v4 = properties["privateIPAddressVersion"] == "IPv4";
        let ranges = children(target, "addressPrefixes")
            .iter()
            .chain([&target["properties"]["addressPrefix"]]);
        let range =
            ranges.filter_map(|r| text(r).parse::<IpNet>().ok()).find(|r| r.addr().is_ipv4() == v4);
        require(range.is_some(), "SubnetHasNoPrefixOfThisVersion", &id)?;
        let range = range.unwrap();
        let ip = if properties["privateIPAllocationMethod"] == "Static" {
            text(&properties["privateIPAddress"]).parse().ok()
        } else {
            let free =
                || range.hosts().skip(4).find(|ip| !taken.contains(ip) && !reserved.contains(ip));
            before.and_then(address).filter(|ip| range.contains(ip)).or_else(free)
        };
        require(ip.is_some_and(|ip| range.contains(&ip)), "PrivateIPAddressNotInSubnet", &id)?;
        require(taken.insert(ip.unwrap()), "PrivateIPAddressIsAllocated", &id)?;
        properties["privateIPAddress"] = json!(ip);
    }
    require(sides.len() < 2, "LoadBalancerCannotMixPublicAndPrivateFrontends", id)
}

fn rules(new: &mut Value) -> Outcome {
    let (mut fronts, mut backs) = (BTreeSet::new(), BTreeSet::new());
    for rule in children_mut(new, "loadBalancingRules") {
        let (id, rule) = (key(rule), &mut rule["properties"]);
        let protocol = text(&rule["protocol"]).to_owned();
        require(
            ["Tcp", "Udp", "All"].contains(&protocol.as_str()),
            "InvalidTransportProtocol",
            &id,
        )?;
        let (frontend, pool) =
            (key(&rule["frontendIPConfiguration"]), key(&rule["backendAddressPool"]));
        let (port, backend_port) = (rule["frontendPort"].as_u64(), rule["backendPort"].as_u64());
        require(!frontend.is_empty() && port.is_some(), "RuleLacksFrontend", &id)?;
        require(
            protocol == "All" || (port > Some(0) && backend_port > Some(0)),
            "PortValueIsOutOfRange",
            &id,
        )?;
        let listed = rule["backendAddressPools"].get(0).map(key);
        require(listed.is_none_or(|listed| listed == pool), "RuleHasDifferentBackendPools", &id)?;
        rule["backendAddressPools"] = json!([rule["backendAddressPool"]]);
        default(&mut rule["loadDistribution"], "Default");
        default(&mut rule["idleTimeoutInMinutes"], 4);
        for switch in ["enableFloatingIP", "enableTcpReset", "disableOutboundSnat"] {
            default(&mut rule[switch], false);
        }
        require(
            matches!(rule["idleTimeoutInMinutes"].as_u64(), Some(4..=100)),
            "IdleTimeoutIsOutOfRange",
            &id,
        )?;
        require(
            fronts.insert((last(&frontend).to_owned(), protocol.clone(), port)),
            "RulesUseSameFrontendPort",
            &id,
        )?;
        let distinct =
            rule["enableFloatingIP"] == true || backs.insert((pool, protocol, backend_port));
        require(distinct, "RulesUseSameBackendPortProtocolAndPool", &id)?;
    }
    Ok(())
}
