//! The health status of a load balancing rule: a POST, whose result comes later at its `Location`.

use serde_json::{Value, json};
use tokio::time::Instant;

use super::document::{Refused, key, last, reply, text, with};
use super::manager::{Manager, missing};
use super::{REGION, SUBSCRIPTION};
use crate::cloud::{Probe, Probes};
use crate::wire::Response;

#[derive(Default)]
pub(super) struct Health {
    pub probes: Probes,
    /// When each query's result is ready, and the result, which shows the state at query time.
    results: Vec<(Instant, Value)>,
}

impl Manager {
    pub(super) fn start_health_query(&mut self, path: &str, now: Instant) -> Option<Response> {
        let id = path.strip_suffix("/health")?;
        let Some(rule) = self.store.find(id).map(|rule| &rule["properties"]) else {
            return Some(missing(id));
        };
        let Some(probe) = self.store.find(&key(&rule["probe"])) else {
            let message = "Health status is not supported for a rule without a probe.";
            return Some(Refused(400, "BadRequest", message.into()).response());
        };
        let (pool, stopped) = (key(&rule["backendAddressPool"]), self.store.stopped());
        let admin_states = self.store.admin_states(&pool);
        let mut backends = Vec::new();
        for (name, ip) in self.store.members(&pool) {
            // A stopped VM has no health values.
            if stopped.contains(name.as_str()) {
                backends.push(json!({ "ipAddress": ip }));
                continue;
            }
            let admin_state = admin_states.get(ip.as_str()).unwrap_or(&"None");
            let reason = self.reason(admin_state, &ip, &probe["properties"]);
            let state = reason.split('_').next();
            backends.push(json!({ "ipAddress": ip, "state": state, "reason": reason }));
        }
        let count = |state: &str| backends.iter().filter(|b| b["state"] == state).count();
        let result = json!({
            "up": count("Up"), "down": count("Down"), "loadBalancerBackendAddresses": backends,
        });
        self.health.results.push((now + self.operation_time, result));
        Some(self.health_is_pending(self.health.results.len() - 1))
    }

    fn reason(&self, admin_state: &str, ip: &str, probe: &Value) -> &'static str {
        let is_tcp = text(&probe["protocol"]) == "Tcp";
        let found = self.health.probes.get(ip, probe["port"].as_u64().unwrap_or(0) as u16);
        match (admin_state, found) {
            ("Down", _) => "Down_Admin",
            ("Up", _) => "Up_Admin",
            (_, Probe::Passes) => "Up_Probe_Success",
            (_, Probe::Status(_)) if is_tcp => "Up_Probe_Success",
            (_, Probe::Status(_)) => "Down_Probe_HttpStatusCodeError",
            (_, Probe::Refused) if !is_tcp => "Down_Probe_HttpEndpointUnreachable",
            (_, Probe::Refused | Probe::TimesOut) => "Down_Probe_TcpProbeTimeout",
        }
    }

    fn health_is_pending(&self, number: usize) -> Response {
        let link = format!(
            "{}/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Network/locations/{REGION}/operationResults/{number}?api-version=2024-03-01",
            self.origin
        );
        with(with(reply(202, &Value::Null), "location", link), "retry-after", self.retry_after)
    }

    pub(super) fn health_result(&self, path: &str, now: Instant) -> Option<Response> {
        let number = last(path).parse().ok()?;
        let (ready, result): &(Instant, Value) = self.health.results.get(number)?;
        Some(if *ready > now { self.health_is_pending(number) } else { reply(200, result) })
    }
}
