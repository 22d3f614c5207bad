//! The cached form of an EndpointSlice.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use cloud_api::{Endpoint, EndpointState};
use k8s_openapi::api::discovery::v1::{EndpointConditions, EndpointPort, EndpointSlice};
use serde::Deserialize;

use super::slim::{Slim, View};

pub(super) const SERVICE_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct SliceView {
    uid: String,
    /// The namespace and the name of its Service.
    pub service: (String, String),
    pub entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Entry {
    pub endpoint: Endpoint,
    /// Whether kube-proxy sends it new connections.
    pub is_ready: bool,
    /// Whether its Pod is ready. With `publishNotReadyAddresses` the two differ.
    pub is_serving: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Stored {
    addresses: Vec<String>,
    conditions: EndpointConditions,
    node_name: Option<String>,
    target_ref: Option<Reference>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: String,
    name: String,
}

impl View for SliceView {
    type Object = EndpointSlice;
    type Spec = Option<Vec<Stored>>;
    type Status = Option<Vec<EndpointPort>>;

    fn of(Slim { metadata, spec, status }: Slim<Self>) -> Option<Self> {
        let port =
            |it: EndpointPort| Some((it.name.unwrap_or_default(), it.port?.try_into().ok()?));
        let ports = Arc::new(status.into_iter().flatten().filter_map(port).collect());
        Some(Self {
            uid: metadata.uid?,
            service: (metadata.namespace?, metadata.labels?.remove(SERVICE_LABEL)?),
            entries: spec.into_iter().flatten().filter_map(|it| entry(it, &ports)).collect(),
        })
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}

/// `None` for a DNS name, which kube-proxy ignores too.
fn entry(stored: Stored, ports: &Arc<BTreeMap<String, u16>>) -> Option<Entry> {
    let address: IpAddr = stored.addresses.first()?.parse().ok()?;
    let is_ready = stored.conditions.ready != Some(false);
    let mut endpoint = Endpoint::new(address, ports.clone());
    endpoint.node = stored.node_name;
    endpoint.pod = stored.target_ref.filter(|it| it.kind == "Pod").map(|it| it.name);
    if stored.conditions.terminating == Some(true) {
        endpoint.state = EndpointState::Terminating;
    } else if !is_ready {
        endpoint.state = EndpointState::NotReady;
    }
    Some(Entry { endpoint, is_ready, is_serving: stored.conditions.serving.unwrap_or(is_ready) })
}
