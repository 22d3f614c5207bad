//! Conditional writes, each followed to the end of its operation.

use std::sync::Arc;
use std::time::Duration;

use cloud_api::{Change, Error, Mode, Result};
use http::Method;
use serde_json::Value;

use super::{Arm, Call, Json, Reply, describe, failure, is_stale, name_of};

/// How often a write is planned again because somebody else wrote first.
pub(crate) const MAX_REPLANS: usize = 6;
const OPERATION_DEADLINE: Duration = Duration::from_secs(15 * 60);
const DEFAULT_POLL_PAUSE: Duration = Duration::from_secs(2);
const SHORTEST_POLL_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) enum Edit {
    /// Replace the resource, and read what Azure made of it.
    Put(Value),
    /// Replace it, with no further interest in it.
    PutAndForget(Value),
    Delete,
}

/// One write, and its description for people.
#[derive(Debug)]
pub(crate) struct Step {
    pub edit: Edit,
    pub changes: Vec<Change>,
}

impl Step {
    pub(crate) fn new(edit: Edit, change: Change) -> Self {
        Self { edit, changes: vec![change] }
    }
}

impl Arm {
    /// Does what `plan` makes of the resource. If somebody else wrote first, it is read and
    /// planned again. Gives the resource afterwards, and what was changed.
    pub(crate) async fn update(
        &self,
        mode: Mode,
        id: &str,
        mut observed: Option<Value>,
        plan: &(impl Fn(Option<&Value>) -> Result<Option<Step>> + Sync + ?Sized),
    ) -> Result<(Option<Value>, Vec<Change>)> {
        let turn = self.turn(id);
        let _turn = turn.lock().await;
        let mut replans = 0;
        loop {
            let Some(step) = plan(observed.as_ref())? else { return Ok((observed, Vec::new())) };
            match self.commit(mode, id, observed.as_ref(), step.edit).await {
                Err(error) if is_stale(&error) && replans < MAX_REPLANS => replans += 1,
                outcome => return Ok((outcome?, step.changes)),
            }
            observed = self.get_settled(id).await?;
        }
    }

    /// Makes one write, provided that the resource is still as `observed`. A dry run only
    /// works out what the resource would be.
    pub(crate) async fn commit(
        &self,
        mode: Mode,
        id: &str,
        observed: Option<&Value>,
        edit: Edit,
    ) -> Result<Option<Value>> {
        let condition = match observed {
            Some(resource) => resource.filled("etag").map(|etag| ("if-match", etag)),
            None => Some(("if-none-match", "*")),
        };
        match edit {
            Edit::Put(mut body) if mode != Mode::Apply => {
                body.set("id", id);
                body.set("name", name_of(id));
                body.set("properties/provisioningState", "Succeeded");
                Ok(Some(body))
            }
            _ if mode != Mode::Apply => Ok(None),
            Edit::Put(body) => {
                self.operate(Method::PUT, id, condition, Some(&body)).await?;
                let vanished = || Error::transient(format!("{} vanished", name_of(id)));
                self.get(id).await?.ok_or_else(vanished).map(Some)
            }
            Edit::PutAndForget(body) => {
                self.operate(Method::PUT, id, condition, Some(&body)).await.map(|()| None)
            }
            Edit::Delete => match self.operate(Method::DELETE, id, condition, None).await {
                Err(error) if !failure::is_missing(&error) => Err(error),
                _ => Ok(None),
            },
        }
    }

    pub(crate) async fn patch(&self, id: &str, body: &Value) -> Result<()> {
        self.operate(Method::PATCH, id, None, Some(body)).await
    }

    /// Changes a part of a resource, provided that it is still as `observed`.
    pub(crate) async fn amend(
        &self,
        method: Method,
        id: &str,
        observed: &Value,
        body: &Value,
    ) -> Result<()> {
        let condition = observed.filled("etag").map(|etag| ("if-match", etag));
        self.operate(method, id, condition, Some(body)).await
    }

    /// An action that answers at once, such as listing keys.
    pub(crate) async fn post(&self, path: &str) -> Result<Value> {
        let (url, empty) = (self.url(path, &Method::POST)?, serde_json::json!({}));
        let call = Call { url, method: Method::POST, condition: None, body: Some(&empty) };
        Ok(self.send(&call).await?.body)
    }

    fn turn(&self, id: &str) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = self.turns.lock();
        turns.retain(|_, turn| turn.strong_count() > 0);
        let slot = turns.entry(id.to_lowercase()).or_default();
        let turn = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&turn);
        turn
    }

    async fn operate(
        &self,
        method: Method,
        id: &str,
        condition: Option<(&'static str, &str)>,
        body: Option<&Value>,
    ) -> Result<()> {
        let call = Call { url: self.url(id, &method)?, method, condition, body };
        let accepted = self.send(&call).await?;
        let late = |_| Err(Error::transient("the operation did not end within 15 minutes"));
        let ended = tokio::time::timeout(OPERATION_DEADLINE, self.await_end(accepted)).await;
        ended.unwrap_or_else(late).map_err(|error| error.context(describe(&call.method, id)))
    }

    async fn await_end(&self, accepted: Reply) -> Result<()> {
        let operation = accepted.header("azure-asyncoperation");
        let location = accepted.header("location").filter(|_| accepted.status == 202);
        let Some(link) = operation.or(location) else { return Ok(()) };
        let poll = Call::get(self.follow(link)?);
        let mut pause = accepted.retry_after().unwrap_or(DEFAULT_POLL_PAUSE);
        loop {
            tokio::time::sleep(pause).await;
            // An operation that Azure has forgotten says nothing about its resource.
            let reply =
                self.send(&poll).await.map_err(|error| match failure::is_missing(&error) {
                    true => Error::transient(error.to_string()),
                    false => error,
                })?;
            let ended = |status| reply.body.is("status", status);
            match operation {
                None if reply.status != 202 => return Ok(()),
                Some(_) if ended("Succeeded") => return Ok(()),
                Some(_) if ended("Failed") || ended("Canceled") => {
                    return Err(failure::from_body(reply.status, &reply.body));
                }
                _ => pause = reply.retry_after().unwrap_or(DEFAULT_POLL_PAUSE),
            }
            pause = pause.max(SHORTEST_POLL_PAUSE);
        }
    }
}
