//! One write of a shared load balancer: the due Services' entries change, all else stays.

use std::collections::BTreeSet;

use cloud_api::{Action, Change, Error, Impact, IpFamily, Result};
use serde_json::{Value, json};

use super::children::Children;
use super::rule::Ends;
use super::{
    FRONTENDS, Facts, Goal, Merged, POOLS, PROBES, RULES, Side, Task, frontend, names, probe, rule,
};
use crate::arm::{Edit, Json, name_of};
use crate::load_balancers::spec::Spec;

const NAT: [&str; 2] = ["properties/inboundNatRules", "properties/inboundNatPools"];
const KIND: &str = "load balancer";

/// How far a write goes. Each stage includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Frontends only, so that an address is known before traffic can reach it.
    Reserve,
    /// Rules and probes, and the removal of deleted Services.
    Serve,
    /// The removal of Services that have moved to the other load balancer.
    Retire,
}

struct Draft<'a> {
    facts: Facts<'a>,
    id: String,
    observed: &'a Value,
    frontends: Children,
    pools: Children,
    rules: Children,
    probes: Children,
}

pub(crate) fn plan(facts: Facts, side: Side, stage: Stage, tasks: &[&Task]) -> Merged {
    let observed = facts.snapshot.balancer(side);
    let body = observed.unwrap_or(&Value::Null);
    let [frontends, pools, rules, probes] =
        [FRONTENDS, POOLS, RULES, PROBES].map(|list| Children::new(body.items(list)));
    let id = side.balancer_id(facts.config);
    let mut draft = Draft { facts, id, observed: body, frontends, pools, rules, probes };
    let mut merged = Merged::default();

    // Leavers go first, so that a newcomer can take their ports.
    let leaves = |task: &&&Task| match &task.goal {
        Goal::Leave => stage >= Stage::Serve,
        Goal::Serve(spec) => spec.side != side && stage == Stage::Retire,
        Goal::Follow => false,
    };
    for task in tasks.iter().filter(leaves) {
        let changes = draft.prune(task, draft.frontends_in_use(task), &BTreeSet::new());
        changes.into_iter().for_each(|change| merged.note(task, change));
    }
    let mut served = None;
    for &task in tasks {
        let Some(spec) = task.spec().filter(|spec| spec.side == side) else { continue };
        match draft.serve(task, spec, stage) {
            Ok(changes) => {
                served = served.or(Some(task));
                changes.into_iter().for_each(|change| merged.note(task, change));
            }
            Err(error) => drop(merged.errors.insert(task.service.uid.clone(), error)),
        }
    }
    // The write that failed may have been the last one for a Service that is leaving.
    let leaver = tasks.iter().copied().find(|task| task.leaves() && body.in_state("Failed"));
    let served = served.or(leaver);
    if served.is_some() || !merged.changes.is_empty() {
        draft.finish(side, served, &mut merged);
    }
    merged
}

impl Draft<'_> {
    fn child_id(&self, list: &str, name: &str) -> String {
        format!("{}/{}/{name}", self.id, name_of(list))
    }

    /// The Service's own frontends, and those that its rules are on.
    fn frontends_in_use(&self, task: &Task) -> BTreeSet<String> {
        let shared = self.rules.owned(&task.prefix).map(rule::frontend_name);
        self.frontends
            .owned(&task.prefix)
            .map(Json::name)
            .chain(shared)
            .map(str::to_lowercase)
            .collect()
    }

    /// Nothing is changed unless all of the Service can be served.
    fn serve(&mut self, task: &Task, spec: &Spec, stage: Stage) -> Result<Vec<Change>> {
        let facts = self.facts;
        if self.observed.is("sku/name", "Basic") {
            let name = name_of(&self.id);
            return Err(Error::unready(format!(
                "{name} is a Basic load balancer: upgrade it to Standard"
            )));
        }
        let existing = spec
            .stacks
            .iter()
            .map(|stack| frontend::existing(facts, task, spec, stack, &self.frontends));
        let existing = existing.collect::<Result<Vec<_>>>()?;
        let mut taken: Vec<_> = existing.iter().flatten().cloned().collect();
        let (mut frontends, mut rules, mut probes) = (Vec::new(), Vec::new(), Vec::new());
        for (stack, name) in spec.stacks.iter().zip(existing) {
            let name = match name {
                Some(name) => name,
                None => {
                    let built = frontend::build(facts, task, spec, stack, &self.frontends, &taken)?;
                    let name = built.name().to_owned();
                    taken.push(name.clone());
                    frontends.push(built);
                    name
                }
            };
            for listener in spec.listeners.iter().filter(|_| stage >= Stage::Serve) {
                let probe = probe::wanted(&task.prefix, spec, stack, listener, &self.probes);
                let ends = Ends {
                    frontend: self.child_id(FRONTENDS, &name),
                    pool: self.child_id(POOLS, &names::pool(&facts.config.cluster, stack.family)),
                    probe: probe.as_ref().map(|probe| self.child_id(PROBES, probe.name())),
                };
                let rule = rule::wanted(facts.config, task, spec, stack, listener, ends);
                self.check_port(task, &rule)?;
                rules.push(rule);
                probes.extend(probe);
            }
        }

        let before = self.frontends_in_use(task);
        let mut changes: Vec<_> =
            frontends.into_iter().map(|built| self.put_frontend(built)).collect();
        if stage == Stage::Reserve {
            return Ok(changes);
        }
        for stack in &spec.stacks {
            let name = names::pool(&facts.config.cluster, stack.family);
            if self.pools.get(&name).is_none() {
                self.pools.put(json!({ "name": name }));
                changes.push(Change::new(Action::Create, "backend pool", name));
            }
        }
        changes.extend(probes.iter().filter_map(|wanted| probe::settle(&mut self.probes, wanted)));
        changes.extend(rules.iter().filter_map(|wanted| rule::settle(&mut self.rules, wanted)));
        let unused =
            before.into_iter().filter(|name| !taken.iter().any(|t| t.eq_ignore_ascii_case(name)));
        let kept = rules.iter().map(|rule| rule.name().to_lowercase()).collect();
        changes.extend(self.prune(task, unused.collect(), &kept));
        Ok(changes)
    }

    fn check_port(&self, task: &Task, wanted: &Value) -> Result<()> {
        if self.rules.get(wanted.name()).is_some_and(|own| rule::clashes(wanted, own)) {
            return Ok(());
        }
        let mut others =
            self.rules.all().chain(NAT.iter().flat_map(|list| self.observed.items(list)));
        match others
            .find(|other| rule::clashes(wanted, other) && names::owner(other.name()) != task.prefix)
        {
            None => Ok(()),
            Some(other) => Err(Error::unready(format!(
                "port {} of this address is taken by the rule {}",
                wanted.number("properties/frontendPort"),
                other.name()
            ))),
        }
    }

    fn put_frontend(&mut self, new: Value) -> Change {
        let address =
            |frontend| frontend::address(self.facts.snapshot, frontend).unwrap_or_default();
        let change = match self.frontends.get(new.name()) {
            None => Change::new(Action::Create, frontend::KIND, new.name()),
            Some(old) => Change::new(Action::Update, frontend::KIND, new.name())
                .field("address", address(old), address(&new))
                .impact(Impact::ChangesAddress),
        };
        self.frontends.put(new);
        change
    }

    /// Removes the Service's rules but for `kept`, and the probes and `frontends` left idle.
    fn prune(
        &mut self,
        task: &Task,
        frontends: BTreeSet<String>,
        kept: &BTreeSet<String>,
    ) -> Vec<Change> {
        let owned = |children: &Children| -> Vec<_> {
            children.owned(&task.prefix).map(|child| child.name().to_owned()).collect()
        };
        let mut changes = Vec::new();
        for name in
            owned(&self.rules).into_iter().filter(|name| !kept.contains(&name.to_lowercase()))
        {
            self.rules.remove(&name);
            changes.push(
                Change::new(Action::Delete, rule::KIND, name).impact(Impact::InterruptsTraffic),
            );
        }
        for name in owned(&self.probes).into_iter().chain([names::SHARED_PROBE.to_owned()]) {
            let uses = |rule: &Value| {
                name_of(rule.text("properties/probe/id")).eq_ignore_ascii_case(&name)
            };
            let in_use = || self.rules.owned(&task.prefix).chain(self.rules.all()).any(uses);
            if self.probes.get(&name).is_some() && !in_use() {
                self.probes.remove(&name);
                changes.push(Change::new(Action::Delete, probe::KIND, name));
            }
        }
        for name in frontends {
            if self.is_idle(task, &name)
                && let Some(gone) = self.frontends.remove(&name)
            {
                changes.push(
                    Change::new(Action::Delete, frontend::KIND, gone.name())
                        .impact(Impact::ChangesAddress),
                );
            }
        }
        changes
    }

    /// Whether a Service made the frontend, and nothing refers to it any more.
    fn is_idle(&self, task: &Task, name: &str) -> bool {
        let inbound = self.rules.all().chain(NAT.iter().flat_map(|list| self.observed.items(list)));
        let outbound = self
            .observed
            .items("properties/outboundRules")
            .iter()
            .flat_map(|rule| rule.items(FRONTENDS));
        let mut used = inbound.map(rule::frontend_name).chain(outbound.map(|f| name_of(f.id())));
        (names::owner(name) == task.prefix || names::is_of_a_service(name))
            && !used.any(|used| used.eq_ignore_ascii_case(name))
    }

    fn finish(self, side: Side, served: Option<&Task>, merged: &mut Merged) {
        let config = self.facts.config;
        let whole = |action| Change::new(action, KIND, name_of(&self.id));
        let ours = [IpFamily::V4, IpFamily::V6].map(|family| names::pool(&config.cluster, family));
        let spared = side.is_preconfigured(config)
            || self.observed.is("sku/name", "Basic")
            || self.pools.all().any(|pool| !ours.iter().any(|name| pool.is("name", name)));
        if self.frontends.all().next().is_none() && !spared {
            merged.note_whole(None, whole(Action::Delete));
            merged.edit = Some(Edit::Delete);
            return;
        }
        let (mut body, mut change) = (self.observed.clone(), whole(Action::Update));
        if body.is_null() {
            (body, change) = (config.new_resource(), whole(Action::Create));
            body.set("sku/name", "Standard");
        } else if body.in_state("Failed") {
            change = change.field("provisioningState", "Failed", "Succeeded");
        }
        let change = config.tags.apply(&mut body, change);
        if change.action == Action::Create || !change.fields.is_empty() {
            merged.note_whole(served, change);
        }
        if !merged.changes.is_empty() {
            body.set(FRONTENDS, self.frontends.into_list());
            body.set(POOLS, self.pools.into_list());
            body.set(RULES, self.rules.into_list());
            body.set(PROBES, self.probes.into_list());
            merged.edit = Some(Edit::Put(body));
        }
    }
}

/// The IDs of the frontends that the changes remove.
pub(crate) fn removed_frontends(balancer_id: &str, changes: &[Change]) -> Vec<String> {
    let removed = changes.iter().filter(|c| c.action == Action::Delete && c.kind == frontend::KIND);
    removed.map(|change| format!("{balancer_id}/{}/{}", name_of(FRONTENDS), change.name)).collect()
}
