//! The metrics of the EBS driver's calls, under the Go driver's names and labels.

use std::time::Duration;

use cloud_api::{Metric, MetricKind, Metrics};

const fn duration(name: &'static str) -> Metric {
    Metric::new(
        MetricKind::Histogram,
        name,
        &["request"],
        "Time that successful EC2 requests took.",
    )
}

const fn errors(name: &'static str) -> Metric {
    Metric::new(MetricKind::Counter, name, &["request", "code"], "EC2 requests that failed.")
}

const fn throttles(name: &'static str) -> Metric {
    Metric::new(MetricKind::Counter, name, &["operation_name"], "EC2 requests that were throttled.")
}

/// The current names, and the old ones that `--deprecated-metrics` adds.
pub(crate) const EBS_METRICS: [[Metric; 3]; 2] = [
    [
        duration("aws_ebs_csi_api_request_duration_seconds"),
        errors("aws_ebs_csi_api_request_errors_total"),
        throttles("aws_ebs_csi_api_request_throttles_total"),
    ],
    [
        duration("cloudprovider_aws_api_request_duration_seconds"),
        errors("cloudprovider_aws_api_request_errors"),
        throttles("cloudprovider_aws_api_throttled_requests_total"),
    ],
];

#[derive(Clone, Copy)]
pub(super) struct EbsMetrics {
    pub deprecated: bool,
}

impl EbsMetrics {
    fn sets(self) -> impl Iterator<Item = [Metric; 3]> {
        EBS_METRICS.into_iter().take(1 + usize::from(self.deprecated))
    }

    pub fn succeeded(self, metrics: &dyn Metrics, operation: &str, took: Duration) {
        for [duration, ..] in self.sets() {
            metrics.record(&duration, &[operation], took.as_secs_f64());
        }
    }

    pub fn refused(self, metrics: &dyn Metrics, operation: &str, code: &str, throttled: bool) {
        for [_, errors, throttles] in self.sets() {
            if throttled {
                metrics.record(&throttles, &[operation], 1.0);
            } else {
                metrics.record(&errors, &[operation, code], 1.0);
            }
        }
    }
}
