//! A storage driver's Kubernetes API calls, when it runs in a cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Node, Records, Result, SecretName, Secrets};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::storage::v1::CSINode;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

use crate::failures::Failures;
use crate::kubernetes::{AttachmentView, Cache, DriversView, NodeView, NodeWriter, explain};

const POLL: Duration = Duration::from_secs(1);
const CACHE_DEADLINE: Duration = Duration::from_secs(20);

pub(super) struct ClusterLink {
    client: Client,
    driver: String,
    node_name: String,
    caches: OnceCell<(Cache<AttachmentView>, Cache<DriversView>)>,
}

impl ClusterLink {
    pub fn new(client: Client, driver: String, node_name: String) -> Self {
        Self { client, driver, node_name, caches: OnceCell::new() }
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    async fn own_view(&self) -> Result<Option<NodeView>> {
        NodeWriter::new(self.client.clone()).get(&self.node_name).await
    }

    /// This machine's Node, if it can be read.
    pub async fn own_node(&self) -> Option<Node> {
        self.node(&self.node_name).await
    }

    /// The Node of this name, if it can be read.
    pub async fn node(&self, name: &str) -> Option<Node> {
        let view = NodeWriter::new(self.client.clone()).get(name).await;
        let view = view.inspect_err(|error| tracing::warn!("reading the Node {name}: {error}"));
        view.ok().flatten().map(|view| Node::clone(&view.node))
    }

    /// The driver's VolumeAttachments by node id, split into that of `volume` and the others.
    pub async fn records(&self, volume: &str) -> Result<BTreeMap<String, Records>> {
        let start = async || {
            tokio::join!(
                Cache::start(self.client.clone(), None),
                Cache::start(self.client.clone(), None)
            )
        };
        let caches = tokio::time::timeout(CACHE_DEADLINE, self.caches.get_or_init(start)).await;
        let (attachments, nodes) = caches.map_err(|_| {
            Error::transient(
                "VolumeAttachments and CSINodes cannot be listed; let the driver list and watch \
                 them",
            )
        })?;
        let id_of = |node: &DriversView| node.ids.get(&self.driver).cloned();
        let mut records: BTreeMap<_, _> =
            nodes.list().iter().filter_map(|n| Some((id_of(n)?, Records::default()))).collect();
        for attachment in
            attachments.list().iter().filter(|attachment| attachment.driver == self.driver)
        {
            let id = nodes.get(&attachment.node).and_then(|node| id_of(&node));
            let records = records.entry(id.unwrap_or_else(|| attachment.node.clone())).or_default();
            // Kubernetes names a VolumeAttachment by this hash.
            let hash = Sha256::digest(format!("{volume}{}{}", self.driver, attachment.node));
            if attachment.name == format!("csi-{}", hex::encode(hash)) {
                records.holds_this_disk = true;
            } else {
                records.others.insert(attachment.context.clone());
            }
        }
        Ok(records)
    }

    /// Creates a Secret. An existing one is left alone unless `replaces` is set.
    pub async fn store(&self, name: &SecretName, secrets: &Secrets, replaces: bool) -> Result<()> {
        let metadata = ObjectMeta { name: Some(name.name.clone()), ..ObjectMeta::default() };
        let secret =
            Secret { metadata, string_data: Some(secrets.expose().clone()), ..Secret::default() };
        let api = Api::namespaced(self.client.clone(), &name.namespace);
        match api.create(&PostParams::default(), &secret).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            result => return result.map(drop).map_err(|it| explain(it).context("storing the key")),
        }
        let replace = async {
            let old = self.secrets(name).await?;
            if secrets.expose().iter().any(|(key, new)| old.expose().get(key) != Some(new)) {
                let patch = Patch::Merge(&secret);
                api.patch(&name.name, &PatchParams::default(), &patch).await.map_err(explain)?;
            }
            Ok::<_, Error>(())
        };
        match if replaces { replace.await } else { Ok(()) } {
            // The Go driver's RBAC forbids the update. A node with credentials then gets the key
            // from the cloud.
            Err(error) if error.kind() == ErrorKind::Denied => {
                tracing::warn!("the key in the Secret {} may be outdated: {error}", name.name);
                Ok(())
            }
            result => result,
        }
    }

    /// The contents of a Secret; none if it does not exist.
    pub async fn secrets(&self, name: &SecretName) -> Result<Secrets> {
        let api = Api::<Secret>::namespaced(self.client.clone(), &name.namespace);
        let secret = api.get_opt(&name.name).await.map_err(explain)?;
        let data = secret.and_then(|secret| secret.data).unwrap_or_default().into_iter();
        Ok(Secrets::new(
            data.filter_map(|(key, value)| Some((key, String::from_utf8(value.0).ok()?))).collect(),
        ))
    }

    /// Removes the agent-not-ready taint once the kubelet has registered the driver, and with it
    /// the Node's volume limit.
    pub async fn remove_not_ready_taint(&self) {
        let mut failures = Failures::default();
        loop {
            match self.try_remove_taint().await {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => _ = failures.note((), "removing the agent-not-ready taint", &error),
            }
            tokio::time::sleep(POLL).await;
        }
    }

    async fn try_remove_taint(&self) -> Result<bool> {
        let taint = format!("{}/agent-not-ready", self.driver);
        let Some(view) = self.own_view().await?.filter(|view| view.has_taint(&taint)) else {
            return Ok(true);
        };
        let registered = Api::<CSINode>::all(self.client.clone())
            .get_opt(&self.node_name)
            .await
            .map_err(explain)?;
        if !registered
            .is_some_and(|node| node.spec.drivers.iter().any(|driver| driver.name == self.driver))
        {
            return Ok(false);
        }
        let plan = |view: &NodeView| {
            let others: Vec<_> = view.taints.iter().filter(|other| other.key != taint).collect();
            Some(json!({"spec": {"taints": others}}))
        };
        NodeWriter::new(self.client.clone()).edit(&view, None, plan).await.map(|()| true)
    }

    /// Waits while this Node is being drained and still has volumes of the driver. Without the
    /// driver they could not be unmounted, and their Pods would wait minutes for a forced detach.
    pub async fn await_detachment(&self) -> anyhow::Result<()> {
        if !self.own_view().await?.is_none_or(|view| view.may_be_draining()) {
            return Ok(());
        }
        let attachments = Cache::<AttachmentView>::start(self.client.clone(), None).await;
        tracing::info!("waiting for the volumes of {} to be detached", self.node_name);
        while attachments
            .any(|attachment| attachment.node == self.node_name && attachment.driver == self.driver)
        {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }
}
