//! A request's path to one Service, step by step. It makes no call.

use std::collections::BTreeSet;
use std::sync::Arc;

use cloud_api::Severity::{Problem, Unchecked, Warning};
use cloud_api::{
    Action, Finding, HealthCheck, LoadBalancers, Membership, Part, Report, Result, Service,
    TargetState, TrafficPolicy, Want,
};
use cloud_controller_core::services::backends::{Backends, Nodes, Results, Tally};
use cloud_controller_core::services::{Endpoints, HAND_OVER, REPAIR};
use cloud_controller_core::text::abridge;

use crate::kubernetes::ServiceView;

/// The step before the path: whether a controller syncs the Service.
pub(super) const CONTROLLER: &str = "controller";

/// What is known about one Service.
pub(super) struct Evidence<'a> {
    pub view: &'a ServiceView,
    pub lease: Option<&'a Finding>,
    /// Its dry run. A paused Service has none.
    pub report: Option<&'a Report>,
    /// `None` if they were not asked for.
    pub checks: Option<Result<Option<Vec<HealthCheck>>>>,
    pub endpoints: Option<Arc<Endpoints>>,
    pub nodes: &'a Nodes,
    /// The draining Nodes that stay members because no other Node can serve it.
    pub kept: BTreeSet<String>,
    pub balancers: &'a dyn LoadBalancers,
}

/// A step that is broken is an `Err`.
type StepResult = Result<Finding, Finding>;

fn broken(step: &str, message: impl ToString, remedy: impl ToString) -> StepResult {
    Err(Finding::new(Problem, step, abridge(message.to_string()), remedy.to_string()))
}

/// The state and the reason of each target.
fn results(check: &HealthCheck) -> impl Iterator<Item = (TargetState, &str)> {
    let nodes = check.targets.iter().map(|it| (it.state, it.reason.as_str()));
    nodes.chain(check.endpoints.iter().map(|it| (it.state, it.reason.as_str())))
}

impl Evidence<'_> {
    /// A finding for each step, up to the first that is broken, and the Service's warnings.
    pub fn walk(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let results = Results::of(self.health_checks());
        let mut backends =
            Backends::new(self.service(), self.nodes, self.balancers, self.endpoints.as_deref());
        backends.results = Some(&results);
        let tally = backends.tally(&self.kept);
        let steps = [
            self.controller(),
            self.address(),
            self.unchanged(Part::Firewall, "firewall", "its rules are as the Service asks"),
            self.listener(),
            self.probe(&tally),
            self.members(),
            self.node_port(&tally),
            self.endpoints(&tally),
        ];
        let warnings = self.report.iter().flat_map(|report| &report.warnings);
        for warning in warnings.filter(|warning| !warning.is_unmet) {
            let remedy = "it is served all the same; edit it if that is not what was meant";
            findings.push(Finding::new(Warning, CONTROLLER, &warning.message, remedy));
        }
        let count = if self.service().want == Want::Present { steps.len() } else { 1 };
        for step in steps.into_iter().take(count) {
            let is_broken = step.is_err();
            findings.push(step.unwrap_or_else(|problem| problem));
            if is_broken {
                break;
            }
        }
        findings
    }

    fn service(&self) -> &Service {
        &self.view.service
    }

    fn health_checks(&self) -> &[HealthCheck] {
        self.checks.iter().flatten().flatten().next().map_or(&[], Vec::as_slice)
    }

    /// Whether traffic goes straight to the Pods.
    fn skips_nodes(&self) -> bool {
        self.balancers.membership(self.service()) == Membership::Endpoints
    }

    fn lacks_controller(&self) -> bool {
        self.lease.is_some_and(|lease| lease.severity == Problem)
    }

    fn controller(&self) -> StepResult {
        if let Some(Err(error)) = self.report.map(|report| &report.state) {
            return Err(Finding::failure(CONTROLLER, error));
        }
        // The controller may have other credentials than this command, and it writes.
        if let Some(condition) = &self.view.condition {
            let remedy = match condition.reason.as_str() {
                "PermissionDenied" => Some("grant the controller's role the action that is named"),
                "QuotaExceeded" => Some("ask the cloud for a higher quota"),
                "Invalid" => Some("correct the value that is named"),
                "CloudNotSetUp" => Some("set the cloud up as the message says"),
                "Throttled" | "CloudError" => Some("if it lasts, read the controller's log"),
                _ => None,
            };
            if let Some(remedy) = remedy {
                let message = format!("{}: {}", condition.reason, condition.message);
                return broken(CONTROLLER, message, remedy);
            }
        }
        let mut warnings = self.report.iter().flat_map(|report| &report.warnings);
        if let Some(unmet) = warnings.find(|warning| warning.is_unmet) {
            return broken(CONTROLLER, &unmet.message, "do as the message says, or undo the edit");
        }
        let warning = |message, remedy| Ok(Finding::new(Warning, CONTROLLER, message, remedy));
        let start = "start the controller, or read the logs of its Pods";
        let hold = self.view.condition.as_ref().filter(|condition| condition.reason == HAND_OVER);
        if let Some(hold) = hold {
            warning(hold.message.as_str(), "do as the message says once plan shows no harm")
        } else if self.service().paused {
            warning("it is paused", "remove the annotation cloud-controller/paused")
        } else if self.lacks_controller() && self.service().ingress.is_empty() {
            broken(CONTROLLER, "it has no address, and no controller holds the Lease", start)
        } else if self.lacks_controller() {
            warning("no controller holds the Lease, so it follows no change", start)
        } else if self.service().want == Want::Absent {
            warning("its load balancer is being deleted", "wait for that")
        } else {
            Ok(Finding::ok(CONTROLLER, "the Service is valid, and no sync has failed"))
        }
    }

    /// A step is broken if a sync would add or change something there. What it would only remove
    /// stops no request.
    fn unchanged(&self, part: Part, step: &str, if_ok: &str) -> StepResult {
        let Some(report) = self.report else {
            return Ok(Finding::new(Unchecked, step, "it was not compared with the cloud", ""));
        };
        let changes = || report.changes.iter().filter(|change| change.part == Some(part));
        if changes().next().is_none() {
            return Ok(Finding::ok(step, if_ok));
        }
        let listed: Vec<_> = changes().map(ToString::to_string).collect();
        let message = format!("it is not as the Service asks; a sync would {}", listed.join(", "));
        if changes().all(|change| change.action == Action::Delete) {
            return Ok(Finding::new(Warning, step, abridge(message), REPAIR));
        }
        broken(step, message, REPAIR)
    }

    fn address(&self) -> StepResult {
        let addresses: Vec<_> = self.service().ingress.iter().map(ToString::to_string).collect();
        if addresses.is_empty() {
            return match &self.view.condition {
                Some(condition) => broken(
                    "address",
                    format!("it has none yet: {}", condition.message),
                    "if that lasts, read the Service's events",
                ),
                None => broken(
                    "address",
                    "it has none, and no controller has reported on the Service",
                    "check that the controller is running, and read its log",
                ),
            };
        }
        let addresses = addresses.join(", ");
        if matches!(self.checks, Some(Ok(None))) {
            return broken("address", format!("the load balancer of {addresses} is gone"), REPAIR);
        }
        self.unchanged(Part::Address, "address", &addresses)
    }

    fn listener(&self) -> StepResult {
        let ports = self.service().ports.iter().map(|it| format!("{} {}", it.protocol, it.port));
        self.unchanged(Part::Listener, "listener", &ports.collect::<Vec<_>>().join(", "))
    }

    /// An HTTP check that every Node fails, on a node port that has endpoints, asks the application
    /// for a path that it does not serve.
    fn probe(&self, tally: &Tally) -> StepResult {
        let checks = self.health_checks();
        let listed: Vec<_> = checks.iter().map(ToString::to_string).collect();
        let if_ok =
            if listed.is_empty() { "it is as the Service asks".into() } else { listed.join(", ") };
        let finding = self.unchanged(Part::Probe, "probe", &if_ok)?;
        let is_refused = |check: &&HealthCheck| {
            let states = || results(check).map(|(state, _)| state);
            let mut ports = self.service().ports.iter();
            (self.skips_nodes() || ports.any(|port| port.node_port == Some(check.port)))
                && !check.path.is_empty()
                && states().all(|state| state != TargetState::Healthy)
                && states().any(|state| state >= TargetState::Failing)
        };
        let Some(check) = checks.iter().find(is_refused).filter(|_| !tally.lacks_endpoints) else {
            return Ok(finding);
        };
        let reason = results(check).max().map(|(_, reason)| reason).unwrap_or_default();
        let targets = if self.skips_nodes() { "Pod" } else { "Node" };
        let message = format!("{check} fails on every {targets}: {reason}");
        let remedy = format!(
            "set {} to a path that the Pods answer with 200, such as /healthz for ingress-nginx",
            check.path_annotation
        );
        broken("probe", message, remedy)
    }

    fn members(&self) -> StepResult {
        let source = if self.skips_nodes() { "endpoints" } else { "Nodes" };
        let if_ok = format!("they are as the {source} are");
        let finding = self.unchanged(Part::Members, "members", &if_ok)?;
        match self.report.and_then(|report| report.members.as_ref()?.missing.as_ref()) {
            Some(why) => {
                broken("members", format!("there is none: {why}"), "do as the message says")
            }
            None => Ok(finding),
        }
    }

    fn node_port(&self, tally: &Tally) -> StepResult {
        let step = if self.skips_nodes() { "target port" } else { "node port" };
        let unchecked = |message: &str, remedy| Ok(Finding::new(Unchecked, step, message, remedy));
        match &self.checks {
            Some(Err(error)) => {
                let remedy =
                    "grant the right to read the health checks, as in the role under deploy/";
                return unchecked(&error.to_string(), remedy);
            }
            _ if self.health_checks().is_empty() => {
                return unchecked("the cloud reports no health check", "");
            }
            _ if tally.lacks_endpoints || tally.total() == 0 => {
                return unchecked("no target is expected to answer", "");
            }
            _ => {}
        }
        let condition = tally.condition();
        if condition.is_true() {
            return Ok(Finding::ok(step, condition.message));
        }
        let remedy = match tally.failing.keys().next_back().map(|failure| failure.state) {
            None | Some(TargetState::Starting) => "wait for the first health checks to pass",
            Some(TargetState::Unused) => {
                "start those machines, and check that the load balancer has a subnet in their zones"
            }
            _ if self.skips_nodes() => {
                "check that the Pods listen on the target port, and that the VPC routes their addresses"
            }
            _ if self.endpoints.is_none() => {
                "check the Service's Pods, and kube-proxy on those Nodes"
            }
            _ => "check kube-proxy on those Nodes, and any firewall of your own in front of them",
        };
        if tally.serves() {
            return Ok(Finding::new(Warning, step, condition.message, remedy));
        }
        broken(step, condition.message, remedy)
    }

    fn endpoints(&self, tally: &Tally) -> StepResult {
        const STEP: &str = "endpoints";
        if self.endpoints.is_none() {
            let remedy = "run this as a user who may list endpointslices";
            return Ok(Finding::new(Unchecked, STEP, "they could not be read", remedy));
        }
        if tally.lacks_endpoints {
            let remedy = "check that the Service's selector matches Pods, and that they are ready";
            return broken(STEP, "the Service has no ready endpoint", remedy);
        }
        if self.service().traffic_policy != TrafficPolicy::Cluster && tally.total() == 0 {
            let message =
                "the policy is Local, and no ready Pod is on a Node behind the load balancer";
            return broken(STEP, message, "move the Pods, or set externalTrafficPolicy to Cluster");
        }
        Ok(Finding::ok(STEP, "the Service has a ready endpoint"))
    }
}
