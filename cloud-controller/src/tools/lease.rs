//! Whether a controller is running, as its Lease tells.

use cloud_api::{Finding, Severity};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;

use super::Reader;
use crate::kubernetes::explain;

/// `None` without leader election.
pub(super) async fn check(reader: &Reader<'_>) -> Option<Finding> {
    let election = Some(&reader.flags.election).filter(|election| election.leader_elect)?;
    let subject = format!("Lease {}/{}", election.lease_namespace, election.lease_name);
    let api = Api::<Lease>::namespaced(reader.client.clone(), &election.lease_namespace);
    let spec = match api.get_opt(&election.lease_name).await {
        Ok(lease) => lease.and_then(|lease| lease.spec).unwrap_or_default(),
        Err(error) => {
            let remedy = "run this as a user who may read it";
            return Some(Finding::new(Severity::Unchecked, subject, explain(error), remedy));
        }
    };
    let age = spec.renew_time.map(|time| Timestamp::now().duration_since(time.0));
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    let message = match (spec.holder_identity.filter(|holder| !holder.is_empty()), age) {
        (Some(holder), Some(age)) if age <= duration => {
            return Some(Finding::ok(subject, format!("{holder} holds it")));
        }
        (Some(holder), Some(age)) => {
            format!("no controller holds it: {holder} last renewed it {}s ago", age.as_secs())
        }
        _ => "no controller holds it".into(),
    };
    let remedy = "start the controller, or read the logs of its Pods: no Service or Node is served";
    Some(Finding::new(Severity::Problem, subject, message, remedy))
}
