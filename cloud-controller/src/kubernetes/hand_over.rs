//! Holds back the Services that the controller we replace still manages.
//!
//! Its bindings (TargetGroupBindings, on AWS) are polled. A watch would fail for ever where their
//! CRD is not installed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Bindings, OtherController, Result, Uid};
use futures::StreamExt;
use futures::future::Either;
use futures::stream::{self, BoxStream};
use kube::api::{ApiResource, DynamicObject, ListParams};
use kube::{Api, Client};

use super::{Delta, ServiceView, explain};

/// The poll interval while a Service may be held, and otherwise.
const PERIOD: (Duration, Duration) = (Duration::from_secs(5), Duration::from_secs(60));

/// The namespace and the name of each Service that has a binding.
type Bound = Result<BTreeSet<(String, String)>>;
type Changes = BoxStream<'static, Delta<ServiceView>>;

struct Holds {
    other: OtherController,
    plural: &'static str,
    bound: Bound,
    views: BTreeMap<Uid, Arc<ServiceView>>,
}

/// The same Services and changes, with `hold` filled in.
pub(crate) async fn with_holds(
    client: Client,
    other: Option<OtherController>,
    services: Vec<Arc<ServiceView>>,
    changes: Changes,
) -> (Vec<Arc<ServiceView>>, Changes) {
    let replaced = other.filter(|other| other.is_replaced);
    let Some((other, bindings)) = replaced.and_then(|it| Some((it, it.bindings?))) else {
        return (services, changes);
    };
    let bound = list(client.clone(), bindings).await;
    let listings = stream::unfold(bound.clone(), move |last| {
        let client = client.clone();
        async move {
            let is_clear = last.as_ref().is_ok_and(BTreeSet::is_empty);
            tokio::time::sleep(if is_clear { PERIOD.1 } else { PERIOD.0 }).await;
            // If a list call fails, keep the previous result.
            let bound = list(client, bindings).await.or_else(|error| last.map_err(|_| error));
            Some((bound.clone(), bound))
        }
    });
    let mut holds = Holds { other, plural: bindings.plural, bound, views: BTreeMap::new() };
    let services = services.into_iter().map(|view| holds.put(view)).collect();
    let events = stream::select(changes.map(Either::Left), listings.map(Either::Right));
    let changes = events.flat_map(move |event| {
        stream::iter(match event {
            Either::Left(delta) => vec![holds.changed(delta)],
            Either::Right(bound) => holds.listed(bound),
        })
    });
    (services, changes.boxed())
}

async fn list(client: Client, bindings: Bindings) -> Bound {
    let (group, version) = bindings.api_version.split_once('/').unwrap_or_default();
    let resource = ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: bindings.api_version.into(),
        kind: String::new(),
        plural: bindings.plural.into(),
    };
    let api = Api::<DynamicObject>::all_with(client, &resource);
    match api.list_metadata(&ListParams::default().labels(bindings.service_label)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(BTreeSet::new()),
        listed => {
            let all = listed.map_err(explain)?.into_iter().map(|binding| binding.metadata);
            Ok(all
                .filter_map(|it| Some((it.namespace?, it.labels?.remove(bindings.service_label)?)))
                .collect())
        }
    }
}

impl Holds {
    fn hold(&self, view: &ServiceView) -> Option<String> {
        let service = &view.service;
        let name = self.other.name;
        let plural = self.plural;
        match &self.bound {
            Ok(bound) => bound.contains(&(service.namespace.clone(), service.name.clone())).then(|| {
                format!(
                    "{name} still has {plural} for the Service. To hand it over, stop that \
                     controller, remove its Service and Pod webhooks, strip the finalizers of those \
                     {plural}, and delete them"
                )
            }),
            Err(error) => self.other.is_selected_by(service).then(|| {
                format!("{name} may still have {plural} for the Service. Listing them failed: {error}")
            }),
        }
    }

    fn put(&mut self, mut view: Arc<ServiceView>) -> Arc<ServiceView> {
        let hold = self.hold(&view);
        if hold != view.hold {
            Arc::make_mut(&mut view).hold = hold;
        }
        self.views.insert(view.service.uid.clone(), view.clone());
        view
    }

    fn changed(&mut self, delta: Delta<ServiceView>) -> Delta<ServiceView> {
        let old = delta.old.and_then(|old| self.views.remove(&old.service.uid));
        Delta { old, new: delta.new.map(|view| self.put(view)) }
    }

    fn listed(&mut self, bound: Bound) -> Vec<Delta<ServiceView>> {
        self.bound = bound;
        let stale = self.views.values().filter(|view| self.hold(view) != view.hold);
        let stale: Vec<_> = stale.cloned().collect();
        let delta =
            |view: Arc<ServiceView>| Delta { old: Some(view.clone()), new: Some(self.put(view)) };
        stale.into_iter().map(delta).collect()
    }
}
