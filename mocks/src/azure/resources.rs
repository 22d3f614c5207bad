//! What ARM checks and fills in when a resource is written.

use std::collections::BTreeSet;

use ipnet::IpNet;
use serde_json::{Value, json};

use super::balancers;
use super::document::{
    Outcome, both, children, children_mut, default, full_type, key, list, references, require, text,
};
use super::store::Store;

const MAX_SECURITY_RULES: usize = 1000;
const MAX_ROUTES: usize = 400;

/// Turns `new` into what is stored. `None` if the fake cannot write this type.
pub(super) fn accept(store: &mut Store, id: &str, new: &mut Value) -> Option<Outcome> {
    let old = store.find(id).cloned().unwrap_or_default();
    let kind = full_type(id).to_lowercase();
    default(&mut new["properties"], json!({}));
    if let Err(refused) = common(id, &old, new) {
        return Some(Err(refused));
    }
    let outcome = match kind.split_once('/')?.1 {
        "loadbalancers" => balancers::accept(store, id, &old, new),
        "publicipaddresses" => public_ip(store, id, &old, new),
        "networksecuritygroups" => security_group(new),
        "routetables" => route_table(new),
        "privatelinkservices" => private_link(store, id, &old, new),
        "virtualnetworks" => Ok(()),
        "networkinterfaces" => {
            require(!children(new, "ipConfigurations").is_empty(), "NicMustHaveIpConfiguration", id)
        }
        "virtualmachinescalesets" if old["extendedLocation"] != new["extendedLocation"] => {
            require(false, "InvalidExtendedLocation", id)
        }
        "virtualmachinescalesets" => {
            patch_profile(&old, new, "/properties/virtualMachineProfile/networkProfile")
        }
        "virtualmachinescalesets/virtualmachines" => {
            patch_profile(&old, new, "/properties/networkProfileConfiguration")
        }
        _ => return None,
    };
    Some(outcome.and_then(|()| linked(store, id, new)))
}

fn common(id: &str, old: &Value, new: &Value) -> Outcome {
    let fits = |name: &str| {
        (1..=80).contains(&name.len())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !name.ends_with(['.', '-'])
    };
    require(fits(super::document::last(id)), "InvalidResourceName", id)?;
    require(id.matches('/').count() > 8 || new["location"].is_string(), "LocationRequired", id)?;
    require(
        old.is_null()
            || id.contains("Microsoft.Compute")
            || old["zones"] == new["zones"]
            || list(&new["zones"]) == list(&old["zones"]),
        "ResourceAvailabilityZonesCannotBeModified",
        id,
    )?;
    for items in
        new["properties"].as_object().into_iter().flat_map(|properties| properties.values())
    {
        let mut seen = BTreeSet::new();
        for name in list(items).iter().filter_map(|child| child["name"].as_str()) {
            require(fits(name), "InvalidResourceName", name)?;
            require(seen.insert(name.to_lowercase()), "DuplicateResourceName", name)?;
        }
    }
    Ok(())
}

/// All that the resource refers to outside itself must exist.
fn linked(store: &Store, id: &str, new: &Value) -> Outcome {
    let mut targets = Vec::new();
    references(&new["properties"], &mut targets);
    let mut outside =
        targets.iter().filter(|target| !target.starts_with(&format!("{}/", id.to_lowercase())));
    outside.try_for_each(|target| {
        require(store.find(target).is_some(), "InvalidResourceReference", target)
    })
}

fn public_ip(store: &mut Store, id: &str, old: &Value, new: &mut Value) -> Outcome {
    default(&mut new["sku"]["name"], "Basic");
    let standard = text(&new["sku"]["name"]).eq_ignore_ascii_case("Standard");
    let properties = &mut new["properties"];
    properties.as_object_mut().unwrap().remove("ipConfiguration");
    require(
        !standard || properties["publicIPAllocationMethod"] == "Static",
        "StandardPublicIPMustBeStatic",
        id,
    )?;
    default(&mut properties["publicIPAddressVersion"], "IPv4");
    default(&mut properties["idleTimeoutInMinutes"], 4);
    default(&mut properties["ipTags"], json!([]));
    let version = &old["properties"]["publicIPAddressVersion"];
    require(
        version.is_null() || *version == properties["publicIPAddressVersion"],
        "PublicIPVersionCannotChange",
        id,
    )?;
    let label = properties["dnsSettings"]["domainNameLabel"].as_str().map(str::to_owned);
    if let Some(label) = label {
        let has_it = |other: &Value| {
            other["properties"]["dnsSettings"]["domainNameLabel"] == label
                && key(other) != id.to_lowercase()
        };
        require(!store.all("publicIPAddresses").any(has_it), "DnsRecordInUse", &label)?;
        properties["dnsSettings"]["fqdn"] =
            format!("{label}.{}.cloudapp.azure.com", super::REGION).into();
    } else {
        properties.as_object_mut().unwrap().remove("dnsSettings");
    }
    let n = store.next();
    let fresh = match properties["publicIPAddressVersion"] == "IPv4" {
        true => format!("20.{}.{}.{}", 50 + n / 62_500, n / 250 % 250, 1 + n % 250),
        false => format!("2603:1020::{n:x}"),
    };
    properties["ipAddress"] = old["properties"]["ipAddress"].as_str().unwrap_or(&fresh).into();
    Ok(())
}

fn security_group(new: &mut Value) -> Outcome {
    let rules = children_mut(new, "securityRules");
    require(
        rules.len() <= MAX_SECURITY_RULES,
        "SecurityRuleCountLimitReached",
        "the number of rules",
    )?;
    let mut priorities = BTreeSet::new();
    for rule in rules {
        let name = text(&rule["name"]).to_owned();
        for field in [
            "sourceAddressPrefix",
            "destinationAddressPrefix",
            "sourcePortRange",
            "destinationPortRange",
        ] {
            let (values, single) =
                (both(rule, field), !text(&rule["properties"][field]).is_empty());
            let groups = field.replace("AddressPrefix", "ApplicationSecurityGroups");
            let by_group = field.ends_with('x') && !children(rule, &groups).is_empty();
            require(by_group || !values.is_empty(), "SecurityRuleParametersMissing", &name)?;
            require(
                !single || values.len() == 1,
                "SecurityRuleParameterContainsBothSingularAndPlural",
                &name,
            )?;
            for value in values.iter().filter(|_| field.ends_with('x')) {
                let numeric =
                    value.parse::<IpNet>().is_ok() || value.parse::<std::net::IpAddr>().is_ok();
                let tag = ["*", "Internet", "VirtualNetwork", "Azure", "Storage", "Sql"]
                    .iter()
                    .any(|t| value.starts_with(t));
                require(
                    numeric || (single && tag),
                    "SecurityRuleInvalidAddressPrefix",
                    &format!("{value} in {name}"),
                )?;
            }
            let plural = format!("{field}{}", if field.ends_with('x') { "es" } else { "s" });
            default(&mut rule["properties"][plural], json!([]));
        }
        let rule = &rule["properties"];
        require(
            ["protocol", "access", "direction"].iter().all(|f| rule[f].is_string()),
            "SecurityRuleParametersMissing",
            &name,
        )?;
        require(
            matches!(rule["priority"].as_u64(), Some(100..=4096)),
            "SecurityRuleInvalidPriority",
            &name,
        )?;
        require(
            priorities.insert((rule["direction"].to_string(), rule["priority"].as_u64())),
            "SecurityRuleConflict",
            &name,
        )?;
    }
    Ok(())
}

fn route_table(new: &mut Value) -> Outcome {
    let routes = children_mut(new, "routes");
    require(routes.len() <= MAX_ROUTES, "RouteCountLimitReached", "the number of routes")?;
    let mut prefixes = BTreeSet::new();
    for route in routes {
        let (name, route) = (text(&route["name"]), &route["properties"]);
        let appliance = route["nextHopType"] == "VirtualAppliance";
        require(route["nextHopType"].is_string(), "MissingNextHopType", name)?;
        require(
            appliance == route["nextHopIpAddress"].is_string(),
            "MissingNextHopIpAddress",
            name,
        )?;
        require(prefixes.insert(text(&route["addressPrefix"]).to_owned()), "RouteConflict", name)?;
    }
    Ok(())
}

fn private_link(store: &Store, id: &str, old: &Value, new: &mut Value) -> Outcome {
    require(
        children(new, "loadBalancerFrontendIpConfigurations").len() == 1,
        "PrivateLinkServiceNeedsOneFrontend",
        id,
    )?;
    require(
        (1..=8).contains(&children(new, "ipConfigurations").len()),
        "PrivateLinkServiceIpConfigurationCount",
        id,
    )?;
    for configuration in children_mut(new, "ipConfigurations") {
        let subnet = store.find(&key(&configuration["properties"]["subnet"]));
        let open = subnet
            .is_some_and(|s| s["properties"]["privateLinkServiceNetworkPolicies"] == "Disabled");
        require(
            open,
            "PrivateLinkServiceCannotBeCreatedInSubnetThatHasNetworkPoliciesEnabled",
            id,
        )?;
    }
    *children_mut(new, "privateEndpointConnections") =
        children(old, "privateEndpointConnections").to_vec();
    Ok(())
}

/// The Compute provider keeps the properties that a write omits.
fn patch_profile(old: &Value, new: &mut Value, profile: &str) -> Outcome {
    let mut merged = old.clone();
    let (slot, sent) = (merged.pointer_mut(profile), new.pointer(profile));
    require(slot.is_some() && sent.is_some(), "InvalidParameter", profile)?;
    *slot.unwrap() = sent.unwrap().clone();
    *new = merged;
    Ok(())
}
