//! The user's own `az login`, for the commands that a person runs away from the cluster.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use azure_core::credentials::{AccessToken, TokenCredential, TokenRequestOptions};
use azure_core::error::ErrorKind;
use azure_core::time::OffsetDateTime;
use azure_identity::{AzureCliCredential, AzureCliCredentialOptions};
use parking_lot::Mutex;

/// Away from Azure, a call to the metadata service can hang until it times out.
const METADATA_PATIENCE: Duration = Duration::from_secs(2);
const RENEW_BEFORE_EXPIRY: Duration = Duration::from_secs(60);

/// Tokens from the Azure CLI, unless a managed identity gives one.
#[derive(Debug)]
pub(super) struct AzLogin {
    managed: Option<Arc<dyn TokenCredential>>,
    cli: Arc<AzureCliCredential>,
    /// The library would start `az` for each request.
    cached: Mutex<Option<AccessToken>>,
}

impl AzLogin {
    /// An empty `tenant` stands for the CLI's current one.
    pub(super) fn new(
        tenant: &str,
        managed: Option<Arc<dyn TokenCredential>>,
    ) -> azure_core::Result<Self> {
        let tenant_id = (!tenant.is_empty()).then(|| tenant.to_owned());
        let options = AzureCliCredentialOptions { tenant_id, ..Default::default() };
        Ok(Self { managed, cli: AzureCliCredential::new(Some(options))?, cached: Mutex::default() })
    }

    async fn ask_cli(&self, scopes: &[&str]) -> azure_core::Result<AccessToken> {
        let token = self.cli.get_token(scopes, None).await?;
        tracing::info!("using the credentials of `az login`");
        *self.cached.lock() = Some(token.clone());
        Ok(token)
    }
}

#[async_trait]
impl TokenCredential for AzLogin {
    async fn get_token(
        &self,
        scopes: &[&str],
        _: Option<TokenRequestOptions<'_>>,
    ) -> azure_core::Result<AccessToken> {
        let cached = self.cached.lock().clone();
        let deadline = OffsetDateTime::now_utc() + RENEW_BEFORE_EXPIRY;
        if let Some(token) = cached.filter(|token| token.expires_on > deadline) {
            return Ok(token);
        }
        let Some(managed) = &self.managed else {
            let problem = "the cloud config has no credentials that work on this machine";
            return self.ask_cli(scopes).await.map_err(|cli| failure(problem, &cli));
        };
        let mut request = managed.get_token(scopes, None);
        let early = match tokio::time::timeout(METADATA_PATIENCE, &mut request).await {
            Ok(Ok(token)) => return Ok(token),
            Ok(Err(error)) => Some(error),
            Err(_) => None,
        };
        let cli = match self.ask_cli(scopes).await {
            Ok(token) => return Ok(token),
            Err(error) => error,
        };
        let answer = match early {
            Some(error) => Err(error),
            None => request.await,
        };
        answer.map_err(|error| {
            failure(&format!("the managed identity gave no token ({})", first_line(&error)), &cli)
        })
    }
}

/// No retry helps, so it has the status of a refused sign-in.
fn failure(problem: &str, cli: &azure_core::Error) -> azure_core::Error {
    let message = format!("{problem}; run `az login` ({})", first_line(cli));
    let kind = ErrorKind::HttpResponse { status: 401.into(), error_code: None, raw_response: None };
    azure_core::Error::with_message(kind, message)
}

fn first_line(error: &azure_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}
