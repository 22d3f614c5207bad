//! Writes to Services.

use std::collections::BTreeSet;

use cloud_api::{Ingress, OtherController, Result, Service};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::service::{FINALIZER, HEALTHY, READINESS_GATES, READY, finalizer};
use super::slim::Slim;
use super::{ServiceView, condition, explain};

/// Writes only to `services/status`, which is all that Go's `service-controller` role may patch.
/// Every write includes the UID, so that none can hit a new Service with the same name.
pub(crate) struct ServiceWriter {
    client: Client,
    other: Option<OtherController>,
}

impl ServiceWriter {
    pub fn new(client: Client, other: Option<OtherController>) -> Self {
        Self { client, other }
    }

    /// Adds the finalizer.
    pub async fn claim(&self, view: &ServiceView) -> Result<()> {
        let patch = json!({"metadata": {"finalizers": [finalizer(&view.service, self.other)]}});
        self.patch(view, patch).await.map_err(|e| explain(e).context("adding the finalizer"))
    }

    /// Sets the annotation that lists the readiness gates for the Service's new Pods.
    pub async fn set_gates(&self, view: &ServiceView, gates: &BTreeSet<String>) -> Result<()> {
        let gates: Vec<_> = gates.iter().map(String::as_str).collect();
        let value = (!gates.is_empty()).then(|| gates.join(","));
        let patch = json!({"metadata": {"annotations": {READINESS_GATES: value}}});
        self.patch(view, patch)
            .await
            .map_err(|e| explain(e).context("writing the readiness-gates annotation"))
    }

    /// Patches the status from `old` to `new`, if they differ.
    pub async fn update(&self, old: &ServiceView, new: &ServiceView) -> Result<()> {
        let mut status = json!({});
        if old.service.ingress != new.service.ingress {
            let entry = |ingress: &Ingress| match ingress {
                Ingress::Ip(ip) => json!({"ip": ip}),
                name => json!({"hostname": name.to_string()}),
            };
            let entries: Vec<_> = new.service.ingress.iter().map(entry).collect();
            status["loadBalancer"]["ingress"] = json!(entries);
        }
        let conditions = condition_patches(old, Some(new));
        if !conditions.is_empty() {
            status["conditions"] = json!(conditions);
        }
        if status == json!({}) {
            return Ok(());
        }
        let written = self.patch(new, json!({"status": status})).await;
        written.map_err(|error| explain(error).context("writing the status"))
    }

    /// Removes the finalizer and our conditions, and optionally the addresses. It succeeds if the
    /// Service is already deleted or replaced.
    pub async fn release(&self, view: &ServiceView, clear_addresses: bool) -> Result<()> {
        let replaced = self.other.filter(|other| other.is_replaced).map(|other| other.finalizer);
        let finalizers: Vec<_> = [FINALIZER].into_iter().chain(replaced).collect();
        let mut patch = json!({"metadata": {"$deleteFromPrimitiveList/finalizers": finalizers}});
        if !view.readiness_gates.is_empty() {
            patch["metadata"]["annotations"][READINESS_GATES] = Value::Null;
        }
        let conditions = condition_patches(view, None);
        if !conditions.is_empty() {
            patch["status"]["conditions"] = json!(conditions);
        }
        if clear_addresses {
            patch["status"]["loadBalancer"]["ingress"] = Value::Null;
        }
        match self.patch(view, patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || is_other_uid(&status) => {
                Ok(())
            }
            result => result.map_err(|error| explain(error).context("removing the finalizer")),
        }
    }

    async fn patch(&self, view: &ServiceView, mut patch: Value) -> kube::Result<()> {
        let Service { namespace, name, uid, .. } = &*view.service;
        patch["metadata"]["uid"] = json!(uid.as_str());
        let api = Api::<Slim<ServiceView>>::namespaced(self.client.clone(), namespace);
        api.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
    }
}

fn is_other_uid(status: &kube::core::Status) -> bool {
    let mut causes = status.details.iter().flat_map(|details| &details.causes);
    status.is_invalid() && causes.any(|cause| cause.field == "metadata.uid")
}

/// The patches for our conditions. Without `new`, they remove the conditions.
fn condition_patches(old: &ServiceView, new: Option<&ServiceView>) -> Vec<Value> {
    let ready = new.and_then(|new| new.condition.as_ref());
    let healthy = new.and_then(|new| new.health.as_ref());
    let second = condition::patch(HEALTHY, old.health.as_ref(), healthy);
    // The patch sets the order of the list, and users' scripts read `conditions[0]`.
    let keeps_its_place = || second.as_ref().and(ready).map(|_| json!({"type": READY}));
    let first = condition::patch(READY, old.condition.as_ref(), ready).or_else(keeps_its_place);
    first.into_iter().chain(second).collect()
}
