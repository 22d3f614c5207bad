//! The cached form of a Node, and writes to Nodes.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Address, AddressKind, Error, Node, Result};
use cloud_controller_core::services::{Condition, Mark, NodeState};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{self as core, NodeAddress, NodeSpec, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::{Api, Client};
use serde::Deserialize;
use serde_json::{Value, json};

use super::slim::{Slim, View};
use super::{Subject, condition, explain};
use crate::cli::boolean;

pub(crate) const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";
/// The other taints that mark a Node for removal.
const LEAVING_TAINTS: [&str; 5] = [
    "karpenter.sh/disrupted",
    // Karpenter before 1.0.
    "karpenter.sh/disruption",
    "aws-node-termination-handler/spot-itn",
    "aws-node-termination-handler/scheduled-maintenance",
    "aws-node-termination-handler/asg-lifecycle-termination",
];
const DRAINED: &str = "cloud-controller/Drained";
const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const PROVIDED_IP: &str = "alpha.kubernetes.io/provided-node-ip";
const CONFLICT_RETRIES: usize = 5;

/// The cached fields of a Node. A kubelet's heartbeat changes none, and so wakes no controller.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct NodeView {
    pub node: Arc<Node>,
    pub uid: String,
    pub created: Timestamp,
    pub taints: Vec<Taint>,
    pub ready: bool,
    is_cordoned: bool,
    drained: Option<Arc<Condition>>,
    /// The `NetworkUnavailable` condition, if it is `True` or `False`.
    pub network_unavailable: Option<bool>,
    /// The kubelet's `--node-ip`.
    pub provided_ip: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    addresses: Vec<NodeAddress>,
    conditions: Vec<condition::Stored>,
}

impl View for NodeView {
    type Object = core::Node;
    type Spec = NodeSpec;
    type Status = Status;

    fn of(Slim { metadata, spec, status }: Slim<Self>) -> Option<Self> {
        let condition = |kind| condition::find(&status.conditions, kind)?.status;
        let drained = condition::find(&status.conditions, DRAINED).map(Arc::new);
        let ready = condition("Ready");
        let network_unavailable = condition("NetworkUnavailable");
        let address =
            |a: NodeAddress| Some(Address::new(AddressKind::from_name(&a.type_)?, a.address));
        let mut taints = spec.taints.unwrap_or_default();
        taints.shrink_to_fit();

        let mut node = Node::new(metadata.name?);
        node.provider_id = spec.provider_id.filter(|id| !id.is_empty());
        node.labels = metadata.labels.into_iter().flatten().collect();
        node.addresses = status.addresses.into_iter().filter_map(address).collect();
        node.addresses.shrink_to_fit();
        node.pod_cidrs = spec.pod_cidrs.iter().flatten().filter_map(|c| c.parse().ok()).collect();
        node.backend = metadata.deletion_timestamp.is_none()
            && node.labels.get(EXCLUDE_LABEL).is_none_or(|value| boolean(value) == Some(false));
        Some(Self {
            node: Arc::new(node),
            uid: metadata.uid?,
            created: metadata.creation_timestamp?.0,
            taints,
            ready: ready == Some(true),
            is_cordoned: spec.unschedulable == Some(true),
            drained,
            network_unavailable,
            provided_ip: metadata.annotations.and_then(|mut all| all.remove(PROVIDED_IP)),
        })
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}

impl NodeView {
    pub fn name(&self) -> &str {
        &self.node.name
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// Whether it is cordoned, or marked for removal.
    pub fn may_be_draining(&self) -> bool {
        self.has_taint(CORDON_TAINT) || self.mark(true).is_some()
    }

    fn mark(&self, drains_cordoned: bool) -> Option<Mark> {
        let is_leaving = (self.is_cordoned && drains_cordoned)
            || LEAVING_TAINTS.iter().any(|key| self.has_taint(key));
        let autoscaler = self.has_taint(AUTOSCALER_TAINT).then_some(Mark::Autoscaler);
        autoscaler.or(is_leaving.then_some(Mark::Other))
    }

    /// The Node as the service controller sees it.
    pub fn state(&self, drains_cordoned: bool) -> NodeState {
        NodeState {
            node: self.node.clone(),
            is_initialised: !self.has_taint(UNINITIALIZED) || self.node.provider_id.is_some(),
            is_ready: self.ready,
            mark: self.mark(drains_cordoned),
            drained: self.drained.clone(),
        }
    }

    pub fn age(&self) -> Duration {
        Timestamp::now().duration_since(self.created).try_into().unwrap_or_default()
    }

    pub fn subject(&self) -> Subject {
        Subject { kind: "Node", namespace: None, name: self.name().into(), uid: self.uid.clone() }
    }

    /// The Nodes of `views`, as a provider takes them.
    pub fn nodes(views: &[Arc<Self>]) -> Vec<Arc<Node>> {
        views.iter().map(|view| view.node.clone()).collect()
    }
}

/// A Node as the API server has just returned it.
pub(crate) struct Fresh(Slim<NodeView>);

/// Every write includes the Node's UID, so that none can hit a new Node with the same name.
pub(crate) struct NodeWriter(Api<Slim<NodeView>>);

impl NodeWriter {
    pub fn new(client: Client) -> Self {
        Self(Api::all(client))
    }

    /// Reads one Node from the API server.
    pub async fn get(&self, name: &str) -> Result<Option<NodeView>> {
        Ok(self.0.get_opt(name).await.map_err(explain)?.and_then(NodeView::of))
    }

    /// Applies a JSON merge patch that does not depend on what the Node holds.
    pub async fn patch(&self, view: &NodeView, mut patch: Value) -> Result<()> {
        patch["metadata"]["uid"] = json!(view.uid);
        let params = PatchParams::default();
        let patch = Patch::Merge(patch);
        self.0.patch(view.name(), &params, &patch).await.map(drop).map_err(explain)
    }

    /// Applies the JSON merge patch that `plan` builds from the latest Node, if any. Taints can
    /// only be replaced as a whole list, so the write is conditional, and is retried on a conflict.
    pub async fn edit(
        &self,
        view: &NodeView,
        mut fresh: Option<Fresh>,
        plan: impl Fn(&NodeView) -> Option<Value>,
    ) -> Result<()> {
        for _ in 0..CONFLICT_RETRIES {
            let object = match fresh.take() {
                Some(Fresh(object)) => object,
                None => self.0.get(view.name()).await.map_err(explain)?,
            };
            let version = object.metadata.resource_version.clone();
            let newest = NodeView::of(object).filter(|newest| newest.uid == view.uid);
            let Some(mut patch) = newest.as_ref().and_then(&plan) else { return Ok(()) };
            patch["metadata"]["resourceVersion"] = json!(version);
            match self.patch(view, patch).await {
                Err(error) if error.code() == Some("Conflict") => {}
                result => return result,
            }
        }
        Err(Error::transient("the Node keeps changing"))
    }

    pub async fn set_addresses(&self, view: &NodeView, addresses: &[Address]) -> Result<Fresh> {
        let entry = |a: &Address| json!({"type": a.kind.as_str(), "address": a.value});
        let addresses: Vec<_> = addresses.iter().map(entry).collect();
        let patch = json!({"metadata": {"uid": view.uid}, "status": {"addresses": addresses}});
        // A strategic merge would keep only one address of each type.
        self.patch_status(view, Patch::Merge(patch)).await
    }

    pub async fn set_network_unavailable(
        &self,
        view: &NodeView,
        unavailable: bool,
        reason: &str,
        message: &str,
    ) -> Result<Fresh> {
        let now = Time(Timestamp::now());
        let condition = json!({
            "type": "NetworkUnavailable",
            "status": if unavailable { "True" } else { "False" },
            "reason": reason, "message": message,
            "lastTransitionTime": now, "lastHeartbeatTime": now,
        });
        let patch = json!({"metadata": {"uid": view.uid}, "status": {"conditions": [condition]}});
        self.patch_status(view, Patch::Strategic(patch)).await
    }

    /// Turns the `Drained` condition from `old` into `new`.
    pub async fn set_drained(
        &self,
        view: &NodeView,
        old: Option<&Condition>,
        new: Option<&Condition>,
    ) -> Result<()> {
        let Some(condition) = condition::patch(DRAINED, old, new) else { return Ok(()) };
        let patch = json!({"metadata": {"uid": view.uid}, "status": {"conditions": [condition]}});
        let written = self.patch_status(view, Patch::Strategic(patch)).await;
        written.map(drop).map_err(|error| error.context(format_args!("writing {DRAINED}")))
    }

    async fn patch_status(&self, view: &NodeView, patch: Patch<Value>) -> Result<Fresh> {
        let params = PatchParams::default();
        self.0.patch_status(view.name(), &params, &patch).await.map(Fresh).map_err(explain)
    }

    /// Deletes the Node. It succeeds if the Node is already deleted or replaced.
    pub async fn delete(&self, view: &NodeView) -> Result<()> {
        let only_this = Preconditions { uid: Some(view.uid.clone()), resource_version: None };
        match self.0.delete(view.name(), &DeleteParams::default().preconditions(only_this)).await {
            Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => {
                Ok(())
            }
            result => result.map(drop).map_err(explain),
        }
    }
}
