//! One round: the stages in which due Services are settled, new things before old ones go.

mod job;
mod making;
mod members;
mod merged_write;

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Cluster, Error, Mode, Report, Result, Scope, State, Uid, Want};
use futures::future::OptionFuture;
use tokio::sync::OnceCell;

pub(super) use self::job::Job;
use self::job::Sequel;
use self::merged_write::Target;
use super::observe::{self, Snapshot, required};
use super::plan::balancer::{self, Stage};
use super::plan::footprint::{self, Footprints};
use super::plan::members::check_reachable;
use super::plan::security_group::{self, Stage as Security};
use super::plan::{Errand, Facts, Goal, Side, Task, frontend, private_link, public_ip};
use super::spec::{Spec, named_group};
use super::vacancy;
use crate::Cloud;

pub(super) struct Round<'a> {
    cloud: &'a Cloud,
    mode: Mode,
    cluster: Arc<Cluster>,
    /// The Services that are still in the round.
    entries: BTreeMap<Uid, Entry>,
    sequels: Vec<Sequel>,
    /// What the Services occupied before this round wrote anything.
    former: Footprints,
    /// Why a load balancer may no longer be as the snapshot has it.
    doubt: Option<Error>,
}

struct Entry {
    job: Job,
    task: Task,
    /// A failure that is reported at the end, and stops no stage.
    error: Option<Error>,
    /// Its pools could not be brought in line with the Nodes.
    lacks_members: bool,
    /// It leaves only to come back with a new public IP. These it keeps.
    returns_with: Option<Vec<String>>,
}

impl<'a> Round<'a> {
    pub(super) fn new(cloud: &'a Cloud, mode: Mode, jobs: Vec<Job>) -> Self {
        let cluster = jobs.last().map(|job| job.cluster.now()).unwrap_or_default();
        let (mut entries, had_company) = (BTreeMap::new(), jobs.len() > 1);
        for mut job in jobs.into_iter().filter(|job| !job.is_abandoned()) {
            let Some(service) = cluster.services.get(&job.uid).cloned() else {
                let unlisted = Report::unlisted(&job.uid).state;
                job.report(unlisted);
                continue;
            };
            if service.paused {
                job.report(Report::paused().state);
                continue;
            }
            job.had_company |= had_company;
            let mut error = None;
            let goal = match service.want {
                _ if job.scope == Scope::Members => Goal::Follow,
                Want::Absent => Goal::Leave,
                _ => {
                    let spec;
                    (spec, job.warnings) = Spec::parse(&service, &cloud.config);
                    error = spec.as_ref().err().cloned();
                    spec.map_or(Goal::Follow, |spec| Goal::Serve(Arc::new(spec)))
                }
            };
            let task = Task { prefix: service.uid.cloud_name(), service, goal };
            entries.insert(
                job.uid.clone(),
                Entry { job, task, error, lacks_members: false, returns_with: None },
            );
        }
        Self {
            cloud,
            mode,
            cluster,
            entries,
            sequels: Vec::new(),
            former: Footprints::new(),
            doubt: None,
        }
    }

    /// `None` if there is nothing more to do: each Service then has its report.
    pub(super) async fn observe(&mut self, zones: &OnceCell<Vec<String>>) -> Option<Snapshot> {
        if self.entries.is_empty() {
            return None;
        }
        match observe::snapshot(self.cloud, zones, &self.tasks()).await {
            Ok(snapshot) => Some(snapshot),
            Err(error) => {
                for entry in std::mem::take(&mut self.entries).into_values() {
                    entry.job.report(Err(error.clone()));
                }
                None
            }
        }
    }

    pub(super) async fn run(&mut self, snapshot: &mut Snapshot) -> Vec<Sequel> {
        self.prepare(snapshot).await;
        if !self.entries.is_empty() {
            self.find_vacant(snapshot).await;
            let (cloud, cluster) = (self.cloud, self.cluster.clone());
            let wanted = self.entries.values().any(|entry| !entry.task.leaves());
            let fleet = OptionFuture::from(wanted.then(|| members::observe(cloud, &cluster)));
            if let (Some(fleet), ()) = tokio::join!(fleet, self.make(snapshot)) {
                self.follow_nodes(snapshot, &fleet).await;
            }
            let closing = self.hold_back();
            for side in Side::BOTH {
                self.write(snapshot, Target::Balancer(side, Stage::Retire), self.uids(|_| true))
                    .await;
            }
            self.mend_other_side(snapshot).await;
            self.write(snapshot, Target::Security(Security::Close), closing).await;
            self.conclude(snapshot);
        }
        std::mem::take(&mut self.sequels)
    }

    fn facts<'b>(&'b self, snapshot: &'b Snapshot) -> Facts<'b> {
        Facts { config: &self.cloud.config, cluster: &self.cluster, snapshot }
    }

    fn tasks(&self) -> Vec<&Task> {
        self.entries.values().map(|entry| &entry.task).collect()
    }

    fn uids(&self, chosen: impl Fn(&Task) -> bool) -> Vec<Uid> {
        self.entries
            .iter()
            .filter(|(_, entry)| chosen(&entry.task))
            .map(|(uid, _)| uid.clone())
            .collect()
    }

    /// From here on the Service keeps what it has.
    fn fail(&mut self, uid: &Uid, error: Error) {
        if let Some(entry) = self.entries.get_mut(uid) {
            (entry.task.goal, entry.returns_with) = (Goal::Follow, None);
            entry.error.get_or_insert(error);
        }
    }

    /// Takes the Service out of this round if it has errands to run first.
    fn send_off(&mut self, uid: &Uid, errands: Result<Vec<Errand>>) {
        match errands {
            Err(error) => self.fail(uid, error),
            Ok(errands) if errands.is_empty() => {}
            Ok(errands) => {
                let job = self.entries.remove(uid).map(|entry| entry.job);
                self.sequels.extend(job.map(|job| Sequel { job, errands, outcome: None }));
            }
        }
    }

    /// Public IPs must exist before a frontend comes, and private links be gone before one goes.
    async fn prepare(&mut self, snapshot: &mut Snapshot) {
        self.entries.values().for_each(|entry| entry.job.correct(snapshot));
        self.former = footprint::survey(self.facts(snapshot));
        for uid in self.uids(|task| !task.follows()) {
            let errands = self.prepare_addresses(snapshot, &uid);
            self.send_off(&uid, errands);
        }

        let mut removed = BTreeMap::<Uid, Vec<String>>::new();
        for side in Side::BOTH {
            let id = side.balancer_id(&self.cloud.config);
            let planned = balancer::plan(self.facts(snapshot), side, Stage::Retire, &self.tasks());
            for (uid, changes) in planned.changes {
                removed.entry(uid).or_default().extend(balancer::removed_frontends(&id, &changes));
            }
            planned.errors.into_iter().for_each(|(uid, error)| self.fail(&uid, error));
        }
        removed.retain(|_, frontends| !frontends.is_empty());
        let linked = self.tasks().into_iter().filter(|task| {
            removed.contains_key(&task.service.uid)
                || task.spec().is_some_and(|s| s.private_link.is_some())
        });
        let collections =
            linked.flat_map(|task| private_link::collections(self.facts(snapshot), task)).collect();
        snapshot.list(self.cloud, collections).await;
        self.entries.values().for_each(|entry| entry.job.correct(snapshot));
        for (uid, frontends) in removed {
            let Some(task) = self.entries.get(&uid).map(|e| &e.task).filter(|t| !t.follows())
            else {
                continue;
            };
            let facts = self.facts(snapshot);
            let unread =
                private_link::collections(facts, task).map(|path| snapshot.listed(&path).err());
            let errands = required(unread.into_iter().flatten()).and_then(|()| {
                frontends
                    .iter()
                    .map(|id| private_link::remove(facts, task, id))
                    .collect::<Result<Vec<_>>>()
            });
            self.send_off(&uid, errands.map(|errands| errands.into_iter().flatten().collect()));
        }
    }

    fn prepare_addresses(&mut self, snapshot: &Snapshot, uid: &Uid) -> Result<Vec<Errand>> {
        let facts = Facts { config: &self.cloud.config, cluster: &self.cluster, snapshot };
        let Some(entry) = self.entries.get_mut(uid) else { return Ok(Vec::new()) };
        let Some(spec) = entry.task.spec().cloned() else {
            let group = named_group(&entry.task.service, &super::annotations::PIP_GROUP);
            let collection =
                group.map(|group| facts.config.network_collection(group, public_ip::COLLECTION));
            return required(collection.and_then(|path| snapshot.listed(&path).err()))
                .map(|()| Vec::new());
        };
        if !spec.access.is_empty() && snapshot.security_group.is_none() {
            let id = facts
                .config
                .security_group_id
                .as_deref()
                .unwrap_or("(securityGroupName is not set)");
            return Err(Error::unready(format!("the network security group {id} does not exist")));
        }
        if let Some(former) = self.former.get(&entry.task.prefix) {
            check_reachable(facts, former, &spec)?;
        }
        let (kept, outdated) = public_ip::keepers(facts, &entry.task, &spec)?;
        if outdated {
            (entry.task.goal, entry.returns_with) = (Goal::Leave, Some(kept));
            return Ok(Vec::new());
        }
        public_ip::prepare(facts, &entry.task, &spec)
    }

    /// A crash can leave a security entry whose address nothing accounts for any more.
    async fn find_vacant(&mut self, snapshot: &mut Snapshot) {
        if self.tasks().iter().all(|task| task.follows()) {
            return;
        }
        let unexplained = security_group::unexplained(self.facts(snapshot), &self.former);
        match vacancy::among(self.cloud, unexplained).await {
            Ok(vacant) => snapshot.vacant = vacant,
            Err(error) => {
                for entry in self.entries.values_mut().filter(|entry| !entry.task.follows()) {
                    entry.error.get_or_insert(error.clone());
                }
            }
        }
    }

    /// A Service whose new members may be missing keeps its way to the old ones: its former load
    /// balancer, and its security entries for node ports. Gives those whose old entries may go.
    fn hold_back(&mut self) -> Vec<Uid> {
        let mut closing = Vec::new();
        for (uid, entry) in &mut self.entries {
            let former = self.former.get(&entry.task.prefix).filter(|_| entry.lacks_members);
            let side = entry.task.spec().map(|spec| spec.side);
            let floats = entry.task.spec().is_none_or(|spec| spec.floating_ip);
            if former.is_some_and(|former| former.sides.iter().any(|old| Some(*old) != side)) {
                entry.task.goal = Goal::Follow;
            }
            if former.is_none_or(|former| former.node_ports.is_empty() && floats) {
                closing.push(uid.clone());
            }
        }
        closing
    }

    fn conclude(&mut self, snapshot: &Snapshot) {
        for mut entry in std::mem::take(&mut self.entries).into_values() {
            let (facts, task) = (self.facts(snapshot), &entry.task);
            let mut errands = Vec::new();
            let (kept, state) = match &task.goal {
                Goal::Follow => (None, Ok(State::Ready(task.service.ingress.clone()))),
                Goal::Leave => {
                    (Some(entry.returns_with.clone().unwrap_or_default()), Ok(State::Gone))
                }
                Goal::Serve(spec) => {
                    let linked = private_link::ensure(facts, task, spec).map(|more| errands = more);
                    let kept = public_ip::keepers(facts, task, spec).ok().map(|(kept, _)| kept);
                    (kept, linked.map(|()| State::Ready(frontend::ingress(facts, task, spec))))
                }
            };
            if let Some((kept, footprint)) = kept.zip(self.former.get(&task.prefix)) {
                let (more, warnings) =
                    public_ip::release(facts, task, &footprint.public_ips, &kept);
                errands.extend(more);
                entry.job.warnings.extend(warnings);
            }
            let outcome = entry.returns_with.is_none().then(|| entry.error.map_or(state, Err));
            self.sequels.push(Sequel { job: entry.job, errands, outcome });
        }
    }
}
