//! Checks of a cloud for the operator: what is misconfigured, and what was left behind.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use crate::{Cluster, IpNet, Orphan, Result, RouteRequest};

/// A volume has no PersistentVolume until its provisioner is done with it.
const NEW_VOLUME: Duration = Duration::from_secs(3600);

/// Answers the `doctor` and `orphans` commands. Neither method writes.
#[async_trait]
pub trait Inspector: Send + Sync {
    /// Checks the set-up that this cloud needs. A read that fails is a finding too.
    async fn diagnose(&self, survey: &Survey) -> Vec<Finding>;

    /// The resources that this cluster owns and that nothing in `survey` uses, in an order in
    /// which they can be deleted. Those that are shared or another controller's are left out.
    ///
    /// # Errors
    ///
    /// If a listing fails, or the Nodes seem to be another cluster's.
    async fn orphans(&self, survey: &Survey) -> Result<Vec<Orphan>>;
}

/// What the cluster has, and so may need cloud resources for.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Survey {
    /// Its Services and Nodes.
    pub cluster: Cluster,
    /// `--cluster-cidr`; empty if the cloud does not route pod CIDRs.
    pub cluster_cidrs: Vec<IpNet>,
    /// The ids of its PersistentVolumes, in lower case; `None` if they could not be listed.
    pub volumes: Option<BTreeSet<String>>,
    /// The `namespace/name` of its Services of every type and class; `None` if they were not listed.
    pub all_services: Option<BTreeSet<String>>,
}

impl Survey {
    /// A survey without routes or volumes.
    pub fn new(cluster: Cluster) -> Self {
        Self { cluster, ..Self::default() }
    }

    /// The [cloud names](crate::Uid::cloud_name) of the Services.
    pub fn cloud_names(&self) -> BTreeSet<String> {
        self.cluster.services.keys().map(crate::Uid::cloud_name).collect()
    }

    /// Whether there is a Service called `namespace/name`.
    pub fn has_service(&self, name: &str) -> bool {
        self.cluster.services.values().any(|service| service.to_string().eq_ignore_ascii_case(name))
    }

    /// The request that would sync the routes.
    pub fn route_request(&self) -> RouteRequest {
        RouteRequest::new(self.cluster.nodes.clone(), self.cluster_cidrs.clone())
    }

    /// Whether a volume certainly has no PersistentVolume, and is too old to be getting one.
    pub fn lacks_volume(&self, id: &str, created: Option<SystemTime>) -> bool {
        let is_old =
            created.and_then(|time| time.elapsed().ok()).is_some_and(|age| age > NEW_VOLUME);
        is_old && self.volumes.as_ref().is_some_and(|known| !known.contains(&id.to_lowercase()))
    }
}

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// It is as it should be.
    Ok,
    /// It could not be checked.
    Unchecked,
    /// It deserves a look.
    Warning,
    /// It stops the controller from doing some of its work.
    Problem,
}

/// The result of one check.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What it is about.
    pub subject: String,
    /// What was found.
    pub message: String,
    /// What to do about it; empty if nothing is wrong.
    pub remedy: String,
}

impl Finding {
    /// A finding with its remedy.
    pub fn new(
        severity: Severity,
        subject: impl Display,
        message: impl Display,
        remedy: impl Display,
    ) -> Self {
        Self {
            severity,
            subject: subject.to_string(),
            message: message.to_string(),
            remedy: remedy.to_string(),
        }
    }

    /// Something that is as it should be.
    pub fn ok(subject: impl Display, message: impl Display) -> Self {
        Self::new(Severity::Ok, subject, message, "")
    }

    /// An error of the cloud's, with the remedy that its kind suggests.
    pub fn failure(subject: impl Display, error: &crate::Error) -> Self {
        let remedy = match error.kind() {
            crate::ErrorKind::Denied => {
                "check the credentials, and grant them the action that is named"
            }
            crate::ErrorKind::Invalid => "correct the value that is named",
            crate::ErrorKind::Unready => {
                "set the cloud up as the message says, or correct the cloud config"
            }
            crate::ErrorKind::Exhausted => "ask the cloud for a higher quota",
            _ => "check the connection to the cloud's API, and try again",
        };
        Self::new(Severity::Problem, subject, error, remedy)
    }

    /// How much of a default quota is used. From four fifths on it is a warning.
    pub fn quota(subject: impl Display, used: usize, limit: usize) -> Self {
        let message = format!("{used} of a default quota of {limit}");
        if used * 5 < limit * 4 {
            return Self::ok(subject, message);
        }
        let remedy = "ask for a higher quota if you have not yet, or use less of it";
        Self::new(Severity::Warning, subject, message, remedy)
    }
}
