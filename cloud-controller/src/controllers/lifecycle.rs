//! The node lifecycle controller: taints Nodes that are shut down, and deletes those that are gone.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Action, Change, Error, Instance, Instances, Lookup, Purpose, Result};
use k8s_openapi::api::core::v1::Taint;
use serde_json::json;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Context, Ticker, each, node, node_span};
use crate::failures::Failures;
use crate::kubernetes::{NodeView, NodeWriter};

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// How many Ready Nodes are looked up first, to check that we are in the right cloud account.
const ACCOUNT_CHECK_NODES: usize = 3;
/// The code of the error for a Node that is kept although its instance is not found.
const REFUSED: &str = "DeletingNodeRefused";

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub period: Duration,
    pub grace_period: Duration,
}

/// The state of a Node's instance.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict {
    Running,
    /// Its instance was shut down and runs again, and it is not Ready yet.
    Restarted,
    ShutDown,
    Gone,
}

type Answers = Vec<(Arc<NodeView>, Result<Lookup<Instance>>)>;

/// Decides which Nodes to taint or delete. It writes nothing.
pub(crate) struct Judge {
    instances: Arc<dyn Instances>,
    /// The keys and effects of the taints for a Node that is shut down.
    taints: Vec<(&'static str, &'static str)>,
    grace_period: Duration,
}

impl Judge {
    pub fn new(instances: Arc<dyn Instances>, grace_period: Duration) -> Self {
        let mut taints = vec![(SHUTDOWN, "NoSchedule")];
        taints.extend(instances.fences_shut_down_nodes().then_some((OUT_OF_SERVICE, "NoExecute")));
        Self { grace_period: grace_period.max(instances.grace_period()), instances, taints }
    }

    /// The Nodes that need a write, or whose lookup failed. Ready Nodes cost no cloud call.
    pub async fn verdicts(
        &self,
        views: Vec<Arc<NodeView>>,
    ) -> Vec<(Arc<NodeView>, Result<Verdict>)> {
        let (ready, unready): (Vec<_>, Vec<_>) = views.into_iter().partition(|view| view.ready);
        // The instance of a Node that was new when the read began may be missing from the result.
        let began = Instant::now();
        let answers = self.look_up(unready).await;
        let grace_period = self.grace_period + began.elapsed();
        let is_deletable = |view: &NodeView, answer: &Result<_>| {
            *answer == Ok(Lookup::Gone) && view.age() >= grace_period
        };
        let (few, rest) = ready.split_at(ready.len().min(ACCOUNT_CHECK_NODES));
        let trusted = !answers.iter().any(|(view, answer)| is_deletable(view, answer))
            || finds_any(&answers)
            || finds_any(&self.look_up(few.to_vec()).await)
            || finds_any(&self.look_up(rest.to_vec()).await);
        let restarted = self.restarted(&answers).await;
        let judged = answers.into_iter().filter_map(|(view, answer)| {
            let verdict = match answer {
                _ if is_deletable(&view, &answer) && trusted => Ok(Verdict::Gone),
                _ if is_deletable(&view, &answer) => Err(Error::unready(
                    "its instance is not found, but neither is that of any other Node: the \
                     credentials may be for another account, so no Node is deleted",
                )
                .with_code(REFUSED)),
                Ok(Lookup::Found(instance)) if instance.shut_down => Ok(Verdict::ShutDown),
                Ok(_) => return None,
                Err(error) => Err(error),
            };
            Some((view, verdict))
        });
        let running = ready.into_iter().map(|view| (view, Ok(Verdict::Running)));
        let restarted = restarted.into_iter().map(|view| (view, Ok(Verdict::Restarted)));
        let mut verdicts: Vec<_> = judged.chain(running).chain(restarted).collect();
        verdicts.retain(|(view, verdict)| match verdict {
            Ok(Verdict::Gone) | Err(_) => true,
            Ok(verdict) => self.new_taints(view, *verdict).is_some(),
        });
        verdicts
    }

    /// The Nodes that we have tainted, and whose instances run again. They may never become Ready
    /// with the taints, since `out-of-service` evicts the Pods of the network plugin.
    async fn restarted(&self, answers: &Answers) -> Vec<Arc<NodeView>> {
        let runs = |answer: &Result<Lookup<Instance>>| matches!(answer, Ok(Lookup::Found(instance)) if instance.running);
        let candidates =
            answers.iter().filter(|(view, answer)| view.has_taint(SHUTDOWN) && runs(answer));
        let candidates = candidates.map(|(view, _)| view.clone()).collect();
        let confirmed = node::look_up(&*self.instances, candidates, Purpose::Recovery).await;
        confirmed.into_iter().filter(|(_, answer)| runs(answer)).map(|(view, _)| view).collect()
    }

    async fn look_up(&self, views: Vec<Arc<NodeView>>) -> Answers {
        node::look_up(&*self.instances, views, Purpose::Liveness).await
    }

    /// The taints that the Node should have, if it has others and the verdict still holds.
    fn new_taints(&self, view: &NodeView, verdict: Verdict) -> Option<Vec<Taint>> {
        let mut taints = view.taints.clone();
        let running = verdict != Verdict::ShutDown;
        for &(key, effect) in &self.taints {
            if running {
                taints.retain(|taint| taint.key != key);
            } else if !view.has_taint(key) {
                taints.push(Taint { key: key.into(), effect: effect.into(), ..Taint::default() });
            }
        }
        (view.ready == (verdict == Verdict::Running) && taints != view.taints).then_some(taints)
    }

    /// Describes the write that a verdict calls for, for `plan`.
    pub fn describe(&self, view: &NodeView, verdict: Verdict) -> Option<Change> {
        if verdict == Verdict::Gone {
            return Some(Change::new(Action::Delete, "Node", view.name()));
        }
        let keys = |taints: &[Taint]| {
            taints.iter().map(|taint| &*taint.key).collect::<Vec<_>>().join(", ")
        };
        let change = Change::new(Action::Update, "Node", view.name());
        Some(change.field("taints", keys(&view.taints), keys(&self.new_taints(view, verdict)?)))
    }
}

fn finds_any(answers: &Answers) -> bool {
    answers.iter().any(|(_, answer)| matches!(answer, Ok(Lookup::Found(_))))
}

pub(crate) async fn run(context: Context, instances: Arc<dyn Instances>, options: Options) {
    let judge = Judge::new(instances, options.grace_period);
    let writer = NodeWriter::new(context.client.clone());
    let mut ticker = Ticker::new(Duration::ZERO, options.period);
    let mut failures = Failures::default();
    loop {
        ticker.tick().await;
        let _working = context.health.working("Nodes");
        let act = async |(view, verdict): (Arc<NodeView>, Result<Verdict>)| {
            let result = match verdict {
                Ok(Verdict::Gone) => delete(&context, &writer, &view).await,
                Ok(verdict) => {
                    let state =
                        if verdict == Verdict::ShutDown { "shut down" } else { "running again" };
                    tracing::info!("Node {} is {state}", view.name());
                    let plan = |newest: &NodeView| {
                        Some(json!({"spec": {"taints": judge.new_taints(newest, verdict)?}}))
                    };
                    writer.edit(&view, None, plan).await
                }
                Err(error) => Err(error),
            };
            Some((view, result.err()?))
        };
        let act = |judged: (Arc<NodeView>, _)| {
            let span = node_span(judged.0.name());
            act(judged).instrument(span)
        };
        let failed: Vec<_> = each(judge.verdicts(context.nodes.list()).await, act)
            .await
            .into_iter()
            .flatten()
            .collect();
        failures.retain(|name| failed.iter().any(|(view, _)| view.name() == name));
        for (view, error) in failed {
            let _span = node_span(view.name()).entered();
            let times =
                failures.note(view.name().to_owned(), format_args!("Node {}", view.name()), &error);
            let reason = if error.code() == Some(REFUSED) { REFUSED } else { "CheckingNodeFailed" };
            let is_transient = matches!(
                error.kind(),
                cloud_api::ErrorKind::Transient | cloud_api::ErrorKind::Busy
            );
            if !is_transient && times.is_power_of_two() {
                context.events.warning(view.subject(), reason, error);
            }
        }
    }
}

async fn delete(context: &Context, writer: &NodeWriter, view: &NodeView) -> Result<()> {
    // The Node may have changed during the lookup.
    let newest = context.nodes.get(view.name());
    if newest.is_none_or(|new| new.ready || new.node.provider_id != view.node.provider_id) {
        return Ok(());
    }
    tracing::info!("deleting Node {}: its instance is gone", view.name());
    context.events.normal(
        view.subject(),
        "DeletingNode",
        "Deleting the Node: its instance is gone",
    );
    let result = writer.delete(view).await;
    result.inspect_err(|error| context.events.warning(view.subject(), "DeletingNodeFailed", error))
}
