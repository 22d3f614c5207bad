//! Reading one resource, a collection, or many resources in few calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Result};
use futures::future::join_all;
use http::Method;
use serde_json::Value;

use super::{Arm, Call, Json, describe, failure, id};

/// From this many resources of one collection on, it is listed.
const WORTH_LISTING: usize = 4;
const MAX_PAGES: usize = 10_000;
const SETTLE_PAUSE: Duration = Duration::from_secs(1);
const SETTLE_TRIES: usize = 60;

/// The answers of [`Arm::get_many`].
pub(crate) struct Fetched<T = Value>(BTreeMap<String, Result<Option<T>>>);

impl<T> Default for Fetched<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Fetched<T> {
    /// The resource; `None` if Azure says that it does not exist.
    pub(crate) fn get(&self, id: &str) -> Result<Option<&T>> {
        match self.0.get(&id.to_lowercase()) {
            Some(answer) => answer.as_ref().map(Option::as_ref).map_err(Error::clone),
            None => Err(Error::transient(format!("{id} was not read"))),
        }
    }

    pub(crate) fn found(&self) -> impl Iterator<Item = &T> {
        self.0.values().flatten().flatten()
    }
}

impl Arm {
    /// The resource; `None` if Azure says that it does not exist.
    pub(crate) async fn get(&self, id: &str) -> Result<Option<Value>> {
        match self.send(&Call::get(self.url(id, &Method::GET)?)).await {
            Ok(reply) if reply.body.is_object() => Ok(Some(reply.body)),
            Ok(_) => {
                Err(Error::transient("the answer is empty").context(describe(&Method::GET, id)))
            }
            Err(error) if failure::is_missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The resource once no operation runs on it, such as one that we began before a restart.
    pub(crate) async fn get_settled(&self, id: &str) -> Result<Option<Value>> {
        for _ in 0..SETTLE_TRIES {
            match self.get(id).await? {
                Some(resource) if resource.in_flux() => tokio::time::sleep(SETTLE_PAUSE).await,
                settled => return Ok(settled),
            }
        }
        let message = format!("another operation is still running on {}", id::name_of(id));
        Err(Error::new(ErrorKind::Busy, message))
    }

    /// All pages of a collection. A listing may lag behind writes; [`Arm::get`] confirms.
    pub(crate) async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        self.list_as(collection, |item| item).await
    }

    async fn list_as<T>(&self, collection: &str, keep: impl Fn(Value) -> T) -> Result<Vec<T>> {
        let (mut url, mut items) = (self.url(collection, &Method::GET)?, Vec::new());
        for _ in 0..MAX_PAGES {
            let mut page = match self.send(&Call::get(url)).await {
                Err(error) if items.is_empty() && failure::is_missing(&error) => return Ok(items),
                answer => answer?.body,
            };
            let Value::Array(more) = page.slot("value").take() else { break };
            items.extend(more.into_iter().map(&keep));
            match page.filled("nextLink") {
                Some(link) => url = self.follow(link)?,
                None => return Ok(items),
            }
        }
        Err(Error::transient("the listing is malformed")
            .context(describe(&Method::GET, collection)))
    }

    /// Many resources, by listing where that is cheaper. Absence is always confirmed.
    pub(crate) async fn get_many(&self, ids: impl IntoIterator<Item = String>) -> Fetched {
        self.get_many_as(ids, |resource| resource).await
    }

    /// Like [`Arm::get_many`], with only what `keep` makes of each. Whole resources take too
    /// much memory when there are thousands.
    pub(crate) async fn get_many_as<T>(
        &self,
        ids: impl IntoIterator<Item = String>,
        keep: impl Fn(Value) -> T,
    ) -> Fetched<T> {
        let mut collections = BTreeMap::<String, BTreeSet<String>>::new();
        for id in ids {
            collections.entry(id::collection_of(&id).to_lowercase()).or_default().insert(id);
        }
        let reads = collections.into_values().map(|ids| self.get_siblings(ids, &keep));
        Fetched(join_all(reads).await.into_iter().flatten().collect())
    }

    async fn get_siblings<T>(
        &self,
        ids: BTreeSet<String>,
        keep: &impl Fn(Value) -> T,
    ) -> Vec<(String, Result<Option<T>>)> {
        let keyed = |item: Value| (item.id().to_lowercase(), keep(item));
        let listing = match ids.first().filter(|_| ids.len() >= WORTH_LISTING) {
            Some(first) => self.list_as(&id::collection_of(first), keyed).await,
            None => Ok(Vec::new()),
        };
        let mut listed = match listing {
            Ok(items) => BTreeMap::from_iter(items),
            Err(error) => {
                return ids.iter().map(|id| (id.to_lowercase(), Err(error.clone()))).collect();
            }
        };
        let (mut answers, mut unlisted) = (Vec::new(), Vec::new());
        for id in ids {
            match listed.remove_entry(&id.to_lowercase()) {
                Some((key, item)) => answers.push((key, Ok(Some(item)))),
                None => unlisted.push(async move {
                    (id.to_lowercase(), self.get(&id).await.map(|found| found.map(keep)))
                }),
            }
        }
        answers.extend(join_all(unlisted).await);
        answers
    }
}
