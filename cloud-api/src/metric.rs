//! Metrics that a provider declares and the controller exports.

/// The Prometheus type of a metric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MetricKind {
    /// Each value is added.
    Counter,
    /// Each value replaces the last.
    Gauge,
    /// Each value is a number of seconds, counted in buckets.
    Histogram,
}

/// The declaration of a metric. It also feeds the reference page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Metric {
    /// Its type.
    pub kind: MetricKind,
    /// Its full Prometheus name.
    pub name: &'static str,
    /// The names of its labels.
    pub labels: &'static [&'static str],
    /// What it measures.
    pub help: &'static str,
}

impl Metric {
    /// Declares a metric.
    pub const fn new(
        kind: MetricKind,
        name: &'static str,
        labels: &'static [&'static str],
        help: &'static str,
    ) -> Self {
        Self { kind, name, labels, help }
    }
}

/// Records measurements. `()` discards them.
pub trait Metrics: Send + Sync {
    /// Records `value`, with one entry of `labels` for each label of `metric`.
    fn record(&self, metric: &Metric, labels: &[&str], value: f64);
}

impl Metrics for () {
    fn record(&self, _: &Metric, _: &[&str], _: f64) {}
}
