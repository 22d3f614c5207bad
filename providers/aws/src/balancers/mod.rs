//! Load balancers for Services: for each, observe, plan and apply.

mod annotations;
mod apply;
mod attributes;
mod classic;
mod groups;
mod inspection;
mod limits;
mod members;
mod names;
mod network;
mod node_rules;
mod observe;
mod own_group;
mod plan;
mod probe;
mod recent;
mod spec;
mod steps;
mod subnets;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use cloud_api::{
    Batch, BoxStream, Error, ErrorKind, Ingress, LoadBalancers, Mode, Report, Result, Scope,
    Service, State, Uid, Want, Warning,
};
use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, sleep_until};

pub(crate) use self::annotations::ANNOTATIONS;
use self::apply::Run;
pub(crate) use self::inspection::AwsInspector;
use self::members::Directory;
use self::observe::{Observer, Seen};
use self::plan::Facts;
use self::recent::Recent;
use self::spec::{Kind, Spec};
use self::steps::Plan;
use crate::account::Account;
use crate::api::{READ_LAG, is_stale};

/// How many Services of one batch are worked on together. The budgets set the pace; this makes
/// the first Services of a burst finish early, not all of them at its end.
const CONCURRENCY: usize = 32;

/// How often to try while a deleted load balancer's interfaces still hold its group.
const RELEASE_POLL: Duration = Duration::from_secs(5);

/// How often to look whether an instance that could not join has started.
const START_POLL: Duration = Duration::from_secs(60);

pub(crate) struct Balancers {
    observer: Observer,
    writer: node_rules::Writer,
    directory: Directory,
    recent: Recent,
    warned_of_tags: AtomicBool,
}

impl LoadBalancers for Balancers {
    fn sync(&self, mut batch: Batch) -> BoxStream<'_, (Uid, Report)> {
        if batch.mode == Mode::Apply && !batch.due.is_empty() {
            self.recent.start_writing();
        }
        let (now, readable) = (Instant::now(), |uid: &Uid| self.recent.readable_at(uid));
        // Services that were just written wait until reads show it, together and after the rest.
        let (late, prompt): (Vec<_>, Vec<_>) =
            std::mem::take(&mut batch.due).into_iter().partition(|uid| readable(uid) > Some(now));
        let later = late.iter().filter_map(readable).max().unwrap_or(now);
        let due = prompt.into_iter().map(move |uid| (uid, now));
        stream::iter(due.chain(late.into_iter().map(move |uid| (uid, later))))
            .map(move |(uid, since)| self.report(uid, batch.clone(), since).boxed())
            .buffer_unordered(CONCURRENCY)
            .boxed()
    }
}

/// One Service's turn.
struct Job<'a> {
    service: &'a Service,
    batch: &'a Batch,
    /// Only reads that began after this are recent enough.
    since: Instant,
    report: &'a mut Report,
}

impl Balancers {
    pub fn new(account: Arc<Account>) -> Self {
        Self {
            observer: Observer::new(account),
            writer: node_rules::Writer::default(),
            directory: Directory::default(),
            recent: Recent::default(),
            warned_of_tags: AtomicBool::new(false),
        }
    }

    async fn report(&self, uid: Uid, batch: Batch, mut since: Instant) -> (Uid, Report) {
        let mut report = Report::unlisted(&uid);
        let service = loop {
            sleep_until(since).await;
            let Some(service) = batch.cluster.now().services.get(&uid).cloned() else {
                return (uid, report);
            };
            match self.recent.readable_at(&uid).filter(|&readable| readable > since) {
                Some(readable) => since = readable,
                None => break service,
            }
        };
        if service.paused {
            return (uid, Report::paused());
        }
        let job = Job { service: &service, batch: &batch, since, report: &mut report };
        let state = match (service.want, batch.scope) {
            (Want::Absent, Scope::Everything) => self.delete(job).await,
            (Want::Absent, _) => Ok(State::Ready(service.ingress.clone())),
            _ if spec::is_elsewhere(&service) => Ok(State::Elsewhere),
            _ => self.ensure(job).await,
        };
        if matches!(
            state.as_ref().map_err(Error::code),
            Err(Some("InvalidInstance" | "InvalidTarget"))
        ) {
            self.directory.distrust().await;
        }
        report.state = match state {
            Err(error)
                if is_stale(&error)
                    && batch.scope == Scope::Everything
                    && self.recent.may_wait(&uid) =>
            {
                tracing::debug!(%service, "waiting for AWS: {error}");
                let held = error.code() == Some("DependencyViolation");
                Ok(State::Pending(if held { RELEASE_POLL } else { READ_LAG }))
            }
            other => other,
        };
        (uid, report)
    }

    fn facts<'a>(&'a self, service: &'a Service, seen: &'a Seen) -> Facts<'a> {
        let (site, name) = (&self.observer.account.site, service.uid.cloud_name());
        Facts { site, service, name, seen, backends: None }
    }

    async fn delete(&self, mut job: Job<'_>) -> Result<State> {
        let (service, cluster) = (job.service, job.batch.cluster.now());
        let seen = match self.observer.outline(&cluster, service, job.since).await {
            // Where another controller makes all load balancers, we may have no right to look.
            Err(error) if error.kind() == ErrorKind::Denied && spec::is_elsewhere(service) => {
                return Ok(State::Gone);
            }
            seen => seen?,
        };
        // The Nodes tell which untagged groups may hold a rule for a group of the user's.
        let mut backends = None;
        if seen.classic.is_some() {
            backends = self.directory.backends(&self.observer.account, &cluster, service).await?;
        }
        let plan =
            plan::delete(&Facts { backends: backends.as_ref(), ..self.facts(service, &seen) });
        self.carry_out(&mut job, plan, &seen).await?;
        if job.batch.mode == Mode::Apply {
            self.recent.forget(&service.uid);
        }
        Ok(State::Gone)
    }

    async fn ensure(&self, mut job: Job<'_>) -> Result<State> {
        let (service, account) = (job.service, &self.observer.account);
        let everything = job.batch.scope == Scope::Everything;
        let mut warnings = Vec::new();
        let spec = Spec::of(service, &account.site.config, &mut warnings);
        job.report.warnings.extend(warnings.into_iter().filter(|_| everything));
        let wanted = spec.as_ref().ok().filter(|_| everything);

        let mut seen = self.observer.outline(&job.batch.cluster.now(), service, job.since).await?;
        self.observer.fill_in(&mut seen, &service.uid.cloud_name(), wanted, job.since).await?;
        if seen.tags_denied {
            seen.tags = self.recent.user_tags(&service.uid);
            job.report.warnings.extend(self.warn_of_tags());
        }
        let backends = self.directory.backends(account, &job.batch.cluster.now(), service).await?;
        if backends.is_none() && everything {
            let members = seen.target_groups.iter().flat_map(|group| group.members.clone());
            seen.running_targets = self.directory.running(account, members.collect()).await?;
        }
        job.report.warnings.extend(backends.iter().flat_map(|backends| backends.warnings.clone()));
        let facts = Facts { backends: backends.as_ref(), ..self.facts(service, &seen) };

        let (spec, plan) = match spec {
            Ok(spec) if everything => match plan::ensure(&facts, &spec) {
                Ok(plan) => (spec, plan),
                Err(error) => return self.follow_nodes(job, &facts, None).await.and(Err(error)),
            },
            Ok(spec) => return self.follow_nodes(job, &facts, Some(&spec)).await,
            Err(error) if everything => {
                return self.follow_nodes(job, &facts, None).await.and(Err(error));
            }
            Err(_) => return self.follow_nodes(job, &facts, None).await,
        };
        let made = self.carry_out(&mut job, plan, &seen).await?;
        if job.batch.mode == Mode::Apply {
            self.recent.settled(&service.uid, &spec.user_tags);
        }
        let failure = seen.network.as_ref().and_then(|lb| lb.failure.as_ref());
        if let Some(reason) = failure.filter(|_| spec.kind == Kind::Network) {
            return Err(Error::unready(format!(
                "AWS could not set the load balancer up: {reason}"
            )));
        }
        let hostname = made.or(seen.hostname(spec.kind).cloned());
        Ok(State::Ready(hostname.into_iter().map(Ingress::Hostname).collect()))
    }

    async fn follow_nodes(
        &self,
        mut job: Job<'_>,
        facts: &Facts<'_>,
        spec: Option<&Spec>,
    ) -> Result<State> {
        self.carry_out(&mut job, plan::follow_nodes(facts, spec), facts.seen).await?;
        Ok(State::Ready(job.service.ingress.clone()))
    }

    /// Gives the hostname of a load balancer that it made.
    async fn carry_out(
        &self,
        job: &mut Job<'_>,
        mut plan: Plan,
        seen: &Seen,
    ) -> Result<Option<String>> {
        job.report.warnings.append(&mut plan.warnings);
        job.report.members_due = plan.awaits_instance.then_some(START_POLL);
        if job.batch.mode != Mode::Apply || plan.stages.is_empty() {
            job.report.changes = plan.into_changes();
            return Ok(None);
        }
        let name = job.service.uid.cloud_name();
        let run = Run {
            observer: &self.observer,
            writer: &self.writer,
            ids: seen.arns(&name).into(),
            hostname: None.into(),
            name,
        };
        let _writing = self.recent.writing(&job.service.uid);
        run.all(plan, &mut job.report.changes).await?;
        Ok(run.hostname.into_inner())
    }

    fn warn_of_tags(&self) -> Option<Warning> {
        let why = "elasticloadbalancing:DescribeTags is denied, so additional tags are written only \
                   when their annotation changes while the controller runs";
        let first = !self.warned_of_tags.swap(true, Ordering::Relaxed);
        first.then(|| Warning::new("PermissionMissing", why))
    }
}
