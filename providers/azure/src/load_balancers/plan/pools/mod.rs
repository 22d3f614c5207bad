//! Backend pools: their desired and their actual members.
//!
//! A pool holds either IP addresses, which are written on the pool, or VMs, whose NIC or VMSS
//! instance references the pool. That NIC or instance is called the member resource here.

mod assignment;
mod belonging;
mod by_address;
mod member_report;
mod member_resource;
mod moves;
mod neighbours;
mod sync;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use cloud_api::{Error, IpFamily, Node};

use self::assignment::{Assignment, uniform_set};
use self::member_resource::MemberResource;
pub(super) use self::sync::Status;
use super::steps::Steps;
use super::task::Task;
use super::view::View;
use super::{names, order};
use crate::config::Config;
use crate::load_balancers::call::Call;
use crate::load_balancers::observe::is_same_machine;
use crate::load_balancers::placement::{Placement, PoolSet};
use crate::machines::{GROUP_LABEL, MANAGED_LABEL, is_opted_out, is_unmanaged};
use crate::resource::id::scale_set_of;
use crate::resource::load_balancer::{BackendPool, LoadBalancer};
use crate::resource::network::Nic;
use crate::resource::vm::Vm;
use crate::resource::{Id, Model, Name, Resource};

const CONTROL_PLANE_LABELS: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];
const ROLE_LABEL: &str = "kubernetes.io/role";
const EXCLUSION_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// The labels on which a Node's membership depends.
pub(crate) const NODE_LABELS: [&str; 6] = [
    CONTROL_PLANE_LABELS[0],
    CONTROL_PLANE_LABELS[1],
    ROLE_LABEL,
    EXCLUSION_LABEL,
    MANAGED_LABEL,
    GROUP_LABEL,
];
/// The key of the read that looks up the Nodes' VMs.
const MACHINES: &str = "machines";

/// One of the cluster's own pools.
pub(super) struct Pool<'a> {
    pub id: Id,
    pub placement: &'a Placement,
    pub set: PoolSet,
    family: IpFamily,
    resource: &'a Resource<BackendPool>,
    /// Whether it exists both before and after any write in flight.
    is_settled: bool,
    /// Whether an outbound rule or someone else's rule also uses it.
    is_shared: bool,
    /// Each NIC or VMSS instance that may be in it, and whether it certainly is.
    member_resources: BTreeMap<Id, bool>,
    /// The NICs and instances that a write in flight is removing from it.
    leaving: BTreeSet<Id>,
    /// Each address that may be in it, and whether it certainly is.
    ips: BTreeMap<IpAddr, bool>,
    /// Each address whose `adminState` may be `Down`, and whether it certainly is.
    down: BTreeMap<IpAddr, bool>,
    /// Whether every rule on it has a probe. `adminState` has no effect on a rule without one.
    is_probed: bool,
}

pub(super) struct Pools<'a> {
    view: &'a View<'a>,
    /// The backend Nodes of the whole cluster.
    pub backends: Vec<&'a Node>,
    /// The load balancers whose last frontends are about to be removed.
    pub emptied: BTreeSet<Id>,
    /// `None` if there is one load balancer.
    assignment: Option<Assignment<'a>>,
    /// See [`Pools::hosts`].
    hosts: BTreeMap<IpAddr, (usize, bool)>,
    all: BTreeMap<PoolSet, Vec<Pool<'a>>>,
    /// The Nodes, by the ID of their NIC or VMSS instance.
    nodes: BTreeMap<&'a Id, &'a Node>,
    /// Whether every Node's VM has been looked up.
    located: bool,
    /// Why the lookup of some Node's VM failed.
    error: Option<&'a Error>,
}

/// What to do with a pool member that is not a Node.
enum NonNodeMember<'a> {
    Stays,
    Leaves,
    UnreadNic,
    UnreadVm(&'a Id),
}

/// Whether the Node can be in a pool at all.
pub(crate) fn is_eligible(config: &Config, node: &Node) -> bool {
    let control_plane = CONTROL_PLANE_LABELS.iter().any(|label| node.labels.contains_key(label))
        || node.labels.get(ROLE_LABEL) == Some("master");
    let excluded = control_plane && (config.exclude_control_plane || config.pools_hold_addresses);
    !excluded && !is_unmanaged(node)
}

fn is_backend(config: &Config, node: &Node) -> bool {
    node.backend && is_eligible(config, node)
}

/// Each address that is in any of the lists, and whether it is in all of them.
fn in_any(lists: &[BTreeSet<IpAddr>]) -> BTreeMap<IpAddr, bool> {
    lists.iter().flatten().map(|ip| (*ip, lists.iter().all(|it| it.contains(ip)))).collect()
}

/// The Node's first address of each family.
pub(super) fn addresses(node: &Node) -> impl Iterator<Item = IpAddr> {
    [true, false].into_iter().filter_map(|v4| node.internal_ips().find(|ip| ip.is_ipv4() == v4))
}

/// Prefetches the Nodes' VMs in the background, in parallel with a Service's first reads.
pub(super) fn read_ahead(view: &View, task: &Task, steps: &mut Steps) {
    // With several load balancers, a Node's VM is needed for its VM set.
    let needs_sets = view.config.has_several_balancers();
    let needs_holders = !view.config.pools_hold_addresses && !task.leaves();
    if !(needs_sets || needs_holders) || !steps.is_first_to_locate() {
        return;
    }
    let is_known = |node: &Node| {
        view.state.locations.get(&node.name).is_some_and(|(old, (at, answer))| {
            is_same_machine(old, node) && (matches!(answer, Ok(Some(_))) || *at >= steps.oldest)
        })
    };
    let is_needed = |node: &Node| needs_holders || uniform_set(node).is_none();
    let nodes = view.cluster.nodes.iter().filter(|it| is_needed(it) && !is_known(it));
    let nodes: Vec<_> = nodes.cloned().collect();
    if !nodes.is_empty() {
        steps.ask(&MACHINES.into(), Call::Locate(nodes), task.uid(), steps.pass.now, true);
    }
}

impl<'a> Pools<'a> {
    pub(super) fn new(view: &'a View<'a>, tasks: &[Task]) -> Self {
        let nodes = view.cluster.nodes.iter().map(|node| &**node);
        let emptied = order::emptied(view, tasks);
        let several = view.config.has_several_balancers() && !tasks.is_empty();
        let mut pools = Self {
            view,
            backends: nodes.clone().filter(|node| is_backend(view.config, node)).collect(),
            assignment: several.then(|| Assignment::new(view, tasks, &emptied)),
            emptied,
            hosts: BTreeMap::new(),
            all: BTreeMap::new(),
            nodes: BTreeMap::new(),
            located: true,
            error: None,
        };
        for node in nodes.filter(|_| !view.config.pools_hold_addresses) {
            match view.state.locations.get(&node.name).filter(|(old, _)| is_same_machine(old, node))
            {
                None => pools.located = false,
                Some((_, (_, Err(error)))) => pools.error = Some(error),
                Some((_, (_, Ok(found)))) => {
                    pools.nodes.extend(found.iter().map(|it| (&it.member_resource, node)))
                }
            }
        }
        let newest = tasks.iter().map(|task| task.since).max();
        for placement in &view.placements {
            for family in [IpFamily::V4, IpFamily::V6] {
                let name = names::pool(&view.config.cluster, family);
                let set = placement.shared_pools();
                let Some(mut pool) = Pool::new(view, placement, set, family, &name) else {
                    continue;
                };
                // The load balancer lists its members, but a newer read or write of a member
                // overrides that.
                if let Some(time) = view.state.read_at(&placement.id).min(newest) {
                    pool.correct::<Nic>(view, time);
                    pool.correct::<Vm>(view, time);
                }
                pools.all.entry(pool.set.clone()).or_default().push(pool);
            }
        }
        if several {
            pools.hosts = pools.hosts(tasks);
            pools.add_local(tasks);
        }
        pools
    }

    /// Adds the pools of the `Local` Services that are being synced, or whose members the NSG
    /// lists.
    fn add_local(&mut self, tasks: &[Task]) {
        let view = self.view;
        let own =
            tasks.iter().flat_map(|it| it.paths.iter().chain(&view.footprint(it.prefix()).paths));
        let named = view.footprints.values().flat_map(|footprint| &footprint.paths);
        let paths = own.chain(named.filter(|path| path.route.node_port().is_some()));
        let used = paths.filter(|path| path.local.is_some()).map(|path| path.pools());
        let wanted = tasks.iter().filter_map(Task::spec).map(|spec| spec.pools());
        for set in used.chain(wanted).collect::<BTreeSet<_>>() {
            let service = set.local.as_ref().and_then(|uid| view.cluster.services.get(uid));
            let placement = view.placements.iter().find(|it| **it == set.placement);
            let Some((service, placement)) = service.zip(placement) else { continue };
            let pool = |family| {
                Pool::new(view, placement, set.clone(), family, &names::local_pool(service, family))
            };
            let pools = [IpFamily::V4, IpFamily::V6].into_iter().filter_map(pool);
            // A pool of the other family with this name may belong to another Service.
            let is_used = |pool: &Pool| service.ip_families.contains(&pool.family);
            self.all.insert(set.clone(), pools.filter(is_used).collect());
        }
    }

    fn of(&self, set: &PoolSet) -> std::slice::Iter<'_, Pool<'a>> {
        self.all.get(set).map(Vec::as_slice).unwrap_or_default().iter()
    }

    /// Whether the family's pool exists both before and after any write in flight.
    pub(super) fn is_settled(&self, set: &PoolSet, family: IpFamily) -> bool {
        self.of(set).any(|pool| pool.family == family && pool.is_settled)
    }

    pub(super) fn has_members(&self, set: &PoolSet) -> bool {
        self.of(set).any(|pool| !pool.member_resources.is_empty() || !pool.ips.is_empty())
    }

    /// Whether a write is removing a backend, as when the load balancer was about to be deleted.
    pub(super) fn is_losing_a_backend(&self, set: &PoolSet) -> bool {
        let leaving = self.of(set).flat_map(|pool| &pool.leaving);
        leaving.filter_map(|id| self.nodes.get(id)).any(|node| is_backend(self.view.config, node))
    }

    /// The addresses of the backends, and of all other known members. A draining Node that was
    /// removed needs no NSG entry: an NSG does not interrupt open connections.
    pub(super) fn addresses(&self, set: &PoolSet) -> BTreeSet<IpAddr> {
        let members = self.of(set).flat_map(|pool| pool.member_resources.keys());
        let backends = self.backends_of(set);
        let nodes = members.filter_map(|id| self.nodes.get(id)).chain(&backends);
        let listed = self.of(set).flat_map(|pool| pool.ips.keys().copied());
        nodes.flat_map(|node| addresses(node)).chain(listed).collect()
    }

    /// Whether a member with an unknown address may be a Node, or has yet to be removed.
    pub(super) fn has_unknown_members(&self, set: &PoolSet) -> bool {
        self.of(set).any(|pool| {
            pool.member_resources.keys().filter(|id| !self.nodes.contains_key(id)).any(|id| {
                !self.located
                    || self.error.is_some()
                    || !matches!(self.non_node_member(pool, id), NonNodeMember::Stays)
            })
        })
    }

    /// A VMSS instance that is not a Node stays: it may be booting, and need outbound connectivity.
    fn non_node_member(&self, pool: &Pool, id: &Id) -> NonNodeMember<'a> {
        let state = self.view.state;
        if pool.is_shared
            || pool.placement.preconfigured
            || scale_set_of(id).is_some()
            || self.view.config.pools_hold_addresses
        {
            return NonNodeMember::Stays;
        }
        if state.read_at(id).is_none() {
            return NonNodeMember::UnreadNic;
        }
        let vm =
            state.any::<Nic>(id).map(|nic| &nic.virtual_machine.id).filter(|it| !it.is_empty());
        let Some(vm) = vm else { return NonNodeMember::Leaves };
        let mut locations = state
            .locations
            .values()
            .filter_map(|(node, (_, it))| Some((node, it.as_ref().ok()?.as_ref()?)));
        let is_node = locations.any(|(node, it)| {
            it.vm == *vm && self.backends.iter().any(|other| other.name == node.name)
        });
        match state.any::<Vm>(vm) {
            _ if is_node => NonNodeMember::Stays,
            Some(vm) if !vm.virtual_machine_scale_set.id.is_empty() => NonNodeMember::Stays,
            None if state.read_at(vm).is_none() || state.is_unknown(vm) => {
                NonNodeMember::UnreadVm(vm)
            }
            _ => NonNodeMember::Leaves,
        }
    }

    /// Whether a Node that is not a backend is removed from the pool. As in Go, only an explicit
    /// label removes one from a pool that also provides its outbound connectivity.
    fn should_remove(&self, pool: &Pool, node: &Node) -> bool {
        !is_backend(self.view.config, node)
            && (!pool.is_shared || node.labels.contains_key(EXCLUSION_LABEL) || is_opted_out(node))
    }
}

impl<'a> Pool<'a> {
    fn new(
        view: &View<'a>,
        placement: &'a Placement,
        set: PoolSet,
        family: IpFamily,
        name: &Name,
    ) -> Option<Self> {
        let id = placement.pool(name);
        let balancer = view.state.any::<LoadBalancer>(&placement.id)?;
        let versions = view.state.versions::<LoadBalancer>(&placement.id).into_iter();
        let versions: Vec<_> = versions.map(|it| it?.pools.get(name)).collect();
        let resource = versions.iter().flatten().next()?;
        let lists: Vec<BTreeSet<_>> =
            versions.iter().flatten().map(|it| it.ips().collect()).collect();
        let down: Vec<BTreeSet<_>> =
            versions.iter().flatten().map(|it| it.down().collect()).collect();
        let is_foreign = |name| !names::is_of_a_service(name);
        Some(Self {
            placement,
            set,
            family,
            resource,
            is_settled: versions.iter().all(Option::is_some),
            is_shared: balancer.outbound_rules.iter().any(|rule| rule.pool.id == id)
                || balancer.inbound().any(|rule| rule.pool.id == id && is_foreign(&rule.name)),
            member_resources: resource.member_resources().map(|id| (id, true)).collect(),
            leaving: BTreeSet::new(),
            ips: in_any(&lists),
            down: in_any(&down),
            is_probed: balancer
                .inbound()
                .all(|rule| rule.pool.id != id || !rule.probe.id.is_empty()),
            id,
        })
    }

    fn correct<P: Model>(&mut self, view: &View, time: tokio::time::Instant)
    where
        Resource<P>: MemberResource,
    {
        for (id, _) in view.state.all::<P>().filter(|(id, _)| view.state.is_known_at(id, time)) {
            let versions = view.state.versions::<P>(id).into_iter();
            let inside: Vec<_> =
                versions.map(|it| it.is_some_and(|it| it.is_in(&self.id))).collect();
            if inside.contains(&true) {
                self.member_resources.insert(id.clone(), !inside.contains(&false));
                self.leaving.extend((inside.first() == Some(&false)).then(|| id.clone()));
            } else {
                self.member_resources.remove(id);
            }
        }
    }
}
