//! Namespace labels, for a provider that uses them to choose a Service's load balancer.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloud_api::{Labels, LoadBalancers, Uid};
use futures::StreamExt;
use futures::future::Either;
use futures::stream::{self, BoxStream};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::ListParams;
use kube::{Api, Client};
use serde::de::IgnoredAny;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::slim::{Slim, View};
use super::{Cache, Delta, ServiceView, explain};

type Changes = BoxStream<'static, Delta<ServiceView>>;

#[derive(Clone, Debug, PartialEq)]
struct NamespaceView {
    name: String,
    uid: String,
    labels: Labels,
}

impl View for NamespaceView {
    type Object = Namespace;
    type Spec = IgnoredAny;
    type Status = IgnoredAny;

    fn of(Slim { metadata, .. }: Slim<Self>) -> Option<Self> {
        let labels = metadata.labels.into_iter().flatten().collect();
        Some(Self { name: metadata.name?, uid: metadata.uid?, labels })
    }

    fn uid(&self) -> &str {
        &self.uid
    }
}

/// The labels of each Namespace that is known, by its name.
#[derive(Default)]
pub(crate) struct NamespaceLabels(BTreeMap<String, Labels>);

impl NamespaceLabels {
    /// Empty if the provider needs no labels, or if Namespaces cannot be listed.
    pub async fn list(client: Client, balancers: Option<&dyn LoadBalancers>) -> Self {
        if !balancers.is_some_and(|balancers| balancers.needs_namespace_labels()) {
            return Self::default();
        }
        match Api::<Slim<NamespaceView>>::all(client).list(&ListParams::default()).await {
            Ok(all) => {
                let views = all.into_iter().filter_map(NamespaceView::of);
                Self(views.map(|view| (view.name, view.labels)).collect())
            }
            Err(error) => {
                let error = explain(error);
                tracing::warn!(
                    "namespace selectors cannot be applied until Namespaces can be listed: \
                     {error}"
                );
                Self::default()
            }
        }
    }

    /// The Service with the labels of its Namespace.
    pub fn label(&self, mut view: Arc<ServiceView>) -> Arc<ServiceView> {
        let labels = self.0.get(&view.service.namespace);
        if labels != view.service.namespace_labels.as_ref() {
            Arc::make_mut(&mut Arc::make_mut(&mut view).service).namespace_labels = labels.cloned();
        }
        view
    }
}

struct Labeller {
    labels: NamespaceLabels,
    views: BTreeMap<Uid, Arc<ServiceView>>,
}

/// The same Services and changes, with the labels of their Namespaces. A change of those labels is
/// a change of the Services.
pub(crate) async fn with_namespace_labels(
    client: Client,
    balancers: &dyn LoadBalancers,
    services: Vec<Arc<ServiceView>>,
    changes: Changes,
) -> (Vec<Arc<ServiceView>>, Changes) {
    if !balancers.needs_namespace_labels() {
        return (services, changes);
    }
    // The watch retries for ever, so start-up waits only for one list call.
    let labels = NamespaceLabels::list(client.clone(), Some(balancers)).await;
    let namespaces = stream::once(Cache::<NamespaceView>::start(client, None)).flat_map(|cache| {
        UnboundedReceiverStream::new(cache.subscribe()).map(move |delta| {
            let _watching = &cache;
            delta
        })
    });
    let mut labeller = Labeller { labels, views: BTreeMap::new() };
    let services = services.into_iter().map(|view| labeller.put(view)).collect();
    let events = stream::select(changes.map(Either::Left), namespaces.map(Either::Right));
    let changes = events.flat_map(move |event| {
        stream::iter(match event {
            Either::Left(delta) => vec![labeller.service_changed(delta)],
            Either::Right(delta) => labeller.namespace_changed(delta),
        })
    });
    (services, changes.boxed())
}

impl Labeller {
    fn put(&mut self, view: Arc<ServiceView>) -> Arc<ServiceView> {
        let view = self.labels.label(view);
        self.views.insert(view.service.uid.clone(), view.clone());
        view
    }

    fn service_changed(&mut self, delta: Delta<ServiceView>) -> Delta<ServiceView> {
        let old = delta.old.and_then(|old| self.views.remove(&old.service.uid));
        Delta { old, new: delta.new.map(|view| self.put(view)) }
    }

    fn namespace_changed(&mut self, delta: Delta<NamespaceView>) -> Vec<Delta<ServiceView>> {
        if let Some(old) = delta.old {
            self.labels.0.remove(&old.name);
        }
        self.labels.0.extend(delta.new.map(|new| (new.name.clone(), new.labels.clone())));
        let is_stale = |view: &&Arc<ServiceView>| {
            self.labels.0.get(&view.service.namespace) != view.service.namespace_labels.as_ref()
        };
        let stale: Vec<_> = self.views.values().filter(is_stale).cloned().collect();
        let delta =
            |view: Arc<ServiceView>| Delta { old: Some(view.clone()), new: Some(self.put(view)) };
        stale.into_iter().map(delta).collect()
    }
}
