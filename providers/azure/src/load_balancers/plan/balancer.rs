//! Diffs one Service's frontends, pools, probes and rules on one load balancer against its spec.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, Result, Service, Want};

use super::placing::Placed;
use super::task::Task;
use super::view::View;
use super::{frontend, names, probe, rule};
use crate::load_balancers::placement::Placement;
use crate::load_balancers::spec::has_local_pools;
use crate::resource::load_balancer::{BackendPool, Frontend, LoadBalancer, Probe, Rule};
use crate::resource::{Name, Resource};

#[derive(Default)]
pub(super) struct Diff {
    pub frontends: Vec<Resource<Frontend>>,
    pools: Vec<Name>,
    probes: Vec<Resource<Probe>>,
    rules: Vec<Resource<Rule>>,
    old_rules: Vec<Name>,
    old_probes: Vec<Name>,
    old_pools: Vec<Name>,
    /// The frontends that are unused once the rules are updated.
    pub old_frontends: Vec<Name>,
}

/// The names of what a Service keeps.
#[derive(Default)]
struct Kept {
    frontends: Vec<Name>,
    pools: Vec<Name>,
    probes: BTreeSet<Name>,
    rules: BTreeSet<Name>,
}

impl Diff {
    pub(super) fn new(
        view: &View,
        task: &Task,
        placement: &Placement,
        balancer: Option<&Resource<LoadBalancer>>,
    ) -> Result<Self> {
        let none = Resource::default();
        let balancer = balancer.unwrap_or(&none);
        let mut diff = Self::default();
        let mut kept = Kept::default();
        match task.spec().filter(|spec| spec.placement == *placement) {
            Some(_) if balancer.is_basic() => {
                let name = &balancer.name;
                let message = format!("{name} is a Basic load balancer: upgrade it to Standard");
                return Err(Error::unready(message));
            }
            Some(spec) => diff.add_wanted(view, task, spec, balancer, &mut kept)?,
            None => {}
        }
        diff.add_old(view, task, placement, balancer, &kept);
        diff.add_old_pools(view, task, balancer, &kept);
        Ok(diff)
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.adds() && !self.removes_rules() && self.old_frontends.is_empty()
    }

    pub(super) fn adds(&self) -> bool {
        !(self.frontends.is_empty()
            && self.pools.is_empty()
            && self.probes.is_empty()
            && self.rules.is_empty())
    }

    fn removes_rules(&self) -> bool {
        !self.old_rules.is_empty() || !self.old_probes.is_empty() || !self.old_pools.is_empty()
    }

    fn add_wanted(
        &mut self,
        view: &View,
        task: &Task,
        spec: &Placed,
        balancer: &LoadBalancer,
        kept: &mut Kept,
    ) -> Result<()> {
        let stacks =
            spec.stacks.iter().enumerate().map(|(n, stack)| (stack, task.public_ips.get(n)));
        let find =
            |(stack, ip)| Some(frontend::find(view, task, spec, stack, ip, balancer)?.name.clone());
        let existing: Vec<_> = stacks.clone().map(find).collect();
        kept.frontends = existing.iter().flatten().cloned().collect();
        for ((stack, ip), name) in stacks.zip(existing) {
            let frontend = match name {
                Some(name) => name,
                None => {
                    let new =
                        frontend::build(view, task, spec, stack, ip, balancer, &kept.frontends)?;
                    let name = new.name.clone();
                    kept.frontends.push(name.clone());
                    self.frontends.push(new);
                    name
                }
            };
            kept.pools.push(stack.pool.clone());
            match balancer.pools.get(&stack.pool) {
                None => self.pools.push(stack.pool.clone()),
                Some(pool) if spec.local.is_some() => check_pool(view, task, balancer, pool)?,
                Some(_) => {}
            }
            for listener in &spec.listeners {
                let probe = probe::wanted(task.prefix(), spec, stack, listener, &balancer.probes);
                let probe_name = probe.as_ref().map(|probe| &probe.name);
                let rule =
                    rule::wanted(view.config, task, spec, stack, listener, &frontend, probe_name);
                kept.rules.insert(rule.name.clone());
                if balancer.rules.get(&rule.name).is_none_or(|old| rule::differs(old, &rule)) {
                    check_port(view, task, balancer, &rule)?;
                    self.rules.push(rule);
                }
                if let Some(new) = probe.filter(|new| kept.probes.insert(new.name.clone()))
                    && balancer.probes.get(&new.name).is_none_or(|old| probe::differs(old, &new))
                {
                    self.probes.push(new);
                }
            }
        }
        Ok(())
    }

    fn add_old(
        &mut self,
        view: &View,
        task: &Task,
        placement: &Placement,
        balancer: &Resource<LoadBalancer>,
        kept: &Kept,
    ) {
        let prefix = task.prefix();
        let is_others = |name: &Name| names::owner(name) != *prefix;
        let rules = balancer.rules.owned_by(prefix);
        self.old_rules =
            rules.clone().map(|it| it.name.clone()).filter(|it| !kept.rules.contains(it)).collect();

        let used =
            rules.clone().map(|rule| rule.probe.id.last()).filter(|it| it.is(names::SHARED_PROBE));
        let mut probes: BTreeSet<_> = used.collect();
        probes.extend(balancer.probes.owned_by(prefix).map(|probe| probe.name.clone()));
        for name in probes.difference(&kept.probes) {
            let id = placement.probe(name);
            if !balancer.rules.iter().any(|rule| rule.probe.id == id && is_others(&rule.name)) {
                self.old_probes.push(name.clone());
            }
        }

        let mut frontends: BTreeSet<_> = rules.map(|rule| rule.frontend.id.last()).collect();
        frontends.extend(balancer.frontends.owned_by(prefix).map(|it| it.name.clone()));
        // A frontend that another Service created, and that our rules have left, is found only by
        // address.
        let mut former = view.footprint(prefix).addresses(view);
        former.retain(|address| !task.addresses.iter().flatten().any(|own| own == address));
        for frontend in balancer.frontends.iter().filter(|_| !former.is_empty()) {
            let owner = view.footprint(&names::owner(&frontend.name)).service;
            if owner.is_none_or(|owner| owner.want == Want::Absent)
                && view.frontend_address(frontend).is_some_and(|it| former.contains(&it))
            {
                frontends.insert(frontend.name.clone());
            }
        }
        frontends.retain(|name| {
            (!is_others(name) || names::is_of_a_service(name))
                && !kept.frontends.contains(name)
                && !balancer.users_of(name).any(is_others)
        });
        self.old_frontends = frontends.into_iter().collect();
        // Azure rejects a PUT that removes a load balancer's last frontend.
        if kept.frontends.is_empty()
            && self.old_frontends.len() == balancer.frontends.iter().len()
            && must_stay(view, placement, balancer)
        {
            self.old_frontends.pop();
        }
    }

    /// Finds the Service's own pools that it no longer needs. With a single load balancer, such a
    /// pool is left from a config with several, and only the rules that use it identify it.
    fn add_old_pools(&mut self, view: &View, task: &Task, balancer: &LoadBalancer, kept: &Kept) {
        for name in task.wanted.local_pools.iter().filter(|name| !kept.pools.contains(name)) {
            let Some(pool) = balancer.pools.get(name) else { continue };
            let users: Vec<_> = balancer.users_of_pool(name).map(|it| names::owner(it)).collect();
            // The Services `a-b/c` and `a/b-c` have the same pool name.
            let may_await_it = |other: &Service| {
                other.uid != *task.uid()
                    && other.want == Want::Present
                    && has_local_pools(other, view.config)
                    && names::local_pools(other).contains(name)
            };
            let is_own = if users.is_empty() {
                names::may_be_local_pool(view.config, pool)
                    && !view.cluster.services.values().any(|other| may_await_it(other))
            } else {
                users.iter().all(|owner| owner == task.prefix())
                    && pool.ip_configurations.is_empty()
                    && !names::is_shared_pool(&view.config.cluster, name)
            };
            self.old_pools.extend(is_own.then(|| name.clone()));
        }
    }

    /// Adds the new backend pools, so that they can be filled before any rule uses them.
    pub(super) fn put_pools(&self, draft: &mut LoadBalancer) -> Vec<Change> {
        let mut changes = Vec::new();
        for name in &self.pools {
            draft.pools.put(Resource::new(name.clone(), BackendPool::default()));
            changes.push(Change::new(Action::Create, "backend pool", name.clone()));
        }
        changes
    }

    /// Adds the new frontends. A replaced frontend loses its rules, which would otherwise serve the
    /// new address at once.
    pub(super) fn reserve(
        &self,
        view: &View,
        task: &Task,
        draft: &mut LoadBalancer,
    ) -> Vec<Change> {
        let is_replaced =
            |rule: &&Resource<Rule>| self.frontends.iter().any(|it| it.id == rule.frontend.id);
        let rules = draft.rules.owned_by(task.prefix()).filter(is_replaced);
        let rules: Vec<_> = rules.map(|rule| rule.name.clone()).collect();
        let mut changes = self.put_frontends(view, draft);
        changes.extend(rules.iter().map(|name| remove_rule(draft, name)));
        changes
    }

    /// Adds everything that is desired, and removes the old rules, probes and pools.
    pub(super) fn update_rules(&self, view: &View, draft: &mut LoadBalancer) -> Vec<Change> {
        let mut changes = self.put_frontends(view, draft);
        changes.extend(self.put_pools(draft));
        for probe in &self.probes {
            let old = draft.probes.get(&probe.name);
            changes.push(probe::describe(old, probe));
            let mut new = probe.clone();
            new.properties.own.unknown =
                old.map(|it| it.properties.own.unknown.clone()).unwrap_or_default();
            draft.probes.put(new);
        }
        for rule in &self.rules {
            let old = draft.rules.get(&rule.name);
            changes.push(rule::describe(old, rule));
            let mut new = rule.clone();
            new.properties.own.unknown =
                old.map(|it| it.properties.own.unknown.clone()).unwrap_or_default();
            draft.rules.put(new);
        }
        changes.extend(self.old_rules.iter().map(|name| remove_rule(draft, name)));
        for name in &self.old_probes {
            draft.probes.remove(name);
            changes.push(Change::new(Action::Delete, probe::KIND, name.clone()));
        }
        for name in &self.old_pools {
            draft.pools.remove(name);
            changes.push(Change::new(Action::Delete, "backend pool", name.clone()));
        }
        changes
    }

    fn put_frontends(&self, view: &View, draft: &mut LoadBalancer) -> Vec<Change> {
        let mut changes = Vec::new();
        for new in &self.frontends {
            changes.push(frontend::describe(view, draft.frontends.get(&new.name), new));
            draft.frontends.put(new.clone());
        }
        changes
    }
}

fn remove_rule(draft: &mut LoadBalancer, name: &Name) -> Change {
    draft.rules.remove(name);
    Change::new(Action::Delete, rule::KIND, name.clone()).impact(Impact::InterruptsTraffic)
}

/// `is_moved` if its address moves to another load balancer.
pub(super) fn remove_frontend(draft: &mut LoadBalancer, name: &Name, is_moved: bool) -> Change {
    draft.frontends.remove(name);
    let impact = if is_moved { Impact::InterruptsTraffic } else { Impact::ChangesAddress };
    Change::new(Action::Delete, frontend::KIND, name.clone()).impact(impact)
}

fn check_port(view: &View, task: &Task, balancer: &LoadBalancer, wanted: &Rule) -> Result<()> {
    let takes_it = |other: &&Resource<Rule>| {
        rule::clashes(wanted, other) && names::owner(&other.name) != *task.prefix()
    };
    let Some(other) = balancer.inbound().find(takes_it) else { return Ok(()) };
    let port = wanted.frontend_port.unwrap_or_default();
    let owner = names::owner(&other.name);
    let mut services = view.cluster.services.values();
    let taker = match services.find(|service| owner.is(&service.uid.cloud_name())) {
        Some(service) => format!("Service {service}"),
        None => format!("the rule {}", other.name),
    };
    Err(Error::unready(format!("port {port} of this address is taken by {taker}")))
}

/// Fails if a pool with the name of the Service's own pool belongs to someone else. Rules that a
/// deleted Service has left behind do not count.
fn check_pool(
    view: &View,
    task: &Task,
    balancer: &LoadBalancer,
    pool: &Resource<BackendPool>,
) -> Result<()> {
    let is_others = |rule: &&Name| {
        let owner = names::owner(rule);
        let service = view.footprint(&owner).service;
        owner != *task.prefix()
            && (!names::is_of_a_service(rule) || service.is_some_and(|it| it.want == Want::Present))
    };
    let user = match balancer.users_of_pool(&pool.name).find(is_others) {
        Some(rule) => format!("the rule {rule}"),
        None if !pool.ip_configurations.is_empty() => "network interfaces".into(),
        None => return Ok(()),
    };
    Err(Error::unready(format!(
        "externalTrafficPolicy: Local needs the backend pool {}, which is taken by {user}",
        pool.name
    )))
}

/// Whether the load balancer must not be deleted, even with no Service on it.
fn must_stay(view: &View, placement: &Placement, balancer: &Resource<LoadBalancer>) -> bool {
    let is_ours = |pool: &Resource<BackendPool>| {
        names::is_shared_pool(&view.config.cluster, &pool.name)
            || names::may_be_local_pool(view.config, pool)
    };
    placement.preconfigured || balancer.is_basic() || !balancer.pools.iter().all(is_ours)
}
