//! Events in the core API group, the only one that the Go programs' roles may write.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::{BuildHasher, RandomState};

use cloud_controller_core::text::abridge;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::explain;
use crate::failures::Failures;

/// How many events may be queued, and how many are remembered for counting their repeats.
const CAPACITY: usize = 4096;
const CONCURRENCY: usize = 4;

/// What an event is about.
#[derive(Clone, Debug, Hash)]
pub(crate) struct Subject {
    pub kind: &'static str,
    pub namespace: Option<String>,
    pub name: String,
    pub uid: String,
}

#[derive(Hash)]
struct QueuedEvent {
    subject: Subject,
    kind: &'static str,
    reason: &'static str,
    message: String,
}

/// Sends events in the background. They are best effort: one that cannot be sent is dropped.
#[derive(Clone)]
pub(crate) struct Events(mpsc::Sender<(QueuedEvent, Timestamp)>);

impl Events {
    /// Starts a background task that runs until the last clone is dropped.
    pub fn start(client: Client, source: &'static str) -> Self {
        let (sender, receiver) = mpsc::channel(CAPACITY);
        tokio::spawn(async move {
            let writer =
                Writer { client, source, hasher: RandomState::new(), sent: Mutex::default() };
            let mut failures = Failures::default();
            let sends = ReceiverStream::new(receiver).map(|(note, at)| writer.send(note, at));
            let mut results = sends.buffer_unordered(CONCURRENCY);
            while let Some(result) = results.next().await {
                if let Err(error) = result {
                    failures.note((), "an event was dropped", &explain(error));
                }
            }
        });
        Self(sender)
    }

    pub fn normal(&self, subject: Subject, reason: &'static str, message: impl Display) {
        self.queue(QueuedEvent { subject, kind: "Normal", reason, message: abridge(message) });
    }

    pub fn warning(&self, subject: Subject, reason: &'static str, message: impl Display) {
        self.queue(QueuedEvent { subject, kind: "Warning", reason, message: abridge(message) });
    }

    fn queue(&self, note: QueuedEvent) {
        if self.0.try_send((note, Timestamp::now())).is_err() {
            tracing::debug!("an event was dropped: too many are waiting");
        }
    }
}

struct Writer {
    client: Client,
    source: &'static str,
    hasher: RandomState,
    /// The name and count of each recent event, by the hash of its content.
    sent: Mutex<HashMap<u64, (String, i32)>>,
}

impl Writer {
    async fn send(&self, note: QueuedEvent, at: Timestamp) -> kube::Result<()> {
        let key = self.hasher.hash_one(&note);
        let QueuedEvent { subject, kind, reason, message } = note;
        let api: Api<Event> =
            Api::namespaced(self.client.clone(), subject.namespace.as_deref().unwrap_or("default"));
        let earlier = self.sent.lock().get(&key).cloned();
        if let Some((name, count)) = earlier {
            let count = count.saturating_add(1);
            let patch = Patch::Merge(json!({"count": count, "lastTimestamp": Time(at)}));
            match api.patch(&name, &PatchParams::default(), &patch).await {
                // The earlier event has expired: create a new one.
                Err(kube::Error::Api(status)) if status.is_not_found() => {}
                result => return result.map(|_| self.remember(key, name, count)),
            }
        }
        let stem = &subject.name[..subject.name.floor_char_boundary(200)];
        let name = format!("{}.{:x}", stem.trim_end_matches(['-', '.']), at.as_nanosecond());
        let event = Event {
            metadata: ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some(subject.kind.into()),
                namespace: subject.namespace,
                name: Some(subject.name),
                uid: Some(subject.uid),
                ..ObjectReference::default()
            },
            type_: Some(kind.into()),
            reason: Some(reason.into()),
            message: Some(message),
            count: Some(1),
            first_timestamp: Some(Time(at)),
            last_timestamp: Some(Time(at)),
            source: Some(EventSource { component: Some(self.source.into()), host: None }),
            reporting_component: Some(self.source.into()),
            ..Event::default()
        };
        api.create(&PostParams::default(), &event).await.map(|_| self.remember(key, name, 1))
    }

    fn remember(&self, key: u64, name: String, count: i32) {
        let mut sent = self.sent.lock();
        if sent.len() >= CAPACITY {
            sent.clear();
        }
        sent.insert(key, (name, count));
    }
}
