//! Tokens for Resource Manager, from `azure_identity`.

mod assertion;
mod cli;
mod identity;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use azure_core::cloud::{CloudConfiguration, CustomConfiguration};
use azure_core::credentials::TokenCredential;
use azure_core::error::ErrorKind as SdkErrorKind;
use azure_core::http::headers::Headers;
use azure_core::http::{AsyncRawResponse, ClientOptions, HttpClient, RetryOptions};
use azure_identity::{
    ClientAssertionCredential, ClientAssertionCredentialOptions, ClientSecretCredential,
    ClientSecretCredentialOptions, ManagedIdentityCredential, ManagedIdentityCredentialOptions,
    UserAssignedId,
};
use cloud_api::{Error, ErrorKind, Result, Setup};
use parking_lot::Mutex;
use url::Url;

use self::assertion::Assertion;
use self::cli::AzLogin;
pub(crate) use self::identity::Identity;
use self::identity::Method;
use crate::config::Endpoints;
use crate::metadata;
use crate::transport::{self, Transport};

/// Whose tenant a token is from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tenant {
    Home,
    Network,
}

pub(crate) struct Credentials {
    identity: Identity,
    login: Url,
    scope: String,
    options: ClientOptions,
    home: Mutex<Option<Arc<dyn TokenCredential>>>,
    network: Mutex<Option<Arc<dyn TokenCredential>>>,
    /// Callers wait here during a sign-in. On the lock of the library's token cache they would spin.
    sign_in: tokio::sync::Mutex<()>,
}

impl Credentials {
    pub(crate) fn new(
        identity: Identity,
        endpoints: &Endpoints,
        transport: Arc<dyn Transport>,
        setup: &Setup,
    ) -> Result<Self> {
        let mut cloud = CustomConfiguration::default();
        cloud.authority_host = endpoints.login.to_string();
        let client = Client { transport, metadata: metadata::endpoint(setup)? };
        let options = ClientOptions {
            transport: Some(azure_core::http::Transport::new(Arc::new(client))),
            // The call that needs the token retries.
            retry: RetryOptions::none(),
            cloud: Some(Arc::new(CloudConfiguration::Custom(cloud))),
            ..ClientOptions::default()
        };
        let credentials = Self {
            identity,
            login: endpoints.login.clone(),
            scope: endpoints.scope(),
            options,
            home: Mutex::default(),
            network: Mutex::default(),
            sign_in: tokio::sync::Mutex::default(),
        };
        credentials.credential(Tenant::Home)?;
        Ok(credentials)
    }

    /// Whether the network resources are in a tenant of their own.
    pub(crate) fn spans_tenants(&self) -> bool {
        self.identity.network_tenant.is_some()
    }

    /// The value of an `Authorization` header.
    pub(crate) async fn bearer(&self, tenant: Tenant) -> Result<http::HeaderValue> {
        let _guard = self.sign_in.lock().await;
        let token = self.credential(tenant)?.get_token(&[&self.scope], None).await;
        let token = token.map_err(|error| refusal(&error))?;
        let mut value = http::HeaderValue::try_from(format!("Bearer {}", token.token.secret()))
            .map_err(|_| Error::transient("signing in: the token is not a valid header value"))?;
        value.set_sensitive(true);
        Ok(value)
    }

    /// Drops the cached tokens, after Resource Manager refused one.
    pub(crate) fn forget(&self) {
        *self.home.lock() = None;
        *self.network.lock() = None;
    }

    fn credential(&self, tenant: Tenant) -> Result<Arc<dyn TokenCredential>> {
        let (mut slot, tenant) = match (tenant, &self.identity.network_tenant) {
            (Tenant::Network, Some(tenant)) => (self.network.lock(), tenant),
            _ => (self.home.lock(), &self.identity.tenant),
        };
        if let Some(credential) = &*slot {
            return Ok(credential.clone());
        }
        let built = self.build(tenant).map_err(|e| Error::invalid(format!("credentials: {e}")))?;
        Ok(slot.insert(built).clone())
    }

    fn build(&self, tenant: &str) -> azure_core::Result<Arc<dyn TokenCredential>> {
        let client = self.identity.client.clone();
        let client_options = self.options.clone();
        let assertion = match &self.identity.method {
            Method::Managed(id) => return self.managed(id.clone()),
            Method::ManagedOrCli(id) => {
                return Ok(Arc::new(AzLogin::new(tenant, Some(self.managed(id.clone())?))?));
            }
            Method::Cli => return Ok(Arc::new(AzLogin::new(tenant, None)?)),
            Method::Secret(secret) => {
                let options = Some(ClientSecretCredentialOptions { client_options });
                return Ok(ClientSecretCredential::new(tenant, client, secret.clone(), options)?);
            }
            Method::TokenFile(path) => Assertion::TokenFile(path.clone()),
            Method::Token(token) => Assertion::Token(token.clone()),
            Method::Certificate(file) => Assertion::Signed {
                file: file.clone(),
                client: client.clone(),
                audience: transport::at(&self.login, &format!("{tenant}/oauth2/v2.0/token"), None),
            },
        };
        let options = Some(ClientAssertionCredentialOptions { client_options });
        Ok(ClientAssertionCredential::new(tenant.to_owned(), client, assertion, options)?)
    }

    fn managed(&self, id: Option<UserAssignedId>) -> azure_core::Result<Arc<dyn TokenCredential>> {
        let client_options = self.options.clone();
        let options = ManagedIdentityCredentialOptions { user_assigned_id: id, client_options };
        Ok(ManagedIdentityCredential::new(Some(options))?)
    }
}

/// A failed sign-in is a denial if the login host said no, and transient otherwise.
fn refusal(error: &azure_core::Error) -> Error {
    let first: &(dyn std::error::Error + 'static) = error;
    let causes = std::iter::successors(Some(first), |error| error.source());
    let causes = causes.filter_map(|error| error.downcast_ref::<azure_core::Error>());
    let answer = causes.filter(|error| error.http_status().is_some()).last().unwrap_or(error);
    let kind = match answer.http_status().map(u16::from) {
        Some(400 | 401 | 403) => ErrorKind::Denied,
        _ => ErrorKind::Transient,
    };
    let message = answer.to_string();
    Error::new(kind, format!("signing in: {}", message.lines().next().unwrap_or_default()))
}

/// Sends the requests of `azure_identity` through our transport.
struct Client {
    transport: Arc<dyn Transport>,
    metadata: Url,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Client")
    }
}

#[async_trait]
impl HttpClient for Client {
    async fn execute_request(
        &self,
        request: &azure_core::http::Request,
    ) -> azure_core::Result<AsyncRawResponse> {
        let mut url = request.url().clone();
        // The library's address of the metadata service is fixed.
        if url.path().starts_with("/metadata/") {
            url = transport::at(&self.metadata, url.path(), url.query());
        }
        let mut head = http::Request::builder().method(request.method().as_ref()).uri(url.as_str());
        for (name, value) in request.headers().iter() {
            head = head.header(name.as_str(), value.as_str());
        }
        let body = azure_core::Bytes::from(request.body()).to_vec();
        let response = transport::exchange(self.transport.as_ref(), head, body).await;
        let response = response.map_err(|error| azure_core::Error::new(SdkErrorKind::Io, error))?;
        let status = response.status().as_u16().into();
        // The library cannot parse a description that has an escape in it, and Entra's all do.
        if !response.status().is_success()
            && let Ok(body) = serde_json::from_slice::<serde_json::Value>(response.body())
            && let Some(description) = body["error_description"].as_str()
        {
            let kind = SdkErrorKind::HttpResponse { status, error_code: None, raw_response: None };
            return Err(azure_core::Error::with_message(kind, description.to_owned()));
        }
        Ok(AsyncRawResponse::from_bytes(status, Headers::new(), response.into_body()))
    }
}
