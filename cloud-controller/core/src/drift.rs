//! Drift: changes that someone else made in the cloud.

use std::time::Duration;

use cloud_api::Change;

use crate::metrics::{self, Registry};
use crate::text::abridge;

/// How often to check for drift, and whether to repair it.
#[derive(Clone, Copy)]
pub struct Resync {
    /// Zero for never.
    pub period: Duration,
    pub repairs: bool,
}

impl Resync {
    /// Counts and logs drift, and gives the message for its event.
    pub fn report(self, metrics: &Registry, kind: &str, name: &str, changes: &[Change]) -> String {
        let changes: Vec<_> = changes.iter().map(ToString::to_string).collect();
        let outlook = if self.repairs { "now" } else { "--drift=repair would" };
        let message = abridge(format_args!(
            "The cloud was changed outside this controller; {outlook}: {}",
            changes.join(", ")
        ));
        metrics.count(&metrics::DRIFT, &[kind]);
        tracing::warn!("{kind} {name}: {message}");
        message
    }
}
