//! The node controller: initialises new Nodes from their instances, and keeps their addresses.

mod addresses;
mod labels;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{
    Action, Address, Change, Error, Instance, Instances, Lookup, Metrics, Purpose, Result,
};
use serde_json::{Value, json};
use tracing::Instrument;

use super::{Context, NODE_PACE, Ticker, Wake, answered, each, next, node_span};
use crate::failures::Failures;
use crate::kubernetes::{Delta, NodeView, NodeWriter, UNINITIALIZED};
use crate::metrics;

#[derive(Clone, Copy)]
pub(crate) struct Options {
    /// How often addresses are read.
    pub refresh_period: Duration,
    pub beta_labels: bool,
    /// Whether a new Node is marked `NetworkUnavailable` until it has its routes.
    pub wait_routes: bool,
}

struct Controller {
    context: Context,
    instances: Arc<dyn Instances>,
    writer: NodeWriter,
    options: Options,
}

pub(crate) async fn run(context: Context, instances: Arc<dyn Instances>, options: Options) {
    let writer = NodeWriter::new(context.client.clone());
    let controller = Controller { context, instances, writer, options };
    // A refresh of thousands of Nodes must not keep a new one waiting.
    tokio::join!(controller.initialise_new_nodes(), controller.refresh_periodically());
}

impl Controller {
    async fn initialise_new_nodes(&self) {
        let mut changes = self.context.nodes.subscribe();
        let mut queue = self.context.queue::<String>("Nodes", NODE_PACE);
        let mut never = Ticker::new(Duration::ZERO, Duration::ZERO);
        let mut queue_updates = Vec::new();
        loop {
            match next(&mut changes, &mut queue, &mut never).await {
                Wake::Changed(delta) => queue_updates.extend(queue_update(&delta)),
                Wake::Due(names) => {
                    // Keep draining the watch: a queued change holds two versions of its Node in
                    // memory.
                    let mut batch = pin!(self.initialise_all(names));
                    let results = loop {
                        tokio::select! {
                            results = &mut batch => break results,
                            Some(delta) = changes.recv() => queue_updates.extend(queue_update(&delta)),
                        }
                    };
                    for (name, result) in results {
                        let _span = node_span(&name).entered();
                        let subject = format_args!("initialising Node {name}");
                        queue.finish(name.clone(), subject, &result);
                    }
                    queue.end_batch();
                }
                Wake::Tick => {}
            }
            for (name, is_due) in std::mem::take(&mut queue_updates) {
                if is_due { queue.add(name) } else { queue.remove(&name) }
            }
        }
    }

    async fn initialise_all(&self, names: Vec<String>) -> Vec<(String, Result<()>)> {
        let views = names.into_iter().filter_map(|name| self.context.nodes.get(&name));
        let views = views.filter(|view| view.has_taint(UNINITIALIZED)).collect();
        let found = look_up(&*self.instances, views, Purpose::Initialise).await;
        each(found, async |(view, answer)| {
            let initialise = self.initialise(&view, answer).instrument(node_span(view.name()));
            (view.name().to_owned(), initialise.await)
        })
        .await
    }

    /// The taint is removed last, so that the Node is retried after a crash at any point.
    async fn initialise(&self, view: &NodeView, answer: Result<Lookup<Instance>>) -> Result<()> {
        let result = self.try_initialise(view, answer).await;
        let events = &self.context.events;
        let metrics = &self.context.metrics;
        match &result {
            Ok(()) => {
                tracing::info!("Node {} is initialised", view.name());
                events.normal(view.subject(), "Synced", "Node synced successfully");
                for delay in [metrics::TAINT_DELAY, metrics::NODE_SYNC_DELAY] {
                    metrics.record(&delay, &[], view.age().as_secs_f64());
                }
            }
            Err(error) => events.warning(view.subject(), "SyncNodeFailed", error),
        }
        result
    }

    async fn try_initialise(
        &self,
        view: &NodeView,
        answer: Result<Lookup<Instance>>,
    ) -> Result<()> {
        let instance = to_initialise_with(answer)?;
        let mut fresh = None;
        if self.options.wait_routes && view.network_unavailable.is_none() {
            let reason = "NodeInitialization";
            let message = "Waiting for cloud routes";
            fresh = Some(self.writer.set_network_unavailable(view, true, reason, message).await?);
        }
        if let Some(addresses) = addresses::changed(view, &instance.addresses)? {
            fresh = Some(self.writer.set_addresses(view, &addresses).await?);
        }
        let plan = |newest: &NodeView| initial_patch(newest, &instance, self.options.beta_labels);
        self.writer.edit(view, fresh, plan).await
    }

    async fn refresh_periodically(&self) {
        let mut ticker = Ticker::new(Duration::ZERO, self.options.refresh_period);
        let mut failures = Failures::default();
        loop {
            ticker.tick().await;
            let _working = self.context.health.working("Nodes");
            let mut views = self.context.nodes.list();
            views.retain(|view| !view.has_taint(UNINITIALIZED));
            let found = look_up(&*self.instances, views, Purpose::Addresses).await;
            let results = each(found, async |(view, answer)| {
                let refresh = self.refresh(&view, answer).instrument(node_span(view.name()));
                (view.name().to_owned(), refresh.await)
            });
            for (name, result) in results.await {
                match result {
                    Ok(()) => failures.forget(&name),
                    Err(error) => {
                        let _span = node_span(&name).entered();
                        failures.note(name.clone(), format_args!("refreshing Node {name}"), &error);
                    }
                }
            }
            failures.retain(|name| self.context.nodes.get(name).is_some());
        }
    }

    async fn refresh(&self, view: &NodeView, answer: Result<Lookup<Instance>>) -> Result<()> {
        let stable = labels::stable_from_beta(&view.node.labels);
        if !stable.is_empty() {
            self.writer.patch(view, json!({"metadata": {"labels": stable}})).await?;
        }
        if let Lookup::Found(instance) = answer?
            && let Some(addresses) = addresses::changed(view, &instance.addresses)?
        {
            self.writer.set_addresses(view, &addresses).await?;
            tracing::info!("Node {} has new addresses", view.name());
        }
        Ok(())
    }
}

/// The Node's name, and whether to add it to the queue or remove it. `None` for neither.
fn queue_update(Delta { old, new }: &Delta<NodeView>) -> Option<(String, bool)> {
    match (old, new) {
        (old, Some(new)) if new.has_taint(UNINITIALIZED) => old
            .as_ref()
            .is_none_or(|old| affects_lookup(old, new))
            .then(|| (new.name().into(), true)),
        (_, Some(view)) | (Some(view), None) => Some((view.name().into(), false)),
        (None, None) => None,
    }
}

/// Whether a change of an uninitialised Node could affect its lookup. Our own write of its
/// addresses cannot.
fn affects_lookup(old: &NodeView, new: &NodeView) -> bool {
    !old.has_taint(UNINITIALIZED)
        || (&old.node.provider_id, &old.node.labels, &old.provided_ip)
            != (&new.node.provider_id, &new.node.labels, &new.provided_ip)
}

/// Sets the providerID and the labels, and drops the taint, in one write.
fn initial_patch(view: &NodeView, instance: &Instance, beta_labels: bool) -> Option<Value> {
    let taints: Vec<_> = view.taints.iter().filter(|taint| taint.key != UNINITIALIZED).collect();
    let labels = labels::initial(&view.node.labels, instance, beta_labels);
    let mut patch = json!({"metadata": {"labels": labels}, "spec": {"taints": taints}});
    if view.node.provider_id.is_none() && !instance.provider_id.is_empty() {
        patch["spec"]["providerID"] = json!(instance.provider_id);
    }
    view.has_taint(UNINITIALIZED).then_some(patch)
}

fn to_initialise_with(answer: Result<Lookup<Instance>>) -> Result<Instance> {
    match answer? {
        Lookup::Found(instance) => Ok(instance),
        Lookup::Unmanaged => Ok(Instance::default()),
        Lookup::Gone => Err(Error::unready(
            "the cloud has no instance for this Node; check its providerID or its name",
        )),
    }
}

/// Looks up each Node's instance. Without Nodes there is no call.
pub(crate) async fn look_up(
    instances: &dyn Instances,
    views: Vec<Arc<NodeView>>,
    purpose: Purpose,
) -> Vec<(Arc<NodeView>, Result<Lookup<Instance>>)> {
    if views.is_empty() {
        return Vec::new();
    }
    let answers = instances.look_up(&NodeView::nodes(&views), purpose).await;
    answered(views, answers)
}

/// Describes what the controller would write to the Node, for `plan`.
pub(crate) fn describe(
    view: &NodeView,
    answer: Result<Lookup<Instance>>,
) -> Result<Option<Change>> {
    let node = &view.node;
    let is_new = view.has_taint(UNINITIALIZED);
    let instance = match answer {
        Ok(Lookup::Gone) if !is_new => Instance::default(),
        answer => to_initialise_with(answer)?,
    };
    let mut change = Change::new(Action::Update, "Node", view.name());
    if is_new {
        let provider_id = node.provider_id.as_deref();
        change = change.field(
            "providerID",
            provider_id.unwrap_or_default(),
            provider_id.unwrap_or(&instance.provider_id),
        );
        change = change.field("taint", UNINITIALIZED, "");
    }
    let labels = if is_new {
        labels::initial(&node.labels, &instance, true)
    } else {
        labels::stable_from_beta(&node.labels)
    };
    for (key, value) in labels {
        change = change.field(&key, node.labels.get(&key).unwrap_or_default(), value);
    }
    if let Some(addresses) = addresses::changed(view, &instance.addresses)? {
        let list = |all: &[Address]| {
            all.iter()
                .map(|a| format!("{} {}", a.kind.as_str(), a.value))
                .collect::<Vec<_>>()
                .join(", ")
        };
        change = change.field("addresses", list(&node.addresses), list(&addresses));
    }
    Ok(Some(change).filter(|change| !change.fields.is_empty()))
}
