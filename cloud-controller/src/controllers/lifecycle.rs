//! The node lifecycle controller: taints Nodes that are shut down, and deletes those that are gone.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, Instance, Instances, Lookup, Purpose, Result};
use k8s_openapi::api::core::v1::Taint;
use serde_json::json;

use super::{Context, Ticker, answered, each};
use crate::kubernetes::{NodeView, NodeWriter};
use crate::logging::Failures;

const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";
/// How many Ready Nodes are asked about first, to see that we are in the right account.
const WITNESSES: usize = 3;

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub period: Duration,
    pub grace_period: Duration,
}

struct Controller {
    context: Context,
    instances: Arc<dyn Instances>,
    writer: NodeWriter,
    /// The keys and effects of the taints for a Node that is shut down.
    taints: Vec<(&'static str, &'static str)>,
    grace_period: Duration,
}

pub(crate) async fn run(context: Context, instances: Arc<dyn Instances>, options: Options) {
    let mut taints = vec![(SHUTDOWN, "NoSchedule")];
    taints.extend(instances.fences_shut_down_nodes().then_some((OUT_OF_SERVICE, "NoExecute")));
    let grace_period = options.grace_period.max(instances.grace_period());
    let writer = NodeWriter::new(context.client.clone());
    let controller = Controller { context, instances, writer, taints, grace_period };

    let (mut ticker, mut failures) =
        (Ticker::new(Duration::ZERO, options.period), Failures::default());
    loop {
        ticker.tick().await;
        let _working = controller.context.health.working("Nodes");
        let failed = controller.pass().await;
        failures.retain(|name| failed.iter().any(|(view, _)| view.name() == name));
        for (view, error) in failed {
            failures.note(view.name().to_owned(), format_args!("Node {}", view.name()), &error);
        }
    }
}

fn is_found(answer: &Result<Lookup<Instance>>) -> bool {
    matches!(answer, Ok(Lookup::Found(_)))
}

impl Controller {
    /// Looks at every Node once, and returns the failures. Ready Nodes cost no cloud call.
    async fn pass(&self) -> Vec<(Arc<NodeView>, Error)> {
        let (ready, unready): (Vec<_>, Vec<_>) =
            self.context.nodes.list().into_iter().partition(|view| view.ready);
        let tainted = ready.iter().filter(|view| self.taints.iter().any(|t| view.has_taint(t.0)));
        let lift = async |view: Arc<NodeView>| (view.clone(), self.taint(&view, false).await);
        let mut results = each(tainted.cloned().collect(), lift).await;

        let answers = self.look_up(&unready).await;
        let answers = answered(unready, answers);
        let doomed = |(view, answer): &(Arc<NodeView>, _)| self.is_doomed(view, answer);
        let trusted = !answers.iter().any(doomed)
            || answers.iter().any(|(_, answer)| is_found(answer))
            || self.finds_any(&ready).await;
        let act = async |(view, answer): (Arc<NodeView>, Result<Lookup<Instance>>)| {
            let result = match answer {
                _ if self.is_doomed(&view, &answer) => self.delete(&view, trusted).await,
                Ok(Lookup::Found(instance)) if instance.shut_down => self.taint(&view, true).await,
                answer => answer.map(drop),
            };
            (view, result)
        };
        results.extend(each(answers, act).await);
        results.into_iter().filter_map(|(view, result)| Some((view, result.err()?))).collect()
    }

    fn is_doomed(&self, view: &NodeView, answer: &Result<Lookup<Instance>>) -> bool {
        *answer == Ok(Lookup::Gone) && view.age() >= self.grace_period
    }

    async fn look_up(&self, views: &[Arc<NodeView>]) -> Vec<Result<Lookup<Instance>>> {
        if views.is_empty() {
            return Vec::new();
        }
        self.instances.look_up(&NodeView::nodes(views), Purpose::Liveness).await
    }

    async fn finds_any(&self, views: &[Arc<NodeView>]) -> bool {
        let (few, rest) = views.split_at(views.len().min(WITNESSES));
        self.look_up(few).await.iter().any(is_found)
            || self.look_up(rest).await.iter().any(is_found)
    }

    async fn delete(&self, view: &NodeView, trusted: bool) -> Result<()> {
        let events = &self.context.events;
        if !trusted {
            let error = Error::unready(
                "its instance is not found, but neither is that of any other Node: the credentials \
                 may be for another account, so no Node is deleted",
            );
            events.warning(view.subject(), "DeletingNodeRefused", &error);
            return Err(error);
        }
        // The answer is about the Node as it was before the look-up.
        let newest = self.context.nodes.get(view.name());
        if newest.is_none_or(|new| new.ready || new.node.provider_id != view.node.provider_id) {
            return Ok(());
        }
        tracing::info!("deleting Node {}: its instance is gone", view.name());
        events.normal(view.subject(), "DeletingNode", "Deleting the Node: its instance is gone");
        let result = self.writer.delete(view).await;
        result.inspect_err(|error| events.warning(view.subject(), "DeletingNodeFailed", error))
    }

    async fn taint(&self, view: &NodeView, shut_down: bool) -> Result<()> {
        let plan = |view: &NodeView| {
            let mut taints = view.taints.clone();
            for &(key, effect) in &self.taints {
                if !shut_down {
                    taints.retain(|taint| taint.key != key);
                } else if !view.has_taint(key) {
                    taints.push(Taint {
                        key: key.into(),
                        effect: effect.into(),
                        ..Taint::default()
                    });
                }
            }
            let still_holds = view.ready != shut_down;
            (still_holds && taints != view.taints).then(|| json!({"spec": {"taints": taints}}))
        };
        if plan(view).is_some() {
            self.writer.edit(view, None, plan).await?;
            let state = if shut_down { "is shut down" } else { "is running again" };
            tracing::info!("Node {} {state}", view.name());
        }
        Ok(())
    }
}
