//! What the route table should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use azure_mgmt_network::models::{RouteNextHopType, RoutePropertiesFormat};
use cloud_api::{Action, Change, Impact, IpNet, RouteRequest};
use serde_json::{Value, json};

use crate::arm::{Edit, Json, Step, from_model, name_of};
use crate::config::Config;

const ROUTES: &str = "properties/routes";
const PREFIX: &str = "properties/addressPrefix";
const HOP: &str = "properties/nextHopIpAddress";
const SEPARATOR: &str = "____";

pub(super) struct Wanted {
    pub node: String,
    pub range: IpNet,
    pub hop: IpAddr,
}

pub(super) fn route_name(node: &str, range: &IpNet) -> String {
    format!("{node}{SEPARATOR}{}", range.to_string().replace(['.', ':', '/'], ""))
}

/// The Node that a route is named after.
pub(super) fn node_of(route_name: &str) -> &str {
    route_name.split(SEPARATOR).next().unwrap_or(route_name)
}

/// Whether the table carries the range to its Node.
pub(super) fn is_routed(table: Option<&Value>, wanted: &Wanted) -> bool {
    let carries = |route: &Value| {
        route.text(PREFIX).parse() == Ok(wanted.range) && route.text(HOP).parse() == Ok(wanted.hop)
    };
    table.is_some_and(|table| table.items(ROUTES).iter().any(carries))
}

/// Routes of Nodes that are in the request but not in `wanted` stay as they are.
pub(super) fn table(
    config: &Config,
    id: &str,
    observed: Option<&Value>,
    wanted: &[&Wanted],
    request: &RouteRequest,
) -> Option<Step> {
    let claimed: BTreeSet<_> = request.nodes.iter().flat_map(|node| &node.pod_cidrs).collect();
    let by_range: BTreeMap<_, _> = wanted.iter().map(|route| (route.range, *route)).collect();
    let mut missing = by_range.clone();
    let mut table = observed.cloned().unwrap_or_else(|| config.new_resource());
    let (mut routes, mut changes) = (Vec::new(), Vec::new());

    for route in table.items(ROUTES) {
        let range = route.text(PREFIX).parse::<IpNet>().ok();
        let wanted = range.and_then(|range| by_range.get(&range));
        let change = |action| Change::new(action, "route", route.name());
        match wanted {
            Some(wanted) if route.is("name", &route_name(&wanted.node, &wanted.range)) => {
                missing.remove(&wanted.range);
                let hop = route.text(HOP).parse() == Ok(wanted.hop);
                if hop && route.is("properties/nextHopType", "VirtualAppliance") {
                    routes.push(route.clone());
                } else {
                    let change = change(Action::Update).field(
                        "nextHopType",
                        route.text("properties/nextHopType"),
                        "VirtualAppliance",
                    );
                    changes.push(change.field("nextHopIpAddress", route.text(HOP), wanted.hop));
                    routes.push(build(wanted));
                }
            }
            // A table holds one route for a range, so this one has to make room.
            Some(_) => changes.push(change(Action::Delete)),
            None if range.is_some_and(|r| request.may_delete(&r) && !claimed.contains(&r)) => {
                changes.push(change(Action::Delete).impact(Impact::InterruptsTraffic));
            }
            None => routes.push(route.clone()),
        }
    }
    for wanted in missing.values() {
        let route = build(wanted);
        // Different ranges can share a name, since it leaves out their dots.
        routes.retain(|other| !other.is("name", route.name()));
        let change = Change::new(Action::Create, "route", route.name());
        changes.push(change.field("addressPrefix", "", wanted.range).field(
            "nextHopIpAddress",
            "",
            wanted.hop,
        ));
        routes.push(route);
    }
    if observed.is_none() && changes.is_empty() {
        return None;
    }
    let action = if observed.is_some() { Action::Update } else { Action::Create };
    let mut own = config.tags.apply(&mut table, Change::new(action, "route table", name_of(id)));
    if table.in_state("Failed") {
        own = own.field("provisioningState", "Failed", "Succeeded");
    }
    if observed.is_none() || !own.fields.is_empty() {
        changes.insert(0, own);
    }
    table.set(ROUTES, routes);
    (!changes.is_empty()).then_some(Step { edit: Edit::Put(table), changes })
}

fn build(wanted: &Wanted) -> Value {
    let mut properties = RoutePropertiesFormat::new(RouteNextHopType::VirtualAppliance);
    properties.address_prefix = Some(wanted.range.to_string());
    properties.next_hop_ip_address = Some(wanted.hop.to_string());
    json!({ "name": route_name(&wanted.node, &wanted.range), "properties": from_model(&properties) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_named_after_its_node_and_range() {
        assert_eq!(route_name("n1", &"10.244.0.0/24".parse().unwrap()), "n1____102440024");
        assert_eq!(route_name("n1", &"fd00:1::/64".parse().unwrap()), "n1____fd00164");
    }
}
