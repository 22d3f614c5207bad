//! The route controller: keeps a cloud route to each Node's pod CIDRs, driven by Node events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, IpNet, Mode, Result, RouteReport, RouteRequest, Routes};
use cloud_controller_core::confirmation::Confirmations;

use super::{Context, NODE_PACE, Ticker, Wake, each, next, node_span};
use crate::kubernetes::{Delta, NodeView, NodeWriter};
use crate::metrics;
use crate::queue::{Pace, wake_at};

#[derive(Clone)]
pub(crate) struct Options {
    pub cluster_cidrs: Vec<IpNet>,
    /// The wait after a failure.
    pub retry_period: Duration,
    pub read_lag: Duration,
}

struct Controller {
    context: Context,
    routes: Arc<dyn Routes>,
    writer: NodeWriter,
    cluster_cidrs: Vec<IpNet>,
}

pub(crate) async fn run(context: Context, routes: Arc<dyn Routes>, options: Options) {
    let Options { cluster_cidrs, retry_period, read_lag } = options;
    let pace = Pace { first_retry: retry_period, last_retry: retry_period, ..NODE_PACE };
    let mut changes = context.nodes.subscribe();
    let mut queue = context.queue("Routes", pace);
    let mut ticker = Ticker::new(context.resync.period, context.resync.period);
    let writer = NodeWriter::new(context.client.clone());
    let controller = Controller { context, routes, writer, cluster_cidrs };
    let mut confirmations = Confirmations::new(read_lag);
    queue.add(());
    loop {
        let wake = tokio::select! {
            wake = next(&mut changes, &mut queue, &mut ticker) => wake,
            () = wake_at(confirmations.next_due()) => {
                confirmations.take_due();
                // A queued sync also confirms, and restarts the confirmation schedule.
                if !queue.contains(&()) {
                    let result = controller.sync().await;
                    if result != Ok(false) {
                        confirmations.restart(());
                    }
                    queue.finish((), "routes", &result.map(drop));
                }
                continue;
            }
        };
        match wake {
            Wake::Changed(delta) if affects_routes(&delta) => queue.add(()),
            Wake::Due(_) => {
                queue.finish((), "routes", &controller.sync().await.map(drop));
                confirmations.restart(());
            }
            Wake::Tick if !queue.contains(&()) && !confirmations.contains(&()) => {
                let report =
                    controller.sync_provider(&controller.context.nodes.list(), Mode::DryRun).await;
                // The difference may come from a pending Node change rather than from drift.
                if changes.is_empty() && report.is_ok_and(|report| controller.drifted(report)) {
                    queue.add(());
                }
            }
            Wake::Changed(_) | Wake::Tick => {}
        }
    }
}

/// A Node that turns Ready may have been stopped, which breaks its route on some clouds.
fn affects_routes(delta: &Delta<NodeView>) -> bool {
    let (Some(old), Some(new)) = (&delta.old, &delta.new) else {
        return delta.old.iter().chain(&delta.new).any(|view| !view.node.pod_cidrs.is_empty());
    };
    let lost_network =
        old.network_unavailable == Some(false) && new.network_unavailable != Some(false);
    let changed = (&old.node.pod_cidrs, &old.node.provider_id)
        != (&new.node.pod_cidrs, &new.node.provider_id)
        || !old.node.internal_ips().eq(new.node.internal_ips());
    !new.node.pod_cidrs.is_empty() && (changed || lost_network || (new.ready && !old.ready))
}

impl Controller {
    async fn sync_provider(&self, views: &[Arc<NodeView>], mode: Mode) -> Result<RouteReport> {
        let mut request = RouteRequest::new(NodeView::nodes(views), self.cluster_cidrs.clone());
        request.mode = mode;
        self.routes.sync(&request).await
    }

    /// Returns whether anything was changed. Fails if any route is still wrong.
    async fn sync(&self) -> Result<bool> {
        self.context.metrics.count(&metrics::ROUTE_SYNCS, &[]);
        let views = self.context.nodes.list();
        let mut report = self.sync_provider(&views, Mode::Apply).await?;
        for (node, change) in &report.changes {
            let _span = node.as_deref().map(|name| node_span(name).entered());
            tracing::info!("routes: {change}");
        }
        let routed =
            views.iter().filter_map(|view| Some((view, report.nodes.remove(view.name())?)));
        let results = each(routed.collect(), async |(view, routed)| {
            let result = self.set_condition(view, routed.as_ref().err()).await.and(routed);
            result.map_err(|error| error.context(format_args!("Node {}", view.name())))
        });
        let results = results.await.into_iter().chain(report.errors.into_iter().map(Err));
        results.collect::<Result<()>>().map(|()| !report.changes.is_empty())
    }

    /// Sets the Node's `NetworkUnavailable` condition by whether it has its routes.
    async fn set_condition(&self, view: &NodeView, failure: Option<&Error>) -> Result<()> {
        let (reason, message) = match failure {
            None => ("RouteCreated", "The cloud routes this Node's pod ranges to it".to_owned()),
            Some(error) => {
                self.context.events.warning(view.subject(), "FailedToCreateRoute", error);
                ("NoRouteCreated", error.to_string())
            }
        };
        if view.network_unavailable != Some(failure.is_some()) {
            self.writer.set_network_unavailable(view, failure.is_some(), reason, &message).await?;
        }
        Ok(())
    }

    /// Reports the drift that a dry run found, and returns whether to repair it.
    fn drifted(&self, report: RouteReport) -> bool {
        let mut by_node = BTreeMap::<_, Vec<_>>::new();
        for (name, change) in report.changes {
            by_node.entry(name).or_default().push(change);
        }
        let mut repair = false;
        for (name, changes) in by_node {
            let view = name.and_then(|name| self.context.nodes.get(&name));
            repair = self.context.drifted("route", view.map(|view| view.subject()), &changes);
        }
        repair
    }
}
