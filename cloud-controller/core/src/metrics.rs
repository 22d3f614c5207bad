//! The metrics of the controllers, and the registry that serves them with the provider's.

use std::collections::HashMap;

use cloud_api::MetricKind::{Counter, Gauge, Histogram};
use cloud_api::{Metric, Metrics};
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, HistogramOpts, HistogramVec, Opts, TextEncoder};

macro_rules! metrics {
    ($($constant:ident: $kind:ident $name:literal $labels:tt $help:literal;)+) => {
        $(pub const $constant: Metric = Metric::new($kind, $name, &$labels, $help);)+
        pub const ALL: &[Metric] = &[$($constant),+];
    };
}

// Names that do not start with `cloud_controller_` are those of the Go programs, misspelling
// included, so that dashboards keep working.
metrics! {
    LEADER: Gauge "leader_election_master_status" ["name"] "1 while this replica holds the Lease";
    RUNNING: Gauge "running_managed_controllers" ["manager", "name"] "1 for each running controller";
    QUEUE_DEPTH: Gauge "workqueue_depth" ["name"] "Items that are due";
    QUEUE_ADDS: Counter "workqueue_adds_total" ["name"] "Items that were queued";
    QUEUE_RETRIES: Counter "workqueue_retries_total" ["name"] "Items that were queued after a failure";
    QUEUE_WAIT: Histogram "workqueue_queue_duration_seconds" ["name"] "How long an item waited once it was due";
    QUEUE_WORK: Histogram "workqueue_work_duration_seconds" ["name"] "How long the work on an item took";
    QUEUE_UNFINISHED: Gauge "workqueue_unfinished_work_seconds" ["name"] "The age of all work in progress, added up";
    QUEUE_LONGEST: Gauge "workqueue_longest_running_processor_seconds" ["name"] "The age of the oldest work in progress";
    REQUESTS: Counter "rest_client_requests_total" ["code", "host", "method"] "Requests to the API server";
    REQUEST_TIME: Histogram "rest_client_request_duration_seconds" ["host", "verb"] "How long the API server took to answer";
    MEMBER_SYNCS: Counter "service_controller_loadbalancer_sync_total" [] "Load balancer syncs caused by Node changes";
    MEMBER_ERRORS: Counter "service_controller_nodesync_error_total" [] "Failed load balancer syncs caused by Node changes";
    MEMBER_LATENCY: Histogram "service_controller_nodesync_latency_seconds" [] "Time from a Node change until a load balancer was updated";
    MEMBER_TIME: Histogram "service_controller_update_loadbalancer_host_latency_seconds" [] "How long the cloud took to update one load balancer's members";
    TAINT_DELAY: Histogram "node_controller_cloud_provider_taint_removal_delay_seconds" [] "A Node's age when it lost the uninitialized taint";
    NODE_SYNC_DELAY: Histogram "node_controller_initial_node_sync_delay_seconds" [] "A Node's age when it was fully initialised";
    ROUTE_SYNCS: Counter "route_controller_route_sync_total" [] "Syncs of the route tables";
    TAGGING_ERRORS: Counter "cloudprovider_aws_tagging_controller_work_item_errors_total" ["error_type"] "Failures to tag or untag an instance, on any cloud";
    TAGGING_DELAY: Histogram "inital_node_tagging_delay_seconds" [] "A Node's age when its instance was first tagged";
    SERVICES: Gauge "cloud_controller_services" ["state"] "Services by state: ready, pending, failing, drifted or paused";
    BACKENDS: Gauge "cloud_controller_service_backends" ["state"] "Services by the health of their backends: healthy, degraded, down or unknown";
    DRIFT: Counter "cloud_controller_drift_total" ["kind"] "Drift that was detected, by kind: service, route or tag";
}

const SECONDS: [f64; 14] =
    [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 900.0];

enum Family {
    Counter(CounterVec),
    Gauge(GaugeVec),
    Histogram(HistogramVec),
}

/// Holds every declared metric.
pub struct Registry {
    registry: prometheus::Registry,
    families: HashMap<&'static str, Family>,
}

impl Registry {
    /// A registry of the controllers' metrics and those of the provider.
    pub fn new(provider: &[Metric]) -> prometheus::Result<Self> {
        Self::of(ALL.iter().chain(provider))
    }

    /// A registry of these metrics alone.
    pub fn of<'a>(metrics: impl IntoIterator<Item = &'a Metric>) -> prometheus::Result<Self> {
        let mut this = Self { registry: prometheus::Registry::new(), families: HashMap::new() };
        for metric in metrics {
            let options = Opts::new(metric.name, metric.help);
            let family = match metric.kind {
                Counter => Family::Counter(this.add(CounterVec::new(options, metric.labels)?)?),
                Histogram => {
                    let options = HistogramOpts::from(options).buckets(SECONDS.into());
                    Family::Histogram(this.add(HistogramVec::new(options, metric.labels)?)?)
                }
                _ => Family::Gauge(this.add(GaugeVec::new(options, metric.labels)?)?),
            };
            this.families.insert(metric.name, family);
            if metric.labels.is_empty() {
                this.declare(metric, &[]);
            }
        }
        Ok(this)
    }

    fn add<C: Collector + Clone + 'static>(&self, family: C) -> prometheus::Result<C> {
        self.registry.register(Box::new(family.clone())).map(|()| family)
    }

    /// Exports a series before its first value, so that `rate()` starts from zero.
    pub fn declare(&self, metric: &Metric, labels: &[&str]) {
        match self.families.get(metric.name) {
            Some(Family::Histogram(family)) => drop(family.get_metric_with_label_values(labels)),
            _ => self.record(metric, labels, 0.0),
        }
    }

    /// Adds one to a counter.
    pub fn count(&self, metric: &Metric, labels: &[&str]) {
        self.record(metric, labels, 1.0);
    }

    /// Moves a gauge up or down.
    pub fn adjust(&self, metric: &Metric, labels: &[&str], step: f64) {
        if let Some(Family::Gauge(family)) = self.families.get(metric.name)
            && let Ok(gauge) = family.get_metric_with_label_values(labels)
        {
            gauge.add(step);
        }
    }

    /// All metrics in Prometheus' text format.
    pub fn render(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}

impl Metrics for Registry {
    fn record(&self, metric: &Metric, labels: &[&str], value: f64) {
        let recorded = match self.families.get(metric.name) {
            Some(Family::Counter(family)) => {
                family.get_metric_with_label_values(labels).map(|m| m.inc_by(value.max(0.0)))
            }
            Some(Family::Gauge(family)) => {
                family.get_metric_with_label_values(labels).map(|m| m.set(value))
            }
            Some(Family::Histogram(family)) => {
                family.get_metric_with_label_values(labels).map(|m| m.observe(value))
            }
            None => Err(prometheus::Error::Msg("it was not declared".into())),
        };
        if let Err(error) = recorded {
            tracing::debug!("the metric {} was dropped: {error}", metric.name);
        }
    }
}
