//! What the route table should hold.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Action, Change, Impact, IpNet, RouteRequest};

use crate::config::Config;
use crate::resource::id::segment;
use crate::resource::network::{Route, RouteNextHopType, RouteTable};
use crate::resource::{Id, Resource, spelling};

const SEPARATOR: &str = "____";

pub(super) type Table = Resource<RouteTable>;

pub(super) struct Wanted {
    pub node: String,
    pub range: IpNet,
    pub hop: IpAddr,
}

fn route_name(node: &str, range: &IpNet) -> String {
    format!("{node}{SEPARATOR}{}", range.to_string().replace(['.', ':', '/'], ""))
}

/// The Node that a route is named after.
pub(super) fn node_of(route_name: &str) -> &str {
    route_name.split(SEPARATOR).next().unwrap_or(route_name)
}

fn carries(route: &Route, wanted: &Wanted) -> bool {
    route.address_prefix.parse() == Ok(wanted.range)
        && route.next_hop_ip_address.parse() == Ok(wanted.hop)
        && spelling(&route.next_hop_type).eq_ignore_ascii_case("VirtualAppliance")
}

/// Whether the table routes the pod CIDR to its Node.
pub(super) fn is_routed(table: Option<&Table>, wanted: &Wanted) -> bool {
    table.is_some_and(|table| table.routes.iter().any(|route| carries(route, wanted)))
}

/// The routes inside the cluster CIDRs that no Node needs.
fn unclaimed<'a>(table: &'a Table, request: &RouteRequest) -> Vec<&'a Resource<Route>> {
    let claimed: BTreeSet<_> = request.nodes.iter().flat_map(|node| &node.pod_cidrs).collect();
    let is_unclaimed = |range: IpNet| request.may_delete(&range) && !claimed.contains(&range);
    table
        .routes
        .iter()
        .filter(|route| route.address_prefix.parse().is_ok_and(is_unclaimed))
        .collect()
}

/// The unclaimed routes whose names follow our scheme.
pub(crate) fn stale<'a>(table: &'a Table, request: &RouteRequest) -> Vec<&'a Resource<Route>> {
    unclaimed(table, request).into_iter().filter(|route| route.name.contains(SEPARATOR)).collect()
}

/// The table with the `wanted` routes, if that changes it. Other Nodes' routes stay as they are.
pub(super) fn table(
    config: &Config,
    id: &Id,
    observed: Option<&Table>,
    wanted: &[&Wanted],
    request: &RouteRequest,
) -> Option<(Table, Vec<Change>)> {
    // Go gives a route table no edge zone.
    let empty = Table { extended_location: None, ..config.new_resource(id) };
    let old = observed.unwrap_or(&empty);
    let mut new = old.clone();
    let mut changes = Vec::new();
    for route in unclaimed(old, request) {
        new.routes.remove(&route.name);
        let change = Change::new(Action::Delete, "route", route.name.clone());
        changes.push(change.impact(Impact::InterruptsTraffic));
    }
    let by_range: BTreeMap<IpNet, _> =
        old.routes.iter().filter_map(|r| Some((r.address_prefix.parse().ok()?, r))).collect();
    for wanted in wanted {
        let route = build(wanted);
        let change = match by_range.get(&wanted.range) {
            Some(old) if old.name == route.name && carries(old, wanted) => continue,
            Some(old) if old.name == route.name => {
                Change::new(Action::Update, "route", route.name.clone())
                    .field("nextHopType", spelling(&old.next_hop_type), "VirtualAppliance")
                    .field("nextHopIpAddress", &old.next_hop_ip_address, wanted.hop)
            }
            other => {
                // A table allows one route for each prefix, so one with another name is removed.
                if let Some(other) = other {
                    new.routes.remove(&other.name);
                    changes.push(Change::new(Action::Delete, "route", other.name.clone()));
                }
                Change::new(Action::Create, "route", route.name.clone())
                    .field("addressPrefix", "", wanted.range)
                    .field("nextHopIpAddress", "", wanted.hop)
            }
        };
        changes.push(change);
        new.routes.put(route);
    }
    if observed.is_none() && changes.is_empty() {
        return None;
    }
    // A table in another resource group is someone else's, so leave its tags alone.
    if segment(id, "resourceGroups").eq_ignore_ascii_case(&config.group) {
        new.tags = config.tags.apply_to_shared(&old.tags);
    }
    if observed.is_none() || new.tags != old.tags || old.has_failed() {
        let action = if observed.is_some() { Action::Update } else { Action::Create };
        changes.insert(0, old.describe(Change::new(action, "route table", id.last()), &new.tags));
    }
    (!changes.is_empty()).then_some((new, changes))
}

fn build(wanted: &Wanted) -> Resource<Route> {
    let route = Route {
        address_prefix: wanted.range.to_string(),
        next_hop_type: Some(RouteNextHopType::VirtualAppliance),
        next_hop_ip_address: wanted.hop.to_string(),
        ..Route::default()
    };
    Resource::new(route_name(&wanted.node, &wanted.range).into(), route)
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
