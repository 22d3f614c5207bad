//! Reading one resource, a collection, or many resources in few calls.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use cloud_api::{Error, ErrorKind, Result};
use futures::future::join_all;
use http::Method;
use serde_json::Value;

use super::{Arm, Body, Call, Condition, Json, describe, failure};
use crate::resource::{Id, Model, Resource, id};

/// A collection is listed if at least this many of its resources are needed.
const MIN_IDS_TO_LIST: usize = 4;
const MAX_PAGES: usize = 10_000;
const SETTLE_PAUSE: Duration = Duration::from_secs(1);
const SETTLE_TRIES: usize = 60;

/// The results of [`Arm::get_many`].
pub(crate) struct Fetched<T>(BTreeMap<Id, Result<Option<T>>>);

impl<T> Fetched<T> {
    /// The resource; `None` if Azure says that it does not exist.
    pub(crate) fn get(&self, id: &Id) -> Result<Option<&T>> {
        match self.0.get(id) {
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
        self.get_if(id, &Condition::None).await
    }

    /// Like [`Arm::get`], under a condition.
    pub(crate) async fn get_if(&self, id: &str, condition: &Condition) -> Result<Option<Value>> {
        self.get_body(id, condition).await?.as_ref().map(Body::parse).transpose()
    }

    /// Like [`Arm::get_if`], not yet parsed.
    pub(crate) async fn get_body(&self, id: &str, condition: &Condition) -> Result<Option<Body>> {
        match self.send(&Call { condition, ..Call::get(self.url(id, &Method::GET)?) }).await {
            Ok(reply) if reply.body.has_fields() => Ok(Some(reply.body)),
            Ok(_) => {
                Err(Error::transient("the response is empty").context(describe(&Method::GET, id)))
            }
            Err(error) if failure::is_missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Like [`Arm::get`], typed.
    pub(crate) async fn read<P: Model>(&self, id: &str) -> Result<Option<Resource<P>>> {
        self.get_body(id, &Condition::None).await?.as_ref().map(Body::parse).transpose()
    }

    /// Reads the resource once no operation is running on it, such as one from before a restart.
    pub(crate) async fn get_settled(&self, id: &str) -> Result<Option<Value>> {
        for _ in 0..SETTLE_TRIES {
            match self.get(id).await? {
                Some(resource) if resource.is_provisioning() => {
                    tokio::time::sleep(SETTLE_PAUSE).await
                }
                settled => return Ok(settled),
            }
        }
        let message = format!("another operation is still running on {}", id::name_of(id));
        Err(Error::new(ErrorKind::Busy, message))
    }

    /// All pages of a collection. Lists are eventually consistent; confirm with [`Arm::get`].
    pub(crate) async fn list(&self, collection: &str) -> Result<Vec<Value>> {
        self.list_as(collection, |item| item).await
    }

    /// Like [`Arm::list`], but maps each item with `keep`.
    pub(crate) async fn list_as<T>(
        &self,
        collection: &str,
        keep: impl Fn(Value) -> T,
    ) -> Result<Vec<T>> {
        self.pages(collection, self.url(collection, &Method::GET)?, keep).await
    }

    pub(super) async fn pages<T>(
        &self,
        collection: &str,
        mut url: url::Url,
        keep: impl Fn(Value) -> T,
    ) -> Result<Vec<T>> {
        let mut items = Vec::new();
        for _ in 0..MAX_PAGES {
            let mut page = match self.send(&Call::get(url)).await {
                Err(error) if items.is_empty() && failure::is_missing(&error) => return Ok(items),
                answer => answer?.body.to_value(),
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

    /// Reads many resources, by listing where that is cheaper, so they may be stale. Absence is
    /// always confirmed by a GET. Each is reduced with `keep`, since there may be thousands.
    pub(crate) async fn get_many<P: Model, T>(
        &self,
        ids: impl IntoIterator<Item = Id>,
        keep: impl Fn(Resource<P>) -> T,
    ) -> Fetched<T> {
        let mut collections = BTreeMap::<Id, BTreeSet<Id>>::new();
        for id in ids {
            collections.entry(id::collection_of(&id).into()).or_default().insert(id);
        }
        let reads = collections.into_iter().map(|(path, ids)| self.get_siblings(path, ids, &keep));
        Fetched(join_all(reads).await.into_iter().flatten().collect())
    }

    async fn get_siblings<P: Model, T>(
        &self,
        collection: Id,
        ids: BTreeSet<Id>,
        keep: &impl Fn(Resource<P>) -> T,
    ) -> Vec<(Id, Result<Option<T>>)> {
        let mut listed = BTreeMap::new();
        if ids.len() >= MIN_IDS_TO_LIST {
            let keyed = |item: Value| (Id::from(item.id()), Resource::parse(item).map(keep));
            match self.list_as(&collection, keyed).await {
                Ok(items) => listed.extend(items),
                // Roles made for Go may allow GET but not LIST on the NICs of a VMSS.
                Err(error) if failure::is_forbidden(&error) => {}
                Err(error) => return ids.into_iter().map(|id| (id, Err(error.clone()))).collect(),
            }
        }
        let mut reads = Vec::new();
        for id in ids {
            let listed = listed.remove(&id);
            reads.push(async move {
                let answer = match listed {
                    Some(item) => item.map(Some),
                    None => self.read(&id).await.map(|found| found.map(keep)),
                };
                (id, answer)
            });
        }
        join_all(reads).await
    }
}
