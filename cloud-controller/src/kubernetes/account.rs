//! Tokens of the service accounts that controllers write as.

use std::time::Duration;

use cloud_api::{Error, Result};
use http::HeaderValue;
use k8s_openapi::api::authentication::v1::{TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::explain;

const LIFETIME_SECONDS: i64 = 3600;

/// One service account of kube-system.
pub(super) struct Account {
    api: Api<ServiceAccount>,
    name: &'static str,
    /// The header, and when to renew it.
    token: Mutex<Option<(HeaderValue, Instant)>>,
}

impl Account {
    pub fn new(client: Client, name: &'static str) -> Self {
        Self { api: Api::namespaced(client, "kube-system"), name, token: Mutex::new(None) }
    }

    /// The `Authorization` header, renewed at 80% of its life.
    pub async fn authorization(&self) -> Result<HeaderValue> {
        let mut token = self.token.lock().await;
        if let Some((header, _)) = token.as_ref().filter(|(_, renew)| Instant::now() < *renew) {
            return Ok(header.clone());
        }
        let granted = self.request().await.map_err(|error| {
            explain(error).context(format_args!(
                "--use-service-account-credentials: no token for kube-system/{}",
                self.name
            ))
        })?;
        let seconds = granted.spec.expiration_seconds.unwrap_or(LIFETIME_SECONDS);
        let life = Duration::from_secs(seconds.clamp(1, LIFETIME_SECONDS).unsigned_abs());
        let bearer =
            format!("Bearer {}", granted.status.map(|status| status.token).unwrap_or_default());
        let mut header = HeaderValue::try_from(bearer)
            .map_err(|_| Error::transient("the API server sent a malformed token"))?;
        header.set_sensitive(true);
        *token = Some((header.clone(), Instant::now() + life * 4 / 5));
        Ok(header)
    }

    /// Drops a token that was rejected, as happens when its account has been deleted.
    pub async fn forget_token(&self) {
        *self.token.lock().await = None;
    }

    /// Requests a token first and creates the account only if that fails, since some roles may not
    /// read service accounts.
    async fn request(&self) -> kube::Result<TokenRequest> {
        let spec =
            TokenRequestSpec { expiration_seconds: Some(LIFETIME_SECONDS), ..Default::default() };
        let request = TokenRequest { spec, ..Default::default() };
        let post = PostParams::default();
        match self.api.create_token_request(self.name, &post, &request).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            answer => return answer,
        }
        let metadata = ObjectMeta { name: Some(self.name.into()), ..Default::default() };
        match self.api.create(&post, &ServiceAccount { metadata, ..Default::default() }).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {}
            answer => drop(answer?),
        }
        self.api.create_token_request(self.name, &post, &request).await
    }
}
