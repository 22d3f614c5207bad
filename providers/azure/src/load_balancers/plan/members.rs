//! Who belongs in a backend pool, and how a pool or a machine has to change for that.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use cloud_api::{Action, Change, Cluster, Error, IpFamily, Node, Result};
use serde_json::{Value, json};

use super::footprint::{self, Footprint};
use super::security_rule::{self, Shape};
use super::{Facts, POOLS, SECURITY_RULES, Side, names};
use crate::arm::{Edit, Json, Step, ancestor, name_of, primary, scale_set_of};
use crate::config::Config;
use crate::instances::power_state;
use crate::load_balancers::spec::Spec;
use crate::machines::{IP_CONFIGURATIONS, configuration_for, is_unmanaged};

const ADDRESSES: &str = "properties/loadBalancerBackendAddresses";
const MEMBERSHIPS: &str = "properties/loadBalancerBackendAddressPools";
const SET_PROFILE: &str = "properties/virtualMachineProfile/networkProfile";
const INSTANCE_PROFILE: &str = "properties/networkProfileConfiguration";
const INTERFACES: &str = "networkInterfaceConfigurations";

/// One of the cluster's own pools.
pub(crate) struct Pool {
    pub id: String,
    pub family: IpFamily,
    pub resource: Value,
    /// Whether an outbound rule uses it, so that machines rely on it before they are Nodes.
    pub outbound: bool,
    /// Whether members that are no longer wanted have to stay for now.
    pub keep: bool,
}

impl Pool {
    pub(crate) fn all(config: &Config, balancer: &Value) -> Vec<Self> {
        let pool = |family| {
            let name = names::pool(&config.cluster, family);
            let resource =
                balancer.items(POOLS).iter().find(|pool| pool.is("name", &name))?.clone();
            let id = format!("{}/backendAddressPools/{name}", balancer.id());
            let mut rules = balancer.items("properties/outboundRules").iter();
            let outbound = rules.any(|rule| rule.is("properties/backendAddressPool/id", &id));
            Some(Self { id, family, resource, outbound, keep: false })
        };
        [IpFamily::V4, IpFamily::V6].into_iter().filter_map(pool).collect()
    }

    /// The interfaces and scale set instances that name the pool, by lower-cased ID.
    pub(crate) fn holders(&self) -> BTreeMap<String, String> {
        let holder = |configuration: &Value| {
            let id = configuration.id();
            let id = ancestor(id, if scale_set_of(id).is_some() { 2 } else { 1 });
            (id.to_lowercase(), id.to_owned())
        };
        self.resource.items("properties/backendIPConfigurations").iter().map(holder).collect()
    }
}

/// The Nodes behind the load balancers; `None` if members must stay as they are.
pub(crate) fn backends(config: &Config, cluster: &Cluster) -> Option<Vec<Arc<Node>>> {
    let control_plane = |node: &Node| {
        ["control-plane", "master"]
            .iter()
            .any(|role| node.labels.contains_key(&format!("node-role.kubernetes.io/{role}")))
            || node.labels.get("kubernetes.io/role").is_some_and(|role| role == "master")
    };
    let exclude = config.exclude_control_plane || config.pools_hold_addresses;
    let mut nodes = cluster.backends()?;
    nodes.retain(|node| !(is_unmanaged(node) || exclude && control_plane(node)));
    Some(nodes)
}

/// The Node's first address of each family.
pub(super) fn addresses(node: &Node) -> impl Iterator<Item = IpAddr> {
    [true, false].into_iter().filter_map(|v4| node.internal_ips().find(|ip| ip.is_ipv4() == v4))
}

/// Whether the security group admits some Service on this side to the node ports of present members
/// only. Taking those out now would cut it off.
pub(crate) fn admits_no_backend(facts: Facts, side: Side, backends: &[Arc<Node>]) -> bool {
    let addresses: BTreeSet<_> =
        backends.iter().flat_map(|node| addresses(node)).map(|ip| ip.to_string()).collect();
    let cut_off = |footprint: &Footprint| {
        let admitted = admitted(facts, footprint);
        !admitted.is_empty() && admitted.is_disjoint(&addresses)
    };
    let all = footprint::survey(facts);
    let mut to_node_ports = all.values().filter(|f| !f.node_ports.is_empty());
    !addresses.is_empty() && to_node_ports.any(|f| f.sides.contains(&side) && cut_off(f))
}

/// The destinations to which the security group admits traffic for the footprint's node ports.
fn admitted(facts: Facts, footprint: &Footprint) -> BTreeSet<String> {
    let rules = facts.snapshot.security_group.iter().flat_map(|g| g.items(SECURITY_RULES));
    let admits = |shape: Shape| shape.allow && shape.touches(&footprint.node_ports);
    let own = rules.filter(|rule| security_rule::is_managed(rule) && admits(Shape::of(rule)));
    own.flat_map(security_rule::destinations).collect()
}

pub(super) fn has_members(facts: Facts, side: Side) -> bool {
    let mut pools =
        facts.snapshot.balancer(side).into_iter().flat_map(|lb| Pool::all(facts.config, lb));
    pools.any(|pool| !pool.holders().is_empty() || !pool.resource.items(ADDRESSES).is_empty())
}

/// Refuses, while no Node is listed, what only the Nodes could make whole: leaving members for the
/// other load balancer or for node ports, and security rules that would have to name the members.
pub(crate) fn check_reachable(facts: Facts, former: &Footprint, spec: &Spec) -> Result<()> {
    if !facts.cluster.nodes.is_empty() {
        return Ok(());
    }
    let to_node_ports = !spec.floating_ip && former.node_ports.is_empty();
    let mut left = former.sides.iter().filter(|&&side| side != spec.side || to_node_ports);
    if !former.ports.is_empty() && left.any(|&side| has_members(facts, side)) {
        return Err(Error::unready(
            "the change would cut off the backends while no Node is listed",
        ));
    }
    let names_nodes = !spec.floating_ip && !spec.access.is_empty();
    if names_nodes && has_members(facts, spec.side) && admitted(facts, former).is_empty() {
        return Err(Error::unready(
            "its security rules have to name the Nodes, and none is listed",
        ));
    }
    Ok(())
}

/// Makes the pool hold the addresses of `nodes`, and no others unless it is to keep them.
pub(crate) fn by_address(
    config: &Config,
    family: IpFamily,
    pool: &Value,
    nodes: &[Arc<Node>],
    keep: bool,
) -> Option<Step> {
    let of = |node: &Node| addresses(node).find(|ip| IpFamily::of(*ip) == family);
    let mut missing: BTreeMap<_, _> =
        nodes.iter().filter_map(|n| Some((of(n)?, &n.name))).collect();
    let (mut entries, mut removed) = (Vec::new(), Vec::new());
    for entry in pool.items(ADDRESSES) {
        // An entry without an address stands for an interface, and cannot be written.
        let Ok(ip) = entry.text("properties/ipAddress").parse::<IpAddr>() else { continue };
        match missing.remove(&ip) {
            None if !keep => removed.push(ip.to_string()),
            _ => entries.push(entry.clone()),
        }
    }
    let added: Vec<_> = missing.keys().map(ToString::to_string).collect();
    let change = Change::new(Action::Update, "backend pool", pool.name());
    let change = change.field("added", "", added.join(",")).field("removed", "", removed.join(","));
    entries.extend(
        missing.iter().map(|(ip, name)| json!({ "name": name, "properties": { "ipAddress": ip } })),
    );
    let mut body = pool.clone();
    // Azure takes the network on the pool or on its entries, never on both.
    for entry in &mut entries {
        entry.unset("virtualNetwork");
    }
    body.unset("virtualNetwork");
    if !entries.is_empty() {
        body.set("properties/virtualNetwork/id", config.vnet_id.clone());
    }
    body.set(ADDRESSES, entries);
    (!change.fields.is_empty()).then(|| Step::new(Edit::PutAndForget(body), change))
}

/// Makes an interface, a scale set or one of its instances join (`true`) or leave pools.
pub(crate) fn by_machine(
    config: &Config,
    resource: &Value,
    moves: &[(&Pool, bool)],
) -> Option<Step> {
    let (kind, profile) = match scale_set_of(resource.id()) {
        None => ("network interface", None),
        Some(set) if set.len() == resource.id().len() => ("scale set", Some(SET_PROFILE)),
        Some(_) => ("scale set instance", Some(INSTANCE_PROFILE)),
    };
    let can_join = match profile {
        None | Some(SET_PROFILE) => true,
        _ => power_state(resource)
            .is_some_and(|state| ["running", "starting"].contains(&state.as_str())),
    };
    if resource.in_state("Deleting") {
        return None;
    }
    let mut interfaces = match profile {
        Some(profile) => resource.at(profile).items(INTERFACES).to_vec(),
        None => vec![resource.clone()],
    };
    let main = primary(&interfaces);
    let mut change = Change::new(Action::Update, kind, resource.name());
    for &(pool, joins) in moves {
        let moved = match interfaces.get_mut(main).filter(|_| joins) {
            Some(interface) => can_join && join(config, interface, pool),
            None => {
                interfaces
                    .iter_mut()
                    .map(|interface| leave(interface, pool))
                    .filter(|&left| left)
                    .count()
                    > 0
            }
        };
        if moved {
            let name = format!("{}/{}", name_of(ancestor(&pool.id, 1)), name_of(&pool.id));
            change = change.field(if joins { "joins" } else { "leaves" }, "", name);
        }
    }
    let body = match profile {
        None => interfaces.pop()?,
        // Sending the rest back would need secrets that Azure never returns.
        Some(profile) => {
            let mut body = json!({ "location": resource.at("location") });
            body.set(profile, resource.at(profile).clone());
            body.set(&format!("{profile}/{INTERFACES}"), interfaces);
            for kept in ["tags", "properties/hardwareProfile"]
                .into_iter()
                .filter(|p| !resource.at(p).is_null())
            {
                body.set(kept, resource.at(kept).clone());
            }
            body
        }
    };
    (!change.fields.is_empty()).then(|| Step::new(Edit::PutAndForget(body), change))
}

fn join(config: &Config, interface: &mut Value, pool: &Pool) -> bool {
    let Some(index) = configuration_for(interface, pool.family) else { return false };
    let Some(configuration) = interface.slot(IP_CONFIGURATIONS).get_mut(index) else {
        return false;
    };
    let mut pools = configuration.items(MEMBERSHIPS).to_vec();
    let ours = name_of(&config.balancer_id).to_lowercase();
    // Azure allows a machine one public and one internal load balancer.
    let foreign = |other: &Value| {
        let balancer = name_of(ancestor(other.id(), 1)).to_lowercase();
        balancer != ours && balancer.strip_suffix("-internal") != Some(&ours)
    };
    if pools.iter().any(|other| other.is("id", &pool.id) || foreign(other)) {
        return false;
    }
    pools.push(json!({ "id": pool.id }));
    configuration.set(MEMBERSHIPS, pools);
    true
}

fn leave(interface: &mut Value, pool: &Pool) -> bool {
    let mut left = false;
    for configuration in interface.slot(IP_CONFIGURATIONS).as_array_mut().into_iter().flatten() {
        let (gone, kept): (Vec<_>, Vec<_>) = configuration
            .items(MEMBERSHIPS)
            .iter()
            .cloned()
            .partition(|other| other.is("id", &pool.id));
        if !gone.is_empty() {
            configuration.set(MEMBERSHIPS, kept);
            left = true;
        }
    }
    left
}
