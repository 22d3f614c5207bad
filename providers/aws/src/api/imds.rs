//! The instance metadata service (IMDS) client. The SDK supports only IMDSv2, so this adds Go's
//! fallback to IMDSv1 when it gets no token.

use std::time::Duration;

use aws_config::provider_config::ProviderConfig;
use aws_config::{SdkConfig, imds};
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn,
};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use cloud_api::{Error, Result, Setup};
use tokio::time::timeout;

use crate::config::Config;

/// The timeout of one response. With a hop limit of 1, the token response never reaches a Pod.
const DEADLINE: Duration = Duration::from_secs(5);
const TOKEN_HEADER: &str = "x-aws-ec2-metadata-token";
const LIFETIME_HEADER: &str = "x-aws-ec2-metadata-token-ttl-seconds";
/// A placeholder token that is given to the SDK, and never sent.
const NO_TOKEN: &str = "version-1";
/// After this many seconds the SDK asks for a token again.
const NO_TOKEN_LIFETIME: &str = "600";

#[derive(Debug)]
struct ImdsV1Fallback(SharedHttpConnector);

impl HttpConnector for ImdsV1Fallback {
    fn call(&self, mut request: HttpRequest) -> HttpConnectorFuture {
        if request.headers().get(TOKEN_HEADER) == Some(NO_TOKEN) {
            request.headers_mut().remove(TOKEN_HEADER);
        }
        if request.method() != "PUT" {
            return self.0.call(request);
        }
        let answer = self.0.call(request);
        HttpConnectorFuture::new(async move {
            match timeout(DEADLINE, answer).await {
                Ok(Ok(refusal)) if matches!(refusal.status().as_u16(), 403..=405) => {}
                Ok(answer) => return answer,
                Err(_) => {}
            }
            let ok =
                200.try_into().map_err(|error| ConnectorError::other(Box::new(error), None))?;
            let mut response = HttpResponse::new(ok, SdkBody::from(NO_TOKEN));
            response.headers_mut().insert(LIFETIME_HEADER, NO_TOKEN_LIFETIME);
            Ok(response)
        })
    }
}

fn is_set(setup: &Setup, name: &str) -> bool {
    setup.var(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub(crate) fn is_disabled(setup: &Setup) -> bool {
    is_set(setup, "AWS_EC2_METADATA_DISABLED")
}

pub(crate) fn client(
    config: &Config,
    setup: &Setup,
    sdk: Option<&SdkConfig>,
) -> Result<imds::Client> {
    let v2_only = is_set(setup, "AWS_EC2_METADATA_V1_DISABLED");
    let plain = || aws_smithy_http_client::Builder::new().build_http();
    let inner = sdk.and_then(SdkConfig::http_client).unwrap_or_else(plain);
    let http = http_client_fn(move |settings, components| {
        let connector = inner.http_connector(settings, components);
        if v2_only { connector } else { SharedHttpConnector::new(ImdsV1Fallback(connector)) }
    });
    // The SDK's own timeouts must be longer than ours, or it would give up before the fallback.
    let mut client = imds::Client::builder()
        .configure(&ProviderConfig::without_region().with_http_client(http))
        .read_timeout(2 * DEADLINE)
        .operation_attempt_timeout(3 * DEADLINE);
    let configured = config.endpoint(&["ec2imds"], None).map(|to| to.url.as_str());
    if let Some(url) = configured.or(setup.var("AWS_EC2_METADATA_SERVICE_ENDPOINT")) {
        let invalid = |why| Error::invalid(format!("the metadata endpoint {url:?}: {why}"));
        client = client.endpoint(url).map_err(invalid)?;
    }
    Ok(client.build())
}
