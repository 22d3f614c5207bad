//! The node IPAM controller: gives each Node one pod CIDR of each IP family.

mod pool;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, ErrorKind, IpNet, Result};
use serde_json::json;
use tracing::Instrument;

pub(crate) use self::pool::Pool;
use super::{Context, NODE_PACE, Ticker, Wake, each, next, node_span};
use crate::kubernetes::{NodeView, NodeWriter};

/// The allocated pod CIDRs, by Node UID.
struct Allocations {
    pools: Vec<Pool>,
    /// A CIDR is reserved from before it is written until its Node is deleted, so that a lost reply
    /// cannot lead to two Nodes with the same CIDR.
    held: HashMap<String, Vec<IpNet>>,
}

impl Allocations {
    fn hold(&mut self, uid: &str, ranges: Vec<IpNet>) {
        for pool in &mut self.pools {
            ranges.iter().for_each(|&range| pool.occupy(range));
        }
        let old = self.held.insert(uid.to_owned(), ranges);
        self.free(old);
    }

    fn free(&mut self, ranges: Option<Vec<IpNet>>) {
        for range in ranges.into_iter().flatten() {
            self.pools.iter_mut().for_each(|pool| pool.release(range));
        }
    }

    fn assign(&mut self, uid: &str) -> Result<Vec<IpNet>> {
        if let Some(ranges) = self.held.get(uid) {
            return Ok(ranges.clone());
        }
        let ranges: Option<Vec<_>> = self.pools.iter_mut().map(Pool::next_free).collect();
        let ranges = ranges.ok_or_else(|| {
            Error::new(
                ErrorKind::Exhausted,
                "--cluster-cidr has no free pod CIDR left; widen it, or give each Node a smaller \
                 range",
            )
        })?;
        self.hold(uid, ranges.clone());
        Ok(ranges)
    }
}

pub(crate) async fn run(context: Context, pools: Vec<Pool>) {
    let writer = NodeWriter::new(context.client.clone());
    let mut changes = context.nodes.subscribe();
    let mut queue = context.queue("Ranges", NODE_PACE);
    let mut allocations = Allocations { pools, held: HashMap::new() };
    let mut never = Ticker::new(Duration::ZERO, Duration::ZERO);
    loop {
        match next(&mut changes, &mut queue, &mut never).await {
            Wake::Changed(delta) => match (delta.old, delta.new) {
                (_, Some(new)) if !new.node.pod_cidrs.is_empty() => {
                    allocations.hold(&new.uid, new.node.pod_cidrs.clone());
                }
                (None, Some(new)) => queue.add(new.name().to_owned()),
                (Some(old), None) => {
                    let ranges = allocations.held.remove(&old.uid);
                    allocations.free(ranges);
                    queue.remove(&old.name().to_owned());
                }
                _ => {}
            },
            Wake::Due(names) => {
                let views = names.iter().filter_map(|name| context.nodes.get(name));
                let waiting = views.filter(|view| view.node.pod_cidrs.is_empty());
                let assigned = waiting.map(|view| (allocations.assign(&view.uid), view)).collect();
                let results = each(assigned, async |(ranges, view): (_, Arc<NodeView>)| {
                    let written = write(&context, &writer, &view, ranges);
                    (view.name().to_owned(), written.instrument(node_span(view.name())).await)
                });
                for (name, result) in results.await {
                    let _span = node_span(&name).entered();
                    queue.finish(name.clone(), format_args!("pod ranges of Node {name}"), &result);
                }
                queue.end_batch();
            }
            Wake::Tick => {}
        }
    }
}

async fn write(
    context: &Context,
    writer: &NodeWriter,
    view: &NodeView,
    ranges: Result<Vec<IpNet>>,
) -> Result<()> {
    let warn = |reason, error: &Error| context.events.warning(view.subject(), reason, error);
    let ranges = ranges.inspect_err(|error| warn("CIDRNotAvailable", error))?;
    let patch = json!({"spec": {"podCIDR": ranges.first(), "podCIDRs": ranges}});
    writer.patch(view, patch).await.inspect_err(|error| warn("CIDRAssignmentFailed", error))?;
    tracing::info!("Node {} has the pod ranges {ranges:?}", view.name());
    Ok(())
}
