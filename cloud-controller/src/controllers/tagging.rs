//! The tagging controller: adds `--tags` to each Node's instance, and removes them when the Node is
//! deleted. A label on the Node records which tags were applied.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Change, Error, InstanceTags, Lookup, Metrics, Mode, Result, Tags};
use md5::{Digest, Md5};
use serde_json::json;
use tracing::Instrument;

use super::{Context, NODE_PACE, Ticker, Wake, answered, each, next, node_span};
use crate::kubernetes::{NodeView, NodeWriter};
use crate::metrics;
use crate::queue::Queue;
use crate::rate_limit::RateLimit;

/// The age below which a Node's instance may not be listed yet.
const NEW_NODE: Duration = Duration::from_secs(5 * 60);
/// A failed removal has no Node left to record it, so its retries are bounded.
const REMOVAL_TRIES: u32 = 10;

#[derive(Clone)]
pub(crate) struct Options {
    pub tags: Tags,
    pub provider: &'static str,
    /// The rate limit in Nodes a second, and the burst.
    pub rate: (f64, u32),
}

impl Options {
    /// The label that a Node has once these tags are applied, as Go's controller writes it.
    fn label(&self) -> (String, String) {
        let mut pairs: Vec<_> =
            self.tags.iter().map(|(key, value)| format!("{key}={value}")).collect();
        pairs.sort();
        (
            format!("k8s.io/cloud-provider-{}", self.provider),
            hex::encode(Md5::digest(pairs.join(","))),
        )
    }

    /// Whether the Node's instance is still to be tagged.
    pub fn is_due(&self, view: &NodeView) -> bool {
        let (key, value) = self.label();
        view.node.provider_id.is_some() && view.node.labels.get(&key) != Some(&value)
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum TagOp {
    /// By name.
    Tag(String),
    /// By UID.
    Untag(String),
}

struct Controller {
    context: Context,
    tagger: Arc<dyn InstanceTags>,
    writer: NodeWriter,
    options: Options,
    queue: Queue<TagOp>,
    deleted: HashMap<String, Arc<NodeView>>,
}

pub(crate) async fn run(context: Context, tagger: Arc<dyn InstanceTags>, options: Options) {
    let limit = RateLimit::new(options.rate.0, options.rate.1);
    let mut changes = context.nodes.subscribe();
    let queue = context.queue("Tagging", NODE_PACE);
    let mut ticker = Ticker::new(context.resync.period, context.resync.period);
    let writer = NodeWriter::new(context.client.clone());
    let mut this = Controller { context, tagger, writer, options, queue, deleted: HashMap::new() };
    loop {
        match next(&mut changes, &mut this.queue, &mut ticker).await {
            Wake::Changed(delta) => match (delta.old, delta.new) {
                (old, Some(new))
                    if this.options.is_due(&new)
                        && old.as_ref().is_none_or(|old| !this.options.is_due(old)) =>
                {
                    this.queue.add(TagOp::Tag(new.name().into()));
                }
                (Some(old), None) if old.node.provider_id.is_some() => {
                    this.queue.remove(&TagOp::Tag(old.name().into()));
                    this.queue.add(TagOp::Untag(old.uid.clone()));
                    this.deleted.insert(old.uid.clone(), old);
                }
                _ => {}
            },
            Wake::Due(tasks) => {
                for chunk in tasks.chunks(limit.as_ref().map_or(usize::MAX, RateLimit::burst)) {
                    if let Some(limit) = &limit {
                        futures::future::join_all(chunk.iter().map(|_| limit.take())).await;
                    }
                    this.untag(chunk).await;
                    this.tag(chunk).await;
                }
                this.queue.end_batch();
            }
            Wake::Tick => this.check().await,
        }
    }
}

impl Controller {
    async fn add(
        &self,
        views: Vec<Arc<NodeView>>,
        mode: Mode,
    ) -> Vec<(Arc<NodeView>, Result<Lookup<Vec<Change>>>)> {
        if views.is_empty() {
            return Vec::new();
        }
        let answers = self.tagger.add(&NodeView::nodes(&views), &self.options.tags, mode).await;
        answered(views, answers)
    }

    async fn tag(&mut self, tasks: &[TagOp]) {
        let views = tasks.iter().filter_map(|task| match task {
            TagOp::Tag(name) => self.context.nodes.get(name),
            TagOp::Untag(_) => None,
        });
        let answers = self.add(views.collect(), Mode::Apply).await;
        let label = async |(view, answer): (Arc<NodeView>, _)| {
            (view.clone(), self.label(&view, answer).instrument(node_span(view.name())).await)
        };
        for (view, result) in each(answers, label).await {
            if result.is_err() {
                self.context.metrics.count(&metrics::TAGGING_ERRORS, &["tag"]);
            }
            let _span = node_span(view.name()).entered();
            let subject = format_args!("tagging Node {}", view.name());
            self.queue.finish(TagOp::Tag(view.name().into()), subject, &result);
        }
    }

    async fn label(&self, view: &NodeView, answer: Result<Lookup<Vec<Change>>>) -> Result<()> {
        match answer? {
            Lookup::Found(changes) => {
                changes.iter().for_each(|change| tracing::info!("{change}"));
                let (key, value) = self.options.label();
                if !view.node.labels.contains_key(&key) {
                    self.context.metrics.record(
                        &metrics::TAGGING_DELAY,
                        &[],
                        view.age().as_secs_f64(),
                    );
                }
                self.writer.patch(view, json!({"metadata": {"labels": {key: value}}})).await
            }
            Lookup::Gone if view.age() < NEW_NODE => {
                Err(Error::transient("its instance is not listed yet"))
            }
            Lookup::Gone | Lookup::Unmanaged => Ok(()),
        }
    }

    async fn untag(&mut self, tasks: &[TagOp]) {
        let views = tasks.iter().filter_map(|task| match task {
            TagOp::Untag(uid) => self.deleted.remove(uid),
            TagOp::Tag(_) => None,
        });
        // An instance whose Node has registered again keeps its tags.
        let is_back =
            |old: &NodeView| self.context.nodes.any(|v| v.node.provider_id == old.node.provider_id);
        let views: Vec<_> = views.filter(|old| !is_back(old)).collect();
        if views.is_empty() {
            return;
        }
        let answers =
            self.tagger.remove(&NodeView::nodes(&views), &self.options.tags, Mode::Apply).await;
        for (view, answer) in answered(views, answers) {
            let task = TagOp::Untag(view.uid.clone());
            if let Err(error) = answer {
                self.context.metrics.count(&metrics::TAGGING_ERRORS, &["untag"]);
                let _span = node_span(view.name()).entered();
                let subject = format_args!("untagging the instance of Node {}", view.name());
                if self.queue.retry(task.clone(), subject, &error) < REMOVAL_TRIES {
                    self.deleted.insert(view.uid.clone(), view);
                    continue;
                }
            }
            self.queue.remove(&task);
        }
    }

    /// Checks for drift: tags that someone else removed.
    async fn check(&mut self) {
        let mut views = self.context.nodes.list();
        views.retain(|view| view.node.provider_id.is_some() && !self.options.is_due(view));
        for (view, answer) in self.add(views, Mode::DryRun).await {
            if let Ok(Lookup::Found(changes)) = answer
                && !changes.is_empty()
                && self.context.drifted("tag", Some(view.subject()), &changes)
            {
                self.queue.add(TagOp::Tag(view.name().into()));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_label_is_the_one_that_go_writes() {
        let tags = Tags::from([("b".into(), "2".into()), ("a".into(), "1".into())]);
        let (key, value) = Options { tags, provider: "aws", rate: (0.0, 0) }.label();
        assert_eq!(
            (&*key, &*value),
            ("k8s.io/cloud-provider-aws", "9dc867b7f2bf1e40160f90e46628512e")
        );
    }
}
