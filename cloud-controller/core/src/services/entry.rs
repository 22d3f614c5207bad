//! The controller's state for one Service, and the API server write that it needs next.

use std::sync::Arc;

use cloud_api::{Error, ErrorKind, Ingress, LoadBalancers, Service, Want, Warning};
use tokio::time::Instant;

use super::backends::{Backends, Nodes};
use super::drain::Drain;
use super::health::{HealthLevel, HealthMonitor};
use super::{Condition, Endpoints, ServiceView, Write};

/// How a user repairs drift, for messages.
pub const REPAIR: &str =
    "change any annotation of the Service, or run the controller with --drift=repair";
/// The condition and event reason for a Service that another controller still manages.
pub const HAND_OVER: &str = "WaitingForHandOver";
const GONE_UNCONFIRMED: &str = "The load balancer is deleted. The finalizer stays until the \
    controller has run for --cloud-read-lag, since the cloud may not yet show all that the previous \
    controller made";

/// The outcome of the last full sync.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Outcome {
    Unknown,
    Ready,
    Pending,
    Failed(Error),
    Elsewhere,
    /// Reads show no resources, but may be too stale to show what an earlier process created.
    GoneUnconfirmed,
    Gone,
}

/// A value of the `state` label of the Services metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Ready,
    Pending,
    Failing,
    Drifted,
    Paused,
}

impl Phase {
    pub const ALL: [Self; 5] =
        [Self::Ready, Self::Pending, Self::Failing, Self::Drifted, Self::Paused];

    pub fn label(self) -> &'static str {
        match self {
            Self::Ready => "ready",
            Self::Pending => "pending",
            Self::Failing => "failing",
            Self::Drifted => "drifted",
            Self::Paused => "paused",
        }
    }
}

pub(super) struct Entry {
    /// The Service on the API server, or as it was last seen.
    pub view: Arc<ServiceView>,
    /// Whether it left the cache before our clean-up, because someone removed the finalizer.
    vanished: bool,
    pub outcome: Outcome,
    /// The addresses that the provider last reported.
    pub ingress: Option<Vec<Ingress>>,
    /// How many edits there have been. Kubernetes gives a Service no `metadata.generation`.
    pub generation: u64,
    /// The generation with which the latest full sync began.
    pub attempted: u64,
    /// The generation with which the last finished full sync began.
    pub applied: u64,
    /// What a repair would change, if the cloud has drifted.
    pub drift: Option<String>,
    /// What the Service asks for and its load balancer cannot have.
    pub unmet: Option<Warning>,
    /// Why the load balancer has no members, if it has none.
    pub no_members: Option<String>,
    /// Why the last update of the members failed.
    pub members_error: Option<Error>,
    pub endpoints: Option<Arc<Endpoints>>,
    pub health: HealthMonitor,
    pub drain: Drain,
    /// Whether a members sync must be queued if the running full sync fails.
    pub needs_members_sync: bool,
    /// Whether an earlier process may have written to the cloud for it.
    pub is_inherited: bool,
    pub syncing_since: Option<Instant>,
    /// When the last sync that wrote ended.
    pub changed_at: Option<Instant>,
    pub writing: bool,
    /// The labels under which the gauges currently count it.
    pub counted: Option<(Phase, HealthLevel)>,
}

impl Entry {
    pub fn new(view: Arc<ServiceView>, nodes: &Nodes) -> Self {
        Self {
            drain: Drain::resume(&view.service, nodes),
            needs_members_sync: view.has_finalizer,
            view,
            vanished: false,
            outcome: Outcome::Unknown,
            ingress: None,
            generation: 0,
            attempted: 0,
            applied: 0,
            drift: None,
            unmet: None,
            no_members: None,
            members_error: None,
            endpoints: None,
            health: HealthMonitor::default(),
            is_inherited: false,
            syncing_since: None,
            changed_at: None,
            writing: false,
            counted: None,
        }
    }

    /// Applies a watch event, and returns whether a full sync is needed. A change of the status
    /// alone needs none: our own writes come back this way.
    pub fn update(&mut self, new: Option<Arc<ServiceView>>) -> bool {
        self.vanished = new.is_none();
        let new = new.unwrap_or_else(|| {
            let mut view = ServiceView::clone(&self.view);
            view.is_ours = false;
            Arc::make_mut(&mut view.service).want = Want::Absent;
            Arc::new(view)
        });
        let old = std::mem::replace(&mut self.view, new);
        let mut same_status = Service::clone(&old.service);
        same_status.ingress.clone_from(&self.view.service.ingress);
        if old.service.want != self.view.service.want {
            self.outcome = Outcome::Unknown;
            self.ingress = None;
            self.health = HealthMonitor::default();
        }
        let is_edit = same_status != *self.view.service;
        self.generation += u64::from(is_edit);
        is_edit || old.hold != self.view.hold
    }

    /// The Service as the provider sees it: with the latest addresses, even if not yet in its
    /// status.
    pub fn service(&self) -> Arc<Service> {
        let mut service = self.view.service.clone();
        if let Some(ingress) = self.ingress.as_ref().filter(|&new| *new != service.ingress) {
            Arc::make_mut(&mut service).ingress.clone_from(ingress);
        }
        service
    }

    /// Whether a sync may start now. Nothing is created without the finalizer.
    pub fn may_sync(&self) -> bool {
        let guarded = self.view.has_finalizer || self.view.service.want == Want::Absent;
        // The write in flight may be the one that removes the finalizer.
        let releasing = self.writing && matches!(self.outcome, Outcome::Unknown | Outcome::Gone);
        guarded && !releasing && self.syncing_since.is_none() && !self.is_stopped()
    }

    /// Whether it is paused, or still managed by another controller.
    pub fn is_stopped(&self) -> bool {
        self.view.service.paused || self.view.hold.is_some()
    }

    /// Whether it may be synced and has, or should have, a load balancer of ours.
    pub fn is_served(&self) -> bool {
        self.may_sync() && self.has_load_balancer()
    }

    /// Whether it has, or should have, a load balancer of ours.
    pub fn has_load_balancer(&self) -> bool {
        self.view.service.want == Want::Present && self.outcome != Outcome::Elsewhere
    }

    /// Whether its first sync has yet to start.
    pub fn is_unsynced(&self) -> bool {
        self.outcome == Outcome::Unknown && self.syncing_since.is_none()
    }

    pub fn may_read_health(&self) -> bool {
        let ingress = self.ingress.as_ref().unwrap_or(&self.view.service.ingress);
        self.has_load_balancer() && !ingress.is_empty() && !self.health.is_reading
    }

    pub fn backends<'a>(&'a self, nodes: &'a Nodes, cloud: &'a dyn LoadBalancers) -> Backends<'a> {
        let mut backends =
            Backends::new(&self.view.service, nodes, cloud, self.endpoints.as_deref());
        backends.results = self.health.results.as_ref();
        backends
    }

    /// What blocks updates of its members.
    pub fn blocker(&self) -> Option<String> {
        if self.view.service.paused {
            return Some("it has the annotation cloud-controller/paused".into());
        }
        self.view.hold.clone().or(self.members_error.as_ref().map(ToString::to_string))
    }

    /// Whether it was deleted while paused or held. Its load balancer is then left alone.
    pub fn is_abandoned(&self) -> bool {
        self.vanished && self.is_stopped() && self.syncing_since.is_none() && !self.writing
    }

    /// The span of all log lines about it.
    pub fn span(&self) -> tracing::Span {
        tracing::error_span!("sync", service = %self.view.service)
    }

    pub fn phase(&self) -> Phase {
        match self.outcome {
            _ if self.view.service.paused => Phase::Paused,
            Outcome::Failed(_) => Phase::Failing,
            Outcome::Ready if self.drift.is_some() => Phase::Drifted,
            Outcome::Ready if self.not_ready_reason().is_some() => Phase::Failing,
            Outcome::Ready | Outcome::Elsewhere => Phase::Ready,
            Outcome::Unknown | Outcome::Pending | Outcome::GoneUnconfirmed | Outcome::Gone => {
                Phase::Pending
            }
        }
    }

    /// The write that the Service needs next, if any.
    pub fn write(&self) -> Option<Write> {
        let view = &self.view;
        match (view.service.want, &self.outcome) {
            (Want::Present, _) if !view.has_finalizer && !self.is_stopped() => {
                return Some(Write::Claim);
            }
            (Want::Absent, Outcome::Gone) => {
                return Some(Write::Release { clear_addresses: view.is_ours });
            }
            (Want::Absent, Outcome::Elsewhere) => {
                return Some(Write::Release { clear_addresses: false });
            }
            _ => {}
        }
        let mut wanted = ServiceView { condition: self.condition(), ..ServiceView::clone(view) };
        if self.has_load_balancer() {
            wanted.health = self.health.condition.clone().or(wanted.health);
        } else {
            wanted.health = None;
        }
        if view.is_ours {
            wanted.service = self.service();
        }
        (!self.vanished && wanted != **view).then_some(Write::Status(wanted))
    }

    /// Updates the cached Service after a write, without waiting for the watch event.
    pub fn wrote(&mut self, write: &Write) {
        let view = Arc::make_mut(&mut self.view);
        match write {
            Write::Claim => view.has_finalizer = true,
            Write::Release { .. } => view.has_finalizer = false,
            Write::Status(written) => {
                view.condition.clone_from(&written.condition);
                view.health.clone_from(&written.health);
                Arc::make_mut(&mut view.service).ingress.clone_from(&written.service.ingress);
            }
        }
    }

    /// The `LoadBalancerReady` condition.
    fn condition(&self) -> Option<Condition> {
        let is_edited = self.applied != self.generation;
        let (reason, message) = match &self.outcome {
            _ if self.view.service.paused => {
                ("Paused", "cloud-controller/paused stops all writes".into())
            }
            _ if self.view.hold.is_some() => (HAND_OVER, self.view.hold.clone()?),
            Outcome::Elsewhere => return None,
            Outcome::Ready | Outcome::Unknown if is_edited && self.view.condition.is_some() => {
                ("Pending", "The latest edit of the Service has not been applied yet".into())
            }
            Outcome::Unknown | Outcome::Gone => return self.view.condition.clone(),
            Outcome::Ready if is_edited => return None,
            Outcome::Ready => match self.not_ready_reason() {
                Some(not_ready_reason) => not_ready_reason,
                None => {
                    let message = "The load balancer matches the Service";
                    return Some(Condition::new(Some(true), "Ready", message));
                }
            },
            Outcome::Pending => ("Pending", "The cloud is still working".into()),
            Outcome::GoneUnconfirmed => ("Pending", GONE_UNCONFIRMED.into()),
            Outcome::Failed(error) => (reason(error), error.to_string()),
        };
        Some(Condition::new(Some(false), reason, message))
    }

    /// The reason and the message, if a load balancer whose sync has succeeded is not ready.
    fn not_ready_reason(&self) -> Option<(&'static str, String)> {
        if self.health.is_missing {
            return Some((
                "NotFound",
                format!("The load balancer has been deleted. To repair it, {REPAIR}"),
            ));
        }
        if let Some(changes) = &self.drift {
            return Some((
                "Drifted",
                format!("The cloud was changed. To repair it, {REPAIR}. That would {changes}"),
            ));
        }
        if let Some(error) = &self.members_error {
            return Some((reason(error), format!("The members cannot be updated: {error}")));
        }
        if let Some(why) = &self.no_members {
            return Some(("NoMembers", format!("The load balancer has no members: {why}")));
        }
        self.unmet.as_ref().map(|warning| (warning.reason, warning.message.clone()))
    }
}

pub(super) fn reason(error: &Error) -> &'static str {
    match error.kind() {
        ErrorKind::Invalid => "Invalid",
        ErrorKind::Unready => "CloudNotSetUp",
        ErrorKind::Denied => "PermissionDenied",
        ErrorKind::Exhausted => "QuotaExceeded",
        ErrorKind::Busy => "Throttled",
        _ => "CloudError",
    }
}
