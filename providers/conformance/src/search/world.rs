//! A cluster on a fake cloud, the controllers between them, and the judge.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Cluster, Impact, Service, Tags, Uid, Want};
use cloud_controller_core::drift::Resync;
use cloud_mocks::cloud::Machine;
use cloud_mocks::harsh::Harshness;
use cloud_mocks::inspect::{Facts, Inspect, Paging, Tampering};
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Violation;
use super::activity::{Activity, GATHERING, Unfinished};
use super::api::{Api, Marks};
use super::controllers::{Context, NodeJob};
use super::judge::{Foreign, Judge, SharedJudge};
use crate::{Rig, service};

/// Longer than the longest backoff, and than the longest gap between two confirming passes.
const AT_REST: Duration = Duration::from_secs(340);
/// Controllers that work for longer than this without a fault are not converging.
const WAIT_LIMIT: Duration = Duration::from_secs(3600);

/// One cloud configuration to search, such as AWS with NLBs.
pub struct Target<C> {
    /// A new rig on a paused clock.
    pub rig: fn() -> LocalBoxFuture<'static, Rig<C>>,
    /// Starts a machine.
    pub launch: fn(&C) -> Machine,
    /// Adds the annotations that each Service has.
    pub add_annotations: fn(&mut Service),
    /// The disruption that this cloud cannot avoid in a change from one spec to another.
    pub impact: fn(&Service, &Service) -> Impact,
}

/// The state that survives a restart, apart from the cloud and the cluster.
#[derive(Clone, Default)]
struct Site {
    /// The machines that exist.
    machines: Vec<Machine>,
    launched: usize,
    /// How many of each Service's Pods have been replaced.
    rolled: BTreeMap<String, u8>,
    /// The controllers that the flags turn on, apart from the service controller.
    duties: Vec<NodeJob>,
}

/// A snapshot of an idle world.
pub(super) struct Saved<C: Inspect> {
    cloud: C::Saved,
    cluster: Arc<Cluster>,
    marks: BTreeMap<Uid, Marks>,
    site: Site,
    foreign: Foreign,
    at: Instant,
}

/// A cluster on a fake cloud, each of whose writes is judged.
///
/// Edits reach the controllers together, when time is next allowed to pass.
pub struct World<C> {
    /// The provider and its cloud.
    pub rig: Rig<C>,
    pub(super) resync: Resync,
    launch: fn(&C) -> Machine,
    add_annotations: fn(&mut Service),
    site: Site,
    api: Arc<Api>,
    judge: SharedJudge,
    activity: Activity,
    /// The tasks of the running controllers: the service controller, and in the next field the
    /// others.
    services: JoinSet<()>,
    duties: (Vec<NodeJob>, JoinSet<()>),
}

impl<C: Inspect> World<C> {
    pub(super) async fn new(target: &Target<C>) -> Self {
        let rig = (target.rig)().await;
        let judge = Arc::new(Mutex::new(Judge::new(rig.cloud.clone(), target.impact)));
        Self {
            api: Arc::new(Api::new(rig.shared_cluster(), judge.clone())),
            rig,
            resync: Resync { period: Duration::ZERO, repairs: false },
            launch: target.launch,
            add_annotations: target.add_annotations,
            site: Site::default(),
            judge,
            activity: Activity::new(),
            services: JoinSet::new(),
            duties: Default::default(),
        }
    }

    /// Adds two Nodes, optionally a Service that never changes, and then resources that others own.
    pub(super) async fn add_fixtures(&mut self, bystander: bool, more: impl FnOnce(&C)) {
        (0..2).for_each(|_| self.add_node());
        if bystander {
            self.put(service("bystander", &[80]));
        }
        self.start(false);
        self.rest().await.expect("the first Service is settled");
        let before = self.rig.cloud.facts();
        self.rig.cloud.plant();
        more(&self.rig.cloud);
        self.judge.lock().foreign = Foreign::added(&before, &self.rig.cloud.facts());
    }

    pub(super) fn set_layout(&self, layout: Option<super::Layout>) {
        self.judge.lock().layout = layout;
    }

    pub(super) fn save(&self) -> Saved<C> {
        Saved {
            cloud: self.rig.cloud.save(),
            cluster: self.rig.cluster(),
            marks: self.api.marks(),
            site: self.site.clone(),
            foreign: self.judge.lock().foreign.clone(),
            at: Instant::now(),
        }
    }

    /// Restores the saved world an hour later, and from then on judges each write.
    pub(super) async fn resume(
        &mut self,
        saved: &Saved<C>,
        harshness: Option<Harshness>,
        paging: Paging,
    ) {
        self.rig.cloud.restore(&saved.cloud);
        sleep_until(saved.at + Duration::from_secs(3600)).await;
        self.rig.cloud.set_paging(paging);
        if let Some(harshness) = harshness {
            self.rig.make_harsh(harshness).await;
        }
        self.rig.edit(|cluster| *cluster = Cluster::clone(&saved.cluster));
        self.api.set_marks(saved.marks.clone());
        self.site = saved.site.clone();
        let mut judge = self.judge.lock();
        judge.read_lag = self.rig.setup.read_lag;
        judge.foreign = saved.foreign.clone();
        judge.machines =
            self.site.machines.iter().map(|m| (m.node_name.clone(), saved.at)).collect();
        judge.cluster_changed(&saved.cluster, true);
        judge.look();
        let judge = Arc::downgrade(&self.judge);
        self.after_each_write(move |_, write| {
            judge.upgrade().iter().for_each(|judge| judge.lock().judge(write));
        });
    }

    pub(super) fn after_each_write(&self, act: impl Fn(&C, &str) + Send + Sync + 'static) {
        let cloud = Arc::downgrade(&self.rig.cloud);
        self.rig.cloud.tap().observe(move |call| {
            if let Some(cloud) = cloud.upgrade().filter(|_| call.write) {
                act(&cloud, &format!("{} {}", call.operation, call.target));
            }
        });
    }

    /// Reports a violation of invariant 4 unless `holds` is true after each write.
    pub fn require(&self, what: &'static str, holds: impl Fn(&C) -> bool + Send + Sync + 'static) {
        let judge = Arc::downgrade(&self.judge);
        self.after_each_write(move |cloud, write| {
            if let Some(judge) = judge.upgrade().filter(|_| !holds(cloud)) {
                judge.lock().report(4, format!("after {write}: it is not so that {what}"));
            }
        });
    }

    /// Adds or changes a Service.
    pub fn put(&mut self, mut service: Service) {
        (self.add_annotations)(&mut service);
        self.put_as_it_is(service);
    }

    /// Like [`World::put`], without the target's annotations.
    pub fn put_as_it_is(&mut self, service: Service) {
        // A Service regains a load balancer only after a type change, which clears its addresses.
        self.rig.edit(|cluster| {
            cluster.services.retain(|uid, old| {
                *uid != service.uid || old.want == Want::Present || service.want == Want::Absent
            });
        });
        self.rig.put(&service);
    }

    /// The Service of that name, if it is listed.
    pub fn service(&self, name: &str) -> Option<Service> {
        self.rig.cluster().services.get(&service(name, &[]).uid).map(|s| Service::clone(s))
    }

    /// Deletes the Service of that name, if it is listed.
    pub fn delete(&mut self, name: &str) {
        if let Some(mut service) = self.service(name) {
            service.want = Want::Absent;
            self.put_as_it_is(service);
        }
    }

    /// Starts a machine and adds its Node, which has a pod CIDR.
    pub fn add_node(&mut self) {
        let machine = self.outside(self.launch);
        self.judge.lock().machines.insert(machine.node_name.clone(), Instant::now());
        let range = format!("10.244.{}.0/24", self.site.launched).parse().unwrap();
        self.rig.join(&machine);
        self.rig.edit_node(&machine, |node| node.pod_cidrs = vec![range]);
        self.site.machines.push(machine);
        self.site.launched += 1;
    }

    /// The machines that exist, the oldest first.
    pub fn machines(&self) -> Vec<Machine> {
        self.site.machines.clone()
    }

    /// Takes a Node out of the load balancers, or puts it back.
    pub fn set_backend(&mut self, machine: &Machine, backend: bool) {
        self.rig.edit_node(machine, |node| node.backend = backend);
    }

    /// Takes every Node out of the load balancers, and adds a new one.
    pub fn replace_nodes(&mut self) {
        self.machines().iter().for_each(|old| self.set_backend(old, false));
        self.add_node();
    }

    /// Terminates a machine, and deletes its Node.
    pub fn end_node(&mut self, machine: &Machine) {
        self.outside(|cloud| cloud.terminate(machine));
        self.site.machines.retain(|other| other != machine);
        self.rig.remove_node(machine);
        let mut judge = self.judge.lock();
        judge.machines.remove(&machine.node_name);
        judge.outside_edit = Some(Instant::now());
    }

    /// Replaces the oldest Pod of the Service of that name.
    pub fn roll(&mut self, name: &str) {
        *self.site.rolled.entry(name.into()).or_default() += 1;
    }

    /// Changes what the caches show.
    pub fn edit_caches(&mut self, edit: impl FnOnce(&mut Cluster)) {
        self.rig.edit(edit);
    }

    /// Turns the route controller on.
    pub fn keep_routes(&mut self) {
        self.site.duties.push(NodeJob::Routes);
    }

    /// Turns on the controller that deletes the Nodes whose instances are gone.
    pub fn check_liveness(&mut self) {
        self.site.duties.push(NodeJob::Liveness);
    }

    /// Turns the tagging controller on, with one tag that is wanted or unwanted.
    pub fn keep_tag(&mut self, wanted: bool) {
        let tag = Tags::from([("team".into(), "web".into())]);
        self.site.duties.retain(|duty| !matches!(duty, NodeJob::Tag(_) | NodeJob::Untag(_)));
        self.site.duties.push(if wanted { NodeJob::Tag(tag) } else { NodeJob::Untag(tag) });
    }

    /// Edits the resources of a Service as somebody else would.
    pub fn tamper(&mut self, name: &str, tampering: Tampering) {
        self.outside(|cloud| cloud.tamper(service(name, &[]).uid.as_str(), tampering));
        let mut judge = self.judge.lock();
        judge.is_tampered_with = true;
        match tampering {
            Tampering::Open => judge.opened = Some(Instant::now()),
            Tampering::DropListeners => judge.listeners_dropped = Some(Instant::now()),
            _ => {}
        }
        judge.outside_edit = Some(Instant::now());
    }

    /// Makes a change that is no write of the provider's, and so is not judged.
    fn outside<T>(&self, edit: impl FnOnce(&C) -> T) -> T {
        self.judge.lock().judge("the last operation");
        let outcome = edit(&self.rig.cloud);
        self.judge.lock().look();
        outcome
    }

    fn context(&self) -> Context {
        Context {
            provider: self.rig.provider.clone(),
            api: self.api.clone(),
            judge: self.judge.clone(),
            activity: self.activity.clone(),
            resync: self.resync,
            read_lag: self.rig.setup.read_lag,
        }
    }

    /// Starts the controllers, in place of any that run.
    pub(super) fn start(&mut self, takes_over: bool) {
        self.activity = Activity::new();
        self.services = JoinSet::new();
        self.duties = Default::default();
        self.publish();
        self.judge.lock().took_over = takes_over.then(Instant::now);
        self.context().run_services(&mut self.services, takes_over);
    }

    pub(super) async fn restart(&mut self) {
        self.rig.restart().await;
        self.start(true);
    }

    /// Publishes the edits so far to the judge and the controllers.
    pub(super) fn publish(&mut self) {
        self.judge.lock().judge("the last operation");
        self.rig.edit(|cluster| {
            let endpoints = |service: &Arc<Service>| {
                let rolled = self.site.rolled.get(&service.name).copied().unwrap_or_default();
                (service.uid.clone(), super::pods::endpoints(service, rolled, &self.site.machines))
            };
            cluster.endpoints = cluster.services.values().map(endpoints).collect();
        });
        let cluster = self.api.publish();
        self.judge.lock().cluster_changed(&cluster, self.activity.is_quiet());
        self.activity.touch();
        if self.duties.0 != self.site.duties {
            self.duties = (self.site.duties.clone(), JoinSet::new());
            for duty in self.site.duties.clone() {
                self.context().run_duty(&mut self.duties.1, duty);
            }
        }
    }

    /// Runs the controllers until each has had a result that is not pending, and returns the first
    /// failure.
    pub(super) async fn pass(&mut self) -> Result<(), String> {
        self.work_until(GATHERING).await
    }

    /// Lets the controllers work until their last retry and their last confirming pass are over.
    pub(super) async fn rest(&mut self) -> Result<(), String> {
        self.work_until(AT_REST).await
    }

    async fn work_until(&mut self, idle: Duration) -> Result<(), String> {
        self.publish();
        let began = Instant::now();
        loop {
            sleep(idle.saturating_sub(self.activity.idle()).max(GATHERING)).await;
            if let Some(Err(ended)) =
                self.services.try_join_next().or(self.duties.1.try_join_next())
            {
                std::panic::resume_unwind(ended.into_panic());
            }
            let unfinished = self.activity.unfinished();
            let is_pending = unfinished.values().any(|why| *why == Unfinished::Pending);
            let is_idle = self.activity.idle() >= idle && !is_pending;
            if is_idle && unfinished.is_empty() {
                return Ok(());
            }
            if is_idle || began.elapsed() > WAIT_LIMIT || self.judge.lock().violation.is_some() {
                return Err(format!("unfinished: {unfinished:?}"));
            }
        }
    }

    /// The first violation so far.
    pub(super) fn violation(&self) -> Result<(), Violation> {
        self.judge.lock().violation.clone().map_or(Ok(()), Err)
    }

    /// The cloud's final state, or the first violation.
    pub(super) fn state(&self) -> Result<Facts, Violation> {
        let (views, mut judge) = (self.api.services(), self.judge.lock());
        judge.judge("the last operation");
        for view in views.iter().filter(|view| view.service.allowed_sources().is_ok()) {
            let (service, condition) = (&view.service, &view.condition);
            let fronts = self.rig.cloud.fronts(service.uid.as_str());
            let held: BTreeSet<_> = fronts.into_iter().map(|front| front.address).collect();
            let told: BTreeSet<_> = service.ingress.iter().map(ToString::to_string).collect();
            if held != told || !condition.as_ref().is_some_and(|condition| condition.is_true()) {
                let status = format!("{told:?}, {condition:?}");
                judge.report(1, format!("{service} is at {held:?}, and its status says {status}"));
            }
        }
        drop(judge);
        self.violation().map(|()| self.rig.cloud.facts())
    }
}
