//! File share snapshots. They have no resource IDs, and are addressed by query parameters.

use cloud_api::Result;
use http::Method;
use serde_json::Value;

use super::{Arm, Call, describe};

impl Arm {
    /// Takes a snapshot of a share. The call is never retried, since that could take a second one.
    pub(crate) async fn snapshot_share(&self, id: &str, body: &Value) -> Result<Value> {
        let mut url = self.url(id, &Method::PUT)?;
        url.query_pairs_mut().append_pair("$expand", "snapshots");
        let call = Call { method: Method::PUT, body: Some(body.into()), ..Call::get(url) };
        let reply = self.attempt(&call).await;
        reply
            .map(|reply| reply.body.to_value())
            .map_err(|error| error.context(describe(&call.method, id)))
    }

    /// The shares whose names start with `prefix`, and their snapshots.
    pub(crate) async fn list_share_snapshots(
        &self,
        shares: &str,
        prefix: &str,
    ) -> Result<Vec<Value>> {
        let mut url = self.url(shares, &Method::GET)?;
        let filter = format!("startswith(name, {prefix})");
        url.query_pairs_mut().append_pair("$expand", "snapshots").append_pair("$filter", &filter);
        self.pages(shares, url, |item| item).await
    }
}
