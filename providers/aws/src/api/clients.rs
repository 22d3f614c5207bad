//! Builds the SDK clients: credentials, endpoints and rate limits.

use std::sync::Arc;

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::identity::IdentityCache;
use aws_config::profile::ProfileFileCredentialsProvider;
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::{AppName, BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_sdk_ec2::config::interceptors::BeforeTransmitInterceptorContextMut;
use aws_sdk_ec2::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_ec2::error::BoxError;
use aws_types::SigningName;
use cloud_api::Setup;
use cloud_kit::Throttle;

use super::role::AssumedRole;
use super::{Api, DEADLINE, EbsMetrics, LONGEST_WAIT, Middleware, imds, trust};
use crate::config::Config;

/// The name that both load balancing APIs had in older configs.
const OLD_ELB: &str = "elasticloadbalancing";

/// The APIs that the provider calls. All controllers share these, and so their rate limits.
pub(crate) struct Apis {
    pub ec2: Api<aws_sdk_ec2::Client>,
    pub elb: Api<aws_sdk_elasticloadbalancing::Client>,
    pub elbv2: Api<aws_sdk_elasticloadbalancingv2::Client>,
}

impl Apis {
    pub async fn connect(
        config: &Config,
        region: &str,
        setup: &Setup,
        given: Option<&SdkConfig>,
    ) -> cloud_api::Result<Self> {
        let sdk = sdk_config(config, Region::new(region.to_owned()), setup, given).await?;
        let throttle = Arc::new(Throttle::new(LONGEST_WAIT));
        // The three SDKs have identical builders, but no common trait.
        macro_rules! api {
            ($sdk:ident, $service:literal, $iam:expr) => {{
                let mut builder = $sdk::config::Builder::from(&sdk);
                if let Some(to) = config.endpoint(&[$service, $iam], Some(region)) {
                    let signing_region = Region::new(to.signing_region.clone());
                    builder = builder.endpoint_url(&to.url).region(signing_region);
                    if let Some(name) = &to.signing_name {
                        builder = builder.interceptor(SignAs(name.clone().into()));
                    }
                }
                Api {
                    client: $sdk::Client::from_conf(builder.build()),
                    middleware: Middleware {
                        service: $service,
                        iam: $iam,
                        throttle: throttle.clone(),
                        metrics: setup.metrics.clone(),
                        ebs_metrics: None,
                        fence: setup.fence.clone(),
                    },
                }
            }};
        }
        Ok(Self {
            ec2: api!(aws_sdk_ec2, "EC2", "ec2"),
            elb: api!(aws_sdk_elasticloadbalancing, "Elastic Load Balancing", OLD_ELB),
            elbv2: api!(aws_sdk_elasticloadbalancingv2, "Elastic Load Balancing v2", OLD_ELB),
        })
    }
}

impl Api<aws_sdk_ec2::Client> {
    /// The same API with the EBS driver's metrics, and with `agent` in its user agent.
    pub fn for_ebs(mut self, agent: Option<&str>, deprecated_metrics: bool) -> Self {
        let plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let agent = agent.map(|text| text.replace(|c| !plain(c), "-"));
        if let Some(name) = agent.and_then(|text| AppName::new(text).ok()) {
            let config = self.client.config().to_builder().app_name(name).build();
            self.client = aws_sdk_ec2::Client::from_conf(config);
        }
        self.middleware.ebs_metrics = Some(EbsMetrics { deprecated: deprecated_metrics });
        self
    }
}

async fn sdk_config(
    config: &Config,
    region: Region,
    setup: &Setup,
    given: Option<&SdkConfig>,
) -> cloud_api::Result<SdkConfig> {
    let version = BehaviorVersion::latest();
    let base = match given {
        Some(given) => given.to_builder().region(region).behavior_version(version).build(),
        None => {
            let mut loader = aws_config::defaults(version).region(region.clone());
            let mut providers =
                ProviderConfig::without_region().with_behavior_version(Some(version));
            if let Some(http) = trust::http_client(setup)? {
                providers = providers.with_http_client(http.clone());
                loader = loader.http_client(http);
            }
            if let Some(profile) = &setup.profile {
                // As in the AWS CLI, the flag overrides keys in the environment.
                let providers = providers.with_region(Some(region));
                let keys = ProfileFileCredentialsProvider::builder().configure(&providers);
                let keys = keys.profile_name(profile).build();
                loader = loader.profile_name(profile).credentials_provider(keys);
            } else if let (Some(id), Some(secret)) =
                (setup.var("AWS_ACCESS_KEY_ID"), setup.var("AWS_SECRET_ACCESS_KEY"))
            {
                // The default chain would read the process's environment, not the given one.
                let token = setup.var("AWS_SESSION_TOKEN").map(str::to_owned);
                let keys = Credentials::new(id, secret, token, None, "environment");
                loader = loader.credentials_provider(keys);
            } else {
                let chain = DefaultCredentialsChain::builder().configure(providers).region(region);
                let chain = chain.imds_client(imds::client(config, setup, None)?).build().await;
                loader = loader.credentials_provider(chain);
            }
            // The IMDSv1 fallback alone would use up the SDK's default timeout.
            loader.identity_cache(IdentityCache::lazy().load_timeout(DEADLINE).build()).load().await
        }
    };
    // `Api::call` retries, so that each attempt takes a token.
    let mut sdk = base.to_builder().retry_config(RetryConfig::disabled());
    if let Some(role) = config.role.clone() {
        let assumed = AssumedRole { sts: aws_sdk_sts::Client::new(&base), role };
        sdk = sdk.credentials_provider(SharedCredentialsProvider::new(assumed));
    }
    Ok(sdk.build())
}

/// Signs requests under another service name.
#[derive(Debug)]
struct SignAs(SigningName);

impl Intercept for SignAs {
    fn name(&self) -> &'static str {
        "SignAs"
    }

    fn modify_before_signing(
        &self,
        _: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        config: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        config.interceptor_state().store_put(self.0.clone());
        Ok(())
    }
}
