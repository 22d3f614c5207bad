//! What a cloud's own health checks say about the Nodes or Pods behind a load balancer.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use async_trait::async_trait;

use crate::{Cluster, Node, Result, Service};

/// Reads the results of health checks. It writes nothing.
///
/// The caller may ask about all Services at once, so these reads should have the lowest priority
/// under the cloud's rate limits.
#[async_trait]
pub trait BackendHealth: Send + Sync {
    /// The health checks of the Service's load balancer, or `None` if the cloud shows no such load
    /// balancer. Reads are eventually consistent, so `None` does not prove that it was deleted.
    async fn health_checks(
        &self,
        service: &Service,
        cluster: &Cluster,
    ) -> Result<Option<Vec<HealthCheck>>>;
}

/// One health check with its results. It displays as `HTTP :30080/healthz`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HealthCheck {
    /// Its protocol, in upper case.
    pub protocol: String,
    /// The port on each target.
    pub port: u16,
    /// The request path; empty if it is not an HTTP check.
    pub path: String,
    /// The annotation that sets the path, for messages.
    pub path_annotation: &'static str,
    /// The targets that are Nodes, without those that are draining.
    pub targets: Vec<Target>,
    /// The same for the targets that are endpoints.
    pub endpoints: Vec<EndpointTarget>,
    /// The Pod readiness gate that waits for this check.
    pub readiness_gate: Option<String>,
}

impl HealthCheck {
    /// A check without a path or targets.
    pub fn new(protocol: &str, port: u16) -> Self {
        Self {
            protocol: protocol.to_uppercase(),
            port,
            path: String::new(),
            path_annotation: "",
            targets: Vec::new(),
            endpoints: Vec::new(),
            readiness_gate: None,
        }
    }
}

impl fmt::Display for HealthCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} :{}{}", self.protocol, self.port, self.path)
    }
}

/// The result of one health check for one Node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Target {
    /// The Node.
    pub node: Arc<Node>,
    /// Its health.
    pub state: TargetState,
    /// The cloud's reason, if it is not healthy.
    pub reason: String,
}

impl Target {
    /// A result.
    pub fn new(node: Arc<Node>, state: TargetState, reason: impl Into<String>) -> Self {
        Self { node, state, reason: reason.into() }
    }
}

/// The result of one health check for one endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointTarget {
    /// Its address.
    pub address: IpAddr,
    /// Its health.
    pub state: TargetState,
    /// The cloud's reason, if it is not healthy.
    pub reason: String,
}

impl EndpointTarget {
    /// A result.
    pub fn new(address: IpAddr, state: TargetState, reason: impl Into<String>) -> Self {
        Self { address, state, reason: reason.into() }
    }
}

/// The health of a target, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum TargetState {
    /// It gets traffic.
    Healthy,
    /// It has not been checked often enough yet.
    Starting,
    /// It is not checked, as when its machine is stopped or its zone is not served.
    Unused,
    /// It does not answer.
    Unreachable,
    /// It fails, and the cloud does not say how.
    Failing,
    /// It answers with an HTTP error status.
    BadStatus,
}
