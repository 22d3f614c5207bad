//! An in-memory cache of watched objects, like an informer, which notifies its subscribers.

use std::collections::{BTreeMap, HashSet};
use std::pin::pin;
use std::sync::Arc;

use cloud_api::Error;
use cloud_controller_core::Delta;
use futures::StreamExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use kube::runtime::{WatchStreamExt, watcher as watch};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::client::WATCH_SECONDS;
use super::explain;
use super::slim::{Slim, View};
use crate::failures::Failures;

/// Small enough that a page of large Nodes stays near a megabyte.
const PAGE: u32 = 100;

struct Shared<V> {
    views: BTreeMap<String, Arc<V>>,
    subscribers: Vec<UnboundedSender<Delta<V>>>,
}

/// The watch ends when the cache is dropped.
pub(crate) struct Cache<V> {
    shared: Arc<Mutex<Shared<V>>>,
    _watch: AbortOnDropHandle<()>,
}

impl<V: View> Cache<V> {
    /// Starts the watch and waits for its first complete list, so that no cache is ever seen
    /// unsynced. `fields` is a field selector.
    pub async fn start(client: Client, fields: Option<String>) -> Self {
        let config = watcher::Config { field_selector: fields, ..Default::default() };
        Self::start_reading(client, config, V::of).await
    }

    /// Like [`Cache::start`], with the selectors of `config`. It lists one object first, and fails
    /// if that fails, as when RBAC forbids it: the watch itself would retry for ever.
    pub async fn try_start(client: Client, config: watcher::Config) -> Result<Self, Error> {
        let api = Api::<Slim<V>>::all(client.clone());
        api.list(&ListParams::default().limit(1)).await.map_err(explain)?;
        Ok(Self::start_reading(client, config, V::of).await)
    }

    /// Like [`Cache::start`], with the selectors of `config`, and `read` in place of [`View::of`].
    pub async fn start_reading(
        client: Client,
        config: watcher::Config,
        read: impl Fn(Slim<V>) -> Option<V> + Send + 'static,
    ) -> Self {
        let shared = Shared { views: BTreeMap::new(), subscribers: Vec::new() };
        let shared = Arc::new(Mutex::new(shared));
        let synced = CancellationToken::new();
        let config = config.page_size(PAGE).timeout(WATCH_SECONDS);
        let follow = follow(Api::all(client), config, read, shared.clone(), synced.clone());
        let watch = AbortOnDropHandle::new(tokio::spawn(follow));
        synced.cancelled().await;
        Self { shared, _watch: watch }
    }

    /// The cluster-scoped object with this name.
    pub fn get(&self, name: &str) -> Option<Arc<V>> {
        self.shared.lock().views.get(name).cloned()
    }

    /// All objects, sorted by namespace and name.
    pub fn list(&self) -> Vec<Arc<V>> {
        self.shared.lock().views.values().cloned().collect()
    }

    pub fn any(&self, test: impl Fn(&V) -> bool) -> bool {
        self.shared.lock().views.values().any(|view| test(view))
    }

    /// All objects, and every change from then on.
    pub fn list_and_subscribe(&self) -> (Vec<Arc<V>>, UnboundedReceiver<Delta<V>>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut shared = self.shared.lock();
        shared.subscribers.push(sender);
        (shared.views.values().cloned().collect(), receiver)
    }

    /// Sends every change from now on to a channel that other caches may share.
    pub fn notify(&self, sender: UnboundedSender<Delta<V>>) {
        self.shared.lock().subscribers.push(sender);
    }

    /// Every change from now on, after one addition for each present object.
    pub fn subscribe(&self) -> UnboundedReceiver<Delta<V>> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut shared = self.shared.lock();
        for view in shared.views.values() {
            // This cannot fail: we still hold the receiver.
            let _ = sender.send(Delta { old: None, new: Some(view.clone()) });
        }
        shared.subscribers.push(sender);
        receiver
    }
}

impl<V: View> Shared<V> {
    fn set(&mut self, key: String, new: Option<V>) {
        if self.views.get(&key).map(Arc::as_ref) == new.as_ref() {
            return;
        }
        let new = new.map(Arc::new);
        let mut old = match &new {
            Some(new) => self.views.insert(key, new.clone()),
            None => self.views.remove(&key),
        };
        // After a relist, an object may have been replaced by another with the same name.
        if let Some(replaced) =
            old.take_if(|old| new.as_ref().is_some_and(|n| n.uid() != old.uid()))
        {
            self.publish(&Delta { old: Some(replaced), new: None });
        }
        self.publish(&Delta { old, new });
    }

    fn publish(&mut self, delta: &Delta<V>) {
        self.subscribers.retain(|subscriber| subscriber.send(delta.clone()).is_ok());
    }
}

async fn follow<V: View>(
    api: Api<Slim<V>>,
    config: watcher::Config,
    read: impl Fn(Slim<V>) -> Option<V>,
    shared: Arc<Mutex<Shared<V>>>,
    synced: CancellationToken,
) {
    let key = |object: &Slim<V>| match object.namespace() {
        Some(namespace) => format!("{namespace}/{}", object.name_any()),
        None => object.name_any(),
    };
    let mut failures = Failures::default();
    let mut unlisted = HashSet::new();
    let mut events = pin!(watch(api, config).default_backoff());
    while let Some(event) = events.next().await {
        let mut shared = shared.lock();
        match event {
            Ok(Event::Init) => unlisted = shared.views.keys().cloned().collect(),
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let key = key(&object);
                unlisted.remove(&key);
                shared.set(key, read(object));
                failures.forget(&());
            }
            Ok(Event::Delete(object)) => shared.set(key(&object), None),
            Ok(Event::InitDone) => {
                std::mem::take(&mut unlisted).into_iter().for_each(|key| shared.set(key, None));
                synced.cancel();
            }
            Err(error) => {
                let subject = format_args!("watching {}", Slim::<V>::plural(&()));
                failures.note((), subject, &explain_watch(error));
            }
        }
    }
}

fn explain_watch(error: watcher::Error) -> Error {
    use watcher::Error::{InitialListFailed, WatchError, WatchFailed, WatchStartFailed};
    match error {
        InitialListFailed(error) | WatchStartFailed(error) | WatchFailed(error) => explain(error),
        WatchError(status) => explain(kube::Error::Api(status)),
        other => Error::transient(other.to_string()),
    }
}
