//! Conditional writes, each polled until its async operation ends.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Error, Result};
use http::Method;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{Arm, Body, Call, Json, Reply, describe, failure};
use crate::resource::{Provisioning, id};

/// How often a write is replanned after an ETag conflict.
pub(crate) const MAX_REPLANS: usize = 6;
const OPERATION_DEADLINE: Duration = Duration::from_secs(15 * 60);
const DEFAULT_POLL_PAUSE: Duration = Duration::from_secs(2);
const SHORTEST_POLL_PAUSE: Duration = Duration::from_millis(100);
/// Compute allows an operation 15 polls a minute, once its first 45 are used up.
const SLOWEST_POLL_PAUSE: Duration = Duration::from_secs(5);

/// The precondition of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    None,
    Absent,
    Etag(String),
    /// Addresses the share's snapshot of this time, and not the share.
    ShareSnapshot(String),
}

impl Condition {
    /// Requires that the resource has not changed since it was read.
    pub(crate) fn unchanged(read: Option<&Value>) -> Self {
        read.map_or(Self::Absent, |resource| Self::etag(resource.filled("etag")))
    }

    /// Disks and snapshots have no etag.
    pub(crate) fn etag(etag: Option<&str>) -> Self {
        etag.map_or(Self::None, |etag| Self::Etag(etag.into()))
    }
}

impl Arm {
    pub(crate) async fn put(
        &self,
        id: &str,
        condition: &Condition,
        body: impl Into<Body>,
    ) -> Result<()> {
        self.operate(Method::PUT, id, condition, Some(body.into())).await
    }

    /// Like [`Arm::put`], and reads the resource back.
    pub(crate) async fn put_and_get(
        &self,
        id: &str,
        condition: &Condition,
        body: &Value,
    ) -> Result<Value> {
        self.put(id, condition, body).await?;
        self.get(id).await?.ok_or_else(|| Error::transient(format!("{} vanished", id::name_of(id))))
    }

    pub(crate) async fn patch(&self, id: &str, condition: &Condition, body: &Value) -> Result<()> {
        self.operate(Method::PATCH, id, condition, Some(body.into())).await
    }

    pub(crate) async fn delete(&self, id: &str, condition: &Condition) -> Result<()> {
        match self.operate(Method::DELETE, id, condition, None).await {
            Err(error) if failure::is_missing(&error) => Ok(()),
            outcome => outcome,
        }
    }

    /// A synchronous action, such as `listKeys`.
    pub(crate) async fn post(&self, path: &str) -> Result<Value> {
        let url = self.url(path, &Method::POST)?;
        Ok(self.send(&Call::post(url)).await?.body.to_value())
    }

    async fn operate(
        &self,
        method: Method,
        id: &str,
        condition: &Condition,
        body: Option<Body>,
    ) -> Result<()> {
        let call = Call { url: self.url(id, &method)?, method, condition, body };
        // Requests for one VMSS conflict, so as in Go each waits until the previous one is
        // accepted.
        let accepted = match id::scale_set_of(id).map(|set| self.sender_for(&set)) {
            Some(sender) => {
                let _turn = sender.lock().await;
                self.send(&call).await?
            }
            None => self.send(&call).await?,
        };
        let late = |_| Err(Error::transient("the operation did not end within 15 minutes"));
        let ended = timeout(OPERATION_DEADLINE, self.await_end(id, accepted)).await;
        ended.unwrap_or_else(late).map_err(|error| error.context(describe(&call.method, id)))
    }

    fn sender_for(&self, scale_set: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut senders = self.senders.lock();
        senders.retain(|_, sender| Arc::strong_count(sender) > 1);
        senders.entry(scale_set.to_lowercase()).or_default().clone()
    }

    async fn await_end(&self, id: &str, accepted: Reply) -> Result<()> {
        let operation = accepted.header("azure-asyncoperation");
        let location = accepted.header("location").filter(|_| accepted.status == 202);
        let state = accepted.body.provisioning_state();
        let Some(link) = operation.or(location) else {
            if Provisioning::parse(&state).is_running()
                && self.get_settled(id).await?.is_some_and(|r| r.in_state("Failed"))
            {
                return Err(Error::transient("the operation failed"));
            }
            return Ok(());
        };
        let poll = Call::get(self.follow(link)?);
        // A response can say `Succeeded` and still link an operation. Then poll once, without a
        // wait.
        if !state.eq_ignore_ascii_case("Succeeded") {
            sleep(accepted.retry_after().unwrap_or_default()).await;
        }
        let began = Instant::now();
        loop {
            let reply = match self.send(&poll).await {
                // A 404 for the operation does not mean that the resource is missing.
                Err(error) if failure::is_missing(&error) => {
                    Err(Error::transient(error.to_string()))
                }
                reply => reply,
            }?;
            let body = reply.body.to_value();
            let ended = |status| body.is("status", status);
            match operation {
                None if reply.status != 202 => return Ok(()),
                Some(_) if ended("Succeeded") => return Ok(()),
                Some(_) if ended("Failed") || ended("Canceled") => {
                    return Err(failure::from_body(reply.status, &body));
                }
                _ => {}
            }
            let least = (began.elapsed() / 8).clamp(SHORTEST_POLL_PAUSE, SLOWEST_POLL_PAUSE);
            sleep(reply.retry_after().unwrap_or(DEFAULT_POLL_PAUSE).max(least)).await;
        }
    }
}
