//! AWS's load balancers as the kit's `Reconciler`. Each Service has a state of its own.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cloud_api::{
    Annotations, Cluster, Error, Membership, Mode, NodeFilter, OtherController, Report, Result,
    Scope, Service, State, Want,
};
use cloud_kit::{Next, Pass, Reconciler, Recovery, Step, Task};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use super::annotations::{NODE_LABELS, pairs};
use super::apply::{Target, apply};
use super::external;
use super::members::{self, Backends};
use super::observe::{Observer, Query};
use super::observed::ObservedState;
use super::order::{self, Rejection};
use super::plan::{self, PlanInput};
use super::progress::{Call, READ, Reply, Request, SyncState, Wanted};
use super::recent_writes::{Read, RecentWrites};
use super::rule_writer::RuleWriter;
use super::spec::Spec;
use super::steps::{Plan, Planned, SHARED_GROUP, Write};
use crate::account::Account;
use crate::api::unless_superseded;

pub(crate) struct Balancers {
    pub(super) account: Arc<Account>,
    pub(super) observer: Observer,
    recent_writes: RecentWrites,
    rules: RuleWriter,
    /// When it was first asked to write. Until then another process may have been the leader.
    started: OnceLock<Instant>,
    /// Since when each Service has been waiting for AWS, by its load balancer's name.
    pub(super) waiting: Mutex<HashMap<String, Instant>>,
}

impl Balancers {
    pub fn new(account: Arc<Account>) -> Self {
        Self {
            observer: Observer::new(account.clone()),
            recent_writes: RecentWrites::new(account.read_lag),
            rules: RuleWriter::new(),
            started: OnceLock::new(),
            waiting: Mutex::default(),
            account,
        }
    }

    /// The state of a Service that needs no call.
    pub(super) fn without_work(&self, task: &Task<Wanted>) -> Option<State> {
        match (task.service.want, task.scope) {
            (Want::Absent, Scope::Everything) => None,
            (Want::Absent, _) => Some(State::Ready(task.service.ingress.clone())),
            _ => self.is_elsewhere(&task.service).then_some(State::Elsewhere),
        }
    }

    fn is_elsewhere(&self, service: &Service) -> bool {
        external::is_elsewhere(service, &self.account.site.config)
    }

    /// Whether the read may miss the last writes of the previous process.
    fn may_miss_earlier_writes(&self, mode: Mode, read: &Read) -> bool {
        let young = |started: &Instant| read.began < *started + self.account.read_lag;
        mode == Mode::Apply && self.started.get().is_some_and(young)
    }

    /// Whether the status names a load balancer, or a listener names a target group, that reads do
    /// not show and that the previous process may have just created.
    pub(super) fn awaits_consistent_read(
        &self,
        service: &Service,
        mode: Mode,
        read: &Read,
        observed: &ObservedState,
    ) -> bool {
        let known = observed.classic.is_some()
            || observed.network.is_some()
            || observed.existence.keys().any(|label| label != SHARED_GROUP);
        let is_ours = !service.ingress.is_empty() && !self.is_elsewhere(service);
        let mut listeners = observed.network.iter().flat_map(|lb| &lb.listeners);
        let lacks_group = listeners.any(|listener| {
            !listener.target.is_empty()
                && observed.target_groups.iter().all(|group| group.name != listener.target)
        });
        self.may_miss_earlier_writes(mode, read) && ((is_ours && !known) || lacks_group)
    }

    /// Whether the Service may have a resource or a rule that the read does not show yet.
    pub(super) fn may_have_more(&self, read: &Read, observed: &ObservedState) -> bool {
        let missed = self.recent_writes.missed.view(&read.name, None, read.began);
        missed.settled().is_some() || !observed.maybe_made.is_empty()
    }

    /// `None` if the instances among the members must stay as they are, or none is wanted.
    pub(super) fn backends(
        &self,
        cluster: &Cluster,
        service: &Service,
        state: &SyncState,
    ) -> Option<Backends> {
        let is_needed =
            state.outcomes.first().is_none_or(|observed| members::has_instances(service, observed));
        is_needed.then(|| Backends::of(&self.account.site, cluster, service, &state.machines))?
    }

    /// Plans for every possible outcome, so that a write of unknown outcome is repeated or
    /// reverted.
    pub(super) fn plan(
        &self,
        task: &Task<Wanted>,
        cluster: &Cluster,
        mode: Mode,
        state: &SyncState,
    ) -> Plan {
        let site = &self.account.site;
        let service = &*task.service;
        let backends = self.backends(cluster, service, state);
        let spec = task.wanted.spec.as_deref();
        let external = spec.ok().filter(|spec| spec.external.is_some());
        let plan_for = |observed: &ObservedState| {
            let name = observed.network.as_ref().map(|lb| lb.name.clone());
            let name = name.or_else(|| Some(external::balancer_name(site, service, external?)));
            let input = PlanInput {
                site,
                cluster,
                service,
                name: name
                    .filter(|_| observed.classic.is_none())
                    .unwrap_or_else(|| service.uid.cloud_name()),
                observed,
                backends: backends.as_ref(),
                machines: &state.machines,
                waits: mode == Mode::Apply,
            };
            plan::of(&input, spec, task.scope)
        };
        let mut plan = order::merge(state.outcomes.iter().map(plan_for).collect());
        if let Some(distrusted) = &state.distrusted {
            order::reassert(&mut plan.writes, || plan_for(distrusted).writes);
        }
        plan
    }

    fn steps(
        &self,
        task: &Task<Wanted>,
        pass: &Pass<Wanted>,
        state: &SyncState,
    ) -> Vec<Step<Call>> {
        let service = &task.service;
        let uid = || [task.service.uid.clone()];
        let sync = task.wanted.alive.subscribe();
        let call = |request| Call { request, mode: pass.mode, sync: sync.clone() };
        let read_again = || {
            let query = Query {
                service: service.clone(),
                cluster: pass.cluster.clone(),
                spec: task.wanted.spec.clone().ok().filter(|_| task.scope == Scope::Everything),
                since: task.since,
            };
            vec![Step::read(READ, call(Request::Read(query)), uid())]
        };
        if !state.is_from(&sync) {
            return read_again();
        }
        let (Some(read), Some(observed)) = (&state.read, state.outcomes.first()) else {
            return vec![];
        };
        if state.rejections.contains_key(READ)
            || self.awaits_consistent_read(service, pass.mode, read, observed)
        {
            return vec![];
        }
        let mut unread = members::instances(&self.account.site, pass.cluster, service, observed);
        unread.retain(|id| !state.machines.contains_key(id));
        if !unread.is_empty() {
            return vec![Step::read(READ, call(Request::Instances(unread, task.since)), uid())];
        }
        let plan = self.plan(task, pass.cluster, pass.mode, state);
        let writes = order::safe_now(plan.writes, &state.rejections, &observed.groups);
        if writes.is_empty()
            && (plan.holds_listener || plan.holds_member)
            && state.written_since_read
        {
            return read_again();
        }
        let step = |planned: Planned| {
            let target = Target { read: read.clone(), arns: observed.arns(&read.name) };
            let resource = planned.write.resource();
            let call = call(Request::Write(Box::new(planned.write), target, plan.warnings.clone()));
            Step::write(resource, call, [(service.uid.clone(), planned.changes)])
        };
        writes.into_iter().map(step).collect()
    }
}

impl Reconciler for Balancers {
    const SHARED: bool = false;
    type Wanted = Wanted;
    type State = SyncState;
    type Call = Call;
    type Reply = Reply;

    fn wanted(&self, service: &Service, scope: Scope) -> Wanted {
        let mut warnings = Vec::new();
        let spec = Spec::of(service, &self.account.site.config, &mut warnings).map(Arc::new);
        if scope != Scope::Everything || service.want != Want::Present {
            warnings.clear();
        }
        Wanted { spec, warnings, alive: watch::Sender::new(()) }
    }

    fn next(&self, pass: &Pass<Wanted>, state: &SyncState) -> Next<Call> {
        // A stage ends before the next is planned.
        let due = pass
            .tasks()
            .filter(|task| state.calls_under_way == 0 && self.without_work(task).is_none());
        due.flat_map(|task| self.steps(task, pass, state)).collect::<Vec<_>>().into()
    }

    fn begin(&self, state: &mut SyncState, call: &Call) {
        if !state.is_from(&call.sync) {
            *state = SyncState { sync: Some(call.sync.clone()), ..SyncState::default() };
        }
        state.calls_under_way += 1;
        if call.mode == Mode::Apply {
            self.started.get_or_init(Instant::now);
        }
    }

    async fn send(&self, call: &Call) -> Result<Reply> {
        let account = &*self.account;
        let mut reply = Reply::default();
        match &call.request {
            Request::Read(query) => {
                reply.read =
                    Some(Box::new(Box::pin(self.observer.read(query, &self.recent_writes)).await?));
            }
            Request::Instances(ids, since) => {
                reply.machines = account.instance_cache.get(&account.apis, ids, *since).await?;
            }
            Request::Write(write, target, _) => {
                let sent =
                    apply(account, &self.recent_writes, &self.rules, target, (**write).clone());
                // Rule edits are not cancelled, since their call may be batched with other
                // Services'.
                match **write {
                    Write::Rules(_) => sent.await?,
                    _ => unless_superseded(call.sync.clone(), sent).await?,
                }
            }
        }
        Ok(reply)
    }

    fn simulate(&self, _: &SyncState, _: &Call) -> Result<Reply> {
        Ok(Reply::default())
    }

    fn fold(&self, state: &mut SyncState, call: &Call, _: Instant, result: Result<Reply>) {
        state.calls_under_way -= 1;
        match (result, &call.request) {
            (Ok(_), Request::Write(write, _, warnings)) => {
                state.written_since_read = true;
                state.warnings.extend(warnings.iter().cloned());
                state.simulated.extend((call.mode != Mode::Apply).then(|| (**write).clone()));
                if order::is_removal(write) {
                    state.rejections.retain(|_, (kind, _)| *kind != Rejection::Full);
                }
                self.account.instance_cache.refresh(&mut state.machines);
            }
            (Ok(Reply { read: Some(read), .. }), _) => {
                state.read = Some(read.into());
                state.written_since_read = false;
            }
            (Ok(reply), _) => state.machines.extend(reply.machines),
            (Err(error), _) => {
                if let Some(kind) = order::rejection(call.write(), &error, self.account.read_lag) {
                    let resource = call.write().map_or(READ.into(), Write::resource);
                    state.rejections.insert(resource, (kind, error));
                }
            }
        }
        let Some(read) = &state.read else { return };
        state.outcomes = self.recent_writes.outcomes(read, &state.simulated);
        state.distrusted = self
            .may_miss_earlier_writes(call.mode, read)
            .then(|| self.recent_writes.distrusted(read))
            .flatten();
        if call.mode == Mode::Apply && call.write().is_some() {
            self.recent_writes
                .uses
                .record(read.name.clone(), state.outcomes.first().map(ObservedState::uses));
        }
    }

    fn recovery(&self, call: &Call, error: &Error) -> Recovery {
        match order::rejection(call.write(), error, self.account.read_lag) {
            Some(_) => Recovery::Replan,
            None => Recovery::Fail,
        }
    }

    fn report(&self, task: &Task<Wanted>, pass: &Pass<Wanted>, state: &SyncState) -> Report {
        self.build_report(task, pass, state)
    }

    fn read_lag(&self) -> Duration {
        self.account.read_lag
    }

    fn node_labels(&self, service: &Service) -> Option<Vec<String>> {
        Some(pairs(Annotations::new(&service.annotations), &NODE_LABELS).into_keys().collect())
    }

    fn node_filter(&self, service: &Service) -> NodeFilter<'_> {
        let is_selected = members::selector(service);
        Box::new(move |node| {
            is_selected(node) && members::instance_of(&self.account.site, node).is_some()
        })
    }

    fn membership(&self, service: &Service) -> Membership {
        let is_served = self.account.site.config.serves_external;
        if is_served && external::has_ip_targets(service) {
            Membership::Endpoints
        } else {
            Membership::Nodes
        }
    }

    fn other_controller(&self) -> Option<OtherController> {
        Some(external::controller(self.account.site.config.serves_external))
    }
}
