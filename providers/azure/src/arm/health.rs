//! The health status of a load balancing rule: a POST whose result is polled at its `Location`.

use std::time::Duration;

use cloud_api::{Error, Result};
use cloud_kit::Limit;
use http::Method;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{Arm, Call, describe};

const KEY: &str = "health status";
/// Each query counts as a write, and Microsoft.Network allows 1,000 writes in 5 minutes. This limit
/// uses about a third of them.
const LIMIT: Limit = Limit::new(30, 1, Duration::from_secs(1));
/// No query starts while the subscription has fewer calls left than this, about half its quota.
pub(super) const RESERVE: u64 = 100;
const REFILL_PAUSE: Duration = Duration::from_secs(5);
/// Azure's documents say that the result may take a few minutes.
const DEADLINE: Duration = Duration::from_secs(300);
const POLL_PAUSE: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(30));

impl Arm {
    pub(super) fn pause_health_queries(&self) {
        self.throttle.pause(KEY, LIMIT, REFILL_PAUSE);
    }

    /// The health of each backend of the rule, queried at the lowest priority.
    pub(crate) async fn rule_health(&self, rule: &str) -> Result<Value> {
        let path = format!("{rule}/health");
        let url = self.url(&path, &Method::POST)?;
        self.throttle.acquire(KEY, LIMIT).await?;
        let began = Instant::now();
        let mut reply = self.send(&Call::post(url)).await?;
        let mut link = None;
        while reply.status == 202 && began.elapsed() < DEADLINE {
            link = reply.header("location").map(str::to_owned).or(link);
            let Some(link) = &link else { break };
            let least = (began.elapsed() / 2).clamp(POLL_PAUSE.0, POLL_PAUSE.1);
            sleep(reply.retry_after().unwrap_or_default().clamp(least, POLL_PAUSE.1)).await;
            reply = self.send(&Call::get(self.follow(link)?)).await?;
        }
        if reply.status == 202 {
            return Err(Error::transient("timed out waiting for the result")
                .context(describe(&Method::POST, &path)));
        }
        Ok(reply.body.to_value())
    }
}
